//! The sender's part in a migration: when to leave a path set, and for which routes. Set-up,
//! failover and failback all take the same steps.

mod denial;
mod exchange;
mod limits;

use std::time::{Duration, Instant};

use self::denial::Denials;
use self::exchange::Attempt;
use self::limits::Fallback;
use super::routes::Lease;
use super::search::{Outcome, Step, allow_for_distance, refresh};
use super::validation::{Validation, Verdict};
use super::{Notice, Permit, Routes, SendAction, SendMachine, SendPaths};
use crate::Countdown;
use crate::error::{Error, Fault, Kind, Scope};
use crate::info::Fabric;
use crate::link::stall::PathStall;
use crate::link::{Action, Link, PeerStatus};
use crate::message::Epoch;
use crate::rehash::FlowSearch;
use crate::route::{Candidate, Route, distinct};
use crate::route_table::{Preference, RouteConstraints, RouteCost, RouteQuery};

/// Failed attempts in a row that are allowed before their routes are blamed.
const FREE_ATTEMPTS: u32 = 2;
const RETRY_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// The pause before a better route that was slow to answer is asked again.
const FAILBACK_PAUSE: Duration = Duration::from_millis(20);
/// An outage shorter than this is told only by the failover that ends it.
const QUIET_OUTAGE: Duration = Duration::from_secs(1);
/// A little more than the driver's limit on repeated warnings, so that each reminder passes it.
const REMINDER: Duration = Duration::from_millis(30_100);

pub(super) struct Initiator {
    phase: Phase,
    /// Why the link is migrating. `None` while it is settled or validating.
    trigger: Option<Trigger>,
    constraints: RouteConstraints,
    /// The routes of the paths in use.
    lease: Option<Lease>,
    /// The permit that is held or awaited, and whether it is held.
    permit: Option<(Permit, bool)>,
    awaits_probes: bool,
    /// The last epoch that was proposed.
    epoch: Epoch,
    /// Attempts in a row that gave no paths, or paths that carried nothing of what was waiting.
    failed_attempts: u32,
    /// When the first of a run of path sets fell silent, though their routes answered.
    stalled_since: Option<Instant>,
    /// Routes that answer probes and yet gave this link no paths, with the last such error.
    excluded: Option<(Vec<Route>, Error)>,
    denials: Denials,
    flow_search: FlowSearch,
    /// When the paths in use were activated, and the sender's progress then.
    activated: (Instant, u64),
    /// The lowest cost of any path set that the link has had.
    best: Option<RouteCost>,
    setup_limit: Option<Countdown>,
    fallback: Option<Fallback>,
    shm_failure: Option<Error>,
}

/// The stage of a migration at the sender.
enum Phase {
    /// The paths in use are the best to be had.
    Settled,
    /// The paths in use have stalled.
    Validating(Box<Validation>),
    /// The link pauses before its next attempt.
    BackingOff(Instant),
    /// The link waits for a permit to migrate.
    Queued(RouteQuery),
    Searching(RouteQuery),
    /// Both ends are opening new paths, while the old ones stay in use.
    Proposing(Box<Attempt>),
    /// The old paths are being fenced. From here on, the migration cannot be withdrawn.
    Fencing(Box<Attempt>, SendPaths),
    /// The commit has been sent, and the link has no paths until the receiver resumes.
    Committed(Box<Attempt>, SendPaths),
    /// The receiver has resumed on the routes of this lease.
    Resumed(Lease),
    /// The link is no longer open.
    Stopped,
}

#[derive(Clone)]
enum Trigger {
    SetUp(Instant),
    /// A path or a route has failed, at that time.
    Failed(Instant, Error),
    /// The paths are silent though their routes answer. Any movement calls the migration off.
    Stalled(PathStall, Error),
    /// Better routes work, or the link wants new flows on those that it has.
    Better,
}

impl Initiator {
    pub fn new(
        now: Instant,
        link: &mut Link<SendAction>,
        constraints: RouteConstraints,
        limit: Countdown,
    ) -> Self {
        link.push(SendAction::Constrain(constraints));
        Self {
            phase: Phase::BackingOff(now),
            trigger: Some(Trigger::SetUp(now)),
            constraints,
            lease: None,
            permit: None,
            awaits_probes: false,
            epoch: 0,
            failed_attempts: 0,
            stalled_since: None,
            excluded: None,
            denials: Denials::default(),
            flow_search: FlowSearch::default(),
            activated: (now, 0),
            best: None,
            setup_limit: Some(limit),
            fallback: None,
            shm_failure: None,
        }
    }

