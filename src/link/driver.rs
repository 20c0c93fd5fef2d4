//! The driver of a link's state machine, at either end. It feeds the machine events and the time,
//! and carries out its actions.
//!
//! The driver runs under the link's lock, mostly on the events thread, and never blocks. Whatever
//! may block runs as a task or on an offload thread, and comes back as an event.

use std::sync::Arc;
use std::time::Instant;

use futures_lite::future;

use super::shell::{Core, Role, RoleEvent, State};
use super::telemetry::snapshot::LinkSnapshot;
use super::watchdog::Watched;
use crate::error::{Error, Kind, Result};
use crate::peer::{LinkHandler, Warning};
use crate::protocol::ExportId;
use crate::protocol::link::{Action, Event, Machine, PathStatus, PeerStatus};
use crate::protocol::message::{Epoch, LinkMessage};
use crate::protocol::route::Route;
use crate::runtime::{Task, catch_panic};
use crate::sys::staging::Export;
use crate::transport::stream::Pipe;

/// A fence that has not finished.
pub struct Fencing {
    /// The state of the paths just before the fence.
    paths: PathStatus,
    /// Waits for the offload threads.
    _task: Task<()>,
}

impl<R: Role> Core<R> {
    /// Starts a task for this link. A panic in it fails the link.
    pub(super) fn spawn(
        self: &Arc<Self>,
        doing: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> Task<()> {
        let core = self.clone();
        (self.context.base.runtime).spawn_guarded(doing, task, move |error| core.fail(error))
    }

    /// Gives the machine an event, and carries out all that follows from it.
    pub(super) fn handle(self: &Arc<Self>, state: &mut State<R>, event: Event<RoleEvent<R>>) {
        state.machine.handle_event(Instant::now(), event);
        self.drive(state);
    }

    /// Like [`Core::handle`] for an event of this end only, from a task that does not hold the lock.
    pub(super) fn post_event(self: &Arc<Self>, event: RoleEvent<R>) {
        self.with(|state| self.handle(state, Event::Role(event)));
    }

    /// Carries out the machine's actions until none is left.
    pub(super) fn drive(self: &Arc<Self>, state: &mut State<R>) {
        loop {
            R::run_timers(self, state);
            let Some(action) = state.machine.poll_action() else {
                return;
            };
            match action {
                Action::Send(message) => self.send_message(message),
                Action::Heartbeat => self.session.heartbeat(self.session.heartbeat_interval()),
                Action::CommitMemory => {
                    if let Err(error) = self.registrar.commit() {
                        let event = Event::MemoryUnreachable(error);
                        state.machine.handle_event(Instant::now(), event);
                    }
                }
                Action::DiscardPaths => self.discard_paths(state),
                Action::Fence => self.begin_fence(state),
                Action::WarnOfLongDrain => self.warn_of_long_drain(),
                Action::Role(action) => R::act(self, state, action),
            }
        }
    }

    fn begin_fence(self: &Arc<Self>, state: &mut State<R>) {
        // The machine asks for the fence only once, so a panic here must not skip it.
        let last_poll = catch_panic("polling paths before their fence", || {
            R::poll_paths(state);
            R::collect(state);
            R::path_status(state)
        });
        let paths = last_poll.unwrap_or_else(|panic| {
            state.on_error(panic);
            PathStatus::default()
        });
        let fenced = self.fences.begin(state.path_set.take(), &self.context.base);
        let prepared = (state.link().is_open())
            .then(|| R::prepare_next_paths(state))
            .flatten();
        if fenced.is_none() && prepared.is_none() {
            return R::on_fenced(self, state, paths, Ok(()));
        }
        let core = self.clone();
        let _task = self.spawn("migrating a link", async move {
            let (outcome, prepared) = future::zip(optional(fenced), optional(prepared)).await;
            core.with(|state| {
                if let Err(error) = prepared {
                    let event = Event::MemoryUnreachable(error);
                    state.machine.handle_event(Instant::now(), event);
                }
                core.finish_fence(state, outcome);
            });
        });
        state.fencing = Some(Fencing { paths, _task });
    }

    /// Tells the machine that the fence is over, unless another thread has done so.
    pub(super) fn finish_fence(self: &Arc<Self>, state: &mut State<R>, outcome: Result<()>) {
        let Some(fencing) = state.fencing.take() else {
            return;
        };
        if let Err(error) = &outcome {
            log::warn!("{}", self.in_context(error.clone()));
        }
        R::on_fenced(self, state, fencing.paths, outcome);
        self.drive(state);
    }

    pub(super) fn discard_paths(&self, state: &mut State<R>) {
        self.registrar.withdraw();
        state.opening = None;
        state.next = None;
    }

    pub(super) fn peer_status(&self, routes: &[Route]) -> PeerStatus {
        PeerStatus {
            is_stopped: self.session.is_stopped(),
            is_silent: self.session.silent_since().is_some(),
            distance: self.session.distance(routes),
        }
    }

    fn warn_of_long_drain(&self) {
        if self.session.should_warn(Warning::Outage) {
            log::warn!(
                "{} has exited while the path to it is down; requests wait for its last data, \
                 within BRAID_PEER_TIMEOUT",
                self.host
            );
        }
    }

    /// The paths are polled first, since they may know more than the event says: an acknowledgement
    /// that came before an exit, or the access error behind a broken path.
    fn handle_peer_event(self: &Arc<Self>, state: &mut State<R>, event: Event<RoleEvent<R>>) {
        R::poll_paths(state);
        self.handle(state, event);
        if state.link().is_open() {
            state.watchdog.start_ticks();
        } else {
            state.watchdog.inspect_now();
        }
    }
}

async fn optional(step: Option<impl Future<Output = Result<()>>>) -> Result<()> {
    match step {
        Some(step) => step.await,
        None => Ok(()),
    }
}

impl<R: Role> Watched for Core<R> {
    fn inspect(self: Arc<Self>) {
        self.with(|state| {
            R::poll_paths(state);
            let paths = R::path_status(state);
            if state.link().is_open() {
                self.session.note_work();
            }
            // The actions come last, since they may ask for another inspection.
            if !R::tick(&self, state, &paths) {
                state.watchdog.stop_ticks();
            }
            let link = state.link();
            let is_down = link.is_open()
                && link.epoch() > 0
                && link.waiting_since().is_some()
                && state.stats.is_silent(R::blocked_reason(state));
            state.stats.follow_outage(is_down);
            self.drive(state);
        });
    }

