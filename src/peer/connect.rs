//! The sender's connections to a peer: the first control path, its successors, and links' streams.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;

use super::hello::{self, Failure, Patience, interrupted};
use super::{Peer, PeerSession, Warning};
use crate::error::{Error, Fault, Result};
use crate::protocol::ExportId;
use crate::protocol::handshake::{ConnectHandle, Hello, ListenerToken, Purpose, Reply};
use crate::protocol::info::PeerInfo;
use crate::protocol::liveness::Event;
use crate::protocol::message::{Epoch, LinkId};
use crate::protocol::route::Candidate;
use crate::runtime::{Stream, until};
use crate::sys::socket::{ConnectTarget, Delivery};
use crate::sys::staging::Export;
use crate::transport::shm::Channel;
use crate::transport::stream::Pipe;

/// NCCL's count of refusals, about a minute in all. A firewall refuses just as a closed port does.
const RETRIES: u32 = 34;
/// A listener is up before its handle leaves, so with no network between it is most likely gone.
const RETRIES_IF_GONE: u32 = 5;
/// The longest pause between two calls that the network has swallowed.
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// The user is told of a first call that has failed for this long.
const QUIET_TIME: Duration = Duration::from_secs(5);
/// The lead of the likeliest address over the others.
const HEAD_START: Duration = Duration::from_millis(50);
/// How long the first link waits for the exit watch, without which an exit may go unnoticed.
const EXIT_WATCH_TIME: Duration = Duration::from_millis(200);
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);

enum Miss {
    /// The right process said no.
    Denied(Error),
    /// With the retries that it is worth. `None` for silence, which gets the peer timeout.
    Unreached(Error, Option<u32>),
}

/// Counts a first call as taken by the peer's kernel, for as long as it lives.
struct UnansweredHello<'a>(&'a PeerSession);

impl<'a> UnansweredHello<'a> {
    fn new(session: &'a PeerSession) -> Self {
        session.report(Event::HelloDelivered);
        Self(session)
    }
}

impl Drop for UnansweredHello<'_> {
    fn drop(&mut self) {
        self.0.report(Event::HelloFinished);
    }
}

/// The last to give up ends a peer session that never began.
struct ConnectingLink<'a>(&'a Peer);

impl Drop for ConnectingLink<'_> {
    fn drop(&mut self) {
        let (is_last, session) = (
            self.0.connecting_links.fetch_sub(1, Ordering::Relaxed) == 1,
            &self.0.session,
        );
        if is_last && !session.state.lock().liveness.is_established() {
            session.break_off(Error::remote("no link to the peer could be made"));
        }
    }
}

impl Peer {
    /// Returns our peer info and the peer's, once the two processes have exchanged them.
    pub async fn handshake(
        self: &Arc<Self>,
        connect_handle: &ConnectHandle,
        timeout: impl Future<Output = ()>,
    ) -> Result<(Arc<PeerInfo>, Arc<PeerInfo>)> {
        let (session, runtime) = (&self.session, &self.session.context.runtime);
        self.connecting_links.fetch_add(1, Ordering::Relaxed);
        let _introducer = ConnectingLink(self);
        let introduced = async {
            let turn = self.handshake_lock.lock().await;
            if !session.state.lock().liveness.is_established() {
                self.connect_first(connect_handle).await?;
                let is_guarded = || session.state.lock().exit_watch.as_ref().map(drop);
                runtime
                    .within(EXIT_WATCH_TIME, until(&session.changed, is_guarded))
                    .await;
            }
            drop(turn);
            let infos = until(&session.changed, || session.infos()).await;
            if self.routing.lock().infos.is_none() {
                self.refresh_routes()?;
            }
            Ok(infos)
        };
        let late = async {
            timeout.await;
            let last_connect_error = session.state.lock().last_connect_error.clone();
            Err(last_connect_error.unwrap_or_else(|| unanswered(&connect_handle.addresses)))
        };
        async { Err(session.end().await) }
            .or(introduced)
            .or(late)
            .await
    }

