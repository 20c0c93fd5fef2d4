//! Turns a queue's entries into operations, and tells the kernels how far those have come.

use std::collections::VecDeque;
use std::task::Waker;

use super::ring::{self, Entry, Ring};
use crate::api::progress_cell::Work;
use crate::api::{Connection, Error, Memory, RemoteMemory, Result, Semaphore};
use crate::rma::{Activity, Watermark, WorkRequest};

/// Operations that may be unfinished before kernels are left to wait for room.
const MAX_UNFINISHED: u64 = 1 << 13;
const ENTRIES_PER_POLL: usize = 256;

pub struct Tables {
    pub local: Vec<Memory>,
    pub remote: Vec<RemoteMemory>,
    pub semaphores: Vec<Semaphore>,
}

pub struct Proxy {
    ring: Ring,
    tables: Tables,
    connection: Connection,
    /// What the connection had finished before the queue was made.
    earlier: Watermark,
    /// Each with the number of entries that are done once it is.
    in_flight: VecDeque<(Watermark, u64)>,
    /// A faulty entry. It ends the queue once those before it are done.
    refusal: Option<Error>,
    fault: Option<Error>,
}

impl Proxy {
    pub fn new(connection: &Connection, tables: Tables, ring: Ring) -> Result<Self> {
        let earlier = connection.session.finished();
        let check = connection.check();
        check.map_err(|error| error.context("flush the connection before making a queue"))?;
        Ok(Self {
            ring,
            tables,
            connection: connection.clone(),
            earlier,
            in_flight: VecDeque::new(),
            refusal: None,
            fault: None,
        })
    }

    pub fn started(&self) -> u64 {
        self.ring.reserved()
    }

    pub fn check(&self) -> Result<()> {
        let fault = self.fault.as_ref().or(self.refusal.as_ref());
        fault.cloned().map_or(Ok(()), Err)
    }

    /// `None` while some of the first `count` entries are under way.
    pub fn outcome(&self, count: u64) -> Option<Result<()>> {
        let is_done = self.ring.done() >= count;
        self.fault.clone().map(Err).or(is_done.then_some(Ok(())))
    }

    /// Returns whether anything moved.
    fn advance(&mut self) -> Result<bool> {
        // Denials are recorded on this thread. So each signal that we start comes before the clear_error
        // of any write that failed ahead of it, and the owner leaves it out.
        if let Some(nak) = self.connection.session.nak_since(self.earlier) {
            return Err(nak.into());
        }
        let has_moved = self.reap()? | self.start()?;
        match &self.refusal {
            Some(error) if self.in_flight.is_empty() => Err(error.clone()),
            _ => Ok(has_moved),
        }
    }

    fn reap(&mut self) -> Result<bool> {
        let before = self.in_flight.len();
        while let Some(&(watermark, count)) = self.in_flight.front()
            && let Some(outcome) = self.connection.session.outcome(watermark)
        {
            outcome?;
            self.ring.set_done(count);
            self.in_flight.pop_front();
        }
        Ok(self.in_flight.len() < before)
    }

    fn start(&mut self) -> Result<bool> {
        let (session, first) = (&self.connection.session, self.ring.taken());
        if session.unfinished() >= MAX_UNFINISHED && session.failure().is_none() {
            return Ok(false);
        }
        let mut requests = Vec::new();
        while self.refusal.is_none()
            && requests.len() < ENTRIES_PER_POLL
            && let Some(entry) = self.ring.take()
        {
            match self.request(&entry) {
                Ok(request) => requests.push(request),
                Err(error) => {
                    let number = self.ring.taken() - 1;
                    self.refusal = Some(error.context(format_args!("the queue's entry {number}")));
                }
            }
        }
        if !requests.is_empty() {
            let count = first + requests.len() as u64;
            self.in_flight.push_back((session.submit(requests)?, count));
        }
        Ok(self.ring.taken() > first)
    }

    fn request(&self, entry: &Entry) -> Result<WorkRequest> {
        let (connection, tables) = (&self.connection, &self.tables);
        let remote = || pick(&tables.remote, entry.dst, "remote memory");
        let dst_offset = entry.dst_offset as usize;
        match entry.verb {
            ring::WRITE => {
                let src = pick(&tables.local, entry.src, "local memory")?;
                let (src_offset, size) = (entry.src_offset as usize, entry.amount as usize);
                connection.write_request(remote()?, dst_offset, src, src_offset, size)
            }
            ring::ADD => connection.add_request(remote()?, dst_offset, entry.amount),
            ring::SIGNAL => pick(&tables.semaphores, entry.dst, "semaphore")?.signal_request(),
            verb => Err(Error::argument(format!(
                "there is no operation {verb}; build the kernel with this release's braid_device.h"
            ))),
        }
    }
}

impl Work for Proxy {
    fn poll(&mut self, _: &Waker) -> Activity {
        if self.fault.is_some() {
            return Activity::Idle;
        }
        match self.advance() {
            // A kernel cannot wake us.
            Ok(false) => return Activity::Polling,
            Ok(true) => {}
            Err(error) => {
                self.fault = Some(error);
                self.ring.set_failed();
            }
        }
        Activity::Progressed
    }
}

fn pick<'a, T>(table: &'a [T], index: u64, what: &str) -> Result<&'a T> {
    table.get(index as usize).ok_or_else(|| {
        Error::argument(format!(
            "there is no {what} {index} among the {} that the queue was made with",
            table.len()
        ))
    })
}
