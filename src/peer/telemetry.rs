//! What a peer session's routes have carried, and how they stand.

use std::sync::atomic::Ordering;
use std::time::Instant;

use super::{Peer, PeerSession};
use crate::protocol::handshake::Side;
use crate::protocol::info::{Fabric, PeerInfo};
use crate::protocol::route::{Route, RouteEnd};
use crate::telemetry::name_of;
use crate::telemetry::report::{
    Cause, Counts, Direction, End, Event, EventKind, Path, PathState, Process, Stall, Transport,
};

/// A peer names the routes, so their number needs a bound.
const MAX_ROUTE_STATS: usize = 256;

pub(super) struct RouteStats {
    route: Route,
    transport: Transport,
    counts: Counts,
    /// When a fault last drove a link off it.
    left: Option<Instant>,
}

impl PeerSession {
    pub fn count(&self, route: Route, transport: Transport, counts: Counts) {
        let nic = self.ends(&route).unwrap_or_default().0.nic;
        let history = &self.context.history;
        history.count(self.side.into(), transport, nic, counts);
        let route_stats = &mut self.state.lock().route_stats;
        let is_it = |it: &RouteStats| (it.route, it.transport) == (route, transport);
        let position = route_stats.iter().position(is_it).unwrap_or_else(|| {
            route_stats.drain(..(route_stats.len() + 1).saturating_sub(MAX_ROUTE_STATS));
            route_stats.push(RouteStats::new(route, transport));
            route_stats.len() - 1
        });
        route_stats[position].counts += counts;
        if counts.failovers > 0 {
            route_stats[position].left = Some(Instant::now());
        }
    }

    pub fn note(&self, kind: EventKind, detail: String) {
        self.context.history.note(Event {
            seconds_ago: 0.0,
            kind,
            direction: self.side.into(),
            peer: self.process().unwrap_or_default(),
            detail,
        });
    }

    /// The peer, once its peer info has come.
    pub fn process(&self) -> Option<Process> {
        let info = self.state.lock().theirs.clone()?;
        Some(Process {
            id: name_of(info.process),
            host: info.host.clone(),
            pid: info.pid,
            rank: info.rank,
        })
    }

    /// The routes that have been used or have a control path, as they stand for a link that is not on
    /// them. The sender, which is given as `peer`, knows more.
    pub fn paths(&self, peer: Option<&Peer>) -> Vec<(Route, Path)> {
        let state = self.state.lock();
        let paths = state.paths.iter().filter(|path| path.has_received);
        let mut unused: Vec<_> = paths.filter_map(|path| path.route).collect();
        unused.retain(|route| state.route_stats.iter().all(|it| it.route != *route));
        let unused = unused
            .iter()
            .map(|&it| RouteStats::new(it, it.fabric.into()));
        let unused: Vec<_> = unused.collect();
        let known = state.route_stats.iter().chain(&unused).map(|it| {
            let is_mended =
                |left| (state.proven.iter()).any(|(r, at)| *r == it.route && *at > left);
            let is_forsaken = it.left.is_some_and(|left| !is_mended(left));
            (it.route, it.transport, it.counts, is_forsaken)
        });
        let known: Vec<_> = known.collect();
        drop(state);
        let path = |(route, transport, counts, is_forsaken): (Route, _, _, bool)| {
            let ((local, remote), infos) = (self.ends(&route)?, self.infos()?);
            let (state, problem) = match (route.absence(&infos.0, &infos.1), peer) {
                (Some(absence), _) => (PathState::Down, Some(absence)),
                (None, Some(peer)) => peer.standing(&route),
                (None, None) if is_forsaken => (PathState::Down, Some("the sender left it".into())),
                (None, None) => (PathState::Standby, None),
            };
            let path = Path {
                direction: self.side.into(),
                transport,
                local,
                remote,
                state,
                links: 0,
                counts,
                problem,
            };
            Some((route, path))
        };
        known.into_iter().filter_map(path).collect()
    }

    /// Ours first.
    fn ends(&self, route: &Route) -> Option<(End, End)> {
        let end = |info: &PeerInfo, place: RouteEnd| End {
            nic: (place.nic.and_then(|nic| info.nic(nic)))
                .map_or(String::new(), |nic| nic.name.clone()),
            address: match route.fabric {
                Fabric::Local => String::new(),
                _ if route.roce_v1 => format!("{} (RoCE v1)", place.ip),
                _ => place.ip.to_string(),
            },
        };
        let (sender, receiver) = self.infos()?;
        let (from, to) = (end(&sender, route.from), end(&receiver, route.to));
        Some(match self.side {
            Side::Sending => (from, to),
            Side::Receiving => (to, from),
        })
    }
}

impl Peer {
    /// Its address and the links that wait for it, while it has not answered.
    pub fn unanswered(&self) -> Option<(Process, Stall)> {
        let state = self.session.state.lock();
        let listen_addr = state
            .announced_addrs
            .first()
            .filter(|_| state.theirs.is_none())?;
        let listen_addrs: Vec<_> = state
            .announced_addrs
            .iter()
            .map(ToString::to_string)
            .collect();
        let process = Process {
            id: name_of(self.process),
            host: listen_addr.ip().to_string(),
            ..Process::default()
        };
        let stall = Stall {
            direction: Direction::Send,
            cause: Cause::Connecting,
            links: self.connecting_links.load(Ordering::Relaxed) as u32,
            seconds: self.since.elapsed().as_secs_f64(),
            detail: Some(format!("no answer at {}", listen_addrs.join(" or "))),
        };
        Some((process, stall))
    }

    fn standing(&self, route: &Route) -> (PathState, Option<String>) {
        self.with_route_table(|route_table| {
            match route_table.entry(route).map(|entry| &entry.record) {
                Some(record) if record.is_trusted(Instant::now()) => (PathState::Standby, None),
                Some(record) if record.works() => (PathState::Held, None),
                record => {
                    let error = record.and_then(|record| record.last_error());
                    (PathState::Down, error.map(ToString::to_string))
                }
            }
        })
    }
}

impl RouteStats {
    fn new(route: Route, transport: Transport) -> Self {
        Self {
            route,
            transport,
            counts: Counts::default(),
            left: None,
        }
    }
}
