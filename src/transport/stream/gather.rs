//! Batches small chunks that are bound for a GPU. Waiting for a copy costs more than making it, so
//! the chunks of a batch share one wait.

use super::targets::WriteGuard;
use crate::error::Result;
use crate::memory::{self, MAX_SCATTER_BYTES};
use crate::protocol::EAGER_LIMIT;

#[derive(Default)]
pub struct Gather {
    guards: Vec<WriteGuard>,
    /// The bytes of all chunks, in the order of `guards`.
    bytes: Vec<u8>,
}

impl Gather {
    /// Whether the chunk can be batched: it fits a reader's buffer, and the GPU does not poll it.
    pub fn takes(guard: &WriteGuard) -> bool {
        let WriteGuard { place, chunk, .. } = guard;
        place.on_gpu && !place.polled && (1..=EAGER_LIMIT).contains(&(chunk.len as usize))
    }

    pub fn is_empty(&self) -> bool {
        self.guards.is_empty()
    }

    pub fn has_room(&self, guard: &WriteGuard) -> bool {
        self.bytes.len() + guard.chunk.len as usize <= MAX_SCATTER_BYTES
    }

    /// Adds the chunk, unless `read` fails to supply its bytes.
    pub fn add(
        &mut self,
        guard: WriteGuard,
        read: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let start = self.bytes.len();
        self.bytes.resize(start + guard.chunk.len as usize, 0);
        read(&mut self.bytes[start..]).inspect_err(|_| self.bytes.truncate(start))?;
        self.guards.push(guard);
        Ok(())
    }

    /// Puts the chunks in place, and gives back their guards in order.
    pub fn copy_to_gpu(&mut self) -> Result<impl Iterator<Item = WriteGuard>> {
        let places = self.guards.iter().map(|guard| &guard.place);
        // SAFETY: each write guard keeps its place writable, and its request in flight.
        let filled = unsafe { memory::scatter_to_gpu(places, &self.bytes) };
        self.bytes.clear();
        let guards = self.guards.drain(..);
        filled.map(|()| guards)
    }
}
