//! The granted buffers of a link, where threads that do not hold the link's lock can find them.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::spares::Spares;
use crate::error::{Error, Result};
use crate::protocol::{Buffer, CHUNK_ALIGNMENT, Chunk, SLOTS};
use crate::sync::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

const WRITERS: u64 = 0xff;
const OPEN: u64 = 0x100;
const SLOT_SHIFT: u32 = 9;

pub struct Targets {
    slots: [Target; SLOTS],
    is_source_unreadable: AtomicBool,
    /// Where eager messages of bulk streams land, since they have no granted buffer.
    pub spares: Spares,
}

#[derive(Default)]
struct Target {
    /// The slot's number, whether it is open, and how many streams are writing it.
    state: AtomicU64,
    address: AtomicU64,
    capacity: AtomicU32,
    polled: AtomicBool,
    /// The buffer's region if the buffer is on a GPU, and otherwise zero.
    region: AtomicUsize,
}

/// The right to write one chunk's bytes, until [`Targets::end_write`].
pub struct WriteGuard {
    pub chunk: Chunk,
    /// The chunk's part of the buffer.
    pub place: Buffer,
}

impl Default for Targets {
    fn default() -> Self {
        Self {
            slots: std::array::from_fn(|_| Target::default()),
            is_source_unreadable: AtomicBool::new(false),
            spares: Spares::default(),
        }
    }
}

impl Targets {
    /// # Safety
    /// The buffer may be written, and its region lives, until [`Targets::seal`] or until every
    /// reader is dropped.
    pub unsafe fn expose(&self, slot: u64, buffer: &Buffer) {
        let target = self.target(slot);
        target.address.store(buffer.address, Relaxed);
        target.capacity.store(buffer.len, Relaxed);
        target.polled.store(buffer.polled, Relaxed);
        let region = if buffer.on_gpu { buffer.region } else { 0 };
        target.region.store(region, Relaxed);
        target.state.store(open(slot), Release);
    }

    /// Ends all writing of the buffer. Fails if a stream is still writing it.
    pub fn seal(&self, slot: u64) -> Result<()> {
        let state = &self.target(slot).state;
        match state.compare_exchange(open(slot), 0, AcqRel, Acquire) {
            Ok(_) => Ok(()),
            Err(_) => Err(Error::violation("more chunks than their message has")),
        }
    }

    pub fn begin_write(&self, chunk: Chunk) -> Result<WriteGuard> {
        let target = self.target(chunk.slot);
        // `WRITERS` can count a guard for each of a link's streams, and a batch of mapped chunks.
        let add_writer = |state| (state & !WRITERS == open(chunk.slot)).then_some(state + 1);
        let added = target.state.fetch_update(Acquire, Relaxed, add_writer);
        if added.is_err() {
            return Err(Error::violation("data for a buffer that is not granted"));
        }
        let end = u64::from(chunk.offset) + u64::from(chunk.len);
        if end > target.capacity.load(Relaxed).into()
            || !chunk.offset.is_multiple_of(CHUNK_ALIGNMENT)
        {
            return Err(Error::violation("a chunk that does not fit its buffer"));
        }
        let region = target.region.load(Relaxed);
        let place = Buffer {
            address: target.address.load(Relaxed) + u64::from(chunk.offset),
            len: chunk.len,
            region,
            on_gpu: region != 0,
            polled: target.polled.load(Relaxed),
            ..Buffer::default()
        };
        Ok(WriteGuard { chunk, place })
    }

    pub fn end_write(&self, guard: WriteGuard) -> Chunk {
        self.target(guard.chunk.slot).state.fetch_sub(1, Release);
        guard.chunk
    }

    /// Records that the kernel refused to read one of the sender's buffers, as it does for a
    /// device's memory. A replay must then come through the ring.
    pub fn mark_source_unreadable(&self) {
        self.is_source_unreadable.store(true, Release);
    }

    pub fn is_source_unreadable(&self) -> bool {
        self.is_source_unreadable.load(Acquire)
    }

    fn target(&self, slot: u64) -> &Target {
        &self.slots[slot as usize % SLOTS]
    }
}

fn open(slot: u64) -> u64 {
    slot << SLOT_SHIFT | OPEN
}

#[cfg(all(test, loom))]
mod loom_tests {
    use std::sync::Arc;

    use super::*;
    use crate::sync::model::{self, Plain};

    /// Both slots have the same entry of the table.
    const REUSED: [u64; 2] = [0, SLOTS as u64];

    #[test]
    fn a_buffer_is_written_only_while_it_is_open() {
        model::check(&[chunks_come_at_any_time], &[]);
    }

    fn chunks_come_at_any_time() {
        let state = Arc::<(Targets, [Plain; 2])>::default();
        let shared = state.clone();
        let worker = model::spawn(move || {
            let (targets, buffers) = &*shared;
            for (slot, buffer) in REUSED.into_iter().zip(buffers) {
                let chunk = Chunk {
                    slot,
                    len: 1,
                    offset: 0,
                    last: true,
                };
                if let Ok(guard) = targets.begin_write(chunk) {
                    assert_eq!(guard.place.address, 100 + slot, "another slot's buffer");
                    buffer.write(2);
                    targets.end_write(guard);
                }
            }
        });
        let (targets, buffers) = &*state;
        for (slot, buffer) in REUSED.into_iter().zip(buffers) {
            buffer.write(1);
            let granted = Buffer {
                address: 100 + slot,
                len: 1,
                ..Buffer::default()
            };
            // SAFETY: nothing uses the address.
            unsafe { targets.expose(slot, &granted) };
            if targets.seal(slot).is_err() {
                break;
            }
            buffer.write(3);
        }
        worker.join().unwrap();
    }
}
