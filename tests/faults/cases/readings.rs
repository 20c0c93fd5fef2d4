//! What `braid status` and the metrics say of paths that work, but are slow, lossy or kept waiting.

use std::rc::Rc;

use serde_json::Value;
use testkit::namespace::run;
use testkit::rank::{Mix, Rank};
use testkit::{KIB, eventually, note, seconds};

use super::slow_rails::steady;
use super::spreading::large;
use crate::case::{Case, EACH_TRANSPORT};
use crate::job::{Job, await_line};
use crate::network::{Fault, Loss, Network, Nic, Plan, host_of};
use crate::operator::{Seen, list, metric, output_of};
use crate::stream::Stream;

const RING: [Nic; 4] = ["a0", "b0", "c0", "d0"];

pub fn cases() -> Vec<Case> {
    let ring = Plan {
        segments: &[&RING],
        ..Plan::rails(1)
    };
    vec![
        Case::plain(a_slow_path_is_avoided_until_its_repair),
        Case::new(a_ring_marks_only_the_link_into_a_slow_port)
            .cabled(ring)
            .on(EACH_TRANSPORT),
        Case::plain(a_ring_marks_only_the_link_out_of_a_slow_nic).cabled(ring),
        Case::plain(a_lossy_path_shows_its_loss)
            .cabled(Plan::rails(1))
            .allow_for_tcp_backoff(),
        Case::new(a_wait_for_either_application_is_not_the_wires).on(EACH_TRANSPORT),
        Case::plain(links_on_one_path_add_up_to_its_rate),
        Case::plain(a_failed_trial_is_no_failover),
        Case::plain(a_spread_link_is_one_path_of_many_flows).cabled(Plan::spines(2)),
    ]
}

fn sending(seen: &Seen, nic: Nic) -> &Value {
    let is_it = |path: &&Value| {
        path["direction"] == "send"
            && path["counts"]["bytes"] != 0
            && path["local"]["nic"].as_str().unwrap().contains(nic)
    };
    let peers = list(&seen.rank["peers"]).iter();
    let mut paths = peers.flat_map(|peer| list(&peer["paths"]));
    paths.find(is_it).unwrap_or(&Value::Null)
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}

/// Whether the path's rate while busy is about that many kbit/s.
fn runs_at(path: &Value, rate: u64) -> bool {
    let share = number(&path["reading"]["bytes_per_second"]) / (125 * rate) as f64;
    (0.7..1.15).contains(&share)
}

#[track_caller]
fn expect_text(ranks: &[&Rank], parts: &[&str]) {
    let text = output_of(&["status"], ranks);
    note(format_args!("braid status:\n{text}"));
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?}");
}

/// A job whose sender has measured the first rail at its usual rate.
fn measured(network: &Network) -> (Job<'_>, Stream<'_>) {
    let (job, stream) = Job::running_with(network, steady(network));
    stream.stays_healthy_for(seconds(2));
    Seen::when(&job.a, "a sound path", |it| {
        let path = sending(it, "a0");
        path["condition"] == "sound" && path["reading"].is_object()
    });
    (job, stream)
}

