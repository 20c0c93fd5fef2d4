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

/// Up to this many sockets stay open while their addresses are gone, so that handles stay valid.
const MAX_SOCKETS: usize = 256;

/// The sockets on which this process listens.
#[derive(Default)]
pub struct ListenSockets {
    tcp: HashMap<IpAddr, TcpListener>,
    /// The sockets that are bound to their interface; see [`Address::device_port`].
    device_bound: HashMap<IpAddr, TcpListener>,
    local: Vec<(Task<()>, Option<SocketFile>)>,
    /// `None` until the first listener or link.
    pub info: Option<Arc<PeerInfo>>,
    /// The error of the last socket that could not be opened.
    problem: Option<Error>,
    has_warned_of_ports: bool,
}

struct TcpListener {
    port: u16,
    interface_index: u32,
    _acceptor: Task<()>,
}

impl ListenSockets {
    /// Listens on every address. Returns the peer info, if it has changed.
    pub fn refresh(
        &mut self,
        context: &Context,
        bulk_streams: u8,
        accept: impl Fn(Stream) -> Task<()>,
    ) -> Option<Arc<PeerInfo>> {
        let (settings, states) = (&context.settings, context.network.nics());
        let present: Vec<_> = states
            .iter()
            .flat_map(|state| match state {
                NicState::Interface(_, addresses) => &addresses[..],
                _ => &[],
            })
            .collect();
        self.refresh_tcp(context, &present, &accept);
        // Within a fixed range, a second socket might take the port that another rank needs.
        if settings.ports.is_none() {
            self.refresh_device_bound(context, &present, &accept);
        }
        let nics = states.into_iter().map(|state| match state {
            NicState::Port(nic) => nic,
            NicState::Interface(name, addresses) => self.nic(&name, &addresses),
            NicState::SharedMemory => self.local_nic(context, &accept),
        });
        let nics = nics.map(|nic| Nic {
            is_drained: context.network.is_drained(&nic.name),
            ..nic
        });
        let info = PeerInfo {
            nics: nics.collect(),
            process: context.process,
            machine: (self.info.as_ref()).map_or_else(local::machine, |it| it.machine.clone()),
            host: context.identity.host.clone(),
            pid: context.identity.pid,
            rank: context.identity.rank,
            allowed: context.allowed,
            bulk_streams,
            queue_pairs: settings.ib_queue_pairs,
            fallback_limit: settings.fallback_limit,
            tuning: settings.tuning(),
        };
        (self.info.as_deref() != Some(&info)).then(|| self.info.insert(Arc::new(info)).clone())
    }

    /// Whether every address has its socket.
    pub fn is_complete(&self) -> bool {
        self.info.is_some() && self.problem.is_none()
    }

    /// The addresses for a handle: the device's own, then each interface's first, then the rest.
    pub fn listen_addrs(&self, device: NicSet) -> Result<Vec<SocketAddr>> {
        let ends: Vec<_> = (self.info.iter().flat_map(|it| it.route_ends(Fabric::Ip))).collect();
        let mut addrs: Vec<_> = (self.tcp.iter().chain(&self.device_bound))
            .map(|(&ip, listener)| SocketAddr::new(ip, listener.port))
            .collect();
        // The sort is stable, so at each address the ordinary socket comes first.
        addrs.sort_by_key(|addr| match ends.iter().find(|it| it.0.ip == addr.ip()) {
            Some((end, address)) => (false, !device.contains(end.nic), address.penalty, end.nic),
            None => (true, true, 0, None),
        });
        match &self.problem {
            Some(problem) if addrs.is_empty() => Err(problem.clone()),
            _ => Ok(addrs),
        }
    }

