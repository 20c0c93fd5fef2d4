//! The time limits and wait loops of blocking calls.

use std::thread;
use std::time::{Duration, Instant};

use event_listener::{Event, Listener};

use crate::runtime::Countdown;

/// A cancelled call returns within this time.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
const POLL_PAUSE: Duration = Duration::from_micros(50);

/// A time limit that stands still while this process is stopped, and that another thread may cut
/// short. Several waits of one call can share a limit.
pub struct Timeout<'a> {
    limit: Duration,
    countdown: Countdown,
    is_cancelled: &'a dyn Fn() -> bool,
}

impl<'a> Timeout<'a> {
    pub fn new(limit: Duration) -> Self {
        Self::cancellable(limit, &|| false)
    }

    /// Makes a limit that also expires once `is_cancelled` returns true.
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

    /// Returns how long the caller may sleep before it asks again, or `None` if the time is up.
    pub fn next_sleep(&mut self) -> Option<Duration> {
        let elapsed = self.countdown.poll(Instant::now());
        let left = self.limit.saturating_sub(elapsed);
        let is_up = left.is_zero() || (self.is_cancelled)();
        (!is_up).then(|| left.min(LONGEST_SLEEP).min(self.countdown.poll_interval()))
    }

    /// Blocks until `check` returns a value, or returns `None` when the time is up. The thread spins
    /// for `spin_time`, and afterwards sleeps until `changed` is notified.
    pub fn wait<T>(
        &mut self,
        changed: &Event,
        spin_time: Duration,
        mut check: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let began = Instant::now();
        loop {
            let listener = (began.elapsed() >= spin_time).then(|| changed.listen());
            if let Some(found) = check() {
                return Some(found);
            }
            let sleep = self.next_sleep()?;
            match listener {
                Some(listener) => _ = listener.wait_timeout(sleep),
                None => thread::yield_now(),
            }
        }
    }

    /// Polls a condition for which there is no event. Returns false if the time is up first.
    pub fn poll_until(&mut self, mut holds: impl FnMut() -> bool) -> bool {
        while !holds() {
            if self.next_sleep().is_none() {
                return false;
            }
            thread::sleep(POLL_PAUSE);
        }
        true
    }
}
