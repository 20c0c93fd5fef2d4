//! What the poster of a sending stream's pieces and its worker tell each other, with no lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};

#[derive(Default)]
pub struct Shift {
    /// The stream is armed, or a worker has it.
    busy: AtomicBool,
    chunks_written: AtomicU64,
}

impl Shift {
    /// After posting. If true, the stream was idle and the caller must arm it.
    pub fn begin(&self) -> bool {
        fence(SeqCst);
        !self.busy.swap(true, Relaxed)
    }

    /// By a worker that has run out of pieces. If false, more have come and it must arm the stream.
    pub fn end(&self, is_drained: impl FnOnce() -> bool) -> bool {
        self.busy.store(false, Relaxed);
        // Either we see a piece that is posted now, or its poster sees that we are idle.
        fence(SeqCst);
        is_drained() || self.busy.swap(true, Relaxed)
    }

    /// The worker is through with the buffers of so many.
    pub fn set_chunks_written(&self, count: u64) {
        self.chunks_written.store(count, Release);
    }

    pub fn chunks_written(&self) -> u64 {
        self.chunks_written.load(Acquire)
    }
}