    pub fn has_permit(&self) -> bool {
        self.permit.is_some_and(|(_, is_held)| is_held)
    }

    pub fn is_committed(&self) -> bool {
        matches!(self.phase, Phase::Committed(..))
    }

    /// Whether the link has no paths, or only paths that are known to be of no use.
    pub fn has_given_up_paths(&self) -> bool {
        match (&self.phase, &self.trigger) {
            (Phase::Fencing(..) | Phase::Committed(..), _) => true,
            (_, Some(Trigger::SetUp(_) | Trigger::Failed(..))) => true,
            (Phase::Validating(_), _) | (_, Some(Trigger::Stalled(..))) => self.failed_attempts > 0,
            _ => false,
        }
    }

    /// This grows with each failed attempt, so that a link does not alternate between slow paths.
    pub fn back_off_factor(&self) -> u32 {
        1 << self.failed_attempts.min(6)
    }

    /// Returns whether the tick may let the migration go on.
    pub fn on_tick(&mut self) -> bool {
        match &mut self.phase {
            Phase::Validating(validation) => validation.on_tick(),
            // A link that waits among the idle ones may have got work.
            Phase::Queued(_) => true,
            _ => false,
        }
    }

    pub fn on_permit(&mut self) {
        if let Some((_, is_held)) = &mut self.permit {
            *is_held = true;
        }
    }

    pub fn on_shm_unusable(&mut self, cause: Error) {
        self.shm_failure.get_or_insert(cause);
    }
}

impl SendMachine {
    /// Takes the migration as far as it can go. The driver calls this when
    /// [`SendMachine::poll_timeout`] has come.
    pub fn handle_timeout(&mut self, now: Instant, peer: PeerStatus, routes: &mut Routes) {
        self.link.distance = peer.distance;
        let mut step = Step {
            now,
            routes,
            peer,
            timeout: None,
            awaits_probes: false,
        };
        if self.link.is_open() {
            self.steer(&mut step);
        }
        loop {
            let phase = std::mem::replace(&mut self.initiator.phase, Phase::Stopped);
            let before = std::mem::discriminant(&phase);
            self.initiator.phase = self.advance(phase, &mut step);
            if self.link.is_open() {
                self.poll_limits(&mut step);
            }
            let has_moved = before != std::mem::discriminant(&self.initiator.phase);
            let must_stop =
                self.link.is_closing() && !matches!(self.initiator.phase, Phase::Stopped);
            if !has_moved && !must_stop {
                break;
            }
        }
        self.timeout = step.timeout;
        self.initiator.awaits_probes = step.awaits_probes;
    }

    /// What this link asks of its routes.
    pub fn constraints(&self) -> &RouteConstraints {
        &self.initiator.constraints
    }

    /// Whether the outcome of every probe is a [`RoutesChanged`](super::SendEvent::RoutesChanged)
    /// for this link. Otherwise only an eviction is, or a change of the best routes.
    pub fn awaits_probes(&self) -> bool {
        self.initiator.awaits_probes
    }

    fn advance(&mut self, phase: Phase, step: &mut Step) -> Phase {
        match phase {
            Phase::Resumed(lease) => {
                if let Some(old) = self.initiator.lease.replace(lease) {
                    step.routes.release(old);
                }
                self.settle()
            }
            // A receiver that has left may still have answered the commit.
            Phase::Fencing(..) | Phase::Committed(..) if !self.link.is_closing() => phase,
            Phase::Validating(validation) if self.link.is_open() => {
                self.while_validating(validation, step)
            }
            Phase::Proposing(attempt) if self.link.is_open() => self.while_proposing(attempt, step),
            Phase::Settled if self.link.is_open() => self.while_settled(step),
            _ if !self.link.is_open() => self.stop(phase, step.routes),
            _ if !self.is_still_due(step) => self.settle(),
            Phase::BackingOff(until) if step.has_reached(until) => self.start_attempt(step.now),
            Phase::Queued(query) => self.while_queued(query, step),
            Phase::Searching(query) => self.while_searching(query, step),
            _ => phase,
        }
    }

