//! Counters in the library's own host memory, which peers, kernels and streams share with it.

use super::{Connection, Memory, Permissions, Result};
use crate::sync::AtomicU64;

/// Zeroed pages of its own, which can therefore be pinned.
pub fn allocate(connection: &Connection, len: usize, permissions: Permissions) -> Result<Memory> {
    let registration = connection.domain.allocate(len, permissions.0)?;
    Ok(Memory::new(registration, connection.own_rank))
}

/// Memory that holds counters. The loom models bring their own.
pub trait Words {
    fn word_at(&self, offset: usize) -> &AtomicU64;
}

impl Words for Memory {
    fn word_at(&self, offset: usize) -> &AtomicU64 {
        let word = self.window().word(offset as u64);
        word.expect("the layout puts it within the pages, and aligns it")
    }
}

#[cfg(all(test, loom))]
impl<const N: usize> Words for std::sync::Arc<[AtomicU64; N]> {
    fn word_at(&self, offset: usize) -> &AtomicU64 {
        &self[offset / 8]
    }
}

pub fn word(memory: &impl Words, offset: usize) -> &AtomicU64 {
    memory.word_at(offset)
}
