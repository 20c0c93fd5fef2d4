//! Opens the path set that the sender proposes, and moves the link to it.
//!
//! The steps are [`Core::check_proposal`], [`Core::open_paths`], [`Core::accept_paths`], on streams
//! [`Core::join_stream`] for each that the sender opens, and after the commit and the fence
//! [`Core::switch_paths`] and [`Core::start_paths`].

use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::path_set::{PathSet, RecvStream, RecvStreams};
use super::{Core, Receiving, State};
use crate::error::{Error, Result, Scope};
use crate::link::path_set::NextPathSet;
use crate::link::{OPTIONAL_STREAM, SINGLE_SOCKET};
use crate::memory::RegistrationTargets;
use crate::protocol::RAILS;
use crate::protocol::handshake::{self, Reply, Side};
use crate::protocol::info::Fabric;
use crate::protocol::message::{Acceptance, Epoch, Proposal, RdmaEndpoint, Reject};
use crate::protocol::migration::{Commit, Resume};
use crate::sys::epoll::{HUNG_UP, READABLE};
use crate::sys::limits;
use crate::transport::cuda_ipc::Imports;
use crate::transport::stream::{
    BulkRecv, Control, InlineRecv, MAX_BULK_STREAMS, Pipe, Reader, Targets,
};
use crate::transport::verbs::{self, RecvRails};
use crate::transport::{HostMemory, RecvPath};

/// A path set that waits for [`Core::accept_paths`].
pub struct OpenedPaths {
    next: NextPathSet<Receiving>,
    endpoints: Vec<RdmaEndpoint>,
}

/// What will read a stream. It has all that it needs of this host, so the stream can be welcomed.
enum Driver {
    Control,
    Copier,
    Workers(Reader),
    Caller(Reader),
}

impl Core {
    /// Refuses a proposal that no correct sender makes. The caller checks the epoch.
    pub(super) fn check_proposal(&self, proposal: &Proposal) -> Result<()> {
        let routes = &proposal.routes;
        let rdma_rails = routes.iter().filter(|route| route.is_rdma()).count();
        let is_local = routes.iter().all(|route| route.fabric == Fabric::Local);
        let is_allowed = if proposal.maps {
            is_local && self.params.may_use_cuda_ipc
        } else if is_local {
            self.params.may_use_shm
        } else if rdma_rails == 0 {
            self.params.may_use_tcp
        } else {
            self.params.may_use_rdma && rdma_rails == routes.len()
        };
        let is_sound = (1..=RAILS).contains(&routes.len()) && proposal.offers.len() == rdma_rails;
        if !is_allowed || !is_sound {
            return Err(Error::violation("an impossible proposal"));
        }
        Ok(())
    }

    /// Opens the paths of a proposal that has been checked. The registrar's `commit` or `withdraw`
    /// must follow, whatever the outcome.
    pub(super) async fn open_paths(
        self: &Arc<Self>,
        proposal: Proposal,
    ) -> std::result::Result<OpenedPaths, Reject> {
        let (path_set, detail, endpoints) = if proposal.routes[0].is_rdma() {
            let opened = self.open_rails(&proposal).await;
            opened.map_err(|error| Reject::Failed((&error).into()))?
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
            path_set,
            epoch: proposal.epoch,
            routes: proposal.routes,
            how: proposal.how,
            detail,
        };
        Ok(OpenedPaths { next, endpoints })
    }

    async fn open_rails(
        self: &Arc<Self>,
        proposal: &Proposal,
    ) -> Result<(PathSet, String, Vec<RdmaEndpoint>)> {
        let (base, routes) = (&self.services.base, proposal.routes.iter());
        let local_ports = routes.map(|route| base.local_port(*route, Side::Receiving));
        let local_ports = local_ports.collect::<Result<Vec<_>>>()?;
        let adapters = local_ports.iter().map(|it| it.port.adapter.clone());
        (self.registrar).propose(RegistrationTargets::Adapters(adapters.collect()))?;
        let core = self.clone();
        let pin = move || core.registrar.register_existing();
        base.runtime
            .offload_on(local_ports[0].port.adapter.name(), pin)
            .await??;
        let (mut rails, mut details, mut endpoints) = (Vec::new(), Vec::new(), Vec::new());
        for (local_port, offer) in local_ports.into_iter().zip(&proposal.offers) {
            let (count, is_first) = (self.params.queue_pairs, rails.is_empty());
            let (rail, detail, endpoint) =
                verbs::accept_rail(local_port, count, is_first, offer).await?;
            rails.push(rail);
            details.push(detail);
            endpoints.push(endpoint);
        }
        let path_set = PathSet::Verbs(RecvRails::new(rails));
        Ok((path_set, format!("; {}", details.join(" + ")), endpoints))
    }

