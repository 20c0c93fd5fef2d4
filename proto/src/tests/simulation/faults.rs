//! What goes wrong, and when.

use std::time::Instant;

use super::Rare;
use super::plan::Scenario;
use super::world::{RX, TX, World, ms};
use crate::error::{Error, Kind, Result, Scope};
use crate::link::{Event, Machine};
use crate::liveness;

/// Faults beyond those of the plan are limited to so many, so that they end.
const MAX_INVITED: u32 = 8;
const FOREVER: u64 = 1_000_000_000;

pub struct Faults {
    next: Option<Instant>,
    invited: u32,
    pub count: u32,
    /// When the first fault struck, and when the last one that passes will have passed.
    pub first: Option<Instant>,
    pub until: Instant,
    /// Some fault justifies a failover. Stops, short delays and slow paths do not.
    pub justify_failover: bool,
    /// Some path has lost data for good.
    pub have_damaged: bool,
    pub have_lost_completions: bool,
    /// The link is bound to fail.
    pub are_fatal: bool,
    pub is_slow: bool,
    fails_next_open: [bool; 2],
    spoils_memory: bool,
    delays_fence: bool,
    fails_fence: bool,
}

impl Faults {
    pub fn new(now: Instant) -> Self {
        Self {
            next: None,
            invited: 0,
            count: 0,
            first: None,
            until: now,
            justify_failover: false,
            have_damaged: false,
            have_lost_completions: false,
            are_fatal: false,
            is_slow: false,
            fails_next_open: [false; 2],
            spoils_memory: false,
            delays_fence: false,
            fails_fence: false,
        }
    }

