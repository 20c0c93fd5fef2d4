//! A session's two links, from their set-up to their end, and one poll of all the work on them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::progress::Activity;
use super::requester::Requester;
use super::rx::Rx;
use super::submission::SubmissionQueue;
use super::target::Target;
use super::tx::Tx;
use super::window::{Window, WindowTable};
use crate::error::{Error, Fault, Result};
use crate::link::Connecting;
use crate::protocol::rma::{MAX_OUTSTANDING, Record, SessionHello, Transport};
use crate::runtime::Countdown;

/// How long a session with a failed link goes on while nothing moves, and no link has a push in it.
const GRACE: Duration = Duration::from_secs(1);
/// For each command in either window: the command, or its data or nak and its `Done`.
const MAX_RECORDS: usize = 3 * MAX_OUTSTANDING;

pub struct SessionIo {
    // The links first: nothing touches the memory that the other fields hold once they are gone.
    tx: Option<Tx>,
    rx: Option<Rx>,
    connecting: Option<(Connecting, SessionHello)>,
    requester: Requester,
    target: Target,
    /// The time that the peer has to call back, once our own link is up.
    call_back: Countdown,
    /// The first error of a link.
    link_error: Option<Error>,
    grace: Countdown,
    is_up: bool,
    is_awaited: bool,
    /// No more batches can come.
    has_rx_failed: bool,
}

impl SessionIo {
    pub fn new(
        connecting: Connecting,
        hello: SessionHello,
        windows: Arc<WindowTable>,
        timeout: Duration,
    ) -> Self {
        Self {
            tx: None,
            rx: None,
            connecting: Some((connecting, hello)),
            requester: Requester::default(),
            target: Target::new(windows, timeout),
            // The peer has the timeout to accept our link, and again to dial its own.
            call_back: Countdown::new(2 * timeout + GRACE),
            link_error: None,
            grace: Countdown::new(GRACE),
            is_up: false,
            is_awaited: false,
            has_rx_failed: false,
        }
    }

    /// Gives the rx back if there is one already.
    pub fn attach(&mut self, rx: Rx) -> Option<Rx> {
        match self.rx {
            Some(_) => Some(rx),
            None => self.rx.replace(rx),
        }
    }

    /// Gives the transport once, when both links are there. Work begins after that.
    pub fn take_established(&mut self) -> Option<Transport> {
        let is_due = !self.is_up && self.rx.is_some();
        is_due
            .then(|| self.transport())?
            .inspect(|_| self.is_up = true)
    }

    /// Whether closing now would take nothing from either end.
    pub fn is_settled(&self) -> bool {
        let is_served = self.target.is_idle() && self.rx.iter().all(|it| it.records.is_empty());
        self.connecting.is_none() && is_served && self.tx.iter().all(Tx::is_idle)
    }

    pub fn transport(&self) -> Option<Transport> {
        self.tx.as_ref()?.mrs.link.transport()
    }

    /// Whether a peer that vanishes is to be missed though nothing is under way.
    pub fn set_awaited(&mut self, is_awaited: bool) {
        if let Some(rx) = &self.rx
            && std::mem::replace(&mut self.is_awaited, is_awaited) != is_awaited
        {
            rx.mrs.link.set_awaited(is_awaited);
        }
    }

    pub fn holds(&self, window: &Arc<Window>) -> bool {
        let is_sent = self.tx.as_ref().is_some_and(|it| it.holds(window));
        is_sent || self.requester.holds(window) || self.target.holds(window)
    }

    /// Nothing here holds the window.
    pub fn release(&mut self, window: &Window) {
        self.tx.iter_mut().for_each(|it| it.mrs.release(window));
        self.rx.iter_mut().for_each(|it| it.mrs.release(window));
    }

    /// Closes the links, and tells the peer why.
    pub fn abort(mut self, cause: &Error) {
        self.tx
            .take()
            .into_iter()
            .for_each(|it| it.abort(cause.clone()));
        self.rx
            .take()
            .into_iter()
            .for_each(|it| it.abort(cause.clone()));
    }

