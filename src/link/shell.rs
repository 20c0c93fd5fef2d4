//! What the two ends of a link have in common: the handle, the lock, and the state behind it.

use std::sync::{Arc, Weak};
use std::time::Instant;

use futures_lite::future::Boxed;
use parking_lot::FairMutex;

use super::LinkContext;
use super::driver::Fencing;
use super::path_set::{NextPathSet, PathSet, PendingFences};
use super::telemetry::snapshot::LinkSnapshot;
use super::telemetry::stats::LinkStats;
use super::watchdog::WatchdogHandle;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::{Access, Registrar};
use crate::peer::{LinkRegistration, PeerSession};
use crate::protocol::ExportId;
use crate::protocol::handshake::Side;
use crate::protocol::link::{self, Event, Machine, NegotiatedParams, PathStatus};
use crate::protocol::message::{BlockedReason, Epoch, LinkId, LinkMessage, Message};
use crate::runtime::Task;
use crate::sys::staging::Export;
use crate::telemetry::trace::Step;
use crate::transport::Fence;
use crate::transport::stream::Pipe;

pub type RoleEvent<R> = <<R as Role>::Machine as Machine>::Event;
type RoleAction<R> = <<R as Role>::Machine as Machine>::Action;

/// One end of a link. The implementing type is the state that only that end has, and the functions
/// are that end's part of the driver.
pub trait Role: Send + Sized + 'static {
    const SIDE: Side;
    type Machine: Machine + Send;
    /// What only this end has outside the lock.
    type Shared: Send + Sync;
    /// The paths on verbs.
    type Rails: Fence + Send;
    /// The paths on TCP or shared memory.
    type Streams: Fence + Send;

    /// Polls the paths, and gives them whatever is due.
    fn poll_paths(state: &mut State<Self>);

    fn path_status(state: &mut State<Self>) -> PathStatus;

    /// Gives the machine the watchdog's tick. Returns whether it needs more.
    fn tick(core: &Arc<Core<Self>>, state: &mut State<Self>, paths: &PathStatus) -> bool;

    /// Gives the machine its timeout, if that has come.
    fn run_timers(_core: &Arc<Core<Self>>, _state: &mut State<Self>) {}

    fn act(core: &Arc<Core<Self>>, state: &mut State<Self>, action: RoleAction<Self>);

    /// Starts what the next paths need before they are used, and can have only once the link has
    /// committed to them. It runs beside the fence.
    fn prepare_next_paths(_state: &State<Self>) -> Option<Boxed<Result<()>>> {
        None
    }

    /// Gives the machine the outcome of a fence.
    fn on_fenced(
        core: &Arc<Core<Self>>,
        state: &mut State<Self>,
        paths: PathStatus,
        outcome: Result<()>,
    );

    /// Handles a control message that is not for the machine, or gives it back.
    fn handle_driver_message(
        core: &Arc<Core<Self>>,
        state: &mut State<Self>,
        message: LinkMessage,
    ) -> Option<LinkMessage>;

    /// Takes a stream that the peer has opened for the paths of that epoch.
    fn join(_: &Arc<Core<Self>>, _: &mut State<Self>, _: Epoch, _path: Option<u8>, _: Pipe) {}

    /// Takes the peer's offer of GPU memory.
    fn offer(_: &Arc<Core<Self>>, _: &mut State<Self>, _: ExportId, _: Export) {}

    /// Sends what batching holds back, since the process is about to exit.
    fn flush_replies(_state: &mut State<Self>) {}

    /// Gives back the pages of empty buffers. Returns false if a later call might give back more.
    fn trim(state: &mut State<Self>) -> bool;

    /// Moves the protocol's counts into the link's statistics.
    fn collect(state: &mut State<Self>);

    /// The bytes that have gone from GPU to GPU.
    fn bytes_mapped(state: &State<Self>) -> u64;

    /// What holds up a message that both ends have posted.
    fn blocked_reason(state: &State<Self>) -> Option<BlockedReason>;

    fn snapshot(core: &Arc<Core<Self>>, state: &mut State<Self>) -> LinkSnapshot;
}

