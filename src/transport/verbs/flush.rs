//! Makes received data visible to the GPU, by reading a byte of it back through the adapter: a
//! PCIe read cannot pass the writes before it.

use std::sync::Arc;

use super::Queue;
use super::registered::Registered;
use super::states::{AhAttr, initialize};
use crate::device::Port;
use crate::error::Result;
use crate::memory::Region;
use crate::protocol::{Buffer, MAX_RECEIVES};
use crate::settings::Settings;
use crate::sys::verbs::bindings::*;
use crate::sys::verbs::{Rdma, WorkRequest};

/// Flushes that the host may have open on one link.
pub const FLUSHES: usize = 64;
/// Besides the host's flushes, each receive may need one of ours, and so may a migration.
const DEPTH: usize = FLUSHES + MAX_RECEIVES + 1;

/// Flushes one rail. Creating and dropping it call the adapter's firmware, and so may block.
pub struct Flusher {
    /// The queue pair is dropped before the page that it writes.
    queue: Queue,
    scratch: Registered,
    started: Progress,
    finished: Progress,
    batch: [ibv_wc; 4],
}

/// A number of flushes, and how many of the rail's chunks they cover.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub flushes: u64,
    pub chunks: u64,
}

impl Flusher {
    /// Connects a queue pair to itself.
    pub fn new(port: &Arc<Port>, settings: &Settings) -> Result<Self> {
        let queue = Queue::new(port, settings, DEPTH as u32, 1)?;
        let id = initialize(&queue, settings, IBV_ACCESS_REMOTE_READ)?;
        let ah_attr = AhAttr::to_itself(port.address(settings, None)?);
        for step in ah_attr.steps(port, settings, id, id) {
            step.apply(&queue)
                .map_err(|cause| queue.refused("connect the queue pair that flushes", cause))?;
        }
        Ok(Self {
            queue,
            scratch: Registered::new(port, 8, IBV_ACCESS_LOCAL_WRITE)?,
            started: Progress::default(),
            finished: Progress::default(),
            batch: Default::default(),
        })
    }

    /// Starts a flush of the `chunks` that have arrived on the rail, and returns its number.
    ///
    /// # Safety
    /// The buffer's region lives until the flush has finished or the flusher is dropped.
    pub unsafe fn start(&mut self, buffer: &Buffer, chunks: u64) -> Result<u64> {
        let slot = self.queue.slot;
        // SAFETY: the buffer's region lives until the flush has finished.
        let key = unsafe { Region::of(buffer) }.map_or(0, |region| region.key(slot));
        self.started.flushes += 1;
        let request = WorkRequest::from(Rdma {
            id: self.started.flushes,
            opcode: IBV_WR_RDMA_READ,
            flags: IBV_SEND_SIGNALED,
            immediate: 0,
            local: self.scratch.entry(0, 1),
            remote_address: buffer.address,
            remote_key: key,
        });
        // SAFETY: the read writes only our scratch page, which outlives the queue pair.
        unsafe { self.queue.pair.post(&mut [request]) }
            .map_err(|cause| self.queue.refused("post a flush", cause))?;
        self.started.chunks = chunks;
        Ok(self.started.flushes)
    }

    /// Returns how many flushes have finished. They finish in order.
    pub fn poll(&mut self) -> Result<u64> {
        if self.finished.flushes < self.started.flushes {
            self.queue.poll(&mut self.batch, |completion| {
                self.finished.flushes = completion.wr_id;
                Ok(())
            })?;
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
