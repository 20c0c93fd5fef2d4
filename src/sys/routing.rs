//! Asks the kernel how it would route a packet. Nothing here sends one.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Socket, Type};

use super::fork::Private;
use super::netlink;

/// The sizes of `nlmsghdr`, `rtmsg` and `rtattr`.
const MESSAGE_HEADER: usize = 16;
const ROUTE_HEADER: usize = 12;
const ATTRIBUTE_HEADER: usize = 4;
/// The offset of `rtm_type` in `rtmsg`.
const ROUTE_TYPE: usize = 7;
/// A gateway of another address family. The `libc` crate lacks it on some targets.
const RTA_VIA: u16 = 18;

/// Where the kernel sends a packet for another host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextHop {
    pub interface: u32,
    pub is_gateway: bool,
}

/// The kernel's routing tables and rules, as `ip route get` consults them.
pub struct Routes(Option<Private<Socket>>);

impl Routes {
    /// Fails only for a shortage. A sandbox that forbids netlink gives tables with no route.
    pub fn open() -> io::Result<Self> {
        match netlink::open() {
            Ok(socket) => Ok(Self(Some(socket))),
            Err(cause) => match cause.raw_os_error() {
                Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS) => Err(cause),
                _ => Ok(Self(None)),
            },
        }
    }

    /// For a socket that is bound to the address `from`, and to `interface` if one is given.
    /// `None` if `to` is unreachable, or is not the address of one other host.
    pub fn next_hop(&self, from: IpAddr, to: IpAddr, interface: Option<u32>) -> Option<NextHop> {
        let mut socket: &Socket = self.0.as_ref()?;
        socket.send(&request(from, to, interface)).ok()?;
        // The kernel queues its one reply before `send` returns.
        let mut reply = [0; 1024];
        let len = socket.read(&mut reply).ok()?;
        parse(&reply[..len])
    }
}

/// The address from which the kernel would reach `ip`, if it has a route.
pub fn source_for(ip: IpAddr) -> io::Result<Option<IpAddr>> {
    let to = SocketAddr::new(ip, 1);
    let open = || Socket::new(Domain::for_address(to), Type::DGRAM, None);
    let socket = match Private::open(open) {
        Err(cause) if cause.raw_os_error() == Some(libc::EAFNOSUPPORT) => return Ok(None),
        other => other?,
    };
    let from = socket
        .connect(&to.into())
        .and_then(|()| socket.local_addr());
    Ok(from
        .ok()
        .and_then(|from| from.as_socket())
        .map(|from| from.ip()))
}

/// An interface's IPv4 sysctl, of the kind for which the greater of its own value and that of
/// `all` holds. A sysctl that cannot be read counts as 0.
pub fn ipv4_setting(interface: &str, setting: &str) -> u8 {
    let read = |name: &str| {
        let text = std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{name}/{setting}"));
        text.ok()?.trim().parse().ok()
    };
    read("all").max(read(interface)).unwrap_or(0)
}

fn request(from: IpAddr, to: IpAddr, interface: Option<u32>) -> Vec<u8> {
    let octets = |ip| match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let (family, bits) = match to {
        IpAddr::V4(_) => (libc::AF_INET, 32),
        IpAddr::V6(_) => (libc::AF_INET6, 128),
    };
    let mut bytes = vec![0; MESSAGE_HEADER + ROUTE_HEADER];
    bytes[4..6].copy_from_slice(&libc::RTM_GETROUTE.to_ne_bytes());
    bytes[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    bytes[MESSAGE_HEADER..][..3].copy_from_slice(&[family as u8, bits, bits]);
    let addresses = [(libc::RTA_SRC, octets(from)), (libc::RTA_DST, octets(to))];
    let interface = interface.map(|index| (libc::RTA_OIF, index.to_ne_bytes().to_vec()));
    for (kind, value) in addresses.into_iter().chain(interface) {
        bytes.extend(((ATTRIBUTE_HEADER + value.len()) as u16).to_ne_bytes());
        bytes.extend(kind.to_ne_bytes());
        bytes.extend(value);
    }
    let len = bytes.len() as u32;
    bytes[..4].copy_from_slice(&len.to_ne_bytes());
    bytes
}

fn parse(reply: &[u8]) -> Option<NextHop> {
    let short = |at: usize| Some(u16::from_ne_bytes(*reply.get(at..)?.first_chunk()?));
    if short(4)? != libc::RTM_NEWROUTE
        || *reply.get(MESSAGE_HEADER + ROUTE_TYPE)? != libc::RTN_UNICAST
    {
        return None;
    }
    let (mut interface, mut is_gateway) = (None, false);
    let mut at = MESSAGE_HEADER + ROUTE_HEADER;
    while let (Some(len), Some(kind)) = (short(at), short(at + 2)) {
        let value = reply.get(at + ATTRIBUTE_HEADER..at + usize::from(len))?;
        match kind {
            libc::RTA_OIF => interface = Some(u32::from_ne_bytes(*value.first_chunk()?)),
            libc::RTA_GATEWAY | RTA_VIA => is_gateway = true,
            _ => {}
        }
        at += usize::from(len).next_multiple_of(4);
    }
    Some(NextHop {
        interface: interface?,
        is_gateway,
    })
}
