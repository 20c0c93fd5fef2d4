//! How long a blocking call may wait.

use std::time::{Duration, Instant};

use crate::runtime::Countdown;

/// A cancelled call returns within this time.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// A time limit that stands still while this process is stopped, and that another thread may cut
/// short. Several waits of one call can share it.
pub struct Timeout<'a> {
    limit: Duration,
    countdown: Countdown,
    is_cancelled: &'a dyn Fn() -> bool,
}

impl<'a> Timeout<'a> {
    pub fn new(limit: Duration) -> Self {
        Self::cancellable(limit, &|| false)
    }

    /// The time is also up once `is_cancelled` holds.
    pub fn cancellable(limit: Duration, is_cancelled: &'a dyn Fn() -> bool) -> Self {
        Self {
            limit,
            countdown: Countdown::new(limit),
            is_cancelled,
        }
    }

    pub fn limit(&self) -> Duration {
        self.limit
    }

    /// How long the caller may sleep before it asks again, or `None` if the time is up.
    pub fn next_sleep(&mut self) -> Option<Duration> {
        let left = self
            .limit
            .saturating_sub(self.countdown.poll(Instant::now()));
        let is_up = left.is_zero() || (self.is_cancelled)();
        (!is_up).then(|| left.min(LONGEST_SLEEP).min(self.countdown.poll_interval()))
    }
}
