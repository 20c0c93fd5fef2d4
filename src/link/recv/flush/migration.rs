//! The last flush of the rails that a link leaves, and what fails if a rail cannot be flushed.
//!
//! Only GPU data that stays in place depends on that flush: a receive that is filled, or the part
//! of one that the sender has confirmed. The replay writes the rest again.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use super::rail::Rail;
use super::{FlushId, HostFlush};
use crate::error::{Error, Result};
use crate::link::recv::{Core, State};
use crate::protocol::{Buffer, MAX_RECEIVES, RAILS, RequestId};

/// How long each rail gets. A read through an adapter that works takes microseconds.
const READ_TIME: Duration = Duration::from_millis(5);
/// How long a rail gets instead if the link may fail for want of its read.
const NEEDED_READ_TIME: Duration = Duration::from_millis(50);

/// One bit for each receive, by its id.
type Receives = u32;

/// What the receiver had counted before it took the sender's account.
pub struct Arrivals {
    chunks_by_rail: [u64; RAILS],
    complete: Receives,
}

/// GPU data that a rail wrote and that could not be flushed.
pub struct Unflushed {
    cause: Error,
    /// Flushes up to this one had finished on every rail.
    last_finished: FlushId,
    /// Open receives with such data from a standby NIC. Flushing that is our job, so they fail.
    failing: Receives,
    /// Open receives with such data from the device's own NIC. The host decides whether that needs
    /// a flush, so they are reported done, and the flush fails if the host asks for one.
    unflushable: Receives,
    failing_flushes: FailingFlushes,
}

/// The host asks for a flush right after the receive that it is for was reported done. So a flush
/// fails if the last receive that was reported before it holds unflushed data.
#[derive(Clone, Copy, PartialEq)]
enum FailingFlushes {
    None,
    All,
    RequestedBefore(Instant),
}

impl State {
    pub(in crate::link::recv) fn arrivals_before_migration(&self) -> Arrivals {
        Arrivals {
            chunks_by_rail: std::array::from_fn(|rail| self.role.receiver.arrivals_on(rail)),
            complete: receives_where(|id| {
                self.role.receiver.completed_on_gpu(id).is_some()
                    && self.role.receiver.has_new_gpu_data(id)
            }),
        }
    }
}

impl Core {
    /// By the GPU's driver; failing that, by a read through each adapter.
    pub(in crate::link::recv) fn flush_old_paths(&self, state: &mut State, arrivals: &Arrivals) {
        let ports = std::mem::take(&mut state.role.flushers.ports);
        let mut rails = std::mem::take(&mut state.role.flushers.rails).into_iter();
        let by_driver = self.registrar.flush_remote_writes();
        if by_driver
            .inspect_err(|error| log::warn!("{error}"))
            .unwrap_or(false)
        {
            return;
        }
        let Some((byte, _region)) = self.registrar.any_gpu_byte() else {
            return;
        };
        let with_data = receives_where(|id| state.role.receiver.has_new_gpu_data(id));
        // The sender's account does not say which rail carried what it confirms.
        let confirmed = with_data & !arrivals.complete;
        for (port, &chunks) in ports.iter().zip(&arrivals.chunks_by_rail) {
            let mut rail = rails.next();
            let flushed_chunks =
                |rail: &Option<Rail>| rail.as_ref().map_or(0, |it| it.flushed_chunks);
            let may_be_needed = confirmed != 0 || chunks > flushed_chunks(&rail);
            // Each link on a hung adapter would otherwise hold up the background for that long.
            let limit = if may_be_needed && !port.has_missed_flush.load(Relaxed) {
                NEEDED_READ_TIME
            } else {
                READ_TIME
            };
            let outcome = match &mut rail {
                // SAFETY: `_region` keeps the byte's region, and outlives the rail.
                Some(rail) => unsafe { read_back(rail, &byte, chunks, limit) },
                None => Err(Error::local("it had no queue pair for flushes yet")),
            };
            if rail.is_some() && (may_be_needed || outcome.is_ok()) {
                port.has_missed_flush.store(outcome.is_err(), Relaxed);
            }
            let Err(cause) = outcome else { continue };
            let has_unflushed_chunks = chunks > flushed_chunks(&rail);
            if !has_unflushed_chunks && confirmed == 0 {
                continue;
            }
            let flushers = &mut state.role.flushers;
            let last_finished = FlushId {
                epoch: flushers.epoch,
                number: rail.map_or(0, |rail| rail.finished),
            };
            let mut receives = confirmed;
            if has_unflushed_chunks {
                let gate = |id| flushers.gates.get(usize::from(id)).copied().flatten();
                let flushed = receives_where(|id| gate(id).is_some_and(|it| it <= last_finished));
                receives |= arrivals.complete & !flushed;
            }
            let unflushed = flushers
                .unflushed
                .get_or_insert_with(|| Unflushed::new(port.adapter.name(), &cause, last_finished));
            unflushed.last_finished = unflushed.last_finished.min(last_finished);
            if flushers.has_standby {
                unflushed.failing |= receives;
                continue;
            }
            unflushed.unflushable |= receives;
            if has_unflushed_chunks {
                // The host may yet flush a receive that was reported before the migration.
                unflushed.failing_flushes = FailingFlushes::All;
            }
        }
    }
}

