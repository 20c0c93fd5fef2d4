//! The sending end: pairs each send with a granted buffer, or sends it ahead on credit.
//!
//! Matching is first-in first-out for each tag.

mod eager;
mod fast_path;
mod migration;

use std::collections::VecDeque;

use super::eager::{Carrier, EagerLog};
use super::frame::Frame;
use super::schedule::{Load, Remainder, Schedule};
use super::{
    Buffer, Chunk, Grant, PageTrimmer, PathId, RequestId, SLOTS, Target, TrafficCounts, Transmit,
    oversize,
};
use crate::error::{Error, Result};
pub use fast_path::GroupInfo;

/// The sending end of a link. It holds the open sends and decides what each path carries.
pub struct Sender {
    sends: Vec<Send>,
    free: Vec<RequestId>,
    /// Sends with bytes that no path has been given yet.
    backlog: VecDeque<RequestId>,
    /// Granted buffers that no send has taken.
    grants: VecDeque<Grant>,
    /// One past the last slot that was granted.
    next_slot: u64,
    grants_paused: bool,
    /// Whether the last send needed a grant, or would have been faster with one, and had none.
    missed_grant: bool,
    /// Whether a send would have been eager if the eager window had had room.
    lacked_window: bool,
    pub(super) eager: EagerLog,
    /// The schedule has no paths between a commit and the receiver's resume.
    schedule: Schedule,
    /// The slot of each chunked message that the receiver may not have counted yet.
    chunked: Box<ChunkedSlots>,
    wants_bulk: bool,
    chunks_confirmed: u64,
    bytes_mapped: u64,
    traffic: TrafficCounts,
}

#[derive(Default)]
struct Send {
    open: bool,
    buffer: Buffer,
    slot: u64,
    /// This is valid only while the send is in the backlog.
    target: Target,
    /// This too is valid only while the send is in the backlog.
    is_bulk: bool,
    /// The bytes that have been given to paths.
    booked: u32,
    /// The send's unconfirmed chunks, plus one while it is in the backlog or is an unwritten eager
    /// message. The send is complete at zero.
    waits: u32,
}

/// The slots of recent chunked messages, indexed by slot modulo [`SLOTS`]. Each entry is the slot
/// plus one, so that zero marks an unused entry.
struct ChunkedSlots([u64; SLOTS]);

impl Default for Sender {
    fn default() -> Self {
        Self {
            // Reserved capacity costs no resident memory until it is used.
            sends: Vec::with_capacity(SLOTS),
            free: Vec::with_capacity(SLOTS),
            backlog: VecDeque::with_capacity(SLOTS),
            grants: VecDeque::with_capacity(SLOTS),
            next_slot: 0,
            grants_paused: false,
            missed_grant: false,
            lacked_window: false,
            eager: EagerLog::default(),
            schedule: Schedule::default(),
            chunked: Box::new(ChunkedSlots([0; SLOTS])),
            wants_bulk: false,
            chunks_confirmed: 0,
            bytes_mapped: 0,
            traffic: TrafficCounts::default(),
        }
    }
}

impl Sender {
    /// Adds the next path of the current path set, on `rail`.
    pub fn add_path(&mut self, rail: usize) {
        self.schedule.add_path(rail);
    }

    /// Opens a send, or returns `None` if the send has to wait for the receiver. The caller then
    /// starts the transmits, and calls [`Sender::save_eager`] before it does anything else.
    pub fn send(&mut self, tag: i32, buffer: Buffer) -> Result<Option<RequestId>> {
        let position = self.grants.iter().position(|grant| grant.tag == tag);
        let is_staged = position.is_some_and(|at| self.grants[at].target.staged);
        let choice = self.choose(&buffer, position.is_some(), is_staged);
        self.wants_bulk |= choice.is_bulk;
        self.lacked_window |= choice.lacks_window;
        self.missed_grant = position.is_none() && choice.wants_grant;
        if position.is_none() && choice.carrier.is_none() {
            return Ok(None);
        }
        let Some(id) = self.unused_request() else {
            return Ok(None);
        };
        let grant = position.and_then(|position| self.remove_grant(position));
        if let Some(Grant { capacity, .. }) = grant.filter(|grant| buffer.len > grant.capacity) {
            return Err(oversize(buffer.len, capacity));
        }
        let send = &mut self.sends[usize::from(id)];
        send.open = true;
        send.buffer = buffer;
        send.booked = 0;
        send.waits = 1;
        if let Some(carrier) = choice.carrier {
            let first_slot = grant.map_or(self.next_slot, |grant| grant.slot);
            (self.eager).append(carrier, (id, tag, &buffer), first_slot, grant.is_some());
            if carrier == Carrier::Inline {
                self.traffic.bytes[0] += u64::from(buffer.len);
            }
        } else if let Some(grant) = grant {
            send.slot = grant.slot;
            send.target = grant.target;
            send.is_bulk = choice.is_bulk;
            self.chunked.insert(grant.slot);
            self.backlog.push_back(id);
        }
        Ok(Some(id))
    }

