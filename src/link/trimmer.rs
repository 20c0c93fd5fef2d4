//! Gives the kernel back the pages of the protocol's empty buffers.

use crate::protocol::PageTrimmer;
use crate::sys::resident;

pub struct Madvise;

impl PageTrimmer for Madvise {
    fn release(bytes: &mut [u8]) {
        resident::release(bytes);
    }

    fn release_spare<T>(items: &mut Vec<T>) {
        resident::release_spare(items);
    }
}
