//! What one process sees: its adapters, and the sysfs tree that describes them.

use std::fmt::Write;
use std::fs;
use std::net::Ipv6Addr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

const BRIDGE_CLASS: &str = "0x060400";
const GPU_CLASS: &str = "0x030200";
const NIC_CLASS: &str = "0x020700";

#[derive(Clone, Default)]
pub struct Host {
    pub devices: Vec<Device>,
    pub peer_memory: Option<PeerMemory>,
    /// The PCI address and the slot of each GPU.
    pub gpus: Vec<(String, Slot)>,
    /// Use a library with only the `IBVERBS_1.1` symbols.
    pub old_library: bool,
    /// Record every posted send, not only the calls that manage objects.
    pub trace: bool,
    /// Copy the memory that libcuda knows by calling libcuda. A real GPU's is otherwise skipped.
    pub through_cuda: bool,
    /// Let links make trials. These adapters copy at a small part of the speed that they report, so
    /// any link that stays busy for a second is rightly found slow, and may move.
    pub makes_trials: bool,
}

/// A kernel module that lets `ibv_reg_mr` pin GPU memory.
#[derive(Clone, Copy, Debug)]
pub enum PeerMemory {
    NvidiaPeermem,
    NvMem,
    NvMemNc,
    Amd,
    /// Under a name that only RCCL accepts.
    Unknown,
}

#[derive(Clone)]
pub struct Device {
    pub name: String,
    /// Bus id. `None` is a software device, as Soft-RoCE's are.
    pub pci: Option<String>,
    pub slot: Slot,
    pub gpu_path: GpuPath,
    pub driver: &'static str,
    pub guid: u64,
    pub system_guid: u64,
    /// An `ibv_transport_type`.
    pub transport: u32,
    /// Whether it has reliable-connected queue pairs.
    pub reliable: bool,
    /// Supported ECE options; 0 if it has no ECE.
    pub ece: u32,
    pub dmabuf: bool,
    pub odp: bool,
    pub max_inline: u32,
    pub max_wr: u32,
    /// What libmlx5 says of it. `None` if that library does not know it.
    pub mlx5: Option<Mlx5>,
    pub ports: Vec<Port>,
}

/// Where a PCI function is plugged in.
#[derive(Clone, Default)]
pub struct Slot {
    pub cpu: u8,
    /// The addresses of the bridges above it, from the root port down.
    pub bridges: Vec<String>,
}

/// What becomes of an adapter's traffic to its process's GPU.
#[derive(Clone, Copy, PartialEq)]
pub enum GpuPath {
    Sound = 0,
    /// The flags of a write land ahead of their LL128 lines.
    Reorders = 1,
    /// Reads fail, and writes vanish.
    Broken = 2,
    /// Writes vanish, although reads work.
    LosesWrites = 3,
}

#[derive(Clone, Default)]
pub struct Mlx5 {
    /// The directory of its Data Direct function, from the root of sysfs.
    pub data_direct: Option<String>,
    /// Whether that function shares a PCI switch with the GPU.
    pub beside_gpu: bool,
    /// The longest receive queue with out-of-order placement; 0 if it has none.
    pub out_of_order_receives: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Unspecified = 0,
    InfiniBand = 1,
    Ethernet = 2,
}

#[derive(Clone, Copy, PartialEq)]
pub enum GidType {
    InfiniBand = 0,
    RoceV1 = 1,
    RoceV2 = 2,
}

#[derive(Clone)]
pub struct Port {
    pub link: Link,
    /// An `ibv_port_state`; 4 is active.
    pub state: u32,
    pub lid: u16,
    pub mtu: u32,
    pub max_message: u32,
    /// Width and speed in the encoding of `ibv_port_attr`. Speeds over 128 go to `active_speed_ex`.
    pub width: u8,
    pub speed: u32,
    /// What `ibv_query_port_speed` says, in 100 Mb/s; 0 if it is not supported.
    pub rate: u32,
    pub grh_required: bool,
    pub pkeys: Vec<u16>,
    pub gid_slots: u32,
    pub gids: Vec<(u32, GidType, Ipv6Addr)>,
    /// The indexes of GIDs that the kernel hides in sysfs and refuses, as another namespace's.
    pub foreign_gids: Vec<u32>,
    /// Whether the network reorders the packets of plain writes.
    pub adaptive_routing: bool,
}

