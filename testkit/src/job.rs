//! Processes that run the same function as the ranks of a job. Each has a socket to every other.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::process::{Process, exit_at_once};
use crate::{Channel, PATIENCE, suite};

/// The rank's number, the job's size, and the descriptors of the rank's sockets other than stdin.
const RANK_VARIABLE: &str = "TESTKIT_RANK";
const SHOWN_LINES: usize = 120;

/// What each rank printed, or else a report of what went wrong.
pub type Verdict = Result<Vec<String>, String>;

pub struct Job {
    ranks: Vec<Process>,
    /// A lone rank's stdin leads here, so that a child which the rank forks can wait for the job's end.
    _lone_peer: Option<UnixStream>,
}

/// One rank's sockets to the others.
pub struct Peers {
    pub rank: u32,
    channels: Vec<Channel>,
}

/// Runs `body` in a process for each rank. A case calls this once: the ranks start as the case did,
/// and so come here too. `prepare` adds to the command of each.
pub fn run(size: u32, prepare: impl FnMut(u32, &mut Command), body: impl FnOnce(Peers)) {
    run_for(2 * PATIENCE, size, prepare, body);
}

pub fn run_for(
    limit: Duration,
    size: u32,
    mut prepare: impl FnMut(u32, &mut Command),
    body: impl FnOnce(Peers),
) {
    if let Some(peers) = Peers::of_this_process() {
        return body(peers);
    }
    let commands = (0..size).map(|rank| {
        let mut command = suite::this_program(&suite::requested_case().unwrap_or_default());
        prepare(rank, &mut command);
        command
    });
    match Job::spawn(commands, |_, command| command).wait(limit) {
        Ok(outputs) => print!("{}", outputs.concat()),
        Err(report) => panic!("{report}"),
    }
}

impl Job {
    /// Starts one process that is no rank, but may start ranks of its own.
    pub fn alone(mut command: Command) -> Self {
        Self {
            ranks: vec![Process::capture(command.stdin(Stdio::null()))],
            _lone_peer: None,
        }
    }

    /// Starts a rank for each command. `place` may turn a rank's finished command into one that
    /// runs it on another host. Only stdin reaches such a rank, so the job must be a pair.
    pub fn spawn(
        commands: impl IntoIterator<Item = Command>,
        place: impl Fn(usize, Command) -> Command,
    ) -> Self {
        let commands = Vec::from_iter(commands);
        let size = commands.len();
        let mut sockets: Vec<_> = commands.iter().map(|_| Vec::new()).collect();
        for (first, second) in (0..size).flat_map(|b| (0..b).map(move |a| (a, b))) {
            let (one, other) = UnixStream::pair().unwrap();
            sockets[first].push(one);
            sockets[second].push(other);
        }
        let mut lone_peer = None;
        if let [sockets] = &mut sockets[..] {
            let (ours, theirs) = UnixStream::pair().unwrap();
            sockets.push(theirs);
            lone_peer = Some(ours);
        }
        let start = |(rank, (mut command, mut sockets)): (usize, (Command, Vec<UnixStream>))| {
            let stdin = OwnedFd::from(sockets.remove(0));
            let inherited: Vec<_> = sockets.iter().map(AsRawFd::as_raw_fd).collect();
            let numbers = serde_json::to_string(&(rank, size, &inherited)).unwrap();
            command.env(RANK_VARIABLE, numbers);
            let mut command = place(rank, command);
            // SAFETY: `fcntl` may be called between fork and exec.
            unsafe {
                command.pre_exec(move || {
                    for &fd in &inherited {
                        libc::fcntl(fd, libc::F_SETFD, 0);
                    }
                    Ok(())
                })
            };
            Process::capture(command.stdin(stdin))
        };
        let ranks = commands.into_iter().zip(sockets).enumerate().map(start);
        Self {
            ranks: ranks.collect(),
            _lone_peer: lone_peer,
        }
    }

    /// Waits until all ranks have succeeded, or one has failed.
    pub fn wait(self, limit: Duration) -> Verdict {
        let failure = self.first_failure(limit);
        self.ranks.iter().for_each(Process::kill);
        let outputs: Vec<_> = self.ranks.iter().map(Process::output).collect();
        match failure {
            None => Ok(outputs),
            Some(failure) => Err(report(&outputs, &failure)),
        }
    }

    fn first_failure(&self, limit: Duration) -> Option<String> {
        let start = Instant::now();
        while start.elapsed() < limit {
            let mut is_running = false;
            for (rank, process) in self.ranks.iter().enumerate() {
                match process.exit_status() {
                    Some(status) if status.success() => {}
                    Some(status) => return Some(format!("process {rank} ended with {status}")),
                    None => is_running = true,
                }
            }
            if !is_running {
                return None;
            }
            let pause = start.elapsed() / 20;
            thread::sleep(pause.clamp(Duration::from_millis(1), Duration::from_millis(40)));
        }
        Some(format!("still running after {limit:?}"))
    }
}

/// Shows the end of each rank's output, and then the failure.
pub fn report(outputs: &[String], failure: &str) -> String {
    let mut report = String::new();
    for (rank, output) in outputs.iter().enumerate() {
        let lines: Vec<_> = output.lines().collect();
        let shown = &lines[lines.len().saturating_sub(SHOWN_LINES / outputs.len())..];
        report += &format!("--- process {rank} ---\n{}\n", shown.join("\n"));
    }
    report + failure
}

impl Peers {
    /// Returns `None` unless [`Job::spawn`] started this process. A rank calls this once.
    pub fn of_this_process() -> Option<Self> {
        let numbers = env::var(RANK_VARIABLE).ok()?;
        let (rank, size, inherited): (u32, u32, Vec<i32>) = serde_json::from_str(&numbers).unwrap();
        // SAFETY: the launcher opened these descriptors for this process, and nothing else owns them.
        let adopt = |fd| Channel::new(unsafe { UnixStream::from_raw_fd(fd) });
        let mut channels = Vec::from_iter((size > 1).then(Channel::from_stdin));
        channels.extend(inherited.into_iter().map(adopt));
        // The threads of a rank wait for each other, so a panic in one must end them all.
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            print(panic);
            if !crate::process::FailPoints::caused_this_panic() {
                exit_at_once(101)
            }
        }));
        Some(Self { rank, channels })
    }

    /// Sends to every other rank.
    pub fn send(&self, message: &impl Serialize) {
        self.channels.iter().for_each(|it| it.send(message));
    }

    /// Receives from the other rank of a pair.
    #[track_caller]
    pub fn recv<T: DeserializeOwned>(&self) -> T {
        next(&self.channels[0]).expect("the peer has exited")
    }

    /// Returns once both ranks of a pair have called it.
    #[track_caller]
    pub fn meet(&self) {
        self.send(&());
        self.recv()
    }

    /// Returns once the other rank of a pair has exited.
    #[track_caller]
    pub fn await_exit(&self) {
        assert_eq!(next::<serde_json::Value>(&self.channels[0]), None);
    }

    /// Returns every rank's value in rank order. Ranks that have exited are left out.
    #[track_caller]
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Vec<T> {
        self.send(&own);
        let mut all: Vec<_> = self.channels.iter().map(next).collect();
        all.insert(self.rank as usize, Some(own));
        all.into_iter().flatten().collect()
    }
}

#[track_caller]
fn next<T: DeserializeOwned>(channel: &Channel) -> Option<T> {
    assert!(channel.is_readable(PATIENCE), "a peer is silent");
    channel.recv()
}
