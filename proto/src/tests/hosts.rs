//! Made-up peer infos.

use std::net::IpAddr;

use crate::config::Transports;
use crate::info::{Address, Fabric, Nic, PeerInfo};
use crate::route::{Binding, Source};

pub fn info(nics: impl IntoIterator<Item = Nic>) -> PeerInfo {
    PeerInfo {
        host: "host".into(),
        process: [1; 8],
        pid: 1,
        rank: None,
        machine: "machine".into(),
        allowed: Transports::ALL,
        bulk_streams: 2,
        queue_pairs: 1,
        fallback_limit: None,
        tuning: Default::default(),
        nics: nics.into_iter().collect(),
    }
}

/// Each address is in a /24, and is less preferred than the one before.
pub fn nic(fabric: Fabric, addresses: &[&str]) -> Nic {
    let addresses = (0..).zip(addresses).map(|(penalty, text)| Address {
        penalty,
        prefix: 24,
        port: 7000,
        ..Address::new(ip(text))
    });
    Nic {
        megabits: None,
        out_of_order: false,
        is_drained: false,
        name: "nic".into(),
        fabric,
        addresses: Ok(addresses.collect()),
    }
}

/// RoCE ports with a subnet for each rail, and then an Ethernet interface.
pub fn railed(host: u8, ports: u8) -> PeerInfo {
    let port = |rail| nic(Fabric::RoCE, &[&format!("10.0.{rail}.{host}")]);
    let ethernet = nic(Fabric::Ip, &[&format!("192.168.0.{host}")]);
    info((0..ports).map(port).chain([ethernet]))
}

/// A kernel that reaches every destination from that one address.
pub fn always_from(text: &str) -> impl Fn(IpAddr) -> Vec<Source> + use<> {
    let (ip, binding) = (ip(text), Binding::None);
    move |_| vec![Source { ip, binding }]
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}
