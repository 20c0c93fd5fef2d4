//! Opens a path set at the sender, and moves the link to it.

use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_lite::FutureExt;
use futures_lite::future::Boxed;

use super::lazy_streams::LazyStreams;
use super::path_set::{ChunkTrace, PathSet, SendStreams};
use super::{Core, Sending, State};
use crate::error::{Error, Result};
use crate::link::SINGLE_SOCKET;
use crate::link::path_set::{NextPathSet, UnusedPaths};
use crate::link::shell::Role;
use crate::memory::RegistrationTargets;
use crate::protocol::Striping;
use crate::protocol::info::Fabric;
use crate::protocol::link::{Event, SendEvent, SendPaths};
use crate::protocol::message::{Acceptance, Epoch, MigrationInfo};
use crate::protocol::rehash::{Flow, FlowSearch};
use crate::protocol::route::Candidate;
use crate::sys::limits;
use crate::telemetry::report::Transport;
use crate::transport::shm;
use crate::transport::stream::{self, Control, InlineSend};
use crate::transport::verbs::{self, SendRails, UnconnectedRail};

/// The sender's half of a path set on verbs, which waits for the receiver's acceptance.
struct ProposedRails {
    unconnected: Vec<UnconnectedRail>,
    queue_pairs: u8,
    /// Registers the link's memory with the new adapters, while the receiver does the same.
    pinning: Boxed<Result<Result<()>>>,
}

/// Which flow labels new queue pairs take, and how long they are given to answer if they are tested.
struct FlowPlan {
    search: FlowSearch,
    limit: Option<Duration>,
}

/// If some flow has not answered, the error has those that have.
type Tested<T> = std::result::Result<T, Vec<Flow>>;

impl Core {
    pub(super) fn start_opening(
        self: &Arc<Self>,
        state: &mut State,
        epoch: Epoch,
        rails: Vec<Candidate>,
    ) {
        let (core, (accept, acceptance)) = (self.clone(), oneshot::channel());
        state.role.awaits_acceptance = Some(accept);
        let (machine, session) = (&state.machine, &self.session);
        let flows = FlowPlan {
            search: machine.flow_search().clone(),
            limit: machine.flow_test_limit(session.round_trip(), session.context.has_lost_a_flow()),
        };
        state.opening = Some(self.spawn("opening paths", async move {
            if !rails[0].route.is_rdma()
                && let Err(cause) = core.registrar.propose(RegistrationTargets::Streams)
            {
                return core.post_event(SendEvent::NeedsRdma(epoch, cause));
            }
            match core.open_paths(epoch, &rails, flows, acceptance).await {
                Ok(Ok(next)) => _ = core.with(|state| core.on_opened(state, next)),
                Ok(Err(answered)) => {
                    core.session.context.note_lost_flow();
                    core.post_event(SendEvent::FlowsSilent(epoch, answered));
                }
                Err(cause) => core.post_event(SendEvent::OpenFailed(epoch, cause)),
            }
        }));
    }

    /// Queue pairs are made before the proposal, and streams only once it is accepted.
    async fn open_paths(
        self: &Arc<Self>,
        epoch: Epoch,
        rails: &[Candidate],
        flows: FlowPlan,
        acceptance: oneshot::Receiver<Acceptance>,
    ) -> Result<Tested<NextPathSet<Sending>>> {
        let mut verbs = None;
        if rails[0].route.is_rdma() {
            verbs = Some(self.propose_rails(rails, &flows.search).await?);
        }
        let unconnected = verbs.iter().flat_map(|verbs| &verbs.unconnected);
        let offers = unconnected.map(|it| it.offer.clone()).collect();
        self.post_event(SendEvent::Offered(epoch, offers));
        let acceptance = acceptance.await.map_err(|_| Error::peer_gone())?;
        let (path_set, detail) = match verbs {
            Some(verbs) => match self.finish_rails(verbs, &acceptance, flows.limit).await? {
                Ok(finished) => finished,
                Err(answered) => return Ok(Err(answered)),
            },
            None => self.open_streams(epoch, rails, &acceptance).await?,
        };
        Ok(Ok(NextPathSet {
            path_set: UnusedPaths::new(path_set, &self.context.base.runtime),
            epoch,
            routes: rails.iter().map(|rail| rail.route).collect(),
            detail,
        }))
    }

    fn on_opened(self: &Arc<Self>, state: &mut State, next: NextPathSet<Sending>) {
        let (striping, takes_eager) = match &*next.path_set {
            PathSet::Verbs(rails) => (rails.striping, false),
            PathSet::Streams(streams) => (streams.striping, streams.takes_eager),
        };
        let paths = SendPaths {
            striping,
            takes_eager,
        };
        let event = SendEvent::PathsReady(next.epoch, paths);
        state.next = Some(next);
        self.handle(state, Event::Role(event));
    }

