//! The frames of an established link, 32 bytes each on the wire.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::migration::RecvWatermark;
use super::{BLOCK_BYTES, Chunk, EAGER_LIMIT, EagerHeader, ExportId, Grant, Target};
use crate::error::{Error, Result};

/// The length of an encoded [`Frame`].
pub const FRAME_BYTES: usize = 32;

/// The header of data on a path, or a flow-control message between a link's two ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A whole message follows.
    Eager(EagerHeader),
    /// The chunk's bytes follow.
    Chunk(Chunk),
    /// The chunk's bytes are at this address in the sender's host memory.
    Pull(Chunk, u64),
    /// The chunk's bytes are at this address in an export that the receiver has mapped.
    Mapped(Chunk, ExportId, u64),
    /// The receiver grants a buffer.
    Grant(Grant),
    /// The receiver acknowledges chunks.
    Ack {
        /// The path that carried the chunks.
        path: u32,
        /// How many chunks have ever arrived on that path.
        chunks: u64,
    },
    /// The receiver returns eager credit.
    Credit {
        /// How many eager messages the receiver has ever released.
        released: u64,
    },
    /// The receiver stops granting, because no recent message has needed a grant.
    GrantsPaused,
    /// The sender needs grants again.
    GrantRequest,
    /// What has arrived, sent on the new control stream during a migration. It replaces the answer
    /// to the commit if the receiver exits first.
    RecvWatermark(RecvWatermark),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct WireFrame {
    kind: U32,
    words: [U32; 3],
    quads: [U64; 2],
}

impl Frame {
    /// Encodes the frame. A grant loses its `followers`, address and keys, which streams do not
    /// use.
    pub fn encode(self) -> [u8; FRAME_BYTES] {
        let (kind, words, quads) = match self {
            Self::Eager(eager) => (
                1,
                [
                    eager.tag as u32,
                    eager.len,
                    u32::from(eager.is_bulk) | u32::from(eager.is_granted) << 1,
                ],
                [eager.first_slot, eager.number],
            ),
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
            Self::Mapped(chunk, export, address) => (
                9,
                [chunk.offset, chunk.len, export << 1 | u32::from(chunk.last)],
                [chunk.slot, address],
            ),
        };
        zerocopy::transmute!(WireFrame {
            kind: U32::new(kind),
            words: words.map(U32::new),
            quads: quads.map(U64::new)
        })
    }

    /// Decodes a frame, and rejects any bytes that [`Frame::encode`] does not produce.
    pub fn decode(bytes: [u8; FRAME_BYTES]) -> Result<Self> {
        let raw: WireFrame = zerocopy::transmute!(bytes);
        let chunk = |slot, offset, len, last: u32| Chunk {
            slot,
            offset,
            len,
            last: last == 1,
        };
        Ok(
            match (
                raw.kind.get(),
                raw.words.map(U32::get),
                raw.quads.map(U64::get),
            ) {
                (1, [tag, len, flags @ 0..=3], [first_slot, number])
                    if len as usize <= [EAGER_LIMIT, BLOCK_BYTES][flags as usize & 1] =>
                {
                    Self::Eager(EagerHeader {
                        number,
                        tag: tag as i32,
                        len,
                        first_slot,
                        is_bulk: flags & 1 != 0,
                        is_granted: flags & 2 != 0,
                    })
                }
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
                (9, [offset, len, export_and_last], [slot, address]) => Self::Mapped(
                    chunk(slot, offset, len, export_and_last & 1),
                    export_and_last >> 1,
                    address,
                ),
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

    /// The error for a frame that is not valid on the stream where it arrived.
    pub fn misplaced(self) -> Error {
        Error::violation(format_args!("a misplaced frame, {self:?}"))
    }
}
