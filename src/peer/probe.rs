//! Probes a route: full-size packets must cross it both ways. The connection that carried them
//! stays, as the route's control path.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_lock::SemaphoreGuardArc;
use futures_lite::FutureExt;

use super::hello::{self, interrupted};
use super::probe_permits::ProbePermit;
use super::{Peer, PeerSession};
use crate::error::{Error, Result};
use crate::protocol::handshake::{MAX_PROBE_BYTES, Purpose, Reply};
use crate::protocol::info::Fabric;
use crate::protocol::liveness::MIN_PING_TIMEOUT;
use crate::protocol::message::Message;
use crate::protocol::probe_budget::Priority;
use crate::protocol::route::round_trips::ANSWER;
use crate::protocol::route::{Candidate, Route};
use crate::protocol::route_table::{Patience, RouteTable};
use crate::runtime::{Stream, until};

/// A probe that waits for a stopped peer gives up its permit after this, for other peers' probes.
pub(super) const PERMIT_TIME: Duration = Duration::from_secs(3);
/// A probe that fails keeps its permit for this long, so that a dead rail costs a large job little.
const FAILURE_TIME: Duration = Duration::from_millis(50);
/// How often a patient probe asks whether it is still needed.
const PATIENT_POLL: Duration = Duration::from_millis(100);
/// The limit for [`Peer::probe_all`]. The peer's probes block threads of ours too, and both must
/// fit.
const PROBES_AT_ONCE: usize = 48;

impl Peer {
    /// Does nothing if a probe of the route is under way. Returns false if an RDMA route needs a new
    /// queue pair, and the process has no room for one of that `priority`.
    pub(super) fn start_probe(
        self: &Arc<Self>,
        route: Route,
        priority: Option<Priority>,
        permit: Option<SemaphoreGuardArc>,
    ) -> bool {
        let table = &mut self.routing.lock().route_table;
        let Some(entry) = table.entry(&route).filter(|entry| entry.probe.is_none()) else {
            return true;
        };
        let mut qp_permit = None;
        if route.is_rdma() {
            let has_path = self.session.path_on(&route).is_some();
            if !(has_path && entry.record.works()) {
                qp_permit = (self.session.context.rdma_probes).try_acquire(&route, priority);
            }
            if !has_path && qp_permit.is_none() {
                return false;
            }
        }
        if let Some(entry) = table.begin_probe(&route) {
            let probe = self.clone().probe(entry.candidate, qp_permit, permit);
            self.session.spawn("probing a route", probe);
        }
        true
    }

    /// Probes every route, where a link probes only as many as it needs. The outcomes are in the
    /// route table.
    pub async fn probe_all(self: &Arc<Self>) {
        let all = |table: &RouteTable| table.entries().iter().map(|it| it.candidate).collect();
        self.probe_each(self.with_route_table(all)).await;
        // A job would try again too, so one lost packet must not make a NIC count as failed.
        let again = self.with_route_table(RouteTable::routes_of_unproven_nics);
        self.probe_each(again).await;
    }

    /// Starts or stops the clock by which a search gives up on the route.
    pub(super) fn set_silence(&self, route: &Route, since: Option<Instant>) {
        (self.routing.lock().route_table).set_probe_silence(route, since);
    }

    async fn probe(
        self: Arc<Self>,
        candidate: Candidate,
        qp_permit: Option<Arc<ProbePermit>>,
        mut permit: Option<SemaphoreGuardArc>,
    ) {
        let (route, began) = (candidate.route, Instant::now());
        let runtime = &self.session.context.runtime;
        let probed = async {
            if route.is_rdma() {
                self.probe_rdma(route, qp_permit).await
            } else {
                Some(self.probe_stream(&candidate, Patience::Usual).await)
            }
        };
        let session_ended = async {
            runtime.sleep(PERMIT_TIME).await;
            permit = None;
            Some(Err(self.session.end().await))
        };
        let is_stale = |table: &RouteTable| {
            (table.entry(&route)).is_none_or(|it| it.probe.is_some_and(|it| it.is_stale))
        };
        let outdated = until(&self.changed, || {
            self.with_route_table(is_stale).then_some(None)
        });
        let Some(outcome) = probed.or(session_ended).or(outdated).await else {
            self.routing.lock().route_table.cancel_probe(&route);
            return self.notify_links();
        };
        let (has_failed, now) = (outcome.is_err(), Instant::now());
        let is_first = (self.routing.lock().route_table).finish_probe(&route, began, outcome, now);
        self.announce_outcome(route, is_first);
        if has_failed && now - began >= self.session.step_time(Patience::Usual) {
            self.start_patient_probe(candidate);
        }
        if has_failed && permit.is_some() {
            runtime.sleep(FAILURE_TIME).await;
        }
    }

    /// Gives a route that was too slow for a usual probe all the time that TCP needs, for as long
    /// as a link has no other route. The usual probes go on meanwhile.
    fn start_patient_probe(self: &Arc<Self>, candidate: Candidate) {
        let Some(permit) = self.session.context.patient_probes.try_acquire_arc() else {
            return;
        };
        let (route, routing) = (candidate.route, &mut *self.routing.lock());
        if !(routing.route_table).begin_patient_probe(&route, routing.constraint_sets.keys()) {
            return;
        }
        let peer = self.clone();
        self.session.spawn("probing a route", async move {
            let is_needed = || {
                let routing = peer.routing.lock();
                (routing.route_table).needs_patient_probes(routing.constraint_sets.keys())
            };
            let given_up = async {
                while is_needed() && peer.session.gone().is_none() {
                    peer.session.context.runtime.sleep(PATIENT_POLL).await;
                }
                false
            };
            let probe = peer.probe_stream(&candidate, Patience::AsTcpNeeds);
            let works = async { probe.await.is_ok() }.or(given_up).await;
            let now = Instant::now();
            let is_first =
                (peer.routing.lock().route_table).finish_patient_probe(&route, works, now);
            peer.announce_outcome(route, is_first);
            drop(permit);
        });
    }

