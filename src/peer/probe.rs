//! Checks one route: full-size packets must cross it both ways. What carried them stays, as the
//! route's control path.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_lock::SemaphoreGuardArc;
use futures_channel::mpsc;
use futures_lite::{FutureExt, StreamExt, future};

use super::Peer;
use super::hello::{Patience, interrupted, request};
use crate::error::{Error, Result};
use crate::protocol::handshake::{Hello, MAX_PROBE_BYTES, Purpose, Side};
use crate::protocol::info::Fabric;
use crate::protocol::message::Message;
use crate::protocol::route::{Candidate, Route};
use crate::protocol::route_table::PendingProbe;
use crate::transport::verbs::UnconnectedControlQp;

/// A check that waits for a stopped peer must not keep other peers' checks waiting.
const PERMIT_TIME: Duration = Duration::from_secs(3);
/// A check that fails keeps its permit for so long, so that a dead rail costs a large job little.
const FAILURE_TIME: Duration = Duration::from_millis(50);
/// How often a patient probe looks whether it is still needed.
const PATIENT_POLL: Duration = Duration::from_millis(100);

/// Takes back a probe's address for mail.
struct Registered<'a>(&'a Peer, u64);

impl Peer {
    /// Does nothing if one is under way.
    pub fn start_probe(self: &Arc<Self>, route: Route, mut permit: Option<SemaphoreGuardArc>) {
        let (candidate, worked) = match self.routing.lock().route_table.entry_mut(&route) {
            Some(entry) if entry.probe.is_none() && entry.is_present() => {
                entry.probe = Some(PendingProbe { silent_since: None });
                (entry.candidate, entry.record.works())
            }
            _ => return,
        };
        let peer = self.clone();
        let check = async move {
            let began = Instant::now();
            let checked = async {
                match route.is_rdma() {
                    true => peer.check_rdma(route, worked).await,
                    false => peer.probe_stream(&candidate, Patience::Usual).await,
                }
            };
            let cut_short = async {
                let permitted = peer.session.context.runtime.sleep(PERMIT_TIME);
                permitted.await;
                permit = None;
                Err(peer.session.end().await)
            };
            let outcome = checked.or(cut_short).await;
            let permit = permit.filter(|_| outcome.is_err());
            let has_timed_out = outcome.is_err() && began.elapsed() >= peer.crossing_time();
            if let Some(entry) = peer.routing.lock().route_table.entry_mut(&route) {
                entry.probe = None;
            }
            peer.conclude(route, began, outcome);
            if has_timed_out && route.fabric == Fabric::Ip {
                peer.start_patient_probe(candidate);
            }
            if permit.is_some() {
                peer.session.context.runtime.sleep(FAILURE_TIME).await;
            }
        };
        self.session.context.runtime.spawn(check).detach();
    }

    /// Gives a route that was too slow for a check all the time that TCP needs, for as long as a
    /// link has no other. The usual checks go on meanwhile.
    fn start_patient_probe(self: &Arc<Self>, candidate: Candidate) {
        let (route, context) = (candidate.route, &self.session.context);
        let is_under_way = self.session.state.lock().patient_probes.contains(&route);
        if is_under_way || !self.has_stranded_link() {
            return;
        }
        let Some(permit) = context.patient_probes.try_acquire_arc() else {
            return;
        };
        self.session.state.lock().patient_probes.push(route);
        let peer = self.clone();
        let probe = async move {
            let (_permit, began) = (permit, Instant::now());
            let is_needless = || !peer.has_stranded_link() || peer.session.gone().is_some();
            let needless = async {
                while !is_needless() {
                    peer.session.context.runtime.sleep(PATIENT_POLL).await;
                }
                false
            };
            let probe = peer.probe_stream(&candidate, Patience::AsTcpNeeds);
            if async { probe.await.is_ok() }.or(needless).await {
                peer.conclude(route, began, Ok(()));
            }
            (peer.session.state.lock().patient_probes).retain(|other| *other != route);
        };
        context.runtime.spawn(probe).detach();
    }

    /// Whether a link that could use TCP has no working route.
    fn has_stranded_link(&self) -> bool {
        let routing = self.routing.lock();
        let mut constraint_sets = routing.constraint_sets.keys();
        constraint_sets.any(|constraints| {
            constraints.takes_tcp && !routing.route_table.has_working_route(constraints)
        })
    }

    fn conclude(&self, route: Route, began: Instant, outcome: Result<()>) {
        let mut is_news = false;
        if let Some(entry) = self.routing.lock().route_table.entry_mut(&route) {
            let had_worked = entry.record.has_worked;
            match outcome {
                _ if !entry.is_present() => {}
                Ok(()) => entry.record.succeed(Instant::now()),
                // The route's patient probe has crossed it meanwhile.
                Err(_) if entry.record.was_checked_after(began) => {}
                Err(error) => entry.record.fail(error, Instant::now()),
            }
            is_news = entry.record.has_worked && !had_worked;
        }
        if is_news {
            let (host, name) = (self.session.host(), self.session.describe(&[route]));
            log::info!("proved a route to {host}: {} ({name})", route.transport());
        }
        self.tell_links();
    }

