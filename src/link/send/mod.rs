//! The sending end of a link: the host's calls.

mod dial;
mod inspect;
mod ipc_export;
mod lazy_streams;
mod migration;
mod open;
mod path_set;
mod snapshot;
mod steer;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use dial::dial;

use self::inspect::Outage;
use self::ipc_export::IpcExports;
use self::path_set::{ChunkTrace, PathSet, SendStreams};
use super::shell::{self, Link, Role};
use super::stall::{Stall, Stalls};
use crate::error::{Error, Result, Scope};
use crate::memory::{self, Region};
use crate::peer::Peer;
use crate::protocol::frame::Frame;
use crate::protocol::handshake::Side;
use crate::protocol::info::Fabric;
use crate::protocol::message::{BlockedReason, LinkMessage};
use crate::protocol::migration::RecvWatermark;
use crate::protocol::rma::Transport;
use crate::protocol::{Buffer, RequestId, Sender};
use crate::runtime::Countdown;
use crate::telemetry::trace::Step;
use crate::transport::verbs::SendRails;

/// An adapter's acknowledgement may be slower than the news that the receiver has exited.
const GRACE: Duration = Duration::from_millis(200);

pub type SendLink = Link<Sending>;
type Core = shell::Core<Sending>;
type State = shell::State<Sending>;

/// What only the sender has outside the link's lock.
pub struct SendShared {
    peer: Arc<Peer>,
    /// The communicator's traffic class.
    class: Option<u8>,
}

/// What only the sender has behind the link's lock.
pub struct Sending {
    sender: Sender,
    trace: ChunkTrace,
    exports: IpcExports,
    /// What the receiver had when its process began to exit.
    seen_at_exit: Option<RecvWatermark>,
    stalls: Stalls,
    /// The longest, at either end.
    stall: Option<Stall>,
    receivers_stall: Option<Stall>,
    /// When the receiver was asked for the PSNs that it still owes.
    psn_query: Option<Instant>,
    /// The same for the last that came.
    sounded: Option<Instant>,
    /// The receiver's last answer to a proposal or a commit.
    answer: Option<LinkMessage>,
    /// So many eager messages are known to have reached the receiver's host.
    settled_eager: u64,
    /// A send has been turned away since the last inspection.
    was_refused: bool,
    /// Of the last send, if that was turned away.
    refused_tag: Option<i32>,
    told_blocked_reason: Option<BlockedReason>,
    outage: Outage,
}

impl SendLink {
    /// `None` means that nothing was taken, and the caller should ask again.
    ///
    /// # Safety
    /// The buffer comes from this link's registrar. It may be read until the request is done, its
    /// region released or the link dropped.
    #[inline(always)]
    pub unsafe fn send(&self, tag: i32, buffer: Buffer) -> Result<Option<RequestId>> {
        self.attempt(
            #[inline(always)]
            // SAFETY: the buffer is lent until the request is done.
            |state| unsafe { state.send(tag, buffer) },
        )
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
            |state| Ok(state.test(id)?.map(report)),
        )
        .map(drop)
    }

    /// Wakes a receiver that posts only on demand: the message of that number is coming.
    pub fn announce(&self, number: u64) {
        self.core.send_message(LinkMessage::Announce(number));
    }

    /// `None` during a migration.
    pub fn transport(&self) -> Option<Transport> {
        self.core.with(|state| {
            Some(match state.path_set.as_ref()? {
                PathSet::Verbs(_) => Transport::Verbs,
                PathSet::Streams(streams) if streams.striping.maps => Transport::CudaIpc,
                PathSet::Streams(streams) if streams.rails[0].route.fabric == Fabric::Local => {
                    Transport::Shm
                }
                PathSet::Streams(_) => Transport::Tcp,
            })
        })?
    }

    /// The error of a link that takes no more sends.
    pub fn check(&self) -> Result<()> {
        let cause = |state: &mut State| state.life.cause().cloned().map_or(Ok(None::<()>), Err);
        self.attempt(cause).map(drop)
    }

    /// Polls a limit on the receiver, which starts anew whenever that is found stopped.
    pub fn has_timed_out(&self, countdown: &mut Countdown) -> bool {
        self.core.session.has_timed_out(countdown)
    }

    /// Once this returns, nothing reads the region.
    pub fn release(&self, region: &Region) {
        self.abort_if(|state| state.role.sender.uses(region.id()) || !state.life.is_good());
        // Withdrawing an export may wait for a copy, so the export is dropped with no lock held.
        let export = (self.core).with(|state| state.role.exports.remove(region.id()));
        if let Some(Some(_)) = &export {
            self.core.changed.notify(usize::MAX);
        }
    }
}