impl Unflushed {
    fn new(adapter: &str, cause: &Error, last_finished: FlushId) -> Self {
        Self {
            cause: Error::local(format!(
                "GPU data that came through {adapter} cannot be flushed, so the GPU may not see all \
                 of it: the GPU's driver did not flush it, and a read through that adapter failed \
                 ({cause})"
            )),
            last_finished,
            failing: 0,
            unflushable: 0,
            failing_flushes: FailingFlushes::None,
        }
    }

    /// Whether it needs to hear of each receive that is reported done.
    pub fn is_pending(&self) -> bool {
        self.failing | self.unflushable != 0 || self.failing_flushes == FailingFlushes::All
    }

    pub fn check_receive(&self, id: RequestId) -> Result<()> {
        match self.failing & 1 << id {
            0 => Ok(()),
            _ => Err(self.cause.clone()),
        }
    }

    pub fn on_reported(&mut self, id: RequestId) {
        if self.unflushable & 1 << id != 0 {
            self.unflushable &= !(1 << id);
            self.failing_flushes = FailingFlushes::All;
        } else if self.failing_flushes == FailingFlushes::All {
            self.failing_flushes = FailingFlushes::RequestedBefore(Instant::now());
        }
    }

    pub fn check_host_flush(&self, flush: &HostFlush) -> Result<()> {
        let is_affected = match self.failing_flushes {
            FailingFlushes::None => false,
            FailingFlushes::All => true,
            FailingFlushes::RequestedBefore(time) => flush.requested_at < time,
        };
        let had_finished = flush
            .flush_id
            .is_some_and(|flush_id| flush_id <= self.last_finished);
        if is_affected && !had_finished {
            return Err(self.cause.clone());
        }
        Ok(())
    }
}

/// Flushes the rail, and blocks for up to `limit`.
///
/// # Safety
/// The byte's region outlives the rail.
unsafe fn read_back(rail: &mut Rail, byte: &Buffer, chunks: u64, limit: Duration) -> Result<()> {
    // Earlier flushes that have finished still count if this one fails.
    rail.poll()?;
    // SAFETY: the caller keeps the region until the rail is dropped.
    let number = unsafe { rail.start(byte, chunks) }?;
    let deadline = Instant::now() + limit;
    loop {
        // The clock is read first, so that a thread that was descheduled polls once more.
        let is_late = Instant::now() >= deadline;
        if rail.poll()? >= number {
            return Ok(());
        }
        if is_late {
            return Err(Error::local(format!("no answer within {limit:?}")));
        }
        thread::yield_now();
    }
}

fn receives_where(holds: impl Fn(RequestId) -> bool) -> Receives {
    let ids = (0..MAX_RECEIVES as RequestId).filter(|&id| holds(id));
    ids.fold(0, |receives, id| receives | 1 << id)
}
