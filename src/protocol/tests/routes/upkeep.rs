//! What is checked while no link searches.

use std::collections::HashSet;
use std::time::Duration;

use super::{Cable, Scout, all_ends, ends, ms, only, route, wish};
use crate::error::Error;
use crate::protocol::atlas::Wish;
use crate::protocol::card::Fabric;
use crate::protocol::route::{Route, candidates};
use crate::protocol::tests::hosts::{card, nic};
use crate::protocol::tests::random::{Random, for_each_seed};

/// Keeps lifelines as `peer::keeper` does: a proven route has one until it is not worth keeping.
struct Keeper {
    scout: Scout,
    wishes: Vec<Wish>,
    lifelines: Vec<Route>,
    keeps_standbys: bool,
}

impl Keeper {
    /// With a link for each wish, on the lanes that a search finds.
    fn new(ports: u8, wishes: &[Wish], cable: impl Fn(&Route) -> Cable) -> Self {
        let (mut scout, mut lifelines) = (Scout::on_rails(ports), Vec::new());
        for &wish in wishes {
            for lane in scout.search(wish, false, &cable).0 {
                scout.atlas.entry_mut(&lane).unwrap().users += 1;
                lifelines.push(lane);
            }
        }
        Self {
            scout,
            wishes: wishes.to_vec(),
            lifelines,
            keeps_standbys: true,
        }
    }

    /// Returns the checks that it started.
    fn run(&mut self, time: Duration, cable: impl Fn(&Route) -> Cable) -> Vec<Route> {
        let (scout, lifelines) = (&mut self.scout, &mut self.lifelines);
        let end = scout.now + time;
        scout.checked.clear();
        lifelines.retain(|route| cable(route) == Cable::Works);
        while scout.now < end {
            let upkeep = scout.atlas.upkeep(
                &self.wishes,
                self.keeps_standbys,
                |it| lifelines.contains(it),
                scout.now,
            );
            lifelines.retain(|route| upkeep.kept.contains(route));
            let mut next = end;
            for (due, route) in upkeep.checks {
                match due <= scout.now {
                    true => scout.start_check(route, cable(&route)),
                    false => next = next.min(due),
                }
            }
            let next = scout
                .under_way
                .iter()
                .fold(next, |next, check| next.min(check.1));
            for route in scout.wait(ms(10).max(next - scout.now)) {
                lifelines.retain(|other| *other != route);
                lifelines.push(route);
            }
        }
        std::mem::take(&mut scout.checked)
    }

    fn fail(&mut self, route: Route) {
        let record = &mut self.scout.atlas.entry_mut(&route).unwrap().record;
        record.evict(Error::path("the link is down"), self.scout.now);
    }
}

#[test]
fn a_peer_of_a_crowd_keeps_one_lifeline_of_each_kind() {
    let mut keeper = Keeper::new(8, &[wish(&[0], &[0])], |_| Cable::Works);
    keeper.keeps_standbys = false;
    assert_eq!(keeper.run(ms(600_000), |_| Cable::Works).len(), 1);
    assert_eq!(all_ends(&keeper.lifelines), [(0, 0), (8, 8)]);
}

#[test]
fn a_healthy_peer_gets_two_standbys_and_then_no_more_checks() {
    let mut keeper = Keeper::new(8, &[wish(&[0], &[0])], |_| Cable::Works);
    assert_eq!(keeper.run(ms(1000), |_| Cable::Works).len(), 2);
    assert_eq!(all_ends(&keeper.lifelines), [(0, 0), (1, 1), (8, 8)]);
    assert_eq!(keeper.run(ms(600_000), |_| Cable::Works), []);
}

/// No route has been tried yet.
fn newcomer() -> Keeper {
    Keeper {
        scout: Scout::on_roce(),
        wishes: vec![wish(&[0], &[0])],
        lifelines: Vec::new(),
        keeps_standbys: true,
    }
}

#[test]
fn a_slow_peer_is_probed_on_its_best_route_and_one_standby() {
    let checks = newcomer().run(ms(60_000), |_| Cable::Slow);
    assert_eq!(all_ends(&checks), [(0, 0), (1, 1)]);
}

#[test]
fn with_no_search_a_few_probes_at_a_time_reach_every_route() {
    let (mut keeper, mut tried) = (newcomer(), HashSet::new());
    for _ in 0..30 {
        let checks = keeper.run(ms(1000), |_| Cable::Silent);
        let new = checks.into_iter().filter(|route| tried.insert(*route));
        // With the two that would serve as standbys.
        assert!(new.count() <= 16 + 2);
    }
    assert_eq!(tried.len(), 256);
}

#[test]
fn a_dead_standby_is_replaced() {
    let cable = only(&[(0, 0), (3, 3), (4, 4)]);
    let mut keeper = Keeper::new(4, &[wish(&[0], &[0])], &cable);
    keeper.run(ms(10_000), &cable);
    assert_eq!(all_ends(&keeper.lifelines), [(0, 0), (4, 4), (3, 3)]);
}

