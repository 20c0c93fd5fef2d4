//! The search for a link's next rails: which routes to probe, and when to stop waiting.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::fallback::RdmaSilence;
use super::{Entry, FAN_OUT, RouteConstraints, RouteTable};
use crate::info::Fabric;
use crate::record::RouteState;
use crate::route::round_trips::HANDSHAKE;
use crate::route::{Candidate, Route};

/// A route that has been silent for this long counts as a miss, and others are tried beside it.
const WIDENING: Duration = Duration::from_millis(30);
const URGENT_WIDENING: Duration = Duration::from_millis(15);
/// How long traffic that is stopped waits for a better route that has never worked, unless the
/// choice is between RDMA and TCP.
const URGENT_PATIENCE: Duration = Duration::from_millis(30);
/// A route that no network is expected to carry gets only this part of a search's patience.
const DOUBTFUL_DIVISOR: u32 = 8;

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
    /// After RDMA has been silent for this long, its routes no longer keep TCP waiting.
    pub fallback_delay: Duration,
    /// Until then TCP is not taken, even if every RDMA route is overdue.
    pub waits_out_pauses: bool,
    /// Since when the link's paths have been silent on routes that answer, which counts alike.
    pub stalled_since: Option<Instant>,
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

/// What a search knows of the routes at one moment.
struct Survey<'a> {
    table: &'a RouteTable,
    query: &'a RouteQuery,
    now: Instant,
    /// The routes that the link may take, the best first.
    ranked: Vec<&'a Entry>,
    /// The best route that has just been shown to work.
    best_fresh: Option<&'a Entry>,
    /// RDMA has been silent for long enough, and TCP may work.
    gives_up_rdma: bool,
}

impl RouteTable {
    /// Decides the next step of a search.
    pub fn plan(&mut self, query: &RouteQuery, now: Instant) -> Plan {
        let silence = self.time_rdma_silence(query, now);
        let survey = Survey::new(self, query, silence, now);
        let paused = match silence {
            RdmaSilence::Short(best) if query.waits_out_pauses => self.entry(&best),
            _ => None,
        };
        let rails = query.constraints.path_set(survey.viable());
        let hopeless = rails.is_empty();
        let is_recent = |since| query.waits_out_pauses && now < since + query.fallback_delay;
        let may_take_tcp = paused.is_none() && !query.stalled_since.is_some_and(is_recent);
        let is_ready = |rail: &&Entry| {
            query.is_fresh(rail) && (may_take_tcp || rail.route().fabric != Fabric::Ip)
        };
        if !hopeless && rails.iter().all(is_ready) {
            return Plan::Ready(rails.iter().map(|rail| rail.candidate).collect());
        }
        let (mut needed, mut speculative): (Vec<&Entry>, Vec<_>) =
            rails.iter().partition(|rail| query.expects(rail));
        // The best route is probed without a break, so that the end of a pause is seen there.
        needed.extend(survey.likeliest_standby(&rails).into_iter().chain(paused));
        if query.urgent {
            needed.extend(survey.viable().filter(|entry| entry.record.works()));
        }
        speculative.extend(survey.speculative(&rails));
        let needs_probe = |entry: &&Entry| !query.is_fresh(entry) && entry.probe.is_none();
        needed.retain(needs_probe);
        speculative.retain(needs_probe);
        let probed = needed.iter().chain(&speculative);
        Plan::Wait {
            probe: probed.map(|it| *it.route()).collect(),
            needed: needed.len(),
            hopeless,
        }
    }
}

impl RouteQuery {
    pub(super) fn is_fresh(&self, entry: &Entry) -> bool {
        entry.record.was_probed_after(self.fresh_after)
    }

    fn joins_the_devices(&self, entry: &Entry) -> bool {
        let (from, to) = entry.nics();
        self.constraints.from.contains(from) && self.constraints.to.contains(to)
    }

    /// Many fabrics do not join their rails, so the silence of a route across them says little.
    fn expects(&self, entry: &Entry) -> bool {
        !entry.is_doubtful()
            && (!entry.route().is_rdma() || entry.is_likely() || self.joins_the_devices(entry))
    }
}

impl<'a> Survey<'a> {
    fn new(
        table: &'a RouteTable,
        query: &'a RouteQuery,
        silence: RdmaSilence,
        now: Instant,
    ) -> Self {
        let mut ranked = table.ranked(&query.constraints, now);
        ranked.retain(|entry| !query.excluded.contains(entry.route()));
        // The GIDs of two ports share their cables, so the others wait for the first to fail. They
        // start sooner between the devices' own ports, if the first may be the wrong one.
        let mut firsts = HashMap::new();
        ranked.retain(|&entry| {
            let first = *firsts.entry(entry.nics()).or_insert(entry);
            let is_in_doubt = query.joins_the_devices(first)
                && !first.record.has_worked
                && !first.is_doubtful()
                && table.probe_silence(first, now).unwrap_or_default() >= query.patience / 4;
            let is_untried =
                entry.route().is_rdma() && !entry.record.has_worked && entry.probe.is_none();
            !is_untried || std::ptr::eq(first, entry) || first.has_failed() || is_in_doubt
        });
        let mut survey = Self {
            table,
            query,
            now,
            best_fresh: ranked.iter().copied().find(|entry| query.is_fresh(entry)),
            ranked,
            gives_up_rdma: false,
        };
        let has_lasted = match silence {
            RdmaSilence::None => false,
            // A busy process would need many seconds to find every route silent.
            RdmaSilence::Short(_) => {
                let limit = 4 * query.patience + HANDSHAKE * table.round_trips.nearest();
                !query.waits_out_pauses && now > query.began + limit
            }
            RdmaSilence::Long => true,
        };
        survey.gives_up_rdma =
            has_lasted && survey.viable().any(|it| it.route().fabric == Fabric::Ip);
        survey
    }

