//! Four hosts are cabled as a ring, with a subnet for each cable, and each sends to every other.

use std::collections::BTreeSet;
use std::rc::Rc;

use testkit::rank::{Mix, Rank};
use testkit::{KIB, eventually, note};

use crate::case::{Case, EACH_TRANSPORT};
use crate::network::{Fault, Network, Nic, Plan, RING_SYSFS, host_of};
use crate::operator::{Seen, list};
use crate::stream::Stream;

const MESSAGE: usize = 32 * KIB;
/// The messages by which a link's way is traced.
const MESSAGES: u64 = 4;

/// The ports that NCCL chooses at the sender and at the receiver. Two are a fused device.
const CHOICES: [[&[usize]; 2]; 5] = [
    [&[0], &[0]],
    [&[1], &[1]],
    [&[0], &[1]],
    [&[1], &[0]],
    [&[0, 1], &[0, 1]],
];

pub fn cases() -> Vec<Case> {
    let (alone, with_lan) = (Plan::ring(), Plan::ring_and_lan());
    let cases = [
        Case::new(opposite_hosts_share_the_lan).cabled(with_lan),
        Case::new(forwarding_comes_before_the_lan).cabled(with_lan),
    ];
    let mut cases = Vec::from(cases.map(|case| case.on(EACH_TRANSPORT)));
    cases.extend([
        Case::plain(forwarding_needs_no_lan).cabled(alone),
        Case::plain(traffic_goes_round_a_dead_cable).cabled(with_lan),
    ]);
    let with_speeds = |case: Case| case.with("SYSFS_PATH", RING_SYSFS);
    cases.into_iter().map(with_speeds).collect()
}

fn opposite_hosts_share_the_lan(network: &Network) {
    let mut ring = Ring::start(network);
    ring.run_all_to_all();
    ring.expect_ways(false);
    ring.expect_calm();
    for rank in &ring.ranks {
        assert!(rank.log().migrations().is_empty(), "at {}", rank.host);
    }
}

fn forwarding_comes_before_the_lan(network: &Network) {
    network.forward_around_the_ring();
    let mut ring = Ring::start(network);
    // Until host a has met its neighbours, it takes them for routers, and RoCE passes through them.
    ring.dial(0, 2, CHOICES[0]);
    ring.links[0].2.connected();
    assert_eq!(ring.trace(&ring.links[0].2).0, network.target.transport());
    ring.run_all_to_all();
    ring.expect_ways(true);
    ring.expect_calm();
}

fn forwarding_needs_no_lan(network: &Network) {
    network.forward_around_the_ring();
    // NCCL's own sockets take whichever port comes first.
    assert_eq!(network.reachable_nics().len(), 8);
    let mut ring = Ring::start(network);
    ring.run_all_to_all();
    ring.expect_ways(true);
    ring.expect_calm();
}

fn traffic_goes_round_a_dead_cable(network: &Network) {
    network.forward_around_the_ring();
    let [a, c] = ["a", "c"].map(|host| network.start_rank(host));
    let stream = Stream::dial(network, (&a, &["a1"]), (&c, &["c0"]), Mix::Only(MESSAGE));
    stream.connected();
    stream.flow();
    stream.expect_on("c0");
    network.inject(Fault::Silent("b0"));
    stream.expect_on("c1");
    network.inject(Fault::Silent("d1"));
    stream.expect_on("c9");
    network.repair(Fault::Silent("b0"));
    stream.expect_on("c0");
    stream.finish();
}

struct Ring<'a> {
    network: &'a Network,
    ranks: Vec<Rc<Rank>>,
    /// Each with the sender's position, and the steps from there to the receiver.
    links: Vec<(usize, usize, Stream<'a>)>,
}

impl<'a> Ring<'a> {
    fn start(network: &'a Network) -> Self {
        let hosts = network.plan.hosts().into_iter();
        Self {
            network,
            ranks: hosts.map(|host| network.start_rank(host)).collect(),
            links: Vec::new(),
        }
    }

    fn dial(&mut self, from: usize, steps: usize, choice: [&[usize]; 2]) {
        let ends = [&self.ranks[from], &self.ranks[(from + steps) % 4]];
        let [a, b] = [0, 1].map(|end| {
            let nics = self.network.plan.nics_of(ends[end].host);
            Vec::from_iter(choice[end].iter().map(|&port| nics[port]))
        });
        let stream = Stream::dial(
            self.network,
            (ends[0], &a),
            (ends[1], &b),
            Mix::Only(MESSAGE),
        );
        self.links.push((from, steps, stream));
    }

