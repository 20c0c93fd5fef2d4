//! The sending end of a rail's queue pairs. They take turns, and their chunks are confirmed in the
//! order of posting, so that the protocol sees one path.

use std::io;
use std::ops::Range;

use super::Queue;
use super::grants::GrantRing;
use super::imm::{BLOCK, CoalescedImm, Cursor, ImmData, MAX_CHUNK};
use crate::device::MAX_PORTS;
use crate::error::Result;
use crate::memory::Region;
use crate::protocol::frame::Frame;
use crate::protocol::meter::FlowSample;
use crate::protocol::{
    Chunk, Grant, GroupInfo, PATH_CHUNKS, PathId, RAILS, Sender, StripePart, Transmit,
};
use crate::sys::verbs::bindings::*;
use crate::sys::verbs::{Polled, Rdma, WorkRequest};
use crate::transport::{AckProgress, FenceJob};

/// The last chunk of a split message under adaptive routing takes three writes: its offset, its
/// bytes, and its immediate data.
const MAX_REQUESTS_PER_CHUNK: usize = 3;
/// A queue cannot overrun, since a chunk counts until a completion at or after it is polled.
pub const SEND_DEPTH: u32 = (MAX_REQUESTS_PER_CHUNK * PATH_CHUNKS) as u32;
/// Only a chain's last request is signalled. Short chains keep the window moving.
const CHAIN_CHUNKS: usize = 4;
/// Short chains also show in time that a slow path is alive.
const CHAIN_BYTES: u64 = 1 << 20;

/// A set of unconfirmed chunks, with a bit for each at the last bits of its number. A completion's
/// id is the set that it confirms.
type Chunks = u64;
const _: () = assert!(PATH_CHUNKS == Chunks::BITS as usize);
/// The id of the first write whose immediate data is held back. If the rest of its group has not
/// been posted by its completion, that data goes alone, so that no send waits for a later one.
const HELD_BACK: Chunks = 0;

pub struct VerbsSend {
    /// The queue pairs share one completion queue. The list is empty only once they are destroyed.
    queues: Vec<Queue>,
    /// One for each queue pair.
    cursors: Vec<Cursor>,
    /// The queue pair of the next chunk.
    turn: usize,
    /// Only the first rail has the ring.
    grants: Option<GrantRing>,
    /// A chunk above this size is written apart from its immediate data, so that switches may
    /// reorder its packets.
    adaptive_above: u32,
    /// The port's limit on one write.
    longest: u32,
    /// Each message is to use all queue pairs.
    splits: bool,
    /// What is still to be announced on the queue pair whose turn it is.
    coalesced: CoalescedImm,
    /// The chunks of those messages. Only the acknowledgement of their immediate data confirms them,
    /// since the receiver has no other evidence that they have arrived.
    unannounced: Chunks,
    /// The requests of a chunk that is posted at once: its bytes, and an empty write for its
    /// immediate data.
    single: [WorkRequest; 2],
    chain: [WorkRequest; CHAIN_CHUNKS * MAX_REQUESTS_PER_CHUNK],
    /// How many requests are in the chain, and for how many chunks.
    requests: usize,
    chained: usize,
    posted: u64,
    confirmed: u64,
    /// The chunks that have completed ahead of an earlier one. Bit 0 is the next chunk to confirm.
    completed: u64,
    /// The bytes of all chunks so far, and the length of each that is chained or unconfirmed.
    bytes: u64,
    lens: [u32; PATH_CHUNKS],
    batch: [ibv_wc; 16],
}

impl VerbsSend {
    pub(super) fn new(
        queues: Vec<Queue>,
        ring: Option<GrantRing>,
        adaptive_above: u32,
        longest: u32,
        splits: bool,
    ) -> Self {
        Self {
            cursors: queues.iter().map(|_| Cursor::default()).collect(),
            queues,
            turn: 0,
            grants: ring,
            adaptive_above,
            longest,
            splits,
            coalesced: CoalescedImm::default(),
            unannounced: 0,
            single: [WorkRequest::default(), imm_only_write()],
            chain: Default::default(),
            requests: 0,
            chained: 0,
            posted: 0,
            confirmed: 0,
            completed: 0,
            bytes: 0,
            lens: [0; PATH_CHUNKS],
            batch: Default::default(),
        }
    }

