//! The sender's memory that one link has mapped, where the copier can find it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;

use crate::error::{Error, Result};
use crate::protocol::ExportId;
use crate::sys::staging::Mapping;

#[derive(Default)]
pub struct Imports {
    mappings: RwLock<HashMap<ExportId, Arc<Import>>>,
    bytes_copied: AtomicU64,
}

/// One link's use of a mapping, which other links may share. Dropping it may block.
pub struct Import {
    // This is dropped first, so that a mapping with no other user is closed before `on_release`.
    pub(super) mapping: Arc<Mapping>,
    _on_release: OnDrop,
}

struct OnDrop(Box<dyn Fn() + Send + Sync>);

impl Import {
    /// `on_release` is called once neither the link nor any of its copies uses the mapping.
    pub fn new(mapping: Arc<Mapping>, on_release: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            mapping,
            _on_release: OnDrop(Box::new(on_release)),
        })
    }
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl Imports {
    /// Returns the import that had that id before.
    pub fn insert(&self, id: ExportId, import: Arc<Import>) -> Option<Arc<Import>> {
        self.mappings.write().insert(id, import)
    }

    pub fn contains(&self, id: ExportId) -> bool {
        self.mappings.read().contains_key(&id)
    }

    pub fn remove(&self, id: ExportId) -> Option<Arc<Import>> {
        self.mappings.write().remove(&id)
    }

    pub fn drain(&self) -> Vec<Arc<Import>> {
        let mappings = std::mem::take(&mut *self.mappings.write());
        mappings.into_values().collect()
    }

    pub fn bytes_copied(&self) -> u64 {
        self.bytes_copied.load(Ordering::Relaxed)
    }

    pub(super) fn count(&self, bytes: u32) {
        self.bytes_copied.fetch_add(bytes.into(), Ordering::Relaxed);
    }

    /// Finds the import that holds the sender's `len` bytes at `address`, and their local address.
    pub(super) fn locate(
        &self,
        id: ExportId,
        address: u64,
        len: u32,
    ) -> Result<(Arc<Import>, u64)> {
        let mappings = self.mappings.read();
        // The control message that revokes a buffer may overtake the end of the stream.
        let import = mappings.get(&id).ok_or_else(Error::source_revoked)?;
        let outside = || Error::violation("a chunk that lies outside its export");
        let from = import.mapping.locate(address, len).ok_or_else(outside)?;
        Ok((import.clone(), from))
    }
}
