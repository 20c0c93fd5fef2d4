//! The counters by which executors and the proxy wait for each other. All count chunks.

use std::sync::atomic::Ordering::{Acquire, Release};

use crate::api::words::{self, Words, word};
use crate::api::{Connection, Memory, Permissions, Result};

/// Past every count, also for a stream, whose comparison wraps at 2^63.
const RELEASED: u64 = 1 << 62;
/// A cache line each, since the processor writes some and the GPU others.
const STRIDE: usize = 128;

#[derive(Clone, Copy)]
pub enum Counter {
    /// By a executor: they are in our outbound buffers.
    Filled,
    /// By the proxy: they are in the peer's inbound buffers.
    Delivered,
    /// By a executor: it is through with their sends.
    Sent,
    /// By the proxy: they are in our inbound buffers, and of the size that is expected.
    Admitted,
    /// By a executor: they have left our inbound buffers.
    Drained,
}

/// Of chunks, since the channel was made.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub outbound: u64,
    pub inbound: u64,
}

pub struct Counters<M = Memory>(pub M);

impl Counter {
    pub fn offset(self) -> usize {
        self as usize * STRIDE
    }
}

impl Counters {
    pub fn new(connection: &Connection) -> Result<Self> {
        let len = Counter::Drained.offset() + STRIDE;
        words::allocate(connection, len, Permissions::NONE).map(Self)
    }
}

impl<M: Words> Counters<M> {
    pub fn get(&self, counter: Counter) -> u64 {
        word(&self.0, counter.offset()).load(Acquire)
    }

    pub fn set(&self, counter: Counter, count: u64) {
        word(&self.0, counter.offset()).store(count, Release);
    }

    /// No executor waits for the proxy again.
    pub fn release_all(&self) {
        self.set(Counter::Delivered, RELEASED);
        self.set(Counter::Admitted, RELEASED);
    }

    /// Whether the executors are through with so many.
    pub fn have_reached(&self, counts: Counts) -> bool {
        self.get(Counter::Sent) >= counts.outbound && self.get(Counter::Drained) >= counts.inbound
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use std::sync::Arc;

    use super::*;
    use crate::sync::AtomicU64;
    use crate::sync::model::{self, Plain};

    #[test]
    fn a_counter_passes_a_buffer_on() {
        let fill_and_read = || {
            let counters = Counters(Arc::<[AtomicU64; 1]>::default());
            let state = Arc::new((counters, Plain::default()));
            let shared = state.clone();
            let executor = model::spawn(move || {
                shared.1.write(1);
                shared.0.set(Counter::Filled, 1);
            });
            if state.0.get(Counter::Filled) == 1 {
                assert_eq!(state.1.read(), 1);
            }
            executor.join().unwrap();
        };
        model::check(&[fill_and_read], &[]);
    }
}
