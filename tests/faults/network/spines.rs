//! Two leaf routers, and the equal-cost spines between them.
//!
//! A spine is a bridge in the switch, with the port `spineN-LEAF` towards each leaf. A leaf picks a
//! spine by a hash of each packet's addresses, protocol and ports, as a switch does.

use testkit::namespace::{self, run};
use testkit::note;

use super::meter::{number, table};
use super::plan::SUBNETS;
use super::{Network, routing};

const LEAVES: [&str; 2] = ["leaf0", "leaf1"];
/// The hash takes the fields below. Under policy 1 it would take the hash of the sender's socket,
/// which changes at a retransmission.
const HASH_CHOSEN_FIELDS: u8 = 3;
const ADDRESSES_PROTOCOL_AND_PORTS: u8 = 0x37;

impl Network {
    /// What each spine carries in each direction unless it is limited, in kbit/s.
    pub fn spine_rate(&self) -> u64 {
        self.target.scaled(100_000, 16_000)
    }

    /// Limits both directions of a spine, in kbit/s. The burst stays as it is, so this is safe
    /// under traffic.
    pub fn limit_spine(&self, spine: usize, rate: u64) {
        note(format_args!("limiting spine {spine} to {rate} kbit/s"));
        run("tc -batch -", &self.spine_shapers(spine, rate));
    }

    /// Gives every flow a spine anew. The leaves hash differently, so a flow's two directions
    /// take their spines independently.
    pub fn set_hash_seed(&self, seed: u32) {
        for (side, leaf) in (0..).zip(LEAVES) {
            // The kernel takes 0 for a random seed.
            let seed = (2 * seed + side + 1).to_string();
            self.set_sysctl(leaf, "ipv4/fib_multipath_hash_seed", &seed);
        }
    }

    /// The bytes that each spine has delivered to the receivers' leaf.
    pub fn spine_bytes(&self) -> Vec<u64> {
        let ports = table("dev");
        let bytes = |spine| {
            let (_, counters) = ports.split_once(&format!("{}:", port(spine, 1))).unwrap();
            number(counters, 8)
        };
        (0..self.plan.spine_count()).map(bytes).collect()
    }

    pub(super) fn add_spines(&self) {
        let (spines, mtu) = (0..self.plan.spine_count(), self.mtu());
        let mut cables = String::new();
        for spine in spines.clone() {
            cables += &format!("link add spine{spine} up type bridge mcast_snooping 0\n");
        }
        for (side, leaf) in LEAVES.into_iter().enumerate() {
            // The indices differ for the reason that `plug` gives.
            let cable = |port: &str, bridge: &str, peer: &str, index: usize| {
                format!(
                    "link add {port} index {index} mtu {mtu} master {bridge} up type veth \
                     peer name {peer} index {} mtu {mtu} netns {leaf}",
                    index + 100
                )
            };
            let first = 1000 * (side + 1);
            let (port_name, bridge) = (format!("to-{leaf}"), format!("segment{side}"));
            cables += &format!("netns add {leaf}\n");
            cables += &(cable(&port_name, &bridge, "hosts", first) + "\n");
            for spine in spines.clone() {
                let (bridge, peer) = (format!("spine{spine}"), format!("up{spine}"));
                cables += &cable(&port(spine, side), &bridge, &peer, first + 1 + spine);
                cables += &format!(" address {}\n", hardware_address(spine, side));
            }
        }
        run("ip -batch -", &cables);
        let shapers = spines.map(|spine| self.spine_shapers(spine, self.spine_rate()));
        run("tc -batch -", &shapers.collect::<String>());
        for (side, leaf) in LEAVES.into_iter().enumerate() {
            self.on(leaf, || self.configure_leaf(side));
        }
        self.set_hash_seed(0);
        self.add_default_routes();
    }

    /// The next hops are permanent neighbours, so a leaf never learns that a spine is dead.
    fn configure_leaf(&self, side: usize) {
        let gateway = self.plan.gateway(self.plan.segments[side][0]).unwrap();
        let mut commands = format!("address add {gateway}/24 dev hosts\nlink set hosts up\n");
        let mut route = format!("route add {}.0/24", SUBNETS[1 - side]);
        for spine in 0..self.plan.spine_count() {
            let [own, next] =
                [side, 1 - side].map(|it| format!("{}.{}", SUBNETS[2], 2 * spine + it));
            commands += &format!(
                "address add {own}/31 dev up{spine}\nlink set up{spine} up\n\
                 neighbour add {next} lladdr {} dev up{spine} nud permanent\n",
                hardware_address(spine, 1 - side)
            );
            route += &format!(" nexthop via {next}");
        }
        run("ip -batch -", &format!("{commands}{route}\n"));
        routing::configure("all", &[("forwarding", 1), ("rp_filter", 0)]);
        for (key, value) in [
            (
                "ipv4/fib_multipath_hash_fields",
                ADDRESSES_PROTOCOL_AND_PORTS,
            ),
            ("ipv4/fib_multipath_hash_policy", HASH_CHOSEN_FIELDS),
        ] {
            namespace::set_sysctl(key, value).unwrap();
        }
    }

    /// Soft-RoCE sends 512 KiB ahead on each queue pair, and takes seconds to resend a packet, so
    /// the guest's queues have room for 32 queue pairs.
    fn spine_shapers(&self, spine: usize, rate: u64) -> String {
        let (burst, queue) = self.target.scaled(("64kb", "2mb"), ("16kb", "16mb"));
        let shaper = |port| {
            format!(
                "qdisc replace dev {port} root tbf rate {rate}kbit burst {burst} limit {queue}\n"
            )
        };
        ports(spine).map(shaper).concat()
    }
}

/// The spine's ports towards the two leaves.
pub(super) fn ports(spine: usize) -> [String; 2] {
    [0, 1].map(|side| port(spine, side))
}

fn port(spine: usize, side: usize) -> String {
    format!("spine{spine}-{side}")
}

/// Of the leaf's end of the cable.
fn hardware_address(spine: usize, side: usize) -> String {
    format!("02:00:00:01:{side:02x}:{spine:02x}")
}
