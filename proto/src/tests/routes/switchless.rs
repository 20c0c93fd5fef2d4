//! Hosts that are cabled to each other, so that no network joins most pairs of their NICs.

use std::time::Duration;

use super::{Cable, Prober, all_ends, constraints, ms, only};
use crate::error::Error;
use crate::info::Fabric::{Ip, RoCE};
use crate::info::PeerInfo;
use crate::route::reach::{Reach, judge};
use crate::route::{Route, candidates};
use crate::route_table::{FALLBACK_DELAY, RouteConstraints};
use crate::tests::hosts::{always_from, info, nic, railed};

const LAN: (u8, u8) = (2, 2);

/// One of a ring of four. Its second port leads to the next host's first.
fn host(number: u8) -> PeerInfo {
    let port = |cable: u8| {
        let gids = [
            format!("10.0.{cable}.{number}"),
            format!("fe80::{cable}:{number}"),
        ];
        nic(RoCE, &[&gids[0], &gids[1]])
    };
    let lan = nic(Ip, &[&format!("192.168.0.{number}")]);
    info([port((number + 3) % 4), port(number % 4), lan])
}

/// `kernel` is the answer for every pair of RoCE addresses.
fn prober(sender: &PeerInfo, receiver: &PeerInfo, kernel: Reach) -> Prober {
    let mut found = candidates(sender, receiver, always_from("192.168.0.1"));
    judge(&mut found, (sender, receiver), |_, _| kernel);
    let mut prober = Prober::new(&info([]), &info([]));
    (prober.route_table).update(found, |_| Error::path("it is gone"), prober.now);
    prober
}

#[test]
fn set_up_hardly_waits_for_cables_that_are_not_there() {
    let devices: [&[u8]; 3] = [&[0], &[1], &[0, 1]];
    for (peer, expected) in [(2, (1, 0)), (3, LAN), (4, (0, 1))] {
        for (from, to) in devices.iter().flat_map(|from| devices.map(|to| (from, to))) {
            let mut prober = prober(&host(1), &host(peer), Reach::Doubtful);
            let (rails, time) = prober.search(constraints(from, to), false, only(&[expected, LAN]));
            assert_eq!(all_ends(&rails), [expected]);
            assert!(time < ms(200), "{time:?} from {from:?} to {to:?} of {peer}");
            assert_eq!(prober.route_table.lacks_an_rdma_network(), expected == LAN);
        }
    }
}

#[test]
fn a_routed_fabric_that_is_silent_is_still_waited_for() {
    let mut prober = prober(&host(1), &host(3), Reach::Expected);
    let (_, time) = prober.search(constraints(&[0], &[0]), false, only(&[LAN]));
    assert!(time >= FALLBACK_DELAY, "{time:?}");
    assert!(!prober.route_table.lacks_an_rdma_network());
}

#[test]
fn rails_that_both_hosts_are_on_are_not_judged() {
    let prober = prober(&railed(1, 4), &railed(2, 4), Reach::Doubtful);
    assert!(
        prober
            .route_table
            .entries()
            .iter()
            .all(|it| it.is_expected())
    );
}

#[test]
fn ports_in_different_subnets_of_one_segment_are_used() {
    let mut prober = prober(&host(1), &host(3), Reach::Doubtful);
    assert_eq!(all_ends(&prober.healthy_rails(&[0], &[1])), [(0, 1)]);
    assert!(!prober.route_table.lacks_an_rdma_network());
}

#[test]
fn forwarded_roce_serves_only_a_link_that_cannot_use_tcp() {
    let mut prober = prober(&host(1), &host(3), Reach::Forwarded);
    let usual = constraints(&[0], &[0]);
    let without_tcp = RouteConstraints {
        takes_tcp: false,
        ..usual
    };
    let (forwarded, _) = prober.search(without_tcp, false, |_| Cable::Works);
    assert_eq!(all_ends(&forwarded), [(0, 0)]);
    let (tcp, _) = prober.search(usual, false, |_| Cable::Works);
    assert_eq!(all_ends(&tcp), [LAN]);
    let has_better = |routes: &[Route]| prober.route_table.has_better(&usual, routes, prober.now);
    assert!(has_better(&forwarded) && !has_better(&tcp));
}

#[test]
fn cables_that_are_not_there_are_probed_once_a_minute() {
    let mut prober = prober(&host(1), &host(3), Reach::Doubtful);
    let constraints = constraints(&[0], &[0]);
    prober.search(constraints, false, only(&[LAN]));
    let mut probes_in = |time: Duration| {
        let (end, before) = (prober.now + time, prober.checked.len());
        while prober.now < end {
            let (table, now) = (&prober.route_table, prober.now);
            let work = table.maintenance([&constraints], Some(now), |it| !it.is_rdma(), now);
            for route in work.due(now).0 {
                prober.start_probe(route, only(&[LAN])(&route));
            }
            prober.wait(ms(100));
        }
        prober.checked.len() - before
    };
    probes_in(ms(30_000));
    // Four pairs of ports have two kinds of GID each.
    let probes = probes_in(ms(120_000));
    assert!((8..=16).contains(&probes), "{probes}");
}

#[test]
fn tcp_standbys_rank_by_their_slower_end() {
    let host = |number: u8| {
        let mut host = railed(number, 1);
        host.nics.push(nic(Ip, &[&format!("10.1.{number}.1")]));
        (host.nics[1].megabits, host.nics[2].megabits) = (Some(10_000), Some(100_000));
        host
    };
    let (sender, receiver) = (host(1), host(2));
    let sources = |to| [always_from("192.168.0.1")(to), always_from("10.1.1.1")(to)].concat();
    let mut prober = Prober::new(&info([]), &info([]));
    let found = candidates(&sender, &receiver, sources);
    (prober.route_table).update(found, |_| Error::path("it is gone"), prober.now);
    let constraints = RouteConstraints {
        takes_rdma: false,
        ..constraints(&[0], &[0])
    };
    let (rails, _) = prober.search(constraints, false, |_| Cable::Works);
    assert_eq!(all_ends(&rails), [(2, 2)]);
}