/// The host's handle. Dropping it closes the link, with all its requests, and waits for no peer.
pub struct Link<R: Role> {
    pub(super) core: Arc<Core<R>>,
    _registration: LinkRegistration,
    /// The link's background task, which ends with the handle.
    pub(super) task: Option<Task<()>>,
    /// Whether `connect` or `accept` has returned the link. Until then it has no buffers to fence,
    /// and the events thread, which must not block, may drop it.
    is_handed_over: bool,
}

/// What the data calls and the background share.
pub struct Core<R: Role> {
    /// Empty once the link is closed.
    pub state: FairMutex<Option<State<R>>>,
    /// Notified when the state changes in a way that a background task may wait for.
    pub changed: event_listener::Event,
    pub fences: PendingFences,
    pub context: Arc<LinkContext>,
    pub session: Arc<PeerSession>,
    pub id: LinkId,
    /// The peer's host name.
    pub host: String,
    pub device: Arc<Device>,
    pub params: NegotiatedParams,
    pub role: R::Shared,
    pub registrar: Registrar,
}

pub struct State<R: Role> {
    /// `None` before set-up, in the middle of a migration, and at the end.
    pub path_set: Option<PathSet<R>>,
    /// The path set that has been opened, until the link moves to it.
    pub next: Option<NextPathSet<R>>,
    /// The task that opens `next`.
    pub opening: Option<Task<()>>,
    pub fencing: Option<Fencing>,
    pub machine: R::Machine,
    pub role: R,
    pub watchdog: WatchdogHandle,
    pub stats: LinkStats,
}

impl<R: Role> Link<R> {
    /// Makes a link with no paths, and has the peer session pass it its control messages.
    pub(super) fn new(
        context: Arc<LinkContext>,
        device: Arc<Device>,
        session: &Arc<PeerSession>,
        id: LinkId,
        machine: R::Machine,
        role: R,
        shared: R::Shared,
    ) -> Result<Self> {
        let params = machine.link().config().params;
        let access = match R::SIDE {
            Side::Sending => Access::Send,
            Side::Receiving => Access::Receive,
        };
        let core = Arc::new_cyclic(|core: &Weak<Core<R>>| Core {
            state: FairMutex::new(Some(State {
                path_set: None,
                next: None,
                role,
                opening: None,
                fencing: None,
                machine,
                watchdog: context.watchdog.watch(core.clone()),
                stats: LinkStats::new(session, id),
            })),
            changed: event_listener::Event::new(),
            fences: PendingFences::default(),
            registrar: context.registrar(access, &params, &device),
            context,
            session: session.clone(),
            id,
            host: session.host(),
            device,
            params,
            role: shared,
        });
        Ok(Self {
            _registration: session.register_link(id, Arc::downgrade(&core) as _)?,
            core,
            task: None,
            is_handed_over: false,
        })
    }

    pub(super) fn hand_over(mut self) -> Self {
        self.is_handed_over = true;
        self
    }

    pub fn registrar(&self) -> &Registrar {
        &self.core.registrar
    }

    /// Whether requests have long been waiting for a peer that has not left.
    pub fn is_hanging(&self) -> bool {
        self.core
            .with(|state| state.machine.is_hanging(Instant::now()))
            == Some(true)
    }

    /// Closes the link, and tells the peer why.
    pub fn abort(&self, cause: Error) {
        self.core.with(|state| state.fail(cause));
        self.close();
    }

    /// Runs a data call, or answers "not yet" if the background has the lock.
    #[inline(always)]
    pub(super) fn try_with<T>(
        &self,
        call: impl FnOnce(&mut State<R>) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        match self.core.state.try_lock().as_deref_mut() {
            Some(Some(state)) => call(state).map_err(|error| self.core.in_context(error)),
            _ => Ok(None),
        }
    }

