//! What goes wrong, and when.

use std::time::{Duration, Instant};

use super::Rare;
use super::plan::{Moment, Scenario};
use super::process::Life;
use super::world::{RX, TX, World, ms};
use crate::error::{Error, Kind, Result, Scope};
use crate::link::{AckProgress, Event, Machine, SendEvent};
use crate::liveness;
use crate::route::Route;

/// Faults beyond those of the plan are limited to this many, so that they end.
const MAX_INVITED: u32 = 8;
pub const FOREVER: Duration = ms(1_000_000_000);
/// A silence of this length is safely below the path timeout.
const HARMLESS_SILENCE: Duration = ms(400);
const SLOW_FENCE: Duration = ms(1500);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// A process is stopped for this many milliseconds.
    Stop(u64),
    /// A process is stopped for longer than the peer timeout, just as its peer has to fail over.
    StopInFailover,
    /// A Unix socket hangs up because the peer has discarded it.
    FalseHangUp,
    ControlPathLost,
    /// Another link has found a route dead, though this link's data still crosses that route.
    Eviction,
    /// Each of these four comes with an eviction, and strikes the migration that follows.
    MemoryUnreachable,
    SlowFence,
    OpenFails,
    FenceFails,
    RouteDown,
    AllRoutesDown,
    /// For a while a route answers probes, and no paths can be opened on it.
    RouteGivesNoPaths,
    /// A path is slow or pauses, and loses nothing.
    Delay,
    /// A path loses data for good.
    Loss,
    AdapterRemoved,
    AccessError,
    /// Comes with an eviction. The next standby cannot reach the memory, at once or once it is in use.
    StandbyDenies,
    SharedMemoryUnusable,
    /// These three last for good.
    Blackout,
    RdmaDown,
    RdmaGivesNoPaths,
}

/// The faults so far, and what they entitle the link to.
#[derive(Default)]
pub struct Faults {
    next: Option<Instant>,
    invited: u32,
    pub count: u32,
    /// When the first fault struck.
    pub first: Option<Instant>,
    /// From then on, no fault excuses a wait.
    pub until: Option<Instant>,
    /// Some fault justifies a failover. Stops, short delays and slow paths do not.
    pub justify_failover: bool,
    /// Some path has lost data for good.
    pub have_damaged: bool,
    /// Some path has been slow, or its route down.
    pub have_delayed: bool,
    /// An adapter has acknowledged a write and lost its completion, so the link may have to fail.
    pub have_lost_completions: bool,
    /// The link is bound to fail.
    pub are_fatal: bool,
    fails_next_open: [bool; 2],
    /// The side whose standby is to deny access, and whether already when its paths are opened.
    denial: Option<(usize, bool)>,
    /// The standby that has denied access, and until when the link has to keep off it.
    denied: Option<(Route, Instant)>,
    pub delays_next_fence: [bool; 2],
    fails_registration: bool,
    fails_fence: bool,
}

impl Scenario {
    /// A fault that is listed twice is twice as likely.
    #[rustfmt::skip]
    fn faults(self) -> &'static [Fault] {
        use Fault::*;
        match self {
            Self::Mixed => &[
                Stop(5), Stop(300), Stop(2000), ControlPathLost, Eviction, Eviction,
                MemoryUnreachable, SlowFence, OpenFails, RouteGivesNoPaths, AllRoutesDown,
                RouteDown, RouteDown, RouteDown, RouteDown, Delay, Delay, Delay,
                Loss, Loss, Loss, Loss,
            ],
            Self::OneFault => &[
                AdapterRemoved, Eviction, SlowFence, RouteGivesNoPaths, RouteDown, RouteDown,
                RouteDown, Delay, Delay, Delay, Loss, Loss, Loss, StandbyDenies, StandbyDenies,
                StandbyDenies,
            ],
            Self::Stops => &[FalseHangUp, Stop(300), Stop(2000), Stop(10_000), StopInFailover],
            Self::SameMachine => &[SharedMemoryUnusable, SharedMemoryUnusable, Stop(2000)],
            Self::Blackout => &[Blackout],
            Self::RdmaLost => &[RdmaDown, RdmaGivesNoPaths],
            Self::AccessError => &[AccessError],
            Self::FenceFails => &[FenceFails],
            Self::NoResources => &[Stop(5)],
        }
    }
}