    pub fn max_message_bytes(&self) -> u32 {
        self.longest
    }

    /// The next chunk's number, and its queue pair.
    pub fn position(&self) -> (u64, usize) {
        (self.posted, self.turn)
    }

    /// The queue pair, opcode and length of each chunk since that [`VerbsSend::position`].
    pub fn chunks_since(
        &self,
        (first, turn): (u64, usize),
    ) -> impl Iterator<Item = (u32, ibv_wr_opcode, u32)> {
        let chunks = (first..self.posted).zip(self.queues.iter().cycle().skip(turn));
        chunks.map(|(chunk, queue)| {
            let len = self.len_of(chunk) as u32;
            let opcode = match len > self.adaptive_above {
                true => IBV_WR_RDMA_WRITE,
                false => IBV_WR_RDMA_WRITE_WITH_IMM,
            };
            (queue.pair.number(), opcode, len)
        })
    }

    pub fn queue_pairs(&self) -> impl Iterator<Item = u32> {
        self.queues.iter().map(|queue| queue.pair.number())
    }

    /// Into how many parts the rail's stripe of a message is to be cut.
    pub fn parts(&self) -> u32 {
        if self.splits {
            self.queues.len() as u32
        } else {
            1
        }
    }

    /// The next grant, on a path set with at most `rails` rails.
    #[inline(always)]
    pub fn next_grant(&mut self, rails: usize) -> Option<Grant> {
        self.grants.as_mut()?.take(rails)
    }

    /// [`VerbsSend::post`] and [`VerbsSend::flush`] in one step, on a path set with no other path and
    /// with no message partly posted.
    ///
    /// # Safety
    /// As for [`VerbsSend::post`].
    #[inline(always)]
    pub unsafe fn post_whole(&mut self, transmit: Transmit, group_info: GroupInfo) -> Result<()> {
        let Chunk { slot, len, .. } = chunk_of(&transmit)?;
        let GroupInfo {
            followers,
            is_early,
        } = group_info;
        let may_coalesce = !self.coalesced.is_empty() || is_early && len > self.adaptive_above;
        // SAFETY: the source and its region are lent until the chunk is confirmed.
        unsafe {
            if may_coalesce {
                if self.coalesced.add(slot, followers, len) {
                    return self.post_member(&transmit, is_early);
                }
                self.post_coalesced()?;
            }
            let slot = slot as u8;
            if len > MAX_CHUNK {
                return self.post_long(&transmit, slot);
            }
            self.post_single(&transmit, ImmData::Whole { slot, len }.encode())
        }
    }

    /// Posts a message whose immediate data is coalesced. The queue pair keeps its turn until that
    /// data has followed on it.
    ///
    /// # Safety
    /// As for [`VerbsSend::post`].
    #[inline(always)]
    unsafe fn post_member(&mut self, transmit: &Transmit, is_early: bool) -> Result<()> {
        let (len, is_first) = (transmit.source.len, self.unannounced == 0);
        self.unannounced |= self.book(len);
        let queue = &self.queues[self.turn];
        if !is_early {
            self.turn = self.next_turn();
        }
        let [data, apart] = &mut self.single;
        // SAFETY: the source and its region are lent until the chunk is confirmed.
        let outcome = unsafe {
            data.set(write(queue, transmit, 0..len, None));
            if is_early {
                if is_first {
                    data.signal(HELD_BACK);
                }
                queue.pair.post(&mut self.single[..1])
            } else {
                apart.set_immediate(self.coalesced.take().encode());
                apart.signal(std::mem::take(&mut self.unannounced));
                queue.pair.post(&mut self.single)
            }
        };
        outcome.map_err(|cause| queue.refused("post a write", cause))
    }

