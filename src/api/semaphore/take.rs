//! Taking a signal for which the host and a GPU may both be waiting.

use std::sync::atomic::Ordering::SeqCst;

use crate::sync::AtomicU64;

/// No atomic operation spans the PCIe bus. So each side counts the signal in a word of its own, and
/// then checks whether the other side has counted the same signal. If so it undoes its count, and
/// the last side to undo finds the signal free again.
pub fn take_signal(arrived: &AtomicU64, ours: &AtomicU64, theirs: &AtomicU64) -> bool {
    let is_covered = |ours: u64| ours + theirs.load(SeqCst) <= arrived.load(SeqCst);
    let claim = |taken| is_covered(taken + 1).then_some(taken + 1);
    while ours.fetch_update(SeqCst, SeqCst, claim).is_ok() {
        if is_covered(ours.load(SeqCst)) {
            return true;
        }
        ours.fetch_sub(1, SeqCst);
    }
    false
}

#[cfg(all(test, loom))]
mod loom_tests {
    use std::sync::Arc;
    use std::sync::atomic::Ordering::{AcqRel, Relaxed};

    use super::*;
    use crate::sync::model::{self, Plain};

    #[derive(Default)]
    struct Semaphore {
        arrived: AtomicU64,
        /// The host's count and the GPU's, whose code is the same with the two swapped.
        taken: [AtomicU64; 2],
        payload: Plain,
    }

    impl Semaphore {
        fn take(&self, side: usize) -> bool {
            take_signal(&self.arrived, &self.taken[side], &self.taken[1 - side])
        }
    }

    #[test]
    fn one_waiter_takes_a_signal_and_sees_what_came_before() {
        let models: [fn(); 3] = [|| compete([0, 1]), || compete([0, 0]), signal_and_take];
        // A thread always sees its own count.
        model::check(&models, &["load(SeqCst)) {"]);
    }

    fn compete(sides: [usize; 2]) {
        let semaphore = Arc::<Semaphore>::default();
        semaphore.arrived.store(1, Relaxed);
        let shared = semaphore.clone();
        let other = model::spawn(move || shared.take(sides[0]));
        assert_ne!(semaphore.take(sides[1]), other.join().unwrap());
    }

    fn signal_and_take() {
        let semaphore = Arc::<Semaphore>::default();
        let shared = semaphore.clone();
        let signaller = model::spawn(move || {
            shared.payload.write(1);
            shared.arrived.fetch_add(1, AcqRel);
        });
        if semaphore.take(0) {
            assert_eq!(semaphore.payload.read(), 1);
        }
        signaller.join().unwrap();
    }
}
