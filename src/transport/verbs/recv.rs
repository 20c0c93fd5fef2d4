//! The receiving end of a queue pair.

use super::Queue;
use super::grants::{ENTRY_BYTES, GrantRing};
use super::notice::{Cursor, Notice};
use crate::error::{Error, Result};
use crate::memory::Region;
use crate::protocol::message::Window;
use crate::protocol::{Buffer, Grant, PathId, SLOTS, Target};
use crate::sys::verbs::bindings::*;
use crate::sys::verbs::{Polled, Rdma, WorkRequest};
use crate::transport::{GrantCarrier, Pulse, Receiver, RecvPath};

/// Receives are replaced this many to a call.
const REFILL: usize = 32;
/// A notice for each slot, with some to spare. Past that the sender's adapter waits and retries.
pub const RECEIVE_DEPTH: u32 = (SLOTS + 4 * REFILL) as u32;
pub const GRANT_DEPTH: u32 = 96;
const SIGNAL_EVERY: u64 = 32;
/// After each pulse so many grants are signalled, so that sparse ones never have to be asked after.
const SIGNALLED_RUN: u64 = 8;

pub struct VerbsRecv {
    // Before the ring, so that the adapter is done with the ring first.
    queue: Queue,
    /// On the first path only.
    grants: Option<Granter>,
    consumed: usize,
    cursor: Cursor,
    /// Data has come since the last pulse.
    has_heard: bool,
    batch: [ibv_wc; 16],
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
    pub(super) fn new(queue: Queue, grants: Option<Granter>) -> Result<Self> {
        let mut this = Self {
            queue,
            grants,
            consumed: RECEIVE_DEPTH as usize,
            cursor: Cursor::default(),
            has_heard: false,
            batch: Default::default(),
        };
        this.refill()?;
        Ok(this)
    }

    /// [`GrantCarrier::push`] and [`GrantCarrier::flush`] in one step, on a weave with no other
    /// lane.
    ///
    /// # Safety
    /// The buffers came from the link's registrar, and are posted in the slots from `first` on.
    #[inline(always)]
    pub unsafe fn grant(&mut self, first: u64, buffers: &[(i32, Buffer)]) -> Result<()> {
        let Some(grants) = &mut self.grants else {
            unreachable!("a weave's first path carries its grants");
        };
        let is_next = grants.sent == grants.ring.count && grants.has_room();
        for (index, (tag, buffer)) in buffers.iter().enumerate() {
            let mut target = Target::default();
            // SAFETY: the caller's promise.
            if let Some(region) = unsafe { Region::of(buffer) } {
                target.address = buffer.address;
                target.keys[0] = region.key(self.queue.slot);
            }
            grants.ring.store(Grant {
                slot: first + index as u64,
                tag: *tag,
                capacity: buffer.len,
                eager_seen: 0,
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
        self.queue.drain(
            &mut self.batch,
            polled,
            #[inline(always)]
            |completion| {
                match (completion.opcode, &mut self.grants) {
                    (IBV_WC_RECV_RDMA_WITH_IMM, _) => {}
                    (IBV_WC_RDMA_WRITE, Some(grants)) => {
                        grants.retired = completion.wr_id;
                        return Ok(());
                    }
                    _ => return Err(Error::violation("a malformed RDMA notice")),
                }
                self.consumed += 1;
                self.has_heard = true;
                // SAFETY: both members of the union are plain 32-bit integers.
                let immediate = unsafe { completion.__bindgen_anon_1.imm_data };
                match self.cursor.whole_message(immediate, completion.byte_len) {
                    Some((slot, len)) => {
                        receiver.on_whole(path, receiver.slot_ending_in(slot), len)
                    }
                    None => follow(
                        &mut self.cursor,
                        immediate,
                        completion.byte_len,
                        path,
                        receiver,
                    ),
                }
            },
        )?;
        match self.consumed >= REFILL {
            true => self.refill(),
            false => Ok(()),
        }
    }

    #[inline(never)]
    fn refill(&mut self) -> Result<()> {
        while self.consumed >= REFILL {
            self.consumed -= REFILL;
            self.queue
                .pair
                .post_receives::<REFILL>()
                .map_err(|cause| self.queue.refused("post receives", cause))?;
        }
        Ok(())
    }
}

#[inline(never)]
fn follow(
    cursor: &mut Cursor,
    immediate: u32,
    written: u32,
    path: PathId,
    receiver: &mut Receiver,
) -> Result<()> {
    let Some((slot, len, total)) = cursor.follow(Notice::decode(immediate), written) else {
        return Ok(());
    };
    let slot = receiver.slot_ending_in(slot);
    match total == Some(len) {
        true => receiver.on_whole(path, slot, len),
        false => receiver.on_chunk(path, slot, len, total),
    }
}

impl RecvPath for VerbsRecv {
    fn poll(&mut self, path: PathId, receiver: &mut Receiver) -> Result<()> {
        match self.look() {
            polled if polled.is_nothing() => self.queue.check_alarms(),
            polled => self.report(polled, path, receiver),
        }
    }

    fn sounding(&self) -> Option<u32> {
        self.queue.pair.next_packet()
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

    fn pulse(&mut self, has_unfilled: bool) -> Result<Pulse> {
        let Some(grants) = &mut self.grants else {
            return Ok(Pulse::Idle);
        };
        (grants.next_signal, grants.run_end) = (grants.posted + 1, grants.posted + SIGNALLED_RUN);
        // Most grants are not signalled. While data comes there is no need to ask after them.
        let has_heard = std::mem::take(&mut self.has_heard);
        let is_in_doubt = grants.signalled == grants.retired && grants.retired < grants.posted;
        if is_in_doubt && has_unfilled && !has_heard && grants.has_room() {
            grants.write(&self.queue, 0)?;
        }
        Ok(match grants.signalled == grants.retired {
            true => Pulse::Idle,
            false => Pulse::Busy {
                acknowledged: grants.retired,
                stride: 0,
            },
        })
    }
}
