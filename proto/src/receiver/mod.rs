//! The receiving end: grants posted buffers, counts what lands in them, and answers the sender.

mod eager;
mod migration;

use super::frame::Frame;
use super::migration::EagerMessage;
use super::numbered::Numbered;
use super::unexpected::UnexpectedQueue;
use super::{
    Buffer, EAGER_LIMIT, Grant, MAX_GROUP, MAX_RECEIVES, PageTrimmer, PathId, RequestId, SLOTS,
    StripePart, Target, TrafficCounts,
};
use crate::error::{Error, Result};

/// The posted buffers' memory as one path set reaches it. The protocol cannot touch memory itself.
pub trait RecvMemory {
    /// Copies an eager message to the start of the buffer.
    fn copy(&mut self, buffer: &Buffer, bytes: &[u8]);
    /// Takes back a delivered message of a bulk stream, so that no data call has to free it.
    fn recycle(&mut self, message: Box<EagerMessage>) {
        drop(message);
    }
    /// Frees the messages that were taken back, since the eager window has shrunk.
    fn free_recycled(&mut self) {}
    /// Describes an exposed buffer for its grant.
    fn target(&self, slot: u64, buffer: &Buffer) -> Target;
    /// Whether the paths write every buffer at its own address.
    fn is_direct(&self) -> bool;
    /// Whether [`RecvMemory::expose`] can take the buffer now. If not, its grant waits.
    fn can_expose(&mut self, buffer: &Buffer) -> bool;
    /// Allows the paths to write chunks into the buffer.
    fn expose(&mut self, slot: u64, buffer: &Buffer);
    /// Reverses [`RecvMemory::expose`] once `len` bytes have arrived, or fails if a path is still
    /// writing.
    fn seal(&mut self, slot: u64, len: u32) -> Result<Sealed>;
}

/// Where a message is when all of it has arrived.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sealed {
    /// The message is in its buffer.
    InPlace,
    /// The message is in a bounce buffer, and [`Receiver::on_copied`] follows.
    Bounced,
}

/// Granting pauses after this many eager messages in a row, whose needless grants have by then cost
/// about as much as one request for grants. The count doubles each time the sender has to ask.
const INITIAL_PAUSE_AFTER: u32 = 16;
const MAX_PAUSE_AFTER: u32 = 32;
/// This is twice the number of receives that NCCL keeps open.
const INITIAL_SLOTS: usize = 16;

/// The receiving end of a link. It holds the posted buffers and matches what arrives with them.
pub struct Receiver<M> {
    memory: M,
    groups: [Group; MAX_RECEIVES],
    open_groups: u32,
    /// The posted buffers, from the oldest unfilled one on.
    slots: Numbered<Slot>,
    /// Each unfilled slot below this has been granted.
    granted: u64,
    granting: GrantState,
    /// How many eager messages have arrived in a row.
    eager_run: u32,
    pause_after: u32,
    unexpected: UnexpectedQueue,
    paths: Vec<PathCounts>,
    /// The chunks that arrived on earlier path sets.
    earlier_chunks: u64,
    acks_due: bool,
    /// A receive has been posted since the last reply.
    has_posted: bool,
    carried: TrafficCounts,
}

#[derive(Clone, Copy, Default)]
struct Group {
    lens: [u32; MAX_GROUP],
    count: u8,
    unfilled: u8,
    /// One of the group's GPU buffers that received bytes.
    on_gpu: Option<Buffer>,
    /// The value of `unfilled` at the last [`Receiver::note_migration`].
    at_migration: Option<u8>,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    buffer: Buffer,
    tag: i32,
    group: RequestId,
    position: u8,
    state: SlotState,
}

