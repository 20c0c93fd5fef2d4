//! The last flush of the rails that a link leaves, and what fails if a rail cannot be flushed.
//!
//! Only a buffer that is filled depends on that flush, since the replay writes any other again.

use std::convert::identity;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{DRIVER_TIME, FlushId, HostFlush, ReceivingPort};
use crate::device::Port;
use crate::error::{Error, Result};
use crate::link::recv::{Core, State};
use crate::memory::Region;
use crate::protocol::message::Epoch;
use crate::protocol::{Buffer, MAX_RECEIVES, RAILS, RequestId};
use crate::transport::verbs::Flusher;

/// How long each rail gets before the GPU's driver is asked instead. A read through an adapter that
/// works takes microseconds.
const READ_TIME: Duration = Duration::from_millis(5);
/// How long a rail gets in all if the link may fail for want of its read.
const NEEDED_READ_TIME: Duration = Duration::from_millis(50);
const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// One bit for each receive, by its id.
type Receives = u32;

/// What the receiver had counted before it took the sender's commit.
#[derive(Clone, Copy)]
pub struct Arrivals {
    chunks_by_rail: [u64; RAILS],
    /// The open receives that have GPU data from these rails.
    receives: Receives,
}

/// The rails of an epoch that the link has left, until their last flush has ended.
pub struct OldRails {
    epoch: Epoch,
    rails: Vec<OldRail>,
    has_standby: bool,
    awaited_flushes: Vec<Option<FlushId>>,
    receives: Receives,
    /// The registration that the reads go to. It is dropped after the rails.
    region: Option<Arc<Region>>,
}

/// A rail, or all those that ended on one port.
struct OldRail {
    port: Arc<Port>,
    flusher: Option<Flusher>,
    /// How many chunks have arrived on the rail.
    chunks: u64,
    read: Read,
}

/// The last read through a rail.
enum Read {
    NotStarted,
    Posted {
        number: u64,
        at: Instant,
        limit: Duration,
    },
    Ended(Result<()>),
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
    fn old_rails(&mut self, epoch: Epoch) -> Option<&mut OldRails> {
        let mut old = self.role.flushers.old.iter_mut();
        old.find(|old| old.epoch == epoch)
    }

    pub(in crate::link::recv) fn arrivals_before_migration(&self) -> Arrivals {
        Arrivals {
            chunks_by_rail: std::array::from_fn(|rail| self.machine.receiver.arrivals_on(rail)),
            receives: receives_where(|id| self.machine.receiver.has_new_gpu_data(id)),
        }
    }
}

impl Core {
    /// Starts the last flush of the rails that were just fenced: by a read through each adapter, and
    /// failing that, by the GPU's driver.
    pub(in crate::link::recv) fn flush_old_paths(
        self: &Arc<Self>,
        state: &mut State,
        arrivals: &Arrivals,
    ) {
        let flushers = &mut state.role.flushers;
        let ports = std::mem::take(&mut flushers.ports);
        if !self.registrar.has_had_gpu_memory() {
            return;
        }
        let mut made = std::mem::take(&mut flushers.made).into_iter();
        let old = |port: ReceivingPort| OldRail {
            chunks: port.chunks(|rail| arrivals.chunks_by_rail[rail]),
            port: port.port,
            flusher: made.next(),
            read: Read::NotStarted,
        };

        let epoch = flushers.epoch;
        flushers.old.push(OldRails {
            epoch,
            rails: ports.into_iter().map(old).collect(),
            has_standby: flushers.has_standby,
            awaited_flushes: flushers.awaited_flushes.clone(),
            receives: arrivals.receives,
            region: None,
        });
        self.spawn_flush_task(self.clone().finish_old_rails(epoch));
    }

