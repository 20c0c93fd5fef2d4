//! Counts a thread's calls of the C allocator, in a program that has used [`count_allocations`].
//!
//! [`count_allocations`]: crate::count_allocations

use std::cell::Cell;

thread_local! {
    #[doc(hidden)]
    pub static COUNT: Cell<usize> = const { Cell::new(0) };
}

pub fn during(action: impl FnOnce()) -> usize {
    let start = COUNT.get();
    drop(std::hint::black_box(Box::new(0)));
    let before = COUNT.get();
    assert!(before > start, "this program does not count allocations");
    action();
    COUNT.get() - before
}

/// Puts a counter in front of the allocator of the whole process. This is a macro so that the
/// benchmarks keep the plain allocator.
#[macro_export]
macro_rules! count_allocations {
    () => {
        $crate::count_allocations! {
            malloc = __libc_malloc(size: usize);
            calloc = __libc_calloc(count: usize, size: usize);
            realloc = __libc_realloc(block: *mut std::ffi::c_void, size: usize);
        }

        /// The sanitizer keeps the allocator's names for itself, and calls this.
        #[cfg(sanitized)]
        #[unsafe(no_mangle)]
        extern "C" fn __sanitizer_malloc_hook(_block: *const u8, _size: usize) {
            $crate::allocations::COUNT.set($crate::allocations::COUNT.get() + 1);
        }
    };
    ($($name:ident = $real:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[cfg(not(sanitized))]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> *mut std::ffi::c_void {
            unsafe extern "C" {
                fn $real($($argument: $type),*) -> *mut std::ffi::c_void;
            }
            $crate::allocations::COUNT.set($crate::allocations::COUNT.get() + 1);
            // SAFETY: this is glibc's own name for the function that the caller means.
            unsafe { $real($($argument),*) }
        }
    )*};
}
