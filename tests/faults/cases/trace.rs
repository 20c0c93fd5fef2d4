//! `BRAID_TRACE`.

use std::collections::HashMap;

use serde_json::Value;
use testkit::rank::{Exit, Mix, Rank};
use testkit::{KIB, MIB, until};

use crate::case::{Case, EACH_TRANSPORT};
use crate::job::Job;
use crate::network::{Fault, Network};
use crate::operator::{TRACE_DIR, trace_of};
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    let traced = |case: Case| case.with("BRAID_TRACE", TRACE_DIR);
    vec![
        traced(Case::new(every_request_and_chunk_has_its_span)).on(EACH_TRANSPORT),
        traced(Case::new(a_full_trace_keeps_its_failovers_and_its_latest))
            .with("BRAID_TRACE_LIMIT", "1M")
            .on(&[Target::Tcp]),
    ]
}

fn every_request_and_chunk_has_its_span(network: &Network) {
    const MESSAGES: u64 = 5;
    let (job, stream) = Job::linked(network, Mix::Only(MIB));
    stream.carry_up_to(MESSAGES);
    for end in stream.ends() {
        leave(&end.rank, MESSAGES);
    }
    let (sent, received) = (trace_of(&job.a).0, trace_of(&job.b).0);
    let bytes = |event: &Value| event["args"]["bytes"].as_u64().unwrap();
    for (events, link) in [(&sent, "to pid"), (&received, "from pid")] {
        let requests = spans(events, "request");
        assert_eq!(requests.len() as u64, MESSAGES);
        for (begin, end) in requests {
            assert!(begin["name"].as_str().unwrap().starts_with(link));
            assert_eq!(bytes(end), MIB as u64);
        }
        assert_eq!(spans(events, "set-up").len(), 1);
    }
    let chunks = spans(&sent, "chunk");
    let chunked: u64 = chunks.iter().map(|(begin, _)| bytes(begin)).sum();
    assert_eq!(chunked, MESSAGES * MIB as u64);
    for (begin, end) in chunks {
        assert_eq!(begin["args"]["transport"], network.target.transport());
        assert_eq!(end["args"]["outcome"], Value::Null);
    }
}

fn a_full_trace_keeps_its_failovers_and_its_latest(network: &Network) {
    const MORE_THAN_FIT: u64 = 8000;
    let (job, stream) = Job::running_with(network, Mix::Only(KIB));
    network.inject(Fault::Down("a0"));
    stream.expect_on("b1");
    let last = stream.drain() + MORE_THAN_FIT;
    stream.carry_up_to(last);
    // This one stays open, in a rank that is killed.
    stream.receiver.allow(last + 1);
    leave_a_receive_open(&job.b);
    job.b.signal(libc::SIGKILL);
    job.b.wait_for_exit();
    leave(&job.a, last);
    for rank in [&job.a, &job.b] {
        let (events, size) = trace_of(rank);
        assert!((MIB / 2..=MIB).contains(&size), "{size} bytes");
        assert!((events.len() as u64) < 2 * MORE_THAN_FIT);
        let [(failover, _)] = spans(&events, "failover")[..] else {
            panic!("{} has not one failover", rank.host)
        };
        assert!(failover["args"]["detail"].as_str().unwrap().contains("b1"));
        let requests = events.iter().filter(|event| event["cat"] == "request");
        assert!(requests.map(time).all(|at| at > time(failover)));
    }
}

/// Waits until the file, which is written in the background, ends with a request that is open.
fn leave_a_receive_open(rank: &Rank) {
    until("the trace to show the open receive", || {
        // So that it is not read in the middle of a write.
        rank.stop();
        let events = trace_of(rank).0;
        let requests = events.iter().filter(|event| event["cat"] == "request");
        let latest = requests.max_by(|a, b| time(a).total_cmp(&time(b)));
        let is_open = latest.is_some_and(|event| event["ph"] == "b") && events.len() > 4000;
        if !is_open {
            rank.signal(libc::SIGCONT);
        }
        is_open.then_some(())
    });
}

fn leave(rank: &Rank, groups: u64) {
    rank.leave_after(groups, Exit::Finalize);
    assert!(rank.wait_for_exit().success());
}

/// Each beginning of that kind, with its end.
fn spans<'a>(events: &'a [Value], kind: &str) -> Vec<(&'a Value, &'a Value)> {
    let of = |phase| {
        events
            .iter()
            .filter(move |it| it["cat"] == kind && it["ph"] == phase)
    };
    let ends: HashMap<_, _> = of("e").map(|end| (&end["id2"], end)).collect();
    let pair = |begin: &'a Value| {
        let end = ends[&begin["id2"]];
        assert!(time(begin) <= time(end) && begin["name"] == end["name"]);
        (begin, end)
    };
    of("b").map(pair).collect()
}

fn time(event: &Value) -> f64 {
    event["ts"].as_f64().unwrap()
}
