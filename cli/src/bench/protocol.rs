//! The messages between the coordinator, the ranks and the server, as lines of JSON.

use std::io::{self, BufRead};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::meeting;
pub use crate::meeting::write;

pub const COMMAND: &str = "bench";

/// The most that NCCL sends at once.
pub const LARGEST_MESSAGE: usize = 1 << 30;

/// From the coordinator to a rank, which answers each order with one [`Reply`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    Listen {
        needs_gpu: bool,
    },
    Connect {
        handle: Vec<u8>,
        largest: usize,
        memory: Memory,
    },
    Lead(Pass),
    Follow(Pass),
    Close,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Listening {
        handle: Vec<u8>,
        plugin: Identity,
        takes_gpu_memory: bool,
    },
    Connected,
    Passed {
        seconds: f64,
    },
    Closed {
        transports: Vec<String>,
        nics: Vec<String>,
    },
    /// The rank's last message, which may also come without an order.
    Failed(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    pub abi: u32,
    pub device: String,
}

impl Identity {
    /// Whether that is the device's NIC. An RDMA device has its adapter's name, with no port.
    pub fn has_nic(&self, nic: &str) -> bool {
        let adapter = nic.rsplit_once(':').map(|(adapter, _)| adapter);
        nic == self.device || adapter == Some(self.device.trim_end_matches("_dma"))
    }
}

/// Where a rank's buffers lie.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Memory {
    /// Ordinary memory
    Host,
    /// On the GPU, allocated as NCCL does (cuMemCreate)
    Gpu,
    /// On the GPU, allocated as cudaMalloc does (cuMemAlloc)
    GpuLegacy,
}

/// A run of messages of one size, which the leader starts and times.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pass {
    pub pattern: Pattern,
    pub size: usize,
    pub count: usize,
    /// Makes the data differ from that of earlier passes.
    pub seed: u64,
    /// Checks every byte of every message, which spoils the timing.
    pub thorough: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Pattern {
    PingPong,
    Stream,
}

/// From the coordinator to a server. A server loads only the plugins on its own command line.
#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    Hello { plugins: usize, patience_ms: u64 },
    Order { plugin: usize, order: Order },
    Goodbye,
}

/// A reply from the rank that holds this plugin.
#[derive(Debug, Serialize, Deserialize)]
pub struct Answer {
    pub plugin: usize,
    pub reply: Reply,
}

/// `None` at the end of the stream.
pub fn read<T: DeserializeOwned>(stream: &mut impl BufRead) -> io::Result<Option<T>> {
    meeting::read(stream, COMMAND)
}
