//! Times when nothing arrives: which of them are failures.

use std::time::Instant;

use testkit::rank::Mix;
use testkit::{KIB, MIB, seconds, until};

use crate::case::{Case, TCP};
use crate::job::Step::{Back, Over};
use crate::job::{Job, await_line, expect_longer_than, expect_warning, route};
use crate::network::{Fault, Network, Plan};

pub fn cases() -> Vec<Case> {
    let impatient = |case: Case| case.with("BRAID_PEER_TIMEOUT", "3s");
    let stopped = |name, end| impatient(Case::named(name, move |it| stop_one_end(it, end)));
    vec![
        Case::plain(an_outage_of_over_two_minutes_ends_no_job),
        Case::new(requests_wait_until_any_path_is_repaired),
        Case::new(the_only_link_goes_down_and_comes_back).cabled(Plan::rails(1)),
        Case::plain(an_outage_with_no_route_to_probe_is_logged).cabled(Plan::rails(1)),
        Case::plain(the_only_nic_serves_while_it_is_dormant).cabled(Plan::rails(1)),
        impatient(Case::new(both_ends_fail_after_the_peer_timeout)),
        stopped("outage::a_stopped_receiver_is_not_failed", 1),
        stopped("outage::a_stopped_sender_is_not_failed", 0).on(TCP),
        impatient(Case::new(a_slow_link_is_not_failed)).with("BRAID_STEERING", "off"),
    ]
}

fn requests_wait_until_any_path_is_repaired(network: &Network) {
    let (_job, stream) = Job::running(network);
    network.inject(Fault::Silent("b1"));
    network.inject(Fault::Silent("b0"));
    stream.stays_healthy_for(seconds(3));
    network.repair(Fault::Silent("b1"));
    stream.expect_on("b1");
    stream.finish();
}

/// NCCL's Socket survives it too, but its backed-off retransmission would take 75 s more.
fn an_outage_of_over_two_minutes_ends_no_job(network: &Network) {
    let (_job, stream) = Job::running(network);
    let faults = ["b0", "b1"].map(Fault::Silent);
    faults.iter().for_each(|&fault| network.inject(fault));
    stream.stays_healthy_for(seconds(130));
    faults.iter().for_each(|&fault| network.repair(fault));
    stream.expect_progress();
    stream.finish();
}

fn the_only_link_goes_down_and_comes_back(network: &Network) {
    let (_job, stream) = Job::running(network);
    for fault in [Fault::Down("a0"), Fault::Down("b0")] {
        network.inject(fault);
        stream.stays_healthy_for(seconds(1));
        network.repair(fault);
        stream.expect_on("b0");
    }
    stream.finish();
}

fn an_outage_with_no_route_to_probe_is_logged(network: &Network) {
    let (job, stream) = Job::running(network);
    network.inject(Fault::Down("a0"));
    await_line(&job.a, "every path to host-b is down");
    expect_warning(&job.a, &["every path to host-b", "a0 is down"]);
    network.repair(Fault::Down("a0"));
    stream.finish();
}

/// While `a0` is dormant, the link takes the kernel's route from an unlisted source. Its return to
/// the listed route must be logged as a failback.
fn the_only_nic_serves_while_it_is_dormant(network: &Network) {
    let (job, stream) = Job::running(network);
    network.inject(Fault::Dormant("a0"));
    job.expect_migrations(&[Over("b0", "b0")]);
    stream.expect_on("b0");
    network.repair(Fault::Dormant("a0"));
    job.expect_migrations(&[Over("b0", "b0"), Back("b0", "b0")]);
    stream.expect_on("b0");
    stream.finish();
}

fn both_ends_fail_after_the_peer_timeout(network: &Network) {
    let (job, stream) = Job::running(network);
    network.inject(Fault::Down("a0"));
    stream.expect_on("b1");
    let start = Instant::now();
    network.inject(Fault::Silent("b1"));
    until("an end to fail", || {
        stream.ends().iter().find_map(|end| end.status().error)
    });
    // The last sign of life may be somewhat older than the fault.
    expect_longer_than(seconds(2), start);
    stream.expect_failure();
    let transport = network.target.transport();
    for (from, to) in [("a0", "b0"), ("a1", "b1")] {
        let history = route(network, transport, from, to) + ": ";
        expect_warning(&job.a, &["no path to host-b", &history]);
        expect_warning(&job.b, &["no path to host-a", &history]);
    }
    stream.close();
}

/// More is in flight than sockets can buffer.
fn stop_one_end(network: &Network, which: usize) {
    let (job, stream) = Job::running_with(network, Mix::Only(network.target.scaled(8 * MIB, MIB)));
    let (stopped, other) = (stream.ends()[which], stream.ends()[1 - which]);
    stopped.rank.signal(libc::SIGSTOP);
    std::thread::sleep(seconds(5));
    other.healthy();
    stopped.rank.signal(libc::SIGCONT);
    stream.expect_on("b0");
    stream.finish();
    job.expect_no_warning();
}

/// One message takes longer than the peer timeout. Only steering may take the faster standby.
fn a_slow_link_is_not_failed(network: &Network) {
    let (job, stream) = Job::linked(network, Mix::Only(512 * KIB));
    network.limit("b0", 1000);
    let start = stream.meter();
    stream.carry_up_to(1);
    let traffic = stream.meter().since(&start);
    assert!(traffic.bytes("b0") > 512 * KIB as u64, "{traffic:?}");
    stream.finish();
    job.expect_no_warning();
}
