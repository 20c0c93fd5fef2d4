//! Measures a path from samples, so that data calls need no clock.
//!
//! At each tick a path is found busy, waiting for the peer, or idle, and the tick's length is
//! credited to that state. The rate while busy is then exact for a path that is always busy. For one
//! that comes and goes, its error shrinks as the samples add up.

use std::time::Duration;

/// A rate is precise only after this much busy time, in seconds.
const MIN_BUSY: f64 = 0.4;
/// An adapter acknowledges whole writes, so a precise rate needs several ticks that saw some.
const MIN_ADVANCES: u32 = 3;
/// The standard error of a precise rate, as a share of it.
const MAX_ERROR: f64 = 0.12;
/// Congestion control alone loses less than this share of the packets.
const LOSSY: f64 = 0.01;
/// One overflow of a queue loses many packets, so the losses must lie in more ticks than this.
const MIN_LOSSY_TICKS: f64 = 2.0;

/// What the kernel or the adapter says of one flow, which is a stream or a rail's queue pairs.
#[derive(Clone, Copy, Debug, Default)]
pub struct FlowSample {
    /// The flow's rail.
    pub rail: usize,
    /// The bytes that have been acknowledged so far.
    pub acknowledged: u64,
    /// The bytes that the kernel or the adapter holds, and that are not acknowledged.
    pub queued: u64,
    /// How many of those may have arrived, in writes that are not complete.
    pub unreported: u64,
    /// What only TCP tells.
    pub tcp: Option<TcpSample>,
}

/// The part of a [`FlowSample`] that only TCP has.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpSample {
    /// The bytes that the receiver has room for.
    pub window: u64,
    /// The packets that were sent so far. The count wraps.
    pub packets: u32,
    /// The packets that were sent again and were not duplicates. The count wraps.
    pub lost: u32,
    /// The shortest round trip so far.
    pub round_trip: Duration,
    /// The recent round trips, smoothed. They include the time in the network's queues.
    pub smoothed_round_trip: Duration,
}

/// What was measured over some time. Rates are in bytes a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    /// The delivery rate while the path was busy.
    pub rate: f64,
    /// How long a byte waited for its acknowledgement, in the mean.
    pub delay: Duration,
    /// The share of the packets that were lost, where the transport tells.
    pub loss: Option<f64>,
}

/// What one flow, or several together, did since the last tick.
#[derive(Clone, Copy, Default)]
pub(crate) struct Activity {
    pub is_busy: bool,
    pub waits_for_peer: bool,
    pub bytes: u64,
    pub queued: u64,
    pub unreported: u64,
    pub packets: u32,
    pub lost: u32,
}

/// The time since the last tick, and the usual time between two, in seconds.
#[derive(Clone, Copy)]
pub(crate) struct Interval {
    pub elapsed: f64,
    pub tick: f64,
}

/// The sums over a run of ticks. Times are in seconds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub elapsed: f64,
    /// The time in which the path delivered something or was busy.
    pub active: f64,
    pub busy: f64,
    pub waiting_for_peer: f64,
    pub bytes: f64,
    pub losses: Losses,
    /// The queued bytes, integrated over time.
    backlog: f64,
    /// The variance of `busy`. Each change between busy and idle lies somewhere within its tick.
    variance: f64,
    advances: u32,
    last: Activity,
    tick: f64,
}

/// Counts of packets, which may have been weighted by their age.
#[derive(Clone, Copy, Default)]
pub(crate) struct Losses {
    packets: f64,
    lost: f64,
    ticks: f64,
}

/// Turns a flow's samples into its activity.
#[derive(Default)]
pub(crate) struct FlowCounters {
    last: FlowSample,
    widest_window: u64,
}

impl FlowCounters {
    pub fn advance(&mut self, sample: FlowSample) -> Activity {
        let last = std::mem::replace(&mut self.last, sample);
        let (tcp, last_tcp) = (sample.tcp.unwrap_or_default(), last.tcp.unwrap_or_default());
        self.widest_window = self.widest_window.max(tcp.window);
        // A slow wire can fill the window too, but only a slow reader makes it shrink.
        let waits_for_peer = sample.queued > tcp.window
            && sample.tcp.is_some()
            && tcp.window <= self.widest_window / 2;
        // The count of losses falls when the peer reports a duplicate.
        let lost = tcp.lost.wrapping_sub(last_tcp.lost).cast_signed().max(0);
        Activity {
            is_busy: sample.queued > 0 && !waits_for_peer,
            waits_for_peer,
            bytes: sample.acknowledged.saturating_sub(last.acknowledged),
            queued: sample.queued,
            unreported: sample.unreported,
            packets: tcp.packets.wrapping_sub(last_tcp.packets),
            lost: lost.cast_unsigned(),
        }
    }
}

impl Activity {
    /// The activity of both together, which is busy while either is.
    pub fn and(self, other: Self) -> Self {
        Self {
            is_busy: self.is_busy || other.is_busy,
            waits_for_peer: self.waits_for_peer || other.waits_for_peer,
            bytes: self.bytes + other.bytes,
            queued: self.queued + other.queued,
            unreported: self.unreported + other.unreported,
            packets: self.packets.saturating_add(other.packets),
            lost: self.lost.saturating_add(other.lost),
        }
    }
}

