//! The hosts are so far apart that a round trip takes longer than a LAN's probes are given.

use std::time::{Duration, Instant};

use testkit::rank::WINDOW;
use testkit::seconds;

use crate::case::Case;
use crate::job::Step::{Back, Over};
use crate::job::{Job, LIGHT, expect_longer_than, usual_mix};
use crate::network::{Fault, Network, Plan};

const REGIONAL: Duration = Duration::from_millis(20);
const OVERSEAS: Duration = Duration::from_millis(200);

pub fn cases() -> Vec<Case> {
    let rails = |round_trip| Plan::rails(2).with_round_trip(round_trip);
    let impatient = |case: Case| case.with("BRAID_PATH_TIMEOUT", "50ms");
    vec![
        impatient(Case::plain(a_healthy_link_is_left_alone)).cabled(rails(OVERSEAS)),
        Case::plain(a_silent_rail_is_left_until_its_repair).cabled(rails(OVERSEAS)),
        impatient(Case::plain(a_near_standby_does_not_keep_the_link))
            .cabled(Plan::rails(2).with_round_trip_on(0, OVERSEAS)),
        Case::plain(a_rail_that_is_down_is_left_until_its_repair).cabled(rails(REGIONAL)),
        Case::plain(traffic_crosses_and_takes_its_time).cabled(rails(REGIONAL)),
    ]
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

/// The path timeout is a quarter of the round trip.
fn a_healthy_link_is_left_alone(network: &Network) {
    /// A busy machine may hold up the delay line for long enough to cause a few probes.
    const MOST_PROBES: u64 = 8;
    let (job, stream) = Job::linked(network, usual_mix(network));
    assert!(job.a.log().first_path("host-b").uses("b0"));
    job.await_proof("tcp", "a1", "b1");
    let attempts = || network.connection_attempts("a") + network.connection_attempts("b");
    let sockets = || job.a.footprint().descriptors as u64;
    let before = (attempts(), sockets());
    // No acknowledgement is on its way when a lone message leaves.
    for groups in 1..=3 {
        stream.carry_up_to(groups);
    }
    // Steering judges its first two windows within this time.
    stream.flow();
    stream.stays_healthy_for(seconds(6));
    stream.expect_progress();
    // The connections that are still open are the eager window's bulk streams.
    let bulk_streams = sockets().saturating_sub(before.1);
    let probes = (attempts() - before.0).saturating_sub(bulk_streams);
    stream.finish();
    assert!(probes <= MOST_PROBES, "{probes} connections were opened");
    assert_eq!(job.a.log().containing("trial"), [""; 0]);
    job.expect_no_warning();
}

fn a_silent_rail_is_left_until_its_repair(network: &Network) {
    fail_over_and_back(network, Fault::Silent("b0"));
}

fn a_rail_that_is_down_is_left_until_its_repair(network: &Network) {
    fail_over_and_back(network, Fault::Down("a0"));
}

fn fail_over_and_back(network: &Network, fault: Fault) {
    let (job, stream) = Job::linked(network, LIGHT);
    stream.flow();
    stream.expect_progress();
    network.inject(fault);
    job.expect_migrations(&[Over("b0", "b1")]);
    stream.expect_progress();
    network.repair(fault);
    let steps = [Over("b0", "b1"), Back("b1", "b0")];
    job.expect_migrations(&steps);
    stream.expect_progress();
    stream.finish();
    job.expect_migrations(&steps);
}

/// The link may start on the standby, since only a first probe tells how far its own rail leads.
fn a_near_standby_does_not_keep_the_link(network: &Network) {
    let (_job, stream) = Job::linked(network, LIGHT);
    stream.flow();
    stream.expect_on("b0");
    stream.finish();
}
