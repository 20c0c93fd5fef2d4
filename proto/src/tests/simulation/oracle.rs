//! What a user may expect of a link: when it migrates, when it fails, and what it delivers when a
//! process leaves. `docs/failover.md` makes these promises.

use std::time::{Duration, Instant};

use super::Rare;
use super::plan::Scenario;
use super::process::{Host, Life};
use super::world::{RX, TICK, TX, World, ms};
use crate::error::{Error, Kind};
use crate::info::Fabric;
use crate::link::{Notice, Permit};
use crate::message::{LinkMessage, MigrationInfo, Reason};
use crate::migration::{Commit, Confirmed};
use crate::route::{Route, are_on_same_routes};
use crate::route_table::FALLBACK_DELAY;

/// Paths that keep dying as they are made are given ever longer, so this many faults may use up the
/// peer timeout.
const HOPELESS_FAULTS: u32 = 6;
const MAX_PROPOSALS: usize = 300;

#[derive(Default)]
pub struct Oracle {
    /// The routes that the sender uses.
    pub routes: Vec<Route>,
    /// The last migration, with the routes that it left, until the user has been told of it.
    untold: Option<(Reason, Vec<Route>)>,
    /// When these were proposed: the paths that were left, those in use, and the newest.
    proposed: [Option<Instant>; 3],
    /// The link has come from RDMA to TCP, and the user has not been told.
    owes_fallback_notice: bool,
    pub told_of_outage: bool,
    /// The permit of the last migration has not been given back.
    pub holds_spent_permit: bool,
    pub has_fence_failed: bool,
    /// The number of requests that were taken or done.
    requests: usize,
    /// When that number last changed, or the link last had an excuse to wait.
    last_request: Option<Instant>,
    /// The link had reason to wait for the end of a pause, when its pace was last checked.
    may_await_rdma: bool,
    /// When each end's link failed, if that was before its host left.
    pub failed: [Option<Instant>; 2],
    /// The messages that the receiver had when it closed the link.
    filled: Vec<usize>,
}

/// The rules of migration.
impl World {
    pub fn check_proposal(&mut self) {
        self.oracle.proposed[2] = Some(self.now);
        assert!(
            self.path_sets.len() < MAX_PROPOSALS,
            "the link keeps migrating"
        );
        // A set-up gives its permit back while it waits for any route at all.
        let may_go_without = self.oracle.routes.is_empty() && self.faults.count > 0;
        assert!(
            self.tx.has_permit() || may_go_without,
            "a proposal without a permit"
        );
    }

    pub fn check_permit(&self, permit: Permit) {
        assert_eq!(permit == Permit::SetUp, self.oracle.routes.is_empty());
    }

    pub fn check_migration(&mut self, index: usize, info: MigrationInfo) {
        let (path_set, oracle) = (&self.path_sets[index], &mut self.oracle);
        let left = std::mem::replace(&mut oracle.routes, path_set.routes.clone());
        let (routes, is_reconnection) = (&oracle.routes, info.reason == Reason::Reconnection);
        let is_failover = is_reconnection || info.reason == Reason::Failover;
        assert_eq!(
            is_reconnection,
            is_failover && are_on_same_routes(routes, &left)
        );
        assert_eq!(path_set.has_memory, [true; 2], "memory is not registered");
        assert_eq!(info.reason == Reason::SetUp, left.is_empty());
        assert!(
            !is_failover || self.faults.justify_failover,
            "the link left paths that were only slow, or whose process was only stopped"
        );
        assert!(routes[0].is_rdma() || self.plan.needs_rdma.is_none());
        let is_fallback = self.plan.rdma_nics > 0 && !routes[0].is_rdma();
        assert!(
            info.is_detour || !is_fallback,
            "TCP is not marked as a detour"
        );
        assert!(
            routes[0].fabric != Fabric::Local || left.is_empty(),
            "the link came back to shared memory that it cannot use"
        );
        if self.plan.scenario == Scenario::OneFault {
            for route in left.iter().filter(|it| !self.network.is_up(it, self.now)) {
                let evictions = self.network.table.entry(route).unwrap().record.evictions;
                assert!(evictions > 0, "other links were not told of a dead route");
            }
        }
        let reached = &mut self.reached;
        reached.note(Rare::Failback, info.reason == Reason::Failback);
        reached.note(Rare::Reconnection, is_reconnection);
        let was_local = left.first().is_some_and(|it| it.fabric == Fabric::Local);
        reached.note(Rare::LeftSharedMemory, was_local);
        oracle.owes_fallback_notice = is_fallback && left.first().is_none_or(Route::is_rdma);
        oracle.untold = Some((info.reason, left.clone()));
        oracle.proposed.copy_within(1.., 0);
        oracle.holds_spent_permit = self.tx.has_permit();
        self.check_trial(info.reason, &left);
    }

