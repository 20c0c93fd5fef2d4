//! Measures all the links to one peer on one route together, for those who watch a job.
//!
//! The links' own figures do not add up: links that take turns each reach the route's whole rate,
//! and links that send at once each get a share. So a route is busy while any of its links is.

use std::time::{Duration, Instant};

use crate::meter::{Activity, Interval, Losses, Reading, Tally};

/// An older reading says nothing of the present.
pub const READING_LIFETIME: Duration = Duration::from_secs(60);
/// A link that has missed this many ticks is idle, gone, or short of CPU.
const LATE_TICKS: u32 = 4;

/// What one link did on one route in one tick.
#[derive(Clone, Copy)]
pub struct RouteActivity {
    pub(crate) activity: Activity,
    pub(crate) tick: Duration,
}

/// How the time has passed while links used a route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RouteTimes {
    /// Some link had bytes on the wire, or queued for it.
    pub busy: Duration,
    /// No link had, and the peer had not posted a receive or had not read what had arrived.
    pub waiting_for_peer: Duration,
    /// No link had anything to send.
    pub idle: Duration,
}

/// The meter that the links on one route share.
#[derive(Default)]
pub struct SharedMeter {
    /// `None` for as long as no link has reported, as on a route within the host.
    latest: Option<Tick>,
    window: Tally,
    losses: Losses,
    reading: Option<(Instant, Reading)>,
    times: RouteTimes,
    /// The time up to which `times` has been counted.
    counted: Option<Instant>,
}

/// The links' reports for one tick.
#[derive(Clone, Copy)]
struct Tick {
    began: Instant,
    since_last: Duration,
    usual_length: Duration,
    activity: Activity,
}

impl SharedMeter {
    /// Called when a link takes a route that no other link uses. The time before does not count.
    pub fn resume(&mut self, now: Instant) {
        self.counted = Some(now);
    }

    /// Takes one link's report.
    pub fn add(&mut self, now: Instant, RouteActivity { activity, tick }: RouteActivity) {
        self.count_time(now);
        let since_last = (self.latest).map_or(tick, |it| now.saturating_duration_since(it.began));
        if let Some(latest) = self.latest.as_mut().filter(|_| since_last <= tick / 2) {
            latest.activity = latest.activity.and(activity);
            return;
        }
        let next = Tick {
            began: now,
            since_last,
            usual_length: tick,
            activity,
        };
        if let Some(ended) = self.latest.replace(next) {
            self.measure(ended);
        }
    }

    /// Called at each tick of a link whose paths are down, which is neither the peer's nor the
    /// application's doing.
    pub fn add_outage(&mut self, now: Instant) {
        if let Some(latest) = self.latest {
            let activity = Activity {
                is_busy: true,
                ..Activity::default()
            };
            let tick = latest.usual_length;
            self.add(now, RouteActivity { activity, tick });
        }
    }

    /// The latest precise measurement, and when it ended.
    pub fn reading(&self) -> Option<(Instant, Reading)> {
        self.reading
    }

    /// The times since the last call. Only a link that uses the route may ask.
    pub fn take_times(&mut self, now: Instant) -> Option<RouteTimes> {
        self.count_time(now);
        self.latest.map(|_| std::mem::take(&mut self.times))
    }

    /// What a tick has found holds until the next one, or until that is overdue.
    fn count_time(&mut self, now: Instant) {
        let from = self.counted.replace(now).unwrap_or(now);
        let mut elapsed = now.saturating_duration_since(from);
        if let Some(tick) = self.latest {
            let overdue = tick.began + LATE_TICKS * tick.usual_length;
            let known = elapsed.min(overdue.saturating_duration_since(from));
            if tick.activity.is_busy {
                self.times.busy += known;
                elapsed -= known;
            } else if tick.activity.waits_for_peer {
                self.times.waiting_for_peer += known;
                elapsed -= known;
            }
        }
        self.times.idle += elapsed;
    }