    fn refresh_tcp(
        &mut self,
        context: &Context,
        present: &[&Interface],
        accept: impl Fn(Stream) -> Task<()>,
    ) {
        let is_crowded = self.tcp.len() > MAX_SOCKETS;
        self.tcp.retain(|ip, listener| {
            let mut holders = present.iter().filter(|it| it.address() == *ip).peekable();
            if holders.peek().is_none() {
                return !is_crowded;
            }
            // A link-local socket belongs to one interface, and does not pass to its successor.
            !is_link_local(*ip) || holders.any(|it| it.index == listener.interface_index)
        });
        let first = (context.network.chosen.iter()).filter(|_| self.info.is_none());
        self.problem = None;
        for interface in present.iter().copied().chain(first) {
            if let Entry::Vacant(slot) = self.tcp.entry(interface.address()) {
                match listen(context, interface, None, &accept) {
                    Ok(listener) => _ = slot.insert(listener),
                    Err(error) => self.problem = Some(error),
                }
            }
        }
        // With no socket at all, the host's `listen` fails and gives the cause itself.
        if let Some(problem) = &self.problem
            && problem.fault() == Fault::Usage
            && !self.tcp.is_empty()
            && !std::mem::replace(&mut self.has_warned_of_ports, true)
        {
            log::warn!("peers cannot reach this rank at all of its addresses: {problem}");
        }
    }

    /// Without such a socket an address still serves, through the NIC that the kernel prefers.
    fn refresh_device_bound(
        &mut self,
        context: &Context,
        present: &[&Interface],
        accept: impl Fn(Stream) -> Task<()>,
    ) {
        let mut wanted = present.to_vec();
        wanted.retain(|it| {
            it.shared
                .is_some_and(|it| it.egress == Egress::OtherUnlessBound)
        });
        self.device_bound.retain(|ip, listener| {
            (wanted.iter()).any(|it| it.address() == *ip && it.index == listener.interface_index)
        });
        for interface in wanted {
            if let Entry::Vacant(slot) = self.device_bound.entry(interface.address()) {
                match listen(context, interface, Some(interface.device()), &accept) {
                    Ok(listener) => _ = slot.insert(listener),
                    Err(error) => log::info!("replies cannot be kept to their interface: {error}"),
                }
            }
        }
    }

    fn local_nic(&mut self, context: &Context, accept: impl Fn(Stream) -> Task<()>) -> Nic {
        let is_allowed = context.allowed.is_local();
        let address = is_allowed.then(|| Address::new(LOCAL_ADDRESS));
        let mut addresses = Ok(Vec::from_iter(address));
        if is_allowed && self.local.is_empty() {
            match context.listen_in_namespace() {
                Ok(stream) => self.local.push((accept(stream), None)),
                Err(error) => {
                    addresses = Err((&error).into());
                    self.problem = Some(error);
                }
            }
            if let Some(dir) = &context.settings.local_dir {
                match context.listen_in_directory(dir) {
                    Ok((stream, file)) => self.local.push((accept(stream), Some(file))),
                    Err(error) => log::warn!("{error}"),
                }
            }
        }
        Nic {
            out_of_order: false,
            is_drained: false,
            megabits: None,
            name: "shm".into(),
            fabric: Fabric::Local,
            addresses,
        }
    }

    fn nic(&self, name: &str, addresses: &[Interface]) -> Nic {
        let address = |(position, interface): (usize, &Interface)| {
            let ip = interface.address();
            Address {
                penalty: (position > 0).into(),
                prefix: interface.subnet.prefix as u8,
                port: self.tcp.get(&ip).map_or(0, |it| it.port),
                device_port: self.device_bound.get(&ip).map_or(0, |it| it.port),
                shared: interface.shared,
                ..Address::new(ip)
            }
        };
        // An interface that has renegotiated a lower speed is slow, so its highest speed counts.
        let earlier = self
            .info
            .iter()
            .flat_map(|info| &info.nics)
            .find(|nic| nic.name == name);
        let speeds = addresses.iter().map(|it| it.true_megabits);
        Nic {
            out_of_order: false,
            is_drained: false,
            megabits: speeds
                .chain(earlier.map(|nic| nic.megabits))
                .max()
                .flatten(),
            name: name.to_owned(),
            fabric: Fabric::Ip,
            addresses: match addresses {
                [] => Err((&Interface::absence(name)).into()),
                _ => Ok(addresses.iter().enumerate().map(address).collect()),
            },
        }
    }
}

fn listen(
    context: &Context,
    interface: &Interface,
    device: Option<&str>,
    accept: impl Fn(Stream) -> Task<()>,
) -> Result<TcpListener> {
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
    Ok(TcpListener {
        port: socket.local_address().map_err(failed)?.port(),
        interface_index: interface.index,
        _acceptor: accept(Stream::new(&context.runtime, socket).map_err(failed)?),
    })
}
