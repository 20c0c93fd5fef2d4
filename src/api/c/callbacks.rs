//! A bootstrap of the application's own.

use std::ffi::c_void;

use super::arguments::{array, input, produce};
use super::bootstrap::{BootstrapState, braid_bootstrap_t};
use super::result::{
    BRAID_ERROR_OUT_OF_BOUNDS, BRAID_OK, Failure, Outcome, braid_result_t, kind_of,
};
use crate::api::allocation::{self, zeroes};
use crate::api::bootstrap::all_gather_by_messages;
use crate::api::{Bootstrap, Error, Result, check_job};

/// The size of the buffer that a receive tries before it knows the message's length.
const FIRST_CAPACITY: usize = 4096;
const MAX_STRUCT_BYTES: usize = 4096;

/// An application's own bootstrap, such as MPI or a key-value store. Zero the struct, then set
/// `struct_size` and either `all_gather`, or `send` and `recv`, or all three.
///
/// A callback runs on the thread whose call needs it, and may call Braid. A callback must return
/// normally, with no exception and no longjmp. It returns BRAID_OK or an error code, which becomes
/// the result of that call. An invalid handle, an internal error or an unknown code becomes
/// BRAID_ERROR_SYSTEM.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_bootstrap_callbacks_t {
    /// Set this to sizeof(braid_bootstrap_callbacks_t), because later releases may add fields.
    struct_size: usize,
    /// The first argument of each callback.
    context: *mut c_void,
    /// Works like braid_bootstrap_send, and also takes the reserved tags.
    send: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            peer: u32,
            tag: u32,
            data: *const c_void,
            size: usize,
        ) -> braid_result_t,
    >,
    /// Works like braid_bootstrap_recv, including for a message that does not fit.
    recv: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            peer: u32,
            tag: u32,
            buffer: *mut c_void,
            capacity: usize,
            size: *mut usize,
        ) -> braid_result_t,
    >,
    /// Works like braid_bootstrap_all_gather. `size` is above 0, and `data` lies outside `all`.
    /// This callback alone is enough for everything but messages and barriers among some ranks.
    all_gather: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            data: *const c_void,
            size: usize,
            all: *mut c_void,
        ) -> braid_result_t,
    >,
    /// This callback is optional. It runs last, once the bootstrap is destroyed and no call uses
    /// it.
    release: Option<unsafe extern "C" fn(context: *mut c_void)>,
}

struct Application {
    callbacks: braid_bootstrap_callbacks_t,
    rank: u32,
    size: u32,
}

// SAFETY: the header says that a callback runs on whichever thread calls Braid.
unsafe impl Send for Application {}
// SAFETY: Braid never changes the struct, and calls it concurrently only if the application does
// so.
unsafe impl Sync for Application {}

/// Makes a bootstrap from a copy of the callbacks, and calls none of them yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_bootstrap_create(
    callbacks: *const braid_bootstrap_callbacks_t,
    rank: u32,
    size: u32,
    bootstrap: *mut braid_bootstrap_t,
) -> braid_result_t {
    let create = || {
        check_job(rank, size)?;
        // SAFETY: `callbacks` is NULL, or readable for its `struct_size` bytes.
        let callbacks = unsafe { copy(callbacks) }?;
        let (sends, receives) = (callbacks.send.is_some(), callbacks.recv.is_some());
        if sends != receives || !sends && callbacks.all_gather.is_none() {
            return Err(Failure::argument(
                "callbacks are missing; set `all_gather`, or `send` and `recv`, or all three",
            ));
        }
        let application = Application {
            callbacks,
            rank,
            size,
        };
        Ok(BootstrapState::open(application, None))
    };
    // SAFETY: `bootstrap` is NULL or writable.
    unsafe { produce(bootstrap, "bootstrap", create) }
}

/// Accepts the struct of a later header too, if the fields that this release lacks are zero.
unsafe fn copy(
    pointer: *const braid_bootstrap_callbacks_t,
) -> Outcome<braid_bootstrap_callbacks_t> {
    let known = size_of::<braid_bootstrap_callbacks_t>();
    // SAFETY: `pointer` is NULL or readable, and every version of the struct starts with its size.
    let given = unsafe { input(pointer.cast::<usize>(), "callbacks") }?;
    if !(known..=MAX_STRUCT_BYTES).contains(&given) {
        return Err(Failure::argument(format!(
            "`struct_size` is {given}; set it to sizeof(braid_bootstrap_callbacks_t)"
        )));
    }
    // SAFETY: the struct is readable for the `struct_size` bytes that it declares.
    let bytes = unsafe { array(pointer.cast::<u8>(), given, "callbacks") }?;
    if bytes[known..].iter().any(|&byte| byte != 0) {
        return Err(Failure::argument(
            "the callbacks use fields of a later release; load that release's library",
        ));
    }
    // SAFETY: the application's struct is at least as long as this release's.
    unsafe { input(pointer, "callbacks") }
}

