//! The two things that can follow a script: the calling thread, and a CUDA stream.

use std::time::Duration;

use super::StreamBuffer;
use super::buffers::Buffers;
use super::gates::Gate;
use super::pump::Pump;
use super::script::{Chunk, Lane};
use crate::access::Timeout;
use crate::api::tended::Tended;
use crate::api::{Error, Result};
use crate::sys::application::Stream;

pub struct ThreadLane<'a, 'b> {
    pump: &'a Tended<Pump>,
    buffers: &'a Buffers,
    sends: &'a [&'a [u8]],
    receives: &'a mut [&'b mut [u8]],
    timeout: Timeout<'static>,
}

/// The channel keeps its buffers until the stream has taken a script's last step.
pub struct StreamLane<'a> {
    stream: Stream,
    buffers: &'a Buffers,
    sends: &'a [StreamBuffer],
    receives: &'a [StreamBuffer],
}

impl<'a, 'b> ThreadLane<'a, 'b> {
    pub fn new(
        pump: &'a Tended<Pump>,
        buffers: &'a Buffers,
        sends: &'a [&'a [u8]],
        receives: &'a mut [&'b mut [u8]],
        timeout: Duration,
    ) -> Self {
        Self {
            pump,
            buffers,
            sends,
            receives,
            timeout: Timeout::new(timeout),
        }
    }
}

impl Lane for ThreadLane<'_, '_> {
    fn wait(&mut self, gate: Gate, count: u64) -> Result<()> {
        let look = |pump: &Pump| {
            let is_open = || self.buffers.gates.get(gate) >= count;
            pump.failure().map(Err).or(is_open().then_some(Ok(())))
        };
        self.pump.wait(&mut self.timeout, look)?.unwrap_or_else(|| {
            let what = match gate {
                Gate::Admitted | Gate::Drained => "the peer to send",
                _ => "the peer to receive",
            };
            Err(Error::timeout(what, &self.timeout).context("the channel has ended"))
        })
    }

    fn mark(&mut self, gate: Gate, count: u64) -> Result<()> {
        let gates = &self.buffers.gates;
        // Threads sign off in any order.
        (self.pump).change(|_| gates.set(gate, count.max(gates.get(gate))))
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

impl<'a> StreamLane<'a> {
    /// # Safety
    /// The stream may use the sends and receives until it has passed their steps.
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

impl Lane for StreamLane<'_> {
    fn wait(&mut self, gate: Gate, count: u64) -> Result<()> {
        let word = self.buffers.device_address(gate);
        // SAFETY: the channel keeps the gates pinned.
        Ok(unsafe { self.stream.wait_for(word, count) }?)
    }

    fn mark(&mut self, gate: Gate, count: u64) -> Result<()> {
        let word = self.buffers.device_address(gate);
        // SAFETY: as in `wait`.
        Ok(unsafe { self.stream.write(word, count) }?)
    }

    fn fill(&mut self, chunk: &Chunk) -> Result<()> {
        let (buffers, bytes) = (self.buffers, &chunk.bytes);
        let slot = buffers.outbound.device_address() + buffers.offset_of(chunk.number) as u64;
        let from = self.sends[chunk.message].address as u64 + bytes.start as u64;
        // SAFETY: the channel keeps the slot, and the rest is the promise of `new`.
        Ok(unsafe { self.stream.copy(slot, from, bytes.len()) }?)
    }

    fn drain(&mut self, chunk: &Chunk) -> Result<()> {
        let (buffers, bytes) = (self.buffers, &chunk.bytes);
        let slot = buffers.inbound.device_address() + buffers.offset_of(chunk.number) as u64;
        let to = self.receives[chunk.message].address as u64 + bytes.start as u64;
        // SAFETY: as in `fill`.
        Ok(unsafe { self.stream.copy(to, slot, bytes.len()) }?)
    }
}