    /// Starts or stops the clock by which a search gives up on the route.
    fn awaits_network(&self, route: &Route, it_does: bool) {
        let route_table = &mut self.routing.lock().route_table;
        if let Some(check) = route_table
            .entry_mut(route)
            .and_then(|entry| entry.probe.as_mut())
        {
            check.silent_since = it_does.then(Instant::now);
        }
    }

    fn crossing_time(&self) -> Duration {
        self.session.time_for(Patience::Usual)
    }

    async fn probe_stream(&self, candidate: &Candidate, patience: Patience) -> Result<()> {
        let (route, context) = (candidate.route, &self.session.context);
        // Nothing can come between two ends of a Unix socket.
        if route.fabric == Fabric::Local && self.session.path_on(&route).is_some() {
            return Ok(());
        }
        let (limit, is_patient) = (self.session.time_for(patience), patience != Patience::Usual);
        // The clock in the route table belongs to the usual check.
        let awaits_network = |it_does| {
            if !is_patient {
                self.awaits_network(&route, it_does);
            }
        };
        awaits_network(true);
        let target = self.target_of(candidate)?;
        let connected = self.session.connect(&target, patience).await;
        let mut stream = connected.map_err(|failure| failure.error)?;
        awaits_network(false);
        let segment = stream.socket().segment_bytes().map_err(interrupted)?;
        let bytes = MAX_PROBE_BYTES.min(2 * segment);
        let hello = Hello {
            secret: self.session.secret,
            purpose: Purpose::Probe {
                route,
                bytes,
                is_patient,
            },
        };
        // A peer that reads its mail is not stopped, so then somebody else has taken the call.
        let unanswered = async {
            context
                .runtime
                .sleep(context.settings.probe_timeout() / 2)
                .await;
            self.session.has_run().await;
            awaits_network(true);
            context.runtime.sleep(limit).await;
            Err(Error::path("a connection is taken and never answered"))
        };
        request(&mut stream, &hello)
            .or(unanswered)
            .await?
            .welcomed()?;
        awaits_network(true);
        let crossing = async {
            let mut filler = vec![0; bytes as usize];
            stream.write_all(&filler).await?;
            stream.read_exact(&mut filler).await
        };
        let crossed = context.runtime.within(limit, crossing).await;
        let dropped = || Error::path("small packets pass and full-size ones do not; check the MTU");
        crossed.ok_or_else(dropped)?.map_err(interrupted)?;
        self.session
            .attach_stream(stream.into_socket(), Some(route))
    }

    async fn check_rdma(self: &Arc<Self>, route: Route, worked: bool) -> Result<()> {
        let Some(path) = self.session.path_on(&route) else {
            return self.probe_rdma(route).await;
        };
        let (session, limit) = (&self.session, self.crossing_time());
        if worked {
            let on_network = |is_on| self.awaits_network(&route, is_on);
            if let Some(outcome) = session.ping_control_qp(path, limit, on_network).await {
                return outcome;
            }
            on_network(false);
            return self.probe_rdma(route).await;
        }
        // The old control path may be the only one, and a new one needs mail.
        let revived = async {
            while let Some(outcome) = session.ping_control_qp(path, limit, |_| {}).await {
                if outcome.is_ok() {
                    return outcome;
                }
            }
            future::pending().await
        };
        revived.or(self.probe_rdma(route)).await
    }

    async fn probe_rdma(self: &Arc<Self>, route: Route) -> Result<()> {
        let session = &self.session;
        let control_qp =
            UnconnectedControlQp::new(session.context.local_port(route, Side::Sending)?).await?;
        let (number, offer) = (self.next_number(), control_qp.offer.clone());
        let (forward, mut control_channel) = mpsc::unbounded();
        self.routing.lock().probes.insert(number, forward);
        let _registered = Registered(self, number);
        session.send(&Message::Probe {
            number,
            route,
            offer: offer.clone(),
        });
        let answer = loop {
            let message = control_channel.next().await.ok_or_else(Error::peer_gone)?;
            self.awaits_network(&route, matches!(message, Message::Probing { .. }));
            if let Message::Probed { answer, .. } = message {
                break answer?;
            }
        };
        let peer = self.clone();
        let on_network = move |is_on| peer.awaits_network(&route, is_on);
        let control_qp = control_qp
            .connect(&answer, &offer, on_network.clone())
            .await?;
        let path = session.attach_control_qp(control_qp, route)?;
        // A call that had to be repeated has left the clock running.
        on_network(false);
        let outcome = session
            .ping_control_qp(path, self.crossing_time(), on_network)
            .await;
        let outcome = outcome.unwrap_or_else(|| Err(Error::path("the probe's queue pair failed")));
        if outcome.is_err() {
            session.discard_paths(|other| other.id == path);
        }
        outcome
    }
}

impl Drop for Registered<'_> {
    fn drop(&mut self) {
        self.0.routing.lock().probes.remove(&self.1);
    }
}
