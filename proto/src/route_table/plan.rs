//! The search for a link's next rails: which routes to check, and when to stop waiting.

use std::time::{Duration, Instant};

use super::{Entry, FAN_OUT, RouteConstraints, RouteTable};
use crate::record::RouteState;
use crate::route::{Candidate, Route};

/// A route that has been silent for so long counts as a miss, and others are tried beside it.
const WIDENING: Duration = Duration::from_millis(30);
const URGENT_WIDENING: Duration = Duration::from_millis(15);
/// How long traffic that is stopped waits for a better route that has never worked, unless the
/// choice is between RDMA and TCP.
const URGENT_PATIENCE: Duration = Duration::from_millis(30);

pub struct RouteQuery {
    pub constraints: RouteConstraints,
    pub began: Instant,
    /// A route that has answered since then needs no check.
    pub fresh_after: Instant,
    /// How long a silent route keeps worse ones waiting.
    pub patience: Duration,
    /// Traffic is stopped.
    pub urgent: bool,
    /// Routes that this link cannot use, whatever their probes say.
    pub excluded: Vec<Route>,
}

pub enum Plan {
    Ready(Vec<Candidate>),
    /// Start checks of these routes, and ask again. `hopeless` if all have failed or are overdue.
    Wait {
        check: Vec<Route>,
        /// Those after so many are speculation, which may be left out when the process is busy.
        needed: usize,
        hopeless: bool,
    },
}

impl RouteTable {
    pub fn plan(&self, query: &RouteQuery, now: Instant) -> Plan {
        let (constraints, elapsed) = (
            &query.constraints,
            now.saturating_duration_since(query.began),
        );
        let is_fresh = |entry: &Entry| entry.record.was_checked_after(query.fresh_after);
        let mut ranked = self.ranked(constraints, now);
        ranked.retain(|entry| !query.excluded.contains(entry.route()));
        let fallback = ranked.iter().find(|entry| is_fresh(entry));
        let fallback_is_rdma = fallback.map(|entry| entry.route().is_rdma());
        let is_hope = |entry: &Entry| {
            let has_fallback =
                fallback_is_rdma.is_some_and(|rdma| rdma || !entry.route().is_rdma());
            let is_a_gamble = query.urgent && has_fallback && !entry.record.has_worked;
            let is_overdue =
                entry.silence(now) >= query.patience || is_a_gamble && elapsed > URGENT_PATIENCE;
            is_fresh(entry) || !entry.has_failed() && !is_overdue
        };
        let hopes = || ranked.iter().copied().filter(|entry| is_hope(entry));

        let mut rails = constraints.path_set(hopes());
        if !rails.is_empty() && rails.iter().all(|rail| is_fresh(rail)) {
            return Plan::Ready(rails.iter().map(|rail| rail.candidate).collect());
        }
        let hopeless = rails.is_empty();
        let mut rivals = query.rivals(&rails, &ranked, is_hope, now);
        if query.urgent {
            rails.extend(hopes().filter(|entry| entry.record.works()));
        }
        let is_unasked = |rail: &&Entry| !is_fresh(rail) && rail.probe.is_none();
        rails.retain(is_unasked);
        rivals.retain(is_unasked);
        Plan::Wait {
            check: rails.iter().chain(&rivals).map(|it| *it.route()).collect(),
            needed: rails.len(),
            hopeless,
        }
    }
}

impl RouteQuery {
    /// The routes to try beside `rails`. Only a miss makes room for more, so a slow peer, which
    /// keeps checks waiting and not silent, gets no more than it has answered.
    fn rivals<'a>(
        &self,
        rails: &[&Entry],
        ranked: &[&'a Entry],
        is_hope: impl Fn(&Entry) -> bool,
        now: Instant,
    ) -> Vec<&'a Entry> {
        let widening = if self.urgent {
            URGENT_WIDENING
        } else {
            WIDENING
        };
        let is_miss = |entry: &Entry| match entry.record.state {
            RouteState::Failed { at } => self.urgent && at > self.began,
            _ => entry.silence(now) >= widening.min(self.patience),
        };
        let mut room = FAN_OUT * rails.iter().filter(|rail| is_miss(rail)).count();
        let (mut rivals, mut fallback_tier) = (Vec::new(), None);
        for &entry in ranked {
            // Past a route that works, only its equals can serve, as further rails.
            let tier = self.constraints.tier(&entry.candidate);
            if fallback_tier.is_some_and(|it| it != tier || self.constraints.rails() == 1) {
                break;
            }
            if entry.record.works() && is_hope(entry) && !is_miss(entry) {
                fallback_tier = Some(tier);
            }
            if rails.iter().any(|rail| rail.route() == entry.route()) {
                continue;
            }
            if is_hope(entry) {
                let Some(left) = room.checked_sub(1) else {
                    break;
                };
                room = left;
                rivals.push(entry);
            }
            room += FAN_OUT * usize::from(is_miss(entry));
        }
        rivals
    }
}
