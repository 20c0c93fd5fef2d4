//! Each fault is caused, and `braid status` must name it.

use serde_json::Value;
use testkit::doctor::text;
use testkit::rank::{Exit, Mix};
use testkit::{KIB, MIB};

use crate::case::{Case, EACH_TRANSPORT, VERBS};
use crate::job::{Job, LIGHT, expect_warning};
use crate::network::{Fault, Network, host_name};
use crate::operator::{Seen, list, metric};
use crate::target::Target;

/// It cannot be sent ahead of its receive.
const LARGE: Mix = Mix::Only(256 * KIB);

pub fn cases() -> Vec<Case> {
    vec![
        Case::new(a_late_peer_is_told_from_a_stopped_one_and_from_a_dead_path).on(EACH_TRANSPORT),
        Case::plain(a_receiver_knows_of_a_dead_path_that_only_the_sender_feels)
            .with("BRAID_PATH_TIMEOUT", "off"),
        Case::plain(a_peer_that_leaves_with_nothing_under_way_is_no_failure),
        Case::plain(a_wait_outlasts_a_failover),
        Case::plain(a_slow_path_is_not_called_dead).with("BRAID_STEERING", "off"),
        Case::plain(a_blocked_set_up_shows_at_both_ends),
        Case::new(a_failover_and_its_repair_show_at_both_ends)
            .on(&[Target::TcpWorkers, Target::Verbs]),
        Case::new(each_rail_is_credited_with_its_own_bytes)
            .on(&[Target::TcpWorkers, Target::Verbs]),
        Case::new(a_link_that_starts_on_another_nic_is_degraded).on(EACH_TRANSPORT),
        Case::new(tcp_in_place_of_rdma_is_degraded).on(VERBS),
    ]
}

fn a_late_peer_is_told_from_a_stopped_one_and_from_a_dead_path(network: &Network) {
    let job = Job::start(network);
    let [unreceived, unsent] = [(); 2].map(|()| job.open(&["a0"], &["b0"], LARGE));
    assert_eq!(Seen::of(&job.a, "0").exit_status, 0);
    unreceived.sender.allow(1);
    unsent.receiver.allow(1);
    let first = Seen::stall(&job.a, "send", "peer_has_not_posted");
    let [a, b] = [&job.a, &job.b].map(|it| format!("pid {} on {}", it.pid(), host_name(it.host)));
    expect_text(&first, &[&format!("{a} waits to send to {b}, since ")]);
    expect_text(&first, &["the peer has not posted a receive (1 link)"]);
    let stall = Seen::stall(&job.b, "receive", "peer_has_not_posted");
    expect_text(
        &stall,
        &[&format!("{b} waits to receive from {a}"), "a send"],
    );

    job.b.signal(libc::SIGSTOP);
    Seen::stall(&job.a, "send", "peer_stopped");
    let stopped = Seen::of(&job.b, "0");
    assert!(text(&stopped.rank["problem"]).contains("stopped"));
    assert_eq!(stopped.rank["process"]["host"], "host-b");
    job.b.signal(libc::SIGCONT);

    let faults = [Fault::Silent("b0"), Fault::Silent("b1")];
    faults.iter().for_each(|&fault| network.inject(fault));
    let last = Seen::stall(&job.a, "send", "path_down");
    Seen::stall(&job.b, "receive", "path_down");
    assert!(last["seconds"].as_f64() > first["seconds"].as_f64());

    faults.iter().for_each(|&fault| network.repair(fault));
    for stream in [&unreceived, &unsent] {
        stream.carry_up_to(1);
    }
    for rank in [&job.a, &job.b] {
        Seen::when(rank, "no stall", |seen| seen.exit_status == 0);
    }

    unreceived.sender.allow(2);
    job.b.signal(libc::SIGKILL);
    let failed = Seen::when(&job.a, "a failure", |it| it.peer()["state"] == "failed");
    let detail = failed.peer()["stalls"][0]["detail"].as_str().unwrap();
    assert!(detail.contains("the peer"), "{detail}");
}

