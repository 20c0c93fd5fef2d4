//! What a link tries against a route that is slow or lossy.

use std::time::Instant;

use super::assessment::Assessment;
use super::meters::Rates;
use super::trial::{MEASURING_TIME, Trial, moving_time};
use super::{Condition, State, TrialKind};
use crate::link::send::search::Step;
use crate::link::{Notice, SendAction, SendMachine};
use crate::route::{NicSet, Route};
use crate::route_table::RouteConstraints;

#[derive(Clone, Copy)]
pub(super) enum Remedy {
    Leave,
    /// The trial is brief if a standby is to be tried next.
    Spread {
        is_brief: bool,
    },
}

impl SendMachine {
    /// What to try now against these findings. More flows come first, since they take no other
    /// rank's NIC, but they would only hide a route's losses.
    pub(super) fn remedy(&self, now: Instant, findings: &[Assessment]) -> Option<Remedy> {
        let (steering, rate) = (&self.steering, self.steering.rates.own);
        let bad = || bad_routes(findings);
        let may_leave = bad().next().is_some() && steering.leave_pause.is_over(now, rate);

        let may_spread = steering.may_spread(now, findings);
        let is_lossy = bad().any(|it| it.condition == Condition::Lossy);
        let remedy = match (may_leave, may_spread) {
            (true, true) if is_lossy || !steering.is_spreading_untried(findings) => Remedy::Leave,
            (is_brief, true) => Remedy::Spread { is_brief },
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
        if let Remedy::Spread { is_brief } = remedy {
            return self.try_spreading(step.now, baseline, is_brief);
        }
        let Some(worst) = bad_routes(findings).max_by_key(|it| it.condition) else {
            return;
        };
        // Another rank may be trying this NIC just now, and its own would then seem the better one.
        let foreign_load: f64 = bad_routes(findings).map(|it| it.foreign_load).sum();
        let baseline = Rates {
            // The windows that make a route seem slow are those whose errors have lowered its load.
            load: baseline.load * (1.0 + worst.error) + foreign_load,
            ..baseline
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
        let stay = steering
            .meters
            .since_activation
            .rates(|tally| match tally.is_precise() {
                true => tally.rate(),
                false => tally.least_rate(),
            });
        // A standby that was never busy would set a goal that no route can be shown to reach.
        let routes = steering.meters.routes.iter();
        let expectations = routes.filter_map(|it| steering.expectation(&it.route, step.routes));
        let most: f64 = expectations.map(|it| it.rate).sum();
        let is_about_loss = steering.slow_load.is_none();
        let baseline = Rates {
            load: stay.load.min(most),
            ..stay
        };
        self.begin_trial(step.now, TrialKind::Return, baseline, is_about_loss);
        self.constrain(self.avoiding(Default::default()));
    }

    pub(super) fn begin_trial(
        &mut self,
        now: Instant,
        kind: TrialKind,
        baseline: Rates,
        is_about_loss: bool,
    ) {
        // Spreading needs no search that might fail, and its handshakes wait behind the link's traffic.
        let time = match kind {
            TrialKind::Spread => MEASURING_TIME,
            _ => moving_time(self.link.distance),
        };
        self.steering.state = State::Trying(Box::new(Trial {
            kind,
            left: self.link.routes.clone(),
            avoided: self.constraints().avoided,
            baseline,
            is_about_loss,
            slow_load: self.steering.slow_load.unwrap_or(0.0),
            adds_routes: false,
            settling_time: 0.0,
            began: now,
            deadline: Some(now + time),
            paused: None,
        }));
    }

    /// Leaves a route whose paths keep falling silent. An adapter shows its losses in no other way.
    pub(super) fn leave_failing_route(&mut self, rate: f64, step: &Step) {
        let steering = &mut self.steering;
        let [meter] = &mut steering.meters.routes[..] else {
            return;
        };
        (meter.condition, meter.renewed) = (Condition::Lossy, Some(step.now));
        let route = meter.route;
        if steering.leave_pause.is_over(step.now, f64::INFINITY) && self.makes_trials() {
            let baseline = Rates {
                own: rate,
                load: rate,
            };
            let cause = "it kept falling silent".into();
            self.try_leaving(&[route], cause, (baseline, true), step);
        }
    }

    pub(super) fn pause_leaving(&mut self, now: Instant) {
        let steering = &mut self.steering;
        let align = |time| steering.context.trial_time(time);
        steering.leave_pause.start(now, steering.rates.own, align);
    }

    pub(super) fn avoiding(&self, avoided: [NicSet; 2]) -> RouteConstraints {
        RouteConstraints {
            avoided,
            ..*self.constraints()
        }
    }
}

/// The findings on the routes that the link would be better off without.
fn bad_routes(findings: &[Assessment]) -> impl Iterator<Item = &Assessment> {
    let are_all_bad = findings.iter().all(|it| it.condition != Condition::Sound);
    let is_bad =
        move |it: &&Assessment| are_all_bad || it.condition != Condition::Sound && it.is_useless();
    findings.iter().filter(is_bad)
}

pub(super) fn nics_of(routes: &[Route]) -> [NicSet; 2] {
    let from = routes.iter().filter_map(|route| route.from.nic);
    let to = routes.iter().filter_map(|route| route.to.nic);
    [from.collect(), to.collect()]
}

pub(super) fn union(a: [NicSet; 2], b: [NicSet; 2]) -> [NicSet; 2] {
    [a[0].union(b[0]), a[1].union(b[1])]
}
