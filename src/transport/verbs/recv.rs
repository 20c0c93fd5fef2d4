//! The receiving end of a rail's queue pairs.

use super::Queue;
use super::grants::{ENTRY_BYTES, GrantRing};
use super::notice::{Cursor, Notice};
use crate::device::MAX_PORTS;
use crate::error::{Error, Result};
use crate::memory::Region;
use crate::protocol::message::Window;
use crate::protocol::{Buffer, Grant, PathId, SLOTS, StripePart, Target};
use crate::sys::verbs::bindings::*;
use crate::sys::verbs::{Polled, Rdma, WorkRequest};
use crate::transport::{AckProgress, GrantCarrier, Receiver, RecvPath};

/// Receives are replaced this many to a call.
const REFILL: usize = 32;
/// A notice for each slot, with some to spare. Past that the sender's adapter waits and retries.
pub const RECEIVE_DEPTH: u32 = (SLOTS + 4 * REFILL) as u32;
pub const GRANT_DEPTH: u32 = 96;
const SIGNAL_EVERY: u64 = 32;
/// After each pulse so many grants are signalled, so that sparse ones never have to be asked after.
const SIGNALLED_RUN: u64 = 8;

pub struct VerbsRecv {
    /// The first, which carries the grants. Before the ring, as the others are, so that the adapter
    /// is done with the ring first.
    queue: Queue,
    /// A receive's id is the position of its queue pair here.
    inlets: Box<[Inlet]>,
    /// On the first path only.
    grants: Option<Granter>,
    /// Data has come since the last pulse.
    has_heard: bool,
    batch: [ibv_wc; 32],
}

struct Inlet {
    queue: Queue,
    consumed: usize,
    cursor: Cursor,
}

pub(super) struct Granter {
    ring: GrantRing,
    remote: Window,
    request: [WorkRequest; 1],
    /// Entries that were written to the sender.
    sent: u64,
    /// Work requests: posted, up to the last that is signalled, and known to have left the queue.
    posted: u64,
    signalled: u64,
    retired: u64,
    /// The next request to signal, and the last of those that are all signalled.
    next_signal: u64,
    run_end: u64,
}

impl Granter {
    pub fn new(ring: GrantRing, remote: Window) -> Self {
        Self {
            ring,
            remote,
            request: Default::default(),
            sent: 0,
            posted: 0,
            signalled: 0,
            retired: 0,
            next_signal: 1,
            run_end: SIGNALLED_RUN,
        }
    }

    fn has_room(&self) -> bool {
        self.posted - self.retired < GRANT_DEPTH.into()
    }

    /// Writes the next `count` entries. With none, it only asks for an acknowledgement.
    #[inline(always)]
    fn write(&mut self, queue: &Queue, count: usize) -> Result<()> {
        let offset = self.sent as usize % SLOTS * ENTRY_BYTES;
        let entry = self.ring.pages.entry(offset, count * ENTRY_BYTES);
        self.sent += count as u64;
        self.posted += 1;
        let is_inline = queue.pair.fits_inline(entry.length);
        self.request[0].set(Rdma {
            id: 0,
            opcode: IBV_WR_RDMA_WRITE,
            flags: if is_inline { IBV_SEND_INLINE } else { 0 },
            immediate: 0,
            local: entry,
            remote_address: self.remote.address.wrapping_add(offset as u64),
            remote_key: self.remote.key,
        });
        if self.posted == self.next_signal {
            self.request[0].signal(self.posted);
            self.signalled = self.posted;
            self.next_signal += if self.posted < self.run_end {
                1
            } else {
                SIGNAL_EVERY
            };
        }
        // SAFETY: the ring outlives the queue pair.
        unsafe { queue.pair.post(&mut self.request) }
            .map_err(|cause| queue.refused("post a grant", cause))
    }

    /// What the send queue has no room for goes at a later call.
    #[inline(always)]
    fn flush(&mut self, queue: &Queue) -> Result<()> {
        match self.sent < self.ring.count {
            true => self.write_unsent(queue),
            false => Ok(()),
        }
    }

    #[inline(never)]
    fn write_unsent(&mut self, queue: &Queue) -> Result<()> {
        while self.sent < self.ring.count && self.has_room() {
            let until_wrap = SLOTS - self.sent as usize % SLOTS;
            let unsent = (self.ring.count - self.sent) as usize;
            self.write(queue, unsent.min(until_wrap))?;
        }
        Ok(())
    }
}