/// Small packets pass, so the receiver's grants and heartbeats are all answered.
fn a_receiver_knows_of_a_dead_path_that_only_the_sender_feels(network: &Network) {
    let (job, stream) = Job::linked(network, LARGE);
    network.inject(Fault::Narrow("b0"));
    stream.allow(1);
    Seen::stall(&job.a, "send", "path_down");
    let stall = Seen::stall(&job.b, "receive", "path_down");
    expect_text(&stall, &["the path is down"]);
    let seen = Seen::when(&job.a, "retries", |seen| seen.total("retries", None) > 0);
    let mut paths = list(&seen.peer()["paths"]).iter();
    assert!(paths.any(|path| path["state"] == "silent" && path["local"]["nic"] == "a0"));
}

fn a_peer_that_leaves_with_nothing_under_way_is_no_failure(network: &Network) {
    let (job, stream) = Job::linked(network, LARGE);
    stream.carry_up_to(1);
    job.a.leave_after(1, Exit::Finalize);
    let seen = Seen::when(&job.b, "the close", |it| it.peer()["state"] == "closed");
    assert_eq!(seen.exit_status, 0);
    stream.receiver.allow(2);
    Seen::stall(&job.b, "receive", "failed");
}

fn a_wait_outlasts_a_failover(network: &Network) {
    let (job, stream) = Job::linked(network, LARGE);
    stream.carry_up_to(1);
    stream.receiver.allow(2);
    Seen::stall(&job.b, "receive", "peer_has_not_posted");
    network.inject(Fault::Down("a0"));
    let has_failed_over = |seen: &Seen| seen.total("failovers", None) == 1;
    Seen::when(&job.b, "the failover", has_failed_over);
    // The watchdog looks again in the meantime.
    let seen = Seen::of(&job.b, "0.2");
    assert_eq!(seen.peer()["stalls"][0]["cause"], "peer_has_not_posted");
}

fn a_slow_path_is_not_called_dead(network: &Network) {
    let (job, stream) = Job::linked(network, LARGE);
    network.limit("b0", 200);
    stream.allow(1);
    Seen::stall(&job.a, "send", "in_transit");
    Seen::stall(&job.b, "receive", "in_transit");
}

fn a_blocked_set_up_shows_at_both_ends(network: &Network) {
    let job = Job::start(network);
    network.inject(Fault::Firewall(1, 2));
    let _stream = job.dial(&["a0"], &["b0"], LIGHT);
    let stall = Seen::stall(&job.a, "send", "connecting");
    let detail = stall["detail"].as_str().unwrap();
    assert!(detail.contains(&network.plan.address("b0")), "{detail}");
    let seen = Seen::when(&job.b, "a wait", |seen| seen.exit_status == 1);
    assert_eq!(seen.rank["listeners"], 1);
}

fn a_failover_and_its_repair_show_at_both_ends(network: &Network) {
    let (job, stream) = Job::running(network);
    let ends = [(&job.a, ["a0", "a1"]), (&job.b, ["b0", "b1"])];
    let path = |seen: &Seen, nic| {
        let path = seen.path(network.target.transport(), &network.plan.address(nic));
        path.clone()
    };
    network.inject(Fault::Silent("b0"));
    stream.expect_on("b1");
    for (rank, [own, standby]) in ends {
        let seen = Seen::when(rank, "the standby", |it| {
            path(it, standby)["state"] == "active"
        });
        assert_eq!(seen.peer()["state"], "degraded");
        assert_eq!(path(&seen, own)["state"], "down");
        assert_eq!(path(&seen, own)["counts"]["failovers"], 1);
        assert_eq!(seen.rank["event_counts"]["failover"], 1);
        assert!(
            list(&seen.rank["events"])
                .iter()
                .any(|it| it["kind"] == "failover")
        );
        let seen = Seen::of(rank, "0.5");
        assert!(path(&seen, standby)["bytes_per_second"].as_f64() > Some(0.0));
        assert_eq!(path(&seen, own)["bytes_per_second"], 0.0);
    }
    assert!(Seen::of(&job.a, "0").total("retries", Some("a0")) > 0);

    network.repair(Fault::Silent("b0"));
    stream.expect_on("b0");
    for (rank, [own, _]) in ends {
        let seen = Seen::when(rank, "the repair", |it| it.peer()["state"] == "ok");
        assert_eq!(path(&seen, own)["state"], "active");
        assert!(seen.total("failbacks", Some(own)) >= 1);
    }
    let bytes = stream.finish();
    let (sender, receiver) = (Seen::of(&job.a, "0"), Seen::of(&job.b, "0"));
    assert!(list(&sender.rank["peers"]).is_empty());
    assert!(receiver.total("bytes", None) >= bytes);
    assert_eq!(sender.total("failovers", None), 1);
    assert_eq!(
        sender.total("messages", None),
        receiver.total("messages", None)
    );
    if network.target.in_guest() {
        assert!(sender.rank["nics"][0]["port_retries"].is_u64());
    }
}

