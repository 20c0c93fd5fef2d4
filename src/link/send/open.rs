//! Opens a path set at the sender, and moves the link to it.
//!
//! The steps are [`Core::propose_paths`], [`Core::finish_paths`] with the receiver's acceptance,
//! and [`State::switch_paths`] with its resume.

use std::sync::Arc;

use futures_lite::FutureExt;
use futures_lite::future::Boxed;

use super::lazy_streams::LazyStreams;
use super::path_set::{ChunkTrace, PathSet, SendStreams};
use super::{Core, Sending, State};
use crate::error::{Error, Result};
use crate::link::SINGLE_SOCKET;
use crate::link::path_set::NextPathSet;
use crate::link::shell::Role;
use crate::memory::RegistrationTargets;
use crate::protocol::Striping;
use crate::protocol::handshake::Side;
use crate::protocol::info::Fabric;
use crate::protocol::message::{Acceptance, Epoch, MigrationInfo, Proposal, Reject};
use crate::protocol::migration::Resume;
use crate::protocol::route::Candidate;
use crate::sys::limits;
use crate::telemetry::report::Transport;
use crate::transport::shm;
use crate::transport::stream::{self, Control, InlineSend};
use crate::transport::verbs::{self, SendRails, UnconnectedRail};

/// Why a path set could not be opened.
pub enum OpenError {
    /// One end holds GPU memory that cannot travel over TCP.
    NeedsRdma(Error),
    Failed(Error),
}

/// The sender's half of a path set, which waits for the receiver's acceptance.
pub struct ProposedPaths {
    epoch: Epoch,
    rails: Vec<Candidate>,
    how: MigrationInfo,
    /// `None` on streams, which are opened only once they are accepted.
    verbs: Option<ProposedRails>,
}

struct ProposedRails {
    unconnected: Vec<UnconnectedRail>,
    /// Registers the link's memory with the new adapters, while the receiver does the same.
    pinning: Boxed<Result<Result<()>>>,
}

impl From<Error> for OpenError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Reject> for OpenError {
    fn from(reject: Reject) -> Self {
        match reject {
            Reject::NeedsRdma(cause) => Self::NeedsRdma(cause.into()),
            Reject::Failed(cause) => Self::Failed(cause.into()),
        }
    }
}

impl Core {
    /// Returns the proposal to send. The registrar's `commit` or `withdraw` must follow, whatever
    /// the outcome.
    pub(super) async fn propose_paths(
        self: &Arc<Self>,
        epoch: Epoch,
        rails: &[Candidate],
        how: MigrationInfo,
    ) -> std::result::Result<(ProposedPaths, Proposal), OpenError> {
        let verbs = if rails[0].route.is_rdma() {
            Some(self.propose_rails(rails).await?)
        } else {
            let proposed = self.registrar.propose(RegistrationTargets::Streams);
            proposed.map_err(OpenError::NeedsRdma)?;
            None
        };
        let unconnected = verbs.iter().flat_map(|verbs| &verbs.unconnected);
        let proposal = Proposal {
            epoch,
            routes: rails.iter().map(|rail| rail.route).collect(),
            offers: unconnected.map(|it| it.offer.clone()).collect(),
            maps: self.maps_over(rails),
            how,
        };
        let proposed = ProposedPaths {
            epoch,
            rails: rails.to_vec(),
            how,
            verbs,
        };
        Ok((proposed, proposal))
    }

    /// Connects the paths that the receiver has accepted.
    pub(super) async fn finish_paths(
        &self,
        proposed: ProposedPaths,
        acceptance: &Acceptance,
    ) -> Result<NextPathSet<Sending>> {
        let (epoch, rails) = (proposed.epoch, &proposed.rails);
        let (path_set, detail) = match proposed.verbs {
            Some(verbs) => self.finish_rails(verbs, acceptance).await?,
            None => self.open_streams(epoch, rails, acceptance).await?,
        };
        Ok(NextPathSet {
            path_set,
            epoch,
            routes: rails.iter().map(|rail| rail.route).collect(),
            how: proposed.how,
            detail,
        })
    }

