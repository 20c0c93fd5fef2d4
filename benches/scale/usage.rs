//! What the kernel knows of another process.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use testkit::procfs;

/// Stands for the adapter, so it is not the plugin's.
const MOCK_THREAD: &str = "mock-adapter";

pub struct Usage(pub u32);

impl Usage {
    /// Of all its threads, also those that have ended.
    pub fn cpu_time(&self) -> Result<Duration> {
        let mut clock = 0;
        // SAFETY: `clock` outlives the call.
        let code = unsafe { libc::clock_getcpuclockid(self.0 as i32, &mut clock) };
        ensure!(code == 0, "process {} has no clock", self.0);
        procfs::clock_time(clock).context("the process has ended")
    }

    /// Of the threads that the plugin has started, also those that have ended.
    pub fn background_time(&self) -> Result<Duration> {
        let caller = cpu_time_of(Path::new(&format!("/proc/{0}/task/{0}", self.0)));
        Ok((self.cpu_time()?).saturating_sub(caller.context("the process has ended")?))
    }

    /// The CPU time of each that the plugin has started.
    pub fn plugin_threads(&self) -> Result<Vec<Duration>> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.0))?.flatten();
        let others = tasks.filter(|task| task.file_name() != *self.0.to_string());
        let cpu_time = |task: fs::DirEntry| {
            let name = fs::read_to_string(task.path().join("comm")).ok()?;
            cpu_time_of(&task.path()).filter(|_| name.trim() != MOCK_THREAD)
        };
        Ok(others.filter_map(cpu_time).collect())
    }

    /// Resident, with its share of what it shares with peers. The in-memory libibverbs keeps its
    /// completion queues in a file, which does not count, and its send queues on the heap.
    pub fn memory(&self) -> Result<u64> {
        let (mut bytes, mut is_counted) = (0, false);
        for line in fs::read_to_string(format!("/proc/{}/smaps", self.0))?.lines() {
            let mut words = line.split_whitespace();
            match words.next() {
                Some("Pss:") if is_counted => {
                    bytes += 1024 * words.next().context("an empty Pss")?.parse::<u64>()?
                }
                Some(range) if !range.ends_with(':') => is_counted = is_memory(words.nth(4)),
                _ => {}
            }
        }
        Ok(bytes)
    }

    /// How many bytes of these ranges are resident.
    pub fn resident(&self, ranges: impl Iterator<Item = Range<u64>>) -> Result<u64> {
        const PRESENT: u64 = 1 << 63;
        let pagemap = File::open(format!("/proc/{}/pagemap", self.0))?;
        // SAFETY: it takes no pointer.
        let (page, mut bytes) = (unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64, 0);
        for Range { start, end } in ranges {
            for number in start / page..end.div_ceil(page) {
                let mut entry = [0; 8];
                pagemap.read_exact_at(&mut entry, 8 * number)?;
                if u64::from_ne_bytes(entry) & PRESENT != 0 {
                    bytes += end.min((number + 1) * page) - start.max(number * page);
                }
            }
        }
        Ok(bytes)
    }

    pub fn descriptors(&self) -> Result<usize> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.0))?.count())
    }

    /// Of the memory that [`Usage::memory`] counts.
    pub fn mappings(&self) -> Result<usize> {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.0))?;
        let is_ours = |line: &&str| is_memory(line.split_whitespace().nth(5));
        Ok(maps.lines().filter(is_ours).count())
    }
}

fn is_memory(file: Option<&str>) -> bool {
    file.is_none_or(|file| !file.starts_with('/') || file.starts_with("/memfd:"))
}

fn cpu_time_of(task: &Path) -> Option<Duration> {
    let times = fs::read_to_string(task.join("schedstat")).ok()?;
    Some(Duration::from_nanos(times.split(' ').next()?.parse().ok()?))
}
