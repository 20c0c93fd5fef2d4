//! An RDMA port, and its addresses.
//!
//! A RoCE port's GIDs are ranked by their addresses, since indexes differ between hosts and over
//! time.

use std::net::Ipv6Addr;
use std::sync::atomic::AtomicU16;
use std::sync::{Arc, Once};

use parking_lot::Mutex;

use super::rdma::nominal_speed;
use super::{Adapter, DataDirect};
use crate::error::{Error, Result};
use crate::protocol::info::{Address, Fabric, MAX_ADDRESSES};
use crate::settings::{Family, Settings};
use crate::sys::verbs::GidEntry;
use crate::sys::verbs::bindings::*;
use crate::sys::{routing, sysfs};

/// The receive queue that an adapter must allow with out-of-order placement, for links to use that.
pub const OUT_OF_ORDER_RECEIVES: u32 = 512;

pub struct Port {
    pub adapter: Arc<Adapter>,
    pub number: u8,
    pub fabric: Fabric,
    /// The usable GIDs at the last query, which saves reading the whole table for each connection.
    gids: Mutex<Vec<GidEntry>>,
    /// The attributes since the last change. A query costs up to five firmware commands.
    attributes: Mutex<Arc<Mutex<Option<ibv_port_attr>>>>,
    /// The GID with which a link last connected, and whether it is RoCE v1.
    proven_gid: Mutex<Option<(Ipv6Addr, bool)>>,
    /// Where the partition key was last found, which likewise saves reading its table.
    pub(super) last_pkey_index: AtomicU16,
}

/// The current address and limits of a port.
#[derive(Clone, Copy, Debug)]
pub struct PortAddress {
    pub gid: Ipv6Addr,
    pub gid_index: u8,
    pub lid: u16,
    pub mtu: ibv_mtu,
    /// The port's limit on the length of one RDMA write.
    pub max_message_bytes: u32,
    pub needs_global_header: bool,
}

impl Port {
    pub fn new(adapter: Arc<Adapter>, number: u8, fabric: Fabric) -> Self {
        Self {
            adapter,
            number,
            fabric,
            gids: Mutex::default(),
            attributes: Mutex::default(),
            proven_gid: Mutex::default(),
            last_pkey_index: AtomicU16::new(0),
        }
    }

    pub fn label(&self) -> String {
        match self.adapter.data_direct {
            DataDirect::Twin => format!("{}:{}", self.adapter.device_name(), self.number),
            _ => format!("{}:{}", self.adapter.name(), self.number),
        }
    }

    pub fn routes_adaptively(&self, settings: &Settings) -> bool {
        (settings.ib_adaptive_routing).map_or(self.fabric == Fabric::InfiniBand, |on| on != 0)
    }

    /// Whether `NCCL_IB_OOO_RQ` is set, and the port can follow it.
    pub fn places_out_of_order(&self, settings: &Settings) -> bool {
        settings.ib_out_of_order
            && self.routes_adaptively(settings)
            && self.adapter.out_of_order_receives >= OUT_OF_ORDER_RECEIVES
    }

    pub(super) fn down_error(&self) -> Error {
        Error::path(format!("{} is down", self.label()))
    }

    /// Queries the GIDs that the settings allow, the best first. Fails if there is none.
    pub fn addresses(&self, settings: &Settings) -> Result<Vec<Address>> {
        let port = self.query()?;
        if port.state != IBV_PORT_ACTIVE {
            return Err(self.down_error());
        }
        self.pkey_index(settings)?;
        let gids = self.read_gids(&port, settings)?;
        let penalty = penalties(&gids, settings);
        let address = |entry: &GidEntry| Address {
            roce_v1: self.is_roce_v1(entry),
            penalty: match self.fabric {
                Fabric::RoCE => penalty(entry),
                _ => 0,
            },
            ..Address::new(entry.gid.to_canonical())
        };
        Ok(gids.iter().map(address).collect())
    }

