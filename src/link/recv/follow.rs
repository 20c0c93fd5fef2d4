//! The receiver's part in a migration: it makes the path set that the sender proposes, and moves to it
//! when the sender commits.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::flush::Flushers;
use super::path_set::PathSet;
use super::{Core, State};
use crate::device::Port;
use crate::error::{Error, Result, Scope};
use crate::link::life::closed_by_peer;
use crate::memory::RegistrationTargets;
use crate::peer::LinkHandler;
use crate::protocol::handshake::Side;
use crate::protocol::info::Fabric;
use crate::protocol::message::{
    Acceptance, Epoch, LinkMessage, Proposal, RdmaEndpoint, Reject, Report,
};
use crate::protocol::migration::{Commit, Resume};
use crate::protocol::{ExportId, RAILS};
use crate::runtime::Task;
use crate::sys::epoll::{HUNG_UP, READABLE};
use crate::sys::limits;
use crate::sys::staging::Export;
use crate::transport::stream::Pipe;
use crate::transport::{HostMemory, verbs};

pub struct Proposed {
    pub(super) epoch: Epoch,
    /// `None` while it is being made.
    pub(super) path_set: Option<PathSet>,
    _making: Option<Task<()>>,
}

impl LinkHandler for Core {
    fn handle_message(self: Arc<Self>, word: LinkMessage) {
        self.with(|state| {
            let outcome = match word {
                LinkMessage::Unshare(id) => {
                    self.unmap(state, id);
                    Ok(())
                }
                LinkMessage::Announce(number) => {
                    self.announced.fetch_max(number, Ordering::SeqCst);
                    self.wake();
                    Ok(())
                }
                _ if !state.life.is_good() => Ok(()),
                LinkMessage::BlockedReason(blocked_reason) => {
                    state.blocked_reason = blocked_reason;
                    Ok(())
                }
                LinkMessage::Propose(proposal) => self.consider(state, proposal),
                LinkMessage::Withdraw => {
                    self.registrar.withdraw();
                    state.proposed = None;
                    Ok(())
                }
                LinkMessage::QueryPsn(epoch) => {
                    let paths = state.path_set.paths.iter().filter(|_| epoch == state.epoch);
                    let psns = paths.map(|path| path.as_ref()?.psn_query());
                    self.send_message(LinkMessage::Psns(
                        epoch,
                        psns.map(Option::unwrap_or_default).collect(),
                    ));
                    Ok(())
                }
                LinkMessage::Commit(epoch, commit) => self.move_on(state, epoch, &commit),
                LinkMessage::SenderClosed { error, account } => {
                    state.life.end(closed_by_peer(error));
                    state.may_lack_done_sends = false;
                    state.attention.alarm();
                    account.map_or(Ok(()), |account| self.settle(state, &account))
                }
                _ => Err(Error::violation("a receiver's word")),
            };
            outcome.unwrap_or_else(|error| state.fail(error));
        });
    }

    fn join(self: Arc<Self>, epoch: Epoch, path: Option<u8>, pipe: Pipe) {
        self.take_stream(epoch, path, pipe);
        self.with(State::reply);
    }

    fn offer(self: Arc<Self>, share: ExportId, export: Export) {
        self.with(|state| self.take_offer(state, share, export));
    }

    fn prepare_exit(&self) -> bool {
        let Some(mut state) = self.state.try_lock() else {
            return false;
        };
        if let Some(state) = state.as_mut().filter(|it| it.path_set.replied_at.is_some()) {
            state.path_set.replied_at = None;
            state.reply();
        }
        let Some(state) = state.as_mut().filter(|it| it.may_owe_acks()) else {
            return true;
        };
        // A stream's acknowledgements either arrive, or make the sender fail over.
        if state.path_set.is_streamed() {
            return false;
        }
        let seen = state.receiver.watermark();
        if std::mem::replace(&mut state.path_set.told_seen, seen) != seen {
            self.send_message(LinkMessage::Exiting(seen));
        }
        true
    }

    fn on_peer_lost(self: Arc<Self>, cause: Error) {
        // The host may not call for a long time, and an exited sender's kernel will not wait.
        self.with(|state| {
            state.life.end(cause);
            state.attention.alarm();
        });
    }
}

