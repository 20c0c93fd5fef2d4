//! `braid status` on real ranks. The faults that it names are caused in the fault suite.

use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::Value;
use testkit::rank::EndOptions;
use testkit::{Case, cases, until};

use crate::layout::{Layout, NOBODY, needs_another_user, outcome, quietly};
use crate::ranks::{MESSAGE, ODD_HOST, ODD_NIC, PROGRAM, Rank, needs_namespaces};

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        a_wait_is_told_with_its_advice_and_exit_status,
        an_abandoned_listener_is_no_wait,
        files_named_like_a_report_do_not_use_up_the_readers_descriptors,
        no_rank_has_an_exit_status_of_its_own,
        a_report_that_cannot_be_read_says_why,
        a_trace_that_cannot_be_kept_stops_the_job_with_the_fix,
    ];
    all.extend(cases![needs needs_namespaces; odd_names_in_a_container_stay_text]);
    all.extend(cases![needs needs_another_user; each_user_sees_only_their_own, only_the_user_and_root_may_drain, root_is_told_which_capabilities_it_lacks]);
    all
}

fn status(layout: &Layout, pid: u32, options: &[&str]) -> Command {
    let mut command = layout.braid(&["status", "--interval=0", &format!("--pid={pid}")]);
    command.args(options);
    command
}

fn json(command: &mut Command) -> Value {
    serde_json::from_str(&outcome(command.arg("--json")).1).unwrap()
}

fn a_wait_is_told_with_its_advice_and_exit_status() {
    let (layout, rank) = Rank::in_checkout("shm");
    let mut status = status(&layout, rank.pid(), &[]);
    let healthy = quietly(&mut status);
    let row = healthy
        .lines()
        .find(|row| row.trim_start().starts_with("shm"));
    assert!(row.is_some_and(|row| row.contains(" active ")), "{healthy}");
    assert!(!healthy.contains('\x1b'), "{healthy:?}");

    rank.post_receive();
    let text = until("the wait shows", || match outcome(&mut status) {
        (Some(1), text, _) => Some(text),
        _ => None,
    });
    let sentence = text.lines().next().unwrap();
    assert!(sentence.starts_with("rank 0 on "), "{text}");
    assert!(
        sentence.contains(" waits to receive from rank 0 on "),
        "{text}"
    );
    assert!(text.contains("has not posted a send (1 link)\n  The network works."));
    let totals = &json(&mut status)["ranks"][0]["totals"];
    for (index, direction) in ["send", "receive"].into_iter().enumerate() {
        assert_eq!(totals[index]["direction"], direction);
        assert_eq!(totals[index]["transport"], "shm");
        assert_eq!(totals[index]["counts"]["bytes"], MESSAGE);
        assert_eq!(totals[index]["counts"]["messages"], 1);
    }
}

fn an_abandoned_listener_is_no_wait() {
    let (layout, rank) = Rank::in_checkout("tcp");
    // The rank accepts on the first listener for a moment, and never on the second.
    rank.listen(EndOptions::default());
    rank.tell(testkit::rank::Order::Poll(false));
    rank.listen(EndOptions::default());
    let mut status = status(&layout, rank.pid(), &[]);
    until("only the second counts", || {
        outcome(&mut status).1.find("waits for 1 sender to connect")
    });
}

fn files_named_like_a_report_do_not_use_up_the_readers_descriptors() {
    let layout = Layout::checkout("release");
    let command = layout.braid(&["run", "--"]);
    let rank = Rank::start_as(&layout, "tcp", command, "rank-among-decoys");
    let script = format!(
        "ulimit -n 32; release/braid status --interval=0 --pid={}",
        rank.pid()
    );
    assert!(quietly(layout.command("sh").args(["-c", &script])).contains(" active "));
}

