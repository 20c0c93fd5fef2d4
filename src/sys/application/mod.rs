//! Calls in the application's own CUDA context, on behalf of its kernels and streams.
//!
//! Only the application's threads may make these calls, since any of them may wait for its kernels.

mod block;

use std::ffi::{c_int, c_void};

use cudarc::driver::sys::{CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE};
use once_cell::sync::Lazy;

pub use self::block::Block;
use super::pages::page_size;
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
        self.driver.check_with(action, code, fix)
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: the output is a live variable, and the top of this thread's stack is ours.
        unsafe { (self.context.driver.pop_context)(&mut 0) };
    }
}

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

const AT_LEAST: u32 = 0;
const AFTER_A_FENCE: u32 = 0;
const WORDS_FIX: &str = "this takes a stream of the channel's context, and a GPU with 64-bit \
                         stream memory operations";

/// A borrowed stream, whose context is current on this thread for as long as this value lives.
pub struct Stream {
    guard: ContextGuard,
    handle: Handle,
}

impl Stream {
    /// Fails if the stream is being captured into a graph.
    ///
    /// # Safety
    /// The handle is a live stream of that context, or one of CUDA's special streams.
    pub unsafe fn borrow(context: AppContext, handle: *mut c_void) -> Result<Self> {
        let (guard, handle, mut status) = (context.enter()?, handle as Handle, 0);
        // SAFETY: the handle is a live stream, and the output is a live variable.
        let code = unsafe { (context.calls.capture_status)(handle, &raw mut status) };
        let fix = "give a live stream of the channel's context, outside any capture";
        context.check("use the stream", code, fix)?;
        match status {
            0 => Ok(Self { guard, handle }),
            _ => Err(Error::usage(
                "the stream is being captured, and a graph cannot replay a transfer; send and \
                 receive outside the capture",
            )),
        }
    }

    /// Later work waits until the word is `value`, or less than 2^63 past it.
    ///
    /// # Safety
    /// The word is [pinned](Pin) until the stream has come that far.
    pub unsafe fn wait_for(&self, word: u64, value: u64) -> Result<()> {
        let context = &self.guard.context;
        // SAFETY: the stream is live, and the word stays pinned until the stream has passed the
        // wait.
        let code = unsafe { (context.calls.wait_for_word)(self.handle, word, value, AT_LEAST) };
        context.check("make the stream wait", code, WORDS_FIX)
    }

    /// Writes the word after a fence, so that whoever sees the value sees the stream's earlier
    /// work.
    ///
    /// # Safety
    /// As for [`wait_for`](Self::wait_for).
    pub unsafe fn write(&self, word: u64, value: u64) -> Result<()> {
        let context = &self.guard.context;
        // SAFETY: the stream is live, and the word stays pinned until the stream has written it.
        let code = unsafe { (context.calls.write_word)(self.handle, word, value, AFTER_A_FENCE) };
        context.check("make the stream write a word", code, WORDS_FIX)
    }

    /// # Safety
    /// Both ranges may be used until the stream has come that far.
    pub unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()> {
        let context = &self.guard.context;
        // SAFETY: the stream is live, and both ranges stay valid until the stream has copied them.
        let code = unsafe { (context.calls.copy)(to, from, len, self.handle) };
        let fix = "give a buffer of that size in GPU or pinned memory";
        context.check("copy on the stream", code, fix)
    }
}
