//! The one-sided library. `docs/library.md` is its manual.

mod allocation;
mod bootstrap;
mod c;
mod channel;
mod communicator;
mod connection;
mod descriptor;
mod error;
mod memory;
mod pending;
mod progress_cell;
mod queue;
mod rendezvous;
mod semaphore;

pub use bootstrap::{Bootstrap, RESERVED_TAGS};
pub use channel::{Channel, ChannelOptions, Staging, StreamBuffer};
pub use communicator::{Communicator, devices};
pub use connection::{Connection, Piece};
pub use descriptor::RemoteMemory;
pub use error::{Error, ErrorKind, Result};
pub use memory::{Location, Memory, Permissions};
pub use pending::Pending;
pub use queue::{DeviceQueue, QueueTables};
pub use rendezvous::{Rendezvous, UniqueId};
pub use semaphore::Semaphore;

use std::sync::Arc;

use crate::engine::Engine;
use crate::logger;
pub use crate::protocol::rma::Transport;
use crate::protocol::rma::{Rank, Topic};
use crate::rma::MAX_OOB_BYTES;
use crate::settings::Settings;

/// The connect handles of all ranks must fit into one out-of-band message.
const MAX_RANKS: u32 = (MAX_OOB_BYTES / (2 * UniqueId::BYTES)) as u32;

/// The topics of the library's out-of-band messages.
#[derive(Clone, Copy)]
enum OobTopic {
    Tagged(u32),
    Joining,
    Semaphore,
}

impl From<OobTopic> for Topic {
    fn from(subject: OobTopic) -> Self {
        match subject {
            OobTopic::Tagged(tag) => tag.into(),
            OobTopic::Joining => 1 << 32,
            OobTopic::Semaphore => 2 << 32,
        }
    }
}

fn engine() -> Result<Arc<Engine>> {
    logger::attach_stderr();
    Ok(Engine::shared(Settings::from_environment()?)?)
}

/// Checks a rank and the size of its job, before anything is allocated for each rank.
fn check_job(rank: Rank, size: u32) -> Result<()> {
    check_rank(rank, size as usize)?;
    if size > MAX_RANKS {
        return Err(Error::argument(format!(
            "a job may have {MAX_RANKS} ranks, not {size}"
        )));
    }
    Ok(())
}

fn check_rank(rank: Rank, size: usize) -> Result<usize> {
    match rank as usize {
        index if index < size => Ok(index),
        _ => Err(Error::argument(format!(
            "there is no rank {rank} among {size}; they are numbered from 0"
        ))),
    }
}
