//! Gives pages back to the kernel, while their addresses stay ours.

use super::pages::page_size;

/// Some of the bytes become zeros.
pub fn release(bytes: &mut [u8]) {
    // SAFETY: the bytes are ours alone, and any value is valid in them.
    unsafe { advise(bytes.as_mut_ptr(), bytes.len(), libc::MADV_DONTNEED) };
}

/// The room beyond the items.
pub fn release_spare<T>(items: &mut Vec<T>) {
    let spare = items.spare_capacity_mut();
    let (start, len) = (spare.as_mut_ptr().cast(), size_of_val(spare));
    // SAFETY: the room is ours alone, and holds no value.
    unsafe { advise(start, len, libc::MADV_DONTNEED) };
}

/// For shared memory, in every process that maps it.
///
/// # Safety
/// The range is mapped, and may be written.
pub unsafe fn release_shared(start: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { advise(start, len, libc::MADV_REMOVE) };
}

/// Only the whole pages in the range. Locked ones stay, and so do all where the call is refused.
///
/// # Safety
/// The range is mapped, and may be written.
unsafe fn advise(start: *mut u8, len: usize, advice: libc::c_int) {
    let page = page_size() as usize;
    let lead = start.align_offset(page);
    let whole = len.saturating_sub(lead) / page * page;
    if whole > 0 {
        // SAFETY: the caller's promise.
        unsafe { libc::madvise(start.add(lead).cast(), whole, advice) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_outside_the_bytes_is_lost() {
        let page = page_size() as usize;
        for start in [0, 1, page - 1] {
            let mut bytes = vec![1; 5 * page];
            let released = start..start + 3 * page;
            release(&mut bytes[released.clone()]);
            assert!(bytes.contains(&0));
            bytes.drain(released);
            assert!(!bytes.contains(&0));
        }
    }
}
