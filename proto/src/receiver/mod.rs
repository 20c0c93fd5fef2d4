//! The receiving end: grants posted buffers, counts what lands in them, and answers the sender.

mod migration;

use super::frame::Frame;
use super::numbered::Numbered;
use super::unexpected::UnexpectedQueue;
use super::{
    ALWAYS_EAGER, Buffer, EAGER_LIMIT, Grant, MAX_GROUP, MAX_RECEIVES, PathId, RequestId, SLOTS,
    StripePart, Target, TrafficCounts, oversize,
};
use crate::error::{Error, Result};

/// The posted buffers' memory as one set of paths reaches it. The protocol cannot touch it itself.
pub trait RecvMemory {
    fn copy(&mut self, buffer: &Buffer, bytes: &[u8]);
    fn target(&self, buffer: &Buffer) -> Target;
    /// From now on paths may write chunks into the buffer.
    fn expose(&mut self, slot: u64, buffer: &Buffer);
    /// Ends that, or fails if a path is still writing.
    fn seal(&mut self, slot: u64) -> Result<()>;
}

/// Small messages in a row after which granting stops. It doubles each time that was a mistake.
const FIRST_PATIENCE: u32 = 16;
const MAX_PATIENCE: u32 = 1024;
/// Twice what NCCL keeps open.
const USUAL_SLOTS: usize = 16;

pub struct Receiver<L> {
    landing: L,
    groups: [Group; MAX_RECEIVES],
    open_groups: u32,
    /// From the oldest unfilled buffer on.
    slots: Numbered<Slot>,
    /// Each unfilled slot below this has been granted.
    granted: u64,
    granting: Granting,
    eager_run: u32,
    patience: u32,
    pub(super) unexpected: UnexpectedQueue,
    paths: Vec<Tally>,
    /// The chunks that came by the paths before these.
    earlier_chunks: u64,
    acks_due: bool,
    bytes_received: u64,
    carried: TrafficCounts,
}

#[derive(Clone, Copy, Default)]
struct Group {
    lens: [u32; MAX_GROUP],
    count: u8,
    unfilled: u8,
    /// One of its buffers on a GPU that got bytes.
    on_gpu: Option<Buffer>,
    /// How far it had got at the last [`Receiver::note_migration`].
    at_migration: Option<Progress>,
}

/// The buffers of a request that are unfilled, and the bytes that its GPU buffers among them hold.
type Progress = (u8, u64);

#[derive(Clone, Copy, Default)]
struct Slot {
    buffer: Buffer,
    tag: i32,
    group: RequestId,
    position: u8,
    state: Filling,
}

// A tag of its own is quicker to read than one that is folded into `total`.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(u8)]
enum Filling {
    #[default]
    Posted,
    Granted,
    /// Chunks arrive in any order; the last one tells the total.
    Partly {
        arrived: u32,
        total: Option<u32>,
    },
    /// Likewise, but the first tells how many others there are. `due` is below zero until it comes.
    Counting {
        arrived: u32,
        due: i32,
    },
    Filled,
}

#[derive(Clone, Copy, PartialEq)]
enum Granting {
    On,
    Stopping,
    Off,
}

#[derive(Default)]
struct Tally {
    arrived: u64,
    acknowledged: u64,
    carried: u64,
}

impl<L: RecvMemory> Receiver<L> {
    /// It has no paths until the first commit.
    pub fn new(landing: L) -> Self {
        Self {
            landing,
            groups: [Group::default(); MAX_RECEIVES],
            open_groups: 0,
            slots: Numbered::new(USUAL_SLOTS, SLOTS),
            granted: 0,
            granting: Granting::On,
            eager_run: 0,
            patience: FIRST_PATIENCE,
            unexpected: UnexpectedQueue::default(),
            paths: Vec::new(),
            earlier_chunks: 0,
            acks_due: false,
            bytes_received: 0,
            carried: TrafficCounts::default(),
        }
    }

