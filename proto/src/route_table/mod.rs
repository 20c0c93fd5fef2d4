//! All the routes to one peer, and the choice among them.

mod bypass;
mod fallback;
mod maintenance;
mod plan;
mod probe;
mod reach;
mod standbys;
mod unlisted;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

pub use bypass::Bypassed;
pub use fallback::FALLBACK_DELAY;
pub use maintenance::Maintenance;
pub use plan::{Plan, RouteQuery};
pub use probe::{PATIENT_STEP_TIME, Patience, PendingProbe};
pub use standbys::STANDBY_PERIOD;

use self::standbys::StandbyState;
use self::unlisted::is_listed_among;
use super::RAILS;
use super::info::{Fabric, PeerInfo};
use super::probe_budget::Origin;
use super::record::{LazyRecord, RouteState};
use super::route::reach::Reach;
use super::route::round_trips::RoundTrips;
use super::route::{Binding, Candidate, NicId, NicSet, Route, Source, distinct};
use super::standby::Standbys;
use crate::error::Error;

/// Up to this many routes that are no longer offered are remembered, for their history.
const MAX_ABSENT: usize = 256;
/// How long a route that has come back waits for a better one between the same NICs to do so too.
const SIBLING_TIME: Duration = Duration::from_millis(2500);
const MAX_EXPLAINED: usize = 40;
/// For each route that has failed or is silent, this many of the next are tried.
const FAN_OUT: usize = 4;

/// A route has no standby NIC, or one at either end, or two. Each avoided NIC costs it more than those.
const STANDBY_TIERS: u8 = 3;
const TRANSPORT_TIERS: u8 = 3 * STANDBY_TIERS;
const RDMA_TIER: u8 = 1;
const LATE_LOCAL_TIER: u8 = RDMA_TIER + TRANSPORT_TIERS;
const INTRUSIVE_TIER: u8 = LATE_LOCAL_TIER + 1;
/// The tier of a link's cost while all its working RDMA routes are held. Only TCP is worse.
const HELD_RDMA_TIER: u8 = INTRUSIVE_TIER + STANDBY_TIERS;
const TCP_TIER: u8 = HELD_RDMA_TIER + 1;
const REPLACING_TIER: u8 = TCP_TIER + TRANSPORT_TIERS;
/// The first tier of RoCE through a host of the job, which comes after all of TCP.
const FORWARDED_TIER: u8 = REPLACING_TIER + STANDBY_TIERS;

/// Every route to one peer, with what is known of it. All links to that peer share the table.
#[derive(Default)]
pub struct RouteTable {
    entries: Vec<Entry>,
    /// The routes on which a probe with [`Patience::AsTcpNeeds`] is under way.
    patient_probes: Vec<Route>,
    /// The traffic classes besides 0 that have RDMA routes of their own.
    classes: Vec<u8>,
    /// For each class, when a search last found that no RDMA route answers.
    rdma_silences: HashMap<u8, Instant>,
    /// What the probes to all peers show; see [`ProbeBudget::silent_nics`].
    ///
    /// [`ProbeBudget::silent_nics`]: crate::probe_budget::ProbeBudget::silent_nics
    pub silent_nics: Vec<(Origin, Instant)>,
    /// What the peer session has measured.
    pub round_trips: RoundTrips,
}

/// One route in a [`RouteTable`].
pub struct Entry {
    /// The route, and what ranks it.
    pub candidate: Candidate,
    /// Whether the route works, and how it has failed.
    pub record: LazyRecord,
    /// The probe that is under way.
    pub probe: Option<PendingProbe>,
    /// How many links have paths on the route.
    pub users: usize,
    standby: StandbyState,
}

/// Which routes a link may take, and which it prefers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RouteConstraints {
    /// The NICs of the sender's device.
    pub from: NicSet,
    /// The NICs of the receiver's device.
    pub to: NicSet,
    /// The sender's standbys, and the receiver's.
    pub standbys: [Standbys; 2],
    /// The NICs at each end of the routes that the link has found slow or lossy.
    pub avoided: [NicSet; 2],
    /// The link takes only routes between the two devices' own NICs, since it is to measure those.
    pub is_pinned: bool,
    /// The link may use RDMA.
    pub takes_rdma: bool,
    /// The link may use TCP.
    pub takes_tcp: bool,
    /// The traffic class of the link's communicator.
    pub class: u8,
    /// How the link ranks shared memory.
    pub shared_memory: Preference,
}

