//! `braid status --from`, on the samples of the stored format, on live ranks, and on a large job.

use std::fs::{self, File};
use std::path::Path;

use serde_json::{Value, json};
use testkit::{Case, cases};

use crate::layout::{Layout, outcome, quietly};
use crate::ranks::Rank;

/// These files stay as they are for ever. A new format gets a directory of its own.
const FORMAT_1: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../tests/command/reports/format-1"
);

pub fn cases() -> Vec<Case> {
    cases![
        format_1_opens_whole,
        a_directory_of_several_jobs_shows_the_latest,
        a_rerun_replaces_the_reports_of_its_ranks,
        a_damaged_file_hides_no_other_and_a_later_format_is_named,
        files_as_editors_leave_them_read_alike,
        the_lines_of_a_launchers_tasks_may_be_mixed,
        a_thousand_ranks_fit_a_screen,
        a_rank_that_may_wait_over_nvlink_is_not_called_late,
        a_path_is_slow_or_not_beside_the_jobs_others,
        a_directory_that_cannot_be_written_does_not_stop_the_job,
    ]
}

fn from(layout: &Layout, options: &[&str]) -> (Option<i32>, String, String) {
    outcome(layout.braid(&["status", "--from"]).args(options))
}

fn merged(layout: &Layout, options: &[&str]) -> Value {
    serde_json::from_str(&from(layout, &[options, &["--json"]].concat()).1).unwrap()
}

fn samples() -> Vec<Value> {
    let mut files: Vec<_> = fs::read_dir(FORMAT_1)
        .unwrap()
        .map(|it| it.unwrap().path())
        .collect();
    files.sort();
    files
        .iter()
        .map(|it| serde_json::from_slice(&fs::read(it).unwrap()).unwrap())
        .collect()
}

fn write(path: impl AsRef<Path>, value: &Value) {
    fs::write(path, value.to_string()).unwrap();
}

/// Whether `whole` has every key of `part`, with the same value.
fn holds(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::Object(whole), Value::Object(part)) => part
            .iter()
            .all(|(key, value)| whole.get(key).is_some_and(|it| holds(it, value))),
        (Value::Array(whole), Value::Array(part)) => {
            whole.len() == part.len() && whole.iter().zip(part).all(|(a, b)| holds(a, b))
        }
        // Reading a decimal fraction may change its last bit.
        (Value::Number(a), Value::Number(b)) if a.is_f64() => {
            (a.as_f64().unwrap() - b.as_f64().unwrap()).abs() <= 1e-15 * a.as_f64().unwrap()
        }
        _ => whole == part,
    }
}

fn format_1_opens_whole() {
    let layout = Layout::checkout("release");
    let stored: Vec<_> = samples().iter().map(|it| it["ranks"][0].clone()).collect();
    let view = merged(&layout, &[FORMAT_1]);
    assert!(
        stored.len() == 2 && holds(&view["ranks"], &stored.into()),
        "{view}"
    );
    let (code, screen, _) = from(&layout, &[FORMAT_1]);
    assert!(
        code == Some(1) && screen.starts_with("No path between host-a and host-b worked.\n"),
        "{screen}"
    );
    assert!(screen.contains("Job 4711, 2 ranks on 2 hosts"), "{screen}");
}

fn a_directory_of_several_jobs_shows_the_latest() {
    let layout = Layout::checkout("release");
    let mut later = samples().remove(0);
    let report = &mut later["ranks"][0];
    (report["job"], report["unix_time"], report["process"]["id"]) =
        (json!("x\u{1b}[2J"), json!(4e9), json!("1"));
    write(layout.root.join("later.json"), &later);
    let (_, screen, notice) = from(&layout, &[FORMAT_1, "later.json"]);
    assert!(
        screen.contains("Job x?[2J, 1 rank ") && notice.contains("the latest of 4711 and x?[2J"),
        "{screen}{notice}"
    );
    assert!(
        from(&layout, &[FORMAT_1, "later.json", "--job", "4711"])
            .1
            .contains("Job 4711, 2 ranks")
    );
    let (code, _, error) = from(&layout, &[FORMAT_1, "--job", "47"]);
    assert!(
        code == Some(1) && error.contains("the reports are of 4711"),
        "{error}"
    );
}

