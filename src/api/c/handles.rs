//! The table behind all handles.
//!
//! A handle is a number that is never given out twice, so no mistake in C can reach another object
//! or freed memory. A call holds its objects by reference count, and holds the table's lock only
//! for the look-up.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::thread;
use std::time::Duration;

use super::result::{BRAID_ERROR_INVALID_HANDLE, Failure, Outcome};
use crate::api::{self, ErrorKind};
use crate::rma::Timeout;
use crate::sys::fork::PerProcess;

/// The factor is odd, so it maps counts to handles one to one. Small numbers, and numbers near a
/// handle, are then not handles.
const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;
const CALL_PAUSE: Duration = Duration::from_micros(100);

// This is the standard library's lock, because parking_lot's locks share global state that a fork
// may catch locked.
static TABLE: PerProcess<RwLock<HashMap<u64, Entry>>> = PerProcess::new();
/// A forked child continues the count with an empty table, so the parent's handles are invalid
/// there.
static ISSUED: AtomicU64 = AtomicU64::new(0);

#[derive(Clone)]
struct Entry {
    type_name: &'static str,
    object: Arc<dyn Any + Send + Sync>,
}

/// A C struct with the one field `id`. Implement the trait with [`handle`].
pub(super) trait Handle: Copy {
    type Object: Any + Send + Sync;
    const TYPE_NAME: &'static str;

    fn from_id(id: u64) -> Self;

    fn id(self) -> u64;

    fn insert(object: Self::Object) -> Self {
        let id = (ISSUED.fetch_add(1, Ordering::Relaxed) + 1).wrapping_mul(SCATTER);
        Self::from_id(id).restore(object)
    }

    /// Makes the handle refer to `object`, for example to undo [`Handle::take`].
    fn restore(self, object: Self::Object) -> Self {
        let entry = Entry {
            type_name: Self::TYPE_NAME,
            object: Arc::new(object),
        };
        let mut table = TABLE.get().write().unwrap_or_else(PoisonError::into_inner);
        table.insert(self.id(), entry);
        self
    }

    /// Borrows the object for one call. [`Handle::take`] waits until the result is dropped.
    fn get(self) -> Outcome<Arc<Self::Object>> {
        let table = TABLE.get().read().unwrap_or_else(PoisonError::into_inner);
        let entry = table.get(&self.id()).cloned();
        drop(table);
        let Entry { type_name, object } = entry.ok_or_else(|| unknown(self))?;
        object.downcast().map_err(|_| {
            let message = format!("a {type_name} was given as a {}", Self::TYPE_NAME);
            Failure::new(BRAID_ERROR_INVALID_HANDLE, message)
        })
    }

    /// Fails once the handle has been destroyed.
    fn check(self) -> Outcome<()> {
        self.get().map(drop)
    }

    /// Destroys the handle. The object is dropped by the last call that holds it.
    fn remove(self) -> Outcome<Arc<Self::Object>> {
        let object = self.get()?;
        let mut table = TABLE.get().write().unwrap_or_else(PoisonError::into_inner);
        let entry = table.remove(&self.id());
        drop(table);
        entry.map(|_| object).ok_or_else(|| unknown(self))
    }

    /// Destroys the handle, and waits for the calls that hold its object.
    fn take(self) -> Outcome<Self::Object> {
        let mut shared = self.remove()?;
        loop {
            match Arc::try_unwrap(shared) {
                Ok(object) => return Ok(object),
                Err(still_shared) => shared = still_shared,
            }
            thread::sleep(CALL_PAUSE);
        }
    }
}

/// Runs a call that may block for `limit`. Once another thread has destroyed one of the call's
/// handles, the call ends early with the error of `check_handles`.
pub(super) fn until_destroyed<T>(
    check_handles: impl Fn() -> Outcome<()>,
    limit: Duration,
    call: impl FnOnce(&mut Timeout) -> api::Result<T>,
) -> Outcome<T> {
    let is_destroyed = || check_handles().is_err();
    let outcome = call(&mut Timeout::cancellable(limit, &is_destroyed));
    report_destruction(outcome, check_handles)
}

/// A wait that was cut short by a destroyed handle looks like a timeout, so this returns the real
/// cause.
pub(super) fn report_destruction<T>(
    outcome: api::Result<T>,
    check_handles: impl Fn() -> Outcome<()>,
) -> Outcome<T> {
    if matches!(&outcome, Err(error) if error.kind() == ErrorKind::Timeout) {
        check_handles()?;
    }
    Ok(outcome?)
}

/// Implements [`Handle`], as in `handle!(braid_thing_t, Thing)`. The struct itself is written out,
/// because cbindgen expands no macros.
macro_rules! handle {
    ($handle:ident, $object:ty) => {
        impl $crate::api::c::handles::Handle for $handle {
            type Object = $object;
            const TYPE_NAME: &'static str = stringify!($handle);

            fn from_id(id: u64) -> Self {
                Self { id }
            }

            fn id(self) -> u64 {
                self.id
            }
        }
    };
}
pub(super) use handle;

#[cold]
fn unknown<H: Handle>(handle: H) -> Failure {
    let name = H::TYPE_NAME;
    let message = match handle.id() {
        0 => format!("the {name} is null; pass one that a call has made"),
        id => format!(
            "the {name} {id:#x} has been destroyed, or was not made by this process; a forked \
             child must make its own"
        ),
    };
    Failure::new(BRAID_ERROR_INVALID_HANDLE, message)
}
