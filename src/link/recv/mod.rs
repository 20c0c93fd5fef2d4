//! The receiving end of a link: the host's calls.

mod direct;
mod flush;
mod follow;
mod inspect;
mod join;
mod listener;
mod path_set;
mod share;
mod snapshot;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

pub use listener::{Incoming, Listener};
use parking_lot::{FairMutex, Mutex};

use self::direct::Direct;
use self::flush::{Flushers, HostFlushes};
use self::follow::Proposed;
use self::path_set::PathSet;
use self::share::Shares;
use super::life::{Halt, Life, Wait};
use super::meter::Meter;
use super::watchdog::WatchdogHandle;
use super::{LinkContext, NegotiatedParams, Tally};
use crate::device::Device;
use crate::error::{Error, Result, Scope};
use crate::memory::{Region, Registrar};
use crate::peer::{LinkRegistration, PeerSession};
use crate::protocol::message::{BlockedReason, Epoch, LinkId, LinkMessage, Message, Report};
use crate::protocol::{Buffer, RequestId};
use crate::runtime::Countdown;
use crate::telemetry::trace::{Step, Track};
use crate::transport::{AckProgress, Receiver};

/// How long a departed sender's express stream is read after the last arrival, where no kernel can
/// be retransmitting a send that was reported done.
const STREAM_GRACE: Duration = Duration::from_millis(800);
/// An adapter acknowledges a write a moment before its completion can be polled.
const VERBS_GRACE: Duration = Duration::from_millis(200);

/// Dropping it closes the link, with all its requests, and waits for no peer.
pub struct RecvLink {
    core: Arc<Core>,
    /// It has its own lock, which the background never takes, because a flush cannot answer "not
    /// yet".
    flushes: Mutex<HostFlushes>,
    _registration: LinkRegistration,
}

struct Core {
    /// Empty once the link is closed.
    state: FairMutex<Option<State>>,
    services: Arc<LinkContext>,
    session: Arc<PeerSession>,
    id: LinkId,
    host: String,
    device: Arc<Device>,
    params: NegotiatedParams,
    registrar: Registrar,
    /// The highest that the sender has announced.
    announced: AtomicU64,
    /// Of a receiver that posts only on demand.
    waker: OnceLock<Waker>,
}

struct State {
    path_set: PathSet,
    direct: Direct,
    proposed: Option<Proposed>,
    receiver: Receiver,
    flushers: Flushers,
    life: Life,
    attention: WatchdogHandle,
    /// The last that was committed.
    epoch: Epoch,
    /// The first of the path set's errors.
    broken: Option<(Instant, Error)>,
    /// What the sender was last told of the path set.
    reported: Report,
    /// A flush has been found unfinished since the last inspection.
    flush_waits: bool,
    /// How long a flush has waited for a broken path set to be replaced.
    flush_outage: Countdown,
    is_awaited: bool,
    /// False on a device that takes no eager message, and once the sender has closed the link,
    /// since its last word accounts for all sends that were done.
    may_lack_done_sends: bool,
    wait: Wait,
    halt: Halt,
    /// By the sender's last word.
    blocked_reason: Option<BlockedReason>,
    meter: Meter,
    shares: Shares,
    tally: Tally,
}

impl RecvLink {
    pub fn registrar(&self) -> &Registrar {
        &self.core.registrar
    }

    /// Makes what receives into this region will need, since data calls may not block.
    pub fn prepare(&self, region: &Region) {
        self.prepare_flushes(region);
        self.core.prepare_mappings(region);
    }

    /// Posts tagged buffers as one request. `None` means that the caller should ask again.
    ///
    /// # Safety
    /// The buffers come from this link's registrar. Each may be written until the request is done,
    /// its region released or the link dropped.
    pub unsafe fn receive(&self, buffers: &[(i32, Buffer)]) -> Result<Option<RequestId>> {
        // SAFETY: the caller's promise.
        self.attempt(|state| match unsafe { state.receive_directly(buffers) } {
            None => state.in_full(|state| state.receive(buffers)),
            request => Ok(request),
        })
    }

    /// The same for a single buffer, which then stays in registers.
    ///
    /// # Safety
    /// As for [`RecvLink::receive`].
    #[inline(always)]
    pub unsafe fn receive_one(&self, tag: i32, buffer: Buffer) -> Result<Option<RequestId>> {
        self.attempt(
            #[inline(always)]
            // SAFETY: the caller's promise.
            |state| match unsafe { state.receive_directly(&[(tag, buffer)]) } {
                None => {
                    let request = state.in_full(move |state| state.receive(&[(tag, buffer)]))?;
                    Ok(request)
                }
                request => Ok(request),
            },
        )
    }

