//! The receiving end leaves its paths, and takes the sender's account of what they delivered.

use super::{Filling, Granting, Progress, Receiver, RecvMemory, Slot};
use crate::error::{Error, Result};
use crate::migration::{Commit, Confirmed, RecvWatermark, Resume};
use crate::{MAX_RECEIVES, RequestId};

impl<L: RecvMemory> Receiver<L> {
    pub fn watermark(&self) -> RecvWatermark {
        RecvWatermark {
            eager: self.unexpected.seen(),
            first_slot: self.slots.first(),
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
            self.unexpected.allocate();
        }
        if commit.next_slot > self.granted || commit.first_eager > self.unexpected.seen() {
            return Err(Error::violation("an account of what never happened"));
        }
        self.earlier_chunks += self.paths.drain(..).map(|it| it.arrived).sum::<u64>();
        self.forget_chunks(commit.next_slot);
        for &(slot, confirmed) in &commit.confirmed {
            self.take_as_arrived(slot, confirmed)?;
        }
        let seen = (self.unexpected.seen() - commit.first_eager) as usize;
        for message in commit.eager.iter().skip(seen) {
            self.on_eager(message.tag, message.first_slot, &message.bytes)?;
        }
        (self.granting, self.eager_run) = (Granting::On, 0);
        let open = self.unfilled().take_while(|&slot| slot < commit.next_slot);
        let open = open.map(|slot| (slot, self.landing.target(&self.slots[slot].buffer)));
        Ok(Resume {
            open: open.collect(),
            released: self.unexpected.report(),
        })
    }

    /// Whether that request is open, and has got GPU data since the last migration.
    pub fn has_new_gpu_data(&self, id: RequestId) -> bool {
        let (group, progress) = (self.group(id), self.progress(id));
        self.is_open(id)
            && (group.on_gpu.is_some() || progress.1 > 0)
            && group.at_migration != Some(progress)
    }

    /// What has arrived so far came by paths that have been left.
    pub fn note_migration(&mut self) {
        for id in 0..MAX_RECEIVES {
            self.groups[id].at_migration = Some(self.progress(id as RequestId));
        }
    }

    fn progress(&self, id: RequestId) -> Progress {
        let arrived = |slot: &Slot| match slot.state {
            Filling::Partly { arrived, .. } | Filling::Counting { arrived, .. } => arrived.into(),
            _ => 0,
        };
        let slots = self.slots.from(0).map(|(_, slot)| slot);
        let own = slots.filter(|slot| slot.group == id && slot.buffer.on_gpu);
        (self.group(id).unfilled, own.map(arrived).sum())
    }

    /// Chunks arrived in any order, so a count of them says nothing about which to send again.
    fn forget_chunks(&mut self, next_slot: u64) {
        self.granted = next_slot;
        for number in self.slots.first()..self.slots.end() {
            let slot = &mut self.slots[number];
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
        if slot < self.slots.first() {
            return Ok(());
        }
        let (Confirmed::Prefix(arrived) | Confirmed::Whole(arrived)) = confirmed;
        match self.slots.get_mut(slot) {
            Some(entry) if entry.state == Filling::Filled => {}
            Some(entry) if entry.state == Filling::Granted && arrived <= entry.buffer.len => {
                let total = None;
                entry.state = Filling::Partly { arrived, total };
                if confirmed == Confirmed::Whole(arrived) {
                    self.landing.seal(slot)?;
                    self.fill(slot, arrived);
                }
            }
            _ => return Err(Error::violation("an account of data that was not granted")),
        }
        Ok(())
    }
}
