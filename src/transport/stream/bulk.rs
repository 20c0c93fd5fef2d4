//! Streams that the workers read and write. The caller's thread only passes notes to them.

use std::num::{NonZeroU32, NonZeroUsize};
use std::os::fd::AsRawFd;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rtrb::{Consumer, Producer, RingBuffer};

use super::Pipe;
use super::pool::{Job, Pool, Seat};
use super::reader::{Arrival, Reader};
use super::shift::Shift;
use super::writer::Writer;
use crate::error::{Error, Result};
use crate::protocol::frame::Frame;
use crate::protocol::{Buffer, Chunk, PATH_CHUNKS, PathId, Sender, Transmit};
use crate::sys::epoll::{READABLE, WRITABLE};
use crate::transport::{AckProgress, Receiver, RecvPath, SendPath};

pub struct BulkSend {
    stream: Fenced<Outflow>,
    pipe: Arc<Pipe>,
    pieces: Producer<Posted>,
    posted: bool,
}

pub struct BulkRecv {
    stream: Fenced<Inflow>,
    arrivals: Consumer<Landed>,
}

/// What a worker does with a ready stream.
trait Flow: Send + Sized + 'static {
    fn turn(&mut self, pipe: &Pipe, stream: &Stream<Self>) -> Result<()>;
}

struct Stream<F> {
    /// A worker holds the lock for as long as it touches the host's memory.
    work: Mutex<Option<(Arc<Pipe>, F)>>,
    seat: Seat,
    /// Of a sending stream.
    shift: Shift,
    error: OnceLock<Error>,
}

/// Takes the stream from the workers when it is dropped.
struct Fenced<F>(Arc<Stream<F>>);

struct Outflow {
    pieces: Consumer<Posted>,
    writer: Writer,
}

struct Inflow {
    reader: Reader,
    arrivals: Producer<Landed>,
}

/// What a worker needs of a piece. The rings of notes are most of an idle stream's memory.
struct Posted {
    chunk: Chunk,
    address: u64,
    /// Set if the bytes are on a GPU.
    region: Option<NonZeroUsize>,
}

/// What the receiver needs of a chunk.
struct Landed {
    slot: u64,
    len: u32,
    /// One more than its message's length, if it is the last.
    past_total: Option<NonZeroU32>,
}

impl BulkSend {
    pub fn new(pipe: Pipe, pool: &Pool) -> Result<Self> {
        let pipe = Arc::new(pipe);
        let (producer, pieces) = RingBuffer::new(PATH_CHUNKS);
        let flow = Outflow {
            pieces,
            // A worker may allocate, and most streams never have more than a few pieces.
            writer: Writer::new(0, pipe.can_pull()),
        };
        Ok(Self {
            stream: Fenced::new(pipe.clone(), flow, pool, 0)?,
            pipe,
            pieces: producer,
            posted: false,
        })
    }
}

impl SendPath for BulkSend {
    unsafe fn post(&mut self, piece: Transmit) -> Result<()> {
        self.posted = true;
        self.pieces
            .push(piece.into())
            .map_err(|_| Error::violation("an acknowledgement of chunks that were not sent"))
    }

    fn poll(&mut self, path: PathId, sender: &mut Sender) -> Result<()> {
        let stream = &self.stream.0;
        sender.on_read(path, stream.shift.chunks_written());
        stream.health()
    }

    fn flush(&mut self, _: &mut Sender) -> Result<()> {
        let stream = &self.stream.0;
        if std::mem::take(&mut self.posted) && stream.shift.begin() {
            stream.seat.arm(WRITABLE)?;
        }
        Ok(())
    }

    fn ack_progress(&mut self) -> Result<AckProgress> {
        self.pipe.ack_progress()
    }

    fn trim(&mut self) {
        self.stream.0.unless_served(|flow| flow.writer.trim());
    }

    fn retransmitted(&self) -> u32 {
        self.pipe.socket.retransmitted()
    }
}

impl From<Transmit> for Posted {
    fn from(Transmit { header, source, .. }: Transmit) -> Self {
        let Frame::Chunk(chunk) = header else {
            unreachable!("eager and mapped messages have paths of their own");
        };
        Self {
            chunk,
            address: source.address,
            region: NonZeroUsize::new(source.region).filter(|_| source.on_gpu),
        }
    }
}

