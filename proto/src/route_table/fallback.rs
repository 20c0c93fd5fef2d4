//! When TCP may stand in for RDMA.
//!
//! Flow control can pause a sound fabric for seconds, and TCP would then put the traffic of fast
//! ports on the management network. So a silence of RDMA has to last before TCP may take over.

use std::time::{Duration, Instant};

use super::{Entry, RouteConstraints, RouteQuery, RouteTable, SIBLING_TIME};
use crate::error::Kind;
use crate::record::RouteState;
use crate::route::Route;

/// How long every RDMA route must stay silent before silence alone moves a link to TCP.
pub const FALLBACK_DELAY: Duration = Duration::from_secs(5);

/// How a search stands with RDMA.
#[derive(Clone, Copy)]
pub(super) enum RdmaSilence {
    /// A route has answered, or none has been found silent.
    None,
    /// The silence may be a pause. The route is the best one that has not reported a failure.
    Short(Route),
    /// The silence has lasted for the fallback delay.
    Long,
}

impl RouteTable {
    /// Keeps the clock that all links of one class share, so that only the first has to wait.
    pub(super) fn time_rdma_silence(&mut self, query: &RouteQuery, now: Instant) -> RdmaSilence {
        let constraints = &query.constraints;
        let usable = self.entries.iter().filter(|entry| {
            let route = entry.route();
            let is_awaited = route.is_rdma() && entry.is_expected();
            is_awaited && constraints.admits(route) && !query.excluded.contains(route)
        });
        let answered = usable.clone().filter_map(|it| it.record.answered).max();
        let has_fresh_route = usable.clone().any(|entry| query.is_fresh(entry));
        let hopeful = usable.filter(|it| it.is_present() && !it.has_reported_failure());
        let Some(best) = hopeful.min_by_key(|entry| entry.rank(constraints)) else {
            return RdmaSilence::None;
        };

        let running = self.rdma_silences.get(&constraints.class).copied();
        let since = match running.filter(|&since| answered < Some(since)) {
            Some(since) => since,
            None if has_fresh_route => return RdmaSilence::None,
            None if best.has_failed() || self.silence(best, now) >= query.patience => now,
            None => return RdmaSilence::None,
        };
        let best = *best.route();
        self.rdma_silences.insert(constraints.class, since);
        if now < since + query.fallback_delay {
            RdmaSilence::Short(best)
        } else {
            RdmaSilence::Long
        }
    }

    /// Whether the two hosts have RDMA ports, and no network is expected to join any of them.
    pub fn lacks_an_rdma_network(&self) -> bool {
        let rdma = || self.entries.iter().filter(|entry| entry.route().is_rdma());
        rdma().next().is_some() && !rdma().any(Entry::is_expected)
    }

    /// Whether a link on TCP should go back to RDMA, even if all the routes that work are held.
    pub(super) fn has_working_rdma(&self, constraints: &RouteConstraints, now: Instant) -> bool {
        let proven = self.entries.iter().filter(|entry| entry.record.has_worked);
        let proven = proven.filter(|entry| entry.is_present() && constraints.admits(entry.route()));
        proven.clone().any(|entry| {
            let RouteState::Works { since, .. } = entry.record.state else {
                return false;
            };
            let is_awaited = |other: &Entry| entry.yields_to(other) && !other.record.works();
            entry.outranks_tcp() && (now >= since + SIBLING_TIME || !proven.clone().any(is_awaited))
        })
    }
}

impl Entry {
    /// Whether the route ranks before TCP even while it is held. One that answers probes and yet
    /// gave a link no paths does not, or links would keep leaving TCP for it.
    pub(super) fn outranks_tcp(&self) -> bool {
        self.route().is_rdma() && !self.is_forwarded() && !self.record.has_failed_a_link
    }

    fn has_reported_failure(&self) -> bool {
        let error = self.record.last_error();
        self.has_failed() && error.is_some_and(|it| it.kind() != Kind::Silent)
    }
}
