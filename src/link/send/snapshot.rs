//! What a sending link counts, and what it tells of its waits.

use std::sync::Arc;
use std::time::Duration;

use super::path_set::PathSet;
use super::{Core, State};
use crate::link::snapshot::LinkSnapshot;
use crate::protocol::message::{BlockedReason, LinkMessage};

/// The receiver hears of a holdup that has lasted so long, which a failover's does not.
const TELLING_TIME: Duration = Duration::from_secs(1);

impl Core {
    pub(super) fn take_snapshot(self: &Arc<Self>, state: &mut State) -> LinkSnapshot {
        state.collect();
        // The host may have stopped asking, and then nobody looks for the grant.
        if state.awaits_grant() && state.life.is_good() {
            state.on_path_set(PathSet::hear_grants);
            if !state.awaits_grant() && !state.was_refused {
                state.refused_tag = None;
                state
                    .halt
                    .since
                    .take_if(|_| !state.sender.has_incomplete_sends());
            }
            state.attention.raise();
        }
        let (peer, constraints) = (self.peer.clone(), state.outage.constraints);
        let explain = move || peer.explain(&constraints);
        let (since, blocked_reason) = (state.halt.since, state.blocked_reason());
        let has_requests = state.sender.has_incomplete_sends() || state.refused_tag.is_some();
        LinkSnapshot::new(
            &state.meter,
            &state.life,
            has_requests,
            since,
            blocked_reason,
            explain,
        )
    }

    /// The receiver cannot otherwise tell a message that is held up from one that was never sent.
    pub(super) fn mind_halt(&self, state: &mut State, is_pending: bool) {
        let is_pending = is_pending || state.awaits_grant();
        let blocked_reason = state.blocked_reason();
        // Eager sends are taken even then.
        let progress = match blocked_reason {
            Some(BlockedReason::PathDown) => state.halt.progress,
            _ => state.sender.progress(),
        };
        let since = state.halt.observe(is_pending, progress);
        let is_long = since.is_some_and(|since| since.elapsed() >= TELLING_TIME);
        let blocked_reason = blocked_reason.filter(|_| is_long);
        if std::mem::replace(&mut state.told_blocked_reason, blocked_reason) != blocked_reason {
            self.send_message(LinkMessage::BlockedReason(blocked_reason));
        }
    }
}

impl State {
    pub(super) fn collect(&mut self) {
        let retransmitted = self.path_set.as_ref().map(PathSet::retransmitted);
        let carried = self.sender.take_traffic();
        (self.meter).collect(carried, retransmitted.unwrap_or_default());
    }

    /// Ends the paths, and keeps what they have counted.
    pub(super) fn leave_path_set(&mut self) -> Option<PathSet> {
        self.collect();
        self.path_set.take()
    }

    fn awaits_grant(&self) -> bool {
        (self.refused_tag).is_some_and(|tag| !self.sender.has_grant(tag))
    }

    fn blocked_reason(&self) -> Option<BlockedReason> {
        let (stall, broken) = (&self.trouble.stall, &self.trouble.broken);
        let is_silent = stall.is_some_and(|stall| stall.since.elapsed() >= stall.allowance);
        if is_silent || broken.is_some() || self.path_set.is_none() || self.outage.is_leaving {
            return Some(BlockedReason::PathDown);
        }
        let is_held_back = self.refused_tag.is_some() && !self.awaits_grant();
        (is_held_back || self.sender.has_granted_sends()).then_some(BlockedReason::InTransit)
    }
}
