//! For `rtrb`: what it promises, not how it does it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

/// Loom sees only the count, so a push orders nothing but its own item. It is never full.
pub struct RingBuffer<T> {
    items: std::sync::Mutex<VecDeque<T>>,
    pushed: AtomicUsize,
}

pub struct Producer<T>(Arc<RingBuffer<T>>, usize);
pub struct Consumer<T>(Arc<RingBuffer<T>>, usize);

#[derive(Debug)]
pub struct Empty;

impl<T> RingBuffer<T> {
    #[expect(clippy::new_ret_no_self, reason = "as in rtrb")]
    pub fn new(_capacity: usize) -> (Producer<T>, Consumer<T>) {
        let (items, pushed) = Default::default();
        let ring = Arc::new(Self { items, pushed });
        (Producer(ring.clone(), 0), Consumer(ring, 0))
    }
}

impl<T> Producer<T> {
    pub fn push(&mut self, item: T) {
        self.0.items.lock().unwrap().push_back(item);
        self.1 += 1;
        self.0.pushed.store(self.1, Release);
    }
}

impl<T> Consumer<T> {
    pub fn is_empty(&self) -> bool {
        self.0.pushed.load(Acquire) == self.1
    }

    pub fn pop(&mut self) -> Result<T, Empty> {
        if self.is_empty() {
            return Err(Empty);
        }
        self.1 += 1;
        self.0.items.lock().unwrap().pop_front().ok_or(Empty)
    }
}
