//! Compiles C programs and libraries.

use std::env;
use std::ffi::{CStr, CString, c_void};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::paths::{self, source};
use crate::process::run;

pub const STRICT: [&str; 4] = ["-Wall", "-Wextra", "-Werror", "-pedantic"];

/// A compiled program or shared library, in a directory that goes with it.
pub struct Binary {
    pub path: PathBuf,
    _directory: TempDir,
}

/// A shared library that stays loaded.
#[derive(Clone, Copy)]
pub struct Library(usize);

pub fn cc() -> Command {
    Command::new(env::var_os("CC").unwrap_or("cc".into()))
}

pub fn cxx() -> Command {
    Command::new(env::var_os("CXX").unwrap_or("c++".into()))
}

impl Binary {
    /// Runs a compiler that has all its arguments but the output.
    pub fn build(compiler: &mut Command) -> Self {
        Self::build_in(scratch(), compiler)
    }

    pub fn shared_library(source: impl AsRef<Path>) -> Self {
        let flags = ["-O1", "-shared", "-fPIC", "-ldl"];
        Self::build(cc().arg(source.as_ref()).args(flags))
    }

    /// Builds a program against the library, as `docs/library.md` tells users to.
    pub fn with_braid(sources: &[PathBuf]) -> Self {
        let directory = scratch();
        let link = directory.path().join("libnccl-net-braid.so");
        symlink(paths::plugin(), link).unwrap();
        let mut compiler = cc();
        compiler.args(STRICT).args(["-std=c99", "-pthread", "-I"]);
        compiler.arg(source("include")).args(sources);
        compiler.args(env::var("LDFLAGS").unwrap_or_default().split_whitespace());
        compiler.arg("-L").arg(directory.path());
        compiler.args(["-lnccl-net-braid", "-Wl,-rpath,$ORIGIN"]);
        Self::build_in(directory, &mut compiler)
    }

    /// Returns a command that runs the program on loopback, with none of the caller's settings.
    pub fn over(&self, transports: &str) -> Command {
        let mut command = Command::new(&self.path);
        command.env_clear().env("NCCL_SOCKET_IFNAME", "lo");
        command.env("BRAID_TRANSPORTS", transports);
        command
    }

    fn build_in(directory: TempDir, compiler: &mut Command) -> Self {
        let path = directory.path().join("binary");
        run(compiler.arg("-o").arg(&path));
        Self {
            path,
            _directory: directory,
        }
    }
}

impl Library {
    pub fn load(path: &Path) -> Self {
        let path = CString::new(path.to_str().unwrap()).unwrap();
        // SAFETY: the tests load only their own libraries, whose initialisers are harmless.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
        assert!(!handle.is_null(), "cannot load {path:?}");
        Self(handle as usize)
    }

    /// # Safety
    /// `F` must be the type of a pointer to the named function.
    pub unsafe fn function<F>(self, name: &CStr) -> F {
        // SAFETY: the handle is never closed, and `F` is a function pointer of the right type.
        unsafe {
            let address = libc::dlsym(self.0 as *mut c_void, name.as_ptr());
            assert!(!address.is_null(), "no {name:?}");
            std::mem::transmute_copy(&address)
        }
    }
}

/// Makes a temporary directory beside the build, since `/tmp` may forbid programs to run.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in(paths::beside_this_program(".")).unwrap()
}
