//! What real ranks on loopback cannot show: large jobs, RDMA ports, faults, and very large pages.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use braid::tools::report::*;

use super::{series, server};
use crate::ranks::Rank;

const PATIENCE: Duration = Duration::from_secs(60);

fn peer(number: u32) -> Peer {
    let end = End {
        nic: format!("far{number}"),
        address: format!("2001:db8::{number:x}"),
    };
    let (direction, transport) = (Direction::Send, Transport::Verbs);
    let (local, remote, problem) = (end.clone(), end, Some(format!("fault {number}")));
    Peer {
        process: Process {
            pid: number,
            rank: Some(number),
            ..Process::default()
        },
        state: PeerState::Down,
        sending_links: 2,
        receiving_links: 3,
        fallback_links: 1,
        stalls: vec![Stall {
            direction,
            cause: Cause::PathDown,
            links: 2,
            seconds: number.into(),
            detail: problem.clone(),
        }],
        paths: vec![Path {
            state: PathState::Held,
            links: 2,
            problem,
            ..Path::new(direction, transport, (local, remote))
        }],
    }
}

fn rank(pid: u32, number: u32, peers: u32) -> Rank {
    let (nic, transport) = (String::from("mlx5_0"), Transport::Verbs);
    let counts = Counts {
        bytes: 1 << 52,
        messages: 4,
        retries: 3,
        failovers: 2,
        failbacks: 1,
        reconnections: 5,
        failed_trials: 6,
    };
    let report = Report {
        process: Process {
            rank: Some(number),
            ..Process::default()
        },
        nics: vec![Nic {
            name: nic.clone(),
            transport,
            problem: Some("down".into()),
            is_drained: false,
            port_retries: Some(pid.into()),
        }],
        totals: vec![Total {
            direction: Direction::Send,
            transport,
            nic,
            counts,
            times: Some(Times {
                wire_seconds: 0.5,
                peer_seconds: 1.5,
                application_seconds: 2.5,
            }),
        }],
        peers: (0..peers).map(peer).collect(),
        ..Report::default()
    };
    Rank {
        answer: None,
        pid,
        command: "python".into(),
        problem: None,
        report,
    }
}

fn samples(ranks: &[Rank]) -> Vec<String> {
    let page = series::describe(ranks).encode().unwrap();
    let lines = page.lines().filter(|line| !line.starts_with('#'));
    lines.map(String::from).collect()
}

fn assert_has(samples: &[String], expected: &[&str]) {
    for line in expected {
        assert!(
            samples.contains(&line.to_string()),
            "{line} in {samples:#?}"
        );
    }
}

