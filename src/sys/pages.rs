//! Private anonymous mappings, for memory that is registered with an adapter or released when idle.
//!
//! Fork protection hides a registered page from children, so no such page may be shared with the
//! heap.

use std::io;
use std::ops::{Deref, DerefMut, Range};

use crate::sync::AtomicU64;

pub struct Pages {
    address: usize,
    len: usize,
}

/// A byte buffer whose pages can all be released. A heap block would keep the pages at its ends.
pub struct PagedBytes(Pages);

impl Pages {
    pub fn zeroed(len: usize) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping overlaps nothing.
        match unsafe { libc::mmap(std::ptr::null_mut(), len, access, kind, -1, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            address => Ok(Self {
                address: address as usize,
                len,
            }),
        }
    }

    pub fn address(&self) -> u64 {
        self.address as u64
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, initialised, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.address as *const AtomicU64, self.len / 8) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it is left.
        unsafe { libc::munmap(self.address as *mut _, self.len) };
    }
}

impl PagedBytes {
    /// Maps `len` bytes, rounded up to whole pages.
    pub fn zeroed(len: usize) -> io::Result<Self> {
        Pages::zeroed(len.next_multiple_of(page_size() as usize)).map(Self)
    }
}

impl Deref for PagedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is initialised, lives as long as `self`, and has no other view.
        unsafe { std::slice::from_raw_parts(self.0.address as *const u8, self.0.len) }
    }
}

impl DerefMut for PagedBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is initialised and lives as long as `self`, which is borrowed
        // exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.0.address as *mut u8, self.0.len) }
    }
}

pub fn page_size() -> u64 {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// The whole pages that hold a range.
pub fn whole_pages(range: &Range<u64>) -> Range<u64> {
    let page = page_size();
    range.start / page * page..range.end.next_multiple_of(page)
}