/// Where shared memory ranks among a link's transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Preference {
    /// Shared memory comes before all others.
    First,
    /// RDMA comes first, since a device takes GPU pointers and an adapter moves those with no copy.
    AfterRdma,
    /// The link does not use shared memory.
    Never,
}

/// How well a set of rails serves a link; less is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RouteCost {
    tier: u8,
    rails: Reverse<usize>,
    penalty: u8,
    standby_rank: u8,
}

impl RouteConstraints {
    fn admits(&self, route: &Route) -> bool {
        let is_own = || self.from.contains(route.from.nic) && self.to.contains(route.to.nic);
        match route.fabric {
            _ if !route.is_in_class(self.class) || self.is_pinned && !is_own() => false,
            Fabric::InfiniBand | Fabric::RoCE => {
                let [from, to] = self.standbys.map(|it| it.denied);
                self.takes_rdma && !from.contains(route.from.nic) && !to.contains(route.to.nic)
            }
            Fabric::Ip => self.takes_tcp,
            Fabric::Local => self.shared_memory != Preference::Never,
        }
    }

    /// RDMA ranks before TCP. Within each, the devices' own NICs rank before standbys, unless the link
    /// avoids them.
    fn tier(&self, candidate: &Candidate) -> u8 {
        let route = &candidate.route;
        let standby = |own: NicSet, nic| u8::from(!own.contains(nic));
        let standbys = standby(self.from, route.from.nic) + standby(self.to, route.to.nic);
        let [from, to] = self.avoided;
        let avoided = u8::from(from.contains(route.from.nic)) + u8::from(to.contains(route.to.nic));
        let within_transport = standbys + STANDBY_TIERS * avoided;
        match route.fabric {
            Fabric::Local if self.shared_memory == Preference::First => 0,
            _ if candidate.reach == Reach::Forwarded => FORWARDED_TIER + standbys,
            _ if candidate.is_intrusive => INTRUSIVE_TIER + standbys,
            Fabric::InfiniBand | Fabric::RoCE => RDMA_TIER + within_transport,
            Fabric::Local => LATE_LOCAL_TIER,
            Fabric::Ip if candidate.replaces_a_nic => REPLACING_TIER + standbys,
            Fabric::Ip => TCP_TIER + within_transport,
        }
    }

    /// Orders the routes of one tier by how well their standbys suit the GPUs at both ends, or for
    /// TCP by their speed.
    fn standby_rank(&self, candidate: &Candidate) -> u8 {
        let (route, [from, to]) = (&candidate.route, &self.standbys);
        match from.rank(self.from, route.from.nic) + to.rank(self.to, route.to.nic) {
            1.. if route.fabric == Fabric::Ip => candidate.slowness,
            rank => rank,
        }
    }

    fn rails(&self) -> usize {
        self.from.count().max(self.to.count()).min(RAILS)
    }

