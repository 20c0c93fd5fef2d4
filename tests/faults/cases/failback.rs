//! Going back to a repaired path. Each failover case does so after a short absence.

use std::time::Instant;

use testkit::{eventually, seconds};

use crate::case::{Case, EACH_TRANSPORT, VERBS};
use crate::job::Step::{Back, Over};
use crate::job::{Job, LIGHT};
use crate::network::{Fault, Network};

pub fn cases() -> Vec<Case> {
    vec![
        Case::plain(a_path_is_not_given_up).with("BRAID_PEER_TIMEOUT", "5s"),
        Case::new(the_warning_repeats_until_rdma_is_back)
            .with("BRAID_PEER_TIMEOUT", "10s")
            .on(VERBS),
        Case::new(a_flapping_link_is_held_back).on(EACH_TRANSPORT),
    ]
}

fn a_path_is_not_given_up(network: &Network) {
    let (job, stream) = Job::running_with(network, LIGHT);
    network.inject(Fault::Silent("b0"));
    stream.expect_on("b1");
    stream.drain();
    stream.stays_healthy_for(seconds(40));
    stream.flow();
    network.repair(Fault::Silent("b0"));
    stream.expect_on("b0");
    stream.finish();
    job.expect_migrations(&[Over("b0", "b1"), Back("b1", "b0")]);
}

fn the_warning_repeats_until_rdma_is_back(network: &Network) {
    network.inject(Fault::NoRdma("b1"));
    let (job, stream) = Job::running_with(network, LIGHT);
    network.inject(Fault::NoRdma("b0"));
    stream.expect_over("tcp", "b0");
    stream.drain();
    std::thread::sleep(seconds(20));
    let warnings = || job.a.log().containing("using TCP with host-b").len();
    assert_eq!(warnings(), 1);
    eventually("the warning to repeat", || warnings() == 2);
    stream.flow();
    network.repair(Fault::NoRdma("b0"));
    stream.expect_over("verbs", "b0");
    stream.finish();
    job.expect_migrations(&[Over("b0", "b0"), Back("b0", "b0")]);
}

/// Only the least wait is checked, which a slow machine cannot shorten.
fn a_flapping_link_is_held_back(network: &Network) {
    let (job, stream) = Job::running_with(network, LIGHT);
    for hold in [0, 1, 2, 4].map(seconds) {
        network.inject(Fault::Down("a0"));
        stream.expect_on("b1");
        let start = Instant::now();
        network.repair(Fault::Down("a0"));
        stream.expect_on("b0");
        let waited = start.elapsed();
        assert!(waited >= hold, "it was back after {waited:?}, not {hold:?}");
    }
    stream.finish();
    job.expect_migrations(&[Over("b0", "b1"), Back("b1", "b0")].repeat(4));
}
