//! Fails one system call of this process, where a real shortage would also abort its allocator.

use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter,
};

/// An emulator may have none.
pub fn is_available() -> bool {
    // SAFETY: it takes no pointer.
    unsafe { libc::prctl(libc::PR_GET_SECCOMP, 0, 0, 0, 0) >= 0 }
}

/// From now on a mapping fails if its length is `bytes`, rounded up to whole pages.
pub fn refuse_mappings_of(bytes: usize) {
    // SAFETY: it takes no pointer.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    install(&mut [
        load(offset_of!(seccomp_data, nr)),
        skip_unless(libc::SYS_mmap as u32, 3),
        load(offset_of!(seccomp_data, args) + size_of::<u64>()),
        skip_unless(bytes.next_multiple_of(page) as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOMEM as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ]);
}

/// From now on no thread can be started, as at the limit on processes.
pub fn refuse_threads() {
    let refuse = step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EAGAIN as u32, 0);
    install(&mut [
        load(offset_of!(seccomp_data, nr)),
        skip_unless(libc::SYS_clone3 as u32, 1),
        refuse,
        skip_unless(libc::SYS_clone as u32, 3),
        // A sanitizer clones a process at exit, to look for leaks.
        load(offset_of!(seccomp_data, args)),
        step(BPF_JMP | BPF_JSET, libc::CLONE_THREAD as u32, 1),
        refuse,
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ]);
}

fn step(code: u32, k: u32, jf: u8) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    }
}

fn load(offset: usize) -> sock_filter {
    step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0)
}

fn skip_unless(value: u32, steps: u8) -> sock_filter {
    step(BPF_JMP | BPF_JEQ, value, steps)
}

fn install(steps: &mut [sock_filter]) {
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    let (mode, all_threads) = (
        libc::SECCOMP_SET_MODE_FILTER,
        libc::SECCOMP_FILTER_FLAG_TSYNC,
    );
    // SAFETY: the program and its steps outlive the calls.
    let outcomes = unsafe {
        (
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0),
            libc::syscall(libc::SYS_seccomp, mode, all_threads, &raw const program),
        )
    };
    assert_eq!(outcomes, (0, 0), "{}", std::io::Error::last_os_error());
}
