//! A panic in the background fails the connection that it served, and no other.

use std::thread;

use braid::{Connection, Memory, Result};
use testkit::process::FailPoints;
use testkit::{Case, MIB, PATIENCE, cases};

use crate::rig::*;

/// Only a debug build has the fail points.
pub fn cases() -> Vec<Case> {
    if !cfg!(debug_assertions) {
        return Vec::new();
    }
    cases![
        while_serving => fails_one_connection("serving a one-sided connection"),
        while_registering => fails_one_connection("registering memory"),
        while_accepting,
    ]
}

#[track_caller]
fn assert_panicked<T>(outcome: Result<T>, doing: &str) {
    let text = format!("an internal error stopped Braid while it was {doing}");
    assert_says(outcome, &text);
}

fn assert_works(connection: &Connection, counter: &Memory) {
    let before = word(counter);
    connection.atomic_add(&counter.descriptor(), 0, 1).unwrap();
    connection.flush(PATIENCE).unwrap();
    assert_eq!(word(counter), before + 1);
}

/// Both ends are in this process. Whichever end panics tells the other why.
fn fails_one_connection(doing: &str) {
    let fail_points = FailPoints::enable();
    let pair = Pair::new();
    let [ours, theirs] = pair.semaphores();
    let (source, target) = (zeroed(&pair.a, MIB), zeroed(&pair.b, MIB));
    let write = || pair.forth.write(&target.descriptor(), 0, &source, 0, MIB);
    thread::scope(|scope| {
        let waits = [&ours, &theirs].map(|end| scope.spawn(|| end.wait(PATIENCE)));
        fail_points.panic_once_while(doing);
        assert_panicked(write().and_then(|()| pair.forth.flush(PATIENCE)), doing);
        for wait in waits {
            assert_panicked(wait.join().unwrap(), doing);
        }
    });
    assert_panicked(write(), doing);
    assert_panicked(theirs.signal(), doing);
    assert_works(&pair.a.connect(1, 1).wait(PATIENCE).unwrap(), &target);
}

fn while_accepting() {
    let fail_points = FailPoints::enable();
    let pair = Pair::new();
    let counter = zeroed(&pair.b, 8);
    assert_works(&pair.forth, &counter);
    fail_points.panic_once_while("accepting one-sided connections");
    let refused = pair.a.connect(1, 1).wait(PATIENCE);
    assert_fails(refused, braid::ErrorKind::Remote, "with rank 1");
    assert_works(&pair.forth, &counter);
    assert_works(&pair.a.connect(1, 2).wait(PATIENCE).unwrap(), &counter);
}
