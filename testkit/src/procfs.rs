//! What the kernel and the allocator know about a process.

use std::fmt::Display;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A value for `GLIBC_TUNABLES`. Freed blocks in a thread's cache count as used, and that cache
/// fills as slowly as a leak grows.
pub const NO_THREAD_CACHES: &str = "glibc.malloc.tcache_count=0";

pub struct Thread {
    pub id: u32,
    pub name: String,
    directory: PathBuf,
}

/// What a process uses.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Footprint {
    pub descriptors: usize,
    pub threads: usize,
    /// How many of the threads are the plugin's workers for blocking calls, which come and go.
    pub setup_threads: usize,
    pub heap: usize,
    pub resident: usize,
}

impl Thread {
    /// Returns one line of the thread's `status` file, or nothing if the thread has ended.
    pub fn status(&self, key: &str) -> String {
        let status = fs::read_to_string(self.directory.join("status")).unwrap_or_default();
        let value = status.lines().find_map(|line| line.strip_prefix(key));
        (value.unwrap_or_default().trim_start_matches([':', '\t'])).to_owned()
    }

    /// The thread must be one of this process. Returns `None` once it has ended.
    pub fn cpu_time(&self) -> Option<Duration> {
        // This is how Linux numbers the scheduler's clock of one thread.
        clock_time((!(self.id as libc::clockid_t) << 3) | 6)
    }
}

impl Footprint {
    pub fn of_this_process() -> Self {
        let threads = threads();
        let is_for_setup = |it: &&Thread| matches!(&*it.name, "braid-setup" | "braid-reserve");
        Self {
            descriptors: descriptors("self").len(),
            threads: threads.len(),
            setup_threads: threads.iter().filter(is_for_setup).count(),
            heap: heap_bytes(),
            resident: resident_bytes(),
        }
    }
}

/// `process` is an id, or `self`.
pub fn threads_of(process: impl Display) -> Vec<Thread> {
    let read = |directory: PathBuf| {
        let name = fs::read_to_string(directory.join("comm")).ok()?;
        Some(Thread {
            id: directory.file_name()?.to_str()?.parse().ok()?,
            name: name.trim().to_owned(),
            directory,
        })
    };
    let tasks = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    tasks.filter_map(|task| read(task.ok()?.path())).collect()
}

pub fn threads() -> Vec<Thread> {
    threads_of("self")
}

pub fn threads_named(prefix: &str) -> Vec<Thread> {
    let mut threads = threads();
    threads.retain(|thread| thread.name.starts_with(prefix));
    threads
}

/// Returns what the open descriptors of `process`, an id or `self`, lead to.
pub fn descriptors(process: impl Display) -> Vec<String> {
    let own_listing = format!(
        "/proc/{}/fd",
        fs::read_link("/proc/self").unwrap().display()
    );
    let entries = fs::read_dir(format!("/proc/{process}/fd")).unwrap();
    entries
        .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok())
        .map(|target| target.display().to_string())
        .filter(|target| *target != own_listing)
        .collect()
}

/// Counts this process's own pages, without those of files and shared memory.
pub fn resident_bytes() -> usize {
    let totals = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let (_, rest) = totals.split_once("Anonymous:").unwrap();
    let kib = rest.split_whitespace().next().unwrap();
    1024 * kib.parse::<usize>().unwrap()
}

pub fn clock_time(clock: libc::clockid_t) -> Option<Duration> {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` outlives the call.
    let code = unsafe { libc::clock_gettime(clock, &mut time) };
    (code == 0).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Counts the bytes that `malloc` has handed out and not got back.
#[cfg(not(sanitized))]
pub fn heap_bytes() -> usize {
    // SAFETY: `mallinfo2` takes nothing and only reads.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

#[cfg(sanitized)]
unsafe extern "C" {
    #[link_name = "__sanitizer_get_current_allocated_bytes"]
    pub safe fn heap_bytes() -> usize;
}