    pub fn check_notice(&mut self, notice: Notice) {
        let oracle = &mut self.oracle;
        match notice {
            Notice::SetUp => assert_eq!(oracle.untold.take(), Some((Reason::SetUp, Vec::new()))),
            Notice::Migrated {
                reason,
                left,
                cause,
                paused,
            } => {
                let was_silent = cause.as_ref().is_some_and(|it| it.kind() == Kind::Silent);
                assert!(
                    !was_silent || Some(paused) >= oracle.proposed[0],
                    "the link left its paths for the silence of earlier ones"
                );
                assert_eq!(cause.is_none(), reason == Reason::Failback);
                assert_eq!(oracle.untold.take(), Some((reason, left)));
            }
            Notice::MovedOnTrial(left) => {
                assert_eq!(oracle.untold.take(), Some((Reason::Trial, left)))
            }
            Notice::TrialEnded { kind, has_paid, .. } => self.check_trial_end(&kind, has_paid),
            Notice::NoBetterRoute(_) => {
                assert!(self.plan.congestion.is_some());
                self.reached.note(Rare::NoBetterRoute, true);
            }
            Notice::Outage => {
                oracle.told_of_outage = true;
                let has_cause = self.faults.justify_failover || self.has_left(RX);
                assert!(
                    has_cause,
                    "the user was told of an outage on a sound network"
                );
            }
            Notice::Fallback => {
                oracle.owes_fallback_notice = false;
                assert!(self.plan.rdma_nics > 0 && !oracle.routes[0].is_rdma());
            }
            Notice::KeepsToRdma(_) => {
                assert!(self.plan.needs_rdma.is_some());
                self.reached.note(Rare::KeptToRdma, true);
            }
        }
    }

    /// Called whenever the sender's machine has no more actions.
    pub fn check_sender_at_rest(&mut self) {
        let (oracle, is_open) = (&self.oracle, self.is_open(TX));
        assert!(
            !oracle.holds_spent_permit,
            "a permit outlived its migration"
        );
        assert!(
            oracle.untold.is_none() && !(oracle.owes_fallback_notice && is_open),
            "the user was not told of the new paths"
        );
        self.check_failure(TX);
    }
}

/// The rules of failure and of time.
impl World {
    /// Checks that a link that has just failed is fenced, and had a reason to fail.
    pub fn check_failure(&mut self, side: usize) {
        let Some(error) = self.failure(side).cloned() else {
            return;
        };
        let paths = match side {
            TX => self.tx.active.or(self.tx.fencing),
            _ => self.rx.active.or(self.rx.fencing),
        };
        assert_eq!(paths, None, "requests failed before the fence");
        if self.has_left(side) || self.oracle.failed[side].is_some() {
            return;
        }
        self.oracle.failed[side] = Some(self.now);
        self.progress += 1;
        let is_justified = self.justifies_failure(side, &error);
        assert!(is_justified, "side {side} failed without a reason: {error}");
        let reached = &mut self.reached;
        reached.note(Rare::PeerTimedOut, error.kind() == Kind::NoPath);
        let is_lost = error.to_string().contains("never reported it in place");
        reached.note(Rare::AcknowledgedAndLost, is_lost);
        assert!(!is_lost || self.faults.have_lost_completions, "{error}");
        reached.note(Rare::FenceFailed, error.kind() == Kind::FenceFailed);
    }

    fn justifies_failure(&self, side: usize, error: &Error) -> bool {
        let (config, faults) = (&self.plan.config, &self.faults);
        match error.kind() {
            Kind::Violation => false,
            Kind::PeerGone => self.has_left(1 - side),
            Kind::NoPath => {
                let is_hopeless = faults.are_fatal
                    || faults.count >= HOPELESS_FAULTS
                    || self.processes[1 - side].life == Life::Vanished;
                let limit = config.params.fallback_limit.unwrap_or(config.peer_timeout);
                is_hopeless && faults.first.is_some_and(|it| self.now + TICK >= it + limit)
            }
            // The peer's own reason is checked at its end.
            _ => faults.are_fatal || faults.have_lost_completions || !self.is_open(1 - side),
        }
    }

