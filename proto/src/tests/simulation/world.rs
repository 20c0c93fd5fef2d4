//! One schedule: who takes the next step, and when all is over.

use std::cell::RefCell;
use std::rc::Rc;

use super::control_paths::ControlPaths;
use super::faults::Fate;
use super::memory::Memory;
use super::path_set::PathSet;
use super::plan::{Ending, Plan};
use super::receiving::{Life, Receiving};
use super::sending::Sending;
use super::{Rare, Reached};
use crate::tests::random::Random;

/// Steps with no message moving and no mail, after which the link is stuck. Nothing rescues it:
/// faults follow progress, and a path set that no fault has touched is never left.
const PATIENCE: u64 = 100_000;
const MAX_STEPS: u64 = 20_000_000;

const ACTORS: [fn(&mut World); 15] = [
    World::send,
    |world| _ = world.test_sends(),
    World::advance_sender,
    World::transmit,
    World::grow,
    World::steer,
    World::hear_receiver,
    World::post_unless_late,
    World::test_receives,
    World::advance_receiver,
    World::hear_grant_requests,
    World::hear_sender,
    World::tend_receiver,
    World::carry_data,
    World::carry_control_channel,
];

pub struct World {
    pub plan: Plan,
    pub random: Random,
    pub now: u64,
    pub memory: Rc<RefCell<Memory>>,
    pub tx: Sending,
    pub rx: Receiving,
    /// One for each epoch, and the places of those that are not spent.
    pub path_sets: Vec<PathSet>,
    pub live: Vec<usize>,
    pub control_paths: ControlPaths,
    pub fate: Fate,
    pub reached: Reached,
}

impl World {
    pub fn new(plan: Plan, mut random: Random) -> Self {
        let lens = plan.messages.iter().map(|message| message.len);
        let memory = Rc::new(RefCell::new(Memory::new(lens.collect())));
        let mut control_paths = ControlPaths::default();
        (0..random.within(1..=2)).for_each(|_| control_paths.add_line(&mut random));
        Self {
            tx: Sending::new(&plan),
            rx: Receiving::new(memory.clone()),
            plan,
            random,
            now: 0,
            memory,
            path_sets: Vec::new(),
            live: Vec::new(),
            control_paths,
            fate: Fate::default(),
            reached: Reached::default(),
        }
    }

    pub fn run(mut self) -> Reached {
        let mut moved = (0, self.progress());
        while !self.is_over() {
            // Each actor keeps a pace for a while, so that any can run far ahead or fall far behind.
            let mut turns = Vec::new();
            for actor in ACTORS {
                turns.extend(std::iter::repeat_n(
                    actor,
                    self.random.pick(&[0, 1, 2, 2, 8]),
                ));
            }
            turns.push(World::carry_data);
            for _ in 0..self.random.within(20..=200) {
                self.now += 1;
                self.random.pick(&turns)(&mut self);
                self.leave_if_done();
                self.meet_fate();
            }
            if self.progress() != moved.1 {
                moved = (self.now, self.progress());
            }
            assert!(
                self.now < MAX_STEPS.min(moved.0 + PATIENCE),
                "the link is stuck, with {} sends and {} receives of {} done",
                self.tx.done.len(),
                self.rx.done,
                self.plan.messages.len()
            );
        }
        if self.rx.life == Life::Failed {
            self.claim_what_was_sent();
        }
        self.reached.note(
            Rare::BytesLandedTwice,
            self.memory.borrow().has_landed_twice,
        );
        self.reached
    }

    /// How much one step moves.
    pub fn burst(&mut self) -> usize {
        self.random.pick(&[1, 1, 2, 5, 100])
    }

    fn progress(&self) -> u64 {
        let requests = self.tx.taken + self.tx.done.len() + self.rx.done;
        requests as u64 + self.control_paths.bytes_received()
    }

    fn is_over(&self) -> bool {
        let count = self.plan.messages.len();
        let is_finished = match self.rx.life {
            Life::Good => !self.tx.is_over && self.tx.done.len() == count && self.rx.done == count,
            Life::Ending => false,
            Life::Failed | Life::Closed => self.tx.is_over,
        };
        is_finished && self.control_paths.is_settled()
    }

    fn leave_if_done(&mut self) {
        let count = self.plan.messages.len();
        match self.plan.ending {
            Ending::SenderLeavesWhenDone if !self.tx.is_over && self.tx.done.len() == count => {
                self.close_sender();
            }
            Ending::ReceiverLeavesWhenDone
                if self.rx.life == Life::Good && self.rx.done == count =>
            {
                self.close_receiver();
            }
            _ => {}
        }
    }

    /// The sender has gone, and each send that it was told is done must still be received.
    fn claim_what_was_sent(&mut self) {
        self.test_receives();
        while self.post() {
            self.test_receives();
        }
        // Receives of messages that were never sent may keep later ones from being posted.
        for &message in self.tx.done.iter().filter(|&&it| it < self.rx.posted) {
            assert!(
                self.rx.is_filled(message) && self.memory.borrow_mut().is_whole(message),
                "message {message} was lost after its send completed"
            );
        }
    }

    fn post_unless_late(&mut self) {
        let is_awaited = self.tx.was_refused || self.tx.taken == self.plan.messages.len();
        if is_awaited || !self.plan.receiver_is_late {
            self.post();
        }
    }

    fn carry_data(&mut self) {
        self.live.retain(|&index| !self.path_sets[index].is_spent());
        let Some(&index) = self.live.get(self.random.below(self.live.len())) else {
            return;
        };
        let [data, landings, answers] = [(); 3].map(|()| self.burst() * self.random.below(2));
        let path_set = &mut self.path_sets[index];
        path_set.replies.carry(answers, self.now);
        path_set.grant_requests.carry(answers, self.now);
        let id = self.random.below(path_set.paths.len());
        let path = &mut path_set.paths[id];
        let before = path.data.arrived.len();
        path.acks.carry(answers, self.now);
        path.data.carry(data, self.now);
        let is_late = path_set.is_fenced && path.data.arrived.len() > before;
        self.reached.note(
            Rare::LateDataMetTheFence,
            is_late && self.rx.life == Life::Good,
        );
        // An adapter writes at once and a worker when it runs. The express stream waits for a poll.
        let count = match path_set.is_stream() && !path_set.is_fenced {
            true if id == 0 => 0,
            true => landings,
            false => usize::MAX,
        };
        for _ in 0..count {
            if !path_set.land(id, &mut self.memory.borrow_mut()) {
                break;
            }
        }
    }

    fn carry_control_channel(&mut self) {
        if !self.control_paths.has_line() && self.random.one_in(8) {
            self.control_paths.add_line(&mut self.random);
        }
        for _ in 0..self.random.within(1..=6) {
            self.control_paths.stir(&mut self.random, &mut self.reached);
        }
    }
}
