//! `braid bench`, run as a user runs it.

pub mod gpu;

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, thread};

use serde_json::Value;
use testkit::c::Binary;
use testkit::process::{Run, run};
use testkit::{Case, cases, paths};

const QUICK: [&str; 4] = ["--rounds", "3", "--sample-ms", "2"];
/// The first send of a timed pass, at 64 KiB: the thorough ping-pong before it makes 16.
const FIRST_TIMED_SEND: usize = 16;

static LIBRARY: LazyLock<PathBuf> = LazyLock::new(paths::plugin);

static FAULTY: LazyLock<PathBuf> = LazyLock::new(|| {
    let built = Binary::shared_library(paths::source("tests/command/bench/faulty.c"));
    // The library is renamed into place, since another case may be loading it.
    let library = paths::beside_this_program("libfaulty.so");
    fs::rename(&built.path, &library).unwrap();
    library
});

pub fn cases() -> Vec<Case> {
    cases![
        the_table_names_the_transport_and_has_a_row_for_each_size,
        a_run_that_is_not_on_a_terminal_shows_no_progress =>
            assert_eq!(Run::start(&mut quick("8")).end().2, ""),
        json_holds_the_medians_of_both_plugins_and_their_ratios,
        the_default_plugin_is_found_beside_the_program_or_in_lib,
        wrong_data_fails_the_run => assert_wrong_data_fails(|command| command),
        a_plugin_that_fails_exits_or_hangs_fails_the_run,
        no_rank_outlives_a_killed_run,
        bad_arguments_are_explained,
        a_plugin_that_refuses_a_setting_is_heard =>
            Run::start(bench(&LIBRARY).env("BRAID_PORTS", "many")).fails_with("BRAID_PORTS"),
        a_client_measures_against_a_server,
        hosts_that_disagree_about_the_plugins_both_fail,
        killing_either_host_fails_the_other,
        a_server_ignores_other_programs,
        a_client_that_drips_cannot_outlast_the_timeout,
        a_silent_server_is_an_error,
    ]
}

fn the_table_names_the_transport_and_has_a_row_for_each_size() {
    let table = run(&mut quick("1,4097,64k,1MiB"));
    assert!(table.starts_with("braid over tcp, device lo "), "{table}");
    let rows = table
        .lines()
        .skip_while(|line| !line.trim().starts_with("size"))
        .skip(1);
    let rows: Vec<Vec<_>> = rows.map(|row| row.split_whitespace().collect()).collect();
    let sizes: Vec<_> = rows.iter().map(|row| row[..2].join(" ")).collect();
    assert_eq!(sizes, ["1 B", "4097 B", "64 KiB", "1 MiB"]);
    assert!(rows.iter().all(|row| row.len() == 4), "{table}");
}

fn json_holds_the_medians_of_both_plugins_and_their_ratios() {
    let json = run(quick("8,256K").args(["--json", "--against"]).arg(&*FAULTY));
    let report: Value = serde_json::from_str(&json).unwrap();
    let plugins = &report["plugins"];
    assert_eq!(
        [&plugins[0]["name"], &plugins[1]["name"]],
        ["braid", "faulty"]
    );
    assert_eq!(plugins[0]["abi"], 12);
    assert_eq!(plugins[0]["transport"], "tcp");
    assert_eq!(plugins[0]["memory"], "host");
    for (row, size) in [8, 256 << 10].into_iter().enumerate() {
        assert_eq!(report["ratios"][row]["size"], size);
        for (figure, ratio) in [("latency_us", "latency"), ("bandwidth_gb_s", "bandwidth")] {
            let [ours, theirs] = [0, 1].map(|plugin| {
                let figure = &plugins[plugin]["results"][row][figure];
                let mut samples: [f64; 3] =
                    serde_json::from_value(figure["samples"].clone()).unwrap();
                samples.sort_by(f64::total_cmp);
                assert_eq!(figure["median"], samples[1]);
                samples[1]
            });
            let ratio = report["ratios"][row][ratio].as_f64().unwrap();
            assert!((ratio * theirs / ours - 1.0).abs() < 1e-9, "{report}");
        }
    }
}

fn the_default_plugin_is_found_beside_the_program_or_in_lib() {
    let prefix = testkit::c::scratch();
    let path = |name| prefix.path().join(name);
    fs::create_dir(path("bin")).unwrap();
    fs::create_dir(path("lib")).unwrap();
    fs::hard_link(paths::command(), path("bin/braid")).unwrap();
    let mut command = bench_of(&path("bin/braid"));
    command.args(QUICK).args(["--sizes", "8"]);
    let mut run = || Run::start(&mut command);
    run().fails_with("name a plugin with --plugin");
    for name in ["lib/libnccl-net-braid.so", "bin/libbraid.so"] {
        std::os::unix::fs::symlink(&*LIBRARY, path(name)).unwrap();
        assert!(run().succeeds().contains(name));
    }
}

/// `prepare` completes the command of each run.
fn assert_wrong_data_fails(prepare: impl Fn(Command) -> Command) {
    for (fault, send, complaint) in [
        ("last-byte", 3, "byte 65535 of message 3"),
        ("first-byte", FIRST_TIMED_SEND, "byte 0 of message 0"),
        ("last-byte", FIRST_TIMED_SEND + 1, "byte 65535 of message 1"),
        (
            "short",
            FIRST_TIMED_SEND,
            "message 0 has 65535 bytes instead of 65536",
        ),
    ] {
        let mut command = prepare(faulty(fault, send));
        Run::start(command.args(["--sizes", "64K"]))
            .fails_with(&format!("wrong data: {complaint}"));
    }
}