    fn stop(&mut self, phase: Phase, routes: &mut Routes) -> Phase {
        if let Phase::Proposing(attempt)
        | Phase::Fencing(attempt, _)
        | Phase::Committed(attempt, _) = phase
        {
            routes.release(attempt.lease);
            self.link.actions.push_back(Action::DiscardPaths);
        }
        if let Some(lease) = self.initiator.lease.take() {
            routes.release(lease);
        }
        self.release_permit();
        Phase::Stopped
    }

    fn settle(&mut self) -> Phase {
        self.initiator.trigger = None;
        self.initiator.flow_search = FlowSearch::default();
        self.release_permit();
        Phase::Settled
    }

    fn while_settled(&mut self, step: &mut Step) -> Phase {
        let now = step.now;
        if self.sender.progress() != self.initiator.activated.1 {
            self.initiator.failed_attempts = 0;
            self.initiator.stalled_since = None;
        }
        let constraints = self.initiator.constraints;
        if self.initiator.shm_failure.is_some() && constraints.shared_memory != Preference::Never {
            self.constrain(RouteConstraints {
                shared_memory: Preference::Never,
                ..constraints
            });
        }
        if let Some((since, cause)) = self.failure(step) {
            return self.fail_over(Trigger::Failed(since, cause.clone()), &cause, step);
        }
        // An adapter that is being removed loses its memory before its route is withdrawn. If the
        // route stays and the adapter is no standby, the access error was the link's own.
        if let Some(fault) = self.link.fault.clone() {
            if self.blame_standbys(&self.link.routes.clone(), &fault.cause, now) {
                self.initiator.trigger = Some(Trigger::Failed(fault.since, fault.cause));
                return self.start_attempt(now);
            }
            if step.has_reached(fault.since + self.link.path_timeout()) {
                self.link.fail(now, fault.cause);
            }
            return Phase::Settled;
        }
        if let Some(stall) = self.stall() {
            self.initiator.excluded = None;
            self.acquire_permit(Permit::Urgent);
            let validation = Validation::new(stall, self.query(now, true), &mut self.link);
            return Phase::Validating(Box::new(validation));
        }
        if self.link.is_on_streams() {
            self.readmit_standbys(step);
        }
        if !self.has_better(step) {
            return Phase::Settled;
        }
        self.initiator.trigger = Some(Trigger::Better);
        self.start_attempt(now)
    }

    /// Why the paths in use have to be left, and when their fault or stall began.
    fn failure(&self, step: &Step) -> Option<(Instant, Error)> {
        let fault = self.link.fault.as_ref();
        if let Some(cause) = self.eviction(step) {
            let stalled = self.health.stall.map(|stall| stall.since);
            let since = fault.map(|fault| fault.since).into_iter().chain(stalled);
            return Some((since.min().unwrap_or(step.now), cause));
        }
        if let Some(fault) = fault {
            let is_certain = fault.cause.scope() != Scope::Access;
            return is_certain.then(|| (fault.since, fault.cause.clone()));
        }
        let is_local = self.link.routes.first()?.fabric == Fabric::Local;
        let cause = self.initiator.shm_failure.clone().filter(|_| is_local)?;
        Some((step.now, cause))
    }

    fn eviction(&self, step: &Step) -> Option<Error> {
        step.routes.eviction(self.initiator.lease.as_ref()?)
    }

    fn stall(&self) -> Option<PathStall> {
        let may_leave = self.link.config.leaves_silent_paths && self.link.fault.is_none();
        self.health.stall.filter(|_| may_leave)
    }

    fn has_better(&self, step: &Step) -> bool {
        self.steering.wants_new_flows || self.has_better_routes(step)
    }

    fn has_better_routes(&self, step: &Step) -> bool {
        (step.routes.table).has_better(self.constraints(), &self.link.routes, step.now)
    }

    pub(super) fn has_sound_paths(&self, step: &Step) -> bool {
        self.link.fault.is_none() && self.stall().is_none() && self.failure(step).is_none()
    }

    fn is_still_due(&self, step: &Step) -> bool {
        match &self.initiator.trigger {
            Some(Trigger::SetUp(_) | Trigger::Failed(..)) => true,
            Some(Trigger::Stalled(stall, _)) => self.stall() == Some(*stall),
            Some(Trigger::Better) => self.has_sound_paths(step) && self.has_better(step),
            None => false,
        }
    }

