//! The local addresses from which a TCP connection can reach a destination.

use std::io;
use std::net::IpAddr;

use super::{Interface, Network};
use crate::protocol::card::is_link_local;
use crate::protocol::route::{Binding, Source};
use crate::sys::routing::{self, Routes};

impl Network {
    /// The kernel's own choice, if it has a route, and then each address whose interface can carry
    /// the connection both ways. It fails if the kernel could not be asked.
    pub fn sources(&self, to: IpAddr) -> io::Result<Vec<(Source, Option<Interface>)>> {
        let mut own = self.addresses();
        own.retain(|it| {
            let ip = it.address();
            !ip.is_loopback()
                && ip.is_ipv4() == to.is_ipv4()
                && is_link_local(ip) == is_link_local(to)
        });
        let bound = |interface: Interface, binding| {
            let ip = interface.address();
            (Source { ip, binding }, Some(interface))
        };
        if is_link_local(to) {
            // Another interface would reach an address of this very host through the switch.
            if own.iter().any(|it| it.address() == to) {
                own.retain(|it| it.address() == to);
            }
            return Ok(Vec::from_iter(
                own.into_iter().map(|it| bound(it, Binding::Device)),
            ));
        }
        let default = routing::source_for(to)?;
        let binding = Binding::None;
        let mut sources = Vec::from_iter(default.map(|ip| (Source { ip, binding }, None)));
        own.retain(|it| Some(it.address()) != default);
        // An address of this very host is reached in one way only.
        if own.is_empty() || default == Some(to) {
            return Ok(sources);
        }
        let routes = Routes::open()?;
        for interface in own {
            if let Some(binding) = binding_for(&interface, to, &routes) {
                sources.push(bound(interface, binding));
            }
        }
        Ok(sources)
    }
}

/// What makes a socket's packets leave by `interface`, if anything safely can.
fn binding_for(interface: &Interface, to: IpAddr, routes: &Routes) -> Option<Binding> {
    let from = interface.address();
    let hop = routes.next_hop(from, to, None);
    if hop.is_some_and(|hop| hop.interface == interface.index) {
        return Some(Binding::Address);
    }
    // The kernel would drop the replies. Worse, our ARP request would teach the neighbours to
    // send everything for this address to an interface that drops it.
    if interface.has_strict_rp_filter {
        return None;
    }
    // With no route through a given interface, IPv4 assumes that the destination is on its link.
    let has_gateway = || {
        let hop = routes.next_hop(from, to, Some(interface.index));
        hop.is_some_and(|hop| hop.is_gateway && hop.interface == interface.index)
    };
    (interface.subnet.contains(to) || has_gateway()).then_some(Binding::Device)
}
