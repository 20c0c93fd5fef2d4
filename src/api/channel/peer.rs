//! What the two proxies tell each other, by writes and atomic adds to each other's control block.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::buffers::{Buffers, DEPTH};
use crate::api::memory::AtomicWords;
use crate::api::{
    Connection, Error, ErrorKind, Memory, OobTopic, Pending, Permissions, RemoteMemory, Result,
};
use crate::protocol::handshake::printable;
use crate::rma::{Session, Timeout, Waiter, Watermark, WorkRequest};

/// Counts the chunks that the peer has put into our inbound buffers.
const ARRIVED: usize = 0;
/// Counts the chunks that the peer has taken out of its own inbound buffers.
const CREDITS: usize = 8;
/// This word is not zero once the peer has failed, and `REASON` then says why.
const HAS_FAILED: usize = 16;
/// Holds, for each inbound slot, the size of the message that its chunk belongs to.
const SIZES: usize = 24;
const REASON: usize = SIZES + 8 * DEPTH as usize;
const REASON_BYTES: usize = 512;
const BYTES: usize = REASON + REASON_BYTES;

pub struct Peer {
    pub connection: Connection,
    control: Memory,
    /// The source of our writes to the peer's control block, with the same layout.
    control_source: Memory,
    remote_control: RemoteMemory,
    remote_slots: RemoteMemory,
    /// A stream waits with no operation in flight and no timeout, so a vanished peer must be
    /// noticed.
    _waiter: Waiter<Arc<Session>>,
}

impl Peer {
    pub fn connect(
        connection: Connection,
        buffers: &Buffers,
        timeout: &mut Timeout,
    ) -> Result<Self> {
        let permissions = Permissions::WRITE | Permissions::ATOMIC;
        let control = connection.allocate(BYTES, permissions)?;
        let (session, topic) = (&connection.session, OobTopic::Tagged(0).into());
        for memory in [&control, &buffers.inbound.memory] {
            session.send_oob(topic, &memory.descriptor().to_bytes())?;
        }
        let [first, second] = [(); 2].map(|()| session.recv_oob(topic));
        let descriptors = async {
            let parse = |message: Vec<u8>| RemoteMemory::from_bytes(&message);
            Ok((parse(first.read().await?)?, parse(second.read().await?)?))
        };
        let what = "the channel's other end".into();
        let (remote_control, remote_slots) =
            Pending::new(what, descriptors).wait_within(timeout)?;
        let (ours, theirs) = (buffers.chunk_bytes, remote_slots.size() / DEPTH as usize);
        if theirs != ours {
            return Err(Error::usage(format!(
                "this end has chunks of {ours} bytes and the peer of {theirs}; give both the same"
            )));
        }
        Ok(Self {
            control_source: connection.allocate(BYTES, Permissions::NONE)?,
            _waiter: Waiter::new(connection.session.clone()),
            connection,
            control,
            remote_control,
            remote_slots,
        })
    }

    pub fn arrived(&self) -> u64 {
        self.control.atomic(ARRIVED).load(Acquire)
    }

    pub fn credits(&self) -> u64 {
        self.control.atomic(CREDITS).load(Acquire)
    }

    /// Returns the size of the message that an arrived chunk belongs to.
    pub fn message_size(&self, chunk: u64) -> u64 {
        self.control.atomic(size_offset(chunk)).load(Relaxed)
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
        self.control_source
            .atomic(size_offset(chunk))
            .store(size as u64, Relaxed);
        let slots = &buffers.outbound.memory;
        Ok(connection.session.submit([
            connection.write_request(&self.remote_slots, offset, slots, offset, len)?,
            self.write_control(size_offset(chunk), 8)?,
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
        // The peer would skip the add after a NAK that has not been cleared.
        session.clear_error(session.submitted());
        let flag = (self.connection).add_request(&self.remote_control, HAS_FAILED, 1)?;
        Ok(session.submit([self.write_control(REASON, len)?, flag])?)
    }

    /// Returns the failure that the peer has reported.
    pub fn check(&self) -> Result<()> {
        if self.control.atomic(HAS_FAILED).load(Acquire) == 0 {
            return Ok(());
        }
        let mut reason = [0; REASON_BYTES];
        self.control.load(REASON, &mut reason)?;
        let reason = String::from_utf8_lossy(&reason);
        let reason = printable(reason.trim_end_matches('\0'), REASON_BYTES);
        let message = format!("the channel's other end reports: {reason}");
        Err(Error::new(ErrorKind::Remote, message))
    }

    fn write_control(&self, offset: usize, len: usize) -> Result<WorkRequest> {
        let (to, from) = (&self.remote_control, &self.control_source);
        self.connection.write_request(to, offset, from, offset, len)
    }
}

fn size_offset(chunk: u64) -> usize {
    SIZES + 8 * (chunk % DEPTH) as usize
}
