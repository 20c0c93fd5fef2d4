//! The steps by which a executor carries out one batch.

use std::ops::Range;

use super::buffers::DEPTH;
use super::counters::{Counter, Counts};
use crate::api::Result;

/// Takes steps in order: at once, or by queueing them.
pub trait Executor {
    fn wait(&mut self, counter: Counter, count: u64) -> Result<()>;

    fn mark(&mut self, counter: Counter, count: u64) -> Result<()>;

    /// Copies from one of the batch's sends into the outbound buffers.
    fn fill(&mut self, chunk: &Chunk) -> Result<()>;

    /// Copies from the inbound buffers into one of the batch's receives.
    fn drain(&mut self, chunk: &Chunk) -> Result<()>;
}

pub struct Chunk {
    /// Among all of its direction.
    pub number: u64,
    /// Which of the batch's sends or receives it is part of.
    pub message: usize,
    pub bytes: Range<usize>,
}

pub struct Batch<'a> {
    /// Their sizes.
    pub sends: &'a [usize],
    pub receives: &'a [usize],
    pub chunk_bytes: usize,
    pub before: Counts,
    pub after: Counts,
}

/// An empty message has one too, which carries its size.
pub fn chunks_in(size: usize, chunk_bytes: usize) -> u64 {
    size.div_ceil(chunk_bytes).max(1) as u64
}

impl Batch<'_> {
    pub fn execute(&self, executor: &mut impl Executor) -> Result<()> {
        self.await_earlier_batches(executor)?;
        let mut sends = self.chunks(self.sends, self.before.outbound);
        let mut receives = self.chunks(self.receives, self.before.inbound);
        // In step, or two ends that both send would each wait for the other to make room. The sends
        // lead by one, so that a chunk travels while the next is copied.
        sends
            .next()
            .map_or(Ok(()), |chunk| send(executor, &chunk))?;
        loop {
            let (outbound, inbound) = (sends.next(), receives.next());
            if outbound.is_none() && inbound.is_none() {
                break;
            }
            outbound.map_or(Ok(()), |chunk| send(executor, &chunk))?;
            inbound.map_or(Ok(()), |chunk| receive(executor, &chunk))?;
        }
        if !self.sends.is_empty() {
            executor.wait(Counter::Delivered, self.after.outbound)?;
            executor.mark(Counter::Sent, self.after.outbound)?;
        }
        Ok(())
    }

    /// After a failure: lets later batches, and the channel's drop, know that the executor is through.
    pub fn skip(&self, executor: &mut impl Executor) -> Result<()> {
        if !self.sends.is_empty() {
            executor.mark(Counter::Sent, self.after.outbound)?;
        }
        if !self.receives.is_empty() {
            executor.mark(Counter::Drained, self.after.inbound)?;
        }
        Ok(())
    }

    /// They may be on other executors.
    fn await_earlier_batches(&self, executor: &mut impl Executor) -> Result<()> {
        if !self.sends.is_empty() {
            executor.wait(Counter::Sent, self.before.outbound)?;
        }
        if !self.receives.is_empty() {
            executor.wait(Counter::Drained, self.before.inbound)?;
        }
        Ok(())
    }

    fn chunks(&self, sizes: &[usize], first: u64) -> impl Iterator<Item = Chunk> {
        let step = self.chunk_bytes;
        let parts = sizes.iter().enumerate().flat_map(move |(message, &size)| {
            let starts = (0..chunks_in(size, step)).map(move |index| index as usize * step);
            starts.map(move |start| (message, start..size.min(start + step)))
        });
        parts.zip(first..).map(|((message, bytes), number)| Chunk {
            number,
            message,
            bytes,
        })
    }
}

fn send(executor: &mut impl Executor, chunk: &Chunk) -> Result<()> {
    executor.wait(Counter::Delivered, (chunk.number + 1).saturating_sub(DEPTH))?;
    if !chunk.bytes.is_empty() {
        executor.fill(chunk)?;
    }
    executor.mark(Counter::Filled, chunk.number + 1)
}

fn receive(executor: &mut impl Executor, chunk: &Chunk) -> Result<()> {
    executor.wait(Counter::Admitted, chunk.number + 1)?;
    if !chunk.bytes.is_empty() {
        executor.drain(chunk)?;
    }
    executor.mark(Counter::Drained, chunk.number + 1)
}
