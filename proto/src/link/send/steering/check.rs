//! A check: both hosts read their NICs' counters twice, a window apart, to find out whether other
//! traffic explains a route's rate.

use std::time::{Duration, Instant};

use super::assessment::Assessment;
use crate::handshake::Side;
use crate::message::{NicCounts, NicTraffic};
use crate::route::round_trips::ANSWER;

/// How long a link waits for the second counts. Reading them may hang in a firmware.
const COUNT_TIME: Duration = Duration::from_millis(200);
/// How long it waits if the receiver has not answered at all. Only an answer tells whether the queue
/// that holds up the link lies on the way back.
const ANSWER_TIME: Duration = Duration::from_secs(1);
/// The way back is congested if it takes this many seconds, and this share of a round trip. At
/// most one of two opposite links is then excused.
const SLOW_RETURN: f64 = 0.005;
const RETURN_SHARES: std::ops::Range<f64> = 0.5..1.1;

pub(super) struct Check {
    began: Instant,
    /// The round trip of the link's routes with no queue, or zero on a LAN.
    distance: Duration,
    /// What the first window has shown.
    pub earlier: Vec<Assessment>,
    /// The sender's counts and the receiver's, each with the time of its arrival.
    counts: [Vec<(Instant, NicCounts)>; 2],
    /// What the second window has shown, and when it ended.
    pub findings: Option<(Vec<Assessment>, Instant)>,
}

/// What the NICs of one rail have carried for all processes, in bytes a second.
pub(super) struct HostTraffic {
    pub sent: f64,
    pub received: f64,
    /// The traffic in the other direction, at the end that has more.
    pub reverse: f64,
    pub is_return_congested: bool,
}

impl Check {
    pub fn new(began: Instant, distance: Duration, earlier: Vec<Assessment>) -> Self {
        Self {
            began,
            distance,
            earlier,
            counts: Default::default(),
            findings: None,
        }
    }

    pub fn on_counts(&mut self, now: Instant, side: Side, counts: NicCounts) {
        let known = &mut self.counts[usize::from(side == Side::Receiving)];
        if known.len() < 2 {
            known.push((now, counts));
        }
    }

    /// How long after the second window the link waits for the counts that are still missing.
    pub fn time_for_counts(&self) -> Duration {
        match self.counts.each_ref().map(Vec::len) {
            [2, 2] => Duration::ZERO,
            [_, 0] => ANSWER_TIME + ANSWER * self.distance,
            _ => COUNT_TIME + ANSWER * self.distance,
        }
    }

    /// What could not be read counts as no traffic.
    pub fn traffic(&self, rail: usize) -> HostTraffic {
        let [ours, theirs] = &self.counts;
        let rate = |counts, direction| throughput(counts, rail, direction).unwrap_or(0.0);
        HostTraffic {
            sent: rate(ours, |it| it.sent),
            received: rate(theirs, |it| it.received),
            reverse: rate(ours, |it| it.received).max(rate(theirs, |it| it.sent)),
            is_return_congested: self.is_return_congested(),
        }
    }

    /// Whether the receiver's first answer spent most of the round trip on its way back. Only the
    /// system clocks can tell, and an offset between them mostly gives a share that is impossible.
    fn is_return_congested(&self) -> bool {
        let [Some((counted, ours)), Some((answered, theirs))] =
            self.counts.each_ref().map(|it| it.first())
        else {
            return false;
        };
        let seconds = |time: Duration| time.as_secs_f64();
        let round_trip = seconds(*answered - self.began);
        let began = seconds(ours.time) - seconds(*counted - self.began);
        let way_back = began + round_trip - seconds(theirs.time);
        // The distance takes the same time in each direction, and is no congestion.
        let distance = seconds(self.distance);
        let (way_back, round_trip) = (way_back - distance / 2.0, round_trip - distance);
        way_back >= SLOW_RETURN && RETURN_SHARES.contains(&(way_back / round_trip))
    }
}

fn throughput(
    counts: &[(Instant, NicCounts)],
    rail: usize,
    direction: fn(NicTraffic) -> u64,
) -> Option<f64> {
    let [(_, earlier), (_, later)] = counts else {
        return None;
    };
    let bytes = |counts: &NicCounts| counts.rails.get(rail)?.map(direction);
    let time = later
        .time
        .checked_sub(earlier.time)
        .filter(|it| !it.is_zero())?;
    Some(bytes(later)?.checked_sub(bytes(earlier)?)? as f64 / time.as_secs_f64())
}
