//! Routing netlink: the events of interfaces and routes, and the format of a request.

use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};

use socket2::{Domain, Protocol, Socket, Type};

use super::check;
use super::fork::CloseOnFork;

/// The sizes of `nlmsghdr` and `rtattr`.
const MESSAGE_HEADER: usize = 16;
const ATTRIBUTE_HEADER: usize = 4;
/// The description of an interface takes about 1.5 KiB.
const MAX_REPLY: usize = 8 << 10;

pub struct InterfaceEvents(CloseOnFork<Socket>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    /// An interface has gone up or down, or has gained or lost an address.
    Interfaces,
    /// A route, a rule or `rp_filter` has changed.
    Routing,
}

impl InterfaceEvents {
    pub fn subscribe(topic: Topic) -> io::Result<Self> {
        let groups: &[_] = match topic {
            Topic::Interfaces => &[
                libc::RTNLGRP_LINK,
                libc::RTNLGRP_IPV4_IFADDR,
                libc::RTNLGRP_IPV6_IFADDR,
            ],
            Topic::Routing => &[
                // The IPv4 routes of an interface that goes down vanish with no event of their own.
                libc::RTNLGRP_LINK,
                libc::RTNLGRP_IPV4_ROUTE,
                libc::RTNLGRP_IPV6_ROUTE,
                libc::RTNLGRP_IPV4_RULE,
                libc::RTNLGRP_IPV6_RULE,
                libc::RTNLGRP_IPV4_NETCONF,
            ],
        };
        let socket = open()?;
        // SAFETY: all zeros is a valid address, and it outlives the call.
        check(unsafe {
            let mut address: libc::sockaddr_nl = std::mem::zeroed();
            address.nl_family = libc::AF_NETLINK as _;
            address.nl_groups = groups.iter().map(|group| 1 << (group - 1)).sum();
            let len = size_of_val(&address) as _;
            libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len)
        })?;
        Ok(Self(socket))
    }

    /// Discards the waiting events, and returns whether there were any. Their contents do not
    /// matter, since the caller queries the kernel again.
    pub fn discard(&self) -> bool {
        let mut buffer = [std::mem::MaybeUninit::uninit(); 16];
        let mut had_any = false;
        loop {
            match self.0.recv(&mut buffer) {
                Err(error) if error.raw_os_error() != Some(libc::ENOBUFS) => return had_any,
                _ => had_any = true,
            }
        }
    }
}

pub(super) fn open() -> io::Result<CloseOnFork<Socket>> {
    let (domain, kind) = (Domain::from(libc::AF_NETLINK), Type::RAW.nonblocking());
    let protocol = Protocol::from(libc::NETLINK_ROUTE);
    CloseOnFork::open(|| Socket::new(domain, kind, Some(protocol)))
}

/// Sends one request, and returns the reply without its `nlmsghdr`. `None` if the kernel refuses.
pub(super) fn request(
    mut socket: &Socket,
    kind: u16,
    header: &[u8],
    attributes: &[(u16, Vec<u8>)],
) -> Option<Vec<u8>> {
    let mut request = vec![0; MESSAGE_HEADER];
    request[4..6].copy_from_slice(&kind.to_ne_bytes());
    request[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    request.extend(header);
    for (kind, value) in attributes {
        request.extend(((ATTRIBUTE_HEADER + value.len()) as u16).to_ne_bytes());
        request.extend(kind.to_ne_bytes());
        request.extend(value);
    }
    let len = request.len() as u32;
    request[..4].copy_from_slice(&len.to_ne_bytes());
    socket.send(&request).ok()?;
    // The kernel queues its one reply before `send` returns.
    let mut reply = [0; MAX_REPLY];
    let len = socket.read(&mut reply).ok()?;
    let (header, body) = reply[..len].split_at_checked(MESSAGE_HEADER)?;
    (header[4..6] != (libc::NLMSG_ERROR as u16).to_ne_bytes()).then(|| body.to_vec())
}

/// The value of the first attribute of that kind.
pub(super) fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let len = usize::from(u16::from_ne_bytes(*attributes.first_chunk()?));
        let value = attributes.get(ATTRIBUTE_HEADER..len)?;
        let kind = u16::from_ne_bytes([attributes[2], attributes[3]]);
        if kind & libc::NLA_TYPE_MASK as u16 == wanted {
            return Some(value);
        }
        attributes = attributes.get(len.next_multiple_of(4)..)?;
    }
}

impl AsRawFd for InterfaceEvents {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
