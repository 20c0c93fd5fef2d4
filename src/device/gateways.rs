//! Whether the kernel has a route from a RoCE port to an address, and who forwards on it.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::IpAddr;

use super::Network;
use super::sources::MAX_CACHED;
use crate::protocol::info::{Fabric, PeerInfo};
use crate::protocol::route::reach::Reach;
use crate::sys::routing::Routes;

#[derive(Default)]
pub(super) struct Gateways {
    /// The kernel's answers since the last change of an interface or a route.
    pub cache: HashMap<(IpAddr, IpAddr), Way>,
    /// Every gateway that an answer has named.
    named: HashSet<IpAddr>,
    /// The addresses of the peers' RoCE ports.
    peers: HashSet<IpAddr>,
}

#[derive(Clone, Copy)]
pub(super) enum Way {
    /// The destination is on the port's link, or the kernel does not tell.
    Direct,
    Through(IpAddr),
    None,
}

impl Network {
    /// Fails if the kernel could not be asked.
    pub fn roce_reach(&self, from: IpAddr, to: IpAddr) -> io::Result<Reach> {
        // The lock is held throughout, so that an old answer cannot be stored after a change.
        let gateways = &mut *self.gateways.lock();
        let way = match gateways.cache.get(&(from, to)) {
            Some(&way) => way,
            None => self.look_up_way(from, to)?,
        };
        if gateways.cache.len() >= MAX_CACHED {
            gateways.cache.clear();
        }
        if self.has_netlink_events() {
            gateways.cache.insert((from, to), way);
        }
        if let Way::Through(gateway) = way {
            gateways.named.insert(gateway);
        }
        Ok(match way {
            Way::Through(gateway) if gateways.peers.contains(&gateway) => Reach::Forwarded,
            Way::Direct | Way::Through(_) => Reach::Expected,
            Way::None => Reach::Doubtful,
        })
    }

    /// Only a peer's addresses can tell a host that forwards from a router.
    pub fn note_peer(&self, peer: &PeerInfo) {
        let gateways = &mut *self.gateways.lock();
        for (end, _) in peer.route_ends(Fabric::RoCE) {
            // A job with more addresses than that has switches.
            let is_new = gateways.peers.len() < MAX_CACHED && gateways.peers.insert(end.ip);
            if is_new && gateways.named.contains(&end.ip) {
                self.rerouted.notify(usize::MAX);
            }
        }
    }

    /// The kernel routes a queue pair's packets as those of a socket that is bound to its port.
    fn look_up_way(&self, from: IpAddr, to: IpAddr) -> io::Result<Way> {
        let (routes, Some(interface)) = (Routes::open()?, self.interface_with(from)) else {
            return Ok(Way::Direct);
        };
        let hop = routes.next_hop(from, to, Some(interface));
        Ok(match hop.and_then(|hop| hop.gateway) {
            Some(gateway) if gateway == to => Way::Direct,
            Some(gateway) => Way::Through(gateway),
            // With no route through a given interface, IPv4 assumes that the destination is on its
            // link. So only a lookup without the interface shows that it is.
            None if hop.is_some() && routes.next_hop(from, to, None) == hop => Way::Direct,
            // A sandbox may forbid netlink.
            None if routes.preferred_source(from).is_none() => Way::Direct,
            None => Way::None,
        })
    }
}
