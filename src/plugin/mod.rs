//! The exported tables: a thin adapter for each version over one implementation.
//!
//! Every `unsafe fn` here is a table's slot or stands right behind one. Its contract is NCCL's:
//! pointers are NULL or valid for the call, and handles are ones that we gave out and that the host
//! has not closed.

mod comm;
mod data;
mod properties;
mod rma;
mod session;
mod setup;
mod tables;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nccl_plugin_abi::{self as abi, NcclResult};

use crate::error::{Error, Fault, Result};

/// Turns an error into a log line and a result code, and lets no panic cross into the host.
#[inline(always)]
fn guard(call: impl FnOnce() -> Result<()>) -> NcclResult {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => abi::SUCCESS,
        Ok(Err(error)) => report(error),
        Err(panic) => report_panic(panic),
    }
}

#[cold]
#[inline(never)]
fn report_panic(_: Box<dyn Any + Send>) -> NcclResult {
    log::warn!("a call panicked; please report this, with the message on stderr");
    abi::INTERNAL_ERROR
}

#[cold]
#[inline(never)]
fn report(error: Error) -> NcclResult {
    log::warn!("{error}");
    match error.fault() {
        Fault::Local => abi::SYSTEM_ERROR,
        Fault::Remote => abi::REMOTE_ERROR,
        Fault::Usage => abi::INVALID_USAGE,
        Fault::Argument => abi::INVALID_ARGUMENT,
    }
}

#[cold]
fn null(what: &str) -> Error {
    Error::argument(format!("the host passed NULL for {what}"))
}

/// Stores `initial` in an output parameter, which may be uninitialised.
unsafe fn output<'a, T>(pointer: *mut T, initial: T) -> Result<&'a mut T> {
    if pointer.is_null() {
        return Err(null("an output"));
    }
    // SAFETY: the host's pointer is valid for the call.
    unsafe {
        pointer.write(initial);
        Ok(&mut *pointer)
    }
}