/// Each rank sends a message only once it has received the one before. `throttle` then slows the
/// link from a to b to the rate that it is given.
fn expect_one_mark_in_a_ring(network: &Network, throttle: impl FnOnce(u64)) {
    let ranks = RING.map(|nic| network.start_rank(host_of(nic)));
    // Three messages wait at the slow port. Behind larger ones, a neighbour would rightly show as silent.
    let mix = Mix::Only(network.target.scaled(512, 64) * KIB);
    let links = [0, 1, 2, 3].map(|from| {
        let to = (from + 1) % RING.len();
        let (sender, receiver) = (&ranks[from], &ranks[to]);
        Stream::dial(
            network,
            (sender, &[RING[from]]),
            (receiver, &[RING[to]]),
            mix,
        )
    });
    for (at, link) in links.iter().enumerate() {
        link.connected();
        link.receiver.allow(u64::MAX);
        links[(at + 1) % RING.len()]
            .sender
            .forward(&link.receiver, 1);
    }
    links[0].stays_healthy_for(seconds(3));
    let rate = network.usual_rate() / 10;
    throttle(rate);
    Seen::when(&ranks[0], "the slow path", |it| {
        sending(it, "a0")["condition"] == "slow" && runs_at(sending(it, "a0"), rate)
    });
    let all = ranks.each_ref().map(Rc::as_ref);
    // One neighbour's acknowledgements wait in the slow queue, and its link must not be blamed.
    for _ in 0..5 {
        links[0].stays_healthy_for(seconds(1));
        let marks = all.map(|rank| metric(rank, "impaired_paths", ""));
        let troubled = all.map(|rank| metric(rank, "peers", "degraded"));
        assert_eq!([marks, troubled], [[1.0, 0.0, 0.0, 0.0]; 2]);
    }
    for rank in &all[1..] {
        assert_eq!(rank.log().containing("it was slow"), [""; 0]);
    }
    expect_text(&all, &["on host-a sends on a slow path to ", " slow  "]);
    for (rank, nic) in all.iter().zip(RING) {
        let seen = Seen::of(rank, "0");
        assert_eq!(sending(&seen, nic)["condition"] == "slow", nic == "a0");
        assert_eq!(sending(&seen, nic)["state"], "active");
        assert_eq!(seen.exit_status, 0);
    }
    assert!(links[2].arrived() <= links[0].arrived() + 2, "no lockstep");
}

fn a_ring_marks_only_the_link_into_a_slow_port(network: &Network) {
    expect_one_mark_in_a_ring(network, |rate| network.throttle("b0", rate));
}

fn a_ring_marks_only_the_link_out_of_a_slow_nic(network: &Network) {
    expect_one_mark_in_a_ring(network, |rate| {
        let shaper = format!("tc qdisc add dev a0 root tbf rate {rate}kbit burst 120kb limit 2mb");
        network.on("a", || run(&shaper, ""));
    });
}

fn a_lossy_path_shows_its_loss(network: &Network) {
    network.turn_segmentation_offload_off("a0");
    let (job, stream) = measured(network);
    assert!(metric(&job.a, "highest_path_loss_ratio", "a0") < 0.005);
    let (percent, after) = (3, 0);
    network.inject(Fault::LossTo("b0", Loss { percent, after }));
    let is_near = |loss| (0.02..0.04).contains(&loss);
    let seen = Seen::when(&job.a, "the loss", |it| {
        let path = sending(it, "a0");
        path["condition"] == "lossy" && is_near(number(&path["reading"]["loss"]))
    });
    assert_eq!(seen.peer()["state"], "degraded");
    assert_eq!(metric(&job.a, "impaired_paths", "lossy"), 1.0);
    eventually("the loss in the metrics", || {
        is_near(metric(&job.a, "highest_path_loss_ratio", "a0"))
    });
    expect_text(&[&job.a], &["sends on a lossy path", "errors and drops"]);
    stream.finish();
}

fn a_wait_for_either_application_is_not_the_wires(network: &Network) {
    let (job, stream) = measured(network);
    let expect_time_in = |name: &str| {
        let all = ["wire", "peer_wait", "application_wait"];
        let read = || all.map(|it| metric(&job.a, &format!("{it}_seconds_total"), "a0"));
        eventually(&format!("the time to count as {name}"), || {
            let before = read();
            stream.stays_healthy_for(seconds(1));
            let spent = Vec::from_iter(read().iter().zip(before).map(|(new, old)| new - old));
            spent[all.iter().position(|it| *it == name).unwrap()] > 0.9 * spent.iter().sum::<f64>()
        });
        let seen = Seen::of(&job.a, "0");
        assert_eq!(sending(&seen, "a0")["condition"], "sound");
        seen
    };
    expect_time_in("wire");
    stream.receiver.allow(0);
    expect_time_in("peer_wait");
    expect_text(&[&job.a], &["wire 0%, peer "]);
    stream.drain();
    let seen = expect_time_in("application_wait");
    assert!(number(&sending(&seen, "a0")["reading"]["seconds_ago"]) > 2.0);
    assert_eq!(seen.peer()["state"], "ok");
}

