//! A session's two links, from their set-up to their end, and one turn of all the work on them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::agent::Pace;
use super::area::{Area, Areas};
use super::inlet::Inlet;
use super::issue::Issuer;
use super::ledger::Ledger;
use super::outlet::Outlet;
use super::serve::Server;
use crate::error::{Error, Fault, Result};
use crate::link::Connecting;
use crate::protocol::rma::{Greeting, Record, Transport, WINDOW};
use crate::runtime::Countdown;

/// How long a session with a failed link goes on while nothing moves, and no link has a say in it.
const GRACE: Duration = Duration::from_secs(1);
/// For each command in either window: the command, or its data or denial and its `Done`.
const MAX_RECORDS: usize = 3 * WINDOW;

pub struct Wiring {
    // The links first: nothing touches the memory that the other fields hold once they are gone.
    outlet: Option<Outlet>,
    inlet: Option<Inlet>,
    connecting: Option<(Connecting, Greeting)>,
    issuer: Issuer,
    server: Server,
    /// The time that the peer has to call back, once our own link is up.
    call_back: Countdown,
    /// The first error of a link.
    ending: Option<Error>,
    grace: Countdown,
    is_up: bool,
    is_awaited: bool,
    /// No more envelopes can come.
    is_deaf: bool,
}

impl Wiring {
    pub fn new(
        connecting: Connecting,
        greeting: Greeting,
        areas: Arc<Areas>,
        timeout: Duration,
    ) -> Self {
        Self {
            outlet: None,
            inlet: None,
            connecting: Some((connecting, greeting)),
            issuer: Issuer::default(),
            server: Server::new(areas, timeout),
            // The peer has the timeout to accept our link, and again to dial its own.
            call_back: Countdown::new(2 * timeout + GRACE),
            ending: None,
            grace: Countdown::new(GRACE),
            is_up: false,
            is_awaited: false,
            is_deaf: false,
        }
    }

    /// Gives the inlet back if there is one already.
    pub fn attach(&mut self, inlet: Inlet) -> Option<Inlet> {
        match self.inlet {
            Some(_) => Some(inlet),
            None => self.inlet.replace(inlet),
        }
    }

    /// Gives the transport once, when both links are there. Work begins after that.
    pub fn come_up(&mut self) -> Option<Transport> {
        let is_due = !self.is_up && self.inlet.is_some();
        is_due
            .then(|| self.transport())?
            .inspect(|_| self.is_up = true)
    }

    /// Whether closing now would take nothing from either end.
    pub fn is_settled(&self) -> bool {
        let is_served = self.server.is_idle() && self.inlet.iter().all(|it| it.records.is_empty());
        self.connecting.is_none() && is_served && self.outlet.iter().all(Outlet::is_idle)
    }

    pub fn transport(&self) -> Option<Transport> {
        self.outlet.as_ref()?.berth.link.transport()
    }

    /// Whether a peer that vanishes is to be missed though nothing is under way.
    pub fn set_awaited(&mut self, is_awaited: bool) {
        if let Some(inlet) = &self.inlet
            && std::mem::replace(&mut self.is_awaited, is_awaited) != is_awaited
        {
            inlet.berth.link.set_awaited(is_awaited);
        }
    }

    pub fn holds(&self, area: &Arc<Area>) -> bool {
        let is_sent = self.outlet.as_ref().is_some_and(|it| it.holds(area));
        is_sent || self.issuer.holds(area) || self.server.holds(area)
    }

    /// Nothing here holds the area.
    pub fn release(&mut self, area: &Area) {
        self.outlet.iter_mut().for_each(|it| it.berth.release(area));
        self.inlet.iter_mut().for_each(|it| it.berth.release(area));
    }

    /// Closes the links, and tells the peer why.
    pub fn abort(mut self, cause: &Error) {
        self.outlet
            .take()
            .into_iter()
            .for_each(|it| it.abort(cause.clone()));
        self.inlet
            .take()
            .into_iter()
            .for_each(|it| it.abort(cause.clone()));
    }