impl Core {
    fn consider(self: &Arc<Self>, state: &mut State, proposal: Proposal) -> Result<()> {
        let (epoch, routes) = (proposal.epoch, &proposal.routes);
        let rdma_rails = routes.iter().filter(|route| route.is_rdma()).count();
        let is_allowed = match rdma_rails {
            0 if routes.iter().all(|route| route.fabric == Fabric::Local) => match proposal.maps {
                true => self.params.may_use_cuda_ipc,
                false => self.params.may_use_shm,
            },
            _ if proposal.maps => false,
            0 => self.params.may_use_tcp,
            _ => self.params.may_use_rdma && rdma_rails == routes.len(),
        };
        let is_sound = (1..=RAILS).contains(&routes.len()) && proposal.offers.len() == rdma_rails;
        if !is_allowed || !is_sound || epoch <= state.epoch {
            return Err(Error::violation("an impossible proposal"));
        }
        let mut proposed = Proposed {
            epoch,
            path_set: None,
            _making: None,
        };
        if rdma_rails > 0 {
            let core = self.clone();
            proposed._making = Some(self.services.base.runtime.spawn(async move {
                let made = core.make_verbs_path_set(proposal).await;
                let made = made.map_err(|error| Reject::Failed((&error).into()));
                core.with(|state| core.answer(state, epoch, made));
            }));
            state.proposed = Some(proposed);
            return Ok(());
        }
        state.proposed = Some(proposed);
        let path_set = PathSet {
            targets: Some(Arc::default()),
            maps: proposal.maps,
            routes: proposal.routes,
            how: proposal.how,
            ..PathSet::default()
        };
        let made = match self.registrar.propose(RegistrationTargets::Streams) {
            Ok(()) => Ok((path_set, Vec::new())),
            Err(error) => Err(Reject::NeedsRdma((&error).into())),
        };
        self.answer(state, epoch, made);
        Ok(())
    }

    async fn make_verbs_path_set(
        self: &Arc<Self>,
        proposal: Proposal,
    ) -> Result<(PathSet, Vec<RdmaEndpoint>)> {
        let base = &self.services.base;
        let local_ports = proposal
            .routes
            .iter()
            .map(|route| base.local_port(*route, Side::Receiving));
        let local_ports = local_ports.collect::<Result<Vec<_>>>()?;
        let ports: Vec<_> = local_ports
            .iter()
            .map(|local_port| local_port.port.clone())
            .collect();
        let adapters = ports.iter().map(|port| port.adapter.clone()).collect();
        self.registrar
            .propose(RegistrationTargets::Adapters(adapters))?;
        let core = self.clone();
        base.runtime
            .offload(move || core.registrar.register_existing())
            .await??;
        let (mut paths, mut endpoints, mut details) = (Vec::new(), Vec::new(), Vec::new());
        for (local_port, offer) in local_ports.into_iter().zip(&proposal.offers) {
            let (count, is_first) = (self.params.queue_pairs, paths.is_empty());
            let (rail, endpoint) = verbs::answer(local_port, count, is_first, offer).await?;
            paths.extend(rail.paths.into_iter().map(Some));
            details.push(rail.detail);
            endpoints.push(endpoint);
        }
        let path_set = PathSet {
            paths,
            ports,
            routes: proposal.routes,
            how: proposal.how,
            detail: format!("; {}", details.join(" + ")),
            ..PathSet::default()
        };
        Ok((path_set, endpoints))
    }

    fn answer(
        &self,
        state: &mut State,
        epoch: Epoch,
        made: std::result::Result<(PathSet, Vec<RdmaEndpoint>), Reject>,
    ) {
        let Some(proposed) = state.proposed.as_mut().filter(|it| it.epoch == epoch) else {
            return;
        };
        let answer = made.map(|(path_set, endpoints)| {
            proposed.path_set = Some(path_set);
            Acceptance {
                seen: state.receiver.watermark(),
                stages: self.device.takes_gpu_memory(),
                wants_single_socket: limits::are_descriptors_scarce(),
                endpoints,
            }
        });
        self.send_message(LinkMessage::Answer(epoch, answer));
    }