    /// Posts one part of a striped message at once. A part that is the whole message is at most
    /// [`MAX_CHUNK`] long.
    ///
    /// # Safety
    /// As for [`VerbsSend::post`].
    #[inline(always)]
    pub unsafe fn post_stripe_part(
        &mut self,
        transmit: Transmit,
        stripe_part: StripePart,
    ) -> Result<()> {
        let chunk = chunk_of(&transmit)?;
        let (slot, len) = (chunk.slot as u8, chunk.len);
        let imm = match stripe_part {
            StripePart::Whole => ImmData::Whole { slot, len },
            StripePart::First { others } => ImmData::First { slot, len, others },
            StripePart::Other => ImmData::Other { slot, len },
        };
        // SAFETY: the source and its region are lent until the chunk is confirmed.
        unsafe { self.post_single(&transmit, imm.encode()) }
    }

    /// Tells the sender of the chunks that have completed, and returns whether there were any.
    #[inline(always)]
    pub fn poll_completions(&mut self, path: PathId, sender: &mut Sender) -> Result<bool> {
        let polled = self.queues[0].pair.poll(&mut self.batch);
        if polled.is_nothing() {
            return Ok(false);
        }
        match polled.only(&self.batch) {
            Some(completion) if completion.wr_id != HELD_BACK => {
                self.on_completed(completion.wr_id, path, sender);
            }
            _ => self.confirm_many(polled, path, sender)?,
        }
        Ok(true)
    }

    #[inline(never)]
    fn confirm_many(&mut self, polled: Polled, path: PathId, sender: &mut Sender) -> Result<()> {
        let (mut chunks, mut is_held_back) = (0, false);
        let outcome = self.queues[0].drain(&mut self.batch, polled, |completion| {
            chunks |= completion.wr_id;
            is_held_back |= completion.wr_id == HELD_BACK;
            Ok(())
        });
        self.on_completed(chunks, path, sender);
        if outcome.is_ok() && is_held_back && !self.coalesced.is_empty() {
            return self.post_coalesced();
        }
        outcome
    }

    #[inline(always)]
    fn on_completed(&mut self, chunks: Chunks, path: PathId, sender: &mut Sender) {
        let completed = self.completed | chunks.rotate_right(self.confirmed as u32);
        let run = completed.trailing_ones();
        self.completed = completed.unbounded_shr(run);
        self.confirmed += u64::from(run);
        sender.on_confirmed(path, self.confirmed);
    }

    /// # Safety
    /// As for [`VerbsSend::post`].
    #[inline(always)]
    unsafe fn post_single(&mut self, transmit: &Transmit, imm: u32) -> Result<()> {
        let len = transmit.source.len;
        let id = self.book(len);
        let queue = &self.queues[self.turn];
        self.turn = self.next_turn();
        let [data, apart] = &mut self.single;
        // SAFETY: the source and its region are lent until the chunk is confirmed.
        let outcome = unsafe {
            if len > self.adaptive_above {
                data.set(write(queue, transmit, 0..len, None));
                apart.set_immediate(imm);
                apart.signal(id);
                queue.pair.post(&mut self.single)
            } else {
                data.set(write(queue, transmit, 0..len, Some(imm)));
                data.signal(id);
                queue.pair.post(&mut self.single[..1])
            }
        };
        outcome.map_err(|cause| queue.refused("post a write", cause))
    }

    /// # Safety
    /// As for [`VerbsSend::post`].
    #[inline(always)]
    unsafe fn post_long(&mut self, transmit: &Transmit, slot: u8) -> Result<()> {
        let len = transmit.source.len;
        let before = if len > self.adaptive_above {
            len / BLOCK * BLOCK
        } else {
            0
        };
        let imm = ImmData::Long { slot, before }.encode();
        // SAFETY: the source and its region are lent until the chunk is confirmed.
        unsafe {
            if before == 0 || before == len {
                self.post_single(transmit, imm)
            } else {
                self.post_with_odd_bytes(*transmit, before, imm)
            }
        }
    }

