//! What a link tries against a route that is slow or lossy, and what follows from the outcome.

use std::time::{Duration, Instant};

use super::assessment::Assessment;
use super::meters::Rates;
use super::trial::Trial;
use super::{Condition, State, Steering, TrialKind};
use crate::RAILS;
use crate::link::send::search::Step;
use crate::link::{Notice, SendAction, SendMachine};
use crate::message::{LinkMessage, Reason};
use crate::meter::Tally;
use crate::route::{Candidate, NicSet, Route, are_on_same_routes, distinct, is_spread};
use crate::route_table::RouteConstraints;

/// How long the migration of a trial may take to come about.
const MOVING_TIME: Duration = Duration::from_secs(3);
/// A trial is undone if the link has sent too little to show a gain by then.
const MEASURING_TIME: Duration = Duration::from_secs(60);
/// The least time on a standby before the link tries to return.
const MIN_STAY: Duration = Duration::from_secs(5);
/// Paths that fall silent twice within this time are lossy, even though their route answers probes.
const RECONNECTION_MEMORY: Duration = Duration::from_secs(15);
/// A link spreads again once it is below this share of the best rate around its last trial.
const SPREAD_SHARE: f64 = 0.85;
/// A link that is spread takes new flows below this share, since its flows may miss the free spines.
const RESPREAD_SHARE: f64 = 0.7;
/// The streams of a spread link have this many seconds of traffic in flight, beyond two round trips.
const QUEUE_TIME: f64 = 0.01;
const MIN_LINK_WINDOW: u64 = 512 << 10;

#[derive(Clone, Copy)]
pub(super) enum Remedy {
    Leave,
    Spread,
}

impl SendMachine {
    /// What to try now against these findings. More flows come first, since they take no other
    /// rank's NIC, but they would only hide a route's losses.
    pub(super) fn remedy(&self, now: Instant, findings: &[Assessment]) -> Option<Remedy> {
        let (steering, rate) = (&self.steering, self.steering.rates.own);
        let bad = || bad_routes(findings);
        let may_leave = bad().next().is_some() && steering.leave_pause.is_over(now, rate);

        let share = match steering.spread {
            Some(_) => RESPREAD_SHARE,
            None => SPREAD_SHARE,
        };
        let may_spread = findings.iter().any(|it| it.may_gain_by_spreading)
            && 2 * findings.len() <= RAILS
            && steering.spread_rate.is_none_or(|best| rate < share * best)
            && steering.spread_pause.is_over(now, rate)
            && (steering.spread.is_some() || steering.context.permit_to_spread().is_some());
        let is_lossy = bad().any(|it| it.condition == Condition::Lossy);
        let remedy = match (may_leave, may_spread) {
            (true, true) if is_lossy => Remedy::Leave,
            (_, true) => Remedy::Spread,
            (true, false) => Remedy::Leave,
            (false, false) => return None,
        };
        self.makes_trials().then_some(remedy)
    }

    /// A link that never leaves a silent path could not undo a trial that ended on one. A link on its
    /// fallback waits for RDMA instead.
    fn makes_trials(&self) -> bool {
        let link = &self.link;
        self.steering.context.makes_trials
            && link.config.leaves_silent_paths
            && !link.is_fallback(&link.routes)
    }

    pub(super) fn try_remedy(&mut self, remedy: Remedy, findings: &[Assessment], step: &Step) {
        let baseline = self.steering.rates;
        let worst = bad_routes(findings).max_by_key(|it| it.condition);
        let (Remedy::Leave, Some(worst)) = (remedy, worst) else {
            return self.try_spreading(step.now, baseline);
        };
        let routes: Vec<_> = bad_routes(findings).map(|it| it.route).collect();
        // Many flows overflow the queues that they share, so a spread link leaves only for more speed.
        let is_lossy = worst.condition == Condition::Lossy && self.steering.spread.is_none();
        // A NIC's speed alone may overstate what a sound network delivers, so it causes no warning.
        let is_certain = is_lossy || worst.expected.is_measured;
        if self.try_leaving(&routes, worst.describe(), (baseline, is_lossy), step) {
            self.steering.next_ceiling = (worst.expected.rate + worst.load) / 2.0;
        } else if is_certain {
            self.link
                .push(SendAction::Notify(Notice::NoBetterRoute(worst.describe())));
        }
    }

