//! Opens the path set that the sender proposes, takes its streams, and moves the link to it.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Instant;

use super::path_set::{PathSet, RecvStream, RecvStreams};
use super::{Core, Receiving, State};
use crate::error::{Error, Result, Scope};
use crate::link::path_set::{NextPathSet, UnusedPaths};
use crate::link::{OPTIONAL_STREAM, SINGLE_SOCKET};
use crate::memory::RegistrationTargets;
use crate::protocol::RAILS;
use crate::protocol::handshake::{self, Reply};
use crate::protocol::info::Fabric;
use crate::protocol::link::{AcceptedPaths, Event, RecvEvent};
use crate::protocol::message::{Epoch, MigrationInfo, Proposal, RdmaEndpoint, Reason, Reject};
use crate::sys::epoll::{HUNG_UP, READABLE};
use crate::sys::limits;
use crate::transport::RecvPath;
use crate::transport::cuda_ipc::Imports;
use crate::transport::stream::{
    BulkRecv, Control, InlineRecv, MAX_BULK_STREAMS, Pipe, Reader, Targets,
};
use crate::transport::verbs::{self, Bounces, LocalPort, RecvRails};

/// What a new stream's reader depends on, besides the stream.
#[derive(Clone, Copy)]
struct ReaderInputs<'a> {
    imports: &'a Arc<Imports>,
    /// Reading an eager message from a bulk stream may allocate, which only a worker may do.
    has_window: bool,
}

/// The reader of a new stream. Its resources are reserved before the stream is welcomed.
enum StreamReader {
    Control,
    Copier,
    Workers(Reader),
    Caller(Reader),
}

impl Core {
    pub(super) fn start_opening(self: &Arc<Self>, state: &mut State, proposal: Proposal) {
        self.discard_paths(state);
        let (core, epoch) = (self.clone(), proposal.epoch);
        state.opening = Some(self.spawn("opening paths", async move {
            let opened = core.open_paths(proposal).await;
            core.with(|state| {
                // Streams can join the paths from here on.
                let accepted = opened.map(|(next, endpoints)| {
                    state.next = Some(next);
                    AcceptedPaths {
                        stages: core.device.takes_gpu_memory(),
                        wants_single_socket: limits::are_descriptors_scarce(),
                        endpoints,
                    }
                });
                core.handle(state, Event::Role(RecvEvent::PathsOpened(epoch, accepted)));
            });
        }));
    }

    async fn open_paths(
        self: &Arc<Self>,
        proposal: Proposal,
    ) -> std::result::Result<(NextPathSet<Receiving>, Vec<RdmaEndpoint>), Reject> {
        let (path_set, detail, endpoints) = if proposal.routes[0].is_rdma() {
            let opened = self.open_rails(&proposal).await;
            opened.map_err(|error| Reject::of(&error))?
        } else {
            let proposed = self.registrar.propose(RegistrationTargets::Streams);
            proposed.map_err(|error| Reject::NeedsRdma((&error).into()))?;
            let streams = Box::new(RecvStreams {
                rails: proposal.routes.len(),
                is_tcp: proposal.routes[0].fabric == Fabric::Ip,
                maps: proposal.maps,
                ..RecvStreams::default()
            });
            (PathSet::Streams(streams), String::new(), Vec::new())
        };
        let next = NextPathSet {
            path_set: UnusedPaths::new(path_set, &self.context.base.runtime),
            epoch: proposal.epoch,
            routes: proposal.routes,
            detail,
        };
        Ok((next, endpoints))
    }

    async fn open_rails(
        self: &Arc<Self>,
        proposal: &Proposal,
    ) -> Result<(PathSet, String, Vec<RdmaEndpoint>)> {
        let ports = self.propose_ports(&proposal.routes)?;
        let (mut rails, mut details, mut endpoints) = (Vec::new(), Vec::new(), Vec::new());
        for (port, offer) in ports.iter().zip(&proposal.offers) {
            let (count, rail) = (self.params.queue_pairs_on(&proposal.routes), rails.len());
            let accepting = verbs::accept_rail(port.clone(), count, rail == 0, offer);
            let (rail, detail, endpoint) =
                self.unless_standby_hangs((rail, port), accepting).await?;
            rails.push(rail);
            details.push(detail);
            endpoints.push(endpoint);
        }
        // A registration can take seconds, so it comes after the calls that show a hang.
        let (core, routes) = (self.clone(), proposal.routes.clone());
        let (runtime, pin) = (&ports[0].runtime, move || core.register_for(&routes));
        runtime
            .offload_on(ports[0].port.adapter.name(), pin)
            .await??;
        let is_far = |it: &LocalPort| !self.device.affinity.near.contains(it.route.to.nic);
        let bounces = ports.iter().any(is_far).then(|| Bounces::new(&ports));
        let path_set = PathSet::Verbs(RecvRails::new(rails, bounces));
        Ok((path_set, format!("; {}", details.join(" + ")), endpoints))
    }

