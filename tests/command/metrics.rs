//! `braid metrics`: what it says of real ranks, and how it treats its clients.

use std::io::{Read, Write, read_to_string};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;

use testkit::process::Run;
use testkit::{Case, cases, eventually, until};

use crate::layout::{Layout, NOBODY, needs_another_user, outcome, quietly};
use crate::ranks::*;

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        two_jobs_are_counted_apart_until_they_end,
        a_receive_that_nobody_sends_to_is_a_stall,
        a_stopped_rank_keeps_its_counts_and_loses_its_states,
        each_bad_request_gets_its_refusal,
        idle_clients_take_no_threads_and_keep_no_scrape_out,
        an_address_that_cannot_be_used_is_an_error,
    ];
    all.extend(
        cases![needs needs_another_user; a_server_that_may_not_read_the_ranks_does_not_start],
    );
    all
}

/// The sample of `rank` whose remaining labels start with `labels`.
fn value(page: &str, metric: &str, rank: &Rank, labels: &str) -> Option<f64> {
    let start = format!(r#"braid_{metric}{{pid="{}",rank="0"{labels}"#, rank.pid());
    let line = page.lines().find(|line| line.starts_with(&start))?;
    Some(line.rsplit_once(' ')?.1.parse().unwrap())
}

fn two_jobs_are_counted_apart_until_they_end() {
    let layout = Layout::checkout("release");
    let [first, second] = ["tcp", "shm"].map(|transport| Rank::start(&layout, transport));
    first.transfer();
    let server = Server::start(&layout, &[&first, &second]);
    let printed = quietly(metrics(&layout, &[&first, &second]).arg("--once"));
    for page in [server.scrape(), printed] {
        assert!(page.contains("\nbraid_ranks 2\n"), "{page}");
        for (rank, transport, messages) in [(&first, "tcp", 2.0), (&second, "shm", 1.0)] {
            for direction in ["send", "receive"] {
                let labels = format!(r#",direction="{direction}",transport="{transport}""#);
                let counts = ["messages_total", "bytes_total", "failovers_total"]
                    .map(|metric| value(&page, metric, rank, &labels));
                let expected = [messages, messages * MESSAGE as f64, 0.0];
                assert_eq!(counts, expected.map(Some), "{page}");
            }
            assert_eq!(value(&page, "peers", rank, r#",state="ok""#), Some(1.0));
        }
    }

    let label = format!(r#"pid="{}""#, first.pid());
    drop(first);
    eventually("the first job's series end", || {
        let page = server.scrape();
        page.contains("\nbraid_ranks 1\n") && !page.contains(&label)
    });
    drop(second);
    eventually("the server reports an empty host", || {
        server.scrape().ends_with("\nbraid_ranks 0\n")
    });
}

fn a_receive_that_nobody_sends_to_is_a_stall() {
    let (layout, rank) = Rank::in_checkout("tcp");
    let server = Server::start(&layout, &[&rank]);
    rank.post_receive();
    let of =
        |page: &str, metric, cause| value(page, metric, &rank, &format!(r#",cause="{cause}""#));
    let page = until("the link stalls", || {
        Some(server.scrape())
            .filter(|it| of(it, "stalled_links", "peer_has_not_posted") == Some(1.0))
    });
    assert!(of(&page, "longest_stall_seconds", "peer_has_not_posted") > Some(0.0));
    assert_eq!(of(&page, "stalled_links", "path_down"), Some(0.0));
}

fn a_stopped_rank_keeps_its_counts_and_loses_its_states() {
    let (layout, rank) = Rank::in_checkout("tcp");
    let server = Server::start(&layout, &[&rank]);
    for (signal, up, links) in [
        (libc::SIGCONT, 1.0, Some(1.0)),
        (libc::SIGSTOP, 0.0, None),
        (libc::SIGCONT, 1.0, Some(1.0)),
    ] {
        rank.signal(signal);
        let page = until("the signal shows", || {
            Some(server.scrape()).filter(|page| value(page, "rank_up", &rank, "") == Some(up))
        });
        assert_eq!(value(&page, "messages_total", &rank, ""), Some(1.0));
        assert_eq!(value(&page, "links", &rank, ""), links);
    }
}

fn each_bad_request_gets_its_refusal() {
    let (layout, rank) = Rank::in_checkout("tcp");
    let server = Server::start(&layout, &[&rank]);
    let endless = format!("GET /metrics HTTP/1.1\r\nA: {}", "a".repeat(1 << 20));
    let crowded = format!("GET /metrics HTTP/1.1\r\n{}\r\n", "A: a\r\n".repeat(65));
    let requests: [(&[u8], _); 8] = [
        (endless.as_bytes(), 431),
        (crowded.as_bytes(), 431),
        (b"\x16\x03\x01\x02\x00\xff", 400),
        (b"PRI * HTTP/2.0\r\n\r\n", 400),
        (
            b"POST /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n",
            405,
        ),
        (b"GET / HTTP/1.1\r\n\r\n", 404),
        (b"GET /metrics?a=b HTTP/1.1\r\n\r\n", 200),
        (b"HEAD /metrics HTTP/1.1\r\n\r\n", 200),
    ];
    for (request, status) in requests {
        let response = read_to_string(send(server.address, request)).unwrap();
        assert!(
            response.starts_with(&format!("HTTP/1.1 {status} ")),
            "{response}"
        );
        assert_eq!(response.ends_with("\r\n\r\n"), request.starts_with(b"HEAD"));
    }
}

fn idle_clients_take_no_threads_and_keep_no_scrape_out() {
    let (layout, rank) = Rank::in_checkout("tcp");
    let server = Server::start(&layout, &[&rank]);
    let count = |what| {
        let directory = format!("/proc/{}/{what}", server.run.process.pid());
        std::fs::read_dir(directory).unwrap().count()
    };
    server.scrape();
    let (threads, descriptors) = (count("task"), count("fd"));
    let mut idle: Vec<_> = (0..120).map(|_| send(server.address, b"")).collect();
    let mut slow = send(server.address, b"GET /met");
    assert!(server.scrape().contains("\nbraid_ranks 1\n"));

    assert_eq!(count("task"), threads);
    assert!(count("fd") <= descriptors + 64);
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0);
    slow.write_all(b"rics HTTP/1.1\r\n\r\n").unwrap();
    assert!(read_to_string(slow).unwrap().contains("\nbraid_ranks 1\n"));
}

fn an_address_that_cannot_be_used_is_an_error() {
    let layout = Layout::checkout("release");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    for (address, expected, advice) in [(&*taken, 1, "a free port"), ("65536", 2, "an IP address")]
    {
        let (status, _, stderr) =
            outcome(&mut layout.braid(&["metrics", "--pid=0", "--listen", address]));
        assert_eq!(status, Some(expected));
        assert!(stderr.contains(advice), "{stderr}");
    }
}

fn a_server_that_may_not_read_the_ranks_does_not_start() {
    let layout = Layout::checkout("release");
    let mut command = layout.braid(&["metrics", "--all-users", "--pid=0", "--listen=0"]);
    let (code, _, stderr) = Run::start(command.uid(NOBODY).gid(NOBODY)).end();
    assert_eq!(code, Some(1));
    assert!(stderr.contains("--all-users"), "{stderr}");
}
