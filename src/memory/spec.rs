//! Memory that is offered for registration, and what the GPU's driver says of it.

use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};

use super::Access;
use super::pin::Pinning;
use crate::error::{Error, Result};
use crate::sys::fork::CloseOnFork;
use crate::sys::gpu::{self, Residence};
use crate::sys::verbs::Source;

/// Memory as the host describes it.
pub struct MemorySpec {
    pub range: Range<u64>,
    pub declared_on_gpu: bool,
    pub source: Source,
    /// Stands in for an allocation's id where the GPU driver has none, so that links share pins.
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
        self.describe(Access::Send, 0).on_gpu
    }

    /// A descriptor of our own, with its offset. Without one, a standby adapter is offered the address.
    ///
    /// # Safety
    /// A descriptor in the spec is open.
    pub unsafe fn keep_dma_buf(&self, exports: bool) -> Option<(CloseOnFork<OwnedFd>, u64)> {
        if let Source::DmaBuf { fd, offset } = self.source {
            // SAFETY: the caller's promise.
            let copy =
                CloseOnFork::open(|| unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned());
            return Some((copy.ok()?, offset));
        }
        // A later export would find no CUDA context, and might wait for the host's kernel.
        let pinning = exports.then(|| self.describe(Access::Send, 0));
        gpu::export_dma_buf(&pinning.filter(|it| it.on_gpu && !it.managed)?.range).ok()
    }

    pub(super) fn describe(&self, access: Access, relaxed_adapters: u32) -> Pinning {
        let range = self.range.clone();
        let allocation = gpu::allocation_at(range.start).filter(|_| !range.is_empty());
        let residence = allocation.map(|allocation| allocation.residence);
        // A range that spans allocations has no one identity.
        let is_whole = |_: &u64| gpu::allocation_at(range.end - 1) == allocation;
        Pinning {
            on_gpu: match residence {
                Some(Residence::Device | Residence::Managed) => true,
                // NCCL calls every user buffer GPU memory. Only CUDA can tell us better.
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
