//! The plugins and transports that are measured.

use std::fmt;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use testkit::paths;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Target {
    Tcp,
    /// With the 6 workers that a large machine gets.
    TcpWorkers,
    NcclSocket,
    Shm,
    /// On the in-memory libibverbs.
    Verbs,
    NcclIb,
}

impl Target {
    pub fn is_braid(self) -> bool {
        !matches!(self, Self::NcclSocket | Self::NcclIb)
    }

    pub fn is_on_mock(self) -> bool {
        matches!(self, Self::Verbs | Self::NcclIb)
    }

    pub fn plugin(self, braid: Option<&Path>) -> Option<PathBuf> {
        match (self, braid) {
            (Self::NcclSocket, _) => paths::nccl_transport("socket"),
            (Self::NcclIb, _) => paths::nccl_transport("ib"),
            (_, Some(braid)) => Some(braid.into()),
            (_, None) => Some(paths::plugin()),
        }
    }

    /// As Braid's log names it, or the name in the table of one of NCCL's.
    pub fn transport(self) -> &'static str {
        match self {
            Self::Tcp | Self::TcpWorkers => "tcp",
            Self::Shm => "shm",
            Self::Verbs => "verbs",
            Self::NcclSocket => "Socket",
            Self::NcclIb => "IB",
        }
    }

    pub fn settings(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Tcp => &[("BRAID_TRANSPORTS", "tcp"), ("NCCL_SOCKET_NTHREADS", "0")],
            Self::TcpWorkers => &[("BRAID_TRANSPORTS", "tcp"), ("NCCL_SOCKET_NTHREADS", "6")],
            Self::Shm => &[("NCCL_IB_DISABLE", "1"), ("NCCL_SOCKET_NTHREADS", "0")],
            Self::Verbs => &[("NCCL_SHM_DISABLE", "1")],
            Self::NcclSocket | Self::NcclIb => &[],
        }
    }

    /// All processes on the in-memory libibverbs share one lock.
    pub fn most_peers(self) -> usize {
        if self.is_on_mock() { 64 } else { usize::MAX }
    }

    /// How many each way fit under a limit on open files.
    pub fn connections_within(self, descriptors: usize) -> usize {
        const RESERVE: usize = 400;
        let each_way = match self {
            Self::Tcp | Self::Shm => 4,
            Self::TcpWorkers => 16,
            // With the listener's.
            Self::NcclSocket | Self::NcclIb => 3,
            Self::Verbs => return usize::MAX,
        };
        descriptors.saturating_sub(RESERVE) / each_way
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