// A separate discriminant is quicker to read than one in the niche of `total`.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(u8)]
enum SlotState {
    #[default]
    Posted,
    Granted,
    /// Chunks arrive in any order, and the message's last chunk gives the total.
    Partial {
        arrived: u32,
        total: Option<u32>,
    },
    /// Chunks arrive in any order, and the message's first chunk says how many others there are.
    /// `due` is negative until that chunk arrives.
    Counting {
        arrived: u32,
        due: i32,
    },
    /// The whole message is in a bounce buffer, and is being copied to its place.
    Bounced {
        len: u32,
    },
    Filled,
}

#[derive(Clone, Copy, PartialEq)]
enum GrantState {
    On,
    Pausing,
    Paused,
}

#[derive(Default)]
struct PathCounts {
    arrived: u64,
    acknowledged: u64,
    carried: u64,
}

impl<M: RecvMemory> Receiver<M> {
    /// Makes a receiver, which has no paths until the first commit.
    pub fn new(memory: M) -> Self {
        Self {
            memory,
            groups: [Group::default(); MAX_RECEIVES],
            open_groups: 0,
            slots: Numbered::new(INITIAL_SLOTS, SLOTS),
            granted: 0,
            granting: GrantState::On,
            eager_run: 0,
            pause_after: INITIAL_PAUSE_AFTER,
            unexpected: UnexpectedQueue::default(),
            paths: Vec::new(),
            earlier_chunks: 0,
            acks_due: false,
            has_posted: false,
            carried: TrafficCounts::default(),
        }
    }

    /// Adds the next path of the current path set.
    pub fn add_path(&mut self) {
        self.paths.push(PathCounts::default());
    }

    /// Posts 1 to [`MAX_GROUP`] tagged buffers as one request, unless too many are open.
    pub fn post(&mut self, buffers: &[(i32, Buffer)]) -> Result<Option<RequestId>> {
        let Some(group) = self.open_group(buffers.len()) else {
            return Ok(None);
        };
        for (position, &(tag, buffer)) in (0..).zip(buffers) {
            self.slots.push(Slot {
                buffer,
                tag,
                group,
                position,
                state: SlotState::Posted,
            });
            if let Some(header) = self.unexpected.find(tag) {
                self.deliver(self.slots.end() - 1, &header)?;
            }
        }
        self.has_posted = true;
        Ok(Some(group))
    }

    /// Does [`Receiver::post`] and [`Receiver::next_grant`] in one step, and returns the request
    /// and the first slot to grant. With `None`, nothing was posted and the caller must use those
    /// two.
    #[inline(always)]
    pub fn post_granted(&mut self, buffers: &[(i32, Buffer)]) -> Option<(RequestId, u64)> {
        let first = self.slots.end();
        let is_next = self.granted == first && self.granting == GrantState::On;
        if !is_next || !self.unexpected.is_empty() || !self.memory.is_direct() {
            return None;
        }
        let group = self.open_group(buffers.len())?;
        for (position, &(tag, buffer)) in buffers.iter().enumerate() {
            let entry = self.slots.push(Slot {
                buffer,
                tag,
                group,
                position: position as u8,
                state: SlotState::Granted,
            });
            self.memory.expose(first + position as u64, &entry.buffer);
        }
        self.granted = first + buffers.len() as u64;
        Some((group, first))
    }

    /// Records that a path has put `len` bytes in a granted buffer. The last chunk gives the
    /// `total`.
    #[inline(never)]
    pub fn on_chunk(
        &mut self,
        path: PathId,
        slot: u64,
        len: u32,
        total: Option<u32>,
    ) -> Result<()> {
        let entry = self.slots.get_mut(slot).ok_or_else(not_granted)?;
        if let Some(len) = entry.add_chunk(len, total)? {
            self.seal(slot, len)?;
        }
        self.count_chunk(path, len);
        self.acks_due = true;
        self.eager_run = 0;
        Ok(())
    }

    /// Like [`Receiver::on_chunk`] for a whole message, on a path whose adapter acknowledges it.
    #[inline(always)]
    pub fn on_whole(&mut self, path: PathId, slot: u64, len: u32) -> Result<()> {
        match self.slots.get_mut(slot) {
            Some(entry) if matches!(entry.state, SlotState::Granted) && len <= entry.buffer.len => {
            }
            _ => return self.on_chunk(path, slot, len, Some(len)),
        }
        self.seal(slot, len)?;
        self.count_chunk(path, len);
        Ok(())
    }

