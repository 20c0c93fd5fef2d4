//! What the kernel says about devices.

use std::fs;
use std::path::{Path, PathBuf};

use super::netdev;
use crate::protocol::message::NicTraffic;

/// A path under `/sys`, or under `SYSFS_PATH`, which libibverbs honours too.
pub fn path(relative: impl AsRef<Path>) -> PathBuf {
    let root = std::env::var_os("SYSFS_PATH").filter(|root| !root.is_empty());
    Path::new(root.as_deref().unwrap_or("/sys".as_ref())).join(relative)
}

pub fn read(relative: &str) -> Option<String> {
    Some(fs::read_to_string(path(relative)).ok()?.trim().to_owned())
}

/// The devices of a class, such as `infiniband`.
pub fn devices(class: &str) -> Vec<String> {
    names_in(&path(format!("class/{class}")))
}

/// The sorted names of a directory's entries.
pub fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| Some(entry.ok()?.file_name().to_string_lossy().into_owned()))
        .collect();
    names.sort();
    names
}

pub fn driver(class: &str, device: &str) -> Option<String> {
    let link = fs::read_link(path(format!("class/{class}/{device}/device/driver"))).ok()?;
    Some(link.file_name()?.to_str()?.to_owned())
}

/// The InfiniBand port under an interface, as `ADAPTER:PORT`, if the interface is one of IPoIB.
pub fn ipoib_port(interface: &str) -> Option<String> {
    const ARPHRD_INFINIBAND: &str = "32";
    let file = |name| format!("class/net/{interface}/{name}");
    read(&file("type")).filter(|kind| kind == ARPHRD_INFINIBAND)?;
    let adapter = names_in(&path(file("device/infiniband")))
        .into_iter()
        .next()?;
    let port: u32 = read(&file("dev_port"))?.parse().ok()?;
    Some(format!("{adapter}:{}", port + 1))
}

/// How often the port's queue pairs have had to send again, if its driver counts that.
pub fn port_retries(adapter: &str, port: &str) -> Option<u64> {
    const COUNTERS: [&str; 6] = [
        // mlx5
        "local_ack_timeout_err",
        "packet_seq_err",
        "roce_adp_retrans",
        // bnxt_re
        "to_retransmits",
        "seq_err_naks_rcvd",
        // rxe
        "completer_retry_err",
    ];
    let directory = format!("class/infiniband/{adapter}/ports/{port}/hw_counters");
    let count = |name| read(&format!("{directory}/{name}"))?.parse().ok();
    let counts = COUNTERS.into_iter().filter_map(count);
    counts.reduce(u64::saturating_add)
}

/// A port without counters of its own, as Soft-RoCE's, sends through its interface.
pub fn port_traffic(adapter: &str, port: &str) -> Option<NicTraffic> {
    let file = |name| read(&format!("class/infiniband/{adapter}/ports/{port}/{name}"));
    // These two count words of four bytes.
    let bytes = |name| file(name)?.parse::<u64>().ok()?.checked_mul(4);
    match bytes("counters/port_rcv_data") {
        Some(received) => Some(NicTraffic {
            received,
            sent: bytes("counters/port_xmit_data")?,
        }),
        None => netdev::traffic(&file("gid_attrs/ndevs/0")?),
    }
}

/// Whether an interface is a PCI device or lies on top of one, as a bond or a VLAN does.
pub fn has_hardware(interface: &str) -> bool {
    let entries = names_in(&path(format!("class/net/{interface}")));
    let is_hardware = |entry: &String| match entry.strip_prefix("lower_") {
        Some(lower) => has_hardware(lower),
        None => entry == "device" && pci_path("net", interface).is_some(),
    };
    entries.iter().any(is_hardware)
}

/// The resolved directory of the PCI function that a device belongs to.
pub fn pci_path(class: &str, device: &str) -> Option<String> {
    let directory = fs::canonicalize(path(format!("class/{class}/{device}/device"))).ok()?;
    let is_function = |it: &&Path| is_bus_id(&it.file_name().unwrap_or_default().to_string_lossy());
    let function = directory.ancestors().find(is_function)?;
    Some(function.to_str()?.to_owned())
}

/// A PCI function's place in the host.
#[derive(PartialEq)]
pub struct PciFunction {
    /// The addresses of the bridges above the function from the root port down, and then its own.
    pub chain: Vec<String>,
    pub numa_node: Option<String>,
}

impl PciFunction {
    /// `directory` is resolved. Only the first function of its chain has to exist.
    pub fn at(directory: &str) -> Self {
        let name = |it: &Path| {
            it.file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned()
        };
        let ancestors = Path::new(directory).ancestors();
        let functions: Vec<_> = ancestors.filter(|it| is_bus_id(&name(it))).collect();
        let numa_node = |first: &&Path| fs::read_to_string(first.join("numa_node")).ok();
        Self {
            numa_node: functions.last().and_then(numa_node),
            chain: functions.into_iter().rev().map(name).collect(),
        }
    }

    /// The function at a PCI address such as `0000:3b:00.0`.
    pub fn with_address(address: &str) -> Option<Self> {
        let directory = fs::canonicalize(path("bus/pci/devices").join(address)).ok()?;
        Some(Self::at(directory.to_str()?))
    }
}

/// Whether `name` is a PCI address such as `0000:3b:00.0`. The domain may be longer.
fn is_bus_id(name: &str) -> bool {
    let shape = name.replace(|c: char| c.is_ascii_hexdigit(), "0");
    shape.starts_with("0000") && shape.trim_start_matches('0') == ":00:00.0"
}
