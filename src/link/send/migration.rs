//! The sender's part in making a new path set and moving to it. The old one is used until the new one
//! stands.

use std::sync::Arc;

use super::path_set::{Growth, PathSet};
use super::{Core, State, Trouble};
use crate::error::{Error, Result};
use crate::link::SINGLE_SOCKET;
use crate::link::stall::Stalls;
use crate::memory::RegistrationTargets;
use crate::protocol::Striping;
use crate::protocol::handshake::Side;
use crate::protocol::info::Fabric;
use crate::protocol::message::{
    Acceptance, Epoch, LinkMessage, MigrationInfo, Proposal, RdmaOffer, Reject,
};
use crate::protocol::migration::RecvWatermark;
use crate::protocol::route::Candidate;
use crate::runtime::until;
use crate::sys::limits;
use crate::telemetry::trace::{Step, Track};
use crate::transport::shm;
use crate::transport::stream::{self, Control, ExpressSend};
use crate::transport::verbs::{self, Offering};

/// Why a path set could not be made.
pub enum Setback {
    /// One end holds GPU memory that cannot travel over TCP.
    NeedsRdma(Error),
    Failed(Error),
}

/// A path set that both ends have made.
pub struct Prepared {
    epoch: Epoch,
    path_set: PathSet,
    seen: RecvWatermark,
    how: MigrationInfo,
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Core {
    /// [`Core::commit`] or [`Core::withdraw`] must follow, whatever the outcome.
    pub(super) async fn prepare(
        self: &Arc<Self>,
        epoch: Epoch,
        rails: &[Candidate],
        how: MigrationInfo,
    ) -> std::result::Result<Prepared, Setback> {
        let (path_set, seen) = match rails[0].route.is_rdma() {
            true => self.prepare_verbs(epoch, rails, how).await?,
            false => self.prepare_streams(epoch, rails, how).await?,
        };
        Ok(Prepared {
            epoch,
            path_set,
            seen,
            how,
        })
    }

    pub(super) fn withdraw(&self) {
        self.registrar.withdraw();
        self.send_message(LinkMessage::Withdraw);
    }

    /// Returns the new path set's detail for the log. Mail is never lost, so this ends only with the
    /// receiver's answer or with the link.
    pub(super) async fn commit(&self, prepared: Prepared) -> Result<String> {
        let Prepared {
            epoch,
            mut path_set,
            seen,
            how,
        } = prepared;
        self.with(|state| {
            state.advance();
            if state.life.is_good() {
                state.leave_path_set();
                state.next_control = path_set.control.take();
                state.meter.track.record(|| Step::PathsLeft);
                state.trouble = Trouble::default();
                state.epoch = epoch;
                if let Err(error) = self.registrar.commit() {
                    state.on_error(error);
                }
                self.send_message(LinkMessage::Commit(epoch, state.sender.commit(seen)));
            }
        });
        let resume = self.answer(|word| match word {
            LinkMessage::Resume(resumed, resume) if resumed == epoch => Some(resume),
            _ => None,
        });
        let (resume, detail) = (resume.await?, path_set.detail.clone());
        self.with(|state| {
            let outcome = match state.life.failure() {
                None => state
                    .sender
                    .on_resume(&resume, path_set.striping, path_set.takes_eager),
                Some(_) => return,
            };
            match outcome {
                Ok(()) => state.take_up(path_set, how),
                Err(error) => state.fail(error),
            }
        });
        self.changed.notify(usize::MAX);
        Ok(detail)
    }

    async fn prepare_verbs(
        self: &Arc<Self>,
        epoch: Epoch,
        rails: &[Candidate],
        how: MigrationInfo,
    ) -> std::result::Result<(PathSet, RecvWatermark), Setback> {
        let base = &self.services.base;
        let local_ports = rails
            .iter()
            .map(|rail| base.local_port(rail.route, Side::Sending));
        let local_ports = local_ports.collect::<Result<Vec<_>>>()?;
        let adapters = local_ports
            .iter()
            .map(|local_port| local_port.port.adapter.clone())
            .collect();
        self.registrar
            .propose(RegistrationTargets::Adapters(adapters))?;
        let mut offerings = Vec::new();
        for local_port in local_ports {
            let (count, is_first) = (self.params.queue_pairs, offerings.is_empty());
            offerings.push(Offering::new(local_port, count, is_first, self.class).await?);
        }
        self.propose(
            epoch,
            rails,
            how,
            offerings.iter().map(|it| it.offer.clone()).collect(),
        );
        let core = self.clone();
        base.runtime
            .offload(move || core.registrar.register_existing())
            .await??;
        let acceptance = self.acceptance(epoch).await?;
        if acceptance.endpoints.len() != rails.len() {
            return Err(Error::violation("an answer for other lanes").into());
        }
        let (mut paths, mut details) = (Vec::new(), Vec::new());
        for (index, (offering, endpoint)) in
            offerings.into_iter().zip(&acceptance.endpoints).enumerate()
        {
            let rail = offering.finish(endpoint).await?;
            paths.extend(rail.paths.into_iter().map(|path| (index, path)));
            details.push(rail.detail);
        }
        let path_set = PathSet {
            paths,
            control: None,
            rails: rails.to_vec(),
            striping: verbs::striping(&base.settings, self.params.queue_pairs)
                .for_rails(rails.len()),
            takes_eager: false,
            growth: Growth::default(),
            stalls: Stalls::default(),
            psn_query: None,
            sounded: None,
            track: Track::default(),
            traced: Vec::new(),
            detail: details.join(" + "),
        };
        Ok((path_set, acceptance.seen))
    }

    async fn prepare_streams(
        &self,
        epoch: Epoch,
        rails: &[Candidate],
        how: MigrationInfo,
    ) -> std::result::Result<(PathSet, RecvWatermark), Setback> {
        self.registrar
            .propose(RegistrationTargets::Streams)
            .map_err(Setback::NeedsRdma)?;
        self.propose(epoch, rails, how, Vec::new());
        let acceptance = self.acceptance(epoch).await?;
        let join = |path| self.peer.join(&rails[0], self.id, epoch, path);
        let is_short = acceptance.wants_single_socket || limits::are_descriptors_scarce();
        let has_single_socket = is_short && rails[0].route.fabric == Fabric::Ip;
        let (control, express) = if has_single_socket {
            self.warn_of_shortage(&Error::local(
                "one end has used a quarter of its descriptors; raise the limit on open files \
                 (ulimit -n)",
            ));
            let express = join(Some(SINGLE_SOCKET)).await?;
            (express.other_direction(), express)
        } else {
            futures_lite::future::try_zip(join(None), join(Some(0))).await?
        };
        let may_carry_gpu_memory = acceptance.stages || self.device.takes_gpu_memory();
        let is_needed = rails.len() > 1 || may_carry_gpu_memory;
        let (striping, most) = match rails[0].route.fabric {
            Fabric::Local => (shm::striping(), shm::MAX_BULK_STREAMS),
            _ => (
                stream::tcp_striping(&self.services.base.settings),
                usize::MAX,
            ),
        };
        let streams = self.params.bulk_streams.clamp(is_needed.into(), most);
        let copies = if express.can_pull() && streams > 0 {
            ", single copy"
        } else {
            ""
        };
        let (streams, maps) = (streams.next_multiple_of(rails.len()), self.maps_over(rails));
        let path_set = PathSet {
            paths: vec![(0, Box::new(ExpressSend::new(express, false)))],
            control: Some(Control::of_sender(control)),
            rails: rails.to_vec(),
            striping: Striping {
                maps,
                ..striping.for_rails(rails.len())
            },
            takes_eager: !acceptance.stages && !has_single_socket,
            growth: Growth {
                streams: streams + usize::from(maps),
                may_carry_gpu_memory,
                ..Growth::default()
            },
            stalls: Stalls::default(),
            psn_query: None,
            sounded: None,
            track: Track::default(),
            traced: Vec::new(),
            detail: format!("up to {streams} bulk streams{copies}"),
        };
        Ok((path_set, acceptance.seen))
    }

    pub(super) fn maps_over(&self, rails: &[Candidate]) -> bool {
        self.params.may_use_cuda_ipc && rails[0].route.fabric == Fabric::Local
    }

    fn propose(
        &self,
        epoch: Epoch,
        rails: &[Candidate],
        how: MigrationInfo,
        offers: Vec<RdmaOffer>,
    ) {
        self.send_message(LinkMessage::Propose(Proposal {
            epoch,
            routes: rails.iter().map(|rail| rail.route).collect(),
            offers,
            maps: self.maps_over(rails),
            how,
        }));
    }

    async fn acceptance(&self, epoch: Epoch) -> std::result::Result<Acceptance, Setback> {
        let answer = self.answer(|word| match word {
            LinkMessage::Answer(answered, answer) if answered == epoch => Some(answer),
            _ => None,
        });
        answer.await?.map_err(|reject| match reject {
            Reject::NeedsRdma(cause) => Setback::NeedsRdma(cause.into()),
            Reject::Failed(cause) => Setback::Failed(cause.into()),
        })
    }

    async fn answer<T>(&self, mut wanted: impl FnMut(LinkMessage) -> Option<T>) -> Result<T> {
        let mut look = |state: &mut State| {
            let answer = state.answer.take().and_then(&mut wanted);
            answer
                .map(Ok)
                .or_else(|| state.life.cause().cloned().map(Err))
        };
        until(&self.changed, || {
            self.with(&mut look)
                .unwrap_or_else(|| Some(Err(Error::peer_gone())))
        })
        .await
    }
}

impl State {
    fn take_up(&mut self, mut path_set: PathSet, how: MigrationInfo) {
        path_set.control = self.next_control.take();
        self.collect();
        let routes = path_set.rails.iter().map(|rail| rail.route);
        self.meter.switch(routes.collect(), how);
        (path_set.track, path_set.traced) =
            (self.meter.track.clone(), vec![0; path_set.paths.len()]);
        path_set
            .paths
            .iter()
            .for_each(|(rail, _)| self.sender.add_path(*rail));
        self.tally
            .switch(&path_set.rails[0].route, self.sender.bytes_sent());
        self.settled_eager = self.sender.eager_count();
        if self.sender.wants_bulk() && path_set.asks_for_growth() {
            self.attention.alarm();
        }
        self.path_set = Some(path_set);
        self.attention.raise();
        self.advance();
    }
}