    /// Puts the paths in `state.next`, where streams can join them, and returns the answer to send.
    pub(super) fn accept_paths(&self, state: &mut State, opened: OpenedPaths) -> Acceptance {
        state.next = Some(opened.next);
        Acceptance {
            seen: state.role.receiver.watermark(),
            stages: self.device.takes_gpu_memory(),
            wants_single_socket: limits::are_descriptors_scarce(),
            endpoints: opened.endpoints,
        }
    }

    /// Takes the sender's commit, and moves to the paths in `state.next`. The old paths must have
    /// been fenced. An error is fatal to the link.
    pub(super) fn switch_paths(
        self: &Arc<Self>,
        state: &mut State,
        epoch: Epoch,
        commit: &Commit,
    ) -> Result<Resume> {
        let is_ready = |next: &mut NextPathSet<Receiving>| {
            let is_whole = |it: &RecvStreams| !it.paths.is_empty() && it.control.is_some();
            next.epoch == epoch && next.path_set.streams().is_none_or(is_whole)
        };
        let Some(next) = state.next.take_if(is_ready) else {
            return Err(Error::violation("a commit to paths that were not made"));
        };
        state.epoch = epoch;
        let ports = match &next.path_set {
            PathSet::Verbs(rails) => rails.ports(),
            PathSet::Streams(_) => Vec::new(),
        };
        let resume = self.take_commit(state, Some(next.path_set), commit)?;
        let seen = state.role.receiver.watermark();
        if let Some(streams) = state.streams() {
            streams.send_watermark(seen);
        }
        let routes = next.routes;
        self.replace_flushers(state, ports, &routes);
        if state.stats.routes.is_empty() {
            log::info!(
                "receiving from {} over {} ({}{})",
                self.host,
                routes[0].transport(),
                self.session.describe(&routes),
                next.detail
            );
        }
        state.note_migration(routes, next.how);
        Ok(resume)
    }

    /// Takes the sender's word on what the old paths delivered, which must have been fenced. There
    /// is no `path_set` to move to if the sender has closed the link.
    pub(super) fn take_commit(
        self: &Arc<Self>,
        state: &mut State,
        path_set: Option<PathSet>,
        commit: &Commit,
    ) -> Result<Resume> {
        assert!(state.path_set.is_none(), "the old paths come first");
        let (targets, adapter_slots, count) = match &path_set {
            Some(PathSet::Verbs(it)) => (None, it.adapter_slots.clone(), it.adapter_slots.len()),
            Some(PathSet::Streams(it)) => (Some(it.targets.clone()), Vec::new(), it.paths.len()),
            None => (None, Vec::new(), 0),
        };
        state.path_set = path_set;
        state.broken = None;
        let (takes_eager, arrivals) = (targets.is_some(), state.arrivals_before_migration());
        // SAFETY: buffers come only through `receive`, whose caller lends them, and releasing one
        // that is unfilled fails the link.
        let memory = || unsafe { HostMemory::new(targets, adapter_slots) };
        let resume = state.role.receiver.on_commit(commit, takes_eager, memory);
        for _ in 0..count {
            state.role.receiver.add_path();
        }
        if state.stats.routes.iter().any(|route| route.is_rdma()) {
            self.flush_old_paths(state, &arrivals);
        }
        state.role.receiver.note_migration();
        resume
    }

    /// Starts to answer on the new paths, once the resume has been sent.
    pub(super) fn start_paths(self: &Arc<Self>, state: &mut State) {
        self.watch_grant_requests(state);
        state.reply();
        state.attention.raise();
    }

    /// The sender may ask for grants while the host is not calling.
    fn watch_grant_requests(self: &Arc<Self>, state: &mut State) {
        let runtime = &self.services.base.runtime;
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
        runtime.spawn(listen).detach();
    }

