//! The thread that drives all one-sided work of a process. It sleeps while there is none.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::task::Wake;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::error::Result;
use crate::sys::fork::PerProcess;
use crate::sys::process;

/// Links move bytes only while they are polled, and tell of it only when a whole message is through.
const SPIN_TIME: Duration = Duration::from_millis(20);
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// A nap is this part of the time since anything moved.
const NAP_DIVISOR: u32 = 256;

static RUNNING: PerProcess<Mutex<Weak<ProgressThread>>> = PerProcess::new();

pub trait Progress: Send + Sync {
    /// Must not wait for a peer, nor hold the last reference to a [`Domain`](super::Domain).
    fn poll(self: Arc<Self>) -> Activity;
}

/// What a run of a chore came to, from the least urgent on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    /// It needs no run until its waker is raised.
    Idle,
    /// It waits for something slow that wakes nobody.
    SlowPolling,
    Polling,
    Progressed,
}

pub struct ProgressThread {
    run_queue: Arc<RunQueue>,
    thread: Option<JoinHandle<()>>,
}

/// A chore's way to call the agent.
pub struct ProgressWaker {
    run_queue: Arc<RunQueue>,
    is_listed: AtomicBool,
    chore: Weak<dyn Progress>,
}

#[derive(Default)]
pub struct RunQueue {
    raised: Mutex<Raised>,
    wanted: Condvar,
}

#[derive(Default)]
struct Raised {
    wakers: Vec<Arc<ProgressWaker>>,
    is_closed: bool,
}

impl ProgressThread {
    pub fn shared() -> Result<Arc<Self>> {
        let mut running = RUNNING.get().lock();
        if let Some(agent) = running.upgrade() {
            return Ok(agent);
        }
        let run_queue = Arc::<RunQueue>::default();
        let its_board = run_queue.clone();
        let thread = Some(process::spawn("braid-agent".into(), move || {
            its_board.serve()
        })?);
        let agent = Arc::new(Self { run_queue, thread });
        *running = Arc::downgrade(&agent);
        Ok(agent)
    }

    pub fn run_queue(&self) -> &Arc<RunQueue> {
        &self.run_queue
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.run_queue.raised.lock().is_closed = true;
        self.run_queue.wanted.notify_one();
        let _ = self.thread.take().map(JoinHandle::join);
        // Each holds the run_queue.
        self.run_queue.raised.lock().wakers.clear();
    }
}

impl RunQueue {
    pub fn waker(self: &Arc<Self>, chore: Weak<dyn Progress>) -> Arc<ProgressWaker> {
        Arc::new(ProgressWaker {
            run_queue: self.clone(),
            is_listed: AtomicBool::new(false),
            chore,
        })
    }

    fn serve(&self) {
        let (mut wakers, mut last_move) = (Vec::<Arc<ProgressWaker>>::new(), Instant::now());
        loop {
            let mut activity = Activity::Idle;
            wakers.retain(|waker| {
                waker
                    .run()
                    .inspect(|own| activity = activity.max(*own))
                    .is_some()
            });
            if activity == Activity::Progressed {
                last_move = Instant::now();
            }
            let still = last_move.elapsed();
            let spins = activity >= Activity::Polling && still < SPIN_TIME;
            if spins && activity != Activity::Progressed {
                // The peer, or our own background, may need this core.
                thread::yield_now();
            }
            let mut raised = self.raised.lock();
            if !spins && raised.wakers.is_empty() && !raised.is_closed {
                let nap = (still / NAP_DIVISOR).clamp(SHORTEST_NAP, LONGEST_NAP);
                match wakers.is_empty() {
                    true => self.wanted.wait(&mut raised),
                    false => _ = self.wanted.wait_for(&mut raised, nap),
                }
            }
            if raised.is_closed {
                return;
            }
            if !raised.wakers.is_empty() {
                wakers.append(&mut raised.wakers);
                last_move = Instant::now();
            }
        }
    }
}

impl ProgressWaker {
    /// Has the chore run soon.
    pub fn schedule(self: &Arc<Self>) {
        if !self.is_listed.swap(true, SeqCst) {
            let mut raised = self.run_queue.raised.lock();
            if !raised.is_closed {
                raised.wakers.push(self.clone());
            }
        }
        self.run_queue.wanted.notify_one();
    }

    /// `None` if it leaves the agent's list.
    fn run(&self) -> Option<Activity> {
        let chore = self.chore.upgrade()?;
        let activity = chore.clone().poll();
        if activity != Activity::Idle {
            return Some(activity);
        }
        // Either this second run sees the new work, or its raiser sees that we are not listed. A
        // plain store would not show us what that raiser had done.
        self.is_listed.swap(false, SeqCst);
        Some(chore.poll())
            .filter(|&activity| activity != Activity::Idle && !self.is_listed.swap(true, SeqCst))
    }
}

impl Wake for ProgressWaker {
    fn wake(self: Arc<Self>) {
        self.schedule();
    }
}