    /// The entries that the constraints admit, the best first. Those that are held come last, but
    /// RDMA stays ahead of TCP.
    fn rank<'a>(&self, entries: impl Iterator<Item = &'a Entry>, now: Instant) -> Vec<&'a Entry> {
        let admitted = entries.filter(|entry| entry.is_present() && self.admits(entry.route()));
        let mut ranked: Vec<_> = admitted.collect();
        ranked.sort_by_cached_key(|entry| {
            let is_held = entry.record.is_held(now);
            let is_late = entry.route().fabric == Fabric::Ip
                || entry.is_forwarded()
                || is_held && !entry.outranks_tcp();
            (is_late, is_held, entry.rank(self))
        });
        ranked
    }

    /// The best of `ranked`, and for a fused device its equals that bring in further NICs.
    fn path_set<'a>(&self, ranked: impl IntoIterator<Item = &'a Entry>) -> Vec<&'a Entry> {
        let mut ranked = ranked.into_iter();
        let Some(first) = ranked.next() else {
            return Vec::new();
        };
        let is_equal = |entry: &&Entry| self.tier(&entry.candidate) == self.tier(&first.candidate);
        let equals: Vec<_> = ranked.take_while(is_equal).collect();
        let mut rails = vec![first];
        let mut add = |clash: &dyn Fn(&Route, &Route) -> bool| {
            while rails.len() < self.rails() {
                let is_free =
                    |entry: &&Entry| !rails.iter().any(|rail| clash(rail.route(), entry.route()));
                let load = |entry: &Entry| {
                    let shares = |rail: &&&Entry| rail.route().shares_a_nic_with(entry.route());
                    rails.iter().filter(shares).count()
                };
                let free = equals.iter().copied().filter(is_free);
                match free.min_by_key(|entry| (entry.candidate.penalty, load(entry))) {
                    Some(entry) => rails.push(entry),
                    None => break,
                }
            }
        };
        add(&Route::shares_a_nic_with);
        // Where the ends are fused differently, the NICs of the smaller serve again, in turn.
        if self.from.count() > self.to.count() {
            add(&|a, b| a.from.nic == b.from.nic);
        } else if self.from.count() < self.to.count() {
            add(&|a, b| a.to.nic == b.to.nic);
        }
        rails
    }

    fn cost(&self, rails: &[&Entry]) -> RouteCost {
        let tiers = rails.iter().map(|rail| self.tier(&rail.candidate));
        let penalties = rails.iter().map(|rail| rail.candidate.penalty);
        let standby_ranks = rails.iter().map(|rail| self.standby_rank(&rail.candidate));
        RouteCost {
            tier: tiers.max().unwrap_or(u8::MAX),
            rails: Reverse(rails.len()),
            penalty: penalties.max().unwrap_or(0),
            standby_rank: standby_ranks.max().unwrap_or(0),
        }
    }
}

impl RouteTable {
    /// Takes the candidates of the moment. `absence` says why a route is no longer among them.
    pub fn update(
        &mut self,
        mut candidates: Vec<Candidate>,
        absence: impl Fn(&Route) -> Error,
        now: Instant,
    ) {
        let in_classes = self
            .classes
            .iter()
            .flat_map(|&it| in_class(&candidates, it));
        candidates.extend(Vec::from_iter(in_classes));
        let offered: HashSet<_> = candidates.iter().map(|new| new.route).collect();
        let known = self.entries.iter().map(|entry| *entry.route());
        let positions: HashMap<_, usize> = known.zip(0..).collect();
        for entry in self.entries.iter_mut().filter(|entry| entry.is_present()) {
            let is_kept = entry.users > 0 && is_listed_among(entry.route(), candidates.iter());
            if !offered.contains(entry.route()) && !is_kept {
                if entry.record.was_tried() {
                    let cause = absence(entry.route());
                    entry.record.evict(cause, now);
                }
                entry.record.state = RouteState::Absent;
                if let Some(probe) = &mut entry.probe {
                    probe.is_stale = true;
                }
            }
        }
        let is_new = |route: &&Route| !positions.contains_key(route);
        self.entries
            .reserve_exact(offered.iter().filter(is_new).count());
        // A peer info may list an address twice.
        let mut unseen = offered;
        for mut candidate in candidates {
            if !unseen.remove(&candidate.route) {
                continue;
            }
            candidate.replaces_a_nic = self.replaces_a_nic(&candidate.route);
            match positions.get(&candidate.route) {
                Some(&at) => self.entries[at].renew(candidate, now),
                None => self.entries.push(Entry::new(candidate)),
            }
        }
        let is_history = |entry: &Entry| !entry.is_present() && entry.users == 0;
        let absent = self.entries.iter().filter(|entry| is_history(entry));
        let mut surplus = absent.count().saturating_sub(MAX_ABSENT);
        self.entries.retain(|entry| {
            let goes = surplus > 0 && is_history(entry);
            surplus -= usize::from(goes);
            !goes
        });
    }

