//! What can go wrong, and its repair.

use testkit::namespace::run;
use testkit::note;

use super::{DECOY_SUBNET, Flow, Network, Nic, host_of, spines};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The host takes the interface down.
    Down(Nic),
    /// The switch takes its port down, so the NIC loses its carrier.
    Unplugged(Nic),
    /// The interface is not reported as running, but the kernel routes through it. Every
    /// interface that comes up is in that state for a moment.
    Dormant(Nic),
    NoAddress(Nic),
    /// The RDMA device is removed, or the interface where there is none.
    NoDevice(Nic),
    /// The host answers every TCP packet with a reset.
    Refusing(Nic),
    /// The host answers one packet with a reset, after letting the given number pass.
    ResetAfter(Nic, u32),

    // The rest is dropped in the switch.
    Silent(Nic),
    /// Everything in that segment.
    DeadSwitch(usize),
    /// Everything on that spine, in both directions. The leaves keep their routes through it.
    DeadSpine(usize),
    /// The NIC falls silent once the given number of TCP and RDMA packets have passed.
    SilentAfter(Nic, u32),
    /// Nothing reaches the NIC.
    Deaf(Nic),
    /// Nothing from it reaches others.
    Mute(Nic),
    /// Some of the packets that reach the NIC.
    LossTo(Nic, Loss),
    /// Some of the packets that leave it.
    LossFrom(Nic, Loss),
    /// Large packets, as by a port with too small an MTU.
    Narrow(Nic),
    NoRdma(Nic),
    NoFlow(Flow),
    /// Everything between the plan's decoy addresses.
    NoDecoys,
    /// TCP packets that carry data, so that only handshakes complete.
    NoPayload,
    /// TCP connections to ports outside this range.
    Firewall(u16, u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loss {
    pub percent: usize,
    /// The number of TCP and RDMA packets that pass before the loss begins.
    pub after: usize,
}

impl Network {
    pub fn inject(&self, fault: Fault) {
        self.faults.borrow_mut().push(fault);
        self.apply(fault, true);
        note(format_args!("injected {fault:?}"));
    }

    /// Otherwise the switch sees TCP's packets before they are cut to the size of a segment.
    pub fn turn_segmentation_offload_off(&self, nic: Nic) {
        self.ip(nic, &format!("link set {nic} gso_max_segs 1"));
    }

    pub fn use_jumbo_frames(&self, nic: Nic) {
        run(&format!("ip link set to-{nic} mtu 9000"), "");
        self.ip(nic, &format!("link set {nic} mtu 9000"));
    }

    pub fn repair(&self, fault: Fault) {
        self.faults.borrow_mut().retain(|&other| other != fault);
        self.apply(fault, false);
        note(format_args!("repaired {fault:?}"));
    }

    fn apply(&self, fault: Fault, broken: bool) {
        let state = if broken { "down" } else { "up" };
        match fault {
            Fault::Down(nic) => {
                self.ip(nic, &format!("link set {nic} {state}"));
                // A packet that has just missed the link waits 3 s for ARP, and until then Soft-RoCE
                // cannot destroy its queue pair. An adapter drops such a packet.
                if broken && self.target.in_guest() {
                    self.ip(nic, &format!("neighbour flush dev {nic} nud incomplete"));
                }
            }
            Fault::Unplugged(nic) => _ = run(&format!("ip link set to-{nic} {state}"), ""),
            Fault::Dormant(nic) => {
                let state = if broken { "dormant" } else { "up" };
                self.ip(nic, &format!("link set {nic} state {state}"));
            }
            Fault::DeadSwitch(segment) => {
                _ = run(&format!("ip link set segment{segment} {state}"), "")
            }
            Fault::NoAddress(nic) => {
                let verb = if broken { "delete" } else { "add" };
                let address = self.plan.address(nic);
                self.ip(nic, &format!("address {verb} {address}/24 dev {nic}"));
            }
            Fault::NoDevice(nic) => match (self.target.in_guest(), broken) {
                (false, true) => self.ip(nic, &format!("link delete {nic}")),
                (false, false) => self.plug(&[nic]),
                (true, true) => {
                    let command = format!("rdma link delete {}", self.device(nic));
                    self.on(host_of(nic), || run(&command, ""));
                }
                (true, false) => self.add_rdma_devices(&[nic]),
            },
            Fault::Refusing(nic) | Fault::ResetAfter(nic, _) => {
                self.on(host_of(nic), || {
                    self.filter("inet", "input", Fault::rules_in_host)
                });
            }
            _ => self.filter("bridge", "forward", Fault::rules_in_switch),
        }
    }

    /// Replaces all the rules in one step.
    fn filter(&self, family: &str, hook: &str, rules: fn(Fault) -> Vec<String>) {
        let faults = self.faults.borrow();
        let rules: Vec<_> = faults.iter().copied().flat_map(rules).collect();
        let script = format!(
            "add table {family} faults\nflush table {family} faults\n\
             table {family} faults {{\nchain {hook} {{\ntype filter hook {hook} priority 0\n{}\n}}\n}}\n",
            rules.join("\n")
        );
        run("nft -f -", &script);
    }
}

/// Counts the packets that reach it, from 0.
const PACKET_NUMBER: &str = "numgen inc mod 1000000000";

impl Loss {
    fn packets(self) -> String {
        let Self { percent, after } = self;
        let late = format!("meta l4proto {{ tcp, udp }} {PACKET_NUMBER} >= {after}");
        format!("{late} numgen random mod 100 <= {}", percent - 1)
    }
}

impl Fault {
    fn rules_in_host(self) -> Vec<String> {
        let (nic, which) = match self {
            Self::Refusing(nic) => (nic, String::new()),
            Self::ResetAfter(nic, count) => (nic, format!("{PACKET_NUMBER} {count}")),
            _ => return Vec::new(),
        };
        vec![format!(
            "iifname {nic} meta l4proto tcp {which} reject with tcp reset"
        )]
    }

    fn rules_in_switch(self) -> Vec<String> {
        let both_ways = |nic: Nic, what: &str| {
            vec![
                format!("iifname to-{nic} {what}"),
                format!("oifname to-{nic} {what}"),
            ]
        };
        let matches = match self {
            Self::Silent(nic) => both_ways(nic, ""),
            Self::SilentAfter(nic, count) => both_ways(
                nic,
                &format!("meta l4proto {{ tcp, udp }} {PACKET_NUMBER} >= {count}"),
            ),
            Self::DeadSpine(spine) => spines::ports(spine)
                .map(|port| format!("iifname {port}"))
                .into(),
            Self::Deaf(nic) => vec![format!("oifname to-{nic}")],
            Self::Mute(nic) => vec![format!("iifname to-{nic}")],
            Self::LossTo(nic, loss) => vec![format!("oifname to-{nic} {}", loss.packets())],
            Self::LossFrom(nic, loss) => vec![format!("iifname to-{nic} {}", loss.packets())],
            Self::Narrow(nic) => both_ways(nic, "meta length > 1400"),
            Self::NoRdma(nic) => both_ways(nic, "udp dport 4791"),
            Self::NoFlow(Flow { from, to }) => vec![
                format!("meta l4proto {{ tcp, udp }} th sport {from} th dport {to}"),
                format!("tcp sport {to} tcp dport {from}"),
            ],
            Self::NoPayload => vec!["tcp flags & psh == psh".into()],
            Self::NoDecoys => vec![format!("ip daddr {DECOY_SUBNET}.0/24")],
            Self::Firewall(first, last) => {
                vec![format!(
                    "tcp flags & (syn | ack) == syn tcp dport != {first}-{last}"
                )]
            }
            _ => Vec::new(),
        };
        matches
            .into_iter()
            .map(|packets| packets + " drop")
            .collect()
    }
}
