//! Threads, stderr, randomness, and the names of the host and the rank.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use super::check;
use crate::error::{Error, Result};

/// Starts a thread that takes none of the process's signals. It inherits the caller's CPU affinity.
pub fn spawn(name: String, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = Builder::new().name(name).spawn(body);
    // SAFETY: `before` was written above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    thread.map_err(|cause| {
        Error::local(format!(
            "cannot start a thread: {cause}; raise the limit on processes (ulimit -u, or the \
             container's pids.max) or on address space (ulimit -v)"
        ))
    })
}

/// Returns false if stderr has no room within `timeout`, or has no reader. A pipe with any room
/// takes a page without blocking, so `bytes` should be no longer than that.
pub fn write_to_stderr(bytes: &[u8], timeout: Duration) -> bool {
    let deadline = Instant::now() + timeout;
    let mut stderr = libc::pollfd {
        fd: libc::STDERR_FILENO,
        events: libc::POLLOUT,
        revents: 0,
    };
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let ms = left.as_millis() as libc::c_int;
        // SAFETY: the array has the one entry that the count says.
        if unsafe { libc::poll(&mut stderr, 1, ms) } >= 0 || ms == 0 {
            break;
        }
    }
    // A pipe with no reader also reports an error, and a write to it would raise SIGPIPE.
    // SAFETY: the kernel reads no more than the slice's length.
    stderr.revents == libc::POLLOUT
        && unsafe { libc::write(stderr.fd, bytes.as_ptr().cast(), bytes.len()) } > 0
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    // Up to this size the call is neither cut short nor interrupted.
    const { assert!(N <= 256) };
    let mut bytes = [0; N];
    // SAFETY: `bytes` has room for `N`.
    check(unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), N, 0) })
        .map_err(|cause| Error::os("get random bytes", cause))?;
    Ok(bytes)
}

pub fn host_name() -> String {
    let mut name = [0; 256];
    // SAFETY: the last byte is left as the terminator.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
    name.to_string_lossy().into_owned()
}

/// The rank from the launcher's environment. Launchers that run inside others take precedence.
pub fn launcher_rank() -> Option<u32> {
    const VARIABLES: [&str; 6] = [
        "RANK",
        "OMPI_COMM_WORLD_RANK",
        "MV2_COMM_WORLD_RANK",
        "PMI_RANK",
        "PMIX_RANK",
        "SLURM_PROCID",
    ];
    let rank = |name| std::env::var(name).ok()?.parse().ok();
    VARIABLES.into_iter().find_map(rank)
}

/// The job's id from the environment. The scheduler's comes first, since operators go by that.
pub fn launcher_job() -> Option<String> {
    const VARIABLES: [&str; 7] = [
        "SLURM_JOB_ID",
        "PBS_JOBID",
        "LSB_JOBID",
        "FLUX_JOB_ID",
        "JOB_ID",
        "TORCHELASTIC_RUN_ID",
        "PMIX_NAMESPACE",
    ];
    let id = |name| {
        let id = std::env::var(name)
            .ok()?
            .trim()
            .chars()
            .take(128)
            .collect::<String>();
        // "none" is torchrun's word for a run that has no id.
        Some(id).filter(|id| !id.is_empty() && id != "none")
    };
    VARIABLES.into_iter().find_map(id)
}

/// The program without its directory, and its arguments.
pub fn command_line() -> String {
    let line = std::fs::read("/proc/self/cmdline").unwrap_or_default();
    let line = String::from_utf8_lossy(&line);
    // A process that has set its own title has its arguments in the first entry.
    let ends = [line.find('\0'), line.find(" -")].into_iter().flatten();
    let (program, arguments) = line.split_at(ends.min().unwrap_or(line.len()));
    let program = program.rsplit('/').next().unwrap_or(program);
    let line = format!("{program}{}", arguments.replace('\0', " "));
    line.trim_end().chars().take(200).collect()
}
