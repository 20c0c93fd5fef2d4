//! A time limit that does not run while this process is stopped.

use std::time::{Duration, Instant};

/// A longer gap between two polls means that the process was stopped or starved.
const LONGEST_STEP: Duration = Duration::from_millis(200);

/// Counts the time between polls, and at most [`LONGEST_STEP`] of each gap. No clock of the kernel
/// stands still under SIGSTOP or a cgroup freezer, so a plain deadline would expire meanwhile.
#[derive(Clone, Debug)]
pub struct Countdown {
    limit: Duration,
    elapsed: Duration,
    /// `None` until the first poll, which starts the count.
    last_poll: Option<Instant>,
}

impl Countdown {
    /// How often a task that only waits for the limit has to poll.
    pub const POLL_INTERVAL: Duration = Duration::from_millis(100);

    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            elapsed: Duration::ZERO,
            last_poll: None,
        }
    }

    pub fn restart(&mut self) {
        *self = Self::new(self.limit);
    }

    pub fn has_expired(&mut self) -> bool {
        self.poll_at(Instant::now())
    }

    /// Like [`Countdown::has_expired`], for a limit on how long a condition holds without a break.
    pub fn has_expired_while(&mut self, condition: bool) -> bool {
        if !condition {
            self.restart();
        }
        condition && self.has_expired()
    }

    fn poll_at(&mut self, now: Instant) -> bool {
        if let Some(last) = self.last_poll.replace(now) {
            self.elapsed += LONGEST_STEP.min(now - last);
        }
        self.elapsed >= self.limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_of_an_hour_counts_as_one_step() {
        let (mut countdown, start) = (Countdown::new(3 * LONGEST_STEP), Instant::now());
        let resumed = start + Duration::from_secs(3600);
        assert!(!countdown.poll_at(start));
        assert!(!countdown.poll_at(resumed));
        assert!(!countdown.poll_at(resumed + LONGEST_STEP));
        assert!(countdown.poll_at(resumed + 2 * LONGEST_STEP));
    }
}
