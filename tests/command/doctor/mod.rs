//! `braid doctor` on loopback: settings, their files, and the meeting with a peer. The verbs and
//! fault suites show it adapters and networks.

pub mod strangers;

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use socket2::{Domain, Socket, Type};
use tempfile::NamedTempFile;
use testkit::doctor::{Diagnosis, text};
use testkit::process::Run;
use testkit::{Case, cases};

fn doctor() -> Command {
    let mut command = testkit::doctor::doctor();
    command.env_clear().envs([
        ("NCCL_CONF_FILE", "/dev/null"),
        ("NCCL_SOCKET_IFNAME", "lo"),
        ("BRAID_TRANSPORTS", "tcp"),
    ]);
    command
}

fn conf(content: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    file
}

fn stdout(command: &mut Command) -> String {
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

pub fn cases() -> Vec<Case> {
    cases![
        a_healthy_host_shows_its_interface_and_settings,
        every_invalid_setting_fails_and_the_rest_is_still_examined,
        values_that_nccl_runs_with_only_warn,
        settings_that_contradict_each_other_fail,
        misspelt_names_and_misread_lines_only_warn,
        a_named_file_that_cannot_be_read_warns,
        colour_is_for_terminals_and_foreign_text_stays_text,
        a_wrong_command_line_exits_with_2,
        the_caller_may_start_first_and_both_print_the_matrix,
        a_peer_whose_plugin_would_not_start_fails_both,
        the_profile_that_fits_is_advice_and_no_finding,
        a_peer_with_another_profile_is_probed_and_fails_both,
        waiting_for_a_peer_ends,
        another_program_or_release_is_named,
    ]
}

fn a_healthy_host_shows_its_interface_and_settings() {
    let diagnosis = Diagnosis::of(&mut doctor());
    diagnosis.assert_counts(0, 0);
    assert_eq!(diagnosis.names("interfaces"), ["lo"]);
    assert_eq!(
        diagnosis.entry("settings", "NCCL_IB_TIMEOUT")["value"],
        "20"
    );

    let report = stdout(&mut doctor());
    for part in ["1 IP interface", "127.0.0.1/8", "BRAID_TRANSPORTS=tcp"] {
        assert!(report.contains(part), "{report}");
    }
    assert!(
        report.contains("\nNo problem found. No cable was tried")
            && !report.contains("NCCL_IB_TIMEOUT")
    );
    assert!(stdout(doctor().arg("--all")).contains("NCCL_IB_TIMEOUT=20"));
}

fn every_invalid_setting_fails_and_the_rest_is_still_examined() {
    let file = conf("BRAID_PATH_TIMEOUT=1s # patient\n");
    let mut command = doctor();
    command.env("BRAID_PORTS", "many");
    let diagnosis = Diagnosis::of(command.env("NCCL_CONF_FILE", file.path()));
    diagnosis.failure("settings", &["BRAID_PORTS=\"many\"", "FIRST-LAST"]);
    diagnosis.failure("settings", &["BRAID_PATH_TIMEOUT=\"1s # patient\""]);
    let place = format!("{}:1: ", file.path().display());
    diagnosis.warning("conf_file", &[&place, "comment"]);
    diagnosis.assert_counts(2, 1);
    assert_eq!(diagnosis.0["plugin_starts"], false);
    assert_eq!(diagnosis.names("interfaces"), ["lo"]);
}

fn values_that_nccl_runs_with_only_warn() {
    let file = conf("NCCL_IB_TIMEOUT=50\nNCCL_IB_DISABLE=true\n");
    let mut command = doctor();
    command.env("NCCL_SOCKET_SNDBUF", "4M");
    let diagnosis = Diagnosis::of(command.env("NCCL_CONF_FILE", file.path()));
    diagnosis.warning("settings", &["NCCL_IB_TIMEOUT=\"50\"", "0 is used"]);
    diagnosis.warning("settings", &["NCCL_IB_DISABLE=\"true\"", "write 0 or 1"]);
    diagnosis.warning("settings", &["NCCL_SOCKET_SNDBUF=\"4M\"", "4 is used"]);
    diagnosis.assert_counts(0, 3);
    assert_eq!(diagnosis.0["plugin_starts"], true);

    let settings = [("BRAID_TRANSPORTS", ""), ("NCCL_IBVERBS_LIB", "/none")];
    let diagnosis = Diagnosis::of(doctor().envs(settings));
    diagnosis.warning("settings", &["NCCL_IBVERBS_LIB", "cannot be loaded"]);
}

fn settings_that_contradict_each_other_fail() {
    let settings = [("BRAID_TRANSPORTS", "verbs"), ("NCCL_IB_DISABLE", "1")];
    Diagnosis::of(doctor().envs(settings)).failure("settings", &["leaves nothing to carry data"]);
}

fn misspelt_names_and_misread_lines_only_warn() {
    let file = conf("export NCCL_IB_TC=106\nBRAID_PATH_TIMOUT=1s\n");
    let mut command = doctor();
    command.env("BRAID_GPUDIRECT", "on");
    let diagnosis = Diagnosis::of(command.env("NCCL_CONF_FILE", file.path()));
    diagnosis.warning("settings", &["(environment)", "is BRAID_GPU_DIRECT"]);
    diagnosis.warning("settings", &[":2)", "is BRAID_PATH_TIMEOUT"]);
    diagnosis.warning("conf_file", &[":1: ", "remove `export`"]);
    diagnosis.assert_counts(0, 3);
    assert!(diagnosis.entry("settings", "NCCL_IB_TC")["source"].is_null());
}

fn a_named_file_that_cannot_be_read_warns() {
    for path in ["/nonexistent/nccl.conf", "/", "/dev/zero"] {
        let diagnosis = Diagnosis::of(doctor().env("NCCL_CONF_FILE", path));
        diagnosis.warning("conf_file", &[&format!("{path} cannot be read")]);
    }
}

fn colour_is_for_terminals_and_foreign_text_stays_text() {
    let odd = OsStr::from_bytes(b"\"\x1b[2J\n\xc2\x9b\xff");
    let mut command = doctor();
    command.env("NCCL_COMM_ID", odd).env("BRAID_PORTS", odd);
    let plain = stdout(&mut command);
    assert!(plain.contains("NCCL_COMM_ID=\"?[2J??\u{fffd}"), "{plain}");
    assert!(!plain.contains(|c: char| c.is_control() && c != '\n'));
    let coloured = stdout(command.env("CLICOLOR_FORCE", "1"));
    assert!(coloured.contains("\x1b[31mFAILURE") && !coloured.contains("\x1b[2J"));
    let diagnosis = Diagnosis::of(&mut command);
    let value = &diagnosis.entry("settings", "NCCL_COMM_ID")["value"];
    assert_eq!(text(value), odd.to_string_lossy());
}

fn a_wrong_command_line_exits_with_2() {
    let wrong: [&[&str]; 4] = [
        &["--listen", "127.0.0.1:0", "--peer", "127.0.0.1"],
        &["--peer", "127.0.0.1:many"],
        &["--peer"],
        &["--timeout", "0"],
    ];
    for arguments in wrong {
        let output = doctor().args(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{arguments:?}");
    }
}

/// Holds a port at which connections are refused.
fn closed_port() -> (Socket, String) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    let any_port: std::net::SocketAddr = "127.0.0.1:0".parse().unwrap();
    socket.bind(&any_port.into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address.to_string())
}

fn the_caller_may_start_first_and_both_print_the_matrix() {
    let (_held, address) = closed_port();
    let start = |role| {
        let mut command = doctor();
        command.env("BRAID_TRANSPORTS", "tcp,shm");
        Run::start(command.args([role, &*address]))
    };
    let mut caller = start("--peer");
    caller.await_line("waiting for `braid doctor --listen`");
    for run in [start("--listen"), caller] {
        let report = run.succeeds();
        assert!(report.contains("\n      lo\n  lo  ok\n"), "{report}");
        assert!(report.contains("Shared memory between"), "{report}");
    }
}

fn a_peer_whose_plugin_would_not_start_fails_both() {
    let [broken, sound] = Diagnosis::of_pair(doctor().env("BRAID_PORTS", "many"), &mut doctor());
    broken.failure("settings", &["BRAID_PORTS"]);
    sound.failure("settings", &["on ", "BRAID_PORTS"]);
    for diagnosis in [broken, sound] {
        diagnosis.failure("peer", &["nothing was probed"]);
    }
}

fn the_profile_that_fits_is_advice_and_no_finding() {
    for (transports, gpu_direct, expected) in [
        ("tcp", "auto", "tcp"),
        ("tcp,shm,cuda-ipc", "auto", "shm"),
        ("tcp,shm,cuda-ipc", "on", "cuda-ipc"),
    ] {
        let [mut alone, mut listener, mut caller] = [(); 3].map(|()| {
            let mut command = doctor();
            command.envs([
                ("BRAID_TRANSPORTS", transports),
                ("BRAID_GPU_DIRECT", gpu_direct),
            ]);
            command
        });
        let report = stdout(&mut alone);
        assert!(
            report.contains(&format!("`braid run --profile {expected}`")),
            "{report}"
        );
        assert!(report.contains("the same on every rank"), "{report}");
        let pair = Diagnosis::of_pair(&mut listener, &mut caller);
        for diagnosis in pair.iter().chain([&Diagnosis::of(&mut alone)]) {
            diagnosis.assert_counts(0, 0);
            assert_eq!(diagnosis.0["profile"]["suggested"], expected);
        }
    }
}

fn a_peer_with_another_profile_is_probed_and_fails_both() {
    for diagnosis in Diagnosis::of_pair(doctor().env("BRAID_PROFILE", "wan"), &mut doctor()) {
        diagnosis.failure("peer", &["BRAID_PROFILE", "wan on", "none on"]);
        diagnosis.assert_states("tcp", &["works"]);
        assert!(diagnosis.0["profile"]["round_trip_us"].is_u64());
    }
}

fn waiting_for_a_peer_ends() {
    let (_held, absent) = closed_port();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let silent = silent.local_addr().unwrap().to_string();
    let waits = [
        (["--peer", &absent], "start `braid doctor --listen` there"),
        (["--peer", &silent], "was silent for 1s"),
        (["--listen", &silent], "another address or port"),
        (["--listen", "127.0.0.1:0"], "nobody called within 1s"),
    ];
    let waits = waits.map(|(role, complaint)| {
        let arguments = ["--json", "--timeout", "1"];
        (Run::start(doctor().args(arguments).args(role)), complaint)
    });
    for (run, complaint) in waits {
        let diagnosis = run.diagnosis();
        diagnosis.failure("peer", &[complaint]);
        assert_eq!(diagnosis.names("interfaces"), ["lo"]);
    }
}

fn another_program_or_release_is_named() {
    for (greeting, complaint) in [
        ("SSH-2.0-x\n", "not this version of braid doctor"),
        ("{\"braid_doctor\":\"0.0.0\"}\n", "is version 0.0.0"),
        ("", "hung up"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let caller = Run::start(doctor().args(["--json", "--peer", &address]));
        let (mut stranger, _) = listener.accept().unwrap();
        let mut heard = String::new();
        BufReader::new(&stranger).read_line(&mut heard).unwrap();
        assert!(heard.contains(env!("CARGO_PKG_VERSION")), "{heard}");
        stranger.write_all(greeting.as_bytes()).unwrap();
        drop(stranger);
        caller.diagnosis().failure("peer", &[complaint]);
    }
}
