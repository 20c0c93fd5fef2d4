//! Routes: the pairs of addresses between two processes that might carry data.

pub mod reach;
pub mod rotation;
pub mod round_trips;

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use self::reach::Reach;
use super::info::{Address, Egress, Fabric, PeerInfo, gid_of, is_link_local};

/// Under ARP flux a packet may arrive on another NIC than the one that a socket is bound to, and
/// the kernel then resets the connection. This ranks such a route below the link-local one, which
/// has 1.
const ARP_FLUX_PENALTY: u8 = 2;
/// The speed by which an interface ranks if it has no true one. A tunnel must not come before the
/// LAN that carries it.
const UNKNOWN_MEGABITS: u32 = 1000;

/// A NIC's position in its process's peer info.
pub type NicId = u8;

/// The NICs of one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NicSet(u64);

/// One end of a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RouteEnd {
    /// `None` where the kernel sends from an interface that is not in the peer info, or replies
    /// through another than the one that has the address.
    pub nic: Option<NicId>,
    /// The IP address, or the GID in that form.
    pub ip: IpAddr,
}

/// A pair of addresses, from the sender to the receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Route {
    /// The kind of network between the two ends.
    pub fabric: Fabric,
    /// Both GIDs are of RoCE version 1.
    pub roce_v1: bool,
    /// On RDMA, the traffic class of the links' communicator. A route may work in one class while
    /// another is paused.
    pub class: u8,
    /// The sender's end.
    pub from: RouteEnd,
    /// The receiver's end.
    pub to: RouteEnd,
}

/// A route, with what ranks it before it has been tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// The two ends.
    pub route: Route,
    /// How far the addresses are from those that the settings prefer; 0 is best.
    pub penalty: u8,
    /// Leading bits that the two addresses share: the more, the likelier that a cable joins them.
    pub nearness: u8,
    /// For TCP, grows by one with each halving of the slower NIC's speed.
    pub slowness: u8,
    /// What the sender's socket must be bound to.
    pub binding: Binding,
    /// A probe would teach ARP caches to send an address's IP traffic to a NIC that drops it.
    pub is_intrusive: bool,
    /// The source is not in the peer info, and the kernel used to reach the destination from one
    /// that is. Such a route is most likely the management network's, so it ranks last. The route
    /// table sets this.
    pub replaces_a_nic: bool,
    /// Whether a network is likely to join the two NICs. [`reach::judge`] sets this.
    pub reach: Reach,
}

/// What a socket must be bound to, for its packets to leave by a certain NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binding {
    /// The kernel chooses that NIC by itself.
    None,
    /// The NIC's address, for which the kernel has a routing rule.
    Address,
    /// The NIC's address, and the NIC itself.
    Device,
}

/// A local address from which a destination can be reached over TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    /// The local address.
    pub ip: IpAddr,
    /// What a socket must be bound to, for its packets to leave by that address's NIC.
    pub binding: Binding,
}

impl NicSet {
    /// Whether the NIC is one of the set.
    pub fn contains(self, nic: Option<NicId>) -> bool {
        nic.is_some_and(|nic| self.0.checked_shr(nic.into()).unwrap_or(0) & 1 == 1)
    }

    /// Orders NICs that rank alike, so that each device turns to another standby first. NICs are
    /// numbered in the order of their PCI addresses, so those that differ only in their low bits are
    /// the likeliest to share a switch, or else a socket.
    pub fn distance(self, nic: Option<NicId>) -> u16 {
        let own = self.0.trailing_zeros() as u16;
        match nic {
            _ if self.contains(nic) => 0,
            nic => own ^ u16::from(nic.unwrap_or(NicId::MAX)),
        }
    }

    /// The NICs of both sets.
    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The NICs that are not in the other set.
    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// The number of NICs.
    pub fn count(self) -> usize {
        self.0.count_ones() as usize
    }
}

impl FromIterator<NicId> for NicSet {
    fn from_iter<I: IntoIterator<Item = NicId>>(nics: I) -> Self {
        Self(nics.into_iter().fold(0, |set, nic| set | 1 << nic))
    }
}

