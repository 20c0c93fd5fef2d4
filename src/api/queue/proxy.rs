//! Turns a queue's entries into operations, and tells the kernels how far those have come.

use std::collections::VecDeque;
use std::task::Waker;

use super::ring::{self, Entry, Ring};
use crate::api::progress_cell::Work;
use crate::api::{Connection, Error, Memory, QueueTables, RemoteMemory, Result, Semaphore};
use crate::rma::{Activity, Watermark, WorkRequest};

/// With this many operations unfinished, the proxy takes no entries, and kernels wait for room.
const MAX_UNFINISHED: u64 = 1 << 13;
const ENTRIES_PER_POLL: usize = 256;

pub struct Proxy {
    ring: Ring,
    local: Vec<Memory>,
    remote: Vec<RemoteMemory>,
    semaphores: Vec<Semaphore>,
    connection: Connection,
    /// The operations that the connection had finished before the queue was made.
    earlier: Watermark,
    /// The submissions in flight, each with the number of entries that are done once it is.
    in_flight: VecDeque<(Watermark, u64)>,
    /// The error of an invalid entry, which ends the queue once the entries before it are done.
    entry_error: Option<Error>,
    failure: Option<Error>,
}

impl Proxy {
    pub fn new(connection: &Connection, tables: QueueTables, ring: Ring) -> Result<Self> {
        let earlier = connection.session.finished();
        let checked = connection.check();
        checked.map_err(|error| error.context("flush the connection before making a queue"))?;
        Ok(Self {
            ring,
            local: tables.local.to_vec(),
            remote: tables.remote.to_vec(),
            semaphores: tables.semaphores.to_vec(),
            connection: connection.clone(),
            earlier,
            in_flight: VecDeque::new(),
            entry_error: None,
            failure: None,
        })
    }

    pub fn started(&self) -> u64 {
        self.ring.reserved()
    }

    pub fn check(&self) -> Result<()> {
        let error = self.failure.as_ref().or(self.entry_error.as_ref());
        error.cloned().map_or(Ok(()), Err)
    }

    /// Returns `None` while some of the first `count` entries are in flight.
    pub fn outcome(&self, count: u64) -> Option<Result<()>> {
        let is_done = self.ring.done() >= count;
        self.failure.clone().map(Err).or(is_done.then_some(Ok(())))
    }

    /// Returns whether there was progress.
    fn advance(&mut self) -> Result<bool> {
        // NAKs are recorded on this same thread. So each signal that the proxy starts is submitted
        // before the error of an earlier write can be cleared, and the target skips that signal.
        if let Some(nak) = self.connection.session.nak_since(self.earlier) {
            return Err(nak.into());
        }
        let has_progressed = self.reap()? | self.start()?;
        match &self.entry_error {
            Some(error) if self.in_flight.is_empty() => Err(error.clone()),
            _ => Ok(has_progressed),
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
        while self.entry_error.is_none()
            && requests.len() < ENTRIES_PER_POLL
            && let Some(entry) = self.ring.take()
        {
            match self.request(&entry) {
                Ok(request) => requests.push(request),
                Err(error) => {
                    let number = self.ring.taken() - 1;
                    self.entry_error =
                        Some(error.context(format_args!("the queue's entry {number}")));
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
        let connection = &self.connection;
        let remote = || lookup(&self.remote, entry.dst, "remote memory");
        let dst_offset = entry.dst_offset as usize;
        match entry.verb {
            ring::WRITE => {
                let src = lookup(&self.local, entry.src, "local memory")?;
                let (src_offset, size) = (entry.src_offset as usize, entry.amount as usize);
                connection.write_request(remote()?, dst_offset, src, src_offset, size)
            }
            ring::ADD => connection.add_request(remote()?, dst_offset, entry.amount),
            ring::SIGNAL => lookup(&self.semaphores, entry.dst, "semaphore")?.signal_request(),
            verb => Err(Error::argument(format!(
                "there is no operation {verb}; build the kernel with this release's braid_device.h"
            ))),
        }
    }
}

impl Work for Proxy {
    const DOING: &'static str = "serving a device queue";

    fn poll(&mut self, _: &Waker) -> Activity {
        if self.failure.is_some() {
            return Activity::Idle;
        }
        match self.advance() {
            // A kernel cannot wake the progress thread.
            Ok(false) => return Activity::Polling,
            Ok(true) => {}
            Err(error) => self.fail(error),
        }
        Activity::Progressed
    }

    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.ring.set_failed();
    }
}

fn lookup<'a, T>(table: &'a [T], index: u64, what: &str) -> Result<&'a T> {
    table.get(index as usize).ok_or_else(|| {
        Error::argument(format!(
            "there is no {what} {index} among the {} that the queue was made with",
            table.len()
        ))
    })
}
