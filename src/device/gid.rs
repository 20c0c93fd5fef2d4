//! Ranks a RoCE port's GIDs by their addresses, since indexes differ between hosts and over time.

use crate::protocol::info::MAX_ADDRESSES;
use crate::settings::{Family, Settings};
use crate::sys::verbs::GidEntry;

/// The entries that the settings allow, the best first.
pub fn usable(table: impl Iterator<Item = GidEntry>, settings: &Settings) -> Vec<GidEntry> {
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
    entries.sort_by_key(|entry| penalty(entry, settings));
    entries.truncate(MAX_ADDRESSES);
    entries
}

/// Ranks a GID, lowest first. The wrong RoCE version costs least, then the wrong family, and a
/// link-local address costs most.
pub fn penalty(entry: &GidEntry, settings: &Settings) -> u8 {
    let family = settings.ib_family.unwrap_or(Family::V4);
    let address = if entry.gid.is_unicast_link_local() {
        4
    } else if Family::of(entry.gid.to_canonical()) != family {
        2
    } else {
        0
    };
    address + u8::from(entry.roce_v2 != (settings.ib_roce_version == 2))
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
        let entries = usable(table, &Settings::from_pairs(variables).unwrap());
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
