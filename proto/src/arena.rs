//! The ring that holds copies of the inline stream's eager messages, and the release of an idle link's pages.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use super::{EAGER_BYTES, EAGER_LIMIT};

/// A message never wraps, so up to one message's worth may lie unused at the end.
const CAPACITY: usize = EAGER_BYTES + EAGER_LIMIT;

/// Returns the pages of unused memory to the kernel. The allocations stay, so that no data call has
/// to allocate.
pub trait PageTrimmer {
    /// Releases the pages of `bytes`, whose contents may be lost.
    fn release(bytes: &mut [u8]);

    /// Releases the pages of the vector's spare capacity.
    fn release_spare<T>(items: &mut Vec<T>);

    /// Releases the pages of the queue's spare capacity.
    fn release_spare_of_queue<T>(queue: &mut VecDeque<T>) {
        // Both conversions keep the allocation.
        let mut items = Vec::from(mem::take(queue));
        Self::release_spare(&mut items);
        *queue = items.into();
    }
}

/// A byte ring whose ranges are freed in the order in which they were taken.
#[derive(Default)]
pub struct Arena {
    pub bytes: Box<[u8]>,
    next: usize,
    used: usize,
}

impl Arena {
    /// Allocates the ring. Its pages are not touched until a message needs them.
    pub fn allocate(&mut self) {
        if self.bytes.is_empty() {
            self.bytes = vec![0; CAPACITY].into();
        }
    }

    pub fn has_room(&self, len: usize) -> bool {
        !self.bytes.is_empty() && len <= EAGER_LIMIT && self.used + len <= EAGER_BYTES
    }

    /// Takes `len` bytes. The caller has checked [`Arena::has_room`].
    pub fn take(&mut self, len: usize) -> Range<usize> {
        if self.used == 0 || self.next + len > CAPACITY {
            self.next = 0;
        }
        self.used += len;
        self.next += len;
        self.next - len..self.next
    }

    /// Frees the oldest range, which has that length.
    pub fn free(&mut self, len: usize) {
        self.used -= len;
    }
}
