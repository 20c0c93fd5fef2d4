//! Many hosts, each of which sends to every other. The summary also tells what a peer costs.

use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Instant;

use testkit::rank::{Mix, Order, Rank, Status, WINDOW};
use testkit::{KIB, PATIENCE, holds_within, note, until};

use super::check::check;
use crate::case::Case;
use crate::culprit::slow_down;
use crate::network::{Fault, Network, Plan, Reading, host_name};
use crate::operator::list;
use crate::stream::Stream;

const HOSTS: u8 = 32;
const PEERS: usize = HOSTS as usize - 1;
/// Each way: a link's two streams, a control path on each rail, and the exit watch.
/// A control path that was made while the others were slow to answer may stay too.
const SOCKETS_FOR_A_PEER: RangeInclusive<usize> = 2 * 5..=2 * 6;

pub fn cases() -> Vec<Case> {
    vec![
        Case::plain(all_to_all_outlives_a_rail)
            .cabled(Plan::cluster(HOSTS))
            .greedy(),
        Case::plain(a_check_finds_no_culprit)
            .cabled(Plan::managed_cluster(HOSTS))
            .greedy(),
    ]
}

struct Cluster<'a> {
    network: &'a Network,
    ranks: Vec<Rc<Rank>>,
    /// What each rank held before its first link.
    descriptors: Vec<usize>,
}

fn all_to_all_outlives_a_rail(network: &Network) {
    let cluster = Cluster::start(network);
    let streams = cluster.connect();
    cluster.expect_carried_on(0, WINDOW);

    // The rail dies while the first half of the hosts is in mid-exchange.
    let (early, late) = cluster.ranks.split_at(cluster.ranks.len() / 2);
    allow(early, 3 * WINDOW);
    network.inject(Fault::DeadSwitch(0));
    allow(late, 3 * WINDOW);
    cluster.carry_up_to(4 * WINDOW);
    cluster.expect_migrated_to(1);
    cluster.expect_carried_on(1, 5 * WINDOW);

    network.repair(Fault::DeadSwitch(0));
    cluster.carry_up_to(6 * WINDOW);
    cluster.expect_migrated_to(0);
    cluster.expect_carried_on(0, 7 * WINDOW);
    cluster.expect_sockets();
    streams.iter().for_each(Stream::close);
}

/// `FAULTS_ALL_PAIRS=1` measures all pairs, which takes most of a minute.
fn a_check_finds_no_culprit(network: &Network) {
    network.fix_neighbours();
    slow_down(network, 24_000);
    let all_pairs = std::env::var_os("FAULTS_ALL_PAIRS").map(|_| "--all-pairs");
    let report = check(network, all_pairs.as_slice());
    let (pairs, partners) = (list(&report["pairs"]).len(), all_pairs.map_or(2, |_| PEERS));
    assert!(
        report["healthy"] == true && pairs == 2 * usize::from(HOSTS) * partners,
        "{report}"
    );
    note(format_args!(
        "figure: braid check measured {pairs} paths of {HOSTS} hosts in {} rounds and {:.1} s",
        report["rounds"],
        report["seconds"].as_f64().unwrap()
    ));
}

fn allow(ranks: &[Rc<Rank>], groups: u64) {
    for rank in ranks {
        rank.tell(Order::AllowEach(groups));
    }
}

impl<'a> Cluster<'a> {
    fn start(network: &'a Network) -> Self {
        network.fix_neighbours();
        let hosts = network.plan.hosts().into_iter();
        let ranks: Vec<_> = hosts.map(|host| network.start_rank(host)).collect();
        let listening = |rank: &Rc<Rank>| {
            let own = &network.plan.nics_of(rank.host)[..1];
            rank.listen(network.end(own, Mix::Only(0))).0.close();
            rank.footprint().descriptors
        };
        Self {
            network,
            descriptors: ranks.iter().map(listening).collect(),
            ranks,
        }
    }