fn a_rerun_replaces_the_reports_of_its_ranks() {
    let layout = Layout::checkout("release");
    let rerun = |(at, mut document): (usize, Value)| {
        let report = &mut document["ranks"][0];
        (report["process"]["id"], report["unix_time"]) = (json!(at.to_string()), json!(4e9));
        (report["peers"], report["events"], report["event_counts"]) =
            (json!([]), json!([]), json!({}));
        document
    };
    write(
        layout.root.join("rerun.json"),
        &samples().into_iter().enumerate().map(rerun).collect(),
    );
    let (code, screen, notice) = from(&layout, &[FORMAT_1, "rerun.json"]);
    assert!(
        code == Some(0) && screen.starts_with("No fault is on record for 2 ranks."),
        "{screen}"
    );
    assert!(
        notice.contains("leaving out 2 reports of earlier runs"),
        "{notice}"
    );
}

fn a_damaged_file_hides_no_other_and_a_later_format_is_named() {
    let layout = Layout::checkout("release");
    fs::write(
        layout.root.join("cut.json"),
        &samples()[0].to_string()[..300],
    )
    .unwrap();
    let (_, screen, notice) = from(&layout, &["cut.json", FORMAT_1]);
    assert!(
        screen.contains("2 ranks") && notice.contains("leaving out 1 input, such as cut.json"),
        "{notice}"
    );

    write(
        layout.root.join("new.json"),
        &json!({"format": 2, "reports": "in another form"}),
    );
    fs::create_dir(layout.root.join("empty")).unwrap();
    for (source, status, complaint) in [
        (
            "new.json",
            1,
            "it has format 2, and this release reads up to 1",
        ),
        ("cut.json", 1, "it is not what `braid status --json` prints"),
        ("absent", 1, "cannot read absent"),
        ("empty", 3, "no rank's report"),
    ] {
        let (code, screen, error) = from(&layout, &[source]);
        assert!(
            code == Some(status) && screen.is_empty() && error.contains(complaint),
            "{source}: {error}"
        );
    }
}

fn files_as_editors_leave_them_read_alike() {
    let layout = Layout::checkout("release");
    let indented = Vec::from_iter(samples().iter().map(|it| format!("{it:#}\n"))).concat();
    let uneven = Vec::from_iter(
        indented
            .lines()
            .zip(["", " ", "\t", " \t "].iter().cycle())
            .map(|(line, end)| format!("{line}{end}\n")),
    );
    let joined = Value::from(samples()).to_string();
    let clean = from(&layout, &[FORMAT_1]);
    for text in [
        format!("\u{feff}{}", indented.replace('\n', "\r\n\r\n")),
        uneven.concat(),
        joined,
    ] {
        fs::write(layout.root.join("edited.json"), &text).unwrap();
        assert_eq!(from(&layout, &["edited.json"]), clean, "{text:.200}");
    }
}

fn the_lines_of_a_launchers_tasks_may_be_mixed() {
    let layout = Layout::checkout("release");
    let ranks = ["tcp", "shm"].map(|transport| Rank::start(&layout, transport));
    let outputs = [0, 1].map(|task| {
        let mut status =
            layout.braid(&["status", "--json", &format!("--pid={}", ranks[task].pid())]);
        quietly(status.env("SLURM_PROCID", task.to_string()))
    });
    assert!(
        outputs
            .iter()
            .all(|it| it.lines().count() > 1 && serde_json::from_str::<Value>(it).is_ok())
    );
    let lines = (0..100).flat_map(|at| {
        outputs
            .iter()
            .filter_map(move |it| it.split_inclusive('\n').nth(at))
    });
    let pipe = layout.root.join("pipe");
    fs::write(&pipe, String::from_iter(lines)).unwrap();
    let screen = quietly(
        layout
            .braid(&["status", "--from", "-"])
            .stdin(File::open(pipe).unwrap()),
    );
    assert!(
        screen.starts_with("Nothing is wrong in 2 ranks.\n") && screen.contains("2 ok; sending 0."),
        "{screen}"
    );
}

