//! The host's calls in the usual case on RDMA: a healthy link. Each message is then one chunk,
//! however long, or one for each rail; only its replay is cut finely.
//!
//! While a link is in that state its paths are taken out of the path set, so that one look tells so.
//! Everything else goes through [`State::in_full`], which puts the paths back for its duration.
//! Its results are unpacked and packed again, which keeps those of the usual case in registers.

use std::any::Any;
use std::sync::Arc;

use super::State;
use super::lookout::{Keeper, Lookout};
use crate::error::{Error, Result};
use crate::protocol::{Buffer, PathId, RAILS, RequestId, Sender};
use crate::sys::verbs::Polled;
use crate::transport::verbs::{MAX_PARTS, MAX_SHARED, VerbsSend};

/// The path set's paths, while they are lent to the calls here.
pub struct Direct {
    #[expect(clippy::vec_box, reason = "they pass to the weave and back")]
    rails: Vec<Box<VerbsSend>>,
    /// Messages shorter than this go whole on the only rail. Zero if there is no such.
    whole_below: u32,
    /// The same for those that are shared out.
    shared_below: u32,
    /// Of such a message, for each rail.
    parts: u32,
    lookout: Keeper,
}

impl State {
    /// # Safety
    /// As for [`SendLink::send`](super::SendLink::send).
    #[inline(always)]
    pub(super) unsafe fn send_directly(
        &mut self,
        tag: i32,
        buffer: Buffer,
    ) -> Result<Option<RequestId>> {
        let (len, direct) = (buffer.len, &self.direct);
        let is_plain = !buffer.is_batched && !self.shares.may_hold(&buffer);
        // SAFETY: the caller's promise.
        let request = unsafe {
            if is_plain && len < direct.whole_below && self.sender.takes_directly(1, 1) {
                self.send_whole(tag, buffer)?
            } else if is_plain && len < direct.shared_below {
                self.send_shared(tag, buffer)?
            } else {
                self.in_full(move |state| state.send(tag, buffer))?
            }
        };
        self.attention.raise();
        Ok(self.note_outcome(tag, request))
    }

    #[inline(always)]
    unsafe fn send_whole(&mut self, tag: i32, buffer: Buffer) -> Result<Option<RequestId>> {
        let path = &mut *self.direct.rails[0];
        match self.sender.send_whole(
            tag,
            buffer,
            #[inline(always)]
            || path.next_grant(1),
        ) {
            Ok(Some((id, piece, group_info))) => {
                // SAFETY: the caller's promise.
                if let Err(error) = unsafe { path.post_whole(piece, group_info) } {
                    self.stumble_directly(error);
                }
                Ok(Some(id))
            }
            Ok(None) => {
                self.await_grant();
                Ok(None)
            }
            Err(error) => Err(self.fail_directly(error)),
        }
    }

