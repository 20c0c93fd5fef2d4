//! The sender's search for its peer: the first control stream, and a new one when none works.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures_lite::{FutureExt, future};

use super::hello::{self, Cause, Failure};
use super::{Peer, Warning};
use crate::error::{Error, Fault, Result};
use crate::protocol::handshake::{ConnectHandle, ListenerToken, Purpose, Reply};
use crate::protocol::info::PeerInfo;
use crate::protocol::liveness::Event;
use crate::protocol::route::round_trips::HANDSHAKE;
use crate::protocol::route_table::Patience;
use crate::runtime::{Stream, until};
use crate::sys::socket::{ConnectTarget, Delivery};

/// NCCL's count of refusals, about a minute in all. A firewall refuses just as a closed port does.
const RETRIES: u32 = 34;
/// A listener is up before its handle leaves, so with no network between it is most likely gone.
const RETRIES_IF_GONE: u32 = 5;
/// The longest pause between two attempts that have met silence.
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// The user is told of a first connection that has failed for this long.
const QUIET_TIME: Duration = Duration::from_secs(5);
/// The other addresses are tried this long after the likeliest one.
const HEAD_START: Duration = Duration::from_millis(50);
/// How long the first link waits for the exit watch, without which an exit may go unnoticed.
const EXIT_WATCH_TIME: Duration = Duration::from_millis(200);
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);

/// One attempt to open a control stream, at any of the peer's addresses.
#[derive(Clone, Copy)]
struct Attempt {
    /// Counts the attempts that have failed in a row, and selects the source addresses.
    number: usize,
    /// Only the session's first stream needs one.
    token: Option<ListenerToken>,
    patience: Patience,
}

/// Why the attempt failed at each address.
type Failures = Vec<(ConnectTarget, Failure)>;

impl Peer {
    /// Returns our peer info and the peer's, once the two processes have exchanged them.
    pub async fn handshake(
        self: &Arc<Self>,
        handle: &ConnectHandle,
        timeout: impl Future<Output = ()>,
    ) -> Result<(Arc<PeerInfo>, Arc<PeerInfo>)> {
        let (session, runtime) = (&self.session, &self.session.context.runtime);
        self.connecting_links.fetch_add(1, Ordering::Relaxed);
        // The last link to give up ends a session that never began.
        let _connecting = scopeguard::guard((), |()| {
            let is_last = self.connecting_links.fetch_sub(1, Ordering::Relaxed) == 1;
            if is_last && !session.state.lock().liveness.is_established() {
                session.break_off(Error::remote("no link to the peer could be made"));
            }
        });
        let exchanged = async {
            let turn = self.handshake_lock.lock().await;
            if !session.state.lock().liveness.is_established() {
                (session.state.lock().address_history).remember(handle.addresses.clone());
                let usual = self.connect_first(handle);
                usual.or(self.connect_patiently(handle)).await?;
                session.state.lock().last_connect_error = None;
                let is_watched = || session.state.lock().exit_watch.as_ref().map(drop);
                let watched = until(&session.changed, is_watched);
                runtime.within(EXIT_WATCH_TIME, watched).await;
            }
            drop(turn);
            let infos = until(&session.changed, || session.infos()).await;
            if self.routing.lock().infos.is_none() {
                self.refresh_routes()?;
            }
            Ok(infos)
        };
        let timed_out = async {
            timeout.await;
            let error = session.state.lock().last_connect_error.clone();
            Err(error.unwrap_or_else(|| unanswered(&handle.addresses)))
        };
        let ended = async { Err(session.end().await) };
        ended.or(exchanged).or(timed_out).await
    }

    /// Opens a new control stream whenever the session needs one. Never returns.
    pub(super) async fn maintain_stream(self: &Arc<Self>) {
        let session = &self.session;
        let is_needed = || session.state.lock().liveness.needs_new_stream();
        let mut attempt = Attempt::new(None, Patience::Usual);
        loop {
            until(&session.changed, || is_needed().then_some(())).await;
            let needless = until(&session.changed, || (!is_needed()).then_some(true));
            let reconnect = async {
                let addrs = session.state.lock().peer_addrs().concat();
                let outcome = self.connect(&addrs, attempt).await;
                let is_connected = matches!(outcome, Ok(None));
                if !is_connected {
                    session.context.runtime.sleep(RECONNECT_PAUSE).await;
                }
                is_connected
            };
            let is_connected = needless.or(reconnect).await;
            attempt.number = if is_connected { 0 } else { attempt.number + 1 };
        }
    }

