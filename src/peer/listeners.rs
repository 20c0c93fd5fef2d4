//! Where this process listens, and the peer info that says so.

use std::collections::hash_map::{Entry, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::Context;
use super::local::{self, SocketFile};
use crate::device::{Interface, NicState};
use crate::error::{Error, Fault, Result};
use crate::protocol::info::{Address, Egress, Fabric, LOCAL_ADDRESS, Nic, PeerInfo, is_link_local};
use crate::protocol::route::NicSet;
use crate::runtime::{Stream, Task};
use crate::sys::socket::Socket;

/// A listen address stays open while its address is away, so that handles stay good, up to this many.
const MAX_LISTEN_ADDRS: usize = 256;

#[derive(Default)]
pub struct Listeners {
    /// Each with its port, and the index of its interface.
    listen_addrs: HashMap<IpAddr, (u16, u32, Task<()>)>,
    /// The same for the listeners that are bound to their interface; see [`Address::device_port`].
    device_listen_addrs: HashMap<IpAddr, (u16, u32, Task<()>)>,
    local_listen_addrs: Vec<(Task<()>, Option<SocketFile>)>,
    /// `None` until the first listener or link.
    pub info: Option<Arc<PeerInfo>>,
    /// Why the last address that has no listen address has none.
    problem: Option<Error>,
    has_warned_of_ports: bool,
}

impl Listeners {
    /// Listens on every address. Returns the peer info, if it has changed.
    pub fn refresh(
        &mut self,
        context: &Context,
        bulk_streams: u8,
        accept_connections: impl Fn(Stream) -> Task<()>,
    ) -> Option<Arc<PeerInfo>> {
        let (settings, states) = (&context.settings, context.network.nics());
        let present: Vec<_> = states
            .iter()
            .flat_map(|state| match state {
                NicState::Interface(_, addresses) => &addresses[..],
                _ => &[],
            })
            .collect();
        if self.listen_addrs.len() > MAX_LISTEN_ADDRS {
            self.listen_addrs
                .retain(|ip, _| present.iter().any(|it| it.address() == *ip));
        }
        // A link-local listen address belongs to one interface, and does not come back with its successor.
        self.listen_addrs.retain(|ip, listen_addr| {
            let mut holders = present.iter().filter(|it| it.address() == *ip).peekable();
            !is_link_local(*ip)
                || holders.peek().is_none()
                || holders.any(|it| it.index == listen_addr.1)
        });
        let first = context
            .network
            .chosen
            .iter()
            .filter(|_| self.info.is_none());
        self.problem = None;
        for interface in present.iter().copied().chain(first) {
            if let Entry::Vacant(listen_addr) = self.listen_addrs.entry(interface.address()) {
                match listen(context, interface, None) {
                    Ok((port, stream)) => {
                        _ = listen_addr.insert((port, interface.index, accept_connections(stream)))
                    }
                    Err(error) => self.problem = Some(error),
                }
            }
        }
        self.warn_of_too_few_ports();
        // Within a fixed range, a second listener might take the port that another rank needs.
        if settings.ports.is_none() {
            self.refresh_device_listen_addrs(context, &present, &accept_connections);
        }
        let nics = states.into_iter().map(|state| match state {
            NicState::Port(nic) => nic,
            NicState::Interface(name, addresses) => self.nic(&name, &addresses),
            NicState::SharedMemory => self.local_nic(context, &accept_connections),
        });
        let nics = nics.collect();
        let info = PeerInfo {
            process: context.process,
            machine: self
                .info
                .as_ref()
                .map_or_else(local::machine, |info| info.machine.clone()),
            host: context.identity.host.clone(),
            pid: context.identity.pid,
            rank: context.identity.rank,
            allowed: context.allowed,
            bulk_streams,
            queue_pairs: settings.ib_queue_pairs,
            fallback_limit: settings.fallback_limit,
            nics,
        };
        (self.info.as_deref() != Some(&info)).then(|| self.info.insert(Arc::new(info)).clone())
    }

    pub fn is_complete(&self) -> bool {
        self.info.is_some() && self.problem.is_none()
    }

    /// The listen addresses for a handle: the device's own, then each interface's first, then the rest.
    pub fn listen_addrs(&self, device: NicSet) -> Result<Vec<SocketAddr>> {
        let route_ends: Vec<_> = self
            .info
            .iter()
            .flat_map(|info| info.route_ends(Fabric::Ip))
            .collect();
        // The sort is stable, so at each address the ordinary listener comes first.
        let mut listen_addrs: Vec<_> = (self.listen_addrs.iter().chain(&self.device_listen_addrs))
            .map(|(&ip, listen_addr)| SocketAddr::new(ip, listen_addr.0))
            .collect();
        listen_addrs.sort_by_key(|listen_addr| {
            match route_ends
                .iter()
                .find(|(place, _)| place.ip == listen_addr.ip())
            {
                Some((place, address)) => (
                    false,
                    !device.contains(place.nic),
                    address.penalty,
                    place.nic,
                ),
                None => (true, true, 0, None),
            }
        });
        match &self.problem {
            Some(problem) if listen_addrs.is_empty() => Err(problem.clone()),
            _ => Ok(listen_addrs),
        }
    }

    /// With no listen address at all, `listen` fails and gives the cause itself.
    fn warn_of_too_few_ports(&mut self) {
        if let Some(problem) = &self.problem
            && problem.fault() == Fault::Usage
            && !self.listen_addrs.is_empty()
            && !self.has_warned_of_ports
        {
            self.has_warned_of_ports = true;
            log::warn!("peers cannot reach this rank at all of its addresses: {problem}");
        }
    }

    /// Without such a listener the address still serves, through the NIC that the kernel prefers.
    fn refresh_device_listen_addrs(
        &mut self,
        context: &Context,
        present: &[&Interface],
        accept_connections: impl Fn(Stream) -> Task<()>,
    ) {
        let needs_one = |it: &&&Interface| {
            it.shared
                .is_some_and(|shared| shared.egress == Egress::OtherUnlessBound)
        };
        let wanted: Vec<_> = present.iter().filter(needs_one).collect();
        self.device_listen_addrs.retain(|ip, listen_addr| {
            (wanted.iter()).any(|it| (it.address(), it.index) == (*ip, listen_addr.1))
        });
        for interface in wanted {
            if let Entry::Vacant(listen_addr) = self.device_listen_addrs.entry(interface.address())
            {
                match listen(context, interface, Some(interface.device())) {
                    Ok((port, stream)) => {
                        listen_addr.insert((port, interface.index, accept_connections(stream)));
                    }
                    Err(error) => log::info!("replies cannot be kept to their interface: {error}"),
                }
            }
        }
    }

    fn local_nic(
        &mut self,
        context: &Context,
        accept_connections: impl Fn(Stream) -> Task<()>,
    ) -> Nic {
        let listen_addrs = &mut self.local_listen_addrs;
        let is_allowed = context.allowed.is_local();
        let mut addresses = Ok(Vec::from_iter(
            is_allowed.then(|| Address::new(LOCAL_ADDRESS)),
        ));
        if is_allowed && listen_addrs.is_empty() {
            match context.listen_in_namespace(context.process) {
                Ok(stream) => listen_addrs.push((accept_connections(stream), None)),
                Err(error) => {
                    addresses = Err((&error).into());
                    self.problem = Some(error);
                }
            }
            match context
                .settings
                .local_dir
                .as_ref()
                .map(|dir| context.listen_in_directory(dir, context.process))
            {
                Some(Ok((stream, file))) => {
                    listen_addrs.push((accept_connections(stream), Some(file)))
                }
                Some(Err(error)) => log::warn!("{error}"),
                None => {}
            }
        }
        Nic {
            name: "shm".into(),
            fabric: Fabric::Local,
            addresses,
        }
    }

    fn nic(&self, name: &str, addresses: &[Interface]) -> Nic {
        let address = |(position, interface): (usize, &Interface)| Address {
            ip: interface.address(),
            roce_v1: false,
            penalty: (position > 0).into(),
            prefix: interface.subnet.prefix as u8,
            port: self
                .listen_addrs
                .get(&interface.address())
                .map_or(0, |listen_addr| listen_addr.0),
            device_port: (self.device_listen_addrs.get(&interface.address()))
                .map_or(0, |listen_addr| listen_addr.0),
            shared: interface.shared,
        };
        Nic {
            name: name.to_owned(),
            fabric: Fabric::Ip,
            addresses: match addresses {
                [] => Err((&Interface::absence(name)).into()),
                _ => Ok(addresses.iter().enumerate().map(address).collect()),
            },
        }
    }
}

fn listen(context: &Context, interface: &Interface, device: Option<&str>) -> Result<(u16, Stream)> {
    let (name, ip) = (&interface.name, interface.address());
    let failed = |cause| Error::os(format_args!("listen on {name} ({ip})"), cause);
    let ports = context.settings.ports.clone().unwrap_or(0..=0);
    let (first, last) = (*ports.start(), *ports.end());
    let is_taken = |cause: &io::Error| first != 0 && cause.kind() == io::ErrorKind::AddrInUse;
    let socket = ports
        .map(|port| Socket::listen(interface.scoped(SocketAddr::new(ip, port)), device))
        .find(|bound| !bound.as_ref().is_err_and(is_taken))
        .ok_or_else(|| {
            Error::usage(format!(
                "every port of BRAID_PORTS={first}-{last} is taken on {name}; allow one for each \
                 rank on the host"
            ))
        })?
        .map_err(failed)?;
    let port = socket.local_address().map_err(failed)?.port();
    Ok((port, Stream::new(&context.runtime, socket).map_err(failed)?))
}
