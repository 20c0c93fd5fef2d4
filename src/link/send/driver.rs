//! The sender's part of the [driver](crate::link::driver).

use std::sync::Arc;
use std::time::Instant;

use futures_lite::{FutureExt, future};

use super::path_set::SendStreams;
use super::{Core, SendShared, Sending, State};
use crate::error::Result;
use crate::link::shell::Role;
use crate::link::telemetry::snapshot::LinkSnapshot;
use crate::link::trimmer::Madvise;
use crate::protocol::handshake::Side;
use crate::protocol::link::{
    Event, Machine, PathStatus, Permit, SendAction, SendEvent, SendMachine,
};
use crate::protocol::message::{BlockedReason, LinkMessage};
use crate::telemetry::trace::Step;
use crate::transport::verbs::SendRails;

impl Role for Sending {
    const SIDE: Side = Side::Sending;
    type Machine = SendMachine;
    type Shared = SendShared;
    type Rails = SendRails;
    type Streams = SendStreams;

    fn poll_paths(state: &mut State) {
        state.advance();
    }

    fn path_status(state: &mut State) -> PathStatus {
        let mut status = PathStatus::default();
        if let Some(Err(error)) = (state.path_set.as_mut()).map(|it| it.sample(&mut status)) {
            state.on_error(error);
        }
        let next = state.next.as_ref().map(|next| &*next.path_set);
        let streams = state.path_set.as_ref().or(next).and_then(|it| it.streams());
        status.may_deliver_more = streams.is_some_and(|it| it.control.may_deliver_more());
        status
    }

    fn tick(core: &Arc<Core>, state: &mut State, paths: &PathStatus) -> bool {
        let (now, peer) = (Instant::now(), core.peer_status(&state.stats.routes));
        let machine = &mut state.machine;
        let goes_on = (core.role.peer).with_routes(|it| machine.handle_tick(now, paths, peer, it));
        let is_down =
            machine.blocked_reason(now) == Some(BlockedReason::PathDown) && machine.has_requests();
        state.stats.measure(now, machine.take_activity(), is_down);
        if state.link().may_transmit() {
            if let Some(path_set) = &mut state.path_set {
                core.open_requested_streams(path_set, state.machine.streams_for_window());
            }
            core.warn_of_overdue_mapping(state);
        }
        goes_on
    }

    fn run_timers(core: &Arc<Core>, state: &mut State) {
        let (now, machine) = (Instant::now(), &mut state.machine);
        if machine.poll_timeout().is_some_and(|time| time <= now) {
            let peer = core.peer_status(&state.stats.routes);
            (core.role.peer).with_routes(|routes| machine.handle_timeout(now, peer, routes));
            core.changed.notify(usize::MAX);
        }
    }

    fn act(core: &Arc<Core>, state: &mut State, action: SendAction) {
        let peer = &core.role.peer;
        match action {
            SendAction::Probe {
                route,
                is_speculative,
            } => peer.probe_for_link(route, is_speculative),
            SendAction::AnnounceRoutes => peer.notify_links(),
            SendAction::AcquirePermit(permit) => core.acquire_permit(state, permit),
            SendAction::ReleasePermit => state.role.permit = None,
            SendAction::Constrain(constraints) => {
                state.role.interest = Some(peer.register_interest(constraints));
            }
            SendAction::OpenPaths(epoch, rails) => core.start_opening(state, epoch, rails),
            SendAction::ConnectPaths(acceptance) => {
                if let Some(waiting) = state.role.awaits_acceptance.take() {
                    let _ = waiting.send(acceptance);
                }
            }
            SendAction::Activate(info) => core.activate(state, info),
            SendAction::CountNics(epoch) => core.count_nics(state, move |core, counts| {
                core.post_event(SendEvent::NicsCounted(epoch, counts));
            }),
            SendAction::Tick => state.watchdog.inspect_now(),
            SendAction::Notify(notice) => core.notify_user(state, notice),
        }
    }