    /// Finds a GID by its value and by whether it is RoCE v1, since its index may have changed.
    /// `None` selects the GID with which a link last connected, or else the best.
    pub fn address(
        &self,
        settings: &Settings,
        gid: Option<(Ipv6Addr, bool)>,
    ) -> Result<PortAddress> {
        const GLOBAL_HEADER_REQUIRED: u8 = 1;
        let known = *self.attributes.lock().lock();
        let port = known.map_or_else(|| self.query(), Ok)?;
        let wanted = gid.or(*self.proven_gid.lock());
        let choose = |gids: &[GidEntry]| {
            let is_wanted = |it: &&GidEntry| wanted == Some((it.gid, self.is_roce_v1(it)));
            let best = gids.first().filter(|_| gid.is_none());
            gids.iter().find(is_wanted).or(best).copied()
        };
        let known = choose(&self.gids.lock());
        let still_there =
            |entry: &GidEntry| self.adapter.context.gid(self.number, entry.index) == Some(*entry);
        let entry = match known.filter(still_there) {
            Some(entry) => entry,
            None => choose(&self.read_gids(&port, settings)?)
                .ok_or_else(|| Error::path(format!("{} lost its address", self.label())))?,
        };
        Ok(PortAddress {
            max_message_bytes: port.max_msg_sz,
            gid: entry.gid,
            gid_index: entry.index,
            lid: port.lid,
            mtu: port.active_mtu,
            needs_global_header: port.flags & GLOBAL_HEADER_REQUIRED != 0,
        })
    }

    /// Notes a GID that works, for the queue pairs that connect to themselves and have no route.
    pub fn note_connected(&self, gid: Ipv6Addr, is_roce_v1: bool) {
        *self.proven_gid.lock() = Some((gid, is_roce_v1));
    }

    /// Whether the kernel keeps that GID for another network namespace.
    pub fn is_hidden(&self, entry: &GidEntry) -> bool {
        self.fabric == Fabric::RoCE && self.adapter.context.hides_gid(self.number, entry.index)
    }

    /// Queries every entry of the GID table, whatever the settings.
    pub fn gid_table(&self, port: &ibv_port_attr) -> impl Iterator<Item = GidEntry> {
        let indexes = (0..=u8::MAX).take(port.gid_tbl_len as usize);
        indexes.filter_map(|index| self.adapter.context.gid(self.number, index))
    }

    fn is_roce_v1(&self, entry: &GidEntry) -> bool {
        self.fabric == Fabric::RoCE && !entry.roce_v2
    }

    pub fn query(&self) -> Result<ibv_port_attr> {
        // A change during the query replaces the cell, so that the old answer is not kept.
        let cell = self.attributes.lock().clone();
        let attributes = self.adapter.context.port(self.number);
        (attributes.inspect(|&it| *cell.lock() = Some(it)))
            .map_err(|cause| Error::os(format_args!("query {}", self.label()), cause))
    }

    /// The speed in Mbit/s at the last query, unless the adapter is only software.
    pub(super) fn true_megabits(&self) -> Option<u32> {
        sysfs::pci_path("infiniband", self.adapter.name())?;
        let port = (*self.attributes.lock().lock()).filter(|it| it.state == IBV_PORT_ACTIVE)?;
        nominal_speed(&port).try_into().ok()
    }

    /// Makes the next connection query the port, which may have changed.
    pub(super) fn forget_attributes(&self) {
        *self.attributes.lock() = Arc::default();
    }

    /// Queries the GIDs that the settings allow, the best first, and remembers them.
    pub fn read_gids(&self, port: &ibv_port_attr, settings: &Settings) -> Result<Vec<GidEntry>> {
        let is_shown = |entry: &GidEntry| !self.is_hidden(entry);
        let entry_at = |index| (self.adapter.context.gid(self.number, index)).filter(is_shown);
        let (gids, problem) = match (self.fabric, settings.ib_gid_index) {
            (Fabric::RoCE, Some(index)) => (
                Vec::from_iter(entry_at(index)),
                format!(
                    "at NCCL_IB_GID_INDEX={index}; unset that to have one of this network \
                     namespace chosen by address"
                ),
            ),
            (Fabric::RoCE, None) => {
                let mut gids = usable_gids(self.gid_table(port).filter(is_shown), settings);
                if let Some(range) = settings.ib_range.filter(|_| gids.is_empty()) {
                    static WARNING: Once = Once::new();
                    WARNING.call_once(|| {
                        log::warn!(
                            "{} has no GID in NCCL_IB_ADDR_RANGE={range}, so GID 0 is used, as in \
                             NCCL; correct the range",
                            self.label()
                        )
                    });
                    gids.extend(entry_at(0));
                }
                let problem = "in this network namespace; give its interface an address";
                (gids, problem.to_owned())
            }
            _ => {
                let routed = entry_at(settings.ib_flid_gid_index);
                let routed = routed.filter(|entry| router_lid(entry.gid) != 0);
                let problem = "at all; check the subnet manager".to_owned();
                (Vec::from_iter(routed.or_else(|| entry_at(0))), problem)
            }
        };
        self.gids.lock().clone_from(&gids);
        if gids.is_empty() {
            let label = self.label();
            return Err(Error::usage(format!("{label} has no GID {problem}")));
        }
        Ok(gids)
    }
}

