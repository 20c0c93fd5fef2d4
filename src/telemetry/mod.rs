//! What an operator can see of a running process.

mod history;
pub mod report;
pub mod report_file;
pub mod trace;

pub use history::History;

use crate::protocol::handshake::{ProcessId, Side};
use crate::protocol::info::Fabric;
use crate::sys::process;
use report::{Direction, Process, Transport};

/// Describes this process for reports and traces.
pub fn identify(id: ProcessId) -> Process {
    Process {
        id: name_of(id),
        host: process::host_name(),
        pid: std::process::id(),
        rank: process::launcher_rank(),
    }
}

pub fn name_of(process: ProcessId) -> String {
    format!("{:016x}", u64::from_le_bytes(process))
}

impl From<Fabric> for Transport {
    fn from(fabric: Fabric) -> Self {
        match fabric {
            Fabric::InfiniBand | Fabric::RoCE => Self::Verbs,
            Fabric::Ip => Self::Tcp,
            Fabric::Local => Self::Shm,
        }
    }
}

impl From<Side> for Direction {
    fn from(side: Side) -> Self {
        match side {
            Side::Sending => Self::Send,
            Side::Receiving => Self::Receive,
        }
    }
}
