//! Steering: a link leaves routes that are slow or lossy, and spreads over a fabric's spines.
//!
//! A window of samples that speaks against a route makes the link ask both hosts what else their
//! NICs carry. If the next window agrees, and nothing else explains it, the route is marked and the
//! link makes a [`Trial`]. Steering moves nothing itself. It changes what the link asks of its routes
//! or how many flows it wants, and an ordinary migration follows from that.

mod assessment;
mod check;
mod context;
mod link_window;
mod meters;
mod outcome;
mod pause;
mod remedies;
mod spreading;
mod trial;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::assessment::Condition;
use self::assessment::{Assessment, Expectation};
use self::check::Check;
use self::context::SpreadPermit;
pub use self::context::{SteeringContext, TRIAL_PERIOD};
use self::link_window::LinkWindows;
pub use self::meters::RouteReading;
use self::meters::{Meters, Rates};
use self::pause::Pause;
use self::spreading::FullTrial;
use self::trial::Trial;
pub use self::trial::TrialKind;
use super::search::Step;
use super::{Routes, SendAction, SendMachine};
use crate::handshake::Side;
use crate::info::Fabric;
use crate::link::{PathStatus, tick_interval};
use crate::message::{LinkMessage, NicCounts};
use crate::route::{NicSet, Route};
use crate::shared_meter::RouteActivity;

/// The first pause after other traffic has explained a link's rate.
const CHECK_PAUSE: Duration = Duration::from_secs(1);
/// The first pause after spreading has gained nothing. It is short, since the links that share the
/// spines have moved at the same time.
const SPREAD_PAUSE: Duration = Duration::from_millis(500);
const LEAVE_PAUSE: Duration = Duration::from_secs(10);

pub(super) struct Steering {
    context: Arc<SteeringContext>,
    meters: Meters,
    state: State,
    /// The number of the latest check. Answers repeat it, so that those to an earlier check are ignored.
    pub checks: u32,
    /// The link's rates in the last window.
    rates: Rates,
    /// See [`Expectation::of`].
    ceiling: f64,
    /// What `ceiling` becomes if the standby on trial does no better than the route that it replaces.
    next_ceiling: f64,
    /// Held while the link has, or is to have, several flows on each route.
    spread: Option<SpreadPermit>,
    /// The rate that the link had when it last tried that.
    spread_rate: Option<f64>,
    full_trial: FullTrial,
    link_windows: LinkWindows,
    /// The link needs new paths on the same routes.
    pub wants_new_flows: bool,
    /// When the link tries the routes that it avoids again.
    returns_at: Option<Instant>,
    /// The link's load when it last left a slow route. `None` if that route was lossy.
    slow_load: Option<f64>,
    /// The NICs of the standbys that were no better.
    tried: [NicSet; 2],
    last_reconnection: Option<Instant>,
    /// Set if the paths have just fallen silent again on a route that answers, to what they delivered
    /// in a second, with their silence counted in.
    failing_rate: Option<f64>,
    check_pause: Pause,
    spread_pause: Pause,
    leave_pause: Pause,
}

enum State {
    Watching,
    /// One window has spoken against the paths in use.
    Checking(Box<Check>),
    Trying(Box<Trial>),
    /// A trial has not paid, and the link is on its way back to these routes until then.
    Undoing(Vec<Route>, Instant),
}

impl Steering {
    pub fn new(context: Arc<SteeringContext>) -> Self {
        Self {
            context,
            meters: Meters::default(),
            state: State::Watching,
            checks: 0,
            rates: Default::default(),
            ceiling: f64::INFINITY,
            next_ceiling: f64::INFINITY,
            spread: None,
            spread_rate: None,
            full_trial: FullTrial::NotMade,
            link_windows: LinkWindows::default(),
            wants_new_flows: false,
            returns_at: None,
            slow_load: None,
            tried: Default::default(),
            last_reconnection: None,
            failing_rate: None,
            check_pause: Pause::new(CHECK_PAUSE),
            spread_pause: Pause::new(SPREAD_PAUSE),
            leave_pause: Pause::new(LEAVE_PAUSE),
        }
    }