    pub fn last_until(&mut self, time: Instant) {
        self.until = self.until.max(time);
    }
}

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
            self.faults.count += 1;
            self.faults.first.get_or_insert(self.now);
            self.faults.last_until(self.now);
            self.progress += 1;
            self.strike();
        } else if self.faults.next.is_none()
            && (self.plan.faults.pop_if(|due| *due <= self.tx.taken)).is_some()
        {
            self.faults.next = Some(self.soon());
        }
    }

    fn strike(&mut self) {
        let side = self.random.pick(&[TX, RX]);
        if let Some(ending) = self
            .plan
            .ending
            .filter(|it| it.is_sudden && self.works(it.side))
            && (self.plan.faults.is_empty() || self.random.one_in(4))
        {
            return self.depart(ending.side, ending.how);
        }
        let kind = self.random.below(20);
        self.log(format_args!("fault {kind} at side {side}"));
        match self.plan.scenario {
            Scenario::NoResources => {}
            Scenario::Stops if kind < 4 && self.runs(side) => {
                // A Unix socket that is merely discarded hangs up too.
                let liveness = &mut self.processes[side].liveness;
                liveness.handle_event(self.now, liveness::Event::HangUp);
            }
            Scenario::Stops => {
                let time = self.random.pick(&[300, 2000, 10_000]);
                self.stop(side, time);
            }
            Scenario::Blackout | Scenario::RdmaLost => {
                let is_blackout = self.plan.scenario == Scenario::Blackout;
                for cable in &mut self.network.cables {
                    if is_blackout || cable.route.is_rdma() {
                        cable.down_until = self.now + ms(FOREVER);
                    }
                }
                self.faults.justify_failover = true;
                self.faults.are_fatal = true;
            }
            Scenario::AccessError => self.faults.are_fatal = self.deny_access(side),
            Scenario::FenceFails => {
                self.faults.fails_fence = true;
                self.evict_a_route();
            }
            Scenario::OneFault if kind < 3 => self.remove_adapter(side),
            Scenario::Mixed if kind < 3 => {
                let time = self.random.pick(&[5, 300, 2000]);
                self.faults.justify_failover |= self.faults.is_slow;
                self.stop(side, time);
            }
            Scenario::Mixed if kind == 3 => {
                self.control.lose_path(&mut self.random, &mut self.reached);
            }
            Scenario::Mixed if kind < 6 => {
                match self.random.below(4) {
                    0 => self.faults.spoils_memory = true,
                    1 => self.faults.delays_fence = true,
                    _ => self.faults.fails_next_open[side] = true,
                }
                self.evict_a_route();
            }
            _ if kind < 8 => self.evict_a_route(),
            _ if kind < 13 => self.take_routes_down(),
            _ => self.harm_a_path(side),
        }
        let is_committed = self.tx.next.is_some() && self.tx.active.or(self.tx.fencing).is_none();
        let is_proposing = self.tx.next.is_some() && self.tx.active.is_some();
        self.reached.note(Rare::FaultWhileProposing, is_proposing);
        self.reached
            .note(Rare::FaultWhileFencing, self.rx.fencing.is_some());
        self.reached.note(
            Rare::FaultBeforeResume,
            is_committed && self.path_sets.len() > 1,
        );
    }

    /// The path set in use, or the one that is being opened.
    fn pick_path_set(&mut self) -> Option<usize> {
        let newest = self.path_sets.len().checked_sub(1)?;
        Some(
            self.random
                .pick(&[newest, self.rx.active.unwrap_or(newest)]),
        )
    }

    fn pick_cable(&mut self) -> usize {
        let routes = match self.pick_path_set() {
            Some(index) => &self.path_sets[index].routes,
            None => &self.network.best,
        };
        self.random.pick(routes).from.nic.unwrap().into()
    }

    /// Another link has found a route dead, though this link's data still crosses it.
    fn evict_a_route(&mut self) {
        let cable = self.pick_cable();
        let entry = self
            .network
            .table
            .entry_mut(&self.network.cables[cable].route);
        (entry.unwrap().record).evict(Error::path("another link found it silent"), self.now);
        self.faults.justify_failover = true;
    }

    fn take_routes_down(&mut self) {
        let time = self.random.pick(&[100, 350, 1000, 3000]);
        let (chosen, until) = (self.pick_cable(), self.now + ms(time));
        let is_total = self.plan.scenario == Scenario::Mixed && self.random.one_in(4);
        let is_reported = self.random.one_in(3);
        self.log(format_args!(
            "route {chosen} is down for {time} ms; all: {is_total}, reported: {is_reported}"
        ));
        for (index, cable) in self.network.cables.iter_mut().enumerate() {
            if is_total || index == chosen {
                cable.down_until = cable.down_until.max(until);
                cable.is_withdrawn |= is_reported;
            }
        }
        self.network.offer_routes(self.now);
        self.faults.justify_failover |= is_reported || time > 400 || self.faults.count > 1;
        self.faults.is_slow = true;
        // A link must not wait for the repair of one route while another works.
        if self.plan.scenario == Scenario::Mixed {
            self.faults.last_until(until);
        }
    }

    /// Returns false if that side has no queue pairs to get the error.
    fn deny_access(&mut self, side: usize) -> bool {
        let active = [self.tx.active, self.rx.active];
        let is_settled = active[0] == active[1] && self.tx.next.is_none();
        let Some(index) = active[side].filter(|&it| is_settled && !self.path_sets[it].is_stream())
        else {
            return false;
        };
        self.path_sets[index].is_damaged = true;
        self.faults.have_damaged = true;
        self.fail_path(
            side,
            Error::local("access denied").scoped(Scope::PathIfGone),
        );
        true
    }

    fn remove_adapter(&mut self, side: usize) {
        if self.runs(side) && self.deny_access(side) {
            let index = self.pick_cable();
            let cable = &mut self.network.cables[index];
            cable.down_until = self.now + ms(3000);
            cable.is_withdrawn = true;
            self.network.offer_routes(self.now);
            self.faults.justify_failover = true;
            self.reached.note(Rare::AdapterRemoved, true);
        }
    }

    fn harm_a_path(&mut self, side: usize) {
        let Some(index) = self.pick_path_set() else {
            return;
        };
        let (id, kind) = (
            self.random.below(self.path_sets[index].paths.len()),
            self.random.below(12),
        );
        self.log(format_args!(
            "harm {kind} to path {id} of epoch {}",
            index + 1
        ));
        let (path_set, random) = (&mut self.path_sets[index], &mut self.random);
        let (is_stream, path) = (path_set.is_stream(), &mut path_set.paths[id]);
        if kind < 5 {
            let time = random.pick(&[100, 350, 2000]);
            let until = Some(self.now + ms(time));
            match kind {
                0 => path_set.replies.held_until = until,
                1 | 2 => path.data.trickle = 10,
                _ => path.data.held_until = until,
            }
            let is_long = time > 400 && !matches!(kind, 1 | 2);
            self.faults.justify_failover |= is_long || self.faults.count > 1;
            self.faults.is_slow = true;
            return;
        }
        let mut reported_by = None;
        match kind {
            5 => path.data.cut(random),
            6 if !is_stream => path.acks.cut(random),
            6 => path_set.grant_requests.cut(random),
            7 => path_set.replies.cut(random),
            8 => path_set.cut(random),
            9 => reported_by = Some(side),
            // A kernel keeps what it has acknowledged, but a completion queue dies with its adapter.
            _ if is_stream => {
                path.data.cut(random);
                reported_by = Some(side);
            }
            _ => {
                self.reached
                    .note(Rare::CompletionsLost, !path.completions.is_empty());
                self.faults.have_lost_completions = true;
                path.completions
                    .truncate(random.below(path.completions.len()));
                path.is_dead = true;
                path.data.cut(random);
                reported_by = Some(RX);
            }
        }
        path_set.is_damaged = true;
        self.faults.have_damaged = true;
        self.faults.justify_failover = true;
        if let Some(side) =
            reported_by.filter(|&it| [self.tx.active, self.rx.active][it] == Some(index))
        {
            self.fail_path(side, Error::path("a reset"));
        }
    }

    /// Reports an error as a data call does, which leaves the rest to the watchdog.
    pub fn fail_path(&mut self, side: usize, error: Error) {
        if side == TX {
            self.tx.machine.handle_event(self.now, Event::Error(error));
            self.tx.background.tick_at_once(self.now);
        } else {
            self.rx.machine.handle_event(self.now, Event::Error(error));
            self.rx.background.tick_at_once(self.now);
        }
    }

    pub fn open_failure(&mut self, side: usize) -> Option<Error> {
        if self.plan.scenario == Scenario::NoResources && side == self.plan.tags % 2 {
            self.faults.are_fatal = true;
            return Some(Error::local("no memory can be pinned"));
        }
        std::mem::take(&mut self.faults.fails_next_open[side]).then(|| Error::path("no queue pair"))
    }

    pub fn spoil_memory(&mut self, path_set: Option<usize>) -> Option<Error> {
        if !std::mem::take(&mut self.faults.spoils_memory) {
            return None;
        }
        self.reached.note(Rare::MemoryUnreachable, true);
        self.faults.have_damaged = true;
        self.path_sets[path_set?].is_spoilt = true;
        Some(Error::path("a region cannot be pinned there"))
    }

    /// When a fence that starts now will be over.
    pub fn fence_time(&mut self) -> Instant {
        self.invite_fault();
        if std::mem::take(&mut self.faults.delays_fence) {
            self.faults.last_until(self.now + ms(1500));
            return self.now + ms(1500);
        }
        self.soon()
    }

    pub fn fence_outcome(&mut self) -> Result<()> {
        let is_migrating = self.tx.machine.link().is_open() && self.rx.machine.link().is_open();
        if self.faults.fails_fence && is_migrating && self.random.one_in(2) {
            self.faults.are_fatal = true;
            return Err(Error::local("the adapter hangs").of_kind(Kind::FenceFailed));
        }
        Ok(())
    }
}