fn no_rank_has_an_exit_status_of_its_own() {
    let layout = Layout::checkout("release");
    let mut status = status(&layout, std::process::id(), &[]);
    let (code, stdout, stderr) = outcome(&mut status);
    assert_eq!((code, &*stdout), (Some(3), ""));
    assert!(stderr.contains("No rank") && stderr.contains("braid run"));
    assert_eq!(json(&mut status)["ranks"], Value::Array(Vec::new()));
    for bad in ["-1", "nan", "1e30", "soon"] {
        let (code, _, stderr) =
            outcome(&mut layout.braid(&["status", &format!("--interval={bad}")]));
        assert!(code == Some(2) && stderr.contains("0 to 3600"), "{stderr}");
    }
}

/// The rank is stopped, so that it does not write its report anew.
fn a_report_that_cannot_be_read_says_why() {
    const VERSION: u64 = 0;
    const LENGTH: u64 = 16;
    const BODY: u64 = 24;
    let (layout, rank) = Rank::in_checkout("tcp");
    let problem = || json(&mut status(&layout, rank.pid(), &[]))["ranks"][0]["problem"].clone();
    assert_eq!(problem(), Value::Null);
    rank.stop();
    until("it has stopped", || problem().as_str()?.find("stopped"));
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", rank.pid())).unwrap();
    let mut descriptors = descriptors.map(|it| it.unwrap().path());
    let report =
        descriptors.find(|it| it.read_link().unwrap().to_string_lossy().contains("report"));
    let report = OpenOptions::new()
        .write(true)
        .open(report.unwrap())
        .unwrap();
    for (field, why) in [
        (BODY, "damaged"),
        (LENGTH, "damaged"),
        (VERSION, "another release"),
    ] {
        report.write_all_at(&[0xff; 4], field).unwrap();
        let problem = problem();
        assert!(problem.as_str().unwrap().contains(why), "{problem}");
    }
}

fn a_trace_that_cannot_be_kept_stops_the_job_with_the_fix() {
    let layout = Layout::checkout("release");
    for (directory, limit, fix) in [
        ("./job/traces", "", "name a writable directory"),
        ("1", "", "a directory, such as"),
        ("./traces", "64", "a size from 1M"),
    ] {
        let mut job = layout.braid(&["run", "--", "./job", "--as", "init"]);
        job.env("BRAID_TRACE", directory)
            .env("BRAID_TRACE_LIMIT", limit);
        let (code, _, stderr) = outcome(&mut job);
        assert!(code != Some(0) && stderr.contains(fix), "{stderr}");
    }
}

fn odd_names_in_a_container_stay_text() {
    let layout = Layout::checkout("release");
    let rank = Rank::start_in_odd_container(&layout);
    let report = &json(&mut status(&layout, rank.pid(), &[]))["ranks"][0];
    assert_eq!(report["process"]["host"], ODD_HOST);
    assert_eq!(report["nics"][0]["name"], ODD_NIC);
    assert!(report["command"].as_str().unwrap().starts_with(PROGRAM));

    let metrics = &mut layout.braid(&["metrics", "--once", &format!("--pid={}", rank.pid())]);
    let outputs = [&[][..], &["--json"]].map(|it| quietly(&mut status(&layout, rank.pid(), it)));
    // The rank has warned of the quote in NCCL_SOCKET_IFNAME.
    let log = std::fs::read_to_string(layout.root.join("stderr")).unwrap();
    for text in outputs.into_iter().chain([quietly(metrics), log]) {
        assert!(text.contains("</b>") && text.contains("<s>"), "{text}");
        let is_forged = |line: &str| line.starts_with("forged");
        assert!(!text.lines().any(is_forged), "{text}");
        assert!(!text.contains(['\x1b', '\u{9b}', '\r']), "{text:?}");
    }

    let mut traces = std::fs::read_dir(layout.root.join("traces")).unwrap();
    let trace = traces.next().unwrap().unwrap().path();
    // The tracer writes the set-up event, which names the NIC, after the message events.
    let (events, detail) = until("the set-up is in the trace", || {
        let events: Vec<Value> = serde_json::from_slice(&std::fs::read(&trace).unwrap()).ok()?;
        let detail = events.iter().find_map(|it| it["args"]["detail"].as_str());
        let detail = detail?.to_owned();
        Some((events, detail))
    });
    let name = &events.last().unwrap()["args"]["name"];
    assert_eq!(*name, format!("rank 0 on {ODD_HOST}"));
    assert!(detail.contains(ODD_NIC), "{detail}");
}

