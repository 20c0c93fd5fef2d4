//! Result codes, their texts, and the guard around every call.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::api::{Error, ErrorKind};

/// BRAID_OK or a BRAID_ERROR_ code. Later releases may add codes.
pub type braid_result_t = i32;

/// The call succeeded.
pub const BRAID_OK: braid_result_t = 0;
/// The bytes lie outside the local or the remote memory, or do not fit the caller's buffer.
pub const BRAID_ERROR_OUT_OF_BOUNDS: braid_result_t = 1;
/// The owner did not register its memory for this kind of access.
pub const BRAID_ERROR_PERMISSION_DENIED: braid_result_t = 2;
/// This rank's own memory was given as a peer's.
pub const BRAID_ERROR_LOCAL_AS_REMOTE: braid_result_t = 3;
/// The remote memory belongs to another rank than the connection's peer.
pub const BRAID_ERROR_WRONG_OWNER: braid_result_t = 4;
/// The owner has deregistered the memory.
pub const BRAID_ERROR_STALE_DESCRIPTOR: braid_result_t = 5;
/// A wait ran out of time. The awaited work goes on, and may be waited for again.
pub const BRAID_ERROR_TIMEOUT: braid_result_t = 6;
/// An atomic add or a signal was skipped, because an operation before it had failed.
pub const BRAID_ERROR_CANCELLED: braid_result_t = 7;
/// One argument is invalid, such as a NULL pointer, an unknown constant or a rank that does not
/// exist.
pub const BRAID_ERROR_INVALID_ARGUMENT: braid_result_t = 8;
/// The settings are wrong, or calls do not fit together.
pub const BRAID_ERROR_INVALID_USAGE: braid_result_t = 9;
/// The peer has failed, or the network on the way to it has.
pub const BRAID_ERROR_REMOTE: braid_result_t = 10;
/// A system call, an adapter or a limit of this machine caused the failure.
pub const BRAID_ERROR_SYSTEM: braid_result_t = 11;
/// A handle is null, destroyed, made up, of another type or of another process.
pub const BRAID_ERROR_INVALID_HANDLE: braid_result_t = 12;
/// Braid has a bug. Please report it.
pub const BRAID_ERROR_INTERNAL: braid_result_t = 13;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

pub(super) type Outcome<T> = Result<T, Failure>;

/// An [`Error`], or a failure that only the C API can have.
#[derive(Clone, Debug)]
pub(super) struct Failure {
    code: braid_result_t,
    message: String,
}

/// Returns the name of a code's constant, or "unknown". The text is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn braid_result_name(result: braid_result_t) -> *const c_char {
    let name = match result {
        BRAID_OK => c"BRAID_OK",
        BRAID_ERROR_OUT_OF_BOUNDS => c"BRAID_ERROR_OUT_OF_BOUNDS",
        BRAID_ERROR_PERMISSION_DENIED => c"BRAID_ERROR_PERMISSION_DENIED",
        BRAID_ERROR_LOCAL_AS_REMOTE => c"BRAID_ERROR_LOCAL_AS_REMOTE",
        BRAID_ERROR_WRONG_OWNER => c"BRAID_ERROR_WRONG_OWNER",
        BRAID_ERROR_STALE_DESCRIPTOR => c"BRAID_ERROR_STALE_DESCRIPTOR",
        BRAID_ERROR_TIMEOUT => c"BRAID_ERROR_TIMEOUT",
        BRAID_ERROR_CANCELLED => c"BRAID_ERROR_CANCELLED",
        BRAID_ERROR_INVALID_ARGUMENT => c"BRAID_ERROR_INVALID_ARGUMENT",
        BRAID_ERROR_INVALID_USAGE => c"BRAID_ERROR_INVALID_USAGE",
        BRAID_ERROR_REMOTE => c"BRAID_ERROR_REMOTE",
        BRAID_ERROR_SYSTEM => c"BRAID_ERROR_SYSTEM",
        BRAID_ERROR_INVALID_HANDLE => c"BRAID_ERROR_INVALID_HANDLE",
        BRAID_ERROR_INTERNAL => c"BRAID_ERROR_INTERNAL",
        _ => c"unknown",
    };
    name.as_ptr()
}

