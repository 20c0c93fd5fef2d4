//! Eager messages that arrived before their receive was posted, and the credit that they hold.

use std::collections::VecDeque;
use std::ops::Range;

use super::arena::Arena;
use super::{EAGER_BYTES, EAGER_MESSAGES, PageTrimmer};
use crate::error::{Error, Result};

#[derive(Default)]
pub struct UnexpectedQueue {
    arena: Arena,
    entries: VecDeque<Entry>,
    seen: u64,
    reported: u64,
    unreported_bytes: usize,
}

struct Entry {
    number: u64,
    /// `None` once the message is delivered.
    tag: Option<i32>,
    range: Range<usize>,
}

impl UnexpectedQueue {
    pub fn allocate(&mut self) {
        self.arena.allocate();
        self.entries.reserve(EAGER_MESSAGES - self.entries.len());
    }

    pub fn trim<P: PageTrimmer>(&mut self) {
        P::release_spare_of_queue(&mut self.entries);
        if self.entries.is_empty() {
            P::release(&mut self.arena.bytes);
        }
    }

    /// How many eager messages have arrived.
    pub fn seen(&self) -> u64 {
        self.seen
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Counts a message that went straight to its buffer.
    pub fn count_expected(&mut self, len: usize) {
        self.seen += 1;
        self.unreported_bytes += len;
    }

    pub fn push(&mut self, tag: i32, bytes: &[u8]) -> Result<()> {
        if !self.arena.has_room(bytes.len()) || self.entries.len() == EAGER_MESSAGES {
            return Err(Error::violation("more eager data than it has credit for"));
        }
        let range = self.arena.take(bytes.len());
        self.arena.bytes[range.clone()].copy_from_slice(bytes);
        self.entries.push_back(Entry {
            number: self.seen,
            tag: Some(tag),
            range,
        });
        self.seen += 1;
        Ok(())
    }

    /// Removes the oldest message with this tag.
    pub fn take(&mut self, tag: i32) -> Option<&[u8]> {
        let entry = self
            .entries
            .iter_mut()
            .find(|entry| entry.tag == Some(tag))?;
        entry.tag = None;
        let range = entry.range.clone();
        self.unreported_bytes += range.len();
        while let Some(Entry {
            tag: None, range, ..
        }) = self.entries.front()
        {
            self.arena.free(range.clone());
            self.entries.pop_front();
        }
        Some(&self.arena.bytes[range])
    }

    /// Returns the count of released messages once a quarter of the credit can be returned.
    pub fn credit_due(&mut self) -> Option<u64> {
        let messages = (self.released() - self.reported) as usize;
        let due = messages >= EAGER_MESSAGES / 4
            || messages > 0 && self.unreported_bytes >= EAGER_BYTES / 4;
        due.then(|| self.report())
    }

    /// Makes [`UnexpectedQueue::credit_due`] return any released credit, however little.
    pub fn force_credit(&mut self) {
        if self.released() > self.reported {
            self.unreported_bytes = EAGER_BYTES;
        }
    }

    /// Returns the count of released messages, which the caller sends to the sender.
    pub fn report(&mut self) -> u64 {
        self.reported = self.released();
        self.unreported_bytes = 0;
        self.reported
    }

    fn released(&self) -> u64 {
        self.entries.front().map_or(self.seen, |entry| entry.number)
    }
}
