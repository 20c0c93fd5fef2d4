//! What two hosts' subnets and the kernel's routes say of a pair of NICs, before any probe.
//!
//! Where hosts are cabled to each other, most pairs of NICs have no network between them, and
//! their silence is no fault. Only NICs that [lead elsewhere](Nic::leads_away_from) are judged,
//! since rails in different subnets may well share a switch.

use std::collections::HashMap;
use std::net::IpAddr;

use super::{Candidate, Route};
use crate::info::{Address, Fabric, Nic, PeerInfo, is_link_local};

/// Whether a network is likely to join a route's NICs; less is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// Nothing says otherwise.
    Expected,
    /// The route's RoCE packets would pass through a host of the job, which forwards them in
    /// software and drops what it cannot keep up with.
    Forwarded,
    /// No subnet or route joins the NICs. They can still be on one Ethernet segment.
    Doubtful,
}

/// Sets each candidate's reach. `roce_reach` is the kernel's answer for two addresses of RoCE ports.
pub fn judge(
    candidates: &mut [Candidate],
    (sender, receiver): (&PeerInfo, &PeerInfo),
    mut roce_reach: impl FnMut(IpAddr, IpAddr) -> Reach,
) {
    let mut judge_pair = |route: &Route| {
        let (ours, theirs) = (sender.nic(route.from.nic?)?, receiver.nic(route.to.nic?)?);
        let leads_away = [
            ours.leads_away_from(receiver),
            theirs.leads_away_from(sender),
        ];
        match route.fabric {
            // Our NIC is on a network with another NIC of the peer, and is no way to a third.
            Fabric::Ip => (leads_away == [false, true] && ours.subnets().next().is_some())
                .then_some(Reach::Doubtful),
            Fabric::RoCE if leads_away.contains(&true) => {
                let pairs = ours.subnets().flat_map(|from| {
                    let alike = move |to: &&Address| to.ip.is_ipv4() == from.ip.is_ipv4();
                    theirs.subnets().filter(alike).map(|to| (from.ip, to.ip))
                });
                pairs.map(|(from, to)| roce_reach(from, to)).min()
            }
            _ => None,
        }
    };
    // All addresses of two NICs share their cables.
    let mut known = HashMap::new();
    for Candidate { route, reach, .. } in candidates {
        let pair = known.entry((route.from.nic, route.to.nic));
        *reach = *pair.or_insert_with(|| judge_pair(route).unwrap_or(Reach::Expected));
    }
}

impl Nic {
    /// Whether the NIC has subnets, and the host's NICs of its kind have only other ones.
    pub fn leads_away_from(&self, host: &PeerInfo) -> bool {
        let alike = host.nics.iter().filter(|nic| nic.fabric == self.fabric);
        let mut theirs = alike.flat_map(Nic::subnets).peekable();
        let is_shared = |other: &Address| self.subnets().any(|it| it.subnet().contains(other.ip));
        self.subnets().next().is_some() && theirs.peek().is_some() && !theirs.any(is_shared)
    }

    /// The addresses that tell which network the NIC is on.
    fn subnets(&self) -> impl Iterator<Item = &Address> {
        (self.addresses().iter()).filter(|it| it.prefix != 0 && !is_link_local(it.ip))
    }
}