impl VerbsRecv {
    pub(super) fn new(queues: Vec<Queue>, grants: Option<Granter>) -> Result<Self> {
        let inlet = |queue| Inlet {
            queue,
            consumed: RECEIVE_DEPTH as usize,
            cursor: Cursor::default(),
        };
        let mut this = Self {
            queue: queues[0].clone(),
            inlets: queues.into_iter().map(inlet).collect(),
            grants,
            has_heard: false,
            batch: Default::default(),
        };
        this.refill()?;
        Ok(this)
    }

    pub fn adapter_slot(&self) -> usize {
        self.queue.slot
    }

    /// [`GrantCarrier::push`] and [`GrantCarrier::flush`] in one step, for the buffers of one
    /// receive. `adapters` has the slot of each rail's.
    ///
    /// # Safety
    /// The buffers came from the link's registrar, and are posted in the slots from `first` on.
    #[inline(always)]
    pub unsafe fn grant(
        &mut self,
        first: u64,
        buffers: &[(i32, Buffer)],
        adapters: &[u8],
    ) -> Result<()> {
        let Some(grants) = &mut self.grants else {
            unreachable!("a weave's first path carries its grants");
        };
        let is_next = grants.sent == grants.ring.count && grants.has_room();
        for (index, (tag, buffer)) in buffers.iter().enumerate() {
            let mut target = Target::default();
            // SAFETY: the caller's promise.
            if let Some(region) = unsafe { Region::of(buffer) } {
                target.address = buffer.address;
                for (key, &slot) in target.keys.iter_mut().zip(adapters) {
                    *key = region.key(usize::from(slot) % MAX_PORTS);
                }
            }
            grants.ring.store(Grant {
                slot: first + index as u64,
                tag: *tag,
                capacity: buffer.len,
                eager_seen: 0,
                followers: (buffers.len() - 1 - index) as u8,
                target,
            });
        }
        match is_next && buffers.len() == 1 {
            true => grants.write(&self.queue, 1),
            false => grants.write_unsent(&self.queue),
        }
    }

    /// The first half of [`RecvPath::poll`]. [`VerbsRecv::report`] must follow if it found anything.
    #[inline(always)]
    pub fn look(&mut self) -> Polled {
        self.queue.pair.poll(&mut self.batch)
    }

    #[inline(always)]
    pub fn report(&mut self, polled: Polled, path: PathId, receiver: &mut Receiver) -> Result<()> {
        match polled.only(&self.batch) {
            Some(completion) if completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM => {
                self.has_heard = true;
                let inlet = &mut self.inlets[completion.wr_id as usize];
                inlet.hear(completion, path, receiver)?;
                match inlet.consumed >= REFILL {
                    true => self.refill(),
                    false => Ok(()),
                }
            }
            _ => self.report_many(polled, path, receiver),
        }
    }

    #[inline(never)]
    fn report_many(&mut self, polled: Polled, path: PathId, receiver: &mut Receiver) -> Result<()> {
        self.queue.drain(
            &mut self.batch,
            polled,
            #[inline(always)]
            |completion| match (completion.opcode, &mut self.grants) {
                (IBV_WC_RECV_RDMA_WITH_IMM, _) => {
                    self.has_heard = true;
                    self.inlets[completion.wr_id as usize].hear(completion, path, receiver)
                }
                (IBV_WC_RDMA_WRITE, Some(grants)) => {
                    grants.retired = completion.wr_id;
                    Ok(())
                }
                _ => Err(Error::violation("a malformed RDMA notice")),
            },
        )?;
        match self.inlets.iter().any(|inlet| inlet.consumed >= REFILL) {
            true => self.refill(),
            false => Ok(()),
        }
    }

    #[inline(never)]
    fn refill(&mut self) -> Result<()> {
        for (id, inlet) in (0..).zip(&mut self.inlets) {
            while inlet.consumed >= REFILL {
                inlet.consumed -= REFILL;
                (inlet.queue.pair.post_receives::<REFILL>(id))
                    .map_err(|cause| inlet.queue.refused("post receives", cause))?;
            }
        }
        Ok(())
    }
}

