//! Returns pages to the kernel, while their addresses stay mapped.

use super::pages::page_size;

/// Releases the whole pages within `bytes`, which then read as zeros.
pub fn release(bytes: &mut [u8]) {
    // SAFETY: the bytes are ours alone, and any value is valid in them.
    unsafe { advise(bytes.as_mut_ptr(), bytes.len(), libc::MADV_DONTNEED) };
}

/// Releases the whole pages within the vector's spare capacity.
pub fn release_spare<T>(items: &mut Vec<T>) {
    let spare = items.spare_capacity_mut();
    let (start, len) = (spare.as_mut_ptr().cast(), size_of_val(spare));
    // SAFETY: the spare capacity is borrowed exclusively, and holds no value.
    unsafe { advise(start, len, libc::MADV_DONTNEED) };
}

/// Releases pages of shared memory, in every process that maps them.
///
/// # Safety
/// The range is mapped, and may be written.
pub unsafe fn release_shared(start: *mut u8, len: usize) {
    // SAFETY: the range is mapped and writable.
    unsafe { advise(start, len, libc::MADV_REMOVE) };
}

/// Advises on the whole pages in the range. A failure, as for locked pages, is ignored.
///
/// # Safety
/// The range is mapped, and may be written.
unsafe fn advise(start: *mut u8, len: usize, advice: libc::c_int) {
    let page = page_size() as usize;
    let lead = start.align_offset(page);
    let whole = len.saturating_sub(lead) / page * page;
    if whole > 0 {
        // SAFETY: these pages lie within the range, which is mapped and writable.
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
