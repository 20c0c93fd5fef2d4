//! What a receiving link counts, and what it tells of its waits.

use std::time::Instant;

use super::{Core, State};
use crate::link::snapshot::LinkSnapshot;
use crate::protocol::message::{BlockedReason, Reason, Report};

impl Core {
    pub(super) fn take_snapshot(&self, state: &mut State) -> LinkSnapshot {
        state.collect();
        let is_posted = state.receiver.has_unfilled() || state.is_awaited;
        let blocked_reason = match state.reported {
            Report::Stalled(_) | Report::Broken(_) => Some(BlockedReason::PathDown),
            Report::Flowing if is_posted => state.blocked_reason,
            // Only a flush can be waiting.
            Report::Flowing => Some(BlockedReason::InTransit),
        };
        let (session, routes) = (self.session.clone(), state.path_set.routes.clone());
        let explain = move || match session.silent_since() {
            Some(_) => session.explain_silence(),
            None => session.describe(&routes),
        };
        LinkSnapshot::new(
            &state.meter,
            &state.life,
            is_posted,
            state.halt.since,
            blocked_reason,
            explain,
        )
    }
}

impl State {
    pub(super) fn collect(&mut self) {
        let carried = self
            .receiver
            .take_traffic(|path| self.path_set.rail_of(path));
        self.meter.collect(carried, Default::default());
    }

    /// The link has just taken up its path set.
    pub(super) fn note_move(&mut self) {
        let (meter, how) = (&mut self.meter, self.path_set.how);
        let left = (!meter.routes.is_empty()).then(|| meter.describe());
        meter.switch(self.path_set.routes.clone(), how);
        let Some(left) = left else {
            return meter.note_set_up();
        };
        let since = self.halt.since.filter(|_| how.reason == Reason::Failover);
        let detail = format!("the sender left {left}; now over {}", meter.describe());
        meter.note(how.reason, since.unwrap_or_else(Instant::now), detail);
    }
}
