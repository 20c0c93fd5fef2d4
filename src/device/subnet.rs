//! Detects two interfaces of this host in one subnet, and the effects of that.
//!
//! Linux routes the whole subnet through the first of them, unless a rule for the source address
//! says otherwise, and by default answers ARP for either address on both.

use std::io;
use std::net::IpAddr;

use super::Interface;
use crate::protocol::info::{Egress, SharedSubnet, is_link_local};
use crate::sys::routing::{Ipv4Settings, Routes};

/// How many addresses near our own are tried in the search for one that another host could have.
const NEIGHBOURS_TRIED: u8 = 32;

/// `None` if no other interface of the same VRF is in the subnet. `all` includes the interfaces
/// that are down, so that a NIC does not lose its link-local address when the other NIC fails.
pub fn sharing(
    own: &Interface,
    all: &[Interface],
    sysctls: &mut Ipv4Settings,
) -> io::Result<Option<SharedSubnet>> {
    // A /32 or /128 has no neighbours, and a Kubernetes node may have thousands of them.
    let has_neighbours = own.subnet.contains(with_low_bits_flipped(own.address(), 1));
    if !has_neighbours || is_link_local(own.address()) {
        return Ok(None);
    }
    let is_sibling = |other: &&Interface| {
        other.index != own.index
            && other.subnet.contains(own.address())
            && own.subnet.contains(other.address())
    };
    let mut siblings: Vec<_> = all.iter().filter(is_sibling).collect();
    if siblings.is_empty() {
        return Ok(None);
    }
    let routes = Routes::open()?;
    let vrf_of = |interface: &Interface| routes.link_state(interface.index)?.vrf;
    let own_vrf = vrf_of(own);
    siblings.retain(|other| vrf_of(other) == own_vrf);
    if siblings.is_empty() {
        return Ok(None);
    }
    let is_in_subnet = |index| index == own.index || siblings.iter().any(|it| it.index == index);
    let outgoing = (1..=NEIGHBOURS_TRIED)
        .map(|bits| with_low_bits_flipped(own.address(), bits))
        .filter(|&neighbour| own.subnet.contains(neighbour))
        .filter_map(|neighbour| routes.next_hop(own.address(), neighbour, None))
        .map(|hop| hop.interface)
        .find(|&index| is_in_subnet(index));
    let egress = if outgoing.is_none_or(|index| index == own.index) {
        Egress::Own
    } else if own.has_strict_rp_filter {
        Egress::OtherOnly
    } else {
        Egress::OtherUnlessBound
    };
    let answers_for_us = |other: &&Interface| {
        let mut setting = |name| sysctls.get(other.device(), name);
        // Either filter lets only the interface answer through which the reply would be routed.
        let is_filtered = other.has_strict_rp_filter || setting("arp_filter") != 0;
        !matches!(setting("arp_ignore"), 1 | 2 | 8)
            && (!is_filtered || outgoing == Some(other.index))
            && routes
                .link_state(other.index)
                .is_none_or(|it| it.is_enabled)
    };
    Ok(Some(SharedSubnet {
        egress,
        has_arp_flux: own.address().is_ipv4() && siblings.iter().any(answers_for_us),
    }))
}

fn with_low_bits_flipped(ip: IpAddr, bits: u8) -> IpAddr {
    match ip {
        IpAddr::V4(ip) => IpAddr::V4((ip.to_bits() ^ u32::from(bits)).into()),
        IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() ^ u128::from(bits)).into()),
    }
}