fn each_rail_is_credited_with_its_own_bytes(network: &Network) {
    let job = Job::start(network);
    network.limit("b1", network.usual_rate() / 4);
    let stream = job.open(&["a0", "a1"], &["b0", "b1"], Mix::UpTo(2 * MIB));
    let before = stream.meter();
    stream.carry_up_to(network.target.scaled(120, 40));
    let on_the_wire = stream.meter().since(&before);
    let bytes = stream.finish();
    let (sender, receiver) = (Seen::of(&job.a, "0"), Seen::of(&job.b, "0"));
    assert_eq!(sender.total("bytes", None), bytes);
    for (from, to) in [("a0", "b0"), ("a1", "b1")] {
        let counted = receiver.total("bytes", Some(to));
        assert_eq!(sender.total("bytes", Some(from)), counted);
        let share = counted as f64 / bytes as f64;
        let is_near = (share - on_the_wire.share(to)).abs() < 0.1;
        assert!(counted > 0 && is_near, "{share} on {to}: {on_the_wire:?}");
    }
}

fn a_link_that_starts_on_another_nic_is_degraded(network: &Network) {
    let job = Job::start(network);
    let fault = network
        .target
        .scaled(Fault::Silent("b1"), Fault::NoRdma("b1"));
    network.inject(fault);
    let streams = [(); 3].map(|()| job.open(&["a1"], &["b1"], LIGHT));
    expect_warning(&job.a, &["which NCCL chose", &network.device("b1")]);
    assert_eq!(job.a.log().warnings().len(), 1);
    for rank in [&job.a, &job.b] {
        Seen::when(rank, "the detour", |it| it.peer()["state"] == "degraded");
    }
    network.repair(fault);
    for rank in [&job.a, &job.b] {
        Seen::when(rank, "the repair", |it| it.peer()["state"] == "ok");
    }
    streams.iter().for_each(|stream| stream.carry_up_to(1));
}

fn tcp_in_place_of_rdma_is_degraded(network: &Network) {
    let (job, stream) = Job::running_with(network, LIGHT);
    network.inject(Fault::NoRdma("b1"));
    network.inject(Fault::NoRdma("b0"));
    stream.expect_over("tcp", "b0");
    network.inject(Fault::Down("a1"));
    let has_lost_a_port = |seen: &Seen| seen.rank["nics"][1]["problem"].is_string();
    let seen = Seen::when(&job.a, "the port that is down", has_lost_a_port);
    assert_eq!(seen.peer()["state"], "degraded");
    assert_eq!(
        seen.path("tcp", &network.plan.address("a0"))["state"],
        "active"
    );
    assert_eq!(
        [&job.a, &job.b].map(|it| metric(it, "fallback_links", "")),
        [1.0; 2]
    );
}

#[track_caller]
fn expect_text(stall: &Value, parts: &[&str]) {
    let text = text(&stall["text"]);
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
}
