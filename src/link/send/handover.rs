//! The sender's part in making a new weave and moving to it. The old one is used until the new one
//! stands.

use std::sync::Arc;

use super::weave::{Growth, Weave};
use super::{Core, State, Trouble};
use crate::error::{Error, Result};
use crate::link::SINGLE_SOCKET;
use crate::link::stall::Stalls;
use crate::memory::Reach;
use crate::protocol::Striping;
use crate::protocol::card::Fabric;
use crate::protocol::handover::Seen;
use crate::protocol::handshake::Side;
use crate::protocol::message::{Acceptance, Epoch, Move, Objection, Proposal, RdmaOffer, Word};
use crate::protocol::route::Candidate;
use crate::runtime::until;
use crate::sys::limits;
use crate::telemetry::trace::{Step, Track};
use crate::transport::shm;
use crate::transport::stream::{self, Control, ExpressSend};
use crate::transport::verbs::{self, Offering};

/// Why a weave could not be made.
pub enum Setback {
    /// One end holds GPU memory that cannot travel over TCP.
    NeedsRdma(Error),
    Failed(Error),
}

/// A weave that both ends have made.
pub struct Prepared {
    epoch: Epoch,
    weave: Weave,
    seen: Seen,
    how: Move,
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
        lanes: &[Candidate],
        how: Move,
    ) -> std::result::Result<Prepared, Setback> {
        let (weave, seen) = match lanes[0].route.is_rdma() {
            true => self.prepare_verbs(epoch, lanes, how).await?,
            false => self.prepare_streams(epoch, lanes, how).await?,
        };
        Ok(Prepared {
            epoch,
            weave,
            seen,
            how,
        })
    }

    pub(super) fn withdraw(&self) {
        self.registrar.withdraw();
        self.say(Word::Withdraw);
    }

    /// Returns the new weave's detail for the log. Mail is never lost, so this ends only with the
    /// receiver's answer or with the link.
    pub(super) async fn commit(&self, prepared: Prepared) -> Result<String> {
        let Prepared {
            epoch,
            mut weave,
            seen,
            how,
        } = prepared;
        self.with(|state| {
            state.advance();
            if state.life.is_good() {
                state.leave_weave();
                state.next_control = weave.control.take();
                state.meter.track.record(|| Step::PathsLeft);
                state.trouble = Trouble::default();
                state.epoch = epoch;
                if let Err(error) = self.registrar.commit() {
                    state.suffer(error);
                }
                self.say(Word::Commit(epoch, state.sender.commit(seen)));
            }
        });
        let resume = self.answer(|word| match word {
            Word::Resume(resumed, resume) if resumed == epoch => Some(resume),
            _ => None,
        });
        let (resume, detail) = (resume.await?, weave.detail.clone());
        self.with(|state| {
            let outcome = match state.life.failure() {
                None => state
                    .sender
                    .on_resume(&resume, weave.striping, weave.takes_eager),
                Some(_) => return,
            };
            match outcome {
                Ok(()) => state.take_up(weave, how),
                Err(error) => state.fail(error),
            }
        });
        self.changed.notify(usize::MAX);
        Ok(detail)
    }

    async fn prepare_verbs(
        self: &Arc<Self>,
        epoch: Epoch,
        lanes: &[Candidate],
        how: Move,
    ) -> std::result::Result<(Weave, Seen), Setback> {
        let base = &self.services.base;
        let sites = lanes
            .iter()
            .map(|lane| base.site(lane.route, Side::Sending));
        let sites = sites.collect::<Result<Vec<_>>>()?;
        let adapters = sites.iter().map(|site| site.port.adapter.clone()).collect();
        self.registrar.propose(Reach::Adapters(adapters))?;
        let mut offerings = Vec::new();
        for site in sites {
            let (count, is_first) = (self.accord.queue_pairs, offerings.is_empty());
            offerings.push(Offering::new(site, count, is_first, self.class).await?);
        }
        self.propose(
            epoch,
            lanes,
            how,
            offerings.iter().map(|it| it.offer.clone()).collect(),
        );
        let core = self.clone();
        base.runtime
            .offload(move || core.registrar.catch_up())
            .await??;
        let acceptance = self.acceptance(epoch).await?;
        if acceptance.endpoints.len() != lanes.len() {
            return Err(Error::violation("an answer for other lanes").into());
        }
        let (mut paths, mut details) = (Vec::new(), Vec::new());
        for (index, (offering, endpoint)) in
            offerings.into_iter().zip(&acceptance.endpoints).enumerate()
        {
            let lane = offering.finish(endpoint).await?;
            paths.extend(lane.paths.into_iter().map(|path| (index, path)));
            details.push(lane.detail);
        }
        let weave = Weave {
            paths,
            control: None,
            lanes: lanes.to_vec(),
            striping: verbs::striping(&base.settings, self.accord.queue_pairs).over(lanes.len()),
            takes_eager: false,
            growth: Growth::default(),
            stalls: Stalls::default(),
            sounding: None,
            sounded: None,
            track: Track::default(),
            traced: Vec::new(),
            detail: details.join(" + "),
        };
        Ok((weave, acceptance.seen))
    }

    async fn prepare_streams(
        &self,
        epoch: Epoch,
        lanes: &[Candidate],
        how: Move,
    ) -> std::result::Result<(Weave, Seen), Setback> {
        self.registrar
            .propose(Reach::Streams)
            .map_err(Setback::NeedsRdma)?;
        self.propose(epoch, lanes, how, Vec::new());
        let acceptance = self.acceptance(epoch).await?;
        let join = |path| self.peer.join(&lanes[0], self.id, epoch, path);
        let is_short = acceptance.wants_single_socket || limits::are_descriptors_scarce();
        let has_single_socket = is_short && lanes[0].route.fabric == Fabric::Ip;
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
        let is_needed = lanes.len() > 1 || may_carry_gpu_memory;
        let (striping, most) = match lanes[0].route.fabric {
            Fabric::Local => (shm::striping(), shm::MAX_BULK_STREAMS),
            _ => (
                stream::tcp_striping(&self.services.base.settings),
                usize::MAX,
            ),
        };
        let streams = self.accord.bulk_streams.clamp(is_needed.into(), most);
        let copies = if express.can_pull() && streams > 0 {
            ", single copy"
        } else {
            ""
        };
        let (streams, maps) = (streams.next_multiple_of(lanes.len()), self.maps_over(lanes));
        let weave = Weave {
            paths: vec![(0, Box::new(ExpressSend::new(express, false)))],
            control: Some(Control::of_sender(control)),
            lanes: lanes.to_vec(),
            striping: Striping {
                maps,
                ..striping.over(lanes.len())
            },
            takes_eager: !acceptance.stages && !has_single_socket,
            growth: Growth {
                streams: streams + usize::from(maps),
                may_carry_gpu_memory,
                ..Growth::default()
            },
            stalls: Stalls::default(),
            sounding: None,
            sounded: None,
            track: Track::default(),
            traced: Vec::new(),
            detail: format!("up to {streams} bulk streams{copies}"),
        };
        Ok((weave, acceptance.seen))
    }

    pub(super) fn maps_over(&self, lanes: &[Candidate]) -> bool {
        self.accord.may_use_cuda_ipc && lanes[0].route.fabric == Fabric::Local
    }

    fn propose(&self, epoch: Epoch, lanes: &[Candidate], how: Move, offers: Vec<RdmaOffer>) {
        self.say(Word::Propose(Proposal {
            epoch,
            routes: lanes.iter().map(|lane| lane.route).collect(),
            offers,
            maps: self.maps_over(lanes),
            how,
        }));
    }

    async fn acceptance(&self, epoch: Epoch) -> std::result::Result<Acceptance, Setback> {
        let answer = self.answer(|word| match word {
            Word::Answer(answered, answer) if answered == epoch => Some(answer),
            _ => None,
        });
        answer.await?.map_err(|objection| match objection {
            Objection::NeedsRdma(cause) => Setback::NeedsRdma(cause.into()),
            Objection::Failed(cause) => Setback::Failed(cause.into()),
        })
    }

    async fn answer<T>(&self, mut wanted: impl FnMut(Word) -> Option<T>) -> Result<T> {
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
    fn take_up(&mut self, mut weave: Weave, how: Move) {
        weave.control = self.next_control.take();
        self.collect();
        let routes = weave.lanes.iter().map(|lane| lane.route);
        self.meter.switch(routes.collect(), how);
        (weave.track, weave.traced) = (self.meter.track.clone(), vec![0; weave.paths.len()]);
        weave
            .paths
            .iter()
            .for_each(|(lane, _)| self.sender.add_path(*lane));
        self.tally
            .switch(&weave.lanes[0].route, self.sender.bytes_sent());
        self.settled_eager = self.sender.eager_count();
        if self.sender.wants_bulk() && weave.asks_for_growth() {
            self.attention.alarm();
        }
        self.weave = Some(weave);
        self.attention.raise();
        self.advance();
    }
}
