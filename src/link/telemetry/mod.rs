//! Makes the reports that commands such as `braid status` read.

pub mod reporter;
pub mod snapshot;
pub mod stats;
mod verdicts;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Instant, UNIX_EPOCH};

use futures_lite::future;

use self::snapshot::LinkSnapshot;
use super::LinkContext;
use crate::device::{Interface, NicState};
use crate::peer::{Peer, PeerSession};
use crate::protocol::handshake::Side;
use crate::protocol::link::{Condition, NOTABLE_WAIT};
use crate::protocol::route::Route;
use crate::protocol::shared_meter::READING_LIFETIME;
use crate::telemetry::report::{
    self, Cause, Nic, Path, PathState, PeerState, Report, Stall, Transport,
};

const MAX_DETAIL_CHARS: usize = 600;

/// The links of one peer session.
struct SessionLinks {
    session: Arc<PeerSession>,
    peer: Option<Arc<Peer>>,
    links: Vec<LinkSnapshot>,
    /// A path that was down stays so, though the peer has exited since.
    is_for_the_record: bool,
}

impl LinkContext {
    /// A stored report also has the links that were in trouble when they closed, as they were then.
    async fn report(&self, is_stored: bool) -> Report {
        let base = &self.base;
        let mut peers = BTreeMap::<String, report::Peer>::new();
        for group in self.links_by_session().await {
            let unanswered = group.peer.as_ref().and_then(|peer| peer.unanswered());
            let (process, stall) = unanswered.unzip();
            if let Some(process) = process.or_else(|| group.session.process()) {
                let known = peers.entry(process.id.clone());
                group.add_to(known.or_insert_with(|| report::Peer::new(process)), stall);
            }
            future::yield_now().await;
        }
        peers.retain(|_, peer| peer.sending_links + peer.receiving_links > 0);
        let closed = is_stored.then(|| base.history.closed_peers());
        for closed in closed.into_iter().flatten() {
            let known = peers.entry(closed.process.id.clone());
            let known = known.or_insert_with(|| report::Peer::new(closed.process.clone()));
            self.add_closed(known, closed);
        }
        let mut peers: Vec<_> = peers.into_values().collect();
        peers.sort_by_cached_key(|it| (it.process.rank, it.process.host.clone(), it.process.pid));
        let listeners = self.peer_table.waiting_listeners();
        let longest = listeners.iter().map(Instant::elapsed).max();
        Report {
            process: base.identity.clone(),
            command: base.command.clone(),
            job: base.job.clone(),
            unix_time: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
            is_stored,
            has_ended: false,
            uptime_seconds: base.started.elapsed().as_secs_f64(),
            nics: self.nics(),
            totals: base.history.totals(),
            peers,
            listeners: listeners.len() as u32,
            longest_listen_seconds: longest.unwrap_or_default().as_secs_f64(),
            events: base.history.events(),
            event_counts: base.history.counts(),
        }
    }

    /// Open links in the same direction tell more than one that has closed.
    fn add_closed(&self, peer: &mut report::Peer, mut closed: report::Peer) {
        if peer.sending_links * closed.sending_links + peer.receiving_links * closed.receiving_links
            > 0
        {
            return;
        }
        // A receive that was posted ahead fails when its peer leaves, though no call has failed.
        if self.base.history.errors() == 0 && closed.state == PeerState::Failed {
            closed.stalls.clear();
            closed.state = PeerState::Closed;
        }
        peer.state = peer.state.max(closed.state);
        peer.sending_links += closed.sending_links;
        peer.receiving_links += closed.receiving_links;
        peer.fallback_links += closed.fallback_links;
        peer.paths.append(&mut closed.paths);
        peer.stalls.append(&mut closed.stalls);
    }

    /// Keeps the state of a link that is about to close for the stored report, if it is in trouble.
    pub(super) fn keep_closed(&self, link: LinkSnapshot) {
        let is_impaired = link
            .verdicts
            .iter()
            .any(|it| it.condition != Condition::Sound);
        let is_in_trouble = link.stall.is_some() || link.is_detour || is_impaired;
        let session = link.session.clone();
        let Some(process) = session.process().filter(|_| is_in_trouble) else {
            return;
        };
        (self.base.history).keep_closed(process.id.clone(), session.side.into(), || {
            let (mut peer, links) = (report::Peer::new(process), vec![link]);
            let group = SessionLinks {
                session,
                peer: None,
                links,
                is_for_the_record: true,
            };
            group.add_to(&mut peer, None);
            peer
        });
    }

    /// Groups the links by peer session, with the sending sessions first.
    async fn links_by_session(&self) -> Vec<SessionLinks> {
        let key = |session: &Arc<PeerSession>| Arc::as_ptr(session).addr();
        let group = |session: &Arc<PeerSession>, peer| SessionLinks {
            session: session.clone(),
            peer,
            links: Vec::new(),
            is_for_the_record: false,
        };
        let mut links_by_session = HashMap::new();
        for peer in self.peer_table.peers() {
            let session = peer.session.clone();
            links_by_session.insert(key(&session), group(&session, Some(peer)));
        }
        // A link outlives the peer session with a peer that has exited.
        for link in self.watchdog.links() {
            if let Some(snapshot) = link.upgrade().and_then(|link| link.snapshot()) {
                let known = links_by_session.entry(key(&snapshot.session));
                let known = known.or_insert_with(|| group(&snapshot.session, None));
                known.links.push(snapshot);
            }
            future::yield_now().await;
        }
        let mut links_by_session: Vec<_> = links_by_session.into_values().collect();
        links_by_session.sort_by_key(|group| group.session.side == Side::Receiving);
        links_by_session
    }

