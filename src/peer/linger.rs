//! Keeps a process that is leaving until its peers have what it has promised them.
//!
//! The kernel goes on retransmitting after an exit, but only on the path in use, and only until a
//! reset. While the process stays, it can also fail over and replay.

use std::sync::Weak;
use std::time::{Duration, Instant};

use super::{Base, Relation, Switchboard};
use crate::runtime::Countdown;

/// The longest wait, counted from when the peer fell silent.
const LINGER: Duration = Duration::from_secs(20);
/// The same after an abort, since the peer's host may well be dead and the job wants to restart.
const LINGER_AFTER_ABORT: Duration = Duration::from_secs(3);

impl Switchboard {
    /// Blocks the caller, at the last `finalize` or at `exit`.
    pub fn linger(&self) {
        let last_abort = *self.base.last_abort.lock();
        let is_aborting = last_abort.is_some_and(|time| time.elapsed() < LINGER);
        let limit = if is_aborting {
            LINGER_AFTER_ABORT
        } else {
            LINGER
        };
        let limit = limit.min(self.base.peer_timeout);
        let (began, mut waited) = (Instant::now(), Countdown::default());
        for relation in self.relations() {
            let silent_since = relation.silent_since().unwrap_or(began);
            let limit = limit.saturating_sub(began.saturating_duration_since(silent_since));
            while relation.holds_up_exit() && waited.poll() < limit {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

impl Base {
    /// A link is being closed with requests in flight.
    pub fn note_abort(&self) {
        *self.last_abort.lock() = Some(Instant::now());
    }
}

impl Relation {
    /// Makes an exit wait for the mail that has been sent so far.
    pub fn make_mail_precious(&self) {
        let mut state = self.state.lock();
        state.precious = state.mail.posted();
    }

    /// The links come first, because a handover moves what they hold into the mail.
    fn holds_up_exit(&self) -> bool {
        let links: Vec<_> = self.state.lock().links.values().cloned().collect();
        let mut are_ready = true;
        for link in links.iter().filter_map(Weak::upgrade) {
            are_ready &= link.prepare_exit();
        }
        !are_ready || self.has_precious_mail()
    }

    fn has_precious_mail(&self) -> bool {
        let (is_stopped, state) = (self.is_stopped(), self.state.lock());
        // A stopped peer acknowledges nothing, but will read what its kernel has taken.
        let is_queued = || state.lines.iter().any(|it| it.has_delivered(&state.mail));
        state.gone.is_none()
            && state.mail.acknowledged() < state.precious
            && !(is_stopped && is_queued())
    }
}
