//! Moves filled chunks to the peer, and lets executors at those that have come from it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use super::batch::{Batch, chunks_in};
use super::buffers::{Buffers, DEPTH};
use super::counters::{Counter, Counts};
use super::peer::Peer;
use crate::api::progress_cell::Work;
use crate::api::{Error, ErrorKind, Result};
use crate::rma::{Activity, Watermark};

pub struct Proxy {
    buffers: Arc<Buffers>,
    peer: Peer,
    outbound: Plan,
    inbound: Plan,
    /// The outbound chunks that have been started and not delivered.
    in_flight: VecDeque<Watermark>,
    credited: u64,
    failure: Option<Error>,
}

/// The messages of one direction, and how far the proxy is with them.
#[derive(Default)]
struct Plan {
    sizes: VecDeque<usize>,
    /// Into the first.
    offset: usize,
    messages_handled: u64,
    handled: u64,
    planned: u64,
}

impl Proxy {
    pub fn new(buffers: Arc<Buffers>, peer: Peer) -> Self {
        Self {
            buffers,
            peer,
            outbound: Plan::default(),
            inbound: Plan::default(),
            in_flight: VecDeque::new(),
            credited: 0,
            failure: None,
        }
    }

    /// Takes on a batch with these sizes. A executor must then execute the batch, or sign it off.
    pub fn plan<'a>(&mut self, sends: &'a [usize], receives: &'a [usize]) -> Result<Batch<'a>> {
        self.check()?;
        let (before, chunk_bytes) = (self.planned(), self.buffers.chunk_bytes);
        self.outbound.extend(sends, chunk_bytes);
        self.inbound.extend(receives, chunk_bytes);
        Ok(Batch {
            sends,
            receives,
            chunk_bytes,
            before,
            after: self.planned(),
        })
    }

    pub fn failure(&self) -> Option<Error> {
        self.failure.clone()
    }

    /// Also heeds what the peer has reported while we were idle.
    pub fn check(&mut self) -> Result<()> {
        if let Err(reported) = self.peer.check() {
            self.end(reported);
        }
        self.failure().map_or(Ok(()), Err)
    }

    pub fn fail(&mut self, error: Error) {
        if self.check().is_ok() {
            match self.buffers.context().is_some() && !self.in_flight.is_empty() {
                // A stream that is let through refills buffers that are still being sent.
                true => self.peer.abort_connection(&error),
                // A peer that cannot be told finds the connection ended.
                false => _ = self.peer.report(&error),
            }
            self.end(error);
        }
    }

    /// Returns what the executors have been given.
    pub fn close(&mut self) -> Counts {
        if !self.buffers.counters.have_reached(self.planned()) {
            let message = "the channel was destroyed before its transfers were complete";
            self.fail(Error::new(ErrorKind::InvalidUsage, message));
        }
        self.planned()
    }

    fn end(&mut self, error: Error) {
        // First, so that whoever is let through finds it.
        self.failure.get_or_insert(error);
        self.buffers.counters.release_all();
    }

    fn planned(&self) -> Counts {
        Counts {
            outbound: self.outbound.planned,
            inbound: self.inbound.planned,
        }
    }

    /// Returns whether anything moved.
    fn advance(&mut self) -> Result<bool> {
        // First: a peer's last chunks come before its end.
        let connection = self.peer.connection.check();
        self.check()?;
        let has_moved = self.reap()? | self.deliver()? | self.admit()? | self.credit();
        // What is under way finds its own end.
        let is_send_stuck = self.outbound.is_open() && self.in_flight.is_empty();
        match connection {
            Err(error) if is_send_stuck || self.inbound.is_open() => Err(error),
            _ => Ok(has_moved),
        }
    }

    fn reap(&mut self) -> Result<bool> {
        let (session, before) = (&self.peer.connection.session, self.in_flight.len());
        while let Some(outcome) = self.in_flight.front().and_then(|it| session.outcome(*it)) {
            outcome?;
            self.in_flight.pop_front();
            let delivered = self.outbound.handled - self.in_flight.len() as u64;
            self.buffers.counters.set(Counter::Delivered, delivered);
        }
        Ok(self.in_flight.len() < before)
    }

    fn deliver(&mut self) -> Result<bool> {
        let (buffers, before) = (&*self.buffers, self.outbound.handled);
        let room = self.peer.credits().saturating_add(DEPTH);
        while let chunk = self.outbound.handled
            && chunk < buffers.counters.get(Counter::Filled).min(room)
            && let Some((len, size)) = self.outbound.next(buffers.chunk_bytes)
        {
            (self.in_flight).push_back(self.peer.deliver(buffers, chunk, len, size)?);
        }
        Ok(self.outbound.handled > before)
    }

    fn admit(&mut self) -> Result<bool> {
        let before = self.inbound.handled;
        while let (chunk, message) = (self.inbound.handled, self.inbound.messages_handled)
            && chunk < self.peer.arrived()
            && let Some((_, size)) = self.inbound.next(self.buffers.chunk_bytes)
        {
            let sent = self.peer.size_with(chunk);
            if sent != size as u64 {
                let message = format!(
                    "message {message} was sent with {sent} bytes and is received with {size}; \
                     give a send and its receive the same size"
                );
                return Err(Error::new(ErrorKind::InvalidUsage, message));
            }
            self.buffers.counters.set(Counter::Admitted, chunk + 1);
        }
        Ok(self.inbound.handled > before)
    }

    fn credit(&mut self) -> bool {
        let chunks = self.buffers.counters.get(Counter::Drained) - self.credited;
        if chunks > 0 {
            // A peer that has left needs none.
            let _ = self.peer.credit(chunks);
            self.credited += chunks;
        }
        chunks > 0
    }

    fn is_busy(&self) -> bool {
        let is_sending = self.outbound.is_open() || !self.in_flight.is_empty();
        is_sending || self.credited < self.inbound.planned
    }
}

impl Work for Proxy {
    fn poll(&mut self, _: &Waker) -> Activity {
        if self.failure.is_some() {
            return Activity::Idle;
        }
        match self.advance() {
            Ok(true) => {}
            // A stream cannot wake us.
            Ok(false) if self.is_busy() => return Activity::Polling,
            Ok(false) => return Activity::Idle,
            Err(error) if error.kind() == ErrorKind::StaleDescriptor => {
                let message = "the peer has destroyed its end of the channel";
                self.fail(Error::new(ErrorKind::Remote, message));
            }
            Err(error) => self.fail(error),
        }
        Activity::Progressed
    }
}

impl Plan {
    fn extend(&mut self, sizes: &[usize], chunk_bytes: usize) {
        self.sizes.extend(sizes);
        self.planned += (sizes.iter().map(|&size| chunks_in(size, chunk_bytes))).sum::<u64>();
    }

    fn is_open(&self) -> bool {
        !self.sizes.is_empty()
    }

    /// The next chunk's length, and its message's.
    fn next(&mut self, chunk_bytes: usize) -> Option<(usize, usize)> {
        let size = *self.sizes.front()?;
        let len = chunk_bytes.min(size - self.offset);
        self.offset += len;
        self.handled += 1;
        if self.offset == size {
            self.sizes.pop_front();
            self.offset = 0;
            self.messages_handled += 1;
        }
        Some((len, size))
    }
}
