//! The progress thread, which drives all one-sided work of a process and sleeps while there is none.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::task::Wake;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::error::{Error, Result};
use crate::runtime::catch_panic;
use crate::sys::fork::PerProcess;
use crate::sys::process;

/// The thread spins this long after the last progress, because links move bytes only while they are
/// polled and report nothing until a whole message is through.
const SPIN_TIME: Duration = Duration::from_millis(20);
const SHORTEST_SLEEP: Duration = Duration::from_micros(50);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
/// A sleep between polls lasts this fraction of the time since the last progress.
const SLEEP_DIVISOR: u32 = 256;

static RUNNING: PerProcess<Mutex<Weak<ProgressThread>>> = PerProcess::new();

/// A task that the progress thread polls. Neither method may wait for a peer, or drop the last
/// reference to a [`Domain`](super::Domain).
pub trait Progress: Send + Sync {
    /// Says what the task does, for the error after a panic.
    fn doing(&self) -> &'static str;

    fn poll(self: Arc<Self>) -> Activity;

    /// Fails everything that waits for this task, after `poll` has panicked.
    fn on_panic(self: Arc<Self>, error: Error);
}

/// How soon a task needs its next poll, from the least urgent on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    /// The task needs no poll until its waker is scheduled.
    Idle,
    /// The task waits for something slow that wakes nobody, so the thread may sleep between polls.
    SlowPolling,
    /// The task waits for something fast, so the thread spins.
    Polling,
    /// The poll did some work.
    Progressed,
}

/// Dropping the last reference joins the thread.
pub struct ProgressThread {
    pub run_queue: Arc<RunQueue>,
    thread: Option<JoinHandle<()>>,
}

/// Asks the progress thread to poll one task.
pub struct ProgressWaker {
    run_queue: Arc<RunQueue>,
    /// Whether the waker is in the run queue or in the thread's list of active tasks.
    is_listed: AtomicBool,
    task: Weak<dyn Progress>,
}

#[derive(Default)]
pub struct RunQueue {
    scheduled: Mutex<Scheduled>,
    changed: Condvar,
}

#[derive(Default)]
struct Scheduled {
    wakers: Vec<Arc<ProgressWaker>>,
    is_closed: bool,
}

impl ProgressThread {
    /// Returns the thread of this process, and starts it if it is not running.
    pub fn shared() -> Result<Arc<Self>> {
        let mut running = RUNNING.get().lock();
        if let Some(shared) = running.upgrade() {
            return Ok(shared);
        }
        let run_queue = Arc::<RunQueue>::default();
        let queue = run_queue.clone();
        let run = move || queue.run();
        let thread = Some(process::spawn("braid-agent".into(), run)?);
        let shared = Arc::new(Self { run_queue, thread });
        *running = Arc::downgrade(&shared);
        Ok(shared)
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.run_queue.scheduled.lock().is_closed = true;
        self.run_queue.changed.notify_one();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
        // Each waker holds the run queue, so a waker that stayed in it would leak both.
        self.run_queue.scheduled.lock().wakers.clear();
    }
}

impl RunQueue {
    pub fn waker(self: &Arc<Self>, task: Weak<dyn Progress>) -> Arc<ProgressWaker> {
        Arc::new(ProgressWaker {
            run_queue: self.clone(),
            is_listed: AtomicBool::new(false),
            task,
        })
    }

    fn run(&self) {
        let mut active = Vec::<Arc<ProgressWaker>>::new();
        let mut last_progress = Instant::now();
        loop {
            let mut activity = Activity::Idle;
            active.retain(|waker| {
                let own = waker.poll_task();
                activity = activity.max(own);
                own != Activity::Idle
            });
            if activity == Activity::Progressed {
                last_progress = Instant::now();
            }
            let stalled = last_progress.elapsed();
            let spins = activity >= Activity::Polling && stalled < SPIN_TIME;
            if spins && activity != Activity::Progressed {
                // The peer, or another of our threads, may need this core.
                thread::yield_now();
            }
            let mut scheduled = self.scheduled.lock();
            if !spins && scheduled.wakers.is_empty() && !scheduled.is_closed {
                if active.is_empty() {
                    self.changed.wait(&mut scheduled);
                } else {
                    let sleep = (stalled / SLEEP_DIVISOR).clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
                    self.changed.wait_for(&mut scheduled, sleep);
                }
            }
            if scheduled.is_closed {
                return;
            }
            if !scheduled.wakers.is_empty() {
                active.append(&mut scheduled.wakers);
                last_progress = Instant::now();
            }
        }
    }
}

impl ProgressWaker {
    /// Has the task polled soon.
    pub fn schedule(self: &Arc<Self>) {
        if !self.is_listed.swap(true, SeqCst) {
            let mut scheduled = self.run_queue.scheduled.lock();
            if !scheduled.is_closed {
                scheduled.wakers.push(self.clone());
            }
        }
        self.run_queue.changed.notify_one();
    }

    /// Returns [`Activity::Idle`] if the waker is to leave the list of active tasks.
    fn poll_task(&self) -> Activity {
        let Some(task) = self.task.upgrade() else {
            return Activity::Idle;
        };
        let activity = poll_guarded(&task);
        if activity != Activity::Idle {
            return activity;
        }
        // Either the second poll sees new work, or that work's scheduler sees the waker unlisted.
        // This is a swap because a plain store would not acquire what the scheduler had written.
        self.is_listed.swap(false, SeqCst);
        let activity = poll_guarded(&task);
        if activity != Activity::Idle && self.is_listed.swap(true, SeqCst) {
            // A scheduler has put the waker into the run queue meanwhile.
            return Activity::Idle;
        }
        activity
    }
}

impl Wake for ProgressWaker {
    fn wake(self: Arc<Self>) {
        self.schedule();
    }
}

/// A panic fails only its own task, and the thread goes on with the others.
fn poll_guarded(task: &Arc<dyn Progress>) -> Activity {
    catch_panic(task.doing(), || task.clone().poll()).unwrap_or_else(|error| {
        let _ = catch_panic("handling a panic", || task.clone().on_panic(error));
        Activity::SlowPolling
    })
}
