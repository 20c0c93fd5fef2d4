//! Recognises the RCCL builds that number their log levels differently.

use std::ffi::{CStr, c_int, c_void};

/// RCCL added an ERROR level before the others without changing its version number. Such a build is
/// recognised by the text that it prints for that level, in the library that holds its logger.
pub fn is_renumbered(logger: usize) -> bool {
    const MARKER: &[u8] = b"[FATAL ERROR]";
    /// Strings come before the GPU code, which is too large to page in.
    const SEARCHED_BYTES: usize = 64 << 20;

    unsafe extern "C" fn visit(
        object: *mut libc::dl_phdr_info,
        _: usize,
        logger: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes an object that it keeps mapped during the call.
        unsafe {
            let object = &*object;
            let segments = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
            let mut readable = segments
                .iter()
                .filter(|segment| {
                    segment.p_type == libc::PT_LOAD && segment.p_flags & libc::PF_R != 0
                })
                .map(|segment| {
                    (
                        (object.dlpi_addr + segment.p_vaddr) as usize,
                        segment.p_memsz as usize,
                    )
                });
            if !readable
                .clone()
                .any(|(start, len)| (start..start + len).contains(&(logger as usize)))
            {
                return 0;
            }
            let path = CStr::from_ptr(object.dlpi_name).to_string_lossy();
            let is_rccl = path
                .rsplit('/')
                .next()
                .is_some_and(|name| name.contains("rccl"));
            let has_marker = |(start, len): (usize, usize)| {
                !libc::memmem(
                    start as _,
                    len.min(SEARCHED_BYTES),
                    MARKER.as_ptr().cast(),
                    MARKER.len(),
                )
                .is_null()
            };
            if is_rccl && readable.any(has_marker) {
                1
            } else {
                -1
            }
        }
    }
    // SAFETY: `visit` only compares its last argument.
    unsafe { libc::dl_iterate_phdr(Some(visit), logger as *mut c_void) == 1 }
}
