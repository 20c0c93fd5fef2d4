//! The addresses, and the interface, with which a socket to a peer is opened.

use std::net::SocketAddr;

use super::{Context, Peer};
use crate::device::Interface;
use crate::error::{Error, Result};
use crate::protocol::info::{Fabric, is_link_local};
use crate::protocol::route::{Binding, Candidate, Route, rotation};
use crate::sys::socket::ConnectTarget;

impl Context {
    /// The targets that attempt number `attempt` at a peer tries, and those that it leaves out.
    pub(super) fn targets_to(
        &self,
        addrs: &[SocketAddr],
        attempt: usize,
    ) -> [Vec<ConnectTarget>; 2] {
        let look_up = |addr: &SocketAddr| self.network.sources(addr.ip()).unwrap_or_default();
        let found: Vec<_> = addrs.iter().map(look_up).collect();
        let listeners: Vec<_> = (addrs.iter().zip(&found))
            .map(|(addr, sources)| (addr.ip(), sources.iter().map(|it| it.0).collect()))
            .collect();
        let target_of = |pair: rotation::Pair| {
            let to = addrs[pair.listen_addr];
            match found[pair.listen_addr].get(pair.source) {
                Some((source, from)) => tcp(to, from.as_ref(), source.binding, true),
                // With no source, the attempt fails with the kernel's reason.
                None => tcp(to, None, Binding::None, true),
            }
        };
        rotation::choose(&listeners, attempt)
            .map(|pairs| pairs.into_iter().map(target_of).collect())
    }
}

impl Peer {
    pub(super) fn target_of(&self, candidate: &Candidate) -> Result<ConnectTarget> {
        let (Route { from, to, .. }, infos) = (candidate.route, self.session.infos());
        let context = &self.session.context;
        let lost = || Error::path("an address of the route is gone");
        let (ours, theirs) = infos.ok_or_else(lost)?;
        if candidate.route.fabric == Fabric::Local {
            return context.local_target(self.process).ok_or_else(lost);
        }
        let mut addresses = theirs.route_ends(Fabric::Ip).map(|(_, address)| address);
        let address = addresses.find(|it| it.ip == to.ip && it.port != 0);
        let address = address.ok_or_else(lost)?;
        let port = if address.is_device_bound(from.ip, to) {
            address.device_port
        } else {
            address.port
        };
        let listen_addr = SocketAddr::new(to.ip, port);
        if candidate.binding == Binding::None {
            return Ok(tcp(listen_addr, None, Binding::None, false));
        }
        let name = from.nic.and_then(|nic| ours.nic(nic)).map(|nic| &nic.name);
        let mut addresses = context.network.addresses().into_iter();
        let interface = addresses.find(|it| Some(&it.name) == name && it.address() == from.ip);
        let interface = interface.ok_or_else(lost)?;
        Ok(tcp(listen_addr, Some(&interface), candidate.binding, false))
    }
}

fn tcp(
    to: SocketAddr,
    from: Option<&Interface>,
    binding: Binding,
    small_packets: bool,
) -> ConnectTarget {
    // The scope of a link-local address binds the socket to its device already.
    let device = from.filter(|_| binding == Binding::Device && !is_link_local(to.ip()));
    ConnectTarget::Tcp {
        to: from.map_or(to, |it| it.scoped(to)),
        from: from.map(|it| it.scoped(SocketAddr::new(it.address(), 0))),
        device: device.map(|it| it.device().to_owned()),
        small_packets,
    }
}
