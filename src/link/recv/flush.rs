//! Makes what adapters wrote visible to the GPU: when the host asks, and unasked where the data came
//! through a standby NIC, which the host does not know of.
//!
//! A migration flushes all that the old rails wrote, which finishes every flush of an earlier epoch.
//! Receives into GPU memory and the host's flushes wait for that, and fail if it cannot be done.

mod migration;

use std::convert::identity;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::migration::Arrivals;
use self::migration::{OldRails, Unflushed};
use super::{Core, RecvLink, State};
use crate::device::Port;
use crate::error::{Error, Result, Scope};
use crate::memory::Region;
use crate::protocol::link::Machine;
use crate::protocol::message::Epoch;
use crate::protocol::route::Route;
use crate::protocol::{Buffer, MAX_RECEIVES, RequestId};
use crate::transport::Receiver;
use crate::transport::verbs::{FLUSHES, Flusher};

/// How long a driver may take over a call that normally takes a millisecond.
const DRIVER_TIME: Duration = Duration::from_secs(10);

/// One flusher for each port of a path set. They outlive the path set if the sender leaves.
#[derive(Default)]
pub struct Flushers {
    epoch: Epoch,
    /// The rails' ports, or none if nothing needs a flush.
    ports: Vec<ReceivingPort>,
    /// One for each port. They are made once the link has GPU memory.
    made: Vec<Flusher>,
    /// Some rail is not one of the device's own.
    has_standby: bool,
    /// For each receive, the flush that holds it back.
    awaited_flushes: Vec<Option<FlushId>>,
    /// A buffer that might be flushed was released.
    is_stopped: bool,
    /// The rails of earlier epochs whose last flush is under way.
    old: Vec<OldRails>,
    /// What earlier migrations could not flush.
    unflushed: Option<Unflushed>,
}

/// A port, and the rails that end there. One read through it flushes what all of them wrote.
struct ReceivingPort {
    port: Arc<Port>,
    rails: Vec<usize>,
}

/// Names a flush. Later flushes compare greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FlushId {
    epoch: Epoch,
    number: u64,
}

/// The host's open flushes, by their numbers.
#[derive(Default)]
pub struct HostFlushes(Vec<Option<HostFlush>>);

#[derive(Clone)]
struct HostFlush {
    buffer: Buffer,
    /// `None` until the reads have been posted.
    flush_id: Option<FlushId>,
    requested_at: Instant,
}

impl Flushers {
    /// Whether each receive must pass [`State::is_visible`] before it is done.
    pub fn delays_completions(&self) -> bool {
        self.has_standby
            || !self.old.is_empty()
            || self.unflushed.as_ref().is_some_and(Unflushed::is_pending)
    }

    /// Ends all flushing. Dropping the result destroys the queue pairs, which may block, and after
    /// that no flush reads the host's memory.
    #[must_use]
    pub fn stop(&mut self) -> Vec<Flusher> {
        let mut flushers = std::mem::take(&mut self.made);
        self.old.iter_mut().for_each(|old| old.stop(&mut flushers));
        self.is_stopped = true;
        flushers
    }

    /// Starts the flush if it has no id yet, and returns whether it has finished.
    fn advance(
        &mut self,
        buffer: &Buffer,
        flush_id: &mut Option<FlushId>,
        receiver: &Receiver,
    ) -> Result<bool> {
        if self.is_stopped {
            return Err(Error::deregistered_in_flight());
        }
        if !self.old.is_empty() {
            return Ok(false);
        }
        if self.ports.is_empty() || flush_id.is_some_and(|flush_id| flush_id.epoch != self.epoch) {
            return Ok(true);
        }
        if flush_id.is_none() {
            for (port, flusher) in self.ports.iter().zip(&mut self.made) {
                let chunks = port.chunks(|rail| receiver.arrivals_on(rail));
                // SAFETY: releasing the buffer's region stops the flushers.
                let (number, epoch) = (unsafe { flusher.start(buffer, chunks) }?, self.epoch);
                *flush_id = Some(FlushId { epoch, number });
            }
        }
        let Some(FlushId { number, .. }) = *flush_id else {
            return Ok(false);
        };
        let mut flushers = self.ports.iter().zip(&mut self.made);
        flushers.try_fold(true, |all, (port, flusher)| {
            Ok(flusher
                .poll()
                .map_err(|error| error.on_rail(port.rails[0]))?
                >= number
                && all)
        })
    }
}

