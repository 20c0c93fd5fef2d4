//! What the cases do to their own process, and to the peer's.

use std::fs;

use testkit::process::{self, descriptor_limits, exit_at_once, set_descriptor_limits};
use testkit::procfs::{threads, threads_named};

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
    set_descriptor_limits(0, soft, hard.unwrap_or(descriptor_limits(0).1));
}

/// Holds all the descriptors that the process may open but `spare`.
pub fn leave_descriptors(spare: usize) -> Vec<fs::File> {
    let mut hoard: Vec<_> = std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect();
    hoard.truncate(hoard.len() - spare);
    hoard
}

/// From now on the process can map only `more` further bytes.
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
pub struct Stopped(u32);

impl Stopped {
    pub fn new(peer: usize) -> Self {
        process::stop(peer as u32);
        Self(peer as u32)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        process::signal(self.0, libc::SIGCONT);
    }
}