    /// Opens one of a link's streams.
    pub async fn join(
        &self,
        rail: &Candidate,
        link: LinkId,
        epoch: Epoch,
        path: Option<u8>,
    ) -> Result<Pipe> {
        let context = &self.session.context;
        let mut stream = self.connect_over(rail).await?;
        let hello = Hello {
            secret: self.session.secret,
            purpose: Purpose::Join { link, epoch, path },
        };
        hello::write(&mut stream, &hello).await?;
        let mut channel = None;
        if stream.socket().is_local() {
            let (made, fd) = Channel::create(path.is_none())?;
            stream
                .socket()
                .send_descriptor(fd.as_raw_fd())
                .map_err(interrupted)?;
            channel = Some(made);
        }
        hello::read::<Reply>(&mut stream).await?.welcomed()?;
        let socket = stream.into_socket();
        socket.reset_on_close(false);
        let buffer = context
            .settings
            .socket_send_buffer
            .filter(|_| path.is_some());
        (socket
            .keep_alive()
            .and_then(|()| socket.set_buffers(buffer, None)))
        .map_err(|cause| Error::os("set the options of a stream", cause))?;
        Ok(Pipe::new(socket, channel))
    }

    /// Returns once the link's other end has the offer. Its verdict comes by mail.
    pub async fn share(
        &self,
        rail: &Candidate,
        link: LinkId,
        share: ExportId,
        export: &Export,
    ) -> Result<()> {
        let mut stream = self.connect_over(rail).await?;
        let hello = Hello {
            secret: self.session.secret,
            purpose: Purpose::Share { link, share },
        };
        hello::write(&mut stream, &hello).await?;
        hello::write(&mut stream, &export.description).await?;
        if let Some(fd) = &export.descriptor {
            let sent = stream.socket().send_descriptor(fd.as_raw_fd());
            sent.map_err(interrupted)?;
        }
        hello::read::<Reply>(&mut stream).await?.welcomed()
    }

    /// Sees to it that there is a TCP control path, while there is anything to say.
    pub(super) async fn maintain_stream(self: Arc<Self>) {
        let session = &self.session;
        let listen_addrs_to_try = || {
            let state = session.state.lock();
            state
                .liveness
                .needs_new_stream()
                .then(|| match &state.theirs {
                    Some(info) => {
                        let is_new = |listen_addr: &SocketAddr| {
                            info.listen_addrs().all(|known| known != *listen_addr)
                        };
                        let new = state.announced_addrs.iter().copied().filter(is_new);
                        info.listen_addrs().chain(new).collect()
                    }
                    None => state.announced_addrs.clone(),
                })
        };
        let mut attempt = 0;
        loop {
            let listen_addrs: Vec<_> = until(&session.changed, listen_addrs_to_try).await;
            let needless = until(&session.changed, || {
                listen_addrs_to_try().is_none().then_some(())
            });
            let call = async {
                let outcome = self
                    .call(&listen_addrs, attempt, None, Patience::Usual)
                    .await;
                if outcome.is_err() {
                    session.context.runtime.sleep(RECONNECT_PAUSE).await;
                }
                outcome.is_ok()
            };
            let needless = async {
                needless.await;
                true
            };
            let is_in_touch = needless.or(call).await;
            attempt = if is_in_touch { 0 } else { attempt + 1 };
        }
    }

    async fn connect_over(&self, rail: &Candidate) -> Result<Stream> {
        let target = self.target_of(rail)?;
        let connected = self.session.connect(&target, Patience::Usual).await;
        connected.map_err(|failure| failure.error)
    }

