//! Finding single connections from outside, and resetting them.

use std::net::SocketAddr;

use testkit::namespace::run;
use testkit::{eventually, note};

use super::{Network, Nic, host_of};

/// The ports of a TCP connection, or of a queue pair's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub from: u16,
    pub to: u16,
}

impl Network {
    /// The flow that brings a NIC most bytes from now on.
    pub fn busiest_flow(&self, nic: Nic) -> Flow {
        let census = format!(
            "table bridge census {{\n\
             set flows {{ type inet_service . inet_service; flags dynamic; size 1000; }}\n\
             chain forward {{\ntype filter hook forward priority 1\n\
             oifname to-{nic} meta l4proto {{ tcp, udp }} add @flows {{ th sport . th dport counter }}\n\
             }}\n}}\n"
        );
        run("nft -f -", &census);
        let start = self.meter(host_of(nic));
        eventually("traffic to count", || {
            self.meter(host_of(nic)).since(&start).bytes(nic) > 200_000
        });
        let listing = run("nft list set bridge census flows", "");
        run("nft delete table bridge census", "");
        let words: Vec<_> = listing.split([' ', ',', '\n', '\t']).collect();
        let counts = words.windows(8).filter_map(|words| match *words {
            [from, ".", to, "counter", "packets", _, "bytes", bytes] => {
                let (from, to) = (from.parse().ok()?, to.parse().ok()?);
                Some((bytes.parse::<u64>().ok()?, Flow { from, to }))
            }
            _ => None,
        });
        let busiest = counts.max_by_key(|&(bytes, _)| bytes);
        busiest.unwrap_or_else(|| panic!("no flow in {listing}")).1
    }

    /// The TCP connections of a NIC's IPv4 address, roughly by age and each from its local port.
    pub fn connections(&self, nic: Nic) -> Vec<Flow> {
        self.sockets(nic, "", &format!("src {}", self.plan.address(nic)))
    }

    /// Resets one connection, at the NIC that it is from. Says whether it was still open.
    pub fn reset(&self, nic: Nic, flow: Flow) -> bool {
        let filter = format!("sport = :{} and dport = :{}", flow.from, flow.to);
        let found = !self.sockets(nic, "-K", &filter).is_empty();
        note(format_args!("reset {flow:?}: {found}"));
        found
    }

    /// Resets every connection of the NIC's host, and counts them.
    pub fn reset_all(&self, nic: Nic) -> usize {
        let count = self.sockets(nic, "-K", "").len();
        note(format_args!(
            "reset {count} connections at {}",
            host_of(nic)
        ));
        count
    }

    /// Where a host's listeners can be reached over IPv4.
    pub fn listeners(&self, host: &str) -> Vec<SocketAddr> {
        let listing = self.on(host, || run("ss -Htln", ""));
        let mut found = Vec::new();
        for line in listing.lines() {
            let local = line.split_whitespace().nth(3).unwrap();
            let bound = local.split([':', '%']).next().unwrap();
            for nic in self.plan.nics_of(host) {
                let address = self.plan.address(nic);
                if [&address, "0.0.0.0", "*"].contains(&bound) {
                    found.push(SocketAddr::new(address.parse().unwrap(), port(local)));
                }
            }
        }
        found
    }

    fn sockets(&self, nic: Nic, action: &str, filter: &str) -> Vec<Flow> {
        let command = format!("ss -Htne {action} state established {filter}");
        let listing = self.on(host_of(nic), || run(&command, ""));
        let parse = |line: &str| {
            let words: Vec<_> = line.split_whitespace().collect();
            let inode = |word: &&str| word.strip_prefix("ino:")?.parse::<u64>().ok();
            let (from, to) = (port(words[2]), port(words[3]));
            (words.iter().find_map(inode), Flow { from, to })
        };
        let mut rows: Vec<_> = listing.lines().map(parse).collect();
        rows.sort_by_key(|&(inode, _)| inode);
        rows.into_iter().map(|(_, flow)| flow).collect()
    }
}

fn port(address: &str) -> u16 {
    address.rsplit(':').next().unwrap().parse().unwrap()
}
