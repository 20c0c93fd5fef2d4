//! The two executors of a batch: the calling thread and a CUDA stream.

use super::StreamBuffer;
use super::batch::{Chunk, Executor};
use super::buffers::Buffers;
use super::counters::Counter;
use super::proxy::Proxy;
use crate::api::progress_cell::ProgressCell;
use crate::api::{Error, Result};
use crate::rma::Timeout;
use crate::sys::application::Stream;

pub struct ThreadExecutor<'a, 'b> {
    pub proxy: &'a ProgressCell<Proxy>,
    pub buffers: &'a Buffers,
    pub sends: &'a [&'a [u8]],
    pub receives: &'a mut [&'b mut [u8]],
    pub timeout: Timeout<'static>,
}

/// The channel keeps its buffers until the stream has run the last step of every batch.
pub struct StreamExecutor<'a> {
    stream: Stream,
    buffers: &'a Buffers,
    sends: &'a [StreamBuffer],
    receives: &'a [StreamBuffer],
}

impl Executor for ThreadExecutor<'_, '_> {
    fn wait(&mut self, counter: Counter, count: u64) -> Result<()> {
        let check = |proxy: &Proxy| {
            let is_reached = || self.buffers.counters.get(counter) >= count;
            proxy.failure().map(Err).or(is_reached().then_some(Ok(())))
        };
        let what = match counter {
            Counter::Admitted | Counter::Drained => "the peer to send",
            _ => "the peer to receive",
        };
        let outcome = self.proxy.wait(&mut self.timeout, check)?;
        let timed_out = || Error::timeout(what, &self.timeout).context("the channel has ended");
        outcome.ok_or_else(timed_out)?
    }

    fn mark(&mut self, counter: Counter, count: u64) -> Result<()> {
        let counters = &self.buffers.counters;
        // After a failure, threads skip their batches in any order, so the counter must not go
        // back.
        (self.proxy).update(|_| counters.set(counter, count.max(counters.get(counter))))
    }

    fn fill(&mut self, chunk: &Chunk) -> Result<()> {
        let bytes = &self.sends[chunk.message][chunk.bytes.clone()];
        let offset = self.buffers.offset_of(chunk.number);
        self.buffers.outbound.memory.store(offset, bytes)
    }

    fn drain(&mut self, chunk: &Chunk) -> Result<()> {
        let bytes = &mut self.receives[chunk.message][chunk.bytes.clone()];
        let offset = self.buffers.offset_of(chunk.number);
        self.buffers.inbound.memory.load(offset, bytes)
    }
}

impl<'a> StreamExecutor<'a> {
    /// # Safety
    /// The stream may use the buffers of `sends` and `receives` until it has run their steps.
    pub unsafe fn new(
        stream: Stream,
        buffers: &'a Buffers,
        sends: &'a [StreamBuffer],
        receives: &'a [StreamBuffer],
    ) -> Self {
        Self {
            stream,
            buffers,
            sends,
            receives,
        }
    }
}

impl Executor for StreamExecutor<'_> {
    fn wait(&mut self, counter: Counter, count: u64) -> Result<()> {
        let word = self.buffers.device_address(counter);
        // SAFETY: the channel keeps the counters pinned until the stream has run this step.
        Ok(unsafe { self.stream.wait_for(word, count) }?)
    }

    fn mark(&mut self, counter: Counter, count: u64) -> Result<()> {
        let word = self.buffers.device_address(counter);
        // SAFETY: the channel keeps the counters pinned until the stream has run this step.
        Ok(unsafe { self.stream.write(word, count) }?)
    }

    fn fill(&mut self, chunk: &Chunk) -> Result<()> {
        let (buffers, bytes) = (self.buffers, &chunk.bytes);
        let slot = buffers.outbound.device_address() + buffers.offset_of(chunk.number) as u64;
        let from = self.sends[chunk.message].address as u64 + bytes.start as u64;
        // SAFETY: the channel keeps the slot, and by `new` the stream may use the send's buffer.
        Ok(unsafe { self.stream.copy(slot, from, bytes.len()) }?)
    }

    fn drain(&mut self, chunk: &Chunk) -> Result<()> {
        let (buffers, bytes) = (self.buffers, &chunk.bytes);
        let slot = buffers.inbound.device_address() + buffers.offset_of(chunk.number) as u64;
        let to = self.receives[chunk.message].address as u64 + bytes.start as u64;
        // SAFETY: the channel keeps the slot, and by `new` the stream may use the receive's buffer.
        Ok(unsafe { self.stream.copy(to, slot, bytes.len()) }?)
    }
}
