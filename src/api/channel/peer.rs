//! What the two pumps tell each other, by writes and atomic adds to each other's control.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::buffers::{Buffers, DEPTH};
use crate::api::words::{self, word};
use crate::api::{
    Connection, Error, ErrorKind, Memory, OobTopic, Pending, Permissions, RemoteMemory, Result,
};
use crate::protocol::handshake::printable;
use crate::rma::{Session, Timeout, Waiter, Watermark, WorkRequest};

/// Chunks that the peer has put into our inbound buffers.
const ARRIVED: usize = 0;
/// Chunks that it has taken out of its own.
const CREDITS: usize = 8;
/// Not zero once it has failed, and `REASON` says why.
const HAS_FAILED: usize = 16;
/// For each inbound slot, the size of its chunk's message.
const SIZES: usize = 24;
const REASON: usize = SIZES + 8 * DEPTH as usize;
const REASON_BYTES: usize = 512;
const BYTES: usize = REASON + REASON_BYTES;

pub struct Peer {
    pub connection: Connection,
    control: Memory,
    /// The source of our writes to the peer's control, laid out alike.
    control_source: Memory,
    remote_control: RemoteMemory,
    remote_slots: RemoteMemory,
    /// A stream waits with no operation under way, and with no timeout.
    _waiter: Waiter<Arc<Session>>,
}

impl Peer {
    pub fn connect(
        connection: Connection,
        buffers: &Buffers,
        timeout: &mut Timeout,
    ) -> Result<Self> {
        let permissions = Permissions::WRITE | Permissions::ATOMIC;
        let control = words::allocate(&connection, BYTES, permissions)?;
        let (session, topic) = (&connection.session, OobTopic::Tagged(0).into());
        for memory in [&control, &buffers.inbound.memory] {
            session.send_oob(topic, &memory.descriptor().to_bytes())?;
        }
        let [first, second] = [(); 2].map(|()| session.recv_oob(topic));
        let descriptors = async {
            let parse = |note: Vec<u8>| RemoteMemory::from_bytes(&note);
            Ok((parse(first.read().await?)?, parse(second.read().await?)?))
        };
        let what = "the channel's other end".into();
        let (remote_control, remote_slots) =
            Pending::new(what, descriptors).wait_within(timeout)?;
        let (ours, its) = (buffers.chunk_bytes, remote_slots.size() / DEPTH as usize);
        if its != ours {
            let message = format!(
                "this end has chunks of {ours} bytes and the peer of {its}; give both the same"
            );
            return Err(Error::new(ErrorKind::InvalidUsage, message));
        }
        Ok(Self {
            control_source: words::allocate(&connection, BYTES, Permissions::NONE)?,
            _waiter: Waiter::new(connection.session.clone()),
            connection,
            control,
            remote_control,
            remote_slots,
        })
    }

    pub fn arrived(&self) -> u64 {
        word(&self.control, ARRIVED).load(Acquire)
    }

    pub fn credits(&self) -> u64 {
        word(&self.control, CREDITS).load(Acquire)
    }

    /// Of the message that a chunk which has arrived is part of.
    pub fn size_with(&self, chunk: u64) -> u64 {
        word(&self.control, size_offset(chunk)).load(Relaxed)
    }

    /// Sends the `len` bytes of a chunk that is filled, and that the peer has room for.
    pub fn deliver(
        &self,
        buffers: &Buffers,
        chunk: u64,
        len: usize,
        size: usize,
    ) -> Result<Watermark> {
        let (connection, offset) = (&self.connection, buffers.offset_of(chunk));
        word(&self.control_source, size_offset(chunk)).store(size as u64, Relaxed);
        let slots = &buffers.outbound.memory;
        Ok(connection.session.submit([
            connection.write_request(&self.remote_slots, offset, slots, offset, len)?,
            self.post(size_offset(chunk), 8)?,
            connection.add_request(&self.remote_control, ARRIVED, 1)?,
        ])?)
    }

    pub fn credit(&self, chunks: u64) -> Result<Watermark> {
        let request = (self.connection).add_request(&self.remote_control, CREDITS, chunks)?;
        Ok(self.connection.session.submit([request])?)
    }

    pub fn report(&self, failure: &Error) -> Result<Watermark> {
        let (reason, session) = (failure.to_string(), &self.connection.session);
        let len = reason.len().min(REASON_BYTES);
        self.control_source
            .store(REASON, &reason.as_bytes()[..len])?;
        // After a nak the peer would leave out the add.
        session.clear_error(session.watermark());
        let flag = (self.connection).add_request(&self.remote_control, HAS_FAILED, 1)?;
        Ok(session.submit([self.post(REASON, len)?, flag])?)
    }

    /// Tells the peer too, but delivers nothing more before that.
    pub fn abort_connection(&self, failure: &Error) {
        let cause = crate::error::Error::remote(format!("the channel has ended: {failure}"));
        self.connection.session.fail(cause);
    }

    /// What the peer has reported.
    pub fn check(&self) -> Result<()> {
        if word(&self.control, HAS_FAILED).load(Acquire) == 0 {
            return Ok(());
        }
        let mut reason = [0; REASON_BYTES];
        self.control.load(REASON, &mut reason)?;
        let reason = String::from_utf8_lossy(&reason);
        let reason = printable(reason.trim_end_matches('\0'), REASON_BYTES);
        let message = format!("the channel's other end reports: {reason}");
        Err(Error::new(ErrorKind::Remote, message))
    }

    fn post(&self, offset: usize, len: usize) -> Result<WorkRequest> {
        (self.connection).write_request(
            &self.remote_control,
            offset,
            &self.control_source,
            offset,
            len,
        )
    }
}

fn size_offset(chunk: u64) -> usize {
    SIZES + 8 * (chunk % DEPTH) as usize
}