    /// Gives a traffic class RDMA routes of its own, unless it has them.
    pub fn add_class(&mut self, class: u8) {
        if class != 0 && !self.classes.contains(&class) {
            self.classes.push(class);
            let present = self.entries.iter().filter(|entry| entry.is_present());
            let candidates: Vec<_> = present.map(|entry| entry.candidate).collect();
            (self.entries).extend(in_class(&candidates, class).map(Entry::new));
        }
    }

    /// Every route, in no particular order.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The entry of that route.
    pub fn entry(&self, route: &Route) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.route() == route)
    }

    /// The entry of that route, to be changed.
    pub fn entry_mut(&mut self, route: &Route) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| entry.route() == route)
    }

    /// Whether a link on these routes should move to better ones that work.
    pub fn has_better(
        &self,
        constraints: &RouteConstraints,
        routes: &[Route],
        now: Instant,
    ) -> bool {
        self.best_cost(constraints, now) < self.cost(constraints, routes)
    }

    /// Whether a route of the same transport ranks in a tier before these, and is not known to fail.
    pub fn may_have_better(
        &self,
        constraints: &RouteConstraints,
        routes: &[Route],
        now: Instant,
    ) -> bool {
        let tier = self.cost(constraints, routes).tier;
        self.ranked(constraints, now).into_iter().any(|entry| {
            entry.route().transport() == routes[0].transport()
                && !entry.has_failed()
                && constraints.tier(&entry.candidate) < tier
        })
    }

    /// The cost of the best routes that work. Held ones count only as better than TCP.
    pub fn best_cost(&self, constraints: &RouteConstraints, now: Instant) -> RouteCost {
        let cost = constraints.cost(&self.best(constraints, now));
        if cost.tier > HELD_RDMA_TIER && self.has_working_rdma(constraints, now) {
            let tier = HELD_RDMA_TIER;
            return RouteCost { tier, ..cost };
        }
        cost
    }

    /// Whether a link on `current` should go back to `other`.
    pub fn is_better(
        &self,
        constraints: &RouteConstraints,
        other: &[Route],
        current: &[Route],
        now: Instant,
    ) -> bool {
        let is_on_tcp = current.iter().any(|route| route.fabric == Fabric::Ip);
        let is_ready = |it: &Entry| !it.record.is_held(now) || is_on_tcp && it.outranks_tcp();
        (other.iter()).all(|route| self.entry(route).is_some_and(is_ready))
            && self.cost(constraints, other) < self.cost(constraints, current)
    }

    /// The first error, if every route has failed `since` then in a way that waiting cannot cure.
    pub fn lasting_failure(
        &self,
        constraints: &RouteConstraints,
        since: Instant,
    ) -> Option<&Error> {
        let errors = self.ranked(constraints, since).into_iter().map(|entry| {
            let has_failed = matches!(entry.record.state, RouteState::Failed { at } if at >= since);
            let error = entry.record.last_error();
            error.filter(|error| has_failed && error.is_permanent())
        });
        errors.collect::<Option<Vec<_>>>()?.first().copied()
    }

    /// Whether a route that the constraints admit works, held or not.
    pub fn has_working_route(&self, constraints: &RouteConstraints) -> bool {
        let mut working = self.entries.iter().filter(|entry| entry.record.works());
        working.any(|entry| constraints.admits(entry.route()))
    }

    /// Whether the network seems to drop link-local traffic: such a route has failed and none has
    /// ever worked, while another route of the same fabric works.
    pub fn link_local_fails(&self) -> bool {
        let link_local = || self.entries.iter().filter(|it| it.route().is_link_local());
        let works_otherwise = |failed: &Entry| {
            let mut working = self.entries.iter().filter(|it| it.record.works());
            working.any(|it| it.route().fabric == failed.route().fabric)
        };
        link_local().all(|it| !it.record.has_worked)
            && link_local().any(|it| it.has_failed() && works_otherwise(it))
    }

    /// The sources that the last update had for a TCP address, less those that `sender` has lost.
    pub fn known_sources(&self, to: IpAddr, sender: &PeerInfo) -> Vec<Source> {
        let mut sources = Vec::new();
        for entry in self.entries.iter().filter(|entry| entry.is_present()) {
            let Candidate { route, binding, .. } = entry.candidate;
            let ip = route.from.ip;
            let source = Source { ip, binding };
            if (route.fabric, route.to.ip) == (Fabric::Ip, to)
                && !sources.contains(&source)
                && sender.absence(Fabric::Ip, route.from).is_none()
            {
                sources.push(source);
            }
        }
        sources
    }

    /// Why shared memory does not work, if the peer is on this machine.
    pub fn local_failure(&self) -> Option<&Error> {
        let mut entries = self.entries.iter();
        let local = entries.find(|entry| entry.route().fabric == Fabric::Local)?;
        local.record.last_error().filter(|_| !local.record.works())
    }

    /// Whether any route that the constraints admit is offered.
    pub fn has_candidates(&self, constraints: &RouteConstraints) -> bool {
        let mut present = self.entries.iter().filter(|entry| entry.is_present());
        present.any(|entry| constraints.admits(entry.route()))
    }

    /// Each route that was tried, with its history.
    pub fn explain(
        &self,
        constraints: &RouteConstraints,
        name: impl Fn(&Route) -> String,
        now: Instant,
    ) -> Vec<String> {
        let mut tried: Vec<_> = (self.entries.iter())
            .filter(|entry| entry.record.was_tried() || entry.probe.is_some())
            .filter(|entry| constraints.admits(entry.route()))
            .collect();
        tried.sort_by_key(|entry| (!entry.record.has_worked, entry.rank(constraints)));
        let explain = |entry: &&Entry| entry.explain(&name, now);
        let mut lines: Vec<_> = tried.iter().take(MAX_EXPLAINED).map(explain).collect();
        if tried.len() > MAX_EXPLAINED {
            lines.push(format!("and {} more", tried.len() - MAX_EXPLAINED));
        }
        lines
    }

    fn best(&self, constraints: &RouteConstraints, now: Instant) -> Vec<&Entry> {
        // Every link asks, and of hundreds of routes only a few have ever been needed.
        let proven = self.entries.iter().filter(|entry| entry.record.has_worked);
        let ranked = constraints.rank(proven, now);
        // One repair brings back all addresses of a NIC, and should cost one migration.
        let is_early = |entry: &Entry| ranked.iter().any(|other| entry.awaits(other, now));
        let is_ready = |entry: &&Entry| entry.record.is_trusted(now) && !is_early(entry);
        constraints.path_set(ranked.iter().copied().filter(is_ready))
    }

    /// The cost of a link on these routes.
    pub fn cost(&self, constraints: &RouteConstraints, routes: &[Route]) -> RouteCost {
        let routes = distinct(routes);
        let rails: Vec<_> = routes.iter().filter_map(|it| self.entry(it)).collect();
        constraints.cost(&rails)
    }

    fn ranked(&self, constraints: &RouteConstraints, now: Instant) -> Vec<&Entry> {
        let has_intrusive = self.entries.iter().any(|it| it.candidate.is_intrusive);
        let may_intrude = has_intrusive && self.may_intrude(constraints.class);
        let is_allowed =
            |entry: &&Entry| may_intrude || !entry.candidate.is_intrusive || entry.record.works();
        constraints.rank(self.entries.iter().filter(is_allowed), now)
    }

    /// Whether intrusive routes may be probed. They may once every other RDMA route has failed, and
    /// TCP between the same addresses shows no life either: the traffic that a probe could disturb
    /// is then broken anyway.
    pub fn may_intrude(&self, class: u8) -> bool {
        let harmless = |is_rdma: bool| {
            self.entries.iter().filter(move |it| {
                let is_of_kind = it.route().is_rdma() == is_rdma && it.route().is_in_class(class);
                it.is_present() && !it.candidate.is_intrusive && is_of_kind
            })
        };
        if !harmless(true).all(Entry::has_failed) {
            return false;
        }
        let ips = |entry: &Entry| (entry.route().from.ip, entry.route().to.ip);
        harmless(false).all(|tcp| {
            // Nobody probes every TCP route, so a failure of the RDMA route must do as evidence.
            let is_dead =
                |rdma: &Entry| tcp.has_failed() || !tcp.record.works() && rdma.record.has_worked;
            harmless(true).filter(|it| ips(it) == ips(tcp)).all(is_dead)
        })
    }
}

