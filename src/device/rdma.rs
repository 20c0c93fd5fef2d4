//! Finds RDMA ports, and gives them the names, order and properties that NCCL would.

use std::io;
use std::sync::Arc;

use super::skipped::{self, Reason, Skipped};
use super::{Adapter, DataDirect, Device, Port};
use crate::error::{Error, Result};
use crate::protocol::info::Fabric;
use crate::settings::{GpuDirect, Placement, Settings};
use crate::sys::verbs::bindings::*;
use crate::sys::verbs::{Context, DeviceList, ListedDevice, Verbs};
use crate::sys::{gpu, sysfs};

pub const MAX_PORTS: usize = 32;
const FOREIGN_DRIVERS: [&str; 2] = ["efa", "usnic_verbs"];
const NO_HARDWARE: &str = "this host has no RDMA device";

/// The RDMA ports that discovery found, and the hardware that it skipped.
#[derive(Default)]
pub struct Survey {
    pub devices: Vec<(Device, Arc<Port>)>,
    pub passed_over: Vec<Skipped>,
    /// Why the library that `NCCL_IBVERBS_LIB` names is not the one in use.
    pub library_warning: Option<String>,
}

pub fn survey(settings: &Settings) -> Result<Survey> {
    let mut survey = Survey::default();
    // Containers often see the host's devices in sysfs without being able to open them.
    let mut unlisted = sysfs::devices("infiniband");
    let mut loaded = Verbs::load(settings.ib_library.as_deref());
    if let (Err(error), Some(_)) = (&loaded, &settings.ib_library) {
        survey.library_warning = Some(format!("{error}. The system's library is tried instead"));
        loaded = Verbs::load(None);
    }
    let no_library = match loaded {
        Ok(verbs) => {
            for listed in DeviceList::new(verbs).iter().flat_map(DeviceList::iter) {
                let name = listed.name();
                unlisted.retain(|other| *other != name);
                if !listed.is_ib_transport() || has_foreign_driver(&name) {
                    survey.skip_adapter(foreign(&name), name, settings);
                } else if let Err(cause) = survey.add_adapter(&listed, settings) {
                    survey.skip_adapter(Reason::CannotOpen(cause.to_string()), name, settings);
                }
            }
            None
        }
        Err(error) => Some(Reason::NoLibrary(error.to_string())),
    };
    for name in unlisted {
        let reason = match &no_library {
            _ if has_foreign_driver(&name) => foreign(&name),
            Some(reason) => reason.clone(),
            None => Reason::unlisted(&name),
        };
        survey.skip_adapter(reason, name, settings);
    }
    // Slingshot NICs are a class of their own.
    for name in sysfs::devices("cxi") {
        survey.skip_adapter(foreign(&name), name, settings);
    }
    arrange(&mut survey.devices, settings);
    Ok(survey)
}

impl Survey {
    /// Returns a warning if TCP has to replace RDMA, and an error if TCP is not allowed to.
    pub fn fallback(&self, settings: &Settings) -> Result<Option<String>> {
        if !self.devices.is_empty() {
            return Ok(None);
        }
        let reasons = self.why_no_port(settings);
        if !settings.works_without_rdma() {
            return Err(Error::usage(format!(
                "BRAID_TRANSPORTS allows only verbs, and no RDMA port is usable: {}",
                reasons.as_deref().unwrap_or(NO_HARDWARE)
            )));
        }
        let Some(reasons) = reasons else {
            return Ok(None);
        };
        let has_foreign = self.passed_over.iter().any(|it| it.reason.is_foreign());
        if has_foreign && settings.transports.is_none() {
            return Err(Error::usage(format!(
                "declining, since TCP would be far slower than this host's RDMA hardware: \
                 {reasons}. Use its vendor's plugin, or set BRAID_TRANSPORTS=tcp"
            )));
        }
        Ok(Some(format!(
            "using TCP, since no RDMA port is usable: {reasons}. BRAID_TRANSPORTS=tcp silences this"
        )))
    }

    /// Explains why no port is usable. `None` if there is no RDMA hardware and no setting expects
    /// any.
    fn why_no_port(&self, settings: &Settings) -> Option<String> {
        let names: Vec<_> = self.passed_over.iter().map(|it| &*it.name).collect();
        let are_filtered = self.passed_over.iter().all(|it| it.reason.is_filter());
        match &settings.ib_hca {
            Some(filter) if names.is_empty() && !filter.excludes() => Some(format!(
                "NCCL_IB_HCA={filter} matches nothing, since {NO_HARDWARE}; unset it, or load the \
                 adapter's driver"
            )),
            _ if names.is_empty() => None,
            Some(filter) if are_filtered => Some(format!(
                "NCCL_IB_HCA={filter} matches nothing; choose among: {}",
                names.join(", ")
            )),
            _ => Some(skipped::explain(&self.passed_over).join("; ")),
        }
    }

