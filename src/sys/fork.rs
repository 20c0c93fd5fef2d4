//! Keeps our descriptors out of forked children.
//!
//! A peer learns of our exit when our sockets close, and a child's copies would hold them open.
//! Close-on-exec does not help: data loaders fork and never exec.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use crate::error::Error;
use crate::sync::AtomicPtr;

// The standard lock is a bare futex, which a child can release; parking_lot's may hand over to a
// thread that the child lacks.
static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static HELD_ACROSS_FORK: RefCell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { RefCell::new(None) };
}

/// Tells whether an object was made by this process or inherited from its parent.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    pub fn here() -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers stay mapped, since the library is linked with `nodelete`.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }

    pub fn refuse_inherited(self) -> Result<(), Error> {
        if self.is_inherited() {
            return Err(Error::usage(
                "a forked child cannot use its parent's connections or GPU memory; start it with \
                 exec or spawn",
            ));
        }
        Ok(())
    }
}

/// A global that a forked child gets a new copy of. The parent's copy may be locked by a thread
/// that the child lacks, or may own such threads, so the child neither uses nor drops it.
pub struct PerProcess<T>(AtomicPtr<(Origin, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&self) -> &T {
        loop {
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: a value that was stored is never freed.
            if let Some((origin, value)) = unsafe { current.as_ref() }
                && !origin.is_inherited()
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((Origin::here(), T::default())));
            let (set, get) = (Ordering::AcqRel, Ordering::Acquire);
            if self.0.compare_exchange(current, fresh, set, get).is_err() {
                // SAFETY: the exchange failed, so no other thread has the pointer.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

/// A descriptor that a forked child does not keep.
#[derive(Debug)]
pub struct CloseOnFork<T: AsRawFd> {
    inner: ManuallyDrop<T>,
    origin: Origin,
}

impl<T: AsRawFd> CloseOnFork<T> {
    /// For a descriptor from a library call, which may be too slow to make forks wait for.
    pub fn adopt(inner: T) -> Self {
        let Ok(this) = Self::open(|| Ok::<T, std::convert::Infallible>(inner));
        this
    }

    /// Calls `open` and lists the descriptor, with no fork possible in between.
    pub fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        super::limits::keep_descriptors_plentiful();
        let origin = Origin::here();
        let mut listed = descriptors();
        let inner = open()?;
        listed.insert(inner.as_raw_fd());
        Ok(Self {
            inner: ManuallyDrop::new(inner),
            origin,
        })
    }
}

impl<T: AsRawFd> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsRawFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        // In a child the descriptor is closed already, and its number may have been reused.
        if !self.origin.is_inherited() {
            let mut listed = descriptors();
            listed.remove(&self.inner.as_raw_fd());
            // SAFETY: `inner` is dropped only here, and is not used afterwards.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}

fn descriptors() -> MutexGuard<'static, BTreeSet<RawFd>> {
    DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let _ = HELD_ACROSS_FORK.try_with(|held| held.replace(Some(descriptors())));
}

extern "C" fn in_parent() {
    let _ = HELD_ACROSS_FORK.try_with(RefCell::take);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    if let Ok(Some(mut listed)) = HELD_ACROSS_FORK.try_with(RefCell::take) {
        for &fd in listed.iter() {
            // SAFETY: the descriptor's owner sees that it is inherited, and neither uses nor closes
            // it.
            unsafe { libc::close(fd) };
        }
        // Freeing memory is not safe here under every allocator.
        std::mem::forget(std::mem::take(&mut *listed));
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use super::*;
    use crate::sync::model::{self, Plain};

    #[test]
    fn two_threads_get_one_finished_value() {
        static GLOBAL: PerProcess<Plain> = PerProcess::new();
        fn get() -> usize {
            let value = GLOBAL.get();
            value.read();
            &raw const *value as usize
        }
        let race = || {
            let other = model::spawn(get);
            assert_eq!(get(), other.join().unwrap());
        };
        model::check(&[race], &[]);
    }
}
