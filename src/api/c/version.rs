//! The version of the library that a program has loaded.

use std::ffi::c_char;

/// The version of this header, which grows with each release that adds to the API.
pub const BRAID_API_VERSION: u32 = 2;

/// Returns the loaded library's BRAID_API_VERSION. If that is at least this header's, the library
/// has everything that the header declares.
#[unsafe(no_mangle)]
pub extern "C" fn braid_api_version() -> u32 {
    BRAID_API_VERSION
}

/// Returns the loaded library's release, such as "0.1.0". The text is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn braid_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
