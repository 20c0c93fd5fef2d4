//! The reader's side: maps a peer's GPU memory into our own context.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::CUmemAccessDesc;
use parking_lot::{Mutex, RwLockReadGuard};

use super::Export;
use super::calls::{Calls, LegacyHandle, POSIX_DESCRIPTOR, Uuid};
use super::export::{LocalMemory, Method};
use crate::error::{Error, Result};
use crate::sys::staging::Stager;
use crate::sys::staging::context::Entered;
use crate::sys::staging::driver::Code;

const LAZY_PEER_ACCESS: u32 = 1;
const PEER_ACCESS_ALREADY_ENABLED: Code = 704;
const DEVICE_LOCATION: u32 = 1;
const READ_ONLY: u32 = 1;
const READ_WRITE: u32 = 3;
const MAPPING_FIX: &str = "check that both processes use one driver, and have GPU memory to spare";

/// Identifies the exporting process. No other process can choose this value.
pub type Exporter = [u8; 16];

/// The cache holds weak references, so a mapping ends with its last user.
#[derive(Default)]
pub struct Mappings(Mutex<HashMap<Key, Weak<Mapping>>>);

type Key = (Exporter, u64, Range<u64>);

/// A peer's allocation in our address space. Dropping the mapping may block.
pub struct Mapping {
    stager: Arc<Stager>,
    /// The allocation, in its owner's addresses.
    extent: Range<u64>,
    /// The start of the allocation in our addresses.
    base: u64,
    /// Whether the memory is on the stager's own GPU.
    pub(super) is_same_gpu: bool,
    kind: Kind,
}

enum Kind {
    Reserved,
    Mapped,
    Legacy,
    Local(Arc<LocalMemory>),
}

impl Stager {
    /// Maps an export, and blocks meanwhile. The driver or this function checks every field.
    pub fn map(self: &Arc<Self>, exporter: Exporter, export: &Export) -> Result<Arc<Mapping>> {
        self.batcher()?;
        let description = &export.description;
        let key = (description.identity).map(|id| (exporter, id, description.extent.clone()));
        // The lock is held throughout, because an old driver opens a legacy handle only once.
        let mut mappings = self.mappings.0.lock();
        if let Some(mapping) = key.as_ref().and_then(|key| mappings.get(key)?.upgrade()) {
            return Ok(mapping);
        }
        let mapping = Arc::new(self.map_uncached(export)?);
        if mappings.len() == mappings.capacity() {
            mappings.retain(|_, mapping| mapping.strong_count() > 0);
        }
        if let Some(key) = key {
            mappings.insert(key, Arc::downgrade(&mapping));
        }
        Ok(mapping)
    }

    fn map_uncached(self: &Arc<Self>, export: &Export) -> Result<Mapping> {
        let (cuda, description) = (self.context.enter()?, &export.description);
        let is_same_gpu = self.check_peer_access(&cuda, &description.gpu)?;
        let mapping = |extent: &Range<u64>, base, kind| Mapping {
            stager: self.clone(),
            extent: extent.clone(),
            base,
            is_same_gpu,
            kind,
        };
        let (calls, extent) = (Calls::get(&cuda)?, &description.extent);
        let len = extent.end.saturating_sub(extent.start);
        match (description.method, &export.descriptor) {
            (Method::Descriptor, Some(fd)) => {
                let mut base = 0;
                // SAFETY: the output is a live variable.
                let code = unsafe { (calls.reserve)(&raw mut base, len as usize, 0, 0, 0) };
                cuda.check_with("reserve addresses", code, MAPPING_FIX)?;
                let mut mapping = mapping(extent, base, Kind::Reserved);
                mapping.import(&cuda, fd.as_raw_fd()).map(|()| mapping)
            }
            (Method::Descriptor, None) => Err(Error::violation("an export with no descriptor")),
            (Method::Legacy(handle), _) => {
                let mapping = mapping(extent, open_legacy(&cuda, handle)?, Kind::Legacy);
                if calls.extent_of(&cuda, mapping.base)?.end - mapping.base < len {
                    return Err(Error::violation("an export that is longer than its memory"));
                }
                Ok(mapping)
            }
            (Method::Direct(token), _) => {
                let local = self.local_exports.find(&token)?;
                let held = local.hold()?;
                match local.location.owner {
                    _ if is_same_gpu => {}
                    // The application controls access to its own VMM mapping, so we make another.
                    None => {
                        let export = self.export(&local.range)?;
                        drop(held);
                        return self.map_uncached(&export);
                    }
                    // SAFETY: `held` keeps the export open, so the memory's context lives.
                    Some(owner) => match unsafe { (calls.enable_peer_access)(owner, 0) } {
                        PEER_ACCESS_ALREADY_ENABLED => {}
                        code => cuda.check_with("reach another GPU", code, MAPPING_FIX)?,
                    },
                }
                let kind = Kind::Local(local.clone());
                Ok(mapping(&local.range, local.range.start, kind))
            }
        }
    }

