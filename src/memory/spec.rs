//! Memory that the host asks to register, and what the GPU driver reports about it.

use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};

use super::Access;
use super::pin::PinRequest;
use crate::error::{Error, Result};
use crate::sys::fork::CloseOnFork;
use crate::sys::gpu::{self, Residence};
use crate::sys::verbs::Source;

/// Memory as the host describes it.
pub struct MemorySpec {
    pub range: Range<u64>,
    pub declared_on_gpu: bool,
    pub source: Source,
    /// Replaces the allocation id if the GPU driver has none, so that links can share
    /// registrations.
    pub identity: Option<u64>,
}

impl MemorySpec {
    pub fn range_of(start: u64, len: u64) -> Result<Range<u64>> {
        let end = start
            .checked_add(len)
            .filter(|&end| end <= i64::MAX as u64 && (start != 0 || len == 0));
        end.map(|end| start..end)
            .ok_or_else(|| Error::argument(format!("{len} bytes at {start:#x} are not memory")))
    }

    pub fn is_on_gpu(&self) -> bool {
        self.pin_request(Access::Send, 0).on_gpu
    }

    /// Returns a dma-buf descriptor of our own and its offset, for later registrations with standby
    /// adapters. Without one, those adapters register the memory by its address.
    ///
    /// # Safety
    /// A descriptor in `source` is open.
    pub unsafe fn keep_dma_buf(&self, exports: bool) -> Option<(CloseOnFork<OwnedFd>, u64)> {
        if let Source::DmaBuf { fd, offset } = self.source {
            // SAFETY: the descriptor stays open for the length of this call.
            let copy =
                CloseOnFork::open(|| unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned());
            return Some((copy.ok()?, offset));
        }
        // An export at failover would have no CUDA context, and might wait for the host's kernel.
        let request = exports.then(|| self.pin_request(Access::Send, 0));
        gpu::export_dma_buf(&request.filter(|it| it.on_gpu && !it.managed)?.range).ok()
    }

    pub(super) fn pin_request(&self, access: Access, relaxed_adapters: u32) -> PinRequest {
        let range = self.range.clone();
        let allocation = gpu::allocation_at(range.start).filter(|_| !range.is_empty());
        let residence = allocation.map(|allocation| allocation.residence);
        // A range that spans several allocations has no single id.
        let is_whole = |_: &u64| gpu::allocation_at(range.end - 1) == allocation;
        PinRequest {
            on_gpu: match residence {
                Some(Residence::Device | Residence::Managed) => true,
                // NCCL declares every user buffer as GPU memory, and only CUDA can correct that.
                Some(Residence::Pinned) if !gpu::is_hip() => false,
                _ => self.declared_on_gpu && !range.is_empty(),
            },
            managed: residence == Some(Residence::Managed),
            allocation: (allocation.and_then(|first| first.id).filter(is_whole)).or(self.identity),
            access,
            relaxed_adapters,
            range,
        }
    }
}
