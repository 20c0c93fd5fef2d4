//! Exports within one process. No mapping keeps the memory alive there, so revoking an export waits
//! for any copy that reads it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::error::{Error, Result};
use crate::sys::staging::driver::Location;

/// Tokens are random, so that no peer can name memory that was not exported to it.
pub type Token = [u8; 16];

#[derive(Default)]
pub struct LocalExports(Mutex<HashMap<Token, Arc<LocalMemory>>>);

/// Dropping the export revokes it.
pub struct LocalExport {
    exports: Arc<LocalExports>,
    token: Token,
}

pub(super) struct LocalMemory {
    pub range: Range<u64>,
    pub location: Location,
    is_open: RwLock<bool>,
}

impl LocalExports {
    pub(super) fn add(
        self: &Arc<Self>,
        range: Range<u64>,
        location: Location,
        token: Token,
    ) -> LocalExport {
        let is_open = RwLock::new(true);
        let memory = Arc::new(LocalMemory {
            range,
            location,
            is_open,
        });
        self.0.lock().insert(token, memory);
        let exports = self.clone();
        LocalExport { exports, token }
    }

    pub(super) fn find(&self, token: &Token) -> Result<Arc<LocalMemory>> {
        self.0
            .lock()
            .get(token)
            .cloned()
            .ok_or_else(Error::source_revoked)
    }
}

impl LocalMemory {
    /// Keeps the export from being revoked while the guard lives. One batch may hold it many times.
    pub fn hold(&self) -> Result<RwLockReadGuard<'_, bool>> {
        let is_open = self.is_open.read_recursive();
        is_open.then_some(is_open).ok_or_else(Error::source_revoked)
    }
}

impl Drop for LocalExport {
    fn drop(&mut self) {
        let memory = self.exports.0.lock().remove(&self.token);
        if let Some(memory) = memory {
            *memory.is_open.write() = false;
        }
    }
}