impl Host {
    pub fn new(devices: impl IntoIterator<Item = Device>) -> Self {
        Self {
            devices: devices.into_iter().collect(),
            ..Self::default()
        }
    }

    /// The value of `MOCK_VERBS_DEVICES`.
    pub(super) fn describe(&self) -> String {
        let mut text = String::new();
        for device in &self.devices {
            write!(text, "device={} ", device.name).unwrap();
            let settings = [
                ("guid", device.guid),
                ("system_guid", device.system_guid),
                ("transport", device.transport.into()),
                ("reliable", device.reliable.into()),
                ("ece", device.ece.into()),
                ("dmabuf", device.dmabuf.into()),
                ("odp", device.odp.into()),
                ("peer_memory", self.peer_memory.is_some().into()),
                ("max_inline", device.max_inline.into()),
                ("max_wr", device.max_wr.into()),
                ("gpu_path", device.gpu_path as u64),
            ];
            for (key, value) in settings {
                write!(text, "{key}={value} ").unwrap();
            }
            if let Some(mlx5) = &device.mlx5 {
                mlx5.describe(&mut text);
            }
            for port in &device.ports {
                port.describe(&mut text);
            }
        }
        text
    }

    pub(super) fn write_sysfs(&self, root: &Path) {
        fs::create_dir_all(root.join("class/infiniband")).unwrap();
        for device in &self.devices {
            device.write_sysfs(root);
        }
        for (address, slot) in &self.gpus {
            slot.write_function(root, address, GPU_CLASS);
        }
        if let Some(module) = self.peer_memory {
            let dir = match module {
                PeerMemory::NvidiaPeermem => "module/nvidia_peermem",
                PeerMemory::NvMem => "kernel/mm/memory_peers/nv_mem",
                PeerMemory::NvMemNc => "kernel/mm/memory_peers/nv_mem_nc",
                PeerMemory::Amd => "kernel/mm/memory_peers/amdkfd",
                PeerMemory::Unknown => "kernel/memory_peers/other",
            };
            write_file(root.join(dir).join("version"), "1.0");
        }
    }
}

impl Device {
    /// A 200 Gb/s InfiniBand adapter. Its LID, GUID and bus id all derive from `number`.
    pub fn infiniband(name: &str, number: u8) -> Self {
        Self::new(name, number, Port::infiniband(number))
    }

    /// A 200 Gb/s RoCE adapter with the address 192.0.2.`number`.
    pub fn roce(name: &str, number: u8) -> Self {
        Self::new(name, number, Port::roce(number))
    }

    /// An adapter like Amazon's: an active port, but no reliable-connected queue pairs.
    pub fn efa(name: &str, number: u8) -> Self {
        let port = Port {
            link: Link::Unspecified,
            ..Port::infiniband(number)
        };
        Self {
            driver: "efa",
            transport: 4,
            reliable: false,
            ..Self::new(name, number, port)
        }
    }

    fn new(name: &str, number: u8, port: Port) -> Self {
        Self {
            name: name.into(),
            pci: Some(format!("0000:{number:02x}:00.0")),
            slot: Slot::default(),
            gpu_path: GpuPath::Sound,
            driver: "mlx5_core",
            guid: 0x0200_0000_0000_0100 + u64::from(number),
            system_guid: 0x0200_0000_0000_0200 + u64::from(number),
            transport: 0,
            reliable: true,
            ece: 0,
            dmabuf: false,
            odp: false,
            max_inline: 220,
            max_wr: 32768,
            mlx5: None,
            ports: vec![port],
        }
    }

    fn write_sysfs(&self, root: &Path) {
        let dir = root.join("class/infiniband").join(&self.name);
        fs::create_dir_all(&dir).unwrap();
        if let Some(bus_id) = &self.pci {
            let function = self.slot.write_function(root, bus_id, NIC_CLASS);
            let driver = root.join("bus/pci/drivers").join(self.driver);

            fs::create_dir_all(&driver).unwrap();
            symlink(&function, dir.join("device")).unwrap();
            symlink(driver, function.join("driver")).unwrap();
        }
        for (port, number) in self.ports.iter().zip(1..) {
            for (index, kind, _) in &port.gids {
                let name = match kind {
                    GidType::RoceV2 => "RoCE v2",
                    _ => "IB/RoCE v1",
                };
                let file = format!("ports/{number}/gid_attrs/types/{index}");
                let file = dir.join(file);
                write_file(file.clone(), name);
                if port.foreign_gids.contains(index) {
                    // Reading a namespace's file fails with EINVAL too.
                    fs::remove_file(&file).unwrap();
                    symlink("/proc/self/ns/net", file).unwrap();
                }
            }
        }
    }
}

