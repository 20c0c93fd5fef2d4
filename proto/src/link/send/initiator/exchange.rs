//! The exchange with the receiver that moves a link to new paths: propose, fence, commit and resume.

use std::time::{Duration, Instant};

use super::limits::Fallback;
use super::{Initiator, Phase, Trigger};
use crate::error::{Error, Kind, Result};
use crate::info::Fabric;
use crate::link::send::routes::{Lease, rdma_only};
use crate::link::send::search::Step;
use crate::link::send::validation::Recheck;
use crate::link::{Action, Link, Notice, SendAction, SendMachine, SendPaths};
use crate::message::{Acceptance, Epoch, LinkMessage, MigrationInfo, Proposal, RdmaOffer, Reason};
use crate::migration::{RecvWatermark, Resume};
use crate::rehash::{Flow, FlowSearch};
use crate::route::round_trips::ANSWER;
use crate::route::{Candidate, Route, are_on_same_routes, is_spread};
use crate::route_table::{Entry, RouteCost};

/// One proposal of new paths.
pub(super) struct Attempt {
    epoch: Epoch,
    pub lease: Lease,
    info: MigrationInfo,
    cost: RouteCost,
    recheck: Recheck,
    /// The longest round trip among the proposed routes, or zero on a LAN.
    distance: Duration,
    /// The proposal has been sent, and the receiver has not accepted it yet.
    awaits_answer: bool,
    /// The sum of the first packet sequence numbers of each RDMA rail's queue pairs.
    first_psns: Vec<u32>,
    /// What the receiver had when it accepted.
    watermark: RecvWatermark,
    outcome: Option<AttemptOutcome>,
    /// When the old paths were left.
    paused: Instant,
}

enum AttemptOutcome {
    Ready(SendPaths),
    /// Only these flows have answered.
    FlowsSilent(Vec<Flow>),
    /// One end holds GPU memory that cannot travel over streams.
    NeedsRdma(Error),
    Failed(Error),
}

impl Initiator {
    /// Whether the migration of a trial has been proposed, and is not complete.
    pub fn is_moving_on_trial(&self) -> bool {
        let (Phase::Proposing(it) | Phase::Fencing(it, _) | Phase::Committed(it, _)) = &self.phase
        else {
            return false;
        };
        it.info.reason == Reason::Trial
    }

    pub fn on_ready(&mut self, epoch: Epoch, paths: SendPaths) {
        self.conclude(epoch, AttemptOutcome::Ready(paths));
    }

    pub fn on_open_failed(&mut self, epoch: Epoch, cause: Error) {
        self.conclude(epoch, AttemptOutcome::Failed(cause));
    }

    pub fn on_flows_silent(&mut self, epoch: Epoch, answered: Vec<Flow>) {
        self.conclude(epoch, AttemptOutcome::FlowsSilent(answered));
    }

    pub fn on_needs_rdma(&mut self, epoch: Epoch, cause: Error) {
        self.conclude(epoch, AttemptOutcome::NeedsRdma(cause));
    }

    fn conclude(&mut self, epoch: Epoch, outcome: AttemptOutcome) {
        if let Some(attempt) = self.open_attempt(epoch) {
            attempt.outcome = Some(outcome);
        }
    }

    /// `None` if the proposal of that epoch has been withdrawn, or has its outcome.
    fn open_attempt(&mut self, epoch: Epoch) -> Option<&mut Attempt> {
        match &mut self.phase {
            Phase::Proposing(it) if it.epoch == epoch && it.outcome.is_none() => Some(it),
            _ => None,
        }
    }
}

impl SendMachine {
    pub(super) fn propose(&mut self, rails: Vec<Candidate>, step: &mut Step) -> Phase {
        let rails = self.with_flows(rails);
        let (initiator, lease) = (&mut self.initiator, step.routes.lease(&rails));
        let (constraints, routes) = (&initiator.constraints, &lease.routes);
        let cost = step.routes.table.cost(constraints, routes);
        // Routes that have turned out to be forwarded were never as good as they seemed.
        let is_forwarded = |it| step.routes.table.entry(it).is_some_and(Entry::is_forwarded);
        if self.link.routes.iter().any(is_forwarded) {
            initiator.best = None;
        }
        let is_detour = self.link.is_fallback(routes) && !step.routes.lack_an_rdma_network()
            || initiator.best.is_some_and(|best| cost > best)
            || (step.routes.explain_bypass(constraints, routes, step.now)).is_some();
        let reason = match initiator.trigger {
            Some(Trigger::SetUp(_)) => Reason::SetUp,
            Some(Trigger::Better)
                if self.steering.is_trying() && !self.link.is_fallback(&self.link.routes) =>
            {
                Reason::Trial
            }
            Some(Trigger::Better) => Reason::Failback,
            Some(Trigger::Failed(_, ref cause)) if cause.kind() == Kind::Drained => Reason::Drain,
            _ if are_on_same_routes(routes, &self.link.routes) => Reason::Reconnection,
            _ => Reason::Failover,
        };
        let distance = step.routes.table.round_trips.distance_of_all(routes);
        initiator.epoch += 1;
        self.link
            .push(SendAction::OpenPaths(initiator.epoch, rails));
        Phase::Proposing(Box::new(Attempt {
            epoch: initiator.epoch,
            lease,
            info: MigrationInfo { reason, is_detour },
            cost,
            recheck: Recheck::new(step.now, self.link.config.path_timeout, distance),
            distance,
            awaits_answer: false,
            first_psns: Vec::new(),
            watermark: RecvWatermark::default(),
            outcome: None,
            paused: step.now,
        }))
    }

