//! Which lanes a search finds, and how soon.

use std::time::Duration;

use super::{Cable, Ends, ROUND_TRIP, Scout, all_ends, ends, ms, only, route, wish};
use crate::error::Error;
use crate::protocol::LANES;
use crate::protocol::atlas::{Check, Plan, Quest, Wish};
use crate::protocol::card::Fabric::RoCE;
use crate::protocol::route::Route;
use crate::protocol::tests::hosts::{card, ip, nic, railed};

#[test]
fn a_healthy_network_costs_one_check() {
    let mut scout = Scout::on_rails(8);
    let (lanes, time) = scout.search(wish(&[3], &[3]), false, |_| Cable::Works);
    assert_eq!(
        (all_ends(&lanes), time, scout.checked.len()),
        (vec![(3, 3)], ROUND_TRIP, 1)
    );
}

#[test]
fn the_order_is_own_nics_then_standbys_then_tcp() {
    let mut scout = Scout::on_rails(2);
    let (lanes, _) = scout.search(wish(&[1], &[1]), false, |_| Cable::Refuses);
    assert_eq!(lanes, []);
    assert_eq!(
        all_ends(&scout.checked),
        [(1, 1), (0, 1), (1, 0), (0, 0), (2, 2)]
    );
}

#[test]
fn a_link_that_keeps_to_rdma_never_tries_tcp() {
    let mut scout = Scout::on_rails(2);
    let wish = Wish {
        takes_tcp: false,
        ..wish(&[0], &[0])
    };
    assert_eq!(scout.search(wish, false, only(&[(2, 2)])).0, []);
    assert_eq!(scout.checked.len(), 4);
}

#[test]
fn a_first_gid_that_leads_nowhere_gives_way_to_the_ports_next() {
    let host = |number: u8| {
        let [first, second, other] =
            ["10.0.0.", "fd00::", "10.0.1."].map(|gid| format!("{gid}{number}"));
        card([nic(RoCE, &[&first, &second]), nic(RoCE, &[&other])])
    };
    let cable =
        |route: &Route| match route.to.ip == ip("10.0.0.2") || route.from.ip == ip("10.0.0.1") {
            true => Cable::Silent,
            false => Cable::Works,
        };
    let (lanes, _) = Scout::new(&host(1), &host(2)).search(wish(&[0], &[0]), false, cable);
    assert_eq!(lanes[0].to.ip, ip("fd00::2"));
}

#[test]
fn dead_candidates_among_eight_by_eight_ports_cost_under_a_second_in_all() {
    let pairs = (0..8).flat_map(|from| (0..8).map(move |to| (from, to)));
    for pair in pairs.chain([(8, 8)]) {
        for device in [&[0][..], &[0, 1, 2, 3]] {
            let mut scout = Scout::on_rails(8);
            let (lanes, time) = scout.search(wish(device, device), false, only(&[pair]));
            assert_eq!(all_ends(&lanes), [pair]);
            assert!(time < ms(1000), "{time:?} for {pair:?} from {device:?}");

            // The peer's next link does not wait again.
            let (_, time) = scout.search(wish(device, device), false, only(&[pair]));
            assert!(
                time <= ROUND_TRIP,
                "{time:?} more for {pair:?} from {device:?}"
            );
        }
    }
}

#[test]
fn a_better_route_that_is_slow_to_answer_still_wins() {
    let mut scout = Scout::on_rails(2);
    let cable = only(&[(1, 1), (2, 2)]);
    let best = route(2, (0, 0));
    scout.start_check(best, Cable::Silent);
    scout.under_way[0] = (best, scout.now + ms(600), true);
    assert_eq!(
        scout.search(wish(&[0], &[0]), false, cable),
        (vec![best], ms(600))
    );
}

#[test]
fn a_check_that_waits_for_a_stopped_process_is_not_silence() {
    let mut scout = Scout::on_rails(2);
    let best = route(2, (0, 0));
    scout.atlas.entry_mut(&best).unwrap().check = Some(Check { silent_since: None });
    let (wish, began) = (wish(&[0], &[0]), scout.now);
    let quest = Quest {
        wish,
        began,
        fresh_after: began,
        patience: ms(700),
        hasty: false,
        shunned: Vec::new(),
    };
    let plan = scout.atlas.plan(&quest, began + ms(3_600_000));
    assert!(matches!(plan, Plan::Wait { check, hopeless: false, .. } if check.is_empty()));
}

#[test]
fn a_slow_peer_gets_one_probe_however_hasty_the_search() {
    for hasty in [false, true] {
        let mut scout = Scout::on_roce();
        let (lanes, _) = scout.search(wish(&[0], &[0]), hasty, |_| Cable::Slow);
        assert_eq!((all_ends(&lanes), scout.checked), (vec![(0, 0)], lanes));
    }
}

#[test]
fn one_silent_route_costs_a_slow_peer_the_next_and_its_four_rivals() {
    for hasty in [false, true] {
        let mut scout = Scout::on_roce();
        let (best, wish) = (scout.atlas.entries()[0].candidate.route, wish(&[0], &[0]));
        scout.start_check(best, Cable::Silent);
        let (lanes, _) = scout.search(wish, hasty, |_| Cable::Slow);
        assert_eq!((all_ends(&lanes), scout.checked.len()), (vec![(0, 0)], 6));
    }
}

#[test]
fn the_last_of_256_routes_is_found_within_a_second() {
    let mut scout = Scout::on_roce();
    let last = scout.atlas.entries()[255].candidate.route;
    let cable = |route: &Route| match *route == last {
        true => Cable::Works,
        false => Cable::Silent,
    };
    let (lanes, time) = scout.search(wish(&[0], &[0]), false, cable);
    assert_eq!((lanes, scout.checked.len()), (vec![last], 256));
    assert!(time < ms(1000), "{time:?}");
}

