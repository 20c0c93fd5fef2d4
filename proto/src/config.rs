//! The types of the settings that the protocol depends on.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The duration that `off` stands for. A century can be added to an `Instant` without overflow.
pub const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// The set of transports that a rank allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transports {
    /// RDMA verbs.
    pub verbs: bool,
    /// TCP.
    pub tcp: bool,
    /// Shared memory within a machine.
    pub shm: bool,
    /// Copies from GPU to GPU within a machine.
    pub cuda_ipc: bool,
}

impl Transports {
    /// Every transport.
    pub const ALL: Self = Self {
        verbs: true,
        tcp: true,
        shm: true,
        cuda_ipc: true,
    };

    /// The transports that both sets allow.
    pub fn and(self, other: Self) -> Self {
        Self {
            verbs: self.verbs && other.verbs,
            tcp: self.tcp && other.tcp,
            shm: self.shm && other.shm,
            cuda_ipc: self.cuda_ipc && other.cuda_ipc,
        }
    }

    /// Whether shared memory or CUDA IPC is allowed.
    pub fn is_local(self) -> bool {
        self.shm || self.cuda_ipc
    }
}

/// Formats the set in the syntax of `BRAID_TRANSPORTS`.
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

/// An IP subnet in CIDR form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    /// Any address in the subnet.
    pub address: IpAddr,
    /// The prefix length in bits.
    pub prefix: u32,
}

impl Subnet {
    /// Whether `address` has the subnet's family and prefix.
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
