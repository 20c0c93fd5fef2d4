//! Hears when interfaces, their addresses, or the routes through them change.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use socket2::{Domain, Protocol, Socket, Type};

use super::check;
use super::fork::Private;

pub struct InterfaceEvents(Private<Socket>);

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

    /// Returns whether there was any event. What one says does not matter, since the caller asks
    /// the kernel anew.
    pub fn discard(&self) -> bool {
        let mut scrap = [std::mem::MaybeUninit::uninit(); 16];
        let mut had_any = false;
        loop {
            match self.0.recv(&mut scrap) {
                Err(error) if error.raw_os_error() != Some(libc::ENOBUFS) => return had_any,
                _ => had_any = true,
            }
        }
    }
}

pub(super) fn open() -> io::Result<Private<Socket>> {
    let (domain, kind) = (Domain::from(libc::AF_NETLINK), Type::RAW.nonblocking());
    let protocol = Protocol::from(libc::NETLINK_ROUTE);
    Private::open(|| Socket::new(domain, kind, Some(protocol)))
}

impl AsRawFd for InterfaceEvents {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
