//! The watchdog's look at a receiving link. The sender chooses paths, so trouble is reported to it.

use std::sync::Arc;
use std::time::Instant;

use super::{Core, Receiving, State};
use crate::error::{Error, Scope};
use crate::link::life::no_path;
use crate::link::pager::Kernel;
use crate::link::shell::Role;
use crate::link::telemetry::snapshot::LinkSnapshot;
use crate::link::watchdog::Watched;
use crate::protocol::message::{LinkMessage, Report};

impl Watched for Core {
    fn inspect(self: Arc<Self>) {
        self.with(|state| {
            state.advance();
            if state.life.failure().is_some() {
                Receiving::finish(&self, state);
                return state.attention.rest();
            }
            if state.role.receiver.has_unfilled() {
                state.life.warn_of_long_drain(&self.session);
            }
            if state.life.is_good() && !self.examine(state) {
                state.attention.rest();
            }
        });
    }

    fn trim(self: Arc<Self>) -> bool {
        self.with(State::trim).unwrap_or(true)
    }

    fn fail(self: Arc<Self>, error: crate::error::Error) {
        self.with(|state| state.fail(error));
    }

    fn snapshot(self: Arc<Self>) -> Option<LinkSnapshot> {
        self.with(|state| self.take_snapshot(state))
    }
}

impl State {
    fn trim(&mut self) -> bool {
        self.role.receiver.trim::<Kernel>();
        self.reply();
        let Some(streams) = self.streams() else {
            return true;
        };
        streams.trim();
        // The last replies lie in shared memory until the sender has read them.
        streams.is_tcp
    }
}

impl Core {
    /// Returns whether anything is under way.
    fn examine(&self, state: &mut State) -> bool {
        let (now, timeout) = (Instant::now(), self.services.base.settings.probe_timeout());
        if let Some(path_set) = state.path_set.as_mut().filter(|_| state.broken.is_none()) {
            match path_set.ack_progress(state.role.receiver.has_unfilled()) {
                Ok(ack_progress) => state.role.stalls.observe(0, 0, ack_progress, now),
                Err(error) => state.on_error(error),
            }
        }
        let mut is_unsettled = state.broken.is_none() && !state.role.stalls.is_idle();
        let report = match (
            &state.broken,
            state.role.stalls.longest(None, timeout / 2, now),
        ) {
            // An adapter that is being removed loses its memory first. Its peer info will tell.
            (Some((since, cause)), _) if cause.scope() == Scope::PathIfGone => {
                is_unsettled = !self.session.has_lost(&state.stats.routes);
                if is_unsettled && now >= *since + timeout {
                    state.fail(cause.clone());
                }
                state.role.reported.clone()
            }
            (Some((_, cause)), _) => Report::Broken(cause.into()),
            (None, Some(stall)) => Report::Stalled(now - stall.since),
            (None, None) => Report::Flowing,
        };
        if std::mem::discriminant(&report) != std::mem::discriminant(&state.role.reported) {
            self.send_message(LinkMessage::Report(state.epoch, report.clone()));
            state.role.reported = report;
        }

        let flush_waits = std::mem::take(&mut state.role.flush_waits);
        let is_pending = flush_waits || state.role.is_awaited || state.role.receiver.has_unfilled();
        state
            .halt
            .observe(is_pending, state.role.receiver.arrivals());
        let progress = state.role.receiver.arrivals() + state.role.stalls.movements;
        let waiting_since = state.wait.observe(is_pending, progress, &self.session);
        if state.wait.has_peer_vanished(&self.session) {
            state.fail(no_path(&self.session, &self.session.explain_silence()));
        }
        // The sender may have nothing to send, and then sets no limit of its own.
        let is_outage = flush_waits && state.broken.is_some() && !self.session.is_stopped();
        let has_lasted = state.role.flush_outage.has_expired_while(is_outage, now);
        match (waiting_since.filter(|_| flush_waits), &state.broken) {
            (Some(since), None) if now >= since + 2 * timeout => {
                state.on_error(Error::path("a flush went unanswered"));
            }
            (_, Some((_, cause))) if has_lasted => {
                let routes = self.session.describe(&state.stats.routes);
                state.fail(no_path(&self.session, &format!("{routes}: {cause}")));
            }
            _ => {}
        }
        is_pending || is_unsettled
    }
}
