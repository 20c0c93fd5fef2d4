//! The NICs that the host is offered: RDMA ports if there are any, otherwise IP interfaces.

mod adapter;
mod gateways;
pub mod interface;
mod network;
mod partition;
mod port;
pub mod rdma;
pub mod skipped;
mod sources;
mod subnet;
mod topology;

use std::sync::Arc;

pub use adapter::{Adapter, DataDirect, GPU_DIRECT_ADVICE};
pub use interface::Interface;
pub use network::{Network, NicState};
pub use port::{OUT_OF_ORDER_RECEIVES, Port, PortAddress};
pub use rdma::MAX_PORTS;
pub use topology::{Affinity, Topology};

use crate::error::{Error, Result};
use crate::protocol::RAILS;
use crate::protocol::info::Fabric;
use crate::protocol::route::{NicId, NicSet};
use crate::settings::{GpuDirect, Placement, Settings};
use crate::sys::sysfs;

/// What NCCL assumes for an interface that has no speed.
const DEFAULT_MEGABITS: i32 = 10_000;

#[derive(Clone)]
pub struct Device {
    pub name: String,
    /// The name that the host is given in place of `name`.
    pub alias: Option<String>,
    pub pci_path: Option<String>,
    /// Devices equal in `guid` and `port_id` share one budget of bandwidth at the host.
    pub guid: u64,
    pub port_id: i32,
    pub megabits: i32,
    pub max_links: i32,
    pub placement: Placement,
    /// Numbers the host's planes in the order of its devices. 0 stands for no plane.
    pub plane_index: usize,
    pub fabric: Fabric,
    pub takes_gpu_pointers: bool,
    pub takes_dma_bufs: bool,
    /// Whether the adapter of any member uses Data Direct.
    pub uses_data_direct: bool,
    /// The physical devices that make up this one. A physical device has the number of its NIC.
    pub members: Vec<NicId>,
    pub is_virtual: bool,
    /// How the ports suit an endpoint's GPU. Only that endpoint's copy of the device has it set.
    pub affinity: Affinity,
}

impl Device {
    pub fn nics(&self) -> NicSet {
        self.members.iter().copied().collect()
    }

    pub fn takes_gpu_memory(&self) -> bool {
        self.takes_gpu_pointers || self.takes_dma_bufs
    }
}

pub fn discover(settings: &Arc<Settings>) -> Result<(Vec<Device>, Network)> {
    let (interfaces, selection) = interface::discover(settings)?;
    let (mut devices, ports): (Vec<_>, Vec<_>) = rdma_devices(settings)?.into_iter().unzip();
    if devices.is_empty() {
        let numbered = (0..).zip(&interfaces);
        devices.extend(numbered.map(|(index, interface)| ip_device(index, interface, settings)));
    }
    for (index, device) in (0..).zip(&mut devices) {
        device.members = vec![index];
    }
    let network = Network::new(settings.clone(), ports, interfaces, selection)?;
    Ok((devices, network))
}

/// Returns no device if the process is to run without RDMA.
fn rdma_devices(settings: &Settings) -> Result<Vec<(Device, Arc<Port>)>> {
    if !settings.allowed_transports().verbs {
        return Ok(Vec::new());
    }
    let survey = rdma::survey(settings)?;
    if let Some(warning) = &survey.library_warning {
        log::warn!("{warning}");
    }
    if let Some(warning) = survey.fallback(settings)? {
        log::warn!("{warning}");
    } else if !survey.passed_over.is_empty() {
        let reasons = skipped::explain(&survey.passed_over);
        log::info!("passing over: {}", reasons.join("; "));
    }
    Ok(survey.devices)
}

fn ip_device(index: u64, interface: &Interface, settings: &Settings) -> Device {
    Device {
        name: interface.name.clone(),
        alias: None,
        pci_path: sysfs::pci_path("net", &interface.name),
        guid: index,
        port_id: 0,
        megabits: interface.megabits().unwrap_or(DEFAULT_MEGABITS),
        max_links: 65_536,
        placement: Placement::default(),
        plane_index: 0,
        fabric: Fabric::Ip,
        takes_gpu_pointers: settings.gpu_direct == GpuDirect::On,
        takes_dma_bufs: false,
        uses_data_direct: false,
        members: Vec::new(),
        is_virtual: false,
        affinity: Affinity::default(),
    }
}

/// A longer name is replaced, since the host's limit is 255 bytes.
const MAX_NAME_BYTES: usize = 240;

/// Makes a virtual device, which will have the number `index`.
pub fn fuse(members: &[&Device], index: usize, settings: &Settings) -> Result<Device> {
    let indexes: Vec<_> = members.iter().flat_map(|it| it.members.clone()).collect();
    let is_repeated = |(at, index): (usize, _)| indexes[..at].contains(index);
    if !(1..=RAILS).contains(&members.len())
        || members.iter().any(|member| member.is_virtual)
        || indexes.iter().enumerate().any(is_repeated)
    {
        return Err(Error::usage(format!(
            "a fused device takes 1 to {RAILS} different physical devices; correct \
             NCCL_NET_FORCE_MERGE"
        )));
    }
    let first = members[0];
    let names: Vec<_> = members.iter().map(|member| member.name.as_str()).collect();
    let mut name = names.join("+");
    if members.len() > 1 && first.fabric != Fabric::Ip && !settings.ib_merge_nics {
        return Err(Error::usage(format!(
            "{name} is not fused, since NCCL_IB_MERGE_NICS=0"
        )));
    }
    if members.iter().any(|member| member.fabric != first.fabric) {
        return Err(Error::usage(format!(
            "{name} would fuse InfiniBand with RoCE; choose one with NCCL_IB_HCA, or set \
             NCCL_NET_MERGE_LEVEL=LOC"
        )));
    }
    if name.len() > MAX_NAME_BYTES {
        name = format!("fused{index}");
    }
    let speeds = members.iter().map(|member| member.megabits);
    // If the members have no PCI path, NCCL drops a new name from its topology and then finds no
    // network. Under a member's name, the device takes that member's place.
    let is_off_the_bus = members.iter().any(|member| member.pci_path.is_none());
    Ok(Device {
        name,
        alias: is_off_the_bus.then(|| first.name.clone()),
        pci_path: first.pci_path.clone(),
        placement: fused_placement(members),
        uses_data_direct: members.iter().any(|member| member.uses_data_direct),
        megabits: speeds.fold(0, i32::saturating_add),
        max_links: members.iter().map(|it| it.max_links).min().unwrap_or(0),
        takes_gpu_pointers: members.iter().all(|member| member.takes_gpu_pointers),
        takes_dma_bufs: members.iter().all(|member| member.takes_dma_bufs),
        members: indexes,
        is_virtual: true,
        affinity: Affinity::default(),
        ..*first
    })
}

/// As in NCCL, a fused device has a rail only if its members share one, and a plane of its own for
/// each set of planes.
fn fused_placement(members: &[&Device]) -> Placement {
    /// The bits below this one stand for the members' planes.
    const FUSED_BIT: usize = 14;
    let first = members[0];
    if members.len() == 1 || first.fabric == Fabric::Ip {
        return first.placement;
    }
    let has_one_rail = (members.iter()).all(|it| it.placement.rail == first.placement.rail);
    let add = |plane: i16, member: &&Device| {
        (member.plane_index < FUSED_BIT).then(|| plane | 1 << member.plane_index)
    };
    Placement {
        rail: first.placement.rail.filter(|_| has_one_rail),
        plane: members.iter().try_fold(1 << FUSED_BIT, add),
    }
}
