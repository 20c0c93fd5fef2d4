//! This rank's registered memory.

use std::ffi::c_void;
use std::fmt;
use std::ops::BitOr;
use std::sync::Arc;

use super::{Error, RemoteMemory, Result};
use crate::protocol::rma::{Rank, Rights};
use crate::rma::{Domain, LocalSlice, Registration, Window};

/// What peers may do with memory. Its owner may use it as the local side of any operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Permissions(pub(super) Rights);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    Host,
    Gpu,
}

/// Registered memory. Dropping its last clone deregisters it: that waits up to 3 s for operations
/// on it to finish, and ends any connection that still has one. Nothing touches it afterwards.
#[derive(Clone)]
pub struct Memory {
    registration: Arc<Registration>,
    rank: Rank,
}

impl Permissions {
    pub const NONE: Self = Self::of(false, false, false);
    pub const READ: Self = Self::of(true, false, false);
    pub const WRITE: Self = Self::of(false, true, false);
    pub const ATOMIC: Self = Self::of(false, false, true);
    pub const ALL: Self = Self(Rights::ALL);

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

    /// In bytes.
    pub fn size(&self) -> usize {
        self.window().size() as usize
    }

    /// An access through the pointer must not race with an operation, a store or a load.
    pub fn as_ptr(&self) -> *mut c_void {
        self.window().address() as *mut c_void
    }

    pub fn location(&self) -> Location {
        self.descriptor().location()
    }

    /// What a peer needs to reach it.
    pub fn descriptor(&self) -> RemoteMemory {
        RemoteMemory {
            rank: self.rank,
            key: self.registration.key(),
            size: self.window().size(),
            rights: self.window().rights(),
            is_on_gpu: self.window().is_on_gpu(),
        }
    }

    /// Copies `bytes` in, on a GPU too. Other threads and operations may use the memory meanwhile:
    /// that is no data race, but whoever reads the same bytes may get a mix of old and new ones.
    /// In host memory, stores, loads and atomic adds never tear an aligned 64-bit word.
    pub fn store(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        Ok(self.slice(offset, bytes.len())?.store(bytes)?)
    }

    /// Copies out, as [`store`](Self::store) copies in.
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
        match Arc::ptr_eq(self.registration.domain(), domain) {
            true => Ok(()),
            false => Err(Error::argument(
                "the memory is registered with another communicator; register it with this one too",
            )),
        }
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