    /// Has the flow labels for the paths that are being opened.
    pub fn flow_search(&self) -> &FlowSearch {
        &self.initiator.flow_search
    }

    /// How long each queue pair of the paths that are being opened is given to acknowledge an empty
    /// write. `None` if they go untested. `round_trip` is the shortest that has been seen to the peer.
    pub fn flow_test_limit(&self, round_trip: Duration, has_lost_a_flow: bool) -> Option<Duration> {
        let Phase::Proposing(attempt) = &self.initiator.phase else {
            return None;
        };
        let (timeout, routes) = (self.link.config.path_timeout, &attempt.lease.routes);
        let round_trip = round_trip.max(attempt.distance);
        let limit = self.initiator.flow_search.limit(timeout, round_trip)?;
        let limit = match attempt.info.reason {
            // A process that has seen only sound flows saves the round trip.
            Reason::SetUp if !has_lost_a_flow => return None,
            // The old paths still carry the traffic, behind which the writes may have to queue.
            Reason::Failback | Reason::Trial => limit.max(timeout + ANSWER * attempt.distance),
            Reason::SetUp | Reason::Failover | Reason::Reconnection | Reason::Drain => limit,
        };
        routes.iter().any(Route::has_flow_labels).then_some(limit)
    }

    pub(in crate::link::send) fn on_offers(&mut self, epoch: Epoch, offers: Vec<RdmaOffer>) {
        if let Some(attempt) = self.initiator.open_attempt(epoch) {
            attempt.awaits_answer = true;
            let first_psn = |offer: &RdmaOffer| {
                let pairs = offer.endpoint.queue_pairs.iter();
                pairs.map(|pair| pair.first_packet).sum()
            };
            attempt.first_psns = offers.iter().map(first_psn).collect();
            let routes = attempt.lease.routes.clone();
            self.link.send(LinkMessage::Propose(Proposal {
                epoch,
                maps: self.link.config.params.maps_over(&routes[0]),
                routes,
                offers,
                how: attempt.info,
            }));
        }
    }

    pub(in crate::link::send) fn on_acceptance(
        &mut self,
        epoch: Epoch,
        acceptance: Acceptance,
    ) -> Result<()> {
        let Some(attempt) = self.initiator.open_attempt(epoch) else {
            return Ok(());
        };
        if !std::mem::take(&mut attempt.awaits_answer) {
            return Err(Error::violation("an answer without a proposal"));
        }
        attempt.watermark = acceptance.seen;
        self.link.push(SendAction::ConnectPaths(acceptance));
        Ok(())
    }

    pub(super) fn while_proposing(&mut self, mut attempt: Box<Attempt>, step: &mut Step) -> Phase {
        // A failback goes on if the old paths fail meanwhile, since it is the quickest way off them.
        let is_due = match attempt.info.reason {
            Reason::Failback => true,
            Reason::Trial => self.has_better(step),
            _ => self.is_still_due(step),
        };
        let is_moot = !is_due || step.routes.eviction(&attempt.lease).is_some();
        match attempt.outcome {
            _ if is_moot => {}
            Some(AttemptOutcome::Ready(paths)) => {
                attempt.paused = step.now;
                self.link.actions.push_back(Action::CommitMemory);
                self.link.fence();
                return Phase::Fencing(attempt, paths);
            }
            None if !self.recheck(&mut attempt.recheck, &attempt.lease.routes, step) => {
                return Phase::Proposing(attempt);
            }
            _ => {}
        }
        self.link.actions.push_back(Action::DiscardPaths);
        self.link.send(LinkMessage::Withdraw);
        let routes = attempt.lease.routes.clone();
        step.routes.release(attempt.lease);
        let is_for_flows = matches!(self.initiator.trigger, Some(Trigger::Better))
            && are_on_same_routes(&routes, &self.link.routes);
        match attempt.outcome.filter(|_| !is_moot) {
            // The paths in use show that the routes are not to blame.
            Some(AttemptOutcome::Failed(_)) if is_for_flows => {
                self.give_up_spreading(step.now);
                Phase::BackingOff(step.now)
            }
            Some(AttemptOutcome::Failed(cause))
                if self.blame_standbys(&routes, &cause, step.now) =>
            {
                Phase::BackingOff(step.now)
            }
            Some(AttemptOutcome::Failed(_)) if is_spread(&routes) => {
                self.give_up_spreading(step.now);
                Phase::BackingOff(step.now)
            }
            Some(AttemptOutcome::Failed(cause)) => {
                self.back_off(routes, &cause, cause.is_permanent(), step)
            }
            // The route has answered, so this is no failed attempt.
            Some(AttemptOutcome::FlowsSilent(answered)) => {
                self.initiator.flow_search.on_silence(answered);
                if is_spread(&routes) && self.initiator.flow_search.wants_one_flow() {
                    self.give_up_spreading(step.now);
                }
                Phase::BackingOff(step.now)
            }
            Some(AttemptOutcome::NeedsRdma(cause)) => {
                self.notify(Notice::KeepsToRdma(cause));
                self.constrain(rdma_only(self.constraints()));
                Phase::BackingOff(step.now)
            }
            _ => Phase::BackingOff(step.now),
        }
    }