impl PortAddress {
    /// The LID to send to on InfiniBand, and whether the packets need a global header.
    pub fn route_to(&self, gid: Ipv6Addr, lid: u16) -> (u16, bool) {
        let subnet = |gid: Ipv6Addr| gid.segments()[3];
        match (subnet(gid) == subnet(self.gid), router_lid(gid)) {
            (true, _) => (lid, self.needs_global_header),
            (false, 0) => (lid, true),
            (false, routed) => (routed, true),
        }
    }
}

fn router_lid(gid: Ipv6Addr) -> u16 {
    gid.segments()[2]
}

/// The entries that the settings allow, the best first.
fn usable_gids(table: impl Iterator<Item = GidEntry>, settings: &Settings) -> Vec<GidEntry> {
    let mut entries = Vec::<GidEntry>::new();
    for entry in table {
        let range = settings.ib_range;
        let is_duplicate =
            |other: &GidEntry| (other.gid, other.roce_v2) == (entry.gid, entry.roce_v2);
        if range.is_none_or(|range| range.contains(entry.gid.to_canonical()))
            && !entries.iter().any(is_duplicate)
        {
            entries.push(entry);
        }
    }
    let penalty = penalties(&entries, settings);
    entries.sort_by_key(penalty);
    entries.truncate(MAX_ADDRESSES);
    entries
}

/// Ranks the GIDs of one port, lowest first. The wrong RoCE version costs least, then the wrong
/// family, and a link-local address costs most.
///
/// Upstream Linux lets a pod use the GIDs of all namespaces, but another pod's goes when that pod
/// does. So if a GID is an address of this namespace, the others of its family rank as link-local.
fn penalties(entries: &[GidEntry], settings: &Settings) -> impl Fn(&GidEntry) -> u8 + use<> {
    let family = settings.ib_family.unwrap_or(Family::V4);
    let prefers_v2 = settings.ib_roce_version == 2;
    let mut own: Vec<_> = entries.iter().map(|entry| entry.gid).collect();
    own.dedup();
    own.retain(|gid| !gid.is_unicast_link_local() && routing::is_local(gid.to_canonical()));
    move |entry| {
        let family_of = |gid: &Ipv6Addr| Family::of(gid.to_canonical());
        let has_rival = own.iter().any(|it| family_of(it) == family_of(&entry.gid));
        let is_foreign = has_rival && !own.contains(&entry.gid);
        let address = if entry.gid.is_unicast_link_local() || is_foreign {
            4
        } else if family_of(&entry.gid) != family {
            2
        } else {
            0
        };
        address + u8::from(entry.roce_v2 != prefers_v2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: [(u8, &str, bool); 7] = [
        (0, "fe80::1", false),
        (1, "fe80::1", true),
        (2, "fe80::1", true),
        (4, "::ffff:192.0.2.1", false),
        (5, "::ffff:192.0.2.1", true),
        (9, "2001:db8::1", true),
        (200, "::ffff:198.51.100.1", true),
    ];

    fn indexes(variables: &[(&str, &str)]) -> Vec<u8> {
        let table = TABLE.iter().map(|&(index, gid, roce_v2)| GidEntry {
            index,
            gid: gid.parse().unwrap(),
            roce_v2,
        });
        let entries = usable_gids(table, &Settings::from_pairs(variables).unwrap());
        entries.iter().map(|entry| entry.index).collect()
    }

    #[test]
    fn link_local_is_the_last_resort_and_duplicates_count_once() {
        assert_eq!(indexes(&[]), [5, 200, 4, 9, 1, 0]);
    }

    #[test]
    fn settings_select_version_family_and_range() {
        assert_eq!(indexes(&[("NCCL_IB_ROCE_VERSION_NUM", "1")])[0], 4);
        assert_eq!(indexes(&[("NCCL_IB_ADDR_FAMILY", "AF_INET6")])[0], 9);
        assert_eq!(indexes(&[("NCCL_IB_ADDR_RANGE", "198.51.0.0/16")]), [200]);
        assert_eq!(indexes(&[("NCCL_IB_ADDR_RANGE", "203.0.113.0/24")]), [0; 0]);
    }
}
