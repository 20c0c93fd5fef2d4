//! One connection between two nodes, as its callers see it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use event_listener::Event;
use parking_lot::{FairMutex, Mutex, MutexGuard};

use super::agent::{Board, Chore, Errand, Pace};
use super::area::Area;
use super::inlet::Inlet;
use super::issue::Order;
use super::ledger::{Failure, Ledger, Ticket};
use super::timeout::Timeout;
use super::wiring::Wiring;
use crate::error::{Error, Result};
use crate::protocol::rma::{Purpose, Rank, Transport};
use crate::runtime::until;
use crate::sys::fork::{Origin, PerProcess};

const CLOSE_PAUSE: Duration = Duration::from_micros(100);

/// Names a session at one of its nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub peer: Rank,
    pub purpose: Purpose,
}

impl Address {
    /// What a joining rank calls the rank that made the unique id, whose number it does not know.
    pub const MAKER_OF_ID: Rank = Rank::MAX;
}

pub struct Session {
    pub address: Address,
    pub only: Option<Transport>,
    ledger: Mutex<Ledger>,
    /// Empty once the session is over. The lock is fair, since the agent takes it again at once.
    wiring: FairMutex<Option<Wiring>>,
    /// The ledger has news, or the session has come up or ended.
    pub(super) changed: Event,
    errand: Arc<Errand>,
    origin: Origin,
}

impl Session {
    pub(super) fn start(
        address: Address,
        only: Option<Transport>,
        wiring: Wiring,
        board: &Arc<Board>,
    ) -> Arc<Self> {
        let session = Arc::new_cyclic(|session: &Weak<Self>| Self {
            address,
            only,
            ledger: Mutex::default(),
            wiring: FairMutex::new(Some(wiring)),
            changed: Event::new(),
            errand: board.errand(session.clone()),
            origin: Origin::here(),
        });
        session.errand.raise();
        session
    }

    /// Never waits, even for set-up. The orders stay together.
    pub fn submit(&self, orders: impl IntoIterator<Item = Order>) -> Result<Ticket> {
        let mut ledger = self.ledger();
        let ticket = match &ledger.failure {
            Some(error) => return Err(error.clone()),
            None => ledger.submit(orders),
        };
        drop(ledger);
        self.errand.raise();
        Ok(ticket)
    }

    /// For all that has been submitted.
    pub fn ticket(&self) -> Ticket {
        Ticket(self.ledger().submitted)
    }

    /// For all that has been finished.
    pub fn finished(&self) -> Ticket {
        Ticket(self.ledger().done)
    }

    pub fn unfinished(&self) -> u64 {
        let ledger = self.ledger();
        ledger.submitted - ledger.done
    }

    /// `None` while some of the ticket's commands are under way. A denial stands until it is pardoned.
    pub fn outcome(&self, ticket: Ticket) -> Option<std::result::Result<(), Failure>> {
        self.ledger().outcome(ticket)
    }

    /// The caller has been told of the denials among the ticket's commands.
    pub fn pardon(&self, ticket: Ticket) {
        self.ledger().pardon(ticket);
        self.errand.raise();
    }

    /// A denial that has not been pardoned, or else what ended the session.
    pub fn trouble(&self) -> Option<Failure> {
        self.ledger().trouble()
    }

    /// The latest command after the ticket's that failed of itself, even if that has been pardoned.
    pub fn denial_since(&self, ticket: Ticket) -> Option<Failure> {
        let latest = self.ledger().latest_denial.clone();
        latest.and_then(|(sequence, denial)| (sequence >= ticket.0).then_some(denial))
    }

    pub fn failure(&self) -> Option<Error> {
        self.ledger().failure.clone()
    }

    /// `None` during set-up, in a handover, and after the end.
    pub fn transport(&self) -> Option<Transport> {
        self.origin.refuse_inherited().ok()?;
        self.wiring.lock().as_ref()?.transport()
    }

    /// Gives the transport that it began on.
    pub async fn established(&self) -> Result<Transport> {
        until(&self.changed, || {
            let ledger = self.ledger();
            (ledger.transport.map(Ok)).or_else(|| ledger.failure.clone().map(Err))
        })
        .await
    }

