//! The choice of routes, on made-up hosts at made-up times.

mod candidates;
mod crowd;
mod distance;
mod intrusion;
mod maintenance;
mod one_subnet;
mod record;
mod rotation;
mod search;
mod switchless;
mod unlisted;

use std::time::{Duration, Instant};

use super::hosts::{always_from, info, nic, railed};
use crate::error::Error;
use crate::info::{Fabric, PeerInfo};
use crate::route::{Route, candidates};
use crate::route_table::{
    FALLBACK_DELAY, Plan, Preference, RouteConstraints, RouteQuery, RouteTable,
};

const ROUND_TRIP: Duration = ms(2);
/// When a probe gives up on a silent route.
const CHECK_TIMEOUT: Duration = ms(1500);

/// The NICs at a route's two ends.
type Ends = (u8, u8);

#[derive(Clone, Copy, PartialEq)]
enum Cable {
    Works,
    Refuses,
    Silent,
    /// It works, but the peer's process takes as long to answer as a silent route does to fail.
    Slow,
}

/// A route table, with its probes run as `peer` runs them.
struct Prober {
    route_table: RouteTable,
    now: Instant,
    /// How long a probe takes that gets an answer.
    round_trip: Duration,
    /// The probes, each with when it ends and whether it succeeds.
    under_way: Vec<(Route, Instant, bool)>,
    checked: Vec<Route>,
    excluded: Vec<Route>,
}

impl Prober {
    fn new(sender: &PeerInfo, receiver: &PeerInfo) -> Self {
        let mut prober = Self {
            route_table: RouteTable::default(),
            now: crate::tests::origin(),
            round_trip: ROUND_TRIP,
            under_way: Vec::new(),
            checked: Vec::new(),
            excluded: Vec::new(),
        };
        prober.survey(sender, receiver);
        prober
    }

    /// The Ethernet interfaces come after the ports, so their number is that of the ports.
    fn on_rails(ports: u8) -> Self {
        Self::new(&railed(1, ports), &railed(2, ports))
    }

    /// Eight ports with four kinds of GID each, which make 256 routes.
    fn on_roce() -> Self {
        Self::on_roce_and(&[])
    }

    fn on_roce_and_ethernet() -> Self {
        Self::on_roce_and(&["192.168.0"])
    }

    fn on_roce_and(subnets: &[&str]) -> Self {
        let host = |host: u8| {
            let port = |rail| {
                let gids = [
                    format!("10.0.{rail}.{host}"),
                    format!("fe80::{rail}:{host}"),
                ];
                let mut port = nic(Fabric::RoCE, &[&gids[0], &gids[0], &gids[1], &gids[1]]);
                for gid in port.addresses.iter_mut().flatten() {
                    gid.roce_v1 = gid.penalty % 2 == 1;
                }
                port
            };
            let interface = |subnet| nic(Fabric::Ip, &[&format!("{subnet}.{host}")]);
            info((0..8).map(port).chain(subnets.iter().map(interface)))
        };
        let prober = Self::new(&host(1), &host(2));
        assert_eq!(prober.route_table.entries().len(), 256 + subnets.len());
        prober
    }

    fn survey(&mut self, sender: &PeerInfo, receiver: &PeerInfo) {
        let candidates = candidates(sender, receiver, always_from("192.168.0.1"));
        self.route_table
            .update(candidates, |_| Error::path("it is gone"), self.now);
    }

    fn start_probe(&mut self, route: Route, cable: Cable) {
        if self.route_table.begin_probe(&route).is_some() {
            let silent_since = (cable != Cable::Slow).then_some(self.now);
            self.route_table.set_probe_silence(&route, silent_since);
            let time = match cable {
                Cable::Silent | Cable::Slow => CHECK_TIMEOUT,
                Cable::Works | Cable::Refuses => self.round_trip,
            };
            let works = matches!(cable, Cable::Works | Cable::Slow);
            self.under_way.push((route, self.now + time, works));
            self.checked.push(route);
        }
    }

    /// Returns the routes that were proven meanwhile.
    fn wait(&mut self, time: Duration) -> Vec<Route> {
        self.now += time;
        let mut proven = Vec::new();
        for (route, end, works) in self.under_way.extract_if(.., |probe| probe.1 <= self.now) {
            let outcome = works.then_some(()).ok_or(Error::path("no answer"));
            self.route_table.finish_probe(&route, end, outcome, end);
            if works {
                proven.push(route);
            }
        }
        proven
    }

    /// The rails, or none if it is hopeless, and how long that took.
    fn search(
        &mut self,
        constraints: RouteConstraints,
        urgent: bool,
        cable: impl Fn(&Route) -> Cable,
    ) -> (Vec<Route>, Duration) {
        let began = self.now;
        let mut query = query(constraints, began, urgent);
        query.excluded = self.excluded.clone();
        loop {
            let elapsed = self.now - began;
            assert!(elapsed < ms(10_000), "the search does not end");
            match self.route_table.plan(&query, self.now) {
                Plan::Ready(rails) => {
                    return (rails.iter().map(|rail| rail.route).collect(), elapsed);
                }
                Plan::Wait { hopeless: true, .. } => return (Vec::new(), elapsed),
                Plan::Wait { probe, .. } => probe
                    .iter()
                    .for_each(|route| self.start_probe(*route, cable(route))),
            }
            // It looks again when a probe ends, and otherwise now and then.
            let ends = self.under_way.iter().map(|probe| probe.1 - self.now);
            self.wait(ends.fold(ms(10).max(elapsed / 16), Duration::min));
        }
    }

    /// The rails that a search finds when every route works.
    fn healthy_rails(&mut self, from: &[u8], to: &[u8]) -> Vec<Route> {
        self.search(constraints(from, to), false, |_| Cable::Works)
            .0
    }
}

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn constraints(from: &[u8], to: &[u8]) -> RouteConstraints {
    RouteConstraints {
        from: from.iter().copied().collect(),
        to: to.iter().copied().collect(),
        standbys: Default::default(),
        avoided: Default::default(),
        is_pinned: false,
        takes_rdma: true,
        takes_tcp: true,
        class: 0,
        shared_memory: Preference::First,
    }
}

fn query(constraints: RouteConstraints, began: Instant, urgent: bool) -> RouteQuery {
    RouteQuery {
        constraints,
        began,
        fresh_after: began,
        // This is what a link uses with the default path timeout.
        patience: ms(if urgent { 250 } else { 700 }),
        urgent,
        fallback_delay: FALLBACK_DELAY,
        waits_out_pauses: true,
        stalled_since: None,
        excluded: Vec::new(),
    }
}

/// Returns the route with these ends, between two hosts that have `ports` rails.
fn route(ports: u8, pair: Ends) -> Route {
    let all = candidates(
        &railed(1, ports),
        &railed(2, ports),
        always_from("192.168.0.1"),
    );
    let mut routes = all.iter().map(|candidate| candidate.route);
    routes.find(|route| ends(route) == pair).unwrap()
}

fn ends(route: &Route) -> Ends {
    (route.from.nic.unwrap(), route.to.nic.unwrap())
}

fn all_ends(routes: &[Route]) -> Vec<Ends> {
    routes.iter().map(ends).collect()
}

/// These pairs work, and the rest are silent.
fn only(pairs: &[Ends]) -> impl Fn(&Route) -> Cable {
    |route| match pairs.contains(&ends(route)) {
        true => Cable::Works,
        false => Cable::Silent,
    }
}
