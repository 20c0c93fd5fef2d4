//! What has reached a host, by the kernel's counters.

use std::collections::BTreeMap;
use std::fs;

use testkit::eventually;

use super::{Network, Nic, host_of};
use crate::stream::Stream;

#[derive(Clone, Debug)]
pub struct Reading {
    delivered: BTreeMap<Nic, u64>,
    /// RoCE is the only UDP here.
    rdma_packets: u64,
}

impl Network {
    /// Waits until the stream's data leaves by `from` and arrives at `to`, and its acknowledgements
    /// take the same NICs back.
    #[track_caller]
    pub fn expect_through(&self, stream: &Stream, from: Nic, to: Nic) {
        eventually(&format!("traffic from {from} to {to}"), || {
            let before = [from, to].map(|nic| self.sent(host_of(nic)));
            stream.expect_on(to);
            let is_busiest = |(nic, before): (Nic, &Reading)| {
                self.sent(host_of(nic)).since(before).share(nic) > 0.75
            };
            let mut ends = [from, to].into_iter().zip(&before);
            ends.all(is_busiest)
        });
    }

    /// How many TCP connections the host has tried to open.
    pub fn connection_attempts(&self, host: &str) -> u64 {
        const ACTIVE_OPENS: usize = 4;
        let counters = self.on(host, || table("snmp"));
        number(counters.rsplit_once("\nTcp:").unwrap().1, ACTIVE_OPENS)
    }

    /// What the switch has received from each of the host's NICs.
    fn sent(&self, host: &str) -> Reading {
        Reading {
            delivered: self.port_counters(host, 0),
            rdma_packets: 0,
        }
    }

    fn port_counters(&self, host: &str, column: usize) -> BTreeMap<Nic, u64> {
        let ports = table("dev");
        let counter = |nic| {
            let row = ports.split_once(&format!("to-{nic}:"));
            (nic, row.map_or(0, |(_, counters)| number(counters, column)))
        };
        self.plan.nics_of(host).into_iter().map(counter).collect()
    }

    pub fn meter(&self, host: &str) -> Reading {
        let count_udp = || {
            let (ipv4, ipv6) = (table("snmp"), table("snmp6"));
            let count = |row: Option<(&str, &str)>| row.map_or(0, |row| number(row.1, 0));
            count(ipv4.rsplit_once("\nUdp:")) + count(ipv6.split_once("Udp6InDatagrams"))
        };
        let delivered = self.port_counters(host, 8);
        let rdma_packets = self.target.in_guest().then(|| self.on(host, count_udp));
        Reading {
            delivered,
            rdma_packets: rdma_packets.unwrap_or(0),
        }
    }
}

impl Reading {
    pub fn since(&self, earlier: &Self) -> Self {
        // A NIC that is made anew counts from 0.
        let gain = |(&nic, bytes): (&Nic, &u64)| (nic, bytes.saturating_sub(earlier.bytes(nic)));
        Self {
            delivered: self.delivered.iter().map(gain).collect(),
            rdma_packets: self.rdma_packets - earlier.rdma_packets,
        }
    }

    pub fn bytes(&self, nic: Nic) -> u64 {
        self.delivered[nic]
    }

    pub fn total(&self) -> u64 {
        self.delivered.values().sum()
    }

    pub fn share(&self, nic: Nic) -> f64 {
        self.bytes(nic) as f64 / self.total() as f64
    }

    pub fn busiest(&self) -> Nic {
        self.delivered.iter().max_by_key(|entry| entry.1).unwrap().0
    }

    /// `tcp` if the RDMA packets were too few to have carried most of the bytes.
    pub fn transport(&self) -> &'static str {
        const LARGEST_PACKET: u64 = 4200;
        match 2 * self.rdma_packets * LARGEST_PACKET > self.total() {
            true => "verbs",
            false => "tcp",
        }
    }
}

pub fn table(name: &str) -> String {
    fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default()
}

pub fn number(counters: &str, column: usize) -> u64 {
    let word = counters.split_whitespace().nth(column);
    word.unwrap().parse().unwrap()
}
