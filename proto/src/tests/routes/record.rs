//! How a route's flaps are held against it.

use std::time::Instant;

use super::ms;
use crate::error::Error;
use crate::record::Record;

/// Fails and repairs the route. Returns for how many seconds it is then held.
fn flap(record: &mut Record, now: Instant) -> u64 {
    record.fail(Error::path("down"), now);
    record.succeed(now);
    (0..1000)
        .find(|seconds| !record.is_held(now + ms(1000 * seconds)))
        .unwrap()
}

fn working(now: Instant) -> Record {
    let mut record = Record::new();
    record.succeed(now);
    record
}

#[test]
fn one_flap_is_free_and_the_hold_then_doubles_up_to_a_minute() {
    let now = crate::tests::origin();
    let mut record = working(now);
    let holds: Vec<_> = (0..100).map(|_| flap(&mut record, now)).collect();
    assert_eq!(holds[..8], [0, 1, 2, 4, 8, 16, 32, 60]);
    assert_eq!(holds[99], 60);
}

#[test]
fn the_failed_probes_of_one_outage_are_one_flap() {
    let now = crate::tests::origin();
    let mut record = working(now);
    (0..50).for_each(|_| record.fail(Error::path("down"), now));
    assert_eq!(flap(&mut record, now), 0);
}

#[test]
fn a_hold_runs_from_the_repair_and_probes_do_not_prolong_it() {
    let now = crate::tests::origin();
    let mut record = working(now);
    flap(&mut record, now);
    record.fail(Error::path("down"), now);
    let repaired = now + ms(600_000);
    record.succeed(repaired);
    record.succeed(repaired + ms(900));
    assert!(record.is_held(repaired + ms(999)) && !record.is_held(repaired + ms(1000)));
}

#[test]
fn flaps_are_forgiven_half_a_minute_after_the_hold() {
    for (good_for, hold) in [(31_999, 4), (32_000, 0)] {
        let now = crate::tests::origin();
        let mut record = working(now);
        assert_eq!([(); 3].map(|()| flap(&mut record, now)), [0, 1, 2]);
        assert_eq!(flap(&mut record, now + ms(good_for)), hold);
    }
}

#[test]
fn retries_do_not_push_the_first_cause_out_of_the_history() {
    let now = crate::tests::origin();
    let mut record = working(now);
    record.fail(Error::path("down"), now + ms(1000));
    (2..9).for_each(|second| record.fail(Error::path("no answer"), now + ms(1000 * second)));
    assert_eq!(
        record.history(now + ms(10_000)),
        "worked, then down (9 s ago), then no answer (8 s ago)"
    );
}