    /// Returns whether `gpu` is this stager's own, and fails if this stager cannot access it.
    fn check_peer_access(&self, cuda: &Entered, gpu: &Uuid) -> Result<bool> {
        let (calls, mut count, mut has_access) = (Calls::get(cuda)?, 0, 0);
        // SAFETY: the output is a live variable.
        let code = unsafe { (calls.device_count)(&raw mut count) };
        cuda.check("count GPUs", code)?;
        let is_wanted = |ordinal: &i32| calls.uuid_of(cuda, *ordinal).is_ok_and(|it| it == *gpu);
        let ordinal = (0..count).find(is_wanted).ok_or_else(|| {
            Error::usage(
                "the receiver cannot see the sender's GPU; give it both, in its container and in \
                 CUDA_VISIBLE_DEVICES",
            )
        })?;
        let (ours, theirs) = (self.context.device(), cuda.device_at(ordinal)?);
        if ours == theirs {
            return Ok(true);
        }
        // SAFETY: the output is a live variable. A failure leaves it zero.
        unsafe { (calls.can_access_peer)(&raw mut has_access, ours, theirs) };
        match has_access {
            0 => Err(Error::usage(
                "the two GPUs have no peer access; see nvidia-smi topo -p2p r",
            )),
            _ => Ok(false),
        }
    }
}

impl Mapping {
    pub fn stager(&self) -> &Arc<Stager> {
        &self.stager
    }

    /// Translates an address of the owner to ours, if `len` bytes there lie within the mapping.
    pub fn locate(&self, address: u64, len: u32) -> Option<u64> {
        let offset = address.checked_sub(self.extent.start)?;
        (address.checked_add(len.into())? <= self.extent.end).then(|| self.base + offset)
    }

    /// Copies out of the mapping, and blocks meanwhile.
    ///
    /// # Safety
    /// The bytes at `from` were [located](Mapping::locate).
    pub unsafe fn read(&self, from: u64, bytes: &mut [u8]) -> Result<()> {
        let _held = self.hold()?;
        // SAFETY: the bytes lie within the mapping, and `_held` keeps the memory alive.
        unsafe { self.stager.copy_out(from, bytes) }
    }

    /// Keeps the memory valid for as long as the guard and the mapping live.
    pub(super) fn hold(&self) -> Result<Option<RwLockReadGuard<'_, bool>>> {
        match &self.kind {
            Kind::Local(local) => local.hold().map(Some),
            _ => Ok(None),
        }
    }

    /// Whether the memory belongs to one of the application's contexts.
    pub(super) fn has_owner(&self) -> bool {
        matches!(&self.kind, Kind::Local(local) if local.location.owner.is_some())
    }

    fn len(&self) -> usize {
        self.extent.end.saturating_sub(self.extent.start) as usize
    }

    fn import(&mut self, cuda: &Entered, fd: i32) -> Result<()> {
        let (calls, mut handle) = (Calls::get(cuda)?, 0);
        // The layout of `CUmemAccessDesc`, whose Rust fields differ between CUDA releases.
        let device = self.stager.context.device() as u32;
        let access = [READ_ONLY, READ_WRITE].map(|flags| [DEVICE_LOCATION, device, flags]);
        const { assert!(size_of::<CUmemAccessDesc>() == size_of::<[u32; 3]>()) };
        // SAFETY: the output is a live variable, and the addresses are reserved for this mapping.
        unsafe {
            let code = (calls.import)(&raw mut handle, fd as usize, POSIX_DESCRIPTOR);
            cuda.check_with("import the sender's buffer", code, MAPPING_FIX)?;
            let code = (calls.map)(self.base, self.len(), 0, handle, 0);
            (calls.release)(handle);
            cuda.check_with("map the sender's buffer", code, MAPPING_FIX)?;
            self.kind = Kind::Mapped;
            let set =
                |to: &[u32; 3]| (calls.set_access)(self.base, self.len(), to.as_ptr().cast(), 1);
            // Old drivers have no read-only access.
            let code = match set(&access[0]) {
                0 => 0,
                _ => set(&access[1]),
            };
            cuda.check_with("reach the sender's buffer", code, MAPPING_FIX)
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // A driver that was shut down at exit has freed everything.
        let Ok(cuda) = self.stager.context.enter() else {
            return;
        };
        let Ok(calls) = Calls::get(&cuda) else { return };
        // SAFETY: `self` owns these addresses, and every copy from them has been waited for.
        unsafe {
            if let Kind::Mapped = self.kind {
                (calls.unmap)(self.base, self.len());
            }
            match self.kind {
                Kind::Reserved | Kind::Mapped => _ = (calls.unreserve)(self.base, self.len()),
                Kind::Legacy => _ = (calls.close_legacy)(self.base),
                Kind::Local(_) => {}
            }
        }
    }
}

fn open_legacy(cuda: &Entered, handle: LegacyHandle) -> Result<u64> {
    const FIX: &str = "cudaMalloc memory may need a shared IPC and PID namespace, and that of \
                       ncclMemAlloc does not";
    let mut base = 0;
    // SAFETY: the output is a live variable.
    let code = unsafe { (Calls::get(cuda)?.open_legacy)(&raw mut base, handle, LAZY_PEER_ACCESS) };
    cuda.check_with("open the sender's buffer", code, FIX)
        .map(|()| base)
}
