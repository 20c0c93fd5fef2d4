//! The receiver's part in a handover: it makes the weave that the sender proposes, and moves to it
//! when the sender commits.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::flush::Flushers;
use super::weave::Weave;
use super::{Core, State};
use crate::device::Port;
use crate::error::{Error, Result, Scope};
use crate::link::life::closed_by_peer;
use crate::memory::Reach;
use crate::peer::Correspondent;
use crate::protocol::card::Fabric;
use crate::protocol::handover::{Commit, Resume};
use crate::protocol::handshake::Side;
use crate::protocol::message::{
    Acceptance, Epoch, Objection, Proposal, RdmaEndpoint, Report, Word,
};
use crate::protocol::{LANES, ShareId};
use crate::runtime::Task;
use crate::sys::epoll::{HUNG_UP, READABLE};
use crate::sys::limits;
use crate::sys::staging::Export;
use crate::transport::stream::Pipe;
use crate::transport::{HostMemory, verbs};

pub struct Proposed {
    pub(super) epoch: Epoch,
    /// `None` while it is being made.
    pub(super) weave: Option<Weave>,
    _making: Option<Task<()>>,
}

impl Correspondent for Core {
    fn hear(self: Arc<Self>, word: Word) {
        self.with(|state| {
            let outcome = match word {
                Word::Unshare(id) => {
                    self.unmap(state, id);
                    Ok(())
                }
                Word::Announce(number) => {
                    self.announced.fetch_max(number, Ordering::SeqCst);
                    self.wake();
                    Ok(())
                }
                _ if !state.life.is_good() => Ok(()),
                Word::Holdup(holdup) => {
                    state.holdup = holdup;
                    Ok(())
                }
                Word::Propose(proposal) => self.consider(state, proposal),
                Word::Withdraw => {
                    self.registrar.withdraw();
                    state.proposed = None;
                    Ok(())
                }
                Word::Sound(epoch) => {
                    let paths = state.weave.paths.iter().filter(|_| epoch == state.epoch);
                    let soundings = paths.map(|path| path.as_ref()?.sounding());
                    self.say(Word::Soundings(
                        epoch,
                        soundings.map(Option::unwrap_or_default).collect(),
                    ));
                    Ok(())
                }
                Word::Commit(epoch, commit) => self.move_on(state, epoch, &commit),
                Word::SenderClosed { error, account } => {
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

    fn offer(self: Arc<Self>, share: ShareId, export: Export) {
        self.with(|state| self.take_offer(state, share, export));
    }

    fn prepare_exit(&self) -> bool {
        let Some(mut state) = self.state.try_lock() else {
            return false;
        };
        if let Some(state) = state.as_mut().filter(|it| it.weave.replied_at.is_some()) {
            state.weave.replied_at = None;
            state.reply();
        }
        let Some(state) = state.as_mut().filter(|it| it.may_owe_acks()) else {
            return true;
        };
        // A stream's acknowledgements either arrive, or make the sender fail over.
        if state.weave.is_streamed() {
            return false;
        }
        let seen = state.receiver.seen();
        if std::mem::replace(&mut state.weave.told_seen, seen) != seen {
            self.say(Word::Exiting(seen));
        }
        true
    }

    fn mourn(self: Arc<Self>, cause: Error) {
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
        let rdma_lanes = routes.iter().filter(|route| route.is_rdma()).count();
        let is_allowed = match rdma_lanes {
            0 if routes.iter().all(|route| route.fabric == Fabric::Local) => match proposal.maps {
                true => self.accord.may_use_cuda_ipc,
                false => self.accord.may_use_shm,
            },
            _ if proposal.maps => false,
            0 => self.accord.may_use_tcp,
            _ => self.accord.may_use_rdma && rdma_lanes == routes.len(),
        };
        let is_sound = (1..=LANES).contains(&routes.len()) && proposal.offers.len() == rdma_lanes;
        if !is_allowed || !is_sound || epoch <= state.epoch {
            return Err(Error::violation("an impossible proposal"));
        }
        let mut proposed = Proposed {
            epoch,
            weave: None,
            _making: None,
        };
        if rdma_lanes > 0 {
            let core = self.clone();
            proposed._making = Some(self.services.base.runtime.spawn(async move {
                let made = core.make_verbs_weave(proposal).await;
                let made = made.map_err(|error| Objection::Failed((&error).into()));
                core.with(|state| core.answer(state, epoch, made));
            }));
            state.proposed = Some(proposed);
            return Ok(());
        }
        state.proposed = Some(proposed);
        let weave = Weave {
            targets: Some(Arc::default()),
            maps: proposal.maps,
            routes: proposal.routes,
            how: proposal.how,
            ..Weave::default()
        };
        let made = match self.registrar.propose(Reach::Streams) {
            Ok(()) => Ok((weave, Vec::new())),
            Err(error) => Err(Objection::NeedsRdma((&error).into())),
        };
        self.answer(state, epoch, made);
        Ok(())
    }

    async fn make_verbs_weave(
        self: &Arc<Self>,
        proposal: Proposal,
    ) -> Result<(Weave, Vec<RdmaEndpoint>)> {
        let base = &self.services.base;
        let sites = proposal
            .routes
            .iter()
            .map(|route| base.site(*route, Side::Receiving));
        let sites = sites.collect::<Result<Vec<_>>>()?;
        let ports: Vec<_> = sites.iter().map(|site| site.port.clone()).collect();
        let adapters = ports.iter().map(|port| port.adapter.clone()).collect();
        self.registrar.propose(Reach::Adapters(adapters))?;
        let core = self.clone();
        base.runtime
            .offload(move || core.registrar.catch_up())
            .await??;
        let (mut paths, mut endpoints, mut details) = (Vec::new(), Vec::new(), Vec::new());
        for (site, offer) in sites.into_iter().zip(&proposal.offers) {
            let (count, is_first) = (self.accord.queue_pairs, paths.is_empty());
            let (lane, endpoint) = verbs::answer(site, count, is_first, offer).await?;
            paths.extend(lane.paths.into_iter().map(Some));
            details.push(lane.detail);
            endpoints.push(endpoint);
        }
        let weave = Weave {
            paths,
            ports,
            routes: proposal.routes,
            how: proposal.how,
            detail: format!("; {}", details.join(" + ")),
            ..Weave::default()
        };
        Ok((weave, endpoints))
    }

    fn answer(
        &self,
        state: &mut State,
        epoch: Epoch,
        made: std::result::Result<(Weave, Vec<RdmaEndpoint>), Objection>,
    ) {
        let Some(proposed) = state.proposed.as_mut().filter(|it| it.epoch == epoch) else {
            return;
        };
        let answer = made.map(|(weave, endpoints)| {
            proposed.weave = Some(weave);
            Acceptance {
                seen: state.receiver.seen(),
                stages: self.device.takes_gpu_memory(),
                wants_single_socket: limits::are_descriptors_scarce(),
                endpoints,
            }
        });
        self.say(Word::Answer(epoch, answer));
    }

    fn move_on(self: &Arc<Self>, state: &mut State, epoch: Epoch, commit: &Commit) -> Result<()> {
        let proposed = state.proposed.take().filter(|it| it.epoch == epoch);
        let is_whole = |weave: &Weave| {
            !weave.paths.is_empty() && weave.control.is_some() == weave.is_streamed()
        };
        let weave = proposed.and_then(|it| it.weave).filter(is_whole);
        let weave =
            weave.ok_or_else(|| Error::violation("a commit to paths that were not made"))?;
        let is_first = state.epoch == 0;
        let is_in_reach = self.registrar.commit();
        state
            .tally
            .switch(&weave.routes[0], state.receiver.bytes_received());
        state.epoch = epoch;
        let resume = self.replace_weave(state, weave, commit)?;
        state.weave.tell_seen(state.receiver.seen());
        state.note_move();
        if let Err(error) = is_in_reach {
            // Ahead of the resume, so that the sender never uses keys that were not made.
            state.reported = Report::Broken((&error).into());
            self.say(Word::Report(epoch, state.reported.clone()));
            state.suffer(error);
        }
        self.say(Word::Resume(epoch, resume));
        self.hear_pleas(state);
        state.reply();
        state.attention.raise();

        let weave = &state.weave;
        let is_foreign = weave
            .routes
            .iter()
            .any(|route| !self.device.nics().contains(route.to.nic));
        let flushers = self.flushers_for(epoch, weave.ports.clone(), is_foreign);
        state.flushers.replace_lanes(flushers);
        if is_first {
            let (transport, routes) = (
                weave.routes[0].transport(),
                self.relation.describe(&weave.routes),
            );
            log::info!(
                "receiving from {} over {transport} ({routes}{})",
                self.host,
                weave.detail
            );
        }
        Ok(())
    }

    /// Takes the account of a sender that has closed the link.
    fn settle(&self, state: &mut State, account: &Commit) -> Result<()> {
        self.replace_weave(state, Weave::default(), account)?;
        state.life.expire(Duration::ZERO);
        Ok(())
    }

    fn replace_weave(&self, state: &mut State, weave: Weave, commit: &Commit) -> Result<Resume> {
        let (was_on_verbs, takes_eager) = (!state.weave.ports.is_empty(), weave.is_streamed());
        state.collect();
        let arrivals = state.arrivals_before_handover();
        let resume = state.receiver.on_commit(commit, takes_eager, || {
            let old = std::mem::replace(&mut state.weave, weave).targets;
            if let (Some(old), Some(new)) = (old, &state.weave.targets)
                && old.is_source_unreadable()
            {
                new.find_source_unreadable();
            }
            // SAFETY: buffers come only through `receive`, whose caller promises this, and releasing
            // one that is unfilled fails the link.
            unsafe { HostMemory::new(state.weave.approach()) }
        });
        state
            .weave
            .paths
            .iter()
            .for_each(|_| state.receiver.add_path());
        (state.broken, state.reported) = (None, Report::Flowing);
        if was_on_verbs {
            self.flush_old_paths(state, &arrivals);
        }
        state.receiver.note_handover();
        resume
    }

    /// The sender may ask for grants while the host is not calling.
    fn hear_pleas(self: &Arc<Self>, state: &mut State) {
        let (weave, runtime) = (&state.weave, &self.services.base.runtime);
        let Some(control) = weave.control.as_ref().filter(|_| !weave.has_single_socket) else {
            return;
        };
        let (watch, mut edges) = match runtime.watch(control.as_raw_fd(), READABLE | HUNG_UP) {
            Ok(watched) => watched,
            Err(cause) => {
                return state.suffer(Error::os("watch a stream", cause).scoped(Scope::Path));
            }
        };
        state.weave.watch = Some(watch);
        let core = self.clone();
        let listen = async move {
            // Shared memory raises an edge only once it has been found empty.
            let mut is_first = true;
            while std::mem::take(&mut is_first) || edges.next().await {
                core.with(|state| {
                    let control = state.weave.control.as_mut();
                    match control.map(|it| it.read_all(|frame| state.receiver.on_frame(frame))) {
                        Some(Err(error)) => state.suffer(error),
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
                        (state.epoch == epoch).then(|| state.suffer(error.scoped(Scope::Path)))
                    });
                }
            };
            base.runtime.spawn(make).detach();
        }
        Flushers::new(epoch, ports, is_foreign)
    }
}
