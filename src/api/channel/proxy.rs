//! Moves filled chunks to the peer, and hands the chunks that have arrived to the executors.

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
    outbound: Direction,
    inbound: Direction,
    /// The outbound chunks that have been started and not delivered.
    in_flight: VecDeque<Watermark>,
    credited: u64,
    failure: Option<Error>,
    /// The executors stay blocked until the connection has closed, because a stream that is released
    /// would refill buffers that are still being sent.
    awaits_close: bool,
}

/// The messages of one direction, and how many of their chunks the proxy has handled.
#[derive(Default)]
struct Direction {
    sizes: VecDeque<usize>,
    /// How many bytes of the first message have been handled.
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
            outbound: Direction::default(),
            inbound: Direction::default(),
            in_flight: VecDeque::new(),
            credited: 0,
            failure: None,
            awaits_close: false,
        }
    }

    /// Accepts a batch with these sizes. An executor must then execute or skip the batch.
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

    /// Returns the channel's failure, including one that the peer reported while the proxy was
    /// idle.
    pub fn check(&mut self) -> Result<()> {
        if let Err(reported) = self.peer.check() {
            self.end(reported);
        }
        self.failure().map_or(Ok(()), Err)
    }

    /// Ends the channel if a transfer is not complete, and returns how many chunks were planned.
    pub fn close(&mut self) -> Counts {
        if !self.buffers.counters.have_reached(self.planned()) {
            let message = "the channel was destroyed before its transfers were complete";
            self.fail(Error::usage(message));
        }
        self.planned()
    }

    fn end(&mut self, error: Error) {
        // The failure is stored first, so that an executor which is released finds it.
        self.failure.get_or_insert(error);
        if !self.awaits_close {
            self.buffers.counters.release_all();
        }
    }

    fn planned(&self) -> Counts {
        Counts {
            outbound: self.outbound.planned,
            inbound: self.inbound.planned,
        }
    }

    /// Returns whether there was progress.
    fn advance(&mut self) -> Result<bool> {
        // The connection is checked first, so that chunks which arrived before its end still count.
        let connection = self.peer.connection.check();
        self.check()?;
        let has_progressed = self.reap()? | self.deliver()? | self.admit()? | self.credit();
        // Chunks that are in flight get their own error in `reap`.
        let is_send_stuck = self.outbound.has_chunks_left() && self.in_flight.is_empty();
        match connection {
            Err(error) if is_send_stuck || self.inbound.has_chunks_left() => Err(error),
            _ => Ok(has_progressed),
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
            let sent = self.peer.message_size(chunk);
            if sent != size as u64 {
                return Err(Error::usage(format!(
                    "message {message} was sent with {sent} bytes and is received with {size}; \
                     give a send and its receive the same size"
                )));
            }
            self.buffers.counters.set(Counter::Admitted, chunk + 1);
        }
        Ok(self.inbound.handled > before)
    }

    fn credit(&mut self) -> bool {
        let chunks = self.buffers.counters.get(Counter::Drained) - self.credited;
        if chunks > 0 {
            // A peer that has left needs no credit.
            let _ = self.peer.credit(chunks);
            self.credited += chunks;
        }
        chunks > 0
    }

    fn is_busy(&self) -> bool {
        let is_sending = self.outbound.has_chunks_left() || !self.in_flight.is_empty();
        is_sending || self.credited < self.inbound.planned
    }
}

impl Work for Proxy {
    const DOING: &'static str = "serving a channel";

    fn poll(&mut self, _: &Waker) -> Activity {
        if self.awaits_close {
            if self.peer.connection.session.failure().is_none() {
                return Activity::Polling;
            }
            self.awaits_close = false;
            self.buffers.counters.release_all();
        }
        if self.failure.is_some() {
            return Activity::Idle;
        }
        match self.advance() {
            Ok(true) => {}
            // A stream cannot wake the progress thread.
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

    fn fail(&mut self, error: Error) {
        if self.check().is_err() {
            return;
        }
        self.awaits_close = self.buffers.context().is_some() && !self.in_flight.is_empty();
        if self.awaits_close {
            let cause = crate::error::Error::remote(format!("the channel has ended: {error}"));
            self.peer.connection.session.abort(cause);
        } else {
            // If the report cannot be sent, the peer finds that the connection has ended.
            let _ = self.peer.report(&error);
        }
        self.end(error);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if self.awaits_close {
            self.peer.connection.session.await_end();
            self.buffers.counters.release_all();
        }
    }
}

impl Direction {
    fn extend(&mut self, sizes: &[usize], chunk_bytes: usize) {
        self.sizes.extend(sizes);
        self.planned += (sizes.iter().map(|&size| chunks_in(size, chunk_bytes))).sum::<u64>();
    }

    fn has_chunks_left(&self) -> bool {
        !self.sizes.is_empty()
    }

    /// Takes the next chunk, and returns its length and the size of its message.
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