    /// Once the request is done, gives `report` its messages' lengths and returns true.
    pub fn test(&self, id: RequestId, report: impl FnOnce(&[u32])) -> Result<bool> {
        let mut is_done = false;
        self.when_done(id, |lens| {
            report(lens);
            is_done = true;
        })?;
        Ok(is_done)
    }

    /// The same, for a caller that counts instructions.
    #[inline(always)]
    pub fn when_done(&self, id: RequestId, report: impl FnOnce(&[u32])) -> Result<()> {
        self.attempt(
            #[inline(always)]
            |state| state.test_directly(id, report),
        )
        .map(drop)
    }

    /// Whether the request's bytes are known to be in place. It moves none.
    pub fn has_arrived(&self, id: RequestId) -> bool {
        let state = self.core.state.try_lock();
        matches!(state.as_deref(), Some(Some(state)) if !state.receiver.is_waiting(id))
    }

    /// It is woken when a message is announced, and when the sender leaves.
    pub fn wake_with(&self, waker: Waker) {
        let _ = self.core.waker.set(waker);
    }

    /// While it is set, the link fails if the sender's host vanishes, as if a receive were posted.
    pub fn set_awaited(&self, is_awaited: bool) {
        self.core.with(|state| {
            state.is_awaited = is_awaited;
            state.attention.raise();
        });
    }

    pub fn announced(&self) -> u64 {
        self.core.announced.load(Ordering::SeqCst)
    }

    /// The error of a link whose sender has left. What it had sent may still be received.
    pub fn check(&self) -> Result<()> {
        let cause = self.core.with(|state| state.life.cause().cloned());
        let cause = cause.flatten();
        cause.map_or(Ok(()), |error| Err(self.core.in_context(error)))
    }

    /// Whether receives have long been waiting for a sender that has not left.
    pub fn is_hanging(&self) -> bool {
        let is_hanging = |state: &mut State| {
            state.receiver.has_unfilled() && state.halt.is_long() && !state.life.has_peer_left()
        };
        self.core.with(is_hanging) == Some(true)
    }

    /// Closes the link, and tells the sender why.
    pub fn abort(&self, cause: Error) {
        self.core.with(|state| state.life.fail(cause));
        self.close();
    }

    /// Once this returns, nothing reads or writes the region.
    pub fn release(&self, region: &Region) {
        let is_flushed = self.flushes.lock().uses(region.id());
        self.core.with(|state| {
            if is_flushed || state.receiver.uses(region.id()) {
                state.life.abort();
                state.flushers.stop();
                self.core.finish(state);
            }
        });
    }

    #[inline(always)]
    fn attempt<T>(&self, call: impl FnOnce(&mut State) -> Result<Option<T>>) -> Result<Option<T>> {
        match self.core.state.try_lock().as_deref_mut() {
            Some(Some(state)) => call(state).map_err(|error| self.core.in_context(error)),
            _ => Ok(None),
        }
    }
}

impl Drop for RecvLink {
    fn drop(&mut self) {
        self.close();
    }
}

impl RecvLink {
    /// Does what a drop does, for a link that a hung registration still borrows.
    pub fn close(&self) {
        let mut state = self.core.state.lock();
        if let Some(mut state) = state.take() {
            state.leave_direct();
            self.core.finish(&mut state);
            state.meter.track.record(|| Step::Closed);
            state.tally.close(
                state.receiver.bytes_received(),
                state.shares.imports.bytes_copied(),
            );
            if state.epoch > 0 {
                log::info!("closed the link from {}: {}", self.core.host, state.tally);
            }
        }
    }
}

impl Core {
    fn with<T>(&self, call: impl FnOnce(&mut State) -> T) -> Option<T> {
        self.state.lock().as_mut().map(|state| state.in_full(call))
    }

    #[cold]
    #[inline(never)]
    fn in_context(&self, error: Error) -> Error {
        error.context(format_args!("receiving from {}", self.host))
    }

    fn send_message(&self, word: LinkMessage) {
        self.session.send(&Message::Link(self.id, word));
    }

    fn wake(&self) {
        self.waker.get().inspect(|waker| waker.wake_by_ref());
    }

    /// Ends the paths. The sender is told what has arrived, since the last acknowledgements may be
    /// lost with them.
    fn finish(&self, state: &mut State) {
        if let Some(error) = state.life.farewell() {
            let unfilled = state.receiver.unfilled().collect();
            self.send_message(LinkMessage::ReceiverClosed { error, unfilled });
            if state.may_owe_acks() {
                self.session.deliver_before_exit();
            }
        }
        state.collect();
        (state.path_set, state.proposed) = (PathSet::default(), None);
        self.unmap_all(state);
        self.wake();
    }
}

