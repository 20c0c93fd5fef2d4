//! Host memory, and each kind of GPU memory that the mock libcuda has.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Instant;

use nccl_plugin_host::Buffer;
use nccl_plugin_host::abi::{PTR_CUDA, PTR_HOST};
use serde::{Deserialize, Serialize};

use crate::PATIENCE;
use crate::mock::{GRANULE, Gpu, Memory};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Host,
    /// Like NCCL's own buffers.
    Vmm,
    /// Like memory from `cuMemAlloc`.
    Owned,
    Managed,
    /// VMM memory that no other process can map, like NCCL's signals.
    Unexportable,
    /// VMM allocations side by side, one for each granule.
    Joined,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Span {
    pub address: usize,
    pub len: usize,
}

/// The allocations of one process.
#[derive(Default)]
pub struct Heap {
    allocations: RefCell<BTreeMap<usize, Allocation>>,
}

/// The kind, the length, and for host memory its owner.
type Allocation = (Kind, usize, Option<Buffer>);

impl Span {
    pub fn part(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.len);
        Self {
            address: self.address + range.start,
            len: range.len(),
        }
    }

    pub fn pointer(self) -> *mut u8 {
        self.address as _
    }
}

impl Kind {
    /// What `regMr` is told.
    pub fn pointer_type(self) -> i32 {
        if self == Self::Host {
            PTR_HOST
        } else {
            PTR_CUDA
        }
    }

    fn in_mock(self) -> Memory {
        match self {
            Self::Vmm => Memory::Mapped,
            Self::Owned => Memory::Device,
            Self::Managed => Memory::Managed,
            _ => panic!("the mock has no shortcut for {self:?}"),
        }
    }
}

impl Heap {
    pub fn allocate(&self, kind: Kind, device: i32, len: usize) -> Span {
        let buffer = (kind == Kind::Host).then(|| Buffer::new(len));
        let address = match &buffer {
            Some(buffer) => buffer.as_ptr() as usize,
            None => allocate_on_gpu(kind, device, len),
        };
        (self.allocations.borrow_mut()).insert(address, (kind, len, buffer));
        Span { address, len }
    }

    pub fn free(&self, address: usize) {
        match self.allocations.borrow_mut().remove(&address).unwrap() {
            (Kind::Host, ..) => {}
            (Kind::Unexportable | Kind::Joined, len, _) => {
                Gpu::cuda().unmap(address, len.next_multiple_of(GRANULE));
            }
            _ => Gpu::cuda().free(address as _),
        }
    }

    pub fn free_all(&self) {
        let addresses: Vec<_> = self.allocations.borrow().keys().copied().collect();
        addresses.into_iter().for_each(|address| self.free(address));
    }

    /// Frees GPU memory, and puts new memory at its address.
    pub fn reallocate(&self, span: Span) {
        Gpu::cuda().reallocate(span.pointer(), self.kind_of(span).in_mock(), span.len);
    }

    /// Panics unless the span lies within one allocation.
    pub fn kind_of(&self, span: Span) -> Kind {
        let allocations = self.allocations.borrow();
        let (base, (kind, len, _)) = allocations.range(..=span.address).next_back().unwrap();
        assert!(span.address + span.len <= base + len);
        *kind
    }

    pub fn write(&self, span: Span, bytes: &[u8]) {
        assert_eq!(span.len, bytes.len());
        match self.kind_of(span) {
            // SAFETY: `kind_of` has checked the range.
            Kind::Host => unsafe { span.pointer().copy_from(bytes.as_ptr(), span.len) },
            _ => Gpu::cuda().write(span.pointer(), bytes),
        }
    }

    pub fn read(&self, span: Span) -> Vec<u8> {
        match self.kind_of(span) {
            // SAFETY: `kind_of` has checked the range, and cases read only memory that is at rest.
            Kind::Host => unsafe { std::slice::from_raw_parts(span.pointer(), span.len) }.to_vec(),
            _ => Gpu::cuda().read(span.pointer(), span.len),
        }
    }
}

fn allocate_on_gpu(kind: Kind, device: i32, len: usize) -> usize {
    let gpu = Gpu::cuda();
    gpu.select(device);
    if !matches!(kind, Kind::Unexportable | Kind::Joined) {
        return gpu.alloc(kind.in_mock(), len) as usize;
    }
    let create = |_| gpu.create(device, kind == Kind::Joined);
    let handles: Vec<_> = (0..len.div_ceil(GRANULE)).map(create).collect();
    let base = gpu.map(&handles);
    assert_eq!(gpu.grant(base, handles.len() * GRANULE, device), 0);
    base
}

/// Polls as a GPU does for a message whose every 32-bit word is `step`, over one of `step - 1`. The
/// last word of each `line` bytes is their flag. Returns the first line whose flag came early.
///
/// This loop has to be fast, and the suites are built without optimisation.
pub fn read_as_flags_show(
    buffer: &Buffer,
    line: usize,
    step: u32,
    on_start: &dyn Fn(),
) -> Option<usize> {
    let start = buffer.as_ptr().cast::<AtomicU32>();
    // SAFETY: the buffer is aligned and outlives the slice, and atomics allow for other writers.
    let words = unsafe { std::slice::from_raw_parts(start, buffer.len() / 4) };
    let mut lines: Vec<_> = words.chunks_exact(line / 4).enumerate().collect();
    // Only a reader that follows the copy sees lines as they fill, and either end may come first.
    if step.is_multiple_of(2) {
        lines.reverse();
    }
    let started = Instant::now();
    on_start();
    for (index, line) in lines {
        let (flag, data) = line.split_last().unwrap();
        for spins in 1u32.. {
            match flag.load(Ordering::Acquire) {
                seen if seen == step => break,
                seen => assert_eq!(seen, step - 1, "foreign bytes in line {index}"),
            }
            if spins % 1024 == 0 {
                assert!(started.elapsed() < PATIENCE, "line {index} never came");
                thread::yield_now();
            }
        }
        if data.iter().any(|word| word.load(Ordering::Relaxed) != step) {
            return Some(index);
        }
    }
    None
}
