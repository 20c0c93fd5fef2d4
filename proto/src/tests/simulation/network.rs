//! The routes between the two hosts, and the sender's probes of them.

use std::time::{Duration, Instant};

use super::plan::Plan;
use super::process::Life;
use super::world::{RX, TX, World, ms};
use crate::error::Error;
use crate::info::{Fabric, PeerInfo};
use crate::link::{Routes, SendEvent};
use crate::route::reach::Reach;
use crate::route::{Binding, Candidate, Route, RouteEnd};
use crate::route_table::{PendingProbe, Preference, RouteConstraints, RouteCost, RouteTable};

const PROBE_TIMEOUT: Duration = ms(1500);

/// Each route joins the NICs of one position, and shares nothing with the others.
pub struct Network {
    pub table: RouteTable,
    /// Only steering needs the peer infos.
    infos: Option<[PeerInfo; 2]>,
    pub cables: Vec<Cable>,
    /// The routes that the link should use when all is well.
    pub best: Vec<Route>,
    pub constraints: RouteConstraints,
    next_maintenance: Instant,
    /// The evictions and the best cost as last announced, and whether the link has to hear of them.
    announced: Option<(u64, RouteCost)>,
    is_reranked: bool,
}

pub struct Cable {
    pub route: Route,
    pub down_until: Instant,
    /// The route is not offered while it is down, as when its NIC reports the fault.
    pub is_withdrawn: bool,
    /// When the NIC will report a fault that has struck already.
    pub withdrawn_at: Option<Instant>,
    pub gives_no_paths_until: Instant,
    /// When the probe of this route will be answered, at the earliest.
    probe_due: Instant,
}

impl Cable {
    /// Whether the receiver knows of the fault. Its NIC tells it, whether or not the sender runs.
    pub fn is_reported_down(&self, now: Instant) -> bool {
        self.is_withdrawn || self.withdrawn_at.is_some_and(|time| time <= now)
    }
}

impl Network {
    pub fn new(plan: &Plan, now: Instant) -> Self {
        let route = |nic: Option<u8>| {
            let end = |host| RouteEnd {
                nic,
                ip: [10, 0, nic.unwrap_or(u8::MAX), host].into(),
            };
            Route {
                fabric: match nic {
                    Some(nic) if nic < plan.rdma_nics => Fabric::RoCE,
                    Some(_) => Fabric::Ip,
                    None => Fabric::Local,
                },
                roce_v1: false,
                class: 0,
                from: end(1),
                to: end(2),
            }
        };
        let nics = 0..plan.rdma_nics + plan.tcp_nics;
        let mut routes: Vec<_> = nics.map(|nic| route(Some(nic))).collect();
        let mut best = routes[..plan.rails.into()].to_vec();
        let mut shared_memory = Preference::Never;
        if plan.config.params.may_use_shm {
            best = vec![route(None)];
            routes.extend(&best);
            shared_memory = Preference::First;
        }
        let cable = |route| Cable {
            route,
            down_until: now,
            is_withdrawn: false,
            withdrawn_at: None,
            gives_no_paths_until: now,
            probe_due: now,
        };
        let device = (0..plan.rails).collect();
        let mut network = Self {
            table: RouteTable::default(),
            infos: (plan.congestion).map(|it| [1, 2].map(|host| it.info(plan, host))),
            best,
            cables: routes.into_iter().map(cable).collect(),
            constraints: RouteConstraints {
                from: device,
                to: device,
                standbys: Default::default(),
                avoided: Default::default(),
                is_pinned: false,
                takes_rdma: true,
                takes_tcp: true,
                class: 0,
                shared_memory,
            },
            next_maintenance: now,
            announced: None,
            is_reranked: false,
        };
        network.offer_routes(now);
        network
    }

