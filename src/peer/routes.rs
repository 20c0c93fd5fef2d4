//! The sending side of a peer session, which knows the routes and chooses among them for its links.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use async_lock::{Semaphore, SemaphoreGuard, SemaphoreGuardArc};
use event_listener::Event;
use futures_channel::mpsc;
use parking_lot::Mutex;

use super::PeerSession;
use super::claim::Demand;
use crate::error::{Error, Fault, Result};
use crate::protocol::handshake::ProcessId;
use crate::protocol::info::PeerInfo;
use crate::protocol::message::Message;
use crate::protocol::route::{Candidate, Route};
use crate::protocol::route_table::{Plan, Preference, RouteConstraints, RouteQuery, RouteTable};

/// How often a search looks at the time while checks are under way.
const SEARCH_STEP: Duration = Duration::from_millis(10);
/// Enough to hide the round trips. More would only wake each other, and overrun the peer's backlog.
pub(super) const MIGRATIONS_AT_ONCE: usize = 32;

pub struct Peer {
    pub session: Arc<PeerSession>,
    pub(super) process: ProcessId,
    pub(super) routing: Mutex<Routing>,
    /// What is known of a route, or what links wish for.
    pub changed: Event,
    /// Of those changes, the few that may move a link: an eviction, or another best route.
    pub shifted: Event,
    set_ups: Semaphore,
    /// Without it, no standby has a control path.
    pub(super) standbys: Option<SemaphoreGuardArc>,
    /// One link at a time presents its ticket, until one is let in.
    pub(super) handshake_lock: async_lock::Mutex<()>,
    pub(super) connecting_links: AtomicUsize,
    next_number: AtomicU64,
    pub(super) since: Instant,
}

#[derive(Default)]
pub(super) struct Routing {
    pub route_table: RouteTable,
    /// Those that the route table was made from.
    pub infos: Option<(Arc<PeerInfo>, Arc<PeerInfo>)>,
    pub constraint_sets: HashMap<RouteConstraints, Demand>,
    /// Of all routes, when the links were last told. `None` once the peer infos have changed.
    pub evictions: Option<u64>,
    /// The RDMA probes that wait for mail.
    pub probes: HashMap<u64, mpsc::UnboundedSender<Message>>,
}

/// The routes that a link's paths lie on.
pub struct Lease {
    peer: Arc<Peer>,
    pub routes: Vec<Route>,
    evictions: Vec<u64>,
}

impl Peer {
    pub(super) fn new(session: Arc<PeerSession>, process: ProcessId) -> Arc<Self> {
        Arc::new(Self {
            standbys: session.context.permit_for_standbys(),
            session,
            process,
            routing: Mutex::default(),
            changed: Event::new(),
            shifted: Event::new(),
            set_ups: Semaphore::new(MIGRATIONS_AT_ONCE),
            handshake_lock: async_lock::Mutex::new(()),
            connecting_links: AtomicUsize::new(0),
            next_number: AtomicU64::new(0),
            since: Instant::now(),
        })
    }

    /// For a link or a probe.
    pub fn next_number(&self) -> u64 {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }

