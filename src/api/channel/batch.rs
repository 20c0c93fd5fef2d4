//! The steps with which an executor runs one batch of sends and receives.

use std::ops::Range;

use super::buffers::DEPTH;
use super::counters::{Counter, Counts};
use crate::api::Result;

/// Runs steps in order, either at once or by queueing them on a stream.
pub trait Executor {
    fn wait(&mut self, counter: Counter, count: u64) -> Result<()>;

    fn mark(&mut self, counter: Counter, count: u64) -> Result<()>;

    /// Copies from one of the batch's sends into the outbound buffers.
    fn fill(&mut self, chunk: &Chunk) -> Result<()>;

    /// Copies from the inbound buffers into one of the batch's receives.
    fn drain(&mut self, chunk: &Chunk) -> Result<()>;
}

pub struct Chunk {
    /// The chunk's number among all chunks of its direction.
    pub number: u64,
    /// The index of the batch's send or receive that the chunk belongs to.
    pub message: usize,
    pub bytes: Range<usize>,
}

pub struct Batch<'a> {
    /// The size of each send.
    pub sends: &'a [usize],
    pub receives: &'a [usize],
    pub chunk_bytes: usize,
    /// The numbers of chunks in all earlier batches.
    pub before: Counts,
    pub after: Counts,
}

/// An empty message has one chunk, which carries the message's size.
pub fn chunks_in(size: usize, chunk_bytes: usize) -> u64 {
    size.div_ceil(chunk_bytes).max(1) as u64
}

impl Batch<'_> {
    pub fn execute(&self, executor: &mut impl Executor) -> Result<()> {
        // Earlier batches may be running on other executors.
        if !self.sends.is_empty() {
            executor.wait(Counter::Sent, self.before.outbound)?;
        }
        if !self.receives.is_empty() {
            executor.wait(Counter::Drained, self.before.inbound)?;
        }
        let mut sends = self.chunks(self.sends, self.before.outbound);
        let mut receives = self.chunks(self.receives, self.before.inbound);
        // The directions advance in step, or two ends that both send would each wait for the other
        // to make room. The sends lead by one, so that a chunk travels while the next is copied.
        if let Some(chunk) = sends.next() {
            send(executor, &chunk)?;
        }
        loop {
            let (outbound, inbound) = (sends.next(), receives.next());
            if outbound.is_none() && inbound.is_none() {
                break;
            }
            if let Some(chunk) = outbound {
                send(executor, &chunk)?;
            }
            if let Some(chunk) = inbound {
                receive(executor, &chunk)?;
            }
        }
        if !self.sends.is_empty() {
            executor.wait(Counter::Delivered, self.after.outbound)?;
            executor.mark(Counter::Sent, self.after.outbound)?;
        }
        Ok(())
    }

    /// Marks a failed batch as finished, for later batches and for the channel's drop.
    pub fn skip(&self, executor: &mut impl Executor) -> Result<()> {
        if !self.sends.is_empty() {
            executor.mark(Counter::Sent, self.after.outbound)?;
        }
        if !self.receives.is_empty() {
            executor.mark(Counter::Drained, self.after.inbound)?;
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
