//! Sends that lend their pages to the kernel (`MSG_ZEROCOPY`), and the kernel's notices of their end.

use std::io;
use std::os::fd::AsRawFd;

use super::{Socket, message_of};
use crate::sys::check;

/// These are from `linux/errqueue.h`.
const ORIGIN_ZEROCOPY: u8 = 5;
const CODE_COPIED: u8 = 1;

/// The kernel has let go of the pages of some sends.
#[derive(Clone, Copy, Debug)]
pub struct Released {
    pub sends: u32,
    /// The kernel copied the pages after all, as it does for a receiver on this machine.
    pub was_copied: bool,
}

/// A control message that holds an extended error, with room for the address that follows it.
#[repr(C)]
struct Notice {
    header: libc::cmsghdr,
    error: libc::sock_extended_err,
    offender: libc::sockaddr_in6,
}

impl Socket {
    /// Asks for notices, and returns whether they will come. A sandbox's kernel may accept the
    /// option and ignore it.
    pub fn allow_zero_copy(&self) -> bool {
        let (level, name) = (libc::SOL_SOCKET, libc::SO_ZEROCOPY);
        // SAFETY: any bytes are a valid integer.
        let read = |()| unsafe { self.option::<libc::c_int>(level, name) };
        matches!(self.set_flag(level, name).and_then(read), Ok(1))
    }

    /// Like [`Socket::send_parts`], but the kernel goes on reading the part until it reports the
    /// send as [`Released`]. A call that takes nothing is not reported. `None` means that the
    /// kernel cannot pin these pages, and has taken nothing.
    pub fn send_zero_copy(&self, part: libc::iovec) -> io::Result<Option<usize>> {
        let (parts, flags) = ([part], libc::MSG_NOSIGNAL | libc::MSG_ZEROCOPY);
        // SAFETY: the kernel only reads the header and what it points to, and pins what it keeps.
        let sent = check(unsafe { libc::sendmsg(self.as_raw_fd(), &message_of(&parts), flags) });
        match sent {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::EFAULT)) => {
                Ok(None)
            }
            sent => self.sent(sent.map(|sent| sent as usize)).map(Some),
        }
    }

    /// Takes the next notice from the socket's error queue, which holds nothing else.
    pub fn take_released(&self) -> Option<Released> {
        // SAFETY: a `Notice` holds only integers.
        let mut notice: Notice = unsafe { std::mem::zeroed() };
        let mut message = message_of(&[]);
        message.msg_control = (&raw mut notice).cast();
        message.msg_controllen = size_of::<Notice>() as _;
        // SAFETY: the kernel writes at most `msg_controllen` bytes, all within `notice`.
        check(unsafe { libc::recvmsg(self.as_raw_fd(), &mut message, libc::MSG_ERRQUEUE) }).ok()?;
        let error = notice.error;
        (error.ee_origin == ORIGIN_ZEROCOPY).then(|| Released {
            sends: error.ee_data.wrapping_sub(error.ee_info).wrapping_add(1),
            was_copied: error.ee_code & CODE_COPIED != 0,
        })
    }

    /// Resets the connection and drops its unsent bytes, but keeps the error queue readable.
    pub fn disconnect(&self) {
        let nowhere = libc::sockaddr {
            sa_family: libc::AF_UNSPEC as _,
            sa_data: [0; 14],
        };
        // SAFETY: the kernel reads one `sockaddr`. The call fails only if nothing is connected.
        unsafe { libc::connect(self.as_raw_fd(), &nowhere, size_of_val(&nowhere) as _) };
    }
}
