//! Braid's protocol: what the two ends of a link send and decide. That covers matching, credit, the
//! choice of path, migration and replay.
//!
//! The crate has no I/O and no `unsafe`, and its callers pass in the time. A memory address is only
//! a number that the protocol hands to the transports.
#![forbid(unsafe_code)]

mod arena;
mod blocks;
mod budget;
pub mod config;
pub mod control_channel;
mod countdown;
mod eager;
pub mod error;
pub mod frame;
pub mod handshake;
pub mod info;
pub mod linger;
pub mod link;
pub mod listen_addrs;
pub mod liveness;
pub mod message;
pub mod meter;
pub mod migration;
mod numbered;
mod paged_bytes;
pub mod probe_budget;
mod receiver;
pub mod record;
pub mod rehash;
pub mod rma;
pub mod route;
pub mod route_table;
mod schedule;
mod sender;
pub mod shared_meter;
pub mod standby;
#[cfg(test)]
mod tests;
pub mod tuning;
mod unexpected;

pub use arena::PageTrimmer;
pub use budget::EagerBudget;
pub use countdown::Countdown;
pub use paged_bytes::PagedBytes;
pub use receiver::{Receiver, RecvMemory, Sealed};

pub use schedule::{InlineLimits, Striping};
pub use sender::{GroupInfo, Sender};

use serde::{Deserialize, Serialize};

use self::frame::Frame;
use crate::error::Error;

/// The most buffers in one grouped receive.
pub const MAX_GROUP: usize = 8;
/// The most receive requests that may be open on a link.
pub const MAX_RECEIVES: usize = 32;
/// The most buffers that may be posted and unfilled, and the most sends that may be open.
pub const SLOTS: usize = MAX_GROUP * MAX_RECEIVES;
/// The most unconfirmed chunks on one path.
pub const PATH_CHUNKS: usize = 64;
/// The most rails (pairs of NICs) that one link stripes over.
pub const RAILS: usize = 8;
/// Chunks start at multiples of this, so that no LL128 line is split.
pub const CHUNK_ALIGNMENT: u32 = 256;

/// The largest eager message on the inline stream.
pub const EAGER_LIMIT: usize = 64 << 10;
/// The credit for eager messages on the inline stream, in bytes.
const EAGER_BYTES: usize = 512 << 10;
/// The credit for eager messages on a link with no eager window, in messages.
pub const EAGER_MESSAGES: usize = 256;
/// The unit of the eager window, which is the credit for eager messages on bulk streams. It is also
/// the largest such message, and NCCL's largest with its default buffers.
pub const BLOCK_BYTES: usize = 1 << 20;
/// The largest eager window of one link.
pub const MAX_WINDOW_BLOCKS: u32 = 128;

/// The credit for eager messages, in messages, on a link whose window has that many blocks.
pub const fn eager_messages(blocks: usize) -> usize {
    EAGER_MESSAGES + 16 * blocks
}

/// How much of the eager window a message takes. The receiver's buffers have these sizes, so that
/// it can use them again.
pub fn eager_cost(len: usize) -> usize {
    len.next_power_of_two().max(4096)
}

/// A request's number on its link, below [`SLOTS`].
pub type RequestId = u8;
/// A path's position on its link, the same at both ends.
pub type PathId = usize;
/// The number, from 1, of a registration that the sender exports for CUDA IPC.
pub type ExportId = u32;
/// The largest [`ExportId`] that fits in a [`Frame::Mapped`].
pub const MAX_EXPORT_ID: ExportId = u32::MAX >> 1;

/// The caller's memory for one message.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    /// The address of the first byte.
    pub address: u64,
    /// The length of a send, or the capacity of a receive.
    pub len: u32,
    /// The address of the registration that contains the buffer, or zero. The protocol only
    /// compares and copies it. The transports dereference it while the request is open, so it must
    /// come from the link's registrar.
    pub region: usize,
    /// Whether the memory is on a GPU.
    pub on_gpu: bool,
    /// Whether a GPU may read the buffer while it fills, so that no flag may land before its data.
    pub polled: bool,
    /// Whether throughput matters more than latency. A batched send waits for its grant, prefers a
    /// bulk stream, and is written at the next `test`.
    pub is_batched: bool,
    /// The export that contains the buffer if the receiver has mapped it, and otherwise zero.
    pub export: ExportId,
}

/// The receiver's permission to fill one buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// The buffer's number. Buffers are numbered in the order of posting.
    pub slot: u64,
    /// The tag that a send must have to match the buffer.
    pub tag: i32,
    /// The buffer's length.
    pub capacity: u32,
    /// How many eager messages had arrived at the time of the grant. A later one that is already in
    /// flight may fill this buffer.
    pub eager_seen: u64,
    /// How many of the following slots belong to the same receive and are granted with this one.
    /// Zero is always allowed.
    pub followers: u8,
    /// Where the sender writes.
    pub target: Target,
}

/// How the current path set reaches a granted buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    /// The address for RDMA writes, or zero on a stream.
    pub address: u64,
    /// The buffer's remote key on each rail.
    pub keys: [u32; RAILS],
    /// Whether the buffer is GPU memory, which a stream reaches through staging.
    pub staged: bool,
}

/// Bytes for a path to carry.
#[derive(Clone, Copy, Debug)]
pub struct Transmit {
    /// [`Frame::Eager`], [`Frame::Chunk`] or [`Frame::Mapped`].
    pub header: Frame,
    /// The bytes that follow the header.
    pub source: Buffer,
    /// The destination of an RDMA write.
    pub remote_address: u64,
    /// The destination's key on the path's rail.
    pub remote_key: u32,
}

/// Describes a whole message that is sent without waiting for a grant or an acknowledgement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EagerHeader {
    /// The message's position among the link's eager messages, which are matched in that order.
    pub number: u64,
    /// The send's tag.
    pub tag: i32,
    /// The message's length.
    pub len: u32,
    /// The message goes to the first unfilled buffer with its tag from this slot on, because
    /// earlier buffers are matched already, perhaps with chunks on another path.
    pub first_slot: u64,
    /// Whether the message travels on a bulk stream, and so takes a part of the eager window.
    pub is_bulk: bool,
    /// Whether the sender has the grant of `first_slot`, so that a worker may write the message there.
    pub is_granted: bool,
}

/// A part of a message, bound for a granted buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// The slot of the granted buffer.
    pub slot: u64,
    /// The chunk's offset in its message.
    pub offset: u32,
    /// The chunk's length.
    pub len: u32,
    /// Whether the chunk ends the message. Earlier chunks may still arrive after it.
    pub last: bool,
}

/// A chunk's role in a message whose chunks the receiver counts, because none carries the total.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StripePart {
    /// The only chunk.
    Whole,
    /// The chunk at offset zero.
    First {
        /// How many more chunks the message has.
        others: u8,
    },
    /// Any other chunk.
    Other,
}

/// What a link's paths have carried since the counts were last taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TrafficCounts {
    /// The bytes of eager messages and confirmed chunks, by rail.
    pub bytes: [u64; RAILS],
    /// The bytes that CUDA IPC copied from GPU to GPU, on no rail.
    pub mapped: u64,
    /// The messages that completed.
    pub messages: u64,
    /// The bytes of those messages.
    pub message_bytes: u64,
    /// The chunks that were unconfirmed when their paths were ended, by rail.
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
    /// The length of the message, which only its last chunk gives.
    pub fn total(&self) -> Option<u32> {
        self.last.then(|| self.offset.saturating_add(self.len))
    }
}