impl Role for Sending {
    const SIDE: Side = Side::Sending;
    type Shared = SendShared;
    type Rails = SendRails;
    type Streams = SendStreams;

    fn has_open_requests(&self) -> bool {
        self.sender.has_incomplete_sends()
    }

    fn bytes_mapped(&self) -> u64 {
        self.sender.bytes_mapped()
    }

    fn collect(state: &mut State) {
        let retransmitted = state.streams().map(|streams| streams.retransmitted());
        let carried = state.role.sender.take_traffic();
        (state.stats).collect(carried, retransmitted.unwrap_or_default());
    }

    fn finish(core: &Core, state: &mut State) {
        let was_on_streams = state.streams().is_some();
        let has_sent_all = state.streams().is_some_and(SendStreams::eager_is_delivered);
        drop(state.leave_path_set());
        state.next = None;
        if let Some(error) = state.life.farewell() {
            let sender = &mut state.role.sender;
            let is_settled = has_sent_all || state.role.settled_eager == sender.eager_count();
            // What has reached the receiver's kernel needs only to be read.
            let seen = RecvWatermark {
                eager: if is_settled { u64::MAX } else { 0 },
                first_slot: 0,
            };
            let is_needed = state.epoch > 0 && !(was_on_streams && is_settled);
            let account = is_needed.then(|| sender.commit(seen));
            core.send_message(LinkMessage::SenderClosed { error, account });
        }
        core.changed.notify(usize::MAX);
    }
}

impl State {
    /// The path set, if it is on TCP or shared memory.
    fn streams(&mut self) -> Option<&mut SendStreams> {
        self.path_set.as_mut()?.streams_mut()
    }

    /// # Safety
    /// As for [`SendLink::send`].
    #[inline(always)]
    unsafe fn send(&mut self, tag: i32, buffer: Buffer) -> Result<Option<RequestId>> {
        let (is_healthy, role) = (self.is_healthy(), &mut self.role);
        let request = if let Some(PathSet::Verbs(rails)) = &mut self.path_set
            && is_healthy
            && !buffer.is_batched
            && rails.fits_fast_path(buffer.len, &role.sender)
        {
            // SAFETY: the buffer is lent until the request is done.
            match unsafe { rails.send(tag, buffer, &mut role.sender) } {
                Ok(Some((id, outcome))) => {
                    role.trace.record_send(id, buffer.len, &role.sender);
                    if let Err(error) = outcome {
                        self.on_path_error(error);
                    }
                    Some(id)
                }
                Ok(None) => None,
                Err(error) => {
                    self.fail(error.clone());
                    return Err(error);
                }
            }
        } else {
            // SAFETY: the buffer is lent until the request is done.
            unsafe { self.send_on_slow_path(tag, buffer) }?
        };
        self.attention.raise();
        if request.is_some() {
            self.role.refused_tag = None;
        } else {
            self.role.was_refused = true;
            self.role.refused_tag = Some(tag);
        }
        Ok(request)
    }

    /// # Safety
    /// As for [`SendLink::send`].
    #[inline(never)]
    unsafe fn send_on_slow_path(&mut self, tag: i32, buffer: Buffer) -> Result<Option<RequestId>> {
        if self.role.sender.lacks_grant(tag, &buffer) {
            self.on_path_set(|path_set, role| path_set.poll_grants(&mut role.sender));
        }
        if let Some(cause) = self.life.cause() {
            self.attention.raise();
            self.role.refused_tag = Some(tag);
            return Err(cause.clone());
        }
        if self.path_set.is_none() || self.broken.is_some() {
            return Ok(None);
        }
        let Some(buffer) = self.with_export(tag, buffer) else {
            return Ok(None);
        };
        // SAFETY: the buffer is lent for reading, and a GPU buffer is never sent eagerly.
        let copy = |copy: &mut [u8]| unsafe { memory::copy_out(buffer.address, copy) };
        let taken = self.role.sender.send(tag, buffer, copy);
        let request = taken.inspect_err(|error| self.fail(error.clone()))?;
        if let Some(id) = request {
            (self.role.trace).record_send(id, buffer.len, &self.role.sender);
        }
        self.on_path_set(|path_set, role| {
            if request.is_some() && !buffer.is_batched {
                path_set.transmit(&mut role.sender, &mut role.trace)?;
            }
            path_set.request_grants(&mut role.sender)
        });
        self.request_bulk_streams();
        Ok(request)
    }

