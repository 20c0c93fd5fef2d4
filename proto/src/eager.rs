//! The sender's copies of its eager messages, kept until the receiver releases them.

use std::collections::VecDeque;
use std::ops::Range;

use super::arena::Arena;
use super::frame::Frame;
use super::migration::EagerMessage;
use super::{Buffer, EAGER_MESSAGES, Grant, PageTrimmer, RequestId, Transmit};
use crate::error::{Error, Result};

/// Messages are numbered from 0, and `released <= written <= posted`.
#[derive(Default)]
pub struct EagerLog {
    enabled: bool,
    arena: Arena,
    entries: VecDeque<Entry>,
    released: u64,
    written: u64,
    posted: u64,
}

struct Entry {
    request: RequestId,
    tag: i32,
    first_slot: u64,
    range: Range<usize>,
    /// Whether the grant of the buffer that this message fills has arrived.
    matched: bool,
}

impl EagerLog {
    pub fn enable(&mut self, enabled: bool) {
        self.enabled = enabled;
        if enabled {
            self.arena.allocate();
            self.entries.reserve(EAGER_MESSAGES - self.entries.len());
        }
    }

    pub fn has_credit(&self, len: usize) -> bool {
        self.enabled && self.arena.has_room(len) && self.entries.len() < EAGER_MESSAGES
    }

    /// Releases unused pages, and returns whether the log is empty.
    pub fn trim<P: PageTrimmer>(&mut self) -> bool {
        P::release_spare_of_queue(&mut self.entries);
        if self.entries.is_empty() {
            P::release(&mut self.arena.bytes);
        }
        self.entries.is_empty()
    }

    /// How many messages have ever been appended.
    pub fn count(&self) -> u64 {
        self.released + self.entries.len() as u64
    }

    /// Returns the unreleased messages from number `seen` on, and the number of the first.
    pub fn copies(&self, seen: u64) -> (u64, Vec<EagerMessage>) {
        let first = seen.clamp(self.released, self.count());
        let entries = self.entries.iter().skip((first - self.released) as usize);
        let copies = entries.map(|entry| EagerMessage {
            tag: entry.tag,
            first_slot: entry.first_slot,
            bytes: self.arena.bytes[entry.range.clone()].to_vec(),
        });
        (first, copies.collect())
    }

    /// Records that the receiver has the messages below `count`, so that none of them is written
    /// again or matches a later grant. Calls `done` for each request that was still waiting.
    pub fn mark_seen(&mut self, count: u64, mut done: impl FnMut(RequestId)) {
        let count = count.clamp(self.released, self.count());
        self.posted = self.posted.max(count);
        while self.written < count {
            done(self.mark_written());
        }
        let seen = (count - self.released) as usize;
        for entry in self.entries.iter_mut().take(seen) {
            entry.matched = true;
        }
    }

    /// Appends a message, and returns the space that the caller copies it into.
    pub fn append(
        &mut self,
        request: RequestId,
        tag: i32,
        len: usize,
        first_slot: u64,
        matched: bool,
    ) -> &mut [u8] {
        let range = self.arena.take(len);
        self.entries.push_back(Entry {
            request,
            tag,
            first_slot,
            range: range.clone(),
            matched,
        });
        &mut self.arena.bytes[range]
    }

    /// Matches `grant` with a message in flight that will fill its buffer, if there is one.
    pub fn match_grant(&mut self, grant: &Grant) -> bool {
        let seen = grant.eager_seen.saturating_sub(self.released) as usize;
        let mut unseen = self.entries.iter_mut().skip(seen);
        let Some(entry) = unseen.find(|entry| !entry.matched && entry.tag == grant.tag) else {
            return false;
        };
        entry.matched = true;
        true
    }

    /// Returns the next message to write. Its memory stays unchanged until it is released.
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        let entry = self.entries.get((self.posted - self.released) as usize)?;
        self.posted += 1;
        let bytes = &self.arena.bytes[entry.range.clone()];
        let len = bytes.len() as u32;
        Some(Transmit {
            header: Frame::Eager {
                tag: entry.tag,
                len,
                first_slot: entry.first_slot,
            },
            source: Buffer {
                address: bytes.as_ptr() as u64,
                len,
                ..Buffer::default()
            },
            remote_address: 0,
            remote_key: 0,
        })
    }

    /// Records that the kernel has taken the oldest unwritten message, and returns its request.
    pub fn mark_written(&mut self) -> RequestId {
        self.written += 1;
        self.entries[(self.written - 1 - self.released) as usize].request
    }

    pub fn release(&mut self, released: u64) -> Result<()> {
        if !(self.released..=self.written).contains(&released) {
            return Err(Error::violation("credit for messages that were not sent"));
        }
        for entry in self.entries.drain(..(released - self.released) as usize) {
            self.arena.free(entry.range);
        }
        self.released = released;
        Ok(())
    }

    #[cfg(test)]
    pub fn bytes_of(&self, transmit: &Transmit) -> &[u8] {
        let start = (transmit.source.address - self.arena.bytes.as_ptr() as u64) as usize;
        &self.arena.bytes[start..][..transmit.source.len as usize]
    }
}
