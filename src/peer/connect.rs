//! The sender's connections to a peer: the first lifeline, its successors, and links' streams.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;

use super::Peer;
use super::exchange::{self, Failure, greet, interrupted};
use crate::error::{Error, Fault, Result};
use crate::protocol::ShareId;
use crate::protocol::card::Card;
use crate::protocol::handshake::{Hello, Invitation, Purpose, Reply, Ticket};
use crate::protocol::message::{Epoch, LinkId};
use crate::protocol::route::Candidate;
use crate::runtime::{Stream, until};
use crate::sys::socket::Way;
use crate::sys::staging::Export;
use crate::transport::shm::Channel;
use crate::transport::stream::Pipe;

/// NCCL's count, about a minute in all.
const RETRIES: u32 = 34;
/// A listener is up before its handle leaves, so a refusal most likely means that it is gone.
const RETRIES_IF_REFUSED: u32 = 5;
/// The lead of the likeliest address over the others.
const HEAD_START: Duration = Duration::from_millis(50);
/// How long the first link waits for the sentinel, without which an exit may go unnoticed.
const SENTINEL_TIME: Duration = Duration::from_millis(200);
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);

enum Miss {
    /// The right process said no.
    Denied(Error),
    /// With whether each address refused, or led to another process.
    Unreached(Error, bool),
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
        deadline: Instant,
    ) -> Result<(Arc<Card>, Arc<Card>)> {
        let (relation, runtime) = (&self.relation, &self.relation.base.runtime);
        self.introducers.fetch_add(1, Ordering::Relaxed);
        let _introducer = Introducer(self);
        let introduced = async {
            let late = || unanswered(&invitation.addresses);
            let turn = runtime
                .before(deadline, self.introduction.lock())
                .await
                .ok_or_else(late)?;
            if !relation.state.lock().signs.is_established() {
                self.call_first(invitation, deadline).await?;
                let is_guarded = || relation.state.lock().sentinel.as_ref().map(drop);
                runtime
                    .within(SENTINEL_TIME, until(&relation.changed, is_guarded))
                    .await;
            }
            drop(turn);
            let cards = until(&relation.changed, || relation.cards());
            let cards = runtime.before(deadline, cards).await.ok_or_else(late)?;
            if self.chart.lock().cards.is_none() {
                self.survey()?;
            }
            Ok(cards)
        };
        async { Err(relation.end().await) }.or(introduced).await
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
        let connected = base.connect(&self.way_of(lane)?).await;
        let mut stream = connected.map_err(|failure| failure.error)?;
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
        let connected = self.relation.base.connect(&self.way_of(lane)?).await;
        let mut stream = connected.map_err(|failure| failure.error)?;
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
                Some(card) => card.doors().collect(),
                None => state.first_doors.clone(),
            })
        };
        loop {
            let doors: Vec<_> = until(&relation.changed, doors_to_try).await;
            let needless = until(&relation.changed, || {
                doors_to_try().is_none().then_some(Ok(()))
            });
            if needless.or(self.call(&doors, None)).await.is_err() {
                relation.base.runtime.sleep(RECONNECT_PAUSE).await;
            }
        }
    }

    async fn call_first(
        self: &Arc<Self>,
        invitation: &Invitation,
        deadline: Instant,
    ) -> Result<()> {
        let (settings, runtime) = (&self.relation.base.settings, &self.relation.base.runtime);
        (self.relation.state.lock().first_doors).clone_from(&invitation.addresses);
        let (mut retry, mut last_error) = (0, None);
        let error = loop {
            let call = self.call(&invitation.addresses, Some(invitation.ticket));
            let (error, retries) = match runtime.before(deadline, call).await {
                Some(Ok(())) => return Ok(()),
                Some(Err(Miss::Denied(error))) => return Err(error),
                Some(Err(Miss::Unreached(error, true))) => (error, RETRIES_IF_REFUSED),
                Some(Err(Miss::Unreached(error, false))) => (error, RETRIES),
                None => return Err(last_error.unwrap_or_else(|| unanswered(&invitation.addresses))),
            };
            retry += 1;
            let again = retry <= settings.socket_retries.unwrap_or(retries);
            if !again {
                break error;
            }
            if !runtime
                .back_off(retry, settings.socket_retry_sleep_ms, deadline)
                .await
            {
                return Err(error);
            }
            last_error = Some(error);
        };
        // The links that wait their turn would fare no better.
        self.relation.break_off(error.clone());
        Err(error)
    }

    /// Makes a lifeline of the first of these addresses at which the peer answers.
    async fn call(
        self: &Arc<Self>,
        doors: &[SocketAddr],
        ticket: Option<Ticket>,
    ) -> std::result::Result<(), Miss> {
        let base = &self.relation.base;
        if let Some(way) = base.local_way(self.process)
            && let Ok((stream, reply)) = self.call_at(&way, ticket).await
        {
            reply.welcomed().map_err(Miss::Denied)?;
            return self.take_up(stream, way);
        }
        let ways = doors
            .iter()
            .flat_map(|&door| base.ways_to(door))
            .enumerate();
        let calls = ways.map(|(position, way)| {
            let peer = self.clone();
            async move {
                if position > 0 {
                    peer.relation.base.runtime.sleep(HEAD_START).await;
                }
                (peer.call_at(&way, ticket).await, way)
            }
        });
        let (mut calls, mut misses, mut all_refuse) = (base.runtime.race(calls), Vec::new(), true);
        let (mut fault, mut any_refuses) = (Fault::Remote, false);
        while let Some((outcome, way)) = calls.next().await {
            let failure = match outcome {
                Ok((stream, Reply::Welcome)) => return self.take_up(stream, way),
                Ok((_, Reply::Refused(refusal))) => return Err(Miss::Denied(refusal.into())),
                Ok((_, Reply::Stranger)) => Failure {
                    error: Error::path("another process answers there"),
                    is_refusal: true,
                },
                Err(failure) => failure,
            };
            if failure.error.is_lasting() {
                fault = failure.error.fault();
            }
            any_refuses |= failure.is_refusal;
            all_refuse &= failure.is_refusal || failure.error.is_lasting();
            misses.push(format!("{way}: {}", failure.error));
        }
        let fix = match all_refuse {
            // The cause is here, and names its own fix.
            true if !any_refuses && fault == Fault::Local => "",
            true => "; it has exited, or a firewall rejects its port (see BRAID_PORTS)",
            false => "; choose an interface that reaches it with NCCL_SOCKET_IFNAME",
        };
        let message = format!("no path to the peer: {}{fix}", misses.join("; "));
        Err(Miss::Unreached(Error::new(fault, message), all_refuse))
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
    ) -> std::result::Result<(Stream, Reply), Failure> {
        let mut stream = self.relation.base.connect(way).await?;
        let hello = Hello {
            secret: self.relation.secret,
            purpose: Purpose::Lifeline(ticket.map(|ticket| (self.process, ticket))),
        };
        let reply = greet(&mut stream, &hello).await;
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
