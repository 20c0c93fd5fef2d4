//! What to probe while no link is searching: routes to go back to, and standbys.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Entry, FAN_OUT, RouteConstraints, RouteTable};
use crate::info::Fabric;
use crate::probe_budget::Priority;
use crate::record::RouteState;
use crate::route::Route;

/// The pause before a route that has worked is probed again, while a link has no other.
const STRANDED_PAUSE: Duration = Duration::from_millis(200);
/// The pause for such a route while the link has another.
const REPAIR_PAUSE: Duration = Duration::from_millis(500);
/// The pause for a route that has never worked, and is among the [`LIKELY_ROUTES`] best.
const LIKELY_PAUSE: Duration = Duration::from_secs(2);
/// The pause for the other routes that have never worked.
const UNLIKELY_PAUSE: Duration = Duration::from_secs(20);
const LIKELY_ROUTES: usize = 4;
/// The pause for a route that has not worked in [`PATIENT_MISSES`] tries. Most likely no cable
/// joins its ends.
const HOPELESS_PAUSE: Duration = Duration::from_secs(60);
const PATIENT_MISSES: u32 = 100;
/// That number of tries for a route that no network is expected to carry.
const DOUBTFUL_MISSES: u32 = 1;
/// Of the routes of which nothing is known, at most this many are probed at a time.
const MAX_EXPLORED: usize = 16;

/// The background work on a peer's routes.
#[derive(Default)]
pub struct Maintenance {
    /// The routes to probe, each with the time from which that is due.
    pub probes: Vec<(Instant, Route)>,
    /// The routes that are worth a control path.
    pub kept: Vec<Route>,
}

impl RouteTable {
    /// The work for links with these constraints. RDMA standbys are not probed before
    /// `standbys_from`. Without that time, the session keeps one control path of each kind.
    pub fn maintenance<'a>(
        &self,
        constraint_sets: impl IntoIterator<Item = &'a RouteConstraints>,
        standbys_from: Option<Instant>,
        has_control_path: impl Fn(&Route) -> bool,
        now: Instant,
    ) -> Maintenance {
        let (mut maintenance, mut by_class) = (Maintenance::default(), BTreeMap::new());
        for constraints in constraint_sets {
            self.seek_better(constraints, &mut maintenance, now);
            by_class.insert(constraints.class, constraints);
        }
        for &constraints in by_class.into_values() {
            let constraints = RouteConstraints {
                takes_rdma: true,
                takes_tcp: true,
                ..constraints
            };
            let mut ranked = self.ranked(&constraints, now);
            // What is in use, or has a control path, stays.
            ranked.sort_by_cached_key(|entry| (entry.users == 0, !has_control_path(entry.route())));
            let networked = ranked
                .iter()
                .filter(|it| it.route().fabric != Fabric::Local && !it.candidate.is_intrusive)
                .filter(|it| it.is_expected());
            let (rdma, tcp): (Vec<_>, Vec<_>) = networked.partition(|it| it.route().is_rdma());
            let in_use = ranked.iter().copied().filter(|entry| entry.users > 0);
            let most = 1 + usize::from(standbys_from.is_some());
            let standby_routes = [rdma, tcp].map(|kind| standbys(&kind).into_iter().take(most));
            for entry in in_use.chain(standby_routes.into_iter().flatten()) {
                maintenance.kept.push(*entry.route());
                if !entry.record.works() || !has_control_path(entry.route()) {
                    let is_standby = entry.users == 0 && entry.route().is_rdma();
                    let earliest = standbys_from.filter(|_| is_standby);
                    maintenance.schedule(entry, UNLIKELY_PAUSE, earliest, now);
                }
            }
        }
        maintenance
    }

    /// Which control paths to discard, as indices into `paths`. That lists each path's route, the
    /// oldest path first. A stream that was opened to find the peer has no route.
    pub fn surplus_paths(&self, kept: &[Route], paths: &[Option<Route>]) -> Vec<usize> {
        let is_sound_stream = |route: &Route| {
            let works = self.entry(route).is_some_and(|it| it.record.works());
            !route.is_rdma() && works && kept.contains(route)
        };
        let has_sound_stream = paths.iter().flatten().any(is_sound_stream);
        let newest_stream = (paths.iter()).rposition(|route| route.is_none_or(|it| !it.is_rdma()));
        let is_surplus = |&index: &usize| {
            // The newest stream may have been opened because the others are silent.
            let is_newest = Some(index) == newest_stream;
            let Some(route) = paths[index] else {
                return !is_newest;
            };
            let is_probed = self.entry(&route).is_some_and(|it| it.probe.is_some());
            !(kept.contains(&route) || is_probed || is_newest && !has_sound_stream)
        };
        (0..paths.len()).filter(is_surplus).collect()
    }

    /// Whether the route has only ever failed. Such probes get a small share of the process's.
    pub fn is_unlikely(&self, route: &Route) -> bool {
        (self.entry(route)).is_some_and(|it| it.record.was_tried() && !it.record.has_worked)
    }

    /// The priority of a probe that no link waits for. The many lesser GIDs of a dead port must not
    /// delay the repair of the one that worked.
    pub fn background_priority(&self, route: &Route) -> Priority {
        let is_useful =
            |it: &Entry| it.record.has_worked || it.is_likely() && it.candidate.penalty == 0;
        match self.entry(route).is_some_and(is_useful) {
            true => Priority::Useful,
            false => Priority::Unlikely,
        }
    }

    fn seek_better(
        &self,
        constraints: &RouteConstraints,
        maintenance: &mut Maintenance,
        now: Instant,
    ) {
        let (ranked, best) = (self.ranked(constraints, now), self.best(constraints, now));
        maintenance
            .kept
            .extend(best.iter().map(|rail| *rail.route()));
        let cost = constraints.cost(&best);
        let would_help = |entry: &&Entry| {
            let tier = constraints.tier(&entry.candidate);
            let own_cost = (
                entry.candidate.penalty,
                constraints.standby_rank(&entry.candidate),
            );
            let adds =
                best.len() < constraints.rails() || own_cost < (cost.penalty, cost.standby_rank);
            !entry.record.is_trusted(now) && (tier < cost.tier || tier == cost.tier && adds)
        };
        let (mut explored, mut failed) = (0, 0);
        for (position, entry) in ranked.into_iter().filter(would_help).enumerate() {
            failed += usize::from(entry.has_failed());
            // The first of these that works makes the rest needless.
            if entry.record.state == RouteState::Unknown && !entry.record.has_worked {
                if explored >= MAX_EXPLORED.min(constraints.rails() + FAN_OUT * failed) {
                    continue;
                }
                explored += 1;
            }
            // Containers that share no directory will not begin to share one.
            let is_likely = position < LIKELY_ROUTES && entry.route().fabric != Fabric::Local;
            let pause = match (entry.record.has_worked, best.is_empty()) {
                (true, true) => STRANDED_PAUSE,
                (true, false) => REPAIR_PAUSE,
                (false, true) if is_likely => REPAIR_PAUSE,
                (false, stranded) if is_likely || stranded => LIKELY_PAUSE,
                (false, _) => UNLIKELY_PAUSE,
            };
            maintenance.schedule(entry, pause, None, now);
            if entry.record.works() {
                maintenance.kept.push(*entry.route());
            }
        }
    }
}

