//! What a link's two ends say and decide: matching, credit, the choice of path, and replay.
//!
//! It has no sockets and no `unsafe`, and is told the time. Addresses are numbers that it passes on.
#![forbid(unsafe_code)]

mod arena;
pub mod config;
pub mod control_channel;
mod countdown;
mod eager;
pub mod error;
pub mod frame;
pub mod handshake;
pub mod info;
pub mod message;
pub mod migration;
mod numbered;
mod receiver;
pub mod record;
mod rest;
pub mod rma;
pub mod route;
pub mod route_table;
mod schedule;
mod sender;
#[cfg(test)]
mod tests;
mod unexpected;

pub use countdown::Countdown;
pub use receiver::{Receiver, RecvMemory};
pub use rest::PageTrimmer;
pub use schedule::Striping;
pub use sender::{GroupInfo, Sender};

use serde::{Deserialize, Serialize};

use self::frame::Frame;
use crate::error::Error;

/// Buffers in one grouped receive.
pub const MAX_GROUP: usize = 8;
pub const MAX_RECEIVES: usize = 32;
/// Buffers that may be posted and unfilled, and sends that may be open.
pub const SLOTS: usize = MAX_GROUP * MAX_RECEIVES;
/// Unconfirmed chunks on one path.
pub const PATH_CHUNKS: usize = 64;
/// Pairs of NICs that one link stripes over.
pub const RAILS: usize = 8;
/// Chunks start at multiples of this, so that no LL128 line is split.
pub const CHUNK_ALIGNMENT: u32 = 256;

/// The largest message that may be sent ahead of its receive.
pub const EAGER_LIMIT: usize = 64 << 10;
/// Up to this size a copy is cheaper than waiting for an acknowledgement, even with a grant at hand.
const ALWAYS_EAGER: usize = 16 << 10;
/// The credit for eager messages.
const EAGER_BYTES: usize = 512 << 10;
pub const EAGER_MESSAGES: usize = 256;

/// A request's number on its link, below [`SLOTS`].
pub type RequestId = u8;
/// A path's position on its link, the same at both ends.
pub type PathId = usize;
/// The sender numbers the registrations that it offers for mapping, from 1.
pub type ExportId = u32;
pub const MAX_EXPORT_ID: ExportId = u32::MAX >> 1;

/// The caller's memory for one message.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    pub address: u64,
    pub len: u32,
    /// Identifies the registration that it lies in.
    pub region: usize,
    pub on_gpu: bool,
    /// A GPU may be reading it while it fills, so no flag may land before its data.
    pub polled: bool,
    /// It is one of many, whose rate matters more than its delay: it waits for its grant, prefers
    /// a bulk stream, and is written at the next test.
    pub is_batched: bool,
    /// Not zero if the receiver has mapped it.
    pub export: ExportId,
}

/// The receiver's permission to fill one buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// Buffers are numbered in the order of posting.
    pub slot: u64,
    pub tag: i32,
    pub capacity: u32,
    /// How many eager messages had arrived. One of the later ones may be bound for this buffer.
    pub eager_seen: u64,
    /// So many slots after it are of the same receive, and granted with it. Zero is always allowed.
    pub followers: u8,
    pub target: Target,
}

/// How the paths of the moment reach a granted buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    /// Where an adapter may write, with its key on each rail; zero on TCP.
    pub address: u64,
    pub keys: [u32; RAILS],
    /// It is GPU memory that TCP must reach through a copy.
    pub staged: bool,
}

/// Bytes for a path to carry.
#[derive(Clone, Copy, Debug)]
pub struct Transmit {
    /// [`Frame::Eager`], [`Frame::Chunk`] or [`Frame::Mapped`].
    pub header: Frame,
    pub source: Buffer,
    pub remote_address: u64,
    pub remote_key: u32,
}

/// A part of a message, bound for a granted buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub slot: u64,
    pub offset: u32,
    pub len: u32,
    /// It ends the message, though others may arrive after it.
    pub last: bool,
}

/// How much of its message a chunk is, where a message's chunks are counted and none tells the total.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StripePart {
    Whole,
    First { others: u8 },
    Other,
}

/// What the paths have done since they were last asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TrafficCounts {
    /// By rail: the chunks that are known to have arrived, and the eager messages.
    pub bytes: [u64; RAILS],
    /// Bytes that went from GPU to GPU instead.
    pub mapped: u64,
    pub messages: u64,
    /// By rail: the chunks that were unconfirmed when their paths were left.
    pub abandoned: [u64; RAILS],
}

#[cold]
fn dead_request() -> Error {
    Error::argument(
        "test was given a request that is not open; a request dies when it is reported done",
    )
}

#[cold]
fn oversize(len: u32, capacity: u32) -> Error {
    Error::usage(format!(
        "a send of {len} bytes met a receive of {capacity} bytes; check that all ranks make the \
         same calls with the same sizes and NCCL settings"
    ))
}

impl Chunk {
    /// The length of the message, if this chunk tells it.
    pub fn total(&self) -> Option<u32> {
        self.last.then(|| self.offset.saturating_add(self.len))
    }
}