    /// Like [`Receiver::on_whole`], for any chunk of a message whose chunks are counted.
    #[inline(always)]
    pub fn on_stripe_part(
        &mut self,
        path: PathId,
        slot: u64,
        len: u32,
        stripe_part: StripePart,
    ) -> Result<()> {
        let announced = match stripe_part {
            StripePart::Whole => 0,
            StripePart::First { others } => others.into(),
            StripePart::Other => -1,
        };
        let entry = self.slots.get_mut(slot).ok_or_else(not_granted)?;
        let (arrived, due) = match entry.state {
            SlotState::Granted => (len, announced),
            SlotState::Counting { arrived, due } => {
                (arrived.saturating_add(len), due.wrapping_add(announced))
            }
            _ => return Err(not_granted()),
        };
        if arrived > entry.buffer.len {
            return Err(overrun());
        }
        if due == 0 {
            self.seal(slot, arrived)?;
        } else {
            entry.state = SlotState::Counting { arrived, due };
        }
        self.count_chunk(path, len);
        Ok(())
    }

    #[inline(always)]
    fn seal(&mut self, slot: u64, len: u32) -> Result<()> {
        match self.memory.seal(slot, len)? {
            Sealed::InPlace => self.fill(slot, len),
            Sealed::Bounced => self.slots[slot].state = SlotState::Bounced { len },
        }
        Ok(())
    }

    /// Records that a bounced message is in its buffer, where the GPU can see it.
    pub fn on_copied(&mut self, slot: u64) {
        let entry = &mut self.slots[slot];
        let SlotState::Bounced { len } = entry.state else {
            unreachable!("only a bounced message is copied");
        };
        // Only what an adapter wrote to a GPU needs a flush.
        entry.buffer.on_gpu = false;
        self.fill(slot, len);
    }

    /// Whether a message has arrived, and is still to be copied from its bounce buffer.
    pub fn has_bounced(&self) -> bool {
        let mut slots = self.slots.from(0);
        slots.any(|(_, slot)| matches!(slot.state, SlotState::Bounced { .. }))
    }

    #[inline(always)]
    fn count_chunk(&mut self, path: PathId, len: u32) {
        let counts = &mut self.paths[path];
        counts.arrived += 1;
        counts.carried += u64::from(len);
    }

    /// Handles a frame from the sender's control stream.
    pub fn on_frame(&mut self, frame: Frame) -> Result<()> {
        if frame != Frame::GrantRequest {
            return Err(frame.misplaced());
        }
        self.granting = GrantState::On;
        self.eager_run = 0;
        self.pause_after = MAX_PAUSE_AFTER.min(self.pause_after * 2);
        Ok(())
    }

    /// Expands the low byte of an open slot's number to the whole number.
    pub fn expand_slot(&self, low: u8) -> u64 {
        let first = self.slots.first();
        first + u64::from(low.wrapping_sub(first as u8))
    }

    /// Grants the next posted buffer, unless granting is paused.
    #[inline]
    pub fn next_grant(&mut self) -> Option<Grant> {
        if self.granting != GrantState::On {
            return None;
        }
        loop {
            let slot = self.granted.max(self.slots.first());
            let entry = self.slots.get_mut(slot)?;
            if entry.state == SlotState::Posted && !self.memory.can_expose(&entry.buffer) {
                return None;
            }
            self.granted = slot + 1;
            if entry.state == SlotState::Posted {
                entry.state = SlotState::Granted;
                self.memory.expose(slot, &entry.buffer);
                return Some(Grant {
                    slot,
                    tag: entry.tag,
                    capacity: entry.buffer.len,
                    eager_seen: self.unexpected.seen(),
                    followers: 0,
                    target: self.memory.target(slot, &entry.buffer),
                });
            }
        }
    }