    async fn finish_old_rails(self: Arc<Self>, epoch: Epoch) {
        let runtime = &self.context.base.runtime;
        self.with(|state| {
            if let Some(old) = state.old_rails(epoch)
                && let Some((byte, region)) = self.registrar.any_gpu_byte()
            {
                old.start_reads(byte, region);
            }
        });
        let are_read = self.poll_last_reads(epoch, READ_TIME).await;
        let is_flushed = are_read || self.flush_by_driver().await;
        if !is_flushed {
            self.poll_last_reads(epoch, Duration::MAX).await;
        }
        let finished = self.with(|state| {
            let flushers = &mut state.role.flushers;
            let old = flushers
                .old
                .extract_if(.., |old| old.epoch == epoch)
                .next()?;
            old.note_failures(is_flushed, &mut flushers.unflushed);
            Some(old)
        });
        for rail in finished.flatten().into_iter().flat_map(|old| old.rails) {
            runtime.drop_on(rail.port.adapter.name(), rail.flusher);
        }
    }

    /// Waits up to `limit` for the reads to end, and returns whether all have succeeded.
    async fn poll_last_reads(&self, epoch: Epoch, limit: Duration) -> bool {
        let start = Instant::now();
        let poll = |state: &mut State| {
            let old = state.old_rails(epoch)?;
            let is_under_way = old.poll_reads();
            let is_read = |rail: &OldRail| matches!(rail.read, Read::Ended(Ok(())));
            Some((is_under_way, old.rails.iter().all(is_read)))
        };
        loop {
            let (is_under_way, are_read) = self.with(poll).flatten().unwrap_or_default();
            if !is_under_way || start.elapsed() >= limit {
                return are_read;
            }
            self.context.base.runtime.sleep(POLL_INTERVAL).await;
        }
    }

    async fn flush_by_driver(self: &Arc<Self>) -> bool {
        let (core, runtime) = (self.clone(), &self.context.base.runtime);
        let flush = move || core.registrar.flush_remote_writes();
        let flushed = runtime.offload_within("the GPU", DRIVER_TIME, "flush writes", flush);
        flushed.await.and_then(identity).unwrap_or_else(|error| {
            log::warn!("{error}");
            false
        })
    }

