//! Counters in the library's own host memory, which peers, kernels and streams share with it.

use std::sync::atomic::AtomicU64;

use super::{Connection, Memory, Permissions, Result};

/// Zeroed pages of its own, which can therefore be pinned.
pub fn allocate(connection: &Connection, len: usize, permissions: Permissions) -> Result<Memory> {
    let registration = connection.domain.allocate(len, permissions.0)?;
    Ok(Memory::new(registration, connection.own_rank))
}

pub fn word(memory: &Memory, offset: usize) -> &AtomicU64 {
    let word = memory.window().word(offset as u64);
    word.expect("the layout puts it within the pages, and aligns it")
}
