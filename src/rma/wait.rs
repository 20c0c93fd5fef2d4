//! How a session's callers wait for the peer: for any change, or for a note.

use std::ops::Deref;
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use event_listener::Listener;

use super::oob;
use super::session::Session;
use super::submission::{OpError, Watermark};
use super::timeout::Timeout;
use crate::error::Result;
use crate::protocol::rma::Topic;
use crate::runtime::until;
use crate::sys::thread::spare_cores;

/// A waiter polls first, since waking it takes up to 100 us. That is a sixth of what 128 MiB take
/// within a GPU. With no core to spare, a long spin would take its time from the agent.
static SPIN_TIME: LazyLock<Duration> = LazyLock::new(|| match spare_cores() {
    0 => Duration::from_micros(100),
    _ => Duration::from_millis(2),
});
const BRIEF_WAIT: Duration = Duration::from_millis(100);

/// A claim to the next note of a topic.
pub struct OobRecv {
    topic: Topic,
    claim: u64,
    /// Otherwise the next claim takes its place.
    is_spent: bool,
    waiter: Waiter<Arc<Session>>,
}

/// While there is one, a peer whose host vanishes is missed.
pub struct Waiter<S: Deref<Target = Session>>(S);

impl Session {
    /// Blocks until `look` finds something, or the time is up. It is called again whenever the
    /// peer has added to our memory, and when the session ends.
    pub fn wait<T>(&self, timeout: &mut Timeout, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let (began, mut waiter) = (Instant::now(), None);
        loop {
            let waited = began.elapsed();
            let notified = (waited >= *SPIN_TIME).then(|| self.changed.listen());
            if let Some(found) = look() {
                return Some(found);
            }
            let sleep = timeout.next_sleep()?;
            // Most waits are over before it matters whether the peer's host has vanished.
            if waited >= BRIEF_WAIT {
                waiter.get_or_insert_with(|| Waiter::new(self));
            }
            match notified {
                Some(notified) => _ = notified.wait_timeout(sleep),
                None => thread::yield_now(),
            }
        }
    }

    /// The watermark's [outcome](Self::outcome), or `None` if the time is up.
    pub fn finish(
        &self,
        watermark: Watermark,
        timeout: &mut Timeout,
    ) -> Option<std::result::Result<(), OpError>> {
        self.wait(timeout, || {
            let mut queue = self.queue();
            let outcome = queue.outcome(watermark);
            if outcome.is_none() {
                queue.wake_at(watermark);
            }
            outcome
        })
    }

    /// Waits until the watermark's commands will reach the peer even if this process exits at once.
    /// `None` if the time is up.
    pub fn await_sent(&self, watermark: Watermark, timeout: &mut Timeout) -> Option<Result<()>> {
        self.wait(timeout, || {
            let mut queue = self.queue();
            let outcome = queue.send_outcome(watermark);
            queue.is_send_awaited |= outcome.is_none();
            outcome
        })
    }

    pub async fn ended(&self) {
        let _waiter = Waiter::new(self);
        until(&self.changed, || self.failure()).await;
    }

    /// The bytes are no more than [`MAX_OOB_BYTES`](oob::MAX_OOB_BYTES).
    pub fn send_oob(&self, topic: Topic, bytes: &[u8]) -> Result<Watermark> {
        self.submit(oob::requests_for(topic, bytes).collect::<Vec<_>>())
    }

    pub fn recv_oob(self: &Arc<Self>, topic: Topic) -> OobRecv {
        let claim = self.queue().oob.claim(topic);
        OobRecv {
            topic,
            claim,
            is_spent: false,
            waiter: Waiter::new(self.clone()),
        }
    }

    /// Sends a note, and claims the peer's of the same number, whatever becomes of earlier swaps.
    pub fn exchange_oob(self: &Arc<Self>, topic: Topic, bytes: &[u8]) -> OobRecv {
        let mut queue = self.queue();
        if queue.failure.is_none() {
            queue.submit(oob::requests_for(topic, bytes));
        }
        let claim = queue.oob.claim(topic);
        drop(queue);
        OobRecv {
            topic,
            claim,
            is_spent: true,
            waiter: Waiter::new(self.clone()),
        }
    }
}

impl OobRecv {
    pub async fn read(mut self) -> Result<Vec<u8>> {
        let note = until(&self.waiter.0.changed, || {
            let mut queue = self.waiter.0.queue();
            let note = queue.oob.take(self.topic, self.claim);
            note.map(Ok).or_else(|| queue.failure.clone().map(Err))
        });
        let note = note.await;
        self.is_spent |= note.is_ok();
        note
    }
}

impl Drop for OobRecv {
    fn drop(&mut self) {
        let oob = &mut self.waiter.0.queue().oob;
        oob.end_claim(self.topic, self.claim, self.is_spent);
    }
}

impl<S: Deref<Target = Session>> Waiter<S> {
    pub fn new(session: S) -> Self {
        session.queue().waiters += 1;
        session.wake();
        Self(session)
    }
}

impl<S: Deref<Target = Session>> Drop for Waiter<S> {
    fn drop(&mut self) {
        let mut queue = self.0.queue();
        // In a forked child it may be another queue than it was.
        queue.waiters = queue.waiters.saturating_sub(1);
        drop(queue);
        self.0.wake();
    }
}
