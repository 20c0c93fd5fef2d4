//! Registered memory, and a domain's table of it.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::atomic_bytes::AtomicBytes;
use crate::error::{Error, Result};
use crate::link::Endpoint;
use crate::memory::MemorySpec;
use crate::peer::OpenHandle;
use crate::protocol::info::Fabric;
use crate::protocol::rma::{
    self, AccessKind, Checked, Key, Nak, RemoteAddr, Rights, SEGMENT_BYTES,
};
use crate::sync::AtomicU64;
use crate::sys::fork::CloseOnFork;
use crate::sys::pages::Pages;
use crate::sys::staging::Stager;
use crate::sys::verbs::Source;
use crate::sys::{gpu, process};

/// Whatever may touch the memory holds a reference to its window, so the count tells when it is free.
pub struct Window {
    /// Unique in the process, and unlike any id of a GPU driver.
    identity: u64,
    range: Range<u64>,
    rights: Rights,
    /// Set for GPU memory: its way to be copied by this host, or why it has none.
    stager: Option<Result<Arc<Stager>>>,
    dma_buf: Option<(CloseOnFork<OwnedFd>, u64)>,
    /// Of every session that has offered the memory, also those that have ended.
    pub(super) open_handles: Mutex<Vec<Weak<OpenHandle>>>,
    _pages: Option<Pages>,
}

/// Bytes within an window.
#[derive(Clone)]
pub struct LocalSlice {
    pub(super) window: Arc<Window>,
    address: u64,
    len: u64,
}

/// How a domain makes its keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyScheme {
    Random,
    /// All ranks register in the same order, and so know each other's keys without a word.
    Symmetric,
}

pub struct WindowTable {
    key_scheme: KeyScheme,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    by_key: HashMap<Key, Arc<Window>>,
    registered: u64,
}

impl Window {
    /// Zeroed host memory of its own.
    pub fn allocate(len: usize, rights: Rights) -> Result<Self> {
        let pages = Pages::zeroed(len.max(1))
            .map_err(|cause| Error::os(format_args!("allocate {len} bytes"), cause))?;
        Ok(Self {
            identity: new_identity(),
            range: pages.address()..pages.address() + len as u64,
            rights,
            stager: None,
            dma_buf: None,
            open_handles: Mutex::default(),
            _pages: Some(pages),
        })
    }

    /// Links register it at their first use of it. What needs the caller's thread is done here.
    ///
    /// # Safety
    /// The memory may be read and written until the window is dropped. A descriptor in the offer is open.
    pub unsafe fn borrow(offer: &MemorySpec, rights: Rights, endpoint: &Endpoint) -> Result<Self> {
        let (device, on_gpu) = (endpoint.device(), offer.is_on_gpu());
        if on_gpu && !device.takes_gpu_memory() {
            return Err(Error::usage(format!(
                "{} cannot reach GPU memory: on RDMA, load the GPU's peer memory module or set \
                 NCCL_IB_DISABLE=1; on TCP it takes CUDA, and BRAID_GPU_DIRECT not off",
                device.name
            )));
        }
        let stager = on_gpu.then(|| endpoint.stager_for(offer.range.clone()));
        match (&stager, device.fabric) {
            (Some(Err(error)), Fabric::Ip) => return Err(error.clone()),
            (Some(Err(error)), _) if rights.atomic && !gpu::is_hip() => {
                log::warn!("signals and atomic adds to this GPU memory will be refused: {error}");
            }
            _ => {}
        }
        let dma_buf = match device.fabric {
            Fabric::Ip => None,
            // SAFETY: the caller's promise.
            _ => unsafe { offer.keep_dma_buf(endpoint.needs_dma_bufs()) },
        };
        Ok(Self {
            identity: new_identity(),
            range: offer.range.clone(),
            rights,
            stager,
            dma_buf,
            open_handles: Mutex::default(),
            _pages: None,
        })
    }

    pub fn address(&self) -> u64 {
        self.range.start
    }

    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub fn rights(&self) -> Rights {
        self.rights
    }

    pub fn is_on_gpu(&self) -> bool {
        self.stager.is_some()
    }

    pub fn slice(self: &Arc<Self>, offset: u64, len: u64) -> Checked<LocalSlice> {
        rma::check_bounds(self.size(), offset, len)?;
        Ok(LocalSlice {
            window: self.clone(),
            address: self.range.start + offset,
            len,
        })
    }

    pub(super) fn whole(self: &Arc<Self>) -> LocalSlice {
        LocalSlice {
            window: self.clone(),
            address: self.range.start,
            len: self.size(),
        }
    }

    /// The aligned word at that offset of host memory.
    pub fn word(&self, offset: u64) -> Option<&AtomicU64> {
        rma::check_bounds(self.size(), offset, 8).ok()?;
        let address = self.range.start + offset;
        // SAFETY: it is aligned, and ours for as long as `self` lives.
        let word = || unsafe { AtomicU64::from_ptr(address as *mut u64) };
        (!self.is_on_gpu() && address.is_multiple_of(8)).then(word)
    }

    pub(super) fn identity(&self) -> u64 {
        self.identity
    }

