//! The addresses, and the interface, with which a socket to a peer is opened.

use std::cmp::Reverse;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Base, Peer};
use crate::device::Interface;
use crate::error::{Error, Result};
use crate::protocol::card::{Fabric, is_link_local};
use crate::protocol::route::{Binding, Candidate, Route, nearness};
use crate::sys::socket::Way;

/// The ways to one address that are tried at once. Every pair of two hosts' NICs would be a storm.
const MAX_WAYS: usize = 3;

impl Base {
    /// The ways to an address: the kernel's own, the one from our nearest other address, and one of
    /// the rest in turn. A link-local address may lie behind any interface, so all are tried.
    pub(super) fn ways_to(&self, to: SocketAddr) -> Vec<Way> {
        static TURN: AtomicUsize = AtomicUsize::new(0);
        let mut sources = self.network.sources(to.ip()).unwrap_or_default();
        sources.sort_by_key(|(source, _)| {
            let nearness = nearness(Fabric::Ip, source.ip, to.ip());
            (source.binding != Binding::None, Reverse(nearness))
        });
        if sources.len() > MAX_WAYS && !is_link_local(to.ip()) {
            let rest = &mut sources[MAX_WAYS - 1..];
            rest.swap(0, TURN.fetch_add(1, Ordering::Relaxed) % rest.len());
            sources.truncate(MAX_WAYS);
        }
        if sources.is_empty() {
            // The attempt fails with the kernel's reason.
            return vec![way(to, None, Binding::None, true)];
        }
        let ways = sources.iter();
        ways.map(|(source, interface)| way(to, interface.as_ref(), source.binding, true))
            .collect()
    }
}

impl Peer {
    pub(super) fn way_of(&self, candidate: &Candidate) -> Result<Way> {
        let (Route { from, to, .. }, cards) = (candidate.route, self.relation.cards());
        let lost = || Error::path("an address of the route is gone");
        let (ours, theirs) = cards.ok_or_else(lost)?;
        if candidate.route.fabric == Fabric::Local {
            return self.relation.base.local_way(self.process).ok_or_else(lost);
        }
        let mut addresses = theirs.places(Fabric::Ip).map(|(_, address)| address);
        let address = addresses.find(|it| it.ip == to.ip && it.port != 0);
        let address = address.ok_or_else(lost)?;
        let port = if address.device_port != 0 && to.nic.is_some() && from.ip != to.ip {
            address.device_port
        } else {
            address.port
        };
        let door = SocketAddr::new(to.ip, port);
        if candidate.binding == Binding::None {
            return Ok(way(door, None, Binding::None, false));
        }
        let name = from.nic.and_then(|nic| ours.nic(nic)).map(|nic| &nic.name);
        let mut addresses = self.relation.base.network.addresses().into_iter();
        let interface = addresses.find(|it| Some(&it.name) == name && it.address() == from.ip);
        let interface = interface.ok_or_else(lost)?;
        Ok(way(door, Some(&interface), candidate.binding, false))
    }
}

fn way(to: SocketAddr, from: Option<&Interface>, binding: Binding, small_packets: bool) -> Way {
    // The scope of a link-local address binds the socket to its device already.
    let device = from.filter(|_| binding == Binding::Device && !is_link_local(to.ip()));
    Way::Tcp {
        to: from.map_or(to, |it| it.scoped(to)),
        from: from.map(|it| it.scoped(SocketAddr::new(it.address(), 0))),
        device: device.map(|it| it.device().to_owned()),
        small_packets,
    }
}