    /// An error is the session's end.
    pub fn poll(&mut self, queue: &Mutex<SubmissionQueue>) -> Result<Activity> {
        if !self.is_up {
            return self.set_up();
        }
        let has_moved = self.receive(queue)? | self.transmit(queue);
        if has_moved {
            self.grace.restart();
            return Ok(Activity::Progressed);
        }
        if let Some(cause) = self.link_error.clone() {
            return self.drain(cause);
        }
        let is_served = self.target.is_idle() && self.rx.iter().all(Rx::is_idle);
        if !is_served || self.requester.awaits_answer() || !self.tx.iter().all(Tx::is_idle) {
            return Ok(Activity::Polling);
        }
        self.link_error = (self.rx.as_ref()).and_then(|rx| rx.mrs.link.check().err());
        Ok(if self.link_error.is_some() {
            Activity::Polling
        } else {
            Activity::Idle
        })
    }

    /// Ends the session with `cause` once nothing more can come of either link.
    fn drain(&mut self, cause: Error) -> Result<Activity> {
        let has_records = self.rx.iter().any(|it| !it.records.is_empty());
        let is_sending = self.tx.iter().any(Tx::has_envelopes_in_flight);
        let is_spent = self.has_rx_failed && self.target.is_idle() && !has_records && !is_sending;
        // An outage may hold up a departed peer's last messages and acknowledgements. Only the
        // links know when those can no longer arrive, and they fail their requests then.
        let is_receiving = !self.has_rx_failed && self.rx.iter().any(Rx::is_receiving);
        let may_arrive = cause.fault() == Fault::Remote && (is_receiving || is_sending);
        if is_spent || self.grace.has_expired_while(!may_arrive, Instant::now()) {
            return Err(cause);
        }
        Ok(Activity::SlowPolling)
    }

    fn set_up(&mut self) -> Result<Activity> {
        if let Some((connecting, hello)) = self.connecting.take_if(|(it, _)| it.is_finished()) {
            let tx = self.tx.insert(Tx::new(connecting.finish()?)?);
            tx.push(Record::SessionHello(Box::new(hello)));
            return Ok(Activity::Progressed);
        }
        // The dial has a time limit of its own.
        let Some(tx) = &mut self.tx else {
            return Ok(Activity::SlowPolling);
        };
        tx.mrs.link.check()?;
        tx.poll(false)?;
        if tx.mrs.link.has_timed_out(&mut self.call_back) {
            return Err(Error::remote(
                "it did not call back within BRAID_PEER_TIMEOUT; see its log",
            ));
        }
        Ok(Activity::SlowPolling)
    }

    fn receive(&mut self, queue: &Mutex<SubmissionQueue>) -> Result<bool> {
        let Some(rx) = &mut self.rx else {
            return Ok(false);
        };
        let mut has_moved = false;
        // The answer may have come already, and wait behind its payload.
        let awaits_answer = self.requester.awaits_answer() && self.target.is_idle();
        // The last batch of a peer that has exited may have come without its announcement.
        let is_draining = self.link_error.is_some() && self.target.is_idle();
        if !self.has_rx_failed {
            match rx.recv_batch(awaits_answer || is_draining) {
                Ok(is_opened) => has_moved = is_opened,
                Err(cause) => {
                    self.has_rx_failed = true;
                    self.link_error.get_or_insert(cause);
                }
            }
        }
        let unsent = self.tx.as_ref().map_or(0, Tx::backlog);
        if rx.records.len() > MAX_RECORDS || unsent > 2 * MAX_RECORDS {
            return Err(Error::violation("more commands than it may have open"));
        }
        has_moved |= self.target.begin(rx, &mut self.requester)?;
        // What landed before an error still counts.
        let pumped = rx.post().and_then(|posted| Ok(posted | rx.reap()?));
        let has_finished =
            (self.target).finish(rx, self.tx.as_mut(), &mut self.requester, queue)?;
        has_moved |= has_finished | pumped?;
        // Commands that waited for those get their grants in this round.
        if has_finished {
            self.target.begin(rx, &mut self.requester)?;
            rx.post()?;
        }
        Ok(has_moved)
    }

    fn transmit(&mut self, queue: &Mutex<SubmissionQueue>) -> bool {
        let (Some(tx), Some(rx)) = (&mut self.tx, &mut self.rx) else {
            return false;
        };
        let had_requests = self.requester.issue(queue, tx, rx);
        let sent = tx.commands_sent();
        let pumped = tx.poll(self.requester.awaits_answer());
        if tx.commands_sent() > sent {
            queue.lock().sent = tx.commands_sent();
        }
        match pumped {
            Ok(has_moved) => has_moved | had_requests,
            // The peer's last answers may still be on the other link.
            Err(cause) => {
                self.link_error.get_or_insert(cause);
                self.tx = None;
                true
            }
        }
    }
}
