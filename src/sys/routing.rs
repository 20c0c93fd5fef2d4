//! Asks the kernel how it would route a packet. Nothing here sends one.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Socket, Type};

use super::fork::CloseOnFork;
use super::netlink::{self, attribute};

/// The sizes of `rtmsg` and `ifinfomsg`.
const ROUTE_HEADER: usize = 12;
const LINK_HEADER: usize = 16;
/// The offset of `rtm_type` in `rtmsg`.
const ROUTE_TYPE: usize = 7;
/// The offsets of `ifi_index` and `ifi_flags` in `ifinfomsg`.
const LINK_INDEX: usize = 4;
const LINK_FLAGS: usize = 8;
/// A gateway of another address family. The `libc` crate lacks it on some targets.
const RTA_VIA: u16 = 18;

/// Where the kernel sends a packet for another host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextHop {
    pub interface: u32,
    pub gateway: Option<IpAddr>,
}

/// The state of an interface, as far as routing depends on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkState {
    /// The interface is administratively up, with or without a carrier.
    pub is_enabled: bool,
    /// The index of the VRF device that the interface belongs to.
    pub vrf: Option<u32>,
}

/// The IPv4 sysctls of interfaces. Each file is read once, since a device may have thousands of
/// addresses.
#[derive(Default)]
pub struct Ipv4Settings(HashMap<(String, &'static str), u8>);

/// The kernel's routing tables and rules, as `ip route get` consults them.
pub struct Routes(Option<CloseOnFork<Socket>>);

impl Routes {
    /// Fails only for lack of descriptors or memory. If a sandbox forbids netlink, no route is
    /// found.
    pub fn open() -> io::Result<Self> {
        match netlink::open() {
            Ok(socket) => Ok(Self(Some(socket))),
            Err(cause) => match cause.raw_os_error() {
                Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS) => Err(cause),
                _ => Ok(Self(None)),
            },
        }
    }

    /// The next hop for a socket that is bound to the address `from`, and to `interface` if one is
    /// given. `None` if `to` is unreachable, or is not the address of one other host.
    pub fn next_hop(&self, from: IpAddr, to: IpAddr, interface: Option<u32>) -> Option<NextHop> {
        let reply = self.route(Some(from), to, interface)?;
        let (header, attributes) = reply.split_at_checked(ROUTE_HEADER)?;
        // `RTA_VIA` has the address family ahead of the address.
        let via = attribute(attributes, RTA_VIA).and_then(|via| via.get(2..));
        let gateway = attribute(attributes, libc::RTA_GATEWAY).or(via);
        let hop = NextHop {
            interface: number(attribute(attributes, libc::RTA_OIF)?)?,
            gateway: gateway.and_then(address),
        };
        (header[ROUTE_TYPE] == libc::RTN_UNICAST).then_some(hop)
    }

    /// The source address that the kernel prefers for `to`. On a multipath route this answer is
    /// stable, whereas that of [`source_for`] may depend on the random port of its socket.
    pub fn preferred_source(&self, to: IpAddr) -> Option<IpAddr> {
        let reply = self.route(None, to, None)?;
        address(attribute(reply.get(ROUTE_HEADER..)?, libc::RTA_PREFSRC)?)
    }

    pub fn link_state(&self, interface: u32) -> Option<LinkState> {
        let mut header = [0; LINK_HEADER];
        header[LINK_INDEX..][..4].copy_from_slice(&interface.to_ne_bytes());
        let reply = netlink::request(self.0.as_ref()?, libc::RTM_GETLINK, &header, &[])?;
        let (header, attributes) = reply.split_at_checked(LINK_HEADER)?;
        let master_kind = attribute(attributes, libc::IFLA_LINKINFO)
            .and_then(|info| attribute(info, libc::IFLA_INFO_SLAVE_KIND));
        let master = attribute(attributes, libc::IFLA_MASTER).and_then(number);
        Some(LinkState {
            is_enabled: number(&header[LINK_FLAGS..])? & libc::IFF_UP as u32 != 0,
            vrf: master.filter(|_| master_kind == Some(b"vrf\0")),
        })
    }

    fn route(&self, from: Option<IpAddr>, to: IpAddr, interface: Option<u32>) -> Option<Vec<u8>> {
        let octets = |ip| match ip {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let (family, bits) = match to {
            IpAddr::V4(_) => (libc::AF_INET, 32),
            IpAddr::V6(_) => (libc::AF_INET6, 128),
        };
        let mut header = [0; ROUTE_HEADER];
        header[..3].copy_from_slice(&[family as u8, bits, from.map_or(0, |_| bits)]);
        let mut attributes = vec![(libc::RTA_DST, octets(to))];
        if let Some(from) = from {
            attributes.push((libc::RTA_SRC, octets(from)));
        }
        if let Some(index) = interface {
            attributes.push((libc::RTA_OIF, index.to_ne_bytes().to_vec()));
        }
        netlink::request(self.0.as_ref()?, libc::RTM_GETROUTE, &header, &attributes)
    }
}

impl Ipv4Settings {
    /// Reads a sysctl whose effective value is the greater of the interface's and that of `all`. A
    /// sysctl that cannot be read counts as 0.
    pub fn get(&mut self, interface: &str, setting: &'static str) -> u8 {
        let mut value_of = |name: &str| {
            let read = || {
                let path = format!("/proc/sys/net/ipv4/conf/{name}/{setting}");
                std::fs::read_to_string(path).ok()?.trim().parse().ok()
            };
            let entry = self.0.entry((name.to_owned(), setting));
            *entry.or_insert_with(|| read().unwrap_or(0))
        };
        value_of("all").max(value_of(interface))
    }
}

/// The address from which the kernel would reach `ip`, if it has a route.
pub fn source_for(ip: IpAddr) -> io::Result<Option<IpAddr>> {
    let to = SocketAddr::new(ip, 1);
    let open = || Socket::new(Domain::for_address(to), Type::DGRAM, None);
    let socket = match CloseOnFork::open(open) {
        Err(cause) if cause.raw_os_error() == Some(libc::EAFNOSUPPORT) => return Ok(None),
        other => other?,
    };
    let connected = socket.connect(&to.into());
    let from = connected.and_then(|()| socket.local_addr()).ok();
    Ok(from.and_then(|from| Some(from.as_socket()?.ip())))
}

/// Whether this network namespace has that address. Unlike a listing of interfaces, the call never
/// waits for a driver.
pub fn is_local(ip: IpAddr) -> bool {
    let address = SocketAddr::new(ip, 0);
    let open = || Socket::new(Domain::for_address(address), Type::DGRAM, None);
    CloseOnFork::open(open).is_ok_and(|socket| socket.bind(&address.into()).is_ok())
}

fn address(octets: &[u8]) -> Option<IpAddr> {
    let ipv4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    ipv4.or(<[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()
}

fn number(bytes: &[u8]) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn netlink_names_the_source_for_loopback() {
        let loopback = IpAddr::from([127, 0, 0, 1]);
        let source = Routes::open().unwrap().preferred_source(loopback);
        assert_eq!(source, Some(loopback));
    }
}
