//! The values of settings that the protocol decides by.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The time that `off` stands for. It is a century, so that it can be added to an `Instant`.
pub const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transports {
    pub verbs: bool,
    pub tcp: bool,
    pub shm: bool,
    pub cuda_ipc: bool,
}

impl Transports {
    pub const ALL: Self = Self {
        verbs: true,
        tcp: true,
        shm: true,
        cuda_ipc: true,
    };

    pub fn and(self, other: Self) -> Self {
        Self {
            verbs: self.verbs && other.verbs,
            tcp: self.tcp && other.tcp,
            shm: self.shm && other.shm,
            cuda_ipc: self.cuda_ipc && other.cuda_ipc,
        }
    }

    /// Whether one of them works within a machine.
    pub fn is_local(self) -> bool {
        self.shm || self.cuda_ipc
    }
}

/// As `BRAID_TRANSPORTS` takes it.
impl fmt::Display for Transports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [
            self.verbs.then_some("verbs"),
            self.tcp.then_some("tcp"),
            self.shm.then_some("shm"),
            self.cuda_ipc.then_some("cuda-ipc"),
        ];
        f.write_str(&names.into_iter().flatten().collect::<Vec<_>>().join(","))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    pub address: IpAddr,
    pub prefix: u32,
}

impl Subnet {
    pub fn contains(&self, address: IpAddr) -> bool {
        let shared_bits = match (self.address, address) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared_bits >= self.prefix
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.prefix)
    }
}