fn links_on_one_path_add_up_to_its_rate(network: &Network) {
    let (job, first) = measured(network);
    let others = [(); 3].map(|()| job.open(&["a0"], &["b0"], steady(network)));
    others.iter().for_each(Stream::flow);
    let is_whole = |seen: &Seen| runs_at(sending(seen, "a0"), network.usual_rate());
    let seen = Seen::when(&job.a, "four flows", |it| {
        sending(it, "a0")["measured_flows"] == 4 && is_whole(it)
    });
    let slowest = &sending(&seen, "a0")["slowest_flows"][0];
    assert!(number(&slowest["bytes_per_second"]) < (125 * network.usual_rate() / 2) as f64);
    others.iter().for_each(|it| _ = it.drain());
    first.stays_healthy_for(seconds(1));
    let seen = Seen::when(&job.a, "the rate of the one that is left", is_whole);
    let wire = number(&sending(&seen, "a0")["times"]["wire_seconds"]);
    assert!(wire < number(&seen.rank["uptime_seconds"]));
}

fn a_slow_path_is_avoided_until_its_repair(network: &Network) {
    let (job, stream) = measured(network);
    let ends = [(&job.a, "a0"), (&job.b, "b0")];
    let own = |seen: &Seen, nic| seen.path("tcp", &network.plan.address(nic)).clone();
    let rate = network.usual_rate() / 5;
    network.throttle("b0", rate);
    for (rank, nic) in ends {
        let seen = Seen::when(rank, "the move", |it| own(it, nic)["state"] == "avoided");
        assert_eq!(seen.peer()["state"], "degraded");
        assert_eq!(own(&seen, nic)["counts"]["failovers"], 1);
        // The link may be trying the path again at any one moment.
        eventually("the state in the metrics", || {
            metric(rank, "paths", "avoided") == 1.0
        });
    }
    Seen::when(&job.a, "the last reading", |it| {
        let path = own(it, "a0");
        path["state"] == "avoided" && path["condition"] == "slow" && runs_at(&path, rate)
    });
    assert_eq!(
        metric(&job.a, "impaired_paths", r#"a0",condition="slow"#),
        1.0
    );
    eventually("the finding", || {
        let text = output_of(&["status"], &[&job.a]);
        text.contains("avoids a slow path") && text.contains(" avoided ")
    });

    network.throttle("b0", network.usual_rate());
    for (rank, nic) in ends {
        let seen = Seen::when(rank, "the return", |it| {
            own(it, nic)["counts"]["failbacks"] == 1
        });
        assert_eq!(seen.peer()["state"], "ok");
        assert_eq!(own(&seen, nic)["state"], "active");
        let moves = ["failovers", "failbacks"].map(|count| seen.total(count, None));
        assert_eq!(moves, [1, 1]);
    }
    stream.finish();
}

fn a_failed_trial_is_no_failover(network: &Network) {
    let (job, stream) = measured(network);
    for nic in ["b1", "b0"] {
        network.throttle(nic, network.usual_rate() / 4);
    }
    await_line(&job.a, "has not paid");
    stream.expect_on("b0");
    assert_eq!(metric(&job.a, "failed_trials_total", "a1"), 1.0);
    for rank in [&job.a, &job.b] {
        let seen = Seen::of(rank, "0");
        let moves = ["failovers", "failbacks"].map(|count| seen.total(count, None));
        assert_eq!(moves, [0, 0]);
        assert_eq!(metric(rank, "paths", "avoided"), 0.0);
    }
    stream.finish();
}

fn a_spread_link_is_one_path_of_many_flows(network: &Network) {
    let job = Job::start(network);
    let stream = job.open(&["a0"], &["b0"], large(network));
    stream.flow();
    let seen = Seen::when(&job.a, "both cables' rate", |it| {
        let path = sending(it, "a0");
        number(&path["measured_flows"]) > 2.0 && runs_at(path, 2 * network.spine_rate())
    });
    assert_eq!(sending(&seen, "a0")["links"], 1);
    expect_text(&[&job.a], &["slowest of "]);
    let (groups, bytes) = (stream.drain(), stream.finish());
    for rank in [&job.a, &job.b] {
        let seen = Seen::of(rank, "0");
        // A migration may repeat, or leave unconfirmed, what was under way.
        let share = seen.total("bytes", None) as f64 / bytes as f64;
        assert!((0.8..1.2).contains(&share), "{share}");
        assert_eq!(seen.total("messages", None), groups);
        assert_eq!(seen.total("failovers", None), 0);
    }
}
