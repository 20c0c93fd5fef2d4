//! The hosts are so far apart that a round trip takes longer than a LAN's probes are given.

use std::time::{Duration, Instant};

use testkit::rank::WINDOW;

use crate::case::Case;
use crate::job::{Job, LIGHT, expect_longer_than};
use crate::network::{Network, Plan};

const REGIONAL: Duration = Duration::from_millis(20);

pub fn cases() -> Vec<Case> {
    let rails = |round_trip| Plan::rails(2).with_round_trip(round_trip);
    vec![Case::plain(traffic_crosses_and_takes_its_time).cabled(rails(REGIONAL))]
}

fn traffic_crosses_and_takes_its_time(network: &Network) {
    const GROUPS: u64 = 10;
    let (_job, stream) = Job::linked(network, LIGHT);
    let start = Instant::now();
    // Each group is sent once the last has arrived, so each has to cross by itself.
    for groups in 1..=GROUPS {
        stream.carry_up_to(groups);
    }
    expect_longer_than(REGIONAL / 2 * GROUPS as u32, start);
    stream.carry_up_to(GROUPS + 2 * WINDOW);
    stream.finish();
}
