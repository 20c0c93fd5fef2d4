//! The receiver's part in a migration: it fences the old paths, and applies the sender's commit.

use super::{GrantState, Progress, Receiver, RecvMemory, Slot, SlotState};
use crate::error::{Error, Result};
use crate::migration::{Commit, Confirmed, RecvWatermark, Resume};
use crate::{MAX_RECEIVES, RequestId};

impl<M: RecvMemory> Receiver<M> {
    /// What has arrived so far, which a commit need not repeat.
    pub fn watermark(&self) -> RecvWatermark {
        RecvWatermark {
            eager: self.unexpected.seen(),
            first_slot: self.slots.first(),
        }
    }

    /// Applies the sender's commit. `fence` ends the old paths, and returns the memory as the new
    /// paths reach it. `takes_eager` says whether the new paths may carry eager messages. The
    /// caller adds the new paths afterwards.
    pub fn on_commit(
        &mut self,
        commit: &Commit,
        takes_eager: bool,
        fence: impl FnOnce() -> M,
    ) -> Result<Resume> {
        self.memory = fence();
        if takes_eager {
            self.unexpected.allocate();
        }
        if commit.next_slot > self.granted || commit.first_eager > self.unexpected.seen() {
            return Err(Error::violation("a commit of what never happened"));
        }
        self.earlier_chunks += self.paths.drain(..).map(|it| it.arrived).sum::<u64>();
        self.forget_chunks(commit.next_slot);
        for &(slot, confirmed) in &commit.confirmed {
            self.apply_confirmed(slot, confirmed)?;
        }
        let seen = (self.unexpected.seen() - commit.first_eager) as usize;
        for message in commit.eager.iter().skip(seen) {
            self.on_eager(message.tag, message.first_slot, &message.bytes)?;
        }
        self.granting = GrantState::On;
        self.eager_run = 0;
        let open = self.unfilled().take_while(|&slot| slot < commit.next_slot);
        let open = open.map(|slot| (slot, self.memory.target(&self.slots[slot].buffer)));
        Ok(Resume {
            open: open.collect(),
            released: self.unexpected.report(),
        })
    }

    /// Whether the request is open, and has received GPU data since the last migration.
    pub fn has_new_gpu_data(&self, id: RequestId) -> bool {
        let (group, progress) = (self.group(id), self.progress(id));
        self.is_open(id)
            && (group.on_gpu.is_some() || progress.1 > 0)
            && group.at_migration != Some(progress)
    }

    /// Records that all data so far arrived on earlier path sets.
    pub fn note_migration(&mut self) {
        for id in 0..MAX_RECEIVES {
            self.groups[id].at_migration = Some(self.progress(id as RequestId));
        }
    }

    fn progress(&self, id: RequestId) -> Progress {
        let arrived = |slot: &Slot| match slot.state {
            SlotState::Partial { arrived, .. } | SlotState::Counting { arrived, .. } => {
                arrived.into()
            }
            _ => 0,
        };
        let slots = self.slots.from(0).map(|(_, slot)| slot);
        let own = slots.filter(|slot| slot.group == id && slot.buffer.on_gpu);
        (self.group(id).unfilled, own.map(arrived).sum())
    }

    /// Resets partly filled buffers. Chunks arrive in any order, so a count of bytes does not say
    /// which ones to replay.
    fn forget_chunks(&mut self, next_slot: u64) {
        self.granted = next_slot;
        for number in self.slots.first()..self.slots.end() {
            let slot = &mut self.slots[number];
            slot.state = match slot.state {
                SlotState::Filled => SlotState::Filled,
                _ if number >= next_slot => SlotState::Posted,
                _ => {
                    self.memory.expose(number, &slot.buffer);
                    SlotState::Granted
                }
            };
        }
    }

    fn apply_confirmed(&mut self, slot: u64, confirmed: Confirmed) -> Result<()> {
        if slot < self.slots.first() {
            return Ok(());
        }
        let (Confirmed::Prefix(arrived) | Confirmed::Whole(arrived)) = confirmed;
        match self.slots.get_mut(slot) {
            Some(entry) if entry.state == SlotState::Filled => {}
            Some(entry) if entry.state == SlotState::Granted && arrived <= entry.buffer.len => {
                let total = None;
                entry.state = SlotState::Partial { arrived, total };
                if confirmed == Confirmed::Whole(arrived) {
                    self.memory.seal(slot)?;
                    self.fill(slot, arrived);
                }
            }
            _ => return Err(Error::violation("a commit of data that was not granted")),
        }
        Ok(())
    }
}