    #[inline(always)]
    unsafe fn send_shared(&mut self, tag: i32, buffer: Buffer) -> Result<Option<RequestId>> {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.direct.rails.len(), self.direct.parts) {
                // The two ports of a peer info are the usual fusion, and get code without loops.
                (2, 1) => self.send_in_parts::<2>(tag, buffer, (2, 1)),
                shape => {
                    let send =
                        move |state: &mut Self| state.send_in_parts::<RAILS>(tag, buffer, shape);
                    let request = self.aside(send)?;
                    Ok(request)
                }
            }
        }
    }

    /// Keeps a rarer case out of the code of the usual ones.
    #[inline(never)]
    fn aside<T>(&mut self, call: impl FnOnce(&mut Self) -> T) -> T {
        call(self)
    }

    /// For a send that found no grant.
    #[inline(never)]
    fn await_grant(&mut self) {
        let entry = self.direct.rails.first().and_then(|rail| rail.next_entry());
        if let Some(entry) = entry.filter(|_| !self.sender.has_any_grant()) {
            self.direct.lookout.begin(entry);
        }
    }

    #[inline(always)]
    unsafe fn send_in_parts<const N: usize>(
        &mut self,
        tag: i32,
        buffer: Buffer,
        (count, parts): (usize, u32),
    ) -> Result<Option<RequestId>> {
        if !self.sender.takes_directly(count, parts) {
            // SAFETY: the caller's promise.
            let request = self.in_full(move |state| unsafe { state.send(tag, buffer) })?;
            return Ok(request);
        }
        let rails = &mut self.direct.rails[..count];
        let claim = match self.sender.claim::<N>(
            tag,
            buffer,
            #[inline(always)]
            || rails[0].next_grant(N),
        ) {
            Ok(Some(claim)) => claim,
            Ok(None) => {
                self.await_grant();
                return Ok(None);
            }
            Err(error) => return Err(self.fail_directly(error)),
        };
        let mut failure = None;
        let id = self.sender.share_out(
            claim,
            buffer,
            (count, parts),
            #[inline(always)]
            |rail, piece, stripe_part| {
                // SAFETY: the caller's promise.
                if let Err(error) = unsafe { rails[rail].post_stripe_part(piece, stripe_part) } {
                    failure = Some(error);
                }
            },
        );
        if let Some(error) = failure {
            self.stumble_directly(error);
        }
        Ok(Some(id))
    }

    /// The watchdog looks for alarms.
    #[inline(always)]
    pub(super) fn test_directly(&mut self, id: RequestId) -> Result<Option<u32>> {
        'direct: {
            let outcome = match &mut self.direct.rails[..] {
                [only] if self.sender.is_waiting(id) => match only.look() {
                    polled if polled.is_nothing() => return Ok(None),
                    polled => only.confirm(polled, 0, &mut self.sender),
                },
                [] => break 'direct,
                _ if !self.sender.is_waiting(id) => Ok(()),
                [first, second] => match [first.look(), second.look()] {
                    [one, other] if one.is_nothing() && other.is_nothing() => return Ok(None),
                    [one, other] => self.confirm_pair(one, other),
                },
                _ => self.confirm_all(),
            };
            if let Err(error) = outcome {
                self.stumble_directly(error);
                break 'direct;
            }
            return self.sender.take_completed(id);
        }
        let len = self.in_full(move |state| state.test(id))?;
        Ok(len)
    }

    /// One rail's error keeps no other from being heard.
    #[inline(never)]
    fn confirm_pair(&mut self, one: Polled, other: Polled) -> Result<()> {
        let [first, second] = &mut self.direct.rails[..] else {
            unreachable!("it has looked at two lanes");
        };
        let one = confirm(first, one, 0, &mut self.sender);
        let other = confirm(second, other, 1, &mut self.sender);
        self.sender.end_round(2);
        one.and(other)
    }

    #[inline(never)]
    fn confirm_all(&mut self) -> Result<()> {
        let mut has_news = false;
        for (path, rail) in self.direct.rails.iter_mut().enumerate() {
            let polled = rail.look();
            has_news |= !polled.is_nothing();
            confirm(rail, polled, path, &mut self.sender)?;
        }
        if has_news {
            self.sender.end_round(self.direct.rails.len());
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn in_full<T>(&mut self, call: impl FnOnce(&mut Self) -> T) -> T {
        self.leave_direct();
        let outcome = call(self);
        if self
            .path_set
            .as_ref()
            .is_some_and(|path_set| !path_set.is_streamed())
        {
            self.go_direct();
        }
        outcome
    }

    #[inline(always)]
    pub(super) fn leave_direct(&mut self) {
        if !self.direct.rails.is_empty() {
            self.put_paths_back();
        }
    }

    #[inline(never)]
    fn put_paths_back(&mut self) {
        (self.direct.whole_below, self.direct.shared_below) = (0, 0);
        // So the first send after each of the watchdog's looks tells it again that the host waits.
        self.direct.lookout.end();
        let paths = self.direct.rails.drain(..).map(|path| path as _);
        if let Some(path_set) = &mut self.path_set {
            path_set.paths.extend(paths.enumerate());
        }
    }

    #[inline(never)]
    fn go_direct(&mut self) {
        let is_healthy = self.life.is_good() && self.trouble.broken.is_none();
        if let Some(path_set) = self.path_set.as_mut().filter(|it| !it.paths.is_empty())
            && is_healthy
            && !self.sender.has_backlog()
            && !self.meter.track.is_on()
        {
            let paths = path_set.paths.drain(..).map(|(_, path)| {
                let path = (path as Box<dyn Any>).downcast::<VerbsSend>();
                path.expect("a weave without streams has queue pairs")
            });
            self.direct.rails.extend(paths);
            self.direct.set_limits();
        }
    }

    #[cold]
    #[inline(never)]
    fn stumble_directly(&mut self, error: Error) {
        self.in_full(|state| state.on_path_error(error));
    }

    #[cold]
    #[inline(never)]
    fn fail_directly(&mut self, error: Error) -> Error {
        self.in_full(|state| state.fail(error.clone()));
        error
    }
}

#[inline(always)]
fn confirm(rail: &mut VerbsSend, polled: Polled, path: PathId, sender: &mut Sender) -> Result<()> {
    match polled.is_nothing() {
        true => Ok(()),
        false => rail.confirm(polled, path, sender),
    }
}

impl Direct {
    pub fn new(lookout: Arc<Lookout>) -> Self {
        Self {
            rails: Vec::with_capacity(RAILS),
            whole_below: 0,
            shared_below: 0,
            parts: 0,
            lookout: Keeper::new(lookout),
        }
    }

    fn set_limits(&mut self) {
        let rails = self.rails.iter();
        let longest = rails
            .map(|rail| rail.max_message_bytes())
            .min()
            .unwrap_or(0);
        let most_parts = MAX_PARTS / self.rails.len() as u32;
        self.parts = self.rails[0].parts().min(most_parts);
        match (self.rails.len(), self.parts) {
            (1, 1) => self.whole_below = longest.saturating_add(1),
            _ => self.shared_below = longest.min(MAX_SHARED) + 1,
        }
    }
}
