//! Whether a link's routes bypass a NIC that NCCL chose for it, and why.

use std::fmt;
use std::time::Instant;

use super::{Entry, RouteConstraints, RouteTable};
use crate::info::{Fabric, Nic, PeerInfo};
use crate::route::{Binding, NicId, Route, RouteEnd};

/// A NIC of one of a link's two devices that none of its routes uses.
pub struct Bypassed<'a> {
    /// The peer info of the process that has the NIC.
    pub info: &'a PeerInfo,
    /// The NIC that is left out.
    pub nic: NicId,
    /// The best route between the two devices that passes through the NIC.
    entry: Option<&'a Entry>,
    /// No subnet or route joins the NIC to the other host, so nothing is lost without it.
    pub leads_elsewhere: bool,
}

impl RouteTable {
    /// A NIC that a link on `routes` leaves out. `None` if the routes use every NIC of both
    /// devices, or if nothing is lost by their not doing so: in shared memory, and on TCP where the
    /// kernel's routes lead elsewhere anyway.
    pub fn bypassed<'a>(
        &'a self,
        constraints: &RouteConstraints,
        routes: &[Route],
        (sender, receiver): (&'a PeerInfo, &'a PeerInfo),
    ) -> Option<Bypassed<'a>> {
        let first = self.entry(routes.first()?)?;
        let is_rdma = first.route().is_rdma();
        let from: fn(&Route) -> RouteEnd = |route| route.from;
        let ends = [
            (sender, receiver, constraints.from, from),
            (receiver, sender, constraints.to, |route| route.to),
        ];
        let mut unused = Vec::new();
        for (info, other, device, end) in ends {
            for (nic, described) in (0..).zip(&info.nics) {
                if !device.contains(Some(nic)) {
                    continue;
                }
                // Shared memory and the fallback from RDMA to TCP have warnings of their own.
                if !is_rdma && described.fabric != first.route().fabric {
                    return None;
                }
                if routes.iter().all(|route| end(route).nic != Some(nic)) {
                    let entries = self.entries.iter().filter(|entry| {
                        let route = entry.route();
                        entry.is_present()
                            && entry.is_expected()
                            && route.is_in_class(constraints.class)
                            && end(route).nic == Some(nic)
                            && constraints.from.contains(route.from.nic)
                            && constraints.to.contains(route.to.nic)
                    });
                    // An intrusive route is the one that would have served, so it tells the cause.
                    let entry =
                        entries.min_by_key(|it| (!it.candidate.is_intrusive, it.rank(constraints)));
                    // Unless the other host has such a NIC too, it has more likely lost a port.
                    let does_too =
                        |it: &Nic| it.fabric == described.fabric && it.leads_away_from(info);
                    let leads_elsewhere = entry.is_none()
                        && described.leads_away_from(other)
                        && other.nics.iter().any(does_too);
                    unused.push(Bypassed {
                        info,
                        nic,
                        entry,
                        leads_elsewhere,
                    });
                }
            }
        }
        if let Some(at) = unused.iter().position(Bypassed::is_faulty) {
            return Some(unused.swap_remove(at));
        }
        let is_loss =
            is_rdma || constraints.tier(&first.candidate) > self.socket_tier(constraints, receiver);
        let worst = unused.into_iter().max_by_key(|it| !it.leads_elsewhere);
        worst.filter(|_| is_loss)
    }

    /// The tier of the route that NCCL's Socket transport would take: the kernel's own to the
    /// receiver's device. Where the kernel has none, every route is worse.
    fn socket_tier(&self, constraints: &RouteConstraints, receiver: &PeerInfo) -> u8 {
        let leads_to_the_device = |entry: &&Entry| {
            let mut route_ends = receiver.route_ends(Fabric::Ip);
            // Socket uses a link-local address only if it is the NIC's first, which has no penalty.
            let is_sole_link_local = entry.route().is_link_local() && entry.candidate.penalty == 0;
            entry.is_present()
                && entry.route().fabric == Fabric::Ip
                && (entry.candidate.binding == Binding::None || is_sole_link_local)
                && route_ends
                    .any(|(it, _)| it.ip == entry.route().to.ip && constraints.to.contains(it.nic))
        };
        let entries = self.entries.iter().filter(leads_to_the_device);
        let tiers = entries.map(|entry| constraints.tier(&entry.candidate));
        tiers.min().unwrap_or(0)
    }
}

impl Bypassed<'_> {
    /// Why the NIC is left out. `name` describes a route.
    pub fn cause(&self, name: impl Fn(&Route) -> String, now: Instant) -> String {
        match (self.problem(), self.entry) {
            (Some(problem), _) => problem,
            (None, Some(entry)) if entry.candidate.is_intrusive => format!(
                "{} is not probed, since a strict rp_filter drops what arrives on a second NIC in \
                 one subnet",
                name(entry.route())
            ),
            (None, Some(entry)) => entry.explain(name, now),
            (None, None) => "the two devices have no addresses that can reach each other".into(),
        }
    }

    fn problem(&self) -> Option<String> {
        self.info.nic(self.nic)?.problem()
    }

    /// Rails need not be joined, so only a route along one is expected to work.
    fn is_faulty(&self) -> bool {
        let is_dead_rail = |entry: &Entry| {
            let is_silent = entry.probe.is_some() && !entry.record.works();
            entry.route().from.nic == entry.route().to.nic && (entry.has_failed() || is_silent)
        };
        self.problem().is_some() || self.entry.is_some_and(is_dead_rail)
    }
}

impl fmt::Display for Bypassed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.info.nic(self.nic).map_or("", |nic| &nic.name);
        write!(f, "{name} on {}, which NCCL chose", self.info.host)
    }
}
