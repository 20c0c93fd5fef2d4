//! One schedule: who takes the next step, and how time passes.

use std::cell::RefCell;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::control_paths::ControlPaths;
use super::faults::Faults;
use super::memory::{Memory, PathMemory};
use super::network::Network;
use super::oracle::Oracle;
use super::path_set::PathSet;
use super::plan::Plan;
use super::process::{Process, new_liveness};
use super::receiving::Receiving;
use super::sending::Sending;
use super::steering::Steering;
use super::{Rare, Reached};
use crate::error::Error;
use crate::link::{Event, Machine};
use crate::liveness::Liveness;
use crate::tests::random::{Random, is_replaying};

pub const TX: usize = 0;
pub const RX: usize = 1;
/// The watchdog's interval.
pub const TICK: Duration = ms(50);
const STEP: Duration = Duration::from_micros(20);

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

const ACTORS: [fn(&mut World); 15] = [
    World::send,
    World::test_sends,
    World::transmit,
    World::add_stream,
    World::run_senders_background,
    |world| world.run_session(TX),
    World::maintain_routes,
    World::post_unless_late,
    World::test_receives,
    World::read_grant_requests,
    World::run_receivers_background,
    |world| world.run_session(RX),
    World::carry_data,
    World::carry_control_messages,
    World::leave,
];

pub struct World {
    pub plan: Plan,
    pub random: Random,
    pub began: Instant,
    pub now: Instant,
    /// The rounds in a row in which the work has not moved.
    idle_rounds: u64,
    prints_steps: bool,
    /// Every actor does all that it can, and leaves nothing to chance.
    pub is_thorough: bool,
    /// Grows whenever the work of the schedule moves.
    pub progress: u64,
    /// Grows with whatever else happens, such as heartbeats and probes.
    pub activity: u64,
    pub memory: Rc<RefCell<Memory>>,
    pub processes: [Process; 2],
    pub liveness: [Liveness; 2],
    pub tx: Sending,
    pub rx: Receiving,
    pub network: Network,
    /// The path set of each epoch, and the positions of those that may still have an effect.
    pub path_sets: Vec<PathSet>,
    pub live: Vec<usize>,
    pub control: ControlPaths,
    pub faults: Faults,
    pub steering: Steering,
    pub oracle: Oracle,
    pub reached: Reached,
}

/// The part of a driver that is the same at both ends: its watchdog and its background jobs.
pub struct Background<J> {
    /// When the next tick is due, while the link needs ticks.
    next_tick: Option<Instant>,
    pub jobs: Vec<(Instant, J)>,
}

impl<J> Background<J> {
    pub fn new() -> Self {
        Self {
            next_tick: None,
            jobs: Vec::new(),
        }
    }

    pub fn ask_for_ticks(&mut self, now: Instant) {
        self.next_tick.get_or_insert(now + TICK);
    }

    pub fn tick_at_once(&mut self, now: Instant) {
        self.next_tick = Some(now);
    }

    pub fn take_tick(&mut self, now: Instant) -> bool {
        self.next_tick.take_if(|time| *time <= now).is_some()
    }

    pub fn take_job(&mut self, now: Instant) -> Option<J> {
        let due = self.jobs.iter().position(|(time, _)| *time <= now)?;
        Some(self.jobs.remove(due).1)
    }
}

impl World {
    pub fn new(plan: Plan, mut random: Random) -> Self {
        let now = crate::tests::origin();
        let lens = plan.messages.iter().map(|message| message.len);
        let memory = Rc::new(RefCell::new(Memory::new(lens.collect())));
        let mut control = ControlPaths::default();
        (0..random.within(1..=2)).for_each(|_| control.add_path(&mut random));
        let network = Network::new(&plan, now);
        Self {
            processes: Default::default(),
            liveness: [(); 2].map(|()| new_liveness(&plan, now)),
            tx: Sending::new(&plan, network.constraints, now),
            rx: Receiving::new(&plan, PathMemory::new(&memory, None)),
            network,
            plan,
            random,
            began: now,
            now,
            idle_rounds: 0,
            prints_steps: is_replaying(),
            is_thorough: false,
            progress: 0,
            activity: 0,
            memory,
            path_sets: Vec::new(),
            live: Vec::new(),
            control,
            faults: Faults::default(),
            steering: Steering::default(),
            oracle: Oracle::default(),
            reached: Reached::default(),
        }
    }

    pub fn run(mut self) -> Reached {
        self.log(format_args!(
            "{:?}, {:?}",
            self.plan.scenario, self.plan.ending
        ));
        while !self.is_over() {
            self.run_round();
            self.check_pace();
        }
        self.check_outcome();
        let has_landed_twice = self.memory.borrow().has_landed_twice;
        self.reached.note(Rare::BytesLandedTwice, has_landed_twice);
        self.reached
    }

    pub fn run_round(&mut self) {
        let before = (self.progress, self.activity);
        self.is_thorough = self.idle_rounds > 0;
        if self.is_thorough {
            ACTORS.into_iter().for_each(|actor| self.step(actor));
        } else {
            self.run_at_random();
        }
        self.idle_rounds += 1;
        if self.progress != before.0 {
            self.idle_rounds = 0;
        }
        // The clock jumps only when nobody can do anything, so no timeout is the scheduler's doing.
        if self.is_thorough && (self.progress, self.activity) == before {
            self.now += TICK.min(ms(self.idle_rounds));
        }
    }

