//! Where the programs and libraries under test are.

use std::env;
use std::path::{Path, PathBuf};

pub const NO_NCCL_TRANSPORTS: &str = "set NCCL_BUILTIN_DIR to the output of scripts/nccl-builtin";
pub const PLUGIN_VARIABLE: &str = "BRAID_TEST_LIBRARY";

/// Returns the full path of a file in the checkout.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// Returns a path in this program's directory, which is on the same file system as the build.
pub fn beside_this_program(name: &str) -> PathBuf {
    env::current_exe().unwrap().with_file_name(name)
}

/// The plugin that cargo built for this program, unless [`PLUGIN_VARIABLE`] names another.
pub fn plugin() -> PathBuf {
    env::var_os(PLUGIN_VARIABLE).map_or_else(|| beside_this_program("libbraid.so"), PathBuf::from)
}

/// The `braid` command. Scripts that copy a suite elsewhere put the command beside it.
pub fn command() -> PathBuf {
    let copy = Some(beside_this_program("braid")).filter(|copy| copy.is_file());
    copy.unwrap_or_else(|| beside_this_program("../braid"))
}

/// `cargo test` builds the examples, unless it is given `--test`.
pub fn example(name: &str) -> PathBuf {
    let path = beside_this_program("../examples").join(name);
    assert!(path.exists(), "build the examples: cargo build --examples");
    path
}

/// NCCL's own transport `socket` or `ib`, as a plugin.
pub fn nccl_transport(name: &str) -> Option<PathBuf> {
    let directory = PathBuf::from(env::var_os("NCCL_BUILTIN_DIR")?);
    Some(directory.join(format!("libnccl-net-{name}.so")))
}
