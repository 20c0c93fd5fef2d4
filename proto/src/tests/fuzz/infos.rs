//! Fuzzes a peer's `PeerInfo`, and the routes that are derived from it.

use std::time::Duration;

use super::{about, fuzz, over_the_wire};
use crate::RAILS;
use crate::error::Error;
use crate::info::{Address, Egress, Fabric, MAX_ADDRESSES, MAX_NICS, Nic, PeerInfo, SharedSubnet};
use crate::route::{self, Binding, NicSet, Route, Source};
use crate::route_table::{Plan, Preference, RouteConstraints, RouteQuery, RouteTable};
use crate::tests::hosts::{info, ip, nic, railed};
use crate::tests::random::Random;

#[test]
fn any_info_that_passes_its_check_can_be_routed() {
    let mut ours = railed(1, 2);
    ours.nics.push(nic(Fabric::InfiniBand, &["fe80::1"]));
    fuzz(|random, verdicts| {
        let (mut route_table, mut now) = (RouteTable::default(), crate::tests::origin());
        for _ in 0..2 {
            let sent = over_the_wire(strange_info(random), random);
            let Some(theirs) = verdicts.count(sent.checked()) else {
                return;
            };
            assert!(theirs.nics.len() <= MAX_NICS);
            for nic in &theirs.nics {
                assert!(nic.addresses().len() <= MAX_ADDRESSES);
            }
            let fallback_limit = theirs.fallback_limit.unwrap_or_default();
            assert!(now.checked_add(fallback_limit).is_some());
            let source = Source {
                ip: ip(random.pick(&["192.168.0.1", "::1"])),
                binding: random.pick(&[Binding::None, Binding::Address, Binding::Device]),
            };
            let candidates = route::candidates(&ours, &theirs, |_| vec![source]);
            let trouble = theirs.subnet_trouble(&ours, false).unwrap_or_default();
            assert!(!trouble.contains(char::is_control));
            let absence =
                |route: &Route| Error::path(route.absence(&ours, &theirs).unwrap_or_default());
            route_table.update(candidates.clone(), absence, now);

            // The peer also names its device's NICs, which need not be in its `PeerInfo`.
            let to = postcard::to_stdvec(&about(3, random)).unwrap();
            let constraints = RouteConstraints {
                from: (0..random.within(1..=3) as u8).collect(),
                to: postcard::from_bytes::<NicSet>(&to).unwrap(),
                standbys: Default::default(),
                avoided: Default::default(),
                is_pinned: false,
                takes_rdma: true,
                takes_tcp: random.one_in(2),
                class: 0,
                shared_memory: Preference::First,
            };
            let query = RouteQuery {
                constraints,
                began: now,
                fresh_after: now,
                patience: Duration::from_millis(700),
                urgent: random.one_in(2),
                fallback_delay: Duration::from_secs(5),
                waits_out_pauses: random.one_in(2),
                stalled_since: None,
                excluded: Vec::new(),
            };
            for _ in 0..3 {
                let (routes, is_ready) = match route_table.plan(&query, now) {
                    Plan::Ready(rails) => (rails.iter().map(|rail| rail.route).collect(), true),
                    Plan::Wait { probe, .. } => (probe, false),
                };
                assert!(!is_ready || (1..=RAILS).contains(&routes.len()));
                if let Some(bypassed) =
                    route_table.bypassed(&constraints, &routes, (&ours, &theirs))
                {
                    let cause = bypassed.cause(|route| route.describe(&ours, &theirs), now);
                    assert!(!cause.contains(char::is_control));
                }
                for route in &routes {
                    assert!(candidates.iter().any(|candidate| candidate.route == *route));
                    let record = &mut route_table.entry_mut(route).unwrap().record;
                    if random.one_in(2) {
                        record.succeed(now);
                    } else {
                        record.fail(Error::path("no answer"), now);
                    }
                }
                now += Duration::from_millis(random.pick(&[0, 20, 100_000]));
            }
            let maintenance = route_table.maintenance([&constraints], Some(now), |_| false, now);
            for route in &maintenance.kept {
                assert!(route.absence(&ours, &theirs).is_none());
            }
            let lines =
                route_table.explain(&constraints, |route| route.describe(&ours, &theirs), now);
            assert!(lines.len() <= 41 && !lines.concat().contains(char::is_control));
        }
    });
}

#[test]
fn a_peer_whose_addresses_keep_changing_costs_bounded_memory() {
    let (ours, now) = (railed(1, 1), crate::tests::origin());
    let (mut route_table, mut routes) = (RouteTable::default(), Vec::new());
    for number in 0..1000 {
        let theirs = info([nic(
            Fabric::RoCE,
            &[&format!("10.1.{}.{}", number / 250, number % 250)],
        )]);
        let candidates = route::candidates(&ours, &theirs, |_| Vec::new());
        routes.push(candidates[0].route);
        route_table.update(candidates, |_| Error::path("it is gone"), now);
    }
    routes.retain(|route| route_table.entry(route).is_some());
    assert!(routes.len() < 300, "{}", routes.len());
}

fn strange_info(random: &mut Random) -> PeerInfo {
    let count = if random.one_in(100) {
        random.within(MAX_NICS..=MAX_NICS + 1)
    } else {
        random.below(5)
    };
    PeerInfo {
        host: text(random),
        fallback_limit: Some(Duration::from_secs(about(60, random))),
        ..info((0..count).map(|_| strange_nic(random)).collect::<Vec<_>>())
    }
}

fn strange_nic(random: &mut Random) -> Nic {
    const IPS: [&str; 9] = [
        "10.0.0.2",
        "10.0.1.2",
        "192.168.0.1",
        "192.168.0.2",
        "0.0.0.0",
        "::",
        "fe80::2",
        "ff02::1",
        "::ffff:10.0.0.2",
    ];
    let count = if random.one_in(20) {
        random.within(MAX_ADDRESSES..=MAX_ADDRESSES + 1)
    } else {
        random.below(3)
    };
    let addresses = (0..count).map(|_| Address {
        ip: ip(random.pick(&IPS)),
        roce_v1: random.one_in(4),
        penalty: random.pick(&[0, 1, 255]),
        prefix: random.pick(&[0, 24, 129, 255]),
        port: random.pick(&[0, 7000, 7000]),
        device_port: random.pick(&[0, 7001]),
        shared: random.one_in(2).then(|| SharedSubnet {
            egress: random.pick(&[Egress::Own, Egress::OtherUnlessBound, Egress::OtherOnly]),
            has_arp_flux: random.one_in(2),
        }),
    });
    let addresses = addresses.collect();
    Nic {
        megabits: None,
        out_of_order: false,
        is_drained: random.one_in(16),
        name: text(random),
        fabric: random.pick(&[Fabric::InfiniBand, Fabric::RoCE, Fabric::Ip]),
        addresses: if random.one_in(8) {
            Err((&Error::path(text(random))).into())
        } else {
            Ok(addresses)
        },
    }
}

fn text(random: &mut Random) -> String {
    random
        .pick(&["mlx5_0", "", "a\nb\x1b[2J", "µ"])
        .repeat(random.pick(&[1, 1, 1, 40]))
}
