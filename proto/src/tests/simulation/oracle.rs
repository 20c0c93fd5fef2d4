//! What a user may expect of a link: when it migrates, when it fails, and what it delivers when a
//! process leaves. `docs/failover.md` makes these promises.

use std::time::{Duration, Instant};

use super::Rare;
use super::plan::{Departure, Scenario};
use super::process::{Host, Life};
use super::world::{RX, TICK, TX, World, ms};
use crate::error::Kind;
use crate::link::{Machine, Notice};
use crate::message::{LinkMessage, MigrationInfo, Reason};
use crate::migration::Confirmed;
use crate::route::Route;

/// Paths that keep dying as they are made are given ever longer, so this many faults may use up the
/// peer timeout.
const HOPELESS_FAULTS: u32 = 6;
const MAX_MIGRATIONS: usize = 200;

pub struct Oracle {
    /// The routes that the sender uses, and since when.
    pub routes: Vec<Route>,
    activated: Instant,
    /// The number of requests that were taken or done, and when that last changed.
    requests: (usize, Instant),
    /// When each end's link failed, before its host closed it.
    failed: [Option<Instant>; 2],
    /// The way in which a process died excuses the loss of what it had under way.
    death_may_lose: bool,
    /// The messages that the receiver's host had when it closed the link.
    filled: Vec<usize>,
    told_of_outage: bool,
    told_of_fallback: bool,
}

impl Oracle {
    pub fn new(now: Instant) -> Self {
        Self {
            routes: Vec::new(),
            activated: now,
            requests: (0, now),
            failed: [None; 2],
            death_may_lose: false,
            filled: Vec::new(),
            told_of_outage: false,
            told_of_fallback: false,
        }
    }
}

impl World {
    fn is_done(&self, side: usize) -> bool {
        [self.tx.done.len(), self.rx.done][side] == self.plan.messages.len()
    }

    fn has_left(&self, side: usize) -> bool {
        self.processes[side].departure.is_some()
    }

    /// Each host leaves when its plan says so, when its link has failed, or when nothing is left to do.
    pub fn leave(&mut self) {
        for side in [TX, RX] {
            self.go_on_leaving(side);
            if !self.works(side) {
                continue;
            }
            let ending = self
                .plan
                .ending
                .filter(|it| it.side == side && !it.is_sudden);
            if self.failure(side).is_some() {
                self.collect_what_arrived(side);
                self.depart(side, Departure::Close);
            } else if let Some(ending) = ending.filter(|_| self.is_done(side)) {
                self.depart(side, ending.how);
            } else if self.has_nothing_to_wait_for(side) {
                self.depart(side, Departure::Close);
            }
        }
    }

    fn has_nothing_to_wait_for(&self, side: usize) -> bool {
        if self.has_left(1 - side) {
            // The time limit on `accept` is not the link's.
            let is_accepting = side == RX && self.rx.machine.link().epoch() == 0;
            let is_silent = self.processes[TX].is_gone() || !self.network.connects(self.now);
            return self.is_done(side)
                || is_accepting && is_silent && self.rx.next.is_none()
                || is_accepting && self.processes[TX].life == Life::Vanished
                || is_accepting && self.plan.scenario == Scenario::Blackout;
        }
        let is_settled = match self.plan.scenario {
            // An idle link does not notice that its routes have gone silent.
            Scenario::RdmaLost if self.faults.are_fatal => {
                self.oracle.routes.iter().any(Route::is_rdma)
            }
            Scenario::Blackout if self.faults.are_fatal => true,
            // After the faults, the link has to find its way back to the best routes.
            _ => {
                let is_best = self
                    .network
                    .best
                    .iter()
                    .all(|it| self.oracle.routes.contains(it));
                !self.faults.are_fatal && is_best
            }
        };
        self.is_done(TX) && self.is_done(RX) && is_settled
    }

    fn collect_what_arrived(&mut self, side: usize) {
        if side == TX {
            return self.test_sends();
        }
        // A receive may still be posted for a message that has arrived ahead of it.
        self.test_receives();
        while self.post() {
            self.test_receives();
        }
    }

    pub fn is_over(&self) -> bool {
        self.processes
            .iter()
            .all(|process| match process.departure {
                Some((Departure::Close | Departure::Abort, _)) => process.host == Host::Closed,
                _ => process.is_gone(),
            })
    }