    /// Records a skipped adapter. If the filter excludes it anyway, that is the reason given.
    fn skip_adapter(&mut self, reason: Reason, name: String, settings: &Settings) {
        let reason = match &settings.ib_hca {
            Some(filter) if filter.admit(&name, None).is_none() => {
                Reason::Filtered(filter.to_string())
            }
            _ => reason,
        };
        self.passed_over.push(Skipped { name, reason });
    }

    /// An adapter that is offered with and without Data Direct is opened twice, since its
    /// registrations for the two differ.
    fn add_adapter(&mut self, listed: &ListedDevice, settings: &Settings) -> io::Result<()> {
        let open = |slot, data_direct| {
            let assumed = assumes_peer_memory(settings);
            io::Result::Ok(Adapter::new(listed.open()?, slot, assumed, data_direct))
        };
        let first = match settings.ib_data_direct {
            1 => DataDirect::On,
            _ => DataDirect::Off,
        };
        let before = self.devices.len();
        let adapter = open(before, first)?;
        let has_twin = settings.ib_data_direct == 2 && adapter.data_direct_function.is_some();
        self.add_ports(adapter, settings)?;
        if has_twin && self.devices.len() > before {
            self.add_ports(open(self.devices.len(), DataDirect::Twin)?, settings)?;
        }
        Ok(())
    }

    fn add_ports(&mut self, adapter: Adapter, settings: &Settings) -> io::Result<()> {
        let attributes = adapter.context.attributes()?;
        let (adapter, before) = (Arc::new(adapter), self.devices.len());
        let (name, device_name) = (adapter.name(), adapter.device_name());
        for number in 1..=attributes.phys_port_cnt {
            let has_room = self.devices.len() < MAX_PORTS;
            let usable = usable(&adapter.context, number, settings)
                .and_then(|usable| has_room.then_some(usable).ok_or(Reason::PastLimit));
            let (port, fabric, placement) = match usable {
                Ok(usable) => usable,
                Err(reason) => {
                    let name = format!("{name}:{number}");
                    self.passed_over.push(Skipped { name, reason });
                    continue;
                }
            };
            let effective = settings
                .ib_query_port_speed
                .then(|| adapter.context.effective_speed(number))
                .flatten();
            let takes_gpu = settings.gpu_direct != GpuDirect::Off;
            let device = Device {
                alias: None,
                // The host's topology needs a name for each port.
                name: if self.devices.len() == before {
                    device_name.clone()
                } else {
                    format!("{device_name}:{number}")
                },
                pci_path: sysfs::pci_path("infiniband", name),
                guid: attributes.sys_image_guid,
                port_id: number.into(),
                megabits: effective
                    .and_then(|speed| speed.try_into().ok())
                    .unwrap_or_else(|| nominal_speed(&port)),
                max_links: attributes.max_qp,
                placement,
                fabric,
                takes_gpu_pointers: settings.gpu_direct == GpuDirect::On
                    || takes_gpu && adapter.registers_peer_memory,
                takes_dma_bufs: takes_gpu && adapter.registers_dma_bufs,
                uses_data_direct: adapter.uses_data_direct(),
                plane_index: 0,
                members: Vec::new(),
                is_virtual: false,
                affinity: Default::default(),
            };
            let port = Port::new(adapter.clone(), number, fabric);
            self.devices.push((device, Arc::new(port)));
        }
        Ok(())
    }
}

/// Whether the settings could admit a port of the adapter, so that opening it is worthwhile.
pub fn may_have_ports(name: &str, settings: &Settings) -> bool {
    let is_admitted = |number| placement(name, number, settings).is_ok();
    (1..=u8::MAX).any(is_admitted) && !has_foreign_driver(name)
}

/// Opens one adapter after `init`. The call may block.
pub fn open(verbs: Verbs, name: &str, slot: usize, settings: &Settings) -> Option<Adapter> {
    let list = DeviceList::new(verbs)?;
    let listed = (list.iter()).find(|it| it.name() == name && it.is_ib_transport())?;
    let context = listed.open().ok()?;
    let data_direct = match settings.ib_data_direct {
        0 => DataDirect::Off,
        _ => DataDirect::On,
    };
    let assumed = assumes_peer_memory(settings);
    Some(Adapter::new(context, slot, assumed, data_direct))
}

