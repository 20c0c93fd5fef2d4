//! What is probed while no link searches, how patiently, and which control paths are kept.

use std::collections::HashSet;
use std::time::Duration;

use super::{Cable, Prober, all_ends, constraints, ends, ms, only, route};
use crate::error::Error;
use crate::info::Fabric;
use crate::route::{Route, candidates};
use crate::route_table::{RouteConstraints, RouteTable};
use crate::tests::hosts::{info, nic};
use crate::tests::random::{Random, for_each_seed};

/// Keeps control paths as `peer::maintenance` does: a proven route has one until it is not worth
/// keeping.
struct Maintainer {
    prober: Prober,
    constraint_sets: Vec<RouteConstraints>,
    control_paths: Vec<Route>,
    keeps_standbys: bool,
}

impl Maintainer {
    /// With a link for each set of constraints, on the rails that a search finds.
    fn new(
        ports: u8,
        constraint_sets: &[RouteConstraints],
        cable: impl Fn(&Route) -> Cable,
    ) -> Self {
        let (mut prober, mut control_paths) = (Prober::on_rails(ports), Vec::new());
        for &constraints in constraint_sets {
            for rail in prober.search(constraints, false, &cable).0 {
                prober.route_table.entry_mut(&rail).unwrap().users += 1;
                control_paths.push(rail);
            }
        }
        Self {
            prober,
            constraint_sets: constraint_sets.to_vec(),
            control_paths,
            keeps_standbys: true,
        }
    }

    /// Returns the probes that it started.
    fn run(&mut self, time: Duration, cable: impl Fn(&Route) -> Cable) -> Vec<Route> {
        let (prober, control_paths) = (&mut self.prober, &mut self.control_paths);
        let end = prober.now + time;
        prober.checked.clear();
        control_paths.retain(|route| cable(route) == Cable::Works);
        while prober.now < end {
            let maintenance = prober.route_table.maintenance(
                &self.constraint_sets,
                self.keeps_standbys.then_some(prober.now),
                |it| control_paths.contains(it),
                prober.now,
            );
            control_paths.retain(|route| maintenance.kept.contains(route));
            let (due, next) = maintenance.due(prober.now);
            for route in due {
                prober.start_probe(route, cable(&route));
            }
            let next = next.map_or(end, |next| next.min(end));
            let next = prober
                .under_way
                .iter()
                .fold(next, |next, check| next.min(check.1));
            for route in prober.wait(ms(10).max(next - prober.now)) {
                control_paths.retain(|other| *other != route);
                control_paths.push(route);
            }
        }
        std::mem::take(&mut prober.checked)
    }

    fn fail(&mut self, route: Route) {
        let record = &mut self.prober.route_table.entry_mut(&route).unwrap().record;
        record.evict(Error::path("the link is down"), self.prober.now);
    }
}

#[test]
fn a_peer_of_a_crowd_keeps_one_control_path_of_each_kind() {
    let mut maintainer = Maintainer::new(8, &[constraints(&[0], &[0])], |_| Cable::Works);
    maintainer.keeps_standbys = false;
    assert_eq!(maintainer.run(ms(600_000), |_| Cable::Works).len(), 1);
    assert_eq!(all_ends(&maintainer.control_paths), [(0, 0), (8, 8)]);
}

#[test]
fn a_healthy_peer_gets_two_standbys_and_then_no_more_probes() {
    let mut maintainer = Maintainer::new(8, &[constraints(&[0], &[0])], |_| Cable::Works);
    assert_eq!(maintainer.run(ms(1000), |_| Cable::Works).len(), 2);
    assert_eq!(
        all_ends(&maintainer.control_paths),
        [(0, 0), (1, 1), (8, 8)]
    );
    assert_eq!(maintainer.run(ms(600_000), |_| Cable::Works), []);
}

#[test]
fn only_the_rdma_standby_waits_for_set_up_to_go_quiet() {
    let link = constraints(&[0], &[0]);
    let Maintainer {
        prober,
        control_paths,
        ..
    } = Maintainer::new(8, &[link], |_| Cable::Works);
    let (now, quiet) = (prober.now, prober.now + ms(200));
    let has_control_path = |route: &Route| control_paths.contains(route);
    let maintenance = (prober.route_table).maintenance([&link], Some(quiet), has_control_path, now);
    let (due, next) = maintenance.due(now);
    assert_eq!((all_ends(&due), next), (vec![(8, 8)], Some(quiet)));
}

