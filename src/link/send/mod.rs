//! The sending end of a link: the data calls.

mod dial;
mod driver;
mod ipc_export;
mod lazy_streams;
mod notices;
mod open;
mod path_set;

use std::sync::Arc;

pub(super) use dial::dial;
use futures_channel::oneshot;

use self::ipc_export::IpcExports;
use self::path_set::{ChunkTrace, PathSet, SendStreams};
use super::shell::{self, Link, Role};
use crate::error::{Error, Result};
use crate::memory::{self, Region};
use crate::peer::{Peer, RouteInterest};
use crate::protocol::frame::Frame;
use crate::protocol::info::Fabric;
use crate::protocol::message::{Acceptance, LinkMessage};
use crate::protocol::rma::Transport;
use crate::protocol::{Buffer, RequestId, Sender};
use crate::runtime::{Countdown, Task};
use crate::telemetry::trace::Step;
use crate::transport::verbs::{QueuePairWork, SendRails};

pub type SendLink = Link<Sending>;
type Core = shell::Core<Sending>;
type State = shell::State<Sending>;

/// What only the sender has outside the link's lock.
pub struct SendShared {
    peer: Arc<Peer>,
}

/// What only the sender has behind the link's lock.
#[derive(Default)]
pub struct Sending {
    trace: ChunkTrace,
    exports: IpcExports,
    interest: Option<RouteInterest>,
    /// The task that waits for a permit to migrate, and then holds it.
    permit: Option<Task<()>>,
    /// Passes the receiver's answer to the task that opens the next paths.
    awaits_acceptance: Option<oneshot::Sender<Acceptance>>,
}

impl SendLink {
    /// `None` means that nothing was taken, and the caller should ask again.
    ///
    /// # Safety
    /// The buffer comes from this link's registrar. It may be read until the request is done, its
    /// region released or the link dropped.
    #[inline(always)]
    pub unsafe fn send(&self, tag: i32, buffer: Buffer) -> Result<Option<RequestId>> {
        self.try_with(
            #[inline(always)]
            // SAFETY: the buffer is lent until the request is done.
            |state| unsafe { state.send(tag, buffer) },
        )
    }

    /// Like [`SendLink::send`], and also returns the queue pairs that carry the message.
    ///
    /// # Safety
    /// As for [`SendLink::send`].
    pub unsafe fn send_and_describe(
        &self,
        tag: i32,
        buffer: Buffer,
    ) -> Result<Option<(RequestId, Vec<QueuePairWork>)>> {
        self.try_with(|state| {
            let before = state.rails().map(SendRails::positions);
            // SAFETY: the buffer is lent until the request is done.
            let Some(id) = unsafe { state.send(tag, buffer) }? else {
                return Ok(None);
            };
            let rails = state.rails().zip(before);
            let works = rails.map(|(rails, before)| rails.work_since(before, buffer.len));
            Ok(Some((id, works.unwrap_or_default())))
        })
    }

    /// The message's length, once the request is done.
    pub fn test(&self, id: RequestId) -> Result<Option<u32>> {
        let mut done = None;
        self.when_done(id, |len| done = Some(len))?;
        Ok(done)
    }

    /// Like [`SendLink::test`], but inlined, for the fast path.
    #[inline(always)]
    pub fn when_done(&self, id: RequestId, report: impl FnOnce(u32)) -> Result<()> {
        self.try_with(
            #[inline(always)]
            |state| Ok(state.test(id)?.map(report)),
        )
        .map(drop)
    }

    /// Wakes a receiver that posts only on demand: the message of that number is coming.
    pub fn announce(&self, number: u64) {
        self.core.send_message(LinkMessage::Announce(number));
    }

    /// The transport in use, or `None` during a migration.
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

    /// The packets that the TCP streams in use have sent, and those of them that were lost.
    pub fn tcp_packets(&self) -> [u64; 2] {
        let flows = self.core.with(|state| Sending::path_status(state).flows);
        let samples = flows.iter().flatten().filter_map(|flow| flow.tcp);
        samples.fold([0, 0], |[packets, lost], it| {
            [packets + u64::from(it.packets), lost + u64::from(it.lost)]
        })
    }

    /// The error of a link that takes no more sends.
    pub fn check(&self) -> Result<()> {
        let cause = |state: &mut State| state.link().cause().cloned().map_or(Ok(None::<()>), Err);
        self.try_with(cause).map(drop)
    }

    /// Polls a limit on the receiver, which starts anew whenever that is found stopped.
    pub fn has_timed_out(&self, countdown: &mut Countdown) -> bool {
        self.core.session.has_timed_out(countdown)
    }

    /// Once this returns, nothing reads the region, unless a fence has failed.
    pub fn release(&self, region: &Region) -> Result<()> {
        let fenced = self
            .abort_if(|state| state.machine.sender.uses(region.id()) || !state.link().is_open());
        // Withdrawing an export may wait for a copy, so the export is dropped with no lock held.
        let export = (self.core).with(|state| state.role.exports.remove(region.id()));
        if let Some(Some(_)) = &export {
            self.core.changed.notify(usize::MAX);
        }
        fenced
    }
}

impl State {
    fn rails(&self) -> Option<&SendRails> {
        match &self.path_set {
            Some(PathSet::Verbs(rails)) => Some(rails),
            _ => None,
        }
    }

    /// The path set, if it is on TCP or shared memory.
    fn streams(&mut self) -> Option<&mut SendStreams> {
        self.path_set.as_mut()?.streams_mut()
    }

