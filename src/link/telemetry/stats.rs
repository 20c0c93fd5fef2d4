//! Credits what a link carries to its routes. Data calls only add to the protocol's own counts;
//! those are collected here when somebody asks, and when the link moves or closes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::peer::{PeerSession, Warning};
use crate::protocol::handshake::Side;
use crate::protocol::link::RouteReading;
use crate::protocol::message::{BlockedReason, LinkId, MigrationInfo, Reason};
use crate::protocol::route::{Route, distinct};
use crate::protocol::shared_meter::{RouteActivity, SharedMeter};
use crate::protocol::{RAILS, TrafficCounts};
use crate::telemetry::Usage;
use crate::telemetry::report::{Counts, EventKind, Transport};
use crate::telemetry::trace::Track;

/// A busy link's trial of a route that it has avoided is over by then.
const LONGEST_RETURN: Duration = Duration::from_secs(10);
/// A failover ends a shorter silence.
const LEAST_OUTAGE: Duration = Duration::from_secs(1);

pub struct LinkStats {
    pub session: Arc<PeerSession>,
    pub track: Track,
    pub opened: Instant,
    /// The routes of the latest path set.
    pub routes: Vec<Route>,
    /// The routes of the path set before that.
    pub left: Vec<Route>,
    /// The routes that a kept trial has left, until the link is back on them for good.
    pub avoided: Vec<Route>,
    pub is_detour: bool,
    /// Since when requests have waited with no working path, and whether that has been recorded.
    outage: Option<(Instant, bool)>,
    /// When the link took the latest path set.
    switched: Instant,
    /// At the sender: the link's last verdict on each route that it uses, has just left, or avoids.
    pub verdicts: Vec<RouteReading>,
    /// At the sender: the meter of each route in use.
    meters: Vec<(Route, Arc<Mutex<SharedMeter>>)>,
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
            left: Vec::new(),
            avoided: Vec::new(),
            is_detour: false,
            outage: None,
            switched: Instant::now(),
            verdicts: Vec::new(),
            meters: Vec::new(),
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
                self.count(route, counts);
            }
        }
        if let Some(&route) = self.routes.first().filter(|_| carried.mapped > 0) {
            let counts = Counts {
                bytes: carried.mapped,
                ..Counts::default()
            };
            self.session.count(route, Transport::CudaIpc, counts.into());
        }
    }

    /// Passes what a tick has found to the routes' meters.
    pub fn measure(
        &self,
        now: Instant,
        activities: impl Iterator<Item = (Route, RouteActivity)>,
        is_down: bool,
    ) {
        for (route, activity) in activities {
            if let Some((_, meter)) = self.meters.iter().find(|it| it.0 == route) {
                meter.lock().add(now, activity);
            }
        }
        for (_, meter) in self.meters.iter().filter(|_| is_down) {
            meter.lock().add_outage(now);
        }
    }

    /// Takes the sender's latest readings, and credits the routes with their times.
    pub fn collect_readings(&mut self, readings: Vec<RouteReading>) {
        for mut new in readings.into_iter().filter(|it| it.renewed.is_some()) {
            let known = self.verdicts.iter().position(|it| it.route == new.route);
            let old = known.map(|at| self.verdicts.swap_remove(at));
            // Steering does not judge a route that is on trial, so the old verdict stands until that ends.
            if self.avoided.contains(&new.route) && self.switched.elapsed() < LONGEST_RETURN {
                new.condition = old.map_or(new.condition, |it| it.condition);
            }
            self.verdicts.push(new);
        }
        for (route, meter) in &self.meters {
            let Some(times) = meter.lock().take_times(Instant::now()) else {
                continue;
            };
            let usage = Usage {
                times: Some(times.into()),
                ..Usage::default()
            };
            self.session.count(*route, route.fabric.into(), usage);
        }
    }

    /// What the old path set carried must have been collected.
    pub fn switch(&mut self, routes: Vec<Route>, how: MigrationInfo) {
        (routes.iter()).for_each(|&route| self.count(route, Counts::default()));
        if self.session.side == Side::Sending {
            let meter = |route| (route, self.session.meter(route));
            self.meters = distinct(&routes).into_iter().map(meter).collect();
        }
        self.left = std::mem::replace(&mut self.routes, routes);
        (self.is_detour, self.retransmitted) = (how.is_detour, [0; RAILS]);
        self.switched = Instant::now();
        let matters = [&self.routes, &self.left, &self.avoided];
        (self.verdicts).retain(|it| matters.iter().any(|routes| routes.contains(&it.route)));
        if let Some(route) = self.settle(how.reason)
            && how.reason == Reason::Failover
        {
            self.session.note_failure(route);
        }
    }

    /// Counts the latest migration, which was a trial, as a failover or failback.
    pub fn keep_trial(&mut self, reason: Reason) {
        self.settle(reason);
        if reason == Reason::Failover {
            let is_given_up = |it: &Route| !self.routes.contains(it) && !self.avoided.contains(it);
            let given_up: Vec<_> = distinct(&self.left)
                .into_iter()
                .filter(is_given_up)
                .collect();
            self.avoided.extend(given_up);
        }
    }

    /// Counts a trial that has gained nothing, on the first route that it added to `before`.
    pub fn count_failed_trial(&self, before: &[Route]) {
        let counts = Counts {
            failed_trials: 1,
            ..Counts::default()
        };
        self.count_change(&self.routes, before, counts);
    }

    /// Counts the latest migration, unless that is on trial. Returns the route that it counts on.
    fn settle(&mut self, reason: Reason) -> Option<Route> {
        let mut counts = Counts::default();
        let (count, these, those) = match reason {
            Reason::SetUp | Reason::Trial | Reason::Drain => return None,
            Reason::Failover => (&mut counts.failovers, &self.left, &self.routes),
            Reason::Reconnection => (&mut counts.reconnections, &self.left, &self.routes),
            Reason::Failback => (&mut counts.failbacks, &self.routes, &self.left),
        };
        *count = 1;
        if reason != Reason::Reconnection {
            // A link that is back where it belongs avoids nothing, not even a standby that it has left.
            let has_returned = reason == Reason::Failback && !self.is_detour;
            let is_over = |it: &Route| has_returned || self.routes.contains(it);
            (self.verdicts).retain(|it| !(self.avoided.contains(&it.route) && is_over(&it.route)));
            self.avoided.retain(|it| !is_over(it));
        }
        self.count_change(these, those, counts)
    }

    /// Counts on the first of `these` that is not among `those`, or else on the first of all.
    fn count_change(&self, these: &[Route], those: &[Route], counts: Counts) -> Option<Route> {
        let changed = these.iter().find(|route| !those.contains(route));
        let route = *changed.or(these.first())?;
        self.count(route, counts);
        Some(route)
    }

    fn count(&self, route: Route, counts: Counts) {
        (self.session).count(route, route.fabric.into(), counts.into());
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

    /// Whether the link's paths, or all of the peer's, are down.
    pub fn is_silent(&self, blocked_reason: Option<BlockedReason>) -> bool {
        blocked_reason == Some(BlockedReason::PathDown)
            || self.session.silent_since().is_some()
            || self.session.is_out_of_reach()
    }

    /// Records an outage once it has lasted longer than a failover would, and again at its end. The
    /// process may be killed in between.
    pub fn follow_outage(&mut self, is_down: bool) {
        if !is_down {
            if let Some((since, true)) = self.outage.take() {
                self.session.context.history.changed.notify(usize::MAX);
                self.track
                    .mark("outage", since, "requests have waited with no working path");
            }
            return;
        }
        let (since, is_recorded) = *self.outage.get_or_insert((Instant::now(), false));
        let notable = LEAST_OUTAGE.max(self.session.context.settings.probe_timeout());
        if !is_recorded && since.elapsed() >= notable {
            self.outage = Some((since, true));
            let detail = format!("requests wait, and {} is silent", self.describe());
            self.track.mark("outage began", since, &detail);
            if self.session.should_warn(Warning::OutageEvent) {
                self.session.note(EventKind::Outage, detail);
            }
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
            Reason::Drain => EventKind::Drain,
        };
        self.track.mark(kind.name(), since, &detail);
        self.session.note(kind, detail);
    }
}