    pub async fn turn_to_set_up(&self) -> SemaphoreGuard<'_> {
        self.set_ups.acquire().await
    }

    pub(super) fn tell_links(&self) {
        self.changed.notify(usize::MAX);
        self.mind_shift();
    }

    /// Thousands of links may listen, so a probe that changes nothing for them must not wake them.
    pub(super) fn mind_shift(&self) {
        let (routing, now) = (&mut *self.routing.lock(), Instant::now());
        let entries = routing.route_table.entries().iter();
        let evictions = entries.map(|entry| entry.record.evictions).sum();
        let mut has_shifted = routing.evictions.replace(evictions) != Some(evictions);
        for (constraints, demand) in &mut routing.constraint_sets {
            let best = routing.route_table.best_cost(constraints, now);
            has_shifted |= demand.best.replace(best) != Some(best);
        }
        if has_shifted {
            self.shifted.notify(usize::MAX);
        }
    }

    pub fn lease(self: &Arc<Self>, rails: &[Candidate]) -> Lease {
        let routes: Vec<_> = rails.iter().map(|rail| rail.route).collect();
        let route_table = &mut self.routing.lock().route_table;
        let evictions = routes.iter().map(|route| {
            route_table.entry_mut(route).map_or(u64::MAX, |entry| {
                entry.users += 1;
                entry.record.evictions
            })
        });
        Lease {
            peer: self.clone(),
            evictions: evictions.collect(),
            routes,
        }
    }

    /// Finds rails that have just been shown to work, however long that takes. Each time that all
    /// routes have failed it calls `when_stranded`, whose error ends the search. `None` if only
    /// shunned routes are left.
    pub async fn search(
        self: &Arc<Self>,
        query: &RouteQuery,
        mut when_stranded: impl FnMut() -> Result<()>,
    ) -> Result<Option<Vec<Candidate>>> {
        loop {
            let (changed, now) = (self.changed.listen(), Instant::now());
            let plan = self.routing.lock().route_table.plan(query, now);
            match plan {
                Plan::Ready(rails) => return Ok(Some(rails)),
                Plan::Wait { hopeless: true, .. } if !query.excluded.is_empty() => return Ok(None),
                Plan::Wait { hopeless: true, .. } => {
                    when_stranded()?;
                    changed.await;
                }
                Plan::Wait { check, needed, .. } => {
                    for (position, route) in check.into_iter().enumerate() {
                        if position < needed {
                            self.start_probe(route, None);
                        } else if let Some(permit) =
                            self.session.context.speculations.try_acquire_arc()
                        {
                            self.start_probe(route, Some(permit));
                        }
                    }
                    // A stopped peer may keep us here for hours.
                    let step = SEARCH_STEP.max((now - query.began) / 16);
                    let step = step.min(query.patience / 4).max(SEARCH_STEP);
                    self.session.context.runtime.within(step, changed).await;
                }
            }
        }
    }

    pub fn with_route_table<T>(&self, look: impl FnOnce(&RouteTable) -> T) -> T {
        look(&self.routing.lock().route_table)
    }

    /// Tells every link on that route to leave it.
    pub fn evict(&self, route: &Route, cause: Error) {
        if let Some(entry) = self.routing.lock().route_table.entry_mut(route) {
            entry.record.evict(cause, Instant::now());
        }
        self.tell_links();
    }

    /// Keeps links from choosing that route until it has been checked again.
    pub fn distrust(&self, route: &Route, cause: Error) {
        if let Some(entry) = self.routing.lock().route_table.entry_mut(route) {
            entry.record.fail(cause, Instant::now());
        }
        self.tell_links();
    }

    /// Whether the route has not answered `since` then, and has failed or kept a check waiting for
    /// `time`.
    pub fn is_silent(&self, route: &Route, since: Instant, time: Duration) -> bool {
        self.routing
            .lock()
            .route_table
            .entry(route)
            .is_none_or(|entry| {
                let silent_since = entry.probe.and_then(|check| check.silent_since);
                let is_late = silent_since.is_some_and(|since| since.elapsed() >= time);
                !entry.record.was_checked_after(since) && (is_late || !entry.record.works())
            })
    }

    /// The error of a link that has no route for a reason that waiting cannot cure.
    pub fn lasting_failure(&self, constraints: &RouteConstraints, since: Instant) -> Option<Error> {
        let routing = self.routing.lock();
        let (ours, theirs) = routing.infos.as_ref()?;
        let fault = match routing.route_table.has_candidates(constraints) {
            _ if ours.awaits_a_nic() || theirs.awaits_a_nic() => return None,
            true => routing
                .route_table
                .lasting_failure(constraints, since)?
                .fault(),
            false if constraints.takes_tcp => return None,
            false => Fault::Usage,
        };
        let host = theirs.host.clone();
        drop(routing);
        Some(Error::cannot_link(fault, &host, &self.explain(constraints)))
    }

    /// Whether a link on `routes` would leave out a NIC that NCCL chose, at a loss.
    pub fn bypasses_a_nic(&self, constraints: &RouteConstraints, routes: &[Route]) -> bool {
        let routing = self.routing.lock();
        let infos = routing.infos.as_ref();
        infos.is_some_and(|(ours, theirs)| {
            routing
                .route_table
                .bypassed(constraints, routes, (ours, theirs))
                .is_some()
        })
    }

    /// Names that NIC, and says why it is left out.
    pub fn explain_bypass(
        &self,
        constraints: &RouteConstraints,
        routes: &[Route],
    ) -> Option<String> {
        let routing = self.routing.lock();
        let (ours, theirs) = routing.infos.as_ref()?;
        let bypassed = routing
            .route_table
            .bypassed(constraints, routes, (ours, theirs))?;
        Some(format!(
            "{} on {}, which NCCL chose: {}",
            bypassed.info.nic(bypassed.nic)?.name,
            bypassed.info.host,
            bypassed.cause(|route| route.describe(ours, theirs), Instant::now())
        ))
    }

    /// Why shared memory is not to be had, if the peer is on this machine.
    pub fn explain_local(&self) -> Option<Error> {
        self.with_route_table(|route_table| route_table.local_failure().cloned())
    }

    pub fn explain_rdma(&self, constraints: &RouteConstraints) -> String {
        self.history(&RouteConstraints {
            takes_tcp: false,
            shared_memory: Preference::Never,
            ..*constraints
        })
    }

    /// Why a link with that wish has no path.
    pub fn explain(&self, constraints: &RouteConstraints) -> String {
        let (history, infos) = (self.history(constraints), self.session.infos());
        let ban = match infos.filter(|_| !constraints.takes_tcp) {
            None => return history,
            Some((a, b)) if !a.allowed.tcp || !b.allowed.tcp => "BRAID_TRANSPORTS",
            Some((a, b))
                if [a.fallback_limit, b.fallback_limit].contains(&Some(Duration::ZERO)) =>
            {
                "BRAID_FALLBACK_LIMIT=0"
            }
            Some(_) => "GPU memory that cannot be staged, or the caller's choice of transport,",
        };
        format!("{history}; {ban} rules out TCP")
    }

    /// Each route that was tried with its history, and each NIC that offers none.
    fn history(&self, constraints: &RouteConstraints) -> String {
        let routing = self.routing.lock();
        let Some((ours, theirs)) = &routing.infos else {
            return "it has not told its addresses".into();
        };
        let name = |route: &Route| route.describe(ours, theirs);
        let mut lines = routing
            .route_table
            .explain(constraints, name, Instant::now());
        for info in [ours, theirs] {
            let problems = info
                .nics
                .iter()
                .filter_map(|nic| nic.addresses.as_ref().err());
            for problem in problems.map(|it| format!("on {}, {}", info.host, it.reason())) {
                if !lines.iter().any(|line| line.contains(&problem)) {
                    lines.push(problem);
                }
            }
        }
        if ours.has_rdma() && theirs.has_rdma() && !ours.shares_rdma_fabric_with(theirs) {
            lines.push("one host is on InfiniBand and the other on RoCE; see NCCL_IB_HCA".into());
        }
        match lines.is_empty() {
            true => "the two hosts have no pair of addresses of one kind".into(),
            false => lines.join("; "),
        }
    }
}

impl Lease {
    /// Why one of its routes is to be left, if one is.
    pub fn eviction(&self) -> Option<Error> {
        let route_table = &self.peer.routing.lock().route_table;
        let mut leased = self.routes.iter().zip(&self.evictions);
        leased.find_map(|(route, &evictions)| {
            let entry = route_table.entry(route)?;
            let is_over = entry.record.evictions != evictions || !entry.is_present();
            entry.record.last_error().filter(|_| is_over).cloned()
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let route_table = &mut self.peer.routing.lock().route_table;
        for route in &self.routes {
            if let Some(entry) = route_table.entry_mut(route) {
                entry.users = entry.users.saturating_sub(1);
            }
        }
    }
}
