//! Fused NICs.

use testkit::rank::Mix;
use testkit::{KIB, MIB, eventually};

use crate::case::Case;
use crate::job::{Job, usual_mix};
use crate::network::{Fault, Network, Nic};
use crate::stream::Stream;

const BOTH_OF_A: &[Nic] = &["a0", "a1"];
const BOTH_OF_B: &[Nic] = &["b0", "b1"];

pub fn cases() -> Vec<Case> {
    vec![
        Case::new(each_rail_carries_what_it_can),
        Case::new(a_small_message_takes_one_path),
        Case::new(the_ends_may_be_fused_differently),
        Case::new(a_member_is_lost_and_comes_back),
    ]
}

/// An equal split would give each rail half, and one that favours a rail would give it all.
fn each_rail_carries_what_it_can(network: &Network) {
    let job = Job::start(network);
    let stream = job.open(BOTH_OF_A, BOTH_OF_B, large(network));
    let rate = network.usual_rate();
    for (fast, slow) in [("b0", "b1"), ("b1", "b0")] {
        stream.drain();
        network.limit(fast, rate * 3 / 4);
        network.limit(slow, rate / 4);
        stream.flow();
        stream.expect_traffic(&format!("three quarters on {fast}"), 20, |traffic| {
            (0.68..0.82).contains(&traffic.share(fast))
                && traffic.transport() == network.target.transport()
        });
    }
    stream.finish();
    job.expect_no_warning();
}

fn a_small_message_takes_one_path(network: &Network) {
    const MESSAGES: u64 = 30;
    let job = Job::start(network);
    let stream = job.open(BOTH_OF_A, BOTH_OF_B, Mix::Only(8 * KIB));
    let path = job.a.log().first_path("host-b");
    assert!(path.uses("b0") && path.uses("b1"), "{path:?}");
    let whole = (1..=MESSAGES).filter(|&number| {
        let before = stream.meter();
        stream.carry_up_to(number);
        let traffic = stream.meter().since(&before);
        traffic.share(traffic.busiest()) > 0.85
    });
    // A probe may cross the other rail at the same time.
    let whole = whole.count() as u64;
    assert!(
        whole > MESSAGES * 2 / 3,
        "{whole} of {MESSAGES} took one path"
    );
    stream.finish();
}

fn the_ends_may_be_fused_differently(network: &Network) {
    let job = Job::start(network);
    let pairs: [(&[Nic], &[Nic]); 3] = [
        (BOTH_OF_A, &["b1"]),
        (&["a1"], BOTH_OF_B),
        (BOTH_OF_A, &["b1", "b0"]),
    ];
    for (from, to) in pairs {
        let stream = job.open(from, to, usual_mix(network));
        stream.flow();
        if from.len() == to.len() {
            expect_both(&stream);
        } else {
            stream.expect_traffic("the rail that both ends have", 2, |traffic| {
                traffic.share("b1") > 0.3 && traffic.transport() == network.target.transport()
            });
        }
        stream.finish();
    }
    job.expect_migrations(&[]);
}

fn a_member_is_lost_and_comes_back(network: &Network) {
    let job = Job::start(network);
    let stream = job.open(BOTH_OF_A, BOTH_OF_B, large(network));
    stream.flow();
    expect_both(&stream);
    for (fault, survivor) in [(Fault::Silent("b0"), "b1"), (Fault::Down("a1"), "b0")] {
        // Traffic alone would not show a migration: the survivor has a backlog of its own.
        let migrations = || job.migrations().len();
        let migrations_before = migrations();
        network.inject(fault);
        eventually("a failover", || migrations() > migrations_before);
        stream.expect_on(survivor);
        network.repair(fault);
        eventually("a failback", || migrations() > migrations_before + 1);
        expect_both(&stream);
    }
    stream.finish();
    let returns: Vec<_> = job.migrations().iter().map(|found| found.back).collect();
    assert_eq!(returns, [false, true, false, true]);
}

fn large(network: &Network) -> Mix {
    Mix::Only(network.target.scaled(2 * MIB, MIB / 2))
}

fn expect_both(stream: &Stream) {
    stream.expect_traffic("both rails", 3, |traffic| {
        (0.25..0.75).contains(&traffic.share("b0"))
            && traffic.transport() == stream.network.target.transport()
    });
}
