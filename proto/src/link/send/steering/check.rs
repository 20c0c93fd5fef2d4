//! A check: both hosts read their NICs' counters twice, a window apart, to find out whether other
//! traffic explains a route's rate. The receiver is also asked in between, and the times of its answers
//! tell whether the queue that holds up the link lies on the way back.

use std::time::{Duration, Instant};

use super::assessment::{Assessment, Condition};
use crate::handshake::Side;
use crate::message::{NicCounts, NicTraffic};
use crate::route::round_trips::ANSWER;

/// How long a link waits for the last counts. Reading them may hang in a firmware.
const COUNT_TIME: Duration = Duration::from_millis(200);
/// How long a link waits for an answer that takes longer than all earlier ones together. That answer
/// has met a queue, and only its time shows in which direction.
const ANSWER_TIME: Duration = Duration::from_secs(1);
/// The most questions to the receiver before the second window ends. One is not enough, since a window
/// ends with an acknowledgement, which is just when a queue that fills in bursts has run empty.
const MAX_QUESTIONS: usize = 8;
/// The way back is congested if it takes this many seconds in the mean, and this share of the round
/// trips. At most one of two opposite links is then excused.
const SLOW_RETURN: f64 = 0.005;
const RETURN_SHARES: std::ops::Range<f64> = 0.5..1.1;

pub(super) struct Check {
    /// When the receiver was asked for its counts.
    questions: Vec<Instant>,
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
            questions: vec![began],
            distance,
            earlier,
            counts: Default::default(),
            findings: None,
        }
    }

    /// Notes a further question to the receiver, if one is due at this tick of a busy link.
    pub fn ask_again(&mut self, now: Instant) -> bool {
        let is_due = self.findings.is_none()
            && (self.earlier.iter()).any(|it| it.condition == Condition::Slow)
            && self.oldest_open_question().is_none()
            && self.questions.len() < MAX_QUESTIONS;
        self.questions.extend(is_due.then_some(now));
        is_due
    }

    /// Takes the findings of the second window, at whose end both hosts are asked once more.
    pub fn end_window(&mut self, now: Instant, findings: Vec<Assessment>) {
        self.questions.push(now);
        self.findings = Some((findings, now));
    }

    pub fn on_counts(&mut self, now: Instant, side: Side, counts: NicCounts) {
        let [ours, theirs] = &mut self.counts;
        let (known, asked) = match side {
            Side::Sending => (ours, 2),
            Side::Receiving => (theirs, self.questions.len()),
        };
        if known.len() < asked {
            known.push((now, counts));
        }
    }

    /// Until when the link waits for the counts that are missing. `None` during the second window.
    pub fn deadline(&self) -> Option<Instant> {
        let (_, ended) = self.findings.as_ref()?;
        let usual = *ended + COUNT_TIME + ANSWER * self.distance;
        Some(match self.oldest_open_question() {
            None if self.counts[0].len() == 2 => *ended,
            Some(asked) if usual - asked > self.round_trips() => usual + (ANSWER_TIME - COUNT_TIME),
            _ => usual,
        })
    }

    /// What could not be read counts as no traffic.
    pub fn traffic(&self, rail: usize) -> HostTraffic {
        let [ours, theirs] = self.counts.each_ref().map(Vec::as_slice);
        // An earlier answer does not cover the whole window.
        let theirs = self.oldest_open_question().map_or(theirs, |_| &[]);
        let rate = |counts, direction| throughput(counts, rail, direction).unwrap_or(0.0);
        HostTraffic {
            sent: rate(ours, |it| it.sent),
            received: rate(theirs, |it| it.received),
            reverse: rate(ours, |it| it.received).max(rate(theirs, |it| it.sent)),
            is_return_congested: self.is_return_congested(),
        }
    }

    fn oldest_open_question(&self) -> Option<Instant> {
        self.questions.get(self.counts[1].len()).copied()
    }

    /// The sum of the times from each question to its answer.
    fn round_trips(&self) -> Duration {
        let answers = self.questions.iter().zip(&self.counts[1]);
        answers
            .map(|(asked, (answered, _))| *answered - *asked)
            .sum()
    }

    /// Whether the receiver's answers spent most of their round trips on the way back. Only the system
    /// clocks can tell, and an offset between them mostly gives a share that is impossible.
    fn is_return_congested(&self) -> bool {
        let [ours, theirs] = &self.counts;
        let (Some((counted, ours)), 1..) = (ours.first(), theirs.len()) else {
            return false;
        };
        let seconds = |time: Duration| time.as_secs_f64();
        let since_start = |time: Instant| seconds(time - self.questions[0]);
        let began = seconds(ours.time) - since_start(*counted);
        let ways_back = (theirs.iter())
            .map(|(answered, counts)| began + since_start(*answered) - seconds(counts.time));
        // The distance takes the same time in each direction, and is no congestion.
        let (answers, distance) = (theirs.len() as f64, seconds(self.distance));
        let way_back = ways_back.sum::<f64>() / answers - distance / 2.0;
        let counting: f64 = theirs.iter().map(|it| seconds(it.1.counting_time)).sum();
        let round_trip = (seconds(self.round_trips()) - counting) / answers - distance;
        way_back >= SLOW_RETURN && RETURN_SHARES.contains(&(way_back / round_trip))
    }
}

fn throughput(
    counts: &[(Instant, NicCounts)],
    rail: usize,
    direction: fn(NicTraffic) -> u64,
) -> Option<f64> {
    let [(_, earlier), .., (_, later)] = counts else {
        return None;
    };
    let bytes = |counts: &NicCounts| counts.rails.get(rail)?.map(direction);
    let time = later
        .time
        .checked_sub(earlier.time)
        .filter(|it| !it.is_zero())?;
    Some(bytes(later)?.checked_sub(bytes(earlier)?)? as f64 / time.as_secs_f64())
}
