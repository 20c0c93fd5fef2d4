//! How the ranks of `braid check` find each other, on loopback. The fault suite plants the culprits.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::process::Command;

use serde_json::Value;
use testkit::process::Run;
use testkit::{Case, cases, paths};

pub fn cases() -> Vec<Case> {
    cases![
        hosts_are_measured_and_a_floor_makes_them_slow,
        a_launchers_ranks_on_one_host_count_once,
        a_host_that_fails_its_own_checks_or_leaves_is_the_culprit,
        ranks_that_disagree_all_fail,
        a_missing_place_is_an_error_with_its_fix,
    ]
}

fn check(options: &[&str]) -> Command {
    let mut command = Command::new(paths::command());
    command
        .env_clear()
        .args(["check", "--sample-ms=50"])
        .args(options);
    command.envs([
        ("NCCL_SOCKET_IFNAME", "lo"),
        ("BRAID_TRANSPORTS", "tcp"),
        ("NCCL_CONF_FILE", "/dev/null"),
    ]);
    command
}

fn root(options: &[&str]) -> (Run, String) {
    let mut root = Run::start(check(&["--root=127.0.0.1:0", "--rank=0", "--json"]).args(options));
    let address = root.address();
    (root, format!("--root={address}"))
}

fn report(root: Run) -> Value {
    let (code, stdout, stderr) = root.end();
    let report: Value = serde_json::from_str(&stdout).expect(&stderr);
    assert_eq!(code, Some((report["healthy"] != true).into()));
    report
}

fn hosts_are_measured_and_a_floor_makes_them_slow() {
    let (root, address) = root(&["--hosts=2", "--min-gbps=100000"]);
    let other = Run::start(&mut check(&[&address, "--rank=1", "--hosts=2"]));
    let report = report(root);
    for pair in report["pairs"].as_array().unwrap() {
        assert!(
            pair["bytes_per_second"].as_f64() > Some(0.0)
                && pair["round_trip_seconds"].as_f64() > Some(0.0),
            "{pair}"
        );
        assert!(
            pair["loss"].is_f64() && pair["verdict"] != "sound",
            "{pair}"
        );
    }
    assert_eq!(report["culprits"][0]["kind"], "path", "{report}");
    other.fails_with("1 culprit: the path from lo on ");
}

fn a_launchers_ranks_on_one_host_count_once() {
    for [rank, size] in [
        ["RANK", "WORLD_SIZE"],
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
    ] {
        let start = |root: &str, own| Run::start(check(&[root]).envs([(rank, own), (size, "3")]));
        let mut root = start("--root=127.0.0.1:0", "0");
        let address = format!("--root={}", root.address());
        let others = ["1", "2"].map(|own| start(&address, own));
        assert!(
            root.succeeds()
                .ends_with("With one host, there was no path to measure.\n")
        );
        assert_eq!(others.map(Run::succeeds), ["", ""]);
    }
}

fn a_host_that_fails_its_own_checks_or_leaves_is_the_culprit() {
    let (root, address) = root(&["--hosts=3"]);
    let broken = Run::start(check(&[&address, "--rank=1", "--hosts=3"]).env("BRAID_PORTS", "many"));
    let mut leaver = TcpStream::connect(address.trim_start_matches("--root=")).unwrap();
    let greeting = format!("{{\"braid_check\":\"{}\"}}\n", env!("CARGO_PKG_VERSION"));
    leaver
        .write_all((greeting + "{\"rank\":2,\"size\":3}\n").as_bytes())
        .unwrap();
    leaver.shutdown(Shutdown::Write).unwrap();
    let report = report(root);
    let message = |at: usize| {
        report["culprits"][at]["message"]
            .as_str()
            .unwrap_or_default()
    };
    assert!(
        message(0).contains("fails its own checks: BRAID_PORTS"),
        "{report}"
    );
    assert!(
        message(1).starts_with("rank 2 dropped out of the check"),
        "{report}"
    );
    broken.fails_with("2 culprits");
}

fn ranks_that_disagree_all_fail() {
    for (others, complaint) in [
        (
            &[["--rank=1", "--hosts=3"]; 2][..],
            "is the second to say that it is rank 1",
        ),
        (
            &[["--rank=1", "--hosts=2"]],
            "counts 2 ranks and rank 0 counts 3",
        ),
    ] {
        let (root, address) = root(&["--hosts=3"]);
        let others: Vec<_> = others
            .iter()
            .map(|it| Run::start(check(it).arg(&address)))
            .collect();
        others
            .into_iter()
            .chain([root])
            .for_each(|run| run.fails_with(complaint));
    }
}

fn a_missing_place_is_an_error_with_its_fix() {
    Run::start(&mut check(&[])).fails_with("under srun, mpirun or torchrun, or with --root");
    Run::start(check(&[]).envs([("PMI_RANK", "1"), ("PMI_SIZE", "2")]))
        .fails_with("name that host with --root");
    Run::start(check(&[]).envs([("RANK", "one"), ("WORLD_SIZE", "2")]))
        .fails_with("RANK=\"one\" is not a number");
    let place = |rank, hosts| Run::start(&mut check(&["--root=127.0.0.1:0", rank, hosts]));
    place("--rank=2", "--hosts=2").fails_with("there is no rank 2 among 2");
    place("--rank=0", "--hosts=70000").fails_with("65536 ranks at most");
}
