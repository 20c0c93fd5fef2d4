//! The pairs of addresses that successive attempts to reach a peer try.

use std::collections::HashSet;

use crate::route::rotation::{ListenAddr, Pair, choose};
use crate::route::{Binding, Source};
use crate::tests::hosts::ip;

const NICS: usize = 8;

fn listen_addr(address: String, source: impl Fn(usize) -> (String, Binding)) -> ListenAddr {
    let sources = (0..NICS).map(source).map(|(text, binding)| Source {
        ip: ip(&text),
        binding,
    });
    (ip(&address), sources.collect())
}

fn link_local(nic: usize) -> ListenAddr {
    listen_addr(format!("fe80::2:{nic}"), |own| {
        (format!("fe80::1:{own}"), Binding::Device)
    })
}

/// Every NIC but the first has a second listener.
fn one_subnet() -> Vec<ListenAddr> {
    let ipv4 = |nic: usize| {
        listen_addr(format!("10.0.0.{}", 100 + nic), |own| match own {
            0 => ("10.0.0.1".into(), Binding::None),
            _ => (format!("10.0.0.{}", 1 + own), Binding::Device),
        })
    };
    let listen_addrs_of = |nic| {
        let mut listen_addrs = vec![ipv4(nic); 1 + usize::from(nic > 0)];
        listen_addrs.push(link_local(nic));
        listen_addrs
    };
    (0..NICS).flat_map(listen_addrs_of).collect()
}

fn addresses(listen_addrs: &[ListenAddr], pair: &Pair) -> String {
    let (to, sources) = &listen_addrs[pair.listen_addr];
    format!("{} {to}", sources[pair.source].ip)
}

#[test]
fn an_attempt_takes_two_pairs_for_each_nic_and_all_pairs_get_a_turn() {
    let (listen_addrs, mut tried) = (one_subnet(), HashSet::new());
    for attempt in 0..48 {
        let [chosen, left_out] = choose(&listen_addrs, attempt);
        assert_eq!(chosen.len(), 2 * NICS);
        assert_eq!(chosen.len() + left_out.len(), listen_addrs.len() * NICS);
        for (nic, pair) in chosen[..NICS].iter().enumerate() {
            let kernels = format!("10.0.0.1 10.0.0.{}", 100 + nic);
            assert_eq!(addresses(&listen_addrs, pair), kernels);
        }
        tried.extend(chosen);
    }
    assert_eq!(tried.len(), listen_addrs.len() * NICS);
}

#[test]
fn the_first_attempt_pairs_link_local_addresses_by_position() {
    for listen_addrs in [one_subnet(), (0..NICS).map(link_local).collect()] {
        let [chosen, _] = choose(&listen_addrs, 0);
        let chosen: Vec<_> = chosen
            .iter()
            .map(|it| addresses(&listen_addrs, it))
            .collect();
        for nic in 0..NICS {
            assert!(chosen.contains(&format!("fe80::1:{nic} fe80::2:{nic}")));
        }
    }
}

#[test]
fn every_second_attempt_tries_each_routed_rail() {
    let rail = |nic| {
        listen_addr(format!("10.{nic}.0.2"), |own| match own {
            0 => ("10.0.0.1".into(), Binding::None),
            _ => (format!("10.{own}.0.1"), Binding::Address),
        })
    };
    let listen_addrs: Vec<_> = (0..NICS).map(rail).collect();
    for attempt in [0, 2, 4] {
        let [chosen, _] = choose(&listen_addrs, attempt);
        assert!((0..NICS).all(|listen_addr| chosen.contains(&Pair {
            listen_addr,
            source: listen_addr
        })));
    }
}
