//! Both ends of the probe of an RDMA route. Only the silence of the network, or of firmware that
//! hangs, counts against the route. Time spent waiting for either process or in a queue does not.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_channel::mpsc;
use futures_lite::{FutureExt, StreamExt, future};

use super::control_path::{ControlPath, ControlPathId};
use super::control_poll::PROBE_LIFETIME;
use super::probe::PERMIT_TIME;
use super::probe_permits::ProbePermit;
use super::{Peer, PeerSession};
use crate::error::{Error, Result};
use crate::protocol::handshake::Side;
use crate::protocol::liveness::next_poll_interval;
use crate::protocol::message::{Message, RdmaOffer};
use crate::protocol::route::Route;
use crate::protocol::route_table::Patience;
use crate::transport::verbs::{ProbeHooks, UnconnectedControlQp};

/// Connecting a queue pair takes longer only if the kernel is looking for the peer's address.
const PROMPT_CALL: Duration = Duration::from_millis(10);

impl Peer {
    /// Makes a control queue pair for the route if there is a `permit`, and pings the one that it
    /// has. `None` if that one has broken, and there is no permit.
    pub(super) async fn probe_rdma(
        self: &Arc<Self>,
        route: Route,
        permit: Option<Arc<ProbePermit>>,
    ) -> Option<Result<()>> {
        let (session, path) = (&self.session, self.session.path_on(&route));
        let outcome = match &permit {
            None => {
                let set_silence = |since| self.set_silence(&route, since);
                self.ping_by_any_flow(route, path?, set_silence).await?
            }
            Some(permit) => {
                // The old control path may be the only one, and a new one takes control messages.
                let revived = async {
                    while let Some(path) = path
                        && let Some(outcome) = session.ping_control_qp(path, |_| {}).await
                    {
                        if outcome.is_ok() {
                            return outcome;
                        }
                    }
                    future::pending().await
                };
                revived.or(self.probe_with_new_qp(route, permit)).await
            }
        };
        if outcome.is_ok() {
            (session.context.rdma_probes.budget.lock()).note_answer(&route, Instant::now());
            permit.inspect(|permit| permit.release());
        }
        Some(outcome)
    }

    async fn probe_with_new_qp(
        self: &Arc<Self>,
        route: Route,
        permit: &Arc<ProbePermit>,
    ) -> Result<()> {
        let (session, peer, timed) = (&self.session, self.clone(), permit.clone());
        let set_silence = move |since| {
            timed.set_silence(since);
            peer.set_silence(&route, since);
        };
        let connecting = self.connect_control_qp(route, permit, false, set_silence.clone());
        let path = connecting.await?;
        let outcome = self.ping_by_any_flow(route, path, set_silence).await;
        let outcome = outcome.unwrap_or_else(|| Err(Error::path("the probe's queue pair failed")));
        if outcome.is_err() {
            session.discard_paths(|other| other.id == path);
        }
        outcome
    }

    /// Makes a queue pair at each end, and attaches ours. See [`Message::Probe`] for `is_further`.
    pub(super) async fn connect_control_qp(
        &self,
        route: Route,
        permit: &Arc<ProbePermit>,
        is_further: bool,
        set_silence: impl Fn(Option<Instant>) + Clone + Send + Sync + 'static,
    ) -> Result<ControlPathId> {
        let session = &self.session;
        let mut port = session.context.local_port(route, Side::Sending)?;
        port.probe = Some(ProbeHooks {
            set_silence: Arc::new(set_silence.clone()),
            permit: Some(permit.clone()),
        });
        let qp = UnconnectedControlQp::new(port).await?;
        let (number, offer) = (self.next_number(), qp.offer.clone());
        let (forward, mut answers) = mpsc::unbounded();
        self.routing.lock().probes.insert(number, forward);
        scopeguard::defer! { self.routing.lock().probes.remove(&number); }
        session.send(&Message::Probe {
            number,
            route,
            offer: offer.clone(),
            is_further,
        });
        let answer = async {
            loop {
                match answers.next().await.ok_or_else(Error::peer_gone)? {
                    Message::Probed { answer, .. } => break answer.map_err(Error::from),
                    message => {
                        let is_silent =
                            matches!(message, Message::Probing { is_silent, .. } if is_silent);
                        set_silence(is_silent.then(Instant::now));
                    }
                }
            }
        };
        let make_room = async {
            session.context.runtime.sleep(PERMIT_TIME).await;
            permit.release();
            future::pending().await
        };
        let answer = answer.or(make_room).await?;
        set_silence(None);
        session.attach_control_qp(qp.connect(&answer, &offer).await?, route)
    }
}

