//! Credits what a link carries to its routes. Data calls only add to the protocol's own counts;
//! those are collected here when somebody asks, and when the link moves or closes.

use std::sync::Arc;
use std::time::Instant;

use crate::peer::Relation;
use crate::protocol::handshake::Side;
use crate::protocol::message::{LinkId, Move, Reason};
use crate::protocol::route::Route;
use crate::protocol::{Carried, LANES};
use crate::telemetry::report::{Counts, EventKind, Transport};
use crate::telemetry::trace::Track;

pub struct Meter {
    pub relation: Arc<Relation>,
    pub track: Track,
    pub opened: Instant,
    /// Of the weave that was taken up last.
    pub routes: Vec<Route>,
    pub is_detour: bool,
    /// Those of that weave's retransmissions that are counted.
    retransmitted: [u64; LANES],
}

impl Meter {
    pub fn new(relation: &Arc<Relation>, id: LinkId) -> Self {
        let name = || {
            let peer = relation.process().unwrap_or_default();
            match relation.side {
                Side::Sending => format!("to {peer} #{id}"),
                Side::Receiving => format!("from {peer} #{id}"),
            }
        };
        Self {
            relation: relation.clone(),
            track: relation.base.recorder.track(name),
            opened: Instant::now(),
            routes: Vec::new(),
            is_detour: false,
            retransmitted: [0; LANES],
        }
    }

    /// `retransmitted` is the weave's count so far.
    pub fn collect(&mut self, carried: Carried, retransmitted: [u64; LANES]) {
        for (lane, &route) in self.routes.iter().enumerate() {
            let again = retransmitted[lane].saturating_sub(self.retransmitted[lane]);
            self.retransmitted[lane] += again;
            let counts = Counts {
                bytes: carried.bytes[lane],
                messages: if lane == 0 { carried.messages } else { 0 },
                retries: again + carried.abandoned[lane],
                ..Counts::default()
            };
            if counts != Counts::default() {
                self.relation.count(route, route.fabric.into(), counts);
            }
        }
        if let Some(&route) = self.routes.first().filter(|_| carried.mapped > 0) {
            let counts = Counts {
                bytes: carried.mapped,
                ..Counts::default()
            };
            self.relation.count(route, Transport::CudaIpc, counts);
        }
    }

    /// What the old weave carried must have been collected.
    pub fn switch(&mut self, routes: Vec<Route>, how: Move) {
        let count = |route: Route, counts| self.relation.count(route, route.fabric.into(), counts);
        // Of several lanes, the one that the move is about.
        let first_only_in = |these: &[Route], those: &[Route]| {
            let changed = these.iter().find(|route| !those.contains(route));
            changed.or(these.first()).copied()
        };
        let mut counts = Counts::default();
        routes.iter().for_each(|&route| count(route, counts));
        let concerned = match how.reason {
            Reason::SetUp => None,
            Reason::Failover => {
                counts.failovers = 1;
                first_only_in(&self.routes, &routes)
            }
            Reason::Failback => {
                counts.failbacks = 1;
                first_only_in(&routes, &self.routes)
            }
        };
        concerned.into_iter().for_each(|route| count(route, counts));
        (self.routes, self.is_detour) = (routes, how.is_detour);
        self.retransmitted = [0; LANES];
    }

    pub fn describe(&self) -> String {
        self.relation.describe_with_transport(&self.routes)
    }

    pub fn note_set_up(&self) {
        if self.track.is_on() {
            self.track.mark("set-up", self.opened, &self.describe());
        }
    }

    /// Tells of the move that was just made, for which traffic had paused `since` then.
    pub fn note(&self, reason: Reason, since: Instant, detail: String) {
        let kind = match reason {
            Reason::SetUp => return self.note_set_up(),
            Reason::Failover => EventKind::Failover,
            Reason::Failback => EventKind::Failback,
        };
        self.track.mark(kind.name(), since, &detail);
        self.relation.note(kind, detail);
    }
}