    /// Takes a stream that the sender has opened. One that is not wanted is closed, which the
    /// sender sees.
    pub(super) fn join_stream(
        &self,
        state: &mut State,
        epoch: Epoch,
        number: Option<u8>,
        pipe: Pipe,
    ) {
        let imports = &state.role.ipc.imports;
        let next = state.next.as_mut().filter(|next| next.epoch == epoch);
        match (next.and_then(|next| next.path_set.streams_mut()), number) {
            (Some(streams), None | Some(0)) => _ = self.add_stream(streams, number, pipe, imports),
            (Some(streams), Some(SINGLE_SOCKET)) => self.add_single_socket(streams, pipe, imports),
            (None, Some(1..)) if epoch == state.epoch && state.life.is_good() => {
                let Some(PathSet::Streams(streams)) = &mut state.path_set else {
                    return;
                };
                if state.role.is_source_unreadable {
                    streams.targets.find_source_unreadable();
                }
                match self.add_stream(streams, number, pipe, imports) {
                    Ok(true) => state.role.receiver.add_path(),
                    Ok(false) => {}
                    // The sender may be using the stream already.
                    Err(error) => state.on_error(error.scoped(Scope::Path)),
                }
            }
            _ => {}
        }
        state.reply();
    }

    fn add_single_socket(&self, streams: &mut RecvStreams, pipe: Pipe, imports: &Arc<Imports>) {
        if streams.control.is_some() || pipe.socket.is_local() {
            return;
        }
        let replies = pipe.other_direction();
        if matches!(self.add_stream(streams, Some(0), pipe, imports), Ok(true)) {
            streams.control = Some(Control::of_receiver(replies));
            streams.has_single_socket = true;
        }
    }

    /// Paths are numbered alike at both ends, so they must join in order. False if it is not this
    /// stream's turn, or if the stream was refused because this host has run short of something.
    fn add_stream(
        &self,
        streams: &mut RecvStreams,
        number: Option<u8>,
        mut pipe: Pipe,
        imports: &Arc<Imports>,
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
        let (pool, base) = (&self.services.pool, &self.services.base);
        let permit = (path != number).then(|| pool.quota.permit(None));
        let driver = permit.transpose().and_then(|permit| {
            pipe.permit = permit;
            self.driver_for(path, streams.maps, &pipe, &targets)
        });
        let socket = &pipe.socket;
        let reply = |reply| socket.send(&handshake::encode(&reply));
        let driver = match driver {
            Ok(driver) => driver,
            Err(error) => {
                let _ = reply(Reply::Refused((&error).into()));
                return Ok(false);
            }
        };
        let buffer = base
            .settings
            .socket_receive_buffer
            .filter(|_| path.is_some());
        // A firewall may forget an idle stream. This end writes little or nothing, so a full window
        // cannot be mistaken for silence here.
        (socket.fail_after_silence(base.peer_timeout))
            .and_then(|()| socket.set_buffers(None, buffer))
            .and_then(|()| reply(Reply::Welcome))
            .map_err(|cause| Error::os("take a stream", cause))?;
        streams.has_workers |= matches!(driver, Driver::Copier | Driver::Workers(_));
        let path: Box<dyn RecvPath> = match driver {
            Driver::Control => {
                streams.control = Some(Control::of_receiver(pipe));
                return Ok(true);
            }
            Driver::Copier => {
                let copier = &self.services.copier;
                Box::new(copier.path(&base.runtime, pipe, targets, imports.clone())?)
            }
            Driver::Workers(reader) => Box::new(BulkRecv::new(pipe, reader, pool)?),
            Driver::Caller(reader) => Box::new(InlineRecv::new(pipe, reader)),
        };
        let has_ended = false;
        streams.paths.push(RecvStream { path, has_ended });
        Ok(true)
    }

    fn driver_for(
        &self,
        path: Option<u8>,
        maps: bool,
        pipe: &Pipe,
        targets: &Arc<Targets>,
    ) -> Result<Driver> {
        let services = &self.services;
        Ok(match path {
            None => Driver::Control,
            Some(1) if maps => {
                services.copier.start(&services.base.runtime)?;
                Driver::Copier
            }
            Some(1..) if services.uses_workers(&self.device)? => {
                Driver::Workers(Reader::new(pipe, targets.clone(), true)?)
            }
            Some(_) => Driver::Caller(Reader::new(pipe, targets.clone(), false)?),
        })
    }
}

impl State {
    fn read_grant_requests(&mut self) {
        if let Some(PathSet::Streams(streams)) = &mut self.path_set
            && let Some(control) = streams
                .control
                .as_mut()
                .filter(|_| !streams.has_single_socket)
            && let Err(error) = control.read_all(|frame| self.role.receiver.on_frame(frame))
        {
            self.on_error(error);
        }
        self.reply();
    }
}