    fn trim(self: Arc<Self>) -> bool {
        let trim = |state: &mut State<R>| {
            let is_done = R::trim(state);
            self.drive(state);
            is_done
        };
        self.with(trim).unwrap_or(true)
    }

    fn fail(self: Arc<Self>, error: Error) {
        self.with(|state| state.fail(error));
        self.changed.notify(usize::MAX);
    }

    fn snapshot(self: Arc<Self>) -> Option<LinkSnapshot> {
        self.with(|state| {
            R::collect(state);
            R::snapshot(&self, state)
        })
    }
}

impl<R: Role> LinkHandler for Core<R> {
    fn handle_message(self: Arc<Self>, message: LinkMessage) {
        self.with(|state| {
            if let Some(message) = R::handle_driver_message(&self, state, message) {
                self.handle_peer_event(state, Event::Message(message));
            }
        });
    }

    fn join(self: Arc<Self>, epoch: Epoch, path: Option<u8>, pipe: Pipe) {
        self.with(|state| R::join(&self, state, epoch, path, pipe));
    }

    fn offer(self: Arc<Self>, id: ExportId, export: Export) {
        self.with(|state| R::offer(&self, state, id, export));
    }

    fn prepare_exit(self: Arc<Self>) -> bool {
        let Some(mut state) = self.state.try_lock() else {
            return false;
        };
        state.as_mut().is_none_or(|state| {
            R::flush_replies(state);
            let paths = R::path_status(state);
            let is_ready = state.machine.prepare_exit(&paths);
            self.drive(state);
            is_ready
        })
    }

    fn on_peer_lost(self: Arc<Self>, cause: Error) {
        // The panic may have struck in this link's driver, which then cannot drain.
        if cause.kind() == Kind::Panic {
            return self.fail(cause);
        }
        self.with(|state| self.handle_peer_event(state, Event::PeerLost(cause)));
    }
}
