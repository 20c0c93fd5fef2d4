//! A session's two links from their set-up to their end, and one poll of all the work on them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::domain::DomainContext;
use super::progress::Activity;
use super::requester::Requester;
use super::rx::Rx;
use super::submission::SubmissionQueue;
use super::target::Target;
use super::tx::Tx;
use super::window::Window;
use crate::error::{Error, Fault, Result};
use crate::link::{Connecting, SendLink};
use crate::protocol::rma::{MAX_OUTSTANDING, Record, SessionHello, Transport};
use crate::runtime::Countdown;

/// How long a session with a failed link goes on without progress, when no link will report more.
const GRACE: Duration = Duration::from_secs(1);
/// Each end's outstanding commands cause at most three records: the command, its data or NAK, and
/// its acknowledgement.
const MAX_RECORDS: usize = 3 * MAX_OUTSTANDING;

pub struct SessionIo {
    // The links are dropped first, so that they cannot touch the windows that later fields free.
    tx: Option<Box<Tx>>,
    pub rx: Option<Box<Rx>>,
    connecting: Option<(Connecting, SessionHello)>,
    requester: Requester,
    target: Target,
    /// Limits the wait for the peer's link, once our own link is up.
    accept_deadline: Countdown,
    /// The first error of either link.
    link_error: Option<Error>,
    grace: Countdown,
    is_established: bool,
    is_awaited: bool,
    /// No more command batches can arrive.
    has_rx_failed: bool,
    pub context: Arc<DomainContext>,
}

impl SessionIo {
    pub fn new(connecting: Connecting, hello: SessionHello, context: Arc<DomainContext>) -> Self {
        Self {
            tx: None,
            rx: None,
            connecting: Some((connecting, hello)),
            requester: Requester::default(),
            target: Target::new(context.clone()),
            // The peer has one timeout to accept our link, and another to dial its own.
            accept_deadline: Countdown::new(2 * context.endpoint.peer_timeout() + GRACE),
            link_error: None,
            grace: Countdown::new(GRACE),
            is_established: false,
            is_awaited: false,
            has_rx_failed: false,
            context,
        }
    }

    /// Returns the transport once, when both links are up. Commands flow only after that.
    pub fn take_established(&mut self) -> Option<Transport> {
        if self.is_established || self.rx.is_none() {
            return None;
        }
        let transport = self.send_link()?.transport()?;
        self.is_established = true;
        Some(transport)
    }

    /// Whether closing the session now would lose nothing at either end.
    pub fn is_settled(&self) -> bool {
        let is_served = self.target.is_idle() && self.rx.iter().all(|rx| rx.records.is_empty());
        self.connecting.is_none() && is_served && self.tx.iter().all(|tx| tx.is_idle())
    }

    pub fn send_link(&self) -> Option<&Arc<SendLink>> {
        Some(&self.tx.as_ref()?.link)
    }

    /// While this is set, the session fails if the peer vanishes, even with nothing in flight.
    pub fn set_awaited(&mut self, is_awaited: bool) {
        if let Some(rx) = &self.rx
            && self.is_awaited != is_awaited
        {
            self.is_awaited = is_awaited;
            rx.link.set_awaited(is_awaited);
        }
    }

    pub fn holds(&self, window: &Arc<Window>) -> bool {
        let is_being_sent = self.tx.iter().any(|tx| tx.holds(window));
        is_being_sent || self.requester.holds(window) || self.target.holds(window)
    }

    /// Takes out the regions of a window that no operation holds. Dropping the result may block.
    pub fn remove_regions(&mut self, window: &Window) -> impl Sized + use<> {
        let sending = self.tx.as_mut().map(|tx| tx.mrs.remove(window));
        (sending, self.rx.as_mut().map(|rx| rx.mrs.remove(window)))
    }

    /// Closes the links, and tells the peer the cause if there is one. This may block.
    pub fn close(self, cause: Option<Error>) {
        if let Some(tx) = &self.tx {
            tx.mrs.closing(cause.clone())();
        }
        if let Some(rx) = &self.rx {
            rx.mrs.closing(cause)();
        }
    }

    /// An error ends the session.
    pub fn poll(&mut self, queue: &Mutex<SubmissionQueue>) -> Result<Activity> {
        if let Some(tx) = &mut self.tx {
            tx.mrs.poll_job()?;
        }
        if !self.is_established {
            return self.set_up();
        }
        if self.receive(queue)? | self.transmit(queue) {
            self.grace.restart();
            return Ok(Activity::Progressed);
        }
        if let Some(cause) = self.link_error.clone() {
            return self.drain(cause);
        }
        let is_served = self.target.is_idle() && self.rx.iter().all(|rx| rx.is_idle());
        if !is_served || !self.requester.is_idle() || self.tx.iter().any(|tx| !tx.is_idle()) {
            return Ok(Activity::Polling);
        }
        self.link_error = self.rx.as_ref().and_then(|rx| rx.link.check().err());
        Ok(match self.link_error {
            Some(_) => Activity::Polling,
            None => Activity::Idle,
        })
    }