    /// # Safety
    /// As for [`SendLink::send`].
    #[inline(always)]
    unsafe fn send(&mut self, tag: i32, buffer: Buffer) -> Result<Option<RequestId>> {
        let (is_healthy, sender) = (self.link().may_transmit(), &mut self.machine.sender);
        let request = if let Some(PathSet::Verbs(rails)) = &mut self.path_set
            && is_healthy
            && !buffer.is_batched
            && rails.fits_fast_path(buffer.len, sender)
        {
            // SAFETY: the buffer is lent until the request is done.
            match unsafe { rails.send(tag, buffer, sender) } {
                Ok(Some((id, outcome))) => {
                    self.role.trace.record_send(id, buffer.len, sender);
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
        self.watchdog.start_ticks();
        self.machine.note_send(tag, request);
        Ok(request)
    }

    /// # Safety
    /// As for [`SendLink::send`].
    #[inline(never)]
    unsafe fn send_on_slow_path(&mut self, tag: i32, buffer: Buffer) -> Result<Option<RequestId>> {
        if self.machine.sender.wants_replies(tag, &buffer) {
            self.on_path_set(|path_set, sender, _| path_set.poll_grants(sender));
        }
        if let Some(cause) = self.link().cause().cloned() {
            self.watchdog.start_ticks();
            self.machine.note_send(tag, None);
            return Err(cause);
        }
        if self.path_set.is_none() || !self.link().may_transmit() {
            return Ok(None);
        }
        let Some(buffer) = self.with_export(tag, buffer) else {
            return Ok(None);
        };
        let taken = self.machine.sender.send(tag, buffer);
        let request = taken.inspect_err(|error| self.fail(error.clone()))?;
        if let Some(id) = request {
            (self.role.trace).record_send(id, buffer.len, &self.machine.sender);
        }
        self.on_path_set(|path_set, sender, trace| {
            if request.is_some() && !buffer.is_batched && !sender.is_in_short_run() {
                path_set.transmit(sender, trace)?;
            }
            path_set.request_grants(sender)
        });
        // SAFETY: the buffer is lent for reading, and a GPU buffer is never sent eagerly.
        (self.machine.sender).save_eager(|from, copy| unsafe { memory::copy_out(from, copy) });
        self.request_bulk_streams();
        Ok(request)
    }

    /// Has the background open the bulk streams, once a message wants them.
    fn request_bulk_streams(&mut self) {
        if self.machine.sender.wants_bulk() && self.streams().is_some_and(|it| it.lazy.request()) {
            self.watchdog.inspect_now();
        }
    }

    #[inline(always)]
    fn test(&mut self, id: RequestId) -> Result<Option<u32>> {
        let (is_healthy, sender) = (self.link().may_transmit(), &mut self.machine.sender);
        if let Some(PathSet::Verbs(rails)) = &mut self.path_set
            && is_healthy
            && !sender.has_backlog()
        {
            if !sender.is_waiting(id) {
                return self.take_completed(id);
            }
            match rails.poll_completions(sender) {
                Ok(false) => return Ok(None),
                Ok(true) => {
                    self.role.trace.record_chunks(sender);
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
        if self.machine.sender.is_waiting(id) {
            self.advance();
        }
        match (self.take_completed(id)?, self.link().failure()) {
            (None, Some(error)) => Err(error.clone()),
            (done, _) => Ok(done),
        }
    }

    #[inline(always)]
    fn take_completed(&mut self, id: RequestId) -> Result<Option<u32>> {
        let done = self.machine.sender.take_completed(id)?;
        if let Some(len) = done {
            self.stats.track.record(|| Step::Done(id, len.into()));
        }
        Ok(done)
    }

    /// Polls the paths, and gives them what is waiting to be sent.
    fn advance(&mut self) {
        if self.machine.may_poll()
            && let Some(path_set) = &mut self.path_set
            && let Err(error) = path_set.poll(&mut self.machine.sender, &mut self.role.trace)
        {
            self.on_error(error);
        }
        self.on_path_set(PathSet::transmit);
        if self.machine.awaits_watermark() {
            self.read_watermarks();
        }
    }

    #[cold]
    fn read_watermarks(&mut self) {
        if let Some(next) = self.next.as_mut().and_then(|it| it.path_set.streams_mut()) {
            // The stream's end is expected, and no other frame means anything without the resume.
            let _ = next.control.read(|frame| {
                if let Frame::RecvWatermark(watermark) = frame {
                    self.machine.sender.on_receiver_exit(watermark);
                }
                Ok(())
            });
        }
    }

    /// Does nothing unless the link may transmit. What a departed receiver cannot get must not be
    /// reported sent.
    fn on_path_set(
        &mut self,
        call: impl FnOnce(&mut PathSet, &mut Sender, &mut ChunkTrace) -> Result<()>,
    ) {
        if self.link().may_transmit()
            && let Some(path_set) = &mut self.path_set
            && let Err(error) = call(path_set, &mut self.machine.sender, &mut self.role.trace)
        {
            self.on_path_error(error);
        }
    }

    #[cold]
    #[inline(never)]
    fn on_path_error(&mut self, error: Error) {
        // The receiver may have exited, after its last acknowledgements.
        if let Some(path_set) = &mut self.path_set {
            let _ = path_set.poll(&mut self.machine.sender, &mut self.role.trace);
        }
        self.on_error(error);
    }
}
