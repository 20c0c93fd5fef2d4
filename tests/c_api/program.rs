//! Builds C programs against the library, and runs them.

use std::env;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

pub const STRICT: [&str; 4] = ["-Wall", "-Wextra", "-Werror", "-pedantic"];

pub struct Program(TempDir);

pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// `cargo test` leaves it beside the tests.
pub fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libbraid.so")
}

pub fn compiler(variable: &str, default: &str) -> Command {
    Command::new(env::var_os(variable).unwrap_or(default.into()))
}

/// Its standard output. It must succeed.
pub fn run(command: &mut Command) -> String {
    let output = (command.output()).unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    let status = output.status;
    assert!(status.success(), "{command:?}: {status}\n{stdout}{stderr}");
    stdout.into_owned()
}

impl Program {
    /// As `docs/c-api.md` tells users to.
    pub fn build(sources: &[PathBuf]) -> Self {
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = dir.path();
        symlink(library(), path.join("libnccl-net-braid.so")).unwrap();
        run(compiler("CC", "cc")
            .args(STRICT)
            .args(["-std=c99", "-pthread", "-I"])
            .arg(source("include"))
            .args(sources)
            .args(env::var("LDFLAGS").unwrap_or_default().split_whitespace())
            .arg("-L")
            .arg(path)
            .args(["-lnccl-net-braid", "-Wl,-rpath,$ORIGIN", "-o"])
            .arg(path.join("program")));
        Self(dir)
    }

    /// On loopback, with no other setting of the caller's.
    pub fn over(&self, transport: &str) -> Command {
        let mut command = Command::new(self.0.path().join("program"));
        command.env_clear().env("NCCL_SOCKET_IFNAME", "lo");
        command.env("BRAID_TRANSPORTS", transport);
        command
    }
}
