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

static RUNNING: PerProcess<Mutex<Weak<Agent>>> = PerProcess::new();

pub trait Chore: Send + Sync {
    /// Must not wait for a peer, nor hold the last reference to a [`Node`](super::Node).
    fn run(self: Arc<Self>) -> Pace;
}

/// What a run of a chore came to, from the least urgent on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pace {
    /// It needs no run until its errand is raised.
    Idle,
    /// It waits for something slow that wakes nobody.
    Dozing,
    Waiting,
    Moved,
}

pub struct Agent {
    board: Arc<Board>,
    thread: Option<JoinHandle<()>>,
}

/// A chore's way to call the agent.
pub struct Errand {
    board: Arc<Board>,
    is_listed: AtomicBool,
    chore: Weak<dyn Chore>,
}

#[derive(Default)]
pub struct Board {
    raised: Mutex<Raised>,
    wanted: Condvar,
}

#[derive(Default)]
struct Raised {
    errands: Vec<Arc<Errand>>,
    is_closed: bool,
}

impl Agent {
    pub fn shared() -> Result<Arc<Self>> {
        let mut running = RUNNING.get().lock();
        if let Some(agent) = running.upgrade() {
            return Ok(agent);
        }
        let board = Arc::<Board>::default();
        let its_board = board.clone();
        let thread = Some(process::spawn("braid-agent".into(), move || {
            its_board.serve()
        })?);
        let agent = Arc::new(Self { board, thread });
        *running = Arc::downgrade(&agent);
        Ok(agent)
    }

    pub fn board(&self) -> &Arc<Board> {
        &self.board
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.board.raised.lock().is_closed = true;
        self.board.wanted.notify_one();
        let _ = self.thread.take().map(JoinHandle::join);
        // Each holds the board.
        self.board.raised.lock().errands.clear();
    }
}

impl Board {
    pub fn errand(self: &Arc<Self>, chore: Weak<dyn Chore>) -> Arc<Errand> {
        Arc::new(Errand {
            board: self.clone(),
            is_listed: AtomicBool::new(false),
            chore,
        })
    }

    fn serve(&self) {
        let (mut errands, mut last_move) = (Vec::<Arc<Errand>>::new(), Instant::now());
        loop {
            let mut pace = Pace::Idle;
            errands.retain(|errand| errand.run().inspect(|own| pace = pace.max(*own)).is_some());
            if pace == Pace::Moved {
                last_move = Instant::now();
            }
            let still = last_move.elapsed();
            let spins = pace >= Pace::Waiting && still < SPIN_TIME;
            if spins && pace != Pace::Moved {
                // The peer, or our own background, may need this core.
                thread::yield_now();
            }
            let mut raised = self.raised.lock();
            if !spins && raised.errands.is_empty() && !raised.is_closed {
                let nap = (still / NAP_DIVISOR).clamp(SHORTEST_NAP, LONGEST_NAP);
                match errands.is_empty() {
                    true => self.wanted.wait(&mut raised),
                    false => _ = self.wanted.wait_for(&mut raised, nap),
                }
            }
            if raised.is_closed {
                return;
            }
            if !raised.errands.is_empty() {
                errands.append(&mut raised.errands);
                last_move = Instant::now();
            }
        }
    }
}

impl Errand {
    /// Has the chore run soon.
    pub fn raise(self: &Arc<Self>) {
        if !self.is_listed.swap(true, SeqCst) {
            let mut raised = self.board.raised.lock();
            if !raised.is_closed {
                raised.errands.push(self.clone());
            }
        }
        self.board.wanted.notify_one();
    }

    /// `None` if it leaves the agent's list.
    fn run(&self) -> Option<Pace> {
        let chore = self.chore.upgrade()?;
        let pace = chore.clone().run();
        if pace != Pace::Idle {
            return Some(pace);
        }
        // Either this second run sees the new work, or its raiser sees that we are not listed. A
        // plain store would not show us what that raiser had done.
        self.is_listed.swap(false, SeqCst);
        Some(chore.run()).filter(|&pace| pace != Pace::Idle && !self.is_listed.swap(true, SeqCst))
    }
}

impl Wake for Errand {
    fn wake(self: Arc<Self>) {
        self.raise();
    }
}