impl Application {
    /// All ranks pass the same number of bytes.
    fn gather_equal(&self, data: &[u8]) -> Result<Vec<u8>> {
        let all_gather = (self.callbacks.all_gather).ok_or_else(|| missing("all_gather"))?;
        let mut all = zeroes(data.len().saturating_mul(self.size as usize))?;
        let (context, start) = (self.callbacks.context, all.as_mut_ptr().cast());
        // SAFETY: the buffers are as long as the callback is told.
        let code = unsafe { all_gather(context, data.as_ptr().cast(), data.len(), start) };
        check("all_gather", code).map(|()| all)
    }
}

impl Bootstrap for Application {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn send(&self, peer: u32, tag: u32, bytes: &[u8]) -> Result<()> {
        let send = self.callbacks.send.ok_or_else(|| missing("send"))?;
        let (context, start) = (self.callbacks.context, bytes.as_ptr().cast());
        // SAFETY: the buffer is as long as the callback is told.
        let code = unsafe { send(context, peer, tag, start, bytes.len()) };
        check("send", code)
    }

    fn recv(&self, peer: u32, tag: u32) -> Result<Vec<u8>> {
        let recv = self.callbacks.recv.ok_or_else(|| missing("recv"))?;
        let (context, mut capacity) = (self.callbacks.context, FIRST_CAPACITY);
        loop {
            let (mut buffer, mut size) = (zeroes(capacity)?, 0);
            let start = buffer.as_mut_ptr().cast();
            // SAFETY: the buffer is as long as the callback is told.
            match unsafe { recv(context, peer, tag, start, capacity, &mut size) } {
                BRAID_ERROR_OUT_OF_BOUNDS if size > capacity => capacity = size,
                BRAID_OK if size > capacity => {
                    return Err(Error::usage(format!(
                        "the bootstrap's `recv` callback claims to have put {size} bytes in \
                         {capacity}; it must keep such a message, and return \
                         BRAID_ERROR_OUT_OF_BOUNDS"
                    )));
                }
                code => {
                    buffer.truncate(size);
                    return check("recv", code).map(|()| buffer);
                }
            }
        }
    }

    /// The lengths go first, so that ranks which disagree cannot make the callback overrun.
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        if self.callbacks.all_gather.is_none() {
            return all_gather_by_messages(self, bytes);
        }
        let lengths = self.gather_equal(&(bytes.len() as u64).to_le_bytes())?;
        let lengths = lengths.as_chunks().0.iter();
        let lengths = lengths.map(|&word| u64::from_le_bytes(word) as usize);
        let mut padded = zeroes(lengths.clone().fold(bytes.len().max(1), usize::max))?;
        padded[..bytes.len()].copy_from_slice(bytes);
        let all = self.gather_equal(&padded)?;
        let parts = all.chunks(padded.len()).zip(lengths);
        parts
            .map(|(part, len)| allocation::copy_of(&part[..len]))
            .collect()
    }

    fn barrier(&self) -> Result<()> {
        match self.callbacks.all_gather {
            Some(_) => self.gather_equal(&[0]).map(drop),
            None => self.barrier_among(&Vec::from_iter(0..self.size)),
        }
    }
}

impl Drop for Application {
    fn drop(&mut self) {
        if let Some(release) = self.callbacks.release {
            // SAFETY: the context is still valid, no other callback is running, and none will run
            // again.
            unsafe { release(self.callbacks.context) };
        }
    }
}

fn check(callback: &str, code: braid_result_t) -> Result<()> {
    if code == BRAID_OK {
        return Ok(());
    }
    let message = format!("the bootstrap's `{callback}` callback returned {code}");
    Err(Error::new(kind_of(code), message))
}

fn missing(callback: &str) -> Error {
    Error::usage(format!(
        "this call needs the bootstrap's `{callback}` callback; set it"
    ))
}
