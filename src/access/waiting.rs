//! How a session's callers wait for the peer: for any change, or for a note.

use std::ops::Deref;
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use event_listener::Listener;

use super::ledger::{Failure, Ticket};
use super::notes;
use super::session::Session;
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
pub struct Note {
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

    /// The ticket's [outcome](Self::outcome), or `None` if the time is up.
    pub fn finish(
        &self,
        ticket: Ticket,
        timeout: &mut Timeout,
    ) -> Option<std::result::Result<(), Failure>> {
        self.wait(timeout, || {
            let mut ledger = self.ledger();
            let outcome = ledger.outcome(ticket);
            if outcome.is_none() {
                ledger.wake_at(ticket);
            }
            outcome
        })
    }

    /// Waits until the ticket's commands will reach the peer even if this process exits at once.
    /// `None` if the time is up.
    pub fn await_sent(&self, ticket: Ticket, timeout: &mut Timeout) -> Option<Result<()>> {
        self.wait(timeout, || {
            let mut ledger = self.ledger();
            let outcome = ledger.send_outcome(ticket);
            ledger.is_send_awaited |= outcome.is_none();
            outcome
        })
    }

    pub async fn ended(&self) {
        let _waiter = Waiter::new(self);
        until(&self.changed, || self.failure()).await;
    }

    /// The bytes are no more than [`MAX_NOTE_BYTES`](notes::MAX_NOTE_BYTES).
    pub fn send_note(&self, topic: Topic, bytes: &[u8]) -> Result<Ticket> {
        self.submit(notes::orders_for(topic, bytes).collect::<Vec<_>>())
    }

    pub fn next_note(self: &Arc<Self>, topic: Topic) -> Note {
        let claim = self.ledger().notes.claim(topic);
        Note {
            topic,
            claim,
            is_spent: false,
            waiter: Waiter::new(self.clone()),
        }
    }

    /// Sends a note, and claims the peer's of the same number, whatever becomes of earlier swaps.
    pub fn swap_notes(self: &Arc<Self>, topic: Topic, bytes: &[u8]) -> Note {
        let mut ledger = self.ledger();
        if ledger.failure.is_none() {
            ledger.submit(notes::orders_for(topic, bytes));
        }
        let claim = ledger.notes.claim(topic);
        drop(ledger);
        Note {
            topic,
            claim,
            is_spent: true,
            waiter: Waiter::new(self.clone()),
        }
    }
}

impl Note {
    pub async fn read(mut self) -> Result<Vec<u8>> {
        let note = until(&self.waiter.0.changed, || {
            let mut ledger = self.waiter.0.ledger();
            let note = ledger.notes.take(self.topic, self.claim);
            note.map(Ok).or_else(|| ledger.failure.clone().map(Err))
        });
        let note = note.await;
        self.is_spent |= note.is_ok();
        note
    }
}

impl Drop for Note {
    fn drop(&mut self) {
        let notes = &mut self.waiter.0.ledger().notes;
        notes.end_claim(self.topic, self.claim, self.is_spent);
    }
}

impl<S: Deref<Target = Session>> Waiter<S> {
    pub fn new(session: S) -> Self {
        session.ledger().waiters += 1;
        session.stir();
        Self(session)
    }
}

impl<S: Deref<Target = Session>> Drop for Waiter<S> {
    fn drop(&mut self) {
        let mut ledger = self.0.ledger();
        // In a forked child it may be another ledger than it was.
        ledger.waiters = ledger.waiters.saturating_sub(1);
        drop(ledger);
        self.0.stir();
    }
}
