//! Adds a path set's bulk streams, each rail's in turn. Until they are open, and where descriptors,
//! ports or threads are too few for them, the express stream carries all that it can.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::path_set::PathSet;
use super::{Core, State};
use crate::error::{Error, Result};
use crate::link::OPTIONAL_STREAM;
use crate::protocol::info::Fabric;
use crate::protocol::message::Epoch;
use crate::protocol::route::Candidate;
use crate::runtime::{Countdown, Task};
use crate::transport::SendPath;
use crate::transport::stream::{BulkSend, ExpressSend};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Thousands of links may lack an optional stream for the whole job, so their pauses grow to this.
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(64);

/// The stream that a path set is to open next.
struct NextStream {
    id: u8,
    rail: usize,
    candidate: Candidate,
    /// The stream carries only the addresses of mapped GPU memory.
    is_mapped: bool,
    /// GPU messages cannot move without the mapped stream and the first bulk stream.
    is_optional: bool,
}

impl Core {
    /// The task ends with its path set.
    pub(super) fn start_growth(self: &Arc<Self>) -> Task<()> {
        self.services.base.runtime.spawn(self.clone().grow())
    }

    async fn grow(self: Arc<Self>) {
        let Some(epoch) = self.with(|state| state.epoch) else {
            return;
        };
        let (mut pause, mut stuck) = (RETRY_PAUSE, None);
        while let Some(Some(next)) = self.with(|state| self.begin_stream(state, epoch)) {
            let error = match self.open_stream(epoch, &next).await {
                Ok(path) => {
                    self.with(|state| state.add_path(epoch, next.rail, path));
                    (pause, stuck) = (RETRY_PAUSE, None);
                    continue;
                }
                Err(error) => error,
            };
            if error.is_permanent() {
                self.warn_of_shortage(&error);
                self.with(|state| {
                    // A host's limits are no reason to leave a route.
                    if let Some(path_set) = state.path_set_of(epoch) {
                        path_set.growth.is_joining = false;
                    }
                    if !next.is_optional {
                        self.fail_if_stuck(state, &mut stuck, &error);
                    }
                });
            }
            let poll = stuck
                .as_ref()
                .map(|(_, it): &(_, Countdown)| it.poll_interval());
            self.services
                .base
                .runtime
                .sleep(poll.unwrap_or(pause))
                .await;
            if error.is_permanent() && next.is_optional {
                pause = MAX_RETRY_PAUSE.min(2 * pause);
            }
        }
    }

    /// `None` once the path set has all its streams, or has been left.
    fn begin_stream(&self, state: &mut State, epoch: Epoch) -> Option<NextStream> {
        let path_set = state.path_set_of(epoch)?;
        let id = path_set.paths.len();
        path_set.growth.is_joining = id <= path_set.growth.streams;
        let (rail, first_bulk) = (
            (id - 1) % path_set.rails.len(),
            1 + usize::from(path_set.striping.maps),
        );
        let next = path_set.growth.is_joining.then_some(NextStream {
            id: id as u8,
            rail,
            candidate: path_set.rails[rail],
            is_mapped: id < first_bulk,
            is_optional: id > first_bulk || !path_set.growth.may_carry_gpu_memory,
        })?;
        state.attention.raise();
        Some(next)
    }

    /// Takes what may be short before it joins. Once the receiver has welcomed a stream, it takes
    /// the stream's end for a fault of the path.
    async fn open_stream(&self, epoch: Epoch, next: &NextStream) -> Result<Box<dyn SendPath>> {
        let pool = &self.services.pool;
        let is_tcp = next.candidate.route.fabric == Fabric::Ip;
        let (mut permit, mut id) = (None, next.id);
        if next.is_optional {
            let destination = is_tcp.then(|| Arc::as_ptr(&self.peer).addr());
            permit = Some(pool.quota.permit(destination)?);
            id |= OPTIONAL_STREAM;
        }
        if !next.is_mapped && self.device.takes_gpu_memory() {
            pool.start()?;
        }
        let mut pipe = self
            .peer
            .join(&next.candidate, self.id, epoch, Some(id))
            .await?;
        pipe.permit = permit;
        if next.is_mapped {
            return Ok(Box::new(ExpressSend::new(pipe, false)));
        }
        // No send is done until its chunks are acknowledged, so what is left at the end is waste.
        pipe.socket.reset_on_close(true);
        // What the receiver pulls leaves nothing for a worker to do here.
        let is_pulled = pipe.can_pull();
        let is_heavy = !is_pulled || self.device.takes_gpu_memory();
        if is_heavy && self.services.uses_workers(&self.device)? {
            return Ok(Box::new(BulkSend::new(pipe, pool)?));
        }
        Ok(Box::new(ExpressSend::new(pipe, is_pulled)))
    }

    /// Warns once in the life of the process, since every link meets the same limit.
    pub(super) fn warn_of_shortage(&self, cause: &Error) {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        if !HAS_WARNED.swap(true, Ordering::Relaxed) {
            log::warn!(
                "links have fewer streams than they want, the first to {}, so they may be slow: \
                 {cause}",
                self.host
            );
        }
    }

    /// Host messages need no bulk stream, so the lack of one fails the link only if its sends stand
    /// still for the peer timeout. `stuck` holds the link's progress, and how long it has had that.
    fn fail_if_stuck(
        &self,
        state: &mut State,
        stuck: &mut Option<(u64, Countdown)>,
        cause: &Error,
    ) {
        let progress = state.sender.progress();
        if !state.sender.has_incomplete_sends() {
            return *stuck = None;
        }
        stuck.take_if(|(earlier, _)| *earlier != progress);
        let timeout = self.services.base.peer_timeout;
        let (_, countdown) = stuck.get_or_insert_with(|| (progress, Countdown::new(timeout)));
        if countdown.has_expired(Instant::now()) {
            state.fail(cause.context("GPU memory cannot be sent without a bulk stream"));
        }
    }
}

impl State {
    fn path_set_of(&mut self, epoch: Epoch) -> Option<&mut PathSet> {
        self.path_set.as_mut().filter(|_| self.epoch == epoch)
    }

    fn add_path(&mut self, epoch: Epoch, rail: usize, path: Box<dyn SendPath>) {
        if let Some(path_set) = self.path_set_of(epoch) {
            path_set.paths.push((rail, path));
            path_set.traced.push(0);
            self.sender.add_path(rail);
        }
    }
}
