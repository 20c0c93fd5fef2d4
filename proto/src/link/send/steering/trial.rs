//! A trial: a migration that is kept only if the link then does better.

use std::time::{Duration, Instant};

use super::meters::{Rates, Tallies};
use crate::meter::Tally;
use crate::route::round_trips::MIGRATION;
use crate::route::{NicSet, Route};

/// How long the migration of a trial may take to come about on a LAN.
const MOVING_TIME: Duration = Duration::from_secs(3);
/// A trial is undone if the link has sent too little to show a gain by then.
pub(super) const MEASURING_TIME: Duration = Duration::from_secs(60);
/// A standby is usually another rank's NIC, so it has to be this many times as fast.
const LEAVING_GAIN: f64 = 1.4;
/// A standby that loses no packets is worth this share of a lossy route's rate.
const CLEAN_SHARE: f64 = 0.85;
/// NCCL's own choice is worth this share of a standby's rate. Times [`LEAVING_GAIN`] it exceeds 1, so
/// that a link does not return to a route only to leave it again.
const RETURNING_SHARE: f64 = 0.9;
/// A route that has gained [`REPAIRED_GAIN`] since it was left is worth this share, since other ranks may
/// take the rest of its NIC.
const REPAIRED_SHARE: f64 = 0.25;
const REPAIRED_GAIN: f64 = 2.0;
/// A trial ends early if it is sure to stay below this share of the rate before it.
const HOPELESS_SHARE: f64 = 0.6;
/// More flows or rails have to be this many times as fast.
const WIDENING_GAIN: f64 = 1.15;
/// Less will do for more flows on a link that is always busy, since its rate has no sampling error.
const EXACT_SPREADING_GAIN: f64 = 1.1;
/// New flows get this many busy seconds to show a gain. The links that share the spines often spread
/// at the same time, and each has to find the flows that drain.
pub(super) const SETTLING_TIME: f64 = 1.4;
/// A trial goes on while its rate is within this many standard errors of the goal, until the error is
/// as small as [`FINAL_ERROR`].
const CLEAR_ERRORS: f64 = 1.5;
const FINAL_ERROR: f64 = 0.06;
/// How long paths have to carry traffic before they are kept, in seconds.
const EVIDENCE: f64 = 0.35;
/// Losses are rare events, so their absence takes longer to show.
const EVIDENCE_OF_NO_LOSS: f64 = 1.5;

/// What a trial changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TrialKind {
    /// The link leaves a route, for that reason.
    Leave(String),
    /// The link returns to the routes that it has avoided.
    Return,
    /// The link takes more flows on its routes, or new ones.
    Spread,
}

pub(super) struct Trial {
    pub kind: TrialKind,
    /// The rails before the trial, and the NICs that the link then avoided.
    pub left: Vec<Route>,
    pub avoided: [NicSet; 2],
    /// The link's rates before the trial.
    pub baseline: Rates,
    /// The route that is left, or that is returned to, has been lossy.
    pub is_about_loss: bool,
    /// The load that the routes which are returned to had when they were left as slow, or else zero.
    pub slow_load: f64,
    /// The link has more routes than before.
    pub adds_routes: bool,
    pub began: Instant,
    /// For this many more busy seconds, a measurement that shows no gain is repeated.
    pub settling_time: f64,
    /// When the trial is called off.
    pub deadline: Option<Instant>,
    /// How long traffic paused for the migration, once that has been made.
    pub paused: Option<Duration>,
}

/// How long the migration of a trial may take at that distance.
pub(super) fn moving_time(distance: Duration) -> Duration {
    MOVING_TIME + MIGRATION * distance
}

impl Trial {
    /// Whether the trial has paid, once that is known. Starts the tallies anew if the paths get
    /// another chance.
    pub fn judge(&mut self, tallies: &mut Tallies) -> Option<bool> {
        let has_paid = self.verdict(tallies)?;
        self.settling_time -= tallies.own.busy;
        if !has_paid && self.settling_time > 0.0 {
            *tallies = Tallies::default();
            return None;
        }
        Some(has_paid)
    }

    /// Whether the standby has carried about what the route that was left did.
    pub fn finds_an_equal(&self, Tallies { load, .. }: &Tallies) -> bool {
        let shares = 0.5..LEAVING_GAIN;
        self.paused.is_some() && shares.contains(&(load.rate() / self.baseline.load))
    }

    /// Whether the routes that are returned to have lost the fault for which they were left.
    pub fn finds_repair(&self, Tallies { load, .. }: &Tallies) -> bool {
        !load.losses.is_high() && load.rate() >= REPAIRED_GAIN * self.slow_load
    }

    /// Whether the tallies show a gain, once they are clear. The bounds on a rate end a clear case
    /// early, and decide for paths that are too fast to be found busy.
    fn verdict(&self, tallies: &Tallies) -> Option<bool> {
        let Tallies { own, load } = tallies;
        let factors = self.factors(own);
        let reaches = |tally: &Tally, baseline: f64, factor: f64| {
            let goal = factor * baseline;
            if tally.is_complete() {
                let error = tally.relative_error();
                let is_clear = (tally.rate() - goal).abs() >= CLEAR_ERRORS * error * tally.rate();
                return (is_clear || error <= FINAL_ERROR).then_some(tally.rate() >= goal);
            }
            let is_far_worse = tally.most_rate() < factor.min(HOPELESS_SHARE) * baseline;
            (is_far_worse || tally.least_rate() >= goal).then_some(!is_far_worse)
        };
        let evidence = match self.is_about_loss {
            true => EVIDENCE_OF_NO_LOSS,
            false => EVIDENCE,
        };
        match [
            reaches(own, self.baseline.own, factors.own),
            reaches(load, self.baseline.load, factors.load),
        ] {
            [Some(false), _] | [_, Some(false)] => Some(false),
            [Some(true), Some(true)] if own.bytes > 0.0 && own.active >= evidence => Some(true),
            _ => None,
        }
    }

    /// What the rates before the trial have to be multiplied by. A link gains rate whenever it gets away
    /// from the links that share its NIC, so only the load shows that one rail is better than another.
    fn factors(&self, tally: &Tally) -> Rates {
        let is_lossy = tally.losses.is_high();
        let (own, load) = match self.kind {
            TrialKind::Spread if tally.error() == 0.0 => {
                (EXACT_SPREADING_GAIN, EXACT_SPREADING_GAIN)
            }
            TrialKind::Spread => (WIDENING_GAIN, WIDENING_GAIN),
            TrialKind::Return if self.is_about_loss && is_lossy => (WIDENING_GAIN, LEAVING_GAIN),
            TrialKind::Return if self.adds_routes => (0.0, WIDENING_GAIN),
            TrialKind::Return => {
                let repaired = REPAIRED_GAIN * self.slow_load / self.baseline.load;
                (0.0, REPAIRED_SHARE.max(repaired).min(RETURNING_SHARE))
            }
            TrialKind::Leave(_) if self.is_about_loss && !is_lossy => (CLEAN_SHARE, CLEAN_SHARE),
            // A link that leaves after its siblings has had their shares of the slow rail.
            TrialKind::Leave(_) => (1.0, LEAVING_GAIN),
        };
        Rates { own, load }
    }
}
