//! The receiver's part of the [driver](crate::link::driver).

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use futures_lite::FutureExt;
use futures_lite::future::Boxed;

use super::path_set::{PathSet, RecvStreams};
use super::{Core, Receiving, RecvShared, State};
use crate::error::Result;
use crate::link::shell::Role;
use crate::link::telemetry::snapshot::LinkSnapshot;
use crate::link::trimmer::Madvise;
use crate::peer::PeerSession;
use crate::protocol::handshake::Side;
use crate::protocol::info::Fabric;
use crate::protocol::link::{Event, Machine, PathStatus, RecvAction, RecvEvent, RecvMachine};
use crate::protocol::message::{BlockedReason, Epoch, LinkMessage};
use crate::protocol::route::Route;
use crate::protocol::{ExportId, RAILS};
use crate::sys::staging::Export;
use crate::transport::stream::Pipe;
use crate::transport::verbs::RecvRails;
use crate::transport::{HostMemory, Indirection};

impl Role for Receiving {
    const SIDE: Side = Side::Receiving;
    type Machine = RecvMachine<HostMemory>;
    type Shared = RecvShared;
    type Rails = RecvRails;
    type Streams = RecvStreams;

    fn poll_paths(state: &mut State) {
        state.advance();
    }

    fn path_status(state: &mut State) -> PathStatus {
        let has_unfilled = state.machine.receiver.has_unfilled();
        let has_window = state.machine.receiver.has_window();
        let progress = (state.path_set.as_mut()).map(|it| it.ack_progress(has_unfilled));
        PathStatus {
            control: progress.and_then(|it| it.map_err(|error| state.on_error(error)).ok()),
            may_deliver_more: state
                .streams()
                .is_some_and(|it| it.may_deliver_eager(has_window)),
            ..PathStatus::default()
        }
    }

    fn tick(core: &Arc<Core>, state: &mut State, paths: &PathStatus) -> bool {
        let (session, routes) = (&core.session, &state.stats.routes);
        let has_lost_route = state.link().fault().is_some() && session.has_lost(routes);
        let (peer, history) = (core.peer_status(routes), || explain(session, routes));
        (state.machine).handle_tick(Instant::now(), paths, peer, has_lost_route, history)
    }

    fn act(core: &Arc<Core>, state: &mut State, action: RecvAction) {
        match action {
            RecvAction::OpenPaths(proposal) => core.start_opening(state, proposal),
            RecvAction::FlushOldPaths => {
                let was_on_verbs = state.stats.routes.iter().any(Route::is_rdma);
                if let Some(arrivals) = state.role.fenced_arrivals.take().filter(|_| was_on_verbs) {
                    core.flush_old_paths(state, &arrivals);
                }
                state.machine.receiver.note_migration();
            }
            RecvAction::Activate(info) => core.activate(state, info),
            RecvAction::QueryPsns(epoch) => core.query_psns(state, epoch),
            RecvAction::CountNics(epoch, check) => core.count_nics(state, move |core, counts| {
                core.send_message(LinkMessage::NicCounts(epoch, check, counts));
            }),
            RecvAction::NoteKeptTrial(reason) => {
                let stats = &mut state.stats;
                let left = core.session.describe_with_transport(&stats.left);
                let detail = format!("the sender left {left}; now over {}", stats.describe());
                stats.keep_trial(reason);
                stats.note(reason, Instant::now(), detail);
            }
            RecvAction::DeliverBeforeExit => core.session.deliver_before_exit(),
        }
    }

    /// The resume gives the sender a target for each buffer that is granted, and no more are granted
    /// until then.
    fn prepare_next_paths(state: &State) -> Option<Boxed<Result<()>>> {
        let PathSet::Verbs(rails) = &*state.next.as_ref()?.path_set else {
            return None;
        };
        let buffers = Vec::from_iter(state.machine.receiver.unfilled_buffers());
        Some(rails.bounces.clone()?.reserve(buffers)?.boxed())
    }

