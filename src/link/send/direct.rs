//! The host's calls in the usual case on RDMA: a healthy link with one queue pair. Each message is
//! then one chunk, however long; only its replay is cut up.
//!
//! While a link is in that state its path is taken out of the weave, so that one look tells so.
//! Everything else goes through [`State::in_full`], which puts the path back for its duration.
//! Its results are unpacked and packed again, which keeps those of the usual case in registers.

use std::any::Any;

use super::State;
use crate::error::{Error, Result};
use crate::protocol::{Buffer, RequestId};
use crate::sys::verbs::Polled;
use crate::transport::verbs::VerbsSend;

impl State {
    /// # Safety
    /// As for [`SendLink::send`](super::SendLink::send).
    #[inline(always)]
    pub(super) unsafe fn send_directly(
        &mut self,
        tag: i32,
        buffer: Buffer,
    ) -> Result<Option<RequestId>> {
        let is_plain = !buffer.is_batched && !self.shares.may_hold(&buffer);
        let path = self.direct.as_mut().filter(|it| it.takes_whole(buffer.len));
        let Some(path) = path.filter(|_| is_plain && self.sender.takes_whole()) else {
            // SAFETY: the caller's promise.
            let request = self.in_full(move |state| unsafe { state.send(tag, buffer) })?;
            return Ok(request);
        };
        let request = match self.sender.send_whole(
            tag,
            buffer,
            #[inline(always)]
            || path.next_grant(),
        ) {
            Ok(Some((id, piece))) => {
                // SAFETY: the caller's promise.
                if let Err(error) = unsafe { path.post_whole(piece) } {
                    self.stumble_directly(error);
                }
                Some(id)
            }
            Ok(None) => None,
            Err(error) => return Err(self.fail_directly(error)),
        };
        self.attention.raise();
        Ok(self.note_outcome(tag, request))
    }

    /// The start of a test. `None` if that is all of it. The watchdog looks for alarms.
    #[inline(always)]
    pub(super) fn look(&mut self, id: RequestId) -> Option<Polled> {
        match &mut self.direct {
            Some(path) if self.sender.is_waiting(id) => {
                Some(path.look()).filter(|it| !it.is_nothing())
            }
            _ => Some(Polled::NOTHING),
        }
    }

    #[inline(always)]
    pub(super) fn test_directly(&mut self, id: RequestId, polled: Polled) -> Result<Option<u32>> {
        if let Some(path) = &mut self.direct {
            let outcome = match polled.is_nothing() {
                true => Ok(()),
                false => path.confirm(polled, 0, &mut self.sender),
            };
            match outcome {
                Ok(()) => return self.sender.take_completed(id),
                Err(error) => self.stumble_directly(error),
            }
        }
        let len = self.in_full(move |state| state.test(id))?;
        Ok(len)
    }

    #[inline(never)]
    pub(super) fn in_full<T>(&mut self, call: impl FnOnce(&mut Self) -> T) -> T {
        self.leave_direct();
        let outcome = call(self);
        if self
            .weave
            .as_ref()
            .is_some_and(|weave| !weave.is_streamed())
        {
            self.go_direct();
        }
        outcome
    }

    #[inline(always)]
    pub(super) fn leave_direct(&mut self) {
        if self.direct.is_some() {
            self.put_path_back();
        }
    }

    #[inline(never)]
    fn put_path_back(&mut self) {
        if let (Some(path), Some(weave)) = (self.direct.take(), &mut self.weave) {
            weave.paths.push((0, path));
        }
    }

    #[inline(never)]
    fn go_direct(&mut self) {
        let is_healthy = self.life.is_good() && self.trouble.broken.is_none();
        if let Some(weave) = self.weave.as_mut().filter(|weave| weave.paths.len() == 1)
            && is_healthy
            && !self.sender.has_backlog()
            && !self.meter.track.is_on()
        {
            let path = weave.paths.pop().map(|(_, path)| path as Box<dyn Any>);
            let path = path.and_then(|path| path.downcast::<VerbsSend>().ok());
            self.direct = Some(path.expect("a weave without streams has queue pairs"));
        }
    }

    #[cold]
    #[inline(never)]
    fn stumble_directly(&mut self, error: Error) {
        self.in_full(|state| state.stumble(error));
    }

    #[cold]
    #[inline(never)]
    fn fail_directly(&mut self, error: Error) -> Error {
        self.in_full(|state| state.fail(error.clone()));
        error
    }
}