/// No route has been tried yet.
fn untried() -> Maintainer {
    Maintainer {
        prober: Prober::on_roce(),
        constraint_sets: vec![constraints(&[0], &[0])],
        control_paths: Vec::new(),
        keeps_standbys: true,
    }
}

#[test]
fn a_slow_peer_is_probed_on_its_best_route_and_one_standby() {
    let checks = untried().run(ms(60_000), |_| Cable::Slow);
    assert_eq!(all_ends(&checks), [(0, 0), (1, 1)]);
}

#[test]
fn with_no_search_a_few_probes_at_a_time_reach_every_route() {
    let (mut maintainer, mut tried) = (untried(), HashSet::new());
    for _ in 0..30 {
        let checks = maintainer.run(ms(1000), |_| Cable::Silent);
        let new = checks.into_iter().filter(|route| tried.insert(*route));
        // With the two that would serve as standbys.
        assert!(new.count() <= 16 + 2);
    }
    assert_eq!(tried.len(), 256);
}

#[test]
fn a_dead_standby_is_replaced() {
    let cable = only(&[(0, 0), (3, 3), (4, 4)]);
    let mut maintainer = Maintainer::new(4, &[constraints(&[0], &[0])], &cable);
    maintainer.run(ms(10_000), &cable);
    assert_eq!(
        all_ends(&maintainer.control_paths),
        [(0, 0), (4, 4), (3, 3)]
    );
}

#[test]
fn a_repaired_route_is_noticed_within_seconds_however_long_it_was_away() {
    let (constraints, own, standby) = (constraints(&[0], &[0]), route(2, (0, 0)), route(2, (1, 1)));
    for outage in [100, 7300, 600_000] {
        let mut maintainer = Maintainer::new(2, &[constraints], |_| Cable::Works);
        maintainer.run(ms(1000), |_| Cable::Works);
        maintainer.fail(own);
        let table = &mut maintainer.prober.route_table;
        table.entry_mut(&own).unwrap().users = 0;
        table.entry_mut(&standby).unwrap().users = 1;
        let has_better = |Maintainer { prober, .. }: &Maintainer| {
            prober
                .route_table
                .has_better(&constraints, &[standby], prober.now)
        };
        maintainer.run(ms(outage), only(&[(1, 1), (2, 2)]));
        assert!(!has_better(&maintainer));
        maintainer.run(ms(2500), only(&[(0, 0), (1, 1), (2, 2)]));
        assert!(has_better(&maintainer), "after {outage} ms");
    }
}

#[test]
fn a_route_that_flaps_is_watched_and_not_gone_back_to_until_its_hold_is_over() {
    let (constraints, own, standby) = (constraints(&[0], &[0]), route(2, (0, 0)), route(2, (0, 1)));
    let mut maintainer = Maintainer::new(2, &[constraints], |_| Cable::Works);
    for _ in 0..4 {
        maintainer.fail(own);
        maintainer.run(ms(600), |_| Cable::Works);
    }
    let checks = maintainer.run(ms(3000), |_| Cable::Works);
    assert!((10..=16).contains(&checks.len()), "{checks:?}");
    let (table, now) = (&maintainer.prober.route_table, maintainer.prober.now);
    for (time, is_due) in [(now, false), (now + ms(1000), true)] {
        assert_eq!(table.has_better(&constraints, &[standby], time), is_due);
        assert_eq!(
            table.is_better(&constraints, &[own], &[standby], time),
            is_due
        );
    }
}

