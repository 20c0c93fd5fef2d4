//! Room for eager messages, taken and given back in order.

use std::ops::Range;

use super::{EAGER_BYTES, EAGER_LIMIT};

/// A message never wraps, so up to one message's worth may lie unused at the end.
const CAPACITY: usize = EAGER_BYTES + EAGER_LIMIT;

#[derive(Default)]
pub struct Arena {
    pub bytes: Box<[u8]>,
    next: usize,
    used: usize,
}

impl Arena {
    /// Until then it has no room. Its pages are not touched until a message needs them.
    pub fn allocate(&mut self) {
        if self.bytes.is_empty() {
            self.bytes = vec![0; CAPACITY].into();
        }
    }

    pub fn has_room(&self, len: usize) -> bool {
        !self.bytes.is_empty() && len <= EAGER_LIMIT && self.used + len <= EAGER_BYTES
    }

    /// The caller has checked for room.
    pub fn take(&mut self, len: usize) -> Range<usize> {
        if self.used == 0 || self.next + len > CAPACITY {
            self.next = 0;
        }
        self.used += len;
        self.next += len;
        self.next - len..self.next
    }

    pub fn give_back(&mut self, oldest: Range<usize>) {
        self.used -= oldest.len();
    }
}
