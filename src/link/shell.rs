//! What the two ends of a link have in common: the handle, the lock, and the state behind it.

use std::sync::{Arc, Weak};
use std::time::Instant;

use event_listener::Event;
use parking_lot::FairMutex;

use super::life::{Halt, Life, Wait};
use super::path_set::{NextPathSet, PathSet, PendingFences};
use super::telemetry::stats::LinkStats;
use super::watchdog::{WatchdogHandle, Watched};
use super::{LinkContext, NegotiatedParams};
use crate::device::Device;
use crate::error::{Error, Result, Scope};
use crate::memory::{Access, Registrar};
use crate::peer::{LinkHandler, LinkRegistration, PeerSession};
use crate::protocol::handshake::Side;
use crate::protocol::message::{Epoch, LinkId, LinkMessage, Message};
use crate::runtime::Task;
use crate::telemetry::trace::Step;
use crate::transport::Fence;

/// One end of a link. The implementing type is the state that only that end has.
pub trait Role: Send + Sized + 'static {
    const SIDE: Side;
    /// What only this end has outside the lock.
    type Shared: Send + Sync;
    /// The paths on verbs.
    type Rails: Fence + Send;
    /// The paths on TCP or shared memory.
    type Streams: Fence + Send;

    /// Whether a request waits for the peer.
    fn has_open_requests(&self) -> bool;

    /// The bytes that have gone from GPU to GPU.
    fn bytes_mapped(&self) -> u64;

    /// Moves the protocol's counts into the link's statistics.
    fn collect(state: &mut State<Self>);

    /// Drops the paths, and tells the peer what it may not learn from them.
    fn finish(core: &Core<Self>, state: &mut State<Self>);
}

/// The host's handle. Dropping it closes the link, with all its requests, and waits for no peer.
pub struct Link<R: Role> {
    pub(super) core: Arc<Core<R>>,
    _registration: LinkRegistration,
    /// The link's background task, which ends with the handle.
    pub(super) task: Option<Task<()>>,
}

/// What the host's calls and the background share.
pub struct Core<R: Role> {
    /// Empty once the link is closed.
    pub state: FairMutex<Option<State<R>>>,
    /// Notified when the state changes in a way that a background task may wait for.
    pub changed: Event,
    pub fences: PendingFences,
    pub services: Arc<LinkContext>,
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
    /// `None` before set-up, in the middle of a migration, and at the end. It is dropped before
    /// `role`, since the paths read the sender's copies of eager messages.
    pub path_set: Option<PathSet<R>>,
    /// At the receiver, the path set that it has accepted. At the sender, the one that it has
    /// committed to, until the receiver resumes.
    pub next: Option<NextPathSet<R>>,
    pub role: R,
    pub life: Life,
    pub attention: WatchdogHandle,
    /// The last epoch that was committed.
    pub epoch: Epoch,
    /// The path set's first error, and when it came. Nothing more is sent on a broken path set.
    pub broken: Option<(Instant, Error)>,
    pub wait: Wait,
    pub halt: Halt,
    pub stats: LinkStats,
}

impl<R: Role> Link<R> {
    /// Makes a link with no paths, and has the peer session pass it its control messages.
    pub(super) fn new(
        services: Arc<LinkContext>,
        device: Arc<Device>,
        session: &Arc<PeerSession>,
        id: LinkId,
        params: NegotiatedParams,
        role: R,
        shared: R::Shared,
    ) -> Result<Self>
    where
        Core<R>: Watched + LinkHandler,
    {
        let access = match R::SIDE {
            Side::Sending => Access::Send,
            Side::Receiving => Access::Receive,
        };
        let core = Arc::new_cyclic(|core: &Weak<Core<R>>| Core {
            state: FairMutex::new(Some(State {
                path_set: None,
                next: None,
                role,
                life: Life::default(),
                attention: services.watchdog.watch(core.clone()),
                epoch: 0,
                broken: None,
                wait: Wait::new(session),
                halt: Halt::default(),
                stats: LinkStats::new(session, id),
            })),
            changed: Event::new(),
            fences: PendingFences::default(),
            registrar: services.registrar(access, &params, &device),
            services,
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
        })
    }

    pub fn registrar(&self) -> &Registrar {
        &self.core.registrar
    }

    /// Whether requests have long been waiting for a peer that has not left.
    pub fn is_hanging(&self) -> bool {
        let is_hanging = |state: &mut State<R>| {
            state.role.has_open_requests() && state.halt.is_long() && !state.life.has_peer_left()
        };
        self.core.with(is_hanging) == Some(true)
    }

    /// Closes the link, and tells the peer why.
    pub fn abort(&self, cause: Error) {
        self.core.with(|state| state.life.fail(cause));
        self.close();
    }

    /// Runs a data call, or answers "not yet" if the background has the lock.
    #[inline(always)]
    pub(super) fn attempt<T>(
        &self,
        call: impl FnOnce(&mut State<R>) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        match self.core.state.try_lock().as_deref_mut() {
            Some(Some(state)) => call(state).map_err(|error| self.core.in_context(error)),
            _ => Ok(None),
        }
    }

    /// Ends the link if a request `uses` memory that the host takes back, and then returns only
    /// once no path can touch that memory.
    pub(super) fn abort_if(&self, uses: impl FnOnce(&mut State<R>) -> bool) {
        let is_aborted = self.core.with(|state| {
            let is_used = uses(state);
            if is_used {
                state.life.abort();
                R::finish(&self.core, state);
            }
            is_used
        });
        if is_aborted == Some(true) {
            self.core.fences.wait();
        }
    }

    /// Does what a drop does, for a link that a hung registration still borrows.
    pub fn close(&self) {
        let (core, mut guard) = (&self.core, self.core.state.lock());
        let Some(mut state) = guard.take() else {
            return;
        };
        R::finish(core, &mut state);
        state.stats.track.record(|| Step::Closed);
        drop(guard);
        core.fences.wait();
        if !state.stats.routes.is_empty() {
            let summary = state.stats.summary(state.role.bytes_mapped());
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

    pub fn send_message(&self, message: LinkMessage) {
        self.session.send(&Message::Link(self.id, message));
    }
}

impl<R: Role> State<R> {
    /// Whether the link is open and its path set has had no error.
    #[inline(always)]
    pub fn is_healthy(&self) -> bool {
        self.life.is_good() && self.broken.is_none()
    }

    /// Takes the path set out of use, and keeps its counts. The caller fences or drops it.
    pub fn leave_path_set(&mut self) -> Option<PathSet<R>> {
        R::collect(self);
        self.path_set.take()
    }

    /// Breaks the path set or fails the link, by the error's scope.
    #[cold]
    #[inline(never)]
    pub fn on_error(&mut self, error: Error) {
        match error.scope() {
            Scope::Path | Scope::PathIfGone if self.broken.is_some() => {}
            Scope::Path | Scope::PathIfGone => {
                self.broken = Some((Instant::now(), error));
                self.attention.alarm();
            }
            Scope::Link | Scope::Peer => self.fail(error),
        }
    }

    #[cold]
    #[inline(never)]
    pub fn fail(&mut self, error: Error) {
        self.life.fail(error);
        self.attention.alarm();
    }
}
