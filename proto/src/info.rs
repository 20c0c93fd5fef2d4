//! What a process tells its peers about itself, at first and whenever its network changes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::handshake::{ProcessId, Refusal, printable};
use super::route::{NicId, NicSet, RouteEnd};
use crate::config::{Subnet, Transports};
use crate::error::{Error, Result};
use crate::tuning::Tuning;

/// The most NICs that a peer info may list.
pub const MAX_NICS: usize = 49;
/// The one address on [`Fabric::Local`].
pub const LOCAL_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
/// The most addresses that one NIC may have.
pub const MAX_ADDRESSES: usize = 8;
/// No setting of a time is longer, and any clock can add this much.
const MAX_LIMIT: Duration = Duration::from_secs(365 * 24 * 3600);

/// A process's identity, settings and addresses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerInfo {
    /// The host name.
    pub host: String,
    /// Identifies the process to its peers.
    pub process: ProcessId,
    /// The operating system's process ID, which reports show.
    pub pid: u32,
    /// The process's rank in its job, if its launcher tells that.
    pub rank: Option<u32>,
    /// An identifier that is the same for all processes that share a kernel.
    pub machine: String,
    /// The transports that the settings allow and the devices can use.
    pub allowed: Transports,
    /// How many TCP streams the process wants for large messages.
    pub bulk_streams: u8,
    /// `NCCL_IB_QPS_PER_CONNECTION`.
    pub queue_pairs: u8,
    /// `BRAID_FALLBACK_LIMIT`.
    pub fallback_limit: Option<Duration>,
    /// `BRAID_PROFILE`, and what the user has left to the tuner.
    pub tuning: Tuning,
    /// The NICs of `init`, then shared memory, then the NICs that came later. A NIC keeps its
    /// position, except that a later interface that is gone may be replaced.
    pub nics: Vec<Nic>,
}

/// An RDMA port, an IP interface, or shared memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Nic {
    /// The name that the log uses, such as `mlx5_0:1` or `eth0`.
    pub name: String,
    /// The kind of network that the NIC is on.
    pub fabric: Fabric,
    /// Whether `NCCL_IB_OOO_RQ` is set, and the port can follow it.
    pub out_of_order: bool,
    /// The NIC's speed in Mbit/s. A virtual device has none, since it reports an arbitrary one.
    pub megabits: Option<u32>,
    /// An operator has told the process to keep off the NIC. It keeps its addresses, by which routes
    /// through it are still known.
    pub is_drained: bool,
    /// The NIC's addresses, or why it has none at present.
    pub addresses: std::result::Result<Vec<Address>, Refusal>,
}

/// A kind of network. A route joins two addresses of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Fabric {
    /// RDMA over InfiniBand.
    InfiniBand,
    /// RDMA over Ethernet.
    RoCE,
    /// TCP.
    Ip,
    /// Within one machine.
    Local,
}

/// An IP address, or a GID in that form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    /// The address itself.
    pub ip: IpAddr,
    /// The GID is of RoCE version 1.
    pub roce_v1: bool,
    /// How far a GID is from what the settings prefer; 0 is best.
    pub penalty: u8,
    /// The length of the subnet's prefix, or 0 for a GID that no interface has as an address.
    pub prefix: u8,
    /// The TCP port that listens there, or 0.
    pub port: u16,
    /// Under [`Egress::OtherUnlessBound`], the port of a second listener that is bound to the NIC,
    /// so that its replies leave by it. 0 if there is none.
    pub device_port: u16,
    /// Set if another NIC of the host is in the same subnet.
    pub shared: Option<SharedSubnet>,
}

/// How a host treats an address whose subnet is also that of another of its NICs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedSubnet {
    /// The NIC by which the address's packets leave.
    pub egress: Egress,
    /// The other NIC answers ARP for the address, so a peer may send to either.
    pub has_arp_flux: bool,
}

/// The NIC by which packets from an address leave for its own subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Egress {
    /// The NIC that has the address.
    Own,
    /// Another NIC, unless the socket is bound to the address's own.
    OtherUnlessBound,
    /// Another NIC, and a strict `rp_filter` drops what arrives on the address's own.
    OtherOnly,
}

