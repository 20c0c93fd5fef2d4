//! RoCE ports in one subnet under a strict `rp_filter`, where probing the second poisons ARP caches.

use super::{Cable, Scout, all_ends, ends, ms, only, wish};
use crate::protocol::card::{Card, Egress, Fabric, SharedSubnet};
use crate::protocol::tests::hosts::{card, nic};

fn host(number: u8) -> Card {
    let mut ports = [0, 100].map(|offset| {
        let address = format!("10.0.0.{}", offset + number);
        nic(Fabric::RoCE, &[&address])
    });
    ports[1].addresses.as_mut().unwrap()[0].shared = Some(SharedSubnet {
        egress: Egress::OtherOnly,
        has_arp_flux: true,
    });
    card(ports)
}

#[test]
fn the_second_port_is_not_probed_while_the_first_works() {
    let (mut scout, wish) = (Scout::new(&host(1), &host(2)), wish(&[1], &[1]));
    let (lanes, _) = scout.search(wish, false, |_| Cable::Works);
    assert_eq!(all_ends(&lanes), [(0, 0)]);
    assert_eq!(all_ends(&scout.checked), [(0, 0)]);
    let upkeep = scout.atlas.upkeep([&wish], true, |_| false, scout.now);
    assert!(upkeep.checks.iter().all(|(_, it)| ends(it) == (0, 0)));
}

#[test]
fn the_second_port_serves_once_the_first_has_failed() {
    let (mut scout, wish) = (Scout::new(&host(1), &host(2)), wish(&[0], &[0]));
    scout.search(wish, true, only(&[(0, 1)]));
    assert_eq!(all_ends(&scout.checked), [(0, 0)]);
    scout.wait(ms(1500));
    let (lanes, _) = scout.search(wish, true, only(&[(0, 1)]));
    assert_eq!(all_ends(&lanes), [(0, 1)]);
}

#[test]
fn ports_of_one_host_need_no_arp() {
    let mut scout = Scout::new(&host(1), &host(1));
    let (lanes, _) = scout.search(wish(&[1], &[1]), false, |_| Cable::Works);
    assert_eq!(all_ends(&lanes), [(1, 1)]);
}