impl PeerSession {
    pub(super) async fn answer_rdma_probe(
        self: Arc<Self>,
        number: u64,
        route: Route,
        offer: RdmaOffer,
        is_further: bool,
    ) {
        let (changed, mut changes) = mpsc::unbounded();
        let answer = async {
            let mut port = self.context.local_port(route, Side::Receiving)?;
            port.probe = Some(ProbeHooks {
                set_silence: Arc::new(move |since| _ = changed.unbounded_send(since)),
                permit: None,
            });
            let qp = UnconnectedControlQp::new(port).await?;
            let answer = qp.offer.clone();
            let qp = qp.connect(&offer, &offer).await?;
            // The sender makes one probe of a route at a time, and keeps that probe's first queue
            // pair beside one further one.
            let is_open = |path: &ControlPath| path.route == Some(route) && !path.is_proven;
            let first = (self.state.lock().paths.iter())
                .find(|it| is_open(it))
                .map(|it| it.id);
            self.discard_paths(|path| is_open(path) && !(is_further && Some(path.id) == first));
            self.attach_control_qp(qp, route)?;
            Ok::<_, Error>(answer)
        };
        // Only a silence that lasts is worth telling the sender of.
        let report_silence = async {
            let tell = |is_silent| self.send(&Message::Probing { number, is_silent });
            while let Some(change) = changes.next().await {
                let Some(since) = change else { continue };
                let mut ended = changes.find(Option::is_none);
                let in_time = self.context.runtime.before(since + PROMPT_CALL, &mut ended);
                if in_time.await.is_none() {
                    tell(true);
                    if ended.await.is_some() {
                        tell(false);
                    }
                }
            }
            future::pending().await
        };
        let answer = answer.or(report_silence).await;
        let answer = answer.map_err(|error| (&error).into());
        self.send(&Message::Probed { number, answer });
    }

    /// Sends a full-size packet. `None` if the control path has broken, which says nothing about
    /// its route. `set_silence` is told when a silence starts and ends.
    pub(super) async fn ping_control_qp(
        &self,
        path: ControlPathId,
        set_silence: impl Fn(Option<Instant>),
    ) -> Option<Result<()>> {
        self.with_path(path, |path| path.ping_is_due = true)?;
        let has_received = |path: &mut ControlPath| path.has_received;
        let is_answered = ControlPath::is_answered;
        let mut has_crossed = self.wait_for(path, is_answered, &set_silence).await?;
        if has_crossed && !self.with_path(path, has_received)? {
            // The peer's process pings in reply, at the latest once it has read the heartbeat.
            set_silence(None);
            let has_run = self.send_heartbeat();
            let is_owed = || has_run() || self.with_path(path, has_received) != Some(false);
            self.poll_until(PROBE_LIFETIME, is_owed).await;
            has_crossed = self.wait_for(path, has_received, &set_silence).await?;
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
        set_silence: &impl Fn(Option<Instant>),
    ) -> Option<bool> {
        let (mut outcome, mut polls) = (None, 0);
        let is_settled = || {
            outcome = self.with_path(path, condition);
            polls += 1;
            if polls == 2 && outcome == Some(false) {
                set_silence(Some(Instant::now()));
            }
            outcome != Some(false)
        };
        let limit = self.step_time(Patience::Usual);
        self.poll_until(limit, is_settled).await;
        outcome
    }

    /// Polls the control queue pairs at growing intervals, for at most `limit`.
    pub(super) async fn poll_until(&self, limit: Duration, mut is_done: impl FnMut() -> bool) {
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
