//! Memory that is lent within one process. No mapping keeps it alive there, so taking it back
//! waits for any copy that reads it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::error::{Error, Result};
use crate::sys::staging::driver::Place;

/// Random, so that no peer can name memory that it was not lent.
pub type Token = [u8; 16];

#[derive(Default)]
pub struct Loans(Mutex<HashMap<Token, Arc<Lent>>>);

/// Dropping it takes the memory back.
pub struct LocalExport {
    loans: Arc<Loans>,
    token: Token,
}

pub(super) struct Lent {
    pub range: Range<u64>,
    pub place: Place,
    is_open: RwLock<bool>,
}

impl Loans {
    pub(super) fn lend(
        self: &Arc<Self>,
        range: Range<u64>,
        place: Place,
        token: Token,
    ) -> LocalExport {
        let is_open = RwLock::new(true);
        let lent = Arc::new(Lent {
            range,
            place,
            is_open,
        });
        self.0.lock().insert(token, lent);
        let loans = self.clone();
        LocalExport { loans, token }
    }

    pub(super) fn find(&self, token: &Token) -> Result<Arc<Lent>> {
        self.0
            .lock()
            .get(token)
            .cloned()
            .ok_or_else(Error::source_revoked)
    }
}

impl Lent {
    /// The memory stays while the result lives. One batch may hold it many times.
    pub fn hold(&self) -> Result<RwLockReadGuard<'_, bool>> {
        let is_open = self.is_open.read_recursive();
        is_open.then_some(is_open).ok_or_else(Error::source_revoked)
    }
}

impl Drop for LocalExport {
    fn drop(&mut self) {
        let lent = self.loans.0.lock().remove(&self.token);
        if let Some(lent) = lent {
            *lent.is_open.write() = false;
        }
    }
}
