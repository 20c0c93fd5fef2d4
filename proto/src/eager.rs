//! The sender's copies of its eager messages, kept until the receiver releases them.
//!
//! Only a commit uses a copy. A path reads the caller's buffer, so the copy can be made while the
//! message is already on its way.

use std::collections::VecDeque;
use std::ops::Range;

use super::arena::Arena;
use super::blocks::{self, Blocks};
use super::migration::EagerMessage;
use super::{Buffer, EagerHeader, Grant, PageTrimmer, RequestId, eager_messages};
use crate::error::{Error, Result};

/// Messages are numbered from 0, and `released <= written <= posted`.
#[derive(Default)]
pub struct EagerLog {
    enabled: bool,
    arena: Arena,
    blocks: Blocks,
    entries: VecDeque<Entry>,
    released: u64,
    /// The receiver has released the messages below this. A worker may report its write later.
    credited: u64,
    /// The kernel has taken every message below this.
    written: u64,
    posted: u64,
    /// The address of the newest message, until its copy is made.
    unsaved: Option<u64>,
}

/// The streams that carry an eager message. Each kind has its own credit.
#[derive(Clone, Copy, PartialEq)]
pub enum Carrier {
    Inline,
    Bulk,
}

struct Entry {
    request: RequestId,
    tag: i32,
    first_slot: u64,
    is_granted: bool,
    place: Place,
    /// Whether the grant of the buffer that this message fills has arrived.
    matched: bool,
    is_written: bool,
}

enum Place {
    Arena(Range<usize>),
    Blocks(blocks::Place),
}

impl EagerLog {
    pub fn enable(&mut self, enabled: bool) {
        self.enabled = enabled;
        if enabled {
            self.arena.allocate();
            self.reserve_entries();
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled
    }

    /// Sets the eager window, in blocks.
    pub fn resize_window(&mut self, blocks: u32) {
        self.blocks.resize(blocks as usize);
        self.reserve_entries();
    }

    /// The blocks that are allocated, which exceed a window that has shrunk until they drain.
    pub fn blocks(&self) -> u32 {
        self.blocks.count() as u32
    }

    pub fn has_credit(&self, carrier: Carrier, len: usize) -> bool {
        let has_room = match carrier {
            Carrier::Inline => self.arena.has_room(len),
            Carrier::Bulk => self.blocks.has_room(len),
        };
        self.enabled && has_room && self.entries.len() < eager_messages(self.blocks.limit())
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

    /// Whether a message has yet to be given to the kernel.
    pub fn has_unwritten(&self) -> bool {
        self.written < self.count()
    }

    /// Returns the unreleased messages from number `seen` on.
    pub fn copies(&self, seen: u64) -> Vec<EagerMessage> {
        let copy = |number| EagerMessage {
            header: self.header(number),
            bytes: self.bytes(number).into(),
        };
        let end = self.count() - u64::from(self.unsaved.is_some());
        (seen.max(self.credited)..end).map(copy).collect()
    }

    /// Records that the receiver has the messages below `count`, so that none of them is written
    /// again or matches a later grant. Calls `done` for each request that was still waiting.
    pub fn mark_seen(&mut self, count: u64, done: impl FnMut(RequestId)) {
        let count = count.clamp(self.released, self.count());
        self.posted = self.posted.max(count);
        let seen = (count - self.released) as usize;
        for entry in self.entries.iter_mut().take(seen) {
            (entry.matched, entry.is_written) = (true, true);
        }
        self.advance_written(done);
    }

    /// Appends a message, which [`EagerLog::save`] must copy before the next call of this.
    pub fn append(
        &mut self,
        carrier: Carrier,
        (request, tag, buffer): (RequestId, i32, &Buffer),
        first_slot: u64,
        is_granted: bool,
    ) {
        let (len, earlier) = (buffer.len as usize, self.unsaved.replace(buffer.address));
        assert!(earlier.is_none(), "an eager message was not copied");
        let place = match carrier {
            Carrier::Inline => Place::Arena(self.arena.take(len)),
            Carrier::Bulk => Place::Blocks(self.blocks.take(len)),
        };
        self.entries.push_back(Entry {
            request,
            tag,
            first_slot,
            is_granted,
            place,
            matched: is_granted,
            is_written: false,
        });
    }

    /// Gives `copy` the address of the newest message and the space for it, unless that is done.
    pub fn save(&mut self, copy: impl FnOnce(u64, &mut [u8])) {
        let (Some(address), Some(entry)) = (self.unsaved.take(), self.entries.back()) else {
            return;
        };
        match &entry.place {
            Place::Arena(range) => copy(address, &mut self.arena.bytes[range.clone()]),
            Place::Blocks(place) => copy(address, self.blocks.get_mut(place)),
        }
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

    /// The header of the message that is still to be saved.
    pub fn newest_header(&self) -> Option<EagerHeader> {
        self.unsaved.map(|_| self.header(self.count() - 1))
    }

    /// The header of the oldest message that no path has been given.
    #[inline(always)]
    pub fn next_header(&self) -> Option<EagerHeader> {
        (self.posted < self.count()).then(|| self.header(self.posted))
    }

    /// Records that a path has the message of [`EagerLog::next_header`], and returns its request.
    pub fn mark_posted(&mut self) -> RequestId {
        self.posted += 1;
        self.entry(self.posted - 1).request
    }

    /// Records that the kernel has taken the message whose number has these low bits. Sends are
    /// `done` in order, since the receiver can use no message before it has all earlier ones.
    pub fn mark_written(&mut self, low_bits: u32, done: impl FnMut(RequestId)) {
        let index = low_bits.wrapping_sub(self.released as u32);
        self.entries[index as usize].is_written = true;
        self.advance_written(done);
    }

    /// Credit comes both on a stream and in control messages, so it may be out of date.
    pub fn release(&mut self, released: u64) -> Result<()> {
        if released > self.posted {
            return Err(Error::violation("credit for messages that were not sent"));
        }
        self.credited = self.credited.max(released);
        self.free_credited();
        Ok(())
    }

    fn bytes(&self, number: u64) -> &[u8] {
        match &self.entry(number).place {
            Place::Arena(range) => &self.arena.bytes[range.clone()],
            Place::Blocks(place) => self.blocks.get(place),
        }
    }

    fn advance_written(&mut self, mut done: impl FnMut(RequestId)) {
        while self.has_unwritten() && self.entry(self.written).is_written {
            done(self.entry(self.written).request);
            self.written += 1;
        }
        self.free_credited();
    }

    fn free_credited(&mut self) {
        let end = self.credited.min(self.written);
        for entry in self.entries.drain(..(end - self.released) as usize) {
            match entry.place {
                Place::Arena(range) => self.arena.free(range.len()),
                Place::Blocks(_) => self.blocks.free_oldest(),
            }
        }
        self.released = end;
    }

    fn reserve_entries(&mut self) {
        let most = eager_messages(self.blocks.limit());
        self.entries
            .reserve(most.saturating_sub(self.entries.len()));
    }

    fn entry(&self, number: u64) -> &Entry {
        &self.entries[(number - self.released) as usize]
    }

    fn header(&self, number: u64) -> EagerHeader {
        let entry = self.entry(number);
        EagerHeader {
            number,
            tag: entry.tag,
            len: self.bytes(number).len() as u32,
            first_slot: entry.first_slot,
            is_bulk: matches!(entry.place, Place::Blocks(_)),
            is_granted: entry.is_granted,
        }
    }
}
