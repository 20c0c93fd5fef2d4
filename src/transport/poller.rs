//! An epoll instance that maps ready descriptors to streams, and the threads that wait on it. The
//! stream workers and the GPU copier each have one.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::RwLock;

use crate::error::{Error, Result};
use crate::runtime::{Countdown, SHUTDOWN_LIMIT};
use crate::sys::epoll::{DOORBELL, Epoll, ONCE};

const EXIT_POLL_INTERVAL: Duration = Duration::from_micros(200);

/// A stream is reported once each time that it is armed, so one thread at a time serves it.
pub struct Poller<S: ?Sized> {
    epoll: Epoll,
    streams: RwLock<HashMap<u64, Weak<S>>>,
    next_token: AtomicU64,
}

/// Dropping this value stops the poller and joins its threads, except any that hangs.
pub struct PollerThreads<S: ?Sized> {
    pub poller: Arc<Poller<S>>,
    pub threads: Vec<JoinHandle<()>>,
}

/// One stream's entry in a poller.
pub struct Registration<S: ?Sized> {
    poller: Arc<Poller<S>>,
    fd: RawFd,
    token: u64,
}

impl<S: ?Sized> Poller<S> {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            epoll: Epoll::new().map_err(|cause| Error::os("create an epoll instance", cause))?,
            streams: RwLock::default(),
            next_token: AtomicU64::new(0),
        }))
    }

    /// The registration has no effect until [`Registration::add`].
    pub fn registration(self: Arc<Self>, fd: RawFd) -> Registration<S> {
        Registration {
            token: self.next_token.fetch_add(1, Ordering::Relaxed),
            poller: self,
            fd,
        }
    }

    /// Passes up to `N` ready streams to `on_ready`. Returns false if the thread must exit.
    pub fn wait<const N: usize>(
        &self,
        limit: Option<Duration>,
        mut on_ready: impl FnMut(Arc<S>),
    ) -> bool {
        for token in self.epoll.wait::<N>(limit) {
            if token == DOORBELL {
                return false;
            }
            let stream = self.streams.read().get(&token).and_then(Weak::upgrade);
            if let Some(stream) = stream {
                on_ready(stream);
            }
        }
        true
    }
}

impl<S: ?Sized> Drop for PollerThreads<S> {
    fn drop(&mut self) {
        self.poller.epoll.ring();
        let mut countdown = Countdown::new(SHUTDOWN_LIMIT);
        for thread in self.threads.drain(..) {
            while !thread.is_finished() && !countdown.has_expired(Instant::now()) {
                std::thread::sleep(EXIT_POLL_INTERVAL);
            }
            if thread.is_finished() {
                let _ = thread.join();
            } else {
                log::warn!("a call into the GPU driver hangs, so its thread is left behind");
            }
        }
    }
}

impl<S: ?Sized> Registration<S> {
    /// Adds the stream to the poller, armed for `interest`.
    pub fn add(&self, stream: Weak<S>, interest: u32) -> Result<()> {
        self.poller.streams.write().insert(self.token, stream);
        let added = self.poller.epoll.add(self.fd, interest | ONCE, self.token);
        added.map_err(|cause| Error::os("watch a stream", cause))
    }

    pub fn arm(&self, interest: u32) -> Result<()> {
        let epoll = &self.poller.epoll;
        let armed = epoll.rearm(self.fd, interest | ONCE, self.token);
        armed.map_err(|cause| Error::os("watch a stream", cause))
    }

    /// Must be called before the descriptor is closed, and [`Registration::arm`] never after it.
    pub fn remove(&self) {
        self.poller.epoll.remove(self.fd);
        self.poller.streams.write().remove(&self.token);
    }
}