impl Route {
    /// Whether the route joins two RDMA ports.
    pub fn is_rdma(&self) -> bool {
        self.fabric.is_rdma()
    }

    /// Whether links of that traffic class may take the route.
    pub fn is_in_class(&self, class: u8) -> bool {
        self.class == class || !self.is_rdma()
    }

    /// The sender's NIC, and the class in which it sends.
    pub fn origin(&self) -> (Option<NicId>, u8) {
        (self.from.nic, self.class)
    }

    /// Whether the route joins two link-local addresses.
    pub fn is_link_local(&self) -> bool {
        is_link_local(self.to.ip)
    }

    /// The transport's name, as `BRAID_TRANSPORTS` has it.
    pub fn transport(&self) -> &'static str {
        match self.fabric {
            Fabric::InfiniBand | Fabric::RoCE => "verbs",
            Fabric::Ip => "tcp",
            Fabric::Local => "shm",
        }
    }

    /// Whether the routes have the same NIC at one end or at both.
    pub fn shares_a_nic_with(&self, other: &Self) -> bool {
        self.from.nic == other.from.nic || self.to.nic == other.to.nic
    }

    /// Why the route cannot be used at present, if the peer infos tell.
    pub fn absence(&self, sender: &PeerInfo, receiver: &PeerInfo) -> Option<String> {
        let absence = sender.absence(self.fabric, self.from);
        absence.or_else(|| receiver.absence(self.fabric, self.to))
    }

    /// Whether the route passes a NIC that is drained.
    pub fn is_drained(&self, sender: &PeerInfo, receiver: &PeerInfo) -> bool {
        let ends = [(sender, self.from), (receiver, self.to)];
        (ends.iter()).any(|(info, end)| info.drained_nic(self.fabric, *end).is_some())
    }

    /// The route's name in the log.
    pub fn describe(&self, sender: &PeerInfo, receiver: &PeerInfo) -> String {
        if self.fabric == Fabric::Local {
            return "within this machine".into();
        }
        let name = |info: &PeerInfo, end: RouteEnd| match end.nic.and_then(|nic| info.nic(nic)) {
            Some(nic) => format!("{} {}", nic.name, end.ip),
            None => end.ip.to_string(),
        };
        let version = if self.roce_v1 { " by RoCE v1" } else { "" };
        let (from, to) = (name(sender, self.from), name(receiver, self.to));
        match self.class {
            0 => format!("{from} to {to}{version}"),
            class => format!("{from} to {to}{version} in traffic class {class}"),
        }
    }
}

/// The routes of a path set's rails, each once. A link that is spread has several rails on a route.
pub fn distinct(rails: &[Route]) -> Vec<Route> {
    let firsts = (0..)
        .zip(rails)
        .filter(|&(at, route)| !rails[..at].contains(route));
    firsts.map(|(_, route)| *route).collect()
}

/// Whether a path set has several rails on one route.
pub fn is_spread(rails: &[Route]) -> bool {
    (1..rails.len()).any(|at| rails[..at].contains(&rails[at]))
}

/// Whether two path sets lie on the same routes.
pub fn are_on_same_routes(these: &[Route], those: &[Route]) -> bool {
    these.iter().all(|it| those.contains(it)) && those.iter().all(|it| these.contains(it))
}

