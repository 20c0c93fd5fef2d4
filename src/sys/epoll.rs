//! epoll, with an eventfd to interrupt its waits.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use super::check;
use super::fork::CloseOnFork;

pub const READABLE: u32 = libc::EPOLLIN as u32;
pub const WRITABLE: u32 = libc::EPOLLOUT as u32;
pub const HUNG_UP: u32 = libc::EPOLLRDHUP as u32;
pub const EDGE: u32 = libc::EPOLLET as u32;
pub const ONCE: u32 = libc::EPOLLONESHOT as u32;

/// The token that every waiter gets from [`Epoll::ring`] until [`Epoll::clear`].
pub const DOORBELL: u64 = u64::MAX;

pub struct Epoll {
    epoll: CloseOnFork<OwnedFd>,
    doorbell: EventFd,
}

/// An eventfd, which is readable from [`EventFd::ring`] until [`EventFd::clear`].
pub struct EventFd(CloseOnFork<OwnedFd>);

impl Epoll {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call returns a new descriptor or -1.
        let epoll =
            CloseOnFork::open(|| unsafe { owned_fd(libc::epoll_create1(libc::EPOLL_CLOEXEC)) })?;
        let doorbell = EventFd::new()?;
        let this = Self { epoll, doorbell };
        this.add(this.doorbell.as_raw_fd(), READABLE, DOORBELL)?;
        Ok(this)
    }

    pub fn add(&self, fd: RawFd, interest: u32, token: u64) -> io::Result<()> {
        self.control(libc::EPOLL_CTL_ADD, fd, interest, token)
    }

    pub fn rearm(&self, fd: RawFd, interest: u32, token: u64) -> io::Result<()> {
        self.control(libc::EPOLL_CTL_MOD, fd, interest, token)
    }

    pub fn remove(&self, fd: RawFd) {
        // The call fails only for a descriptor that is not registered.
        let _ = self.control(libc::EPOLL_CTL_DEL, fd, 0, 0);
    }

    /// Waits up to `limit`, and returns the tokens of up to `N` ready descriptors.
    pub fn wait<const N: usize>(
        &self,
        limit: Option<Duration>,
    ) -> impl Iterator<Item = u64> + use<N> {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; N];
        let ms = limit.map_or(-1, |time| {
            time.as_nanos().div_ceil(1_000_000).min(i32::MAX as u128) as i32
        });
        // SAFETY: `events` has room for `N`.
        let count =
            unsafe { libc::epoll_wait(self.epoll.as_raw_fd(), events.as_mut_ptr(), N as i32, ms) };
        let ready = events.into_iter().take(count.max(0) as usize);
        ready.map(|event| event.u64)
    }

    pub fn ring(&self) {
        self.doorbell.ring();
    }

    pub fn clear(&self) {
        self.doorbell.clear();
    }

    fn control(&self, operation: i32, fd: RawFd, events: u32, token: u64) -> io::Result<()> {
        let mut event = libc::epoll_event { events, u64: token };
        // SAFETY: `event` outlives the call.
        check(unsafe { libc::epoll_ctl(self.epoll.as_raw_fd(), operation, fd, &mut event) })
            .map(drop)
    }
}

impl EventFd {
    pub fn new() -> io::Result<Self> {
        let flags = libc::EFD_CLOEXEC | libc::EFD_NONBLOCK;
        // SAFETY: the call returns a new descriptor or -1.
        CloseOnFork::open(|| unsafe { owned_fd(libc::eventfd(0, flags)) }).map(Self)
    }

    pub fn ring(&self) {
        // SAFETY: the call takes no pointer.
        unsafe { libc::eventfd_write(self.as_raw_fd(), 1) };
    }

    pub fn clear(&self) {
        // SAFETY: the pointer is to a temporary that outlives the call.
        unsafe { libc::eventfd_read(self.as_raw_fd(), &mut 0) };
    }
}

impl AsRawFd for EventFd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// # Safety
/// `fd` is -1, or a descriptor that nobody else owns.
unsafe fn owned_fd(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: `fd` is not negative here, so it is open and has no other owner.
    check(fd).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}
