//! This rank's registered memory.

use std::ffi::c_void;
use std::fmt;
use std::ops::BitOr;
use std::sync::Arc;

use super::{Error, RemoteMemory, Result};
use crate::protocol::rma::{Rank, Rights};
use crate::rma::{Domain, LocalSlice, Registration, Window};
use crate::sync::AtomicU64;

/// What peers may do with memory. The owner may always use its memory as the local side of an
/// operation. Permissions are combined with `|`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Permissions(pub(super) Rights);

/// Where memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// The memory is the host's.
    Host,
    /// The memory is a GPU's.
    Gpu,
}

/// Registered memory. Dropping the last clone deregisters the memory. That waits up to 3 s for
/// operations on the memory to finish, and ends any connection that still has such an operation.
/// Nothing touches the memory afterwards.
#[derive(Clone)]
pub struct Memory {
    registration: Arc<Registration>,
    rank: Rank,
}

impl Permissions {
    /// Peers may do nothing with the memory.
    pub const NONE: Self = Self::of(false, false, false);
    /// Peers may read the memory.
    pub const READ: Self = Self::of(true, false, false);
    /// Peers may write the memory.
    pub const WRITE: Self = Self::of(false, true, false);
    /// Peers may make atomic adds to the memory.
    pub const ATOMIC: Self = Self::of(false, false, true);
    /// Peers may read, write and make atomic adds.
    pub const ALL: Self = Self(Rights::ALL);

    /// Returns whether these permissions include all of `other`.
    pub fn contains(self, other: Self) -> bool {
        self | other == self
    }

    const fn of(read: bool, write: bool, atomic: bool) -> Self {
        Self(Rights {
            read,
            write,
            atomic,
        })
    }
}

impl BitOr for Permissions {
    type Output = Self;

    fn bitor(self, Self(other): Self) -> Self {
        let own = self.0;
        Self::of(
            own.read | other.read,
            own.write | other.write,
            own.atomic | other.atomic,
        )
    }
}

impl Memory {
    pub(super) fn new(registration: Registration, rank: Rank) -> Self {
        let registration = Arc::new(registration);
        Self { registration, rank }
    }

    /// Returns the memory's size in bytes.
    pub fn size(&self) -> usize {
        self.window().size() as usize
    }

    /// Returns the address of the first byte. An access through this pointer must not race with an
    /// operation, a store or a load.
    pub fn as_ptr(&self) -> *mut c_void {
        self.window().address() as *mut c_void
    }

    /// Returns whether the memory is on the host or on a GPU.
    pub fn location(&self) -> Location {
        self.descriptor().location()
    }

    /// Returns the descriptor with which peers reach this memory.
    pub fn descriptor(&self) -> RemoteMemory {
        RemoteMemory {
            rank: self.rank,
            key: self.registration.key(),
            size: self.window().size(),
            rights: self.window().rights,
            is_on_gpu: self.window().is_on_gpu(),
        }
    }

    /// Copies `bytes` into the memory, which may be on a GPU. Other threads and operations may use
    /// the memory meanwhile. That is no data race, but a reader of the same bytes may get a mix of
    /// old and new ones. In host memory, stores, loads and atomic adds never tear an aligned 64-bit
    /// word.
    pub fn store(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        Ok(self.slice(offset, bytes.len())?.store(bytes)?)
    }

    /// Copies from the memory into `bytes`, with the guarantees of [`store`](Self::store).
    pub fn load(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        Ok(self.slice(offset, bytes.len())?.load(bytes)?)
    }

    pub(super) fn has_clones(&self) -> bool {
        Arc::strong_count(&self.registration) > 1
    }

    pub(super) fn window(&self) -> &Arc<Window> {
        self.registration.window()
    }

    pub(super) fn slice(&self, offset: usize, len: usize) -> Result<LocalSlice> {
        let slice = self.window().slice(offset as u64, len as u64);
        slice.map_err(|nak| Error::from(nak).context("in the local memory"))
    }

    pub(super) fn check_domain(&self, domain: &Arc<Domain>) -> Result<()> {
        if !Arc::ptr_eq(self.registration.domain(), domain) {
            return Err(Error::argument(
                "the memory is registered with another communicator; register it with this one too",
            ));
        }
        Ok(())
    }
}

/// The library's own host memory, which holds counters that peers, kernels or streams share. This is
/// a trait so that the loom models can bring memory of their own.
pub trait AtomicWords {
    fn atomic(&self, offset: usize) -> &AtomicU64;
}

impl AtomicWords for Memory {
    fn atomic(&self, offset: usize) -> &AtomicU64 {
        let word = self.window().atomic(offset as u64);
        word.expect("the layout puts the counter within the pages, and aligns it")
    }
}

#[cfg(all(test, loom))]
impl<const N: usize> AtomicWords for Arc<[AtomicU64; N]> {
    fn atomic(&self, offset: usize) -> &AtomicU64 {
        &self[offset / 8]
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Memory")
            .field(&self.as_ptr())
            .field(&self.descriptor())
            .finish()
    }
}
