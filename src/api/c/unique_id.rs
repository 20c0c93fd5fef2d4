//! Unique ids, as bytes and as text.

use std::ffi::{CStr, c_char};

use super::arguments::{array_mut, input, null, produce};
use super::result::{BRAID_ERROR_OUT_OF_BOUNDS, Failure, Outcome, braid_result_t, guard};
use crate::api::UniqueId;

/// The size of an id.
pub const BRAID_UNIQUE_ID_BYTES: usize = 128;
/// The size of an id as text, with its NUL.
pub const BRAID_UNIQUE_ID_TEXT_BYTES: usize = 257;

/// Names the place where a job meets. One rank makes the id, and the application carries it to the
/// other ranks as these bytes or as text. Any process that has the id can join the job.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_unique_id_t {
    bytes: [u8; BRAID_UNIQUE_ID_BYTES],
}

/// Makes an id and listens for ranks. This process must then join as one of the ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_unique_id_create(id: *mut braid_unique_id_t) -> braid_result_t {
    // SAFETY: `id` is NULL or writable.
    unsafe { produce(id, "id", || Ok(UniqueId::new()?.into())) }
}

/// Writes the id in hexadecimal. `capacity` must be at least BRAID_UNIQUE_ID_TEXT_BYTES.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_unique_id_to_text(
    id: *const braid_unique_id_t,
    text: *mut c_char,
    capacity: usize,
) -> braid_result_t {
    guard(|| {
        // SAFETY: `id` is NULL or readable, and `text` is NULL or writable for `capacity` bytes.
        let (id, text) = unsafe { (parse(id)?, array_mut(text.cast(), capacity, "text")?) };
        let text = text.get_mut(..BRAID_UNIQUE_ID_TEXT_BYTES).ok_or_else(|| {
            let message =
                format!("an id does not fit {capacity} bytes; see BRAID_UNIQUE_ID_TEXT_BYTES");
            Failure::new(BRAID_ERROR_OUT_OF_BOUNDS, message)
        })?;
        text.copy_from_slice(format!("{id}\0").as_bytes());
        Ok(())
    })
}

/// Parses the text of an id. White space around the text is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_unique_id_from_text(
    text: *const c_char,
    id: *mut braid_unique_id_t,
) -> braid_result_t {
    // SAFETY: `id` is NULL or writable, and `text` is NULL or ends in a NUL.
    unsafe {
        produce(id, "id", || {
            if text.is_null() {
                return Err(null("text"));
            }
            let text = CStr::from_ptr(text).to_string_lossy();
            Ok(text.parse::<UniqueId>()?.into())
        })
    }
}

pub(super) unsafe fn parse(id: *const braid_unique_id_t) -> Outcome<UniqueId> {
    // SAFETY: `id` is NULL or readable.
    Ok(UniqueId::from_bytes(&unsafe { input(id, "id") }?.bytes)?)
}

impl From<UniqueId> for braid_unique_id_t {
    fn from(id: UniqueId) -> Self {
        let bytes = id.to_bytes();
        Self { bytes }
    }
}
