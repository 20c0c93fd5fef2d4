//! The examples, as a user runs them. `cargo test` builds them, unless it is given `--test`.

use std::process::Command;

use testkit::process::Run;
use testkit::{Case, case, paths};

pub fn cases() -> Vec<Case> {
    let mut all = Vec::new();
    for (name, lines) in [
        ("mesh_write", 12),
        ("batch_transfer", 1),
        ("scatter_get", 2),
    ] {
        for transport in ["tcp", "shm"] {
            all.push(case(format!("{name}::{transport}"), move || {
                run(name, transport, lines)
            }));
        }
    }
    all
}

fn run(name: &str, transport: &str, lines: usize) {
    let mut command = Command::new(paths::example(name));
    let (code, said, complaints) = Run::start(command.env("BRAID_TRANSPORTS", transport)).end();
    assert_eq!((code, &*complaints), (Some(0), ""), "{said}");
    let proof = format!("were right, over {transport}\n");
    assert_eq!(said.matches(&proof).count(), lines, "{said}");
}
