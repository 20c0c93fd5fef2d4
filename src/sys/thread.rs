//! Whether there are cores for our threads, and whether one waits in a call or only for a core.

use std::{fs, thread};

#[derive(Clone, Copy, PartialEq)]
pub struct ThreadId(libc::c_long);

impl ThreadId {
    pub fn current() -> Self {
        // SAFETY: it takes nothing and only reads.
        Self(unsafe { libc::syscall(libc::SYS_gettid) })
    }

    /// False too if the kernel cannot be asked.
    pub fn is_runnable(self) -> bool {
        let stat = fs::read_to_string(format!("/proc/self/task/{}/stat", self.0));
        // The state follows the name, which is in brackets and may hold any.
        stat.is_ok_and(|stat| {
            stat.rsplit_once(") ")
                .is_some_and(|it| it.1.starts_with('R'))
        })
    }
}

/// How many threads may be kept busy beside the host's. Its progress thread spins on one core, and
/// on a small machine so does a peer's: there ours would only take turns with them.
pub fn spare_cores() -> usize {
    match thread::available_parallelism().map_or(1, usize::from) {
        ..4 => 0,
        cores => cores / 2,
    }
}