    /// Whether a send has bytes that no path has been given.
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Whether an unused grant has this tag.
    #[inline(always)]
    pub fn has_grant(&self, tag: i32) -> bool {
        !self.grants.is_empty() && self.grants.iter().any(|grant| grant.tag == tag)
    }

    /// Whether the next send with this tag would go from GPU to GPU if its buffer were mapped.
    pub fn would_map(&self, tag: i32) -> bool {
        let grant = || self.grants.iter().find(|grant| grant.tag == tag);
        self.schedule.maps() && grant().is_some_and(|grant| grant.target.staged)
    }

    /// Whether any send so far has belonged on a bulk path.
    pub fn wants_bulk(&self) -> bool {
        self.wants_bulk
    }

    /// Returns the frame that asks a paused receiver for grants, if the last send lacked one. Call
    /// this after every [`Sender::send`].
    pub fn grant_request(&mut self) -> Option<Frame> {
        (self.missed_grant && std::mem::take(&mut self.grants_paused))
            .then_some(Frame::GrantRequest)
    }

    /// Returns the next bytes to transmit, and the path that must carry them.
    #[inline(always)]
    pub fn poll_transmit(&mut self) -> Option<(PathId, Transmit)> {
        self.schedule.end_round();
        if let Some(header) = self.eager.next_header() {
            // Later chunks wait too, so that they cannot keep the paths full.
            return self.transmit_eager(header);
        }
        self.next_chunk(*self.backlog.front()?)
    }

    #[inline]
    fn next_chunk(&mut self, id: RequestId) -> Option<(PathId, Transmit)> {
        let send = &mut self.sends[usize::from(id)];
        let offset = send.booked;
        let remainder = send.remainder(id, self.schedule.maps());
        let (path, len) = self.schedule.book(remainder)?;
        send.booked += len;
        let last = send.booked == send.buffer.len;
        if last {
            self.backlog.pop_front();
        } else {
            send.waits += 1;
        }
        let slot = send.slot;
        let chunk = Chunk {
            slot,
            offset,
            len,
            last,
        };
        let address = send.buffer.address + u64::from(offset);
        let (header, source) = if remainder.is_mapped {
            self.bytes_mapped += u64::from(len);
            (
                Frame::Mapped(chunk, send.buffer.export, address),
                Buffer::default(),
            )
        } else {
            (
                Frame::Chunk(chunk),
                Buffer {
                    address,
                    len,
                    ..send.buffer
                },
            )
        };
        let transmit = Transmit {
            header,
            source,
            remote_address: send.target.address.wrapping_add(offset.into()),
            remote_key: send.target.keys[self.schedule.rail_of(path)],
        };
        Some((path, transmit))
    }

    /// Handles a frame from the receiver.
    pub fn on_frame(&mut self, frame: Frame) -> Result<()> {
        match frame {
            Frame::Grant(grant) => self.on_grant(grant),
            Frame::Ack { path, chunks } => self.on_delivered(path as PathId, chunks),
            Frame::Credit { released } => self.eager.release(released),
            Frame::GrantsPaused => {
                self.grants_paused = true;
                Ok(())
            }
            // The resume, which has arrived by now, carries the same information.
            Frame::RecvWatermark(_) => Ok(()),
            other => Err(other.misplaced()),
        }
    }

    /// Handles a grant, which may be for a buffer that an eager message in flight will fill.
    #[inline]
    pub fn on_grant(&mut self, grant: Grant) -> Result<()> {
        self.admit(grant.slot)?;
        if !self.eager.match_grant(&grant) {
            self.keep_grant(grant)?;
        }
        Ok(())
    }

    /// Records that the path has delivered `chunks` chunks in total.
    pub fn on_delivered(&mut self, path: PathId, chunks: u64) -> Result<()> {
        self.schedule.delivered(path, chunks, |id| {
            self.sends[usize::from(id)].waits -= 1;
            self.chunks_confirmed += 1;
        })
    }

    /// Records that the path has read `chunks` chunks in total from their buffers.
    pub fn on_read(&mut self, path: PathId, chunks: u64) {
        self.schedule.read(path, chunks, |load| match load {
            Load::Chunk(id) => {
                self.sends[usize::from(id)].waits -= 1;
                self.chunks_confirmed += 1;
            }
            Load::Eager(number) => {
                (self.eager).mark_written(number, |id| self.sends[usize::from(id)].waits = 0);
            }
        });
    }

    /// Records that the path's adapter has completed, and so read, `chunks` chunks in total.
    #[inline(always)]
    pub fn on_confirmed(&mut self, path: PathId, chunks: u64) {
        self.schedule.confirm(path, chunks, |id| {
            self.sends[usize::from(id)].waits -= 1;
            self.chunks_confirmed += 1;
        });
    }

    /// Whether the request is open and not complete.
    #[inline(always)]
    pub fn is_waiting(&self, id: RequestId) -> bool {
        let send = self.sends.get(usize::from(id));
        send.is_some_and(|send| send.waits > 0)
    }

