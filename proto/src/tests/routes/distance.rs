//! The measured round trips, and searches among routes whose answers take that long.

use std::time::Duration;

use super::{Cable, Prober, all_ends, constraints, ms, only, route};
use crate::route::round_trips::RoundTrips;

/// The last is longer than the patience of any search on a LAN.
const DISTANCES: [Duration; 3] = [ms(40), ms(300), ms(800)];

impl Prober {
    fn at(distance: Duration, ports: u8) -> Self {
        let mut prober = Self::on_rails(ports);
        prober.route_table.round_trips.record(None, distance);
        prober.round_trip = distance;
        prober
    }
}

#[test]
fn a_lan_has_no_distance() {
    let (mut round_trips, rail) = (RoundTrips::default(), route(2, (2, 2)));
    let time = Duration::from_micros(300);
    assert!(!round_trips.record(Some(&rail), time));
    assert_eq!(round_trips.shortest(), time);
    assert_eq!(
        [round_trips.distance(&rail), round_trips.farthest()],
        [ms(0); 2]
    );
}

#[test]
fn each_route_keeps_its_shortest_round_trip_and_others_count_as_the_nearest() {
    let mut round_trips = RoundTrips::default();
    let [near, far, unknown] = [0, 1, 2].map(|rail| route(2, (rail, rail)));
    for (route, time) in [(near, 90), (far, 200), (near, 20), (far, 900)] {
        assert!(round_trips.record(Some(&route), ms(time)));
    }
    let distances = [near, far, unknown].map(|it| round_trips.distance(&it));
    assert_eq!(distances, [20, 200, 20].map(ms));
    assert_eq!(round_trips.distance_of_all(&[near, far]), ms(200));
    assert_eq!(round_trips.to_address(far.to.ip), ms(200));
    assert_eq!(
        [round_trips.nearest(), round_trips.farthest()],
        [20, 200].map(ms)
    );
}

#[test]
fn a_healthy_distant_network_costs_one_probe() {
    for (distance, urgent) in DISTANCES
        .into_iter()
        .flat_map(|it| [(it, false), (it, true)])
    {
        let mut prober = Prober::at(distance, 8);
        let (rails, time) = prober.search(constraints(&[3], &[3]), urgent, |_| Cable::Works);
        assert_eq!(
            (all_ends(&rails), time, prober.checked.len()),
            (vec![(3, 3)], distance, 1)
        );
    }
}

#[test]
fn a_silent_distant_route_gives_way_within_a_few_round_trips() {
    for distance in [ms(40), ms(300)] {
        let mut prober = Prober::at(distance, 2);
        let (rails, time) = prober.search(constraints(&[0], &[0]), true, only(&[(1, 1)]));
        assert_eq!(all_ends(&rails), [(1, 1)]);
        assert!(time < ms(100) + 5 * distance, "{time:?} at {distance:?}");
    }
}

#[test]
fn a_worse_route_that_has_just_answered_waits_for_the_probe_of_a_distant_one() {
    for distance in DISTANCES {
        let mut prober = Prober::on_rails(2);
        let [own, standby] = [0, 1].map(|rail| route(2, (rail, rail)));
        (prober.route_table.round_trips).record(Some(&own), distance);
        (prober.route_table.round_trips).record(Some(&standby), ms(0));
        prober.start_probe(standby, Cable::Works);
        prober.round_trip = distance;
        let found = prober.search(constraints(&[0], &[0]), true, |_| Cable::Works);
        assert_eq!(found, (vec![own], distance));
    }
}