    async fn connect_first(self: &Arc<Self>, connect_handle: &ConnectHandle) -> Result<()> {
        let (listen_addrs, token) = (&connect_handle.addresses, Some(connect_handle.token));
        self.session
            .state
            .lock()
            .announced_addrs
            .clone_from(listen_addrs);
        let (settings, runtime) = (
            &self.session.context.settings,
            &self.session.context.runtime,
        );
        let retry_step = Duration::from_millis(settings.socket_retry_sleep_ms.into());
        let usual = async {
            let (began, mut misses, mut refusals) = (Instant::now(), 0u32, 0u32);
            loop {
                let call = self.call(listen_addrs, misses as usize, token, Patience::Usual);
                let (error, retries) = match call.await {
                    Ok(()) => return Ok(()),
                    Err(Miss::Denied(error)) => return Err(error),
                    Err(Miss::Unreached(error, retries)) => (error, retries),
                };
                misses = misses.saturating_add(1);
                refusals = refusals.saturating_add(retries.is_some().into());
                let pause = match retries {
                    Some(usual) if refusals > settings.socket_retries.unwrap_or(usual) => {
                        // The links that wait their turn would fare no better.
                        self.session.break_off(error.clone());
                        return Err(error);
                    }
                    Some(_) => retry_step * refusals,
                    None => MAX_PAUSE.min(RECONNECT_PAUSE / 2 * misses),
                };
                if began.elapsed() >= QUIET_TIME && self.session.turn_to_warn(Warning::Outage).0 {
                    log::warn!("still connecting, within BRAID_PEER_TIMEOUT: {error}");
                }
                self.session.state.lock().last_connect_error = Some(error);
                runtime.sleep(pause).await;
            }
        };
        let outcome = usual.or(self.connect_patiently(listen_addrs, token)).await;
        self.session
            .state
            .lock()
            .last_connect_error
            .take_if(|_| outcome.is_ok());
        outcome
    }

    /// Runs beside the usual calls, for a network that is too slow for those. It returns only
    /// with the peer's answer.
    async fn connect_patiently(
        self: &Arc<Self>,
        listen_addrs: &[SocketAddr],
        token: Option<ListenerToken>,
    ) -> Result<()> {
        let mut attempt = 0;
        loop {
            let pause = self.session.time_for(Patience::Usual);
            self.session.context.runtime.sleep(pause).await;
            match self
                .call(listen_addrs, attempt, token, Patience::AsTcpNeeds)
                .await
            {
                Ok(()) => return Ok(()),
                Err(Miss::Denied(error)) => return Err(error),
                Err(Miss::Unreached(..)) => attempt += 1,
            }
        }
    }