impl Tally {
    pub fn add(&mut self, activity: Activity, Interval { elapsed, tick }: Interval) {
        // An idle link gets no ticks, so only the last one's time can have been busy.
        let credit = if self.last.is_busy {
            elapsed
        } else {
            elapsed.min(tick)
        };
        if activity.is_busy {
            self.busy += credit;
            self.backlog += activity.queued as f64 * credit;
        } else if activity.waits_for_peer {
            self.waiting_for_peer += credit;
        }
        if activity.is_busy != self.last.is_busy && self.elapsed > 0.0 {
            self.variance += tick * tick / 2.0;
        }
        if activity.is_busy || activity.bytes > 0 {
            self.active += credit;
        }
        self.elapsed += elapsed;
        self.bytes += activity.bytes as f64;
        self.advances += u32::from(activity.bytes > 0);
        self.losses.packets += f64::from(activity.packets);
        self.losses.lost += f64::from(activity.lost);
        self.losses.ticks += f64::from(activity.lost > 0);
        (self.last, self.tick) = (activity, tick);
    }

    /// Returns the sums so far, and starts anew.
    pub fn take(&mut self) -> Self {
        let next = Self {
            last: self.last,
            ..Self::default()
        };
        std::mem::replace(self, next)
    }

    pub fn was_busy(&self) -> bool {
        self.last.is_busy
    }

    /// The standard error of `busy`.
    pub fn error(&self) -> f64 {
        self.variance.sqrt()
    }

    /// The standard error of the rate, as a share of it.
    pub fn relative_error(&self) -> f64 {
        self.error() / self.busy
    }

    /// Whether the rate is known well enough to act on.
    pub fn is_precise(&self) -> bool {
        // Ticks come a little early as often as late.
        let is_long = self.busy + self.tick / 2.0 >= MIN_BUSY;
        is_long && self.relative_error() <= MAX_ERROR
    }

    /// Whether the run is precise and may end here. It ends only with an acknowledgement, so that a
    /// pause of the fabric spoils one run and not several.
    pub fn is_complete(&self) -> bool {
        self.is_precise() && self.advances >= MIN_ADVANCES && self.last.bytes > 0
    }

    pub fn rate(&self) -> f64 {
        self.bytes / self.busy
    }

    /// A rate that the path has very likely reached, even if it was seldom or never found busy.
    pub fn least_rate(&self) -> f64 {
        let time = self.busy + 2.0 * self.error() + 5.0 * self.tick;
        if time > 0.0 { self.bytes / time } else { 0.0 }
    }

    /// A rate that the path has very likely not exceeded.
    pub fn most_rate(&self) -> f64 {
        let time = self.busy - 2.0 * self.error() - self.tick;
        let bytes = self.bytes + self.last.unreported as f64;
        if time > self.tick {
            bytes / time
        } else {
            f64::INFINITY
        }
    }

    /// The mean time from a byte's posting to its acknowledgement, by Little's law.
    pub fn delay(&self) -> f64 {
        self.backlog / self.bytes
    }

    /// `None` until the path has been found busy, and has delivered something.
    pub fn reading(&self) -> Option<Reading> {
        (self.busy > 0.0 && self.bytes > 0.0).then(|| Reading {
            rate: self.rate(),
            delay: Duration::from_secs_f64(self.delay()),
            loss: self.losses.share(),
        })
    }
}

impl Losses {
    /// Adds later counts, beside which the earlier ones weigh half. Earlier counts with few losses
    /// are dropped if the later window has under a quarter of their packets.
    pub fn follow(&mut self, later: Self) {
        // Losses slow TCP down, so the many packets from before them would hide them for seconds.
        if !self.is_high() && later.packets < self.packets / 4.0 {
            (self.packets, self.lost) = (0.0, 0.0);
        }
        self.packets = self.packets / 2.0 + later.packets;
        self.lost = self.lost / 2.0 + later.lost;
        self.ticks = self.ticks / 2.0 + later.ticks;
    }

    pub fn share(&self) -> Option<f64> {
        (self.packets > 0.0).then(|| (self.lost / self.packets).min(1.0))
    }

    pub fn is_high(&self) -> bool {
        self.ticks > MIN_LOSSY_TICKS && self.share() >= Some(LOSSY)
    }
}

#[cfg(test)]
mod tests {
    use super::Losses;

    /// The losses after ten clean windows of 8,000 packets, and then these.
    fn after(windows: &[(f64, f64)]) -> Losses {
        let mut losses = Losses::default();
        for &(packets, lost) in [(8000.0, 0.0); 10].iter().chain(windows) {
            let ticks = lost.min(8.0);
            losses.follow(Losses {
                packets,
                lost,
                ticks,
            });
        }
        losses
    }

    #[test]
    fn losses_that_slow_a_path_down_show_in_their_first_window() {
        assert_eq!(after(&[(800.0, 16.0)]).share(), Some(0.02));
    }

    #[test]
    fn one_window_with_losses_at_full_speed_is_not_enough() {
        assert!(!after(&[(8000.0, 100.0)]).is_high());
        assert!(after(&[(8000.0, 160.0); 2]).is_high());
    }

    #[test]
    fn a_few_clean_packets_do_not_clear_a_lossy_path() {
        assert!(after(&[(800.0, 16.0), (50.0, 0.0)]).is_high());
    }
}