/// A ring of eight ranks on each host. Each rank waits for the one before, except for `late`.
fn ring(ranks: usize, late: Option<usize>) -> Value {
    let sample = &samples()[0]["ranks"][0];
    let process = |rank: usize| json!({"id": rank.to_string(), "host": format!("node{}", rank / 8), "pid": 9, "rank": rank});
    let report = |rank: usize| {
        let stall = json!({"direction": "receive", "cause": "peer_has_not_posted", "links": 2, "seconds": 75.0, "detail": null});
        let (state, stalls) = if Some(rank) == late {
            ("ok", vec![])
        } else {
            ("waiting", vec![stall])
        };
        let peer = json!({
            "process": process((rank + ranks - 1) % ranks), "state": state, "stalls": stalls,
            "sending_links": 0, "receiving_links": 2, "paths": [],
        });
        // These are only the keys that the first release printed.
        json!({
            "process": process(rank), "command": "python", "uptime_seconds": 80.0, "nics": sample["nics"],
            "totals": [], "peers": [peer], "listeners": 0, "longest_listen_seconds": 0.0, "events": [],
        })
    };
    json!({"unix_time": 1.8e9, "ranks": Vec::from_iter((0..ranks).map(report))})
}

fn a_thousand_ranks_fit_a_screen() {
    let layout = Layout::checkout("release");
    let opening = |job: &Value| {
        write(layout.root.join("job.json"), job);
        let (code, screen, _) = from(&layout, &["job.json"]);
        assert!(code == Some(1) && screen.lines().count() <= 20, "{screen}");
        screen.lines().next().unwrap().to_owned()
    };
    let mut job = ring(1024, Some(700));
    assert_eq!(
        opening(&job),
        "rank 700 on node87 has not posted, and has kept 1023 ranks waiting for 1m15s."
    );
    job["ranks"].as_array_mut().unwrap().remove(700);
    assert!(opening(&job).starts_with("rank 700 on node87 has no current report here, "));
    assert_eq!(
        opening(&ring(1024, None)),
        "1024 ranks wait in a circle, and none is late."
    );
}

/// Rank 3 only sends over the network, so Braid cannot see what it waits for.
fn a_rank_that_may_wait_over_nvlink_is_not_called_late() {
    let (layout, mut job) = (Layout::checkout("release"), ring(16, Some(9)));
    job["ranks"][3]["peers"] = json!([]);
    write(layout.root.join("job.json"), &job);
    let late = &merged(&layout, &["job.json"])["culprits"][0]["processes"];
    assert!(late[0]["rank"] == 9 && late[1].is_null(), "{late}");
}

fn a_path_is_slow_or_not_beside_the_jobs_others() {
    let layout = Layout::checkout("release");
    // Every path but one is sound at 3 GB/s.
    let summary = |condition: &str, odd_rate: f64, wire_seconds: f64| {
        let (mut job, mut path) = (
            ring(64, None),
            samples()[0]["ranks"][0]["peers"][0]["paths"][0].take(),
        );
        (path["state"], path["links"]) = (json!("active"), json!(1));
        path["times"] =
            json!({"wire_seconds": wire_seconds, "peer_seconds": 1, "application_seconds": 1});
        for rank in 0..64 {
            let (condition, rate) = if rank == 40 {
                (condition, odd_rate)
            } else {
                ("sound", 3e9)
            };
            path["condition"] = json!(condition);
            path["reading"] =
                json!({"bytes_per_second": rate, "delay_seconds": 0.001, "seconds_ago": 0});
            let peer = &mut job["ranks"][rank]["peers"][0];
            (peer["stalls"], peer["state"]) = (json!([]), json!("ok"));
            peer["paths"] = json!(Vec::from_iter((rank % 8 == 0).then_some(&path)));
        }
        write(layout.root.join("job.json"), &job);
        merged(&layout, &["job.json"])["summary"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let slow = "The path from a0 on node5 to b0 on node4 is slow";
    assert!(summary("sound", 1e9, 30.0).starts_with(slow));
    assert_eq!(summary("sound", 1e9, 1.0), "Nothing is wrong in 64 ranks.");
    assert!(summary("slow", 2e9, 1.0).starts_with(slow));
    assert_eq!(
        summary("slow", 2.9e9, 30.0),
        "Nothing is wrong in 64 ranks."
    );
}

fn a_directory_that_cannot_be_written_does_not_stop_the_job() {
    let layout = Layout::checkout("release");
    let mut job = layout.braid(&["run", "--", "./job", "--as", "init"]);
    let (code, _, stderr) =
        outcome(job.envs([("BRAID_REPORT_DIR", "./job/reports"), ("RANK", "5")]));
    assert!(
        code == Some(0) && stderr.contains("name a writable directory in BRAID_REPORT_DIR"),
        "{stderr}"
    );
    let (time, rest) = stderr.split_once(' ').unwrap();
    assert!(
        humantime::parse_rfc3339(time).is_ok() && rest.starts_with("rank 5 "),
        "{stderr}"
    );
}
