//! Path validation: tells a path that is slow from one that is dead, and from a dead route.

use std::time::{Duration, Instant};

use super::search::{Outcome, Step};
use super::{SendAction, SendMachine};
use crate::link::Link;
use crate::link::stall::PathStall;
use crate::route::Route;
use crate::route::round_trips::{ANSWER, HANDSHAKE};
use crate::route_table::RouteQuery;

/// A stream has recovered from one lost packet by then, so a route that answers is given this long.
const MIN_STREAM_SILENCE: Duration = Duration::from_millis(300);
const MIN_RECHECK_LIMIT: Duration = Duration::from_secs(4);

/// The examination of one stall of the paths in use.
pub(super) struct Validation {
    pub stall: PathStall,
    query: RouteQuery,
    /// When the search found a route that works.
    found: Option<Instant>,
    stage: Stage,
}

enum Stage {
    /// Finding out which routes work, and on RDMA whether packets still reach the receiver.
    Probing(PsnCheck),
    /// Waiting for the stall to reach the path timeout.
    Waiting,
    /// The routes answer, so the paths are given the time that their speed calls for.
    Allowing,
    /// Waiting for a fresh tick, because the driver may have been kept from looking at the paths.
    Confirming { dead: Vec<Route>, has_ticked: bool },
}

/// Movement shows only as the difference between two answers, which must lie some time apart.
#[derive(Clone, Copy)]
enum PsnCheck {
    AwaitsFirst,
    /// The second query has to be sent after this time.
    AwaitsSecond(Instant),
    Done,
}

/// How a validation stands.
pub(super) enum Verdict {
    Pending,
    /// No route works, so there is nowhere to go.
    AllDown,
    /// These routes of the path set are dead, for every link.
    RoutesDead(Vec<Route>),
    /// The routes answer, and the paths do not.
    PathsDead,
}

/// Watches the routes of a proposal that is slow to give paths, since they may have died meanwhile.
pub(super) struct Recheck {
    due: Instant,
    pause: Duration,
    query: Option<RouteQuery>,
}

impl Validation {
    pub fn new(stall: PathStall, query: RouteQuery, link: &mut Link<SendAction>) -> Self {
        link.probe(&link.routes.clone());
        let psns = if link.is_on_streams() {
            PsnCheck::Done
        } else {
            PsnCheck::AwaitsFirst
        };
        Self {
            stall,
            query,
            found: None,
            stage: Stage::Probing(psns),
        }
    }

    /// Returns whether the validation was waiting for this tick.
    pub fn on_tick(&mut self) -> bool {
        let Stage::Confirming { has_ticked, .. } = &mut self.stage else {
            return false;
        };
        *has_ticked = true;
        true
    }

    fn confirm(&mut self, dead: Vec<Route>, link: &mut Link<SendAction>) {
        let has_ticked = false;
        self.stage = Stage::Confirming { dead, has_ticked };
        link.push(SendAction::Tick);
    }
}

impl SendMachine {
    pub(super) fn validate(&mut self, it: &mut Validation, step: &mut Step) -> Verdict {
        let (since, timeout) = (it.stall.since, self.link.path_timeout());
        if let Stage::Probing(psns) = &mut it.stage {
            let answered = self.health.psns_answered;
            if matches!(psns, PsnCheck::AwaitsFirst) && answered >= Some(since) {
                *psns = PsnCheck::AwaitsSecond(step.now + timeout / 5);
                self.health.psns_due = Some(step.now + timeout / 5);
            }
            if matches!(*psns, PsnCheck::AwaitsSecond(time) if answered >= Some(time)) {
                *psns = PsnCheck::Done;
            }
            if it.found.is_none() && self.initiator.has_permit() {
                match step.search(&it.query, &mut self.link) {
                    Outcome::Found(_) => self.release_permit(),
                    Outcome::Pending => return Verdict::Pending,
                    Outcome::AllDown | Outcome::OnlyExcluded => return Verdict::AllDown,
                }
                it.found = Some(step.now);
                self.health.verdict_due = Some(since + timeout);
            }
            let has_psns =
                matches!(psns, PsnCheck::Done) || step.has_reached(it.query.began + 2 * timeout);
            if it.found.is_some() && has_psns {
                it.stage = Stage::Waiting;
            }
        }
        if matches!(it.stage, Stage::Waiting) && step.has_reached(since + timeout) {
            let (fresh_after, now) = (it.query.fresh_after, step.now);
            let mut dead = self.link.routes.clone();
            // The silence of a probe leaves out the distance already.
            let time = self.link.config.path_timeout / 4;
            dead.retain(|route| step.routes.is_silent(route, fresh_after, time, now));
            if dead.is_empty() {
                it.stage = Stage::Allowing;
            } else {
                it.confirm(dead, &mut self.link);
            }
        }
        let mut silence = timeout.max(MIN_STREAM_SILENCE + 2 * ANSWER * self.link.distance);
        if !self.health.has_stopped {
            silence = silence.max(it.stall.allowance);
        }
        // At the end of a pause, a probe's packet may get through before those of the paths.
        let earliest = it.found.unwrap_or(since) + timeout / 4;
        if matches!(it.stage, Stage::Allowing) {
            // New paths must get their chance well before the peer timeout fails the link.
            let longest = silence.max(self.link.config.peer_timeout / 4);
            let due = earliest.max(since + longest.min(silence * self.initiator.back_off_factor()));
            self.health.verdict_due = Some(due);
            if step.has_reached(due) {
                it.confirm(Vec::new(), &mut self.link);
            }
        }
        match &mut it.stage {
            Stage::Confirming { dead, has_ticked } if *has_ticked && dead.is_empty() => {
                Verdict::PathsDead
            }
            Stage::Confirming { dead, has_ticked } if *has_ticked => {
                Verdict::RoutesDead(std::mem::take(dead))
            }
            _ => Verdict::Pending,
        }
    }

    /// Whether one of the proposed `routes` has fallen silent while another route works.
    pub(super) fn recheck(&mut self, it: &mut Recheck, routes: &[Route], step: &mut Step) -> bool {
        let (now, timeout) = (step.now, self.link.config.path_timeout);
        if !step.has_reached(it.due) {
            return false;
        }
        let query = it.query.get_or_insert_with(|| {
            self.link.probe(routes);
            self.query(now, true)
        });
        if let Outcome::Pending | Outcome::AllDown = step.search(query, &mut self.link) {
            return false;
        }
        let fresh_after = query.fresh_after;
        let is_silent_for = |time| {
            (routes.iter()).any(|route| step.routes.is_silent(route, fresh_after, time, now))
        };
        let is_silent = is_silent_for(timeout / 2);
        // The search may end before the probes of these routes have had their time.
        if !is_silent && is_silent_for(Duration::ZERO) {
            step.wake_at(now + timeout / 16);
            return false;
        }
        it.pause = (2 * it.pause).min(MIN_RECHECK_LIMIT.max(4 * timeout));
        it.due = now + it.pause;
        it.query = None;
        step.wake_at(it.due);
        is_silent
    }
}

impl Recheck {
    pub fn new(now: Instant, path_timeout: Duration, distance: Duration) -> Self {
        Self {
            due: now + path_timeout / 2 + HANDSHAKE * distance,
            pause: path_timeout / 2,
            query: None,
        }
    }
}