    /// # Safety
    /// As for [`VerbsSend::post`].
    #[inline(never)]
    unsafe fn post_with_odd_bytes(
        &mut self,
        transmit: Transmit,
        before: u32,
        imm: u32,
    ) -> Result<()> {
        let len = transmit.source.len;
        self.append(&transmit, 0..before, None);
        self.append(&transmit, before..len, Some(imm));
        self.count(self.posted, len);
        self.chained = 1;
        self.post_chain()
    }

    #[cold]
    #[inline(never)]
    fn post_coalesced(&mut self) -> Result<()> {
        if self.coalesced.is_empty() {
            return Ok(());
        }
        let mut request = imm_only_write();
        request.set_immediate(self.coalesced.take().encode());
        request.signal(std::mem::take(&mut self.unannounced));
        // SAFETY: the request names no memory.
        unsafe { self.queues[self.turn].pair.post(&mut [request]) }
            .map_err(|cause| self.queues[0].refused("post a write", cause))
    }

    fn append(&mut self, transmit: &Transmit, part: Range<u32>, imm: Option<u32>) {
        let queue = &self.queues[self.turn];
        // SAFETY: each source and its region are lent until its chunk is confirmed.
        self.chain[self.requests].set(unsafe { write(queue, transmit, part, imm) });
        self.requests += 1;
    }

    /// Counts a chunk that is posted at once, and returns its bit.
    #[inline(always)]
    fn book(&mut self, len: u32) -> Chunks {
        let chunk = self.posted;
        self.count(chunk, len);
        self.posted += 1;
        Chunks::rotate_left(1, chunk as u32)
    }

    #[inline(always)]
    fn count(&mut self, chunk: u64, len: u32) {
        self.lens[chunk as usize % PATH_CHUNKS] = len;
        self.bytes += u64::from(len);
    }

    fn next_turn(&self) -> usize {
        let next = self.turn + 1;
        if next == self.queues.len() { 0 } else { next }
    }

    fn len_of(&self, chunk: u64) -> u64 {
        self.lens[chunk as usize % PATH_CHUNKS].into()
    }

    fn chain_is_full(&self) -> bool {
        let chunks = self.posted..self.posted + self.chained as u64;
        self.queues.len() > 1
            || self.chained == CHAIN_CHUNKS
            || chunks.map(|chunk| self.len_of(chunk)).sum::<u64>() >= CHAIN_BYTES
    }

    fn post_chain(&mut self) -> Result<()> {
        let chunks = std::mem::take(&mut self.chained);
        let id = Chunks::rotate_left((1 << chunks) - 1, self.posted as u32);
        self.posted += chunks as u64;
        let queue = &self.queues[self.turn];
        self.turn = self.next_turn();
        let chain = &mut self.chain[..std::mem::take(&mut self.requests)];
        chain[chain.len() - 1].signal(id);
        // SAFETY: each source and its region are lent until its chunk is confirmed.
        unsafe { queue.pair.post(chain) }
            .map_err(|cause| self.queues[0].refused("post a write", cause))
    }

