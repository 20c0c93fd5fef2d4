//! Work that the progress thread does for one of the application's objects.
//!
//! The cell takes the work back when it is dropped. The work may therefore hold connections, memory
//! and pins, which must never be dropped on the progress thread.

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use event_listener::Event;
use parking_lot::Mutex;

use super::{Error, Result};
use crate::rma::{Activity, Domain, Progress, ProgressWaker, Timeout};
use crate::sys::fork::Origin;

/// A waiting thread spins for this long first, because a wake-up takes as long as a small
/// operation.
const SPIN_TIME: Duration = Duration::from_micros(100);

pub trait Work: Send + 'static {
    /// Says what the work does, for the error after a panic.
    const DOING: &'static str;

    /// Advances the work without blocking. The waker asks for another poll.
    fn poll(&mut self, waker: &Waker) -> Activity;

    /// Ends the work with this error, and releases the threads, streams and kernels that wait for it.
    fn fail(&mut self, error: Error);
}

pub struct ProgressCell<W> {
    shared: Arc<Shared<W>>,
    origin: Origin,
}

struct Shared<W> {
    work: Mutex<Option<W>>,
    changed: Event,
    waker: Arc<ProgressWaker>,
}

impl<W: Work> ProgressCell<W> {
    pub fn start(domain: &Domain, work: W) -> Self {
        let shared = Arc::new_cyclic(|shared: &Weak<Shared<W>>| Shared {
            work: Mutex::new(Some(work)),
            changed: Event::new(),
            waker: domain.waker(shared.clone()),
        });
        shared.waker.schedule();
        let origin = Origin::here();
        Self { shared, origin }
    }

    pub fn read<T>(&self, read: impl FnOnce(&W) -> T) -> Result<T> {
        self.locked(|work| read(work))
    }

    /// Changes the work, and has it polled afterwards.
    pub fn update<T>(&self, update: impl FnOnce(&mut W) -> T) -> Result<T> {
        let outcome = self.locked(update)?;
        self.shared.changed.notify(usize::MAX);
        self.shared.waker.schedule();
        Ok(outcome)
    }

    /// Blocks until `check` returns a value, or returns `None` when the time is up. `check` runs
    /// again after each update, and after each poll that made progress.
    pub fn wait<T>(
        &self,
        timeout: &mut Timeout,
        check: impl Fn(&W) -> Option<T>,
    ) -> Result<Option<T>> {
        self.origin.refuse_inherited()?;
        let check = || self.read(&check).transpose();
        timeout
            .wait(&self.shared.changed, SPIN_TIME, check)
            .transpose()
    }

    fn locked<T>(&self, act: impl FnOnce(&mut W) -> T) -> Result<T> {
        self.origin.refuse_inherited()?;
        let mut work = self.shared.work.lock();
        Ok(act(work.as_mut().expect("only the drop takes the work")))
    }
}

impl<W> Drop for ProgressCell<W> {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            // The parent's progress thread may have held the lock at the fork.
            return std::mem::forget(self.shared.clone());
        }
        let work = self.shared.work.lock().take();
        // The work is dropped outside the lock, because its drop may wait for the progress thread.
        drop(work);
    }
}

impl<W: Work> Progress for Shared<W> {
    fn doing(&self) -> &'static str {
        W::DOING
    }

    fn poll(self: Arc<Self>) -> Activity {
        let waker = Waker::from(self.waker.clone());
        let activity = self.work.lock().as_mut().map(|work| work.poll(&waker));
        if activity == Some(Activity::Progressed) {
            self.changed.notify(usize::MAX);
        }
        activity.unwrap_or(Activity::Idle)
    }

    fn on_panic(self: Arc<Self>, error: crate::error::Error) {
        if let Some(work) = &mut *self.work.lock() {
            work.fail(error.into());
        }
        self.changed.notify(usize::MAX);
    }
}
