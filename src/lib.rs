//! Braid: a network plugin for NCCL and RCCL, and a library for one-sided communication, over RDMA
//! verbs, TCP, shared memory and CUDA IPC. A connection outlives the failure of its paths.
//!
//! Ranks find each other through a [`Bootstrap`] and make a [`Communicator`]. That registers
//! [`Memory`], and opens a [`Connection`] on which one rank writes and reads another's.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use braid::{Communicator, Permissions, Rendezvous, Semaphore, UniqueId};
//!
//! fn greet(id: &UniqueId, rank: u32) -> braid::Result<()> {
//!     let (peer, timeout) = (1 - rank, Duration::from_secs(30));
//!     let communicator = Communicator::new(&Rendezvous::join(id, rank, 2, timeout)?)?;
//!     let memory = communicator.allocate(16, Permissions::WRITE)?;
//!     memory.store(0, b"hello")?;
//!     communicator.send_memory(&memory, peer, 0)?;
//!     let remote = communicator.recv_memory(peer, 0).wait(timeout)?;
//!     let connection = communicator.connect(peer, 0).wait(timeout)?;
//!     let semaphore = Semaphore::new(&connection).wait(timeout)?;
//!
//!     connection.write(&remote, 8, &memory, 0, 5)?;
//!     semaphore.signal()?;
//!     semaphore.wait(timeout)?;
//!     connection.flush(timeout)
//! }
//! ```

// `docs/architecture.md` is the map of the modules; each imports only from those listed after it.
#[doc(hidden)]
#[allow(missing_docs)]
pub mod tools;

mod plugin;

mod api;

mod rma;

mod logger;

mod engine;

mod link;

mod peer;

mod transport;

mod memory;

mod device;

#[allow(missing_docs, reason = "only `tools` exports it")]
mod telemetry;

mod runtime;

mod sys;

mod settings;

mod sync;

use braid_proto::{self as protocol, error};

pub use api::*;
