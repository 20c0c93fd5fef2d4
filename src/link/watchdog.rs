//! Inspects the links that have work under way, whether or not the host calls them, and trims the
//! buffers of links that have long been idle. The watchdog sleeps while neither is due.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use event_listener::Event;
use futures_lite::future;
use parking_lot::Mutex;

use super::telemetry::snapshot::LinkSnapshot;
use crate::error::{Error, Result};
use crate::peer::Context;
use crate::protocol::link::{tick_interval, tick_length};
use crate::runtime::{
    Doorbell, DoorbellListener, Handle, catch_panic, catch_panic_async, log_panic,
};
use crate::sync::{AtomicBool, AtomicU64};

/// The watchdog ticks for this long after the last work, so that steady traffic need not wake it.
const LINGER: Duration = Duration::from_millis(500);
/// Faulting trimmed pages in again takes about a millisecond, which is little after this pause.
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
/// The sweeps since its last inspection at which a link is trimmed. Several are needed: the
/// receiver gives credit, the sender then reads it, and only then is the receiver's ring empty.
const TRIMMING_SWEEPS: std::ops::RangeInclusive<u8> = 2..=5;
/// A link is inspected after one panic, so that it can end its paths, but not after a second.
const MAX_PANICS: u8 = 2;
const LINKS_IN_BLOCK: usize = u64::BITS as usize;

pub trait Watched: Send + Sync {
    /// Calls [`WatchdogHandle::stop_ticks`] if nothing is under way.
    fn inspect(self: Arc<Self>);

    /// Gives back the pages of empty buffers. Returns false if a later call might give back more.
    fn trim(self: Arc<Self>) -> bool;

    /// Fails the link, because a call of the watchdog has panicked.
    fn fail(self: Arc<Self>, error: Error);

    /// Returns `None` once the link is closed.
    fn snapshot(self: Arc<Self>) -> Option<LinkSnapshot>;
}

pub struct Watchdog(Arc<Shared>);

/// Lets a link call the watchdog with no lock and no allocation. The link uses the handle
/// under its own lock.
pub struct WatchdogHandle {
    flags: Arc<Flags>,
    bit: u64,
    index: usize,
    shared: Arc<Shared>,
}

struct Shared {
    table: Mutex<Table>,
    is_awake: AtomicBool,
    doorbell: Doorbell,
    has_worked: Event,
}

#[derive(Default)]
struct Table {
    entries: Vec<Option<Entry>>,
    vacant: Vec<usize>,
    blocks: Vec<Arc<Flags>>,
}

struct Entry {
    link: Weak<dyn Watched>,
    /// The sweeps since the last inspection. `None` once the link has nothing left to trim.
    sweeps: Option<u8>,
    panics: u8,
}

/// A bit for each link of a block, so that idle links cost a tick almost nothing.
#[derive(Default)]
struct Flags {
    active: AtomicU64,
    urgent: AtomicU64,
}

impl Watchdog {
    pub fn start(base: &Context) -> Result<Self> {
        let runtime = &base.runtime;
        let (doorbell, listener) =
            Doorbell::new(runtime).map_err(|cause| Error::os("create an eventfd", cause))?;
        let shared = Arc::new(Shared {
            table: Mutex::default(),
            is_awake: AtomicBool::new(false),
            doorbell,
            has_worked: Event::new(),
        });
        let tick = tick_interval(base.settings.probe_timeout());
        let run = shared.clone().run(runtime.clone(), tick, listener);
        (runtime.spawn_guarded("restarting the watchdog", run, log_panic)).detach();
        let sweep = shared.clone().keep_sweeping(runtime.clone());
        (runtime.spawn_guarded("trimming idle links", sweep, log_panic)).detach();
        Ok(Self(shared))
    }

    pub fn watch(&self, link: Weak<dyn Watched>) -> WatchdogHandle {
        let mut table = self.0.table.lock();
        let index = table.vacancy();
        table.entries[index] = Some(Entry {
            link,
            sweeps: None,
            panics: 0,
        });
        WatchdogHandle {
            flags: table.blocks[index / LINKS_IN_BLOCK].clone(),
            bit: 1 << (index % LINKS_IN_BLOCK),
            index,
            shared: self.0.clone(),
        }
    }

