//! Checkouts and installs in temporary directories.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;
use testkit::paths;

pub const NAMES: [&str; 2] = ["libnccl-net-braid.so", "librccl-net-braid.so"];
pub const NOBODY: u32 = 65534;
/// Whatever a shell or a Dockerfile would act on.
pub const ODD: &str = r#"it's a "$HOME" `id` $(id) \n * ! é"#;

pub struct Layout {
    _directory: TempDir,
    pub root: PathBuf,
    pub braid: PathBuf,
    pub library: PathBuf,
}

impl Layout {
    pub fn checkout(directory: impl AsRef<Path>) -> Self {
        let directory = directory.as_ref();
        Self::new(&directory.join("braid"), &directory.join("libbraid.so"))
    }

    /// The library has NCCL's name, and RCCL's is a link to it.
    pub fn install(prefix: &str, lib: &str) -> Self {
        let (prefix, [nccl, rccl]) = (Path::new(prefix), NAMES);
        let layout = Self::new(&prefix.join("bin/braid"), &prefix.join(lib).join(nccl));
        std::os::unix::fs::symlink(nccl, layout.library.with_file_name(rccl)).unwrap();
        layout
    }

    fn new(braid: &Path, library: &Path) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        let (braid, library) = (root.join(braid), root.join(library));
        place(&paths::command(), &braid);
        place(&paths::plugin(), &library);
        place(&std::env::current_exe().unwrap(), &root.join("job"));
        for name in ["", "home"] {
            fs::create_dir_all(root.join(name)).unwrap();
            set_mode(&root.join(name), 0o755);
        }
        Self {
            _directory: directory,
            root,
            braid,
            library,
        }
    }

    /// With this layout's home, and none of the caller's settings.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("NCCL_SOCKET_IFNAME", "lo");
        command.env("PATH", "/usr/bin:/bin").current_dir(&self.root);
        command.env("HOME", self.root.join("home"));
        command
    }

    pub fn braid(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(&self.braid);
        command.args(arguments);
        command
    }

    /// `braid run` of a job that loads the plugin as `host` does.
    pub fn load(&self, host: &str) -> Command {
        self.braid(&["run", "--", "./job", "--as", host])
    }

    pub fn assert_loaded(&self, printed: &str) {
        let path = self.library.as_os_str().as_encoded_bytes();
        assert_eq!(printed.trim_end(), path.escape_ascii().to_string());
    }

    pub fn assert_loads(&self) {
        for host in ["nccl", "rccl"] {
            self.assert_loaded(&quietly(&mut self.load(host)));
        }
    }

    /// What `braid run` adds to the search path.
    pub fn directory(&self) -> PathBuf {
        let variables = variables(&quietly(&mut self.braid(&["run", "env"])));
        PathBuf::from(&variables["LD_LIBRARY_PATH"])
    }
}

/// Another process makes any copy: a file that we had open for writing during a fork would not run.
pub fn place(from: &Path, to: &Path) {
    fs::create_dir_all(to.parent().unwrap()).unwrap();
    if fs::hard_link(from, to).is_err() {
        quietly(Command::new("cp").args([from, to]));
    }
}

pub fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

pub fn needs_another_user() -> Option<&'static str> {
    let layout = Layout::checkout("release");
    let mut command = layout.braid(&["--version"]);
    let fails = command.uid(NOBODY).gid(NOBODY).output().is_err();
    fails.then_some("it needs root, and a build that another user may run")
}

/// The exit status, stdout and stderr.
pub fn outcome(command: &mut Command) -> (Option<i32>, String, String) {
    parts(command.output().unwrap())
}

pub fn parts(output: Output) -> (Option<i32>, String, String) {
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code(), stdout, stderr)
}

/// The output of a command that succeeds without a word on stderr.
pub fn quietly(command: &mut Command) -> String {
    let (status, stdout, stderr) = outcome(command);
    assert_eq!((status, &*stderr), (Some(0), ""), "{command:?}: {stdout}");
    stdout
}

/// Reads the output of `env`.
pub fn variables(listing: &str) -> BTreeMap<String, String> {
    let pairs = listing.lines().filter_map(|line| line.split_once('='));
    pairs
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}