    /// Retires the request if it is complete, and returns its length.
    #[inline(always)]
    pub fn take_completed(&mut self, id: RequestId) -> Result<Option<u32>> {
        let send = self.sends.get_mut(usize::from(id)).filter(|send| send.open);
        let send = send.ok_or_else(super::dead_request)?;
        if send.waits > 0 {
            return Ok(None);
        }
        send.open = false;
        self.free.push(id);
        self.traffic.message_bytes += u64::from(send.buffer.len);
        self.traffic.messages += 1;
        Ok(Some(send.buffer.len))
    }

    /// Whether an incomplete send lies in the registration with this [`Buffer::region`].
    pub fn uses(&self, region: usize) -> bool {
        self.sends
            .iter()
            .any(|send| send.waits > 0 && send.buffer.region == region)
    }

    /// Whether any open send is not complete.
    pub fn has_incomplete_sends(&self) -> bool {
        self.sends.iter().any(|send| send.waits > 0)
    }

    /// Whether an incomplete send has been matched with a grant.
    pub fn has_granted_sends(&self) -> bool {
        !self.backlog.is_empty() || self.schedule.has_unconfirmed_chunks()
    }

    /// How many chunks the path has been given, and how many of them are confirmed.
    pub fn chunks(&self, path: PathId) -> (u64, u64) {
        self.schedule.chunks(path)
    }

    /// The length of one of the path's latest chunks, which count from 0.
    pub fn chunk_len(&self, path: PathId, chunk: u64) -> u32 {
        self.schedule.chunk_len(path, chunk)
    }

    /// Lets the rails' speeds forget a little. Call this at each tick.
    pub(crate) fn age_rates(&mut self) {
        self.schedule.age_rates();
    }

    /// Limits the bytes that all paths together have in flight, until the next migration.
    pub(crate) fn set_link_window(&mut self, bytes: Option<u64>) {
        self.schedule.link_window = bytes;
    }

    pub(crate) fn has_unequal_rails(&self) -> bool {
        self.schedule.has_unequal_rails()
    }

    /// Returns what the paths have carried since the last call.
    pub fn take_traffic(&mut self) -> TrafficCounts {
        self.schedule.collect_traffic(&mut self.traffic);
        std::mem::take(&mut self.traffic)
    }

    /// A counter that grows with every eager message and every confirmed chunk.
    pub fn progress(&self) -> u64 {
        self.eager.count() + self.chunks_confirmed
    }

    /// How many eager messages have been sent.
    pub fn eager_count(&self) -> u64 {
        self.eager.count()
    }

    /// The bytes that were left for the receiver to copy from its mappings.
    pub fn bytes_mapped(&self) -> u64 {
        self.bytes_mapped
    }

    /// Releases unused pages. Returns false while the receiver has yet to release an eager message.
    pub fn trim<P: PageTrimmer>(&mut self) -> bool {
        P::release_spare_of_queue(&mut self.grants);
        self.eager.trim::<P>()
    }

    #[inline(always)]
    fn admit(&mut self, slot: u64) -> Result<()> {
        let next_slot = slot.wrapping_add(1);
        if next_slot <= self.next_slot {
            return Err(grant_out_of_order());
        }
        self.next_slot = next_slot;
        Ok(())
    }

    #[inline(always)]
    fn keep_grant(&mut self, grant: Grant) -> Result<()> {
        if self.grants.len() == SLOTS {
            return Err(grant_out_of_order());
        }
        self.grants.push_back(grant);
        Ok(())
    }

    #[inline(always)]
    fn remove_grant(&mut self, position: usize) -> Option<Grant> {
        let grant = match position {
            0 => self.grants.pop_front(),
            _ => self.grants.remove(position),
        };
        if self.grants.is_empty() {
            // Clearing moves the queue's head back to its first page, so that fewer pages are
            // resident.
            self.grants.clear();
        }
        grant
    }

    #[inline(always)]
    fn unused_request(&mut self) -> Option<RequestId> {
        self.free.pop().or_else(|| self.new_request())
    }

    #[cold]
    #[inline(never)]
    fn new_request(&mut self) -> Option<RequestId> {
        let id = RequestId::try_from(self.sends.len()).ok()?;
        self.sends.push(Send::default());
        Some(id)
    }
}

#[cold]
fn grant_out_of_order() -> Error {
    Error::violation("a grant out of turn")
}

impl ChunkedSlots {
    fn insert(&mut self, slot: u64) {
        self.0[slot as usize % SLOTS] = slot + 1;
    }

    fn iter(&self) -> impl Iterator<Item = u64> {
        self.0.iter().filter_map(|entry| entry.checked_sub(1))
    }
}

impl Send {
    fn remainder(&self, request: RequestId, maps: bool) -> Remainder {
        Remainder {
            request,
            offset: self.booked,
            len: self.buffer.len,
            on_gpu: self.buffer.on_gpu || self.target.staged,
            is_bulk: self.is_bulk,
            is_mapped: maps && self.buffer.export != 0 && self.target.staged,
        }
    }
}
