//! Memory that two processes share by a descriptor, and reading another process's own.

use std::ffi::CStr;
use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::{self, NonNull};

use super::check;
use super::fork::CloseOnFork;

/// It has no name, so nothing is left of it once both have unmapped it.
pub struct SharedMemory {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it hands out only a raw pointer.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Zeroed. Returns the descriptor for the peer too.
    pub fn create(len: usize) -> io::Result<(Self, CloseOnFork<OwnedFd>)> {
        let fd = CloseOnFork::open(|| {
            let file = new_memory_file(c"braid")?;
            file.set_len(len as u64)?;
            io::Result::Ok(OwnedFd::from(file))
        })?;
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
        // SAFETY: takes no pointer.
        check(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_ADD_SEALS, seals) })?;
        Ok((Self::map(&fd, len)?, fd))
    }

    /// Takes a peer's only if it can never be shorter than `len`, which would crash us.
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
            let start = NonNull::new(start).filter(|_| start != libc::MAP_FAILED);
            let start = start.ok_or_else(io::Error::last_os_error)?;
            libc::madvise(start.as_ptr(), len, libc::MADV_DONTFORK);
            Ok(Self {
                start: start.cast(),
                len,
            })
        }
    }

    /// Aligned to a page. The peer may write any of it at any time.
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

/// Of a pipe that does not block, and whose writers open it through `/proc`.
pub fn pipe_reader() -> io::Result<CloseOnFork<File>> {
    CloseOnFork::open(|| {
        let mut ends = [0; 2];
        // SAFETY: the call writes two new descriptors, or fails.
        let [reading, _] = unsafe {
            check(libc::pipe2(
                ends.as_mut_ptr(),
                libc::O_CLOEXEC | libc::O_NONBLOCK,
            ))?;
            ends.map(|end| File::from_raw_fd(end))
        };
        Ok(reading)
    })
}

/// Copies each of `there`, in order, to its fellow in `here`. Anything less than all is an error.
///
/// # Safety
/// The caller may write every part of `here`.
pub unsafe fn read_process<const N: usize>(
    pid: i32,
    here: [libc::iovec; N],
    there: [libc::iovec; N],
) -> io::Result<()> {
    // SAFETY: the caller's promise; the kernel checks the other process's addresses.
    let count = check(unsafe {
        libc::process_vm_readv(pid, here.as_ptr(), N as _, there.as_ptr(), N as _, 0)
    })?;
    match count as usize == here.iter().map(|part| part.iov_len).sum() {
        true => Ok(()),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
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
    // SAFETY: the static is initialised and never written, and the caller vouches for both ranges.
    unsafe { ptr::read_volatile(&raw const MEMCPY)(to.cast(), from.cast(), len) };
}

/// Like [`copy_shared`], but writes whole lines straight to memory where the processor can. Later
/// stores follow them.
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
