//! What a peer session tells `braid status` and the log: its routes, their traffic and their state.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use parking_lot::Mutex;

use super::{Peer, PeerSession};
use crate::protocol::handshake::Side;
use crate::protocol::info::{Fabric, PeerInfo};
use crate::protocol::route::{Route, RouteEnd, distinct};
use crate::protocol::shared_meter::SharedMeter;
use crate::telemetry::report::{
    Cause, Direction, End, EventKind, Path, PathState, Process, Stall, Transport,
};
use crate::telemetry::{Usage, name_of, reading_of};

/// A peer names the routes, so their number needs a bound.
const MAX_ROUTE_STATS: usize = 256;

#[derive(Clone)]
pub(super) struct RouteStats {
    route: Route,
    transport: Transport,
    usage: Usage,
    /// Each sending link on the route holds this too.
    meter: Arc<Mutex<SharedMeter>>,
    /// When a link last left the route because it did not work.
    last_failover: Option<Instant>,
    is_lost_standby: bool,
}

impl PeerSession {
    /// Adds to the counts of the route and of the process.
    pub fn count(&self, route: Route, transport: Transport, usage: Usage) {
        let nic = self.ends(&route).unwrap_or_default().0.nic;
        (self.context.history).count(self.side.into(), transport, nic, usage);
        self.with_stats(route, transport, |stats| stats.usage += usage);
    }

    /// Records that a link has left the route because it did not work.
    pub fn note_failure(&self, route: Route) {
        let note = |stats: &mut RouteStats| stats.last_failover = Some(Instant::now());
        self.with_stats(route, route.fabric.into(), note);
    }

    pub(super) fn set_lost_standby(&self, route: Route, is_lost: bool) {
        self.with_stats(route, route.fabric.into(), |it| {
            it.is_lost_standby = is_lost
        });
    }

    /// The route's meter, which a sending link holds for as long as it uses the route.
    pub fn meter(&self, route: Route) -> Arc<Mutex<SharedMeter>> {
        self.with_stats(route, route.fabric.into(), |stats| {
            if Arc::strong_count(&stats.meter) == 1 {
                stats.meter.lock().resume(Instant::now());
            }
            stats.meter.clone()
        })
    }

    fn with_stats<T>(
        &self,
        route: Route,
        transport: Transport,
        call: impl FnOnce(&mut RouteStats) -> T,
    ) -> T {
        let all = &mut self.state.lock().route_stats;
        let known = (all.iter()).position(|it| it.route == route && it.transport == transport);
        if known.is_none() {
            if all.len() == MAX_ROUTE_STATS {
                all.remove(0);
            }
            all.push(RouteStats::new(route, transport));
        }
        let index = known.unwrap_or(all.len() - 1);
        call(&mut all[index])
    }

    /// Adds an event to the process's history.
    pub fn note(&self, kind: EventKind, detail: String) {
        let peer = self.process().unwrap_or_default();
        (self.context.history).note(kind, self.side.into(), peer, &detail);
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

    /// The routes that have been used or have a control path, in the state that they have for a
    /// link that is not on them. The sender, which is given as `peer`, knows more.
    pub fn paths(&self, peer: Option<&Peer>) -> Vec<(Route, Path)> {
        let state = self.state.lock();
        let (mut all, proven) = (state.route_stats.clone(), state.proven.clone());
        for path in state.paths.iter().filter(|path| path.has_received) {
            if let Some(route) = path.route
                && state.route_stats.iter().all(|it| it.route != route)
            {
                all.push(RouteStats::new(route, route.fabric.into()));
            }
        }
        drop(state);
        let path = |stats: RouteStats| {
            let route = stats.route;
            let (ends, (sender, receiver)) = (self.ends(&route)?, self.infos()?);
            let is_proven_after = |time| proven.iter().any(|it| it.0 == route && it.1 > time);
            let was_left = (stats.last_failover).is_some_and(|time| !is_proven_after(time));
            let (state, problem) = match (route.absence(&sender, &receiver), peer) {
                _ if route.is_drained(&sender, &receiver) => (PathState::Drained, None),
                (Some(absence), _) => (PathState::Down, Some(absence)),
                (None, Some(peer)) => peer.path_state(&route),
                (None, None) if stats.is_lost_standby => {
                    (PathState::Down, Some("the sender has found it dead".into()))
                }
                (None, None) if was_left => (PathState::Down, Some("the sender left it".into())),
                (None, None) => (PathState::Standby, None),
            };
            let path = Path {
                state,
                is_lost_standby: stats.is_lost_standby && state == PathState::Down,
                counts: stats.usage.counts,
                problem,
                reading: stats.meter.lock().reading().map(reading_of),
                times: stats.usage.times,
                ..Path::new(self.side.into(), stats.transport, ends)
            };
            Some((route, path))
        };
        all.into_iter().filter_map(path).collect()
    }

    pub fn describe(&self, routes: &[Route]) -> String {
        let Some((sender, receiver)) = self.infos() else {
            return String::new();
        };
        let name = |route: Route| {
            let name = route.describe(&sender, &receiver);
            match routes.iter().filter(|it| **it == route).count() {
                1 => name,
                flows => format!("{name} in {flows} flows"),
            }
        };
        Vec::from_iter(distinct(routes).into_iter().map(name)).join(" + ")
    }

    pub fn describe_with_transport(&self, routes: &[Route]) -> String {
        let transport = routes.first().map_or("", Route::transport);
        format!("{transport} ({})", self.describe(routes))
    }

    /// What the receiving side knows of the routes, once nothing answers.
    pub fn explain_silence(&self) -> String {
        let (Some((sender, receiver)), since) = (self.infos(), self.silent_since()) else {
            return String::new();
        };
        let silence = since.map_or(0, |since| since.elapsed().as_secs());
        let silence = format!("silent for {silence} s");
        let explain = |(route, _): &(Route, Instant)| {
            let name = route.describe(&sender, &receiver);
            let fate = route.absence(&sender, &receiver).unwrap_or(silence.clone());
            format!("{name}: worked, then {fate}")
        };
        let lines: Vec<_> = self.state.lock().proven.iter().map(explain).collect();
        lines.join("; ")
    }

    /// Our end of the route, and the peer's.
    fn ends(&self, route: &Route) -> Option<(End, End)> {
        let end = |info: &PeerInfo, end: RouteEnd| End {
            nic: (end.nic.and_then(|nic| info.nic(nic)))
                .map_or(String::new(), |nic| nic.name.clone()),
            address: match route.fabric {
                Fabric::Local => String::new(),
                _ => match (route.roce_v1, route.class) {
                    (false, 0) => end.ip.to_string(),
                    (true, 0) => format!("{} (RoCE v1)", end.ip),
                    (false, class) => format!("{} (class {class})", end.ip),
                    (true, class) => format!("{} (RoCE v1, class {class})", end.ip),
                },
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
    /// The peer's address and the links that wait for it, for as long as it has not answered.
    pub fn unanswered(&self) -> Option<(Process, Stall)> {
        let state = self.session.state.lock();
        let addrs = state.peer_addrs().concat();
        let listen_addr = addrs.first().filter(|_| state.theirs.is_none())?;
        let listen_addrs: Vec<_> = addrs.iter().map(ToString::to_string).collect();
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

    fn path_state(&self, route: &Route) -> (PathState, Option<String>) {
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
            usage: Usage::default(),
            meter: Arc::default(),
            last_failover: None,
            is_lost_standby: false,
        }
    }
}
