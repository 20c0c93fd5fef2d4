//! Opens a path set's bulk streams, on each rail in turn. Until they are open, and where descriptors,
//! ports or threads are too few for them, the inline stream carries all that it can.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::path_set::{PathSet, SendStreams};
use super::{Core, State};
use crate::error::{Error, Result};
use crate::link::OPTIONAL_STREAM;
use crate::protocol::info::Fabric;
use crate::protocol::message::Epoch;
use crate::protocol::route::Candidate;
use crate::runtime::{Countdown, Task};
use crate::telemetry::report::Transport;
use crate::transport::SendPath;
use crate::transport::stream::{BulkSend, InlineSend};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Thousands of links may lack an optional stream for the whole job, so their pauses grow to this.
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(64);

/// The bulk streams of a path set, which are opened at the first message that wants them.
#[derive(Default)]
pub struct LazyStreams {
    count: usize,
    /// If set, the first bulk stream is not optional.
    may_carry_gpu_memory: bool,
    is_requested: bool,
    task: Option<Task<()>>,
    /// A stream is being opened, which needs a working route just as data does.
    pub is_joining: bool,
}

impl LazyStreams {
    pub fn new(count: usize, may_carry_gpu_memory: bool) -> Self {
        Self {
            count,
            may_carry_gpu_memory,
            ..Self::default()
        }
    }

    /// Requests at least that many streams.
    fn raise_to(&mut self, count: usize) {
        if count > self.count {
            (self.count, self.is_requested) = (count, true);
            // The task may have ended. One that is opening a stream finds the new count afterwards.
            self.task.take_if(|_| !self.is_joining);
        }
    }

    /// Returns true the first time, if there is any stream to open.
    pub fn request(&mut self) -> bool {
        self.count > 0 && !std::mem::replace(&mut self.is_requested, true)
    }
}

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
    /// Starts to open the bulk streams if a send has requested them, or if the eager window needs
    /// `for_window` of them. A data call cannot, since spawning a task allocates. The task ends with
    /// its path set.
    pub(super) fn open_requested_streams(
        self: &Arc<Self>,
        path_set: &mut PathSet,
        for_window: usize,
    ) {
        let Some(SendStreams { lazy, rails, .. }) = path_set.streams_mut() else {
            return;
        };
        lazy.raise_to(for_window.next_multiple_of(rails.len()));
        if lazy.is_requested && lazy.task.is_none() {
            lazy.task = Some(self.spawn("opening streams", self.clone().open_bulk_streams()));
        }
    }

    async fn open_bulk_streams(self: Arc<Self>) {
        let Some(epoch) = self.with(|state| state.link().epoch()) else {
            return;
        };
        let mut pause = RETRY_PAUSE;
        let mut stuck: Option<(u64, Countdown)> = None;
        while let Some(Some(next)) = self.with(|state| self.begin_stream(state, epoch)) {
            let error = match self.open_stream(epoch, &next).await {
                Ok(path) => {
                    self.with(|state| state.add_stream(epoch, &next, path));
                    pause = RETRY_PAUSE;
                    stuck = None;
                    continue;
                }
                Err(error) => error,
            };
            if error.is_permanent() {
                self.warn_of_shortage(&error);
                self.with(|state| {
                    // A host's limits are no reason to leave a route.
                    if let Some(streams) = state.streams_of(epoch) {
                        streams.lazy.is_joining = false;
                    }
                    if !next.is_optional {
                        self.fail_if_stuck(state, &mut stuck, &error);
                    }
                });
            }
            let poll = stuck.as_ref().map(|(_, it)| it.poll_interval());
            self.context.base.runtime.sleep(poll.unwrap_or(pause)).await;
            if error.is_permanent() && next.is_optional {
                pause = MAX_RETRY_PAUSE.min(2 * pause);
            }
        }
    }

    /// Returns `None` once the path set has all its streams, or has been left.
    fn begin_stream(&self, state: &mut State, epoch: Epoch) -> Option<NextStream> {
        let streams = state.streams_of(epoch)?;
        let id = streams.paths.len();
        streams.lazy.is_joining = id <= streams.lazy.count;
        let rail = (id - 1) % streams.rails.len();
        let first_bulk = 1 + usize::from(streams.striping.maps);
        let next = streams.lazy.is_joining.then_some(NextStream {
            id: id as u8,
            rail,
            candidate: streams.rails[rail],
            is_mapped: id < first_bulk,
            is_optional: id > first_bulk || !streams.lazy.may_carry_gpu_memory,
        })?;
        state.watchdog.start_ticks();
        Some(next)
    }

    /// Reserves the quota and the workers before the stream joins, since the receiver takes the end
    /// of a stream that it has welcomed for a fault of the path.
    async fn open_stream(&self, epoch: Epoch, next: &NextStream) -> Result<Box<dyn SendPath>> {
        let (pool, peer) = (&self.context.pool, &self.role.peer);
        let is_tcp = next.candidate.route.fabric == Fabric::Ip;
        let (mut permit, mut id) = (None, next.id);
        if next.is_optional {
            let destination = is_tcp.then(|| Arc::as_ptr(peer).addr());
            permit = Some(pool.quota.permit(destination)?);
            id |= OPTIONAL_STREAM;
        }
        if !next.is_mapped && self.device.takes_gpu_memory() {
            pool.start()?;
        }
        let mut pipe = peer.join(&next.candidate, self.id, epoch, Some(id)).await?;
        pipe.permit = permit;
        if next.is_mapped {
            return Ok(Box::new(InlineSend::new(pipe, false)));
        }
        // Until the stream carries an eager message, a close may discard its unsent bytes.
        pipe.socket.reset_on_close(true);
        // If the receiver pulls the data, a worker has nothing to copy here.
        let is_pulled = pipe.can_pull();
        let is_heavy = !is_pulled || self.device.takes_gpu_memory();
        if is_heavy && self.context.uses_workers(&self.device)? {
            let lent = self.fences.lent_pages.clone();
            return Ok(Box::new(BulkSend::new(pipe, pool, lent)?));
        }
        Ok(Box::new(InlineSend::new(pipe, is_pulled)))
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
        let progress = state.machine.sender.progress();
        if !state.machine.sender.has_incomplete_sends() {
            *stuck = None;
            return;
        }
        stuck.take_if(|(earlier, _)| *earlier != progress);
        let timeout = self.context.base.peer_timeout;
        let (_, countdown) = stuck.get_or_insert_with(|| (progress, Countdown::new(timeout)));
        if countdown.has_expired(Instant::now()) {
            state.fail(cause.context("GPU memory cannot be sent without a bulk stream"));
        }
    }
}

impl State {
    fn streams_of(&mut self, epoch: Epoch) -> Option<&mut SendStreams> {
        let is_current = self.link().epoch() == epoch;
        self.streams().filter(|_| is_current)
    }

    fn add_stream(&mut self, epoch: Epoch, next: &NextStream, path: Box<dyn SendPath>) {
        let Some(streams) = self.streams_of(epoch) else {
            return;
        };
        streams.paths.push((next.rail, path));
        let transport = if next.is_mapped {
            Transport::CudaIpc
        } else {
            next.candidate.route.fabric.into()
        };
        self.add_path(next.rail, transport);
    }
}
