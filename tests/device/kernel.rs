//! `braid_device.h`, compiled for the host. A thread that calls it plays a kernel's.

use std::process::Command;

use testkit::c::{Binary, Library, cc, cxx};
use testkit::{paths, process};

pub const FOREVER: u64 = u64::MAX;

/// `braid_device_status_t`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub enum Status {
    Ok,
    Timeout,
    Failed,
}

/// The functions of c/kernel.c. The first argument of each is a live device handle.
pub struct Kernel {
    pub wait_for: extern "C" fn(usize, u64) -> Status,
    pub write: extern "C" fn(usize, u32, usize, u32, usize, usize) -> Status,
    pub add: extern "C" fn(usize, u32, usize, u64) -> Status,
    pub signal: extern "C" fn(usize, u32) -> Status,
    pub flush_for: extern "C" fn(usize, u64) -> Status,
}

impl Kernel {
    pub fn load() -> Self {
        let binary = Binary::build(compiler(cc(), "-std=c11").args(["-O1", "-shared", "-fPIC"]));
        let library = Library::load(&binary.path);
        // SAFETY: the library is ours, and each field has the type of its function.
        unsafe {
            Self {
                wait_for: library.function(c"wait_for"),
                write: library.function(c"start_write"),
                add: library.function(c"start_add"),
                signal: library.function(c"start_signal"),
                flush_for: library.function(c"flush_for"),
            }
        }
    }
}

pub fn the_header_is_cpp_too() {
    process::run(compiler(cxx(), "-std=c++11").arg("-fsyntax-only"));
}

fn compiler(mut command: Command, standard: &str) -> Command {
    command.current_dir(paths::source(""));
    command.args([standard, "-Wall", "-Wextra", "-Wpedantic", "-Werror"]);
    command.args(["-Iinclude", "tests/device/c/kernel.c"]);
    command
}
