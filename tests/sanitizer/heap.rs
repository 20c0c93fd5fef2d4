//! The size of this process's heap, from whichever allocator it has.

/// Bytes that `malloc` has handed out and not got back.
#[cfg(not(sanitized))]
pub fn heap_bytes() -> usize {
    // SAFETY: it takes nothing and only reads.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

#[cfg(sanitized)]
unsafe extern "C" {
    #[link_name = "__sanitizer_get_current_allocated_bytes"]
    pub safe fn heap_bytes() -> usize;
}
