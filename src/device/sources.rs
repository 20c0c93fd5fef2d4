//! The local addresses from which a TCP connection can reach a destination.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use super::{Interface, Network};
use crate::protocol::info::is_link_local;
use crate::protocol::route::{Binding, Source};
use crate::sys::routing::{self, Routes};

/// The cache is cleared at this many destinations, which is 1,024 hosts with 8 NICs each.
pub(super) const MAX_CACHED: usize = 8192;

/// Each source, with its interface unless the socket needs no binding.
type Sources = Arc<[(Source, Option<Interface>)]>;

/// The kernel's answers since the last change of an interface or a route. The ranks of a host all
/// have the same addresses, and every reconnection asks again.
pub(super) type SourceCache = HashMap<IpAddr, Sources>;

impl Network {
    /// Returns the kernel's own choice of source, if it has a route, and then each address whose
    /// interface can carry the connection both ways. Fails if the kernel could not be asked.
    pub fn sources(&self, to: IpAddr) -> io::Result<Sources> {
        // The lock is held throughout, so that an old answer cannot be stored after a change.
        let mut cache = self.source_cache.lock();
        if let Some(sources) = cache.get(&to) {
            return Ok(sources.clone());
        }
        let sources = Sources::from(self.look_up_sources(to)?);
        if cache.len() >= MAX_CACHED {
            cache.clear();
        }
        if self.has_netlink_events() {
            cache.insert(to, sources.clone());
        }
        Ok(sources)
    }

    fn look_up_sources(&self, to: IpAddr) -> io::Result<Vec<(Source, Option<Interface>)>> {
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
            // Another interface would reach an address of this host through the switch.
            if own.iter().any(|it| it.address() == to) {
                own.retain(|it| it.address() == to);
            }
            return Ok(Vec::from_iter(
                own.into_iter().map(|it| bound(it, Binding::Device)),
            ));
        }
        let routes = Routes::open()?;
        let default = match routes.preferred_source(to) {
            // A sandbox may forbid netlink.
            None => routing::source_for(to)?,
            source => source,
        };
        let binding = Binding::None;
        let mut sources = Vec::from_iter(default.map(|ip| (Source { ip, binding }, None)));
        own.retain(|it| Some(it.address()) != default);
        // An address of this host needs no other source.
        if default == Some(to) {
            return Ok(sources);
        }
        for interface in own {
            if let Some(binding) = binding_for(&interface, to, &routes) {
                sources.push(bound(interface, binding));
            }
        }
        Ok(sources)
    }
}

/// The binding that makes a socket's packets leave by `interface`, if a safe one exists.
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
    if interface.subnet.contains(to) {
        return Some(Binding::Device);
    }
    // Another NIC reaches the peer directly. This one's gateway is most likely the management
    // network's router, which must not get the rail's traffic.
    if hop.is_some_and(|hop| hop.gateway.is_none()) {
        return None;
    }
    // With no route through a given interface, IPv4 assumes that the destination is on its link.
    let hop = routes.next_hop(from, to, Some(interface.index))?;
    (hop.gateway.is_some() && hop.interface == interface.index).then_some(Binding::Device)
}
