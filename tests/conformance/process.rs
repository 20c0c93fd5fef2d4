//! What the kernel knows about this process.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use crate::wait::until;

pub struct Thread {
    pub name: String,
    directory: PathBuf,
}

impl Thread {
    /// The value of one line of its `status` file.
    pub fn status(&self, key: &str) -> String {
        let status = fs::read_to_string(self.directory.join("status")).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(key));
        value.unwrap().trim_start_matches([':', '\t']).to_owned()
    }

    pub fn cpu_time(&self) -> Duration {
        let name = self.directory.file_name().unwrap();
        let id: libc::clockid_t = name.to_str().unwrap().parse().unwrap();
        // How Linux numbers the scheduler's clock of one thread.
        let clock = (!id << 3) | 6;
        let mut time = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: the output outlives the call.
        assert_eq!(unsafe { libc::clock_gettime(clock, &mut time) }, 0);
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
}

pub fn threads() -> Vec<Thread> {
    let read = |directory: PathBuf| {
        let name = fs::read_to_string(directory.join("comm")).ok()?;
        let name = name.trim().to_owned();
        Some(Thread { name, directory })
    };
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    tasks.filter_map(|task| read(task.ok()?.path())).collect()
}

pub fn threads_named(prefix: &str) -> Vec<Thread> {
    let mut threads = threads();
    threads.retain(|thread| thread.name.starts_with(prefix));
    threads
}

/// What the open descriptors of `process`, an id or `self`, lead to.
pub fn descriptors(process: &str) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{process}/fd")).unwrap();
    entries
        .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok())
        .map(|target| target.display().to_string())
        .filter(|target| !target.starts_with("/proc/"))
        .collect()
}

/// The process's own pages, without those of files and shared memory.
pub fn resident_bytes() -> usize {
    let totals = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let (_, rest) = totals.split_once("Anonymous:").unwrap();
    let kib = rest.split_whitespace().next().unwrap();
    1024 * kib.parse::<usize>().unwrap()
}

/// The TCP ports listened on in this network namespace.
pub fn listening_ports() -> Vec<u16> {
    const LISTEN: &str = "0A";
    let tables = ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/net/{table}")));
    let rows = tables.iter().flatten().flat_map(|table| table.lines());
    rows.filter_map(|row| {
        let columns: Vec<_> = row.split_whitespace().collect();
        let (_, port) = columns[1]
            .split_once(':')
            .filter(|_| columns[3] == LISTEN)?;
        u16::from_str_radix(port, 16).ok()
    })
    .collect()
}

/// Changes a variable for the next `init`. Not while the plugin has threads.
pub fn set_variable(name: &str, value: Option<&str>) {
    assert!(threads_named("braid-").is_empty());
    // SAFETY: no other thread reads the environment.
    unsafe {
        match value {
            Some(value) => std::env::set_var(name, value),
            None => std::env::remove_var(name),
        }
    }
}

/// Sets the limits on open files. With no hard limit given, that one stays.
pub fn limit_descriptors(soft: u64, hard: Option<u64>) {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the limit outlives the calls.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit), 0);
        (limit.rlim_cur, limit.rlim_max) = (soft, hard.unwrap_or(limit.rlim_max));
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &limit), 0);
    }
}

/// From now on the process can map only so many more bytes.
pub fn limit_address_space(more: usize) {
    let mapped = threads()[0].status("VmSize");
    let kib: usize = mapped.split_whitespace().next().unwrap().parse().unwrap();
    let bytes = (1024 * kib + more) as u64;
    let limit = libc::rlimit {
        rlim_cur: bytes,
        rlim_max: bytes,
    };
    // SAFETY: the limit outlives the call.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
}

/// Ends as a killed process does, with no clean-up.
pub fn exit_at_once(code: i32) -> ! {
    // SAFETY: nothing runs afterwards.
    unsafe { libc::_exit(code) }
}

/// Forks a child that idles until the peer's end of the channel closes, and gives its id.
pub fn fork_idle_child() -> i32 {
    let (mut started, announce) = std::io::pipe().unwrap();
    // SAFETY: the child makes only system calls that are allowed after a fork.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    drop(announce);
    if child == 0 {
        let mut channel = libc::pollfd {
            fd: libc::STDIN_FILENO,
            events: libc::POLLRDHUP,
            revents: 0,
        };
        // SAFETY: the array has the one entry.
        unsafe { libc::poll(&mut channel, 1, 60_000) };
        exit_at_once(0);
    }
    std::io::copy(&mut started, &mut std::io::sink()).unwrap();
    child
}

/// The peer process, stopped until this is dropped.
pub struct Stopped(i32);

impl Stopped {
    pub fn new(peer: usize) -> Self {
        // SAFETY: the peer is a process of this run, and waits for us.
        assert_eq!(unsafe { libc::kill(peer as i32, libc::SIGSTOP) }, 0);
        until("the peer to stop", || {
            let tasks = fs::read_dir(format!("/proc/{peer}/task")).unwrap();
            let mut states = tasks.map(|task| fs::read_to_string(task?.path().join("status")));
            let stopped = states.all(|status| status.is_ok_and(|text| text.contains("(stopped)")));
            stopped.then_some(())
        });
        Self(peer as i32)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // SAFETY: as in `new`.
        unsafe { libc::kill(self.0, libc::SIGCONT) };
    }
}
