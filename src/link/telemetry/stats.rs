//! Credits what a link carries to its routes. Data calls only add to the protocol's own counts;
//! those are collected here when somebody asks, and when the link moves or closes.

use std::sync::Arc;
use std::time::Instant;

use crate::peer::PeerSession;
use crate::protocol::handshake::Side;
use crate::protocol::message::{LinkId, MigrationInfo, Reason};
use crate::protocol::route::Route;
use crate::protocol::{RAILS, TrafficCounts};
use crate::telemetry::report::{Counts, EventKind, Transport};
use crate::telemetry::trace::Track;

pub struct LinkStats {
    pub session: Arc<PeerSession>,
    pub track: Track,
    pub opened: Instant,
    /// The routes of the latest path set.
    pub routes: Vec<Route>,
    /// The routes of the latest path set that was not on trial.
    pub settled: Vec<Route>,
    pub is_detour: bool,
    /// How many of that path set's retransmissions have been counted.
    retransmitted: [u64; RAILS],
    /// The bytes of completed messages for each transport, in the order of first use. A route's
    /// count is of chunks instead, of which a migration may repeat some and leave some unconfirmed.
    message_bytes: Vec<(&'static str, u64)>,
}

impl LinkStats {
    pub fn new(session: &Arc<PeerSession>, id: LinkId) -> Self {
        let name = || {
            let peer = session.process().unwrap_or_default();
            match session.side {
                Side::Sending => format!("to {peer} #{id}"),
                Side::Receiving => format!("from {peer} #{id}"),
            }
        };
        Self {
            session: session.clone(),
            track: session.context.recorder.track(name),
            opened: Instant::now(),
            routes: Vec::new(),
            settled: Vec::new(),
            is_detour: false,
            retransmitted: [0; RAILS],
            message_bytes: Vec::new(),
        }
    }

    /// `retransmitted` is the path set's count so far.
    pub fn collect(&mut self, carried: TrafficCounts, retransmitted: [u64; RAILS]) {
        if let Some(route) = self.routes.first() {
            self.add_message_bytes(route.transport(), carried.message_bytes);
        }
        for (rail, &route) in self.routes.iter().enumerate() {
            let again = retransmitted[rail].saturating_sub(self.retransmitted[rail]);
            self.retransmitted[rail] += again;
            let counts = Counts {
                bytes: carried.bytes[rail],
                messages: if rail == 0 { carried.messages } else { 0 },
                retries: again + carried.abandoned[rail],
                ..Counts::default()
            };
            if counts != Counts::default() {
                self.session.count(route, route.fabric.into(), counts);
            }
        }
        if let Some(&route) = self.routes.first().filter(|_| carried.mapped > 0) {
            let counts = Counts {
                bytes: carried.mapped,
                ..Counts::default()
            };
            self.session.count(route, Transport::CudaIpc, counts);
        }
    }

    /// What the old path set carried must have been collected.
    pub fn switch(&mut self, routes: Vec<Route>, how: MigrationInfo) {
        for &route in &routes {
            self.session
                .count(route, route.fabric.into(), Counts::default());
        }
        let left = std::mem::replace(&mut self.routes, routes);
        (self.is_detour, self.retransmitted) = (how.is_detour, [0; RAILS]);
        if how.reason != Reason::Trial {
            self.settled = left;
            self.settle(how.reason);
        }
    }

    /// Counts the migration to the routes in use, on the first rail that it has changed.
    pub fn settle(&mut self, reason: Reason) {
        let left = std::mem::replace(&mut self.settled, self.routes.clone());
        let mut counts = Counts::default();
        let (these, those) = match reason {
            Reason::SetUp | Reason::Trial => return,
            Reason::Failover => {
                counts.failovers = 1;
                (&left, &self.routes)
            }
            Reason::Reconnection => {
                counts.reconnections = 1;
                (&left, &self.routes)
            }
            Reason::Failback => {
                counts.failbacks = 1;
                (&self.routes, &left)
            }
        };
        let changed = these.iter().find(|route| !those.contains(route));
        if let Some(&route) = changed.or(these.first()) {
            self.session.count(route, route.fabric.into(), counts);
        }
    }

    fn add_message_bytes(&mut self, transport: &'static str, bytes: u64) {
        match self.message_bytes.iter_mut().find(|it| it.0 == transport) {
            Some((_, total)) => *total += bytes,
            None => self.message_bytes.push((transport, bytes)),
        }
    }

    /// The bytes that each transport has carried, for the log. `mapped` of those that were counted
    /// for shared memory went from GPU to GPU instead.
    pub fn summary(&self, mapped: u64) -> String {
        let mut totals = self.message_bytes.clone();
        if let Some((_, local)) = totals.iter_mut().find(|it| it.0 == "shm" && mapped > 0) {
            let mapped = mapped.min(*local);
            *local -= mapped;
            totals.push(("cuda-ipc", mapped));
        }
        let totals = totals.iter();
        let parts = totals.map(|(transport, bytes)| format!("{bytes} bytes over {transport}"));
        parts.collect::<Vec<_>>().join(", ")
    }

    pub fn describe(&self) -> String {
        self.session.describe_with_transport(&self.routes)
    }

    pub fn note_set_up(&self) {
        if self.track.is_on() {
            self.track.mark("set-up", self.opened, &self.describe());
        }
    }

    /// Records the migration that has just ended. `since` is when traffic paused for it.
    pub fn note(&self, reason: Reason, since: Instant, detail: String) {
        let kind = match reason {
            Reason::SetUp => return self.note_set_up(),
            Reason::Trial => return self.track.mark("trial", since, &detail),
            Reason::Failover => EventKind::Failover,
            Reason::Reconnection => EventKind::Reconnection,
            Reason::Failback => EventKind::Failback,
        };
        self.track.mark(kind.name(), since, &detail);
        self.session.note(kind, detail);
    }
}
