//! Checks one route: full-size packets must cross it both ways. What carried them stays, as the
//! route's lifeline.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_lock::SemaphoreGuardArc;
use futures_channel::mpsc;
use futures_lite::{FutureExt, StreamExt, future};

use super::Peer;
use super::exchange::{CONNECT_TIME, greet, interrupted};
use crate::error::{Error, Result};
use crate::protocol::atlas::Check;
use crate::protocol::card::Fabric;
use crate::protocol::handshake::{Hello, MAX_PROBE_BYTES, Purpose, Side};
use crate::protocol::message::Message;
use crate::protocol::route::{Candidate, Route};
use crate::transport::verbs::UnconnectedMailbox;

/// A check that waits for a stopped peer must not keep other peers' checks waiting.
const PERMIT_TIME: Duration = Duration::from_secs(3);
/// A check that fails keeps its permit for so long, so that a dead rail costs a large job little.
const FAILURE_TIME: Duration = Duration::from_millis(50);

/// Takes back a probe's address for mail.
struct Registered<'a>(&'a Peer, u64);

impl Peer {
    /// Does nothing if one is under way.
    pub fn start_check(self: &Arc<Self>, route: Route, mut permit: Option<SemaphoreGuardArc>) {
        let (candidate, worked) = match self.chart.lock().atlas.entry_mut(&route) {
            Some(entry) if entry.check.is_none() && entry.is_present() => {
                entry.check = Some(Check { silent_since: None });
                (entry.candidate, entry.record.works())
            }
            _ => return,
        };
        let peer = self.clone();
        let check = async move {
            let checked = async {
                match route.is_rdma() {
                    true => peer.check_rdma(route, worked).await,
                    false => peer.probe_stream(&candidate).await,
                }
            };
            let cut_short = async {
                let permitted = peer.relation.base.runtime.sleep(PERMIT_TIME);
                permitted.await;
                permit = None;
                Err(peer.relation.end().await)
            };
            let outcome = checked.or(cut_short).await;
            let permit = permit.filter(|_| outcome.is_err());
            peer.conclude(route, outcome);
            if permit.is_some() {
                peer.relation.base.runtime.sleep(FAILURE_TIME).await;
            }
        };
        self.relation.base.runtime.spawn(check).detach();
    }

    fn conclude(&self, route: Route, outcome: Result<()>) {
        let mut is_news = false;
        if let Some(entry) = self.chart.lock().atlas.entry_mut(&route) {
            entry.check = None;
            let had_worked = entry.record.has_worked;
            match outcome {
                _ if !entry.is_present() => {}
                Ok(()) => entry.record.succeed(Instant::now()),
                Err(error) => entry.record.fail(error, Instant::now()),
            }
            is_news = entry.record.has_worked && !had_worked;
        }
        if is_news {
            let (host, name) = (self.relation.host(), self.relation.describe(&[route]));
            log::info!("proved a route to {host}: {} ({name})", route.transport());
        }
        self.tell_links();
    }

    /// Starts or stops the clock by which a search gives up on the route.
    fn awaits_network(&self, route: &Route, it_does: bool) {
        let atlas = &mut self.chart.lock().atlas;
        if let Some(check) = atlas
            .entry_mut(route)
            .and_then(|entry| entry.check.as_mut())
        {
            check.silent_since = it_does.then(Instant::now);
        }
    }

    fn crossing_time(&self) -> Duration {
        CONNECT_TIME.max(2 * self.relation.base.settings.probe_timeout())
    }

    async fn probe_stream(&self, candidate: &Candidate) -> Result<()> {
        let (route, base) = (candidate.route, &self.relation.base);
        // Nothing can come between two ends of a Unix socket.
        if route.fabric == Fabric::Local && self.relation.line_of(&route).is_some() {
            return Ok(());
        }
        self.awaits_network(&route, true);
        let connected = base.connect(&self.way_of(candidate)?).await;
        let mut stream = connected.map_err(|failure| failure.error)?;
        self.awaits_network(&route, false);
        let segment = stream.socket().segment_bytes().map_err(interrupted)?;
        let bytes = MAX_PROBE_BYTES.min(2 * segment);
        let hello = Hello {
            secret: self.relation.secret,
            purpose: Purpose::Probe { route, bytes },
        };
        // A peer that reads its mail is not stopped, so then somebody else has taken the call.
        let unanswered = async {
            base.runtime.sleep(base.settings.probe_timeout() / 2).await;
            self.relation.has_run().await;
            self.awaits_network(&route, true);
            base.runtime.sleep(self.crossing_time()).await;
            Err(Error::path("a connection is taken and never answered"))
        };
        greet(&mut stream, &hello)
            .or(unanswered)
            .await?
            .welcomed()?;
        self.awaits_network(&route, true);
        let crossing = async {
            let mut filler = vec![0; bytes as usize];
            stream.write_all(&filler).await?;
            stream.read_exact(&mut filler).await
        };
        let crossed = base.runtime.within(self.crossing_time(), crossing).await;
        let dropped = || Error::path("small packets pass and full-size ones do not; check the MTU");
        crossed.ok_or_else(dropped)?.map_err(interrupted)?;
        self.relation
            .attach_stream(stream.into_socket(), Some(route))
    }

    async fn check_rdma(self: &Arc<Self>, route: Route, worked: bool) -> Result<()> {
        let Some(line) = self.relation.line_of(&route) else {
            return self.probe_rdma(route).await;
        };
        let (relation, limit) = (&self.relation, self.crossing_time());
        if worked {
            let on_network = |is_on| self.awaits_network(&route, is_on);
            if let Some(outcome) = relation.ping_mailbox(line, limit, on_network).await {
                return outcome;
            }
            on_network(false);
            return self.probe_rdma(route).await;
        }
        // The old lifeline may be the only one, and a new one needs mail.
        let revived = async {
            while let Some(outcome) = relation.ping_mailbox(line, limit, |_| {}).await {
                if outcome.is_ok() {
                    return outcome;
                }
            }
            future::pending().await
        };
        revived.or(self.probe_rdma(route)).await
    }

    async fn probe_rdma(self: &Arc<Self>, route: Route) -> Result<()> {
        let relation = &self.relation;
        let mailbox = UnconnectedMailbox::new(relation.base.site(route, Side::Sending)?).await?;
        let (number, offer) = (self.next_number(), mailbox.offer.clone());
        let (forward, mut mail) = mpsc::unbounded();
        self.chart.lock().probes.insert(number, forward);
        let _registered = Registered(self, number);
        relation.send(&Message::Probe {
            number,
            route,
            offer: offer.clone(),
        });
        let answer = loop {
            let message = mail.next().await.ok_or_else(Error::peer_gone)?;
            self.awaits_network(&route, matches!(message, Message::Probing { .. }));
            if let Message::Probed { answer, .. } = message {
                break answer?;
            }
        };
        let peer = self.clone();
        let on_network = move |is_on| peer.awaits_network(&route, is_on);
        let mailbox = mailbox.connect(&answer, &offer, on_network.clone()).await?;
        let line = relation.attach_mailbox(mailbox, route)?;
        // A call that had to be repeated has left the clock running.
        on_network(false);
        let outcome = relation
            .ping_mailbox(line, self.crossing_time(), on_network)
            .await;
        let outcome = outcome.unwrap_or_else(|| Err(Error::path("the probe's queue pair failed")));
        if outcome.is_err() {
            relation.discard_lines(|other| other.id == line);
        }
        outcome
    }
}

impl Drop for Registered<'_> {
    fn drop(&mut self) {
        self.0.chart.lock().probes.remove(&self.1);
    }
}
