//! One registration by the host, pinned for each adapter that its link comes to use.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;

use super::pin::Pinning;
use super::{Access, Cache};
use crate::device::{Adapter, MAX_PORTS};
use crate::error::Result;
use crate::protocol::Buffer;
use crate::sys::fork::CloseOnFork;
use crate::sys::staging::Stager;
use crate::sys::verbs::{MemoryRegion, Source};

pub struct Region {
    pub(super) pinning: Pinning,
    /// The registrar that made it.
    pub(super) owner: u64,
    /// For GPU memory that may travel over TCP; or why it may not.
    pub(super) stager: Option<Result<Arc<Stager>>>,
    /// By the adapter's slot: local for sending, remote for receiving.
    keys: [AtomicU32; MAX_PORTS],
    /// `None` once the host has deregistered it.
    pins: Mutex<Option<Pins>>,
}

struct Pins {
    held: Vec<(Arc<Adapter>, Arc<MemoryRegion>)>,
    /// The host closes its own descriptor at once, and a standby adapter needs one later.
    dma_buf: Option<(CloseOnFork<OwnedFd>, u64)>,
}

impl Region {
    pub(super) fn new(
        pinning: Pinning,
        owner: u64,
        stager: Option<Result<Arc<Stager>>>,
        dma_buf: Option<(CloseOnFork<OwnedFd>, u64)>,
    ) -> Self {
        let held = Vec::new();
        Self {
            pinning,
            owner,
            stager,
            keys: Default::default(),
            pins: Mutex::new(Some(Pins { held, dma_buf })),
        }
    }

    /// # Safety
    /// The buffer came from a registrar, and its request is in flight on a link that has not failed.
    pub unsafe fn of<'a>(buffer: &Buffer) -> Option<&'a Self> {
        // SAFETY: releasing a region that a request uses fails the link and ends its paths.
        unsafe { (buffer.region as *const Self).as_ref() }
    }

    pub fn id(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }

    pub fn is_on_gpu(&self) -> bool {
        self.pinning.on_gpu
    }

    pub fn key(&self, adapter_slot: usize) -> u32 {
        self.keys[adapter_slot].load(Ordering::Acquire)
    }

    pub fn stager(&self) -> Option<&Arc<Stager>> {
        self.stager.as_ref()?.as_ref().ok()
    }

    /// Once this returns, no adapter has it on our account.
    pub fn deregister(&self) {
        self.pins.lock().take();
    }

    pub fn range(&self) -> &Range<u64> {
        &self.pinning.range
    }

    /// Blocks. `source` is the host's own, during its call. An adapter that is gone is passed over:
    /// its paths are about to fail.
    pub(super) fn pin(
        &self,
        adapters: &[Arc<Adapter>],
        source: Option<Source>,
        cache: &Cache,
    ) -> Result<()> {
        let mut pins = self.pins.lock();
        let Some(Pins { held, dma_buf }) = pins.as_mut().filter(|_| !self.range().is_empty())
        else {
            return Ok(());
        };
        let kept = dma_buf.as_ref().map(|(fd, offset)| Source::DmaBuf {
            fd: fd.as_raw_fd(),
            offset: *offset,
        });
        let offered = source.filter(|source| matches!(source, Source::DmaBuf { .. }));
        for adapter in adapters {
            if held.iter().any(|(other, _)| Arc::ptr_eq(other, adapter)) {
                continue;
            }
            let kept = kept.filter(|_| adapter.registers_dma_bufs);
            let source = offered.or(kept).unwrap_or(Source::Address);
            // SAFETY: the host lends the memory until it is retired.
            let pinned = match unsafe { self.pinning.pin(adapter, source, cache) } {
                Err(_) if adapter.is_gone() => continue,
                other => other?,
            };
            let key = match self.pinning.access {
                Access::Send => pinned.local_key,
                Access::Receive => pinned.remote_key,
            };
            self.keys[adapter.slot].store(key, Ordering::Release);
            held.push((adapter.clone(), pinned));
        }
        Ok(())
    }

    /// Lets go of failed adapters that are not among these.
    pub(super) fn unpin_failed(&self, in_use: &[Arc<Adapter>]) {
        if let Some(pins) = &mut *self.pins.lock() {
            pins.held.retain(|(adapter, _)| {
                let is_it = |other| Arc::ptr_eq(other, adapter);
                adapter.fatal_event.get().is_none() || in_use.iter().any(is_it)
            });
        }
    }
}
