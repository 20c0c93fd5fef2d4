//! Starting, signalling and ending processes.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStderr, Command, ExitStatus, Stdio};
use std::sync::{Mutex, mpsc};
use std::{env, thread};

use crate::{PATIENCE, eventually, procfs, until};

/// A child process. It is killed when this is dropped, or when the thread that started it ends.
pub struct Process {
    child: Mutex<Child>,
    output: Option<File>,
}

/// A command whose stdout and stderr the test reads apart.
pub struct Run {
    pub process: Process,
    stderr: BufReader<ChildStderr>,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        // SAFETY: `prctl` may be called between fork and exec.
        unsafe {
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            })
        };
        match command.spawn() {
            Ok(child) => Self {
                child: child.into(),
                output: None,
            },
            Err(error) => panic!("{command:?}: {error}"),
        }
    }

    /// Keeps what the process prints for [`Process::output`].
    #[track_caller]
    pub fn capture(command: &mut Command) -> Self {
        let file = tempfile::tempfile().unwrap();
        command.stdout(file.try_clone().unwrap());
        let mut process = Self::spawn(command.stderr(file.try_clone().unwrap()));
        process.output = Some(file);
        process
    }

    pub fn output(&self) -> String {
        let file = self.output.as_ref().expect("the output is captured");
        let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
        file.read_exact_at(&mut bytes, 0).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().unwrap()
    }

    #[track_caller]
    pub fn wait_for_exit(&self) -> ExitStatus {
        until("a process to exit", || self.exit_status())
    }

    pub fn kill(&self) {
        let mut child = self.child.lock().unwrap();
        child.kill().unwrap();
        child.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Run {
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let mut process = Process::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
        let stderr = BufReader::new(process.child.get_mut().unwrap().stderr.take().unwrap());
        Self { process, stderr }
    }

    /// Returns the rest of the next line on stderr that begins with `start`.
    pub fn await_line(&mut self, start: &str) -> String {
        let mut lines = (&mut self.stderr).lines().map(Result::unwrap);
        let rest = lines.find_map(|line| line.strip_prefix(start).map(String::from));
        rest.unwrap_or_else(|| panic!("the command never said {start:?}"))
    }

    /// Waits until the command listens, and returns the address.
    pub fn address(&mut self) -> String {
        self.await_line("listening on ")
    }

    /// Returns the exit code, stdout and stderr. The command's children share its stderr, so the
    /// end of that proves that they have ended too.
    pub fn end(mut self) -> (Option<i32>, String, String) {
        let stdout = self.process.child.get_mut().unwrap().stdout.take().unwrap();
        let (sender, texts) = mpsc::channel();
        let stdout = thread::spawn(|| io::read_to_string(stdout).unwrap());
        thread::spawn(move || sender.send(io::read_to_string(self.stderr).unwrap()));
        let stderr = texts.recv_timeout(2 * PATIENCE);
        let stderr = stderr.expect("a process lives on");
        let code = self.process.wait_for_exit().code();
        (code, stdout.join().unwrap(), stderr)
    }

    /// Returns the stdout.
    #[track_caller]
    pub fn succeeds(self) -> String {
        let (code, stdout, stderr) = self.end();
        assert_eq!(code, Some(0), "{stdout}{stderr}");
        stdout
    }

    #[track_caller]
    pub fn fails_with(self, complaint: &str) {
        let (code, stdout, stderr) = self.end();
        assert!(matches!(code, Some(1 | 2)), "{code:?}: {stderr}");
        assert!(stderr.contains(complaint), "no {complaint:?} in: {stderr}");
        assert_eq!(stdout, "");
    }
}

/// Runs a command that must succeed, and returns its stdout.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    Run::start(command).succeeds()
}

/// Returns a command that runs `program` as the last argument of `wrapper`, which may be empty.
pub fn under(wrapper: &[impl AsRef<OsStr>], program: impl AsRef<OsStr>) -> Command {
    let mut words = wrapper.iter().map(AsRef::as_ref).chain([program.as_ref()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// Keeps the caller's settings for the plugin and the mocks from reaching `command`.
pub fn clear_settings(command: &mut Command) {
    for (name, _) in env::vars_os() {
        let starts_with = |prefix: &str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
        let is_for_tests = ["BRAID_TEST_", "NCCL_BUILTIN_DIR"].map(starts_with);
        let is_setting = ["NCCL_", "BRAID_", "MOCK_"].map(starts_with);
        if is_setting.contains(&true) && !is_for_tests.contains(&true) {
            command.env_remove(name);
        }
    }
}

/// Sets variables of this process, which must have no other thread that reads them.
pub fn set_env(variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>) {
    for (name, value) in variables {
        // SAFETY: each case has a process of its own, and calls this before it starts threads.
        unsafe { env::set_var(name, value) };
    }
}

/// Makes the background work of a debug build panic on demand, through `BRAID_TEST_PANICS`.
pub struct FailPoints(tempfile::TempDir);

impl FailPoints {
    /// Must be called before Braid starts in this process.
    pub fn enable() -> Self {
        let directory = tempfile::tempdir().unwrap();
        set_env([("BRAID_TEST_PANICS", directory.path())]);
        Self(directory)
    }

    /// Whether the current thread is one of Braid's, in a process that has enabled fail points.
    pub(crate) fn caused_this_panic() -> bool {
        let thread = std::thread::current();
        let is_braids = thread.name().is_some_and(|name| name.starts_with("braid-"));
        is_braids && std::env::var_os("BRAID_TEST_PANICS").is_some()
    }

    pub fn panic_once_while(&self, doing: &str) {
        std::fs::write(self.0.path().join(doing), "").unwrap();
    }
}

/// Signals a process that the case has started.
pub fn signal(pid: u32, signal: libc::c_int) {
    // SAFETY: `kill` takes no pointer.
    assert_eq!(unsafe { libc::kill(pid as i32, signal) }, 0);
}

/// Returns once every thread of the process has stopped, which takes a moment after the signal.
pub fn stop(pid: u32) {
    signal(pid, libc::SIGSTOP);
    eventually("a process to stop", || {
        let threads = procfs::threads_of(pid);
        (threads.iter()).all(|thread| thread.status("State").starts_with('T'))
    });
}

/// Ends this process as a killed one ends, with no clean-up.
pub fn exit_at_once(code: i32) -> ! {
    // SAFETY: nothing runs afterwards.
    unsafe { libc::_exit(code) }
}

/// Returns the soft and the hard limit on the descriptors of a process. The id 0 is this process.
pub fn descriptor_limits(pid: u32) -> (u64, u64) {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    let unchanged = std::ptr::null();
    // SAFETY: `limit` outlives the call.
    let code = unsafe { libc::prlimit(pid as i32, libc::RLIMIT_NOFILE, unchanged, &mut limit) };
    assert_eq!(code, 0);
    (limit.rlim_cur, limit.rlim_max)
}

pub fn set_descriptor_limits(pid: u32, rlim_cur: u64, rlim_max: u64) {
    let (limit, old) = (libc::rlimit { rlim_cur, rlim_max }, std::ptr::null_mut());
    // SAFETY: `limit` outlives the call.
    let code = unsafe { libc::prlimit(pid as i32, libc::RLIMIT_NOFILE, &limit, old) };
    assert_eq!(code, 0);
}

/// Lets this process and its later children open all that they may, and returns how many that is.
pub fn raise_descriptor_limit() -> usize {
    let (_, hard) = descriptor_limits(0);
    set_descriptor_limits(0, hard, hard);
    hard as usize
}
