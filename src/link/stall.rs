//! Finds the paths whose bytes go unacknowledged.

use std::time::{Duration, Instant};

use crate::protocol::RAILS;
use crate::transport::AckProgress;

/// Bytes a second that a path is credited with before it has shown more.
const SLOWEST_RATE: f64 = 1e6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stall {
    pub since: Instant,
    /// A slow path may take this long between two acknowledgements.
    pub allowance: Duration,
}

/// A clock for each path of a path set. The paths of a rail may share one long queue, so none of them
/// counts as stalled while another moves.
#[derive(Default)]
pub struct Stalls {
    clocks: Vec<Clock>,
    /// When each rail last moved.
    moved: [Option<Instant>; RAILS],
    /// Grows whenever a path moves.
    pub movements: u64,
}

#[derive(Clone, Default)]
struct Clock {
    rail: usize,
    /// What was acknowledged at the last look that found it busy, and when that was first seen.
    mark: Option<(u64, Instant)>,
    stall: Option<Stall>,
    rate: f64,
    /// The receiver's last count of its packets, during this stall.
    psn_query: Option<u32>,
}

impl Stalls {
    pub fn observe(&mut self, path: usize, rail: usize, ack_progress: AckProgress, now: Instant) {
        if self.clocks.len() <= path {
            self.clocks.resize(path + 1, Clock::default());
        }
        let clock = &mut self.clocks[path];
        clock.rail = rail;
        let AckProgress::Busy {
            acknowledged,
            stride,
        } = ack_progress
        else {
            clock.stall = None;
            return;
        };
        match clock.mark {
            Some((mark, _)) if mark == acknowledged && clock.stall.is_some() => return,
            Some((mark, time)) if mark < acknowledged => {
                let rate = (acknowledged - mark) as f64 / (now - time).as_secs_f64().max(1e-3);
                clock.rate = rate.max(clock.rate / 2.0);
                self.movements += 1;
                self.moved[rail] = Some(now);
            }
            _ => {}
        }
        (clock.mark, clock.psn_query) = (Some((acknowledged, now)), None);
        let seconds = 3.0 * stride as f64 / clock.rate.max(SLOWEST_RATE);
        clock.stall = Some(Stall {
            since: now,
            allowance: Duration::from_secs_f64(seconds),
        });
    }

    /// Packets that arrive are movement, even before their write is whole.
    pub fn sound(&mut self, path: usize, psn_query: u32, now: Instant) {
        if let Some(clock) = self
            .clocks
            .get_mut(path)
            .filter(|clock| clock.stall.is_some())
            && clock
                .psn_query
                .replace(psn_query)
                .is_some_and(|last| last != psn_query)
        {
            self.movements += 1;
            self.moved[clock.rail] = Some(now);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.clocks.iter().all(|clock| clock.stall.is_none())
    }

    /// The longest that has lasted for `time`. `reported` is the peer's, which is on the first rail.
    pub fn longest(&self, reported: Option<Stall>, time: Duration, now: Instant) -> Option<Stall> {
        let own = self.clocks.iter().map(|clock| (clock.rail, clock.stall));
        let stalls = own.chain([(0, reported)]).filter_map(|(rail, stall)| {
            let since = self.moved[rail]
                .into_iter()
                .fold(stall?.since, Instant::max);
            (now >= since + time).then_some(Stall { since, ..stall? })
        });
        stalls.min_by_key(|stall| stall.since)
    }
}