    fn move_on(self: &Arc<Self>, state: &mut State, epoch: Epoch, commit: &Commit) -> Result<()> {
        let proposed = state.proposed.take().filter(|it| it.epoch == epoch);
        let is_whole = |path_set: &PathSet| {
            !path_set.paths.is_empty() && path_set.control.is_some() == path_set.is_streamed()
        };
        let path_set = proposed.and_then(|it| it.path_set).filter(is_whole);
        let path_set =
            path_set.ok_or_else(|| Error::violation("a commit to paths that were not made"))?;
        let is_first = state.epoch == 0;
        let is_in_reach = self.registrar.commit();
        state
            .tally
            .switch(&path_set.routes[0], state.receiver.bytes_received());
        state.epoch = epoch;
        let resume = self.replace_path_set(state, path_set, commit)?;
        state.path_set.tell_seen(state.receiver.watermark());
        state.note_move();
        if let Err(error) = is_in_reach {
            // Ahead of the resume, so that the sender never uses keys that were not made.
            state.reported = Report::Broken((&error).into());
            self.send_message(LinkMessage::Report(epoch, state.reported.clone()));
            state.on_error(error);
        }
        self.send_message(LinkMessage::Resume(epoch, resume));
        self.hear_grant_requests(state);
        state.reply();
        state.attention.raise();

        let path_set = &state.path_set;
        let is_foreign = path_set
            .routes
            .iter()
            .any(|route| !self.device.nics().contains(route.to.nic));
        let flushers = self.flushers_for(epoch, path_set.ports.clone(), is_foreign);
        state.flushers.replace_rails(flushers);
        if is_first {
            let (transport, routes) = (
                path_set.routes[0].transport(),
                self.session.describe(&path_set.routes),
            );
            log::info!(
                "receiving from {} over {transport} ({routes}{})",
                self.host,
                path_set.detail
            );
        }
        Ok(())
    }

    /// Takes the account of a sender that has closed the link.
    fn settle(&self, state: &mut State, account: &Commit) -> Result<()> {
        self.replace_path_set(state, PathSet::default(), account)?;
        state.life.expire(Duration::ZERO);
        Ok(())
    }

    fn replace_path_set(
        &self,
        state: &mut State,
        path_set: PathSet,
        commit: &Commit,
    ) -> Result<Resume> {
        let (was_on_verbs, takes_eager) =
            (!state.path_set.ports.is_empty(), path_set.is_streamed());
        state.collect();
        let arrivals = state.arrivals_before_migration();
        let resume = state.receiver.on_commit(commit, takes_eager, || {
            let old = std::mem::replace(&mut state.path_set, path_set).targets;
            if let (Some(old), Some(new)) = (old, &state.path_set.targets)
                && old.is_source_unreadable()
            {
                new.find_source_unreadable();
            }
            // SAFETY: buffers come only through `receive`, whose caller promises this, and releasing
            // one that is unfilled fails the link.
            unsafe { HostMemory::new(state.path_set.approach()) }
        });
        state
            .path_set
            .paths
            .iter()
            .for_each(|_| state.receiver.add_path());
        (state.broken, state.reported) = (None, Report::Flowing);
        if was_on_verbs {
            self.flush_old_paths(state, &arrivals);
        }
        state.receiver.note_migration();
        resume
    }

    /// The sender may ask for grants while the host is not calling.
    fn hear_grant_requests(self: &Arc<Self>, state: &mut State) {
        let (path_set, runtime) = (&state.path_set, &self.services.base.runtime);
        let Some(control) = path_set
            .control
            .as_ref()
            .filter(|_| !path_set.has_single_socket)
        else {
            return;
        };
        let (watch, mut edges) = match runtime.watch(control.as_raw_fd(), READABLE | HUNG_UP) {
            Ok(watched) => watched,
            Err(cause) => {
                return state.on_error(Error::os("watch a stream", cause).scoped(Scope::Path));
            }
        };
        state.path_set.watch = Some(watch);
        let core = self.clone();
        let listen = async move {
            // Shared memory raises an edge only once it has been found empty.
            let mut is_first = true;
            while std::mem::take(&mut is_first) || edges.next().await {
                core.with(|state| {
                    let control = state.path_set.control.as_mut();
                    match control.map(|it| it.read_all(|frame| state.receiver.on_frame(frame))) {
                        Some(Err(error)) => state.on_error(error),
                        _ => state.reply(),
                    }
                });
            }
        };
        runtime.spawn(listen).detach();
    }

    fn flushers_for(
        self: &Arc<Self>,
        epoch: Epoch,
        ports: Vec<Arc<Port>>,
        is_foreign: bool,
    ) -> Flushers {
        let base = &self.services.base;
        let ports = if base.settings.flush_disable {
            Vec::new()
        } else {
            ports
        };
        if !ports.is_empty() && self.registrar.has_had_gpu_memory() {
            let (core, runtime) = (self.clone(), base.runtime.clone());
            let make = async move {
                let maker = core.clone();
                if let Err(error) = runtime
                    .offload(move || maker.make_flushers())
                    .await
                    .and_then(|made| made)
                {
                    core.with(|state| {
                        (state.epoch == epoch).then(|| state.on_error(error.scoped(Scope::Path)))
                    });
                }
            };
            base.runtime.spawn(make).detach();
        }
        Flushers::new(epoch, ports, is_foreign)
    }
}