    /// Makes a control path of the first of these addresses at which the peer answers. `attempt` counts
    /// the calls that have failed in a row, and selects the source addresses.
    async fn call(
        self: &Arc<Self>,
        listen_addrs: &[SocketAddr],
        attempt: usize,
        token: Option<ListenerToken>,
        patience: Patience,
    ) -> std::result::Result<(), Miss> {
        let context = &self.session.context;
        if let Some(target) = context.local_target(self.process)
            && let Ok((stream, reply)) = self.open_control_stream(&target, token, patience).await
        {
            reply.welcomed().map_err(Miss::Denied)?;
            return self.take_up(stream, target);
        }
        let [targets, _] = context.targets_to(listen_addrs, attempt);
        let calls = targets.into_iter().enumerate().map(|(position, target)| {
            let peer = self.clone();
            async move {
                if position > 0 {
                    peer.session.context.runtime.sleep(HEAD_START).await;
                }
                loop {
                    let outcome = peer.open_control_stream(&target, token, patience).await;
                    // What holds the call at another address may be no Braid, and never answer.
                    if outcome.is_ok() || !peer.session.state.lock().liveness.has_unanswered_hello()
                    {
                        return (outcome, target);
                    }
                    peer.session.context.runtime.sleep(MAX_PAUSE).await;
                }
            }
        });
        let (mut calls, mut misses, mut all_refuse) =
            (context.runtime.race(calls), Vec::new(), true);
        let (mut fault, mut any_refuses, mut may_be_firewall) = (Fault::Remote, false, false);
        let ours = self.session.state.lock().ours.clone();
        let is_here = |ip: IpAddr| {
            ip.is_loopback()
                || ours
                    .listen_addrs()
                    .any(|listen_addr| listen_addr.ip() == ip)
        };
        while let Some((outcome, target)) = calls.next().await {
            let failure = match outcome {
                Ok((stream, Reply::Welcome)) => return self.take_up(stream, target),
                Ok((_, Reply::Refused(refusal))) => return Err(Miss::Denied(refusal.into())),
                Ok((_, Reply::Stranger)) => Failure {
                    error: Error::path("another process answers there"),
                    is_refusal: true,
                },
                Err(failure) => {
                    let is_remote =
                        matches!(target, ConnectTarget::Tcp { to, .. } if !is_here(to.ip()));
                    may_be_firewall |= failure.is_refusal && is_remote;
                    failure
                }
            };
            if failure.error.is_permanent() {
                fault = failure.error.fault();
            }
            any_refuses |= failure.is_refusal;
            all_refuse &= failure.is_refusal || failure.error.is_permanent();
            misses.push(format!("{target}: {}", failure.error));
        }
        let misses = misses.join("; ");
        let message = match all_refuse {
            // The cause is here, and names its own fix.
            true if !any_refuses && fault == Fault::Local => {
                format!("cannot call the peer: {misses}")
            }
            true => format!(
                "no path to the peer: {misses}; it has exited, or a firewall rejects its port (see \
                 BRAID_PORTS)"
            ),
            false => format!(
                "no path to the peer: {misses}; choose an interface that reaches it with \
                 NCCL_SOCKET_IFNAME"
            ),
        };
        let has_exited = context.has_exited(self.process);
        let retries = if may_be_firewall && !has_exited {
            RETRIES
        } else {
            RETRIES_IF_GONE
        };
        Err(Miss::Unreached(
            Error::new(fault, message),
            all_refuse.then_some(retries),
        ))
    }

    fn take_up(&self, stream: Stream, target: ConnectTarget) -> std::result::Result<(), Miss> {
        self.session.state.lock().last_target = Some(target);
        self.session
            .attach_stream(stream.into_socket(), None)
            .map_err(Miss::Denied)
    }

    async fn open_control_stream(
        &self,
        target: &ConnectTarget,
        token: Option<ListenerToken>,
        patience: Patience,
    ) -> std::result::Result<(Stream, Reply), Failure> {
        let mut stream = self.session.connect(target, patience).await?;
        let hello = Hello {
            secret: self.session.secret,
            purpose: Purpose::ControlPath(token.map(|token| (self.process, token))),
        };
        let reply = async {
            hello::write(&mut stream, &hello).await?;
            let is_in_flight = |it: Delivery| it.is_open && !it.is_complete;
            while stream.socket().delivery().is_ok_and(is_in_flight) {
                let runtime = &self.session.context.runtime;
                runtime.within(HEAD_START, stream.edge()).await;
            }
            // A usual call fails soon after the peer's kernel falls silent, so it tells of a stop.
            let is_telling = token.is_some() && patience == Patience::Usual;
            let _unanswered = is_telling.then(|| UnansweredHello::new(&self.session));
            hello::read(&mut stream).await
        };
        let reply = reply.await;
        let is_refusal = false;
        Ok((
            stream,
            reply.map_err(|error| Failure { error, is_refusal })?,
        ))
    }
}

fn unanswered(listen_addrs: &[SocketAddr]) -> Error {
    let listen_addrs: Vec<_> = listen_addrs
        .iter()
        .map(|listen_addr| format!("{listen_addr}: no answer"))
        .collect();
    Error::remote(format!(
        "no path to the peer within BRAID_PEER_TIMEOUT: {}; check that it runs, and \
         NCCL_SOCKET_IFNAME and any firewall (see BRAID_PORTS)",
        listen_addrs.join("; ")
    ))
}
