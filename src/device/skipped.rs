//! Why RDMA hardware is skipped, and the fix. The log and `braid doctor` both use these texts.

use std::fmt;
use std::path::{Path, PathBuf};

use super::MAX_PORTS;
use crate::sys::sysfs;
use crate::sys::verbs::bindings::*;

pub const CHECK_THE_CABLE: &str = "check its cable and switch port";
const DEVICE_FILES: &str = "/dev/infiniband";

pub struct Skipped {
    /// The name of an adapter, or `ADAPTER:PORT`.
    pub name: String,
    pub reason: Reason,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Reason {
    Filtered(String),
    NoLibrary(String),
    NoDeviceFile(PathBuf),
    NoProvider,
    CannotOpen(String),
    CannotQuery(String),
    Down,
    NoSubnetManager,
    UnknownLink,
    Foreign { driver: Option<String> },
    PastLimit,
}

impl Reason {
    /// The reason for an adapter that the kernel has and libibverbs does not list.
    pub fn unlisted(adapter: &str) -> Self {
        let belongs = |file: &String| {
            let owner = sysfs::read(&format!("class/infiniband_verbs/{file}/ibdev"));
            owner.is_some_and(|owner| owner == adapter)
        };
        let directory = Path::new(DEVICE_FILES);
        let file = sysfs::devices("infiniband_verbs").into_iter().find(belongs);
        let file = file.map(|file| directory.join(file));
        let mut needed = [directory.to_owned()].into_iter().chain(file);
        (needed.find(|path| !path.exists())).map_or(Self::NoProvider, Self::NoDeviceFile)
    }

    pub fn inactive(state: ibv_port_state) -> Self {
        match state {
            IBV_PORT_INIT | IBV_PORT_ARMED => Self::NoSubnetManager,
            _ => Self::Down,
        }
    }

    pub fn is_filter(&self) -> bool {
        matches!(self, Self::Filtered(_))
    }

    pub fn is_foreign(&self) -> bool {
        matches!(self, Self::Foreign { .. })
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Filtered(filter) => write!(f, "left out by NCCL_IB_HCA={filter}"),
            Self::NoLibrary(error) => f.write_str(error),
            Self::NoDeviceFile(path) => write!(
                f,
                "{} is missing; start the container with --device {DEVICE_FILES}, or on a host \
                 run modprobe ib_uverbs",
                path.display()
            ),
            Self::NoProvider => f.write_str(
                "libibverbs has no driver for it; install ibverbs-providers, or the vendor's",
            ),
            Self::CannotOpen(cause) => write!(
                f,
                "it cannot be opened ({cause}); let this user and container read and write \
                 {DEVICE_FILES}"
            ),
            Self::CannotQuery(cause) => {
                write!(f, "it cannot be queried ({cause}); see the kernel's log")
            }
            Self::Down => write!(f, "the port is down; {CHECK_THE_CABLE}"),
            Self::NoSubnetManager => f.write_str(
                "the port has a link and is not active; start a subnet manager, such as opensm",
            ),
            Self::UnknownLink => f.write_str("the port is neither InfiniBand nor Ethernet"),
            Self::Foreign { driver } => write!(
                f,
                "it is neither InfiniBand nor RoCE{}, and Braid cannot drive EFA, iWARP or the like",
                (driver.as_ref()).map_or(String::new(), |driver| format!(" (driver {driver})"))
            ),
            Self::PastLimit => write!(
                f,
                "past the limit of {MAX_PORTS} ports; choose with NCCL_IB_HCA"
            ),
        }
    }
}

/// Returns one line for each reason, with the names that it applies to.
pub fn explain<'a>(skipped: impl IntoIterator<Item = &'a Skipped>) -> Vec<String> {
    let mut groups = Vec::<(&Reason, Vec<&str>)>::new();
    for Skipped { name, reason } in skipped {
        match groups.iter_mut().find(|group| group.0 == reason) {
            Some((_, names)) => names.push(name),
            None => groups.push((reason, vec![name])),
        }
    }
    let line = |(reason, names): (_, Vec<_>)| format!("{}: {reason}", names.join(", "));
    groups.into_iter().map(line).collect()
}