impl Faults {
    pub fn last_until(&mut self, time: Instant) {
        self.until = self.until.max(Some(time));
    }

    /// Short silences may add up to a long one, so only the first fault can be harmless.
    fn note_silence(&mut self, time: Duration) {
        self.justify_failover |= time > HARMLESS_SILENCE || self.count > 1;
        self.have_delayed = true;
    }
}

/// When faults strike.
impl World {
    /// Faults that come at random would seldom meet a migration, so each of its stages invites one.
    pub fn invite_fault(&mut self) {
        let odds = if self.path_sets.len() > 1 { 8 } else { 40 };
        let may_invite = self.plan.scenario == Scenario::Mixed && self.faults.invited < MAX_INVITED;
        if may_invite && self.random.one_in(odds) {
            self.faults.invited += 1;
            self.faults.next = Some(self.soon());
        }
    }

    pub fn inject_faults(&mut self) {
        if self.faults.next.take_if(|time| *time <= self.now).is_some() {
            self.strike_at_random();
        } else if self.faults.next.is_none()
            && (self.plan.faults.pop_if(|due| *due <= self.tx.taken)).is_some()
        {
            self.faults.next = Some(self.soon());
        }
    }

    pub fn is_between_paths(&self) -> bool {
        self.path_sets.len() > 1 && self.tx.active.is_none() && self.tx.next.is_some()
    }

    pub fn strike_at_random(&mut self) {
        let ending = self.plan.ending.filter(|it| it.when == Moment::Sudden);
        if let Some(ending) = ending.filter(|it| self.works(it.side))
            && (self.plan.faults.is_empty() || self.random.one_in(4))
        {
            return self.depart(ending.side, ending.how);
        }
        let (has_paths, is_migrating) = (self.tx.active.is_some(), self.tx.next.is_some());
        let is_committed = self.is_between_paths() && self.tx.fencing.is_none();
        let reached = &mut self.reached;
        reached.note(Rare::FaultWhileProposing, is_migrating && has_paths);
        reached.note(Rare::FaultWhileFencing, self.rx.fencing.is_some());
        reached.note(Rare::FaultBeforeResume, is_committed);
        reached.note(Rare::FaultInTrial, self.tx.machine.is_trying());
        let fault = self.random.pick(self.plan.scenario.faults());
        let side = self.random.pick(&[TX, RX]);
        self.strike(fault, side);
    }

    pub fn strike(&mut self, fault: Fault, side: usize) {
        self.log(format_args!("FAULT {fault:?} at side {side}"));
        self.faults.count += 1;
        self.faults.first.get_or_insert(self.now);
        self.faults.last_until(self.now);
        self.progress += 1;
        match fault {
            Fault::Stop(time) => self.stop(side, ms(time)),
            Fault::StopInFailover => self.stop(side, 2 * self.plan.config.peer_timeout),
            Fault::FalseHangUp if self.runs(side) => {
                self.liveness[side].handle_event(self.now, liveness::Event::HangUp);
            }
            Fault::FalseHangUp | Fault::Eviction => {}
            Fault::ControlPathLost => self.control.lose_path(&mut self.random, &mut self.reached),
            Fault::MemoryUnreachable => self.faults.fails_registration = true,
            Fault::SlowFence => self.faults.delays_next_fence[side] = true,
            Fault::OpenFails => self.faults.fails_next_open[side] = true,
            Fault::FenceFails => self.faults.fails_fence = true,
            Fault::StandbyDenies => self.faults.denial = Some((side, self.random.one_in(2))),
            Fault::RouteDown => self.take_routes_down(false),
            Fault::AllRoutesDown => self.take_routes_down(true),
            Fault::RouteGivesNoPaths => {
                let route = self.pick_route();
                self.deny_paths(ms(3000), |it| *it == route);
            }
            Fault::Delay => self.delay_a_path(),
            Fault::Loss => self.damage_a_path(side),
            Fault::AdapterRemoved => self.remove_adapter(side),
            Fault::AccessError => self.faults.are_fatal = self.deny_access(side).is_some(),
            Fault::SharedMemoryUnusable => self.reject_shared_memory(),
            Fault::Blackout => self.lose_routes(|_| true),
            Fault::RdmaDown => self.lose_routes(Route::is_rdma),
            Fault::RdmaGivesNoPaths => self.deny_paths(FOREVER, Route::is_rdma),
        }
        if let Fault::Eviction
        | Fault::StopInFailover
        | Fault::MemoryUnreachable
        | Fault::SlowFence
        | Fault::OpenFails
        | Fault::StandbyDenies
        | Fault::FenceFails = fault
        {
            let route = self.pick_route();
            self.evict(&route);
        }
    }
}