#[test]
fn a_held_rdma_route_is_better_than_tcp_unless_it_gave_a_link_no_paths() {
    let (constraints, own, tcp) = (constraints(&[0], &[0]), route(1, (0, 0)), route(1, (1, 1)));
    for has_failed_a_link in [false, true] {
        let mut maintainer = Maintainer::new(1, &[constraints], |_| Cable::Works);
        for _ in 0..4 {
            maintainer.fail(own);
            maintainer.run(ms(600), |_| Cable::Works);
        }
        let (table, now) = (&mut maintainer.prober.route_table, maintainer.prober.now);
        let record = &mut table.entry_mut(&own).unwrap().record;
        assert!(record.works() && record.is_held(now));
        record.has_failed_a_link = has_failed_a_link;
        assert_ne!(
            table.has_better(&constraints, &[tcp], now),
            has_failed_a_link
        );
        assert_ne!(
            table.is_better(&constraints, &[own], &[tcp], now),
            has_failed_a_link
        );
        let (rails, _) = maintainer
            .prober
            .search(constraints, true, |_| Cable::Works);
        assert_eq!(rails, [if has_failed_a_link { tcp } else { own }]);

        // It is still better than nothing.
        maintainer.fail(tcp);
        let (rails, _) = maintainer.prober.search(constraints, true, only(&[(0, 0)]));
        assert_eq!(rails, [own]);
    }
}

#[test]
fn a_nics_lesser_address_waits_for_the_better_however_long_both_were_held() {
    let host = |n| {
        let port = nic(
            Fabric::RoCE,
            &[&format!("10.0.0.{n}"), &format!("10.0.1.{n}")],
        );
        info([port, nic(Fabric::RoCE, &[&format!("10.0.2.{n}")])])
    };
    let all = candidates(&host(1), &host(2), |_| Vec::new());
    let find = |pair, penalty| {
        let found = all
            .iter()
            .find(|it| ends(&it.route) == pair && it.penalty == penalty);
        found.unwrap().route
    };
    let (better, lesser, standby) = (find((0, 0), 0), find((0, 0), 2), find((1, 1), 0));
    // When a link on the standby is first due to go back, by each one's flaps and return.
    let goes_back_at = |returns: [(u32, u64); 2]| {
        let prober = Prober::new(&host(1), &host(2));
        let (mut route_table, now) = (prober.route_table, prober.now);
        for (route, (falls, _)) in [lesser, better].iter().zip(returns) {
            let record = &mut route_table.entry_mut(route).unwrap().record;
            for _ in 0..falls {
                record.succeed(now);
                record.fail(Error::path("the link is down"), now);
            }
        }
        (0..20_000).step_by(100).find(|&time| {
            for (route, (_, back)) in [lesser, better].iter().zip(returns) {
                if back == time {
                    let record = &mut route_table.entry_mut(route).unwrap().record;
                    record.succeed(now + ms(time));
                }
            }
            route_table.has_better(&constraints(&[0], &[0]), &[standby], now + ms(time))
        })
    };
    assert_eq!(goes_back_at([(4, 0), (4, 300)]), Some(4300));
    assert_eq!(goes_back_at([(3, 1300), (4, 1900)]), Some(5900));
    assert_eq!(goes_back_at([(1, 0), (5, 2400)]), Some(10_400));
    assert_eq!(goes_back_at([(1, 0), (5, 9000)]), Some(2500));
}

#[test]
fn on_no_network_is_a_route_probed_in_a_tight_loop() {
    const SECONDS: usize = 20;
    let device = |random: &mut Random| random.pick(&[&[0][..], &[1], &[2], &[0, 1], &[0, 1, 2]]);
    for_each_seed("PROTOCOL_NETWORKS", 300, |mut random| {
        let constraint_sets = (0..random.within(1..=3)).map(|_| RouteConstraints {
            takes_tcp: !random.one_in(4),
            ..constraints(device(&mut random), device(&mut random))
        });
        let constraint_sets: Vec<_> = constraint_sets.collect();
        let kinds = [Cable::Works, Cable::Works, Cable::Refuses, Cable::Silent];
        let cables = [(); 16].map(|()| random.pick(&kinds));
        let cable = |route: &Route| cables[usize::from(4 * ends(route).0 + ends(route).1)];
        let mut maintainer = Maintainer::new(3, &constraint_sets, cable);
        maintainer.run(ms(30_000), cable);
        let checks = maintainer.run(ms(1000 * SECONDS as u64), cable);
        for route in &checks {
            let count = checks.iter().filter(|other| *other == route).count();
            let limit = if cable(route) == Cable::Works {
                1
            } else {
                2 * SECONDS + 1
            };
            assert!(
                count <= limit,
                "{count} checks of {:?} for {constraint_sets:?}",
                ends(route)
            );
        }
    });
}

