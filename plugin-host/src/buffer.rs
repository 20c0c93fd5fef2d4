//! Memory to send from and receive into.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::Arc;

use nccl_plugin_abi::{PTR_CUDA, PTR_HOST};

use crate::GpuError;
use crate::gpu::Allocation;

/// The kind of memory that a buffer is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// Page-aligned host memory, in a mapping of its own.
    Host,
    /// On the GPU as NCCL's own buffers are: from `cuMemCreate`, exportable as a descriptor.
    GpuVmm,
    /// On the GPU as `cudaMalloc`'s are: from `cuMemAlloc`.
    GpuLegacy,
}

/// Zeroed memory. Clones share it, and the last one frees it.
///
/// A plugin may write it at any time, so it is reached by copying, never by reference. A copy has
/// landed when its call returns, and panics if the GPU's driver fails it.
#[derive(Clone)]
pub struct Buffer(Arc<Storage>);

struct Storage {
    start: *mut u8,
    len: usize,
    /// With `None`, `start` is a mapping of host memory.
    gpu: Option<Allocation>,
}

// SAFETY: the memory is tied to no thread.
unsafe impl Send for Storage {}
// SAFETY: no reference points into the memory, and threads that share it use separate ranges.
unsafe impl Sync for Storage {}

/// How much of a pattern is made at a time.
const BLOCK: usize = 4096;
/// The block size on a GPU, where each copy is a call of the driver.
const GPU_BLOCK: usize = 1 << 20;

impl Buffer {
    /// Maps host memory, and panics on failure.
    pub fn new(len: usize) -> Self {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len.max(1), access, flags, -1, 0) };
        let error = std::io::Error::last_os_error();
        assert!(start != libc::MAP_FAILED, "cannot map {len} bytes: {error}");
        let (start, gpu) = (start.cast(), None);
        Self(Arc::new(Storage { start, len, gpu }))
    }

    /// Allocates any kind of memory. GPU memory loads the CUDA driver, and leaves its context
    /// current on each thread that uses the buffer.
    pub fn allocate(memory: Memory, len: usize) -> Result<Self, GpuError> {
        let allocation = match memory {
            Memory::Host => return Ok(Self::new(len)),
            Memory::GpuVmm => Allocation::vmm(len.max(1))?,
            Memory::GpuLegacy => Allocation::legacy(len.max(1))?,
        };
        let (start, gpu) = (allocation.address() as *mut u8, Some(allocation));
        let buffer = Self(Arc::new(Storage { start, len, gpu }));
        buffer.fill(0..len, 0);
        Ok(buffer)
    }

    /// The start of the buffer. The CPU cannot dereference a GPU address.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.start
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the buffer is GPU memory.
    #[inline]
    pub fn is_on_gpu(&self) -> bool {
        self.0.gpu.is_some()
    }

    /// The pointer type to pass to `regMr`.
    pub fn pointer_type(&self) -> c_int {
        if self.is_on_gpu() { PTR_CUDA } else { PTR_HOST }
    }

    /// Copies `bytes` into the buffer at `offset`.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let target = self.at(&(offset..offset + bytes.len()));
        match &self.0.gpu {
            // SAFETY: the range is inside the mapping, which no reference points into.
            None => unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) },
            Some(_) if bytes.is_empty() => {}
            Some(gpu) => gpu.write(offset, bytes).expect("a copy to the GPU"),
        }
    }

    /// Fills `bytes` from the buffer at `offset`.
    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        let source = self.at(&(offset..offset + bytes.len()));
        match &self.0.gpu {
            // SAFETY: the range is inside the mapping, which no reference points into.
            None => unsafe { source.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) },
            Some(_) if bytes.is_empty() => {}
            Some(gpu) => gpu.read(offset, bytes).expect("a copy from the GPU"),
        }
    }

    /// Copies a range out of the buffer.
    pub fn to_vec(&self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        self.read(range.start, &mut bytes);
        bytes
    }

    /// Sets every byte of the range.
    pub fn fill(&self, range: Range<usize>, byte: u8) {
        let start = self.at(&range);
        if !self.is_on_gpu() {
            // SAFETY: the range is inside the mapping.
            return unsafe { start.write_bytes(byte, range.len()) };
        }
        let block = vec![byte; range.len().min(GPU_BLOCK)];
        for (done, len) in blocks(range.len(), GPU_BLOCK) {
            self.write(range.start + done, &block[..len]);
        }
    }

    /// Writes bytes that depend on `seed` and on their distance from the start of `range`.
    pub fn fill_pattern(&self, range: Range<usize>, seed: u64) {
        self.with_block(range.len(), |block| {
            for (done, len) in blocks(range.len(), block.len()) {
                self.write(range.start + done, pattern(block, done, len, seed));
            }
        });
    }

    /// The offset in `range` of the first byte that differs from [`Buffer::fill_pattern`]'s.
    pub fn pattern_mismatch(&self, range: Range<usize>, seed: u64) -> Option<usize> {
        let compare = |block: &mut [u8], found: &mut [u8]| {
            blocks(range.len(), block.len()).find_map(|(done, len)| {
                let expected = pattern(block, done, len, seed);
                self.read(range.start + done, &mut found[..len]);
                if *expected == found[..len] {
                    return None;
                }
                let index = expected.iter().zip(&*found).position(|(a, b)| a != b)?;
                Some(done + index)
            })
        };
        self.with_block(range.len(), |block| {
            self.with_block(range.len(), |found| compare(block, found))
        })
    }

    /// Calls `work` with a scratch block of whole words, which for host memory is on the stack.
    fn with_block<T>(&self, len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
        if self.is_on_gpu() {
            work(&mut vec![0; len.clamp(1, GPU_BLOCK).next_multiple_of(8)])
        } else {
            work(&mut [0; BLOCK])
        }
    }

    #[inline]
    fn at(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len());
        self.as_ptr().wrapping_add(range.start)
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if self.gpu.is_none() {
            // SAFETY: this is the mapping's last owner.
            unsafe { libc::munmap(self.start.cast(), self.len.max(1)) };
        }
    }
}

/// The offset and length of each block of `len` bytes.
fn blocks(len: usize, block_len: usize) -> impl Iterator<Item = (usize, usize)> {
    let offsets = (0..len).step_by(block_len);
    offsets.map(move |done| (done, block_len.min(len - done)))
}

fn pattern(block: &mut [u8], offset: usize, len: usize, seed: u64) -> &[u8] {
    const STEP: u64 = 0x9E37_79B9_7F4A_7C15;
    let first = seed.wrapping_add(1).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    let mut word = first.wrapping_add(STEP.wrapping_mul(offset as u64 / 8));
    for bytes in block[..len.next_multiple_of(8)].as_chunks_mut::<8>().0 {
        *bytes = word.to_le_bytes();
        word = word.wrapping_add(STEP);
    }
    &block[..len]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_shows_a_changed_byte_a_shift_and_another_seed() {
        let buffer = Buffer::new(3 * BLOCK);
        buffer.fill_pattern(3..10_000, 1);
        assert_eq!(buffer.pattern_mismatch(3..10_000, 1), None);
        assert_eq!(buffer.pattern_mismatch(3..10_000, 2), Some(0));
        assert_eq!(buffer.pattern_mismatch(3 + BLOCK..10_000, 1), Some(1));
        buffer.write(9_999, &[!buffer.to_vec(9_999..10_000)[0]]);
        assert_eq!(buffer.pattern_mismatch(3..10_000, 1), Some(9_996));
    }
}
