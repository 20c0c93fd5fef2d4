//! Waits, writes and copies on one of the application's streams.

use std::ffi::c_void;

use super::{AppContext, ContextGuard, Handle};
use crate::error::{Error, Result};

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
    /// The word is [pinned](super::Pin) until the stream has come that far.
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
