//! GPU memory from the VMM API. No context owns it, so a copy waits for none, and it may be freed
//! while a peer still has it mapped.

use std::ffi::c_int;

use super::AppContext;
use crate::error::Result;

const PINNED: u32 = 1;
const POSIX_DESCRIPTOR: u32 = 1;
const ON_DEVICE: u32 = 1;
const READ_WRITE: u32 = 3;
const MINIMUM: u32 = 0;
const GPU_DIRECT_RDMA_WITH_VMM_SUPPORTED: u32 = 110;
const FIX: &str = "leave some of the GPU's memory free, or stage in pinned host memory";

/// `CUmemAllocationProp`, whose Rust fields differ between CUDA releases.
#[derive(Default)]
#[repr(C)]
pub struct Properties {
    kind: u32,
    handle_types: u32,
    location: u32,
    device: c_int,
    windows_only: usize,
    compression: u8,
    is_for_rdma: u8,
    reserved: [u8; 6],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    location: u32,
    device: c_int,
    flags: u32,
}

/// An allocation, which no stream may still be using when it is dropped.
pub struct Block {
    context: AppContext,
    address: u64,
    len: usize,
    is_mapped: bool,
}

impl Block {
    /// Allocates at least `len` bytes on the context's GPU.
    pub fn new(context: AppContext, len: usize) -> Result<Self> {
        let (_guard, calls) = (context.enter()?, context.calls);
        let action = format!("allocate {len} bytes of GPU memory");
        let check = |code| context.check(&action, code, FIX);
        let (mut device, mut is_for_rdma, mut granule, mut address, mut handle) = (0, 0, 0, 0, 0);
        // SAFETY: the outputs are live variables, and the addresses are reserved for this mapping.
        unsafe {
            check((calls.current_device)(&raw mut device))?;
            // A driver that does not know the attribute leaves the output zero.
            let attribute = GPU_DIRECT_RDMA_WITH_VMM_SUPPORTED;
            (calls.attribute)(&raw mut is_for_rdma, attribute, device);
            let properties = Properties {
                kind: PINNED,
                handle_types: POSIX_DESCRIPTOR,
                location: ON_DEVICE,
                device,
                is_for_rdma: is_for_rdma as u8,
                ..Properties::default()
            };
            check((calls.granularity)(&raw mut granule, &properties, MINIMUM))?;
            let len = len.next_multiple_of(granule);
            check((calls.reserve)(&raw mut address, len, 0, 0, 0))?;
            let mut block = Self {
                context,
                address,
                len,
                is_mapped: false,
            };
            check((calls.create)(&raw mut handle, len, &properties, 0))?;
            let code = (calls.map)(address, len, 0, handle, 0);
            (calls.release)(handle);
            check(code)?;
            block.is_mapped = true;
            let access = Access {
                location: ON_DEVICE,
                device,
                flags: READ_WRITE,
            };
            check((calls.set_access)(address, len, &access, 1)).map(|()| block)
        }
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Ok(_guard) = self.context.enter() else {
            return;
        };
        // SAFETY: the block owns these addresses, and no stream uses them any more.
        unsafe {
            if self.is_mapped {
                (self.context.calls.unmap)(self.address, self.len);
            }
            (self.context.calls.unreserve)(self.address, self.len);
        }
    }
}
