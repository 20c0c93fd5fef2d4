//! The host's side of `braid_device_queue_t` in `braid_device.h`. Only one side writes each word.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::api::memory::AtomicWords;
use crate::api::{Connection, Memory, Permissions, Result};
use crate::sys::application::{AppContext, Pin};

const CAPACITY: usize = 0;
const TAKEN: usize = 8;
const DONE: usize = 16;
const HAS_FAILED: usize = 24;
const RESERVED: usize = 128;
const ENTRIES: usize = 256;
const ENTRY_BYTES: usize = 64;

pub const WRITE: u64 = 1;
pub const ADD: u64 = 2;
pub const SIGNAL: u64 = 3;

/// An entry as a kernel wrote it. None of its fields has been checked.
pub struct Entry {
    pub verb: u64,
    pub dst: u64,
    pub dst_offset: u64,
    pub src: u64,
    pub src_offset: u64,
    pub amount: u64,
}

pub struct Ring<M: AtomicWords = Memory, P = Pin> {
    // The pin is dropped first, so that the pages are unpinned before they are freed.
    pin: P,
    pages: M,
    capacity: u64,
    taken: u64,
}

impl Ring {
    pub fn new(connection: &Connection, capacity: usize) -> Result<Self> {
        let len = ENTRIES + capacity * ENTRY_BYTES;
        let pages = connection.allocate(len, Permissions::NONE)?;
        pages.atomic(CAPACITY).store(capacity as u64, Release);
        Ok(Self {
            pin: Pin::new(AppContext::current()?, pages.as_ptr() as u64, len)?,
            pages,
            capacity: capacity as u64,
            taken: 0,
        })
    }

    pub fn device_address(&self) -> u64 {
        self.pin.device_address()
    }
}

impl<M: AtomicWords, P> Ring<M, P> {
    /// Counts the entries that kernels have begun to write.
    pub fn reserved(&self) -> u64 {
        self.pages.atomic(RESERVED).load(Acquire)
    }

    pub fn taken(&self) -> u64 {
        self.taken
    }

    pub fn take(&mut self) -> Option<Entry> {
        let start = ENTRIES + (self.taken % self.capacity) as usize * ENTRY_BYTES;
        let field = |index: usize| self.pages.atomic(start + 8 * index);
        // A kernel writes an entry's number last, and the numbers start at 1.
        if field(0).load(Acquire) != self.taken + 1 {
            return None;
        }
        let [verb, dst, dst_offset, src, src_offset, amount] =
            [1, 2, 3, 4, 5, 6].map(|index| field(index).load(Relaxed));
        self.taken += 1;
        self.pages.atomic(TAKEN).store(self.taken, Release);
        Some(Entry {
            verb,
            dst,
            dst_offset,
            src,
            src_offset,
            amount,
        })
    }

    /// Counts the entries that have taken effect.
    pub fn done(&self) -> u64 {
        self.pages.atomic(DONE).load(Relaxed)
    }

    pub fn set_done(&self, count: u64) {
        self.pages.atomic(DONE).store(count, Release);
    }

    /// Releases every kernel that waits.
    pub fn set_failed(&self) {
        self.pages.atomic(HAS_FAILED).store(1, Release);
    }
}

impl<M: AtomicWords, P> Drop for Ring<M, P> {
    /// Releases any kernel that the application has forgotten, because unpinning may wait for it.
    fn drop(&mut self) {
        self.set_failed();
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use std::sync::Arc;
    use std::sync::atomic::Ordering::AcqRel;

    use super::*;
    use crate::sync::AtomicU64;
    use crate::sync::model::{self, Plain};

    type Pages = Arc<[AtomicU64; (ENTRIES + ENTRY_BYTES) / 8]>;

    #[test]
    fn the_host_and_a_kernel_share_the_queue() {
        let models = [entries_arrive_whole, a_flush_sees_what_was_done];
        model::check(&models, &[]);
    }

    fn ring_of_one_entry() -> (Ring<Pages, ()>, Pages) {
        let pages = Arc::new(std::array::from_fn(|_| AtomicU64::new(0)));
        let ring = Ring {
            pin: (),
            pages: pages.clone(),
            capacity: 1,
            taken: 0,
        };
        (ring, pages)
    }

    /// Imitates `braid_post_` with the weakest orderings that its fences give, but does not wait.
    fn post(pages: &Pages, amount: u64) -> bool {
        let place = pages.atomic(RESERVED).fetch_add(1, AcqRel);
        let has_room = place == pages.atomic(TAKEN).load(Acquire);
        if has_room {
            pages.atomic(ENTRIES + 6 * 8).store(amount, Relaxed);
            pages.atomic(ENTRIES).store(place + 1, Release);
        }
        has_room
    }

    /// Loom never lets a load see a later store. So `first` stands for the host's loads of the
    /// first entry, which must precede the stores of the second.
    fn entries_arrive_whole() {
        let ((mut ring, pages), first) = (ring_of_one_entry(), Arc::<Plain>::default());
        let shared = first.clone();
        let kernel = model::spawn(move || {
            post(&pages, 11);
            if post(&pages, 22) {
                shared.write(1);
            }
        });
        first.read();
        for amount in [11, 22] {
            let Some(entry) = ring.take() else { break };
            assert_eq!(entry.amount, amount, "a torn entry");
        }
        kernel.join().unwrap();
    }

    fn a_flush_sees_what_was_done() {
        let ((mut ring, pages), source) = (ring_of_one_entry(), Arc::<Plain>::default());
        let shared = source.clone();
        let kernel = model::spawn(move || {
            shared.write(1);
            post(&pages, 11);
            // This is one round of `braid_device_flush_for`.
            let has_failed = pages.atomic(HAS_FAILED).load(Acquire) != 0;
            if pages.atomic(DONE).load(Acquire) == 1 {
                shared.write(2);
            } else {
                assert!(!has_failed, "a finished write is reported as failed");
            }
        });
        if ring.take().is_some() {
            assert_eq!(source.read(), 1);
            ring.set_done(1);
            ring.set_failed();
        }
        kernel.join().unwrap();
    }
}