    /// Equal for windows that one flush covers.
    pub(super) fn flush_group(&self) -> u64 {
        match &self.stager {
            None => 0,
            Some(Ok(stager)) => Arc::as_ptr(stager) as u64,
            Some(Err(_)) => self.identity,
        }
    }

    pub(super) fn offer(&self) -> MemorySpec {
        let dma_buf = self.dma_buf.as_ref().map(|(fd, offset)| Source::DmaBuf {
            fd: fd.as_raw_fd(),
            offset: *offset,
        });
        MemorySpec {
            range: self.range.clone(),
            declared_on_gpu: self.is_on_gpu(),
            source: dma_buf.unwrap_or(Source::Address),
            identity: Some(self.identity),
        }
    }

    /// # Safety
    /// The window is host memory.
    unsafe fn host_bytes(&self) -> AtomicBytes<'_> {
        // SAFETY: the memory lives as long as the window. Links reach it only by `copy_shared` and
        // through the kernel or an adapter, and the application's own accesses are `unsafe`.
        unsafe { AtomicBytes::new(&self.range) }
    }

    fn stager(&self) -> Result<Option<&Stager>> {
        let stager = self.stager.as_ref().map(Result::as_deref).transpose();
        stager.map_err(|error| match gpu::is_hip() {
            true => Error::usage(
                "on an AMD GPU, memory can only be written and read over RDMA; keep counters, and \
                 what is stored or loaded, in host memory",
            ),
            false => error.context("this host cannot copy that GPU memory"),
        })
    }
}

impl LocalSlice {
    pub fn size(&self) -> u64 {
        self.len
    }

    /// Copies `bytes` to its start. For GPU memory it blocks.
    pub fn store(&self, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() as u64 <= self.len);
        // SAFETY: the bytes lie within the window, which we hold. Only host memory has no stager.
        unsafe {
            match self.window.stager()? {
                Some(stager) => stager.copy_in(self.address, bytes, false)?,
                None => self.window.host_bytes().store(self.offset(), bytes),
            }
        }
        Ok(())
    }

    /// Fills `bytes` from its start. For GPU memory it blocks.
    pub fn load(&self, bytes: &mut [u8]) -> Result<()> {
        assert!(bytes.len() as u64 <= self.len);
        // SAFETY: as in `store`.
        unsafe {
            match self.window.stager()? {
                Some(stager) => stager.copy_out(self.address, bytes)?,
                None => self.window.host_bytes().load(self.offset(), bytes),
            }
        }
        Ok(())
    }

    /// On a GPU it is a load and a store, which only the one agent's making them keeps atomic.
    pub(super) fn add(&self, amount: u64) -> Checked<()> {
        if !self.address.is_multiple_of(8) {
            return Err(Nak::Misaligned);
        }
        if let Some(word) = self.window.word(self.offset() as u64) {
            word.fetch_add(amount, Ordering::AcqRel);
            return Ok(());
        }
        let mut word = [0; 8];
        self.load(&mut word)?;
        Ok(self.store(&u64::from_le_bytes(word).wrapping_add(amount).to_le_bytes())?)
    }

    pub(super) fn address(&self) -> u64 {
        self.address
    }

    fn offset(&self) -> usize {
        (self.address - self.window.address()) as usize
    }

    pub(super) fn lies_in(&self, window: &Arc<Window>) -> bool {
        Arc::ptr_eq(&self.window, window)
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.address < other.address + other.len && other.address < self.address + self.len
    }

    pub(super) fn first_segment(&self) -> Self {
        self.prefix(SEGMENT_BYTES)
    }

    pub(super) fn prefix(&self, len: u64) -> Self {
        Self {
            len: self.len.min(len),
            ..self.clone()
        }
    }

    pub(super) fn advance(&mut self, bytes: u64) {
        self.address += bytes;
        self.len -= bytes;
    }
}

impl WindowTable {
    pub fn new(key_scheme: KeyScheme) -> Self {
        let table = Mutex::default();
        Self { key_scheme, table }
    }

    pub fn insert(&self, window: Arc<Window>) -> Result<Key> {
        let mut table = self.table.lock();
        let key = match self.key_scheme {
            KeyScheme::Random => u64::from_ne_bytes(process::random()?),
            KeyScheme::Symmetric => table.registered,
        };
        table.registered += 1;
        table.by_key.insert(key, window);
        Ok(key)
    }

    pub fn remove(&self, key: Key) {
        self.table.lock().by_key.remove(&key);
    }

    /// Whether a peer may name that key only because it is ahead of us.
    pub fn is_awaited(&self, key: Key) -> bool {
        self.key_scheme == KeyScheme::Symmetric && key >= self.table.lock().registered
    }

    /// The owner's check of a peer's command.
    pub fn admit(&self, verb: AccessKind, place: RemoteAddr, len: u64) -> Checked<LocalSlice> {
        let table = self.table.lock();
        let window = table.by_key.get(&place.key).ok_or(Nak::Stale)?;
        window
            .rights
            .check(window.size(), verb, place.offset, len)?;
        window.slice(place.offset, len)
    }
}

fn new_identity() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    (1 << 63) + NEXT.fetch_add(1, Ordering::Relaxed)
}
