//! For `crate::sys::epoll`, with one socket that is watched once at a time.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use crate::fork::PerProcess;
use crate::{Condvar, Mutex};

pub const READABLE: u32 = 1;
pub const WRITABLE: u32 = 2;
pub const ONCE: u32 = 4;
pub const BELL: u64 = u64::MAX;

static KERNEL: PerProcess<(Mutex<Kernel>, Condvar)> = PerProcess::new();

#[derive(Default)]
struct Kernel {
    has_rung: bool,
    is_readable: bool,
    armed: Option<(u32, u64)>,
}

pub struct Epoll;

/// The socket is always writable.
pub fn set_readable(is_readable: bool) {
    change(|kernel| kernel.is_readable = is_readable);
}

fn change(change: impl FnOnce(&mut Kernel)) {
    let (kernel, changed) = KERNEL.get();
    change(&mut kernel.lock());
    changed.notify_one();
}

impl Epoll {
    pub fn new() -> io::Result<Self> {
        Ok(Self)
    }

    pub fn add(&self, fd: RawFd, interest: u32, token: u64) -> io::Result<()> {
        self.rearm(fd, interest, token)
    }

    pub fn rearm(&self, _: RawFd, interest: u32, token: u64) -> io::Result<()> {
        change(|kernel| kernel.armed = Some((interest, token)));
        Ok(())
    }

    pub fn remove(&self, _: RawFd) {
        change(|kernel| kernel.armed = None);
    }

    pub fn ring(&self) {
        change(|kernel| kernel.has_rung = true);
    }

    pub fn wait<const N: usize>(&self, limit: Option<Duration>) -> impl Iterator<Item = u64> {
        let (kernel, changed) = KERNEL.get();
        let mut kernel = kernel.lock();
        loop {
            let ready = WRITABLE | if kernel.is_readable { READABLE } else { 0 };
            let fired = kernel.armed.take_if(|(interest, _)| *interest & ready != 0);
            let token = kernel.has_rung.then_some(BELL).or(fired.map(|it| it.1));
            if token.is_some() || limit.is_some() {
                return token.into_iter();
            }
            changed.wait(&mut kernel);
        }
    }
}