    async fn propose_rails(
        self: &Arc<Self>,
        rails: &[Candidate],
        search: &FlowSearch,
    ) -> Result<ProposedRails> {
        let routes: Vec<_> = rails.iter().map(|rail| rail.route).collect();
        let (ports, queue_pairs) = (
            self.propose_ports(&routes)?,
            self.params.queue_pairs_on(&routes),
        );
        let (mut unconnected, infos) = (Vec::new(), self.session.infos());
        for (rail, port) in ports.iter().enumerate() {
            let peer = (infos.as_ref()).and_then(|(_, theirs)| theirs.nic(port.route.to.nic?));
            let making = UnconnectedRail::new(port.clone(), queue_pairs, rail == 0, peer);
            let mut made = self.unless_standby_hangs((rail, port), making).await?;
            let earlier = routes[..rail].iter().filter(|it| **it == port.route);
            made.relabel(search.labels(port.route).skip(earlier.count()));
            unconnected.push(made);
        }
        let core = self.clone();
        let (runtime, pin) = (&ports[0].runtime, move || core.register_for(&routes));
        let pinning = runtime
            .offload_on(ports[0].port.adapter.name(), pin)
            .boxed();
        Ok(ProposedRails {
            unconnected,
            queue_pairs,
            pinning,
        })
    }

    async fn finish_rails(
        &self,
        proposed: ProposedRails,
        acceptance: &Acceptance,
        test_limit: Option<Duration>,
    ) -> Result<Tested<(PathSet, String)>> {
        proposed.pinning.await??;
        if acceptance.endpoints.len() != proposed.unconnected.len() {
            return Err(Error::violation("an answer for other rails"));
        }
        for (rail, endpoint) in proposed.unconnected.iter().zip(&acceptance.endpoints) {
            rail.connect(endpoint).await?;
        }
        if let Some(limit) = test_limit
            && let Some(answered) =
                UnconnectedRail::test_flows(&proposed.unconnected, limit).await?
        {
            return Ok(Err(answered));
        }
        let ends = proposed.unconnected.into_iter().zip(&acceptance.endpoints);
        let (rails, details): (Vec<_>, Vec<_>) = ends.map(|(rail, end)| rail.finish(end)).unzip();
        let striping = verbs::striping(&self.context.base.settings, proposed.queue_pairs);
        let striping = striping.for_rails(rails.len());
        let path_set = PathSet::Verbs(SendRails::new(rails, striping));
        Ok(Ok((path_set, details.join(" + "))))
    }

    async fn open_streams(
        &self,
        epoch: Epoch,
        rails: &[Candidate],
        acceptance: &Acceptance,
    ) -> Result<(PathSet, String)> {
        let join = |path| self.role.peer.join(&rails[0], self.id, epoch, path);
        let is_short = acceptance.wants_single_socket || limits::are_descriptors_scarce();
        let has_single_socket = is_short && rails[0].route.fabric == Fabric::Ip;
        let (control, first) = if has_single_socket {
            self.warn_of_shortage(&Error::local(
                "one end has used a quarter of its descriptors; raise the limit on open files \
                 (ulimit -n)",
            ));
            let first = join(Some(SINGLE_SOCKET)).await?;
            (first.other_direction(), first)
        } else {
            futures_lite::future::try_zip(join(None), join(Some(0))).await?
        };
        let may_carry_gpu_memory = acceptance.stages || self.device.takes_gpu_memory();
        let is_needed = rails.len() > 1 || may_carry_gpu_memory;
        let settings = &self.context.base.settings;
        let (striping, most) = match rails[0].route.fabric {
            Fabric::Local => (shm::striping(), shm::MAX_BULK_STREAMS),
            _ => (stream::tcp_striping(settings), usize::MAX),
        };
        let count = self.params.bulk_streams.clamp(is_needed.into(), most);
        let count = count.next_multiple_of(rails.len());
        let maps = self.params.maps_over(&rails[0].route);
        let mut detail = format!("up to {count} bulk streams");
        if first.can_pull() && count > 0 {
            detail += ", single copy";
        }
        let streams = SendStreams {
            paths: vec![(0, Box::new(InlineSend::new(first, false)))],
            control: Control::of_sender(control),
            rails: rails.to_vec(),
            striping: Striping {
                maps,
                ..striping.for_rails(rails.len())
            },
            takes_eager: !acceptance.stages && !has_single_socket,
            lazy: LazyStreams::new(count + usize::from(maps), may_carry_gpu_memory),
        };
        Ok((PathSet::Streams(Box::new(streams)), detail))
    }

    /// Moves to the paths that the receiver has resumed on, and starts the replay.
    pub(super) fn activate(&self, state: &mut State, info: MigrationInfo) {
        let next = state.next.take().expect("only open paths are committed to");
        let (routes, is_on_streams) = (next.routes, next.path_set.streams().is_some());
        if state.stats.routes.is_empty() {
            let (transport, described) = (routes[0].transport(), self.session.describe(&routes));
            let (host, detail) = (&self.host, &next.detail);
            log::info!("sending to {host} over {transport} ({described}; {detail})");
        }
        Sending::collect(state);
        state.role.trace = ChunkTrace::new(state.stats.track.clone());
        // Streams start with the inline stream alone.
        let count = if is_on_streams { 1 } else { routes.len() };
        for (rail, route) in routes.iter().enumerate().take(count) {
            state.add_path(rail, route.fabric.into());
        }
        state.stats.switch(routes, info);
        state.path_set = Some(next.path_set.into_inner());
        state.request_bulk_streams();
        state.watchdog.start_ticks();
        state.advance();
    }
}

impl State {
    pub(super) fn add_path(&mut self, rail: usize, transport: Transport) {
        self.machine.sender.add_path(rail);
        self.role.trace.add_path(rail, transport);
    }
}
