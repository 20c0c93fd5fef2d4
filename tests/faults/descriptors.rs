//! The limit on open descriptors.

/// Lets this process, and those that it starts later, open all that it may. Returns how many.
pub fn raise_descriptor_limit() -> usize {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the struct outlives the calls.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        limit.rlim_cur = limit.rlim_max;
        libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
    }
    limit.rlim_cur as usize
}

/// Lowers both limits to 1,024, and uses a third of that for good.
#[allow(dead_code, reason = "the benchmarks include this file too")]
pub fn run_short() {
    let limit = libc::rlimit {
        rlim_cur: 1024,
        rlim_max: 1024,
    };
    // SAFETY: the struct outlives the call.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    (0..340).for_each(|_| std::mem::forget(std::fs::File::open("/dev/null").unwrap()));
}
