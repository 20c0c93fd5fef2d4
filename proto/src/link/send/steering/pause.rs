//! The pause before a link repeats something that gained it nothing.

use std::time::{Duration, Instant};

/// A pause that doubles each time. It ends early if the link has become much slower, since that is
/// news.
pub(super) struct Pause {
    first: Duration,
    repeats: u32,
    /// When the pause ends, and the link's rate at its start.
    running: Option<(Instant, f64)>,
}

const MAX_DOUBLINGS: u32 = 5;

impl Pause {
    pub fn new(first: Duration) -> Self {
        Self {
            first,
            repeats: 0,
            running: None,
        }
    }

    /// `align` gives the first time at which the pause may end, from the one that it is given on.
    pub fn start(&mut self, now: Instant, rate: f64, align: impl FnOnce(Instant) -> Instant) {
        self.running = Some((align(now + self.first * (1 << self.repeats)), rate));
        self.repeats = MAX_DOUBLINGS.min(self.repeats + 1);
    }

    pub fn is_over(&self, now: Instant, rate: f64) -> bool {
        (self.running).is_none_or(|(until, earlier)| now >= until || rate < earlier / 2.0)
    }

    pub fn reset(&mut self) {
        *self = Self::new(self.first);
    }
}
