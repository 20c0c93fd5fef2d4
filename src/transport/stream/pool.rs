//! The stream workers of a process. They share one poller, so any free worker serves any stream.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use super::Quota;
use crate::error::{Error, Result};
use crate::runtime::catch_panic;
use crate::settings::Settings;
use crate::sys::process;
use crate::sys::thread::spare_cores;
use crate::transport::poller::{Poller, PollerThreads};

const MAX_WORKERS: usize = 8;
/// With two ranks on 16 cores, more workers than this crowd out the progress threads.
const DEFAULT_WORKERS: usize = 6;

/// The workers start with the first bulk stream. The pool makes do with as many as can start.
pub struct Pool {
    size: usize,
    running: Mutex<Option<PollerThreads<dyn Job>>>,
    has_lacked_workers: AtomicBool,
    /// Limits the number of bulk streams.
    pub quota: Quota,
}

/// A stream, as the workers see it.
pub(super) trait Job: Send + Sync {
    /// Called once each time that the stream is armed and ready.
    fn serve(&self);
    fn fail(&self, error: Error);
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

    /// Starts the workers unless they run. Fails only if no worker can start.
    pub fn start(&self) -> Result<()> {
        self.poller().map(drop)
    }

    pub(super) fn poller(&self) -> Result<Arc<Poller<dyn Job>>> {
        let mut running = self.running.lock();
        if let Some(running) = &*running {
            return Ok(running.poller.clone());
        }
        let started = self.start_workers();
        let started = started.inspect_err(|error| self.warn_of_shortage(0, error))?;
        Ok(running.insert(started).poller.clone())
    }

    fn start_workers(&self) -> Result<PollerThreads<dyn Job>> {
        let poller = Poller::new()?;
        let mut workers = Vec::new();
        // A pool of size zero still needs one worker, since a data call may not wait for a GPU.
        for index in 0..self.size.max(1) {
            let (poller, (keep, is_kept)) = (poller.clone(), mpsc::channel());
            let work = move || {
                if is_kept.recv().is_ok() {
                    while poller.wait::<1>(None, serve) {}
                }
            };
            match process::spawn(format!("braid-tcp-{index}"), work) {
                Ok(thread) => workers.push((keep, thread)),
                Err(error) if workers.is_empty() => return Err(error),
                // The application needs threads too, so half of the workers exit again.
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
        Ok(PollerThreads { poller, threads })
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

fn serve(job: Arc<dyn Job>) {
    if let Err(error) = catch_panic("serving a stream", || job.serve()) {
        job.fail(error);
    }
}
