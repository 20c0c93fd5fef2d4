//! Chooses IP interfaces as NCCL does.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use if_addrs::IfAddr;

use crate::error::{Error, Result};
use crate::protocol::card::{MAX_ADDRESSES, is_link_local};
use crate::settings::{Family, NameFilter, Settings, Subnet};
use crate::sys::{netdev, sysfs};

const MAX_INTERFACES: usize = 16;

/// One address of an interface.
#[derive(Clone, Debug)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub subnet: Subnet,
}

impl Interface {
    /// Why the interface of that name offers no address.
    pub fn absence(name: &str) -> Error {
        Error::path(format!("{name} is down or has no address"))
    }

    pub fn address(&self) -> IpAddr {
        self.subnet.address
    }

    pub fn megabits(&self) -> Option<i32> {
        let speed = sysfs::read(&format!("class/net/{}/speed", self.name))?;
        speed.parse().ok().filter(|&speed| speed > 0)
    }

    /// A link-local address means nothing until it names the interface to use.
    pub fn scoped(&self, mut address: SocketAddr) -> SocketAddr {
        if let SocketAddr::V6(address) = &mut address
            && address.ip().is_unicast_link_local()
        {
            address.set_scope_id(self.index);
        }
        address
    }
}

/// The chosen interfaces, each with its first address. Never empty.
pub fn discover(settings: &Settings) -> Result<Vec<Interface>> {
    choose(list()?, settings)
}

/// Every usable address of every interface that is up.
pub fn running(settings: &Settings) -> Result<Vec<Interface>> {
    let mut running = list()?;
    running.retain(|entry| is_usable(entry, settings));
    Ok(running)
}

/// The name of each interface that was not chosen, and why.
pub fn passed_over(chosen: &[Interface], settings: &Settings) -> Result<Vec<(String, String)>> {
    let running = running(settings)?;
    let reason = |netdev: &netdev::Netdev| match &settings.socket_interfaces {
        Some(filter) if filter.admit(&netdev.name, None).is_none() => {
            format!("left out by NCCL_SOCKET_IFNAME={filter}")
        }
        _ if !netdev.is_running => "the interface is down".into(),
        _ if addresses_of(&netdev.name, &running).is_empty() => match settings.socket_family {
            Some(_) => "it has no address of the family in NCCL_SOCKET_FAMILY".into(),
            None => "it has no address".into(),
        },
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

/// A link-local address counts only where there is no other.
pub fn addresses_of(name: &str, running: &[Interface]) -> Vec<Interface> {
    let all = running.iter().filter(|entry| entry.name == name).cloned();
    let (local, routable): (Vec<_>, Vec<_>) = all.partition(|it| is_link_local(it.address()));
    let mut addresses = if routable.is_empty() { local } else { routable };
    addresses.truncate(MAX_ADDRESSES);
    addresses
}

fn is_usable(entry: &Interface, settings: &Settings) -> bool {
    let family = settings.socket_family;
    entry.address() != Ipv6Addr::LOCALHOST
        && family.is_none_or(|family| family == Family::of(entry.address()))
}

fn list() -> Result<Vec<Interface>> {
    let addresses =
        if_addrs::get_if_addrs().map_err(|cause| Error::os("list the IP interfaces", cause))?;
    let running = addresses
        .into_iter()
        .filter(|entry| entry.is_oper_up())
        .map(|entry| {
            let prefix = match &entry.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            };
            Interface {
                index: entry.index.unwrap_or(0),
                subnet: Subnet {
                    address: entry.ip(),
                    prefix: prefix.into(),
                },
                name: entry.name,
            }
        });
    Ok(running.collect())
}

fn choose(running: Vec<Interface>, settings: &Settings) -> Result<Vec<Interface>> {
    let select = |wanted: &dyn Fn(&Interface) -> bool| {
        let mut chosen: Vec<Interface> = Vec::new();
        for entry in running.iter().filter(|entry| wanted(entry)) {
            if is_usable(entry, settings)
                && chosen.len() < MAX_INTERFACES
                && chosen.iter().all(|other| other.name != entry.name)
            {
                chosen.push(entry.clone());
            }
        }
        (!chosen.is_empty()).then_some(chosen)
    };
    let matching = |filter: &NameFilter| select(&|entry| filter.admit(&entry.name, None).is_some());
    let named = |list| matching(&NameFilter::of_interfaces(list)?);
    let near_root = || {
        let root = settings.comm_id.as_ref()?.to_socket_addrs().ok()?.next()?;
        select(&|entry| entry.subnet.contains(root.ip()))
    };
    let chosen = match &settings.socket_interfaces {
        Some(filter) => matching(filter),
        None => named("ib").or_else(near_root).or_else(|| {
            ["^docker,lo,virbr", "docker", "lo", "virbr"]
                .into_iter()
                .find_map(named)
        }),
    };
    chosen.ok_or_else(|| {
        let filter = settings
            .socket_interfaces
            .as_ref()
            .map_or("(unset)".into(), NameFilter::to_string);
        let found: Vec<_> = running
            .iter()
            .map(|entry| format!("{} ({})", entry.name, entry.address()))
            .collect();
        Error::usage(format!(
            "no running interface matches NCCL_SOCKET_IFNAME={filter} and NCCL_SOCKET_FAMILY; \
             choose among: {}",
            if found.is_empty() {
                "none".into()
            } else {
                found.join(", ")
            }
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(present: &[&str], variables: &[(&str, &str)]) -> Result<Vec<String>> {
        let running = present.iter().map(|entry| {
            let (name, address) = entry.split_once(' ').unwrap();
            Interface {
                name: name.into(),
                index: 1,
                subnet: Subnet {
                    address: address.parse().unwrap(),
                    prefix: 24,
                },
            }
        });
        let chosen = choose(running.collect(), &Settings::from_pairs(variables).unwrap())?;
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