    async fn propose_rails(self: &Arc<Self>, rails: &[Candidate]) -> Result<ProposedRails> {
        let base = &self.services.base;
        let local_port = |rail: &Candidate| base.local_port(rail.route, Side::Sending);
        let local_ports = rails.iter().map(local_port).collect::<Result<Vec<_>>>()?;
        let adapters = local_ports.iter().map(|it| it.port.adapter.clone());
        (self.registrar).propose(RegistrationTargets::Adapters(adapters.collect()))?;
        let first_adapter = local_ports[0].port.adapter.name().to_owned();
        let mut unconnected = Vec::new();
        for local_port in local_ports {
            let (count, is_first) = (self.params.queue_pairs, unconnected.is_empty());
            unconnected
                .push(UnconnectedRail::new(local_port, count, is_first, self.role.class).await?);
        }
        let core = self.clone();
        let pin = move || core.registrar.register_existing();
        let pinning = base.runtime.offload_on(&first_adapter, pin).boxed();
        Ok(ProposedRails {
            unconnected,
            pinning,
        })
    }

    async fn finish_rails(
        &self,
        proposed: ProposedRails,
        acceptance: &Acceptance,
    ) -> Result<(PathSet, String)> {
        proposed.pinning.await??;
        if acceptance.endpoints.len() != proposed.unconnected.len() {
            return Err(Error::violation("an answer for other rails"));
        }
        let (mut rails, mut details) = (Vec::new(), Vec::new());
        for (offering, endpoint) in proposed.unconnected.into_iter().zip(&acceptance.endpoints) {
            let (rail, detail) = offering.finish(endpoint).await?;
            rails.push(rail);
            details.push(detail);
        }
        let striping = verbs::striping(&self.services.base.settings, self.params.queue_pairs);
        let striping = striping.for_rails(rails.len());
        let path_set = PathSet::Verbs(SendRails::new(rails, striping));
        Ok((path_set, details.join(" + ")))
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
        let settings = &self.services.base.settings;
        let (striping, most) = match rails[0].route.fabric {
            Fabric::Local => (shm::striping(), shm::MAX_BULK_STREAMS),
            _ => (stream::tcp_striping(settings), usize::MAX),
        };
        let count = self.params.bulk_streams.clamp(is_needed.into(), most);
        let (count, maps) = (count.next_multiple_of(rails.len()), self.maps_over(rails));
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
            has_workers: false,
        };
        Ok((PathSet::Streams(Box::new(streams)), detail))
    }

    fn maps_over(&self, rails: &[Candidate]) -> bool {
        self.params.may_use_cuda_ipc && rails[0].route.fabric == Fabric::Local
    }
}

impl State {
    /// Moves to the path set in `next`, and starts the replay. An error is fatal to the link.
    pub(super) fn switch_paths(&mut self, resume: &Resume) -> Result<()> {
        let Some(next) = &self.next else {
            return Err(Error::violation("a resume without a commit"));
        };
        let (striping, takes_eager, count) = match &next.path_set {
            PathSet::Verbs(rails) => (rails.striping, false, rails.count()),
            PathSet::Streams(streams) => (streams.striping, streams.takes_eager, 1),
        };
        let (routes, how) = (next.routes.clone(), next.how);
        self.role.sender.on_resume(resume, striping, takes_eager)?;
        Sending::collect(self);
        self.role.trace = ChunkTrace::new(self.stats.track.clone());
        for (rail, route) in routes.iter().enumerate().take(count) {
            self.role.add_path(rail, route.fabric.into());
        }
        self.stats.switch(routes, how);
        self.path_set = self.next.take().map(|next| next.path_set);
        self.role.settled_eager = self.role.sender.eager_count();
        self.request_bulk_streams();
        self.attention.raise();
        self.advance();
        Ok(())
    }
}

impl Sending {
    pub(super) fn add_path(&mut self, rail: usize, transport: Transport) {
        self.sender.add_path(rail);
        self.trace.add_path(rail, transport);
    }
}