    fn announce_outcome(&self, route: Route, is_first_success: bool) {
        if is_first_success {
            let (host, name) = (self.session.host(), self.session.describe(&[route]));
            log::info!("proved a route to {host}: {} ({name})", route.transport());
        }
        self.notify_links();
    }

    /// The likeliest routes go first, in case time runs out.
    async fn probe_each(self: &Arc<Self>, mut due: Vec<Candidate>) {
        if !self.with_route_table(|table| table.may_intrude(0)) {
            for candidate in due.extract_if(.., |candidate| candidate.is_intrusive) {
                let cause = "it is not probed, since a strict rp_filter drops what arrives on a \
                             second NIC in one subnet";
                self.distrust(&candidate.route, Error::path(cause));
            }
        }
        due.sort_by_key(|candidate| (candidate.penalty, Reverse(candidate.nearness)));
        let (mut due, mut under_way) = (due.into_iter(), Vec::<Route>::new());
        while self.session.gone().is_none() {
            let changed = self.changed.listen().or(self.session.changed.listen());
            for Candidate { route, .. } in due.by_ref().take(PROBES_AT_ONCE - under_way.len()) {
                self.start_probe(route, None, None);
                under_way.push(route);
            }
            if under_way.is_empty() {
                return;
            }
            let is_over = |route: &mut Route| {
                self.with_route_table(|table| {
                    table.entry(route).is_none_or(|it| it.probe.is_none())
                })
            };
            let over: Vec<_> = under_way.extract_if(.., is_over).collect();
            if over.is_empty() {
                changed.await;
            }
            // A large fabric has more routes than a peer session may have control paths.
            for route in over.into_iter().filter(Route::is_rdma) {
                self.session.discard_paths(|path| path.route == Some(route));
                self.session.send(&Message::Retire(route));
            }
        }
    }

    async fn probe_stream(&self, candidate: &Candidate, patience: Patience) -> Result<()> {
        let (route, session, context) = (candidate.route, &self.session, &self.session.context);
        // Nothing can come between two ends of a Unix socket.
        if route.fabric == Fabric::Local && session.path_on(&route).is_some() {
            return Ok(());
        }
        let (limit, is_patient) = (session.step_time(patience), patience != Patience::Usual);
        // The clock in the route table belongs to the usual probe.
        let set_silent = |is_silent| {
            if !is_patient {
                self.set_silence(&route, bool::then(is_silent, Instant::now));
            }
        };
        set_silent(true);
        let target = self.target_of(candidate)?;
        let mut stream = session.connect(&target, patience).await?;
        set_silent(false);
        let segment = stream.socket().segment_bytes().map_err(interrupted)?;
        let bytes = MAX_PROBE_BYTES.min(2 * segment);
        let purpose = Purpose::Probe {
            route,
            bytes,
            is_patient,
        };
        // A peer that reads its messages is not stopped, so then another listener has accepted.
        let unanswered = async {
            let runtime = &context.runtime;
            let time = context.settings.probe_timeout() / 2 + ANSWER * session.distance(&[route]);
            runtime.sleep(time).await;
            let has_run = session.send_heartbeat();
            while !has_run() {
                runtime.sleep(MIN_PING_TIMEOUT).await;
            }
            set_silent(true);
            runtime.sleep(limit).await;
            Err(Error::path("a connection is taken and never answered"))
        };
        let reply = session.request(&mut stream, purpose).or(unanswered);
        reply.await?.welcomed()?;
        set_silent(true);
        let crossing = async {
            let mut filler = vec![0; bytes as usize];
            stream.write_all(&filler).await?;
            stream.read_exact(&mut filler).await
        };
        let crossed = context.runtime.within(limit, crossing).await;
        let dropped = || Error::path("small packets pass and full-size ones do not; check the MTU");
        crossed.ok_or_else(dropped)?.map_err(interrupted)?;
        session.attach_stream(stream.into_socket(), Some(route))
    }
}

impl PeerSession {
    /// Returns a function that tells whether the peer's process has read the heartbeat.
    pub(super) fn send_heartbeat(&self) -> impl Fn() -> bool {
        self.send(&Message::Heartbeat);
        let posted = self.state.lock().control_channel.posted();
        move || self.state.lock().control_channel.acknowledged() >= posted
    }

    pub(super) async fn answer_stream_probe(
        self: &Arc<Self>,
        mut stream: Stream,
        route: Route,
        bytes: u32,
    ) -> Result<()> {
        if bytes > MAX_PROBE_BYTES || route.is_rdma() {
            return Err(Error::violation("an impossible probe"));
        }
        stream.socket().reset_on_close(true);
        hello::write(&mut stream, &Reply::Welcome).await?;
        let mut filler = vec![0; bytes as usize];
        stream.read_exact(&mut filler).await.map_err(interrupted)?;
        stream.write_all(&filler).await.map_err(interrupted)?;
        self.attach_stream(stream.into_socket(), Some(route))
    }
}
