//! The receiving end: grants posted buffers, counts what lands in them, and answers the sender.

use std::collections::VecDeque;

use super::frame::Frame;
use super::handover::{Commit, Confirmed, Resume, Seen};
use super::stash::Stash;
use super::{
    ALWAYS_EAGER, Buffer, Carried, EAGER_LIMIT, Grant, MAX_GROUP, MAX_RECEIVES, PathId, RequestId,
    SLOTS, Target, oversize,
};
use crate::error::{Error, Result};

/// The posted buffers' memory as one set of paths reaches it. The protocol cannot touch it itself.
pub trait Landing {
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

pub struct Receiver<L> {
    landing: L,
    groups: [Group; MAX_RECEIVES],
    open_groups: u32,
    /// From the oldest unfilled buffer on; its number is `first_slot`.
    slots: VecDeque<Slot>,
    first_slot: u64,
    /// Each unfilled slot below this has been granted.
    granted: u64,
    granting: Granting,
    eager_run: u32,
    patience: u32,
    stash: Stash,
    paths: Vec<Tally>,
    /// The chunks that came by the paths before these.
    earlier_chunks: u64,
    acks_due: bool,
    bytes_received: u64,
    carried: Carried,
}

#[derive(Clone, Copy, Default)]
struct Group {
    lens: [u32; MAX_GROUP],
    count: u8,
    unfilled: u8,
    /// One of its buffers on a GPU that got bytes.
    on_gpu: Option<Buffer>,
}

struct Slot {
    buffer: Buffer,
    tag: i32,
    group: RequestId,
    position: u8,
    state: Filling,
}

#[derive(Clone, Copy, PartialEq)]
enum Filling {
    Posted,
    Granted,
    /// Chunks arrive in any order; the last one tells the total.
    Partly {
        arrived: u32,
        total: Option<u32>,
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

impl<L: Landing> Receiver<L> {
    /// It has no paths until the first commit.
    pub fn new(landing: L) -> Self {
        Self {
            landing,
            groups: [Group::default(); MAX_RECEIVES],
            open_groups: 0,
            slots: VecDeque::with_capacity(SLOTS),
            first_slot: 0,
            granted: 0,
            granting: Granting::On,
            eager_run: 0,
            patience: FIRST_PATIENCE,
            stash: Stash::default(),
            paths: Vec::new(),
            earlier_chunks: 0,
            acks_due: false,
            bytes_received: 0,
            carried: Carried::default(),
        }
    }

    pub fn add_path(&mut self) {
        self.paths.push(Tally::default());
    }

    /// Posts 1 to [`MAX_GROUP`] tagged buffers as one request, unless too many are open.
    pub fn post(&mut self, buffers: &[(i32, Buffer)]) -> Result<Option<RequestId>> {
        let id = self.open_groups.trailing_ones() as usize;
        if id == MAX_RECEIVES || self.slots.len() + buffers.len() > SLOTS {
            return Ok(None);
        }
        self.open_groups |= 1 << id;
        let count = buffers.len() as u8;
        self.groups[id] = Group {
            count,
            unfilled: count,
            ..Group::default()
        };
        for (position, &(tag, buffer)) in (0..).zip(buffers) {
            self.slots.push_back(Slot {
                buffer,
                tag,
                group: id as RequestId,
                position,
                state: Filling::Posted,
            });
            if let Some(bytes) = self.stash.take(tag) {
                let len = bytes.len() as u32;
                admit_eager(&buffer, len)?;
                self.landing.copy(&buffer, bytes);
                self.fill(self.slots.len() - 1, len);
            }
        }
        Ok(Some(id as RequestId))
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
        let from = first_slot.saturating_sub(self.first_slot) as usize;
        let found = (from..self.slots.len()).find(|&index| {
            let slot = &self.slots[index];
            slot.tag == tag && matches!(slot.state, Filling::Posted | Filling::Granted)
        });
        let Some(index) = found else {
            return self.stash.keep(tag, bytes);
        };
        let (Slot { buffer, state, .. }, len) = (&self.slots[index], bytes.len() as u32);
        admit_eager(buffer, len)?;
        if *state == Filling::Granted {
            self.landing.seal(self.first_slot + index as u64)?;
        }
        self.landing.copy(buffer, bytes);
        self.stash.pass(bytes.len());
        self.fill(index, len);
        Ok(())
    }

    /// A path has put `len` bytes in a granted buffer. The message's last chunk tells its `total`.
    pub fn on_chunk(
        &mut self,
        path: PathId,
        slot: u64,
        len: u32,
        total: Option<u32>,
    ) -> Result<()> {
        let index = slot.wrapping_sub(self.first_slot) as usize;
        let unasked = || Error::violation("data for a buffer that is not granted");
        let entry = self.slots.get_mut(index).ok_or_else(unasked)?;
        let (arrived, total) = match entry.state {
            Filling::Granted => (len, total),
            Filling::Partly {
                arrived,
                total: known,
            } => (arrived.saturating_add(len), known.or(total)),
            Filling::Posted | Filling::Filled => return Err(unasked()),
        };
        if !(arrived..=entry.buffer.len).contains(&total.unwrap_or(arrived)) {
            return Err(Error::violation(
                "more data than its message or buffer holds",
            ));
        }
        entry.state = Filling::Partly { arrived, total };
        if total == Some(arrived) {
            self.landing.seal(slot)?;
            self.fill(index, arrived);
        }
        self.paths[path].arrived += 1;
        self.paths[path].carried += u64::from(len);
        self.acks_due = true;
        self.eager_run = 0;
        Ok(())
    }

    pub fn on_frame(&mut self, frame: Frame) -> Result<()> {
        if frame != Frame::Want {
            return Err(frame.misplaced());
        }
        self.granting = Granting::On;
        self.eager_run = 0;
        self.patience = MAX_PATIENCE.min(self.patience * 2);
        Ok(())
    }

    /// The open slot whose number ends in these bits.
    pub fn slot_ending_in(&self, low: u8) -> u64 {
        self.first_slot + u64::from(low.wrapping_sub(self.first_slot as u8))
    }

    pub fn next_grant(&mut self) -> Option<Grant> {
        if self.granting != Granting::On {
            return None;
        }
        loop {
            let slot = self.granted.max(self.first_slot);
            let entry = self.slots.get_mut((slot - self.first_slot) as usize)?;
            self.granted = slot + 1;
            if entry.state == Filling::Posted {
                entry.state = Filling::Granted;
                self.landing.expose(slot, &entry.buffer);
                return Some(Grant {
                    slot,
                    tag: entry.tag,
                    capacity: entry.buffer.len,
                    eager_seen: self.stash.seen(),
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
            return Some(Frame::Quiet);
        }
        self.stash
            .credit_due()
            .map(|released| Frame::Credit { released })
    }

    /// A GPU buffer of that request, if the request is complete.
    pub fn completed_on_gpu(&self, id: RequestId) -> Option<Buffer> {
        let group = self.groups.get(usize::from(id))?;
        let is_open = self.open_groups & 1 << id != 0;
        group.on_gpu.filter(|_| is_open && group.unfilled == 0)
    }

    pub fn is_complete(&self, id: RequestId) -> Result<bool> {
        match self.open_groups.checked_shr(id.into()).unwrap_or(0) & 1 {
            0 => Err(super::dead_request()),
            _ => Ok(self.groups[usize::from(id)].unfilled == 0),
        }
    }

    /// Retires the request if it is complete, and returns its messages' lengths.
    pub fn take_completed(&mut self, id: RequestId) -> Result<Option<&[u32]>> {
        if !self.is_complete(id)? {
            return Ok(None);
        }
        self.open_groups &= !(1 << id);
        let group = &self.groups[usize::from(id)];
        Ok(Some(&group.lens[..group.count.into()]))
    }

    /// Whether an unfilled buffer, or a GPU buffer that may yet be flushed, lies in that registration.
    pub fn uses(&self, region: usize) -> bool {
        let open = (0..).zip(&self.groups);
        let open = open.filter(|(id, _)| self.open_groups & 1 << id != 0);
        let unfilled = self
            .slots
            .iter()
            .filter(|slot| slot.state != Filling::Filled);
        (unfilled.map(|slot| slot.buffer))
            .chain(open.filter_map(|(_, group)| group.on_gpu))
            .any(|buffer| buffer.region == region)
    }

    /// Whether the sender has at least two large buffers to fill.
    pub fn has_granted_plenty(&self) -> bool {
        let is_granted = |slot: &Slot| !matches!(slot.state, Filling::Posted | Filling::Filled);
        let is_large = |slot: &Slot| slot.buffer.len as usize > EAGER_LIMIT;
        let mut plenty = self
            .slots
            .iter()
            .filter(|it| is_granted(it) && is_large(it));
        plenty.nth(1).is_some()
    }

    pub fn has_unfilled(&self) -> bool {
        !self.slots.is_empty()
    }

    pub fn unfilled(&self) -> impl Iterator<Item = u64> {
        let numbered = (self.first_slot..).zip(&self.slots);
        numbered.filter_map(|(number, slot)| (slot.state != Filling::Filled).then_some(number))
    }

    /// Grows with every eager message and chunk.
    pub fn arrivals(&self) -> u64 {
        let chunks: u64 = self.paths.iter().map(|tally| tally.arrived).sum();
        self.stash.seen() + self.earlier_chunks + chunks
    }

    pub fn bytes_received(&self) -> u64 {
        self.bytes_received
    }

    /// `lane_of` gives `None` for the path of mapped messages.
    pub fn take_carried(&mut self, lane_of: impl Fn(PathId) -> Option<usize>) -> Carried {
        let mut carried = std::mem::take(&mut self.carried);
        for (id, path) in self.paths.iter_mut().enumerate() {
            *match lane_of(id) {
                Some(lane) => &mut carried.bytes[lane],
                None => &mut carried.mapped,
            } += std::mem::take(&mut path.carried);
        }
        carried
    }

    fn fill(&mut self, index: usize, len: u32) {
        let slot = &mut self.slots[index];
        slot.state = Filling::Filled;
        let group = &mut self.groups[usize::from(slot.group)];
        group.lens[usize::from(slot.position)] = len;
        group.unfilled -= 1;
        if slot.buffer.on_gpu && len > 0 {
            group.on_gpu = Some(slot.buffer);
        }
        self.bytes_received += u64::from(len);
        self.carried.messages += 1;
        while self
            .slots
            .front()
            .is_some_and(|slot| slot.state == Filling::Filled)
        {
            self.slots.pop_front();
            self.first_slot += 1;
        }
    }
}

/// Leaving the paths.
impl<L: Landing> Receiver<L> {
    pub fn seen(&self) -> Seen {
        Seen {
            eager: self.stash.seen(),
            first_slot: self.first_slot,
        }
    }

    /// `fence` ends the old paths, and returns the memory as the new ones reach it. Those are added
    /// after this. `takes_eager` says whether they may carry eager messages.
    pub fn on_commit(
        &mut self,
        commit: &Commit,
        takes_eager: bool,
        fence: impl FnOnce() -> L,
    ) -> Result<Resume> {
        self.landing = fence();
        if takes_eager {
            self.stash.allocate();
        }
        if commit.next_slot > self.granted || commit.first_eager > self.stash.seen() {
            return Err(Error::violation("an account of what never happened"));
        }
        self.earlier_chunks += self.paths.drain(..).map(|it| it.arrived).sum::<u64>();
        self.forget_chunks(commit.next_slot);
        for &(slot, confirmed) in &commit.confirmed {
            self.take_as_arrived(slot, confirmed)?;
        }
        let seen = (self.stash.seen() - commit.first_eager) as usize;
        for message in commit.eager.iter().skip(seen) {
            self.on_eager(message.tag, message.first_slot, &message.bytes)?;
        }
        (self.granting, self.eager_run) = (Granting::On, 0);
        let open = self.unfilled().take_while(|&slot| slot < commit.next_slot);
        let buffer = |slot| &self.slots[(slot - self.first_slot) as usize].buffer;
        let open = open.map(|slot| (slot, self.landing.target(buffer(slot))));
        Ok(Resume {
            open: open.collect(),
            released: self.stash.report(),
        })
    }

    /// Chunks arrived in any order, so a count of them says nothing about which to send again.
    fn forget_chunks(&mut self, next_slot: u64) {
        self.granted = next_slot;
        for (number, slot) in (self.first_slot..).zip(&mut self.slots) {
            slot.state = match slot.state {
                Filling::Filled => Filling::Filled,
                _ if number >= next_slot => Filling::Posted,
                _ => {
                    self.landing.expose(number, &slot.buffer);
                    Filling::Granted
                }
            };
        }
    }

    fn take_as_arrived(&mut self, slot: u64, confirmed: Confirmed) -> Result<()> {
        let Some(index) = slot.checked_sub(self.first_slot) else {
            return Ok(());
        };
        let (Confirmed::Prefix(arrived) | Confirmed::Whole(arrived)) = confirmed;
        match self.slots.get_mut(index as usize) {
            Some(entry) if entry.state == Filling::Filled => {}
            Some(entry) if entry.state == Filling::Granted && arrived <= entry.buffer.len => {
                let total = None;
                entry.state = Filling::Partly { arrived, total };
                if confirmed == Confirmed::Whole(arrived) {
                    self.landing.seal(slot)?;
                    self.fill(index as usize, arrived);
                }
            }
            _ => return Err(Error::violation("an account of data that was not granted")),
        }
        Ok(())
    }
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
