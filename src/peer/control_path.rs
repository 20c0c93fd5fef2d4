//! Control paths: small connections between two processes, any one of which can carry their
//! control messages.

use std::io;
use std::time::{Duration, Instant};

use crate::error::Error;
use crate::protocol::control_channel::{ControlChannel, Cursor, MAX_PACKET_BYTES};
use crate::protocol::liveness::Carrier;
use crate::protocol::route::Route;
use crate::runtime::Watch;
use crate::sys::socket::{Received, Socket};
use crate::transport::verbs::{ControlQp, PACKET_BYTES};

pub type ControlPathId = u64;

pub struct ControlPath {
    pub id: ControlPathId,
    /// The route that the path proves. A stream that was opened to find the peer has none.
    pub route: Option<Route>,
    pub attached: Instant,
    /// The peer has written to the path. That is true of a stream from the start.
    pub has_received: bool,
    /// The peer has also acknowledged a packet since, so the path works in both directions.
    pub is_proven: bool,
    /// A packet must be sent even with no message, for the peer's kernel or adapter to acknowledge.
    pub ping_is_due: bool,
    /// The packet that the adapter has yet to acknowledge is a ping.
    ping_is_out: bool,
    cursor: Cursor,
    connection: Connection,
}

pub enum Connection {
    Stream(ControlStream),
    Rdma(Box<ControlQp>),
}

pub struct ControlStream {
    // The watch comes first, so that it is dropped before the socket is closed.
    _watch: Watch,
    socket: Socket,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
    /// A write's error waits until all that came before it has been read.
    failure: Option<io::Error>,
}

/// Why a control path has ended.
pub enum Loss {
    /// The peer has sent a FIN, which it does only when it exits or ends the session.
    HangUp,
    Broken,
    Violation(Error),
}

impl ControlStream {
    pub fn new(socket: Socket, _watch: Watch) -> Self {
        socket.reset_on_close(false);
        let _ = socket.keep_alive();
        Self {
            _watch,
            socket,
            inbox: Vec::new(),
            outbox: Vec::new(),
            failure: None,
        }
    }

    fn read(&mut self, channel: &mut ControlChannel) -> Result<bool, Loss> {
        let (mut buffer, mut has_received) = ([0; 16 << 10], false);
        let cause = loop {
            match self.socket.receive(&mut buffer) {
                Ok(Received::Bytes(count)) => self.inbox.extend_from_slice(&buffer[..count]),
                Ok(Received::Nothing) if self.failure.is_none() => return Ok(has_received),
                Ok(_) => break self.failure.take(),
                Err(cause) => break Some(cause),
            }
            has_received = true;
            let mut taken = 0;
            while let Some(len) = channel
                .absorb(&self.inbox[taken..])
                .map_err(Loss::Violation)?
            {
                taken += len;
            }
            self.inbox = self.inbox.split_off(taken);
        };
        Err(match cause.map(|cause| cause.raw_os_error()) {
            None | Some(Some(libc::EPIPE)) => Loss::HangUp,
            Some(_) => Loss::Broken,
        })
    }

    /// Returns whether the outbox is empty.
    fn flush(&mut self) -> bool {
        if !self.outbox.is_empty() && self.failure.is_none() {
            match self.socket.send(&self.outbox) {
                Ok(count) => self.outbox = self.outbox.split_off(count),
                Err(cause) => self.failure = Some(cause),
            }
        }
        self.outbox.is_empty()
    }
}

impl ControlPath {
    pub fn new(id: ControlPathId, route: Option<Route>, connection: Connection) -> Self {
        let is_stream = matches!(connection, Connection::Stream(_));
        Self {
            id,
            route,
            attached: Instant::now(),
            has_received: is_stream,
            is_proven: is_stream,
            ping_is_due: false,
            ping_is_out: false,
            cursor: Cursor::default(),
            connection,
        }
    }