/// Two hosts with two rails, and their one TCP route.
fn hosts() -> (Prober, Route) {
    let prober = Prober::on_rails(2);
    let mut routes = prober.route_table.entries().iter().map(|it| *it.route());
    let tcp = routes.find(|route| !route.is_rdma()).unwrap();
    (prober, tcp)
}

#[test]
fn a_tcp_route_gets_one_patient_probe_while_a_link_that_takes_tcp_has_no_route() {
    let (mut prober, tcp) = hosts();
    let (table, now, link) = (&mut prober.route_table, prober.now, constraints(&[0], &[0]));
    let rdma_only = RouteConstraints {
        takes_tcp: false,
        ..link
    };
    assert!(!table.begin_patient_probe(&route(2, (0, 0)), [&link]));
    assert!(!table.begin_patient_probe(&tcp, [&rdma_only]));
    assert!(table.begin_patient_probe(&tcp, [&link]));
    assert!(!table.begin_patient_probe(&tcp, [&link]));
    assert!(!table.finish_patient_probe(&tcp, false, now));
    assert!(table.begin_patient_probe(&tcp, [&link]));
    assert!(table.finish_patient_probe(&tcp, true, now));
    assert!(!table.begin_patient_probe(&tcp, [&link]));
}

#[test]
fn a_probe_that_fails_does_not_undo_a_success_that_came_while_it_ran() {
    let (mut prober, tcp) = hosts();
    let (table, start) = (&mut prober.route_table, prober.now);
    table.finish_patient_probe(&tcp, true, start + ms(10));
    for (began, works) in [(start, true), (start + ms(11), false)] {
        assert!(table.begin_probe(&tcp).is_some() && table.begin_probe(&tcp).is_none());
        table.finish_probe(&tcp, began, Err(Error::path("lost")), start + ms(20));
        assert_eq!(table.entry(&tcp).unwrap().record.works(), works);
    }
}

#[test]
fn the_newest_stream_and_the_paths_of_probes_are_not_discarded() {
    let (mut prober, tcp) = hosts();
    let [kept, probed, idle] = [(0, 0), (1, 1), (0, 1)].map(|ends| route(2, ends));
    prober.start_probe(probed, Cable::Silent);
    let table = &prober.route_table;
    let paths = [None, None, Some(kept), Some(probed), Some(idle)];
    assert_eq!(table.surplus_paths(&[kept], &paths), [0, 4]);
    assert_eq!(table.surplus_paths(&[], &[None, Some(tcp)]), [0]);

    // A stream on a route that is kept and works makes the newest one needless.
    let other = Route {
        from: tcp.to,
        ..tcp
    };
    let paths = [Some(tcp), Some(other)];
    assert!(table.surplus_paths(&[tcp], &paths).is_empty());
    prober.start_probe(tcp, Cable::Works);
    prober.wait(ms(10));
    assert_eq!(prober.route_table.surplus_paths(&[tcp], &paths), [1]);
}

#[test]
fn a_standby_that_dies_is_lost_once_and_stays_listed_until_its_repair() {
    let mut maintainer = Maintainer::new(3, &[constraints(&[0], &[0])], |_| Cable::Works);
    maintainer.run(ms(1000), |_| Cable::Works);
    let (table, now) = (&mut maintainer.prober.route_table, maintainer.prober.now);
    table.mark_standbys(&maintainer.control_paths);
    let listed = |table: &RouteTable| Vec::from_iter(table.standbys().map(|it| *it.route()));
    let [standby, _on_tcp] = listed(table)[..] else {
        panic!("{:?}", listed(table));
    };
    assert!(ends(&standby) != (0, 0) && table.review_standbys().is_empty());

    let record = &mut table.entry_mut(&standby).unwrap().record;
    record.fail(Error::path("no answer"), now);
    table.mark_standbys(&[]);
    assert_eq!(table.review_standbys(), [(standby, true)]);
    assert!(table.review_standbys().is_empty() && listed(table).contains(&standby));

    table.entry_mut(&standby).unwrap().record.succeed(now);
    assert_eq!(table.review_standbys(), [(standby, false)]);

    // The death of a route that a link has taken is a failover.
    table.mark_standbys(&[standby]);
    let entry = table.entry_mut(&standby).unwrap();
    entry.add_user();
    entry.record.evict(Error::path("no answer"), now);
    assert!(table.review_standbys().is_empty());
}
