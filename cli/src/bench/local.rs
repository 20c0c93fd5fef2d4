//! Starts ranks on this host, one for each plugin, and ends them.

use std::io::BufReader;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::RANK_COMMAND;
use super::protocol::{self, Answer, Order, Reply};

/// How long ranks get to exit by themselves.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct LocalRanks(Vec<Process>);

#[derive(Clone, Copy)]
pub struct Placement<'a> {
    pub device: Option<&'a str>,
    pub peer_is_local: bool,
}

struct Process {
    child: Arc<Mutex<Child>>,
    control: UnixStream,
}

impl LocalRanks {
    /// Call this on the main thread: the ranks are killed when the calling thread ends.
    pub fn start(
        libraries: &[PathBuf],
        placement: Placement,
        deliver: impl Fn(Answer) + Clone + Send + 'static,
    ) -> Result<Self> {
        let mut ranks = Self(Vec::new());
        for (plugin, library) in libraries.iter().enumerate() {
            let deliver = deliver.clone();
            let deliver = move |reply| deliver(Answer { plugin, reply });
            let process = Process::start(library, placement, deliver);
            ranks.0.push(process.context("cannot start a rank")?);
        }
        Ok(ranks)
    }

    pub fn order(&self, plugin: usize, order: &Order) -> Result<()> {
        let process = self.0.get(plugin).context("there is no such plugin")?;
        // If the rank is gone, its reader thread reports that, with the reason.
        let _ = protocol::write(&process.control, order);
        Ok(())
    }
}

impl Drop for LocalRanks {
    fn drop(&mut self) {
        for process in &self.0 {
            let _ = process.control.shutdown(Shutdown::Write);
        }
        let deadline = Instant::now() + EXIT_TIMEOUT;
        for Process { child, .. } in &self.0 {
            while matches!(child.lock().try_wait(), Ok(None)) && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(2));
            }
            end(&mut child.lock());
        }
    }
}

impl Process {
    fn start(
        library: &Path,
        placement: Placement,
        deliver: impl Fn(Reply) + Send + 'static,
    ) -> Result<Self> {
        let (control, theirs) = UnixStream::pair()?;
        let mut replies = BufReader::new(control.try_clone()?);
        let mut command = Command::new(std::env::current_exe()?);
        let device = placement.device.map(|device| format!("--device={device}"));
        command.arg(RANK_COMMAND).args(device).arg("--");
        // What a plugin prints must not end up among the results.
        command
            .arg(library)
            .stdin(OwnedFd::from(theirs))
            .stdout(std::io::stderr());
        set_default(&mut command, "NCCL_DEBUG", "WARN");
        if placement.peer_is_local {
            set_default(&mut command, "NCCL_SOCKET_IFNAME", "lo");
        }
        let child = Arc::new(Mutex::new(command.spawn()?));

        let watched = Arc::clone(&child);
        thread::spawn(move || {
            while let Ok(Some(reply)) = protocol::read(&mut replies) {
                if matches!(reply, Reply::Failed(_)) {
                    return deliver(reply);
                }
                deliver(reply);
            }
            let status = end(&mut watched.lock());
            deliver(Reply::Failed(format!("the process ended ({status})")));
        });
        Ok(Self { child, control })
    }
}

fn set_default(command: &mut Command, variable: &str, value: &str) {
    if std::env::var_os(variable).is_none() {
        command.env(variable, value);
    }
}

/// Kills the child, and returns its exit status. A process that is already exiting keeps its own.
fn end(child: &mut Child) -> String {
    let _ = child.kill();
    child
        .wait()
        .map_or_else(|error| error.to_string(), |status| status.to_string())
}