    pub fn links(&self) -> Vec<Weak<dyn Watched>> {
        let table = self.0.table.lock();
        let entries = table.entries.iter().flatten();
        entries.map(|entry| entry.link.clone()).collect()
    }
}

impl WatchdogHandle {
    /// Asks for an inspection at every tick, until [`Self::stop_ticks`].
    #[inline(always)]
    pub fn start_ticks(&self) {
        if self.flags.raise(self.bit, &self.shared.is_awake) {
            self.shared.doorbell.ring();
        }
    }

    /// Asks for an inspection at once.
    #[cold]
    pub fn inspect_now(&self) {
        self.flags.active.fetch_or(self.bit, SeqCst);
        self.flags.urgent.fetch_or(self.bit, SeqCst);
        self.shared.doorbell.ring();
    }

    pub fn stop_ticks(&self) {
        self.flags.clear(self.bit);
    }
}

impl Drop for WatchdogHandle {
    fn drop(&mut self) {
        self.stop_ticks();
        let mut table = self.shared.table.lock();
        table.entries[self.index] = None;
        table.vacant.push(self.index);
    }
}

impl Flags {
    /// Marks a link as active. Returns true if the caller must wake the watchdog.
    #[inline(always)]
    fn raise(&self, bit: u64, is_awake: &AtomicBool) -> bool {
        if self.active.load(Relaxed) & bit != 0 {
            return false;
        }
        self.active.fetch_or(bit, SeqCst);
        !is_awake.swap(true, SeqCst)
    }

    fn clear(&self, bit: u64) {
        self.active.fetch_and(!bit, SeqCst);
    }
}

impl Shared {
    async fn run(self: Arc<Self>, runtime: Handle, tick: Duration, mut listener: DoorbellListener) {
        loop {
            // Links keep their flags, so a new loop misses none of them.
            let inspecting = self.keep_inspecting(&runtime, tick, &mut listener);
            if let Err(error) = catch_panic_async("watching links", inspecting).await {
                log_panic(error);
            }
            runtime.sleep(LINGER).await;
        }
    }

    async fn keep_inspecting(
        &self,
        runtime: &Handle,
        tick: Duration,
        listener: &mut DoorbellListener,
    ) {
        let active = |flags: &Flags| flags.active.load(SeqCst);
        let urgent = |flags: &Flags| flags.urgent.swap(0, SeqCst);
        let mut ticks = 0_u32;
        loop {
            if self.table.lock().may_sleep(&self.is_awake) {
                listener.next().await;
            }
            self.is_awake.store(true, SeqCst);
            let mut last_work = Instant::now();
            while last_work.elapsed() < LINGER {
                ticks = ticks.wrapping_add(1);
                let next_tick = Instant::now() + tick_length(tick, ticks);
                while {
                    self.inspect(urgent).await;
                    Instant::now() < next_tick
                        && runtime.before(next_tick, listener.next()).await.is_some()
                } {}
                if self.inspect(active).await {
                    last_work = Instant::now();
                }
            }
        }
    }

    /// Inspects the links whose bit is set in `chosen`. Returns whether there were any.
    async fn inspect(&self, chosen: impl Fn(&Flags) -> u64) -> bool {
        let links = self.table.lock().take_flagged(chosen);
        for (index, link) in &links {
            self.call(*index, link, "inspecting a link", Watched::inspect);
            future::yield_now().await;
        }
        if !links.is_empty() {
            self.has_worked.notify(1);
        }
        !links.is_empty()
    }

    /// Calls a link, and fails that link alone if the call panics.
    fn call<T>(
        &self,
        index: usize,
        link: &Weak<dyn Watched>,
        doing: &str,
        call: impl FnOnce(Arc<dyn Watched>) -> T,
    ) -> Option<T> {
        let strong = link.upgrade()?;
        let error = match catch_panic(doing, || call(strong)) {
            Ok(outcome) => return Some(outcome),
            Err(error) => error,
        };
        if let Some(entry) = &mut self.table.lock().entries[index]
            && entry.link.ptr_eq(link)
        {
            entry.panics = entry.panics.saturating_add(1);
        }
        let strong = link.upgrade()?;
        catch_panic("failing a link", || strong.fail(error)).unwrap_or_else(log_panic);
        None
    }