    /// Each actor keeps a pace for a while, so that any can run far ahead or fall far behind.
    fn run_at_random(&mut self) {
        let mut turns = vec![World::carry_data as fn(&mut World)];
        for actor in ACTORS {
            let pace = self.random.pick(&[0, 1, 2, 2, 8]);
            turns.extend(std::iter::repeat_n(actor, pace));
        }
        for _ in 0..self.random.within(20..=200) {
            let actor = self.random.pick(&turns);
            self.step(actor);
        }
    }

    fn step(&mut self, actor: fn(&mut World)) {
        self.now += STEP;
        actor(self);
        self.inject_faults();
    }

    pub fn log(&self, what: std::fmt::Arguments) {
        if self.prints_steps {
            println!("{:>12.3?} {:.200}", self.now - self.began, what.to_string());
        }
    }

    /// How many items one step moves.
    pub fn burst(&mut self) -> usize {
        if self.is_thorough {
            return usize::MAX;
        }
        self.random.pick(&[0, 1, 1, 1, 2, 5, 100, 100])
    }

    /// All of `count` things, or one of them.
    pub fn some_of(&mut self, count: usize) -> std::ops::Range<usize> {
        if self.is_thorough || count == 0 {
            return 0..count;
        }
        let chosen = self.random.below(count);
        chosen..chosen + 1
    }

    /// When a job on another thread will finish.
    pub fn soon(&mut self) -> Instant {
        self.now + STEP * self.random.pick(&[0, 0, 5, 50, 200])
    }

    pub fn tell_link(&mut self, side: usize, event: Event<Infallible>) {
        match side {
            TX => self.handle_at_sender(for_either_end(event)),
            _ => self.handle_at_receiver(for_either_end(event)),
        }
    }

    /// Unlike [`World::tell_link`], this leaves the machine's actions to the driver's next turn.
    pub fn record_event(&mut self, side: usize, event: Event<Infallible>) {
        let now = self.now;
        match side {
            TX => self.tx.machine.handle_event(now, for_either_end(event)),
            _ => self.rx.machine.handle_event(now, for_either_end(event)),
        }
    }

    pub fn is_open(&self, side: usize) -> bool {
        match side {
            TX => self.tx.machine.link().is_open(),
            _ => self.rx.machine.link().is_open(),
        }
    }

    pub fn failure(&self, side: usize) -> Option<&Error> {
        match side {
            TX => self.tx.machine.link().failure(),
            _ => self.rx.machine.link().failure(),
        }
    }

    fn carry_data(&mut self) {
        let before = self.progress;
        self.live.retain(|&index| !self.path_sets[index].is_spent());
        for position in self.some_of(self.live.len()) {
            let index = self.live[position];
            let (count, now, path_set) = (self.burst(), self.now, &mut self.path_sets[index]);
            if self.network.is_up(&path_set.routes[0], now) {
                self.progress += path_set.replies.carry(count, now);
                self.progress += path_set.grant_requests.carry(count, now);
            }
            for id in self.some_of(self.path_sets[index].paths.len()) {
                self.carry_on_path(index, id);
            }
        }
        // Each late packet of a vanished host starts the peer timeout anew.
        if self.progress != before && self.has_vanished() {
            self.faults.last_until(self.now);
        }
    }

    fn carry_on_path(&mut self, index: usize, id: usize) {
        let [packets, acks, landings] = [(); 3].map(|()| self.burst());
        let (workers_run, path_set) = (self.runs(RX), &mut self.path_sets[index]);
        let path = &mut path_set.paths[id];
        if self.network.is_up(&path_set.routes[path.rail], self.now) {
            let carried = path.data.carry(packets, self.now);
            self.progress += carried + path.acks.carry(acks, self.now);
            let is_late = carried > 0 && path_set.is_fenced && self.rx.machine.link().is_open();
            self.reached.note(Rare::LateDataMetTheFence, is_late);
        }
        // An adapter writes at once and a worker when it runs. The inline stream waits for a poll.
        let count = if !path_set.is_stream() || path_set.is_fenced {
            usize::MAX
        } else if id > 0 && workers_run {
            landings
        } else {
            0
        };
        for _ in 0..count {
            if !path_set.land(id, &mut self.memory.borrow_mut()) {
                break;
            }
            self.progress += 1;
        }
    }

    fn carry_control_messages(&mut self) {
        if !self.control.has_path() && (self.is_thorough || self.random.one_in(8)) {
            self.control.add_path(&mut self.random);
        }
        if !self.network.connects(self.now) {
            return;
        }
        for from in [TX, RX] {
            if self.processes[from].kernel_delivers {
                self.control.ensure_stream();
            }
            let writes = self.runs(from) || self.processes[from].kernel_delivers;
            if !writes || !self.runs(1 - from) || self.control.is_idle(from) {
                continue;
            }
            self.activity += 1;
            for _ in 0..self.random.within(1..=4) {
                self.control
                    .carry(from, &mut self.random, &mut self.reached);
            }
        }
    }
}

fn for_either_end<E>(event: Event<Infallible>) -> Event<E> {
    match event {
        Event::Message(message) => Event::Message(message),
        Event::Error(error) => Event::Error(error),
        Event::Fail(error) => Event::Fail(error),
        Event::MemoryUnreachable(error) => Event::MemoryUnreachable(error),
        Event::PeerLost(error) => Event::PeerLost(error),
        Event::Abort => Event::Abort,
        Event::Close(paths) => Event::Close(paths),
    }
}
