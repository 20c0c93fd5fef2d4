//! The window that all streams of a link share, where their own windows would do harm.

use super::assessment::Assessment;
use crate::link::SendMachine;
use crate::route::is_spread;

/// A window holds this many seconds of traffic, beyond two round trips. For a spread link that is its
/// NIC's traffic, so that the links on a spine have equal windows, and otherwise the link's own.
const QUEUE_TIME: f64 = 0.01;
const MIN_SPREAD_WINDOW: u64 = 512 << 10;
const MIN_UNEQUAL_WINDOW: u64 = 256 << 10;

/// The sizes that the link's last measurements call for, in bytes.
#[derive(Default)]
pub(super) struct LinkWindows {
    /// Each with a congestion window of its own, the streams of a spread link would overflow the
    /// queues and starve the links that have one flow.
    spread: Option<u64>,
    /// Chunks that are all booked at once follow the estimates of the rails' speeds, and the slower
    /// rail multiplies any error in those. With a window, each chunk goes to the rail that has drained.
    unequal: Option<u64>,
}

impl LinkWindows {
    /// `rate` is the link's own.
    pub fn resize(&mut self, findings: &[Assessment], rate: f64) {
        let in_flight = |it: &Assessment| it.expected.rate * (QUEUE_TIME + 2.0 * it.round_trip);
        let bytes: f64 = findings.iter().map(in_flight).sum();
        self.spread = Some(MIN_SPREAD_WINDOW.max(bytes as u64));
        if findings.iter().any(|it| it.is_wire_bound) {
            let round_trip = findings.iter().map(|it| it.round_trip).fold(0.0, f64::max);
            let bytes = rate * (QUEUE_TIME + 2.0 * round_trip);
            self.unequal = Some(MIN_UNEQUAL_WINDOW.max(bytes as u64));
        }
    }
}

impl SendMachine {
    pub(super) fn apply_link_window(&mut self) {
        let windows = &self.steering.link_windows;
        let window = match is_spread(&self.link.routes) {
            true => windows.spread,
            false => windows.unequal.filter(|_| self.sender.has_unequal_rails()),
        };
        (self.sender).set_link_window(window.filter(|_| self.link.is_on_streams()));
    }
}
