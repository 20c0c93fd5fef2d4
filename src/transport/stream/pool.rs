//! The workers of a process. They share one epoll, so whichever is free serves the next stream.

use std::collections::HashMap;
use std::io;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak, mpsc};
use std::thread::JoinHandle;

use parking_lot::{Mutex, RwLock};

use super::Quota;
use crate::error::{Error, Result};
use crate::settings::Settings;
use crate::sys::epoll::{self, Epoll};
use crate::sys::process;
use crate::sys::thread::spare_cores;

const MAX_WORKERS: usize = 8;
/// With two ranks on 16 cores, more than these crowd out the progress threads.
const DEFAULT_WORKERS: usize = 6;

/// The threads start with the first stream, as many as can.
pub struct Pool {
    size: usize,
    running: Mutex<Option<Running>>,
    has_lacked_workers: AtomicBool,
    /// Bounds the streams that the workers are there to serve.
    pub quota: Quota,
}

type Running = (Arc<Poller>, Vec<JoinHandle<()>>);

/// A stream as the workers see it.
pub(super) trait Job: Send + Sync {
    /// Called once each time that the stream is armed and ready.
    fn serve(&self);
    fn fail(&self, error: Error);
}

struct Poller {
    epoll: Epoll,
    jobs: RwLock<HashMap<u64, Weak<dyn Job>>>,
    next_token: AtomicU64,
}

/// A stream's place in the pool.
pub(super) struct Registration {
    poller: Arc<Poller>,
    fd: RawFd,
    token: u64,
}

impl Pool {
    pub fn new(settings: &Settings) -> Self {
        let by_cores = DEFAULT_WORKERS.min(spare_cores());
        Self {
            size: settings.socket_threads.unwrap_or(by_cores).min(MAX_WORKERS),
            running: Mutex::new(None),
            has_lacked_workers: AtomicBool::new(false),
            quota: Quota::new(),
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub(super) fn registration(&self, fd: RawFd) -> Result<Registration> {
        let poller = self.poller()?;
        Ok(Registration {
            token: poller.next_token.fetch_add(1, Ordering::Relaxed),
            poller,
            fd,
        })
    }

    /// Starts the workers unless they run. Fails only if there is none.
    pub fn start(&self) -> Result<()> {
        self.poller().map(drop)
    }

    fn poller(&self) -> Result<Arc<Poller>> {
        let mut running = self.running.lock();
        if let Some((poller, _)) = &*running {
            return Ok(poller.clone());
        }
        let started = self.start_workers();
        let started = started.inspect_err(|error| self.warn_of_shortage(0, error))?;
        Ok(running.insert(started).0.clone())
    }

    fn start_workers(&self) -> Result<Running> {
        let poller = Arc::new(Poller {
            epoll: Epoll::new().map_err(|cause| Error::os("create an epoll instance", cause))?,
            jobs: RwLock::default(),
            next_token: AtomicU64::new(0),
        });
        let mut workers = Vec::new();
        // Even where the caller does all other copying, it cannot stage GPU memory.
        for index in 0..self.size.max(1) {
            let (poller, (keep, is_kept)) = (poller.clone(), mpsc::channel());
            let work = move || {
                if is_kept.recv().is_ok() {
                    poller.work();
                }
            };
            match process::spawn(format!("braid-tcp-{index}"), work) {
                Ok(thread) => workers.push((keep, thread)),
                Err(error) if workers.is_empty() => return Err(error),
                // The job needs threads of its own, so half of the last ones are given back.
                Err(error) => {
                    workers.truncate(index.div_ceil(2));
                    self.warn_of_shortage(workers.len(), &error);
                    break;
                }
            }
        }
        let mut threads = Vec::new();
        for (keep, thread) in workers {
            let _ = keep.send(());
            threads.push(thread);
        }
        Ok((poller, threads))
    }

    fn warn_of_shortage(&self, workers: usize, cause: &Error) {
        if !self.has_lacked_workers.swap(true, Ordering::Relaxed) {
            log::warn!(
                "running with {workers} of {} workers, so large messages may be slow: {cause}",
                self.size.max(1)
            );
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if let Some((poller, workers)) = self.running.get_mut().take() {
            poller.epoll.ring();
            for worker in workers {
                let _ = worker.join();
            }
        }
    }
}

impl Registration {
    pub fn take(&self, job: Weak<dyn Job>, interest: u32) -> io::Result<()> {
        self.poller.jobs.write().insert(self.token, job);
        self.poller
            .epoll
            .add(self.fd, interest | epoll::ONCE, self.token)
    }

    pub fn arm(&self, interest: u32) -> Result<()> {
        let armed = self
            .poller
            .epoll
            .rearm(self.fd, interest | epoll::ONCE, self.token);
        armed.map_err(|cause| Error::os("hand a stream to the workers", cause))
    }

    /// Must come before the socket is closed, and no `arm` after it.
    pub fn leave(&self) {
        self.poller.epoll.remove(self.fd);
        self.poller.jobs.write().remove(&self.token);
    }
}

impl Poller {
    fn work(&self) {
        loop {
            let Some(token) = self.epoll.wait::<1>(None).next() else {
                continue;
            };
            if token == epoll::DOORBELL {
                return;
            }
            let job = self.jobs.read().get(&token).and_then(Weak::upgrade);
            if let Some(job) = job
                && catch_unwind(AssertUnwindSafe(|| job.serve())).is_err()
            {
                job.fail(Error::local("a TCP worker panicked; please report this"));
            }
        }
    }
}
