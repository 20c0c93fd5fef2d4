//! Runs the programs in `c/`, each of which checks one topic, and `examples/c/ring.c`.

use testkit::c::Binary;
use testkit::paths::source;
use testkit::process::run;

const EACH_TRANSPORT: &[&str] = &["tcp", "shm"];

fn check(topic: &str, transports: &[&str]) {
    let sources = [topic, "job"].map(|name| source(&format!("tests/c_api/c/{name}.c")));
    let program = Binary::with_braid(&sources);
    for transport in transports {
        run((program.over(transport)).env("RELEASE", env!("CARGO_PKG_VERSION")));
    }
}

/// Each row is a test: its name, its program, and the values of `BRAID_TRANSPORTS` to run it with.
macro_rules! programs {
    ($($name:ident: $topic:literal, $transports:expr;)*) => {$(
        #[test]
        fn $name() {
            check($topic, $transports);
        }
    )*};
}

programs! {
    constants_ids_devices_and_error_texts: "basics", &["tcp"];
    the_built_in_bootstrap_and_an_applications_own_work_alike: "bootstrap", &["tcp"];
    faulty_callbacks_are_errors: "callbacks", &["tcp"];
    operations_move_their_data: "operations", EACH_TRANSPORT;
    a_caller_may_insist_on_a_transport: "transports", &["tcp,shm"];
    each_mistake_has_its_error_and_changes_no_memory: "errors", EACH_TRANSPORT;
    no_handle_or_null_output_crashes: "handles", &["tcp"];
    a_stopped_peer_is_a_timeout_and_a_dead_one_an_error: "stopped_peer", EACH_TRANSPORT;
    what_a_bootstrap_call_sent_arrives_however_its_rank_leaves: "exits", EACH_TRANSPORT;
    a_timeout_stands_still_while_its_process_is_stopped: "stopped_self", &["tcp"];
    destroying_a_handle_releases_the_calls_that_wait_with_it: "released_waits", &["tcp"];
    no_size_count_or_timeout_aborts: "huge_arguments", &["tcp"];
}

#[test]
fn the_ring_carries_its_data_over_the_transport_that_is_allowed() {
    let ring = Binary::with_braid(&[source("examples/c/ring.c")]);
    for transport in ["tcp", "shm"] {
        let output = run(&mut ring.over(transport));
        let mut lines: Vec<_> = output.lines().collect();
        lines.sort_unstable();
        let mut expected = vec!["all data is correct".to_owned()];
        expected.extend((0..4).map(|rank| {
            let next = (rank + 1) % 4;
            format!("rank {rank} wrote 1048576 bytes to rank {next} over {transport}")
        }));
        assert_eq!(lines, expected);
    }
}
