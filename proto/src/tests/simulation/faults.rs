//! What goes wrong, and when.

use super::Rare;
use super::plan::Ending;
use super::receiving::Life;
use super::sending::Stage;
use super::world::World;
use crate::handshake::Side;

/// Beyond those of the plan, so that the faults end.
const MAX_AFTERSHOCKS: u32 = 12;

#[derive(Default)]
pub struct Fate {
    /// The step of the next fault.
    strikes_at: Option<u64>,
    aftershocks: u32,
}

impl World {
    /// Faults that come at random would seldom meet a migration, so each of its stages invites one.
    pub fn tempt_fate(&mut self) {
        let is_tempted = self
            .random
            .one_in(if self.path_sets.len() > 1 { 4 } else { 16 });
        if is_tempted && self.fate.aftershocks < MAX_AFTERSHOCKS {
            self.fate.aftershocks += 1;
            self.fate.strikes_at = Some(self.now + self.random.below(20) as u64);
        }
    }

    pub fn meet_fate(&mut self) {
        if self.fate.strikes_at.take_if(|at| *at <= self.now).is_some() {
            self.strike();
        } else if self.fate.strikes_at.is_none()
            && self
                .plan
                .faults
                .pop_if(|due| *due <= self.tx.taken)
                .is_some()
        {
            let delay = self.random.pick(&[3, 30, 200]);
            self.fate.strikes_at = Some(self.now + self.random.below(delay) as u64);
        }
    }

    fn strike(&mut self) {
        let is_proposing = matches!(self.tx.stage, Stage::Proposed | Stage::Prepared(_));
        match self.random.below(16) {
            0..3 if self.plan.ending == Ending::SenderAborts && !self.tx.is_over => {
                self.close_sender()
            }
            0..3 if self.plan.ending == Ending::ReceiverAborts && self.rx.life == Life::Good => {
                self.close_receiver();
            }
            3..6 if is_proposing && !self.tx.is_over => {
                self.reached.note(Rare::Withdrawal, true);
                self.withdraw();
            }
            3 | 4 => self.tx.is_restless = true,
            6 => self.rx.objects = true,
            7 | 8 => self
                .control_paths
                .lose_line(&mut self.random, &mut self.reached),
            _ => return self.harm_a_path_set(),
        }
        if self.random.one_in(3) {
            self.control_paths.add_line(&mut self.random);
        }
        let side = self.random.pick(&[Side::Sending, Side::Receiving]);
        self.control_paths.send_heartbeat(side);
    }

    /// The one in use, or the one that is being made.
    fn harm_a_path_set(&mut self) {
        let Some(newest) = self.path_sets.len().checked_sub(1) else {
            return;
        };
        let index = self
            .random
            .pick(&[newest, self.rx.path_set.unwrap_or(newest)]);
        let (path_set, random) = (&mut self.path_sets[index], &mut self.random);
        let (id, is_stream) = (random.below(path_set.paths.len()), path_set.is_stream());
        let (path, until) = (
            &mut path_set.paths[id],
            self.now + random.below(1500) as u64,
        );
        let kind = random.below(10);
        match kind {
            // A delay alone. The sender may give up on the path, and its data then comes late.
            0..3 => {
                match kind {
                    0 => (path_set.replies.held_until, path.acks.held_until) = (until, until),
                    _ => path.data.held_until = until,
                }
                self.tx.is_restless |= !random.one_in(3);
                return;
            }
            3 => path.data.cut(random),
            4 if !is_stream => path.acks.cut(random),
            4 => path_set.grant_requests.cut(random),
            5 => path_set.replies.cut(random),
            6 => {
                for path in &mut path_set.paths {
                    path.data.cut(random);
                    path.acks.cut(random);
                }
                path_set.replies.cut(random);
            }
            7 => self.tx.is_broken |= self.tx.path_set == Some(index),
            // A kernel keeps what it has acknowledged, but a completion queue dies with its adapter.
            _ if is_stream => path.data.cut(random),
            _ => {
                self.reached
                    .note(Rare::CompletionsLost, !path.completions.is_empty());
                path.completions
                    .truncate(random.below(path.completions.len()));
                path.is_dead = true;
            }
        }
        path_set.is_damaged = true;
        if kind > 7 && self.rx.path_set == Some(index) {
            self.break_receivers_path_set();
        }
        let (case, has_happened) = match self.tx.stage {
            Stage::Proposed => (Rare::FaultBeforeAnswer, true),
            Stage::Prepared(_) => (Rare::FaultBeforeCommit, true),
            Stage::Committed => (Rare::FaultBeforeResume, true),
            Stage::Settled => (Rare::FaultInReplay, self.tx.is_replaying()),
        };
        self.reached
            .note(case, has_happened && newest > 0 && !self.tx.is_over);
    }
}
