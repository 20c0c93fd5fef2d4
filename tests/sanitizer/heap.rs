//! The size of this process's heap, from whichever allocator it has.

/// For `GLIBC_TUNABLES`. Freed blocks in a thread's cache count as used, and it fills as slowly as
/// a leak grows.
pub const NO_THREAD_CACHES: &str = "glibc.malloc.tcache_count=0";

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
