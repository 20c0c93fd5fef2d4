//! Keeps a process that is leaving until its peers have what it has promised them.
//!
//! The kernel goes on retransmitting after an exit, but only on the path in use, and only until a
//! reset. While the process stays, it can also fail over and replay.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::{Context, LinkHandler, PeerSession, PeerTable};
use crate::runtime::Countdown;

/// The longest wait, counted from when the peer fell silent.
const LINGER: Duration = Duration::from_secs(20);
/// The same after an abort, since the peer's host may well be dead and the job wants to restart.
const LINGER_AFTER_ABORT: Duration = Duration::from_secs(3);

/// What is still owed to one peer.
struct Lingering {
    session: Arc<PeerSession>,
    /// The open links that have not yet been ready. What other threads send later is not waited for.
    links: Vec<Weak<dyn LinkHandler>>,
    limit: Duration,
}

impl PeerTable {
    /// Blocks the caller, at the last `finalize` or at `exit`.
    pub fn linger(&self) {
        let last_abort = *self.context.last_abort.lock();
        let is_aborting = last_abort.is_some_and(|time| time.elapsed() < LINGER);
        let limit = if is_aborting {
            LINGER_AFTER_ABORT
        } else {
            LINGER
        };
        let limit = limit.min(self.context.peer_timeout);
        let began = Instant::now();
        let owed = |session: Arc<PeerSession>| {
            let silent_since = session.silent_since().unwrap_or(began);
            let limit = limit.saturating_sub(began.saturating_duration_since(silent_since));
            let links = session.state.lock().links.values().cloned().collect();
            Lingering {
                session,
                links,
                limit,
            }
        };
        let mut peers: Vec<_> = self.sessions().into_iter().map(owed).collect();
        let mut countdown = Countdown::default();
        loop {
            let waited = countdown.poll(Instant::now());
            peers.retain_mut(|peer| peer.holds_up_exit() && waited < peer.limit);
            if peers.is_empty() {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Lingering {
    /// The links come first, because a migration moves what they hold into the mail.
    fn holds_up_exit(&mut self) -> bool {
        (self.links).retain(|link| link.upgrade().is_some_and(|link| !link.prepare_exit()));
        (!self.links.is_empty() || self.session.has_precious_control_channel())
            && !self.session.is_known_to_have_exited()
    }
}

impl Context {
    /// Shortens the wait at exit, since NCCL is aborting a job that hangs. The library never calls
    /// this: its orderly close also leaves requests waiting if the network is down.
    pub fn note_abort(&self) {
        *self.last_abort.lock() = Some(Instant::now());
    }
}

impl PeerSession {
    /// Makes an exit wait for the mail that has been sent so far.
    pub fn deliver_before_exit(&self) {
        let mut state = self.state.lock();
        state.precious = state.control_channel.posted();
    }

    /// The peer session for the other direction may have seen the peer's exit when this one has not.
    fn is_known_to_have_exited(&self) -> bool {
        let info = self.state.lock().theirs.clone();
        info.is_some_and(|info| self.context.exited.lock().contains(&info.process))
    }

    fn has_precious_control_channel(&self) -> bool {
        let (is_stopped, state) = (self.is_stopped(), self.state.lock());
        // A stopped peer acknowledges nothing, but will read what its kernel has taken.
        let is_queued = || {
            state
                .paths
                .iter()
                .any(|it| it.has_delivered(&state.control_channel))
        };
        state.gone.is_none()
            && state.control_channel.acknowledged() < state.precious
            && !(is_stopped && is_queued())
    }
}
