//! The receiver's part in a migration: it fences the old paths, and applies the sender's commit.

use super::{GrantState, Receiver, RecvMemory, SlotState};
use crate::RequestId;
use crate::error::{Error, Result};
use crate::migration::{Commit, Confirmed, RecvWatermark, Resume};

impl<M: RecvMemory> Receiver<M> {
    /// What has arrived so far, which a commit need not repeat.
    pub fn watermark(&self) -> RecvWatermark {
        RecvWatermark {
            eager: self.unexpected.seen(),
            first_slot: self.slots.first(),
        }
    }

    /// Whether a message that the commit takes for delivered is not in its buffer.
    pub fn lacks(&self, commit: &Commit) -> bool {
        let is_delivered = |slot| commit.confirmed.contains(&(slot, Confirmed::Whole));
        self.unfilled().any(is_delivered)
    }

    /// Applies the sender's commit. `fence` ends the old paths, and returns the memory as the new
    /// paths reach it. `takes_eager` says whether the new paths may carry eager messages. The
    /// caller adds the new paths afterwards.
    pub fn on_commit(
        &mut self,
        commit: Commit,
        takes_eager: bool,
        fence: impl FnOnce() -> M,
    ) -> Result<Resume> {
        self.memory = fence();
        if takes_eager {
            self.unexpected.allocate();
        }
        if commit.next_slot > self.granted {
            return Err(Error::violation("a commit of what never happened"));
        }
        self.earlier_chunks += self.paths.drain(..).map(|it| it.arrived).sum::<u64>();
        self.forget_chunks(commit.next_slot);
        for &(slot, confirmed) in &commit.confirmed {
            self.apply_confirmed(slot, confirmed)?;
        }
        for message in commit.eager {
            if message.header.number > self.unexpected.seen() {
                return Err(Error::violation("a commit that skips an eager message"));
            }
            self.on_replayed(message)?;
        }
        self.granting = GrantState::On;
        self.eager_run = 0;
        let open = self.unfilled().take_while(|&slot| slot < commit.next_slot);
        let open = open.map(|slot| (slot, self.memory.target(slot, &self.slots[slot].buffer)));
        Ok(Resume {
            open: open.collect(),
            released: self.unexpected.report(),
        })
    }

    /// Whether the request is open, has GPU data, and has had a buffer filled since the last
    /// migration.
    pub fn has_new_gpu_data(&self, id: RequestId) -> bool {
        let group = self.group(id);
        self.is_open(id) && group.on_gpu.is_some() && group.at_migration != Some(group.unfilled)
    }

    /// Records that all data so far arrived on earlier path sets.
    pub fn note_migration(&mut self) {
        for group in &mut self.groups {
            group.at_migration = Some(group.unfilled);
        }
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
        let never_granted = || Error::violation("a commit of data that was not granted");
        let entry = self.slots.get_mut(slot).ok_or_else(never_granted)?;
        match (entry.state, confirmed) {
            (SlotState::Filled, _) => {}
            (SlotState::Granted, Confirmed::Prefix(arrived)) if arrived <= entry.buffer.len => {
                let total = None;
                entry.state = SlotState::Partial { arrived, total };
            }
            (SlotState::Granted, Confirmed::Whole) => return Err(lost_after_acknowledgement()),
            _ => return Err(never_granted()),
        }
        Ok(())
    }
}

/// The sender's host may have overwritten its buffer, so the message cannot be sent again.
fn lost_after_acknowledgement() -> Error {
    Error::local(
        "an adapter acknowledged a message and never reported it in place, so its data may be \
         lost; see the kernel's log",
    )
}
