//! Makes received data visible to the GPU, by reading a byte of it back through the adapter: a
//! PCIe read cannot pass the writes before it.

use std::sync::Arc;

use super::Loopback;
use crate::device::Port;
use crate::error::{Result, Scope};
use crate::memory::Region;
use crate::protocol::message::Window;
use crate::protocol::{Buffer, MAX_RECEIVES};
use crate::settings::Settings;
use crate::sys::verbs::WorkRequest;

/// Flushes that the host may have open on one link.
pub const FLUSHES: usize = 64;
/// Besides the host's flushes, each receive may need one of ours, and so may a migration.
const DEPTH: usize = FLUSHES + MAX_RECEIVES + 1;

/// Flushes one port. Creating and dropping it call the adapter's firmware, and so may block.
pub struct Flusher {
    loopback: Loopback,
    started: Progress,
    finished: Progress,
    /// A read has met an access error, so the adapter's writes may have vanished.
    pub was_denied: bool,
}

/// A number of flushes, and how many of the port's chunks they cover.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub flushes: u64,
    pub chunks: u64,
}

impl Flusher {
    pub fn new(port: &Arc<Port>, settings: &Settings) -> Result<Self> {
        Ok(Self {
            loopback: Loopback::new(port, settings, DEPTH as u32)?,
            started: Progress::default(),
            finished: Progress::default(),
            was_denied: false,
        })
    }

    /// Starts a flush of the `chunks` that have arrived at the port, and returns its number.
    ///
    /// # Safety
    /// The buffer's region lives until the flush has finished or the flusher is dropped.
    pub unsafe fn start(&mut self, buffer: &Buffer, chunks: u64) -> Result<u64> {
        let slot = self.loopback.queue.slot;
        // SAFETY: the buffer's region lives until the flush has finished.
        let key = unsafe { Region::of(buffer) }.map_or(0, |region| region.key(slot));
        self.started.flushes += 1;
        let address = buffer.address;
        let mut request = WorkRequest::from(self.loopback.read(Window { address, key }));
        request.signal(self.started.flushes);
        // SAFETY: the read writes only our scratch page, which outlives the queue pair.
        unsafe { self.loopback.queue.pair.post(&mut [request]) }
            .map_err(|cause| self.loopback.queue.refused("post a flush", cause))?;
        self.started.chunks = chunks;
        Ok(self.started.flushes)
    }

    /// Returns how many flushes have finished. They finish in order.
    pub fn poll(&mut self) -> Result<u64> {
        if self.finished.flushes < self.started.flushes {
            let polled = self.loopback.poll(|id| self.finished.flushes = id);
            polled.inspect_err(|error| self.was_denied |= error.scope() == Scope::Access)?;
            if self.finished.flushes == self.started.flushes {
                self.finished = self.started;
            }
        }
        Ok(self.finished.flushes)
    }

    /// What is known to have finished, as of the last poll.
    pub fn finished(&self) -> Progress {
        self.finished
    }
}
