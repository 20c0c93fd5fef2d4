//! The host's calls in the usual case on RDMA: a healthy link with one queue pair, on the device's
//! own NIC.
//!
//! While a link is in that state its path is taken out of the weave, so that one look tells so.
//! Everything else goes through [`State::in_full`], which puts the path back for its duration.
//! Its results are unpacked and packed again, which keeps those of the usual case in registers.

use std::any::Any;

use super::State;
use crate::error::{Error, Result};
use crate::protocol::{Buffer, RequestId};
use crate::sys::verbs::Polled;
use crate::transport::GrantCarrier;
use crate::transport::verbs::VerbsRecv;

impl State {
    /// `None` if it did nothing.
    ///
    /// # Safety
    /// As for [`RecvLink::receive`](super::RecvLink::receive).
    #[inline(always)]
    pub(super) unsafe fn receive_directly(
        &mut self,
        buffers: &[(i32, Buffer)],
    ) -> Option<RequestId> {
        let path = self.direct.as_mut()?;
        let (id, first) = self.receiver.post_granted(buffers)?;
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { path.grant(first, buffers) } {
            self.suffer_directly(error);
        }
        self.attention.raise();
        Some(id)
    }

    /// The start of a test. `None` if that is all of it. The watchdog looks for alarms.
    #[inline(always)]
    pub(super) fn look(&mut self, id: RequestId) -> Option<Polled> {
        match &mut self.direct {
            Some(path) if self.receiver.is_waiting(id) => {
                Some(path.look()).filter(|it| !it.is_nothing())
            }
            _ => Some(Polled::NOTHING),
        }
    }

    #[inline(always)]
    pub(super) fn test_directly(
        &mut self,
        id: RequestId,
        polled: Polled,
        report: impl FnOnce(&[u32]),
    ) -> Result<Option<()>> {
        'direct: {
            let Some(path) = &mut self.direct else {
                break 'direct;
            };
            if !polled.is_nothing() {
                if let Err(error) = path.report(polled, 0, &mut self.receiver) {
                    self.end_path_directly(error);
                    break 'direct;
                }
                // A completion may have made room for grants.
                if let Err(error) = path.flush() {
                    self.suffer_directly(error);
                    break 'direct;
                }
            }
            return Ok(self.receiver.take_completed(id)?.map(report));
        }
        let done = self.in_full(move |state| state.test(id, report))?;
        Ok(done)
    }

    #[inline(never)]
    pub(super) fn in_full<T>(&mut self, call: impl FnOnce(&mut Self) -> T) -> T {
        self.leave_direct();
        let outcome = call(self);
        if !self.weave.is_streamed() {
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
        self.weave.paths[0] = self.direct.take().map(|path| path as _);
    }

    #[inline(never)]
    fn go_direct(&mut self) {
        let is_healthy = self.life.is_good() && self.broken.is_none();
        if let [only] = &mut self.weave.paths[..]
            && is_healthy
            && !self.flushers.holds_back()
            && !self.meter.track.is_on()
            && let Some(path) = only.take()
        {
            let path = (path as Box<dyn Any>).downcast::<VerbsRecv>();
            self.direct = Some(path.expect("a weave without streams has queue pairs"));
        }
    }

    #[cold]
    #[inline(never)]
    fn suffer_directly(&mut self, error: Error) {
        self.in_full(|state| state.suffer(error));
    }

    #[cold]
    #[inline(never)]
    fn end_path_directly(&mut self, error: Error) {
        self.in_full(|state| {
            state.weave.end_path(0);
            state.suffer(error);
        });
    }
}
