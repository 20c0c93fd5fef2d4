//! Links that spread over the spines of a fabric.

use testkit::rank::Mix;
use testkit::{KIB, eventually, seconds};

use crate::case::{Case, TCP};
use crate::job::{Job, await_line};
use crate::network::{Network, Plan, host_of};
use crate::stream::Stream;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new(four_links_fill_four_spines).cabled(Plan::FOUR_PAIRS_ON_FOUR_SPINES),
        Case::plain(each_cable_carries_what_it_can).cabled(Plan::spines(2)),
        // In the guest a window holds so few writes that its error can pass for a gain.
        Case::new(a_link_that_gains_nothing_goes_back_to_one_flow)
            .cabled(Plan::spines(1))
            .on(TCP),
    ]
}

/// A window of these takes a spine in the guest an eighth of a second. Larger ones would make a
/// queue's delay exceed the time for which steering measures.
pub fn large(network: &Network) -> Mix {
    Mix::Only(network.target.scaled(512, 32) * KIB)
}

/// Starts traffic from each host of the first leaf to one of the second.
pub fn four_links(network: &Network) -> [Stream<'_>; 4] {
    let pairs = [("a0", "e0"), ("b0", "f0"), ("c0", "g0"), ("d0", "h0")];
    let ranks = pairs.map(|(from, to)| [from, to].map(|nic| network.start_rank(host_of(nic))));
    let streams: [_; 4] = std::array::from_fn(|at| {
        let ((from, to), [sender, receiver]) = (pairs[at], &ranks[at]);
        Stream::dial(
            network,
            (sender, &[from]),
            (receiver, &[to]),
            large(network),
        )
    });
    streams.iter().for_each(|stream| _ = stream.connected());
    streams.iter().for_each(Stream::flow);
    streams
}

/// Waits for two seconds in which the spines' shares of the traffic fit.
#[track_caller]
fn expect_shares(stream: &Stream, what: &str, fit: impl Fn(&[f64]) -> bool) {
    eventually(what, || {
        let before = stream.network.spine_bytes();
        stream.stays_healthy_for(seconds(2));
        let after = stream.network.spine_bytes().into_iter();
        let bytes: Vec<_> = after.zip(before).map(|(a, b)| (a - b) as f64).collect();
        let total: f64 = bytes.iter().sum();
        fit(&Vec::from_iter(bytes.iter().map(|it| it / total)))
    });
}

/// With one flow each, the links would leave a spine idle under nine seeds of ten.
fn four_links_fill_four_spines(network: &Network) {
    let streams = four_links(network);
    let logs = || streams.each_ref().map(|stream| stream.sender.rank.log());
    // Under one seed in ten, the spines are full before any link has spread.
    eventually("a link to spread", || {
        (logs().iter()).any(|log| !log.containing(" flows)").is_empty())
    });
    expect_shares(&streams[0], "traffic on every spine", |shares| {
        shares.iter().all(|&it| it > 0.15)
    });
    assert!(logs().iter().all(|log| log.migrations().is_empty()));
    streams.iter().for_each(|stream| _ = stream.finish());
}

fn each_cable_carries_what_it_can(network: &Network) {
    network.limit_spine(1, network.spine_rate() / 3);
    let job = Job::start(network);
    let stream = job.open(&["a0"], &["b0"], large(network));
    stream.flow();
    expect_shares(&stream, "three quarters on the fast cable", |shares| {
        (0.68..0.82).contains(&shares[0])
    });
    stream.finish();
}

fn a_link_that_gains_nothing_goes_back_to_one_flow(network: &Network) {
    let job = Job::start(network);
    let stream = job.open(&["a0"], &["b0"], large(network));
    stream.flow();
    await_line(&job.a, " flows)");
    // On a busy machine, two measurements of one rate can differ by the 10% that would count as a gain.
    network.limit_spine(0, network.spine_rate() * 2 / 3);
    await_line(&job.a, "has not paid");
    await_line(&job.a, " flows); now over ");
    stream.expect_progress();
    stream.finish();
    job.expect_no_warning();
}
