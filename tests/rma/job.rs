//! The ranks of a case, and their adapters and settings.

use std::cell::LazyCell;
use std::process::Command;

use testkit::mock::{Device, Fabric, Host, PeerMemory};
use testkit::{Case, Settings, case, job};

use crate::rank::Rank;

#[derive(Clone, Copy)]
pub struct Job {
    pub ranks: u32,
    pub version: u32,
    /// The value of `BRAID_TRANSPORTS`.
    pub transports: &'static str,
    pub adapters: Adapters,
    pub settings: Settings<'static>,
}

/// How a rank's two RDMA adapters reach GPU memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Adapters {
    Absent,
    HostOnly,
    PeerMemory,
    DmaBuf,
}

impl Job {
    pub const PAIR: Self = Self {
        ranks: 2,
        version: 17,
        transports: "tcp",
        adapters: Adapters::Absent,
        settings: &[],
    };
    pub const ALONE: Self = Self {
        ranks: 1,
        ..Self::PAIR
    };

    pub fn over(self, transports: &'static str) -> Self {
        Self { transports, ..self }
    }

    pub fn through(self, version: u32) -> Self {
        Self { version, ..self }
    }

    pub fn with(self, settings: Settings<'static>) -> Self {
        Self { settings, ..self }
    }

    pub fn of(self, ranks: u32) -> Self {
        Self { ranks, ..self }
    }

    pub fn case(self, name: String, body: impl FnOnce(&Rank) + 'static) -> Case {
        case(name, move || self.run(body))
    }

    pub fn on(self, adapters: Adapters) -> Self {
        Self {
            adapters,
            ..self.over("verbs,tcp")
        }
    }

    /// A case calls this once: its ranks start as the case did, and come here too.
    pub fn run(self, body: impl FnOnce(&Rank)) {
        let fabric = LazyCell::new(Fabric::new);
        let prepare = |rank: u32, command: &mut Command| {
            command.envs(fabric.environment(&self.host(rank as u8)));
            command.env("BRAID_TRANSPORTS", self.transports);
            // A stall of a busy machine is not a failed path.
            command.env("BRAID_PATH_TIMEOUT", "60s");
            command.envs(self.settings.iter().copied());
        };
        job::run(self.ranks, prepare, |peers| Rank::run(self, peers, body));
    }

    fn host(self, rank: u8) -> Host {
        let adapter = |index: u8| Device {
            dmabuf: self.adapters == Adapters::DmaBuf,
            ..Device::infiniband(&format!("mlx5_{index}"), 2 * rank + index + 1)
        };
        let count = if self.adapters == Adapters::Absent {
            0
        } else {
            2
        };
        Host {
            peer_memory: (self.adapters == Adapters::PeerMemory)
                .then_some(PeerMemory::NvidiaPeermem),
            ..Host::new((0..count).map(adapter))
        }
    }
}