    fn on_fenced(_: &Arc<Core>, state: &mut State, paths: PathStatus, outcome: Result<()>) {
        if !state.link().is_closing() {
            state.stats.track.record(|| Step::PathsLeft);
        }
        let event = Event::Role(SendEvent::Fenced(paths, outcome));
        state.machine.handle_event(Instant::now(), event);
    }

    fn handle_driver_message(
        core: &Arc<Core>,
        state: &mut State,
        message: LinkMessage,
    ) -> Option<LinkMessage> {
        let LinkMessage::Mapped(id, outcome) = message else {
            return Some(message);
        };
        core.on_mapped(state, id, outcome.map_err(Into::into));
        core.changed.notify(usize::MAX);
        None
    }

    fn trim(state: &mut State) -> bool {
        // Credit may have come since the host last called.
        state.advance();
        if let Some(streams) = state.streams() {
            streams.trim();
        }
        state.machine.release_eager_window(Instant::now());
        state.machine.sender.trim::<Madvise>()
    }

    fn collect(state: &mut State) {
        let retransmitted = state.streams().map(|streams| streams.retransmitted());
        let carried = state.machine.sender.take_traffic();
        (state.stats).collect(carried, retransmitted.unwrap_or_default());
        state.stats.collect_readings(state.machine.readings());
    }

    fn bytes_mapped(state: &State) -> u64 {
        state.machine.sender.bytes_mapped()
    }

    fn blocked_reason(state: &State) -> Option<BlockedReason> {
        state.machine.blocked_reason(Instant::now())
    }

    fn snapshot(core: &Arc<Core>, state: &mut State) -> LinkSnapshot {
        // The host may have stopped asking, and then nobody else looks for the grant.
        if state.machine.awaits_grant() && state.link().is_open() {
            state.on_path_set(|path_set, sender, _| path_set.poll_grants(sender));
            state.machine.on_grants_polled();
            state.watchdog.start_ticks();
        }
        let (machine, peer) = (&state.machine, core.role.peer.clone());
        let constraints = *machine.constraints();
        let explain = move || peer.with_routes(|it| it.explain(&constraints, Instant::now()));
        let (has_requests, blocked) = (
            machine.has_requests(),
            machine.blocked_reason(Instant::now()),
        );
        LinkSnapshot::new(&state.stats, machine.link(), has_requests, blocked, explain)
    }
}

impl Core {
    /// Wakes the machine for its timeouts and for changes of the routes, while the link is open.
    pub(super) async fn watch_routes(self: Arc<Self>) {
        let (peer, runtime) = (&self.role.peer, &self.context.base.runtime);
        loop {
            let (reranked, probed) = (peer.reranked.listen(), peer.changed.listen());
            let waits = self.with(|state| {
                self.handle(state, Event::Role(SendEvent::RoutesChanged));
                if !state.link().is_open() {
                    state.role.interest = None;
                    return None;
                }
                // Any later call of `handle_timeout` may change what there is to wait for.
                let machine = &state.machine;
                Some((
                    self.changed.listen(),
                    machine.poll_timeout(),
                    machine.awaits_probes(),
                ))
            });
            let Some((changed, timeout, awaits_probes)) = waits.flatten() else {
                return;
            };
            // Thousands of links may be at rest, and a probe must not wake those.
            let probed = awaits_probes.then_some(probed);
            let woken = changed.or(reranked).or(async {
                match probed {
                    Some(probed) => probed.await,
                    None => future::pending().await,
                }
            });
            match timeout {
                Some(time) => _ = runtime.before(time, woken).await,
                None => woken.await,
            }
        }
    }

    /// The task holds the permit until the task is dropped.
    fn acquire_permit(self: &Arc<Self>, state: &mut State, permit: Permit) {
        let interest = state.role.interest.as_ref();
        let permits = interest
            .expect("the constraints come first")
            .permits(permit);
        let core = self.clone();
        state.role.permit = Some(self.spawn("migrating a link", async move {
            let _held = permits.acquire().await;
            core.post_event(SendEvent::PermitGranted);
            future::pending().await
        }));
    }
}
