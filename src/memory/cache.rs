//! Shares one memory region among all links that register the same memory.
//!
//! An address cannot tell a live allocation from one that was freed and allocated again, so the key
//! is the GPU driver's allocation id. Memory without such an id is never shared.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Access;
use crate::error::Result;
use crate::sys::verbs::MemoryRegion;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub adapter: usize,
    pub allocation: u64,
    /// Only a GPU registration has the read access that a flush needs.
    pub on_gpu: bool,
    pub relaxed: bool,
}

/// The cache holds weak references, so a registration ends with its last user.
#[derive(Default)]
pub struct Cache(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    by_key: HashMap<Key, Vec<Entry>>,
    inserts_until_sweep: usize,
}

struct Entry {
    range: Range<u64>,
    access: Access,
    mr: Weak<MemoryRegion>,
}

impl Cache {
    pub(super) fn get_or_register(
        &self,
        key: Key,
        range: Range<u64>,
        access: Access,
        register: impl FnOnce() -> Result<MemoryRegion>,
    ) -> Result<Arc<MemoryRegion>> {
        for entry in self.0.lock().by_key.get(&key).into_iter().flatten() {
            let covers = entry.range.start <= range.start && range.end <= entry.range.end;
            if covers
                && entry.access >= access
                && let Some(mr) = entry.mr.upgrade()
            {
                return Ok(mr);
            }
        }
        // Registration is slow, so it runs outside the lock. A race costs one extra registration.
        let mr = Arc::new(register()?);
        let mut entries = self.0.lock();
        entries.sweep();
        entries.by_key.entry(key).or_default().push(Entry {
            range,
            access,
            mr: Arc::downgrade(&mr),
        });
        Ok(mr)
    }
}

impl Entries {
    /// Drops dead entries, seldom enough to cost a constant per insert.
    fn sweep(&mut self) {
        if self.inserts_until_sweep == 0 {
            self.by_key.retain(|_, entries| {
                entries.retain(|entry| entry.mr.strong_count() > 0);
                !entries.is_empty()
            });
            self.inserts_until_sweep = self.by_key.values().map(Vec::len).sum::<usize>() + 16;
        }
        self.inserts_until_sweep -= 1;
    }
}
