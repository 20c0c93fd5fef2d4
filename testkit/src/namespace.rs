//! Making and entering namespaces.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::{env, ptr};

use crate::process::under;

pub const NO_GUEST: &str = "needs the Soft-RoCE guest: run scripts/test-soft-roce";

/// Whether this is the virtual machine of `scripts/rxe-vm`, with its hosts in namespaces.
pub fn in_guest() -> bool {
    env::var("RXE_VM_TOPO").is_ok_and(|topology| topology == "netns")
}

/// Returns the words that run a program as root of new namespaces, or else why this machine cannot.
/// `options` are those of unshare(1). The tool is used, not the system call, which fails in a
/// process that has threads, as one under an emulator does.
pub fn unshare(options: &'static str) -> Result<Vec<&'static str>, String> {
    type Outcome = Result<Vec<&'static str>, String>;
    static TRIED: Mutex<BTreeMap<&str, Outcome>> = Mutex::new(BTreeMap::new());
    let attempt = |user: &[&'static str]| {
        let words = [&["unshare"], user, &Vec::from_iter(options.split(' '))].concat();
        let problem = match under(&words, "true").output() {
            Ok(output) if output.status.success() => return Ok(words),
            Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
            Err(error) => error.to_string(),
        };
        Err(format!("cannot unshare {options}: {problem}"))
    };
    let first_that_works = || {
        // Only the real root may add RDMA devices.
        if in_guest() {
            return attempt(&[]);
        }
        // Root needs no user namespace, and in a container may be refused one.
        attempt(&["--user", "--map-root-user"]).or_else(|problem| attempt(&[]).or(Err(problem)))
    };
    let mut tried = TRIED.lock().unwrap();
    tried
        .entry(options)
        .or_insert_with(first_that_works)
        .clone()
}

/// Runs `body` in the network namespace of the file `path`. The sockets and processes that `body`
/// makes stay there.
pub fn inside<T>(path: &str, body: impl FnOnce() -> T) -> T {
    let enter = |namespace: File| {
        // SAFETY: `setns` takes no pointer.
        let result = unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) };
        succeed("setns", result);
    };
    let home = File::open("/proc/thread-self/ns/net").unwrap();
    enter(File::open(path).unwrap());
    let outcome = body();
    enter(home);
    outcome
}

/// Gives this process a host name of its own. This may be called between fork and exec.
pub fn take_host_name(name: &[u8]) {
    // SAFETY: the pointer and the length are those of `name`.
    unsafe {
        succeed("unshare", libc::unshare(libc::CLONE_NEWUTS));
        let result = libc::sethostname(name.as_ptr().cast(), name.len());
        succeed("sethostname", result);
    }
}

/// Mounts a new file system that only this process and its children see. The process must have one
/// thread, and be under `unshare --mount`. This may be called between fork and exec.
pub fn mount_privately(kind: &CStr, place: &CStr) {
    // SAFETY: the strings outlive the calls.
    unsafe {
        succeed("unshare", libc::unshare(libc::CLONE_NEWNS));
        let result = libc::mount(kind.as_ptr(), place.as_ptr(), kind.as_ptr(), 0, ptr::null());
        succeed("mount", result);
    }
}

/// Does what `ip link set lo up` does, on machines that lack `ip`.
pub fn raise_loopback() {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    // SAFETY: all zeros are a valid request, it outlives the calls, and both use it for flags.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
        libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFFLAGS, &raw mut request);
        if request.ifr_ifru.ifru_flags & libc::IFF_UP as libc::c_short == 0 {
            request.ifr_ifru.ifru_flags |= libc::IFF_UP as libc::c_short;
            let result = libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request);
            succeed("bringing up lo", result);
        }
    }
}

/// Sets a key below `/proc/sys/net`, in this thread's network namespace.
pub fn set_sysctl(key: &str, value: impl ToString) -> io::Result<()> {
    fs::write(format!("/proc/sys/net/{key}"), value.to_string())
}

/// Returns a command for `ip`, `tc` or `nft`, which an ordinary user's path may leave out.
pub fn tool(name: &str) -> Command {
    let path = env::var("PATH").unwrap_or_default();
    let mut command = Command::new(name);
    command.env("PATH", format!("/usr/sbin:/usr/bin:/sbin:/bin:{path}"));
    command
}

/// Runs a command line in this thread's namespace, and returns its output.
pub fn run(line: &str, input: &str) -> String {
    let mut words = line.split_whitespace();
    let mut child = tool(words.next().unwrap())
        .args(words)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap_or_else(|error| panic!("{line}: {error}"));
    let written = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(
        written.is_ok() && output.status.success(),
        "{line}: {complaint}\n{input}"
    );
    String::from_utf8(output.stdout).unwrap()
}

fn succeed(call: &str, result: c_int) {
    assert!(result == 0, "{call}: {}", io::Error::last_os_error());
}
