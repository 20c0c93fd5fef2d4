//! The sender's background work for a peer session: the route table follows the peer infos, failed
//! routes are probed again, and standbys get control paths.

use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use async_lock::SemaphoreGuardArc;
use futures_lite::{FutureExt, future};

use super::Peer;
use crate::error::{Error, Kind, Result};
use crate::protocol::info::PeerInfo;
use crate::protocol::message::Message;
use crate::protocol::route::reach::{self, Reach};
use crate::protocol::route::{self, Candidate, Route};
use crate::protocol::route_table::{Maintenance, RouteTable};

/// Without netlink, how often the kernel's routes are looked up again while some route is missed.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
/// After this much work on refreshes, the process makes none for as long again. One event starts a
/// refresh for every peer, on the thread that also has to fail their links over.
const REFRESH_SLICE: Duration = Duration::from_millis(2);
/// Bounds the work of a peer session whose routes change all the time.
const MIN_PAUSE: Duration = Duration::from_millis(10);
/// RDMA standbys are probed once no link of the process has been setting up for this long, so that
/// their firmware commands delay no link.
const QUIET_TIME: Duration = Duration::from_millis(200);
/// The longest pause before a probe for which the process had no room is tried again.
const CROWDED_PAUSE: Duration = Duration::from_secs(1);

impl Peer {
    /// Returns when the peer session has ended.
    pub(super) async fn run(self: &Arc<Self>) {
        let handle = |message| {
            if let Message::DrainQuery { number, nics } = message {
                self.answer_drain_query(number, nics);
                return Ok(());
            }
            let (Message::Probing { number, .. } | Message::Probed { number, .. }) = message else {
                return Err(Error::violation("a sender's message"));
            };
            if let Some(probe) = self.routing.lock().probes.get(&number) {
                let _ = probe.unbounded_send(message);
            }
            Ok(())
        };
        let background = (self.follow_infos().or(self.maintain_stream()))
            .or(self.maintain_exit_watch())
            .or(self.maintain_routes())
            .or(self.prove_standbys());
        self.session.run(handle, background).await;
    }

    /// Also follows the kernel's routes, on which the candidates depend as much.
    async fn follow_infos(&self) {
        let context = &self.session.context;
        let mut rerouted = context.network.rerouted.listen();
        let mut is_stale = false;
        loop {
            let changed = self.session.changed.listen();
            let known = self.routing.lock().infos.as_ref().map(identity);
            is_stale |= self.session.infos().as_ref().map(identity) != known;
            if is_stale && self.refresh_routes_in_turn().await.is_err() {
                context.runtime.sleep(REFRESH_INTERVAL / 10).await;
                continue;
            }
            let is_rerouted = async {
                (&mut rerouted).await;
                true
            };
            let is_not = async {
                changed.await;
                false
            };
            is_stale = is_rerouted.or(is_not).await;
            if is_stale {
                rerouted = context.network.rerouted.listen();
            }
        }
    }

    async fn refresh_routes_in_turn(&self) -> Result<()> {
        let context = &self.session.context;
        let turn = context.network.lookup_lock.lock();
        let mut spent = turn.or(self.follow_infos_without_lookups()).await;
        let began = Instant::now();
        let outcome = self.refresh_routes();
        *spent += began.elapsed();
        if *spent >= REFRESH_SLICE {
            *spent = Duration::ZERO;
            context.runtime.sleep(REFRESH_SLICE).await;
        }
        outcome
    }

    /// Applies each new peer info with the sources that are known, so that links leave a failed NIC
    /// without waiting for their peer's turn. Never returns.
    async fn follow_infos_without_lookups<T>(&self) -> T {
        loop {
            let changed = self.session.changed.listen();
            let known = self.routing.lock().infos.as_ref().map(identity);
            // The first refresh is left to `handshake`, which waits for no turn.
            if let Some(infos) = self.session.infos()
                && known.is_some_and(|known| known != identity(&infos))
            {
                let (ours, theirs) = &infos;
                let candidates = self.with_route_table(|route_table| {
                    let mut found =
                        route::candidates(ours, theirs, |ip| route_table.known_sources(ip, ours));
                    reach::judge(&mut found, (ours, theirs), |from, to| {
                        route_table.known_reach(from, to)
                    });
                    found
                });
                self.update_route_table(candidates, infos);
            }
            changed.await;
        }
    }

    /// Brings the route table up to date. Fails if the kernel could not be asked.
    pub(super) fn refresh_routes(&self) -> Result<()> {
        let Some((ours, theirs)) = self.session.infos() else {
            return Ok(());
        };
        let (network, mut failure) = (&self.session.context.network, None);
        let sources_for = |ip| match network.sources(ip) {
            Ok(sources) => sources.iter().map(|(source, _)| *source).collect(),
            Err(cause) => {
                failure = Some(cause);
                Vec::new()
            }
        };
        let mut candidates = route::candidates(&ours, &theirs, sources_for);
        reach::judge(&mut candidates, (&ours, &theirs), |from, to| {
            network.roce_reach(from, to).unwrap_or_else(|cause| {
                failure = Some(cause);
                Reach::Expected
            })
        });
        if let Some(cause) = failure {
            return Err(Error::os("look up a route", cause));
        }
        self.update_route_table(candidates, (ours, theirs));
        Ok(())
    }

