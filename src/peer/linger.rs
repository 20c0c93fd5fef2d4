//! Delays an exit until the peers have the sends that were reported done, and the last control
//! messages. The limits are those of [`crate::protocol::linger`].

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::{Context, LinkHandler, PeerSession, PeerTable};
use crate::protocol::linger::Linger;

/// The wait for one peer session.
struct ExitWait {
    session: Arc<PeerSession>,
    /// The open links that have not yet been ready. What other threads send later is not waited
    /// for.
    links: Vec<Weak<dyn LinkHandler>>,
    linger: Linger,
}

impl PeerTable {
    /// Blocks the caller, at the last `finalize` or at `exit`.
    pub fn linger(&self) {
        let last_abort = *self.context.last_abort.lock();
        let start = |session: Arc<PeerSession>| {
            let state = session.state.lock();
            ExitWait {
                links: state.links.values().cloned().collect(),
                linger: Linger::new(Instant::now(), last_abort, &state.liveness),
                session: session.clone(),
            }
        };
        let mut waits: Vec<_> = self.sessions().into_iter().map(start).collect();
        loop {
            waits.retain_mut(|it| it.holds_up_exit() && !it.has_expired());
            if waits.is_empty() {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl ExitWait {
    fn has_expired(&mut self) -> bool {
        let acknowledged = self.session.state.lock().control_channel.acknowledged();
        self.linger.has_expired(Instant::now(), acknowledged)
    }

    fn holds_up_exit(&mut self) -> bool {
        // The links come first, because a migration moves what they hold into control messages.
        (self.links).retain(|link| link.upgrade().is_some_and(|link| !link.prepare_exit()));
        let state = self.session.state.lock();
        let channel = &state.control_channel;
        let kernel_has_all = || state.paths.iter().any(|path| path.has_delivered(channel));
        let owes_messages = state.gone.is_none()
            && (state.owed).holds_up_exit(Instant::now(), channel, &state.liveness, kernel_has_all);
        let info = state.theirs.clone();
        drop(state);
        // The session for the other direction may have seen the peer's exit when this one has not.
        (owes_messages || !self.links.is_empty())
            && !info.is_some_and(|info| self.session.context.has_exited(info.process))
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
    /// Makes an exit wait for the control messages that have been sent so far.
    pub fn deliver_before_exit(&self) {
        let state = &mut *self.state.lock();
        state.owed.include_all(&state.control_channel);
    }
}
