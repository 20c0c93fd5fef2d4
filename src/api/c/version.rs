//! Which library a program has got.

use std::ffi::c_char;

/// The version of this header. It grows with each release that adds something.
pub const BRAID_API_VERSION: u32 = 2;

/// The loaded library's BRAID_API_VERSION. It has all of this header if that is no lower.
#[unsafe(no_mangle)]
pub extern "C" fn braid_api_version() -> u32 {
    BRAID_API_VERSION
}

/// The loaded library's release, such as "0.1.0". The text lasts for ever.
#[unsafe(no_mangle)]
pub extern "C" fn braid_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
