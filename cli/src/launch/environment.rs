//! The variables to set, and their conflicts with those that are set already.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use super::notice;

pub const SEARCH_PATH: &str = "LD_LIBRARY_PATH";

type Setting = (&'static str, &'static str);

const ALWAYS: [Setting; 3] = [
    // The value is a name, since NCCL takes no path before 2.21.
    ("NCCL_NET_PLUGIN", "braid"),
    // Without this variable, NCCL silently falls back to its own transports.
    ("NCCL_NET", "braid"),
    // NCCL 2.28 and 2.29 forget the name of a plugin that they unload.
    ("NCCL_NET_PLUGIN_REF_COUNT", "1"),
];

const GPU_DIRECT: [Setting; 3] = [
    ("BRAID_GPU_DIRECT", "on"),
    ("NCCL_NET_GDR_LEVEL", "SYS"),
    // Before Ampere, NCCL would still send from host memory.
    ("NCCL_NET_GDR_READ", "1"),
];

#[derive(clap::Args)]
pub struct Choices {
    /// Have NCCL hand over GPU buffers even without RDMA, as CUDA IPC between containers needs
    #[arg(long)]
    gpu_direct: bool,
}

impl Choices {
    pub fn settings(&self) -> Vec<Setting> {
        let optional = GPU_DIRECT.into_iter().filter(|_| self.gpu_direct);
        ALWAYS.into_iter().chain(optional).collect()
    }

    pub fn report_conflicts(&self) {
        for (name, value) in self.settings() {
            if let Some(old) = current(name).filter(|old| old != value) {
                notice(&format!("{name}={value} replaces {name}={old}"));
            }
        }
        if let Some(obstacle) = cuda_ipc_obstacle().filter(|_| self.gpu_direct) {
            notice(&format!("CUDA IPC stays off, because {obstacle}"));
        }
    }
}

/// Names a variable that keeps CUDA IPC off. Both govern other transports too, so neither is
/// overridden.
fn cuda_ipc_obstacle() -> Option<&'static str> {
    match current("BRAID_TRANSPORTS") {
        Some(list) if list.to_lowercase().contains("cuda") => None,
        Some(_) => Some("BRAID_TRANSPORTS leaves it out: add cuda-ipc there"),
        None => current("NCCL_P2P_DISABLE")
            .filter(|value| value != "0")
            .map(|_| "NCCL_P2P_DISABLE is set: unset it, or list cuda-ipc in BRAID_TRANSPORTS"),
    }
}

/// As in NCCL, an empty value is the same as none.
pub fn current(name: &str) -> Option<String> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into())
}

/// Returns `directory` followed by the current path. Empty entries are dropped, since they make the
/// loader search the working directory.
pub fn search_path(directory: &str) -> OsString {
    let old = env::var_os(SEARCH_PATH).unwrap_or_default();
    let mut path = OsString::from(directory);
    for entry in old.as_bytes().split(|byte| b":;".contains(byte)) {
        if !entry.is_empty() && entry != directory.as_bytes() {
            path.push(":");
            path.push(OsStr::from_bytes(entry));
        }
    }
    path
}