    /// Has the background open the bulk streams, once a message wants them.
    fn request_bulk_streams(&mut self) {
        if self.role.sender.wants_bulk() && self.streams().is_some_and(|it| it.lazy.request()) {
            self.attention.alarm();
        }
    }

    #[inline(always)]
    fn test(&mut self, id: RequestId) -> Result<Option<u32>> {
        let (is_healthy, role) = (self.is_healthy(), &mut self.role);
        if let Some(PathSet::Verbs(rails)) = &mut self.path_set
            && is_healthy
            && !role.sender.has_backlog()
        {
            if !role.sender.is_waiting(id) {
                return self.take_completed(id);
            }
            match rails.poll_completions(&mut role.sender) {
                Ok(false) => return Ok(None),
                Ok(true) => {
                    role.trace.record_chunks(&role.sender);
                    return self.take_completed(id);
                }
                Err(error) => self.on_path_error(error),
            }
        }
        // Unpacking the result keeps the fast path's result in registers.
        let len = self.test_on_slow_path(id)?;
        Ok(len)
    }

    #[inline(never)]
    fn test_on_slow_path(&mut self, id: RequestId) -> Result<Option<u32>> {
        if self.role.sender.is_waiting(id) {
            self.advance();
        }
        match (self.take_completed(id)?, self.life.failure()) {
            (None, Some(error)) => Err(error.clone()),
            (done, _) => Ok(done),
        }
    }

    #[inline(always)]
    fn take_completed(&mut self, id: RequestId) -> Result<Option<u32>> {
        let done = self.role.sender.take_completed(id)?;
        if let Some(len) = done {
            self.stats.track.record(|| Step::Done(id, len.into()));
        }
        Ok(done)
    }

    /// Polls the paths, and gives them what is waiting to be sent.
    fn advance(&mut self) {
        // What a departed receiver cannot get must not be reported sent.
        let may_send = self.life.is_good();
        self.on_path_set(|path_set, role| {
            path_set.poll(&mut role.sender, &mut role.trace)?;
            if may_send {
                path_set.transmit(&mut role.sender, &mut role.trace)?;
            }
            Ok(())
        });
        if !may_send || self.broken.is_some() {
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
        if let Some(path_set @ PathSet::Streams(_)) = &mut self.path_set
            && let Err(error) = path_set.poll(&mut self.role.sender, &mut self.role.trace)
            && error.scope() != Scope::Path
        {
            self.on_error(error);
        }
        let mut next = self.next.as_mut().and_then(|it| it.path_set.streams_mut());
        if let Some(next) = next.as_mut().filter(|_| !self.life.is_good()) {
            // The stream's end is expected, and no other frame means anything without the resume.
            let _ = next.control.read(|frame| {
                if let Frame::RecvWatermark(seen) = frame {
                    self.role.sender.on_receiver_exit(seen);
                }
                Ok(())
            });
        }
        let streams = self.path_set.as_mut().and_then(PathSet::streams_mut);
        let may_complete = self.life.has_peer_left()
            && self.role.sender.has_incomplete_sends()
            && (streams.or(next)).is_some_and(|it| it.control.may_deliver_more());
        let peer_timeout = self.stats.session.context.peer_timeout;
        self.life
            .expire(if may_complete { peer_timeout } else { GRACE });
        self.complete_seen_at_exit();
    }

    /// Completes the sends of a failed link that the receiver is known to have got.
    fn complete_seen_at_exit(&mut self) {
        if self.life.failure().is_some()
            && let Some(seen) = self.role.seen_at_exit.take()
        {
            // The paths end first, since they may still be reading those sends' buffers.
            drop(self.leave_path_set());
            self.role.sender.on_receiver_exit(seen);
        }
    }

    /// Does nothing if the link has failed or the path set is broken.
    fn on_path_set(&mut self, call: impl FnOnce(&mut PathSet, &mut Sending) -> Result<()>) {
        if let Some(path_set) = &mut self.path_set
            && self.broken.is_none()
            && self.life.failure().is_none()
            && let Err(error) = call(path_set, &mut self.role)
        {
            self.on_path_error(error);
        }
    }

    #[cold]
    #[inline(never)]
    fn on_path_error(&mut self, error: Error) {
        // The receiver may have exited, after its last acknowledgements.
        if let Some(path_set) = &mut self.path_set {
            let _ = path_set.poll(&mut self.role.sender, &mut self.role.trace);
        }
        self.on_error(error);
    }
}