    /// All links are set up at once, and then carry traffic at once.
    fn run_all_to_all(&mut self) {
        for (from, steps) in (0..4).flat_map(|from| (1..4).map(move |steps| (from, steps))) {
            // The guest has time for one choice for each pair.
            let one = &CHOICES[self.links.len() % CHOICES.len()..][..1];
            for &choice in self.network.target.scaled(&CHOICES[..], one) {
                self.dial(from, steps, choice);
            }
        }
        let streams = || self.links.iter().map(|link| &link.2);
        let slowest = streams().map(Stream::connected).max().unwrap();
        note(format_args!(
            "figure: the slowest set-up took {slowest:.2?}"
        ));
        streams().for_each(|stream| stream.allow(2 * MESSAGES));
        streams().for_each(|stream| stream.carry_up_to(2 * MESSAGES));
    }

    /// Neighbours use their cable and the target's transport. Opposite hosts use TCP, on the LAN or
    /// through one neighbour or both.
    fn expect_ways(&self, is_forwarded: bool) {
        for (from, steps, stream) in &self.links {
            let nic = |steps: usize, port: usize| {
                let host = self.ranks[(from + steps) % 4].host;
                self.network.plan.nics_of(host)[port]
            };
            let (onward, back) = (vec![nic(1, 0), nic(2, 0)], vec![nic(3, 1), nic(2, 1)]);
            let (transport, ways) = match steps {
                1 => (self.network.target.transport(), vec![vec![nic(1, 0)]]),
                3 => (self.network.target.transport(), vec![vec![nic(3, 1)]]),
                _ if is_forwarded => ("tcp", vec![[&onward[..], &back].concat(), onward, back]),
                _ => ("tcp", vec![vec![nic(2, 2)]]),
            };
            let (sender, receiver) = (self.ranks[*from].host, host_of(ways[0][ways[0].len() - 1]));
            let what = format!("{transport} from {sender} to {receiver}, through one of {ways:?}");
            eventually(&what, || {
                let (used, nics) = self.trace(stream);
                note(format_args!(
                    "{sender} to {receiver}: {used} through {nics:?}"
                ));
                used == transport && ways.iter().any(|way| nics == way.iter().copied().collect())
            });
        }
    }

    /// Sends on that link alone. Returns the transport, and the NICs to which the switch has
    /// delivered more than acknowledgements and probes amount to.
    fn trace(&self, stream: &Stream) -> (&'static str, BTreeSet<Nic>) {
        let meter = |rank: &Rc<Rank>| self.network.meter(rank.host);
        let (before, at_receiver) = (Vec::from_iter(self.ranks.iter().map(meter)), stream.meter());
        stream.carry_up_to(stream.arrived() + MESSAGES);
        let mut nics = BTreeSet::new();
        for (rank, before) in self.ranks.iter().zip(&before) {
            let traffic = meter(rank).since(before);
            let own = self.network.plan.nics_of(rank.host).into_iter();
            nics.extend(own.filter(|nic| traffic.bytes(nic) >= MESSAGE as u64));
        }
        (stream.meter().since(&at_receiver).transport(), nics)
    }

    /// No peer is degraded, and a rank says at most once that a NIC or RDMA does not lead to a peer.
    fn expect_calm(&self) {
        for rank in &self.ranks {
            Seen::when(rank, "three sound peers", |seen| {
                let peers = list(&seen.rank["peers"]);
                peers.len() == 3 && peers.iter().all(|peer| peer["state"] == "ok")
            });
            let mut warnings = rank.log().warnings();
            // A link may start on forwarded RoCE, if it does not know the forwarding host yet.
            warnings.retain(|line| !line.contains("failback with"));
            let take = |line: &mut String| line.contains("no subnet or router joins the RDMA");
            let without_rdma = warnings.extract_if(.., take).count();
            assert_eq!(without_rdma, self.network.target.scaled(0, 1));
            let is_expected = |line: &String| line.contains("leads elsewhere");
            assert!(
                warnings.len() <= 1 && warnings.iter().all(is_expected),
                "at {}: {warnings:?}",
                rank.host
            );
        }
    }
}