    pub fn check_migration(&mut self, index: usize, info: MigrationInfo) {
        let routes = self.path_sets[index].routes.clone();
        assert!(index < MAX_MIGRATIONS, "the link keeps migrating");
        assert_eq!(info.reason == Reason::SetUp, self.oracle.routes.is_empty());
        let is_failover = info.reason == Reason::Failover;
        assert!(
            !is_failover || self.faults.justify_failover,
            "the link left paths that were only slow, or whose process was only stopped"
        );
        assert!(routes[0].is_rdma() || self.plan.needs_rdma.is_none());
        if self.plan.rdma_nics > 0 && !routes[0].is_rdma() {
            assert!(
                info.is_detour,
                "TCP in place of RDMA is not marked as a detour"
            );
        }
        self.reached
            .note(Rare::Failback, info.reason == Reason::Failback);
        self.reached.note(
            Rare::FailoverOnTheSameRoutes,
            is_failover && routes == self.oracle.routes,
        );
        self.oracle.routes = routes;
        self.oracle.activated = self.now;
    }

    /// Checks that a link that has just failed had a reason to.
    pub fn check_failure(&mut self, side: usize) {
        let Some(error) = self.failure(side).cloned() else {
            return;
        };
        let paths = [
            (self.tx.active, self.tx.fencing),
            (self.rx.active, self.rx.fencing),
        ][side];
        assert_eq!(paths, (None, None), "requests failed before the fence");
        if self.has_left(side) || self.oracle.failed[side].is_some() {
            return;
        }
        self.oracle.failed[side] = Some(self.now);
        self.progress += 1;
        let (peer, scenario) = (&self.processes[1 - side], self.plan.scenario);
        let has_peer_ended = self.has_left(1 - side)
            || [
                self.tx.machine.link().is_open(),
                self.rx.machine.link().is_open(),
            ] == [false; 2];
        let has_lasted = |since: Option<Instant>, limit: Duration| {
            since.is_some_and(|since| self.now + TICK >= since + limit)
        };
        let is_justified = match error.kind() {
            Kind::Violation => false,
            Kind::PeerGone => self.has_left(1 - side),
            Kind::NoPath if scenario == Scenario::RdmaLost => {
                let limit = self.plan.config.params.fallback_limit.unwrap();
                self.oracle.told_of_fallback && has_lasted(self.faults.first, limit)
            }
            Kind::NoPath => {
                let is_hopeless = scenario == Scenario::Blackout
                    || peer.life == Life::Vanished
                    || self.faults.count >= HOPELESS_FAULTS;
                is_hopeless && has_lasted(self.faults.first, self.plan.config.peer_timeout)
            }
            _ => self.faults.are_fatal || has_peer_ended,
        };
        assert!(is_justified, "side {side} failed without a reason: {error}");
        self.reached
            .note(Rare::PeerTimedOut, error.kind() == Kind::NoPath);
        self.reached
            .note(Rare::FenceFailed, error.kind() == Kind::FenceFailed);
    }

    /// Checks that requests complete or fail in the time that their faults allow.
    pub fn check_pace(&mut self) {
        let requests = self.tx.taken + self.tx.done.len() + self.rx.posted + self.rx.done;
        if requests != self.oracle.requests.0 {
            self.oracle.requests = (requests, self.now);
        }
        let departures = self.processes.iter().filter_map(|it| it.departure);
        let events = departures.map(|(_, time)| time).chain([self.faults.until]);
        let since = events.fold(self.oracle.requests.1, Instant::max);
        let is_healthy = !self.faults.have_damaged && !self.faults.is_slow;
        let has_vanished = self.processes.iter().any(|it| it.life == Life::Vanished);
        let (timeout, has_one_left) = (
            self.plan.config.peer_timeout,
            self.has_left(TX) || self.has_left(RX),
        );
        let limit = match self.plan.scenario {
            _ if has_vanished => timeout + ms(3000),
            Scenario::Blackout => timeout + ms(3000),
            Scenario::RdmaLost => ms(6000),
            Scenario::AccessError | Scenario::NoResources => ms(1000),
            // On a working network, the peer of a process that leaves learns of it within 2 s.
            _ if has_one_left && is_healthy => ms(2000),
            _ if has_one_left => 2 * timeout + ms(30_000),
            // A route that has flapped is held back for a minute at most.
            _ if self.is_done(TX) && self.is_done(RX) => ms(90_000),
            Scenario::Mixed if self.faults.count > 1 => timeout + ms(3000),
            _ => ms(2000),
        };
        assert!(
            self.now < since + limit,
            "the link is stuck in {:?} with {:?}: {} sends and {} receives of {} are done",
            self.plan.scenario,
            self.plan.ending,
            self.tx.done.len(),
            self.rx.done,
            self.plan.messages.len()
        );
    }

