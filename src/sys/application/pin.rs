//! Host pages that the application's kernels and streams can reach.

use cudarc::driver::sys::{CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE};

use super::AppContext;
use crate::error::Result;
use crate::sys::pages::page_size;

/// Pinned host pages. Drop this before the pages; the drop may wait for the context's kernels.
pub struct Pin {
    context: AppContext,
    host_address: u64,
    device_address: u64,
}

impl Pin {
    /// Pins a range that starts on a page boundary and shares its last page with nothing else.
    pub fn new(context: AppContext, host_address: u64, len: usize) -> Result<Self> {
        let (_guard, calls) = (context.enter()?, context.calls);
        let len = len.next_multiple_of(page_size() as usize);
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the driver checks the range, and changes none of its bytes.
        let code = unsafe { (calls.pin)(host_address, len, flags) };
        let fix = "leave the host some memory to lock";
        context.check(&format!("pin {len} bytes of host memory"), code, fix)?;
        let mut pin = Self {
            context,
            host_address,
            device_address: 0,
        };
        // SAFETY: the output is a live variable.
        let code = unsafe { (calls.device_address)(&raw mut pin.device_address, host_address, 0) };
        let fix = "this takes a GPU with unified addressing";
        context.check("map host memory", code, fix).map(|()| pin)
    }

    pub fn device_address(&self) -> u64 {
        self.device_address
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        // A context that has been destroyed has unpinned its pages already.
        if let Ok(_guard) = self.context.enter() {
            // SAFETY: `new` pinned this address, and nothing has unpinned it.
            unsafe { (self.context.calls.unpin)(self.host_address) };
        }
    }
}
