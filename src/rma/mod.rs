//! One-sided access to other processes' memory, for the library and for NCCL's RMA interface.
//!
//! A [`Domain`] is one rank's end of a group: its registered memory, and a [`Session`] with each peer
//! that it has had to do with. A session is a link each way, on which commands and their payloads
//! are ordinary messages. So it has every transport and the links' failover, and each command is
//! checked and carried out by its owner, once. One thread, the agent, does that for all sessions.

mod atomic_bytes;
mod domain;
mod mr_table;
mod oob;
mod progress;
mod requester;
mod rx;
mod session;
mod session_io;
mod session_table;
mod submission;
mod target;
mod timeout;
mod tx;
mod wait;
mod window;

pub use domain::{Domain, Registration};
pub use oob::MAX_OOB_BYTES;
pub use progress::{Activity, Progress, ProgressWaker};
pub use requester::WorkRequest;
pub use session::{Session, SessionId};
pub use submission::{OpError, Watermark};
pub use timeout::Timeout;
pub use wait::Waiter;
pub use window::{KeyScheme, LocalSlice, Window};
