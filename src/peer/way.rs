//! The addresses, and the interface, with which a socket to a peer is opened.

use std::net::SocketAddr;

use super::{Base, Peer};
use crate::error::{Error, Result};
use crate::protocol::card::{Fabric, is_link_local};
use crate::protocol::route::{Candidate, Route};
use crate::sys::socket::Way;

impl Base {
    /// The ways to an address. A link-local one may lie behind any interface.
    pub(super) fn ways_to(&self, to: SocketAddr) -> Vec<Way> {
        let way = |to| Way::Tcp {
            to,
            from: None,
            small_packets: true,
        };
        match is_link_local(to.ip()) {
            true => (self.network.chosen.iter().map(|it| way(it.scoped(to)))).collect(),
            false => vec![way(to)],
        }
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
        let door = theirs
            .doors()
            .find(|door| door.ip() == to.ip)
            .ok_or_else(lost)?;
        let name = from.nic.and_then(|nic| ours.nic(nic)).map(|nic| &nic.name);
        let interfaces = self.relation.base.network.interfaces();
        let mut addresses = interfaces.iter().flat_map(|(_, addresses)| addresses);
        let interface = addresses.find(|it| Some(&it.name) == name && it.address() == from.ip);
        let interface = match candidate.bound {
            true => Some(interface.ok_or_else(lost)?),
            false => None,
        };
        Ok(Way::Tcp {
            to: interface.map_or(door, |it| it.scoped(door)),
            from: interface.map(|it| (it.name.clone(), it.scoped(SocketAddr::new(from.ip, 0)))),
            small_packets: false,
        })
    }
}
