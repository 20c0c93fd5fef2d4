//! The scheduler's view of our threads: whether one is runnable, and how many cores are free for
//! them.

use std::{fs, thread};

#[derive(Clone, Copy, PartialEq)]
pub struct ThreadId(libc::c_long);

impl ThreadId {
    pub fn current() -> Self {
        // SAFETY: `gettid` has no arguments and no side effects.
        Self(unsafe { libc::syscall(libc::SYS_gettid) })
    }

    /// Whether the thread runs or waits for a core. False if the kernel cannot be asked.
    pub fn is_runnable(self) -> bool {
        let stat = fs::read_to_string(format!("/proc/self/task/{}/stat", self.0));
        // The state follows the name, which is in parentheses and may itself contain them.
        let stat = stat.unwrap_or_default();
        (stat.rsplit_once(") ")).is_some_and(|(_, state)| state.starts_with('R'))
    }
}

/// How many of our threads may be busy beside the host's. The host's progress thread spins on one
/// core, and on a small machine so does a peer's, so there our threads would only compete.
pub fn spare_cores() -> usize {
    match thread::available_parallelism().map_or(1, usize::from) {
        ..4 => 0,
        cores => cores / 2,
    }
}