    /// Silence is retried without limit, and refusals as often as NCCL does.
    async fn connect_first(self: &Arc<Self>, handle: &ConnectHandle) -> Result<()> {
        let (session, context) = (&self.session, &self.session.context);
        let retry_step = Duration::from_millis(context.settings.socket_retry_sleep_ms.into());
        let (began, mut refusals) = (Instant::now(), 0u32);
        let mut attempt = Attempt::new(Some(handle.token), Patience::Usual);
        while let Some(failures) = self.connect(&handle.addresses, attempt).await? {
            attempt.number += 1;
            let error = explain(&failures);
            let mut pause = MAX_PAUSE.min(RECONNECT_PAUSE / 2 * attempt.number as u32);
            if is_refused_everywhere(&failures) {
                refusals = refusals.saturating_add(1);
                if refusals > self.refusal_limit(&failures) {
                    // The links that wait for `handshake_lock` would be refused too.
                    session.break_off(error.clone());
                    return Err(error);
                }
                pause = retry_step * refusals;
            }
            if began.elapsed() >= QUIET_TIME && session.should_warn(Warning::Outage) {
                log::warn!("still connecting, within BRAID_PEER_TIMEOUT: {error}");
            }
            session.state.lock().last_connect_error = Some(error);
            context.runtime.sleep(pause).await;
        }
        Ok(())
    }

    /// Runs beside the usual attempts, for a network that is too slow for those. Returns only with
    /// the peer's answer.
    async fn connect_patiently(self: &Arc<Self>, handle: &ConnectHandle) -> Result<()> {
        let mut attempt = Attempt::new(Some(handle.token), Patience::AsTcpNeeds);
        loop {
            let pause = self.session.step_time(Patience::Usual);
            self.session.context.runtime.sleep(pause).await;
            if self.connect(&handle.addresses, attempt).await?.is_none() {
                return Ok(());
            }
            attempt.number += 1;
        }
    }

    fn refusal_limit(&self, failures: &Failures) -> u32 {
        let context = &self.session.context;
        let ours = self.session.state.lock().ours.clone();
        let may_be_firewall = failures.iter().any(|(target, failure)| {
            let ConnectTarget::Tcp { to, .. } = target else {
                return false;
            };
            let is_here = to.ip().is_loopback() || ours.listen_addrs().any(|it| it.ip() == to.ip());
            failure.cause == Cause::Refused && !is_here
        });
        let default = if may_be_firewall && !context.has_exited(self.process) {
            RETRIES
        } else {
            RETRIES_IF_GONE
        };
        context.settings.socket_retries.unwrap_or(default)
    }

    /// Races the addresses, and makes a control path of the first at which the peer answers.
    /// Returns the failures if the peer answers at none, and an error if it answers and refuses.
    async fn connect(
        self: &Arc<Self>,
        addrs: &[SocketAddr],
        attempt: Attempt,
    ) -> Result<Option<Failures>> {
        let context = &self.session.context;
        if let Some(target) = context.local_target(self.process)
            && let Ok((stream, reply)) = self.open_stream(&target, attempt).await
        {
            return self.adopt_stream(stream, reply, target).map(|()| None);
        }
        let [targets, _] = context.targets_to(addrs, attempt.number);
        let head_start = HEAD_START + HANDSHAKE * self.session.state.lock().round_trips.nearest();
        let racers = targets.into_iter().enumerate().map(|(position, target)| {
            let peer = self.clone();
            async move {
                let session = &peer.session;
                if position > 0 {
                    session.context.runtime.sleep(head_start).await;
                }
                loop {
                    let outcome = peer.open_stream(&target, attempt).await;
                    // The listener that holds a hello at another address may never answer it.
                    if outcome.is_ok() || !session.state.lock().liveness.has_unanswered_hello() {
                        return (target, outcome);
                    }
                    session.context.runtime.sleep(MAX_PAUSE).await;
                }
            }
        });
        let (mut race, mut failures) = (context.runtime.race(racers), Vec::new());
        while let Some((target, outcome)) = race.next().await {
            match outcome {
                Ok((_, Reply::Stranger)) => failures.push((
                    target,
                    Failure::new(Cause::Stranger, "another process answers there"),
                )),
                Ok((stream, reply)) => {
                    return self.adopt_stream(stream, reply, target).map(|()| None);
                }
                Err(failure) => failures.push((target, failure)),
            }
        }
        Ok(Some(failures))
    }

