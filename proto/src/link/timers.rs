//! How long requests have waited, and whether the peer has vanished meanwhile.

use std::time::{Duration, Instant};

use super::{Action, Link, PeerStatus};
use crate::Countdown;

/// Requests that have not moved for this long belong to a job that hangs.
const HANG_TIME: Duration = Duration::from_secs(1);

/// Measures how long a counter has stood still while work was pending.
#[derive(Default)]
pub(super) struct ProgressTimer {
    progress: u64,
    since: Option<Instant>,
}

impl ProgressTimer {
    /// Returns since when the work has waited, if it does.
    pub fn observe(&mut self, now: Instant, is_pending: bool, progress: u64) -> Option<Instant> {
        let has_moved = std::mem::replace(&mut self.progress, progress) != progress;
        self.since = (is_pending && !has_moved).then(|| self.since.unwrap_or(now));
        self.since
    }

    pub fn stop(&mut self) {
        self.since = None;
    }

    pub fn progress(&self) -> u64 {
        self.progress
    }

    pub fn since(&self) -> Option<Instant> {
        self.since
    }
}

impl<A> Link<A> {
    pub(super) fn has_waited_long(&self, now: Instant) -> bool {
        let is_long = |since| now >= since + HANG_TIME;
        self.requests.since.is_some_and(is_long) && !self.has_peer_left()
    }

    /// Whether requests have waited for the peer timeout with no sign of the peer. The peer is asked
    /// for such signs, because it may have vanished with nothing of ours unacknowledged.
    pub(super) fn has_peer_vanished(
        &mut self,
        now: Instant,
        is_pending: bool,
        messages: u64,
        peer: PeerStatus,
    ) -> bool {
        let progress = messages + self.stalls.movements();
        let since = self.traffic.observe(now, is_pending, progress);
        if since.is_some_and(|since| now >= since + self.config.heartbeat_interval()) {
            self.actions.push_back(Action::Heartbeat);
        }
        let is_silent = since.is_some() && peer.is_silent;
        self.silence.has_expired_while(is_silent, now)
    }

    /// Polls a limit on a wait for the peer. The limit starts anew whenever the peer is found stopped.
    pub(super) fn has_timed_out(
        &mut self,
        now: Instant,
        limit: &mut Countdown,
        peer: PeerStatus,
    ) -> bool {
        if limit.poll(now) < self.config.heartbeat_interval() {
            return limit.has_expired(now);
        }
        self.actions.push_back(Action::Heartbeat);
        limit.has_expired_while(!peer.is_stopped, now)
    }
}
