//! Chooses IP interfaces as NCCL does.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use if_addrs::IfAddr;

use super::subnet;
use crate::error::{Error, Result};
use crate::protocol::info::{MAX_ADDRESSES, SharedSubnet, is_link_local};
use crate::settings::{Family, NameFilter, Settings, Subnet};
use crate::sys::routing::Ipv4Settings;
use crate::sys::{netdev, sysfs};

pub const MAX_INTERFACES: usize = 16;

/// One address of an interface.
#[derive(Clone, Debug)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub subnet: Subnet,
    /// The interface drops a packet for this address unless the reply would leave through it.
    pub has_strict_rp_filter: bool,
    /// `Some` if another interface of this host is in the same subnet.
    pub shared: Option<SharedSubnet>,
    /// The speed in Mbit/s of an interface that is up, unless it is virtual.
    pub true_megabits: Option<u32>,
}

/// The rules by which interfaces were chosen at `init`, and by which later ones are admitted: the
/// first that matched any, and those that NCCL prefers to it.
#[derive(Debug)]
pub struct Selection(Vec<Rule>);

#[derive(Debug)]
enum Rule {
    Named(NameFilter),
    /// Matches the interfaces in the subnet of `NCCL_COMM_ID`.
    Near(IpAddr),
}

impl Selection {
    pub fn admits(&self, entry: &Interface) -> bool {
        self.0.iter().any(|rule| match rule {
            Rule::Named(filter) => filter.admit(&entry.name, None).is_some(),
            Rule::Near(root) => entry.subnet.contains(*root),
        })
    }
}

impl Interface {
    /// The error for an interface that offers no address.
    pub fn absence(name: &str) -> Error {
        Error::path(format!("{name} is down or has no address"))
    }

    pub fn address(&self) -> IpAddr {
        self.subnet.address
    }

    /// The name without the label that an address may add, as in `eth0:1`.
    pub fn device(&self) -> &str {
        self.name.split(':').next().unwrap_or(&self.name)
    }

    pub fn megabits(&self) -> Option<i32> {
        let speed = sysfs::read(&format!("class/net/{}/speed", self.name))?;
        speed.parse().ok().filter(|&speed| speed > 0)
    }

    /// Adds this interface's scope to a link-local address, which is ambiguous without one.
    pub fn scoped(&self, mut address: SocketAddr) -> SocketAddr {
        if let SocketAddr::V6(address) = &mut address
            && address.ip().is_unicast_link_local()
        {
            address.set_scope_id(self.index);
        }
        address
    }
}

/// Returns the chosen interfaces, each with its first address. The list is never empty.
pub fn discover(settings: &Settings) -> Result<(Vec<Interface>, Selection)> {
    let up = list()?.into_iter().filter(|(_, is_up)| *is_up);
    choose(up.map(|(entry, _)| entry).collect(), settings)
}

/// Lists every address of every interface that is up, with its routing properties.
pub fn running() -> Result<Vec<Interface>> {
    let (mut all, are_up): (Vec<_>, Vec<_>) = list()?.into_iter().unzip();
    let mut sysctls = Ipv4Settings::default();
    for entry in all.iter_mut().filter(|entry| entry.address().is_ipv4()) {
        entry.has_strict_rp_filter = sysctls.get(entry.device(), "rp_filter") == 1;
    }
    let up = all.iter().zip(are_up).filter(|(_, is_up)| *is_up);
    let mut speeds = HashMap::new();
    let examine = |(entry, _): (&Interface, _)| {
        let speed = || {
            sysfs::has_hardware(entry.device())
                .then(|| entry.megabits())??
                .try_into()
                .ok()
        };
        let shared = subnet::sharing(entry, &all, &mut sysctls);
        Ok(Interface {
            shared: shared.map_err(|cause| Error::os("look up a route", cause))?,
            true_megabits: *speeds.entry(entry.index).or_insert_with(speed),
            ..entry.clone()
        })
    };
    up.map(examine).collect()
}