    /// Called just before a process dies.
    pub fn note_what_a_death_may_lose(&mut self, side: usize) {
        let process = &self.processes[side];
        let was_exiting = matches!(
            process.departure,
            Some((Departure::Exit | Departure::CloseAndExit, _))
        );
        assert!(
            !was_exiting
                || process.has_exited_in_order
                || self.faults.count > 1
                || self.has_left(1 - side)
                || self.plan.scenario == Scenario::Stops,
            "an exit waited in vain after at most one fault"
        );
        // The kernel delivers for a dead process only on streams that are in use and intact.
        let is_intact = if side == TX {
            (self.tx.active).is_some_and(|index| !self.path_sets[index].is_damaged)
        } else {
            let is_on_streams = self.plan.rdma_nics == 0;
            is_on_streams && !self.faults.have_damaged && process.host != Host::Closed
        };
        self.oracle.death_may_lose = !process.has_exited_in_order && !is_intact;
    }

    pub fn check_outcome(&mut self) {
        let first = (self.processes.iter().enumerate())
            .filter_map(|(side, it)| it.departure.map(|(how, time)| (time, side, how)))
            .min_by_key(|&(time, ..)| time);
        let (left, side, how) = first.unwrap();
        if !self.processes[TX].is_gone() {
            assert!(!self.tx.wants_permit, "a permit was leaked");
            let entries = self.network.table.entries();
            assert!(entries.iter().all(|it| it.users == 0), "a route was leaked");
        }
        for (side, next) in [self.tx.next, self.rx.next].into_iter().enumerate() {
            assert!(
                next.is_none() || self.processes[side].is_gone(),
                "paths were leaked"
            );
        }
        self.reached.note(
            Rare::SlowPathKept,
            self.faults.is_slow && !self.faults.justify_failover,
        );

        let has_failed_first = self
            .oracle
            .failed
            .iter()
            .flatten()
            .any(|&time| time <= left);
        let has_timed_out = [TX, RX].map(|side| self.failure(side).map(|it| it.kind()));
        if has_failed_first || self.faults.are_fatal || has_timed_out.contains(&Some(Kind::NoPath))
        {
            return;
        }
        let process = &self.processes[side];
        let has_sent_close =
            process.host == Host::Closed && (process.life != Life::Dead || process.kernel_delivers);
        if how == Departure::Vanish || self.oracle.death_may_lose && !has_sent_close {
            return;
        }
        if side == RX {
            let all: Vec<_> = (0..self.plan.messages.len())
                .filter(|_| self.is_done(RX))
                .collect();
            let arrived = if has_sent_close {
                &self.oracle.filled
            } else {
                &all
            };
            for message in arrived {
                assert!(
                    self.tx.done.contains(message),
                    "message {message} arrived, yet its send failed"
                );
            }
        } else if has_sent_close || !self.faults.have_lost_completions {
            // Receives of messages that were never sent may keep later ones from being posted.
            for &message in self.tx.done.iter().filter(|&&it| it < self.rx.posted) {
                let is_known = self.rx.is_filled(message) || !has_sent_close && !self.is_done(TX);
                assert!(
                    is_known && self.memory.borrow_mut().is_whole(message),
                    "message {message} was lost after its send completed"
                );
            }
            assert!(
                self.is_done(RX) || !self.is_done(TX),
                "not all receives completed"
            );
        }
    }

    pub fn note_message(&mut self, message: &LinkMessage) {
        match message {
            LinkMessage::Withdraw => self.reached.note(Rare::Withdrawal, true),
            LinkMessage::Commit(_, commit) => {
                let is_prefix = |it: &(u64, Confirmed)| matches!(it.1, Confirmed::Prefix(1..));
                self.reached.note(
                    Rare::AccountOfAPrefix,
                    commit.confirmed.iter().any(is_prefix),
                );
            }
            LinkMessage::SenderClosed { account, .. } => {
                self.reached
                    .note(Rare::ClosedWithoutAccount, account.is_none());
                self.reached
                    .note(Rare::ClosedInMigration, self.rx.fencing.is_some());
            }
            LinkMessage::Exiting(_) => self.reached.note(Rare::ExitTold, true),
            LinkMessage::ReceiverClosed { .. } => {
                self.oracle.filled = (0..self.rx.posted)
                    .filter(|&it| self.rx.is_filled(it))
                    .collect();
            }
            _ => {}
        }
    }

    pub fn note_notice(&mut self, notice: &Notice) {
        match notice {
            Notice::Outage => self.oracle.told_of_outage = true,
            Notice::Fallback => self.oracle.told_of_fallback = true,
            Notice::KeepsToRdma(_) => self.reached.note(Rare::KeptToRdma, true),
            Notice::SetUp | Notice::Migrated { .. } => {}
        }
    }
}
