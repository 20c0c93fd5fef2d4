//! Finds the processes on this host that run Braid, and asks each for its report.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use braid::tools::report::{Peer, Report};
use braid::tools::report_file::{self, Action, FILE_NAME, Header, Request};

const REPORT_TIMEOUT: Duration = Duration::from_secs(3);
/// A rank asks its peers before it agrees to a drain, and gives them 5 s.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const EVENTS_THREAD: &[u8] = b"braid-events";
/// The most times that one survey lists the threads of a process.
const MAX_LISTINGS: usize = 3;
/// A process has an events thread and a report file for each copy of Braid that it has loaded.
const MAX_COPIES: usize = 4;

#[derive(Clone, clap::Args)]
pub struct Selection {
    /// Only the ranks with these process ids
    #[arg(long, value_name = "PID", value_delimiter = ',')]
    pub pid: Vec<u32>,
    /// Every user's ranks, and not only your own; for root
    #[arg(long)]
    pub all_users: bool,
}

#[derive(Clone)]
pub struct Rank {
    /// The pid in our namespace, which differs from the rank's own view in a container.
    pub pid: u32,
    pub command: String,
    /// Why the report is stale or empty.
    pub problem: Option<String>,
    pub report: Report,
    /// The outcome of a request: the rank's NICs that it concerns, or why the rank needs them.
    pub answer: Option<Result<Vec<String>, String>>,
}

/// A rank that has been asked for a new report.
struct PendingReport {
    rank: Rank,
    /// The `/proc` directory of the events thread, which outlasts that of the main thread.
    thread: PathBuf,
    report_file: File,
    old_sequence: u64,
    /// The request whose answer is awaited.
    request: Option<u64>,
}

pub fn survey(selection: &Selection) -> Result<Vec<Rank>> {
    ask(selection, None, REPORT_TIMEOUT)
}

/// Each rank that comes back has either an answer or a problem.
pub fn request(selection: &Selection, nic: &str, action: Action) -> Result<Vec<Rank>> {
    let id = UNIX_EPOCH.elapsed()?.as_nanos() as u64;
    let nic = nic.into();
    ask(
        selection,
        Some(&Request { id, nic, action }),
        ANSWER_TIMEOUT,
    )
}

fn ask(selection: &Selection, request: Option<&Request>, timeout: Duration) -> Result<Vec<Rank>> {
    let own_user = user_of(Path::new("/proc/self"));
    let own_user =
        own_user.context("cannot read /proc, through which ranks are found; mount it")?;
    ensure!(
        own_user == 0 || !selection.all_users,
        "only root can read other users' ranks; leave out --all-users"
    );
    let device = report_file::device().context("cannot create a memory file")?;
    let is_chosen = |pid: &u32| selection.pid.is_empty() || selection.pid.contains(pid);
    let (mut ranks, mut pending) = (Vec::new(), Vec::new());
    for pid in numbers_in(Path::new("/proc"))?.filter(is_chosen) {
        let process = PathBuf::from(format!("/proc/{pid}"));
        let Some(user) = user_of(&process).filter(|&it| it == own_user || selection.all_users)
        else {
            continue;
        };
        let threads = events_threads(&process);
        let Some(thread) = threads.first() else {
            continue;
        };
        // Unlike the command line, this can be read while the process hangs in a driver.
        let name = fs::read(process.join("comm")).unwrap_or_default();
        let rank = Rank {
            pid,
            command: String::from_utf8_lossy(&name).trim_end().into(),
            problem: None,
            report: Report::default(),
            answer: None,
        };
        // An empty file holds no report, and must not end the search for one.
        let is_report_file =
            |it: &Metadata| it.is_file() && it.dev() == device && it.uid() == user && it.len() > 0;
        let ask = |file| PendingReport::start(rank.clone(), thread, file, user, request);
        let files = report_files_of(thread, threads.len(), is_report_file);
        match files.and_then(|files| files.into_iter().map(ask).collect::<io::Result<Vec<_>>>()) {
            Ok(asked) => pending.extend(asked.into_iter().flatten()),
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                let problem = match own_user {
                    0 => {
                        "root may not open its descriptors here; give this command the capabilities \
                         SYS_PTRACE and DAC_OVERRIDE and no AppArmor profile, or run it as the \
                         rank's user"
                    }
                    _ => "it has privileges that you lack; run this as root with --all-users",
                };
                let problem = Some(problem.into());
                ranks.push(Rank { problem, ..rank });
            }
            Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => {
                return Err(cause).context("raise the limit on open files (ulimit -n)");
            }
            // The process has just exited.
            Err(_) => {}
        }
    }
    let deadline = Instant::now() + timeout;
    ranks.extend(pending.into_iter().filter_map(|it| it.finish(deadline)));
    ranks.sort_by_key(|rank| (rank.report.process.rank, rank.pid));
    Ok(ranks)
}

impl Rank {
    pub fn name(&self) -> String {
        match &self.report.process {
            process if process.id.is_empty() => format!("pid {}", self.pid),
            process => process.to_string(),
        }
    }

    /// Returns no peer for a rank that does not answer, whose stale report would mislead.
    pub fn peers(&self) -> &[Peer] {
        match self.problem {
            None => &self.report.peers,
            Some(_) => &[],
        }
    }
}