/// Every route that is worth a probe. `sources_for` gives the local addresses from which TCP can
/// reach an address.
pub fn candidates(
    sender: &PeerInfo,
    receiver: &PeerInfo,
    mut sources_for: impl FnMut(IpAddr) -> Vec<Source>,
) -> Vec<Candidate> {
    let mut found = Vec::new();
    let local = sender.is_beside(receiver).then_some(Fabric::Local);
    let networks = [Fabric::InfiniBand, Fabric::RoCE, Fabric::Ip];
    for fabric in networks.into_iter().chain(local) {
        for (to, theirs) in receiver.route_ends(fabric) {
            let candidate = |from: RouteEnd, to: RouteEnd| Candidate {
                route: Route {
                    fabric,
                    roce_v1: theirs.roce_v1,
                    class: 0,
                    from,
                    to,
                },
                penalty: theirs.penalty,
                nearness: nearness(fabric, from.ip, to.ip),
                slowness: 0,
                binding: Binding::None,
                is_intrusive: false,
                replaces_a_nic: false,
                reach: Reach::Expected,
            };
            if fabric != Fabric::Ip {
                let is_remote = sender.route_ends(fabric).all(|(own, _)| own.ip != to.ip);
                let pairs = (sender.route_ends(fabric))
                    .filter(|(_, ours)| fabric == Fabric::InfiniBand || can_pair(ours, &theirs));
                found.extend(pairs.map(|(from, ours)| Candidate {
                    penalty: ours.penalty.saturating_add(theirs.penalty),
                    // Each end of a queue pair resolves the other's address through its own NIC.
                    is_intrusive: is_remote
                        && [ours.egress(), theirs.egress()].contains(&Egress::OtherOnly),
                    ..candidate(from, to)
                }));
            } else if theirs.port != 0 {
                for source in sources_for(to.ip) {
                    for (from, has_arp_flux) in senders(sender, source) {
                        for to in listeners(to, &theirs, from.ip) {
                            let is_device_bound = source.binding == Binding::Device
                                || theirs.is_device_bound(from.ip, to);
                            let mut tcp = candidate(from, to);
                            tcp.binding = source.binding;
                            tcp.slowness = slowness(sender, from).max(slowness(receiver, to));
                            if is_device_bound && (has_arp_flux || theirs.has_arp_flux()) {
                                tcp.penalty = tcp.penalty.saturating_add(ARP_FLUX_PENALTY);
                            }
                            found.push(tcp);
                        }
                    }
                }
            }
        }
    }
    found.retain(|candidate| !candidate.route.is_drained(sender, receiver));
    found
}

/// The route ends that have the source's address, each with whether it is subject to ARP flux.
/// Several interfaces may have one link-local address.
fn senders(sender: &PeerInfo, Source { ip, binding }: Source) -> Vec<(RouteEnd, bool)> {
    let route_ends = sender.route_ends(Fabric::Ip);
    let route_ends = route_ends.filter(|(end, _)| end.ip == ip);
    let mut route_ends = route_ends.map(|(end, address)| (end, address.has_arp_flux()));
    let unlisted = (RouteEnd { nic: None, ip }, false);
    match binding {
        Binding::None => vec![route_ends.next().unwrap_or(unlisted)],
        Binding::Address | Binding::Device => route_ends.collect(),
    }
}

/// The listeners at `to` that can answer `from`: one that replies through the address's own NIC,
/// and one that replies through another, which is a route end with no NIC.
fn listeners(
    to: RouteEnd,
    address: &Address,
    from: IpAddr,
) -> impl Iterator<Item = RouteEnd> + use<> {
    let is_own = address.egress() == Egress::Own || from == to.ip;
    // The NIC may have no route beyond its subnet.
    let is_bound = address.device_port != 0 && address.subnet().contains(from);
    let through_own = (is_own || is_bound).then_some(to);
    let through_other = (!is_own).then_some(RouteEnd { nic: None, ..to });
    through_own.into_iter().chain(through_other)
}

fn slowness(info: &PeerInfo, end: RouteEnd) -> u8 {
    let megabits = end.nic.and_then(|nic| info.nic(nic)?.megabits);
    megabits.unwrap_or(UNKNOWN_MEGABITS).leading_zeros() as u8
}

fn can_pair(a: &Address, b: &Address) -> bool {
    let kind = |gid: &Address| (gid.roce_v1, gid.ip.is_ipv4(), is_link_local(gid.ip));
    kind(a) == kind(b)
}

/// How many leading bits two addresses share. The low half of a link-local address or an InfiniBand
/// GID names the NIC and not its cable, so it does not count.
pub fn nearness(fabric: Fabric, a: IpAddr, b: IpAddr) -> u8 {
    let shared = (gid_of(a).to_bits() ^ gid_of(b).to_bits()).leading_zeros() as u8;
    match a {
        IpAddr::V4(_) if fabric != Fabric::InfiniBand => shared.min(96 + 30),
        _ => shared.min(64),
    }
}
