//! The sending end of a link: the host's calls.

mod dial;
mod direct;
mod growth;
mod inspect;
mod lookout;
mod migration;
mod path_set;
mod share;
mod snapshot;
mod steer;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use dial::dial;
use event_listener::Event;
use parking_lot::FairMutex;

use self::direct::Direct;
use self::inspect::Outage;
use self::lookout::Lookout;
use self::path_set::PathSet;
use self::share::Shares;
use super::life::{Halt, Life, Wait};
use super::meter::Meter;
use super::stall::Stall;
use super::watchdog::WatchdogHandle;
use super::{LinkContext, NegotiatedParams, Tally};
use crate::device::Device;
use crate::error::{Error, Result, Scope};
use crate::memory::{self, Region, Registrar};
use crate::peer::{LinkRegistration, Peer};
use crate::protocol::frame::Frame;
use crate::protocol::info::Fabric;
use crate::protocol::message::{BlockedReason, Epoch, LinkId, LinkMessage, Message};
use crate::protocol::migration::RecvWatermark;
use crate::protocol::rma::Transport;
use crate::protocol::{Buffer, RequestId, Sender};
use crate::runtime::{Countdown, Task};
use crate::telemetry::trace::Step;
use crate::transport::stream::Control;

/// An adapter's acknowledgement may be slower than the news that the receiver has exited.
const GRACE: Duration = Duration::from_millis(200);

/// Dropping it closes the link, with all its requests, and waits for no peer.
pub struct SendLink {
    core: Arc<Core>,
    _registration: LinkRegistration,
    steering: Option<Task<()>>,
    lookout: Arc<Lookout>,
}

struct Core {
    /// Empty once the link is closed.
    state: FairMutex<Option<State>>,
    /// Something in the state that the background waits for.
    changed: Event,
    services: Arc<LinkContext>,
    peer: Arc<Peer>,
    id: LinkId,
    host: String,
    device: Arc<Device>,
    params: NegotiatedParams,
    /// The communicator's traffic class.
    class: Option<u8>,
    registrar: Registrar,
}

struct State {
    /// `None` from a commit until the receiver resumes. Before the sender, whose copies of eager
    /// messages it reads.
    path_set: Option<PathSet>,
    /// The control stream of the path set that was committed to, until the receiver resumes.
    next_control: Option<Control>,
    /// What the receiver had when its process began to exit.
    seen_at_exit: Option<RecvWatermark>,
    direct: Direct,
    sender: Sender,
    life: Life,
    attention: WatchdogHandle,
    /// The last that was committed.
    epoch: Epoch,
    trouble: Trouble,
    /// The receiver's last answer to a proposal or a commit.
    answer: Option<LinkMessage>,
    /// So many eager messages are known to have reached the receiver's host.
    settled_eager: u64,
    /// A send has been turned away since the last inspection.
    was_refused: bool,
    /// Of the last send, if that was turned away.
    refused_tag: Option<i32>,
    wait: Wait,
    halt: Halt,
    told_blocked_reason: Option<BlockedReason>,
    meter: Meter,
    outage: Outage,
    shares: Shares,
    tally: Tally,
}

/// What is wrong with the path set.
#[derive(Clone, Default)]
struct Trouble {
    /// Nothing more is sent on a path set that has lost a path.
    broken: Option<(Instant, Error)>,
    /// The longest, at either end.
    stall: Option<Stall>,
    receivers_stall: Option<Stall>,
}

impl SendLink {
    pub fn registrar(&self) -> &Registrar {
        &self.core.registrar
    }

    /// `None` means that nothing was taken, and the caller should ask again.
    ///
    /// # Safety
    /// The buffer comes from this link's registrar. It may be read until the request is done, its
    /// region released or the link dropped.
    #[inline(always)]
    pub unsafe fn send(&self, tag: i32, buffer: Buffer) -> Result<Option<RequestId>> {
        // SAFETY: the caller's promise.
        self.attempt(
            #[inline(always)]
            |state| unsafe { state.send_directly(tag, buffer) },
        )
    }

    /// True only if [`SendLink::send`] would take nothing, whatever the tag. It costs far less.
    ///
    /// # Safety
    /// No other thread sends on this link meanwhile.
    #[inline(always)]
    pub unsafe fn refuses_again(&self) -> bool {
        // SAFETY: the keeper is in the state until the link is dropped, and only a send begins a lookout.
        unsafe { self.lookout.holds() }
    }

    /// The message's length, once the request is done.
    pub fn test(&self, id: RequestId) -> Result<Option<u32>> {
        let mut done = None;
        self.when_done(id, |len| done = Some(len))?;
        Ok(done)
    }

