//! What a sending link counts, and what it tells of its waits.

use std::sync::Arc;
use std::time::Duration;

use super::{Core, Sending, State};
use crate::link::shell::Role;
use crate::link::telemetry::snapshot::LinkSnapshot;
use crate::protocol::message::{BlockedReason, LinkMessage};

/// The receiver hears of a holdup that has lasted so long, which a failover's does not.
const TELLING_TIME: Duration = Duration::from_secs(1);

impl Core {
    pub(super) fn take_snapshot(self: &Arc<Self>, state: &mut State) -> LinkSnapshot {
        Sending::collect(state);
        // The host may have stopped asking, and then nobody looks for the grant.
        if state.awaits_grant() && state.life.is_good() {
            state.on_path_set(|path_set, role| path_set.poll_grants(&mut role.sender));
            if !state.awaits_grant() && !state.role.was_refused {
                state.role.refused_tag = None;
                state
                    .halt
                    .since
                    .take_if(|_| !state.role.sender.has_incomplete_sends());
            }
            state.attention.raise();
        }
        let (peer, constraints) = (self.role.peer.clone(), state.role.outage.constraints);
        let explain = move || peer.explain(&constraints);
        let (since, blocked_reason) = (state.halt.since, state.blocked_reason());
        let has_requests =
            state.role.sender.has_incomplete_sends() || state.role.refused_tag.is_some();
        LinkSnapshot::new(
            &state.stats,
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
            _ => state.role.sender.progress(),
        };
        let since = state.halt.observe(is_pending, progress);
        let is_long = since.is_some_and(|since| since.elapsed() >= TELLING_TIME);
        let blocked_reason = blocked_reason.filter(|_| is_long);
        if std::mem::replace(&mut state.role.told_blocked_reason, blocked_reason) != blocked_reason
        {
            self.send_message(LinkMessage::BlockedReason(blocked_reason));
        }
    }
}

impl State {
    fn awaits_grant(&self) -> bool {
        (self.role.refused_tag).is_some_and(|tag| !self.role.sender.has_grant(tag))
    }

    fn blocked_reason(&self) -> Option<BlockedReason> {
        let (stall, broken) = (&self.role.stall, &self.broken);
        let is_silent = stall.is_some_and(|stall| stall.since.elapsed() >= stall.allowance);
        if is_silent || broken.is_some() || self.path_set.is_none() || self.role.outage.is_leaving {
            return Some(BlockedReason::PathDown);
        }
        let is_held_back = self.role.refused_tag.is_some() && !self.awaits_grant();
        (is_held_back || self.role.sender.has_granted_sends()).then_some(BlockedReason::InTransit)
    }
}