#[test]
fn peers_change_the_values_and_not_the_series() {
    let [alone, crowded] = [0, 16_384].map(|peers| samples(&[rank(7, 0, peers)]));
    let series = |line: &String| line.rsplit_once(' ').unwrap().0.to_owned();
    assert!(alone.iter().map(series).eq(crowded.iter().map(series)));
    let nic = r#"{pid="7",rank="0",direction="send",transport="verbs",nic="mlx5_0"}"#;
    assert_has(
        &alone,
        &[r#"braid_links{pid="7",rank="0",direction="send"} 0"#],
    );
    assert_has(
        &crowded,
        &[
            &format!("braid_bytes_total{nic} 4503599627370496"),
            &format!("braid_messages_total{nic} 4"),
            &format!("braid_retries_total{nic} 3"),
            &format!("braid_failovers_total{nic} 2"),
            &format!("braid_failbacks_total{nic} 1"),
            &format!("braid_reconnections_total{nic} 5"),
            &format!("braid_failed_trials_total{nic} 6"),
            &format!("braid_wire_seconds_total{nic} 0.5"),
            &format!("braid_peer_wait_seconds_total{nic} 1.5"),
            &format!("braid_application_wait_seconds_total{nic} 2.5"),
            r#"braid_links{pid="7",rank="0",direction="receive"} 49152"#,
            r#"braid_peers{pid="7",rank="0",state="down"} 16384"#,
            r#"braid_peers{pid="7",rank="0",state="ok"} 0"#,
            r#"braid_paths{pid="7",rank="0",state="held"} 16384"#,
            r#"braid_stalled_links{pid="7",rank="0",cause="path_down"} 32768"#,
            r#"braid_longest_stall_seconds{pid="7",rank="0",cause="path_down"} 16383"#,
            r#"braid_nic_up{pid="7",rank="0",transport="verbs",nic="mlx5_0"} 0"#,
        ],
    );
}

#[test]
fn a_nic_has_the_worst_readings_of_its_paths_in_use() {
    let [few, many] = [4, 400].map(|peers| {
        let mut rank = rank(7, 0, peers);
        for (number, peer) in (1..).zip(&mut rank.report.peers) {
            let reading = |bytes_per_second| Reading {
                bytes_per_second,
                delay_seconds: 1.0 / f64::from(number),
                loss: Some(0.5 / f64::from(number)),
                seconds_ago: 0.0,
            };
            let path = &mut peer.paths[0];
            path.local.nic = "mlx5_0".into();
            path.links = u32::from(number > 1);
            path.condition = Some(if number < 3 {
                Condition::Slow
            } else {
                Condition::Sound
            });
            path.reading = Some(reading(f64::from(100 * number)));
            path.slowest_flows = vec![reading(f64::from(10 * number))];
        }
        samples(&[rank])
    });
    assert_eq!(few.len(), many.len());
    let nic = r#"pid="7",rank="0",transport="verbs",nic="mlx5_0""#;
    assert_has(
        &many,
        &[
            &format!(r#"braid_impaired_paths{{{nic},condition="slow"}} 2"#),
            &format!(r#"braid_impaired_paths{{{nic},condition="lossy"}} 0"#),
            &format!("braid_lowest_path_rate_bytes_per_second{{{nic}}} 200"),
            &format!("braid_lowest_flow_rate_bytes_per_second{{{nic}}} 20"),
            &format!("braid_longest_path_delay_seconds{{{nic}}} 0.5"),
            &format!("braid_highest_path_loss_ratio{{{nic}}} 0.25"),
        ],
    );
}

#[test]
fn ranks_stay_apart_and_their_port_counts_once() {
    assert_has(
        &samples(&[rank(12, 3, 0), rank(1, 23, 0), rank(5, 3, 0)]),
        &[
            "braid_ranks 3",
            r#"braid_rank_up{pid="12",rank="3"} 1"#,
            r#"braid_rank_up{pid="1",rank="23"} 1"#,
            r#"braid_rank_up{pid="5",rank="3"} 1"#,
            r#"braid_port_retries_total{nic="mlx5_0"} 12"#,
        ],
    );
}

#[test]
fn two_copies_of_braid_in_a_process_are_one_rank() {
    let page = samples(&[rank(7, 0, 1), rank(7, 0, 2)]);
    let down = r#"braid_peers{pid="7",rank="0",state="down"} 3"#;
    assert_has(
        &page,
        &[
            "braid_ranks 1",
            r#"braid_rank_up{pid="7",rank="0"} 1"#,
            down,
        ],
    );
}

#[test]
fn a_report_with_endless_nics_is_cut_short() {
    let [many, more] = [300, 3000].map(|count| {
        let mut rank = rank(7, 0, 0);
        let (nic, total) = (rank.report.nics[0].clone(), rank.report.totals[0].clone());
        for name in (0..count).map(|number| format!("eth{number}")) {
            rank.report.totals.push(Total {
                nic: name.clone(),
                ..total
            });
            rank.report.nics.push(Nic {
                name,
                ..nic.clone()
            });
        }
        samples(&[rank]).len()
    });
    assert_eq!(many, more);
}

#[test]
fn odd_names_stay_text_of_a_bounded_length() {
    let mut odd = rank(7, 0, 0);
    odd.report.process.host = "a\"} 1\nforged{b=\"\\".into();
    odd.report.nics[0].name = "\x1b[2J\u{202e}".into();
    odd.command = "é".repeat(1000);
    let (host, command) = (r#"a\"} 1?forged{b=\"\\"#, "é".repeat(128));
    assert_has(
        &samples(&[odd]),
        &[
            &format!(r#"braid_rank_info{{pid="7",rank="0",host="{host}",program="{command}"}} 1"#),
            r#"braid_port_retries_total{nic="?[2J?"} 7"#,
        ],
    );
}

fn start(life: Duration, measure: fn() -> anyhow::Result<String>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || server::serve(&listener, life, measure));
    address
}

fn send(address: SocketAddr, request: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

fn scrape(address: SocketAddr) -> String {
    std::io::read_to_string(send(address, "GET /metrics HTTP/1.1\r\n\r\n")).unwrap()
}

#[test]
fn a_client_that_says_nothing_is_dropped_in_time() {
    let address = start(Duration::from_millis(20), || unreachable!());
    assert_eq!(send(address, "").read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_client_that_does_not_read_holds_up_no_other() {
    const BEYOND_SOCKET_BUFFERS: usize = 16 << 20;
    let address = start(2 * PATIENCE, || Ok("#".repeat(BEYOND_SOCKET_BUFFERS)));
    let mut slow = send(address, "GET /metrics HTTP/1.1\r\n\r\n");
    slow.read_exact(&mut [0]).unwrap();
    let response = scrape(address);
    let body = response.split_once("\r\n\r\n").unwrap().1;
    assert_eq!(body.len(), BEYOND_SOCKET_BUFFERS);
    assert!(std::io::read_to_string(slow).unwrap() == response[1..]);
}

#[test]
fn a_survey_that_fails_is_an_error_and_no_empty_page() {
    let response = scrape(start(PATIENCE, || anyhow::bail!("no /proc")));
    assert!(response.starts_with("HTTP/1.1 500 "), "{response}");
    assert!(response.ends_with("\r\n\r\nno /proc\n"), "{response}");
}