    fn connect(&self) -> Vec<Stream<'a>> {
        let (began, before, mut streams) = (Instant::now(), self.meters(), Vec::new());
        for distance in 1..=PEERS {
            let receivers = self.ranks.iter().cycle().skip(distance);
            for (from, to) in self.ranks.iter().zip(receivers) {
                let [a, b] = [from, to].map(|rank| self.network.plan.nics_of(rank.host));
                // Each has sizes of its own, so that a message on the wrong link shows.
                let mix = Mix::UpTo(16 * KIB + 8 * streams.len());
                let stream = Stream::dial(self.network, (from, &a[..1]), (to, &b[..1]), mix);
                streams.push(stream);
            }
        }
        self.await_each("every connection", |end| end.set_up.is_some());
        self.expect_sockets();
        let bytes: u64 = self.traffic_since(&before).iter().map(Reading::total).sum();
        note(format_args!(
            "figure: {} links were set up in {:.2?}, with {} bytes on the wire for each",
            streams.len(),
            began.elapsed(),
            bytes / streams.len() as u64
        ));
        streams
    }

    #[track_caller]
    fn carry_up_to(&self, groups: u64) {
        allow(&self.ranks, groups);
        self.await_each(&format!("{groups} groups"), |end| end.groups == groups);
    }

    #[track_caller]
    fn await_each(&self, what: &str, holds: impl Fn(&Status) -> bool) {
        for rank in &self.ranks {
            until(&format!("{what} at {}", rank.host), || {
                // The first end is the listener that was never used.
                let ends = rank.ask::<Vec<Status>>(Order::Statuses).split_off(1);
                assert_eq!(ends.len(), 2 * PEERS);
                let error = ends.iter().find_map(|end| end.error.as_ref());
                assert_eq!(error, None, "at {}", rank.host);
                ends.iter().all(&holds).then_some(())
            });
        }
    }

    #[track_caller]
    fn expect_carried_on(&self, rail: usize, groups: u64) {
        let before = self.meters();
        self.carry_up_to(groups);
        for (rank, traffic) in self.ranks.iter().zip(self.traffic_since(&before)) {
            let nic = self.network.plan.nics_of(rank.host)[rail];
            assert!(traffic.share(nic) > 0.8, "{nic} of {traffic:?}");
        }
    }

    /// Waits until each link's last migration in the log is to that rail.
    #[track_caller]
    fn expect_migrated_to(&self, rail: usize) {
        let mut pauses = Vec::new();
        for rank in &self.ranks {
            let peers = || self.ranks.iter().filter(|peer| peer.host != rank.host);
            let what = format!("the links of {} to migrate to rail {rail}", rank.host);
            pauses.extend(until(&what, || {
                let migrations = rank.log().migrations();
                let pause = |peer: &Rc<Rank>| {
                    let last = migrations
                        .iter()
                        .rfind(|found| found.peer == host_name(peer.host))?;
                    let nic = self.network.plan.nics_of(peer.host)[rail];
                    last.now.uses(nic).then_some(last.pause_ms)
                };
                peers().map(pause).collect::<Option<Vec<_>>>()
            }));
        }
        pauses.sort_by(f64::total_cmp);
        note(format_args!(
            "figure: the migration to rail {rail} paused a link for {} ms in the median, and {} at most",
            pauses[pauses.len() / 2],
            pauses[pauses.len() - 1]
        ));
    }

    #[track_caller]
    fn expect_sockets(&self) {
        for (rank, before) in self.ranks.iter().zip(&self.descriptors) {
            let each = || (rank.footprint().descriptors - before) / PEERS;
            let fits = holds_within(PATIENCE, || SOCKETS_FOR_A_PEER.contains(&each()));
            assert!(fits, "{} has {} for a peer", rank.host, each());
        }
    }

    fn meters(&self) -> Vec<Reading> {
        let meter = |rank: &Rc<Rank>| self.network.meter(rank.host);
        self.ranks.iter().map(meter).collect()
    }

    fn traffic_since(&self, before: &[Reading]) -> Vec<Reading> {
        let readings = self.meters().into_iter().zip(before);
        readings.map(|(now, before)| now.since(before)).collect()
    }
}