impl Slot {
    /// Writes the function and the bridges above it, and returns its directory.
    fn write_function(&self, root: &Path, address: &str, class: &str) -> PathBuf {
        let mut dir = root.join(format!("devices/pci0000:{:02x}", self.cpu * 0x90));
        let bridges = self.bridges.iter().map(|it| (it.as_str(), BRIDGE_CLASS));
        for (address, class) in bridges.chain([(address, class)]) {
            dir.push(address);
            write_file(dir.join("class"), class);
            write_file(dir.join("numa_node"), &self.cpu.to_string());
            let link = root.join("bus/pci/devices").join(address);
            fs::create_dir_all(link.parent().unwrap()).unwrap();
            if !link.exists() {
                symlink(&dir, link).unwrap();
            }
        }
        dir
    }
}

impl Mlx5 {
    fn describe(&self, text: &mut String) {
        let (beside, receives) = (u8::from(self.beside_gpu), self.out_of_order_receives);
        let function = self.data_direct.as_deref().unwrap_or_default();
        write!(text, "mlx5=1 data_direct={function} beside_gpu={beside} ").unwrap();
        write!(text, "out_of_order_receives={receives} ").unwrap();
    }
}

impl Port {
    pub fn infiniband(number: u8) -> Self {
        Self {
            link: Link::InfiniBand,
            state: 4,
            lid: number.into(),
            mtu: 4096,
            max_message: 1 << 30,
            width: 2,
            speed: 64,
            rate: 0,
            grh_required: false,
            pkeys: vec![0xffff],
            gid_slots: 8,
            gids: Vec::new(),
            foreign_gids: Vec::new(),
            adaptive_routing: true,
        }
        .with_gids(&[(0, GidType::InfiniBand, &format!("fe80::1:{number:x}"))])
    }

    /// The usual table: the link-local address, then the IPv4 one, each in both versions.
    pub fn roce(number: u8) -> Self {
        let link_local = format!("fe80::1:{number:x}");
        let ipv4 = format!("::ffff:192.0.2.{number}");
        Self {
            link: Link::Ethernet,
            lid: 0,
            gid_slots: 255,
            adaptive_routing: false,
            ..Self::infiniband(number)
        }
        .with_gids(&[
            (0, GidType::RoceV1, &link_local),
            (1, GidType::RoceV2, &link_local),
            (2, GidType::RoceV1, &ipv4),
            (3, GidType::RoceV2, &ipv4),
        ])
    }

    pub fn with_gids(mut self, gids: &[(u32, GidType, &str)]) -> Self {
        self.gids = gids
            .iter()
            .map(|&(index, kind, address)| (index, kind, address.parse().unwrap()))
            .collect();
        self
    }

    fn describe(&self, text: &mut String) {
        let settings = [
            ("port", self.link as u32),
            ("state", self.state),
            ("lid", self.lid.into()),
            ("mtu", self.mtu),
            ("max_message", self.max_message),
            ("width", self.width.into()),
            ("speed", self.speed),
            ("rate", self.rate),
            ("grh_required", self.grh_required.into()),
            ("gid_slots", self.gid_slots),
            ("adaptive_routing", self.adaptive_routing.into()),
        ];
        for (key, value) in settings {
            write!(text, "{key}={value} ").unwrap();
        }
        for index in &self.foreign_gids {
            write!(text, "foreign_gid={index} ").unwrap();
        }
        for pkey in &self.pkeys {
            write!(text, "pkey={pkey} ").unwrap();
        }
        for &(index, kind, address) in &self.gids {
            write!(text, "gid={index}/{}/{address} ", kind as u32).unwrap();
        }
    }
}

fn write_file(path: PathBuf, line: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("{line}\n")).unwrap();
}