    /// Takes a chunk, and may hold it back until [`VerbsSend::flush`].
    ///
    /// # Safety
    /// The source may be read, and its region lives, until the chunk is confirmed or the rail is
    /// fenced.
    pub unsafe fn post(&mut self, transmit: Transmit) -> Result<()> {
        let chunk = chunk_of(&transmit)?;
        if !self.coalesced.is_empty() {
            self.post_coalesced()?;
        }
        let (ahead, imm) = self.cursors[self.turn].imm_for(chunk);
        if let Some(ahead) = ahead {
            self.append(&transmit, 0..0, Some(ahead.encode()));
        }
        if chunk.len > self.adaptive_above {
            self.append(&transmit, 0..chunk.len, None);
            self.append(&transmit, 0..0, Some(imm.encode()));
        } else {
            self.append(&transmit, 0..chunk.len, Some(imm.encode()));
        }
        self.count(self.posted + self.chained as u64, chunk.len);
        self.chained += 1;
        if self.chain_is_full() {
            self.post_chain()?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        match self.chained {
            0 => Ok(()),
            _ => self.post_chain(),
        }
    }

    /// Polls completions, or with none, reports the adapter's fatal events.
    pub fn poll(&mut self, path: PathId, sender: &mut Sender) -> Result<()> {
        if self.confirmed < self.posted && self.poll_completions(path, sender)? {
            return Ok(());
        }
        self.queues[0].check_fatal_events()
    }

    pub fn poll_grants(&mut self, sender: &mut Sender) -> Result<()> {
        while let Some(grant) = self.next_grant(RAILS) {
            sender.on_grant(grant)?;
        }
        self.queues[0].check_fatal_events()
    }

    pub fn sample(&self) -> (AckProgress, FlowSample) {
        let is_open = |chunk: &u64| self.completed >> (chunk - self.confirmed) & 1 == 0;
        let open = (self.confirmed..self.posted).filter(is_open);
        let open = open.map(|chunk| self.len_of(chunk));
        let (unconfirmed, count) = (open.clone().sum::<u64>(), open.clone().count() as u64);
        // Each queue pair's oldest write shares the wire with those of the others.
        let oldest = open.take(self.queues.len()).sum::<u64>();
        let progress = match count {
            0 => AckProgress::Idle,
            _ => AckProgress::Busy {
                acknowledged: self.bytes - unconfirmed + self.posted - count,
                stride: unconfirmed.min(oldest.max(CHAIN_BYTES + u64::from(MAX_CHUNK))),
            },
        };
        let flow = FlowSample {
            acknowledged: self.bytes - unconfirmed,
            queued: unconfirmed,
            unreported: oldest,
            ..FlowSample::default()
        };
        (progress, flow)
    }

    pub fn into_fence_job(mut self) -> FenceJob {
        FenceJob {
            device: self.queues[0].port.adapter.name().to_owned(),
            subject: format!("the queue pairs on {}", self.queues[0].port.label()),
            run: Box::new(move || self.destroy()),
        }
    }

    fn destroy(&mut self) -> io::Result<()> {
        Queue::destroy_all(std::mem::take(&mut self.queues), self.grants.take())
    }
}

impl Drop for VerbsSend {
    fn drop(&mut self) {
        if let Some(port) = self.queues.first().map(|queue| queue.port.clone())
            && let Err(cause) = self.destroy()
        {
            log::warn!("{} cannot destroy a queue: {cause}", port.adapter.name());
        }
    }
}

#[inline(always)]
fn chunk_of(transmit: &Transmit) -> Result<Chunk> {
    match transmit.header {
        Frame::Chunk(chunk) => Ok(chunk),
        other => Err(other.misplaced()),
    }
}

/// A request to write that part of the chunk.
///
/// # Safety
/// As for [`VerbsSend::post`].
#[inline(always)]
unsafe fn write(queue: &Queue, transmit: &Transmit, part: Range<u32>, imm: Option<u32>) -> Rdma {
    let (source, start, len) = (
        &transmit.source,
        u64::from(part.start),
        part.end - part.start,
    );
    // The CPU copies inline data, and cannot read a GPU's.
    let is_inline = queue.pair.fits_inline(len) && !source.on_gpu;
    // SAFETY: the source and its region are lent until the chunk is confirmed.
    let region = unsafe { Region::of(source) };
    Rdma {
        id: 0,
        opcode: imm.map_or(IBV_WR_RDMA_WRITE, |_| IBV_WR_RDMA_WRITE_WITH_IMM),
        flags: if is_inline { IBV_SEND_INLINE } else { 0 },
        immediate: imm.unwrap_or(0),
        local: ibv_sge {
            addr: source.address + start,
            length: len,
            lkey: region.map_or(0, |region| region.key(queue.slot % MAX_PORTS)),
        },
        remote_address: transmit.remote_address.wrapping_add(start),
        remote_key: transmit.remote_key,
    }
}

/// An adapter checks neither the address nor the key of an empty write.
fn imm_only_write() -> WorkRequest {
    WorkRequest::from(Rdma {
        id: 0,
        opcode: IBV_WR_RDMA_WRITE_WITH_IMM,
        flags: 0,
        immediate: 0,
        local: ibv_sge::default(),
        remote_address: 0,
        remote_key: 0,
    })
}