/// The name of each interface that was not chosen, and why.
pub fn passed_over(chosen: &[Interface], settings: &Settings) -> Result<Vec<(String, String)>> {
    let running = running()?;
    let reason = |netdev: &netdev::Netdev| match &settings.socket_interfaces {
        Some(filter) if filter.admit(&netdev.name, None).is_none() => {
            format!("left out by NCCL_SOCKET_IFNAME={filter}")
        }
        _ if netdev.is_up && !netdev.is_running => "it has no carrier".into(),
        _ if !netdev.is_running => "the interface is down".into(),
        _ if addresses_of(&netdev.name, &running, settings).is_empty() => {
            match settings.socket_family {
                Some(_) => "it has no address of the family in NCCL_SOCKET_FAMILY".into(),
                None => "it has no address".into(),
            }
        }
        _ if chosen.len() == MAX_INTERFACES => {
            format!("past the limit of {MAX_INTERFACES} interfaces")
        }
        _ => "NCCL's default prefers the others; NCCL_SOCKET_IFNAME overrides that".into(),
    };
    let mut others = netdev::list();
    others.retain(|netdev| chosen.iter().all(|it| it.name != netdev.name));
    let explained = others.iter().map(|it| (it.name.clone(), reason(it)));
    Ok(explained.collect())
}

/// The interfaces that would be chosen, and that are up and have an address, but no carrier.
pub fn without_carrier(selection: &Selection, settings: &Settings) -> Result<Vec<String>> {
    let is_wanted = |entry: &Interface| {
        selection.admits(entry) && is_usable(entry, settings) && !is_link_local(entry.address())
    };
    let addresses = list()?;
    let is_missed = |netdev: &netdev::Netdev| {
        let mut own = addresses.iter().filter(|(it, _)| it.index == netdev.index);
        // A bridge has no carrier while nothing is attached to it.
        let is_bridge = sysfs::path(format!("class/net/{}/bridge", netdev.name)).exists();
        netdev.is_up && !netdev.is_running && !is_bridge && own.any(|(it, _)| is_wanted(it))
    };
    let missed = netdev::list().into_iter().filter(is_missed);
    Ok(missed.map(|netdev| netdev.name).collect())
}

/// The interface's usable addresses. A link-local address counts if there is no other, or if the
/// interface shares its subnet, since routing, ARP and `rp_filter` cannot confuse that address.
pub fn addresses_of(name: &str, running: &[Interface], settings: &Settings) -> Vec<Interface> {
    let all = (running.iter()).filter(|entry| entry.name == name && is_usable(entry, settings));
    let (local, mut addresses): (Vec<_>, Vec<_>) =
        all.cloned().partition(|it| is_link_local(it.address()));
    if addresses.is_empty() {
        addresses = local;
    } else if addresses.iter().any(|it| it.shared.is_some()) {
        addresses.extend(local.into_iter().next());
    }
    addresses.truncate(MAX_ADDRESSES);
    addresses
}

pub fn is_usable(entry: &Interface, settings: &Settings) -> bool {
    let family = settings.socket_family;
    entry.address() != Ipv6Addr::LOCALHOST
        && family.is_none_or(|family| family == Family::of(entry.address()))
}

/// Every address, and whether its interface is up.
fn list() -> Result<Vec<(Interface, bool)>> {
    let addresses =
        if_addrs::get_if_addrs().map_err(|cause| Error::os("list the IP interfaces", cause))?;
    let listed = addresses.into_iter().map(|entry| {
        let prefix = match &entry.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        let is_up = entry.is_oper_up();
        let interface = Interface {
            index: entry.index.unwrap_or(0),
            subnet: Subnet {
                address: entry.ip(),
                prefix: prefix.into(),
            },
            name: entry.name,
            has_strict_rp_filter: false,
            shared: None,
            true_megabits: None,
        };
        (interface, is_up)
    });
    Ok(listed.collect())
}

/// The rules in NCCL's order of preference. `NCCL_COMM_ID` is resolved only if its rule is reached.
fn rules(settings: &Settings) -> Box<dyn Iterator<Item = Rule> + '_> {
    if let Some(filter) = &settings.socket_interfaces {
        return Box::new([Rule::Named(filter.clone())].into_iter());
    }
    let named = |list| NameFilter::of_interfaces(list).map(Rule::Named);
    let root = settings.comm_id.iter();
    let root = root.filter_map(|root| root.to_socket_addrs().ok()?.next());
    let others = ["^docker,lo,virbr", "docker", "lo", "virbr"];
    let rules = named("ib").into_iter();
    let rules = rules.chain(root.map(|root| Rule::Near(root.ip())));
    Box::new(rules.chain(others.into_iter().filter_map(named)))
}