impl ReceivingPort {
    /// Groups the rails by their ports.
    fn of_rails(rails: Vec<Arc<Port>>) -> Vec<Self> {
        let mut ports = Vec::<Self>::new();
        for (rail, port) in rails.into_iter().enumerate() {
            match ports.iter_mut().find(|it| Arc::ptr_eq(&it.port, &port)) {
                Some(known) => known.rails.push(rail),
                None => ports.push(Self {
                    port,
                    rails: vec![rail],
                }),
            }
        }
        ports
    }

    fn chunks(&self, chunks_on: impl Fn(usize) -> u64) -> u64 {
        self.rails.iter().copied().map(chunks_on).sum()
    }
}

impl HostFlushes {
    /// Whether an open flush lies in that registration.
    pub fn uses(&self, region: usize) -> bool {
        let mut open = self.0.iter().flatten();
        open.any(|flush| flush.buffer.region == region)
    }
}

impl RecvLink {
    pub(super) fn prepare_flushes(&self, region: &Region) {
        if region.is_on_gpu() && self.may_flush() {
            self.core.role.flushes.lock().0.resize(FLUSHES, None);
            // The host cannot go on without its memory, and another path may do better.
            if let Err(error) = self.core.make_flushers() {
                self.core
                    .with(|state| state.on_error(error.scoped(Scope::Path)));
            }
        }
    }

    /// Returns the flush's number, below [`FLUSHES`], or `None` if there is nothing to wait for.
    pub fn flush(&self, buffer: Buffer) -> Result<Option<usize>> {
        if !buffer.on_gpu || !self.may_flush() {
            return Ok(None);
        }
        let flushes = &mut self.core.role.flushes.lock().0;
        let id = flushes.iter().position(Option::is_none).ok_or_else(|| {
            Error::usage(format!(
                "more than {FLUSHES} flushes are open on one connection"
            ))
        })?;
        let mut flush = HostFlush {
            buffer,
            flush_id: None,
            requested_at: Instant::now(),
        };
        self.try_with(|state| state.flush_for_host(&mut flush).map(Some))?;
        flushes[id] = Some(flush);
        Ok(Some(id))
    }

    pub fn test_flush(&self, id: usize) -> Result<bool> {
        let flushes = &mut self.core.role.flushes.lock().0;
        let flush = flushes.get_mut(id).and_then(Option::as_mut);
        let flush =
            flush.ok_or_else(|| Error::argument("test was given a flush that is not open"))?;
        let done = self.try_with(|state| {
            // The host may be testing only this, and the receives behind it must advance too.
            state.advance();
            state.flush_for_host(flush).map(Some)
        });
        let is_done = done? == Some(true);
        flushes[id].take_if(|_| is_done);
        Ok(is_done)
    }

    fn may_flush(&self) -> bool {
        self.core.params.may_use_rdma && !self.core.context.base.settings.flush_disable
    }
}

impl Core {
    /// Moves on to the rails of the epoch that has just begun.
    pub(super) fn replace_flushers(
        self: &Arc<Self>,
        state: &mut State,
        mut ports: Vec<Arc<Port>>,
        routes: &[Route],
    ) {
        let (base, epoch) = (&self.context.base, state.link().epoch());
        if base.settings.flush_disable {
            ports.clear();
        }
        if !ports.is_empty() && self.registrar.has_had_gpu_memory() {
            let (maker, core) = (self.clone(), self.clone());
            let (adapter, action) = (ports[0].adapter.name(), "create a queue pair for flushes");
            let make = move || maker.make_flushers();
            let made = (base.runtime).offload_within(adapter, DRIVER_TIME, action, make);
            self.spawn_flush_task(async move {
                if let Err(error) = made.await.and_then(identity) {
                    core.with(|state| {
                        if state.link().epoch() == epoch {
                            state.on_error(error.scoped(Scope::Path));
                        }
                    });
                }
            });
        }
        let is_own = |route: &Route| self.device.nics().contains(route.to.nic);
        let has_standby = !ports.is_empty() && !routes.iter().all(is_own);
        state.role.flushers = Flushers {
            epoch,
            ports: ReceivingPort::of_rails(ports),
            has_standby,
            awaited_flushes: vec![None; if has_standby { MAX_RECEIVES } else { 0 }],
            old: std::mem::take(&mut state.role.flushers.old),
            unflushed: state.role.flushers.unflushed.take(),
            ..Flushers::default()
        };
    }

