//! What is left of a job that has ended: its log, its stored reports and its trace.

use std::process::Command;

use serde_json::Value;
use testkit::doctor::text;
use testkit::process::Run;
use testkit::rank::{Exit, Mix, Order, Rank, Status};
use testkit::{KIB, PATIENCE, holds_within, note, paths, until};

use crate::case::Case;
use crate::job::{Job, LIGHT, await_line};
use crate::network::{Fault, Network};
use crate::operator::{Seen, TRACE_DIR, list, metric, trace_of};

pub fn cases() -> Vec<Case> {
    // The reports share their directory with the traces.
    let kept = |case: Case| {
        let case = case
            .with("BRAID_REPORT_DIR", TRACE_DIR)
            .with("BRAID_TRACE", TRACE_DIR);
        case.with("SLURM_JOB_ID", "4711")
    };
    vec![
        kept(Case::plain(a_job_that_died_of_an_outage)).with("BRAID_PEER_TIMEOUT", "4s"),
        kept(Case::plain(a_job_that_outlived_a_dead_nic)),
        kept(Case::plain(a_job_with_no_fault)),
        kept(Case::plain(a_job_whose_rank_was_killed)).with("BRAID_PATH_TIMEOUT", "off"),
        kept(Case::plain(a_job_that_gave_up_on_a_late_rank)),
    ]
}

fn stored(options: &[&str]) -> (Option<i32>, String) {
    let mut command = Command::new(paths::command());
    let (code, stdout, stderr) =
        Run::start(command.args(["status", "--from", TRACE_DIR]).args(options)).end();
    assert_eq!(stderr, "");
    (code, stdout)
}

/// Waits until the stored reports open with those words.
#[track_caller]
fn expect_story(status: i32, words: &[&str]) -> Value {
    let mut screen = (None, String::new());
    let is_told = holds_within(PATIENCE, || {
        screen = stored(&[]);
        let sentence = screen.1.lines().next().unwrap();
        words.iter().all(|word| sentence.contains(word))
    });
    note(format_args!("braid status --from:\n{}", screen.1));
    assert!(
        is_told && screen.0 == Some(status),
        "{words:?}, {:?}",
        screen.0
    );
    serde_json::from_str(&stored(&["--json"]).1).unwrap()
}

fn leave(rank: &Rank, exit: Exit) {
    let ends = rank.ask::<Vec<Status>>(Order::Statuses);
    rank.leave_after(ends[0].groups, exit);
    rank.wait_for_exit();
}

fn summaries(rank: &Rank) -> Vec<String> {
    rank.log().containing("summary: ")
}

/// Both ranks abort at their errors, and so run no exit handler.
fn a_job_that_died_of_an_outage(network: &Network) {
    let (job, stream) = Job::running_with(network, LIGHT);
    network.inject(Fault::Silent("b0"));
    network.inject(Fault::Silent("b1"));
    stream.expect_failure();
    for (rank, host) in [(&job.a, "0 host-a"), (&job.b, "1 host-b")] {
        await_line(rank, "summary: ");
        let warnings = rank.log().stamped_warnings();
        for line in &warnings {
            let (time, rest) = line.split_once(' ').unwrap();
            assert!(humantime::parse_rfc3339(time).is_ok(), "{line}");
            assert!(
                rest.starts_with(&format!("rank {host}:{} NET/Braid : ", rank.pid())),
                "{line}"
            );
            assert!(!line.contains("worked ("), "{line}");
        }
        let summary = summaries(rank).remove(0);
        assert!(
            summary.contains("1 outage")
                && summary.contains("1 error")
                && summary.contains(TRACE_DIR),
            "{summary}"
        );
        until("the outage and the error to be traced", || {
            let events = trace_of(rank).0;
            let detail = |kind: &str| {
                events
                    .iter()
                    .find(|it| it["cat"] == kind)
                    .map(|it| text(&it["args"]["detail"]).to_owned())
            };
            detail("outage began")
                .and(detail("outage"))
                .and(detail("error"))
                .filter(|it| it.contains("no path to"))
        });
    }
    expect_story(1, &["No path between host-", " worked."]);
    job.a.kill();
    job.b.kill();
    let view = expect_story(1, &["No path between host-", " worked."]);
    assert!(
        list(&view["ranks"])
            .iter()
            .all(|it| it["job"] == "4711" && it["has_ended"] == false)
    );
}

fn a_job_that_outlived_a_dead_nic(network: &Network) {
    let (job, stream) = Job::running_with(network, LIGHT);
    network.inject(Fault::Silent("b0"));
    stream.expect_on("b1");
    assert_eq!(metric(&job.a, "failovers_total", r#"job_id="4711""#), 1.0);
    stream.drain();
    assert!(summaries(&job.a).is_empty());
    leave(&job.a, Exit::Finalize);
    leave(&job.b, Exit::Close);
    let view = expect_story(0, &["The path from a0 on host-a to b0 on host-b was down"]);
    assert!(
        list(&view["ranks"])
            .iter()
            .all(|it| it["has_ended"] == true)
    );
    await_line(&job.a, "summary: ");
    let summaries = summaries(&job.a);
    assert!(
        matches!(&summaries[..], [it] if it.contains("has met 1 failover") && it.contains("Links have left a0")),
        "{summaries:?}"
    );
}

fn a_job_with_no_fault(network: &Network) {
    let (job, stream) = Job::linked(network, LIGHT);
    stream.carry_up_to(3);
    leave(&job.a, Exit::Plain);
    leave(&job.b, Exit::Finalize);
    let view = expect_story(0, &["No fault is on record for 2 ranks."]);
    assert!(
        list(&view["ranks"])
            .iter()
            .all(|it| it["has_ended"] == true && it["totals"][0]["counts"]["bytes"] != 0)
    );
    job.expect_no_warning();
}

/// An earlier outage has ended with no migration, and must not be taken for the cause.
fn a_job_whose_rank_was_killed(network: &Network) {
    let (job, stream) = Job::running_with(network, LIGHT);
    network.inject(Fault::Silent("b0"));
    expect_story(1, &["No path between host-"]);
    network.repair(Fault::Silent("b0"));
    expect_story(0, &["No fault has lasted", "outage"]);
    job.a.kill();
    until("the receiver's error", || stream.receiver.status().error);
    expect_story(1, &["on host-a crashed or was killed"]);
}

/// A framework's timeout closes the links, and Braid itself has no error to give.
fn a_job_that_gave_up_on_a_late_rank(network: &Network) {
    let (job, stream) = Job::linked(network, Mix::Only(256 * KIB));
    stream.receiver.allow(1);
    Seen::stall(&job.b, "receive", "peer_has_not_posted");
    stream.receiver.close();
    leave(&job.b, Exit::Finalize);
    leave(&job.a, Exit::Finalize);
    expect_story(1, &["on host-a had not posted"]);
}
