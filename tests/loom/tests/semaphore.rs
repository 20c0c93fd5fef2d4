//! Taking a semaphore's signal. `braid_device_try_wait` is the same code, with the words swapped.

#[path = "../../../src/api/semaphore/take.rs"]
mod claim;

use std::model::{self, Plain};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::{models, thread};

fn main() {
    let models = models![
        host_and_gpu_never_take_the_same_signal,
        two_host_threads_never_take_the_same_signal,
        the_taker_sees_what_came_before_the_signal,
    ];
    // A thread always sees its own claim.
    model::check(models, &["load(SeqCst)) {"]);
}

#[derive(Default)]
struct Semaphore {
    arrived: AtomicU64,
    taken: [AtomicU64; 2],
}

impl Semaphore {
    fn take(&self, side: usize) -> bool {
        claim::take_signal(&self.arrived, &self.taken[side], &self.taken[1 - side])
    }
}

fn assert_one_takes_it(sides: [usize; 2]) {
    let semaphore = Arc::<Semaphore>::default();
    semaphore.arrived.store(1, Relaxed);
    let its_semaphore = semaphore.clone();
    let other = thread::spawn(move || its_semaphore.take(sides[0]));
    let takers = [semaphore.take(sides[1]), other.join().unwrap()];
    assert_ne!(takers, [true; 2], "both took it");
    assert_ne!(takers, [false; 2], "neither took it");
}

fn host_and_gpu_never_take_the_same_signal() {
    assert_one_takes_it([0, 1]);
}

fn two_host_threads_never_take_the_same_signal() {
    assert_one_takes_it([0, 0]);
}

fn the_taker_sees_what_came_before_the_signal() {
    let shared = Arc::<(Semaphore, Plain)>::default();
    let its_share = shared.clone();
    let agent = thread::spawn(move || {
        its_share.1.write(1);
        its_share.0.arrived.fetch_add(1, AcqRel);
    });
    if shared.0.take(0) {
        assert_eq!(shared.1.read(), 1);
    }
    agent.join().unwrap();
}
