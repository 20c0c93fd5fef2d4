//! The sender's connections to a peer: the first lifeline, its successors, and links' streams.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;

use super::exchange::{self, Failure, Patience, interrupted};
use super::{Peer, Relation, Warning};
use crate::error::{Error, Fault, Result};
use crate::protocol::ShareId;
use crate::protocol::card::Card;
use crate::protocol::handshake::{Hello, Invitation, Purpose, Reply, Ticket};
use crate::protocol::message::{Epoch, LinkId};
use crate::protocol::route::Candidate;
use crate::runtime::{Stream, until};
use crate::sys::socket::{Delivery, Way};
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
/// How long the first link waits for the sentinel, without which an exit may go unnoticed.
const SENTINEL_TIME: Duration = Duration::from_millis(200);
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);

enum Miss {
    /// The right process said no.
    Denied(Error),
    /// With the retries that it is worth. `None` for silence, which gets the peer timeout.
    Unreached(Error, Option<u32>),
}

/// Counts a first call as taken by the peer's kernel, for as long as it lives.
struct UnansweredCall<'a>(&'a Relation);

impl<'a> UnansweredCall<'a> {
    fn new(relation: &'a Relation) -> Self {
        relation.state.lock().signs.unanswered_calls += 1;
        Self(relation)
    }
}

impl Drop for UnansweredCall<'_> {
    fn drop(&mut self) {
        self.0.state.lock().signs.unanswered_calls -= 1;
    }
}

/// The last to give up ends a relation that never began.
struct Introducer<'a>(&'a Peer);

impl Drop for Introducer<'_> {
    fn drop(&mut self) {
        let (is_last, relation) = (
            self.0.introducers.fetch_sub(1, Ordering::Relaxed) == 1,
            &self.0.relation,
        );
        if is_last && !relation.state.lock().signs.is_established() {
            relation.break_off(Error::remote("no link to the peer could be made"));
        }
    }
}

impl Peer {
    /// Returns our card and the peer's, once the two processes have exchanged them.
    pub async fn introduce(
        self: &Arc<Self>,
        invitation: &Invitation,
        timeout: impl Future<Output = ()>,
    ) -> Result<(Arc<Card>, Arc<Card>)> {
        let (relation, runtime) = (&self.relation, &self.relation.base.runtime);
        self.introducers.fetch_add(1, Ordering::Relaxed);
        let _introducer = Introducer(self);
        let introduced = async {
            let turn = self.introduction.lock().await;
            if !relation.state.lock().signs.is_established() {
                self.call_first(invitation).await?;
                let is_guarded = || relation.state.lock().sentinel.as_ref().map(drop);
                runtime
                    .within(SENTINEL_TIME, until(&relation.changed, is_guarded))
                    .await;
            }
            drop(turn);
            let cards = until(&relation.changed, || relation.cards()).await;
            if self.chart.lock().cards.is_none() {
                self.survey()?;
            }
            Ok(cards)
        };
        let late = async {
            timeout.await;
            let last_miss = relation.state.lock().last_miss.clone();
            Err(last_miss.unwrap_or_else(|| unanswered(&invitation.addresses)))
        };
        async { Err(relation.end().await) }
            .or(introduced)
            .or(late)
            .await
    }

    /// Opens one of a link's streams.
    pub async fn join(
        &self,
        lane: &Candidate,
        link: LinkId,
        epoch: Epoch,
        path: Option<u8>,
    ) -> Result<Pipe> {
        let base = &self.relation.base;
        let mut stream = self.connect_over(lane).await?;
        let hello = Hello {
            secret: self.relation.secret,
            purpose: Purpose::Join { link, epoch, path },
        };
        exchange::write(&mut stream, &hello).await?;
        let mut channel = None;
        if stream.socket().is_local() {
            let (made, fd) = Channel::create(path.is_none())?;
            stream
                .socket()
                .send_descriptor(fd.as_raw_fd())
                .map_err(interrupted)?;
            channel = Some(made);
        }
        exchange::read::<Reply>(&mut stream).await?.welcomed()?;
        let socket = stream.into_socket();
        socket.reset_on_close(false);
        let buffer = base.settings.socket_send_buffer.filter(|_| path.is_some());
        (socket
            .keep_alive()
            .and_then(|()| socket.set_buffers(buffer, None)))
        .map_err(|cause| Error::os("set the options of a stream", cause))?;
        Ok(Pipe::new(socket, channel))
    }

