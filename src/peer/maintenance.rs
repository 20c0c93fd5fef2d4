//! The sender's maintenance of a peer session: its route table follows the peer infos, failed routes are tried again,
//! and standbys have control paths.

use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use futures_lite::{FutureExt, future};

use super::Peer;
use crate::error::{Error, Result};
use crate::protocol::info::PeerInfo;
use crate::protocol::message::Message;
use crate::protocol::route::{self, Candidate, Route};
use crate::protocol::route_table::RouteTable;

/// Without netlink, how often the kernel's routes are looked up again while some route is missed.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
/// After this much work on surveys, the process makes none for as long again. One event starts a
/// refresh_routes of every peer, on the thread that also has to fail their links over.
const REFRESH_SLICE: Duration = Duration::from_millis(2);
/// Bounds the work of a peer session whose routes change all the time.
const MIN_PAUSE: Duration = Duration::from_millis(10);

impl Peer {
    /// Returns when the peer session is over.
    pub(super) async fn keep(self: Arc<Self>) {
        let control_channel = async {
            while let Some(message) = self.session.next_message().await {
                let (Message::Probing { number } | Message::Probed { number, .. }) = message else {
                    self.session
                        .break_off(Error::violation("a sender's message"));
                    continue;
                };
                if let Some(probe) = self.routing.lock().probes.get(&number) {
                    let _ = probe.unbounded_send(message);
                }
            }
        };
        let maintenance = self
            .follow_infos()
            .or(self.clone().maintain_stream())
            .or(self.maintain_exit_watch())
            .or(self.maintain_routes());
        control_channel.or(maintenance).await;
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
    /// without waiting for their peer's turn. It never returns.
    async fn follow_infos_without_lookups<T>(&self) -> T {
        loop {
            let changed = self.session.changed.listen();
            let known = self.routing.lock().infos.as_ref().map(identity);
            // The first refresh_routes is left to `introduce`, which waits for no turn.
            if let Some(infos) = self.session.infos()
                && known.is_some_and(|known| known != identity(&infos))
            {
                let (ours, theirs) = &infos;
                let candidates = self.with_route_table(|route_table| {
                    route::candidates(ours, theirs, |ip| route_table.known_sources(ip, ours))
                });
                self.update_route_table(candidates, infos);
            }
            changed.await;
        }
    }

    /// Brings the route table up to date. It fails if the kernel could not be asked.
    pub(super) fn refresh_routes(&self) -> Result<()> {
        let Some((ours, theirs)) = self.session.infos() else {
            return Ok(());
        };
        let mut failure = None;
        let sources_for = |ip| match self.session.context.network.sources(ip) {
            Ok(sources) => sources.iter().map(|(source, _)| *source).collect(),
            Err(cause) => {
                failure = Some(cause);
                Vec::new()
            }
        };
        let candidates = route::candidates(&ours, &theirs, sources_for);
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
            Error::path(absence.unwrap_or("the kernel no longer has that route".into()))
        };
        let mut routing = self.routing.lock();
        routing
            .route_table
            .update(candidates, absence, Instant::now());
        let infos = (ours, theirs);
        if routing.infos.as_ref().map(identity) != Some(identity(&infos)) {
            (routing.infos, routing.evictions) = (Some(infos), None);
        }
        drop(routing);
        self.tell_links();
    }

    async fn maintain_routes(self: &Arc<Self>) {
        let (session, runtime) = (&self.session, &self.session.context.runtime);
        let mut surveyed = Instant::now();
        loop {
            let changed = self.changed.listen().or(session.changed.listen());
            let now = Instant::now();
            // A route whose hold is over gets no further check that would tell of it.
            self.mind_shift();
            let mut checks = self.prune(now);
            checks.sort_by_key(|(due, _)| *due);
            let must_poll = !checks.is_empty() && !session.context.network.has_netlink_events();
            if must_poll && now >= surveyed + REFRESH_INTERVAL {
                surveyed = now;
                let _ = self.refresh_routes();
            }
            if self.with_route_table(RouteTable::link_local_fails)
                && let Some((ours, theirs)) = session.infos()
            {
                warn_of_shared_subnet(&ours, &theirs, true);
            }
            let waiting = checks.split_off(checks.partition_point(|(due, _)| *due <= now));
            let (next, mut crowded_out) = (waiting.first().map(|(due, _)| *due), None);
            for (_, route) in checks {
                let is_long_shot = self.with_route_table(|route_table| {
                    let record = route_table.entry(&route).map(|entry| &entry.record);
                    record.is_some_and(|record| record.was_tried() && !record.has_worked)
                });
                let permit = match is_long_shot {
                    true => session.context.unlikely_probes.try_acquire_arc(),
                    false => Some(session.context.repair_probes.acquire_arc().await),
                };
                match permit {
                    Some(permit) => self.start_probe(route, Some(permit)),
                    None => crowded_out = crowded_out.or(Some(route)),
                }
            }
            runtime.sleep(MIN_PAUSE).await;
            let changed = changed.or(async {
                let Some(route) = crowded_out else {
                    return future::pending().await;
                };
                self.start_probe(
                    route,
                    Some(session.context.unlikely_probes.acquire_arc().await),
                );
            });
            match next {
                Some(due) => _ = runtime.before(due, changed).await,
                None => changed.await,
            }
        }
    }

    /// Ends the control paths that are not worth keeping. Returns the checks to make, and when.
    fn prune(&self, now: Instant) -> Vec<(Instant, Route)> {
        let (routing, session) = (self.routing.lock(), &self.session);
        if routing.constraint_sets.is_empty() {
            return Vec::new();
        }
        let has_control_path = |route: &Route| session.path_on(route).is_some();
        let maintenance = routing.route_table.maintenance(
            routing.constraint_sets.keys(),
            self.standbys.is_some(),
            has_control_path,
            now,
        );
        let entry = |route: &Route| routing.route_table.entry(route);
        let is_sound = |route: &Route| {
            !route.is_rdma()
                && has_control_path(route)
                && entry(route).is_some_and(|it| it.record.works())
        };
        let (newest_stream, has_sound_tcp) = (
            session.newest_stream(),
            maintenance.kept.iter().any(is_sound),
        );
        let discarded = session.discard_paths(|path| match path.route {
            // The newest may be there because the others are silent.
            _ if Some(path.id) == newest_stream && (path.route.is_none() || !has_sound_tcp) => {
                false
            }
            None => true,
            Some(route) => {
                !maintenance.kept.contains(&route)
                    && entry(&route).is_none_or(|it| it.probe.is_none())
            }
        });
        for route in discarded.into_iter().filter(Route::is_rdma) {
            session.send(&Message::Retire(route));
        }
        maintenance.checks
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

fn identity((ours, theirs): &(Arc<PeerInfo>, Arc<PeerInfo>)) -> [usize; 2] {
    [ours, theirs].map(|info| Arc::as_ptr(info).addr())
}
