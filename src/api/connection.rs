//! Writes, reads and atomic adds on one peer's memory.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Error, ErrorKind, Memory, Permissions, RemoteMemory, Result, Transport};
use crate::protocol::rma::{AccessKind, Rank, RemoteAddr};
use crate::rma::{Domain, LocalSlice, OpError, Session, Timeout, Watermark, WorkRequest};

/// With this many operations unfinished, the next call waits for room.
const MAX_UNFINISHED: u64 = 1 << 16;

/// A connection to one peer's memory. The peer makes no call for the operations on its memory.
///
/// A call only starts its operation, whose buffers are in use until a [`flush`](Self::flush). Each
/// operation takes effect exactly once, even across failovers. Reads and atomic adds come after all
/// earlier writes, and changes to the same bytes keep their order. Nothing else is ordered: a write
/// cannot serve as a flag for the write before it, and a read may see later operations unless a
/// flush lies between them.
///
/// A fault that this rank can detect is returned by the call. A fault that only the memory's owner
/// can detect is returned by the next flush, and until then the owner skips atomic adds and
/// signals. Neither kind of fault changes any memory, and the connection goes on.
///
/// With 65,536 operations unfinished, a call that starts another waits for room. That wait ends
/// when the peer catches up or is lost, or when another thread calls [`abandon`](Self::abandon).
#[derive(Clone)]
pub struct Connection {
    pub(super) session: Arc<Session>,
    pub(super) domain: Arc<Domain>,
    pub(super) own_rank: Rank,
    pub(super) tag: u32,
    pub(super) last_transport: Arc<Mutex<Transport>>,
}

/// One part of a [scattered read](Connection::read_scattered).
#[derive(Clone, Copy, Debug)]
pub struct Piece<'a> {
    /// The local memory that receives the bytes.
    pub dst: &'a Memory,
    /// Where the bytes go in `dst`.
    pub dst_offset: usize,
    /// Where the bytes start in the remote memory.
    pub src_offset: usize,
    /// The number of bytes.
    pub size: usize,
}

impl Connection {
    /// Returns the peer's rank.
    pub fn remote_rank(&self) -> u32 {
        self.session.id.peer
    }

    /// Returns the tag that the connection was opened with.
    pub fn tag(&self) -> u32 {
        self.tag
    }

    /// Returns the transport that carries the data which this end sends. A failover may change the
    /// transport. During a migration and after the connection's end, the last answer is repeated.
    pub fn transport(&self) -> Transport {
        let (current, mut last) = (self.session.transport(), self.last_transport.lock());
        *last = current.unwrap_or(*last);
        *last
    }

    /// Starts to copy `size` bytes of local memory into the peer's memory.
    pub fn write(
        &self,
        dst: &RemoteMemory,
        dst_offset: usize,
        src: &Memory,
        src_offset: usize,
        size: usize,
    ) -> Result<()> {
        self.start([self.write_request(dst, dst_offset, src, src_offset, size)?])
    }

    /// Starts to copy `size` bytes of the peer's memory into local memory.
    pub fn read(
        &self,
        dst: &Memory,
        dst_offset: usize,
        src: &RemoteMemory,
        src_offset: usize,
        size: usize,
    ) -> Result<()> {
        self.start([self.read_request(dst, dst_offset, src, src_offset, size)?])
    }

    /// Starts to read parts of one remote memory into many local ones, on the host or a GPU. If one
    /// piece is invalid, no piece is read.
    pub fn read_scattered(&self, src: &RemoteMemory, pieces: &[Piece]) -> Result<()> {
        self.start(self.read_requests(src, pieces)?)
    }

    /// Starts a wrapping add to an aligned 64-bit word. On a GPU the add is atomic only with
    /// respect to Braid's other adds.
    pub fn atomic_add(&self, dst: &RemoteMemory, offset: usize, amount: u64) -> Result<()> {
        self.start([self.add_request(dst, offset, amount)?])
    }