impl Entry {
    fn new(candidate: Candidate) -> Self {
        Self {
            candidate,
            record: LazyRecord::default(),
            probe: None,
            users: 0,
            standby: StandbyState::None,
        }
    }

    /// The entry's route.
    pub fn route(&self) -> &Route {
        &self.candidate.route
    }

    /// Whether both of the route's addresses are still offered.
    pub fn is_present(&self) -> bool {
        self.record.state != RouteState::Absent
    }

    /// Whether the route has worked, or joins NICs of the same position, as rails usually do.
    fn is_likely(&self) -> bool {
        let is_along_a_rail = self.route().from.nic == self.route().to.nic;
        self.record.has_worked || is_along_a_rail && self.is_expected()
    }

    fn nics(&self) -> (Option<NicId>, Option<NicId>) {
        (self.route().from.nic, self.route().to.nic)
    }

    /// Whether `other` is a better address on the same NICs that has worked.
    fn yields_to(&self, other: &Entry) -> bool {
        other.candidate.penalty < self.candidate.penalty
            && other.nics() == self.nics()
            && other.record.has_worked
    }

    /// Notes that the route is still offered, or is offered again.
    fn renew(&mut self, candidate: Candidate, now: Instant) {
        // The sockets that were opened without that binding now leave by another NIC.
        if candidate.binding == Binding::Device
            && self.candidate.binding != Binding::Device
            && self.record.works()
        {
            let cause = Error::path("the kernel's route to the peer has changed");
            self.record.evict(cause, now);
        }
        self.candidate = candidate;
        if !self.is_present() {
            self.record.state = RouteState::Unknown;
        }
    }