    /// Ends the link if a request `uses` memory that the caller takes back, and then returns only
    /// once no path can touch that memory. An error means that the fence has failed.
    pub(super) fn abort_if(&self, uses: impl FnOnce(&mut State<R>) -> bool) -> Result<()> {
        let core = &self.core;
        let abort = |state: &mut State<R>| {
            let must_fence = uses(state) || state.link().is_closing();
            if must_fence {
                core.keep_for_report(state);
                core.handle(state, Event::Abort);
            }
            must_fence
        };
        if core.with(abort) != Some(true) {
            return Ok(());
        }
        let outcome = core.fences.wait();
        core.with(|state| core.finish_fence(state, outcome.clone()));
        outcome.map_err(|error| core.in_context(error))
    }

    /// Does what a drop does, for a link that a hung registration still borrows.
    pub fn close(&self) {
        let core = &self.core;
        core.with(|state| {
            core.keep_for_report(state);
            state.stats.follow_outage(false);
            let close = Event::Close(R::path_status(state));
            core.handle(state, close);
        });
        // If the driver hangs meanwhile, the background still warns and tells the peer.
        let outcome = if self.is_handed_over {
            core.fences.wait()
        } else {
            Ok(())
        };
        let Some(mut state) = core.state.lock().take() else {
            return;
        };
        core.finish_fence(&mut state, outcome);
        core.changed.notify(usize::MAX);
        state.stats.track.record(|| Step::Closed);
        if !state.stats.routes.is_empty() {
            let summary = state.stats.summary(R::bytes_mapped(&state));
            match R::SIDE {
                Side::Sending => log::info!("closed the link to {}: {summary}", core.host),
                Side::Receiving => log::info!("closed the link from {}: {summary}", core.host),
            }
        }
    }
}

impl<R: Role> Drop for Link<R> {
    fn drop(&mut self) {
        self.close();
    }
}

impl<R: Role> Core<R> {
    /// Waits for the lock. `None` once the link is closed.
    pub fn with<T>(&self, call: impl FnOnce(&mut State<R>) -> T) -> Option<T> {
        self.state.lock().as_mut().map(call)
    }

    #[cold]
    #[inline(never)]
    pub fn in_context(&self, error: Error) -> Error {
        match R::SIDE {
            Side::Sending => error.context(format_args!("sending to {}", self.host)),
            Side::Receiving => error.context(format_args!("receiving from {}", self.host)),
        }
    }

    /// The host is about to end the link, which would erase what it waited for.
    fn keep_for_report(self: &Arc<Self>, state: &mut State<R>) {
        if self.context.base.settings.report_dir.is_some() {
            R::collect(state);
            self.context.keep_closed(R::snapshot(self, state));
        }
    }

    pub fn send_message(&self, message: LinkMessage) {
        self.session.send(&Message::Link(self.id, message));
    }
}

impl<R: Role> State<R> {
    #[inline(always)]
    pub fn link(&self) -> &link::Link<RoleAction<R>> {
        self.machine.link()
    }

    /// Reports an error of a path or of a data call. The watchdog carries out what follows from it.
    #[cold]
    #[inline(never)]
    pub fn on_error(&mut self, error: Error) {
        let fault_state =
            |state: &Self| (state.link().fault().is_some(), state.link().is_closing());
        let before = fault_state(self);
        self.machine
            .handle_event(Instant::now(), Event::Error(error));
        if fault_state(self) != before {
            self.watchdog.inspect_now();
        }
    }

    /// Fails the link, whatever the error's scope.
    #[cold]
    #[inline(never)]
    pub fn fail(&mut self, error: Error) {
        self.machine
            .handle_event(Instant::now(), Event::Fail(error));
        self.watchdog.inspect_now();
    }
}