    /// Returns once the link's other end has the offer. Its verdict comes by mail.
    pub async fn share(
        &self,
        lane: &Candidate,
        link: LinkId,
        share: ShareId,
        export: &Export,
    ) -> Result<()> {
        let mut stream = self.connect_over(lane).await?;
        let hello = Hello {
            secret: self.relation.secret,
            purpose: Purpose::Share { link, share },
        };
        exchange::write(&mut stream, &hello).await?;
        exchange::write(&mut stream, &export.description).await?;
        if let Some(fd) = &export.descriptor {
            let sent = stream.socket().send_descriptor(fd.as_raw_fd());
            sent.map_err(interrupted)?;
        }
        exchange::read::<Reply>(&mut stream).await?.welcomed()
    }

    /// Sees to it that there is a TCP lifeline, while there is anything to say.
    pub(super) async fn keep_in_touch(self: Arc<Self>) {
        let relation = &self.relation;
        let doors_to_try = || {
            let state = relation.state.lock();
            let matters = !state.links.is_empty()
                || state.theirs.is_none()
                || state.unacknowledged_since.is_some();
            let is_cut_off = !state.has_stream() || state.signs.tcp_is_doubted;
            let is_due = state.signs.is_established() && matters && is_cut_off;
            is_due.then(|| match &state.theirs {
                Some(card) => {
                    let is_new = |door: &SocketAddr| card.doors().all(|known| known != *door);
                    let new = state.first_doors.iter().copied().filter(is_new);
                    card.doors().chain(new).collect()
                }
                None => state.first_doors.clone(),
            })
        };
        let mut attempt = 0;
        loop {
            let doors: Vec<_> = until(&relation.changed, doors_to_try).await;
            let needless = until(&relation.changed, || doors_to_try().is_none().then_some(()));
            let call = async {
                let outcome = self.call(&doors, attempt, None, Patience::Usual).await;
                if outcome.is_err() {
                    relation.base.runtime.sleep(RECONNECT_PAUSE).await;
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

    async fn connect_over(&self, lane: &Candidate) -> Result<Stream> {
        let way = self.way_of(lane)?;
        let connected = self.relation.connect(&way, Patience::Usual).await;
        connected.map_err(|failure| failure.error)
    }

    async fn call_first(self: &Arc<Self>, invitation: &Invitation) -> Result<()> {
        let (doors, ticket) = (&invitation.addresses, Some(invitation.ticket));
        self.relation.state.lock().first_doors.clone_from(doors);
        let (settings, runtime) = (&self.relation.base.settings, &self.relation.base.runtime);
        let retry_step = Duration::from_millis(settings.socket_retry_sleep_ms.into());
        let usual = async {
            let (began, mut misses, mut refusals) = (Instant::now(), 0u32, 0u32);
            loop {
                let call = self.call(doors, misses as usize, ticket, Patience::Usual);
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
                        self.relation.break_off(error.clone());
                        return Err(error);
                    }
                    Some(_) => retry_step * refusals,
                    None => MAX_PAUSE.min(RECONNECT_PAUSE / 2 * misses),
                };
                if began.elapsed() >= QUIET_TIME && self.relation.turn_to_warn(Warning::Outage).0 {
                    log::warn!("still connecting, within BRAID_PEER_TIMEOUT: {error}");
                }
                self.relation.state.lock().last_miss = Some(error);
                runtime.sleep(pause).await;
            }
        };
        let outcome = usual.or(self.call_patiently(doors, ticket)).await;
        self.relation
            .state
            .lock()
            .last_miss
            .take_if(|_| outcome.is_ok());
        outcome
    }

    /// Runs beside the usual calls, for a network that is too slow for those. It returns only
    /// with the peer's answer.
    async fn call_patiently(
        self: &Arc<Self>,
        doors: &[SocketAddr],
        ticket: Option<Ticket>,
    ) -> Result<()> {
        let mut attempt = 0;
        loop {
            let pause = self.relation.time_for(Patience::Usual);
            self.relation.base.runtime.sleep(pause).await;
            match self
                .call(doors, attempt, ticket, Patience::AsTcpNeeds)
                .await
            {
                Ok(()) => return Ok(()),
                Err(Miss::Denied(error)) => return Err(error),
                Err(Miss::Unreached(..)) => attempt += 1,
            }
        }
    }

    /// Makes a lifeline of the first of these addresses at which the peer answers. `attempt` counts
    /// the calls that have failed in a row, and selects the source addresses.
    async fn call(
        self: &Arc<Self>,
        doors: &[SocketAddr],
        attempt: usize,
        ticket: Option<Ticket>,
        patience: Patience,
    ) -> std::result::Result<(), Miss> {
        let base = &self.relation.base;
        if let Some(way) = base.local_way(self.process)
            && let Ok((stream, reply)) = self.call_at(&way, ticket, patience).await
        {
            reply.welcomed().map_err(Miss::Denied)?;
            return self.take_up(stream, way);
        }
        let [ways, _] = base.ways_to(doors, attempt);
        let calls = ways.into_iter().enumerate().map(|(position, way)| {
            let peer = self.clone();
            async move {
                if position > 0 {
                    peer.relation.base.runtime.sleep(HEAD_START).await;
                }
                loop {
                    let outcome = peer.call_at(&way, ticket, patience).await;
                    // What holds the call at another address may be no Braid, and never answer.
                    if outcome.is_ok() || peer.relation.state.lock().signs.unanswered_calls == 0 {
                        return (outcome, way);
                    }
                    peer.relation.base.runtime.sleep(MAX_PAUSE).await;
                }
            }
        });
        let (mut calls, mut misses, mut all_refuse) = (base.runtime.race(calls), Vec::new(), true);
        let (mut fault, mut any_refuses, mut may_be_firewall) = (Fault::Remote, false, false);
        let ours = self.relation.state.lock().ours.clone();
        let is_here = |ip: IpAddr| ip.is_loopback() || ours.doors().any(|door| door.ip() == ip);
        while let Some((outcome, way)) = calls.next().await {
            let failure = match outcome {
                Ok((stream, Reply::Welcome)) => return self.take_up(stream, way),
                Ok((_, Reply::Refused(refusal))) => return Err(Miss::Denied(refusal.into())),
                Ok((_, Reply::Stranger)) => Failure {
                    error: Error::path("another process answers there"),
                    is_refusal: true,
                },
                Err(failure) => {
                    let is_remote = matches!(way, Way::Tcp { to, .. } if !is_here(to.ip()));
                    may_be_firewall |= failure.is_refusal && is_remote;
                    failure
                }
            };
            if failure.error.is_lasting() {
                fault = failure.error.fault();
            }
            any_refuses |= failure.is_refusal;
            all_refuse &= failure.is_refusal || failure.error.is_lasting();
            misses.push(format!("{way}: {}", failure.error));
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
        let has_exited = base.exited.lock().contains(&self.process);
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

    fn take_up(&self, stream: Stream, way: Way) -> std::result::Result<(), Miss> {
        self.relation.state.lock().last_way = Some(way);
        self.relation
            .attach_stream(stream.into_socket(), None)
            .map_err(Miss::Denied)
    }

    async fn call_at(
        &self,
        way: &Way,
        ticket: Option<Ticket>,
        patience: Patience,
    ) -> std::result::Result<(Stream, Reply), Failure> {
        let mut stream = self.relation.connect(way, patience).await?;
        let hello = Hello {
            secret: self.relation.secret,
            purpose: Purpose::Lifeline(ticket.map(|ticket| (self.process, ticket))),
        };
        let reply = async {
            exchange::write(&mut stream, &hello).await?;
            let is_in_flight = |it: Delivery| it.is_open && !it.is_complete;
            while stream.socket().delivery().is_ok_and(is_in_flight) {
                let runtime = &self.relation.base.runtime;
                runtime.within(HEAD_START, stream.edge()).await;
            }
            // A usual call fails soon after the peer's kernel falls silent, so it tells of a stop.
            let is_telling = ticket.is_some() && patience == Patience::Usual;
            let _unanswered = is_telling.then(|| UnansweredCall::new(&self.relation));
            exchange::read(&mut stream).await
        };
        let reply = reply.await;
        let is_refusal = false;
        Ok((
            stream,
            reply.map_err(|error| Failure { error, is_refusal })?,
        ))
    }
}

fn unanswered(doors: &[SocketAddr]) -> Error {
    let doors: Vec<_> = doors
        .iter()
        .map(|door| format!("{door}: no answer"))
        .collect();
    Error::remote(format!(
        "no path to the peer within BRAID_PEER_TIMEOUT: {}; check that it runs, and \
         NCCL_SOCKET_IFNAME and any firewall (see BRAID_PORTS)",
        doors.join("; ")
    ))
}
