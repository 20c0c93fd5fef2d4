//! Works out which NICs of different hosts are meant to carry traffic between them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;

use braid::tools::checkup::Device;

use crate::blame::Nic;

/// At most one NIC of each host, in the order of the hosts.
pub type Rail = Vec<Nic>;

/// `hosts` lists each host's devices.
pub fn of(hosts: &[&[Device]]) -> Vec<Rail> {
    cables(hosts).unwrap_or_else(|| by_likeness(hosts))
}

/// Hosts with no switch have a subnet for each cable, and nothing is expected to cross between those.
fn cables(hosts: &[&[Device]]) -> Option<Vec<Rail>> {
    let mut subnets = BTreeMap::<_, Rail>::new();
    for (host, devices) in hosts.iter().enumerate() {
        for (index, device) in devices.iter().enumerate() {
            (subnets.entry(subnet_of(device)?).or_default()).push(Nic { host, index });
        }
    }
    let is_cable = |nics: &&Rail| matches!(nics[..], [a, b] if a.host != b.host);
    let cables = subnets.values().filter(is_cable).count();
    let loose_ends = subnets.values().filter(|nics| nics.len() == 1).count();
    let is_switchless =
        hosts.len() > 2 && cables > loose_ends && cables + loose_ends == subnets.len();
    is_switchless.then(|| subnets.into_values().collect())
}

/// Matches each host's NICs with those of the first host that has the most. A NIC that is down
/// shifts the positions of the others, so position counts last.
fn by_likeness(hosts: &[&[Device]]) -> Vec<Rail> {
    let model = hosts.iter().min_by_key(|devices| Reverse(devices.len()));
    let model = model.copied().unwrap_or_default();
    let mut rails = vec![Rail::new(); model.len()];
    for (host, devices) in hosts.iter().enumerate() {
        let pairs = (0..model.len()).flat_map(|rail| (0..devices.len()).map(move |it| (rail, it)));
        let mut pairs: Vec<_> = pairs.collect();
        pairs.sort_by_cached_key(|&(rail, index)| {
            let (ours, theirs) = (&devices[index], &model[rail]);
            let shares_subnet = subnet_of(ours).is_some() && subnet_of(ours) == subnet_of(theirs);
            let likeness = (
                shares_subnet,
                ours.name == theirs.name,
                shared_bytes(ours, theirs),
            );
            (Reverse(likeness), rail.abs_diff(index))
        });
        let mut is_placed = vec![false; devices.len()];
        for (rail, index) in pairs {
            if !is_placed[index] && rails[rail].last().is_none_or(|it| it.host != host) {
                is_placed[index] = true;
                rails[rail].push(Nic { host, index });
            }
        }
    }
    rails
}

/// A link-local subnet is the same on every cable, and so says nothing.
fn subnet_of(device: &Device) -> Option<(u128, u8)> {
    let (bits, prefix) = match device.address.filter(|&(_, prefix)| prefix > 0)? {
        (IpAddr::V4(ip), prefix) => (ip.to_ipv6_mapped().to_bits(), prefix.saturating_add(96)),
        (IpAddr::V6(ip), _) if ip.is_unicast_link_local() => return None,
        (IpAddr::V6(ip), prefix) => (ip.to_bits(), prefix),
    };
    Some((bits >> 128_u8.saturating_sub(prefix), prefix))
}

/// Routed rails usually have a block of addresses each.
fn shared_bytes(a: &Device, b: &Device) -> u32 {
    match (a.address, b.address) {
        (Some((IpAddr::V4(a), _)), Some((IpAddr::V4(b), _))) => {
            ((a.to_bits() ^ b.to_bits()).leading_zeros() / 8).min(3)
        }
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use braid::tools::report::Transport;

    use super::*;

    /// Each host is a list such as `eth0=10.0.0.1/24`, and each rail comes back as `0:eth0 1:eth0`.
    fn rails(hosts: &[&str]) -> Vec<String> {
        let device = |text: &str| {
            let (name, address) = text.split_once('=').unwrap_or((text, ""));
            let address = address.split_once('/');
            Device {
                name: name.into(),
                transport: Transport::Tcp,
                megabits: None,
                address: address.map(|(ip, prefix)| (ip.parse().unwrap(), prefix.parse().unwrap())),
                handle: Vec::new(),
            }
        };
        let hosts = hosts
            .iter()
            .map(|host| host.split(' ').map(device).collect());
        let hosts: Vec<Vec<_>> = hosts.collect();
        let name = |nic: &Nic| format!("{}:{}", nic.host, hosts[nic.host][nic.index].name);
        let rails = of(&Vec::from_iter(hosts.iter().map(Vec::as_slice)));
        (rails
            .iter()
            .map(|rail| Vec::from_iter(rail.iter().map(name)).join(" ")))
        .collect()
    }

    #[test]
    fn subnets_count_before_names_and_names_before_positions() {
        let swapped = ["x=10.0.0.1/24 y=10.0.1.1/24", "x=10.0.1.2/24 y=10.0.0.2/24"];
        assert_eq!(rails(&swapped), ["0:x 1:y", "0:y 1:x"]);
        assert_eq!(
            rails(&["q r", "p q r", "p q r"]),
            ["1:p 2:p", "0:q 1:q 2:q", "0:r 1:r 2:r"]
        );
        assert_eq!(rails(&["a b", "c d"]), ["0:a 1:c", "0:b 1:d"]);
    }

    #[test]
    fn routed_rails_are_known_by_their_blocks() {
        let hosts = [
            "a=10.1.0.1/31 b=10.2.0.1/31",
            "d=10.2.0.3/31",
            "e=10.1.0.5/31 f=10.2.0.5/31",
        ];
        assert_eq!(rails(&hosts), ["0:a 2:e", "0:b 1:d 2:f"]);
    }

    #[test]
    fn each_cable_of_a_ring_is_a_rail() {
        let ring = [
            "l=10.0.3.1/24 r=10.0.1.1/24",
            "l=10.0.1.2/24 r=10.0.2.2/24",
            "l=10.0.2.3/24 r=10.0.3.3/24",
        ];
        assert_eq!(rails(&ring), ["0:r 1:l", "1:r 2:l", "0:l 2:r"]);
    }
}