/// The adapter's ports that are `wanted` and that the settings admit, whether active or not.
pub fn ports_of(
    adapter: &Arc<Adapter>,
    wanted: impl Fn(u8) -> bool,
    settings: &Settings,
) -> Vec<Port> {
    let count = (adapter.context.attributes()).map_or(0, |it| it.phys_port_cnt);
    let port = |number| {
        placement(adapter.name(), number, settings).ok()?;
        let fabric = fabric_of(&adapter.context.port(number).ok()?)?;
        Some(Port::new(adapter.clone(), number, fabric))
    };
    let numbers = (1..=count).filter(|&number| wanted(number));
    numbers.filter_map(port).collect()
}

fn assumes_peer_memory(settings: &Settings) -> bool {
    settings.hip_assumes_peer_memory == Some(1) && gpu::is_hip()
}

fn placement(name: &str, port: u8, settings: &Settings) -> std::result::Result<Placement, Reason> {
    match &settings.ib_hca {
        Some(filter) => filter
            .admit(name, Some(port))
            .ok_or_else(|| Reason::Filtered(filter.to_string())),
        None => Ok(Placement::default()),
    }
}

fn fabric_of(port: &ibv_port_attr) -> Option<Fabric> {
    match port.link_layer.into() {
        IBV_LINK_LAYER_INFINIBAND => Some(Fabric::InfiniBand),
        IBV_LINK_LAYER_ETHERNET => Some(Fabric::RoCE),
        _ => None,
    }
}

fn usable(
    context: &Context,
    number: u8,
    settings: &Settings,
) -> std::result::Result<(ibv_port_attr, Fabric, Placement), Reason> {
    let placement = placement(context.name(), number, settings)?;
    let port = context
        .port(number)
        .map_err(|cause| Reason::CannotQuery(cause.to_string()))?;
    if port.state != IBV_PORT_ACTIVE {
        return Err(Reason::inactive(port.state));
    }
    let fabric = fabric_of(&port).ok_or(Reason::UnknownLink)?;
    Ok((port, fabric, placement))
}

fn foreign(name: &str) -> Reason {
    let driver = sysfs::driver("infiniband", name);
    Reason::Foreign { driver }
}

fn has_foreign_driver(name: &str) -> bool {
    sysfs::driver("infiniband", name)
        .is_some_and(|driver| FOREIGN_DRIVERS.contains(&driver.as_str()))
}

/// The port's speed in Mbit/s. Its width and its lane speed are both one-bit masks.
pub(super) fn nominal_speed(port: &ibv_port_attr) -> i32 {
    const LANES: [i32; 5] = [1, 4, 8, 12, 2];
    const LANE_SPEEDS: [i32; 9] = [
        2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000,
    ];
    let pick =
        |table: &[i32], mask: u32| table[(mask.trailing_zeros() as usize).min(table.len() - 1)];
    let speed = match port.active_speed_ex {
        0 => port.active_speed.into(),
        speed => speed,
    };
    pick(&LANES, port.active_width.into()) * pick(&LANE_SPEEDS, speed)
}

/// Sorts by PCI address, and then reports the functions of one card as ports at one address. A
/// device that uses Data Direct is sorted by its adapter's address, and reported at that function's.
fn arrange(devices: &mut [(Device, Arc<Port>)], settings: &Settings) {
    if settings.ib_pci_order {
        devices.sort_by_cached_key(|(device, _)| {
            let path = device.pci_path.as_ref();
            let bus_id = path.and_then(|path| path.rsplit('/').next());
            (bus_id.is_none(), bus_id.map(|id| (id.len(), id.to_owned())))
        });
    }
    let first_function = if settings.ib_merge_vfs { "00.0" } else { "0" };
    let mut planes = vec![None];
    for index in 0..devices.len() {
        let (earlier, [(device, port), ..]) = devices.split_at_mut(index) else {
            continue;
        };
        if !planes.contains(&device.placement.plane) {
            planes.push(device.placement.plane);
        }
        device.plane_index = planes
            .iter()
            .take_while(|it| **it != device.placement.plane)
            .count();
        if port.adapter.uses_data_direct() {
            device.pci_path = port.adapter.data_direct_function.clone();
        } else if let Some(path) = &mut device.pci_path {
            path.replace_range(path.len() - first_function.len().., first_function);
        }
        if let Some(path) = &device.pci_path {
            let paths = earlier.iter().flat_map(|(other, _)| &other.pci_path);
            let card =
                |path: &str| path[..path.len().saturating_sub(first_function.len())].to_owned();
            device.port_id += paths.filter(|other| card(other) == card(path)).count() as i32;
        }
    }
}
