//! What the background learns about a sending link: from the watchdog's looks, and from the
//! receiver's words.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::path_set::{FIRST_PATH, SendStreams};
use super::{Core, Sending, State};
use crate::error::{Error, Scope};
use crate::link::life::{closed_by_peer, no_path};
use crate::link::pager::Kernel;
use crate::link::shell::Role;
use crate::link::stall::Stall;
use crate::link::telemetry::snapshot::LinkSnapshot;
use crate::link::watchdog::Watched;
use crate::peer::LinkHandler;
use crate::protocol::Striping;
use crate::protocol::message::{LinkMessage, Report};
use crate::protocol::route_table::RouteConstraints;
use crate::runtime::Countdown;
use crate::transport::AckProgress;

/// Path sets that break as soon as they are made are one outage, with lulls shorter than this.
const LULL: Duration = Duration::from_secs(2);

/// The time for which requests have waited on a link with no working path set.
pub struct Outage {
    /// What the link searches for.
    pub constraints: RouteConstraints,
    /// The steering has a reason of its own to leave the path set.
    pub is_leaving: bool,
    countdown: Countdown,
    last_trouble: Instant,
}

impl Outage {
    pub fn new(constraints: RouteConstraints, peer_timeout: Duration) -> Self {
        Self {
            constraints,
            is_leaving: false,
            countdown: Countdown::new(peer_timeout),
            last_trouble: Instant::now(),
        }
    }
}

impl Watched for Core {
    fn inspect(self: Arc<Self>) {
        self.with(|state| {
            state.advance();
            if state.life.failure().is_some() {
                Sending::finish(&self, state);
                return state.attention.rest();
            }
            state.life.warn_of_long_drain(&self.session);
            if state.life.is_good() && !self.examine(state) {
                state.attention.rest();
            }
        });
    }

    fn trim(self: Arc<Self>) -> bool {
        self.with(State::trim).unwrap_or(true)
    }

    fn fail(self: Arc<Self>, error: Error) {
        self.with(|state| state.fail(error));
    }

    fn snapshot(self: Arc<Self>) -> Option<LinkSnapshot> {
        self.with(|state| self.take_snapshot(state))
    }
}

impl Core {
    /// Returns whether anything is under way.
    fn examine(self: &Arc<Self>, state: &mut State) -> bool {
        let (now, settings) = (Instant::now(), &self.services.base.settings);
        let (mut stall, mut is_idle, mut movements) = (None, true, 0);
        let (mut settled, reported) = (state.role.settled_eager, state.role.receivers_stall);
        let epoch = state.epoch;
        state.on_path_set(|path_set, role| {
            let is_on_streams = path_set.streams().is_some();
            path_set.ack_progress(|index, rail, progress| {
                if is_on_streams && index == FIRST_PATH && progress == AckProgress::Idle {
                    settled = role.sender.eager_count();
                }
                role.stalls.observe(index, rail, progress, now);
            })?;
            stall = role
                .stalls
                .longest(reported, settings.probe_timeout() / 2, now);
            (is_idle, movements) = (role.stalls.is_idle(), role.stalls.movements);
            if stall.is_some() && !is_on_streams && role.psn_query.is_none() {
                role.psn_query = Some(now);
                self.send_message(LinkMessage::QueryPsn(epoch));
            }
            self.open_requested_streams(path_set);
            Ok(())
        });
        state.role.settled_eager = settled;
        self.warn_of_overdue_mapping(state);
        let is_news =
            state.broken.is_some() || std::mem::replace(&mut state.role.stall, stall) != stall;
        // A link that waits among the idle for its turn to leave may have got work.
        if is_news || state.role.outage.is_leaving {
            self.changed.notify(usize::MAX);
        }

        let is_pending = std::mem::take(&mut state.role.was_refused)
            || state.role.sender.has_incomplete_sends()
            || state.role.settled_eager < state.role.sender.eager_count();
        self.mind_halt(state, is_pending);
        let progress = state.role.sender.progress() + movements;
        let waiting_since = state.wait.observe(is_pending, progress, &self.session);
        let has_vanished = state.wait.has_peer_vanished(&self.session);
        if self.has_outage_lasted(state, waiting_since.is_some(), now) || has_vanished {
            let history = self.role.peer.explain(&state.role.outage.constraints);
            state.fail(no_path(&self.session, &history));
        }
        is_pending || !is_idle || reported.is_some() && state.broken.is_none()
    }