    fn measure(&mut self, tick: Tick) {
        let longest_gap = match self.window.was_busy() {
            true => LATE_TICKS * tick.usual_length,
            false => READING_LIFETIME,
        };
        if tick.since_last > longest_gap {
            (self.window, self.losses) = Default::default();
            return;
        }
        let interval = Interval {
            elapsed: tick.since_last.as_secs_f64(),
            tick: tick.usual_length.as_secs_f64(),
        };
        self.window.add(tick.activity, interval);
        if self.window.is_complete() {
            let window = self.window.take();
            self.losses.follow(window.losses);
            let loss = self.losses.share();
            self.reading = (window.reading()).map(|it| (tick.began, Reading { loss, ..it }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::origin;

    const TICK: Duration = Duration::from_millis(50);
    const WAITING: (bool, u64) = (true, 0);
    const IDLE: (bool, u64) = (false, 0);

    fn sending(bytes: u64) -> (bool, u64) {
        (false, bytes)
    }

    /// Runs a second in which each of `links` reports at every tick.
    fn run(meter: &mut SharedMeter, now: &mut Instant, links: &[(bool, u64)]) {
        for _ in 0..20 {
            for &(waits_for_peer, bytes) in links {
                let activity = Activity {
                    is_busy: bytes > 0,
                    waits_for_peer,
                    bytes,
                    queued: 2 * bytes,
                    ..Activity::default()
                };
                let tick = TICK;
                meter.add(*now, RouteActivity { activity, tick });
            }
            *now += TICK;
        }
    }

    #[test]
    fn links_that_send_at_once_or_in_turn_show_the_same_route() {
        let (mut meter, mut now) = (SharedMeter::default(), origin());
        let (whole, half) = (sending(1000), sending(500));
        for links in [[half, half], [whole, IDLE], [WAITING, whole]] {
            run(&mut meter, &mut now, &links);
            let (_, reading) = meter.reading().unwrap();
            assert_eq!(reading.rate.round(), 20_000.0);
            assert!(reading.delay.abs_diff(2 * TICK) < TICK / 100);
            let times = RouteTimes {
                busy: Duration::from_secs(1),
                ..RouteTimes::default()
            };
            assert_eq!(meter.take_times(now), Some(times));
        }
    }

    #[test]
    fn time_counts_only_while_a_link_uses_the_route() {
        let (mut meter, mut now) = (SharedMeter::default(), origin());
        assert_eq!(meter.take_times(now), None);
        run(&mut meter, &mut now, &[WAITING, IDLE]);
        run(&mut meter, &mut now, &[IDLE]);
        now += Duration::from_secs(5);
        let times = RouteTimes {
            busy: Duration::ZERO,
            waiting_for_peer: Duration::from_secs(1),
            idle: Duration::from_secs(6),
        };
        assert_eq!(meter.take_times(now), Some(times));
        now += Duration::from_secs(5);
        meter.resume(now);
        assert_eq!(meter.take_times(now), Some(RouteTimes::default()));
    }

    #[test]
    fn an_outage_is_not_the_applications_time() {
        let (mut meter, mut now) = (SharedMeter::default(), origin());
        run(&mut meter, &mut now, &[sending(1000)]);
        for _ in 0..20 {
            meter.add_outage(now);
            now += TICK;
        }
        assert_eq!(meter.take_times(now).unwrap().busy, Duration::from_secs(2));
    }

    #[test]
    fn a_route_that_was_left_while_busy_is_measured_anew() {
        let (mut meter, mut now) = (SharedMeter::default(), origin());
        run(&mut meter, &mut now, &[sending(100)]);
        let left = now;
        now += Duration::from_secs(20);
        assert!(meter.reading().unwrap().0 < left);
        meter.resume(now);
        run(&mut meter, &mut now, &[sending(1000)]);
        assert_eq!(meter.reading().unwrap().1.rate.round(), 20_000.0);
        assert!(meter.take_times(now).unwrap().busy < Duration::from_secs(3));
    }
}
