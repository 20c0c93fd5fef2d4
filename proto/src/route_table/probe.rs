//! The probes that are under way, how long they may take, and what their outcomes mean.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::{Entry, RouteConstraints, RouteTable};
use crate::error::{Kind, Result};
use crate::info::Fabric;
use crate::route::round_trips::ANSWER;
use crate::route::{Candidate, Route};

/// Long enough for the kernel to send a connection's first packet twice.
const USUAL_STEP_TIME: Duration = Duration::from_millis(1500);
/// About as long as Linux itself tries to connect.
pub const PATIENT_STEP_TIME: Duration = Duration::from_secs(120);
/// A probe that fails after a silence of this length has failed for want of an answer.
const MIN_SILENCE: Duration = Duration::from_millis(100);

/// A probe that is under way.
#[derive(Clone, Copy, Default)]
pub struct PendingProbe {
    /// Since when the probe has waited for the network. `None` while it waits for a process.
    pub silent_since: Option<Instant>,
    /// The route has ceased to be offered since the probe began. The probe should be cancelled, or
    /// it would keep a new one from starting when the route returns.
    pub is_stale: bool,
}

/// How long the network may take for one step of a probe or of a new connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// Short, since a new attempt notices a repair sooner than TCP's retransmissions would.
    Usual,
    /// For the one attempt that runs beside the usual ones while nothing else works. A path with
    /// deep queues, or one whose MTU has to be discovered, may need this much.
    AsTcpNeeds,
}

impl Patience {
    /// The limit for one step. `bound` is the kernel's bound on the round trip, which includes
    /// queues, or zero if it has none. `distance` is that of the peer's farthest route.
    pub fn step_time(
        self,
        probe_timeout: Duration,
        bound: Duration,
        distance: Duration,
    ) -> Duration {
        let least = match self {
            Self::Usual => USUAL_STEP_TIME,
            Self::AsTcpNeeds => PATIENT_STEP_TIME,
        };
        (least.max(2 * probe_timeout) + ANSWER * distance).max(2 * bound)
    }
}

impl RouteTable {
    /// Marks the route as being probed. `None` if it is so already, or is no longer offered.
    pub fn begin_probe(&mut self, route: &Route) -> Option<&Entry> {
        let entry = self.entry_mut(route)?;
        if entry.probe.is_some() || !entry.is_present() {
            return None;
        }
        entry.probe = Some(PendingProbe::default());
        Some(entry)
    }

    /// Starts or stops the clock by which a search gives up on the route's probe.
    pub fn set_probe_silence(&mut self, route: &Route, since: Option<Instant>) {
        if let Some(probe) = self.entry_mut(route).and_then(|it| it.probe.as_mut()) {
            probe.silent_since = since;
        }
    }

    /// Ends the probe that `began` then. Returns whether the route has worked for the first time.
    pub fn finish_probe(
        &mut self,
        route: &Route,
        began: Instant,
        outcome: Result<()>,
        now: Instant,
    ) -> bool {
        let is_silent = |entry| self.probe_silence(entry, now) >= Some(MIN_SILENCE);
        let was_silent = route.is_rdma() && self.entry(route).is_some_and(is_silent);
        let Some(entry) = self.entry_mut(route) else {
            return false;
        };
        entry.probe = None;
        let error = match outcome {
            Ok(()) => return entry.succeed(now),
            Err(error) if was_silent => error.of_kind(Kind::Silent),
            Err(error) => error,
        };
        // The route's patient probe may have crossed it meanwhile.
        if entry.is_present() && !entry.record.was_probed_after(began) {
            entry.record.fail(error, now);
        }
        false
    }

    /// Whether further flows are worth their queue pairs while the route's probe is silent. A route
    /// that has failed gets a new flow with each probe anyway.
    pub fn may_rehash(&self, route: &Route) -> bool {
        let is_expected = |entry: &Entry| entry.is_likely() && !entry.has_failed();
        route.has_flow_labels() && self.entry(route).is_some_and(is_expected)
    }

    /// Ends a probe that has shown nothing about its route.
    pub fn cancel_probe(&mut self, route: &Route) {
        if let Some(entry) = self.entry_mut(route) {
            entry.probe = None;
        }
    }

    /// For how long the answer to the route's probe has been overdue. `None` unless a probe waits
    /// for the network.
    pub(crate) fn probe_silence(&self, entry: &Entry, now: Instant) -> Option<Duration> {
        Some(self.overdue(entry, entry.probe?.silent_since?, now))
    }

    /// Like [`Self::probe_silence`], but a route that would need a new queue pair on a silent NIC has
    /// been silent for as long as that NIC.
    pub(super) fn silence(&self, entry: &Entry, now: Instant) -> Duration {
        if entry.probe.is_some() || entry.record.works() || !entry.route().is_rdma() {
            return self.probe_silence(entry, now).unwrap_or_default();
        }
        let nic = (self.silent_nics.iter()).find(|(it, _)| *it == entry.route().origin());
        nic.map_or(Duration::ZERO, |it| self.overdue(entry, it.1, now))
    }

    /// The time in which no answer could have come is no silence.
    fn overdue(&self, entry: &Entry, sent: Instant, now: Instant) -> Duration {
        now.saturating_duration_since(sent + ANSWER * self.round_trips.distance(entry.route()))
    }

    /// Whether to start a patient probe of a route whose usual probe has timed out. If so,
    /// [`Self::finish_patient_probe`] must follow.
    pub fn begin_patient_probe<'a>(
        &mut self,
        route: &Route,
        constraint_sets: impl IntoIterator<Item = &'a RouteConstraints>,
    ) -> bool {
        let is_needed = route.fabric == Fabric::Ip
            && !self.patient_probes.contains(route)
            && self.needs_patient_probes(constraint_sets);
        if is_needed {
            self.patient_probes.push(*route);
        }
        is_needed
    }

    /// Whether a link that could use TCP has no working route.
    pub fn needs_patient_probes<'a>(
        &self,
        constraint_sets: impl IntoIterator<Item = &'a RouteConstraints>,
    ) -> bool {
        let mut constraint_sets = constraint_sets.into_iter();
        constraint_sets.any(|it| it.takes_tcp && !self.has_working_route(it))
    }

    /// Returns whether the route has worked for the first time. A failure is not recorded, since
    /// the usual probes have gone on meanwhile.
    pub fn finish_patient_probe(&mut self, route: &Route, has_worked: bool, now: Instant) -> bool {
        self.patient_probes.retain(|other| other != route);
        has_worked && self.entry_mut(route).is_some_and(|it| it.succeed(now))
    }

    /// The routes through a NIC that is on no working route.
    pub fn routes_of_unproven_nics(&self) -> Vec<Candidate> {
        let working = self.entries.iter().filter(|entry| entry.record.works());
        let (senders, receivers): (HashSet<_>, HashSet<_>) = working
            .map(|entry| (entry.route().from.nic, entry.route().to.nic))
            .unzip();
        let is_unproven = |Candidate { route, .. }: &Candidate| {
            !senders.contains(&route.from.nic) || !receivers.contains(&route.to.nic)
        };
        let candidates = self.entries.iter().map(|entry| entry.candidate);
        candidates.filter(is_unproven).collect()
    }
}

impl Entry {
    /// Returns whether the route has worked for the first time.
    fn succeed(&mut self, now: Instant) -> bool {
        if !self.is_present() {
            return false;
        }
        let is_first = !self.record.has_worked;
        self.record.succeed(now);
        is_first
    }
}