/// Returns why the latest failed call of this thread failed, with the fix where one is known, or ""
/// if no call has failed. The text is valid until the thread fails again or exits. Its wording may
/// change.
#[unsafe(no_mangle)]
pub extern "C" fn braid_last_error() -> *const c_char {
    let text = LAST_ERROR.try_with(|text| text.borrow().as_ptr());
    text.unwrap_or(c"the text of an error is not kept while its thread exits".as_ptr())
}

/// Returns once the lines that Braid has logged so far have been printed. A background thread
/// otherwise prints them a moment later, so call this before _exit or abort.
#[unsafe(no_mangle)]
pub extern "C" fn braid_flush_log() {
    let _ = catch_unwind(crate::logger::flush);
}

/// Turns a failure into a code and this thread's text, and lets no panic cross into C.
pub(super) fn guard(call: impl FnOnce() -> Outcome<()>) -> braid_result_t {
    let panicked = |_| {
        let message = "Braid panicked; please report this, with the message on stderr";
        Err(Failure::new(BRAID_ERROR_INTERNAL, message))
    };
    match catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(panicked) {
        Ok(()) => BRAID_OK,
        Err(Failure { code, message }) => {
            // The program may well abort next, and a queued warning may hold the cause.
            crate::logger::flush();
            let text = CString::new(message.replace('\0', " ")).unwrap_or_default();
            let _ = LAST_ERROR.try_with(|last| last.replace(text));
            code
        }
    }
}

/// Returns the kind for a code from the application. A code that has no kind counts as `System`.
pub(super) fn kind_of(code: braid_result_t) -> ErrorKind {
    match code {
        BRAID_ERROR_OUT_OF_BOUNDS => ErrorKind::OutOfBounds,
        BRAID_ERROR_PERMISSION_DENIED => ErrorKind::PermissionDenied,
        BRAID_ERROR_LOCAL_AS_REMOTE => ErrorKind::LocalAsRemote,
        BRAID_ERROR_WRONG_OWNER => ErrorKind::WrongOwner,
        BRAID_ERROR_STALE_DESCRIPTOR => ErrorKind::StaleDescriptor,
        BRAID_ERROR_TIMEOUT => ErrorKind::Timeout,
        BRAID_ERROR_CANCELLED => ErrorKind::Cancelled,
        BRAID_ERROR_INVALID_ARGUMENT => ErrorKind::InvalidArgument,
        BRAID_ERROR_INVALID_USAGE => ErrorKind::InvalidUsage,
        BRAID_ERROR_REMOTE => ErrorKind::Remote,
        _ => ErrorKind::System,
    }
}

impl Failure {
    pub fn new(code: braid_result_t, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { code, message }
    }

    pub fn argument(message: impl Into<String>) -> Self {
        Self::new(BRAID_ERROR_INVALID_ARGUMENT, message)
    }

    pub fn context(self, context: impl std::fmt::Display) -> Self {
        Self::new(self.code, format!("{context}: {}", self.message))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::OutOfBounds => BRAID_ERROR_OUT_OF_BOUNDS,
            ErrorKind::PermissionDenied => BRAID_ERROR_PERMISSION_DENIED,
            ErrorKind::LocalAsRemote => BRAID_ERROR_LOCAL_AS_REMOTE,
            ErrorKind::WrongOwner => BRAID_ERROR_WRONG_OWNER,
            ErrorKind::StaleDescriptor => BRAID_ERROR_STALE_DESCRIPTOR,
            ErrorKind::Timeout => BRAID_ERROR_TIMEOUT,
            ErrorKind::Cancelled => BRAID_ERROR_CANCELLED,
            ErrorKind::InvalidArgument => BRAID_ERROR_INVALID_ARGUMENT,
            ErrorKind::InvalidUsage => BRAID_ERROR_INVALID_USAGE,
            ErrorKind::Remote => BRAID_ERROR_REMOTE,
            ErrorKind::System => BRAID_ERROR_SYSTEM,
        };
        Self::new(code, error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_an_internal_error() {
        assert_eq!(guard(|| panic!("on purpose")), BRAID_ERROR_INTERNAL);
        assert!(LAST_ERROR.with_borrow(|text| text.to_bytes().starts_with(b"Braid panicked")));
    }
}