    pub fn is_stream(&self) -> bool {
        self.carrier() == Carrier::Stream
    }

    pub fn carrier(&self) -> Carrier {
        match self.connection {
            Connection::Stream(_) => Carrier::Stream,
            Connection::Rdma(_) => Carrier::QueuePair,
        }
    }

    /// Returns whether anything came.
    pub fn read(&mut self, channel: &mut ControlChannel) -> Result<bool, Loss> {
        match &mut self.connection {
            Connection::Stream(stream) => stream.read(channel),
            Connection::Rdma(control_qp) => {
                let Some(packet) = control_qp.collect().map_err(Loss::Violation)? else {
                    return Ok(false);
                };
                // The first packet is a probe, and a ping in reply proves the reverse direction.
                self.ping_is_due |= !std::mem::replace(&mut self.has_received, true);
                channel.absorb(&packet).map_err(Loss::Violation)?;
                Ok(true)
            }
        }
    }

    /// Sends what is due. A queue pair takes messages only if it is `needed`. Returns whether a
    /// queue pair has sent.
    pub fn write(&mut self, channel: &ControlChannel, needed: bool) -> Result<bool, Loss> {
        match &mut self.connection {
            Connection::Stream(stream) => {
                while stream.flush()
                    && (std::mem::take(&mut self.ping_is_due) | channel.is_ahead_of(self.cursor))
                {
                    stream.outbox = channel.packet(&mut self.cursor, MAX_PACKET_BYTES);
                }
                Ok(false)
            }
            Connection::Rdma(control_qp) => {
                let has_news = needed && self.has_received && channel.is_ahead_of(self.cursor);
                if !control_qp.is_free().map_err(|_| Loss::Broken)?
                    || !(self.ping_is_due || has_news)
                {
                    return Ok(false);
                }
                let mut cursor = self.cursor.rewound();
                let packet = channel.packet(&mut cursor, PACKET_BYTES);
                let is_news = std::mem::replace(&mut self.cursor, cursor) != cursor;
                self.ping_is_out = std::mem::take(&mut self.ping_is_due);
                if !(self.ping_is_out || is_news) {
                    return Ok(false);
                }
                control_qp.send(&packet).map_err(|_| Loss::Broken)?;
                Ok(true)
            }
        }
    }

    /// Whether the peer's kernel has acknowledged all that was sent, or its adapter the last ping.
    pub fn is_answered(&mut self) -> bool {
        match &mut self.connection {
            Connection::Stream(stream) => stream.socket.delivery().is_ok_and(|delivery| {
                delivery.is_open && (delivery.is_complete || delivery.is_blocked)
            }),
            // Under a flood of messages the queue pair is never free for long.
            Connection::Rdma(control_qp) => {
                !self.ping_is_due
                    && (control_qp.is_free()).is_ok_and(|free| free || !self.ping_is_out)
            }
        }
    }

    /// Whether the peer's kernel has acknowledged every message on this stream.
    pub fn has_delivered(&self, channel: &ControlChannel) -> bool {
        matches!(&self.connection, Connection::Stream(stream) if stream.outbox.is_empty()
            && !channel.is_ahead_of(self.cursor)
            && stream.socket.delivery().is_ok_and(|it| it.is_open && it.is_complete))
    }

    pub fn round_trip_bound(&self) -> Option<Duration> {
        match &self.connection {
            Connection::Stream(stream) => Some(stream.socket.round_trip_bound()),
            Connection::Rdma(_) => None,
        }
    }

    pub fn shortest_round_trip(&self) -> Option<Duration> {
        match &self.connection {
            Connection::Stream(stream) => stream.socket.shortest_round_trip(),
            Connection::Rdma(_) => None,
        }
    }

    /// Ends the path in a way that the peer will not take for our exit.
    pub fn discard(self) {
        if let Connection::Stream(stream) = &self.connection {
            stream.socket.reset_on_close(true);
        }
    }
}