fn choose(running: Vec<Interface>, settings: &Settings) -> Result<(Vec<Interface>, Selection)> {
    let mut selection = Selection(Vec::new());
    let chosen = rules(settings).find_map(|rule| {
        selection.0.push(rule);
        let mut chosen: Vec<Interface> = Vec::new();
        for entry in running.iter().filter(|entry| selection.admits(entry)) {
            if is_usable(entry, settings)
                && chosen.len() < MAX_INTERFACES
                && chosen.iter().all(|other| other.name != entry.name)
            {
                chosen.push(entry.clone());
            }
        }
        (!chosen.is_empty()).then_some(chosen)
    });
    chosen.map(|chosen| (chosen, selection)).ok_or_else(|| {
        let filter = settings.socket_interfaces.as_ref();
        let filter = filter.map_or("(unset)".into(), NameFilter::to_string);
        let describe = |entry: &Interface| format!("{} ({})", entry.name, entry.address());
        let found = Vec::from_iter(running.iter().map(describe)).join(", ");
        Error::usage(format!(
            "no running interface matches NCCL_SOCKET_IFNAME={filter} and NCCL_SOCKET_FAMILY; \
             choose among: {}",
            if found.is_empty() { "none" } else { &found }
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interface(entry: &&str) -> Interface {
        let (name, address) = entry.split_once(' ').unwrap();
        Interface {
            name: name.into(),
            index: 1,
            subnet: Subnet {
                address: address.parse().unwrap(),
                prefix: 24,
            },
            has_strict_rp_filter: false,
            shared: None,
            true_megabits: None,
        }
    }

    fn chosen(present: &[&str], variables: &[(&str, &str)]) -> Result<Vec<String>> {
        let running = present.iter().map(interface).collect();
        let (chosen, _) = choose(running, &Settings::from_pairs(variables).unwrap())?;
        Ok(chosen
            .iter()
            .map(|entry| format!("{} {}", entry.name, entry.address()))
            .collect())
    }

    const HOST: [&str; 7] = [
        "lo 127.0.0.1",
        "docker0 203.0.113.1",
        "eth0 192.0.2.1",
        "eth1 198.51.100.1",
        "lo ::1",
        "eth0 2001:db8::1",
        "ib0 203.0.113.9",
    ];

    #[test]
    fn the_default_order_is_nccls() {
        assert_eq!(chosen(&HOST, &[]).unwrap(), [HOST[6]]);
        assert_eq!(chosen(&HOST[..6], &[]).unwrap(), HOST[2..4]);
        assert_eq!(
            chosen(&HOST[..6], &[("NCCL_COMM_ID", "198.51.100.7:5")]).unwrap(),
            [HOST[3]]
        );
        assert_eq!(chosen(&HOST[..2], &[]).unwrap(), [HOST[1]]);
        assert_eq!(chosen(&HOST[..1], &[]).unwrap(), [HOST[0]]);
    }

    #[test]
    fn a_later_interface_is_admitted_unless_nccl_likes_it_less_than_those_it_chose() {
        let running = HOST[..3].iter().map(interface).collect();
        let (_, selection) = choose(running, &Settings::from_pairs(&[]).unwrap()).unwrap();
        let admitted = [0, 1, 3, 6].map(|index| selection.admits(&interface(&HOST[index])));
        assert_eq!(admitted, [false, false, true, true]);
    }

    #[test]
    fn a_family_selects_the_address_and_skips_the_ipv6_loopback() {
        let variables = [
            ("NCCL_SOCKET_IFNAME", "lo,eth"),
            ("NCCL_SOCKET_FAMILY", "AF_INET6"),
        ];
        assert_eq!(chosen(&HOST, &variables).unwrap(), [HOST[5]]);
    }

    #[test]
    fn a_filter_that_matches_nothing_lists_what_there_is() {
        let error = chosen(&HOST, &[("NCCL_SOCKET_IFNAME", "=eth")])
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("NCCL_SOCKET_IFNAME=\"=eth\"") && error.contains("eth1 (198.51.100.1)"),
            "{error}"
        );
    }
}
