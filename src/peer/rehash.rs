//! Tries further flows beside a connection or a probe that gets no answer, since a switch may have
//! hashed that one to a dead path. [`rehash`] says when.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures_lite::{FutureExt, future};

use super::control_path::{ControlPath, ControlPathId};
use super::{Context, Peer, PeerSession};
use crate::error::Result;
use crate::protocol::liveness::Carrier;
use crate::protocol::probe_budget::Priority;
use crate::protocol::rehash;
use crate::protocol::route::Route;
use crate::runtime::Stream;
use crate::sys::limits;
use crate::sys::socket::ConnectTarget;

/// A further connection is given this many of its pauses, which allows for queues on its path.
const PAUSES_TO_CONNECT: u32 = 8;

impl Context {
    /// Whether this process has ever found one flow silent and another not.
    pub fn has_lost_a_flow(&self) -> bool {
        self.has_lost_a_flow.load(Ordering::Relaxed)
    }

    pub fn note_lost_flow(&self) {
        self.has_lost_a_flow.store(true, Ordering::Relaxed);
    }

    /// `None` if this connection shows nothing about its target.
    async fn connect_further(
        self: Arc<Self>,
        target: ConnectTarget,
        start: Instant,
        limit: Duration,
    ) -> Option<io::Result<Stream>> {
        self.runtime.sleep_until(start).await;
        let _permit = self.further_connections.try_acquire()?;
        if limits::are_descriptors_scarce() {
            return None;
        }
        match self
            .runtime
            .within(limit, Stream::connect(&self.runtime, &target))
            .await?
        {
            Err(cause) if cause.kind() != io::ErrorKind::ConnectionRefused => None,
            outcome => Some(outcome),
        }
    }
}

impl PeerSession {
    /// Connects from as many source ports as it takes. The first connection is never given up.
    pub(super) async fn connect_by_any_flow(&self, target: &ConnectTarget) -> io::Result<Stream> {
        let (context, runtime) = (&self.context, &self.context.runtime);
        let ConnectTarget::Tcp { to, .. } = target else {
            return Stream::connect(runtime, target).await;
        };
        let further = async {
            let mut pauses = self.pauses(Carrier::Stream, to.ip());
            runtime.sleep(pauses.next().unwrap_or_default()).await;
            let mut next = Instant::now();
            let mut race = runtime.race(pauses.map(|pause| {
                let start = next;
                next += pause;
                (context.clone()).connect_further(target.clone(), start, PAUSES_TO_CONNECT * pause)
            }));
            while let Some(outcome) = race.next().await {
                if let Some(outcome) = outcome {
                    context.note_lost_flow();
                    return outcome;
                }
            }
            future::pending().await
        };
        Stream::connect(runtime, target).or(further).await
    }

    fn pauses(&self, carrier: Carrier, to: IpAddr) -> impl Iterator<Item = Duration> + use<> {
        let probe_timeout = self.context.settings.probe_timeout();
        let round_trip = self.state.lock().round_trips.to_address(to);
        rehash::pauses(carrier, probe_timeout, round_trip)
    }

    /// Whether the peer's adapter acknowledges the path's ping within `limit`.
    async fn answers_within(&self, path: ControlPathId, limit: Duration) -> bool {
        let is_answered = || self.with_path(path, ControlPath::is_answered) == Some(true);
        self.poll_until(limit, is_answered).await;
        is_answered()
    }
}

impl Peer {
    /// Pings a control queue pair. While it does not answer, others are made for its route, one at
    /// a time. `None` if the path has broken.
    pub(super) async fn ping_by_any_flow(
        self: &Arc<Self>,
        route: Route,
        path: ControlPathId,
        set_silence: impl Fn(Option<Instant>),
    ) -> Option<Result<()>> {
        let session = &self.session;
        let further = async {
            let mut pauses = session.pauses(Carrier::QueuePair, route.to.ip);
            session
                .context
                .runtime
                .sleep(pauses.next().unwrap_or_default())
                .await;
            for pause in pauses {
                // A path that has answered may still wait for the peer's process.
                if session.answers_within(path, Duration::ZERO).await
                    || !self.with_route_table(|table| table.may_rehash(&route))
                {
                    break;
                }
                if self.try_further_qp(route, pause).await {
                    session.context.note_lost_flow();
                    return Some(Ok(()));
                }
            }
            future::pending().await
        };
        session.ping_control_qp(path, set_silence).or(further).await
    }

    /// Returns whether a new queue pair has answered within `pause`, and has proved the route.
    async fn try_further_qp(self: &Arc<Self>, route: Route, pause: Duration) -> bool {
        let (session, context) = (&self.session, &self.session.context);
        let Some(permit) = (context.rdma_probes).try_acquire(&route, Some(Priority::Needed)) else {
            context.runtime.sleep(pause).await;
            return false;
        };
        // The control streams may be on the dead path too.
        let doubt = async {
            context.runtime.sleep(pause).await;
            if session.state.lock().liveness.has_unacknowledged_messages() {
                session.doubt_streams();
            }
            future::pending().await
        };
        let connecting = self.connect_control_qp(route, &permit, true, |_| {});
        let Ok(path) = connecting.or(doubt).await else {
            context.runtime.sleep(pause).await;
            return false;
        };
        // A queue pair that the peer has written to stays, since the peer may have dropped the older.
        scopeguard::defer! {
            session.exchange(|it| it.id == path);
            session.discard_paths(|it| it.id == path && !it.has_received);
            session.with_path(path, |_| permit.release());
        }
        session.with_path(path, |path| path.ping_is_due = true);
        session.answers_within(path, pause).await
            && matches!(session.ping_control_qp(path, |_| {}).await, Some(Ok(())))
    }
}