    fn while_validating(&mut self, mut validation: Box<Validation>, step: &mut Step) -> Phase {
        let stall = validation.stall;
        if self.stall() != Some(stall) || self.eviction(step).is_some() {
            return self.settle();
        }
        let silence = step.now.saturating_duration_since(stall.since).as_millis();
        let cause = || Error::path(format!("it was silent for {silence} ms")).of_kind(Kind::Silent);
        match self.validate(&mut validation, step) {
            Verdict::Pending => {}
            Verdict::AllDown => self.warn_of_outage(stall.since, step),
            Verdict::PathsDead => {
                self.initiator.stalled_since.get_or_insert(stall.since);
                return self.fail_over(Trigger::Stalled(stall, cause()), &cause(), step);
            }
            Verdict::RoutesDead(dead) => {
                for route in &distinct(&dead) {
                    if let Some(entry) = step.routes.table.entry_mut(route) {
                        entry.record.evict(cause(), step.now);
                    }
                }
                self.link.push(SendAction::AnnounceRoutes);
                return self.fail_over(Trigger::Failed(stall.since, cause()), &cause(), step);
            }
        }
        Phase::Validating(validation)
    }

    fn fail_over(&mut self, trigger: Trigger, cause: &Error, step: &mut Step) -> Phase {
        self.initiator.trigger = Some(trigger);
        let (activated, progress) = self.initiator.activated;
        let is_young = step.now < activated + 2 * MAX_PAUSE * self.initiator.back_off_factor();
        // Paths that were given work and did none of it count as a failed attempt.
        if is_young && self.sender.progress() == progress && self.has_work() {
            return self.back_off(self.link.routes.clone(), cause, false, step);
        }
        self.initiator.failed_attempts = 0;
        self.start_attempt(step.now)
    }

    /// Counts a failed attempt, and stops trying its routes if they are likely to be the cause.
    fn back_off(
        &mut self,
        routes: Vec<Route>,
        cause: &Error,
        is_conclusive: bool,
        step: &mut Step,
    ) -> Phase {
        let initiator = &mut self.initiator;
        initiator.failed_attempts = initiator.failed_attempts.saturating_add(1);
        if is_conclusive || initiator.failed_attempts > FREE_ATTEMPTS {
            for route in &distinct(&routes) {
                if let Some(entry) = step.routes.table.entry_mut(route) {
                    entry.record.fail(cause.clone(), step.now);
                    entry.record.has_failed_a_link = true;
                }
            }
            let earlier = initiator.excluded.take().map(|(routes, _)| routes);
            let excluded = [earlier.unwrap_or_default(), routes].concat();
            initiator.excluded = Some((excluded, cause.clone()));
            self.link.push(SendAction::AnnounceRoutes);
        }
        Phase::BackingOff(step.now + RETRY_PAUSE)
    }

    fn start_attempt(&mut self, now: Instant) -> Phase {
        let is_urgent = matches!(
            self.initiator.trigger,
            Some(Trigger::Failed(..) | Trigger::Stalled(..))
        );
        // A failback is due while any better route works, so its search must not leave one out.
        if matches!(self.initiator.trigger, Some(Trigger::Better)) {
            self.initiator.excluded = None;
        }
        // A link that retries goes to the back of the queue.
        self.release_permit();
        Phase::Queued(self.query(now, is_urgent))
    }

    pub(super) fn query(&self, now: Instant, is_urgent: bool) -> RouteQuery {
        let mut query = self.link.query(now, self.initiator.constraints, is_urgent);
        if let Some((routes, _)) = &self.initiator.excluded {
            query.excluded = routes.clone();
        }
        query.stalled_since = self.initiator.stalled_since;
        if let Some(Trigger::Failed(_, cause)) = &self.initiator.trigger {
            query.waits_out_pauses &= cause.kind() == Kind::Silent;
        }
        query
    }

    fn while_queued(&mut self, mut query: RouteQuery, step: &Step) -> Phase {
        let now = step.now;
        if self.initiator.has_permit() && query.urgent {
            refresh(&mut query, now);
            return Phase::Searching(query);
        } else if self.initiator.has_permit() {
            let mut query = self.query(now, false);
            allow_for_distance(&mut query, step.routes);
            return Phase::Searching(query);
        }
        let is_in_use = self.has_requests()
            || self.has_work()
            || self.has_undelivered_eager()
            || self.health.stall.is_some();
        let is_urgent = self.initiator.permit == Some((Permit::Urgent, false));
        self.acquire_permit(match self.initiator.trigger {
            Some(Trigger::SetUp(_)) => Permit::SetUp,
            _ if query.urgent && (is_in_use || is_urgent) => Permit::Urgent,
            _ => Permit::Idle,
        });
        Phase::Queued(query)
    }

