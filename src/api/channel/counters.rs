//! The counters on which the executors and the proxy wait for each other. All of them count chunks.

use std::sync::atomic::Ordering::{Acquire, Release};

use crate::api::memory::AtomicWords;
use crate::api::{Connection, Memory, Permissions, Result};

/// A value above every count, even for a stream, whose comparison wraps at 2^63.
const RELEASED: u64 = 1 << 62;
/// Each counter has its own cache line, because the CPU writes some and the GPU writes others.
const STRIDE: usize = 128;

#[derive(Clone, Copy)]
pub enum Counter {
    /// An executor has copied these chunks into our outbound buffers.
    Filled,
    /// The proxy has delivered these chunks to the peer's inbound buffers.
    Delivered,
    /// An executor has finished the sends that these chunks belong to.
    Sent,
    /// The proxy has found these chunks in our inbound buffers, and has checked their messages'
    /// sizes.
    Admitted,
    /// An executor has copied these chunks out of our inbound buffers.
    Drained,
}

/// Numbers of chunks since the channel was made.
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
        connection.allocate(len, Permissions::NONE).map(Self)
    }
}

impl<M: AtomicWords> Counters<M> {
    pub fn get(&self, counter: Counter) -> u64 {
        self.0.atomic(counter.offset()).load(Acquire)
    }

    pub fn set(&self, counter: Counter, count: u64) {
        self.0.atomic(counter.offset()).store(count, Release);
    }

    /// After this, no executor waits for the proxy again.
    pub fn release_all(&self) {
        self.set(Counter::Delivered, RELEASED);
        self.set(Counter::Admitted, RELEASED);
    }

    /// Whether the executors have finished with that many chunks.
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
