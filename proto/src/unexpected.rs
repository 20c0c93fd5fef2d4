//! Eager messages that arrived before their turn or before their receive was posted, and the credit
//! that they hold.

use std::collections::VecDeque;
use std::ops::Range;

use super::arena::Arena;
use super::migration::EagerMessage;
use super::{
    BLOCK_BYTES, EAGER_BYTES, EAGER_MESSAGES, EagerHeader, PageTrimmer, eager_cost, eager_messages,
};
use crate::error::{Error, Result};

#[derive(Default)]
pub struct UnexpectedQueue {
    arena: Arena,
    /// One entry for each message from `released` on, up to the latest that has arrived.
    entries: VecDeque<Entry>,
    /// The most entries that any window has allowed. Messages may outlast their window.
    max_entries: usize,
    released: u64,
    /// Every message below this has arrived, and has been offered to the posted buffers.
    seen: u64,
    reported: u64,
    unreported_bytes: usize,
    /// The eager window, and how much of it the entries take, in bytes.
    window: usize,
    window_used: usize,
}

#[derive(Default)]
struct Entry {
    /// `None` until the message arrives.
    header: Option<EagerHeader>,
    /// `None` until the message arrives, and again once it is delivered.
    body: Option<Body>,
    /// What the message takes of the arena and of the window, until it is released.
    arena_bytes: usize,
    window_bytes: usize,
}

/// The bytes of a message that has to wait.
pub enum Body {
    Arena(Range<usize>),
    Owned(Box<EagerMessage>),
    /// A stream has written the message to its posted buffer.
    InPlace,
}

impl UnexpectedQueue {
    pub fn allocate(&mut self) {
        self.arena.allocate();
        self.reserve_entries(0);
    }

    /// Sets the eager window, in blocks.
    pub fn resize_window(&mut self, blocks: u32) {
        self.window = blocks as usize * BLOCK_BYTES;
        self.reserve_entries(blocks as usize);
    }

    pub fn window_blocks(&self) -> u32 {
        (self.window / BLOCK_BYTES) as u32
    }

    /// How many eager messages are delivered, up to the first that is not.
    pub fn released(&self) -> u64 {
        self.released
    }

    pub fn trim<P: PageTrimmer>(&mut self) {
        P::release_spare_of_queue(&mut self.entries);
        if self.entries.is_empty() {
            P::release(&mut self.arena.bytes);
        }
    }

