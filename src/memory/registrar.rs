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
    /// The events thread takes this lock, so nothing that calls a driver runs under it.
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    regions: Vec<Weak<Region>>,
    current: Option<RegistrationTargets>,
    proposed: Option<RegistrationTargets>,
    /// Grows whenever `current` or `proposed` changes.
    generation: u64,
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
        let (source, cache) = (Some(spec.source), &self.terms.cache);
        // The region is listed only once it is pinned for the targets of that moment, so it cannot
        // miss a migration, and no migration waits for it.
        let mut book = self.book.lock();
        loop {
            let generation = book.generation;
            let [current, proposed] = [&book.current, &book.proposed].map(adapters_of);
            drop(book);
            region.pin(&current, source, cache)?;
            let for_proposal = region.pin(&proposed, source, cache);
            book = self.book.lock();
            if book.generation == generation {
                let admitted = book.admit(&region, for_proposal);
                drop(book);
                return admitted.map(|()| region);
            }
        }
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
        book.proposed = Some(reach);
        book.spoilt = None;
        book.generation += 1;
        Ok(())
    }

    /// Pins the regions that are older than the proposal. Blocks.
    pub fn register_existing(&self) -> Result<()> {
        let book = self.book.lock();
        let regions: Vec<_> = book.regions().collect();
        let proposed = adapters_of(&book.proposed);
        let in_use = [adapters_of(&book.current), proposed.clone()].concat();
        drop(book);
        for region in regions {
            region.unpin_failed(&in_use);
            region.pin(&proposed, None, &self.terms.cache)?;
        }
        Ok(())
    }

    /// After an error, the new paths must carry nothing.
    pub fn commit(&self) -> Result<()> {
        let mut book = self.book.lock();
        book.current = book.proposed.take();
        book.generation += 1;
        book.spoilt
            .take()
            .map_or(Ok(()), |error| Err(error.scoped(Scope::Path)))
    }

    pub fn withdraw(&self) {
        let mut book = self.book.lock();
        book.proposed = None;
        book.generation += 1;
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
    /// Lists a new region. `for_proposal` is the outcome of pinning it for the proposed adapters.
    fn admit(&mut self, region: &Arc<Region>, for_proposal: Result<()>) -> Result<()> {
        match (can_be_staged(region), &self.current, &self.proposed) {
            (Err(error), Some(RegistrationTargets::Streams), _) => return Err(error),
            (Err(error), _, Some(RegistrationTargets::Streams)) => self.spoilt = Some(error),
            _ => {}
        }
        if let Err(error) = for_proposal {
            self.spoilt = Some(error);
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
        Ok(())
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