    /// Returns the next acknowledgement, pause or credit to send.
    pub fn next_reply(&mut self) -> Option<Frame> {
        if self.acks_due {
            for (path, counts) in (0..).zip(&mut self.paths) {
                if counts.acknowledged < counts.arrived {
                    counts.acknowledged = counts.arrived;
                    return Some(Frame::Ack {
                        path,
                        chunks: counts.arrived,
                    });
                }
            }
            self.acks_due = false;
        }
        if self.granting == GrantState::Pausing {
            self.granting = GrantState::Paused;
            return Some(Frame::GrantsPaused);
        }
        // Credit that is sent when a message arrives delays that message's completion. So it waits
        // for a post, unless the path is long or the sender is about to run out.
        let is_cheap = std::mem::take(&mut self.has_posted) || self.has_window();
        let released = self.unexpected.credit_due(if is_cheap { 1 } else { 3 })?;
        Some(Frame::Credit { released })
    }

    /// A GPU buffer of the request that received bytes, if the request is complete.
    pub fn completed_on_gpu(&self, id: RequestId) -> Option<Buffer> {
        let group = self.groups.get(usize::from(id))?;
        let is_open = self.open_groups & 1 << id != 0;
        group.on_gpu.filter(|_| is_open && group.unfilled == 0)
    }

    /// How many chunks have arrived on the path.
    pub fn arrivals_on(&self, path: PathId) -> u64 {
        self.paths.get(path).map_or(0, |counts| counts.arrived)
    }

    /// Whether all the request's buffers are filled. Fails if the request is not open.
    #[inline(always)]
    pub fn is_complete(&self, id: RequestId) -> Result<bool> {
        if !self.is_open(id) {
            return Err(super::dead_request());
        }
        Ok(self.group(id).unfilled == 0)
    }

    /// Whether the request is open and lacks data.
    #[inline(always)]
    pub fn is_waiting(&self, id: RequestId) -> bool {
        let group = self.groups.get(usize::from(id));
        group.is_some_and(|group| group.unfilled > 0)
    }

    /// Retires the request if it is complete, and returns its messages' lengths.
    #[inline(always)]
    pub fn take_completed(&mut self, id: RequestId) -> Result<Option<&[u32]>> {
        if !self.is_complete(id)? {
            return Ok(None);
        }
        self.open_groups &= !(1 << id);
        let group = self.group(id);
        Ok(Some(&group.lens[..group.count.into()]))
    }

    /// Whether the registration with this [`Buffer::region`] contains an unfilled buffer, or a GPU
    /// buffer that may yet be flushed.
    pub fn uses(&self, region: usize) -> bool {
        let open = (0..).zip(&self.groups);
        let open = open.filter(|(id, _)| self.open_groups & 1 << id != 0);
        self.unfilled_buffers()
            .chain(open.filter_map(|(_, group)| group.on_gpu))
            .any(|buffer| buffer.region == region)
    }

    /// Whether the sender has at least two large buffers to fill.
    pub fn has_large_grants(&self) -> bool {
        let is_granted = |slot: &Slot| !matches!(slot.state, SlotState::Posted | SlotState::Filled);
        let is_large = |slot: &Slot| slot.buffer.len as usize > EAGER_LIMIT;
        let slots = self.slots.from(0);
        let mut large = slots.filter(|(_, it)| is_granted(it) && is_large(it));
        large.nth(1).is_some()
    }

    /// Whether any posted buffer is unfilled.
    pub fn has_unfilled(&self) -> bool {
        self.slots.len() > 0
    }

    /// The slots of the unfilled buffers, in order.
    pub fn unfilled(&self) -> impl Iterator<Item = u64> {
        let numbered = self.slots.from(0);
        numbered.filter_map(|(number, slot)| (slot.state != SlotState::Filled).then_some(number))
    }