    fn viable(&self) -> impl Iterator<Item = &'a Entry> {
        (self.ranked.iter().copied()).filter(|entry| self.is_viable(entry))
    }

    fn is_viable(&self, entry: &Entry) -> bool {
        self.query.is_fresh(entry) || !entry.has_failed() && !self.is_overdue(entry)
    }

    /// Whether the route has kept worse ones waiting for long enough.
    fn is_overdue(&self, entry: &Entry) -> bool {
        let (query, is_rdma) = (self.query, entry.route().is_rdma());
        // No probe of a distant route can have passed before its round trips are over.
        let distance = self.table.round_trips.distance(entry.route());
        let elapsed = (self.now).saturating_duration_since(query.began + HANDSHAKE * distance);
        let is_late = elapsed > query.patience;
        let is_expected = entry.record.has_worked || std::ptr::eq(self.ranked[0], entry);
        if self.table.silence(entry, self.now) >= query.patience
            || self.gives_up_rdma && is_rdma && (is_late || !is_expected)
        {
            return true;
        }
        // Without a probe by then, the process has had no room for one.
        let waited = entry
            .probe
            .map_or(elapsed, |_| self.table.silence(entry, self.now));
        if entry.is_doubtful() && waited >= query.patience / DOUBTFUL_DIVISOR {
            return true;
        }
        let Some(fresh) = self
            .best_fresh
            .filter(|it| it.route().is_rdma() || !is_rdma)
        else {
            return false;
        };
        let is_standby = is_rdma && !query.joins_the_devices(entry);
        let has_had_its_time = match query.urgent {
            true => elapsed > URGENT_PATIENCE,
            // An earlier link has waited already, or the process has had no room for the probe.
            false => is_standby && (fresh.users > 0 || is_late && entry.probe.is_none()),
        };
        !entry.record.has_worked && has_had_its_time
    }

    fn is_miss(&self, entry: &Entry) -> bool {
        let query = self.query;
        let widening = if query.urgent {
            URGENT_WIDENING
        } else {
            WIDENING
        };
        match entry.record.state {
            RouteState::Failed { at } => query.urgent && at > query.began,
            _ => self.table.silence(entry, self.now) >= widening.min(query.patience),
        }
    }

    /// If `rails` are in doubt, the best RDMA route that is known to work, or else the best along
    /// another rail. A busy process might never get to it, since routes across rails rank before it.
    fn likeliest_standby(&self, rails: &[&Entry]) -> Option<&'a Entry> {
        let is_in_doubt = |rail: &&Entry| self.is_miss(rail) || !self.query.expects(rail);
        if !rails.iter().any(is_in_doubt) {
            return None;
        }
        let rdma = || self.viable().filter(|entry| entry.route().is_rdma());
        let working = rdma().find(|it| it.record.works() && !self.is_miss(it));
        working.or_else(|| rdma().find(|it| it.is_likely() && !self.query.joins_the_devices(it)))
    }

    /// The routes to try beside `rails`. Only a miss makes room for more, so a slow peer, which
    /// keeps probes waiting and not silent, gets no more than it has answered.
    fn speculative(&self, rails: &[&Entry]) -> Vec<&'a Entry> {
        let constraints = &self.query.constraints;
        let mut room = FAN_OUT * rails.iter().filter(|rail| self.is_miss(rail)).count();
        let (mut speculative, mut fallback_tier) = (Vec::new(), None);
        for &entry in &self.ranked {
            // Past a route that works, only its equals can serve, as further rails.
            let tier = constraints.tier(&entry.candidate);
            if fallback_tier.is_some_and(|it| it != tier || constraints.rails() == 1) {
                break;
            }
            if entry.record.works() && self.is_viable(entry) && !self.is_miss(entry) {
                fallback_tier = Some(tier);
            }
            if rails.iter().any(|rail| rail.route() == entry.route()) {
                continue;
            }
            if self.is_viable(entry) {
                let Some(left) = room.checked_sub(1) else {
                    break;
                };
                room = left;
                speculative.push(entry);
            }
            room += FAN_OUT * usize::from(self.is_miss(entry));
        }
        speculative
    }
}