    /// Waits until every operation that was started before has taken effect, at both ends.
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        self.flush_within(&mut Timeout::new(timeout))
    }

    pub(super) fn flush_within(&self, timeout: &mut Timeout) -> Result<()> {
        let (session, watermark) = (&self.session, self.session.submitted());
        let Some(outcome) = session.await_outcome(watermark, timeout) else {
            let (count, peer) = (session.unfinished(), self.remote_rank());
            let what = format!("{count} operations with rank {peer}");
            return Err(Error::timeout(what, timeout));
        };
        if let Err(OpError::Denied(_) | OpError::Failed(_)) = outcome {
            session.clear_error(watermark);
        }
        Ok(outcome?)
    }

    /// Returns the error that a flush would give, or the error that has ended the connection. The
    /// call does not wait.
    pub fn check(&self) -> Result<()> {
        Ok(self.session.first_error().map_or(Ok(()), Err)?)
    }

    /// Ends the connection at both ranks, for all its clones and semaphores, and releases the calls
    /// that wait on it. Unfinished operations may or may not have taken effect.
    pub fn abandon(&self) {
        let cause = crate::error::Error::usage("the connection was abandoned");
        self.session.abort(cause);
        self.session.await_end();
    }

    /// Allocates zeroed host memory for the library's own counters.
    pub(super) fn allocate(&self, len: usize, permissions: Permissions) -> Result<Memory> {
        let registration = self.domain.allocate(len, permissions.0)?;
        Ok(Memory::new(registration, self.own_rank))
    }

    pub(super) fn write_request(
        &self,
        dst: &RemoteMemory,
        dst_offset: usize,
        src: &Memory,
        src_offset: usize,
        size: usize,
    ) -> Result<WorkRequest> {
        let to = self.remote_addr(dst, AccessKind::Write, dst_offset, size)?;
        let from = self.slice(src, src_offset, size)?;
        Ok(WorkRequest::write(from, to, dst.is_on_gpu)?)
    }

    pub(super) fn add_request(
        &self,
        dst: &RemoteMemory,
        offset: usize,
        amount: u64,
    ) -> Result<WorkRequest> {
        let to = self.remote_addr(dst, AccessKind::Add, offset, 8)?;
        Ok(WorkRequest::add(to, amount))
    }

    pub(super) fn read_request(
        &self,
        dst: &Memory,
        dst_offset: usize,
        src: &RemoteMemory,
        src_offset: usize,
        size: usize,
    ) -> Result<WorkRequest> {
        let from = self.remote_addr(src, AccessKind::Read, src_offset, size)?;
        let to = self.slice(dst, dst_offset, size)?;
        Ok(WorkRequest::Read { from, to })
    }

    pub(super) fn read_requests(
        &self,
        src: &RemoteMemory,
        pieces: &[Piece],
    ) -> Result<Vec<WorkRequest>> {
        let request = |(index, it): (usize, &Piece)| {
            self.read_request(it.dst, it.dst_offset, src, it.src_offset, it.size)
                .map_err(|error| error.context(format_args!("piece {index}")))
        };
        pieces.iter().enumerate().map(request).collect()
    }

    /// Starts nothing if the time is up before there is room.
    pub(super) fn start_within(
        &self,
        requests: impl IntoIterator<Item = WorkRequest>,
        timeout: &mut Timeout,
    ) -> Result<()> {
        let session = &self.session;
        if session.unfinished() >= MAX_UNFINISHED {
            let older_half = Watermark(session.submitted().0 - MAX_UNFINISHED / 2);
            // A failure is reported by the submission below, or by the next flush.
            if session.await_outcome(older_half, timeout).is_none() {
                return Err(Error::timeout("room on the connection", timeout));
            }
        }
        session.submit(requests)?;
        Ok(())
    }

    fn start(&self, requests: impl IntoIterator<Item = WorkRequest>) -> Result<()> {
        self.start_within(requests, &mut Timeout::new(Duration::MAX))
    }

    fn slice(&self, memory: &Memory, offset: usize, size: usize) -> Result<LocalSlice> {
        memory.check_domain(&self.domain)?;
        memory.slice(offset, size)
    }

    fn remote_addr(
        &self,
        memory: &RemoteMemory,
        access: AccessKind,
        offset: usize,
        size: usize,
    ) -> Result<RemoteAddr> {
        let (owner, peer, offset) = (memory.rank, self.remote_rank(), offset as u64);
        if owner != peer {
            let (kind, whose) = if owner == self.own_rank {
                (ErrorKind::LocalAsRemote, "this rank's own".to_owned())
            } else {
                (ErrorKind::WrongOwner, format!("rank {owner}'s"))
            };
            let message = format!(
                "the remote memory is {whose}, and the connection leads to rank {peer}; use a \
                 descriptor that rank {peer} sent"
            );
            return Err(Error::new(kind, message));
        }
        let RemoteMemory { key, rights, .. } = *memory;
        let checked = rights.check(memory.size, access, offset, size as u64);
        checked.map_err(|nak| Error::from(nak).context(format_args!("at rank {peer}")))?;
        Ok(RemoteAddr { key, offset })
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("remote_rank", &self.remote_rank())
            .field("tag", &self.tag)
            .finish_non_exhaustive()
    }
}