/// Faults of processes and of routes.
impl World {
    fn stop(&mut self, side: usize, time: Duration) {
        if self.runs(side) {
            self.processes[side].life = Life::Stopped(self.now + time);
            self.faults.last_until(self.now + time);
            self.faults.justify_failover |= self.faults.have_delayed;
        }
    }

    /// The path set in use, or the one that is being opened.
    fn pick_path_set(&mut self) -> Option<usize> {
        let newest = self.path_sets.len().checked_sub(1)?;
        let in_use = self.rx.active.unwrap_or(newest);
        Some(self.random.pick(&[newest, in_use]))
    }

    fn pick_route(&mut self) -> Route {
        let routes = match self.pick_path_set() {
            Some(index) => &self.path_sets[index].routes,
            None => &self.network.best,
        };
        self.random.pick(routes)
    }

    fn evict(&mut self, route: &Route) {
        let record = &mut self.network.table.entry_mut(route).unwrap().record;
        record.evict(Error::path("another link found it silent"), self.now);
        self.faults.justify_failover = true;
    }

    fn take_routes_down(&mut self, is_total: bool) {
        let time = ms(self.random.pick(&[100, 350, 1000, 3000]));
        let (route, is_reported) = (self.pick_route(), self.random.one_in(3));
        let nic = route.from.nic;
        self.log(format_args!(
            "NIC {nic:?} is down for {time:?}; reported: {is_reported}"
        ));
        for cable in &mut self.network.cables {
            if is_total || cable.route == route {
                cable.down_until = cable.down_until.max(self.now + time);
                cable.is_withdrawn |= is_reported;
            }
        }
        self.network.offer_routes(self.now);
        self.faults.justify_failover |= is_reported;
        self.faults.note_silence(time);
        // After one fault another route works, so the link must not wait for the repair.
        if self.plan.scenario == Scenario::Mixed {
            self.faults.last_until(self.now + time);
        }
    }

    fn lose_routes(&mut self, is_lost: fn(&Route) -> bool) {
        let cables = self.network.cables.iter_mut();
        for cable in cables.filter(|cable| is_lost(&cable.route)) {
            cable.down_until = self.now + FOREVER;
        }
        self.faults.justify_failover = true;
        self.faults.are_fatal = true;
    }

    fn deny_paths(&mut self, time: Duration, is_denied: impl Fn(&Route) -> bool) {
        for index in 0..self.network.cables.len() {
            let route = self.network.cables[index].route;
            if is_denied(&route) {
                self.network.cables[index].gives_no_paths_until = self.now + time;
                self.evict(&route);
            }
        }
        self.faults.are_fatal |= time == FOREVER;
        // A link cannot tell which of its rails is at fault, so it needs a standby to go to.
        let has_standby = self.network.best.len() < self.network.cables.len();
        if time != FOREVER && (self.plan.scenario == Scenario::Mixed || !has_standby) {
            self.faults.last_until(self.now + time);
        }
    }

