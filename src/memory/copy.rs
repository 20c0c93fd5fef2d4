//! Copies between our memory and the host's buffers. The library lets other threads use those
//! buffers meanwhile, so no copy here is one that the compiler may assume to be free of races.

use std::sync::atomic::Ordering;

use super::Region;
use crate::error::{Error, Result};
use crate::protocol::Buffer;
use crate::sync::AtomicU64;
use crate::sys::shared::copy_shared;
use crate::sys::staging::{BOUNCE_BYTES, Stager};

/// The shortest LL128 line, RCCL's.
const SHORT_LINE_BYTES: u64 = 64;
/// The longest LL128 line, NCCL's.
const LINE_BYTES: usize = 128;

/// Copies out of the host's memory.
///
/// # Safety
/// `bytes.len()` bytes at `address` are host memory that the caller may read.
pub unsafe fn copy_out(address: u64, bytes: &mut [u8]) {
    if !bytes.is_empty() {
        // SAFETY: the caller may read the source, and the slice is borrowed apart from it.
        unsafe { copy_shared(address as *const u8, bytes.as_mut_ptr(), bytes.len()) };
    }
}

/// Copies into the host's memory. If the buffer is `polled`, each flag lands after its data, which
/// `memcpy` does not promise. An LL flag shares its word with its data, and an LL128 flag is the
/// last word of its line.
///
/// # Safety
/// `bytes.len()` bytes at `address` are host memory that the caller may write.
pub unsafe fn copy_in(address: u64, bytes: &[u8], polled: bool) {
    // A GPU polls only aligned words.
    if !polled || !address.is_multiple_of(8) {
        // SAFETY: `bytes.len()` bytes at `address` are writable.
        return unsafe { store_unordered(address, bytes) };
    }
    let head_len = (address.next_multiple_of(LINE_BYTES as u64) - address) as usize;
    let (head, rest) = bytes.split_at(head_len.min(bytes.len()));
    let (lines, tail) = rest.as_chunks::<LINE_BYTES>();
    let line_address = |index| address + (head.len() + index * LINE_BYTES) as u64;
    // SAFETY: the three parts tile the writable range, and each is empty or 8-byte aligned.
    unsafe {
        store_in_order(address, head);
        // The GPU polls the first lines that it lacks. Following a copy from the front, it would
        // steal each cache line during the write, which makes the copy several times slower.
        for (index, line) in lines.iter().enumerate().rev() {
            store_in_order(line_address(index), line);
        }
        store_in_order(line_address(lines.len()), tail);
    }
}

/// # Safety
/// As for [`copy_in`], and `address` is a multiple of 8 unless `bytes` is empty.
#[inline(always)]
unsafe fn store_in_order(mut address: u64, bytes: &[u8]) {
    let (words, rest) = bytes.as_chunks::<8>();
    for word in words {
        // SAFETY: the word is aligned and inside the buffer.
        let target = unsafe { AtomicU64::from_ptr(address as *mut u64) };
        address += 8;
        // On x86 every store is a release store, so the check would only cost time.
        if cfg!(target_arch = "x86_64") || address.is_multiple_of(SHORT_LINE_BYTES) {
            target.store(u64::from_ne_bytes(*word), Ordering::Release);
        } else {
            target.store(u64::from_ne_bytes(*word), Ordering::Relaxed);
        }
    }
    // SAFETY: `rest` covers the last bytes of the writable range.
    unsafe { store_unordered(address, rest) };
}

/// # Safety
/// As for [`copy_in`].
#[inline(always)]
unsafe fn store_unordered(address: u64, bytes: &[u8]) {
    if !bytes.is_empty() {
        // SAFETY: the caller may write the destination, and the slice is borrowed apart from it.
        unsafe { copy_shared(bytes.as_ptr(), address as *mut u8, bytes.len()) };
    }
}