    fn while_searching(&mut self, query: RouteQuery, step: &mut Step) -> Phase {
        let now = step.now;
        if matches!(self.initiator.trigger, Some(Trigger::Better)) && !self.has_better_routes(step)
        {
            let entries = distinct(&self.link.routes)
                .into_iter()
                .filter_map(|it| step.routes.table.entry(&it));
            return self.propose(entries.map(|entry| entry.candidate).collect(), step);
        }
        let outcome = step.search(&query, &mut self.link);
        if matches!(outcome, Outcome::AllDown) && self.readmit_standbys(step) {
            return self.start_attempt(now);
        }
        match (outcome, &self.initiator.trigger) {
            (Outcome::Found(rails), Some(Trigger::Better)) => return self.fail_back(rails, step),
            (Outcome::Found(rails), _) => return self.propose(rails, step),
            (Outcome::OnlyExcluded, _) => return self.readmit_routes(step),
            (Outcome::AllDown, &Some(Trigger::SetUp(began))) => {
                // Links with other constraints may have routes that work.
                self.release_permit();
                match step.routes.permanent_fault(&query.constraints, began) {
                    Some(fault) => self.give_up_set_up(fault, step),
                    None => self.warn_of_outage(began, step),
                }
            }
            (Outcome::AllDown, &Some(Trigger::Failed(since, _)))
            | (Outcome::AllDown, &Some(Trigger::Stalled(PathStall { since, .. }, _))) => {
                self.warn_of_outage(since, step);
            }
            (Outcome::AllDown | Outcome::Pending, _) => {}
        }
        Phase::Searching(query)
    }

    fn fail_back(&mut self, rails: Vec<Candidate>, step: &mut Step) -> Phase {
        let found: Vec<_> = rails.iter().map(|rail| rail.route).collect();
        let table = &step.routes.table;
        if table.is_better(self.constraints(), &found, &self.link.routes, step.now) {
            return self.propose(rails, step);
        }
        Phase::BackingOff(step.now + FAILBACK_PAUSE)
    }

    /// Every route is excluded or has failed. After a pause, all may be tried again.
    fn readmit_routes(&mut self, step: &mut Step) -> Phase {
        self.release_permit();
        if let Some((_, cause)) = self.initiator.excluded.take()
            && cause.is_permanent()
            && self.link.epoch == 0
        {
            self.give_up_set_up(cause.fault(), step);
        }
        let pause = RETRY_PAUSE * (1 << self.initiator.failed_attempts.min(10));
        Phase::BackingOff(step.now + pause.min(MAX_PAUSE))
    }

    fn give_up_set_up(&mut self, fault: Fault, step: &Step) {
        let history = step.routes.explain(self.constraints(), step.now);
        let error = Error::cannot_link(fault, &self.link.config.host, &history);
        self.link.fail(step.now, error);
    }

    pub(super) fn constrain(&mut self, constraints: RouteConstraints) {
        self.initiator.constraints = constraints;
        self.link.push(SendAction::Constrain(constraints));
    }

    fn acquire_permit(&mut self, permit: Permit) {
        if self.initiator.permit.is_none_or(|(it, _)| it != permit) {
            self.initiator.permit = Some((permit, false));
            self.link.push(SendAction::AcquirePermit(permit));
        }
    }

    pub(super) fn release_permit(&mut self) {
        if self.initiator.permit.take().is_some() {
            self.link.push(SendAction::ReleasePermit);
        }
    }

    /// The link wakes itself for this, since an outage may leave no route whose probes would wake it.
    fn warn_of_outage(&mut self, since: Instant, step: &mut Step) {
        if step.has_reached(since + QUIET_OUTAGE) {
            self.notify(Notice::Outage);
            step.wake_at(step.now + REMINDER);
        }
    }

    fn notify(&mut self, notice: Notice) {
        self.link.push(SendAction::Notify(notice));
    }
}