    fn has_outage_lasted(&self, state: &mut State, is_waiting: bool, now: Instant) -> bool {
        // No path can be mended, or shown to be dead, while the peer's process stands still.
        if !is_waiting || self.session.is_stopped() {
            state.role.outage.countdown.restart();
            return false;
        }
        // A slow path stalls too, but its route answers.
        let has_route = || {
            (self.role.peer).with_route_table(|route_table| {
                route_table.has_working_route(&state.role.outage.constraints)
            })
        };
        let is_troubled = state.path_set.is_none()
            || state.role.outage.is_leaving
            || state.broken.is_some()
            || state.role.stall.is_some() && !has_route();
        let outage = &mut state.role.outage;
        if is_troubled {
            outage.last_trouble = now;
        }
        let is_outage = now <= outage.last_trouble + LULL;
        outage
            .countdown
            .has_expired_while(is_outage, Instant::now())
            && is_troubled
    }
}

impl State {
    /// Whether a send that was reported done may still need another path. One that waits only for
    /// room at the receiver does not, since its route answers.
    fn has_undelivered_sends(&mut self) -> bool {
        let is_delivered = self.role.settled_eager == self.role.sender.eager_count()
            || self.streams().is_some_and(SendStreams::eager_is_answered);
        self.life.is_good() && !is_delivered
    }

    fn trim(&mut self) -> bool {
        // Credit may have come since the host last called.
        self.advance();
        if let Some(streams) = self.streams() {
            streams.trim();
        }
        self.role.sender.trim::<Kernel>()
    }
}

impl LinkHandler for Core {
    fn handle_message(self: Arc<Self>, word: LinkMessage) {
        self.with(|state| match word {
            LinkMessage::Answer(..) | LinkMessage::Resume(..) => state.role.answer = Some(word),
            LinkMessage::Mapped(id, verdict) => {
                self.on_mapped(state, id, verdict.map_err(Into::into))
            }
            LinkMessage::Report(epoch, _) | LinkMessage::Psns(epoch, _) if epoch != state.epoch => {
            }
            LinkMessage::Psns(_, psns) => {
                if state.path_set.is_some() {
                    state.role.sounded = state.role.psn_query.take();
                    for (id, psn) in psns.into_iter().enumerate() {
                        state
                            .role
                            .stalls
                            .sound(FIRST_PATH + id, psn, Instant::now());
                    }
                    state.attention.raise();
                }
            }
            LinkMessage::Report(_, Report::Flowing) => {
                state.role.receivers_stall = None;
                state.attention.alarm();
            }
            LinkMessage::Report(_, Report::Stalled(time)) => {
                let since = Instant::now()
                    .checked_sub(time)
                    .unwrap_or_else(Instant::now);
                let allowance = Duration::ZERO;
                state.role.receivers_stall = Some(Stall { since, allowance });
                state.attention.alarm();
            }
            LinkMessage::Report(_, Report::Broken(cause)) => {
                // Our own adapter may know of an access error behind it.
                state.advance();
                let cause = Error::remote(format!("at the receiver {}", cause.reason()));
                state.on_error(cause.scoped(Scope::Path));
            }
            LinkMessage::Exiting(seen) => state.role.seen_at_exit = Some(seen),
            LinkMessage::ReceiverClosed { error, unfilled } => {
                state.advance();
                state.leave_path_set();
                if state.life.is_good() {
                    // The commit may have carried a last send, which only this answer completes.
                    if let Some(LinkMessage::Resume(_, resume)) = &state.role.answer {
                        let _ = state
                            .role
                            .sender
                            .on_resume(resume, Striping::default(), false);
                    }
                    state.role.sender.on_receiver_closed(&unfilled);
                }
                state.life.end(closed_by_peer(error));
                state.life.expire(Duration::ZERO);
            }
            _ => state.fail(Error::violation("a sender's word")),
        });
        self.changed.notify(usize::MAX);
    }

    fn prepare_exit(&self) -> bool {
        match self.state.try_lock().as_deref_mut() {
            Some(Some(state)) => !state.has_undelivered_sends(),
            Some(None) => true,
            None => false,
        }
    }

    fn on_peer_lost(self: Arc<Self>, cause: Error) {
        self.with(|state| {
            state.life.end(cause);
            state.attention.raise();
        });
        self.changed.notify(usize::MAX);
    }
}
