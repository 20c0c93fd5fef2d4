//! The sending end of a queue pair.

use std::ops::Range;

use super::Queue;
use super::grants::GrantRing;
use super::notice::{BLOCK, Cursor, MAX_CHUNK, Notice};
use crate::error::Result;
use crate::memory::Region;
use crate::protocol::frame::Frame;
use crate::protocol::{Grant, LANES, PATH_CHUNKS, PathId, Piece, Sender};
use crate::sys::verbs::bindings::*;
use crate::sys::verbs::{Polled, Rdma, WorkRequest};
use crate::transport::{Pulse, SendPath};

/// The last chunk of a split message under adaptive routing: offset, data, notice.
const MAX_REQUESTS_PER_CHUNK: usize = 3;
/// The queue cannot overrun, since a chunk counts until a completion at or after it is polled.
pub const SEND_DEPTH: u32 = (MAX_REQUESTS_PER_CHUNK * PATH_CHUNKS) as u32;
/// Only a chain's last request is signalled. Short chains keep the window moving.
const CHAIN_CHUNKS: usize = 4;
/// They also show in time that a slow path is alive.
const CHAIN_BYTES: u64 = 1 << 20;

pub struct VerbsSend {
    // Before the ring, so that the peer loses its way to the ring first.
    queue: Queue,
    /// On the first path only.
    grants: Option<GrantRing>,
    /// Data above this size is written apart from its notice, so that switches may reorder it.
    adaptive_above: u32,
    /// The port's limit on one write.
    longest: u32,
    cursor: Cursor,
    chain: [WorkRequest; CHAIN_CHUNKS * MAX_REQUESTS_PER_CHUNK],
    /// How many requests are in the chain, and for how many chunks.
    requests: usize,
    chained: usize,
    posted: u64,
    confirmed: u64,
    bytes: u64,
    /// What `bytes` was before each chunk that is chained or posted.
    starts: [u64; PATH_CHUNKS],
    batch: [ibv_wc; 8],
}

impl VerbsSend {
    pub(super) fn new(
        queue: Queue,
        ring: Option<GrantRing>,
        adaptive_above: u32,
        longest: u32,
    ) -> Self {
        Self {
            queue,
            grants: ring,
            adaptive_above,
            longest,
            cursor: Cursor::default(),
            chain: Default::default(),
            requests: 0,
            chained: 0,
            posted: 0,
            confirmed: 0,
            bytes: 0,
            starts: [0; PATH_CHUNKS],
            batch: Default::default(),
        }
    }

    /// The next grant, on a weave with no other lane.
    #[inline(always)]
    pub fn next_grant(&mut self) -> Option<Grant> {
        self.grants.as_mut()?.take(1)
    }

    /// Whether [`VerbsSend::post_whole`] takes a message of that length.
    #[inline(always)]
    pub fn takes_whole(&self, len: u32) -> bool {
        len <= self.longest
    }

    /// [`SendPath::post`] and [`SendPath::flush`] in one step, on a weave with no other path and
    /// with no message partly posted.
    ///
    /// # Safety
    /// As for [`SendPath::post`].
    #[inline(always)]
    pub unsafe fn post_whole(&mut self, piece: Piece) -> Result<()> {
        let Frame::Chunk(chunk) = piece.header else {
            return Err(piece.header.misplaced());
        };
        debug_assert!(self.requests == 0 && self.cursor.announce(chunk).0.is_none());
        let (slot, len) = (chunk.slot as u8, chunk.len);
        self.count(self.posted, len);
        self.posted += 1;
        let is_apart = len > self.adaptive_above;
        let (notice, before) = match len {
            0..=MAX_CHUNK => (Notice::Last { slot, len }.encode(), len),
            _ => {
                let before = if is_apart { len / BLOCK * BLOCK } else { 0 };
                (Notice::Long { slot, before }.encode(), before)
            }
        };
        // SAFETY: the caller's promise.
        unsafe {
            if is_apart {
                self.describe(0, &piece, 0..before, None);
                match before == len {
                    true => self.describe(1, &piece, 0..0, Some(notice)),
                    false => self.describe(1, &piece, before..len, Some(notice)),
                }
                self.post_requests(2)
            } else {
                self.describe(0, &piece, 0..len, Some(notice));
                self.post_requests(1)
            }
        }
    }

    /// The first half of [`SendPath::poll`]. [`VerbsSend::confirm`] must follow if it found anything.
    #[inline(always)]
    pub fn look(&mut self) -> Polled {
        self.queue.pair.poll(&mut self.batch)
    }

    #[inline(always)]
    pub fn confirm(&mut self, polled: Polled, path: PathId, sender: &mut Sender) -> Result<()> {
        let outcome = self.queue.drain(&mut self.batch, polled, |completion| {
            self.confirmed = completion.wr_id;
            Ok(())
        });
        sender.on_confirmed(path, self.confirmed);
        outcome
    }

