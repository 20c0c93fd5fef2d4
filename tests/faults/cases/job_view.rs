//! The merged status of a running ring of eight names the planted fault and no other.

use std::fs;
use std::process::Command;
use std::rc::Rc;

use serde_json::Value;
use testkit::doctor::text;
use testkit::rank::{Mix, Rank};
use testkit::{KIB, PATIENCE, Random, eventually, note, paths, seconds, within};

use crate::case::{Case, VERBS};
use crate::culprit::{THREE_PERCENT, names_only, one_way, random, slow_down};
use crate::network::{Fault, Network, Nic, Plan, host_name};
use crate::operator::{list, output_of};
use crate::stream::Stream;

/// In kbit/s. Braid calls a virtual interface slow below 42 Mbit/s.
const RATE: u64 = 64_000;

pub fn cases() -> Vec<Case> {
    let ring = |case: Case| case.cabled(Plan::cluster(8));
    vec![
        ring(Case::plain(a_late_rank_and_a_stopped_one_are_named)),
        ring(Case::plain(
            a_dead_nic_a_one_way_loss_and_a_dead_switch_are_named,
        )),
        ring(Case::plain(a_port_at_a_third_of_its_speed_is_named)),
        ring(Case::plain(a_port_that_loses_three_percent_is_named)).allow_for_tcp_backoff(),
        Case::new(a_slow_and_a_dead_rdma_port_are_named)
            .cabled(Plan::cluster(3))
            .on(VERBS),
    ]
}

/// Each rank sends a message on the first rail only once it has received the one before.
struct Ring<'a> {
    nics: &'static [Nic],
    ranks: Vec<Rc<Rank>>,
    /// The link from each rank to the next.
    links: Vec<Stream<'a>>,
    random: Random,
}

impl<'a> Ring<'a> {
    fn connect(network: &'a Network, size: usize) -> Self {
        let nics = network.plan.segments[0];
        let hosts = network.plan.hosts().into_iter();
        let ranks: Vec<_> = hosts.map(|host| network.start_rank(host)).collect();
        let link = |from: usize| {
            let to = (from + 1) % nics.len();
            Stream::dial(
                network,
                (&ranks[from], &[nics[from]]),
                (&ranks[to], &[nics[to]]),
                Mix::Only(size),
            )
        };
        let links: Vec<_> = (0..nics.len()).map(link).collect();
        links.iter().for_each(|link| _ = link.connected());
        Self {
            nics,
            ranks,
            links,
            random: random(),
        }
    }

    fn running(network: &'a Network, size: usize) -> Self {
        let ring = Self::connect(network, size);
        ring.start(|_| u64::MAX);
        ring.links[0].expect_progress();
        ring
    }

    /// With small packets, a few such rings would be limited by the processors and not by their ports.
    fn at_full_rate(network: &'a Network) -> Self {
        slow_down(network, RATE);
        let nics = network.plan.segments.iter().copied().flatten();
        nics.for_each(|nic| network.use_jumbo_frames(nic));
        Self::running(network, 512 * KIB)
    }

    /// `groups` gives how many messages each rank takes part in.
    fn start(&self, groups: impl Fn(usize) -> u64) {
        for (from, link) in self.links.iter().enumerate() {
            let to = (from + 1) % self.links.len();
            link.receiver.allow(groups(to));
            self.links[to].sender.forward(&link.receiver, 1);
        }
    }

    /// As on a cluster, each host's report is made by itself.
    fn status(&self, options: &[&str]) -> String {
        let reports = self
            .ranks
            .iter()
            .map(|it| output_of(&["status", "--json", "--interval=0"], &[it]));
        fs::write("/run/job.json", String::from_iter(reports)).unwrap();
        let mut command = Command::new(paths::command());
        let output = command
            .args(["status", "--from", "/run/job.json"])
            .args(options)
            .output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    }

