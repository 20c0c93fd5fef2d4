//! What the poster of a sending stream's transmits and its worker tell each other, with no lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::sync::{AtomicBool, AtomicU64, fence};

#[derive(Default)]
pub struct ArmedFlag {
    /// The stream is armed, or a worker has it.
    busy: AtomicBool,
    chunks_written: AtomicU64,
}

impl ArmedFlag {
    /// After posting. If true, the stream was idle and the caller must arm it.
    pub fn set(&self) -> bool {
        fence(SeqCst);
        !self.busy.swap(true, Relaxed)
    }

    /// By a worker that has run out of transmits. If false, more have come and it must arm the stream.
    pub fn clear(&self, is_drained: impl FnOnce() -> bool) -> bool {
        self.busy.store(false, Relaxed);
        // Either we see a transmit that is posted now, or its poster sees that we are idle.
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
