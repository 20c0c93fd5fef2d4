//! The search for a link's next rails: which routes to probe, and when to stop waiting.

use std::time::{Duration, Instant};

use super::{Entry, FAN_OUT, RouteConstraints, RouteTable};
use crate::record::RouteState;
use crate::route::{Candidate, Route};

/// A route that has been silent for this long counts as a miss, and others are tried beside it.
const WIDENING: Duration = Duration::from_millis(30);
const URGENT_WIDENING: Duration = Duration::from_millis(15);
/// How long traffic that is stopped waits for a better route that has never worked, unless the
/// choice is between RDMA and TCP.
const URGENT_PATIENCE: Duration = Duration::from_millis(30);

/// One link's search for rails.
pub struct RouteQuery {
    /// The routes that the link may take.
    pub constraints: RouteConstraints,
    /// When the search began.
    pub began: Instant,
    /// A route that has answered since then needs no probe.
    pub fresh_after: Instant,
    /// How long a silent route keeps worse ones waiting.
    pub patience: Duration,
    /// Traffic is stopped.
    pub urgent: bool,
    /// Routes that this link cannot use, whatever their probes say.
    pub excluded: Vec<Route>,
}

/// The next step of a search.
pub enum Plan {
    /// These rails have just been shown to work.
    Ready(Vec<Candidate>),
    /// Start some probes, and ask again.
    Wait {
        /// The routes to probe.
        probe: Vec<Route>,
        /// How many of those must be probed. The rest may be left out when the process is busy.
        needed: usize,
        /// Every route has failed or is overdue.
        hopeless: bool,
    },
}

impl RouteTable {
    /// Decides the next step of a search.
    pub fn plan(&self, query: &RouteQuery, now: Instant) -> Plan {
        let constraints = &query.constraints;
        let elapsed = now.saturating_duration_since(query.began);
        let is_fresh = |entry: &Entry| entry.record.was_probed_after(query.fresh_after);
        let mut ranked = self.ranked(constraints, now);
        ranked.retain(|entry| !query.excluded.contains(entry.route()));
        let fallback = ranked.iter().find(|entry| is_fresh(entry));
        let fallback_is_rdma = fallback.map(|entry| entry.route().is_rdma());
        let is_viable = |entry: &Entry| {
            let has_fallback =
                fallback_is_rdma.is_some_and(|rdma| rdma || !entry.route().is_rdma());
            let is_unproven = query.urgent && has_fallback && !entry.record.has_worked;
            let is_overdue =
                entry.silence(now) >= query.patience || is_unproven && elapsed > URGENT_PATIENCE;
            is_fresh(entry) || !entry.has_failed() && !is_overdue
        };
        let viable = || ranked.iter().copied().filter(|entry| is_viable(entry));

        let mut rails = constraints.path_set(viable());
        if !rails.is_empty() && rails.iter().all(|rail| is_fresh(rail)) {
            return Plan::Ready(rails.iter().map(|rail| rail.candidate).collect());
        }
        let hopeless = rails.is_empty();
        let mut speculative = query.speculative(&rails, &ranked, is_viable, now);
        if query.urgent {
            rails.extend(viable().filter(|entry| entry.record.works()));
        }
        let needs_probe = |rail: &&Entry| !is_fresh(rail) && rail.probe.is_none();
        rails.retain(needs_probe);
        speculative.retain(needs_probe);
        let probed = rails.iter().chain(&speculative);
        Plan::Wait {
            probe: probed.map(|it| *it.route()).collect(),
            needed: rails.len(),
            hopeless,
        }
    }
}

impl RouteQuery {
    /// The routes to try beside `rails`. Only a miss makes room for more, so a slow peer, which
    /// keeps probes waiting and not silent, gets no more than it has answered.
    fn speculative<'a>(
        &self,
        rails: &[&Entry],
        ranked: &[&'a Entry],
        is_viable: impl Fn(&Entry) -> bool,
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
        let (mut speculative, mut fallback_tier) = (Vec::new(), None);
        for &entry in ranked {
            // Past a route that works, only its equals can serve, as further rails.
            let tier = self.constraints.tier(&entry.candidate);
            if fallback_tier.is_some_and(|it| it != tier || self.constraints.rails() == 1) {
                break;
            }
            if entry.record.works() && is_viable(entry) && !is_miss(entry) {
                fallback_tier = Some(tier);
            }
            if rails.iter().any(|rail| rail.route() == entry.route()) {
                continue;
            }
            if is_viable(entry) {
                let Some(left) = room.checked_sub(1) else {
                    break;
                };
                room = left;
                speculative.push(entry);
            }
            room += FAN_OUT * usize::from(is_miss(entry));
        }
        speculative
    }
}
