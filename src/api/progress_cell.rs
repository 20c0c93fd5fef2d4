//! Work that the agent does for one of the application's objects.
//!
//! The object takes the work back before it goes. So the work may hold connections, memory and pins:
//! they are never dropped on the agent's thread.

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use event_listener::{Event, Listener};
use parking_lot::Mutex;

use super::Result;
use crate::rma::{Activity, Domain, Progress, ProgressWaker, Timeout};
use crate::sys::fork::Origin;

/// A waiter polls for this long first, since waking it takes as long as a small operation.
const SPIN_TIME: Duration = Duration::from_micros(100);

pub trait Work: Send + 'static {
    /// Must not wait. The waker asks for another poll.
    fn poll(&mut self, waker: &Waker) -> Activity;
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

    pub fn read<T>(&self, look: impl FnOnce(&W) -> T) -> Result<T> {
        self.locked(|work| look(work))
    }

    /// A poll follows.
    pub fn update<T>(&self, change: impl FnOnce(&mut W) -> T) -> Result<T> {
        let outcome = self.locked(change)?;
        self.shared.changed.notify(usize::MAX);
        self.shared.waker.schedule();
        Ok(outcome)
    }

    /// Blocks until `look` finds something after a change or a poll, or the time is up.
    pub fn wait<T>(
        &self,
        timeout: &mut Timeout,
        look: impl Fn(&W) -> Option<T>,
    ) -> Result<Option<T>> {
        let began = Instant::now();
        loop {
            let notified = (began.elapsed() >= SPIN_TIME).then(|| self.shared.changed.listen());
            if let Some(found) = self.read(&look)? {
                return Ok(Some(found));
            }
            let Some(sleep) = timeout.next_sleep() else {
                return Ok(None);
            };
            match notified {
                Some(notified) => _ = notified.wait_timeout(sleep),
                None => thread::yield_now(),
            }
        }
    }

    fn locked<T>(&self, act: impl FnOnce(&mut W) -> T) -> Result<T> {
        self.origin.refuse_inherited()?;
        let mut work = self.shared.work.lock();
        Ok(act(work.as_mut().expect("only a drop takes it")))
    }
}

impl<W> Drop for ProgressCell<W> {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            // The parent's agent may have held the lock.
            return std::mem::forget(self.shared.clone());
        }
        let work = self.shared.work.lock().take();
        // Outside the lock, since this may wait for the agent.
        drop(work);
    }
}

impl<W: Work> Progress for Shared<W> {
    fn poll(self: Arc<Self>) -> Activity {
        let waker = Waker::from(self.waker.clone());
        let activity = self.work.lock().as_mut().map(|work| work.poll(&waker));
        if activity == Some(Activity::Progressed) {
            self.changed.notify(usize::MAX);
        }
        activity.unwrap_or(Activity::Idle)
    }
}
