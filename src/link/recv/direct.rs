//! The host's calls in the usual case on RDMA: a healthy link on the device's own NICs.
//!
//! While a link is in that state its paths are taken out of the path set, so that one look tells so.
//! Everything else goes through [`State::in_full`], which puts the paths back for its duration.
//! Its results are unpacked and packed again, which keeps those of the usual case in registers.

use std::any::Any;

use super::State;
use crate::error::{Error, Result};
use crate::protocol::{Buffer, PathId, RAILS, RequestId};
use crate::sys::verbs::Polled;
use crate::transport::verbs::VerbsRecv;
use crate::transport::{GrantCarrier, Receiver};

/// An error comes with the path that it ends, if any.
type Heard = std::result::Result<(), (Option<PathId>, Error)>;

/// The path set's paths, while they are lent to the calls here.
pub struct Direct {
    #[expect(clippy::vec_box, reason = "they pass to the weave and back")]
    rails: Vec<Box<VerbsRecv>>,
    /// The slot of each rail's.
    adapters: [u8; RAILS],
}

impl Default for Direct {
    fn default() -> Self {
        Self {
            rails: Vec::with_capacity(RAILS),
            adapters: [0; RAILS],
        }
    }
}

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
        let Direct { rails, adapters } = &mut self.direct;
        let count = rails.len();
        let path = rails.first_mut()?;
        let (id, first) = self.receiver.post_granted(buffers)?;
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            // The usual counts get code without loops.
            match count {
                1 => path.grant(first, buffers, &adapters[..1]),
                2 => path.grant(first, buffers, &adapters[..2]),
                _ => path.grant(first, buffers, &adapters[..count]),
            }
        };
        if let Err(error) = outcome {
            self.suffer_directly(None, error);
        }
        self.attention.raise();
        Some(id)
    }

    /// The watchdog looks for alarms.
    #[inline(always)]
    pub(super) fn test_directly(
        &mut self,
        id: RequestId,
        report: impl FnOnce(&[u32]),
    ) -> Result<Option<()>> {
        'direct: {
            let outcome = match &mut self.direct.rails[..] {
                [only] if self.receiver.is_waiting(id) => match only.look() {
                    polled if polled.is_nothing() => return Ok(None),
                    polled => handle_message(only, polled, 0, &mut self.receiver),
                },
                [] => break 'direct,
                _ if !self.receiver.is_waiting(id) => Ok(()),
                [first, second] => match [first.look(), second.look()] {
                    [one, other] if one.is_nothing() && other.is_nothing() => return Ok(None),
                    [one, other] if self.hear_pair(one, other) => Ok(()),
                    _ => break 'direct,
                },
                _ => self.hear_all(),
            };
            if let Err((path, error)) = outcome {
                self.suffer_directly(path, error);
                break 'direct;
            }
            return Ok(self.receiver.take_completed(id)?.map(report));
        }
        let done = self.in_full(move |state| state.test(id, report))?;
        Ok(done)
    }

    /// What has been polled must be reported, whatever becomes of the other rail. False if
    /// either has failed.
    #[inline(never)]
    fn hear_pair(&mut self, one: Polled, other: Polled) -> bool {
        let [first, second] = &mut self.direct.rails[..] else {
            unreachable!("it has looked at two lanes");
        };
        let one = handle_message(first, one, 0, &mut self.receiver);
        // It carries no grants.
        let other = match other.is_nothing() {
            true => Ok(()),
            false => second.report(other, 1, &mut self.receiver),
        };
        let is_sound = one.is_ok() && other.is_ok();
        if let Err((path, error)) = one {
            self.suffer_directly(path, error);
        }
        if let Err(error) = other {
            self.suffer_directly(Some(1), error);
        }
        is_sound
    }

    #[inline(never)]
    fn hear_all(&mut self) -> Heard {
        for (path, rail) in self.direct.rails.iter_mut().enumerate() {
            let polled = rail.look();
            handle_message(rail, polled, path, &mut self.receiver)?;
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn in_full<T>(&mut self, call: impl FnOnce(&mut Self) -> T) -> T {
        self.leave_direct();
        let outcome = call(self);
        if !self.path_set.is_streamed() {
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
        let paths = self.direct.rails.drain(..);
        self.path_set
            .paths
            .extend(paths.map(|path| Some(path as _)));
    }

    #[inline(never)]
    fn go_direct(&mut self) {
        let is_healthy = self.life.is_good() && self.broken.is_none();
        if is_healthy
            && self.path_set.paths.iter().all(Option::is_some)
            && !self.flushers.holds_back()
            && !self.meter.track.is_on()
        {
            for path in self.path_set.paths.drain(..).flatten() {
                let path = (path as Box<dyn Any>).downcast::<VerbsRecv>();
                let path = path.expect("a weave without streams has queue pairs");
                self.direct.adapters[self.direct.rails.len()] = path.adapter_slot() as u8;
                self.direct.rails.push(path);
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn suffer_directly(&mut self, ended: Option<PathId>, error: Error) {
        self.in_full(|state| {
            ended.inspect(|&path| state.path_set.end_path(path));
            state.on_error(error);
        });
    }
}

#[inline(always)]
fn handle_message(
    rail: &mut VerbsRecv,
    polled: Polled,
    path: PathId,
    receiver: &mut Receiver,
) -> Heard {
    if polled.is_nothing() {
        return Ok(());
    }
    (rail.report(polled, path, receiver)).map_err(|error| (Some(path), error))?;
    // A completion may have made room for grants.
    rail.flush().map_err(|error| (None, error))
}
