//! The application's side of CUDA: the primary context of the first GPU that the process sees.

mod allocation;
mod driver;

use std::ffi::c_int;
use std::sync::LazyLock;

pub(crate) use allocation::Allocation;
use driver::{Driver, call};

use crate::GpuError;

/// Checks that this process can have GPU memory, without the cost of creating a context.
pub fn probe() -> Result<(), GpuError> {
    first_device().map(drop)
}

/// Makes the context current on this thread, as NCCL has before it calls a plugin's `init`.
pub fn enter() -> Result<(), GpuError> {
    Context::enter().map(drop)
}

fn first_device() -> Result<(&'static Driver, c_int), GpuError> {
    let (driver, mut device) = (Driver::get()?, 0);
    // SAFETY: the output is a live variable.
    unsafe { call!(driver, cuInit(0)).and_then(|()| call!(driver, cuDeviceGet(&mut device, 0))) }
        .map_err(|error| GpuError(format!("CUDA has no usable GPU: {error}")))?;
    Ok((driver, device))
}

/// The primary context, which lasts as long as the process.
struct Context {
    driver: &'static Driver,
    device: c_int,
    handle: usize,
}

impl Context {
    fn enter() -> Result<&'static Self, GpuError> {
        static PRIMARY: LazyLock<Result<Context, GpuError>> = LazyLock::new(Context::retain);
        let context = PRIMARY.as_ref().map_err(Clone::clone)?;
        // SAFETY: the context is never released.
        unsafe { call!(context.driver, cuCtxSetCurrent(context.handle)) }?;
        Ok(context)
    }

    fn retain() -> Result<Self, GpuError> {
        let ((driver, device), mut handle) = (first_device()?, 0);
        // SAFETY: the output is a live variable.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        Ok(Self {
            driver,
            device,
            handle,
        })
    }
}
