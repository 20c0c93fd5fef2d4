//! One-sided access to other processes' memory, for the library and for NCCL's RMA interface.
//!
//! A [`Node`] is one rank's end of a group: its registered memory, and a [`Session`] with each peer
//! that it has had to do with. A session is a link each way, on which commands and their payloads
//! are ordinary messages. So it has every transport and the links' failover, and each command is
//! checked and carried out by its owner, once. One thread, the agent, does that for all sessions.

mod agent;
mod area;
mod atomic_bytes;
mod berth;
mod desk;
mod inlet;
mod issue;
mod ledger;
mod node;
mod notes;
mod outlet;
mod serve;
mod session;
mod timeout;
mod waiting;
mod wiring;

pub use agent::{Chore, Errand, Pace};
pub use area::{Area, Numbering, Span};
pub use issue::Order;
pub use ledger::{Failure, Ticket};
pub use node::{Node, Registration};
pub use notes::MAX_NOTE_BYTES;
pub use session::{Address, Session};
pub use timeout::Timeout;
pub use waiting::Waiter;