    pub fn add_path(&mut self) {
        self.paths.push(Tally::default());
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
                state: Filling::Posted,
            });
            if let Some(bytes) = self.unexpected.take(tag) {
                let len = bytes.len() as u32;
                admit_eager(&buffer, len)?;
                self.landing.copy(&buffer, bytes);
                self.fill(self.slots.end() - 1, len);
            }
        }
        Ok(Some(group))
    }

    /// [`Receiver::post`] and [`Receiver::next_grant`] in one step. Returns the request and the
    /// first of the slots to grant, or does nothing where it takes those two.
    #[inline(always)]
    pub fn post_granted(&mut self, buffers: &[(i32, Buffer)]) -> Option<(RequestId, u64)> {
        let first = self.slots.end();
        if self.granted != first || self.granting != Granting::On || !self.unexpected.is_empty() {
            return None;
        }
        let group = self.open_group(buffers.len())?;
        for (position, &(tag, buffer)) in buffers.iter().enumerate() {
            let entry = self.slots.push(Slot {
                buffer,
                tag,
                group,
                position: position as u8,
                state: Filling::Granted,
            });
            self.landing.expose(first + position as u64, &entry.buffer);
        }
        self.granted = first + buffers.len() as u64;
        Some((group, first))
    }

    pub fn on_eager(&mut self, tag: i32, first_slot: u64, bytes: &[u8]) -> Result<()> {
        self.carried.bytes[0] += bytes.len() as u64;
        self.eager_run = if bytes.len() <= ALWAYS_EAGER {
            self.eager_run.saturating_add(1)
        } else {
            0
        };
        if self.eager_run >= self.patience && self.granting == Granting::On {
            self.granting = Granting::Stopping;
        }
        let found = self.slots.from(first_slot).find(|(_, slot)| {
            slot.tag == tag && matches!(slot.state, Filling::Posted | Filling::Granted)
        });
        let Some((slot, Slot { buffer, state, .. })) = found else {
            return self.unexpected.keep(tag, bytes);
        };
        let len = bytes.len() as u32;
        admit_eager(buffer, len)?;
        if *state == Filling::Granted {
            self.landing.seal(slot)?;
        }
        self.landing.copy(buffer, bytes);
        self.unexpected.pass(bytes.len());
        self.fill(slot, len);
        Ok(())
    }

    /// A path has put `len` bytes in a granted buffer. The message's last chunk tells its `total`.
    #[inline(never)]
    pub fn on_chunk(
        &mut self,
        path: PathId,
        slot: u64,
        len: u32,
        total: Option<u32>,
    ) -> Result<()> {
        let entry = self.slots.get_mut(slot).ok_or_else(unasked)?;
        if let Some(len) = entry.take_part(len, total)? {
            self.landing.seal(slot)?;
            self.fill(slot, len);
        }
        self.count_chunk(path, len);
        (self.acks_due, self.eager_run) = (true, 0);
        Ok(())
    }

    /// The same for a chunk that is all of its message, on a path whose adapter acknowledges it.
    #[inline(always)]
    pub fn on_whole(&mut self, path: PathId, slot: u64, len: u32) -> Result<()> {
        match self.slots.get_mut(slot) {
            Some(entry) if matches!(entry.state, Filling::Granted) && len <= entry.buffer.len => {}
            _ => return self.on_chunk(path, slot, len, Some(len)),
        }
        self.landing.seal(slot)?;
        self.fill(slot, len);
        self.count_chunk(path, len);
        Ok(())
    }

    /// Likewise, for any chunk of a message whose chunks are counted.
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
        let entry = self.slots.get_mut(slot).ok_or_else(unasked)?;
        let (arrived, due) = match entry.state {
            Filling::Granted => (len, announced),
            Filling::Counting { arrived, due } => {
                (arrived.saturating_add(len), due.wrapping_add(announced))
            }
            _ => return Err(unasked()),
        };
        if arrived > entry.buffer.len {
            return Err(overfull());
        }
        if due == 0 {
            self.landing.seal(slot)?;
            self.fill(slot, arrived);
        } else {
            entry.state = Filling::Counting { arrived, due };
        }
        self.count_chunk(path, len);
        Ok(())
    }

    #[inline(always)]
    fn count_chunk(&mut self, path: PathId, len: u32) {
        let tally = &mut self.paths[path];
        tally.arrived += 1;
        tally.carried += u64::from(len);
    }

    pub fn on_frame(&mut self, frame: Frame) -> Result<()> {
        if frame != Frame::GrantRequest {
            return Err(frame.misplaced());
        }
        self.granting = Granting::On;
        self.eager_run = 0;
        self.patience = MAX_PATIENCE.min(self.patience * 2);
        Ok(())
    }

    /// The open slot whose number ends in these bits.
    pub fn expand_slot(&self, low: u8) -> u64 {
        let first = self.slots.first();
        first + u64::from(low.wrapping_sub(first as u8))
    }

    #[inline]
    pub fn next_grant(&mut self) -> Option<Grant> {
        if self.granting != Granting::On {
            return None;
        }
        loop {
            let slot = self.granted.max(self.slots.first());
            let entry = self.slots.get_mut(slot)?;
            self.granted = slot + 1;
            if entry.state == Filling::Posted {
                entry.state = Filling::Granted;
                self.landing.expose(slot, &entry.buffer);
                return Some(Grant {
                    slot,
                    tag: entry.tag,
                    capacity: entry.buffer.len,
                    eager_seen: self.unexpected.seen(),
                    followers: 0,
                    target: self.landing.target(&entry.buffer),
                });
            }
        }
    }

    /// The next frame that the sender is owed, grants apart.
    pub fn next_reply(&mut self) -> Option<Frame> {
        if self.acks_due {
            for (path, tally) in (0..).zip(&mut self.paths) {
                if tally.acknowledged < tally.arrived {
                    tally.acknowledged = tally.arrived;
                    return Some(Frame::Ack {
                        path,
                        chunks: tally.arrived,
                    });
                }
            }
            self.acks_due = false;
        }
        if self.granting == Granting::Stopping {
            self.granting = Granting::Off;
            return Some(Frame::GrantsPaused);
        }
        self.unexpected
            .credit_due()
            .map(|released| Frame::Credit { released })
    }

    /// A GPU buffer of that request, if the request is complete.
    pub fn completed_on_gpu(&self, id: RequestId) -> Option<Buffer> {
        let group = self.groups.get(usize::from(id))?;
        let is_open = self.open_groups & 1 << id != 0;
        group.on_gpu.filter(|_| is_open && group.unfilled == 0)
    }

    /// How many chunks have arrived on that path.
    pub fn arrivals_on(&self, path: PathId) -> u64 {
        self.paths.get(path).map_or(0, |tally| tally.arrived)
    }

    #[inline(always)]
    pub fn is_complete(&self, id: RequestId) -> Result<bool> {
        match self.is_open(id) {
            false => Err(super::dead_request()),
            true => Ok(self.group(id).unfilled == 0),
        }
    }

    /// Whether that request is open and lacks data.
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

    /// Whether an unfilled buffer, or a GPU buffer that may yet be flushed, lies in that registration.
    pub fn uses(&self, region: usize) -> bool {
        let open = (0..).zip(&self.groups);
        let open = open.filter(|(id, _)| self.open_groups & 1 << id != 0);
        (self.unfilled().map(|slot| self.slots[slot].buffer))
            .chain(open.filter_map(|(_, group)| group.on_gpu))
            .any(|buffer| buffer.region == region)
    }

    /// Whether the sender has at least two large buffers to fill.
    pub fn has_large_grants(&self) -> bool {
        let is_granted = |slot: &Slot| !matches!(slot.state, Filling::Posted | Filling::Filled);
        let is_large = |slot: &Slot| slot.buffer.len as usize > EAGER_LIMIT;
        let slots = self.slots.from(0);
        let mut plenty = slots.filter(|(_, it)| is_granted(it) && is_large(it));
        plenty.nth(1).is_some()
    }

    pub fn has_unfilled(&self) -> bool {
        self.slots.len() > 0
    }

    pub fn unfilled(&self) -> impl Iterator<Item = u64> {
        let numbered = self.slots.from(0);
        numbered.filter_map(|(number, slot)| (slot.state != Filling::Filled).then_some(number))
    }

    /// Grows with every eager message and chunk.
    pub fn arrivals(&self) -> u64 {
        let chunks: u64 = self.paths.iter().map(|tally| tally.arrived).sum();
        self.unexpected.seen() + self.earlier_chunks + chunks
    }

    /// Whether a send has had to wait for this end's acknowledgement, which eager sends do not.
    pub fn has_had_chunks(&self) -> bool {
        self.arrivals() > self.unexpected.seen()
    }

    pub fn bytes_received(&self) -> u64 {
        self.bytes_received
    }

    /// `rail_of` gives `None` for the path of mapped messages.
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
        (group.count, group.unfilled, group.on_gpu) = (count as u8, count as u8, None);
        group.at_migration = None;
        Some(id as RequestId)
    }

    #[inline(always)]
    fn fill(&mut self, number: u64, len: u32) {
        let slot = &mut self.slots[number];
        slot.state = Filling::Filled;
        let group = &mut self.groups[usize::from(slot.group) % MAX_RECEIVES];
        group.lens[usize::from(slot.position) % MAX_GROUP] = len;
        group.unfilled -= 1;
        if slot.buffer.on_gpu && len > 0 {
            group.on_gpu = Some(slot.buffer);
        }
        self.bytes_received += u64::from(len);
        self.carried.messages += 1;
        if number == self.slots.first() {
            self.slots
                .pop_run(|slot| matches!(slot.state, Filling::Filled));
        }
    }
}

impl Slot {
    /// Returns the message's length once all of it has arrived.
    fn take_part(&mut self, len: u32, total: Option<u32>) -> Result<Option<u32>> {
        let (arrived, total) = match self.state {
            Filling::Granted => (len, total),
            Filling::Partly {
                arrived,
                total: known,
            } => (arrived.saturating_add(len), known.or(total)),
            _ => return Err(unasked()),
        };
        if !(arrived..=self.buffer.len).contains(&total.unwrap_or(arrived)) {
            return Err(overfull());
        }
        self.state = Filling::Partly { arrived, total };
        Ok(total.filter(|&total| total == arrived))
    }
}

#[cold]
fn unasked() -> Error {
    Error::violation("data for a buffer that is not granted")
}

#[cold]
fn overfull() -> Error {
    Error::violation("more data than its message or buffer holds")
}

fn admit_eager(buffer: &Buffer, len: u32) -> Result<()> {
    if len > buffer.len {
        return Err(oversize(len, buffer.len));
    }
    match buffer.on_gpu {
        false => Ok(()),
        true => Err(Error::usage(
            "a GPU buffer was posted on a device that does not offer to take them; set \
             BRAID_GPU_DIRECT=on",
        )),
    }
}
