//! Threads for calls that may block. Connecting a RoCE queue pair waits a second for a neighbour
//! that does not answer, and neither the background nor other connections may wait with it.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use futures_lite::FutureExt;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Handle;
use crate::error::{Error, Result};
use crate::sys::process;
use crate::sys::thread::ThreadId;

const MAX_THREADS: usize = 128;
/// A long queue gets up to so many, even if no call blocks.
const BUSY_THREADS: usize = 3;
const JOBS_PER_THREAD: usize = 8;
/// If no call ends for so long while others wait, and no thread wants a core, the threads double.
const QUEUE_TIME: Duration = Duration::from_millis(10);
const IDLE_TIME: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct Offload(Arc<(Mutex<Queue>, Condvar)>);

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    /// Jobs that have left the queue, in all.
    started: u64,
    /// When a job last ended, began to wait with none ahead, or got more threads.
    moved: Option<Instant>,
    threads: Vec<JoinHandle<()>>,
    running: usize,
    /// Of those, the ones that wait for a job.
    idle: usize,
    /// Of those that run, the ones that have had a core.
    begun: Vec<ThreadId>,
    closed: bool,
    has_warned: bool,
}

impl Offload {
    pub fn join(&self) {
        let (queue, wanted) = &*self.0;
        let threads = {
            let mut queue = queue.lock();
            queue.closed = true;
            std::mem::take(&mut queue.threads)
        };
        wanted.notify_all();
        for thread in threads {
            let _ = thread.join();
        }
    }

    /// Returns the job's number, or `None` if no thread could be started and the job has been run here.
    /// That holds up the background, but to fail the job would end a link that can work.
    fn submit(&self, job: Job) -> Option<u64> {
        let (queue, wanted) = &*self.0;
        let mut queue = queue.lock();
        if queue.running == 0 {
            if let Err(error) = self.add_thread(&mut queue) {
                if !std::mem::replace(&mut queue.has_warned, true) {
                    log::warn!(
                        "set-up has no thread of its own, so a slow call delays the handling of faults: {error}"
                    );
                }
                drop(queue);
                let _ = catch_unwind(AssertUnwindSafe(job));
                return None;
            }
        } else if queue.running < BUSY_THREADS && queue.jobs.len() > JOBS_PER_THREAD * queue.running
        {
            let _ = self.add_thread(&mut queue);
        }
        if queue.jobs.is_empty() {
            queue.moved = Some(Instant::now());
        }
        queue.jobs.push_back(job);
        wanted.notify_one();
        Some(queue.started + queue.jobs.len() as u64 - 1)
    }

    /// Returns how many are ahead of the job, while it waits.
    fn relieve(&self, job: u64) -> Option<u64> {
        let mut queue = self.0.0.lock();
        let ahead = job.checked_sub(queue.started)?;
        if queue.moved.is_some_and(|time| time.elapsed() >= QUEUE_TIME) {
            queue.moved = Some(Instant::now());
            let wanted = queue.jobs.len().min(queue.running);
            let allowed = wanted.min(MAX_THREADS - queue.running);
            if allowed > 0 && queue.is_blocked() {
                // If none can be started, the jobs wait for those that there are.
                let _ = (0..allowed).try_for_each(|_| self.add_thread(&mut queue));
            }
        }
        Some(ahead)
    }

    fn add_thread(&self, queue: &mut Queue) -> Result<()> {
        for ended in queue.threads.extract_if(.., |thread| thread.is_finished()) {
            let _ = ended.join();
        }
        let shared = self.0.clone();
        let thread = process::spawn("braid-setup".into(), move || work(&shared.0, &shared.1))?;
        queue.threads.push(thread);
        queue.running += 1;
        Ok(())
    }
}

impl Queue {
    /// On a busy machine a thread may as long wait for a core, and more would not help.
    fn is_blocked(&self) -> bool {
        self.begun.len() == self.running && !self.begun.iter().any(|it| it.is_runnable())
    }
}

fn work(queue: &Mutex<Queue>, wanted: &Condvar) {
    let (mut queue, own) = (queue.lock(), ThreadId::current());
    queue.begun.push(own);
    let mut needed = Instant::now();
    loop {
        if let Some(job) = queue.jobs.pop_front() {
            queue.started += 1;
            // Idle threads are woken in turn, so a trickle of jobs would otherwise keep them all.
            let is_needed = queue.idle <= queue.jobs.len();
            let _ = MutexGuard::unlocked(&mut queue, || catch_unwind(AssertUnwindSafe(job)));
            queue.moved = Some(Instant::now());
            if is_needed {
                needed = Instant::now();
            }
        } else if queue.closed || needed.elapsed() >= IDLE_TIME {
            queue.running -= 1;
            queue.begun.retain(|other| *other != own);
            return;
        } else {
            queue.idle += 1;
            wanted.wait_until(&mut queue, needed + IDLE_TIME);
            queue.idle -= 1;
        }
    }
}

impl Handle {
    pub fn offload_and_forget(&self, call: impl FnOnce() + Send + 'static) {
        let runtime = self.clone();
        let offloaded = async move { runtime.offload(call).await };
        self.spawn(offloaded).detach();
    }

    pub async fn offload<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let (reply, outcome) = oneshot::channel();
        let offload = &self.reactor.offload;
        let job = offload.submit(Box::new(move || {
            if !reply.is_canceled() {
                let _ = reply.send(call());
            }
        }));
        let relief = async {
            while let Some(ahead) = job.and_then(|job| offload.relieve(job)) {
                // Those ahead of it look more often.
                let turns = (ahead / MAX_THREADS as u64).min(100) as u32;
                self.sleep(QUEUE_TIME * (1 + turns)).await;
            }
            std::future::pending().await
        };
        let outcome = outcome.or(relief).await;
        outcome.map_err(|_| Error::local("a set-up call panicked; please report this"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trickle_of_calls_keeps_no_spare_thread() {
        let offload = Offload::default();
        for _ in 0..8 {
            offload.add_thread(&mut offload.0.0.lock()).unwrap();
        }
        let deadline = Instant::now() + 10 * IDLE_TIME;
        while offload.0.0.lock().running > 1 {
            assert!(Instant::now() < deadline, "the spare threads stay");
            let (done, wait) = std::sync::mpsc::channel();
            offload.submit(Box::new(move || _ = done.send(()))).unwrap();
            wait.recv().unwrap();
            std::thread::sleep(IDLE_TIME / 100);
        }
        offload.join();
    }
}