    /// How many eager messages have arrived, up to the first that is missing.
    pub fn seen(&self) -> u64 {
        self.seen
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_arrived(&self, number: u64) -> bool {
        number < self.seen || self.header(number).is_some()
    }

    /// Whether the message is next, and no other waits, so that it need not be queued.
    pub fn may_skip(&self, header: &EagerHeader) -> bool {
        header.number == self.seen && self.is_empty()
    }

    /// Counts a message that went straight to its buffer.
    pub fn skip(&mut self, len: usize) {
        self.seen += 1;
        self.released += 1;
        self.unreported_bytes += len;
    }

    /// Copies in a message of the inline stream.
    pub fn push_inline(&mut self, header: EagerHeader, bytes: &[u8]) -> Result<()> {
        let mut later = self.entries.iter().skip(self.index(header.number)?);
        // The arena is freed in the order of the numbers, so it must be filled in that order.
        let is_in_turn = later.all(|entry| entry.arena_bytes == 0);
        if header.is_bulk || !is_in_turn || !self.arena.has_room(bytes.len()) {
            return Err(beyond_credit());
        }
        let range = self.arena.take(bytes.len());
        self.arena.bytes[range.clone()].copy_from_slice(bytes);
        self.insert(header, Body::Arena(range))
    }

    /// Keeps a message of a bulk stream.
    pub fn push_bulk(&mut self, message: Box<EagerMessage>) -> Result<()> {
        let cost = eager_cost(message.bytes.len());
        if !message.header.is_bulk || self.window_used + cost > self.window {
            return Err(beyond_credit());
        }
        self.insert(message.header, Body::Owned(message))
    }

    /// Counts a message that is in its posted buffer already.
    pub fn push_in_place(&mut self, header: EagerHeader) -> Result<()> {
        self.insert(header, Body::InPlace)
    }

    /// Counts the next message as seen if it has arrived, and returns its header.
    pub fn advance(&mut self) -> Option<EagerHeader> {
        let header = self.header(self.seen)?;
        self.seen += 1;
        Some(header)
    }

    /// The oldest message with this tag that has been seen and not delivered.
    pub fn find(&self, tag: i32) -> Option<EagerHeader> {
        let seen = self.entries.range(..(self.seen - self.released) as usize);
        let waiting = seen.filter(|entry| entry.body.is_some());
        waiting.flat_map(|it| it.header).find(|it| it.tag == tag)
    }

    /// Removes a waiting message. Its [`UnexpectedQueue::bytes`] stay valid until the next push.
    pub fn take(&mut self, number: u64) -> Body {
        let entry = &mut self.entries[(number - self.released) as usize];
        let body = entry.body.take().expect("the message waits");
        while self.released < self.seen
            && let Some(entry) = self.entries.front().filter(|it| it.body.is_none())
        {
            self.arena.free(entry.arena_bytes);
            self.window_used -= entry.window_bytes;
            self.unreported_bytes += entry.header.map_or(0, |it| it.len as usize);
            self.released += 1;
            self.entries.pop_front();
        }
        body
    }

    pub fn bytes<'a>(&'a self, body: &'a Body) -> &'a [u8] {
        match body {
            Body::Arena(range) => &self.arena.bytes[range.clone()],
            Body::Owned(message) => &message.bytes,
            Body::InPlace => &[],
        }
    }

    /// Returns the count of released messages once so many quarters of the inline credit can be
    /// returned.
    pub fn credit_due(&mut self, quarters: usize) -> Option<u64> {
        let messages = (self.released - self.reported) as usize;
        let due = messages >= quarters * EAGER_MESSAGES / 4
            || messages > 0 && self.unreported_bytes >= quarters * EAGER_BYTES / 4;
        due.then(|| self.report())
    }

    /// Makes [`UnexpectedQueue::credit_due`] return any released credit, however little.
    pub fn force_credit(&mut self) {
        if self.released > self.reported {
            self.unreported_bytes = EAGER_BYTES;
        }
    }

    /// Returns the count of released messages, which the caller sends to the sender.
    pub fn report(&mut self) -> u64 {
        self.reported = self.released;
        self.unreported_bytes = 0;
        self.reported
    }

    fn reserve_entries(&mut self, blocks: usize) {
        self.max_entries = self.max_entries.max(eager_messages(blocks));
        self.entries.reserve(self.max_entries - self.entries.len());
    }

    fn header(&self, number: u64) -> Option<EagerHeader> {
        let index = usize::try_from(number.checked_sub(self.released)?).ok()?;
        self.entries.get(index)?.header
    }

    /// The position of a message that is new and within the credit.
    fn index(&self, number: u64) -> Result<usize> {
        if self.has_arrived(number) || number - self.released >= self.max_entries as u64 {
            return Err(beyond_credit());
        }
        Ok((number - self.released) as usize)
    }

    fn insert(&mut self, header: EagerHeader, body: Body) -> Result<()> {
        let index = self.index(header.number)?;
        if index >= self.entries.len() {
            self.entries.resize_with(index + 1, Entry::default);
        }
        let (arena_bytes, window_bytes) = match &body {
            Body::Arena(range) => (range.len(), 0),
            Body::Owned(message) => (0, eager_cost(message.bytes.len())),
            Body::InPlace => (0, 0),
        };
        self.window_used += window_bytes;
        self.entries[index] = Entry {
            header: Some(header),
            body: Some(body),
            arena_bytes,
            window_bytes,
        };
        Ok(())
    }
}

#[cold]
fn beyond_credit() -> Error {
    Error::violation("eager data out of turn, or more than it has credit for")
}