    fn spawn_flush_task(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn("flushing GPU memory", task).detach();
    }

    /// Makes the flushers that the current rails lack. It blocks.
    fn make_flushers(&self) -> Result<()> {
        let lacking = |state: &mut State| {
            let flushers = &state.role.flushers;
            let is_lacking = flushers.made.len() < flushers.ports.len() && !flushers.is_stopped;
            let ports = flushers.ports.iter().map(|it| it.port.clone());
            is_lacking.then(|| (flushers.epoch, Vec::from_iter(ports)))
        };
        while let Some((epoch, ports)) = self.with(lacking).flatten() {
            let make = |port| Flusher::new(port, &self.context.base.settings);
            // Flushers that come too late are dropped outside the lock.
            let mut made = ports.iter().map(make).collect::<Result<Vec<_>>>()?;
            self.with(|state| {
                if lacking(state).is_some_and(|(current, _)| current == epoch) {
                    std::mem::swap(&mut state.role.flushers.made, &mut made);
                }
            });
        }
        Ok(())
    }
}

impl State {
    /// Whether the GPU can see all of a receive that is complete. If so, the caller reports it done.
    #[inline]
    pub(super) fn is_visible(&mut self, id: RequestId) -> Result<bool> {
        if !self.role.flushers.delays_completions() {
            return Ok(true);
        }
        if !self.role.flushers.old.is_empty()
            && self.machine.receiver.completed_on_gpu(id).is_some()
        {
            return Ok(false);
        }
        if let Some(unflushed) = &self.role.flushers.unflushed {
            let checked = unflushed.check_receive(id);
            checked.inspect_err(|error| self.fail(error.clone()))?;
        }
        if self.role.flushers.has_standby
            && let Some(buffer) = self.machine.receiver.completed_on_gpu(id)
        {
            let mut flush_id = self.role.flushers.awaited_flushes[usize::from(id)];
            let is_flushed = self.flush(&buffer, &mut flush_id)?;
            self.role.flushers.awaited_flushes[usize::from(id)] = flush_id.filter(|_| !is_flushed);
            if !is_flushed {
                return Ok(false);
            }
        }
        if let Some(unflushed) = &mut self.role.flushers.unflushed {
            unflushed.on_reported(id);
        }
        Ok(true)
    }

    fn flush_for_host(&mut self, flush: &mut HostFlush) -> Result<bool> {
        if let Some(unflushed) = &self.role.flushers.unflushed {
            let checked = unflushed.check_host_flush(flush);
            checked.inspect_err(|error| self.fail(error.clone()))?;
        }
        self.flush(&flush.buffer, &mut flush.flush_id)
    }

    /// While the link lives, a flush that a path's fault holds up waits for the migration.
    fn flush(&mut self, buffer: &Buffer, flush_id: &mut Option<FlushId>) -> Result<bool> {
        let (link, flushers) = (self.machine.link(), &mut self.role.flushers);
        let is_held_up = link.fault().is_some() && link.is_open() && !flushers.ports.is_empty();
        if !is_held_up {
            match flushers.advance(buffer, flush_id, &self.machine.receiver) {
                Ok(true) => return Ok(true),
                // The last flush of the old rails has a deadline of its own.
                Ok(false) if !flushers.old.is_empty() => return Ok(false),
                Ok(false) => {}
                Err(error) if !self.link().is_open() || error.scope() == Scope::Link => {
                    return Err(error);
                }
                Err(error) => self.on_error(error),
            }
        }
        // A flush that is under way outlives a sender that has left, but not an outage.
        if let Some(error) = self.link().failure()
            && (flush_id.is_none() || self.link().fault().is_some())
        {
            return Err(error.clone());
        }
        self.machine.flush_waits = true;
        self.watchdog.start_ticks();
        Ok(false)
    }
}