    /// Checks that requests complete or fail in the time that their faults allow.
    pub fn check_pace(&mut self) {
        let requests = self.tx.taken + self.tx.done.len() + self.rx.posted + self.rx.done;
        // Only a sender that has no requests may wait behind the idle links.
        let may_queue = self.is_done(TX) && self.tx.awaits_permit(Permit::Idle);
        let may_await_rdma = self.may_await_rdma();
        let has_waited = std::mem::replace(&mut self.oracle.may_await_rdma, may_await_rdma);
        if requests != self.oracle.requests || may_queue || has_waited && !may_await_rdma {
            self.oracle.requests = requests;
            self.oracle.last_request = Some(self.now);
        }
        let departures = self.processes.iter().filter_map(|it| Some(it.departure?.1));
        let others = self.faults.until.max(self.oracle.last_request);
        let others = others.max(self.congested_until());
        let since = departures.chain(others).fold(self.began, Instant::max);
        assert!(
            self.now < since + self.longest_wait() + FALLBACK_DELAY * may_await_rdma.into(),
            "the link is stuck in {:?} with {:?}: {} sends and {} receives of {} are done",
            self.plan.scenario,
            self.plan.ending,
            self.tx.done.len(),
            self.rx.done,
            self.plan.messages.len()
        );
    }

    /// Whether the link could go to TCP, and has nothing but silence to tell it that RDMA is down.
    fn may_await_rdma(&self) -> bool {
        let cables = self.network.cables.iter();
        let mut rdma = cables.filter(|cable| cable.route.is_rdma());
        self.plan.tcp_nics > 0
            && self.oracle.routes.iter().all(Route::is_rdma)
            && rdma.clone().all(|cable| self.now < cable.down_until)
            && rdma.any(|cable| !cable.is_withdrawn)
    }

    fn longest_wait(&self) -> Duration {
        let (faults, timeout) = (&self.faults, self.plan.config.peer_timeout);
        let has_one_left = self.has_left(TX) || self.has_left(RX);
        match self.plan.scenario {
            _ if self.has_vanished() => timeout + ms(3000),
            Scenario::Blackout => timeout + ms(3000),
            Scenario::RdmaLost => ms(6000),
            Scenario::AccessError | Scenario::NoResources | Scenario::FenceFails
                if faults.are_fatal =>
            {
                ms(1000)
            }
            // On a working network, the peer of a process that leaves learns of it within 2 s.
            _ if has_one_left && !faults.have_damaged && !faults.have_delayed => ms(2000),
            // An exit waits for 20 s at most, and then its peer waits for the last data.
            _ if has_one_left => timeout + ms(23_000),
            // A route that has flapped is held back for a minute at most.
            _ if self.is_done(TX) && self.is_done(RX) => ms(90_000),
            Scenario::Mixed if faults.count > 1 => timeout + ms(3000),
            _ => ms(2000),
        }
    }

    pub fn check_peer_has_exited(&self, side: usize) {
        let peer = self.processes[1 - side].life;
        // Silence after a hang-up is how a container ends, so a false hang-up excuses that verdict.
        let is_excused = peer == Life::Vanished && self.plan.scenario == Scenario::Stops;
        assert!(
            peer == Life::Dead || is_excused,
            "a peer was taken for dead without evidence"
        );
    }

    /// Checks that an exit which gives up could not have delivered what it owes.
    pub fn check_exit_timeout(&mut self, side: usize) {
        let is_excused = match self.plan.scenario {
            // A stopped peer cannot take part in a migration, but its kernel takes control messages.
            Scenario::Stops => !self.processes[side].link_is_ready_to_exit,
            _ => self.faults.are_fatal || self.faults.count > 1,
        };
        assert!(
            is_excused,
            "an exit gave up while its peer could be reached"
        );
        self.reached.note(Rare::ExitTimedOut, true);
    }
}

/// The rules of delivery.
impl World {
    /// Whether the way in which a process died excuses the loss of what it had under way.
    fn may_death_lose(&self, side: usize) -> bool {
        let process = &self.processes[side];
        // The kernel delivers for a dead process only on streams that are in use and intact.
        let is_intact = if side == TX {
            (self.tx.active).is_some_and(|index| !self.path_sets[index].is_damaged)
        } else if self.plan.rdma_nics == 0 {
            !self.faults.have_damaged && process.host != Host::Closed
        } else {
            process.keeps_acks && self.faults.count == 0 && process.host != Host::Closed
        };
        process.is_gone() && !process.has_exited_in_order && !is_intact
    }