impl PeerInfo {
    /// Checks a peer's info against the limits, and makes its text fit for a log.
    pub fn checked(mut self) -> Result<Self> {
        let crowded = |nic: &Nic| nic.addresses().len() > MAX_ADDRESSES;
        if self.nics.len() > MAX_NICS || self.nics.iter().any(crowded) {
            return Err(Error::violation("more addresses than a host may offer"));
        }
        self.fallback_limit = self.fallback_limit.map(|limit| limit.min(MAX_LIMIT));
        self.host = printable(&self.host, 255);
        for nic in &mut self.nics {
            nic.name = printable(&nic.name, 80);
        }
        Ok(self)
    }

    /// Whether the process has an RDMA port.
    pub fn has_rdma(&self) -> bool {
        self.nics.iter().any(|nic| nic.fabric.is_rdma())
    }

    /// Whether both processes have InfiniBand ports, or both RoCE ports.
    pub fn shares_rdma_fabric_with(&self, other: &Self) -> bool {
        let mut ports = self.nics.iter().filter(|nic| nic.fabric.is_rdma());
        ports.any(|port| other.nics.iter().any(|nic| nic.fabric == port.fabric))
    }

    /// Whether the two processes may be able to share memory.
    pub fn is_beside(&self, other: &Self) -> bool {
        self.machine == other.machine && self.allowed.and(other.allowed).is_local()
    }

    /// The NIC at that position.
    pub fn nic(&self, id: NicId) -> Option<&Nic> {
        self.nics.get(usize::from(id))
    }

    /// Every address on that fabric.
    pub fn route_ends(&self, fabric: Fabric) -> impl Iterator<Item = (RouteEnd, Address)> {
        let nics = (0..).zip(&self.nics);
        let nics = nics.filter(move |(_, nic)| nic.fabric == fabric);
        nics.flat_map(|(id, nic)| {
            nic.addresses().iter().map(move |&address| {
                let (nic, ip) = (Some(id), address.ip);
                (RouteEnd { nic, ip }, address)
            })
        })
    }

    /// Whether a NIC is out of service, and its return might give a link a route. Interfaces that
    /// came after `init` do not count, since most of them are bridges and tunnels that never
    /// return.
    pub fn awaits_a_nic(&self) -> bool {
        let mut is_late = false;
        self.nics.iter().any(|nic| {
            is_late |= nic.fabric == Fabric::Local;
            let is_out =
                nic.addresses.as_ref().is_err_and(|it| !it.is_permanent()) || nic.is_drained;
            is_out && !(is_late && nic.fabric == Fabric::Ip)
        })
    }

    /// Where the process listens. At each address the ordinary listener comes first.
    pub fn listen_addrs(&self) -> impl Iterator<Item = SocketAddr> {
        let listen_addrs = self.route_ends(Fabric::Ip).flat_map(|(_, address)| {
            [address.port, address.device_port].map(|port| SocketAddr::new(address.ip, port))
        });
        listen_addrs.filter(|listen_addr| listen_addr.port() != 0)
    }

    /// The cause and the fix, if a NIC here shares its subnet with another in a way that keeps
    /// traffic with `peer` off it. Link-local addresses avoid that, unless the network drops them.
    pub fn subnet_trouble(&self, peer: &Self, link_local_fails: bool) -> Option<String> {
        // Between RDMA hosts the interfaces carry only set-up and the fallback.
        let is_rdma = self.shares_rdma_fabric_with(peer);
        let mut nics = self.nics.iter().filter(|it| it.fabric.is_rdma() == is_rdma);
        nics.find_map(|nic| {
            let theirs = || peer.route_ends(nic.fabric).map(|(_, address)| address);
            // A port has a link-local GID even where IPv6 is off, but that GID then has no subnet.
            let is_link_local = |it: Address| is_link_local(it.ip) && it.prefix != 0;
            let has_link_local = !link_local_fails
                && nic.addresses().iter().copied().any(is_link_local)
                && theirs().any(is_link_local);
            nic.addresses().iter().find_map(|address| {
                let shared = address.shared?;
                if has_link_local && theirs().any(|it| address.subnet().contains(it.ip)) {
                    return None;
                }
                shared.trouble(&nic.name, address.ip, is_rdma || address.device_port != 0)
            })
        })
    }

    /// The info that the process would have if it drained these NICs too.
    pub fn with_drained(&self, nics: NicSet) -> Self {
        let mut info = self.clone();
        for (id, nic) in (0..).zip(&mut info.nics) {
            nic.is_drained |= nics.contains(Some(id));
        }
        info
    }

