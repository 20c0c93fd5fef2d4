//! The stream workers of a process. They share one poller, so any free worker serves any stream.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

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
/// How long a worker polls after a job. Waking it again would take about as long, which is more than
/// a middling message takes, and the next step of a collective comes sooner.
const POLL_TIME: Duration = Duration::from_micros(100);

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
        let (mut workers, awake) = (Vec::new(), Arc::<AtomicUsize>::default());
        // More polling workers would only add to the processor time of a steady stream.
        let most_awake = (2 * self.size.min(spare_cores())).div_ceil(3);
        // A pool of size zero still needs one worker, since a data call may not wait for a GPU.
        for index in 0..self.size.max(1) {
            let (poller, (keep, is_kept)) = (poller.clone(), mpsc::channel());
            let awake = awake.clone();
            let run = move || {
                if is_kept.recv().is_ok() {
                    work(&poller, &awake, most_awake);
                }
            };
            match process::spawn(format!("braid-tcp-{index}"), run) {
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

/// Serves streams until the pool stops. `awake` counts the workers that serve or poll, and a worker
/// goes on polling only while those are at most `most_awake`.
fn work(poller: &Poller<dyn Job>, awake: &AtomicUsize, most_awake: usize) {
    let mut last_job = None;
    loop {
        let limit = last_job.map(|_| Duration::ZERO);
        let on_ready = |job| {
            if last_job.is_none() {
                awake.fetch_add(1, Ordering::Relaxed);
            }
            serve(job);
            last_job = Some(Instant::now());
        };
        if !poller.wait::<1>(limit, on_ready) {
            return;
        }
        let Some(is_idle) = last_job.map(|time| time.elapsed() >= POLL_TIME) else {
            continue;
        };
        let leave = |count| (is_idle || count > most_awake).then(|| count - 1);
        match awake.fetch_update(Ordering::Relaxed, Ordering::Relaxed, leave) {
            Ok(_) => last_job = None,
            // The kernel often wakes a thread on the core of the one that woke it.
            Err(_) => std::thread::yield_now(),
        }
    }
}

fn serve(job: Arc<dyn Job>) {
    if let Err(error) = catch_panic("serving a stream", || job.serve()) {
        job.fail(error);
    }
}
