//! `braid drain`, `braid undrain`, and the standbys that a drain or a failover relies on.

use std::process::Command;
use std::time::Instant;

use testkit::process::Run;
use testkit::rank::Rank;
use testkit::{eventually, note, paths, seconds};

use crate::case::{Case, EACH_TRANSPORT, VERBS};
use crate::job::{Job, LIGHT, await_line, usual_mix};
use crate::network::{Fault, Network, Plan};
use crate::operator::{Seen, list, metric, output_of};
use crate::stream::Stream;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new(links_leave_in_both_directions_and_return).on(EACH_TRANSPORT),
        Case::plain(a_fused_link_keeps_its_other_rail),
        Case::plain(a_drain_holds_though_every_other_path_dies),
        Case::plain(a_drain_that_would_leave_no_path_is_refused),
        Case::plain(a_standby_that_dies_is_reported_until_its_repair),
        Case::new(a_dead_rdma_standby_is_reported)
            .on(VERBS)
            .cabled(Plan::rails(2).without_ipv6()),
    ]
}

fn braid(command: &str, nic: &str, rank: &Rank) -> Run {
    let pid = format!("--pid={}", rank.pid());
    Run::start(Command::new(paths::command()).args([command, nic, &pid]))
}

fn links_leave_in_both_directions_and_return(network: &Network) {
    let (job, outward) = Job::running_with(network, LIGHT);
    let back = || Stream::dial(network, (&job.b, &["b0"]), (&job.a, &["a0"]), LIGHT);
    let inward = back();
    inward.connected();
    inward.flow();
    // On RoCE, the interface's name stands for the port on it too.
    let said = braid("drain", "a0", &job.a).succeeds();
    assert!(
        said.starts_with("Drained ") && said.contains(&network.device("a0")),
        "{said}"
    );
    // The command has returned, so the cable may go.
    network.inject(Fault::Silent("a0"));
    let later = back();
    later.connected();
    later.carry_up_to(3);
    outward.expect_on("b1");
    inward.expect_on("a1");
    for rank in [&job.a, &job.b] {
        let drains = rank.log().containing("drain with ");
        let [line] = &drains[..] else {
            panic!("{drains:?}")
        };
        assert!(line.contains("is drained until braid undrain"), "{line}");
        note(format_args!(
            "figure: a drain {}",
            line.rsplit_once("; ").unwrap().1
        ));
        assert_eq!(Seen::of(rank, "0").total("failovers", None), 0);
    }
    assert!(output_of(&["status"], &[&job.a]).contains(" drained "));
    assert!(metric(&job.a, "nic_drained", "a0") >= 1.0);

    network.repair(Fault::Silent("a0"));
    outward.stays_healthy_for(seconds(2));
    outward.expect_on("b1");
    braid("undrain", &network.device("a0"), &job.a).succeeds();
    outward.expect_on("b0");
    inward.expect_on("a0");
    assert_eq!(metric(&job.a, "nic_drained", ""), 0.0);
    outward.finish();
    inward.finish();
}

fn a_fused_link_keeps_its_other_rail(network: &Network) {
    let job = Job::start(network);
    let stream = job.open(&["a0", "a1"], &["b0", "b1"], usual_mix(network));
    stream.flow();
    braid("drain", "b1", &job.b).succeeds();
    stream.expect_on("b0");
    braid("drain", "b0", &job.b).fails_with("no other path to ");
    braid("undrain", "b1", &job.b).succeeds();
    stream.expect_traffic("both rails", 4, |it| {
        it.share("b0") > 0.25 && it.share("b1") > 0.25
    });
    stream.finish();
}

fn a_drain_holds_though_every_other_path_dies(network: &Network) {
    let (job, stream) = Job::running_with(network, LIGHT);
    braid("drain", "b0", &job.b).succeeds();
    network.inject(Fault::Silent("b1"));
    await_line(&job.a, "every path to host-b is down");
    let outage = job.a.log().containing("every path to").remove(0);
    assert!(
        outage.contains("b0 is drained until braid undrain"),
        "{outage}"
    );
    braid("undrain", "b0", &job.b).succeeds();
    stream.expect_on("b0");
    stream.finish();
}

/// The standby has just died, so only a new probe can tell.
fn a_drain_that_would_leave_no_path_is_refused(network: &Network) {
    let (job, stream) = Job::running_with(network, LIGHT);
    job.await_proof("tcp", "a1", "b1");
    braid("drain", "eth9", &job.a).fails_with("no rank has eth9; choose among: a0, a1");
    network.inject(Fault::Silent("b1"));
    let refusals = [braid("drain", "a0", &job.a), braid("drain", "b0", &job.b)];
    for (run, peer) in refusals.into_iter().zip(["host-b", "host-a"]) {
        run.fails_with(&format!("on {peer} works"));
    }
    network.repair(Fault::Silent("b1"));
    job.a.stop();
    braid("drain", "b0", &job.b).fails_with("on host-a does not answer");
    braid("drain", "a0", &job.a).fails_with("it is stopped");
    job.a.signal(libc::SIGCONT);
    stream.expect_on("b0");
    assert!(job.migrations().is_empty() && job.a.log().containing("drain").is_empty());
}

fn lose_a_standby(network: &Network, job: &Job, fault: Fault) {
    let transport = network.target.transport();
    job.await_proof(transport, "a1", "b1");
    let began = Instant::now();
    network.inject(fault);
    await_line(
        &job.a,
        &format!("a standby to host-b is down, so links cannot fail over to it: {transport} ("),
    );
    note(format_args!(
        "figure: a dead standby was reported after {:.1?}",
        began.elapsed()
    ));
    for (rank, nic) in [(&job.a, "a1"), (&job.b, "b1")] {
        let is_lost =
            |path: &serde_json::Value| path["is_lost_standby"] == true && path["state"] == "down";
        let seen = Seen::when(rank, "the lost standby", |it| {
            list(&it.peer()["paths"]).iter().any(is_lost)
        });
        assert!(seen.peer()["state"] == "degraded" && seen.exit_status == 0);
        assert_eq!(
            [nic, ""].map(|it| metric(rank, "lost_standbys", it)),
            [1.0; 2]
        );
    }
    assert!(output_of(&["status"], &[&job.a]).contains("has lost a standby to "));
}

/// The link is idle, since a standby may die during a checkpoint too.
fn a_standby_that_dies_is_reported_until_its_repair(network: &Network) {
    let (job, stream) = Job::linked(network, LIGHT);
    lose_a_standby(network, &job, Fault::Silent("b1"));
    network.repair(Fault::Silent("b1"));
    for rank in [&job.a, &job.b] {
        eventually("the repair", || metric(rank, "lost_standbys", "") == 0.0);
        Seen::when(rank, "a sound peer", |it| it.peer()["state"] == "ok");
    }
    assert_eq!(job.a.log().warnings().len(), 1);
    network.inject(Fault::Down("a0"));
    stream.flow();
    stream.expect_on("b1");
}

fn a_dead_rdma_standby_is_reported(network: &Network) {
    let (job, _stream) = Job::linked(network, LIGHT);
    lose_a_standby(network, &job, Fault::NoRdma("b1"));
}