    /// The drained NIC that traffic of that route end would pass. An end that has no NIC may pass
    /// any in its subnet.
    pub fn drained_nic(&self, fabric: Fabric, end: RouteEnd) -> Option<&Nic> {
        let is_near = |it: &Address| it.subnet().contains(end.ip);
        match end.nic {
            Some(nic) => self.nic(nic).filter(|nic| nic.is_drained),
            None => (self.nics.iter()).find(|nic| {
                nic.is_drained && nic.fabric == fabric && nic.addresses().iter().any(is_near)
            }),
        }
    }

    /// Why that end of a route cannot be used at present, if it cannot.
    pub fn absence(&self, fabric: Fabric, end: RouteEnd) -> Option<String> {
        if let Some(nic) = self.drained_nic(fabric, end) {
            return Some(format!("on {}, {}", self.host, nic.problem()?));
        }
        let (nic, host) = (self.nic(end.nic?)?, &self.host);
        match &nic.addresses {
            Err(problem) => Some(format!("on {host}, {}", problem.reason())),
            Ok(_) if self.route_ends(fabric).any(|(other, _)| other == end) => None,
            Ok(_) => Some(format!("on {host}, {} lost its address", nic.name)),
        }
    }
}

impl Address {
    /// An address at which nothing listens.
    pub fn new(ip: IpAddr) -> Self {
        Self {
            ip,
            roce_v1: false,
            penalty: 0,
            prefix: 0,
            port: 0,
            device_port: 0,
            shared: None,
        }
    }

    /// The subnet that the address is in.
    pub fn subnet(&self) -> Subnet {
        Subnet {
            address: self.ip,
            prefix: self.prefix.into(),
        }
    }

    /// Whether a route from `from` to `to`, which has this address, ends at [`Self::device_port`].
    pub fn is_device_bound(&self, from: IpAddr, to: RouteEnd) -> bool {
        self.device_port != 0 && to.nic.is_some() && from != to.ip
    }

    /// See [`SharedSubnet::has_arp_flux`].
    pub fn has_arp_flux(&self) -> bool {
        self.shared.is_some_and(|shared| shared.has_arp_flux)
    }

    /// The NIC by which packets from the address leave.
    pub fn egress(&self) -> Egress {
        self.shared.map_or(Egress::Own, |shared| shared.egress)
    }
}

impl SharedSubnet {
    /// The cause and the fix, unless the NIC can be relied on to carry its address's traffic.
    /// `can_bind` says whether the receiving end of a connection can be bound to the NIC.
    pub fn trouble(self, nic: &str, ip: IpAddr, can_bind: bool) -> Option<String> {
        const ARP_FIX: &str = "the sysctls net.ipv4.conf.all.arp_ignore=1 and arp_announce=2";
        let consequence = if self.egress == Egress::OtherOnly {
            format!(
                "rp_filter=1 drops what arrives on it, so it can carry traffic only once the other \
                 is taken down; give each NIC a routing table and a rule for its source address, \
                 or set rp_filter=2 with {ARP_FIX}"
            )
        } else if self.egress == Egress::OtherUnlessBound && !can_bind {
            format!(
                "its replies leave by the other NIC, so it cannot take over if that goes silent; \
                 give each NIC a routing table and a rule for its source address, or unset \
                 BRAID_PORTS so that a listener can be bound to it, and set {ARP_FIX}"
            )
        } else if self.has_arp_flux {
            format!(
                "both answer ARP for that address, so traffic may arrive on either, and a failover \
                 may wait a minute for ARP; set {ARP_FIX}"
            )
        } else {
            return None;
        };
        Some(format!(
            "{nic} ({ip}) shares its subnet with another NIC, and {consequence}"
        ))
    }
}

impl Fabric {
    /// Whether the fabric is InfiniBand or RoCE.
    pub fn is_rdma(self) -> bool {
        matches!(self, Self::InfiniBand | Self::RoCE)
    }
}

impl Nic {
    /// The addresses that the NIC has at present.
    pub fn addresses(&self) -> &[Address] {
        self.addresses.as_deref().unwrap_or_default()
    }

    /// Why the NIC offers no route at present.
    pub fn problem(&self) -> Option<String> {
        match self.is_drained {
            true => Some(format!("{} is drained until braid undrain", self.name)),
            false => self.addresses.as_ref().err().map(Refusal::reason),
        }
    }
}

/// The GID that stands for an IP address.
pub fn gid_of(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

/// Whether the address is in `fe80::/10`.
pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
