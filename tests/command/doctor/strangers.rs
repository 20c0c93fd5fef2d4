//! Callers of `braid doctor --listen` that are not the doctor that it waits for.

use std::io::Write;
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use testkit::doctor::Diagnosis;
use testkit::process::Run;
use testkit::{Case, cases};

use super::doctor;

fn listen(timeout: &str) -> (Run, String) {
    let arguments = ["--json", "--timeout", timeout, "--listen", "127.0.0.1:0"];
    let mut listener = Run::start(doctor().args(arguments));
    let address = listener.address();
    (listener, address)
}

fn call(address: &str, words: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(words.as_bytes()).unwrap();
    stream
}

fn greeting(version: &str) -> String {
    format!("{{\"braid_doctor\":\"{version}\"}}\n")
}

pub fn cases() -> Vec<Case> {
    cases![
        they_do_not_keep_the_peer_out,
        one_that_drips_cannot_outlast_the_timeout,
        a_doctor_of_another_release_is_named,
    ]
}

fn they_do_not_keep_the_peer_out() {
    let (listener, address) = listen("60");
    drop(call(&address, ""));
    let endless_line = "x".repeat(10_000);
    let _talkers = ["SSH-2.0-x\n", "{", &endless_line].map(|words| call(&address, words));
    let _crowd: Vec<_> = (0..100).map(|_| call(&address, "")).collect();
    let caller = Diagnosis::of(doctor().args(["--peer", &address]));
    for diagnosis in [listener.diagnosis(), caller] {
        diagnosis.assert_states("tcp", &["works"]);
    }
}

fn one_that_drips_cannot_outlast_the_timeout() {
    for (opening, complaint) in [
        (String::new(), "nobody called within 1s"),
        (greeting(env!("CARGO_PKG_VERSION")), "was silent for 1s"),
    ] {
        let (listener, address) = listen("1");
        let mut stranger = call(&address, &opening);
        let is_cut_off = (0..100).any(|_| {
            thread::sleep(Duration::from_millis(100));
            stranger.write_all(b" ").is_err()
        });
        assert!(is_cut_off);
        listener.diagnosis().failure("peer", &[complaint]);
    }
}

fn a_doctor_of_another_release_is_named() {
    let (listener, address) = listen("60");
    let _other = call(&address, &greeting("0.0.0"));
    listener.diagnosis().failure("peer", &["is version 0.0.0"]);
}