    fn on_fenced(core: &Arc<Core>, state: &mut State, _: PathStatus, outcome: Result<()>) {
        // A sender needs no such check, since a read that fails loses nothing.
        if let Some(Err(error)) = state
            .next
            .as_ref()
            .map(|it| core.check_standbys(&it.routes))
        {
            (state.machine).handle_event(Instant::now(), Event::MemoryUnreachable(error));
        }
        let (targets, adapter_slots) = match state.next.as_ref().map(|next| &*next.path_set) {
            Some(PathSet::Verbs(rails)) => (
                rails.bounces.clone().map(Indirection::Bounces),
                rails.adapter_slots.clone(),
            ),
            Some(PathSet::Streams(streams)) => (
                Some(Indirection::Streams(streams.targets.clone())),
                Vec::new(),
            ),
            None => (None, Vec::new()),
        };
        // SAFETY: buffers come only through `receive`, whose caller lends them, and releasing one
        // that is unfilled fails the link.
        let memory = outcome.map(|()| unsafe { HostMemory::new(targets, adapter_slots) });
        state.role.fenced_arrivals = Some(state.arrivals_before_migration());
        let event = Event::Role(RecvEvent::Fenced(memory));
        state.machine.handle_event(Instant::now(), event);
        if state.link().failure().is_some() {
            core.unmap_all(state);
            core.wake();
        }
    }

    fn handle_driver_message(
        core: &Arc<Core>,
        state: &mut State,
        message: LinkMessage,
    ) -> Option<LinkMessage> {
        match message {
            LinkMessage::Unshare(id) => core.unmap(state, id),
            LinkMessage::Announce(number) => {
                core.role.announced.fetch_max(number, Ordering::SeqCst);
                core.wake();
            }
            other => return Some(other),
        }
        None
    }

    fn join(core: &Arc<Core>, state: &mut State, epoch: Epoch, path: Option<u8>, pipe: Pipe) {
        core.join_stream(state, epoch, path, pipe);
    }

    fn offer(core: &Arc<Core>, state: &mut State, id: ExportId, export: Export) {
        core.on_export_offered(state, id, export);
    }

    fn flush_replies(state: &mut State) {
        if (state.streams()).is_some_and(|it| it.replied_at.take().is_some()) {
            state.reply();
        }
    }

    fn trim(state: &mut State) -> bool {
        state.machine.receiver.trim::<Madvise>();
        state.machine.return_window_credit();
        state.reply();
        if let Some(streams) = state.streams() {
            streams.trim();
        }
        // The last replies lie in shared memory until the sender has read them.
        let is_local = |route: &Route| route.fabric == Fabric::Local;
        state.path_set.is_none() || !state.stats.routes.iter().any(is_local)
    }

    fn collect(state: &mut State) {
        let streams = state.path_set.as_ref().and_then(PathSet::streams);
        let rail_of = |path| streams.map_or(Some(path % RAILS), |streams| streams.rail_of(path));
        let carried = state.machine.receiver.take_traffic(rail_of);
        state.stats.collect(carried, Default::default());
        state.role.is_source_unreadable |=
            streams.is_some_and(|it| it.targets.is_source_unreadable());
    }

    fn bytes_mapped(state: &State) -> u64 {
        state.role.ipc.imports.bytes_copied()
    }

    fn blocked_reason(state: &State) -> Option<BlockedReason> {
        state.machine.blocked_reason()
    }

    fn snapshot(core: &Arc<Core>, state: &mut State) -> LinkSnapshot {
        let (session, routes) = (core.session.clone(), state.stats.routes.clone());
        let (machine, explain) = (&state.machine, move || explain(&session, &routes));
        let (has_requests, blocked) = (machine.has_requests(), machine.blocked_reason());
        LinkSnapshot::new(&state.stats, machine.link(), has_requests, blocked, explain)
    }
}

impl Core {
    /// An empty answer tells the sender nothing, and lets it ask again.
    fn query_psns(self: &Arc<Self>, state: &State, epoch: Epoch) {
        let path_set = state
            .path_set
            .as_ref()
            .filter(|_| epoch == state.link().epoch());
        let query = path_set.map(|it| it.query_psns(&self.context.base.runtime));
        let core = self.clone();
        let answer = async move {
            let psns = match query {
                Some(query) => query.await.unwrap_or_default(),
                None => Vec::new(),
            };
            core.send_message(LinkMessage::Psns(epoch, psns));
        };
        self.spawn("querying queue pairs", answer).detach();
    }

    fn wake(&self) {
        if let Some(waker) = self.role.waker.get() {
            waker.wake_by_ref();
        }
    }
}

/// What the receiver knows of the routes that its requests wait for.
fn explain(session: &PeerSession, routes: &[Route]) -> String {
    match session.silent_since() {
        Some(_) => session.explain_silence(),
        None => session.describe(routes),
    }
}