    /// Sets one request of the chain, to write that part of the piece.
    #[inline(always)]
    fn describe(&mut self, index: usize, piece: &Piece, part: Range<u32>, notice: Option<u32>) {
        let (source, start, len) = (&piece.source, u64::from(part.start), part.end - part.start);
        // The CPU copies inline data, and cannot read a GPU's.
        let is_inline = self.queue.pair.fits_inline(len) && !source.on_gpu;
        // SAFETY: the promise made to `post`.
        let region = unsafe { Region::of(source) };
        self.chain[index].set(Rdma {
            id: 0,
            opcode: notice.map_or(IBV_WR_RDMA_WRITE, |_| IBV_WR_RDMA_WRITE_WITH_IMM),
            flags: if is_inline { IBV_SEND_INLINE } else { 0 },
            immediate: notice.unwrap_or(0),
            local: ibv_sge {
                addr: source.address + start,
                length: len,
                lkey: region.map_or(0, |region| region.key(self.queue.slot)),
            },
            remote_address: piece.remote_address.wrapping_add(start),
            remote_key: piece.remote_key,
        });
    }

    #[inline(always)]
    fn append(&mut self, piece: &Piece, len: u32, notice: Option<Notice>) {
        self.describe(self.requests, piece, 0..len, notice.map(Notice::encode));
        self.requests += 1;
    }

    fn count(&mut self, chunk: u64, len: u32) {
        self.starts[chunk as usize % PATH_CHUNKS] = self.bytes;
        self.bytes += u64::from(len);
    }

    /// The bytes of the chunk with that number, and of those after it.
    fn bytes_from(&self, chunk: u64) -> u64 {
        self.bytes - self.starts[chunk as usize % PATH_CHUNKS]
    }

    fn post_chain(&mut self) -> Result<()> {
        self.posted += std::mem::take(&mut self.chained) as u64;
        let count = std::mem::take(&mut self.requests);
        // SAFETY: the promise made to `post`.
        unsafe { self.post_requests(count) }
    }

    /// # Safety
    /// As for [`SendPath::post`], of the pieces in the first `count` requests.
    #[inline(always)]
    unsafe fn post_requests(&mut self, count: usize) -> Result<()> {
        self.chain[count - 1].signal(self.posted);
        // SAFETY: the caller's promise.
        unsafe { self.queue.pair.post(&mut self.chain[..count]) }
            .map_err(|cause| self.queue.refused("post a write", cause))
    }
}

impl SendPath for VerbsSend {
    unsafe fn post(&mut self, piece: Piece) -> Result<()> {
        let Frame::Chunk(chunk) = piece.header else {
            return Err(piece.header.misplaced());
        };
        let (ahead, notice) = self.cursor.announce(chunk);
        if ahead.is_some() {
            self.append(&piece, 0, ahead);
        }
        if chunk.len > self.adaptive_above {
            self.append(&piece, chunk.len, None);
            self.append(&piece, 0, Some(notice));
        } else {
            self.append(&piece, chunk.len, Some(notice));
        }
        self.count(self.posted + self.chained as u64, chunk.len);
        self.chained += 1;
        if self.chained == CHAIN_CHUNKS || self.bytes_from(self.posted) >= CHAIN_BYTES {
            self.post_chain()
        } else {
            Ok(())
        }
    }

    fn flush(&mut self, _: &mut Sender) -> Result<()> {
        match self.chained {
            0 => Ok(()),
            _ => self.post_chain(),
        }
    }

    fn poll(&mut self, path: PathId, sender: &mut Sender) -> Result<()> {
        match (self.confirmed < self.posted).then(|| self.look()) {
            Some(polled) if !polled.is_nothing() => self.confirm(polled, path, sender),
            _ => self.queue.check_alarms(),
        }
    }

    fn poll_grants(&mut self, sender: &mut Sender) -> Result<()> {
        while let Some(grant) = self.grants.as_mut().and_then(|ring| ring.take(LANES)) {
            sender.on_grant(grant)?;
        }
        self.queue.check_alarms()
    }

    fn pulse(&mut self) -> Result<Pulse> {
        if self.confirmed == self.posted {
            return Ok(Pulse::Idle);
        }
        let unconfirmed = self.bytes_from(self.confirmed);
        let oldest = match self.confirmed + 1 {
            next if next < self.posted => unconfirmed - self.bytes_from(next),
            _ => unconfirmed,
        };
        Ok(Pulse::Busy {
            acknowledged: self.bytes - unconfirmed + self.confirmed,
            stride: unconfirmed.min(oldest.max(CHAIN_BYTES + u64::from(MAX_CHUNK))),
        })
    }
}