    /// Moves to the paths that the sender has committed to, and starts to answer on them.
    pub(super) fn activate(self: &Arc<Self>, state: &mut State, info: MigrationInfo) {
        let mut next = state.next.take().expect("only open paths are committed to");
        let (ports, count) = match &mut *next.path_set {
            PathSet::Verbs(rails) => (rails.ports(), next.routes.len()),
            PathSet::Streams(streams) => {
                streams.send_watermark(state.machine.receiver.watermark());
                (Vec::new(), streams.paths.len())
            }
        };
        for _ in 0..count {
            state.machine.receiver.add_path();
        }
        state.path_set = Some(next.path_set.into_inner());
        self.replace_flushers(state, ports, &next.routes);

        let waiting_since = state.link().waiting_since();
        let stats = &mut state.stats;
        let left = (!stats.routes.is_empty()).then(|| stats.describe());
        stats.switch(next.routes, info);
        if let Some(left) = left {
            let follows_fault = matches!(info.reason, Reason::Failover | Reason::Reconnection);
            let paused = waiting_since.filter(|_| follows_fault);
            let detail = format!("the sender left {left}; now over {}", stats.describe());
            stats.note(info.reason, paused.unwrap_or_else(Instant::now), detail);
        } else {
            let transport = stats.routes[0].transport();
            let routes = self.session.describe(&stats.routes);
            let (host, detail) = (&self.host, &next.detail);
            log::info!("receiving from {host} over {transport} ({routes}{detail})");
            stats.note_set_up();
        }
        self.watch_grant_requests(state);
        state.reply();
        state.watchdog.start_ticks();
    }

    /// The sender may ask for grants while the host is not calling.
    fn watch_grant_requests(self: &Arc<Self>, state: &mut State) {
        let runtime = &self.context.base.runtime;
        let Some(RecvStreams {
            control: Some(control),
            has_single_socket: false,
            watch,
            ..
        }) = state.streams()
        else {
            return;
        };
        let mut edges = match runtime.watch(control.as_raw_fd(), READABLE | HUNG_UP) {
            Ok((watching, edges)) => {
                *watch = Some(watching);
                edges
            }
            Err(cause) => {
                return state.on_error(Error::os("watch a stream", cause).scoped(Scope::Path));
            }
        };
        let core = self.clone();
        let listen = async move {
            // Shared memory raises an edge only once it has been found empty, so the read is first.
            while core.with(State::read_grant_requests).is_some() && edges.next().await {}
        };
        self.spawn("reading grant requests", listen).detach();
    }

    /// Takes a stream that the sender has opened. A stream that is not wanted is closed, and
    /// the sender sees that.
    pub(super) fn join_stream(
        self: &Arc<Self>,
        state: &mut State,
        epoch: Epoch,
        number: Option<u8>,
        pipe: Pipe,
    ) {
        let is_current = epoch == state.link().epoch() && state.link().is_open();
        let inputs = ReaderInputs {
            imports: &state.role.ipc.imports,
            has_window: state.machine.receiver.has_window(),
        };
        let next = state.next.as_mut().filter(|next| next.epoch == epoch);
        match (next.and_then(|next| next.path_set.streams_mut()), number) {
            (Some(streams), None | Some(0)) => _ = self.add_stream(streams, number, pipe, inputs),
            (Some(streams), Some(SINGLE_SOCKET)) => self.add_single_socket(streams, pipe, inputs),
            (None, Some(1..)) if is_current => {
                let Some(PathSet::Streams(streams)) = &mut state.path_set else {
                    return;
                };
                if state.role.is_source_unreadable {
                    streams.targets.mark_source_unreadable();
                }
                match self.add_stream(streams, number, pipe, inputs) {
                    Ok(true) => state.machine.receiver.add_path(),
                    Ok(false) => {}
                    // The sender may be using the stream already.
                    Err(error) => state.on_error(error.scoped(Scope::Path)),
                }
            }
            _ => {}
        }
        state.reply();
        let next = state.next.as_ref().and_then(|next| next.path_set.streams());
        if let Some(next) = next.filter(|it| !it.paths.is_empty() && it.control.is_some()) {
            let has_single_socket = next.has_single_socket;
            let event = RecvEvent::StreamsJoined { has_single_socket };
            self.handle(state, Event::Role(event));
        }
    }