/// Copies into a host or GPU buffer, from `offset` on. A copy to a GPU blocks.
///
/// # Safety
/// The caller may write those bytes of the buffer, whose request is in flight.
pub unsafe fn write_buffer(buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
    let address = buffer.address + offset as u64;
    // SAFETY: the bytes are writable, and the request in flight keeps the region alive.
    unsafe {
        if !buffer.on_gpu {
            copy_in(address, bytes, buffer.polled);
        } else if !bytes.is_empty() {
            stager_of(buffer)?.copy_in(address, bytes, buffer.polled)?;
        }
    }
    Ok(())
}

/// The most bytes that [`scatter_to_gpu`] takes.
pub const MAX_SCATTER_BYTES: usize = BOUNCE_BYTES;

/// Fills unpolled GPU buffers, whole and in order, from `bytes`. The call blocks.
///
/// # Safety
/// The caller may write the buffers, whose requests are in flight.
pub unsafe fn scatter_to_gpu<'a>(
    buffers: impl Iterator<Item = &'a Buffer>,
    mut bytes: &[u8],
) -> Result<()> {
    let mut buffers = buffers.peekable();
    while let Some(&first) = buffers.peek() {
        // SAFETY: the buffers are writable, and their requests keep their regions alive.
        unsafe {
            let stager = stager_of(first)?;
            let has_this_stager =
                |it: &&Buffer| stager_of(it).is_ok_and(|it| std::ptr::eq(it, stager));
            let targets = std::iter::from_fn(|| buffers.next_if(has_this_stager));
            let copied = stager.scatter(targets.map(|it| (it.address, it.len as usize)), bytes)?;
            bytes = &bytes[copied..];
        }
    }
    Ok(())
}

/// Copies out of a GPU buffer, from `offset` on. The call blocks.
///
/// # Safety
/// The caller may read those bytes of the buffer, whose request is in flight.
pub unsafe fn read_gpu_buffer(buffer: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
    // SAFETY: the bytes are readable, and the request in flight keeps the region alive.
    unsafe { stager_of(buffer)?.copy_out(buffer.address + offset as u64, bytes) }
}

/// # Safety
/// The buffer's request is in flight.
unsafe fn stager_of(buffer: &Buffer) -> Result<&Stager> {
    // SAFETY: the request in flight keeps the region alive.
    let stager = unsafe { Region::of(buffer) }.and_then(Region::stager);
    let missing = || Error::local("GPU memory reached TCP unprepared; please report this");
    stager.map(|stager| &**stager).ok_or_else(missing)
}

#[cfg(all(test, loom))]
mod loom_tests {
    use std::sync::Arc;
    use std::sync::atomic::Ordering::{Acquire, Relaxed};

    use super::*;
    use crate::sync::model;

    #[derive(Default)]
    #[repr(align(64))]
    struct Line([AtomicU64; 8]);

    #[test]
    fn a_flag_is_never_seen_before_its_line() {
        let poll_during_copy = || {
            let line = Arc::<Line>::default();
            let address = line.0.as_ptr() as u64;
            // SAFETY: the line has 64 bytes, and outlives the thread.
            let worker = model::spawn(move || unsafe { copy_in(address, &[1; 64], true) });
            let [data @ .., flag] = &line.0;
            if flag.load(Acquire) != 0 {
                assert!(data.iter().all(|word| word.load(Relaxed) != 0));
            }
            worker.join().unwrap();
        };
        model::check(&[poll_during_copy], &[]);
    }
}

#[cfg(test)]
mod tests {
    use super::copy_in;

    #[test]
    fn a_polled_copy_fills_its_bytes_and_no_others_at_any_alignment() {
        let bytes: Vec<u8> = (0..400).map(|index| (index % 255) as u8 + 1).collect();
        for offset in 0..=128 {
            for len in 0..=bytes.len() {
                let (mut buffer, mut expected) = ([0u8; 600], [0u8; 600]);
                expected[offset..][..len].copy_from_slice(&bytes[..len]);
                let address = buffer.as_mut_ptr() as u64 + offset as u64;
                // SAFETY: the bytes fit into the buffer from that offset on.
                unsafe { copy_in(address, &bytes[..len], true) };
                assert_eq!(buffer, expected, "{len} bytes at {offset}");
            }
        }
    }
}
