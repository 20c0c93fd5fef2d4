//! Checks the arguments that C passes. Each `name` is the parameter's name in the header.

use std::ptr::NonNull;
use std::slice;
use std::time::Duration;

use super::result::{Failure, Outcome, braid_result_t, guard};

/// The `timeout_ms` that waits without end. A timeout of 0 only polls, and a negative one is an
/// error.
pub const BRAID_FOREVER: i64 = i64::MAX;

/// The location of a result. The location may be uninitialised, and may be an input too.
pub(super) struct Output<T>(NonNull<T>);

impl<T> Output<T> {
    /// # Safety
    /// The pointer is NULL, or may be written for as long as the result lives.
    pub unsafe fn new(pointer: *mut T, name: &str) -> Outcome<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(|| null(name))
    }

    pub fn set(self, value: T) {
        // SAFETY: `new` checked the pointer for NULL, and it is writable for as long as `self`
        // lives.
        unsafe { self.0.write_unaligned(value) };
    }
}

/// Runs a call that has one output. If `pointer` is NULL, `call` does not run.
pub(super) unsafe fn produce<T>(
    pointer: *mut T,
    name: &str,
    call: impl FnOnce() -> Outcome<T>,
) -> braid_result_t {
    guard(|| {
        // SAFETY: `pointer` is NULL, or writable until this function returns.
        let output = unsafe { Output::new(pointer, name) }?;
        call().map(|value| output.set(value))
    })
}

pub(super) unsafe fn input<T: Copy>(pointer: *const T, name: &str) -> Outcome<T> {
    if pointer.is_null() {
        return Err(null(name));
    }
    // SAFETY: the pointer is not NULL, so it is readable for one `T`.
    Ok(unsafe { pointer.read_unaligned() })
}

pub(super) unsafe fn array<'a, T>(start: *const T, count: usize, name: &str) -> Outcome<&'a [T]> {
    let start = check_array(start.cast_mut(), count, name)?;
    // SAFETY: `start` is readable for `count` items, and its alignment and length have been
    // checked.
    Ok(unsafe { slice::from_raw_parts(start.as_ptr(), count) })
}

pub(super) unsafe fn array_mut<'a, T>(
    start: *mut T,
    count: usize,
    name: &str,
) -> Outcome<&'a mut [T]> {
    let start = check_array(start, count, name)?;
    // SAFETY: `start` is writable for `count` items, and its alignment and length have been
    // checked.
    Ok(unsafe { slice::from_raw_parts_mut(start.as_ptr(), count) })
}

/// An empty array may be NULL.
pub(super) fn check_array<T>(start: *mut T, count: usize, name: &str) -> Outcome<NonNull<T>> {
    let bytes = count.saturating_mul(size_of::<T>());
    match NonNull::new(start) {
        _ if count == 0 => Ok(NonNull::dangling()),
        None => Err(null(name)),
        Some(_) if bytes.saturating_add(start.addr()) > isize::MAX as usize => Err(
            Failure::argument(format!("`{name}` cannot be {count} long; check its length")),
        ),
        Some(start) if start.is_aligned() => Ok(start),
        Some(_) => Err(Failure::argument(format!(
            "`{name}` is at {start:p}; align it to {} bytes",
            align_of::<T>()
        ))),
    }
}

pub(super) fn timeout(timeout_ms: i64) -> Outcome<Duration> {
    match timeout_ms {
        BRAID_FOREVER => Ok(Duration::MAX),
        0.. => Ok(Duration::from_millis(timeout_ms as u64)),
        _ => Err(Failure::argument(format!(
            "a timeout of {timeout_ms} ms is negative; pass 0 to look, or BRAID_FOREVER"
        ))),
    }
}

#[cold]
pub(super) fn null(name: &str) -> Failure {
    Failure::argument(format!("`{name}` must not be NULL"))
}
