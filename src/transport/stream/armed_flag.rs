//! The lock-free handshake between the thread that posts to a bulk stream and the stream's worker.
//! It makes sure that a stream with work is armed exactly once.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::sync::{AtomicBool, AtomicU64, fence};

#[derive(Default)]
pub struct ArmedFlag {
    /// The stream is armed, or a worker is serving it.
    busy: AtomicBool,
    chunks_written: AtomicU64,
}

impl ArmedFlag {
    /// Called after posting. Returns true if the stream was idle, and the caller must then arm it.
    pub fn set(&self) -> bool {
        fence(SeqCst);
        !self.busy.swap(true, Relaxed)
    }

    /// Called by a worker whose queue is empty. Returns false if more work has come meanwhile, and
    /// the worker must then arm the stream.
    pub fn clear(&self, is_drained: impl FnOnce() -> bool) -> bool {
        self.busy.store(false, Relaxed);
        // Either the worker sees a chunk that is being posted, or the poster sees the clear flag.
        fence(SeqCst);
        is_drained() || self.busy.swap(true, Relaxed)
    }

    /// Publishes how many chunks have been written, so that their buffers may be reused.
    pub fn set_chunks_written(&self, count: u64) {
        self.chunks_written.store(count, Release);
    }

    pub fn chunks_written(&self) -> u64 {
        self.chunks_written.load(Acquire)
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use std::sync::Arc;

    use super::*;
    use crate::sync::AtomicUsize;
    use crate::sync::model::{self, Doorbell, Plain};

    #[derive(Default)]
    struct Stream {
        armed_flag: ArmedFlag,
        buffers: [Plain; 3],
        /// Stands for the queue of chunks.
        posted: AtomicUsize,
        epoll: Doorbell,
        is_armed: AtomicBool,
    }

    impl Stream {
        fn arm(&self) {
            assert!(!self.is_armed.swap(true, Relaxed), "armed twice");
            self.epoll.ring();
        }

        fn work(&self) {
            let mut written = 0;
            while written < self.buffers.len() {
                self.epoll.wait();
                self.is_armed.store(false, Relaxed);
                while written < self.posted.load(Acquire) {
                    self.buffers[written].read();
                    written += 1;
                }
                self.armed_flag.set_chunks_written(written as u64);
                if !self
                    .armed_flag
                    .clear(|| written == self.posted.load(Acquire))
                {
                    self.arm();
                }
            }
        }
    }

    #[test]
    fn every_chunk_is_written_and_its_buffer_is_then_free() {
        let post_all = || {
            let stream = Arc::<Stream>::default();
            let shared = stream.clone();
            let worker = model::spawn(move || shared.work());
            for count in 1..=stream.buffers.len() {
                stream.posted.store(count, Release);
                if stream.armed_flag.set() {
                    stream.arm();
                }
            }
            for buffer in &stream.buffers[..stream.armed_flag.chunks_written() as usize] {
                buffer.write(1);
            }
            worker.join().unwrap();
        };
        model::check(&[post_all], &[]);
    }
}
