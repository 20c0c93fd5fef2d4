//! When a link takes several flows on each of its routes, and when it gives them up.

use std::time::Instant;

use super::assessment::Assessment;
use super::meters::Rates;
use super::trial::{SETTLING_TIME, Trial};
use super::{State, Steering, TrialKind};
use crate::RAILS;
use crate::link::SendMachine;
use crate::route::{Candidate, Route, are_on_same_routes, is_spread};

/// A link spreads again once it is below this share of the best rate around its last trial.
const SPREAD_SHARE: f64 = 0.9;
/// A link that is spread takes new flows below this share, since its flows may miss the free spines.
const RESPREAD_SHARE: f64 = 0.7;

/// Whether more flows on the link's routes have had the time to settle.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum FullTrial {
    NotMade,
    /// A brief trial has failed, so a full one follows unless the link finds a better route first.
    Due,
    Made,
}

impl SendMachine {
    pub(super) fn try_spreading(&mut self, now: Instant, baseline: Rates, is_brief: bool) {
        let steering = &mut self.steering;
        if !is_brief {
            steering.full_trial = FullTrial::Made;
        }
        steering.spread = steering
            .spread
            .take()
            .or_else(|| steering.context.permit_to_spread());
        steering.wants_new_flows = true;
        self.begin_trial(now, TrialKind::Spread, baseline, false);
        if let State::Trying(trial) = &mut self.steering.state
            && !is_brief
        {
            trial.settling_time = SETTLING_TIME;
        }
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

    /// Called when paths with several flows on a route cannot be opened. The route is not to blame.
    pub(in crate::link::send) fn give_up_spreading(&mut self, now: Instant) {
        let steering = &mut self.steering;
        (steering.spread, steering.wants_new_flows) = (None, false);
        (steering.spread_rate, steering.full_trial) = (Some(steering.rates.own), FullTrial::Made);
        (steering.spread_pause).start(now, steering.rates.own, |time| time);
        if matches!(&steering.state, State::Trying(it) if it.kind == TrialKind::Spread) {
            steering.state = State::Watching;
        }
    }

    pub(super) fn end_spreading(
        &mut self,
        now: Instant,
        trial: &Trial,
        has_paid: bool,
        rate: Option<f64>,
    ) {
        let steering = &mut self.steering;
        // The flows that a spread link had are gone, and one flow would be no better than new ones.
        if !has_paid && !is_spread(&trial.left) {
            steering.spread = None;
        }
        // Other links may have spread just then, and will take more from one flow than it had before.
        let kept_rate = rate.filter(|_| steering.spread.is_some());
        let best = trial.baseline.own.max(kept_rate.unwrap_or(0.0));
        steering.spread_rate = Some(best);
        if steering.full_trial != FullTrial::Made {
            steering.full_trial = if has_paid {
                FullTrial::NotMade
            } else {
                FullTrial::Due
            };
        }
        (steering.spread_pause).start(now, best, |time| time);
    }
}

impl Steering {
    /// Whether the link has yet to try more flows at about its present rate.
    pub(super) fn is_spreading_untried(&self, findings: &[Assessment]) -> bool {
        let share = match self.spread {
            Some(_) => RESPREAD_SHARE,
            None => SPREAD_SHARE,
        };
        let error = findings.iter().map(|it| it.error).fold(0.0, f64::max);
        (self.spread_rate).is_none_or(|best| self.rates.own * (1.0 + 2.0 * error) < share * best)
    }

    pub(super) fn may_spread(&self, now: Instant, findings: &[Assessment]) -> bool {
        findings.iter().any(|it| it.may_gain_by_spreading)
            && 2 * findings.len() <= RAILS
            && (self.is_spreading_untried(findings) || self.full_trial == FullTrial::Due)
            && self.spread_pause.is_over(now, self.rates.own)
            && (self.spread.is_some() || self.context.permit_to_spread().is_some())
    }

    /// Flows that have paid on one route might only take other ranks' shares on the next.
    pub(super) fn forget_spreading(&mut self) {
        (self.spread, self.spread_rate) = (None, None);
        self.full_trial = FullTrial::NotMade;
        self.spread_pause.reset();
    }

    pub(super) fn has_surplus_flows(&self, rails: &[Route]) -> bool {
        is_spread(rails) && self.spread.is_none()
    }
}
