//! Both ends of the probe of an RDMA route. Only the network's and the adapters' silence counts
//! against the route, and the time spent waiting for either process does not.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_channel::mpsc;
use futures_lite::{FutureExt, StreamExt, future};

use super::control_path::{ControlPath, ControlPathId};
use super::control_poll::PROBE_LIFETIME;
use super::{Peer, PeerSession};
use crate::error::{Error, Result};
use crate::protocol::handshake::Side;
use crate::protocol::liveness::next_poll_interval;
use crate::protocol::message::{Message, RdmaOffer};
use crate::protocol::route::Route;
use crate::protocol::route_table::Patience;
use crate::transport::verbs::UnconnectedControlQp;

/// Connecting a queue pair takes longer only if the kernel is looking for the peer's address.
const PROMPT_CALL: Duration = Duration::from_millis(10);

impl Peer {
    /// Pings the route's control queue pair if it has one, and otherwise makes one.
    pub(super) async fn probe_rdma(self: &Arc<Self>, route: Route, worked: bool) -> Result<()> {
        let session = &self.session;
        let Some(path) = session.path_on(&route) else {
            return self.probe_with_new_qp(route).await;
        };
        if worked {
            let set_silent = |is_silent| self.set_silent(&route, is_silent);
            if let Some(outcome) = session.ping_control_qp(path, set_silent).await {
                return outcome;
            }
            set_silent(false);
            return self.probe_with_new_qp(route).await;
        }
        // The old control path may be the only one, and making a new one takes control messages.
        let revived = async {
            while let Some(outcome) = session.ping_control_qp(path, |_| {}).await {
                if outcome.is_ok() {
                    return outcome;
                }
            }
            future::pending().await
        };
        revived.or(self.probe_with_new_qp(route)).await
    }

    async fn probe_with_new_qp(self: &Arc<Self>, route: Route) -> Result<()> {
        let (session, peer) = (&self.session, self.clone());
        let set_silent = move |is_silent| peer.set_silent(&route, is_silent);
        let port = session.context.local_port(route, Side::Sending)?;
        let qp = UnconnectedControlQp::new(port, set_silent.clone()).await?;
        let (number, offer) = (self.next_number(), qp.offer.clone());
        let (forward, mut answers) = mpsc::unbounded();
        self.routing.lock().probes.insert(number, forward);
        scopeguard::defer! { self.routing.lock().probes.remove(&number); }
        session.send(&Message::Probe {
            number,
            route,
            offer: offer.clone(),
        });
        let answer = loop {
            let message = answers.next().await.ok_or_else(Error::peer_gone)?;
            set_silent(matches!(message, Message::Probing { .. }));
            if let Message::Probed { answer, .. } = message {
                break answer?;
            }
        };
        let path = session.attach_control_qp(qp.connect(&answer, &offer).await?, route)?;
        // A call that had to be repeated has left the clock running.
        set_silent(false);
        let outcome = session.ping_control_qp(path, set_silent).await;
        let outcome = outcome.unwrap_or_else(|| Err(Error::path("the probe's queue pair failed")));
        if outcome.is_err() {
            session.discard_paths(|other| other.id == path);
        }
        outcome
    }
}

impl PeerSession {
    pub(super) async fn answer_rdma_probe(
        self: Arc<Self>,
        number: u64,
        route: Route,
        offer: RdmaOffer,
    ) {
        let (set_silent, mut changes) = mpsc::unbounded();
        let set_silent = move |is_silent| _ = set_silent.unbounded_send(is_silent);
        let answer = async {
            let port = self.context.local_port(route, Side::Receiving)?;
            let qp = UnconnectedControlQp::new(port, set_silent).await?;
            let answer = qp.offer.clone();
            let qp = qp.connect(&offer, &offer).await?;
            // The sender makes one probe of a route at a time.
            self.discard_paths(|path| path.route == Some(route) && !path.has_received);
            self.attach_control_qp(qp, route)?;
            Ok::<_, Error>(answer)
        };
        // The sender counts all the time from this message to the answer as the route's silence.
        let report_silence = async {
            changes.next().await;
            let ended = self.context.runtime.within(PROMPT_CALL, changes.next());
            if ended.await.is_none() {
                self.send(&Message::Probing { number });
            }
            future::pending().await
        };
        let answer = answer.or(report_silence).await;
        let answer = answer.map_err(|error| (&error).into());
        self.send(&Message::Probed { number, answer });
    }

    /// Sends a full-size packet. `None` if the control path has broken, which says nothing about
    /// its route. `set_silent` is told when a silence starts and ends.
    async fn ping_control_qp(
        &self,
        path: ControlPathId,
        set_silent: impl Fn(bool),
    ) -> Option<Result<()>> {
        self.with_path(path, |path| path.ping_is_due = true)?;
        let has_received = |path: &mut ControlPath| path.has_received;
        let is_answered = ControlPath::is_answered;
        let mut has_crossed = self.wait_for(path, is_answered, &set_silent).await?;
        if has_crossed && !self.with_path(path, has_received)? {
            // The peer's process pings in reply, at the latest once it has read the heartbeat.
            set_silent(false);
            let has_run = self.send_heartbeat();
            let is_owed = || has_run() || self.with_path(path, has_received) != Some(false);
            self.poll_until(PROBE_LIFETIME, is_owed).await;
            has_crossed = self.wait_for(path, has_received, &set_silent).await?;
        }
        let lost =
            || Error::path("no answer to a full-size probe; check cables, MTU and firewalls");
        Some(has_crossed.then_some(()).ok_or_else(lost))
    }

    /// Returns whether `condition` came true in time, or `None` if the path has broken. Silence
    /// starts at the second empty poll, since this thread may be kept from that poll for much
    /// longer than a packet takes.
    async fn wait_for(
        &self,
        path: ControlPathId,
        condition: fn(&mut ControlPath) -> bool,
        set_silent: &impl Fn(bool),
    ) -> Option<bool> {
        let (mut outcome, mut polls) = (None, 0);
        let is_settled = || {
            outcome = self.with_path(path, condition);
            polls += 1;
            if polls == 2 && outcome == Some(false) {
                set_silent(true);
            }
            outcome != Some(false)
        };
        let limit = self.step_time(Patience::Usual);
        self.poll_until(limit, is_settled).await;
        outcome
    }

    /// Polls the control queue pairs at growing intervals, for at most `limit`.
    async fn poll_until(&self, limit: Duration, mut is_done: impl FnMut() -> bool) {
        let (deadline, mut interval) = (Instant::now() + limit, Duration::ZERO);
        loop {
            self.exchange(|path| !path.is_stream());
            if is_done() || Instant::now() >= deadline {
                return;
            }
            interval = next_poll_interval(interval);
            self.context.runtime.sleep(interval).await;
        }
    }
}