    /// An error is the session's end.
    pub fn turn(&mut self, ledger: &Mutex<Ledger>) -> Result<Pace> {
        if !self.is_up {
            return self.set_up();
        }
        let has_moved = self.take_in(ledger)? | self.give_out(ledger);
        if has_moved {
            self.grace.restart();
            return Ok(Pace::Moved);
        }
        if let Some(cause) = self.ending.clone() {
            return self.drain(cause);
        }
        let is_served = self.server.is_idle() && self.inlet.iter().all(Inlet::is_idle);
        if !is_served || self.issuer.awaits_answer() || !self.outlet.iter().all(Outlet::is_idle) {
            return Ok(Pace::Waiting);
        }
        self.ending = (self.inlet.as_ref()).and_then(|inlet| inlet.berth.link.check().err());
        Ok(if self.ending.is_some() {
            Pace::Waiting
        } else {
            Pace::Idle
        })
    }

    /// Ends the session with `cause` once nothing more can come of either link.
    fn drain(&mut self, cause: Error) -> Result<Pace> {
        let has_records = self.inlet.iter().any(|it| !it.records.is_empty());
        let is_sending = self.outlet.iter().any(Outlet::has_envelopes_in_flight);
        let is_spent = self.is_deaf && self.server.is_idle() && !has_records && !is_sending;
        // An outage may hold up a departed peer's last messages and acknowledgements. Only the
        // links know when those can no longer arrive, and they fail their requests then.
        let is_receiving = !self.is_deaf && self.inlet.iter().any(Inlet::is_receiving);
        let may_arrive = cause.fault() == Fault::Remote && (is_receiving || is_sending);
        if is_spent || self.grace.has_expired_while(!may_arrive, Instant::now()) {
            return Err(cause);
        }
        Ok(Pace::Dozing)
    }

    fn set_up(&mut self) -> Result<Pace> {
        if let Some((connecting, greeting)) = self.connecting.take_if(|(it, _)| it.is_finished()) {
            let outlet = self.outlet.insert(Outlet::new(connecting.finish()?)?);
            outlet.say(Record::Greeting(Box::new(greeting)));
            return Ok(Pace::Moved);
        }
        // The dial has a time limit of its own.
        let Some(outlet) = &mut self.outlet else {
            return Ok(Pace::Dozing);
        };
        outlet.berth.link.check()?;
        outlet.pump(false)?;
        if outlet.berth.link.has_timed_out(&mut self.call_back) {
            return Err(Error::remote(
                "it did not call back within BRAID_PEER_TIMEOUT; see its log",
            ));
        }
        Ok(Pace::Dozing)
    }

    fn take_in(&mut self, ledger: &Mutex<Ledger>) -> Result<bool> {
        let Some(inlet) = &mut self.inlet else {
            return Ok(false);
        };
        let mut has_moved = false;
        // The answer may have come already, and wait behind its payload.
        let awaits_answer = self.issuer.awaits_answer() && self.server.is_idle();
        // The last envelope of a peer that has exited may have come without its announcement.
        let is_draining = self.ending.is_some() && self.server.is_idle();
        if !self.is_deaf {
            match inlet.open_envelope(awaits_answer || is_draining) {
                Ok(is_opened) => has_moved = is_opened,
                Err(cause) => {
                    self.is_deaf = true;
                    self.ending.get_or_insert(cause);
                }
            }
        }
        let unsent = self.outlet.as_ref().map_or(0, Outlet::backlog);
        if inlet.records.len() > MAX_RECORDS || unsent > 2 * MAX_RECORDS {
            return Err(Error::violation("more commands than it may have open"));
        }
        has_moved |= self.server.begin(inlet, &mut self.issuer)?;
        // What landed before an error still counts.
        let pumped = inlet.post().and_then(|posted| Ok(posted | inlet.reap()?));
        let has_finished =
            (self.server).finish(inlet, self.outlet.as_mut(), &mut self.issuer, ledger)?;
        has_moved |= has_finished | pumped?;
        // Commands that waited for those get their grants in this round.
        if has_finished {
            self.server.begin(inlet, &mut self.issuer)?;
            inlet.post()?;
        }
        Ok(has_moved)
    }

    fn give_out(&mut self, ledger: &Mutex<Ledger>) -> bool {
        let (Some(outlet), Some(inlet)) = (&mut self.outlet, &mut self.inlet) else {
            return false;
        };
        let had_orders = self.issuer.issue(ledger, outlet, inlet);
        let sent = outlet.commands_sent();
        let pumped = outlet.pump(self.issuer.awaits_answer());
        if outlet.commands_sent() > sent {
            ledger.lock().sent = outlet.commands_sent();
        }
        match pumped {
            Ok(has_moved) => has_moved | had_orders,
            // The peer's last answers may still be on the other link.
            Err(cause) => {
                self.ending.get_or_insert(cause);
                self.outlet = None;
                true
            }
        }
    }
}
