//! What a receiving link counts, and what it tells of its waits.

use std::time::Instant;

use super::{Core, Receiving, State};
use crate::link::shell::Role;
use crate::link::telemetry::snapshot::LinkSnapshot;
use crate::protocol::message::{BlockedReason, MigrationInfo, Reason, Report};
use crate::protocol::route::Route;

impl Core {
    pub(super) fn take_snapshot(&self, state: &mut State) -> LinkSnapshot {
        Receiving::collect(state);
        let is_posted = state.role.receiver.has_unfilled() || state.role.is_awaited;
        let blocked_reason = match state.role.reported {
            Report::Stalled(_) | Report::Broken(_) => Some(BlockedReason::PathDown),
            Report::Flowing if is_posted => state.role.blocked_reason,
            // Only a flush can be waiting.
            Report::Flowing => Some(BlockedReason::InTransit),
        };
        let (session, routes) = (self.session.clone(), state.stats.routes.clone());
        let explain = move || match session.silent_since() {
            Some(_) => session.explain_silence(),
            None => session.describe(&routes),
        };
        LinkSnapshot::new(
            &state.stats,
            &state.life,
            is_posted,
            state.halt.since,
            blocked_reason,
            explain,
        )
    }
}

impl State {
    /// The link has just moved to a path set on those routes.
    pub(super) fn note_migration(&mut self, routes: Vec<Route>, how: MigrationInfo) {
        let stats = &mut self.stats;
        let left = (!stats.routes.is_empty()).then(|| stats.describe());
        stats.switch(routes, how);
        let Some(left) = left else {
            return stats.note_set_up();
        };
        let since = self.halt.since.filter(|_| how.reason == Reason::Failover);
        let detail = format!("the sender left {left}; now over {}", stats.describe());
        stats.note(how.reason, since.unwrap_or_else(Instant::now), detail);
    }
}