    fn update_route_table(
        &self,
        candidates: Vec<Candidate>,
        (ours, theirs): (Arc<PeerInfo>, Arc<PeerInfo>),
    ) {
        warn_of_shared_subnet(&ours, &theirs, false);
        let absence = |route: &Route| {
            let absence = route.absence(&ours, &theirs);
            let error =
                Error::path(absence.unwrap_or("the kernel no longer has that route".into()));
            match route.is_drained(&ours, &theirs) {
                true => error.of_kind(Kind::Drained),
                false => error,
            }
        };
        let (mut routing, now) = (self.routing.lock(), Instant::now());
        routing.route_table.update(candidates, absence, now);
        let infos = (ours, theirs);
        if routing.infos.as_ref().map(identity) != Some(identity(&infos)) {
            (routing.infos, routing.evictions) = (Some(infos), None);
        }
        drop(routing);
        self.notify_links();
    }

    async fn maintain_routes(self: &Arc<Self>) {
        let (session, context) = (&self.session, &self.session.context);
        let mut refreshed = Instant::now();
        loop {
            let changed = self.changed.listen().or(session.changed.listen());
            let now = Instant::now();
            // No probe follows the end of a route's hold, so the links have to be told here.
            self.notify_if_reranked();
            let (due, next) = self.prune_control_paths(now).due(now);
            let misses_a_route = !due.is_empty() || next.is_some();
            if misses_a_route
                && !context.network.has_netlink_events()
                && now >= refreshed + REFRESH_INTERVAL
            {
                refreshed = now;
                let _ = self.refresh_routes();
            }
            if self.with_route_table(RouteTable::link_local_fails)
                && let Some((ours, theirs)) = session.infos()
            {
                warn_of_shared_subnet(&ours, &theirs, true);
            }
            let (deferred, is_crowded) = self.start_due_probes(due).await;
            let released = is_crowded.then(|| context.rdma_probes.released.listen());
            context.runtime.sleep(MIN_PAUSE).await;
            let changed = changed.or(async {
                let Some(route) = deferred else {
                    return future::pending().await;
                };
                self.start_due_probe(route, context.unlikely_probes.acquire_arc().await);
            });
            let changed = changed.or(async {
                match released {
                    Some(released) => _ = context.runtime.within(CROWDED_PAUSE, released).await,
                    None => future::pending().await,
                }
            });
            match next {
                Some(time) => _ = context.runtime.before(time, changed).await,
                None => changed.await,
            }
        }
    }

    /// Returns the first unlikely route that found no permit, which holds up no other route, and
    /// whether the process had no room for some queue pair.
    async fn start_due_probes(self: &Arc<Self>, due: Vec<Route>) -> (Option<Route>, bool) {
        let (context, mut deferred, mut is_crowded) = (&self.session.context, None, false);
        for route in due {
            let permit = match self.with_route_table(|table| table.is_unlikely(&route)) {
                true => context.unlikely_probes.try_acquire_arc(),
                false => Some(context.repair_probes.acquire_arc().await),
            };
            match permit {
                Some(permit) => is_crowded |= !self.start_due_probe(route, permit),
                None => _ = deferred.get_or_insert(route),
            }
        }
        (deferred, is_crowded)
    }

    fn start_due_probe(self: &Arc<Self>, route: Route, permit: SemaphoreGuardArc) -> bool {
        let priority = self.with_route_table(|table| table.background_priority(&route));
        self.start_probe(route, Some(priority), Some(permit))
    }

    /// Discards the control paths that are not worth keeping, and returns the probes to make.
    fn prune_control_paths(&self, now: Instant) -> Maintenance {
        let (mut routing, session) = (self.routing.lock(), &self.session);
        if routing.constraint_sets.is_empty() {
            return Maintenance::default();
        }
        let quiet_from = session.context.activity.last_set_up() + QUIET_TIME;
        let maintenance = routing.route_table.maintenance(
            routing.constraint_sets.keys(),
            self.standbys.is_some().then_some(quiet_from),
            |route| session.path_on(route).is_some(),
            now,
        );
        routing.route_table.mark_standbys(&maintenance.kept);
        self.standbys_marked.notify(1);
        let (ids, routes): (Vec<_>, Vec<_>) = (session.state.lock().paths.iter())
            .map(|path| (path.id, path.route))
            .unzip();
        for index in (routing.route_table).surplus_paths(&maintenance.kept, &routes) {
            session.discard_paths(|path| path.id == ids[index]);
            if let Some(route) = routes[index].filter(Route::is_rdma) {
                session.send(&Message::Retire(route));
            }
        }
        maintenance
    }
}

/// Warns once in the life of the process, since the hosts of a cluster are configured alike.
fn warn_of_shared_subnet(ours: &PeerInfo, theirs: &PeerInfo, link_local_fails: bool) {
    static WARNED: Once = Once::new();
    // Traffic within a host passes no NIC.
    if WARNED.is_completed() || (&ours.host, &ours.machine) == (&theirs.host, &theirs.machine) {
        return;
    }
    for (info, peer) in [(ours, theirs), (theirs, ours)] {
        if let Some(trouble) = info.subnet_trouble(peer, link_local_fails) {
            WARNED.call_once(|| log::warn!("on {}, {trouble}", info.host));
        }
    }
}

/// A peer info is replaced and never changed, so its address identifies its contents.
fn identity((ours, theirs): &(Arc<PeerInfo>, Arc<PeerInfo>)) -> [usize; 2] {
    [ours, theirs].map(|info| Arc::as_ptr(info).addr())
}
