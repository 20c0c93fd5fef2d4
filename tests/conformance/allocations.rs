//! Counts a thread's calls of the C allocator, by standing in front of it for the whole process.

use std::cell::Cell;
use std::ffi::c_void;

thread_local! {
    static COUNT: Cell<usize> = const { Cell::new(0) };
}

pub fn during(action: impl FnOnce()) -> usize {
    let before = COUNT.get();
    action();
    COUNT.get() - before
}

/// The sanitizer has the allocator's names for itself, and calls this.
#[cfg(sanitized)]
#[unsafe(no_mangle)]
extern "C" fn __sanitizer_malloc_hook(_block: *const c_void, _size: usize) {
    COUNT.set(COUNT.get() + 1);
}

#[cfg(not(sanitized))]
macro_rules! count {
    ($($name:ident = $real:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> *mut c_void {
            unsafe extern "C" {
                fn $real($($argument: $type),*) -> *mut c_void;
            }
            COUNT.set(COUNT.get() + 1);
            // SAFETY: it is glibc's own name for the function that the caller means.
            unsafe { $real($($argument),*) }
        }
    )*};
}

#[cfg(not(sanitized))]
count! {
    malloc = __libc_malloc(size: usize);
    calloc = __libc_calloc(count: usize, size: usize);
    realloc = __libc_realloc(block: *mut c_void, size: usize);
}
