//! The steps of a copy, and their execution by the GPU's copy engines.

use std::ptr::null_mut;

use cudarc::driver::sys::{CUDA_MEMCPY2D, CUmemorytype};

use super::bounce::Bounce;
use super::context::Entered;
use crate::error::Result;

/// An LL128 line, which ends in its flag.
const LINE_BYTES: usize = 128;
const FLAG_BYTES: usize = 8;

#[derive(Clone, Copy)]
pub enum Direction {
    In,
    Out,
}

/// A strided copy of `len` bytes: `width` bytes of each line, from `offset` on at both ends.
#[derive(Clone, Copy)]
pub struct Rows {
    pub offset: usize,
    pub width: usize,
    pub len: usize,
}

impl Rows {
    pub fn plain(offset: usize, len: usize) -> Self {
        let width = LINE_BYTES;
        Self { offset, width, len }
    }

    /// Splits a copy into steps. One copy promises no order, but a stream does, so `polled` lines
    /// get their flags in a later step than their data. No step splits a word, which is all that LL
    /// needs.
    pub fn steps(len: usize, polled: bool) -> impl Iterator<Item = Self> {
        let lines = if polled { len / LINE_BYTES } else { 0 };
        let (data, tail) = (LINE_BYTES - FLAG_BYTES, lines * LINE_BYTES);
        let steps = [
            (0, data, lines * data),
            (data, FLAG_BYTES, lines * FLAG_BYTES),
            (tail, LINE_BYTES, len - tail),
        ];
        let steps = steps.map(|(offset, width, len)| Self { offset, width, len });
        steps.into_iter().filter(|rows| rows.len > 0)
    }

    /// # Safety
    /// The rows lie within `bounce`, and within memory at `address` that the caller may use.
    pub unsafe fn queue(
        self,
        cuda: &Entered,
        bounce: &Bounce,
        direction: Direction,
        address: u64,
    ) -> Result<()> {
        let offset = self.offset as u64;
        let (gpu, host, stream) = (address + offset, bounce.address + offset, bounce.stream);
        // SAFETY: the rows lie within the bounce buffer and within valid GPU memory.
        let code = unsafe {
            match (direction, self.width) {
                (Direction::Out, _) => (cuda.copy_out)(host, gpu, self.len, stream),
                (Direction::In, LINE_BYTES) => (cuda.copy_in)(gpu, host, self.len, stream),
                (Direction::In, _) => (cuda.copy_rows)(&self.describe(gpu, host), stream),
            }
        };
        cuda.check("start a copy", code)
    }

    fn describe(self, gpu: u64, host: u64) -> CUDA_MEMCPY2D {
        CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
            srcHost: host as *const _,
            srcDevice: 0,
            srcArray: null_mut(),
            srcPitch: LINE_BYTES,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: null_mut(),
            dstDevice: gpu,
            dstArray: null_mut(),
            dstPitch: LINE_BYTES,
            WidthInBytes: self.width,
            Height: self.len / self.width,
        }
    }
}