impl PendingReport {
    /// Asks for a report. Returns `None` for a rank that is still starting.
    fn start(
        rank: Rank,
        thread: &Path,
        report_file: File,
        user: u32,
        request: Option<&Request>,
    ) -> io::Result<Option<Self>> {
        let Some(header) = Header::read(&report_file) else {
            return Ok(None);
        };
        let is_doorbell = |name: &str, it: &Metadata| name.starts_with("pipe:") && it.uid() == user;
        let doorbell = thread.join(format!("fd/{}", header.doorbell));
        match open_if(&doorbell, is_doorbell, OpenOptions::new().write(true)) {
            // A full pipe is that of a rank that does not answer.
            Ok(Some(mut doorbell)) => _ = doorbell.write(&request.map_or(vec![0], Request::encode)),
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => return Err(cause),
            _ => {}
        }
        Ok(Some(Self {
            rank,
            thread: thread.to_owned(),
            report_file,
            old_sequence: header.sequence,
            request: request.map(|request| request.id),
        }))
    }

    /// Waits for the report. Returns `None` if the process has exited meanwhile.
    fn finish(mut self, deadline: Instant) -> Option<Rank> {
        loop {
            let (is_stopped, is_late) = (self.is_stopped(), Instant::now() >= deadline);
            let header = Header::read(&self.report_file)?;
            let is_fresh = header.sequence > self.old_sequence;
            let problem = if is_stopped? {
                Some("it is stopped, by a signal or a debugger")
            } else {
                is_late.then_some("it does not answer")
            };
            if is_fresh || problem.is_some() {
                let (report, problem) = match header.report(&self.report_file) {
                    Ok(Some((report, answers))) => {
                        let answer = answers.into_iter().find(|it| Some(it.id) == self.request);
                        self.rank.answer = answer.map(|answer| answer.outcome);
                        let is_awaited = self.request.is_some() && self.rank.answer.is_none();
                        match is_fresh && !is_awaited {
                            true => (Some(report), None),
                            false => (problem.map(|_| report), problem),
                        }
                    }
                    Ok(None) => (None, problem),
                    Err(problem) => (None, Some(problem)),
                };
                if report.is_some() || problem.is_some() {
                    if let Some(report) = report {
                        self.rank.command = report.command.clone();
                        self.rank.report = report;
                    }
                    self.rank.problem = problem.map(Into::into);
                    return Some(self.rank);
                }
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn is_stopped(&self) -> Option<bool> {
        Some(field_of(&self.thread, "State:", 0)?.eq_ignore_ascii_case("T"))
    }
}

fn events_threads(process: &Path) -> Vec<PathBuf> {
    let mut ours = Vec::new();
    for _ in 0..MAX_LISTINGS {
        let ids: Vec<_> = (numbers_in(&process.join("task")).into_iter().flatten()).collect();
        let mut has_lost_a_thread = false;
        for thread in ids.iter().map(|id| process.join(format!("task/{id}"))) {
            match fs::read(thread.join("comm")) {
                Ok(name) if name.trim_ascii_end() == EVENTS_THREAD => ours.push(thread),
                Ok(_) => {}
                Err(_) => has_lost_a_thread = true,
            }
        }
        // When a thread exits while the kernel lists it, the listing can skip the next thread.
        if !ours.is_empty() || !has_lost_a_thread {
            break;
        }
    }
    ours.truncate(MAX_COPIES);
    ours
}

/// Opens up to `count` report files. They were created before any connection, so the search ends
/// early however large the job is.
fn report_files_of(
    thread: &Path,
    count: usize,
    is_report_file: impl Fn(&Metadata) -> bool,
) -> io::Result<Vec<File>> {
    let wanted = format!("/memfd:{} (deleted)", FILE_NAME.to_string_lossy());
    let mut files = Vec::new();
    for fd in numbers_in(&thread.join("fd"))? {
        let path = thread.join(format!("fd/{fd}"));
        match fs::read_link(&path) {
            Ok(target) if target == Path::new(&wanted) => {
                let is_right = |name: &str, it: &Metadata| name == wanted && is_report_file(it);
                files.extend(open_if(&path, is_right, OpenOptions::new().read(true))?);
            }
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => return Err(cause),
            _ => {}
        }
        if files.len() == count {
            break;
        }
    }
    Ok(files)
}

/// The other process can point its descriptor at any file at any time. So the file is first pinned
/// with `O_PATH`, then checked, and only then opened.
fn open_if(
    descriptor: &Path,
    is_right: impl Fn(&str, &Metadata) -> bool,
    options: &mut OpenOptions,
) -> io::Result<Option<File>> {
    let pinned = (OpenOptions::new().read(true).custom_flags(libc::O_PATH)).open(descriptor)?;
    let path = format!("/proc/self/fd/{}", pinned.as_raw_fd());
    let (name, metadata) = (fs::read_link(&path)?, pinned.metadata()?);
    let open = || options.custom_flags(libc::O_NONBLOCK).open(&path);
    is_right(&name.to_string_lossy(), &metadata)
        .then(open)
        .transpose()
}

fn numbers_in(directory: &Path) -> io::Result<impl Iterator<Item = u32> + use<>> {
    let names = fs::read_dir(directory)?.flatten().map(|it| it.file_name());
    Ok(names.filter_map(|it| it.to_str()?.parse().ok()))
}

/// The process's effective user id.
fn user_of(process: &Path) -> Option<u32> {
    field_of(process, "Uid:", 1)?.parse().ok()
}

fn field_of(process: &Path, name: &str, column: usize) -> Option<String> {
    let status = fs::read(process.join("status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let line = status.lines().find_map(|line| line.strip_prefix(name))?;
    line.split_whitespace().nth(column).map(Into::into)
}