    /// Ends the session with `cause` once neither link can report anything more.
    fn drain(&mut self, cause: Error) -> Result<Activity> {
        let has_records = self.rx.iter().any(|rx| !rx.records.is_empty());
        let is_sending = self.tx.iter().any(|tx| tx.has_batches_in_flight());
        let is_drained = self.has_rx_failed && self.target.is_idle() && !has_records && !is_sending;
        // An outage may hold up a departed peer's last messages and acknowledgements. Only the
        // links know when those can no longer arrive, and the links fail their requests then.
        let is_receiving = !self.has_rx_failed && self.rx.iter().any(|rx| rx.is_receiving());
        let may_arrive = cause.fault() == Fault::Remote && (is_receiving || is_sending);
        if is_drained || self.grace.has_expired_while(!may_arrive, Instant::now()) {
            return Err(cause);
        }
        Ok(Activity::SlowPolling)
    }

    fn set_up(&mut self) -> Result<Activity> {
        if let Some((connecting, hello)) = self.connecting.take_if(|(it, _)| it.is_finished()) {
            let mut tx = Tx::new(connecting.finish()?, &self.context)?;
            tx.push(Record::SessionHello(Box::new(hello)));
            self.tx = Some(Box::new(tx));
            return Ok(Activity::Progressed);
        }
        // Until our link is up, the dial's own time limit applies.
        if let Some(tx) = &mut self.tx {
            tx.link.check()?;
            tx.poll(false)?;
            if tx.link.has_timed_out(&mut self.accept_deadline) {
                return Err(Error::remote(
                    "it did not call back within BRAID_PEER_TIMEOUT; see its log",
                ));
            }
        }
        Ok(Activity::SlowPolling)
    }

    /// Returns whether there was progress.
    fn receive(&mut self, queue: &Mutex<SubmissionQueue>) -> Result<bool> {
        let Some(rx) = &mut self.rx else {
            return Ok(false);
        };
        rx.mrs.poll_job()?;
        let mut has_progressed = false;
        // The last batch of a peer that has exited may have arrived without its announcement.
        let may_get_batch = self.requester.awaits_answer() || self.link_error.is_some();
        if !self.has_rx_failed {
            // While the target is busy, the awaited answer may be among the records that it holds.
            match rx.recv_batch(may_get_batch && self.target.is_idle()) {
                Ok(has_arrived) => has_progressed = has_arrived,
                Err(cause) => {
                    self.has_rx_failed = true;
                    self.link_error.get_or_insert(cause);
                }
            }
        }
        let unsent = self.tx.as_ref().map_or(0, |tx| tx.backlog());
        if rx.records.len() > MAX_RECORDS || unsent > 2 * MAX_RECORDS {
            return Err(Error::violation("more commands than it may have open"));
        }
        has_progressed |= self.target.begin(rx, &mut self.requester)?;
        // Payloads that arrived before an error still count, so the error is returned after `finish`.
        let polled = rx.post().and_then(|posted| Ok(posted | rx.reap()?));
        let tx = self.tx.as_deref_mut();
        let has_finished = self.target.finish(rx, tx, &mut self.requester, queue)?;
        has_progressed |= has_finished | polled?;
        // Commands that waited for the finished ones get their grants in this same poll.
        if has_finished {
            self.target.begin(rx, &mut self.requester)?;
            rx.post()?;
        }
        Ok(has_progressed)
    }

    /// Returns whether there was progress.
    fn transmit(&mut self, queue: &Mutex<SubmissionQueue>) -> bool {
        let (Some(tx), Some(rx)) = (&mut self.tx, &mut self.rx) else {
            return false;
        };
        let has_issued = self.requester.issue(queue, tx, rx);
        let sent = tx.commands_sent();
        let polled = tx.poll(self.requester.awaits_answer());
        if tx.commands_sent() > sent {
            queue.lock().sent = tx.commands_sent();
        }
        match polled {
            Ok(has_progressed) => has_progressed | has_issued,
            // The session goes on, because the peer's last answers may still be on the other link.
            Err(cause) => {
                self.link_error.get_or_insert(cause);
                self.context.drop_in_background(self.tx.take());
                true
            }
        }
    }
}
