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
    place: Range<usize>,
    /// The grant of its buffer has been seen.
    paired: bool,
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

    /// Returns whether it is empty.
    pub fn trim<P: PageTrimmer>(&mut self) -> bool {
        P::release_spare_of_queue(&mut self.entries);
        if self.entries.is_empty() {
            P::release(&mut self.arena.bytes);
        }
        self.entries.is_empty()
    }

    /// How many messages there have been.
    pub fn count(&self) -> u64 {
        self.released + self.entries.len() as u64
    }

    /// The messages from number `seen` on that are not released, and the number of the first.
    pub fn copies(&self, seen: u64) -> (u64, Vec<EagerMessage>) {
        let first = seen.clamp(self.released, self.count());
        let entries = self.entries.iter().skip((first - self.released) as usize);
        let copies = entries.map(|entry| EagerMessage {
            tag: entry.tag,
            first_slot: entry.first_slot,
            bytes: self.arena.bytes[entry.place.clone()].to_vec(),
        });
        (first, copies.collect())
    }

    /// The receiver has the messages below `count`, so none of them is left to write, or to claim
    /// a later grant. Reports the requests that were still waiting.
    pub fn mark_seen(&mut self, count: u64, mut done: impl FnMut(RequestId)) {
        let count = count.clamp(self.released, self.count());
        self.posted = self.posted.max(count);
        while self.written < count {
            done(self.mark_written());
        }
        let seen = self
            .entries
            .iter_mut()
            .take((count - self.released) as usize);
        seen.for_each(|entry| entry.paired = true);
    }

    /// Returns the room for the caller to copy the message into.
    pub fn append(
        &mut self,
        request: RequestId,
        tag: i32,
        len: usize,
        first_slot: u64,
        paired: bool,
    ) -> &mut [u8] {
        let place = self.arena.take(len);
        self.entries.push_back(Entry {
            request,
            tag,
            first_slot,
            place: place.clone(),
            paired,
        });
        &mut self.arena.bytes[place]
    }

    /// Whether a message that is on its way already will fill this buffer.
    pub fn claims(&mut self, grant: &Grant) -> bool {
        let seen = grant.eager_seen.saturating_sub(self.released) as usize;
        let mut unseen = self.entries.iter_mut().skip(seen);
        let entry = unseen.find(|entry| !entry.paired && entry.tag == grant.tag);
        entry.map(|entry| entry.paired = true).is_some()
    }

    /// The piece's memory stays as it is until the message is released.
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        let entry = self.entries.get((self.posted - self.released) as usize)?;
        self.posted += 1;
        let bytes = &self.arena.bytes[entry.place.clone()];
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

    /// The oldest unwritten message is now the kernel's to deliver. Returns its request.
    pub fn mark_written(&mut self) -> RequestId {
        self.written += 1;
        self.entries[(self.written - 1 - self.released) as usize].request
    }

    pub fn release(&mut self, released: u64) -> Result<()> {
        if !(self.released..=self.written).contains(&released) {
            return Err(Error::violation("credit for messages that were not sent"));
        }
        for entry in self.entries.drain(..(released - self.released) as usize) {
            self.arena.give_back(entry.place);
        }
        self.released = released;
        Ok(())
    }

    #[cfg(test)]
    pub fn bytes_of(&self, piece: &Transmit) -> &[u8] {
        let start = (piece.source.address - self.arena.bytes.as_ptr() as u64) as usize;
        &self.arena.bytes[start..][..piece.source.len as usize]
    }
}