    /// The same, for a caller that counts instructions.
    #[inline(always)]
    pub fn when_done(&self, id: RequestId, report: impl FnOnce(u32)) -> Result<()> {
        self.attempt(
            #[inline(always)]
            |state| Ok(state.test_directly(id)?.map(report)),
        )
        .map(drop)
    }

    /// Wakes a receiver that posts only on demand: the message of that number is coming.
    pub fn announce(&self, number: u64) {
        self.core.send_message(LinkMessage::Announce(number));
    }

    /// `None` during a migration.
    pub fn transport(&self) -> Option<Transport> {
        let of = |path_set: &PathSet| match path_set.rails[0].route.fabric {
            Fabric::InfiniBand | Fabric::RoCE => Transport::Verbs,
            Fabric::Ip => Transport::Tcp,
            Fabric::Local if path_set.striping.maps => Transport::CudaIpc,
            Fabric::Local => Transport::Shm,
        };
        self.core.with(|state| state.path_set.as_ref().map(of))?
    }

    /// The error of a link that takes no more sends.
    pub fn check(&self) -> Result<()> {
        let cause = |state: &mut State| state.life.cause().cloned().map_or(Ok(None::<()>), Err);
        self.attempt(cause).map(drop)
    }

    /// Polls a limit on the receiver, which starts anew whenever that is found stopped.
    pub fn has_timed_out(&self, countdown: &mut Countdown) -> bool {
        self.core.peer.session.has_timed_out(countdown)
    }

    /// Whether sends have long been waiting for a receiver that has not left.
    pub fn is_hanging(&self) -> bool {
        let is_hanging = |state: &mut State| {
            state.sender.has_incomplete_sends()
                && state.halt.is_long()
                && !state.life.has_peer_left()
        };
        self.core.with(is_hanging) == Some(true)
    }

    /// Closes the link, and tells the receiver why.
    pub fn abort(&self, cause: Error) {
        self.core.with(|state| state.life.fail(cause));
        self.close();
    }