    async fn open_stream(
        &self,
        target: &ConnectTarget,
        attempt: Attempt,
    ) -> std::result::Result<(Stream, Reply), Failure> {
        let session = &self.session;
        let mut stream = session.connect(target, attempt.patience).await?;
        let purpose = Purpose::ControlPath(attempt.token.map(|token| (self.process, token)));
        session.send_hello(&mut stream, purpose).await?;
        let is_in_flight = |it: Delivery| it.is_open && !it.is_complete;
        while stream.socket().delivery().is_ok_and(is_in_flight) {
            (session.context.runtime.within(HEAD_START, stream.edge())).await;
        }
        // A usual attempt fails soon after the peer's kernel falls silent, so it can show a stop.
        let mut _unanswered = None;
        if attempt.token.is_some() && attempt.patience == Patience::Usual {
            session.report(Event::HelloDelivered);
            // The peer counts as stopped while its kernel has a hello that it has not answered.
            _unanswered = Some(scopeguard::guard(session, |it| {
                it.report(Event::HelloFinished)
            }));
        }
        // A stopped peer may take any time to reply, but so may the new owner of a former address.
        let given_up = async {
            if attempt.token.is_some() || !self.is_former(target) {
                return future::pending().await;
            }
            let limit = session.step_time(attempt.patience);
            session.context.runtime.sleep(limit).await;
            Err(Error::path("a connection is taken and never answered"))
        };
        let reply = hello::read(&mut stream).or(given_up).await?;
        Ok((stream, reply))
    }

    fn is_former(&self, target: &ConnectTarget) -> bool {
        let [listed, _] = self.session.state.lock().peer_addrs();
        matches!(target, ConnectTarget::Tcp { to, .. } if listed.iter().all(|it| it.ip() != to.ip()))
    }

    fn adopt_stream(&self, stream: Stream, reply: Reply, target: ConnectTarget) -> Result<()> {
        reply.welcomed()?;
        self.session.state.lock().last_target = Some(target);
        self.session.attach_stream(stream.into_socket(), None)
    }
}

impl Attempt {
    fn new(token: Option<ListenerToken>, patience: Patience) -> Self {
        Self {
            number: 0,
            token,
            patience,
        }
    }
}

/// Whether every address has failed in a way that silence does not explain.
fn is_refused_everywhere(failures: &Failures) -> bool {
    (failures.iter())
        .all(|(_, failure)| failure.cause != Cause::Other || failure.error.is_permanent())
}

fn explain(failures: &Failures) -> Error {
    let last_permanent = failures.iter().rfind(|(_, it)| it.error.is_permanent());
    let fault = last_permanent.map_or(Fault::Remote, |(_, it)| it.error.fault());
    let describe = |(target, failure): &(_, Failure)| format!("{target}: {}", failure.error);
    let list = failures.iter().map(describe).collect::<Vec<_>>().join("; ");
    let message = if !is_refused_everywhere(failures) {
        format!(
            "no path to the peer: {list}; choose an interface that reaches it with \
             NCCL_SOCKET_IFNAME"
        )
    } else if fault == Fault::Local && failures.iter().all(|(_, it)| it.cause == Cause::Other) {
        // The cause is on this machine, and names its own fix.
        format!("cannot call the peer: {list}")
    } else {
        format!(
            "no path to the peer: {list}; it has exited, or a firewall rejects its port (see \
             BRAID_PORTS)"
        )
    };
    Error::new(fault, message)
}

fn unanswered(addrs: &[SocketAddr]) -> Error {
    let list: Vec<_> = addrs.iter().map(|it| format!("{it}: no answer")).collect();
    Error::remote(format!(
        "no path to the peer within BRAID_PEER_TIMEOUT: {}; check that it runs, and \
         NCCL_SOCKET_IFNAME and any firewall (see BRAID_PORTS)",
        list.join("; ")
    ))
}