    /// The unfilled buffers, in order.
    pub fn unfilled_buffers(&self) -> impl Iterator<Item = Buffer> {
        self.unfilled().map(|slot| self.slots[slot].buffer)
    }

    /// A counter that grows with every eager message and chunk.
    pub fn arrivals(&self) -> u64 {
        let chunks: u64 = self.paths.iter().map(|counts| counts.arrived).sum();
        self.unexpected.seen() + self.earlier_chunks + chunks
    }

    /// Whether any chunk has arrived. Only a chunked send waits for this end's acknowledgement.
    pub fn has_had_chunks(&self) -> bool {
        self.arrivals() > self.unexpected.seen()
    }

    /// The bytes of the buffers that were filled since the traffic was last taken.
    #[cfg(test)]
    pub fn bytes_received(&self) -> u64 {
        self.carried.message_bytes
    }

    /// Returns what the paths have carried since the last call. `rail_of` gives `None` for the path
    /// of mapped messages.
    pub fn take_traffic(&mut self, rail_of: impl Fn(PathId) -> Option<usize>) -> TrafficCounts {
        let mut carried = std::mem::take(&mut self.carried);
        for (id, path) in self.paths.iter_mut().enumerate() {
            *match rail_of(id) {
                Some(rail) => &mut carried.bytes[rail],
                None => &mut carried.mapped,
            } += std::mem::take(&mut path.carried);
        }
        carried
    }

    /// Releases unused pages, and makes all released credit due, so that the sender can drop its
    /// copies.
    pub fn trim<P: PageTrimmer>(&mut self) {
        self.unexpected.force_credit();
        self.unexpected.trim::<P>();
    }

    fn is_open(&self, id: RequestId) -> bool {
        self.open_groups.checked_shr(id.into()).unwrap_or(0) & 1 == 1
    }

    fn group(&self, id: RequestId) -> &Group {
        &self.groups[usize::from(id) % MAX_RECEIVES]
    }

    #[inline(always)]
    fn open_group(&mut self, count: usize) -> Option<RequestId> {
        let id = self.open_groups.trailing_ones() as usize;
        let has_room = self.slots.len() + count <= SLOTS;
        let group = self.groups.get_mut(id).filter(|_| has_room)?;
        self.open_groups |= 1 << id;
        group.count = count as u8;
        group.unfilled = count as u8;
        group.on_gpu = None;
        group.at_migration = None;
        Some(id as RequestId)
    }

    #[inline(always)]
    fn fill(&mut self, number: u64, len: u32) {
        let slot = &mut self.slots[number];
        slot.state = SlotState::Filled;
        let group = &mut self.groups[usize::from(slot.group) % MAX_RECEIVES];
        group.lens[usize::from(slot.position) % MAX_GROUP] = len;
        group.unfilled -= 1;
        if slot.buffer.on_gpu && len > 0 {
            group.on_gpu = Some(slot.buffer);
        }
        self.carried.message_bytes += u64::from(len);
        self.carried.messages += 1;
        if number == self.slots.first() {
            self.slots
                .pop_run(|slot| matches!(slot.state, SlotState::Filled));
        }
    }
}

impl Slot {
    /// Counts a chunk, and returns the message's length once all of the message has arrived.
    fn add_chunk(&mut self, len: u32, total: Option<u32>) -> Result<Option<u32>> {
        let (arrived, total) = match self.state {
            SlotState::Granted => (len, total),
            SlotState::Partial {
                arrived,
                total: known,
            } => (arrived.saturating_add(len), known.or(total)),
            _ => return Err(not_granted()),
        };
        if !(arrived..=self.buffer.len).contains(&total.unwrap_or(arrived)) {
            return Err(overrun());
        }
        self.state = SlotState::Partial { arrived, total };
        Ok(total.filter(|&total| total == arrived))
    }
}

#[cold]
fn not_granted() -> Error {
    Error::violation("data for a buffer that is not granted")
}

#[cold]
fn overrun() -> Error {
    Error::violation("more data than its message or buffer holds")
}
