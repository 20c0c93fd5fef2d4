//! What the sending links of one process share for their steering.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::info::Fabric;
use crate::meter::{Activity, Interval, Tally};
use crate::route::{NicId, Route};

/// Links repeat their trials only at multiples of this time on the system clock. A trial of a bad
/// rail holds up the whole job, so all links of all ranks had better make theirs at once.
pub const TRIAL_PERIOD: Duration = Duration::from_secs(20);
/// A process with more busy links than this has enough flows to fill the spines evenly.
const MAX_SPREAD_LINKS: usize = 64;
/// The time over which a NIC's throughput is taken, in seconds.
const THROUGHPUT_TIME: f64 = 0.4;

/// The load of the process's NICs, and its limits on trials.
pub struct SteeringContext {
    /// False if links are only measured.
    pub(super) makes_trials: bool,
    origin: Instant,
    nics: Mutex<HashMap<Source, NicLoad>>,
    spread_links: Arc<()>,
}

/// The right of one link to be spread.
pub(super) type SpreadPermit = Arc<()>;

type Source = (Fabric, Option<NicId>);

/// What all links have sent through one NIC.
struct NicLoad {
    bytes: u64,
    /// The links' reports for the latest tick, which began at `since`.
    pending: Activity,
    since: Instant,
    /// The time from the tick before to that one, in seconds.
    elapsed: f64,
    /// A NIC that is never found busy shows its speed only by its throughput.
    throughput: Peak,
    while_busy: Peak,
}

/// The highest rate that two runs in a row have reached.
#[derive(Default)]
struct Peak {
    tally: Tally,
    last: f64,
    best: f64,
}

impl SteeringContext {
    /// `system_time` is what the system clock shows at `now`, since its epoch.
    pub fn new(now: Instant, system_time: Duration, makes_trials: bool) -> Self {
        let phase = system_time.as_nanos() % TRIAL_PERIOD.as_nanos();
        Self {
            makes_trials,
            origin: now + TRIAL_PERIOD - Duration::from_nanos(phase as u64),
            nics: Mutex::default(),
            spread_links: Arc::default(),
        }
    }

    /// The first multiple of [`TRIAL_PERIOD`] from `time` on.
    pub(super) fn trial_time(&self, time: Instant) -> Instant {
        let since = time.saturating_duration_since(self.origin);
        self.origin + TRIAL_PERIOD * since.div_duration_f64(TRIAL_PERIOD).ceil() as u32
    }

    pub(super) fn permit_to_spread(&self) -> Option<SpreadPermit> {
        let is_free = Arc::strong_count(&self.spread_links) <= MAX_SPREAD_LINKS;
        is_free.then(|| self.spread_links.clone())
    }

    /// Counts what one link did on `route`, and returns the bytes that its NIC has sent so far.
    pub(super) fn count(&self, now: Instant, route: &Route, activity: Activity, tick: f64) -> u64 {
        let mut nics = self.nics();
        let nic = nics.entry((route.fabric, route.from.nic));
        let nic = nic.or_insert_with(|| NicLoad::new(now, tick));
        let elapsed = now.saturating_duration_since(nic.since).as_secs_f64();
        if elapsed > tick / 2.0 {
            nic.end_tick(tick);
            (nic.since, nic.elapsed) = (now, elapsed);
        }
        nic.pending = nic.pending.and(activity);
        nic.bytes += activity.bytes;
        nic.bytes
    }

    /// The highest rate that any NIC on that fabric has delivered.
    pub(super) fn best_rate(&self, fabric: Fabric) -> f64 {
        let nics = self.nics();
        let siblings = nics.iter().filter(|(source, _)| source.0 == fabric);
        let rates = siblings.map(|(_, nic)| nic.throughput.best.max(nic.while_busy.best));
        rates.fold(0.0, f64::max)
    }

    /// The counts stay sound even if a link has panicked while it held them.
    fn nics(&self) -> MutexGuard<'_, HashMap<Source, NicLoad>> {
        self.nics.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl NicLoad {
    fn new(since: Instant, elapsed: f64) -> Self {
        Self {
            bytes: 0,
            pending: Activity::default(),
            since,
            elapsed,
            throughput: Peak::default(),
            while_busy: Peak::default(),
        }
    }

    fn end_tick(&mut self, tick: f64) {
        let (activity, elapsed) = (std::mem::take(&mut self.pending), self.elapsed);
        for peak in [&mut self.throughput, &mut self.while_busy] {
            peak.tally.add(activity, Interval { elapsed, tick });
        }
        if self.throughput.tally.elapsed >= THROUGHPUT_TIME && activity.bytes > 0 {
            self.throughput.end_run(|tally| tally.bytes / tally.elapsed);
        }
        if self.while_busy.tally.is_complete() {
            self.while_busy.end_run(Tally::rate);
        }
    }
}

impl Peak {
    fn end_run(&mut self, rate_of: fn(&Tally) -> f64) {
        let rate = rate_of(&self.tally.take());
        let last = std::mem::replace(&mut self.last, rate);
        self.best = self.best.max(rate.min(last));
    }
}
