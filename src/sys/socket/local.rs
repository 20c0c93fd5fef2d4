//! Unix sockets, which also pass descriptors and identify the peer process.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use socket2::{Domain, SockAddr};

use super::{Socket, message_of, nothing_if_blocked, part};
use crate::sys::check;
use crate::sys::fork::CloseOnFork;

/// A control message with room for exactly one descriptor, so that the kernel closes any others.
#[repr(C)]
struct OneDescriptor {
    header: libc::cmsghdr,
    fd: RawFd,
}

const ONE_DESCRIPTOR_BYTES: usize = size_of::<libc::cmsghdr>() + size_of::<RawFd>();

impl Socket {
    /// Listens on a Unix socket. A path that starts with a zero byte is abstract: it makes no file,
    /// and is visible only within one network namespace.
    pub fn listen_locally(path: &Path) -> io::Result<Self> {
        let this = Self::open(Domain::UNIX)?;
        this.inner.bind(&SockAddr::unix(path)?)?;
        this.inner.listen(i32::MAX)?;
        Ok(this)
    }

    /// Connects to the first path that accepts. The call never blocks.
    pub fn connect_locally(paths: &[PathBuf]) -> io::Result<Self> {
        let this = Self::open(Domain::UNIX)?;
        let mut outcome = Err(io::ErrorKind::NotFound.into());
        for path in paths {
            outcome = outcome.or_else(|_| this.inner.connect(&SockAddr::unix(path)?));
        }
        outcome.map(|()| this)
    }

    pub fn is_local(&self) -> bool {
        self.is_local
    }

    /// `None` if the peer is in a PID namespace that we cannot see into.
    pub fn peer_process(&self) -> Option<i32> {
        // SAFETY: `ucred` holds only integers.
        let peer: libc::ucred = unsafe { self.option(libc::SOL_SOCKET, libc::SO_PEERCRED) }.ok()?;
        (peer.pid > 0).then_some(peer.pid)
    }

    /// Sends a descriptor along with one byte, for which a new connection always has room.
    pub fn send_descriptor(&self, fd: RawFd) -> io::Result<()> {
        let (byte, mut control) = (0u8, OneDescriptor::of(fd));
        let parts = [part((&raw const byte) as u64, 1)];
        let message = control.message_with(&parts);
        // SAFETY: the kernel only reads the message and what it points to.
        check(unsafe { libc::sendmsg(self.as_raw_fd(), &message, libc::MSG_NOSIGNAL) }).map(drop)
    }

    /// Returns `None` if the descriptor has not arrived yet.
    pub fn receive_descriptor(&self) -> io::Result<Option<CloseOnFork<OwnedFd>>> {
        let (mut byte, mut control) = (0u8, OneDescriptor::of(-1));
        let parts = [part((&raw mut byte) as u64, 1)];
        let mut message = control.message_with(&parts);
        // SAFETY: the kernel writes one byte, and no more of the control message than its length.
        let count =
            unsafe { libc::recvmsg(self.as_raw_fd(), &mut message, libc::MSG_CMSG_CLOEXEC) };
        if nothing_if_blocked(check(count).map(|count| count as usize))?.is_none() {
            return Ok(None);
        }
        let has_descriptor = message.msg_controllen >= ONE_DESCRIPTOR_BYTES
            && control.header.cmsg_type == libc::SCM_RIGHTS
            && control.fd >= 0;
        if !has_descriptor {
            return Err(io::Error::other(
                "no descriptor came; check the limit on open files (ulimit -n)",
            ));
        }
        // SAFETY: the kernel has just installed this descriptor, and nothing else owns it.
        let fd = unsafe { OwnedFd::from_raw_fd(control.fd) };
        Ok(Some(CloseOnFork::adopt(fd)))
    }

    pub(super) fn has_hung_up(&self) -> io::Result<bool> {
        let mut asked = libc::pollfd {
            fd: self.as_raw_fd(),
            events: libc::POLLRDHUP,
            revents: 0,
        };
        // SAFETY: the entry outlives the call.
        check(unsafe { libc::poll(&mut asked, 1, 0) }).map(|ready| ready > 0)
    }
}

impl OneDescriptor {
    fn of(fd: RawFd) -> Self {
        // SAFETY: all zeros is a valid header.
        let mut header: libc::cmsghdr = unsafe { std::mem::zeroed() };
        header.cmsg_len = ONE_DESCRIPTOR_BYTES as _;
        header.cmsg_level = libc::SOL_SOCKET;
        header.cmsg_type = libc::SCM_RIGHTS;
        Self { header, fd }
    }

    fn message_with(&mut self, parts: &[libc::iovec]) -> libc::msghdr {
        let mut message = message_of(parts);
        message.msg_control = std::ptr::from_mut(self).cast();
        message.msg_controllen = ONE_DESCRIPTOR_BYTES as _;
        message
    }
}