    fn try_spreading(&mut self, now: Instant, baseline: Rates) {
        let steering = &mut self.steering;
        steering.spread = steering
            .spread
            .take()
            .or_else(|| steering.context.permit_to_spread());
        steering.wants_new_flows = true;
        self.begin_trial(now, TrialKind::Spread, baseline, false);
    }

    /// Returns false if there is no standby to try.
    fn try_leaving(
        &mut self,
        routes: &[Route],
        cause: String,
        (baseline, is_lossy): (Rates, bool),
        step: &Step,
    ) -> bool {
        let usual = union(self.constraints().avoided, nics_of(routes));
        let has_standby = |avoided: &[NicSet; 2]| {
            let constraints = self.avoiding(*avoided);
            (step.routes.table).may_have_better(&constraints, &self.link.routes, step.now)
        };
        // The standbys that were no better get another turn only after all the others.
        let choices = [union(usual, self.steering.tried), usual];
        let Some(avoided) = choices.into_iter().find(has_standby) else {
            self.pause_leaving(step.now);
            return false;
        };
        if avoided == usual {
            self.steering.tried = Default::default();
        }
        self.begin_trial(step.now, TrialKind::Leave(cause), baseline, is_lossy);
        self.constrain(self.avoiding(avoided));
        true
    }

    pub(super) fn try_returning(&mut self, step: &Step) {
        let steering = &self.steering;
        let stay = &steering.meters.since_activation;
        let rate = |tally: &Tally| match tally.is_precise() {
            true => tally.rate(),
            false => tally.least_rate(),
        };
        // A standby that was never busy would set a goal that no route can be shown to reach.
        let routes = steering.meters.routes.iter();
        let expectations = routes.filter_map(|it| steering.expectation(&it.route, step.routes));
        let most: f64 = expectations.map(|it| it.rate).sum();
        let is_about_loss = steering.slow_load.is_none();
        let (own, load) = (rate(&stay.own), rate(&stay.load).min(most));
        self.begin_trial(
            step.now,
            TrialKind::Return,
            Rates { own, load },
            is_about_loss,
        );
        self.constrain(self.avoiding(Default::default()));
    }

    fn begin_trial(&mut self, now: Instant, kind: TrialKind, baseline: Rates, is_about_loss: bool) {
        // Spreading needs no search that might fail, and its handshakes wait behind the link's traffic.
        let time = match kind {
            TrialKind::Spread => MEASURING_TIME,
            _ => MOVING_TIME,
        };
        self.steering.state = State::Trying(Box::new(Trial {
            kind,
            left: self.link.routes.clone(),
            avoided: self.constraints().avoided,
            baseline,
            is_about_loss,
            slow_load: self.steering.slow_load.unwrap_or(0.0),
            adds_routes: false,
            deadline: Some(now + time),
            paused: None,
        }));
    }

    /// Gives each of `rails` several flows, if the link is spread and stays on these routes. A trial
    /// takes the flows along, or it would compare one flow with several.
    pub(in crate::link::send) fn with_flows(&self, rails: Vec<Candidate>) -> Vec<Candidate> {
        let routes: Vec<_> = rails.iter().map(|rail| rail.route).collect();
        let stays = are_on_same_routes(&routes, &self.link.routes);
        match self.steering.spread {
            Some(_) if stays || self.steering.is_trying() => rails.repeat(RAILS / rails.len()),
            _ => rails,
        }
    }

    /// Sizes the window that the streams of a spread link share. Each with a congestion window of its
    /// own, they would overflow the queues and starve the links that have one flow.
    pub(super) fn size_link_window(&mut self, findings: &[Assessment]) {
        let steering = &mut self.steering;
        let in_flight = |it: &Assessment| it.expected.rate * (QUEUE_TIME + 2.0 * it.round_trip);
        let bytes: f64 = findings.iter().map(in_flight).sum();
        steering.link_window = MIN_LINK_WINDOW.max(bytes as u64);
        if is_spread(&self.link.routes) && self.link.is_on_streams() {
            self.sender.set_link_window(steering.link_window);
        }
    }