    /// Whether a migration that no fault has caused is a trial, or undoes one.
    pub fn is_trying(&self) -> bool {
        self.wants_new_flows || matches!(self.state, State::Trying(_) | State::Undoing(..))
    }

    pub fn on_counts(&mut self, now: Instant, side: Side, counts: NicCounts) {
        if let State::Checking(check) = &mut self.state {
            check.on_counts(now, side, counts);
        }
    }

    fn expectation(&self, route: &Route, routes: &Routes) -> Option<Expectation> {
        let best_rate = self.context.best_rate(route.fabric);
        Some(Expectation::of(
            route,
            routes.infos?,
            best_rate,
            self.ceiling,
        ))
    }
}

impl SendMachine {
    /// What the link has measured on each of its routes.
    pub fn readings(&self) -> Vec<RouteReading> {
        self.steering.meters.readings()
    }

    /// What the last tick found on each route, unless that has been taken already.
    pub fn take_activity(&mut self) -> impl Iterator<Item = (Route, RouteActivity)> {
        let meters = self.steering.meters.routes.iter_mut();
        meters.filter_map(|meter| Some((meter.route, meter.uncollected.take()?)))
    }

    #[cfg(test)]
    pub(crate) fn is_trying(&self) -> bool {
        self.steering.is_trying()
    }

    #[cfg(test)]
    pub(crate) fn is_trying_to_return(&self) -> bool {
        matches!(&self.steering.state, State::Trying(it) if it.kind == TrialKind::Return)
            && !self.steering.wants_new_flows
    }

    /// Takes a tick's samples, and acts on what they show.
    pub(super) fn measure(&mut self, now: Instant, paths: &PathStatus, routes: &Routes) {
        // TCP to an address of this host passes through no NIC.
        let is_local = |route: &Route| {
            let mut own = routes
                .infos
                .iter()
                .flat_map(|it| it.0.route_ends(route.fabric));
            match route.fabric {
                Fabric::Local => true,
                Fabric::Ip => own.any(|(end, _)| end.ip == route.to.ip),
                Fabric::InfiniBand | Fabric::RoCE => false,
            }
        };
        if paths.flows.is_empty() || self.link.routes.first().is_none_or(is_local) {
            return;
        }
        let (samples, tick) = (
            (&paths.flows[..], self.awaits_grant()),
            tick_interval(self.link.config.path_timeout),
        );
        let steering = &mut self.steering;
        let trial = match &mut steering.state {
            State::Trying(trial) if trial.paused.is_some() => Some(trial),
            _ => None,
        };
        let meters = &mut steering.meters;
        let is_spreading = trial
            .as_ref()
            .is_some_and(|it| it.kind == TrialKind::Spread);
        if paths.joining_rail.is_some() && is_spreading {
            meters.warm_up_again();
        }
        let times = (tick, &routes.table.round_trips);
        let window = meters.observe(now, samples, times, &steering.context);
        if let Some(has_paid) = trial.and_then(|it| it.judge(&mut meters.since_activation)) {
            self.end_trial(now, has_paid);
            self.timeout = Some(now);
        } else if let Some(rates) = window {
            steering.rates = rates;
            self.assess(now, routes);
        } else if let State::Checking(check) = &mut steering.state
            && paths.flows.iter().any(|flow| flow.queued > 0)
            && check.ask_again(now)
        {
            self.link
                .send(LinkMessage::CountNics(self.link.epoch, steering.checks));
        }
        self.apply_link_window();
    }