impl From<Posted> for Transmit {
    fn from(posted: Posted) -> Self {
        Self {
            header: Frame::Chunk(posted.chunk),
            source: Buffer {
                address: posted.address,
                len: posted.chunk.len,
                region: posted.region.map_or(0, NonZeroUsize::get),
                on_gpu: posted.region.is_some(),
                ..Buffer::default()
            },
            remote_address: 0,
            remote_key: 0,
        }
    }
}

impl Flow for Outflow {
    fn turn(&mut self, pipe: &Pipe, stream: &Stream<Self>) -> Result<()> {
        while !self.writer.has_batch()
            && let Ok(posted) = self.pieces.pop()
        {
            self.writer.push(posted.into());
        }
        self.writer.write(pipe, || {})?;
        let (shift, is_drained) = (&stream.shift, || self.pieces.is_empty());
        shift.set_chunks_written(self.writer.chunks_written());
        if self.writer.is_empty() && is_drained() && shift.end(is_drained) {
            return Ok(());
        }
        stream.seat.arm(pipe.interest(WRITABLE))
    }
}

impl BulkRecv {
    /// The reader must be that pipe's, and one that stages.
    pub fn new(pipe: Pipe, reader: Reader, pool: &Pool) -> Result<Self> {
        let (arrivals, consumer) = RingBuffer::new(PATH_CHUNKS);
        let flow = Inflow { reader, arrivals };
        Ok(Self {
            stream: Fenced::new(Arc::new(pipe), flow, pool, READABLE | WRITABLE)?,
            arrivals: consumer,
        })
    }
}

impl RecvPath for BulkRecv {
    fn poll(&mut self, path: PathId, receiver: &mut Receiver) -> Result<()> {
        // Read first, so that all that arrived before a failure is reported before it.
        let health = self.stream.0.health();
        while let Ok(chunk) = self.arrivals.pop() {
            let total = chunk.past_total.map(|past| past.get() - 1);
            receiver.on_chunk(path, chunk.slot, chunk.len, total)?;
        }
        health
    }

    fn trim(&mut self) {
        self.stream.0.unless_served(|flow| flow.reader.trim());
    }
}

impl From<Chunk> for Landed {
    fn from(chunk: Chunk) -> Self {
        let past = |total| NonZeroU32::MIN.saturating_add(total);
        Self {
            slot: chunk.slot,
            len: chunk.len,
            past_total: chunk.total().map(past),
        }
    }
}

impl Flow for Inflow {
    fn turn(&mut self, pipe: &Pipe, stream: &Stream<Self>) -> Result<()> {
        let open = self.reader.read(pipe, |arrival| match arrival {
            Arrival::Chunk(chunk) => self
                .arrivals
                .push(chunk.into())
                .map_err(|_| Error::violation("too many chunks at once")),
            Arrival::Eager { .. } => Err(Error::violation("an eager message on a bulk stream")),
        })?;
        match open {
            true => stream.seat.arm(pipe.interest(READABLE)),
            false => Err(super::ended()),
        }
    }
}

impl<F> Stream<F> {
    fn health(&self) -> Result<()> {
        self.error.get().cloned().map_or(Ok(()), Err)
    }

    /// A worker may be waiting for a GPU, and the background must not wait with it.
    fn unless_served(&self, call: impl FnOnce(&mut F)) {
        if let Some(Some((_, flow))) = self.work.try_lock().as_deref_mut() {
            call(flow);
        }
    }
}

impl<F: Flow> Job for Stream<F> {
    fn serve(&self) {
        if let Some((pipe, flow)) = &mut *self.work.lock()
            && let Err(error) = flow.turn(pipe, self)
        {
            self.fail(error);
        }
    }

    fn fail(&self, error: Error) {
        let _ = self.error.set(error);
    }
}

impl<F: Flow> Fenced<F> {
    fn new(pipe: Arc<Pipe>, flow: F, pool: &Pool, interest: u32) -> Result<Self> {
        let this = Self(Arc::new(Stream {
            seat: pool.seat(pipe.as_raw_fd())?,
            work: Mutex::new(Some((pipe, flow))),
            shift: Shift::default(),
            error: OnceLock::new(),
        }));
        let job = Arc::downgrade(&this.0);
        this.0
            .seat
            .take(job, interest)
            .map_err(|cause| Error::os("hand a stream to the workers", cause))?;
        Ok(this)
    }
}

impl<F> Drop for Fenced<F> {
    fn drop(&mut self) {
        let mut work = self.0.work.lock();
        self.0.seat.leave();
        *work = None;
    }
}