    fn reject_shared_memory(&mut self) {
        self.network.best = vec![self.network.cables[0].route];
        self.faults.justify_failover = true;
        let event = SendEvent::SharedMemoryUnusable(Error::local("the receiver cannot map it"));
        self.tx.machine.handle_event(self.now, Event::Role(event));
    }
}

/// Faults of paths.
impl World {
    /// Returns the path set that gets the error, or `None` if that side has no queue pairs in use.
    fn deny_access(&mut self, side: usize) -> Option<usize> {
        let is_settled = self.tx.active == self.rx.active && self.tx.next.is_none();
        let is_exposed = |&index: &usize| is_settled && !self.path_sets[index].is_stream();
        let index = self.tx.active.filter(is_exposed)?;
        self.path_sets[index].is_damaged = true;
        self.faults.have_damaged = true;
        let error = Error::local("access denied").scoped(Scope::Access);
        self.fail_path(side, error);
        Some(index)
    }

    fn remove_adapter(&mut self, side: usize) {
        let Some(index) = self.deny_access(side) else {
            return;
        };
        let route = self.random.pick(&self.path_sets[index].routes);
        let cable = self.network.cable_mut(&route);
        cable.down_until = self.now + ms(10_000);
        // The route is withdrawn only some time after the adapter has lost its memory.
        cable.withdrawn_at = Some(self.now + ms(self.random.pick(&[0, 200])));
        self.faults.delays_next_fence = [(); 2].map(|()| self.random.one_in(2));
        self.faults.justify_failover = true;
        self.reached.note(Rare::AdapterRemoved, true);
    }

    fn delay_a_path(&mut self) {
        let Some(index) = self.pick_path_set() else {
            return;
        };
        let time = ms(self.random.pick(&[100, 350, 2000]));
        let kind = self.random.below(6);
        let id = self.random.below(self.path_sets[index].paths.len());
        self.log(format_args!(
            "delay {kind} of {time:?} on path {id} of epoch {}",
            index + 1
        ));
        let path_set = &mut self.path_sets[index];
        let is_idle = path_set.ack_progress(id) == AckProgress::Idle;
        let is_stream = path_set.is_stream();
        let (data, mut silence) = (&mut path_set.paths[id].data, Duration::ZERO);
        match kind {
            // Packets keep arriving, however slowly.
            0 | 1 => data.trickle = 10,
            // The path's next write is so large that its silence proves nothing.
            2 if is_idle => {
                data.held_until = Some(self.now + time);
                data.stride = 1_000_000;
                self.faults.last_until(self.now + time);
            }
            5 if !is_stream => {
                path_set.completions_held_until = Some(self.now + time.min(ms(100)));
                self.faults.last_until(self.now + time);
            }
            3 => (path_set.replies.held_until, silence) = (Some(self.now + time), time),
            _ => (data.held_until, silence) = (Some(self.now + time), time),
        }
        self.faults.note_silence(silence);
    }

    fn damage_a_path(&mut self, side: usize) {
        let Some(index) = self.pick_path_set() else {
            return;
        };
        let kind = self.random.below(7);
        let id = self.random.below(self.path_sets[index].paths.len());
        let epoch = index + 1;
        self.log(format_args!("loss {kind} on path {id} of epoch {epoch}"));
        let (path_set, random) = (&mut self.path_sets[index], &mut self.random);
        let (is_stream, path) = (path_set.is_stream(), &mut path_set.paths[id]);
        let mut reported_by = None;
        match kind {
            0 => path.data.cut(random),
            1 if is_stream => path_set.grant_requests.cut(random),
            1 => path.acks.cut(random),
            2 => path_set.replies.cut(random),
            3 => path_set.cut(random),
            4 => reported_by = Some(side),
            // A kernel keeps what it has acknowledged, but a completion queue dies with its adapter.
            _ if is_stream => {
                path.data.cut(random);
                reported_by = Some(side);
            }
            _ => {
                let count = path.completions.len();
                if count > 0 && random.one_in(2) {
                    self.reached.note(Rare::CompletionsLost, true);
                    self.faults.have_lost_completions = true;
                    self.faults.last_until(self.now + ms(1000));
                    path.completions.truncate(random.below(count));
                }
                path.is_dead = true;
                path.data.cut(random);
                reported_by = Some(RX);
            }
        }
        path_set.is_damaged = true;
        self.faults.have_damaged = true;
        self.faults.justify_failover = true;
        let in_use = [self.tx.active, self.rx.active];
        if let Some(side) = reported_by.filter(|&side| in_use[side] == Some(index)) {
            self.fail_path(side, Error::path("a reset"));
        }
    }