    pub fn check_outcome(&mut self) {
        self.check_for_leaks();
        let (faults, oracle) = (&self.faults, &self.oracle);
        let is_slow_path_kept = faults.have_delayed && !faults.justify_failover;
        self.reached.note(Rare::SlowPathKept, is_slow_path_kept);
        let kinds = [TX, RX].map(|side| self.failure(side).map(Error::kind));
        assert!(
            !oracle.has_fence_failed || kinds.contains(&Some(Kind::FenceFailed)),
            "a link outlived the failure of its fence"
        );

        let side = [TX, RX].map(|side| self.processes[side].departure.unwrap().1);
        let (left, side) = (side[TX].min(side[RX]), usize::from(side[RX] < side[TX]));
        let has_failed_first = oracle.failed.iter().flatten().any(|&time| time <= left);
        if has_failed_first || faults.are_fatal || kinds.contains(&Some(Kind::NoPath)) {
            return;
        }
        let process = &self.processes[side];
        let has_told_close =
            process.host == Host::Closed && (process.life != Life::Dead || process.kernel_delivers);
        if process.life == Life::Vanished || self.may_death_lose(side) && !has_told_close {
            return;
        }
        match side {
            TX => self.check_done_sends_arrived(),
            _ => self.check_arrived_sends_are_done(has_told_close),
        }
    }

    fn check_for_leaks(&self) {
        if !self.processes[TX].is_gone() {
            assert!(self.tx.permit.is_none(), "a permit was leaked");
            let entries = self.network.table.entries();
            assert!(entries.iter().all(|it| it.users == 0), "a route was leaked");
        }
        for (process, next) in self.processes.iter().zip([self.tx.next, self.rx.next]) {
            assert!(next.is_none() || process.is_gone(), "paths were leaked");
        }
    }

    /// The sender has left first.
    fn check_done_sends_arrived(&self) {
        if self.faults.have_lost_completions {
            return;
        }
        // Receives of messages that were never sent may keep later ones from being posted.
        for &message in self.tx.done.iter().filter(|&&it| it < self.rx.posted) {
            let is_whole = self.memory.borrow_mut().is_whole(message);
            assert!(
                is_whole && self.rx.is_filled(message),
                "message {message} was lost after its send completed"
            );
        }
        assert!(
            self.is_done(RX) || !self.is_done(TX),
            "not all receives completed"
        );
    }

    /// The receiver has left first. Its close message names every slot, and its watermark only those
    /// up to the first gap.
    fn check_arrived_sends_are_done(&self, has_told_close: bool) {
        let filled = self.oracle.filled.iter().filter(|_| has_told_close);
        for message in (0..self.rx.first_open()).chain(filled.copied()) {
            let is_done = self.tx.done.contains(&message);
            assert!(is_done, "message {message} arrived, yet its send failed");
        }
    }

    pub fn note_message(&mut self, message: &LinkMessage) {
        let (reached, rx) = (&mut self.reached, &self.rx);
        match message {
            LinkMessage::Withdraw => reached.note(Rare::Withdrawal, true),
            LinkMessage::Commit(_, commit) => {
                let is_prefix = |it: &(u64, Confirmed)| matches!(it.1, Confirmed::Prefix(1..));
                let has_prefix = commit.confirmed.iter().any(is_prefix);
                reached.note(Rare::CommitOfAPrefix, has_prefix);
                reached.note(Rare::BulkEagerReplayed, has_bulk_eager(commit));
            }
            LinkMessage::AskWindow { keeps: 0, wants: 0 } => {
                reached.note(Rare::WindowGivenBack, true)
            }
            LinkMessage::SenderClosed { commit, .. } => {
                reached.note(Rare::BulkEagerInClose, commit.iter().any(has_bulk_eager));
                reached.note(Rare::ClosedWithoutCommit, commit.is_none());
                reached.note(Rare::ClosedInMigration, rx.fencing.is_some());
            }
            LinkMessage::Exiting(_) => reached.note(Rare::ExitTold, true),
            LinkMessage::ReceiverClosed { .. } => {
                self.oracle.filled = (0..rx.posted).filter(|&it| rx.is_filled(it)).collect();
            }
            _ => {}
        }
    }
}

fn has_bulk_eager(commit: &Commit) -> bool {
    commit.eager.iter().any(|it| it.header.is_bulk)
}
