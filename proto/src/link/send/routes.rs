//! One link's view of the route table, which all links to a peer share.

use std::time::{Duration, Instant};

use crate::error::{Error, Fault};
use crate::info::{Nic, PeerInfo};
use crate::route::{Candidate, Route};
use crate::route_table::{Bypassed, Preference, RouteConstraints, RouteTable};

/// The routes to a peer, lent to a [`SendMachine`](super::SendMachine) for one call.
pub struct Routes<'a> {
    /// Every route, with what is known of it.
    pub table: &'a mut RouteTable,
    /// The sender's and the receiver's peer info, once the table has been made from them.
    pub infos: Option<(&'a PeerInfo, &'a PeerInfo)>,
}

/// The routes that a path set lies on, which are counted as in use until it is released.
pub(super) struct Lease {
    pub routes: Vec<Route>,
    /// How often each route had been evicted when the lease began.
    evictions: Vec<u64>,
}

impl Routes<'_> {
    /// Why a link with those constraints has no path.
    pub fn explain(&self, constraints: &RouteConstraints, now: Instant) -> String {
        let history = self.history(constraints, now);
        let Some((a, b)) = self.infos.filter(|_| !constraints.takes_tcp) else {
            return history;
        };
        let ban = if !a.allowed.tcp || !b.allowed.tcp {
            "BRAID_TRANSPORTS"
        } else if [a.fallback_limit, b.fallback_limit].contains(&Some(Duration::ZERO)) {
            "BRAID_FALLBACK_LIMIT=0"
        } else {
            "GPU memory that cannot be staged, or the caller's choice of transport,"
        };
        format!("{history}; {ban} rules out TCP")
    }

    /// Why a link with those constraints has no RDMA path.
    pub fn explain_rdma(&self, constraints: &RouteConstraints, now: Instant) -> String {
        self.history(&rdma_only(constraints), now)
    }

    /// Whether no network joins the two hosts' RDMA ports, and no port that is down could change that.
    pub fn lack_an_rdma_network(&self) -> bool {
        let mut nics = self
            .infos
            .iter()
            .flat_map(|(a, b)| a.nics.iter().chain(&b.nics));
        self.table.lacks_an_rdma_network()
            && !nics.any(|it| it.fabric.is_rdma() && it.problem().is_some())
    }

    /// A NIC that NCCL chose and that `routes` leave out.
    pub fn bypassed(
        &self,
        constraints: &RouteConstraints,
        routes: &[Route],
    ) -> Option<Bypassed<'_>> {
        self.table.bypassed(constraints, routes, self.infos?)
    }

    /// Names a NIC that NCCL chose and that `routes` leave out at a loss, and says why they do.
    pub fn explain_bypass(
        &self,
        constraints: &RouteConstraints,
        routes: &[Route],
        now: Instant,
    ) -> Option<String> {
        let (ours, theirs) = self.infos?;
        let bypassed = self
            .bypassed(constraints, routes)
            .filter(|it| !it.leads_elsewhere)?;
        let cause = bypassed.cause(|route| route.describe(ours, theirs), now);
        Some(format!("{bypassed}: {cause}"))
    }

    /// Lists each route that was tried with its history, and each NIC that offers no route.
    fn history(&self, constraints: &RouteConstraints, now: Instant) -> String {
        let Some((ours, theirs)) = self.infos else {
            return "it has not told its addresses".into();
        };
        let name = |route: &Route| route.describe(ours, theirs);
        let mut lines = self.table.explain(constraints, name, now);
        for info in [ours, theirs] {
            let problems = info.nics.iter().filter_map(Nic::problem);
            for problem in problems.map(|it| format!("on {}, {it}", info.host)) {
                if !lines.iter().any(|line| line.contains(&problem)) {
                    lines.push(problem);
                }
            }
        }
        if ours.has_rdma() && theirs.has_rdma() && !ours.shares_rdma_fabric_with(theirs) {
            lines.push("one host is on InfiniBand and the other on RoCE; see NCCL_IB_HCA".into());
        }
        if lines.is_empty() {
            return "the two hosts have no pair of addresses of one kind".into();
        }
        lines.join("; ")
    }

    /// Whose fault it is, if every route has failed `since` then in a way that waiting cannot cure.
    pub(super) fn permanent_fault(
        &self,
        constraints: &RouteConstraints,
        since: Instant,
    ) -> Option<Fault> {
        let (ours, theirs) = self.infos?;
        if ours.awaits_a_nic() || theirs.awaits_a_nic() {
            return None;
        }
        if self.table.has_candidates(constraints) {
            return Some(self.table.lasting_failure(constraints, since)?.fault());
        }
        // The kernel may yet get a route for TCP.
        (!constraints.takes_tcp).then_some(Fault::Usage)
    }

    pub(super) fn lease(&mut self, rails: &[Candidate]) -> Lease {
        let routes: Vec<_> = rails.iter().map(|rail| rail.route).collect();
        let mut evictions = vec![u64::MAX; routes.len()];
        for (route, evictions) in routes.iter().zip(&mut evictions) {
            if let Some(entry) = self.table.entry_mut(route) {
                entry.add_user();
                *evictions = entry.record.evictions;
            }
        }
        Lease { routes, evictions }
    }

    pub(super) fn release(&mut self, lease: Lease) {
        for route in &lease.routes {
            self.table.release(route);
        }
    }

    /// Why every link has to leave one of the leased routes, if they have to.
    pub(super) fn eviction(&self, lease: &Lease) -> Option<Error> {
        let mut leased = lease.routes.iter().zip(&lease.evictions);
        leased.find_map(|(route, &evictions)| {
            let entry = self.table.entry(route)?;
            let is_evicted = entry.record.evictions != evictions || !entry.is_present();
            entry.record.last_error().filter(|_| is_evicted).cloned()
        })
    }

    /// Whether the route has not answered `since` then, and has failed or has kept its probe waiting
    /// for `time`.
    pub(super) fn is_silent(
        &self,
        route: &Route,
        since: Instant,
        time: Duration,
        now: Instant,
    ) -> bool {
        self.table.entry(route).is_none_or(|entry| {
            let is_late = self.table.probe_silence(entry, now) >= Some(time);
            !entry.record.was_probed_after(since) && (is_late || !entry.record.works())
        })
    }
}

pub(super) fn rdma_only(constraints: &RouteConstraints) -> RouteConstraints {
    RouteConstraints {
        takes_tcp: false,
        shared_memory: Preference::Never,
        ..*constraints
    }
}
