//! Keeps the memory of one link within reach of its paths, as those change.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Cache, MemorySpec, Region};
use crate::device::Adapter;
use crate::error::{Error, Result, Scope};
use crate::protocol::Buffer;
use crate::sys::staging::{Stager, Stagers};

/// A registration for receiving can serve for sending too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Send,
    Receive,
}

/// What holds for the life of a link.
pub struct RegistrarConfig {
    pub access: Access,
    /// The slots, as bits, of the adapters that may reorder their writes.
    pub relaxed_adapters: u32,
    /// None may do so in GPU memory.
    pub orders_gpu_writes: bool,
    /// GPU memory that comes without a dma-buf needs one of ours.
    pub exports: bool,
    /// GPU memory is likely to come that cannot be staged, so the link must not start on TCP.
    pub starts_on_rdma: bool,
    pub may_use_rdma: bool,
    /// Set if GPU memory is to be made ready for TCP.
    pub stagers: Option<Arc<Stagers>>,
    pub cache: Arc<Cache>,
}

/// What a set of paths needs of the memory.
#[derive(Clone)]
pub enum RegistrationTargets {
    Adapters(Adapters),
    Streams,
}

type Adapters = Vec<Arc<Adapter>>;

pub struct Registrar {
    id: u64,
    terms: RegistrarConfig,
    /// Held while pinning, so that a new region and a new adapter cannot miss each other.
    pinning: Mutex<()>,
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    regions: Vec<Weak<Region>>,
    current: Option<RegistrationTargets>,
    proposed: Option<RegistrationTargets>,
    /// Why a region that came after the proposal is out of its reach.
    spoilt: Option<Error>,
    has_had_gpu_memory: bool,
    has_had_gpu_memory_without_stager: bool,
    stagers: Vec<Arc<Stager>>,
}

impl Registrar {
    pub fn new(terms: RegistrarConfig) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            terms,
            pinning: Mutex::default(),
            book: Mutex::default(),
        }
    }

    /// # Safety
    /// The memory is the host's to lend until the region is retired, and so is a descriptor in the
    /// spec for this call.
    pub unsafe fn register(&self, spec: MemorySpec) -> Result<Arc<Region>> {
        let mut pinning = spec.describe(self.terms.access, self.terms.relaxed_adapters);
        if pinning.on_gpu && self.terms.orders_gpu_writes {
            pinning.relaxed_adapters = 0;
        }
        let stager = pinning.on_gpu.then(|| self.stager_for(&spec.range));
        // SAFETY: the caller's promise.
        let keep = || unsafe { spec.keep_dma_buf(self.terms.exports) };
        let dma_buf = self.terms.may_use_rdma.then(keep).flatten();
        let region = Arc::new(Region::new(pinning, self.id, stager, dma_buf));
        let _pinning = self.pinning.lock();
        let (current, proposed) = self.book.lock().admit(&region)?;
        region.pin(&current, Some(spec.source), &self.terms.cache)?;
        if let Err(error) = region.pin(&proposed, Some(spec.source), &self.terms.cache) {
            // The proposal may have been committed meanwhile.
            let mut book = self.book.lock();
            if adapters_of(&book.current)
                .iter()
                .any(|it| !current.iter().any(|old| Arc::ptr_eq(old, it)))
            {
                return Err(error);
            }
            book.spoilt = Some(error);
        }
        Ok(region)
    }

    /// From now on new regions are made ready for these paths too. For adapters,
    /// [`Registrar::register_existing`] must follow.
    pub fn propose(&self, reach: RegistrationTargets) -> Result<()> {
        let mut book = self.book.lock();
        if let RegistrationTargets::Streams = reach {
            if self.terms.starts_on_rdma && book.current.is_none() {
                return Err(Error::usage(
                    "under RCCL, GPU memory cannot travel over TCP; BRAID_GPU_DIRECT=off allows TCP",
                ));
            }
            book.regions()
                .try_for_each(|region| can_be_staged(&region))?;
        }
        (book.proposed, book.spoilt) = (Some(reach), None);
        Ok(())
    }

    /// Pins the regions that are older than the proposal. Blocks.
    pub fn register_existing(&self) -> Result<()> {
        let _pinning = self.pinning.lock();
        let (regions, adapters): (Vec<_>, _) = {
            let book = self.book.lock();
            (
                book.regions().collect(),
                [&book.current, &book.proposed].map(adapters_of).concat(),
            )
        };
        regions.iter().try_for_each(|region| {
            region.unpin_failed(&adapters);
            region.pin(&adapters, None, &self.terms.cache)
        })
    }

    /// After an error, the new paths must carry nothing.
    pub fn commit(&self) -> Result<()> {
        let mut book = self.book.lock();
        book.current = book.proposed.take();
        book.spoilt
            .take()
            .map_or(Ok(()), |error| Err(error.scoped(Scope::Path)))
    }

    pub fn withdraw(&self) {
        self.book.lock().proposed = None;
    }

    pub fn has_had_gpu_memory(&self) -> bool {
        self.book.lock().has_had_gpu_memory
    }

    /// Has the driver make all that adapters have written visible to the GPU. False if the driver
    /// cannot, or if some GPU memory has no context to ask it in.
    pub fn flush_remote_writes(&self) -> Result<bool> {
        let (stagers, mut is_flushed) = {
            let book = self.book.lock();
            (
                book.stagers.clone(),
                !book.has_had_gpu_memory_without_stager,
            )
        };
        for stager in &stagers {
            is_flushed &= stager.flush_remote_writes()?;
        }
        Ok(is_flushed)
    }

    /// A byte of GPU memory, with the region that keeps it valid.
    pub fn any_gpu_byte(&self) -> Option<(Buffer, Arc<Region>)> {
        let region = self
            .book
            .lock()
            .regions()
            .find(|region| region.is_on_gpu())?;
        Some((
            self.locate(region.range().start, 1, Some(&region)).ok()?,
            region,
        ))
    }

    /// Checks one buffer of a data call against its region.
    #[inline(always)]
    pub fn locate(&self, address: u64, len: usize, region: Option<&Region>) -> Result<Buffer> {
        if len == 0 {
            return Ok(Buffer::default());
        }
        let buffer = Buffer {
            address,
            len: len as u32,
            ..Buffer::default()
        };
        let Some(region) = region else {
            return match self.terms.may_use_rdma || address == 0 {
                false => Ok(buffer),
                true => Err(Error::argument(
                    "a buffer has no memory handle; register it with regMr",
                )),
            };
        };
        let Range { start, end } = *region.range();
        if address < start || address.saturating_add(len as u64) > end {
            return Err(outside(address, len, region));
        }
        if region.owner != self.id && (self.terms.may_use_rdma || region.is_on_gpu()) {
            return Err(Error::argument(
                "a buffer was registered for another connection; register it for this one",
            ));
        }
        Ok(Buffer {
            region: region.id(),
            on_gpu: region.is_on_gpu(),
            ..buffer
        })
    }

    fn stager_for(&self, range: &Range<u64>) -> Result<Arc<Stager>> {
        let stagers = self.terms.stagers.as_ref().ok_or_else(|| {
            Error::usage("this device does not offer to take GPU pointers; set BRAID_GPU_DIRECT=on")
        })?;
        stagers.for_range(range.clone())
    }
}