impl State {
    fn receive(&mut self, buffers: &[(i32, Buffer)]) -> Result<Option<RequestId>> {
        self.attention.raise();
        // Even on a failed link: the message may have arrived ahead.
        let request = self.receiver.post(buffers);
        let request = request.inspect_err(|error| self.fail(error.clone()))?;
        if self.meter.track.is_on() {
            self.trace_post(request, buffers);
        }
        self.reply();
        match (request, self.life.failure()) {
            (None, Some(error)) => Err(error.clone()),
            _ => Ok(request),
        }
    }

    fn test(&mut self, id: RequestId, report: impl FnOnce(&[u32])) -> Result<Option<()>> {
        if self.receiver.is_waiting(id) {
            self.advance();
        }
        if !self.receiver.is_complete(id)? {
            return self.life.failure().cloned().map_or(Ok(None), Err);
        }
        if !self.is_visible(id)? {
            return Ok(None);
        }
        // The host may exit as soon as it has the data.
        if self.broken.is_none()
            && let Err(error) = self.path_set.secure_acks(&mut self.receiver)
        {
            self.on_error(error);
        }
        let lens = self.receiver.take_completed(id)?;
        if self.meter.track.is_on() {
            trace_done(&self.meter.track, id, lens);
        }
        Ok(lens.map(report))
    }

    fn advance(&mut self) {
        if self.life.failure().is_some() {
            return;
        }
        let before = (!self.life.is_good()).then(|| self.receiver.arrivals());
        for id in 0..self.path_set.paths.len() {
            if let Err(error) = self.path_set.poll(id, &mut self.receiver) {
                self.on_error(error);
                if self.life.failure().is_some() {
                    return;
                }
            }
        }
        self.reply();
        if !self.life.is_good() {
            if Some(self.receiver.arrivals()) != before {
                self.life.reprieve();
            }
            self.life.expire(self.grace());
        }
    }

    /// How long to wait for more data once the sender has left. Only the express stream carries
    /// sends that are done before they are acknowledged. An exited sender's kernel retransmits
    /// those through an outage, so over TCP the stream is read to its end.
    #[cold]
    fn grace(&self) -> Duration {
        let may_be_in_flight = self.path_set.is_on_tcp()
            && self.life.has_peer_left()
            && self.may_lack_done_sends
            && !self.path_set.has_single_socket;
        match self.path_set.paths.first() {
            _ if !self.path_set.is_streamed() => VERBS_GRACE,
            Some(Some(_)) if may_be_in_flight => self.meter.session.context.peer_timeout,
            Some(Some(_)) => STREAM_GRACE,
            _ => Duration::ZERO,
        }
    }

    /// Whether the sender may yet lack acknowledgements. An
    /// adapter does not tell whether its own have arrived.
    fn may_owe_acks(&self) -> bool {
        let is_delivered = match &self.path_set.control {
            Some(_) if !self.path_set.is_on_tcp() => true,
            Some(control) => {
                self.broken.is_none() && matches!(control.ack_progress(), Ok(AckProgress::Idle))
            }
            None => false,
        };
        self.life.is_good() && self.receiver.has_had_chunks() && !is_delivered
    }

    /// Sends the grants and acknowledgements that are due.
    fn reply(&mut self) {
        // The sender may already have committed, and then it no longer reads the old paths.
        if let Some(next) = self.proposed.as_mut().and_then(|it| it.path_set.as_mut()) {
            next.tell_seen(self.receiver.watermark());
        }
        if self.life.is_good()
            && self.broken.is_none()
            && let Err(error) = self.path_set.reply(&mut self.receiver)
        {
            self.on_error(error);
        }
    }

    #[cold]
    #[inline(never)]
    fn trace_post(&self, request: Option<RequestId>, buffers: &[(i32, Buffer)]) {
        let room = buffers.iter().map(|(_, it)| u64::from(it.len)).sum();
        request.inspect(|&id| self.meter.track.record(|| Step::Posted(id, room)));
    }

    #[cold]
    fn on_error(&mut self, error: Error) {
        match error.scope() {
            Scope::Path | Scope::PathIfGone if self.broken.is_some() => {}
            Scope::Path | Scope::PathIfGone => {
                self.broken = Some((Instant::now(), error));
                self.attention.alarm();
            }
            Scope::Link | Scope::Peer => self.fail(error),
        }
    }

    #[cold]
    fn fail(&mut self, error: Error) {
        self.life.fail(error);
        self.attention.alarm();
    }
}

#[cold]
#[inline(never)]
fn trace_done(track: &Track, id: RequestId, lens: Option<&[u32]>) {
    let bytes = lens.map(|lens| lens.iter().copied().map(u64::from).sum());
    bytes.inspect(|&bytes| track.record(|| Step::Done(id, bytes)));
}