    /// Tells the receiver what the old paths, which have just been fenced, delivered.
    pub(in crate::link::send) fn commit(&mut self) {
        let (attempt, paths) = match std::mem::replace(&mut self.initiator.phase, Phase::Stopped) {
            Phase::Fencing(attempt, paths) => (attempt, paths),
            other => return self.initiator.phase = other,
        };
        self.link.enter_epoch(attempt.epoch);
        (self.link.stalls.first_psns).clone_from(&attempt.first_psns);
        self.health.forget_paths();
        self.receiver_reads_streams = false;
        // An adapter's acknowledgement does not prove that a prefix is in place, and new rails may
        // write to a bounce buffer that lacks it.
        let keeps_prefixes = self.link.is_on_streams() && !attempt.lease.routes[0].is_rdma();
        let commit = self.sender.commit(attempt.watermark, keeps_prefixes);
        self.link.send(LinkMessage::Commit(attempt.epoch, commit));
        self.initiator.phase = Phase::Committed(attempt, paths);
    }

    pub(in crate::link::send) fn on_resume(
        &mut self,
        now: Instant,
        epoch: Epoch,
        resume: &Resume,
    ) -> Result<()> {
        let paths = match &self.initiator.phase {
            Phase::Committed(attempt, paths) if attempt.epoch == epoch => *paths,
            _ => return Err(Error::violation("a resume without a commit")),
        };
        (self.sender).on_resume(resume, paths.striping, paths.takes_eager)?;
        if let Phase::Committed(attempt, _) =
            std::mem::replace(&mut self.initiator.phase, Phase::Stopped)
        {
            self.activate(now, *attempt);
        }
        Ok(())
    }

    fn activate(&mut self, now: Instant, attempt: Attempt) {
        let (link, initiator) = (&mut self.link, &mut self.initiator);
        let left = std::mem::replace(&mut link.routes, attempt.lease.routes.clone());
        self.receiver_reads_streams = link.is_on_streams();
        self.delivered_eager = self.sender.eager_count();
        initiator.phase = Phase::Resumed(attempt.lease);
        initiator.activated = (now, self.sender.progress());
        initiator.best = Some(attempt.cost.min(initiator.best.unwrap_or(attempt.cost)));
        initiator.excluded = None;
        initiator.setup_limit = None;
        if link.is_fallback(&link.routes) {
            (initiator.fallback).get_or_insert(Fallback::new(now, &link.config));
        } else {
            initiator.fallback = None;
        }
        link.push(SendAction::Activate(attempt.info));
        let (cause, paused) = match initiator.trigger.take() {
            // The paths on a drained NIC have carried traffic until the fence.
            Some(Trigger::Failed(_, cause)) if cause.kind() == Kind::Drained => {
                (Some(cause), attempt.paused)
            }
            Some(Trigger::Failed(since, cause)) => (Some(cause), since),
            Some(Trigger::Stalled(stall, cause)) => (Some(cause), stall.since),
            Some(Trigger::SetUp(_) | Trigger::Better) | None => (None, attempt.paused),
        };
        let was_silent = cause.as_ref().map(|cause| cause.kind() == Kind::Silent);
        self.notify(match attempt.info.reason {
            Reason::SetUp => Notice::SetUp,
            Reason::Trial => Notice::MovedOnTrial(left.clone()),
            reason => Notice::Migrated {
                reason,
                left: left.clone(),
                cause,
                paused,
            },
        });
        self.on_migration(
            now,
            &left,
            attempt.info.reason,
            was_silent,
            now.saturating_duration_since(paused),
        );
    }
}

impl Link<SendAction> {
    pub(in crate::link::send) fn is_fallback(&self, routes: &[Route]) -> bool {
        self.config.params.tcp_is_fallback && routes[0].fabric == Fabric::Ip
    }
}