    fn add_single_socket(&self, streams: &mut RecvStreams, pipe: Pipe, inputs: ReaderInputs) {
        if streams.control.is_some() || pipe.socket.is_local() {
            return;
        }
        let replies = pipe.other_direction();
        if matches!(self.add_stream(streams, Some(0), pipe, inputs), Ok(true)) {
            streams.control = Some(Control::of_receiver(replies));
            streams.has_single_socket = true;
        }
    }

    /// Paths are numbered alike at both ends, so they must join in order. Returns false if the
    /// stream is out of order, or was refused because this host lacks a resource.
    fn add_stream(
        &self,
        streams: &mut RecvStreams,
        number: Option<u8>,
        mut pipe: Pipe,
        inputs: ReaderInputs,
    ) -> Result<bool> {
        let path = number.map(|number| number & !OPTIONAL_STREAM);
        let is_in_turn = match path.map(usize::from) {
            Some(id) => id == streams.paths.len() && id <= MAX_BULK_STREAMS + RAILS,
            None => streams.control.is_none(),
        };
        if !is_in_turn {
            return Ok(false);
        }
        let targets = streams.targets.clone();
        if targets.is_source_unreadable() {
            pipe.refuse_pulls();
        }
        let (pool, base) = (&self.context.pool, &self.context.base);
        let permit = (path != number).then(|| pool.quota.permit(None));
        let read_by = permit.transpose().and_then(|permit| {
            pipe.permit = permit;
            self.reader_for(path, streams.maps, inputs.has_window, &pipe, &targets)
        });
        let socket = &pipe.socket;
        let reply = |reply| socket.send(&handshake::encode(&reply));
        let read_by = match read_by {
            Ok(read_by) => read_by,
            Err(error) => {
                let _ = reply(Reply::Refused((&error).into()));
                return Ok(false);
            }
        };
        let buffer = path.and(base.settings.socket_receive_buffer);
        // A firewall may forget an idle stream. This end writes little or nothing, so a full window
        // cannot be mistaken for silence here.
        (socket.fail_after_silence(base.peer_timeout))
            .and_then(|()| socket.set_buffers(None, buffer))
            .and_then(|()| reply(Reply::Welcome))
            .map_err(|cause| Error::os("take a stream", cause))?;
        let path: Box<dyn RecvPath> = match read_by {
            StreamReader::Control => {
                streams.control = Some(Control::of_receiver(pipe));
                return Ok(true);
            }
            StreamReader::Copier => {
                let copier = &self.context.copier;
                Box::new(copier.path(&base.runtime, pipe, targets, inputs.imports.clone())?)
            }
            StreamReader::Workers(reader) => Box::new(BulkRecv::new(pipe, reader, pool)?),
            StreamReader::Caller(reader) => Box::new(InlineRecv::new(pipe, reader)),
        };
        let has_ended = false;
        streams.paths.push(RecvStream { path, has_ended });
        Ok(true)
    }

    fn reader_for(
        &self,
        path: Option<u8>,
        maps: bool,
        has_window: bool,
        pipe: &Pipe,
        targets: &Arc<Targets>,
    ) -> Result<StreamReader> {
        let (context, pool) = (&self.context, &self.context.pool);
        Ok(match path {
            None => StreamReader::Control,
            Some(1) if maps => {
                context.copier.start(&context.base.runtime)?;
                StreamReader::Copier
            }
            Some(1..)
                if context.uses_workers(&self.device)? || has_window && pool.start().is_ok() =>
            {
                StreamReader::Workers(Reader::new(pipe, targets.clone(), true)?)
            }
            Some(_) => StreamReader::Caller(Reader::new(pipe, targets.clone(), false)?),
        })
    }
}

impl State {
    fn read_grant_requests(&mut self) {
        if let Some(PathSet::Streams(streams)) = &mut self.path_set
            && !streams.has_single_socket
            && let Some(control) = &mut streams.control
            && let Err(error) = control.read_all(|frame| self.machine.receiver.on_frame(frame))
        {
            self.on_error(error);
        }
        self.reply();
    }
}
