//! The sender's part in a migration and in a close. Every call here requires that the paths have
//! been ended.

use super::Sender;
use crate::RequestId;
use crate::error::{Error, Result};
use crate::migration::{Commit, Confirmed, RecvWatermark, Resume};
use crate::schedule::{Schedule, Striping};

impl Sender {
    /// Returns the replay state for the receiver, which has at least `seen`. Nothing may be sent
    /// until [`Sender::on_resume`]. Without `keeps_prefixes`, each incomplete send starts again from
    /// its first byte.
    pub fn commit(&mut self, seen: RecvWatermark, keeps_prefixes: bool) -> Commit {
        self.rewind();
        // The fence may have lost acknowledgements, and the receiver may exit before it resumes.
        self.complete_unless(|slot| slot >= seen.first_slot);
        for &id in self.backlog.iter().filter(|_| !keeps_prefixes) {
            self.sends[usize::from(id)].booked = 0;
        }
        let replayed = |slot| {
            let mut backlog = self.backlog.iter().map(|&id| &self.sends[usize::from(id)]);
            backlog.find(|send| send.slot == slot)
        };
        let confirmed = (self.chunked.iter())
            .filter(|&slot| slot >= seen.first_slot)
            .map(|slot| match replayed(slot) {
                Some(send) => (slot, Confirmed::Prefix(send.booked)),
                None => (slot, Confirmed::Whole),
            });
        Commit {
            next_slot: self.next_slot,
            confirmed: confirmed.collect(),
            eager: self.eager.copies(seen.eager),
        }
    }

    /// Handles the answer to a commit. `eager` says whether the receiver takes eager messages. The
    /// caller adds the new paths afterwards.
    pub fn on_resume(&mut self, resume: &Resume, striping: Striping, eager: bool) -> Result<()> {
        let target_of = |slot| {
            let found = resume.open.binary_search_by_key(&slot, |open| open.0);
            found.ok().map(|index| resume.open[index].1)
        };
        self.complete_unless(|slot| target_of(slot).is_some());
        self.schedule = Schedule::new(striping);
        for &id in &self.backlog {
            let send = &mut self.sends[usize::from(id)];
            send.target = target_of(send.slot).unwrap_or_default();
            send.is_bulk = send.buffer.is_batched || self.schedule.is_bulk(send.buffer.len, 0);
            self.wants_bulk |= send.is_bulk || send.remainder(id, false).on_gpu;
        }
        for grant in &mut self.grants {
            let target = target_of(grant.slot);
            grant.target = target.ok_or_else(|| Error::violation("a grant that it took back"))?;
            // The rest of the grant's group may be granted again, or be filled by eager messages.
            grant.followers = 0;
        }
        self.grants_paused = false;
        self.eager.enable(eager && striping.inline.is_some());
        self.complete_eager(u64::MAX);
        self.eager.release(resume.released)
    }

    /// The receiver has closed the link with these slots unfilled, after that many eager messages.
    /// Completes the sends that have arrived.
    pub fn on_receiver_closed(&mut self, unfilled: &[u64], eager: u64) {
        self.rewind();
        self.complete_eager(eager);
        self.complete_unless(|slot| unfilled.contains(&slot));
    }

    /// The receiver has exited without closing the link. Completes the sends that `seen` covers.
    pub fn on_receiver_exit(&mut self, seen: RecvWatermark) {
        self.rewind();
        self.complete_unless(|slot| slot >= seen.first_slot);
        self.complete_eager(seen.eager);
    }

    fn complete_eager(&mut self, count: u64) {
        self.eager
            .mark_seen(count, |id| self.sends[usize::from(id)].waits = 0);
    }

    /// Puts each incomplete chunked send back in the backlog, from its first unconfirmed byte.
    fn rewind(&mut self) {
        for (id, offset) in std::mem::take(&mut self.schedule).abandon(&mut self.traffic) {
            let send = &mut self.sends[usize::from(id)];
            (send.booked, send.waits) = (send.booked.min(offset), 1);
            if !self.backlog.contains(&id) {
                self.backlog.push_back(id);
            }
        }
        let slot = |id: &RequestId| self.sends[usize::from(*id)].slot;
        self.backlog.make_contiguous().sort_unstable_by_key(slot);
    }

    fn complete_unless(&mut self, is_unfilled: impl Fn(u64) -> bool) {
        self.backlog.retain(|&id| {
            let send = &mut self.sends[usize::from(id)];
            send.waits = is_unfilled(send.slot).into();
            send.waits > 0
        });
    }
}
