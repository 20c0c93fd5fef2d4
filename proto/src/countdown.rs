//! A time limit that does not run while this process is stopped.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

/// The longest gap between two polls that counts in full. It grows with the limit, so that a long
/// wait needs few polls.
const LONGEST_STEP: RangeInclusive<Duration> = Duration::from_millis(200)..=Duration::from_secs(2);

/// Adds up the gaps between polls, and takes a long gap to mean that the process was stopped. No
/// clock of the kernel stands still under SIGSTOP or a cgroup freezer, so a plain deadline would
/// expire meanwhile.
#[derive(Clone, Debug, Default)]
pub struct Countdown {
    limit: Duration,
    elapsed: Duration,
    /// `None` until the first poll, which starts the count.
    last_poll: Option<Instant>,
}

impl Countdown {
    /// The count starts at the first poll.
    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            ..Self::default()
        }
    }

    /// Counts from zero again, starting at the next poll.
    pub fn restart(&mut self) {
        *self = Self::new(self.limit);
    }

    /// How often the countdown has to be polled to keep up with the wall clock.
    pub fn poll_interval(&self) -> Duration {
        self.longest_step() / 2
    }

    /// Returns the time that has been counted so far.
    pub fn poll(&mut self, now: Instant) -> Duration {
        if let Some(last) = self.last_poll.replace(now) {
            self.elapsed += self.longest_step().min(now - last);
        }
        self.elapsed
    }

    /// Polls, and returns whether the limit has been reached.
    pub fn has_expired(&mut self, now: Instant) -> bool {
        self.poll(now) >= self.limit
    }

    /// Like [`Countdown::has_expired`], for a limit on how long a condition holds without a break.
    pub fn has_expired_while(&mut self, condition: bool, now: Instant) -> bool {
        if !condition {
            self.restart();
        }
        condition && self.has_expired(now)
    }

    fn longest_step(&self) -> Duration {
        (self.limit / 32).clamp(*LONGEST_STEP.start(), *LONGEST_STEP.end())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_of_an_hour_counts_as_one_step() {
        let (mut countdown, start) = (
            Countdown::new(Duration::from_secs(1)),
            crate::tests::origin(),
        );
        let (resumed, poll) = (start + Duration::from_secs(3600), countdown.poll_interval());
        assert_eq!(countdown.poll(start), Duration::ZERO);
        assert_eq!(countdown.poll(resumed).as_millis(), 200);
        assert_eq!(countdown.poll(resumed + poll).as_millis(), 300);
    }
}