    /// Reports an error as a data call does, which leaves the rest to the watchdog.
    pub fn fail_path(&mut self, side: usize, error: Error) {
        self.record_event(side, Event::Error(error));
        match side {
            TX => self.tx.background.tick_at_once(self.now),
            _ => self.rx.background.tick_at_once(self.now),
        }
    }
}

/// Faults that wait for a step of a migration.
impl World {
    /// Why that side cannot open its end of that path set, if it cannot.
    pub fn open_failure(&mut self, side: usize, index: usize) -> Option<Error> {
        if self.plan.lacks_resources == Some(side) {
            self.faults.are_fatal = true;
            return Some(Error::local("no memory can be pinned"));
        }
        let routes = &self.path_sets[index].routes;
        assert!(
            (self.faults.denied)
                .is_none_or(|(it, until)| !routes.contains(&it) || self.now > until),
            "the link went back to a standby that had denied access"
        );
        if self.faults.denial == Some((side, true)) {
            return self.deny_on_standby(index);
        }
        let is_denied = |route| self.now < self.network.cable(route).gives_no_paths_until;
        let is_denied = side == RX && self.path_sets[index].routes.iter().any(is_denied);
        let fails = is_denied || std::mem::take(&mut self.faults.fails_next_open[side]);
        fails.then(|| Error::path("no queue pair"))
    }

    /// The access error, if the path set has a standby.
    fn deny_on_standby(&mut self, index: usize) -> Option<Error> {
        let is_standby = |it: &&Route| it.is_rdma() && it.to.nic >= Some(self.plan.rails);
        let route = *self.path_sets[index].routes.iter().find(is_standby)?;
        self.faults.denied = Some((route, self.now + ms(5000)));
        self.faults.denial = None;
        self.reached.note(Rare::StandbyDenied, true);
        Some(Error::local("access denied").scoped(Scope::Access))
    }

    /// Registers that side's memory for the path set, and tells its machine if that fails.
    pub fn commit_memory(&mut self, side: usize, index: usize) {
        self.path_sets[index].has_memory[side] = true;
        if self.faults.denial == Some((side, false))
            && let Some(error) = self.deny_on_standby(index)
        {
            self.faults.have_damaged = true;
            self.path_sets[index].cannot_reach_memory = true;
            return self.record_event(side, Event::MemoryUnreachable(error));
        }
        if !self.faults.fails_registration || self.random.one_in(2) {
            return;
        }
        self.faults.fails_registration = false;
        self.faults.have_damaged = true;
        self.path_sets[index].cannot_reach_memory = true;
        self.reached.note(Rare::MemoryUnreachable, true);
        let error = Error::path("a region cannot be pinned there");
        self.record_event(side, Event::MemoryUnreachable(error));
    }

    /// When a fence that starts now will be over.
    pub fn fence_time(&mut self, side: usize) -> Instant {
        self.invite_fault();
        if !std::mem::take(&mut self.faults.delays_next_fence[side]) {
            return self.soon();
        }
        self.faults.last_until(self.now + SLOW_FENCE);
        self.now + SLOW_FENCE
    }

    pub fn fence_outcome(&mut self) -> Result<()> {
        let is_migrating = self.is_open(TX) && self.is_open(RX);
        if self.faults.fails_fence && is_migrating && self.random.one_in(2) {
            self.faults.are_fatal = true;
            self.oracle.has_fence_failed = true;
            return Err(Error::local("the adapter hangs").of_kind(Kind::FenceFailed));
        }
        Ok(())
    }
}