impl Book {
    /// Returns the adapters to pin it for: the current ones, and the proposed.
    fn admit(&mut self, region: &Arc<Region>) -> Result<(Adapters, Adapters)> {
        match (can_be_staged(region), &self.current, &self.proposed) {
            (Err(error), Some(RegistrationTargets::Streams), _) => return Err(error),
            (Err(error), _, Some(RegistrationTargets::Streams)) => self.spoilt = Some(error),
            _ => {}
        }
        if self.regions.len() == self.regions.capacity() {
            self.regions.retain(|region| region.strong_count() > 0);
        }
        self.regions.push(Arc::downgrade(region));
        self.has_had_gpu_memory |= region.is_on_gpu();
        self.has_had_gpu_memory_without_stager |= region.is_on_gpu() && region.stager().is_none();
        if let Some(stager) = region.stager()
            && !self.stagers.iter().any(|other| Arc::ptr_eq(other, stager))
        {
            self.stagers.push(stager.clone());
        }
        Ok((adapters_of(&self.current), adapters_of(&self.proposed)))
    }

    fn regions(&self) -> impl Iterator<Item = Arc<Region>> {
        self.regions.iter().filter_map(Weak::upgrade)
    }
}

fn adapters_of(reach: &Option<RegistrationTargets>) -> Adapters {
    match reach {
        Some(RegistrationTargets::Adapters(adapters)) => adapters.clone(),
        _ => Vec::new(),
    }
}

fn can_be_staged(region: &Region) -> Result<()> {
    match &region.stager {
        Some(Err(error)) => Err(error.context("GPU memory cannot travel over TCP")),
        _ => Ok(()),
    }
}

#[cold]
#[inline(never)]
fn outside(address: u64, len: usize, region: &Region) -> Error {
    let Range { start, end } = region.range();
    Error::argument(format!(
        "{len} bytes at {address:#x} lie outside their registration, {start:#x} to {end:#x}"
    ))
}