    pub fn routes(&mut self) -> Routes<'_> {
        let infos = self.infos.as_ref().map(|[ours, theirs]| (ours, theirs));
        let table = &mut self.table;
        Routes { table, infos }
    }

    pub fn cable(&self, route: &Route) -> &Cable {
        self.cables.iter().find(|it| it.route == *route).unwrap()
    }

    pub fn cable_mut(&mut self, route: &Route) -> &mut Cable {
        let mut cables = self.cables.iter_mut();
        cables.find(|it| it.route == *route).unwrap()
    }

    pub fn is_up(&self, route: &Route, now: Instant) -> bool {
        now >= self.cable(route).down_until
    }

    /// Control messages get through while any route does.
    pub fn connects(&self, now: Instant) -> bool {
        self.cables.iter().any(|cable| now >= cable.down_until)
    }

    pub fn offer_routes(&mut self, now: Instant) {
        let offered = self.cables.iter().filter(|cable| !cable.is_withdrawn);
        let candidates = offered.map(|cable| Candidate {
            route: cable.route,
            penalty: 0,
            nearness: 24,
            slowness: 0,
            binding: Binding::None,
            is_intrusive: false,
            replaces_a_nic: false,
            reach: Reach::Expected,
        });
        let absence = |_: &Route| Error::path("its NIC is down");
        self.table.update(candidates.collect(), absence, now);
    }

    pub fn announce_routes(&mut self, now: Instant) {
        let evictions = self.table.entries().iter().map(|it| it.record.evictions);
        let best_cost = self.table.best_cost(&self.constraints, now);
        let summary = (evictions.sum(), best_cost);
        self.is_reranked |= self.announced.replace(summary) != Some(summary);
    }

    pub fn start_probe(&mut self, route: Route, due: Instant) {
        let entry = self.table.entry_mut(&route);
        if let Some(entry) = entry.filter(|it| it.probe.is_none() && it.is_present()) {
            entry.probe = Some(PendingProbe::default());
            self.cable_mut(&route).probe_due = due;
        }
    }
}

impl World {
    /// Does the peer session's part: it finishes probes, and starts those that no link asks for.
    pub fn maintain_routes(&mut self) {
        if !self.runs(TX) {
            return;
        }
        let (now, mut has_changed) = (self.now, false);
        for index in 0..self.network.cables.len() {
            let cable = &mut self.network.cables[index];
            let is_reported = cable.withdrawn_at.take_if(|time| *time <= now).is_some();
            if is_reported || cable.is_withdrawn && now >= cable.down_until {
                cable.is_withdrawn = is_reported;
                self.network.offer_routes(now);
                has_changed = true;
            }
            has_changed |= self.poll_probe(index);
        }
        let network = &mut self.network;
        if !has_changed && now < network.next_maintenance {
            return;
        }
        network.next_maintenance = now + ms(100);
        let due = (network.table).maintenance([&network.constraints], Some(now), |_| true, now);
        for (_, route) in due.probes.into_iter().filter(|&(time, _)| time <= now) {
            network.start_probe(route, now + ms(1));
        }
        // The link is woken only when the plugin's driver would wake it.
        network.announce_routes(now);
        if std::mem::take(&mut network.is_reranked)
            || has_changed && self.tx.machine.awaits_probes()
        {
            self.tell_sender(SendEvent::RoutesChanged);
        }
    }

    /// Returns whether the probe of that route has just finished.
    fn poll_probe(&mut self, index: usize) -> bool {
        let (now, receiver) = (self.now, self.processes[RX].life);
        let cable = &self.network.cables[index];
        let is_silent = now < cable.down_until || receiver == Life::Vanished;
        let entry = self.network.table.entry_mut(&cable.route).unwrap();
        let Some(probe) = entry.probe.as_mut().filter(|_| now >= cable.probe_due) else {
            return false;
        };
        probe.silent_since = is_silent.then(|| probe.silent_since.unwrap_or(now));
        let outcome = match (probe.silent_since, receiver) {
            (Some(since), _) if now >= since + PROBE_TIMEOUT => Err("its probe got no answer"),
            (Some(_), _) | (_, Life::Stopped(_)) => return false,
            (_, Life::Dead) => Err("its probe was refused"),
            _ => Ok(()),
        };
        let (route, outcome) = (cable.route, outcome.map_err(Error::path));
        self.network.table.finish_probe(&route, now, outcome, now);
        self.activity += 1;
        true
    }
}
