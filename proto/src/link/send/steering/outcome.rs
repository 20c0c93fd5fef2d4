//! What follows from a migration, and from the end of a trial.

use std::time::{Duration, Instant};

use super::remedies::{nics_of, union};
use super::trial::{MEASURING_TIME, moving_time};
use super::{State, TrialKind};
use crate::link::send::search::Step;
use crate::link::{Notice, SendAction, SendMachine};
use crate::message::{LinkMessage, Reason};
use crate::route::{NicSet, Route, are_on_same_routes, distinct};

/// The least time on a standby before the link tries to return.
const MIN_STAY: Duration = Duration::from_secs(5);
/// Paths that fall silent twice within this time are lossy, even though their route answers probes.
const RECONNECTION_MEMORY: Duration = Duration::from_secs(15);

impl SendMachine {
    /// Follows a migration from `left`. `was_silent` is `None` unless a fault has caused it.
    pub(in crate::link::send) fn on_migration(
        &mut self,
        now: Instant,
        left: &[Route],
        reason: Reason,
        was_silent: Option<bool>,
        paused: Duration,
    ) {
        let (steering, rails) = (&mut self.steering, &self.link.routes);
        let stays = are_on_same_routes(rails, left);
        let throughput = steering.meters.throughput(now);
        steering.meters.activate(now, rails);
        if !stays && reason != Reason::Trial {
            steering.forget_spreading();
        }
        steering.wants_new_flows = steering.has_surplus_flows(rails);
        if !stays {
            steering.check_pause.reset();
            steering.last_reconnection = None;
        }
        match (&mut steering.state, was_silent) {
            // A failback may have been under way when the trial began.
            (State::Trying(trial), None)
                if reason == Reason::Trial && stays == (trial.kind == TrialKind::Spread) =>
            {
                trial.paused = Some(paused);
                trial.adds_routes = distinct(rails).len() > distinct(&trial.left).len();
                // A link that has nothing to send had best wait where NCCL put it.
                trial.deadline = (trial.kind != TrialKind::Return).then(|| now + MEASURING_TIME);
            }
            (State::Trying(trial), Some(_)) if trial.paused.is_some() => self.end_trial(now, false),
            (State::Trying(trial), Some(_)) if stays && trial.kind != TrialKind::Spread => {}
            (State::Trying(_), _) => self.call_off_trial(now),
            (_, Some(true)) if stays => {
                steering.state = State::Watching;
                let last = steering.last_reconnection.replace(now);
                let keeps_failing = last.is_some_and(|it| now < it + RECONNECTION_MEMORY);
                steering.failing_rate = keeps_failing.then_some(throughput);
            }
            _ => steering.state = State::Watching,
        }
        self.apply_link_window();
    }

    /// Ends a trial that is overdue. One whose paths are being opened may take longer, as a
    /// registration does, unless the link needs a failover meanwhile.
    pub(super) fn limit_trial(&mut self, step: &mut Step) {
        let State::Trying(trial) = &self.steering.state else {
            return;
        };
        if trial.paused.is_none() && self.initiator.is_moving_on_trial() {
            if !self.has_sound_paths(step)
                && step.has_reached(trial.began + moving_time(self.link.distance))
            {
                self.end_trial(step.now, false);
            }
        } else if trial.deadline.is_some_and(|it| step.has_reached(it)) {
            self.call_off_trial(step.now);
        }
    }

    /// Makes the link avoid the standby of a failed trial, if that ranks no lower than the standby
    /// which it has `left`. Nothing else would take it back there.
    pub(super) fn break_tie(&mut self, left: &[Route], step: &Step) {
        let table = &step.routes.table;
        let cost = |routes| table.cost(self.constraints(), routes);
        let tried = Vec::from_iter(
            self.link
                .routes
                .iter()
                .filter(|it| !left.contains(it))
                .copied(),
        );
        let works = |route| table.entry(route).is_some_and(|it| it.record.works());
        if !tried.is_empty() && left.iter().all(works) && cost(&self.link.routes) <= cost(left) {
            let [[from, to], kept] = [nics_of(&tried), nics_of(left)];
            let added = [from.without(kept[0]), to.without(kept[1])];
            let avoided = union(self.constraints().avoided, added);
            if avoided != self.constraints().avoided {
                self.constrain(self.avoiding(avoided));
                self.plan_return(step.now);
            }
        }
    }

    fn plan_return(&mut self, now: Instant) {
        if self.constraints().avoided != [NicSet::default(); 2] {
            let steering = &mut self.steering;
            (steering.returns_at).get_or_insert(steering.context.trial_time(now + MIN_STAY));
        }
    }

    /// Ends a trial that has come to no verdict.
    fn call_off_trial(&mut self, now: Instant) {
        match &self.steering.state {
            // The routes do not work at present, and an ordinary failback will find their repair.
            State::Trying(trial) if trial.kind == TrialKind::Return => {
                self.steering.state = State::Watching;
            }
            _ => self.end_trial(now, false),
        }
    }

    pub(super) fn end_trial(&mut self, now: Instant, has_paid: bool) {
        let steering = &mut self.steering;
        let State::Trying(trial) = std::mem::replace(&mut steering.state, State::Watching) else {
            return;
        };
        let tally = &steering.meters.since_activation.own;
        let rate = trial.paused.and(tally.reading()).map(|it| it.rate);
        let next_ceiling = std::mem::replace(&mut steering.next_ceiling, f64::INFINITY);
        match (&trial.kind, has_paid) {
            (TrialKind::Spread, _) => self.end_spreading(now, &trial, has_paid, rate),
            (TrialKind::Leave(_), true) => {
                steering.slow_load = (!trial.is_about_loss).then_some(trial.baseline.load);
                steering.tried = Default::default();
            }
            (TrialKind::Leave(_), false) => {
                if trial.paused.is_some() {
                    steering.tried = union(steering.tried, nics_of(&self.link.routes));
                }
                // A standby that does as well shows that too much may have been expected.
                if trial.finds_an_equal(&steering.meters.since_activation) {
                    steering.ceiling = steering.ceiling.min(next_ceiling);
                }
                self.pause_leaving(now);
            }
            (TrialKind::Return, true) if trial.finds_repair(&steering.meters.since_activation) => {
                steering.leave_pause.reset();
            }
            // The standby has become as bad as this route, and the link must not alternate between them.
            (TrialKind::Return, true) => self.pause_leaving(now),
            (TrialKind::Return, false) => {}
        }
        if has_paid && trial.kind != TrialKind::Spread {
            self.steering.forget_spreading();
        }
        self.steering.wants_new_flows = self.steering.has_surplus_flows(&self.link.routes);
        if !has_paid && trial.kind != TrialKind::Spread {
            self.constrain(self.avoiding(trial.avoided));
            self.steering.state =
                State::Undoing(trial.left.clone(), now + moving_time(self.link.distance));
        }
        self.plan_return(now);
        let Some(paused) = trial.paused else {
            return;
        };
        let kept = match &trial.kind {
            TrialKind::Leave(_) if has_paid => Some(Reason::Failover),
            TrialKind::Return if has_paid => Some(Reason::Failback),
            _ => None,
        };
        if let Some(reason) = kept {
            self.link.send(LinkMessage::TrialKept(reason));
        }
        self.link.push(SendAction::Notify(Notice::TrialEnded {
            kind: trial.kind,
            left: trial.left,
            has_paid,
            rates: (trial.baseline.own, rate),
            paused,
        }));
    }
}