    fn explain(&self, name: impl Fn(&Route) -> String, now: Instant) -> String {
        let name = name(self.route());
        if self.record.works() && self.users > 0 {
            format!("{name}: in use, and no probe has failed on it yet")
        } else if self.record.was_tried() {
            format!("{name}: {}", self.record.history(now))
        } else {
            format!("{name}: its probe has had no answer yet")
        }
    }

    fn has_failed(&self) -> bool {
        matches!(self.record.state, RouteState::Failed { .. })
    }

    /// Whether to wait for `other`, a better address on the same NICs. One that came back in time
    /// is awaited to the end of its hold. That hold may be the longer one, since the address in use
    /// sees more of a NIC's flaps.
    fn awaits(&self, other: &Entry, now: Instant) -> bool {
        let back = match other.record.state {
            RouteState::Works { since, .. } => since,
            _ => now,
        };
        self.yields_to(other)
            && !other.record.is_trusted(now)
            && (self.record.trusted_from()).is_some_and(|time| back < time + SIBLING_TIME)
    }

    fn rank(&self, constraints: &RouteConstraints) -> impl Ord + use<> {
        let candidate = &self.candidate;
        let (from, to) = (self.route().from.nic, self.route().to.nic);
        // Rails usually join NICs of the same position.
        let likelihood = (Reverse(candidate.nearness / 8), from != to);
        let distance = constraints.from.distance(from) + constraints.to.distance(to);
        let rest = (Reverse(candidate.nearness), candidate.binding, from, to);
        let tier = constraints.tier(candidate);
        let cost = (candidate.penalty, constraints.standby_rank(candidate));
        (tier, cost, likelihood, distance, rest)
    }
}

/// The RDMA candidates of class 0, in another class.
fn in_class(candidates: &[Candidate], class: u8) -> impl Iterator<Item = Candidate> {
    let rdma = (candidates.iter()).filter(|it| it.route.is_rdma() && it.route.class == 0);
    rdma.map(move |&candidate| Candidate {
        route: Route {
            class,
            ..candidate.route
        },
        ..candidate
    })
}