    /// Once this returns, nothing reads the region.
    pub fn release(&self, region: &Region) {
        // Taking a loan back may wait, so it is dropped with no lock held.
        let _share = self.core.with(|state| {
            if state.sender.uses(region.id()) || !state.life.is_good() {
                state.life.abort();
                self.core.finish(state);
            }
            let share = state.shares.remove(region.id());
            share.inspect(|_| _ = self.core.changed.notify(usize::MAX))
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

impl Drop for SendLink {
    fn drop(&mut self) {
        self.close();
    }
}

impl SendLink {
    /// Does what a drop does, for a link that a hung registration still borrows.
    pub fn close(&self) {
        let mut guard = self.core.state.lock();
        if let Some(mut state) = guard.take() {
            state.leave_direct();
            self.core.finish(&mut state);
            state.meter.track.record(|| Step::Closed);
            drop(guard);
            state
                .tally
                .close(state.sender.bytes_sent(), state.sender.bytes_mapped());
            if self.steering.is_some() {
                log::info!("closed the link to {}: {}", self.core.host, state.tally);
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
        error.context(format_args!("sending to {}", self.host))
    }

    fn send_message(&self, word: LinkMessage) {
        self.peer.session.send(&Message::Link(self.id, word));
    }

    /// Ends the paths, and tells the receiver what it may not learn from them.
    fn finish(&self, state: &mut State) {
        let express_has_all = state
            .path_set
            .as_mut()
            .is_some_and(|path_set| path_set.express_is_idle());
        let is_streamed = state
            .leave_path_set()
            .is_some_and(|path_set| path_set.is_streamed());
        state.next_control = None;
        if let Some(error) = state.life.farewell() {
            let is_settled = express_has_all || state.settled_eager == state.sender.eager_count();
            // What has reached the receiver's kernel needs only to be read.
            let eager = if is_settled { u64::MAX } else { 0 };
            let seen = RecvWatermark {
                eager,
                first_slot: 0,
            };
            let is_needed = state.epoch > 0 && !(is_streamed && is_settled);
            let account = is_needed.then(|| state.sender.commit(seen));
            self.send_message(LinkMessage::SenderClosed { error, account });
        }
        self.changed.notify(usize::MAX);
    }
}

impl State {
    /// # Safety
    /// As for [`SendLink::send`].
    unsafe fn send(&mut self, tag: i32, buffer: Buffer) -> Result<Option<RequestId>> {
        if self.sender.lacks_grant(tag, &buffer) {
            self.on_path_set(PathSet::hear_grants);
        }
        if let Some(cause) = self.life.cause() {
            self.attention.raise();
            self.refused_tag = Some(tag);
            return Err(cause.clone());
        }
        let mut request = None;
        if self.path_set.is_some()
            && self.trouble.broken.is_none()
            && let Some(buffer) = self.with_share(tag, buffer)
        {
            // SAFETY: the caller's promise; a GPU buffer is never sent eagerly.
            let copy = |copy: &mut [u8]| unsafe { memory::copy_out(buffer.address, copy) };
            let taken = self.sender.send(tag, buffer, copy);
            request = taken.inspect_err(|error| self.fail(error.clone()))?;
            if let Some(id) = request {
                (self.meter.track).record(|| Step::Posted(id, buffer.len.into()));
            }
            self.on_path_set(|path_set, sender| {
                if request.is_some() && !buffer.is_batched {
                    path_set.pump(sender)?;
                }
                path_set.request_grants(sender)
            });
            if self.sender.wants_bulk()
                && self.path_set.as_mut().is_some_and(PathSet::asks_for_growth)
            {
                self.attention.alarm();
            }
        }
        Ok(request)
    }

    #[inline(always)]
    fn note_outcome(&mut self, tag: i32, request: Option<RequestId>) -> Option<RequestId> {
        match request {
            Some(_) => self.refused_tag = None,
            None => (self.was_refused, self.refused_tag) = (true, Some(tag)),
        }
        request
    }

    fn test(&mut self, id: RequestId) -> Result<Option<u32>> {
        if self.sender.is_waiting(id) {
            self.advance();
        }
        match (self.take_completed(id)?, self.life.failure()) {
            (None, Some(error)) => Err(error.clone()),
            (done, _) => Ok(done),
        }
    }

    fn take_completed(&mut self, id: RequestId) -> Result<Option<u32>> {
        let done = |&len: &u32| self.meter.track.record(|| Step::Done(id, len.into()));
        Ok(self.sender.take_completed(id)?.inspect(done))
    }

    fn advance(&mut self) {
        // What a departed receiver cannot get must not be reported sent.
        let may_send = self.life.is_good();
        self.on_path_set(|path_set, sender| {
            path_set.poll(sender)?;
            if may_send {
                path_set.pump(sender)
            } else {
                Ok(())
            }
        });
        if !may_send || self.trouble.broken.is_some() {
            self.drain_acknowledgements();
        }
    }

    /// A receiver that has exited breaks the path set at once, while its kernel may go on
    /// retransmitting its last acknowledgements. So the control stream is read to its end.
    #[cold]
    fn drain_acknowledgements(&mut self) {
        if self.life.failure().is_some() {
            return self.complete_seen_at_exit();
        }
        let path_set = self
            .path_set
            .as_mut()
            .filter(|path_set| path_set.is_streamed());
        if let Some(Err(error)) = path_set.map(|path_set| path_set.poll(&mut self.sender))
            && error.scope() != Scope::Path
        {
            self.on_error(error);
        }
        if let Some(control) = self.next_control.as_mut().filter(|_| !self.life.is_good()) {
            // Its end is expected, and no other frame means anything without the resume.
            let _ = control.read(|frame| {
                if let Frame::RecvWatermark(seen) = frame {
                    self.sender.on_receiver_exit(seen);
                }
                Ok(())
            });
        }
        let control = self
            .path_set
            .as_ref()
            .and_then(|path_set| path_set.control.as_ref());
        let may_complete = self.life.has_peer_left()
            && self.sender.has_incomplete_sends()
            && (control.or(self.next_control.as_ref())).is_some_and(Control::may_deliver_more);
        let peer_timeout = self.meter.session.context.peer_timeout;
        self.life
            .expire(if may_complete { peer_timeout } else { GRACE });
        self.complete_seen_at_exit();
    }

    /// Completes the sends of a failed link that the receiver is known to have got.
    fn complete_seen_at_exit(&mut self) {
        if let Some(seen) = self.seen_at_exit.take_if(|_| self.life.failure().is_some()) {
            // The paths end first, since they may still be reading those sends' buffers.
            self.leave_path_set();
            self.sender.on_receiver_exit(seen);
        }
    }

    /// The paths of a failed link, or of a broken path set, are left alone.
    fn on_path_set(&mut self, call: impl FnOnce(&mut PathSet, &mut Sender) -> Result<()>) {
        if let Some(path_set) = &mut self.path_set
            && self.trouble.broken.is_none()
            && self.life.failure().is_none()
            && let Err(error) = call(path_set, &mut self.sender)
        {
            self.on_path_error(error);
        }
    }

    /// For an error of a path.
    #[cold]
    fn on_path_error(&mut self, error: Error) {
        // The receiver may have exited, after its last acknowledgements.
        if let Some(path_set) = &mut self.path_set {
            let _ = path_set.poll(&mut self.sender);
        }
        self.on_error(error);
    }

    #[cold]
    fn on_error(&mut self, error: Error) {
        match error.scope() {
            Scope::Path | Scope::PathIfGone => {
                self.trouble.broken.get_or_insert((Instant::now(), error));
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