fn a_plugin_that_fails_exits_or_hangs_fails_the_run() {
    Run::start(&mut faulty("error", 5)).fails_with("isend returned 3");
    Run::start(&mut faulty("exit", 5)).fails_with("the process ended (exit status: 42)");
    Run::start(faulty("hang", 5).args(["--timeout", "2"])).fails_with("has not finished after 2 s");
}

fn no_rank_outlives_a_killed_run() {
    let mut run = Run::start(&mut faulty("hang", 5));
    run.await_line("hanging");
    run.process.kill();
    run.end();
}

fn bad_arguments_are_explained() {
    for size in ["0", "2G", "1.5M", "K", "8x", "99999999999999999G"] {
        Run::start(bench(&LIBRARY).args(["--sizes", size])).fails_with("a size from 1 to 1G");
    }
    Run::start(&mut bench(Path::new("./missing.so"))).fails_with("cannot load ./missing.so");
    Run::start(&mut bench(Path::new("libm.so.6"))).fails_with("has no ncclNetPlugin_v6 to v12");
    Run::start(bench(&LIBRARY).args(["--device", "99"])).fails_with("there is no device 99");
    Run::start(bench(&LIBRARY).args(["--peer", "127.0.0.1:many"])).fails_with("expected a port");
}

fn a_client_measures_against_a_server() {
    let (server, address) = serve(bench(&LIBRARY).arg("--against").arg(&*FAULTY));
    let mut client = quick("8,1M");
    let table = run(client.args(["--peer", &address, "--against"]).arg(&*FAULTY));
    assert!(
        table.contains(&address) && table.contains("ratio"),
        "{table}"
    );
    server.succeeds();
}

fn hosts_that_disagree_about_the_plugins_both_fail() {
    let (server, address) = serve(bench(&LIBRARY).arg("--against").arg(&*FAULTY));
    Run::start(bench(&LIBRARY).args(["--peer", &address])).fails_with("--against on both hosts");
    server.fails_with("--against on both hosts");

    let (server, address) = serve(&mut bench(&FAULTY));
    Run::start(bench(&LIBRARY).args(["--peer", &address])).fails_with("but the server faulty");
    server.fails_with("hung up");
}

fn killing_either_host_fails_the_other() {
    for victim in 0..2 {
        let (server, address) = serve(&mut bench(&FAULTY));
        let mut client = Run::start(faulty("hang", 5).args(["--peer", &address]));
        client.await_line("hanging");
        let mut runs = vec![server, client];
        let killed = runs.remove(victim);
        killed.process.kill();
        killed.end();
        runs.remove(0)
            .fails_with(["lost the server", "the run with"][victim]);
    }
}

fn a_server_ignores_other_programs() {
    let (server, address) = serve(&mut bench(&LIBRARY));
    let call = |words: &str| {
        let mut stranger = TcpStream::connect(&address).unwrap();
        stranger.write_all(words.as_bytes()).unwrap();
        stranger
    };
    drop(call(""));
    let _strangers = ["hello\n", "\"Goodbye\"\n", "{", ""].map(call);
    run(quick("8").args(["--peer", &address]));
    server.succeeds();
}

fn a_client_that_drips_cannot_outlast_the_timeout() {
    let (server, address) = serve(bench(&LIBRARY).args(["--timeout", "1"]));
    let mut client = TcpStream::connect(address).unwrap();
    let version = env!("CARGO_PKG_VERSION");
    let hello = serde_json::json!({"Hello": {"plugins": 1, "patience_ms": 0}});
    writeln!(client, "{{\"braid_bench\":\"{version}\"}}\n{hello}").unwrap();
    let has_ended = (0..100).any(|_| {
        let _ = client.write_all(b" ");
        thread::sleep(Duration::from_millis(100));
        server.process.exit_status().is_some()
    });
    assert!(has_ended);
    server.fails_with("was silent for 1s");
}

fn a_silent_server_is_an_error() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    Run::start(bench(&LIBRARY).args(["--peer", &address, "--timeout", "1"]))
        .fails_with("was silent for 1s");
}

fn bench_of(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.arg("bench").env("WRAPPED", &*LIBRARY);
    command.envs([("NCCL_SOCKET_IFNAME", "lo"), ("BRAID_TRANSPORTS", "tcp")]);
    command
}

fn bench(plugin: &Path) -> Command {
    let mut command = bench_of(&paths::command());
    command.arg("--plugin").arg(plugin);
    command
}

fn quick(sizes: &str) -> Command {
    let mut command = bench(&LIBRARY);
    command.args(QUICK).args(["--sizes", sizes]);
    command
}

fn faulty(fault: &str, send: usize) -> Command {
    let mut command = bench(&FAULTY);
    command
        .env("FAULT", fault)
        .env("FAULT_AT", send.to_string());
    command
}

fn serve(command: &mut Command) -> (Run, String) {
    let mut server = Run::start(command.args(["--listen", "127.0.0.1:0"]));
    let address = server.address();
    (server, address)
}
