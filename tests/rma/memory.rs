//! Registered memory of each kind that NCCL brings. It lasts as long as the case.

use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use nccl_plugin_host::Buffer;
use nccl_plugin_host::abi::rma::{SIGNAL_ADD, SIGNAL_INCREMENT};
use nccl_plugin_host::abi::{PTR_CUDA, PTR_DMABUF, PTR_HOST};
use nccl_plugin_host::rma::{At, Signal, Window};

use crate::mock::{self, GRANULE, Gpu};
use crate::rank::{Comm, until};

pub const NOWHERE: At = At(Window::NULL, 0);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Host,
    /// As from `ncclMemAlloc`.
    Gpu,
    /// As NCCL's signals: no other process can map it.
    Unexportable,
}

pub struct Memory<'a> {
    pub window: Window,
    start: *mut u8,
    len: usize,
    gpu: Option<&'a Gpu>,
}

impl Kind {
    fn allocate(self, gpu: &Gpu, len: usize) -> *mut u8 {
        match self {
            Self::Host => host_memory(len),
            Self::Gpu => gpu.alloc(mock::Memory::Mapped, len.next_multiple_of(GRANULE)),
            Self::Unexportable => {
                let base = gpu.map(&[gpu.create(0, false)]);
                assert_eq!(gpu.grant(base, GRANULE, 0), 0);
                base as *mut u8
            }
        }
    }

    pub fn free(self, gpu: &Gpu, start: *mut u8) {
        match self {
            Self::Host => {}
            Self::Gpu => gpu.free(start),
            Self::Unexportable => gpu.unmap(start.addr(), GRANULE),
        }
    }
}

impl<'a> Comm<'a> {
    /// Zeroed memory. As in NCCL, it goes by dma-buf where the device takes those.
    pub fn register(&self, kind: Kind, len: usize) -> Memory<'a> {
        let gpu = &self.rank.gpu;
        let start = kind.allocate(gpu, len);
        self.rank.allocations.borrow_mut().push((kind, start));
        let gpu = (kind != Kind::Host).then_some(gpu);
        let mut memory = Memory {
            window: Window::NULL,
            start,
            len,
            gpu,
        };
        memory.write(0, &vec![0; len]);
        let takes_dma_bufs = self.rma.properties(0).unwrap().ptr_support & PTR_DMABUF != 0;
        let dma_buf =
            (gpu.filter(|_| takes_dma_bufs)).map(|it| it.export(start, len.next_multiple_of(4096)));
        let pointer_type = gpu.map_or(PTR_HOST, |_| PTR_CUDA);
        let fd = dma_buf.as_ref().map(AsRawFd::as_raw_fd);
        // SAFETY: the memory outlasts the plugin.
        memory.window = unsafe { self.group.register(start, len, pointer_type, fd) }.unwrap();
        memory
    }
}

impl Memory<'_> {
    pub fn at(&self, offset: usize) -> At {
        At(self.window, offset as u64)
    }

    /// Its value is one that the plugin has to ignore.
    pub fn increment(&self, word: usize) -> Signal {
        Signal {
            op: SIGNAL_INCREMENT,
            ..self.add(word, 99)
        }
    }

    pub fn add(&self, word: usize, value: u64) -> Signal {
        Signal {
            at: self.at(8 * word),
            op: SIGNAL_ADD,
            value,
        }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let start = self.address(offset, bytes.len());
        match self.gpu {
            Some(gpu) => gpu.write(start, bytes),
            // SAFETY: the range has been checked.
            None => unsafe { start.copy_from(bytes.as_ptr(), bytes.len()) },
        }
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let start = self.address(offset, len);
        match self.gpu {
            Some(gpu) => gpu.read(start, len),
            // SAFETY: the range has been checked, and the cases read only what is at rest.
            None => unsafe { std::slice::from_raw_parts(start, len) }.to_vec(),
        }
    }

    pub fn word(&self, word: usize) -> u64 {
        match self.gpu {
            Some(_) => u64::from_le_bytes(self.read(8 * word, 8).try_into().unwrap()),
            // SAFETY: it is aligned and in range.
            None => unsafe { AtomicU64::from_ptr(self.address(8 * word, 8).cast()) }
                .load(Ordering::Acquire),
        }
    }

    /// As a kernel waits, with no call to the plugin.
    #[track_caller]
    pub fn await_word(&self, word: usize, value: u64) {
        until("a signal", || (self.word(word) == value).then_some(()));
    }

    #[track_caller]
    pub fn assert_holds(&self, offset: usize, wanted: &[u8]) {
        let found = self.read(offset, wanted.len());
        let mismatch = found.iter().zip(wanted).position(|(a, b)| a != b);
        assert_eq!(mismatch, None, "among {} bytes at {offset}", wanted.len());
    }

    fn address(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.len);
        self.start.wrapping_add(offset)
    }
}

pub fn host_memory(len: usize) -> *mut u8 {
    static KEPT: Mutex<Vec<Buffer>> = Mutex::new(Vec::new());
    let buffer = Buffer::new(len);
    KEPT.lock().unwrap().push(buffer.clone());
    buffer.as_ptr()
}

pub fn pattern(len: usize, seed: u32) -> Vec<u8> {
    let buffer = Buffer::new(len);
    buffer.fill_pattern(0..len, seed.into());
    buffer.to_vec(0..len)
}
