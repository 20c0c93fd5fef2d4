//! The atomics of the lock-free code: the standard ones, or loom's in `scripts/test-loom`.
//!
//! A file that imports them from here has its models in a module named `loom_tests`.

#[cfg(all(test, loom))]
#[allow(dead_code, reason = "not every kind of atomic needs every method")]
mod atomic;
#[cfg(all(test, loom))]
pub mod model;

#[cfg(not(all(test, loom)))]
use std::sync::atomic;

pub use atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, fence};