impl Maintenance {
    /// The routes whose probes are due, the most overdue first, and when the next one will be.
    pub fn due(mut self, now: Instant) -> (Vec<Route>, Option<Instant>) {
        self.probes.sort_by_key(|(time, _)| *time);
        let due = self.probes.iter().take_while(|(time, _)| *time <= now);
        let due: Vec<_> = due.map(|(_, route)| *route).collect();
        let next = self.probes.get(due.len()).map(|(time, _)| *time);
        (due, next)
    }

    fn schedule(
        &mut self,
        entry: &Entry,
        pause: Duration,
        earliest: Option<Instant>,
        now: Instant,
    ) {
        let most_misses = if entry.is_expected() {
            PATIENT_MISSES
        } else {
            DOUBTFUL_MISSES
        };
        let due = match entry.record.state {
            RouteState::Failed { at } if entry.record.has_worked => at + pause.min(LIKELY_PAUSE),
            RouteState::Failed { at } if entry.record.misses > most_misses => at + HOPELESS_PAUSE,
            RouteState::Failed { at } => at + pause,
            // A route that is held back must show that it stays good.
            RouteState::Works { checked, .. } if entry.record.is_held(now) => {
                checked + STRANDED_PAUSE
            }
            RouteState::Works { checked, .. } => checked + Duration::from_millis(20),
            RouteState::Unknown | RouteState::Absent => now,
        };
        if entry.probe.is_none() {
            self.probes
                .push((due.max(earliest.unwrap_or(due)), *entry.route()));
        }
    }
}

/// Two routes that share no NIC, or failing that only one, so that the control channel outlives any
/// one fault.
fn standbys<'a>(ranked: &[&'a Entry]) -> Vec<&'a Entry> {
    let failure = |entry: &Entry| match entry.record.state {
        RouteState::Failed { at } => Some((!entry.record.has_worked, at)),
        _ => None,
    };
    let Some(first) = ranked.iter().min_by_key(|entry| failure(entry)) else {
        return Vec::new();
    };
    let shared = |entry: &Entry| {
        let (a, b) = (first.route(), entry.route());
        u8::from(a.from.nic == b.from.nic) + u8::from(a.to.nic == b.to.nic)
    };
    let others = ranked.iter().filter(|entry| shared(entry) < 2);
    let second = others.min_by_key(|entry| (failure(entry), shared(entry)));
    [first].into_iter().chain(second).copied().collect()
}
