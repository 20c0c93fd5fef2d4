//! What a receiving link counts, and what it tells of its waits.

use std::time::Instant;

use super::{Core, State};
use crate::link::glance::Glance;
use crate::protocol::message::{Holdup, Reason, Report};

impl Core {
    pub(super) fn take_glance(&self, state: &mut State) -> Glance {
        state.collect();
        let is_posted = state.receiver.has_unfilled() || state.is_awaited;
        let holdup = match state.reported {
            Report::Stalled(_) | Report::Broken(_) => Some(Holdup::PathDown),
            Report::Flowing if is_posted => state.holdup,
            // Only a flush can be waiting.
            Report::Flowing => Some(Holdup::InTransit),
        };
        let (relation, routes) = (self.relation.clone(), state.weave.routes.clone());
        let explain = move || match relation.silent_since() {
            Some(_) => relation.explain_silence(),
            None => relation.describe(&routes),
        };
        Glance::new(
            &state.meter,
            &state.life,
            is_posted,
            state.halt.since,
            holdup,
            explain,
        )
    }
}

impl State {
    pub(super) fn collect(&mut self) {
        let carried = self.receiver.take_carried(|path| self.weave.lane_of(path));
        self.meter.collect(carried, Default::default());
    }

    /// The link has just taken up its weave.
    pub(super) fn note_move(&mut self) {
        let (meter, how) = (&mut self.meter, self.weave.how);
        let left = (!meter.routes.is_empty()).then(|| meter.describe());
        meter.switch(self.weave.routes.clone(), how);
        let Some(left) = left else {
            return meter.note_set_up();
        };
        let since = self.halt.since.filter(|_| how.reason == Reason::Failover);
        let detail = format!("the sender left {left}; now over {}", meter.describe());
        meter.note(how.reason, since.unwrap_or_else(Instant::now), detail);
    }
}
