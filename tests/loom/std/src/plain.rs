//! Memory that is not atomic. Loom fails a model in which two threads race for it.

use std::rc::Rc;

use loom::cell::UnsafeCell;

use crate::execution;

/// Stands for a buffer.
#[derive(Default)]
pub struct Plain(UnsafeCell<u64>);

// SAFETY: loom runs one thread at a time, and panics before an access that would race.
unsafe impl Sync for Plain {}

impl Plain {
    #[track_caller]
    pub fn read(&self) -> u64 {
        // SAFETY: as for `Sync`.
        self.0.with(|value| unsafe { *value })
    }

    #[track_caller]
    pub fn write(&self, new: u64) {
        // SAFETY: as for `Sync`.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

/// From now on, copies to and from these bytes must not race.
pub fn watch(start: *const u8, len: usize) {
    for address in start as usize..start as usize + len {
        let cell = Rc::new(UnsafeCell::new(()));
        execution::with(|execution| execution.watched_bytes.push((address, cell)));
    }
}

/// # Safety
/// As for the real one.
pub unsafe fn copy_nonoverlapping(from: *const u8, to: *mut u8, len: usize) {
    for (address, cell) in execution::with(|execution| execution.watched_bytes.clone()) {
        if address.wrapping_sub(from as usize) < len {
            cell.with(|_| ());
        }
        if address.wrapping_sub(to as usize) < len {
            cell.with_mut(|_| ());
        }
    }
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy_nonoverlapping(from, to, len) }
}