    fn assess(&mut self, now: Instant, routes: &Routes) {
        let steering = &mut self.steering;
        let assess = |meter: &meters::RouteMeter| {
            let expected = steering.expectation(&meter.route, routes)?;
            Some(Assessment::of(meter, expected))
        };
        let Some(findings) = steering
            .meters
            .routes
            .iter()
            .map(assess)
            .collect::<Option<Vec<_>>>()
        else {
            return;
        };
        let mut is_news = false;
        for (meter, finding) in steering.meters.routes.iter_mut().zip(&findings) {
            if finding.condition == Condition::Sound {
                meter.condition = Condition::Sound;
            }
            is_news |= finding.condition != meter.condition;
            if meter.last.is_precise() {
                steering.ceiling = steering.ceiling.max(meter.load());
            }
        }
        steering.link_windows.resize(&findings, steering.rates.own);
        let is_due = is_news || self.remedy(now, &findings).is_some();
        let steering = &mut self.steering;
        match &mut steering.state {
            State::Watching if is_due && steering.check_pause.is_over(now, steering.rates.own) => {
                steering.checks = steering.checks.wrapping_add(1);
                steering.state =
                    State::Checking(Box::new(Check::new(now, self.link.distance, findings)));
            }
            State::Checking(check) if check.findings.is_some() => return,
            State::Checking(check) if is_due => {
                check.end_window(now, findings);
                self.timeout = Some(now);
            }
            State::Checking(_) => return steering.state = State::Watching,
            _ => return,
        }
        self.link.push(SendAction::CountNics(self.link.epoch));
        self.link
            .send(LinkMessage::CountNics(self.link.epoch, steering.checks));
    }

    /// Runs the steering's timers.
    pub(super) fn steer(&mut self, step: &mut Step) {
        if let Some(rate) = self.steering.failing_rate.take() {
            self.leave_failing_route(rate, step);
        }
        let steering = &mut self.steering;
        match &mut steering.state {
            State::Checking(check) => {
                let is_ready = check.deadline().is_some_and(|it| step.has_reached(it));
                if let Some((mut findings, _)) = check.findings.take_if(|_| is_ready) {
                    for (finding, earlier) in findings.iter_mut().zip(&check.earlier) {
                        let rail = self.link.routes.iter().position(|it| *it == finding.route);
                        finding.allow_for(&check.traffic(rail.unwrap_or(0)), earlier);
                    }
                    steering.state = State::Watching;
                    self.conclude(&findings, step);
                }
            }
            State::Trying(_) => self.limit_trial(step),
            State::Undoing(_, until) if step.has_reached(*until) => {
                steering.state = State::Watching
            }
            State::Undoing(left, _) => {
                let left = left.clone();
                self.break_tie(&left, step);
            }
            State::Watching => {}
        }
        let steering = &mut self.steering;
        let is_free = matches!(steering.state, State::Watching | State::Checking(_));
        let is_due = |time: &mut Instant| is_free && step.has_reached(*time);
        if steering.returns_at.take_if(is_due).is_some() {
            self.try_returning(step);
        }
        match &self.steering.state {
            State::Trying(trial) => {
                // A trial whose paths are still being opened outlives its deadline.
                if let Some(deadline) = trial.deadline.filter(|it| step.now < *it) {
                    step.wake_at(deadline);
                }
            }
            State::Undoing(_, until) => step.wake_at(*until),
            State::Watching | State::Checking(_) => {}
        }
    }

    /// Marks the routes by what a check has found, and tries what may help.
    fn conclude(&mut self, findings: &[Assessment], step: &Step) {
        let steering = &mut self.steering;
        for (meter, finding) in steering.meters.routes.iter_mut().zip(findings) {
            meter.condition = finding.condition;
        }
        if let Some(remedy) = self.remedy(step.now, findings) {
            self.steering.check_pause.reset();
            self.try_remedy(remedy, findings, step);
        } else if findings.iter().all(|it| it.condition == Condition::Sound) {
            let steering = &mut self.steering;
            (steering.check_pause).start(step.now, steering.rates.own, |time| time);
        }
    }
}
