//! Calls in the application's own CUDA context, on behalf of its kernels and streams.
//!
//! Only the application's threads may make these calls, since any of them may wait for its kernels.

mod block;
mod pin;
mod stream;

use std::ffi::c_int;

use once_cell::sync::Lazy;

pub use self::block::Block;
pub use self::pin::Pin;
pub use self::stream::Stream;
use super::staging::context::Relaxed;
use super::staging::driver::{Code, Driver, Handle, functions};
use crate::error::{Error, Result};
use crate::sys::fork::Origin;
use crate::sys::gpu;

functions! {
    Calls;
    current_context = "cuCtxGetCurrent"(*mut Handle);
    current_device = "cuCtxGetDevice"(*mut c_int);
    pin = "cuMemHostRegister_v2"(u64, usize, u32);
    unpin = "cuMemHostUnregister"(u64);
    device_address = "cuMemHostGetDevicePointer_v2"(*mut u64, u64, u32);
    capture_status = "cuStreamIsCapturing"(Handle, *mut u32);
    wait_for_word = "cuStreamWaitValue64_v2"(Handle, u64, u64, u32);
    write_word = "cuStreamWriteValue64_v2"(Handle, u64, u64, u32);
    copy = "cuMemcpyAsync"(u64, u64, usize, Handle);
    attribute = "cuDeviceGetAttribute"(*mut c_int, u32, c_int);
    granularity = "cuMemGetAllocationGranularity"(*mut usize, *const block::Properties, u32);
    create = "cuMemCreate"(*mut u64, usize, *const block::Properties, u64);
    release = "cuMemRelease"(u64);
    reserve = "cuMemAddressReserve"(*mut u64, usize, usize, u64, u64);
    unreserve = "cuMemAddressFree"(u64, usize);
    map = "cuMemMap"(u64, usize, usize, u64, u64);
    unmap = "cuMemUnmap"(u64, usize);
    set_access = "cuMemSetAccess"(u64, usize, *const block::Access, usize);
}

/// One of the application's CUDA contexts, which must outlive whatever is made in it.
#[derive(Clone, Copy)]
pub struct AppContext {
    driver: &'static Driver,
    calls: &'static Calls,
    handle: Handle,
    origin: Origin,
}

/// The context is current on this thread until this is dropped.
struct ContextGuard {
    context: AppContext,
    _relaxed: Relaxed,
}

impl AppContext {
    pub fn current() -> Result<Self> {
        static CALLS: Lazy<Result<Calls>> = Lazy::new(Calls::load);
        if !gpu::is_cuda() {
            return Err(Error::usage(
                "kernels and streams need NVIDIA's CUDA, and this process uses HIP or cannot load \
                 libcuda.so.1; add its directory to LD_LIBRARY_PATH",
            ));
        }
        let (driver, mut handle) = (Driver::get()?, 0);
        let calls = CALLS.as_ref().map_err(Error::clone)?;
        // SAFETY: the output is a live variable.
        if unsafe { (calls.current_context)(&raw mut handle) } != 0 || handle == 0 {
            return Err(Error::usage(
                "this thread has no CUDA context; call cudaSetDevice and cudaFree(0) on it first",
            ));
        }
        Ok(Self {
            driver,
            calls,
            handle,
            origin: Origin::here(),
        })
    }

    fn enter(self) -> Result<ContextGuard> {
        self.origin.refuse_inherited()?;
        let _relaxed = Relaxed::new(self.driver)?;
        // SAFETY: the driver checks the handle.
        let code = unsafe { (self.driver.push_context)(self.handle) };
        let fix = "keep it for as long as anything that Braid made in it";
        self.check("enter the application's context", code, fix)?;
        Ok(ContextGuard {
            context: self,
            _relaxed,
        })
    }

    fn check(&self, action: &str, code: Code, fix: &str) -> Result<()> {
        match code {
            0 => Ok(()),
            _ => Err(Error::local(format!(
                "CUDA cannot {action} ({}); {fix}",
                self.driver.name_of(code)
            ))),
        }
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: the output is a live variable, and the top of this thread's stack is ours.
        unsafe { (self.context.driver.pop_context)(&mut 0) };
    }
}
