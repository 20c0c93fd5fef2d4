//! Memory that two processes share through a descriptor, and reads of another process's memory.

use std::ffi::{CStr, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::{self, NonNull};

use super::check;
use super::fork::CloseOnFork;

/// A mapping of a memfd. The memory has no name, so it is freed once both processes unmap it.
pub struct SharedMemory {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread.
unsafe impl Send for SharedMemory {}
// SAFETY: `&self` gives only a raw pointer, whose users synchronise their accesses.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Creates zeroed memory, and also returns the descriptor to send to the peer.
    pub fn create(len: usize) -> io::Result<(Self, CloseOnFork<OwnedFd>)> {
        let fd = CloseOnFork::open(|| {
            let file = new_memory_file(c"braid")?;
            file.set_len(len as u64)?;
            io::Result::Ok(OwnedFd::from(file))
        })?;
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
        // SAFETY: the call takes no pointer.
        check(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_ADD_SEALS, seals) })?;
        Ok((Self::map(&fd, len)?, fd))
    }

    /// Maps a peer's memory, but only if it is sealed at `len`. Shrinking it would cause SIGBUS
    /// here.
    pub fn map(fd: &OwnedFd, len: usize) -> io::Result<Self> {
        let fd = fd.as_raw_fd();
        // SAFETY: all zeros is a valid `stat` and `statfs`, and a new mapping overlaps nothing.
        unsafe {
            let (mut file, mut system): (libc::stat, libc::statfs) = std::mem::zeroed();
            let seals = check(libc::fcntl(fd, libc::F_GET_SEALS))?;
            check(libc::fstat(fd, &mut file))?;
            check(libc::fstatfs(fd, &mut system))?;
            // A hole punched in huge pages may be impossible to fill again.
            let is_plain = system.f_type == libc::TMPFS_MAGIC;
            if seals & libc::F_SEAL_SHRINK == 0 || file.st_size != len as i64 || !is_plain {
                return Err(io::Error::other("it is not sealed at the agreed size"));
            }
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let start = libc::mmap(ptr::null_mut(), len, access, libc::MAP_SHARED, fd, 0);
            let start = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
            let start: NonNull<u8> = start.ok_or_else(io::Error::last_os_error)?;
            libc::madvise(start.as_ptr().cast(), len, libc::MADV_DONTFORK);
            Ok(Self { start, len })
        }
    }

    /// The page-aligned start. The peer may write any byte at any time.
    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and this is its last use.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

pub fn memory_file(name: &CStr) -> io::Result<CloseOnFork<File>> {
    CloseOnFork::open(|| new_memory_file(name))
}

fn new_memory_file(name: &CStr) -> io::Result<File> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the call returns a new descriptor or -1.
    Ok(unsafe { File::from_raw_fd(check(libc::memfd_create(name.as_ptr(), flags))?) })
}

/// Returns the read end of a non-blocking pipe, whose writers open it through `/proc`.
pub fn pipe_reader() -> io::Result<CloseOnFork<File>> {
    CloseOnFork::open(|| {
        let (mut ends, flags) = ([0; 2], libc::O_CLOEXEC | libc::O_NONBLOCK);
        // SAFETY: the call writes two new descriptors, or fails.
        let [reading, _] = unsafe {
            check(libc::pipe2(ends.as_mut_ptr(), flags))?;
            ends.map(|end| File::from_raw_fd(end))
        };
        Ok(reading)
    })
}

/// Copies each part of `remote` in the process `pid` to the matching part of `local`. A short read
/// is an error.
///
/// # Safety
/// The caller may write every part of `local`.
pub unsafe fn read_process<const N: usize>(
    pid: i32,
    local: [libc::iovec; N],
    remote: [libc::iovec; N],
) -> io::Result<()> {
    // SAFETY: every part of `local` is writable, and the kernel checks the remote addresses.
    let count = check(unsafe {
        libc::process_vm_readv(pid, local.as_ptr(), N as _, remote.as_ptr(), N as _, 0)
    })?;
    if count as usize != local.iter().map(|part| part.iov_len).sum::<usize>() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(())
}

/// Copies bytes that another thread may be reading or writing meanwhile. Such bytes may be torn.
///
/// The compiler may assume that nothing races with a [`ptr::copy_nonoverlapping`], or with a call
/// that it knows to be `memcpy`. It can assume nothing of this call, whose machine code does only
/// what a series of relaxed atomic loads and stores could do.
///
/// # Safety
/// `len` bytes are readable at `from` and writable at `to`, and the two ranges do not overlap.
#[inline(always)]
pub unsafe fn copy_shared(from: *const u8, to: *mut u8, len: usize) {
    type Memcpy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    static MEMCPY: Memcpy = libc::memcpy;
    // SAFETY: the static is never written, and the two ranges are valid and do not overlap.
    unsafe { ptr::read_volatile(&raw const MEMCPY)(to.cast(), from.cast(), len) };
}

/// Like [`copy_shared`], but bypasses the cache for whole lines where the processor can. The copy
/// is ordered before later stores.
///
/// # Safety
/// As for [`copy_shared`].
pub unsafe fn copy_non_temporal(from: *const u8, to: *mut u8, len: usize) {
    const LINE: usize = 64;
    let start = to.align_offset(LINE).min(len);
    let end = start + (len - start) / LINE * LINE;
    // SAFETY: the three ranges make up the caller's `len` bytes, and the second is aligned.
    unsafe {
        copy_shared(from, to, start);
        #[cfg(target_arch = "x86_64")]
        {
            for line in (start..end).step_by(LINE) {
                // The intrinsic for these loads is a plain read, which must not race with a write.
                std::arch::asm!(
                    ".irp offset, 0, 16, 32, 48",
                    "movdqu {part}, [{from} + \\offset]",
                    "movntdq [{to} + \\offset], {part}",
                    ".endr",
                    from = in(reg) from.add(line),
                    to = in(reg) to.add(line),
                    part = out(xmm_reg) _,
                    options(nostack, preserves_flags),
                );
            }
            std::arch::x86_64::_mm_sfence();
        }
        #[cfg(not(target_arch = "x86_64"))]
        copy_shared(from.add(start), to.add(start), end - start);
        copy_shared(from.add(end), to.add(end), len - end);
    }
}
