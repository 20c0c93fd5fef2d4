//! Patient probes, and which control paths are kept.

use super::{Cable, Prober, constraints, ms, route};
use crate::error::Error;
use crate::route::Route;
use crate::route_table::RouteConstraints;

/// Two hosts with two rails, and their one TCP route.
fn hosts() -> (Prober, Route) {
    let prober = Prober::on_rails(2);
    let mut routes = prober.route_table.entries().iter().map(|it| *it.route());
    let tcp = routes.find(|route| !route.is_rdma()).unwrap();
    (prober, tcp)
}

#[test]
fn a_tcp_route_gets_one_patient_probe_while_a_link_that_takes_tcp_has_no_route() {
    let (mut prober, tcp) = hosts();
    let (table, now, link) = (&mut prober.route_table, prober.now, constraints(&[0], &[0]));
    let rdma_only = RouteConstraints {
        takes_tcp: false,
        ..link
    };
    assert!(!table.begin_patient_probe(&route(2, (0, 0)), [&link]));
    assert!(!table.begin_patient_probe(&tcp, [&rdma_only]));
    assert!(table.begin_patient_probe(&tcp, [&link]));
    assert!(!table.begin_patient_probe(&tcp, [&link]));
    assert!(!table.finish_patient_probe(&tcp, false, now));
    assert!(table.begin_patient_probe(&tcp, [&link]));
    assert!(table.finish_patient_probe(&tcp, true, now));
    assert!(!table.begin_patient_probe(&tcp, [&link]));
}

#[test]
fn a_probe_that_fails_does_not_undo_a_success_that_came_while_it_ran() {
    let (mut prober, tcp) = hosts();
    let (table, start) = (&mut prober.route_table, prober.now);
    table.finish_patient_probe(&tcp, true, start + ms(10));
    for (began, works) in [(start, true), (start + ms(11), false)] {
        assert!(table.begin_probe(&tcp).is_some() && table.begin_probe(&tcp).is_none());
        table.finish_probe(&tcp, began, Err(Error::path("lost")), start + ms(20));
        assert_eq!(table.entry(&tcp).unwrap().record.works(), works);
    }
}

#[test]
fn the_newest_stream_and_the_paths_of_probes_are_not_discarded() {
    let (mut prober, tcp) = hosts();
    let [kept, probed, idle] = [(0, 0), (1, 1), (0, 1)].map(|ends| route(2, ends));
    prober.start_probe(probed, Cable::Silent);
    let table = &prober.route_table;
    let paths = [None, None, Some(kept), Some(probed), Some(idle)];
    assert_eq!(table.surplus_paths(&[kept], &paths), [0, 4]);
    assert_eq!(table.surplus_paths(&[], &[None, Some(tcp)]), [0]);

    // A stream on a route that is kept and works makes the newest one needless.
    let other = Route {
        from: tcp.to,
        ..tcp
    };
    let paths = [Some(tcp), Some(other)];
    assert!(table.surplus_paths(&[tcp], &paths).is_empty());
    prober.start_probe(tcp, Cable::Works);
    prober.wait(ms(10));
    assert_eq!(prober.route_table.surplus_paths(&[tcp], &paths), [1]);
}
