//! The exported tables: a thin wrapper for each ABI version over one implementation.
//!
//! Every `unsafe fn` here is a table's slot, or is called directly by one, and relies on NCCL's
//! contract: each pointer is NULL or valid for the call, and each handle is one that Braid gave out
//! and that the host has not closed.

mod comm;
mod data;
mod profiler;
mod properties;
mod rma;
mod session;
mod setup;
mod tables;
mod tuner;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nccl_plugin_abi::{self as abi, NcclResult};

use crate::error::{Error, Fault, Result};
use crate::{logger, telemetry};

/// Turns an error into a log line and a result code, and lets no panic cross into the host.
#[inline(always)]
fn guard(call: impl FnOnce() -> Result<()>) -> NcclResult {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => abi::SUCCESS,
        Ok(Err(error)) => report_failure(error),
        Err(panic) => report_panic(panic),
    }
}

/// Like [`guard`] for calls after whose error NCCL may go on, which is then not the rank's failure.
fn guard_attempt(call: impl FnOnce() -> Result<()>) -> NcclResult {
    let outcome = catch_unwind(AssertUnwindSafe(call));
    outcome.map_or_else(report_panic, |it| it.map_or_else(report, |()| abi::SUCCESS))
}

/// Like [`guard_attempt`] for calls that may block. Every logged line is printed before the call
/// returns.
fn guard_and_flush(call: impl FnOnce() -> Result<()>) -> NcclResult {
    let outcome = logger::on_this_thread(|| catch_unwind(AssertUnwindSafe(call)));
    outcome.map_or_else(report_panic, |outcome| guard_attempt(|| outcome))
}

/// Like [`guard_and_flush`] for `init` and `finalize`, which may stop the engine and must then
/// leave no thread behind.
fn guard_and_join(call: impl FnOnce() -> Result<()>) -> NcclResult {
    let code = guard_and_flush(call);
    logger::flush_and_join();
    code
}

#[cold]
#[inline(never)]
fn report_panic(_: Box<dyn Any + Send>) -> NcclResult {
    let message = "a call panicked; please report this, with the message on stderr";
    logger::on_this_thread(|| log::warn!("{message}"));
    abi::INTERNAL_ERROR
}

#[cold]
#[inline(never)]
fn report_failure(error: Error) -> NcclResult {
    let code = report(error.clone());
    if error.fault() != Fault::Argument {
        telemetry::note_error(&error);
        logger::flush();
    }
    code
}

#[cold]
#[inline(never)]
fn report(error: Error) -> NcclResult {
    logger::on_this_thread(|| log::warn!("{error}"));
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