    /// Waits for a view that `fits`, and expects its sentence to open the screen.
    #[track_caller]
    fn expect(&self, words: &str, fits: impl Fn(&Value) -> bool) {
        let mut last = Value::Null;
        let look = || {
            std::thread::sleep(seconds(1) / 2);
            last = serde_json::from_str(&self.status(&["--json"])).unwrap();
            (text(&last["summary"]).contains(words) && fits(&last["culprits"])).then_some(())
        };
        let found = within(PATIENCE, look);
        note(format_args!("braid status --from:\n{}", self.status(&[])));
        assert!(found.is_some(), "no {words:?} in {last}");
    }

    #[track_caller]
    fn expect_rank(&self, kind: &str, rank: usize, words: &str) {
        self.expect(words, |culprits| match list(culprits) {
            [only] => only["kind"] == kind && matches!(list(&only["processes"]), [it] if it["host"] == host_name(self.ranks[rank].host)),
            _ => false,
        });
    }

    #[track_caller]
    fn expect_no_culprit(&self) {
        self.expect("", |culprits| list(culprits).is_empty());
    }
}

fn a_late_rank_and_a_stopped_one_are_named(network: &Network) {
    let mut ring = Ring::connect(network, 256 * KIB);
    let (late, stopped) = (ring.random.below(8), ring.random.below(8));
    ring.start(|rank| if rank == late { 3 } else { 20 });
    ring.expect_rank("late", late, "has not posted, and has kept 7 ranks waiting");

    ring.links
        .iter()
        .for_each(|link| _ = link.receiver.allow(20));
    eventually("the ring to finish", || {
        ring.links.iter().all(|it| it.arrived() == 20)
    });
    ring.ranks[stopped].stop();
    let running = ring
        .links
        .iter()
        .filter(|it| it.receiver.rank.host != ring.ranks[stopped].host);
    running.for_each(|link| _ = link.receiver.allow(40));
    ring.expect_rank(
        "stopped",
        stopped,
        "is stopped, and has kept 7 ranks waiting",
    );
}

fn a_dead_nic_a_one_way_loss_and_a_dead_switch_are_named(network: &Network) {
    let mut ring = Ring::at_full_rate(network);
    ring.expect("Nothing is wrong in 8 ranks.", |culprits| {
        list(culprits).is_empty()
    });
    let (dead, half_dead) = (ring.random.pick(ring.nics), ring.random.pick(ring.nics));
    for (nic, fault) in [
        (dead, Fault::Silent(dead)),
        (half_dead, one_way(half_dead, &mut ring.random)),
    ] {
        network.inject(fault);
        ring.expect(" is down", |culprits| names_only(culprits, nic, false));
        network.repair(fault);
        ring.expect_no_culprit();
    }
    network.inject(Fault::DeadSwitch(0));
    ring.expect("The rail of ", |culprits| list(culprits).len() == 1);
}

fn a_port_at_a_third_of_its_speed_is_named(network: &Network) {
    let mut ring = Ring::at_full_rate(network);
    ring.links[0].stays_healthy_for(seconds(2));
    ring.expect_no_culprit();
    let slow = ring.random.pick(ring.nics);
    network.throttle(slow, RATE / 3);
    ring.expect(" is slow", |culprits| names_only(culprits, slow, true));
}

fn a_port_that_loses_three_percent_is_named(network: &Network) {
    let mut ring = Ring::at_full_rate(network);
    let lossy = ring.random.pick(ring.nics);
    network.inject(Fault::LossTo(lossy, THREE_PERCENT));
    ring.expect(" is lossy", |culprits| names_only(culprits, lossy, true));
}

fn a_slow_and_a_dead_rdma_port_are_named(network: &Network) {
    let mut ring = Ring::running(network, 64 * KIB);
    let (slow, dead) = (ring.random.pick(ring.nics), ring.random.pick(ring.nics));
    ring.links[0].stays_healthy_for(seconds(3));
    network.throttle(slow, network.usual_rate() / 10);
    ring.expect(" is slow", |culprits| names_only(culprits, slow, true));
    network.throttle(slow, network.usual_rate());
    drop(ring);

    let ring = Ring::running(network, 64 * KIB);
    network.inject(Fault::NoRdma(dead));
    ring.expect(" is down", |culprits| names_only(culprits, dead, false));
}