    /// Called when paths with several flows on a route cannot be opened. The route is not to blame.
    pub(in crate::link::send) fn give_up_spreading(&mut self, now: Instant) {
        let steering = &mut self.steering;
        (steering.spread, steering.wants_new_flows) = (None, false);
        steering.spread_rate = Some(steering.rates.own);
        (steering.spread_pause).start(now, steering.rates.own, |time| time);
        if matches!(&steering.state, State::Trying(it) if it.kind == TrialKind::Spread) {
            steering.state = State::Watching;
        }
    }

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
        steering.meters.activate(now, rails);
        if is_spread(rails) && self.link.is_on_streams() {
            self.sender.set_link_window(steering.link_window);
        }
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
                steering.keeps_failing = last.is_some_and(|it| now < it + RECONNECTION_MEMORY);
            }
            _ => steering.state = State::Watching,
        }
    }

    /// Leaves a route whose paths keep falling silent. An adapter shows its losses in no other way.
    pub(super) fn leave_failing_route(&mut self, step: &Step) {
        let steering = &mut self.steering;
        let [meter] = &mut steering.meters.routes[..] else {
            return;
        };
        (meter.condition, meter.renewed) = (Condition::Lossy, Some(step.now));
        let route = meter.route;
        if steering.leave_pause.is_over(step.now, f64::INFINITY) && self.makes_trials() {
            self.try_leaving(
                &[route],
                "it kept falling silent".into(),
                (Rates::default(), true),
                step,
            );
        }
    }

    /// Ends a trial that has come to no verdict.
    pub(super) fn call_off_trial(&mut self, now: Instant) {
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
                steering.leave_pause.reset();
            }
            (TrialKind::Leave(_), false) => {
                if trial.paused.is_some() {
                    steering.tried = union(steering.tried, nics_of(&self.link.routes));
                }
                // A standby that does as well shows that too much may have been expected.
                if rate.is_some_and(|rate| rate > trial.baseline.own / 2.0) {
                    steering.ceiling = steering.ceiling.min(next_ceiling);
                }
                self.pause_leaving(now);
            }
            (TrialKind::Return, _) => {}
        }
        if has_paid && trial.kind != TrialKind::Spread {
            self.steering.forget_spreading();
        }
        self.steering.wants_new_flows = self.steering.has_surplus_flows(&self.link.routes);
        if !has_paid && trial.kind != TrialKind::Spread {
            self.constrain(self.avoiding(trial.avoided));
            self.steering.state = State::Undoing(now + MOVING_TIME);
        }
        if self.constraints().avoided != [NicSet::default(); 2] {
            let steering = &mut self.steering;
            (steering.returns_at).get_or_insert(steering.context.trial_time(now + MIN_STAY));
        }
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

    fn end_spreading(&mut self, now: Instant, trial: &Trial, has_paid: bool, rate: Option<f64>) {
        let steering = &mut self.steering;

        // The flows that a spread link had are gone, and one flow would be no better than new ones.
        if !has_paid && !is_spread(&trial.left) {
            steering.spread = None;
        }
        // Other links may have spread just then, and will take more from one flow than it had before.
        let kept_rate = rate.filter(|_| steering.spread.is_some());
        let best = trial.baseline.own.max(kept_rate.unwrap_or(0.0));
        steering.spread_rate = Some(best);
        (steering.spread_pause).start(now, best, |time| time);
    }

    fn pause_leaving(&mut self, now: Instant) {
        let steering = &mut self.steering;
        let align = |time| steering.context.trial_time(time);
        steering.leave_pause.start(now, steering.rates.own, align);
    }

    fn avoiding(&self, avoided: [NicSet; 2]) -> RouteConstraints {
        RouteConstraints {
            avoided,
            ..*self.constraints()
        }
    }
}

impl Steering {
    /// Flows that have paid on one route might only take other ranks' shares on the next.
    fn forget_spreading(&mut self) {
        (self.spread, self.spread_rate) = (None, None);
        self.spread_pause.reset();
    }

    fn has_surplus_flows(&self, rails: &[Route]) -> bool {
        is_spread(rails) && self.spread.is_none()
    }
}

/// The findings on the routes that the link would be better off without.
fn bad_routes(findings: &[Assessment]) -> impl Iterator<Item = &Assessment> {
    let are_all_bad = findings.iter().all(|it| it.condition != Condition::Sound);
    let is_bad =
        move |it: &&Assessment| are_all_bad || it.condition != Condition::Sound && it.is_useless();
    findings.iter().filter(is_bad)
}

fn nics_of(routes: &[Route]) -> [NicSet; 2] {
    let from = routes.iter().filter_map(|route| route.from.nic);
    let to = routes.iter().filter_map(|route| route.to.nic);
    [from.collect(), to.collect()]
}

fn union(a: [NicSet; 2], b: [NicSet; 2]) -> [NicSet; 2] {
    [a[0].union(b[0]), a[1].union(b[1])]
}
