//! Which pairs of addresses one attempt to reach a peer's process tries.
//!
//! Two hosts with 8 NICs in one subnet have about 200 pairs of a source and a listener, and in an
//! outage all peer sessions try at once. So an attempt takes two pairs for each NIC, and successive
//! attempts rotate through the others.

use std::cmp::Reverse;
use std::net::IpAddr;

use super::{Binding, Source, nearness};
use crate::info::{Fabric, is_link_local};

const PAIRS_PER_NIC: usize = 2;

/// The address of one of the peer's listeners, and our sources for it in the order of their NICs.
/// A second listener at the same address is the one that is bound to its NIC.
pub type ListenAddr = (IpAddr, Vec<Source>);

/// One of the peer's listeners, and one of our sources for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pair {
    /// An index into the listeners.
    pub listen_addr: usize,
    /// An index into that listener's sources. It is 0 for a listener with no source.
    pub source: usize,
}

/// Returns the pairs of that attempt, the likeliest first, and the pairs that it leaves out.
///
/// Every attempt takes the kernel's own route to each address, as NCCL's transport would. Even
/// attempts fill up with the pairs that seem to be on one rail, and odd ones with the others.
pub fn choose(listen_addrs: &[ListenAddr], attempt: usize) -> [Vec<Pair>; 2] {
    let [mut chosen, mut on_rail, mut others] = classify(listen_addrs);
    // The kernel has no route of its own to a link-local address.
    if chosen.is_empty() {
        std::mem::swap(&mut chosen, &mut on_rail);
    }
    // NICs with both IPv4 and IPv6 addresses would otherwise leave no room for the rotation.
    let nics = nic_count(listen_addrs);
    let room = (PAIRS_PER_NIC * nics)
        .saturating_sub(chosen.len())
        .max(nics);
    let limit = chosen.len() + room;
    // The lists take turns. If one is empty, the other advances with every attempt.
    let has_turns = !on_rail.is_empty() && !others.is_empty();
    let round = if has_turns { attempt / 2 } else { attempt };
    for list in [&mut on_rail, &mut others] {
        let start = (round * room).checked_rem(list.len()).unwrap_or(0);
        list.rotate_left(start);
    }
    if attempt % 2 == 1 {
        std::mem::swap(&mut on_rail, &mut others);
    }
    chosen.extend(on_rail.into_iter().chain(others));
    let left_out = chosen.split_off(limit.min(chosen.len()));
    [chosen, left_out]
}

/// Sorts all pairs into the kernel's own routes, one more along each address's rail, and the rest.
fn classify(listen_addrs: &[ListenAddr]) -> [Vec<Pair>; 3] {
    let [mut kernels, mut on_rail, mut others] = [const { Vec::new() }; 3];
    let addresses = addresses(listen_addrs);
    for (listen_addr, (ip, sources)) in listen_addrs.iter().enumerate() {
        let is_here = |it: &&ListenAddr| it.0 == *ip;
        let earlier = listen_addrs[..listen_addr].iter().filter(is_here).count();
        let count = listen_addrs.iter().filter(is_here).count();
        let alike = addresses.iter().filter(|it| kind(**it) == kind(*ip));
        let position = alike.take_while(|it| *it != ip).count();
        let own = sources.iter().position(|it| it.binding == Binding::None);
        let is_rail_listen_addr = earlier == 1 || count == 1;
        let rail = rail_source(*ip, position, sources).filter(|_| is_rail_listen_addr);
        for source in 0..sources.len().max(1) {
            let is_kernels = earlier == 0 && (own == Some(source) || sources.is_empty());
            let pair = Pair {
                listen_addr,
                source,
            };
            if is_kernels {
                kernels.push(pair);
            } else if rail == Some(source) {
                on_rail.push(pair);
            } else {
                others.push(pair);
            }
        }
    }
    // ARP and `rp_filter` cannot get in the way of a link-local pair.
    on_rail.sort_by_key(|pair| !is_link_local(listen_addrs[pair.listen_addr].0));
    [kernels, on_rail, others]
}

/// Of the sources that need a binding, the one that is likeliest to share a rail with the peer's
/// address number `position`. Within one subnet the addresses tell nothing, so the position
/// decides.
fn rail_source(ip: IpAddr, position: usize, sources: &[Source]) -> Option<usize> {
    let bound = (0..sources.len()).filter(|&index| sources[index].binding != Binding::None);
    bound.min_by_key(|&index| {
        let shared_bytes = nearness(Fabric::Ip, sources[index].ip, ip) / 8;
        (Reverse(shared_bytes), index != position % sources.len())
    })
}

/// The NICs of whichever host has more. A handle has no room for all of the peer's addresses, and
/// does not tell which are on one NIC, but a NIC usually has one address of each kind.
fn nic_count(listen_addrs: &[ListenAddr]) -> usize {
    let addresses = addresses(listen_addrs);
    let count = |(ip, sources): &ListenAddr| {
        let alike = addresses.iter().filter(|it| kind(**it) == kind(*ip));
        alike.count().max(sources.len())
    };
    listen_addrs.iter().map(count).max().unwrap_or(0)
}

fn addresses(listen_addrs: &[ListenAddr]) -> Vec<IpAddr> {
    let mut addresses = Vec::new();
    for (ip, _) in listen_addrs {
        if !addresses.contains(ip) {
            addresses.push(*ip);
        }
    }
    addresses
}

fn kind(ip: IpAddr) -> (bool, bool) {
    (ip.is_ipv4(), is_link_local(ip))
}