impl Inlet {
    #[inline(always)]
    fn hear(&mut self, completion: &ibv_wc, path: PathId, receiver: &mut Receiver) -> Result<()> {
        self.consumed += 1;
        // SAFETY: both members of the union are plain 32-bit integers.
        let immediate = unsafe { completion.__bindgen_anon_1.imm_data };
        let (slot, len) = 'whole: {
            let (slot, len, stripe_part) = match Notice::decode(immediate) {
                Notice::Whole { slot, len } => break 'whole (slot, len),
                Notice::Long { slot, before } => {
                    break 'whole (slot, before.saturating_add(completion.byte_len));
                }
                Notice::First { slot, len, others } => (slot, len, StripePart::First { others }),
                Notice::Other { slot, len } => (slot, len, StripePart::Other),
                Notice::Several { slot, len, members } => {
                    return hear_several(slot, len, members, path, receiver);
                }
                _ => return self.follow(immediate, path, receiver),
            };
            return receiver.on_stripe_part(path, receiver.expand_slot(slot), len, stripe_part);
        };
        receiver.on_whole(path, receiver.expand_slot(slot), len)
    }

    /// For the notices that go by the cursor.
    #[inline(never)]
    fn follow(&mut self, immediate: u32, path: PathId, receiver: &mut Receiver) -> Result<()> {
        let (slot, len, total) = match Notice::decode(immediate) {
            Notice::Last { slot, len } => (slot, len, Some(self.cursor.finish(slot, len))),
            Notice::Part { slot, len } => {
                self.cursor.advance(slot, len);
                (slot, len, None)
            }
            Notice::Offset { slot, offset } => {
                self.cursor.move_to(slot, offset);
                return Ok(());
            }
            other => unreachable!("{other:?} needs no cursor"),
        };
        receiver.on_chunk(path, receiver.expand_slot(slot), len, total)
    }
}

#[inline(never)]
fn hear_several(
    last: u8,
    len: u32,
    mut members: u8,
    path: PathId,
    receiver: &mut Receiver,
) -> Result<()> {
    while members != 0 {
        let before = members.trailing_zeros() as u8;
        members &= members - 1;
        receiver.on_whole(path, receiver.expand_slot(last.wrapping_sub(before)), len)?;
    }
    Ok(())
}

impl RecvPath for VerbsRecv {
    fn poll(&mut self, path: PathId, receiver: &mut Receiver) -> Result<()> {
        match self.look() {
            polled if polled.is_nothing() => self.queue.check_alarms(),
            polled => self.report(polled, path, receiver),
        }
    }

    fn outlives_errors(&self) -> bool {
        self.inlets.len() > 1
    }

    fn psn_query(&self) -> Option<u32> {
        let add = |sum: u32, inlet: &Inlet| Some(sum.wrapping_add(inlet.queue.pair.rq_psn()?));
        self.inlets.iter().try_fold(0, add)
    }

    fn grant_carrier(&mut self) -> Option<&mut dyn GrantCarrier> {
        self.grants.is_some().then_some(self)
    }
}

impl GrantCarrier for VerbsRecv {
    fn push(&mut self, grant: Grant) {
        if let Some(grants) = &mut self.grants {
            grants.ring.store(grant);
        }
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<()> {
        let grants = self.grants.as_mut();
        grants.map_or(Ok(()), |grants| grants.flush(&self.queue))
    }

    fn ack_progress(&mut self, has_unfilled: bool) -> Result<AckProgress> {
        let Some(grants) = &mut self.grants else {
            return Ok(AckProgress::Idle);
        };
        (grants.next_signal, grants.run_end) = (grants.posted + 1, grants.posted + SIGNALLED_RUN);
        // Most grants are not signalled. While data comes there is no need to ask after them.
        let has_heard = std::mem::take(&mut self.has_heard);
        let is_in_doubt = grants.signalled == grants.retired && grants.retired < grants.posted;
        if is_in_doubt && has_unfilled && !has_heard && grants.has_room() {
            grants.write(&self.queue, 0)?;
        }
        Ok(match grants.signalled == grants.retired {
            true => AckProgress::Idle,
            false => AckProgress::Busy {
                acknowledged: grants.retired,
                stride: 0,
            },
        })
    }
}