    fn nics(&self) -> Vec<Nic> {
        let mut nics = Vec::new();
        for nic in self.base.network.nics() {
            let (name, transport, problem) = match nic {
                NicState::Port(port) => {
                    let problem = port.addresses.err().map(|problem| problem.reason());
                    (port.name, Transport::Verbs, problem)
                }
                NicState::Interface(name, addresses) => {
                    let problem = || Interface::absence(&name).to_string();
                    let problem = addresses.is_empty().then(problem);
                    (name, Transport::Tcp, problem)
                }
                NicState::SharedMemory => continue,
            };
            nics.push(Nic {
                is_drained: self.base.network.is_drained(&name),
                name,
                transport,
                problem,
                port_retries: None,
            });
        }
        nics.sort_by_key(|nic| nic.transport);
        nics
    }
}

impl SessionLinks {
    /// `unanswered` describes the links that still wait for the peer's handshake.
    fn add_to(self, peer: &mut report::Peer, unanswered: Option<Stall>) {
        let links = self.links.len() as u32 + unanswered.as_ref().map_or(0, |stall| stall.links);
        match self.session.side {
            Side::Sending => peer.sending_links += links,
            Side::Receiving => peer.receiving_links += links,
        }
        for (route, mut path) in self.session.paths(self.peer.as_deref()) {
            let users = self.links.iter().filter(|it| it.routes.contains(&route));
            path.links = users.clone().count() as u32;
            let is_silent = users.clone().any(|link| link.is_silent);
            (path.state, path.problem) = match (path.links, is_silent, path.state) {
                (0, _, PathState::Down) if self.is_for_the_record => (path.state, path.problem),
                (0, ..) if self.session.gone().is_some() => (PathState::Closed, None),
                (0, ..) | (_, true, PathState::Down) => (path.state, path.problem),
                (_, true, _) => (PathState::Silent, None),
                (_, false, _) => (PathState::Active, None),
            };
            path.is_lost_standby &= path.state == PathState::Down;
            self.judge(route, &mut path);
            if path.impairment().is_some()
                || path.state == PathState::Avoided
                || path.is_lost_standby
            {
                peer.state = peer.state.max(PeerState::Degraded);
            }
            peer.paths.push(path);
        }
        peer.fallback_links += self.links.iter().filter(|it| it.is_fallback).count() as u32;
        if unanswered.is_some() || self.links.iter().any(|link| link.is_connecting) {
            peer.state = peer.state.max(PeerState::Connecting);
        }
        if self.links.iter().any(|link| link.is_closed) {
            peer.state = peer.state.max(PeerState::Closed);
        }
        if self.links.iter().any(|link| link.is_detour) {
            peer.state = peer.state.max(PeerState::Degraded);
        }
        let is_notable = |stall: &Stall| stall.seconds >= NOTABLE_WAIT.as_secs_f64();
        peer.stalls.extend(unanswered.filter(is_notable));
        for stall in self.stalls() {
            peer.state = peer.state.max(match stall.cause {
                Cause::PeerHasNotPosted | Cause::InTransit | Cause::PeerStopped => {
                    PeerState::Waiting
                }
                Cause::Connecting => PeerState::Connecting,
                Cause::PathDown => PeerState::Down,
                Cause::Failed => PeerState::Failed,
            });
            peer.stalls.push(stall);
        }
    }

    /// Adds what the links have found the path to be, and drops a reading that is out of date.
    fn judge(&self, route: Route, path: &mut Path) {
        let verdicts_of = |routes: fn(&LinkSnapshot) -> &[Route]| {
            let links = self
                .links
                .iter()
                .filter(move |it| routes(it).contains(&route));
            links.map(move |link| link.verdicts.iter().find(|it| it.route == route))
        };
        if path.links > 0 {
            let verdicts: Vec<_> = verdicts_of(|link| &link.routes).flatten().collect();
            verdicts::add_to(path, &verdicts, Instant::now());
            (path.reading).take_if(|it| it.seconds_ago >= READING_LIFETIME.as_secs_f64());
        } else if matches!(path.state, PathState::Standby | PathState::Held)
            && verdicts_of(|link| &link.avoided).next().is_some()
        {
            let verdicts = verdicts_of(|link| &link.avoided).flatten();
            path.state = PathState::Avoided;
            path.condition = verdicts.map(|it| it.condition.into()).max();
        } else {
            path.reading = None;
        }
    }

    /// Returns the longest stall of each cause, with the number of links that share the cause.
    fn stalls(mut self) -> Vec<Stall> {
        self.links.sort_by_key(|link| link.stall);
        let mut stalls = Vec::<Stall>::new();
        for link in self.links {
            match (link.stall, stalls.last_mut()) {
                (None, _) => {}
                (Some((cause, _)), Some(stall)) if stall.cause == cause => stall.links += 1,
                (Some((cause, since)), _) => {
                    let detail: String = (link.explain)().chars().take(MAX_DETAIL_CHARS).collect();
                    stalls.push(Stall {
                        direction: self.session.side.into(),
                        cause,
                        links: 1,
                        seconds: since.elapsed().as_secs_f64(),
                        detail: (!detail.is_empty()).then_some(detail),
                    });
                }
            }
        }
        stalls
    }
}