#[test]
fn a_repaired_route_is_noticed_within_seconds_however_long_it_was_away() {
    let (wish, own, standby) = (wish(&[0], &[0]), route(2, (0, 0)), route(2, (1, 1)));
    for outage in [100, 7300, 600_000] {
        let mut keeper = Keeper::new(2, &[wish], |_| Cable::Works);
        keeper.run(ms(1000), |_| Cable::Works);
        keeper.fail(own);
        keeper.scout.atlas.entry_mut(&own).unwrap().users = 0;
        keeper.scout.atlas.entry_mut(&standby).unwrap().users = 1;
        let has_better =
            |Keeper { scout, .. }: &Keeper| scout.atlas.has_better(&wish, &[standby], scout.now);
        keeper.run(ms(outage), only(&[(1, 1), (2, 2)]));
        assert!(!has_better(&keeper));
        keeper.run(ms(2500), only(&[(0, 0), (1, 1), (2, 2)]));
        assert!(has_better(&keeper), "after {outage} ms");
    }
}

#[test]
fn a_route_that_flaps_is_watched_and_not_gone_back_to_until_its_hold_is_over() {
    let (wish, own, tcp) = (wish(&[0], &[0]), route(1, (0, 0)), route(1, (1, 1)));
    let mut keeper = Keeper::new(1, &[wish], |_| Cable::Works);
    for _ in 0..4 {
        keeper.fail(own);
        keeper.run(ms(600), |_| Cable::Works);
    }
    let checks = keeper.run(ms(3000), |_| Cable::Works);
    assert!((10..=16).contains(&checks.len()), "{checks:?}");
    let Scout { atlas, now, .. } = &keeper.scout;
    assert!(
        !atlas.has_better(&wish, &[tcp], *now) && !atlas.is_better(&wish, &[own], &[tcp], *now)
    );
    let later = *now + ms(1000);
    assert!(
        atlas.has_better(&wish, &[tcp], later) && atlas.is_better(&wish, &[own], &[tcp], later)
    );

    // It is still better than nothing.
    keeper.fail(tcp);
    assert_eq!(keeper.scout.search(wish, true, only(&[(0, 0)])).0, [own]);
}

#[test]
fn a_nics_lesser_address_waits_for_the_better_however_long_both_were_held() {
    let host = |n| {
        let port = nic(
            Fabric::RoCE,
            &[&format!("10.0.0.{n}"), &format!("10.0.1.{n}")],
        );
        card([port, nic(Fabric::RoCE, &[&format!("10.0.2.{n}")])])
    };
    let all = candidates(&host(1), &host(2), |_| Vec::new());
    let find = |pair, demerit| {
        let found = all
            .iter()
            .find(|it| ends(&it.route) == pair && it.demerit == demerit);
        found.unwrap().route
    };
    let (better, lesser, standby) = (find((0, 0), 0), find((0, 0), 2), find((1, 1), 0));
    // When a link on the standby is first due to go back, by each one's falls and return.
    let goes_back_at = |returns: [(u32, u64); 2]| {
        let Scout { mut atlas, now, .. } = Scout::new(&host(1), &host(2));
        for (route, (falls, _)) in [lesser, better].iter().zip(returns) {
            let record = &mut atlas.entry_mut(route).unwrap().record;
            for _ in 0..falls {
                record.succeed(now);
                record.fail(Error::path("the link is down"), now);
            }
        }
        (0..20_000).step_by(100).find(|&time| {
            for (route, (_, back)) in [lesser, better].iter().zip(returns) {
                if back == time {
                    let record = &mut atlas.entry_mut(route).unwrap().record;
                    record.succeed(now + ms(time));
                }
            }
            atlas.has_better(&wish(&[0], &[0]), &[standby], now + ms(time))
        })
    };
    assert_eq!(goes_back_at([(4, 0), (4, 300)]), Some(4300));
    assert_eq!(goes_back_at([(3, 1300), (4, 1900)]), Some(5900));
    assert_eq!(goes_back_at([(1, 0), (5, 2400)]), Some(10_400));
    assert_eq!(goes_back_at([(1, 0), (5, 9000)]), Some(2500));
}

#[test]
fn on_no_network_is_a_route_checked_in_a_tight_loop() {
    const SECONDS: usize = 20;
    let device = |random: &mut Random| random.pick(&[&[0][..], &[1], &[2], &[0, 1], &[0, 1, 2]]);
    for_each_seed("PROTOCOL_NETWORKS", 300, |mut random| {
        let wishes = (0..random.within(1..=3)).map(|_| Wish {
            takes_tcp: !random.one_in(4),
            ..wish(device(&mut random), device(&mut random))
        });
        let wishes: Vec<_> = wishes.collect();
        let kinds = [Cable::Works, Cable::Works, Cable::Refuses, Cable::Silent];
        let cables = [(); 16].map(|()| random.pick(&kinds));
        let cable = |route: &Route| cables[usize::from(4 * ends(route).0 + ends(route).1)];
        let mut keeper = Keeper::new(3, &wishes, cable);
        keeper.run(ms(30_000), cable);
        let checks = keeper.run(ms(1000 * SECONDS as u64), cable);
        for route in &checks {
            let count = checks.iter().filter(|other| *other == route).count();
            let limit = if cable(route) == Cable::Works {
                1
            } else {
                2 * SECONDS + 1
            };
            assert!(
                count <= limit,
                "{count} checks of {:?} for {wishes:?}",
                ends(route)
            );
        }
    });
}
