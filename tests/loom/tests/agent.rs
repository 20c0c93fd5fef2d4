//! How the thread that drives one-sided work falls asleep, and is woken.

extern crate braid_loom as parking_lot;

#[path = "../../../src/rma/progress.rs"]
#[allow(dead_code)]
mod agent;

mod sys {
    pub use braid_loom::{fork, process};
}

use std::model::{self, Doorbell};
use std::models;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use agent::{Agent, Chore, Pace};
use braid_loom::error;

const ORDERS: u64 = 2;

fn main() {
    // Whoever loses this swap meets the other at the board's lock.
    model::check(models![no_order_is_left_waiting], &["swap(true, SeqCst))"]);
}

/// It orders nothing itself: an errand is a waker, which must show the next run what preceded it.
#[derive(Default)]
struct Desk {
    submitted: AtomicU64,
    served: std::sync::Mutex<u64>,
    all_served: Doorbell,
}

impl Chore for Desk {
    fn run(self: Arc<Self>) -> Pace {
        let submitted = self.submitted.load(Relaxed);
        if std::mem::replace(&mut *self.served.lock().unwrap(), submitted) == submitted {
            return Pace::Idle;
        }
        if submitted == ORDERS {
            self.all_served.ring();
        }
        Pace::Moved
    }
}

fn no_order_is_left_waiting() {
    let (agent, desk) = (Agent::shared().unwrap(), Arc::<Desk>::default());
    let errand = agent.board().errand(Arc::<Desk>::downgrade(&desk));
    for _ in 0..ORDERS {
        desk.submitted.fetch_add(1, Relaxed);
        errand.raise();
    }
    desk.all_served.wait();
}
