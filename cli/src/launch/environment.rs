//! The variables to set, and their conflicts with those that are set already.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use braid::tools::profile::Profile;

use super::{notice, profile};
use crate::doctor::Sources;

pub const SEARCH_PATH: &str = "LD_LIBRARY_PATH";

pub type Setting = (&'static str, String);

const ALWAYS: [(&str, &str); 3] = [
    // The value is a name, since NCCL takes no path before 2.21.
    ("NCCL_NET_PLUGIN", "braid"),
    // Without this variable, NCCL silently falls back to its own transports.
    ("NCCL_NET", "braid"),
    // NCCL 2.28 and 2.29 forget the name of a plugin that they unload.
    ("NCCL_NET_PLUGIN_REF_COUNT", "1"),
];

const GPU_DIRECT: [(&str, &str); 3] = [
    ("BRAID_GPU_DIRECT", "on"),
    ("NCCL_NET_GDR_LEVEL", "SYS"),
    // Before Ampere, NCCL would still send from host memory.
    ("NCCL_NET_GDR_READ", "1"),
];

#[derive(clap::Args)]
pub struct Choices {
    /// Tune NCCL for a kind of network; give every rank the same [default: BRAID_PROFILE]
    #[arg(long, value_name = "NAME", value_parser = profile::Parser)]
    profile: Option<Profile>,

    /// Have NCCL hand over GPU buffers even without RDMA, as CUDA IPC between containers needs.
    /// Without another profile, this implies cuda-ipc, which in turn implies this
    #[arg(long)]
    gpu_direct: bool,
}

impl Choices {
    /// The variables for a job that starts from this environment. Conflicts with that go to stderr.
    pub fn settings_here(&self) -> Result<Vec<Setting>> {
        let (sources, _) = Sources::gather();
        let inherited = profile::inherited(&sources);
        let chosen = self.profile(match self.profile {
            None => inherited?,
            Some(chosen) => {
                let is_same = inherited.is_ok_and(|it| it == Some(chosen));
                if let Some(old) = current(profile::VARIABLE).filter(|_| !is_same) {
                    report_replacement(profile::VARIABLE, chosen.name(), &old);
                }
                None
            }
        });
        for (name, value) in self.required(chosen) {
            if let Some(old) = current(name).filter(|old| old != value) {
                report_replacement(name, value, &old);
            }
        }
        if let Some(obstacle) = cuda_ipc_obstacle().filter(|_| self.is_gpu_direct(chosen)) {
            notice(&format!("CUDA IPC stays off, because {obstacle}"));
        }
        Ok(self.settings(chosen, &sources))
    }

    /// The variables for an image, in which nothing of this environment holds.
    pub fn settings_for_image(&self) -> Vec<Setting> {
        self.settings(self.profile(None), &Sources::default())
    }

    fn settings(&self, chosen: Option<Profile>, sources: &Sources) -> Vec<Setting> {
        let required = self
            .required(chosen)
            .map(|(name, value)| (name, value.into()));
        let tuned = chosen.map(|chosen| profile::settings(chosen, sources));
        required.chain(tuned.unwrap_or_default()).collect()
    }

    fn profile(&self, inherited: Option<Profile>) -> Option<Profile> {
        let implied = self.gpu_direct.then_some(Profile::CudaIpc);
        self.profile.or(inherited).or(implied)
    }

    fn is_gpu_direct(&self, chosen: Option<Profile>) -> bool {
        self.gpu_direct || chosen == Some(Profile::CudaIpc)
    }

    /// The variables that replace the user's own.
    fn required(
        &self,
        chosen: Option<Profile>,
    ) -> impl Iterator<Item = (&'static str, &'static str)> {
        let optional = self.is_gpu_direct(chosen).then_some(GPU_DIRECT);
        ALWAYS.into_iter().chain(optional.into_iter().flatten())
    }
}

fn report_replacement(name: &str, value: &str, old: &str) {
    notice(&format!("{name}={value} replaces {name}={old}"));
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
