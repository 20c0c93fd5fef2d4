//! The search for rails that have just been shown to work.

use std::time::{Duration, Instant};

use super::{Routes, SendAction};
use crate::link::{Link, PeerStatus};
use crate::route::round_trips::MIGRATION;
use crate::route::{Candidate, Route};
use crate::route_table::{FALLBACK_DELAY, Plan, RouteConstraints, RouteQuery};

/// A route that has answered this recently needs no probe.
const FRESHNESS: Duration = Duration::from_millis(250);
/// That age is shorter when traffic has stopped, since the fault may be this recent.
const URGENT_FRESHNESS: Duration = Duration::from_millis(10);
/// How often a search looks at the time while probes are under way.
const SEARCH_STEP: Duration = Duration::from_millis(10);
const LONG_SEARCH_STEP: Duration = Duration::from_millis(200);

/// The inputs of one call of `handle_timeout`, and the next deadline that the call sets.
pub(super) struct Step<'a, 'b> {
    pub now: Instant,
    pub routes: &'a mut Routes<'b>,
    pub peer: PeerStatus,
    pub timeout: Option<Instant>,
    /// A search waits for the outcome of probes.
    pub awaits_probes: bool,
}

pub(super) enum Outcome {
    Found(Vec<Candidate>),
    /// Probes are under way.
    Pending,
    /// Every route has failed. The route table's own probes will find a repair.
    AllDown,
    /// Every route has failed or is excluded, and some are excluded.
    OnlyExcluded,
}

impl Step<'_, '_> {
    /// Whether `time` has come. If it has not, the machine is called again then.
    pub fn has_reached(&mut self, time: Instant) -> bool {
        if self.now < time {
            self.wake_at(time);
        }
        self.now >= time
    }

    pub fn wake_at(&mut self, time: Instant) {
        self.timeout = Some(self.timeout.map_or(time, |earlier| earlier.min(time)));
    }

    /// Starts the probes that `query` calls for, and says how the search stands.
    pub fn search(&mut self, query: &RouteQuery, link: &mut Link<SendAction>) -> Outcome {
        let (probe, needed, hopeless) = match self.routes.table.plan(query, self.now) {
            Plan::Ready(rails) => return Outcome::Found(rails),
            Plan::Wait {
                probe,
                needed,
                hopeless,
            } => (probe, needed, hopeless),
        };
        self.awaits_probes = true;
        if hopeless && query.excluded.is_empty() {
            return Outcome::AllDown;
        } else if hopeless {
            return Outcome::OnlyExcluded;
        }
        for (position, route) in probe.into_iter().enumerate() {
            let is_speculative = position >= needed;
            link.push(SendAction::Probe {
                route,
                is_speculative,
            });
        }
        // The step grows, because a pause keeps thousands of links searching for seconds, and a
        // stopped peer may keep one searching for hours.
        let elapsed = self.now - query.began;
        let step = match elapsed < 2 * query.patience {
            true => elapsed / 16,
            false => LONG_SEARCH_STEP.max(query.patience / 4),
        };
        self.wake_at(self.now + step.max(SEARCH_STEP));
        Outcome::Pending
    }
}

impl Link<SendAction> {
    /// Begins a search. It is `urgent` if traffic has stopped.
    pub(super) fn query(
        &self,
        now: Instant,
        constraints: RouteConstraints,
        urgent: bool,
    ) -> RouteQuery {
        let timeout = self.config.path_timeout;
        let (freshness, patience) = if urgent {
            (URGENT_FRESHNESS, timeout / 2)
        } else {
            (FRESHNESS, timeout * 7 / 5)
        };
        RouteQuery {
            constraints,
            began: now,
            fresh_after: now.checked_sub(freshness).unwrap_or(now),
            patience,
            urgent,
            // TCP must get its turn before a short peer timeout fails the link.
            fallback_delay: FALLBACK_DELAY.min(self.config.peer_timeout / 2),
            waits_out_pauses: !self.is_on_streams(),
            stalled_since: None,
            excluded: Vec::new(),
        }
    }

    pub(super) fn probe(&mut self, routes: &[Route]) {
        for &route in routes {
            self.push(SendAction::Probe {
                route,
                is_speculative: false,
            });
        }
    }
}

/// Lets a link that has queued for a permit reuse the probes of the links ahead of it, unless they
/// are too old.
pub(super) fn refresh(query: &mut RouteQuery, now: Instant) {
    let oldest = now.checked_sub(FRESHNESS).unwrap_or(now);
    query.fresh_after = query.fresh_after.max(oldest);
}

/// Lets a link reuse the probe of the link that was set up before it, however long that has taken
/// to cross the distance.
pub(super) fn allow_for_distance(query: &mut RouteQuery, routes: &Routes) {
    let time = MIGRATION * routes.table.round_trips.nearest();
    query.fresh_after = (query.fresh_after.checked_sub(time)).unwrap_or(query.fresh_after);
}
