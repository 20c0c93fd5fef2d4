//! Runs each case in a process of its own, since a plugin reads its settings only once.

use std::io::{Read, Seek};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use libtest_mimic::Failed;

const CASE_VARIABLE: &str = "BRAID_TEST_CASE";
const TIME_LIMIT: Duration = Duration::from_secs(if cfg!(sanitized) { 240 } else { 60 });

/// The plugin under test: `BRAID_TEST_LIBRARY`, or the one that cargo built beside this binary.
pub fn plugin_path() -> PathBuf {
    let built = || env::current_exe().unwrap().with_file_name("libbraid.so");
    env::var_os("BRAID_TEST_LIBRARY").map_or_else(built, PathBuf::from)
}

/// The name that [`command`] gave to this process, if it is such a child.
pub fn requested_case() -> Option<String> {
    env::var(CASE_VARIABLE).ok()
}

/// This binary again, on loopback and free of the caller's settings.
pub fn command(case: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        let setting = ["NCCL_", "BRAID_", "MOCK_"].map(|prefix| text.starts_with(prefix));
        if setting.contains(&true) && !text.starts_with("BRAID_TEST_") {
            command.env_remove(&name);
        }
    }
    command.env(CASE_VARIABLE, case);
    command.env("NCCL_SOCKET_IFNAME", "lo");
    command.env("NCCL_SHM_DISABLE", "1");
    command.env("NCCL_P2P_DISABLE", "1");
    command.env("BRAID_TEST_MOCK_DIR", super::library_dir());
    command
}

/// Runs a case to its end. If it fails, the error is its output.
pub fn run(mut command: Command) -> Result<(), Failed> {
    let mut output = tempfile::tempfile()?;
    command.stdout(output.try_clone()?);
    let mut child = command.stderr(output.try_clone()?).spawn()?;
    let deadline = Instant::now() + TIME_LIMIT;
    let verdict = loop {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => break status.to_string(),
            None if Instant::now() < deadline => thread::sleep(Duration::from_millis(2)),
            None => {
                child.kill()?;
                child.wait()?;
                break format!("still running after {TIME_LIMIT:?}");
            }
        }
    };
    let mut text = Vec::new();
    output.rewind()?;
    output.read_to_end(&mut text)?;
    Err(format!("{verdict}\n{}", String::from_utf8_lossy(&text)).into())
}