    async fn keep_sweeping(self: Arc<Self>, runtime: Handle) {
        loop {
            let has_worked = self.has_worked.listen();
            if !self.table.lock().awaits_sweep() {
                has_worked.await;
            }
            runtime.sleep(SWEEP_INTERVAL).await;
            let due = self.table.lock().sweep();
            for (index, link) in due {
                if self.call(index, &link, "trimming a link", Watched::trim) == Some(true) {
                    self.table.lock().mark_trimmed(index);
                }
                future::yield_now().await;
            }
        }
    }
}

impl Table {
    /// Either this call sees a link's flag, or the link sees that the watchdog is asleep.
    fn may_sleep(&self, is_awake: &AtomicBool) -> bool {
        is_awake.store(false, SeqCst);
        (self.blocks.iter()).all(|flags| flags.active.load(SeqCst) == 0)
    }

    fn vacancy(&mut self) -> usize {
        self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(None);
            let blocks = self.entries.len().div_ceil(LINKS_IN_BLOCK);
            self.blocks.resize_with(blocks, Arc::default);
            self.entries.len() - 1
        })
    }

    /// Returns the links whose bit is set in `chosen`, with their indices.
    fn take_flagged(&mut self, chosen: impl Fn(&Flags) -> u64) -> Vec<(usize, Weak<dyn Watched>)> {
        let mut links = Vec::new();
        for (block, flags) in self.blocks.iter().enumerate() {
            let mut bits = chosen(flags);
            while bits != 0 {
                let bit = bits.trailing_zeros() as usize;
                let index = block * LINKS_IN_BLOCK + bit;
                match &mut self.entries[index] {
                    Some(entry) if entry.panics < MAX_PANICS => {
                        entry.sweeps = Some(0);
                        links.push((index, entry.link.clone()));
                    }
                    Some(_) => flags.clear(1 << bit),
                    None => {}
                }
                bits &= bits - 1;
            }
        }
        links
    }

    fn awaits_sweep(&self) -> bool {
        self.entries.iter().flatten().any(|it| it.sweeps.is_some())
    }

    /// Returns the links that are due for trimming, with their indices.
    fn sweep(&mut self) -> Vec<(usize, Weak<dyn Watched>)> {
        let age = |(index, entry): (usize, &mut Option<Entry>)| {
            let entry = entry.as_mut()?;
            let sweeps = entry.sweeps? + 1;
            entry.sweeps = Some(sweeps).filter(|sweeps| sweeps < TRIMMING_SWEEPS.end());
            (TRIMMING_SWEEPS.contains(&sweeps)).then(|| (index, entry.link.clone()))
        };
        self.entries
            .iter_mut()
            .enumerate()
            .filter_map(age)
            .collect()
    }

    /// Ends the link's trimming, unless the link has worked again since the sweep began.
    fn mark_trimmed(&mut self, index: usize) {
        if let Some(entry) = &mut self.entries[index] {
            entry.sweeps.take_if(|sweeps| *sweeps > 0);
        }
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use super::*;
    use crate::sync::model;

    #[derive(Default)]
    struct Link {
        /// The number of data calls, under the link's lock.
        calls: loom::sync::Mutex<u32>,
        is_awake: AtomicBool,
        doorbell: model::Doorbell,
    }

    #[test]
    fn every_data_call_is_followed_by_an_inspection() {
        // A swap under loom reads the newest value whatever its ordering.
        model::check(&[call_twice], &["swap(true", "store(false"]);
    }

    /// A call that the watchdog sleeps through is a deadlock.
    fn call_twice() {
        let (mut table, link) = (Table::default(), Arc::<Link>::default());
        let bit = 1 << table.vacancy();
        let (flags, shared) = (table.blocks[0].clone(), link.clone());
        let host = model::spawn(move || {
            for _ in 0..2 {
                let mut calls = shared.calls.lock().unwrap();
                *calls += 1;
                if flags.raise(bit, &shared.is_awake) {
                    shared.doorbell.ring();
                }
            }
        });
        let mut inspected = 0;
        while inspected < 2 {
            if table.may_sleep(&link.is_awake) {
                link.doorbell.wait();
            }
            link.is_awake.store(true, SeqCst);
            let calls = link.calls.lock().unwrap();
            inspected = *calls;
            table.blocks[0].clear(bit);
        }
        host.join().unwrap();
    }
}