    /// Ends it once nothing is under way, or else when the time is up.
    pub fn close(&self, timeout: &mut Timeout) {
        let is_settled = |it: &Wiring| it.is_settled() && self.unfinished() == 0;
        while !self.wiring.lock().iter().all(is_settled) && timeout.next_sleep().is_some() {
            thread::sleep(CLOSE_PAUSE);
        }
        let mut wiring = self.wiring.lock();
        drop(wiring.take());
        self.record_end(Error::usage("the connection has been closed"));
    }

    /// Gives the inlet back, with the reason, if it cannot be this session's.
    pub(super) fn attach(&self, inlet: Inlet) -> Option<(Inlet, Error)> {
        inlet.berth.link.wake_with(self.errand.clone().into());
        self.errand.raise();
        let inlet = match &mut *self.wiring.lock() {
            Some(wiring) => wiring.attach(inlet)?,
            None => inlet,
        };
        let twice = || {
            let peer = self.address.peer;
            Error::usage(format!(
                "two processes claim to be rank {peer}; give each its own"
            ))
        };
        Some((inlet, self.failure().unwrap_or_else(twice)))
    }

    /// Once this returns, the session does not touch the area. If it still would, it ends.
    pub(super) fn release(&self, area: &Arc<Area>, may_be_held: bool) {
        let mut wiring = self.wiring.lock();
        let is_ordered = || self.ledger().orders.iter().any(|it| it.holds(area));
        match &mut *wiring {
            Some(it) if may_be_held && (it.holds(area) || is_ordered()) => {
                self.abort(&mut wiring, Error::deregistered_in_flight());
            }
            Some(it) => it.release(area),
            None => {}
        }
    }

    /// Once this returns, nothing more is read or written for it.
    pub fn fail(&self, cause: Error) {
        // In a forked child the links are the parent's.
        if !self.origin.is_inherited() {
            self.abort(&mut self.wiring.lock(), cause);
        }
    }

    pub(super) fn stir(&self) {
        if !self.origin.is_inherited() {
            self.errand.raise();
        }
    }

    /// A forked child lacks the thread that may hold the real one, and gets one that has failed.
    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        static IN_A_CHILD: PerProcess<Mutex<Ledger>> = PerProcess::new();
        let Err(cause) = self.origin.refuse_inherited() else {
            return self.ledger.lock();
        };
        let mut ledger = IN_A_CHILD.get().lock();
        (ledger.submitted, ledger.failure) = (1, Some(cause));
        ledger
    }

    fn abort(&self, wiring: &mut Option<Wiring>, cause: Error) {
        if let Some(wiring) = wiring.take() {
            wiring.abort(&cause);
            self.record_end(match self.address.peer {
                Address::MAKER_OF_ID => cause.context("with the rank that made the unique id"),
                peer => cause.context(format_args!("with rank {peer}")),
            });
        }
    }

    /// Only once the links are gone: a caller who learns of the end may free its memory.
    fn record_end(&self, cause: Error) {
        let mut ledger = self.ledger();
        ledger.orders.clear();
        ledger.failure.get_or_insert(cause);
        self.changed.notify(usize::MAX);
    }
}

impl Chore for Session {
    fn run(self: Arc<Self>) -> Pace {
        let mut guard = self.wiring.lock();
        let Some(wiring) = &mut *guard else {
            return Pace::Idle;
        };
        if let Some(transport) = wiring.come_up() {
            self.ledger().transport = Some(transport);
            self.changed.notify(usize::MAX);
        }
        let is_awaited = self.ledger().waiters > 0;
        wiring.set_awaited(is_awaited);
        let turned = catch_unwind(AssertUnwindSafe(|| wiring.turn(&self.ledger)));
        let panicked = |_| Err(Error::local("Braid panicked; please report this"));
        match turned.unwrap_or_else(panicked) {
            Ok(Pace::Moved) if self.ledger().take_news() => _ = self.changed.notify(usize::MAX),
            Ok(pace) => return pace,
            Err(cause) => self.abort(&mut guard, cause),
        }
        Pace::Moved
    }
}
