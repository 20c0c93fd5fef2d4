//! Starts the director of one run, and judges how it ends.

use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::RwLock;
use std::time::Duration;
use std::{env, io};

use crate::case::Run;
use crate::target::BUILTIN_VARIABLE;
use crate::wait::within;

pub const ROLE: &str = "--direct";

/// Far longer than the director's own patience, whose message says where it was stuck.
const LIMIT: Duration = Duration::from_secs(600);
const SHOWN_LINES: usize = 50;

/// Gives what the director and its ranks printed; after a failure, only the end of it.
pub fn launch(run: Run) -> Result<String, String> {
    static MACHINE: RwLock<()> = RwLock::new(());
    let _whole = run.case.is_greedy.then(|| MACHINE.write());
    let _share = (!run.case.is_greedy).then(|| MACHINE.read());
    let (succeeded, output) = supervise(run).map_err(|error| error.to_string())?;
    if succeeded {
        return Ok(output);
    }
    let lines: Vec<_> = output.lines().collect();
    Err(lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n"))
}

/// This program again, in a process that does not outlive the calling thread.
pub fn own_program() -> Command {
    bound_to_this_thread(&env::current_exe().unwrap())
}

pub fn bound_to_this_thread(program: &Path) -> Command {
    let mut command = Command::new(program);
    // SAFETY: `prctl` may be called between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        })
    };
    command
}

/// Where to find `ip`, `tc` and `nft`, which an ordinary user's path may leave out.
pub fn search_path() -> String {
    format!(
        "/usr/sbin:/usr/bin:/sbin:/bin:{}",
        env::var("PATH").unwrap_or_default()
    )
}

fn supervise(run: Run) -> io::Result<(bool, String)> {
    let mut file = tempfile::tempfile()?;
    let mut command = own_program();
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if (text.starts_with("NCCL_") || text.starts_with("BRAID_")) && text != BUILTIN_VARIABLE {
            command.env_remove(name);
        }
    }
    let mut director = command
        .args([ROLE, &run.name()])
        .envs(run.target.settings())
        .envs(run.case.settings.iter().copied())
        .env("PATH", search_path())
        // A backtrace would push the story out of the lines that are shown.
        .env("RUST_BACKTRACE", "0")
        .stdin(Stdio::null())
        .stdout(file.try_clone()?)
        .stderr(file.try_clone()?)
        .spawn()?;
    let in_time = within(LIMIT, || director.try_wait().transpose()).is_some();
    director.kill()?;
    let status = director.wait()?;
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    let mut output = String::from_utf8_lossy(&bytes).into_owned();
    if !in_time {
        output += &format!("still running after {LIMIT:?}");
    }
    Ok((status.success(), output))
}