/// How long a link on the first of eight rails, which fails, takes to settle for a proven standby.
fn time_to_standby(standby: Ends, others: Cable) -> Duration {
    let (mut scout, own) = (Scout::on_rails(8), route(8, (0, 0)));
    scout.start_check(own, Cable::Works);
    scout.start_check(route(8, standby), Cable::Works);
    scout.wait(ms(5000));
    let record = &mut scout.atlas.entry_mut(&own).unwrap().record;
    record.evict(Error::path("the link is down"), scout.now);
    let cable = |route: &Route| {
        if ends(route) == standby {
            Cable::Works
        } else {
            others
        }
    };
    let (lanes, time) = scout.search(wish(&[0], &[0]), true, cable);
    assert_eq!(all_ends(&lanes), [standby]);
    time
}

#[test]
fn a_hasty_search_soon_stops_waiting_for_routes_that_never_worked() {
    let time = time_to_standby((7, 7), Cable::Silent);
    assert!(time <= ms(50), "{time:?}");
}

#[test]
fn a_hasty_search_takes_tcp_only_once_rdma_has_failed_or_is_overdue() {
    let times = [Cable::Refuses, Cable::Silent].map(|others| time_to_standby((8, 8), others));
    assert!(
        times[0] <= ms(60) && (ms(250)..ms(350)).contains(&times[1]),
        "{times:?}"
    );
}

#[test]
fn a_shunned_route_is_not_chosen_though_it_works() {
    let mut scout = Scout::on_rails(1);
    scout.shunned = scout.search(wish(&[0], &[0]), false, |_| Cable::Works).0;
    let (lanes, _) = scout.search(wish(&[0], &[0]), false, |_| Cable::Works);
    assert_eq!(all_ends(&lanes), [(1, 1)]);
}

#[test]
fn a_hasty_search_with_no_standby_tries_all_pairs_within_100_ms() {
    let (lanes, time) = Scout::on_rails(8).search(wish(&[0], &[0]), true, only(&[(7, 1)]));
    assert_eq!(all_ends(&lanes), [(7, 1)]);
    assert!(time < ms(100), "{time:?}");
}

#[test]
fn a_hasty_search_waits_for_a_better_route_that_has_worked() {
    let mut scout = Scout::on_rails(1);
    scout.search(wish(&[0], &[0]), false, |_| Cable::Works);
    scout.wait(ms(5000));
    let (lanes, time) = scout.search(wish(&[0], &[0]), true, only(&[(1, 1)]));
    assert_eq!(all_ends(&lanes), [(1, 1)]);
    assert!((ms(250)..ms(280)).contains(&time), "{time:?}");
}

#[test]
fn fused_devices_use_every_nic_of_the_larger() {
    let lanes = |from: &[u8], to: &[u8]| {
        all_ends(
            &Scout::on_rails(4)
                .search(wish(from, to), false, |_| Cable::Works)
                .0,
        )
    };
    assert_eq!(lanes(&[0, 1], &[0, 1]), [(0, 0), (1, 1)]);
    assert_eq!(lanes(&[0, 1], &[2, 3]), [(0, 2), (1, 3)]);
    assert_eq!(lanes(&[0, 1], &[1]), [(1, 1), (0, 1)]);
    assert_eq!(lanes(&[0], &[0, 1, 2]), [(0, 0), (0, 1), (0, 2)]);
}

#[test]
fn a_device_of_four_spreads_evenly_over_one_of_two() {
    let (lanes, _) =
        Scout::on_rails(4).search(wish(&[0, 1, 2, 3], &[0, 1]), false, |_| Cable::Works);
    let to_first = lanes.iter().filter(|lane| lane.to.nic == Some(0)).count();
    assert_eq!((lanes.len(), to_first), (4, 2), "{:?}", all_ends(&lanes));
}

#[test]
fn a_fused_device_finds_crossed_cables_and_does_without_a_dead_member() {
    let lanes = |cables| {
        all_ends(
            &Scout::on_rails(3)
                .search(wish(&[0, 1], &[0, 1]), false, only(cables))
                .0,
        )
    };
    assert_eq!(lanes(&[(0, 1), (1, 0)]), [(0, 1), (1, 0)]);
    assert_eq!(lanes(&[(1, 1), (2, 2), (3, 3)]), [(1, 1)]);
}

#[test]
fn no_link_has_more_lanes_than_a_grant_has_keys() {
    let all: Vec<_> = (0..12).collect();
    let (lanes, _) = Scout::on_rails(12).search(wish(&all, &all), false, |_| Cable::Works);
    assert_eq!(lanes.len(), LANES);
}

#[test]
fn a_route_whose_address_goes_is_evicted_and_is_tried_when_it_returns() {
    let (mut scout, wish) = (Scout::on_rails(1), wish(&[0], &[0]));
    let own = scout.search(wish, false, |_| Cable::Works).0;
    let mut bereft = railed(2, 1);
    bereft.nics[0].addresses = Ok(Vec::new());
    scout.survey(&railed(1, 1), &bereft);
    assert_eq!(scout.atlas.entry(&own[0]).unwrap().record.evictions, 1);
    let fallback = scout.search(wish, true, |_| Cable::Works).0;
    assert_eq!(all_ends(&fallback), [(1, 1)]);
    scout.survey(&railed(1, 1), &railed(2, 1));
    assert_eq!(scout.search(wish, false, |_| Cable::Works).0, own);
    assert!(scout.atlas.has_better(&wish, &fallback, scout.now));
}
