//! One rail's flusher, and how much of what came through the rail it has flushed.

use crate::error::Result;
use crate::protocol::Buffer;
use crate::transport::verbs::Flusher;

pub struct Rail {
    flusher: Flusher,
    /// The number of the latest flush, and the chunks that had arrived when it was started.
    started: u64,
    started_chunks: u64,
    /// How many flushes are known to have finished, and how many chunks those are known to cover.
    pub finished: u64,
    pub flushed_chunks: u64,
}

impl Rail {
    pub fn new(flusher: Flusher) -> Self {
        Self {
            flusher,
            started: 0,
            started_chunks: 0,
            finished: 0,
            flushed_chunks: 0,
        }
    }

    /// Starts a flush of the `chunks` that have arrived on the rail, and returns its number.
    ///
    /// # Safety
    /// The buffer's region lives until the flush has finished or the rail is dropped.
    pub unsafe fn start(&mut self, buffer: &Buffer, chunks: u64) -> Result<u64> {
        // SAFETY: the caller keeps the region for as long as the flusher needs it.
        self.started = unsafe { self.flusher.start(buffer) }?;
        self.started_chunks = chunks;
        Ok(self.started)
    }

    /// Returns how many flushes have finished.
    pub fn poll(&mut self) -> Result<u64> {
        self.finished = self.flusher.finished()?;
        if self.finished >= self.started {
            self.flushed_chunks = self.started_chunks;
        }
        Ok(self.finished)
    }
}
