//! The 32-bit immediate value that tells the receiver of a chunk: 2 bits of kind, 8 of slot and 22
//! of length or offset.

use crate::protocol::{CHUNK_ALIGNMENT, Chunk};

pub const MAX_CHUNK: u32 = 2 << 20;
/// Twice the chunks' alignment, so that a count of them can reach 1 GiB.
pub const BLOCK: u32 = 2 * CHUNK_ALIGNMENT;
const VALUE_BITS: u32 = 22;

// The kinds.
const LAST: u32 = 0;
const PART: u32 = 1;
const OFFSET: u32 = 2;
const LONG: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    Part {
        slot: u8,
        len: u32,
    },
    /// Ends a message. It starts where the path's [`Cursor`] stands.
    Last {
        slot: u8,
        len: u32,
    },
    /// Moves the cursor, for the last chunk that follows.
    Offset {
        slot: u8,
        offset: u32,
    },
    /// A message in one chunk, longer than [`MAX_CHUNK`]: so many bytes, in whole [`BLOCK`]s, and
    /// then those of the write that carries this.
    Long {
        slot: u8,
        before: u32,
    },
}

/// Where a message's last chunk is taken to start: after the run of its parts that came just before
/// it on the path. Both ends keep one, so an offset is sent only where that is wrong.
#[derive(Default)]
pub struct Cursor {
    slot: u8,
    offset: u32,
}

impl Cursor {
    /// The notice that must go ahead of the chunk, if any, and the chunk's own.
    #[inline(always)]
    pub fn announce(&mut self, chunk: Chunk) -> (Option<Notice>, Notice) {
        let (slot, offset, len) = (chunk.slot as u8, chunk.offset, chunk.len);
        if !chunk.last {
            self.advance(slot, len);
            return (None, Notice::Part { slot, len });
        }
        let ahead = (self.take(slot) != offset).then_some(Notice::Offset { slot, offset });
        (ahead, Notice::Last { slot, len })
    }

    /// The slot and length of the chunk that has arrived, if one has, and its message's length if
    /// it is the last. `written` is the length of the notice's own write.
    #[inline(always)]
    pub fn follow(&mut self, notice: Notice, written: u32) -> Option<(u8, u32, Option<u32>)> {
        match notice {
            Notice::Last { slot, len } => {
                Some((slot, len, Some(self.take(slot).saturating_add(len))))
            }
            Notice::Part { slot, len } => {
                self.advance(slot, len);
                Some((slot, len, None))
            }
            Notice::Offset { slot, offset } => {
                *self = Self { slot, offset };
                None
            }
            Notice::Long { slot, before } => {
                let len = before.saturating_add(written);
                Some((slot, len, Some(len)))
            }
        }
    }

    /// What [`Cursor::follow`] would find, sooner, where that is a whole message: its slot and length.
    #[inline(always)]
    pub fn whole_message(&self, immediate: u32, written: u32) -> Option<(u8, u32)> {
        match fields(immediate) {
            (LAST, slot, len) if self.offset == 0 => Some((slot, len)),
            (LONG, slot, blocks) => Some((slot, written.saturating_add(blocks * BLOCK))),
            _ => None,
        }
    }

    fn advance(&mut self, slot: u8, len: u32) {
        let offset = self.take(slot).saturating_add(len);
        *self = Self { slot, offset };
    }

    fn take(&mut self, slot: u8) -> u32 {
        let offset = std::mem::take(&mut self.offset);
        if slot == self.slot { offset } else { 0 }
    }
}

impl Notice {
    /// In network byte order, as verbs takes it.
    pub fn encode(self) -> u32 {
        let (kind, slot, value) = match self {
            Self::Last { slot, len } => (LAST, slot, len),
            Self::Part { slot, len } => (PART, slot, len),
            Self::Offset { slot, offset } => (OFFSET, slot, offset / CHUNK_ALIGNMENT),
            Self::Long { slot, before } => (LONG, slot, before / BLOCK),
        };
        (kind << 30 | u32::from(slot) << VALUE_BITS | value).to_be()
    }

    #[inline(always)]
    pub fn decode(immediate: u32) -> Self {
        let (kind, slot, value) = fields(immediate);
        match kind {
            LAST => Self::Last { slot, len: value },
            PART => Self::Part { slot, len: value },
            OFFSET => Self::Offset {
                slot,
                offset: value * CHUNK_ALIGNMENT,
            },
            _ => Self::Long {
                slot,
                before: value * BLOCK,
            },
        }
    }
}

/// The kind, the slot and the value.
#[inline(always)]
fn fields(immediate: u32) -> (u32, u8, u32) {
    let bits = u32::from_be(immediate);
    (
        bits >> 30,
        (bits >> VALUE_BITS) as u8,
        bits % (1 << VALUE_BITS),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_extremes_survive_the_wire() {
        for notice in [
            Notice::Last { slot: 0, len: 0 },
            Notice::Last {
                slot: 255,
                len: MAX_CHUNK,
            },
            Notice::Part {
                slot: 255,
                len: MAX_CHUNK,
            },
            Notice::Offset {
                slot: 255,
                offset: (1 << 30) - CHUNK_ALIGNMENT,
            },
            Notice::Long {
                slot: 255,
                before: 1 << 30,
            },
        ] {
            assert_eq!(Notice::decode(notice.encode()), notice);
        }
    }

    #[test]
    fn an_offset_is_sent_only_where_the_parts_before_do_not_tell_it() {
        let (mut sender, mut receiver) = (Cursor::default(), Cursor::default());
        for (slot, offset, last, needs_offset) in [
            (1, 0, false, false),
            (1, 512, false, false),
            (1, 1024, true, false),
            // The part between went by another path.
            (2, 0, false, false),
            (2, 1024, true, true),
            // So did the last chunk of this one, and the parts of a later one.
            (3, 0, false, false),
            (4, 0, true, false),
            (5, 512, true, true),
            // These two slots end in the same bits.
            (6, 0, false, false),
            (262, 0, true, true),
        ] {
            let chunk = Chunk {
                slot,
                offset,
                len: 512,
                last,
            };
            let (ahead, notice) = sender.announce(chunk);
            assert_eq!(ahead.is_some(), needs_offset, "{chunk:?}");
            assert_eq!(ahead.and_then(|ahead| receiver.follow(ahead, 0)), None);
            assert_eq!(
                receiver.follow(notice, 512),
                Some((slot as u8, 512, chunk.total()))
            );
        }
    }
}