fn each_user_sees_only_their_own() {
    let layout = Layout::checkout("release");
    let ours = Rank::start(&layout, "tcp");
    let mut command = layout.braid(&["run", "--"]);
    command.uid(NOBODY).gid(NOBODY);
    let theirs = Rank::start_as(&layout, "shm", command, "rank");
    let seen = |user, options| {
        let mut status = status(&layout, ours.pid(), options);
        status
            .arg(format!("--pid={}", theirs.pid()))
            .uid(user)
            .gid(user);
        let ranks = json(&mut status)["ranks"].clone();
        let ranks = ranks.as_array().unwrap().iter();
        let mut pids: Vec<_> = (ranks.inspect(|rank| assert!(rank["problem"].is_null())))
            .map(|rank| rank["pid"].as_u64().unwrap() as u32)
            .collect();
        pids.sort_by_key(|&pid| pid != ours.pid());
        pids
    };
    assert_eq!(seen(NOBODY, &[]), [theirs.pid()]);
    assert_eq!(seen(0, &[]), [ours.pid()]);
    assert_eq!(seen(0, &["--all-users"]), [ours.pid(), theirs.pid()]);
    let (code, stdout, stderr) = outcome(status(&layout, ours.pid(), &["--all-users"]).uid(NOBODY));
    assert!(code == Some(1) && stdout.is_empty() && stderr.contains("only root"));
}

fn rank_of_nobody(layout: &Layout) -> Rank {
    // Only the checkout's owner can make the links by which NCCL finds the library.
    quietly(&mut layout.braid(&["env"]));
    let mut command = layout.braid(&["run", "--"]);
    command.uid(NOBODY).gid(NOBODY);
    Rank::start_as(layout, "shm", command, "rank")
}

/// The rank's one link is in shared memory, so it can do without its interface.
fn only_the_user_and_root_may_drain() {
    let layout = Layout::checkout("release");
    let rank = rank_of_nobody(&layout);
    let run = |user, words: &[&str]| {
        let mut command = layout.braid(words);
        let (code, ..) = outcome(
            command
                .arg(format!("--pid={}", rank.pid()))
                .uid(user)
                .gid(user),
        );
        let report = json(&mut status(&layout, rank.pid(), &["--all-users"]));
        (
            code.unwrap(),
            report["ranks"][0]["nics"][0]["is_drained"] == true,
        )
    };
    assert_eq!(run(NOBODY - 1, &["drain", "lo"]), (3, false));
    assert_eq!(run(NOBODY - 1, &["drain", "lo", "--all-users"]), (1, false));
    assert_eq!(run(NOBODY, &["drain", " lo"]), (0, true));
    assert_eq!(run(NOBODY - 1, &["undrain", "lo"]), (3, true));
    assert_eq!(run(0, &["undrain", "lo", "--all-users"]), (0, false));
}

/// A container's root has no `CAP_SYS_PTRACE` by default.
fn root_is_told_which_capabilities_it_lacks() {
    let layout = Layout::checkout("release");
    let rank = rank_of_nobody(&layout);
    for dropped in ["-sys_ptrace", "-dac_override"] {
        let mut command = layout.command("setpriv");
        command.env("PATH", std::env::var_os("PATH").unwrap());
        command.args([
            "--bounding-set",
            dropped,
            "--inh-caps",
            dropped,
            "release/braid",
            "status",
            "--all-users",
        ]);
        let (_, text, _) = outcome(command.arg(format!("--pid={}", rank.pid())));
        assert!(
            text.contains("SYS_PTRACE and DAC_OVERRIDE") && !text.contains("run this as root"),
            "{text}"
        );
    }
}