    /// Blocks while the last flush of old rails reads the region, which a deregistration would fail.
    pub(in crate::link::recv) fn await_last_reads(&self, region: &Region) {
        let is_read = |state: &mut State| {
            state.role.flushers.old.iter_mut().any(|old| {
                old.region.as_ref().is_some_and(|it| it.id() == region.id()) && old.poll_reads()
            })
        };
        while self.with(is_read) == Some(true) {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

impl OldRails {
    /// Gives up the queue pairs. What they have not flushed by now stays unflushed.
    pub fn stop(&mut self, flushers: &mut Vec<Flusher>) {
        for rail in &mut self.rails {
            flushers.extend(rail.flusher.take());
            if !matches!(rail.read, Read::Ended(_)) {
                rail.read = Read::Ended(Err(Error::deregistered_in_flight()));
            }
        }
    }

    fn start_reads(&mut self, byte: Buffer, region: Arc<Region>) {
        for rail in &mut self.rails {
            let limit = if rail.has_unflushed_chunks() {
                NEEDED_READ_TIME
            } else {
                READ_TIME
            };
            if let Read::NotStarted = rail.read {
                // Paths for which a region could not be registered were committed to, and left unused.
                if region.key(rail.port.adapter.slot) == 0 {
                    rail.read = Read::Ended(Err(Error::local("it cannot reach the GPU's memory")));
                    continue;
                }
                // SAFETY: the byte's region is kept until the reads have ended.
                rail.read = match unsafe { rail.start_read(&byte) } {
                    Ok(number) => Read::Posted {
                        number,
                        at: Instant::now(),
                        limit,
                    },
                    Err(error) => Read::Ended(Err(error)),
                };
            }
        }
        self.region = Some(region);
    }

    /// Returns whether any read is still under way.
    fn poll_reads(&mut self) -> bool {
        self.rails.iter_mut().for_each(OldRail::poll_read);
        (self.rails.iter()).any(|rail| matches!(rail.read, Read::Posted { .. }))
    }

    /// Records which receives and flushes depended on a read that failed. The driver's flush makes up
    /// for that, unless the adapter is a standby whose writes may never have reached the GPU.
    fn note_failures(&self, is_flushed: bool, unflushed: &mut Option<Unflushed>) {
        for rail in &self.rails {
            let Read::Ended(Err(cause)) = &rail.read else {
                continue;
            };
            let was_denied =
                self.has_standby && rail.flusher.as_ref().is_some_and(|it| it.was_denied);
            if !rail.has_unflushed_chunks() || is_flushed && !was_denied {
                continue;
            }
            let last_finished = FlushId {
                epoch: self.epoch,
                number: rail.flusher.as_ref().map_or(0, |it| it.finished().flushes),
            };
            let gate = |id| self.awaited_flushes.get(usize::from(id)).copied().flatten();
            let flushed = receives_where(|id| gate(id).is_some_and(|it| it <= last_finished));
            let receives = self.receives & !flushed;
            let adapter = rail.port.adapter.name();
            let unflushed =
                unflushed.get_or_insert_with(|| Unflushed::new(adapter, cause, last_finished));
            unflushed.last_finished = unflushed.last_finished.min(last_finished);
            if self.has_standby {
                unflushed.failing |= receives;
                continue;
            }
            unflushed.unflushable |= receives;
            // The host may yet flush a receive that was reported before the migration.
            unflushed.failing_flushes = FailingFlushes::All;
        }
    }
}

impl OldRail {
    fn has_unflushed_chunks(&self) -> bool {
        self.chunks > self.flusher.as_ref().map_or(0, |it| it.finished().chunks)
    }

    /// # Safety
    /// The byte's region lives until the read has ended.
    unsafe fn start_read(&mut self, byte: &Buffer) -> Result<u64> {
        let Some(flusher) = &mut self.flusher else {
            return Err(Error::local("it had no queue pair for flushes yet"));
        };
        // Earlier flushes that have finished still count if this one fails.
        flusher.poll()?;
        // SAFETY: the byte's region lives until the read has ended.
        unsafe { flusher.start(byte, self.chunks) }
    }

    fn poll_read(&mut self) {
        let (&Read::Posted { number, at, limit }, Some(flusher)) = (&self.read, &mut self.flusher)
        else {
            return;
        };
        // The clock is read first, so that a thread that was descheduled polls once more.
        let is_late = at.elapsed() >= limit;
        self.read = Read::Ended(match flusher.poll() {
            Ok(finished) if finished >= number => Ok(()),
            Ok(_) if is_late => Err(Error::local(format!("no answer within {limit:?}"))),
            Ok(_) => return,
            Err(error) => Err(error),
        });
    }
}

impl Unflushed {
    fn new(adapter: &str, cause: &Error, last_finished: FlushId) -> Self {
        Self {
            cause: Error::local(format!(
                "GPU data that came through {adapter} cannot be flushed, so the GPU may not see all \
                 of it: a read through that adapter failed ({cause}), and the GPU's driver cannot \
                 make up for that"
            )),
            last_finished,
            failing: 0,
            unflushable: 0,
            failing_flushes: FailingFlushes::None,
        }
    }

    /// Whether [`Unflushed::on_reported`] must be told of each receive that is reported done.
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
        let had_finished = flush.flush_id.is_some_and(|id| id <= self.last_finished);
        if is_affected && !had_finished {
            return Err(self.cause.clone());
        }
        Ok(())
    }
}

fn receives_where(holds: impl Fn(RequestId) -> bool) -> Receives {
    let ids = (0..MAX_RECEIVES as RequestId).filter(|&id| holds(id));
    ids.fold(0, |receives, id| receives | 1 << id)
}
