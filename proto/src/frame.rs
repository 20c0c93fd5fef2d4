//! The frames of an established link, 32 bytes each on the wire.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::migration::RecvWatermark;
use super::{Chunk, EAGER_LIMIT, ExportId, Grant, Target};
use crate::error::{Error, Result};

pub const FRAME_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A whole message follows. It goes to the first unfilled buffer with its tag, from
    /// `first_slot` on: earlier ones are spoken for, perhaps by chunks on another path.
    Eager {
        tag: i32,
        len: u32,
        first_slot: u64,
    },
    /// The chunk's bytes follow.
    Chunk(Chunk),
    /// The chunk's bytes are at that address in the sender's memory.
    Pull(Chunk, u64),
    /// Likewise, in GPU memory that the receiver has mapped.
    Mapped(Chunk, ExportId, u64),
    Grant(Grant),
    /// So many chunks, in all, have arrived on that path.
    Ack {
        path: u32,
        chunks: u64,
    },
    /// So many eager messages, in all, need no more room at the receiver.
    Credit {
        released: u64,
    },
    /// The receiver stops granting, since nothing has needed a grant for a while.
    GrantsPaused,
    /// The sender needs grants again.
    GrantRequest,
    /// What has arrived during a migration, on the new paths' control stream. It stands in for the
    /// answer to the commit if the receiver exits first.
    RecvWatermark(RecvWatermark),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Raw {
    kind: U32,
    short: [U32; 3],
    long: [U64; 2],
}

impl Frame {
    pub fn encode(self) -> [u8; FRAME_BYTES] {
        let (kind, short, long) = match self {
            Self::Eager {
                tag,
                len,
                first_slot,
            } => (1, [tag as u32, len, 0], [first_slot, 0]),
            Self::Chunk(chunk) => (
                2,
                [chunk.offset, chunk.len, chunk.last.into()],
                [chunk.slot, 0],
            ),
            Self::Grant(grant) => (
                3,
                [grant.tag as u32, grant.capacity, grant.target.staged.into()],
                [grant.slot, grant.eager_seen],
            ),
            Self::Ack { path, chunks } => (4, [path, 0, 0], [chunks, 0]),
            Self::Credit { released } => (5, [0; 3], [released, 0]),
            Self::GrantsPaused => (6, [0; 3], [0; 2]),
            Self::GrantRequest => (7, [0; 3], [0; 2]),
            Self::RecvWatermark(seen) => (10, [0; 3], [seen.eager, seen.first_slot]),
            Self::Pull(chunk, address) => (
                8,
                [chunk.offset, chunk.len, chunk.last.into()],
                [chunk.slot, address],
            ),
            Self::Mapped(chunk, share, address) => (
                9,
                [chunk.offset, chunk.len, share << 1 | u32::from(chunk.last)],
                [chunk.slot, address],
            ),
        };
        zerocopy::transmute!(Raw {
            kind: U32::new(kind),
            short: short.map(U32::new),
            long: long.map(U64::new)
        })
    }

    pub fn decode(bytes: [u8; FRAME_BYTES]) -> Result<Self> {
        let raw: Raw = zerocopy::transmute!(bytes);
        let chunk = |slot, offset, len, last: u32| Chunk {
            slot,
            offset,
            len,
            last: last == 1,
        };
        Ok(
            match (
                raw.kind.get(),
                raw.short.map(U32::get),
                raw.long.map(U64::get),
            ) {
                (1, [tag, len, 0], [first_slot, 0]) if len as usize <= EAGER_LIMIT => Self::Eager {
                    tag: tag as i32,
                    len,
                    first_slot,
                },
                (2, [offset, len, last @ 0..=1], [slot, 0]) => {
                    Self::Chunk(chunk(slot, offset, len, last))
                }
                (3, [tag, capacity, staged @ 0..=1], [slot, eager_seen]) => Self::Grant(Grant {
                    slot,
                    tag: tag as i32,
                    capacity,
                    eager_seen,
                    followers: 0,
                    target: Target {
                        staged: staged == 1,
                        ..Target::default()
                    },
                }),
                (4, [path, 0, 0], [chunks, 0]) => Self::Ack { path, chunks },
                (5, [0, 0, 0], [released, 0]) => Self::Credit { released },
                (6, [0, 0, 0], [0, 0]) => Self::GrantsPaused,
                (7, [0, 0, 0], [0, 0]) => Self::GrantRequest,
                (8, [offset, len, last @ 0..=1], [slot, address]) => {
                    Self::Pull(chunk(slot, offset, len, last), address)
                }
                (9, [offset, len, both], [slot, address]) => {
                    Self::Mapped(chunk(slot, offset, len, both & 1), both >> 1, address)
                }
                (10, [0, 0, 0], [eager, first_slot]) => {
                    Self::RecvWatermark(RecvWatermark { eager, first_slot })
                }
                (kind, ..) => {
                    return Err(Error::violation(format_args!(
                        "a malformed frame of kind {kind}"
                    )));
                }
            },
        )
    }

    /// The error for a frame that has no business where it arrived.
    pub fn misplaced(self) -> Error {
        Error::violation(format_args!("a misplaced frame, {self:?}"))
    }
}
