//! Streams that the workers read and write. The caller's thread only passes notes to them.

use std::num::{NonZeroU32, NonZeroUsize};
use std::os::fd::AsRawFd;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rtrb::{Consumer, Producer, RingBuffer};

use super::Pipe;
use super::armed_flag::ArmedFlag;
use super::pool::{Job, Pool, Registration};
use super::reader::{ReadEvent, Reader};
use super::writer::Writer;
use crate::error::{Error, Result};
use crate::protocol::frame::Frame;
use crate::protocol::{Buffer, Chunk, PATH_CHUNKS, PathId, Sender, Transmit};
use crate::sys::epoll::{READABLE, WRITABLE};
use crate::transport::{AckProgress, Receiver, RecvPath, SendPath};

pub struct BulkSend {
    stream: FenceOnDrop<SendWork>,
    pipe: Arc<Pipe>,
    transmits: Producer<QueuedChunk>,
    posted: bool,
}

pub struct BulkRecv {
    stream: FenceOnDrop<RecvWork>,
    completions: Consumer<Completion>,
}

/// What a worker does with a ready stream.
trait Work: Send + Sized + 'static {
    fn run(&mut self, pipe: &Pipe, stream: &Stream<Self>) -> Result<()>;
}

struct Stream<F> {
    /// A worker holds the lock for as long as it touches the host's memory.
    work: Mutex<Option<(Arc<Pipe>, F)>>,
    registration: Registration,
    /// Of a sending stream.
    armed_flag: ArmedFlag,
    error: OnceLock<Error>,
}

/// Takes the stream from the workers when it is dropped.
struct FenceOnDrop<F>(Arc<Stream<F>>);

struct SendWork {
    transmits: Consumer<QueuedChunk>,
    writer: Writer,
}

struct RecvWork {
    reader: Reader,
    completions: Producer<Completion>,
}

/// What a worker needs of a transmit. The rings of notes are most of an idle stream's memory.
struct QueuedChunk {
    chunk: Chunk,
    address: u64,
    /// Set if the bytes are on a GPU.
    region: Option<NonZeroUsize>,
}

/// What the receiver needs of a chunk.
struct Completion {
    slot: u64,
    len: u32,
    /// One more than its message's length, if it is the last.
    past_total: Option<NonZeroU32>,
}

impl BulkSend {
    pub fn new(pipe: Pipe, pool: &Pool) -> Result<Self> {
        let pipe = Arc::new(pipe);
        let (producer, transmits) = RingBuffer::new(PATH_CHUNKS);
        let work = SendWork {
            transmits,
            // A worker may allocate, and most streams never have more than a few transmits.
            writer: Writer::new(0, pipe.can_pull()),
        };
        Ok(Self {
            stream: FenceOnDrop::new(pipe.clone(), work, pool, 0)?,
            pipe,
            transmits: producer,
            posted: false,
        })
    }
}

impl SendPath for BulkSend {
    unsafe fn post(&mut self, transmit: Transmit) -> Result<()> {
        self.posted = true;
        self.transmits
            .push(transmit.into())
            .map_err(|_| Error::violation("an acknowledgement of chunks that were not sent"))
    }

    fn poll(&mut self, path: PathId, sender: &mut Sender) -> Result<()> {
        let stream = &self.stream.0;
        sender.on_read(path, stream.armed_flag.chunks_written());
        stream.health()
    }

    fn flush(&mut self, _: &mut Sender) -> Result<()> {
        let stream = &self.stream.0;
        if std::mem::take(&mut self.posted) && stream.armed_flag.set() {
            stream.registration.arm(WRITABLE)?;
        }
        Ok(())
    }

    fn ack_progress(&mut self) -> Result<AckProgress> {
        self.pipe.ack_progress()
    }

    fn trim(&mut self) {
        self.stream.0.try_with(|work| work.writer.trim());
    }

    fn retransmitted(&self) -> u32 {
        self.pipe.socket.retransmitted()
    }
}

impl From<Transmit> for QueuedChunk {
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

impl From<QueuedChunk> for Transmit {
    fn from(posted: QueuedChunk) -> Self {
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

impl Work for SendWork {
    fn run(&mut self, pipe: &Pipe, stream: &Stream<Self>) -> Result<()> {
        while !self.writer.has_batch()
            && let Ok(posted) = self.transmits.pop()
        {
            self.writer.push(posted.into());
        }
        self.writer.write(pipe, || {})?;
        let (armed_flag, is_drained) = (&stream.armed_flag, || self.transmits.is_empty());
        armed_flag.set_chunks_written(self.writer.chunks_written());
        if self.writer.is_empty() && is_drained() && armed_flag.clear(is_drained) {
            return Ok(());
        }
        stream.registration.arm(pipe.interest(WRITABLE))
    }
}

impl BulkRecv {
    /// The reader must be that pipe's, and one that stages.
    pub fn new(pipe: Pipe, reader: Reader, pool: &Pool) -> Result<Self> {
        let (completions, consumer) = RingBuffer::new(PATH_CHUNKS);
        let work = RecvWork {
            reader,
            completions,
        };
        Ok(Self {
            stream: FenceOnDrop::new(Arc::new(pipe), work, pool, READABLE | WRITABLE)?,
            completions: consumer,
        })
    }
}

impl RecvPath for BulkRecv {
    fn poll(&mut self, path: PathId, receiver: &mut Receiver) -> Result<()> {
        // Read first, so that all that arrived before a failure is reported before it.
        let health = self.stream.0.health();
        while let Ok(chunk) = self.completions.pop() {
            let total = chunk.past_total.map(|past| past.get() - 1);
            receiver.on_chunk(path, chunk.slot, chunk.len, total)?;
        }
        health
    }

    fn trim(&mut self) {
        self.stream.0.try_with(|work| work.reader.trim());
    }
}

impl From<Chunk> for Completion {
    fn from(chunk: Chunk) -> Self {
        let past = |total| NonZeroU32::MIN.saturating_add(total);
        Self {
            slot: chunk.slot,
            len: chunk.len,
            past_total: chunk.total().map(past),
        }
    }
}

impl Work for RecvWork {
    fn run(&mut self, pipe: &Pipe, stream: &Stream<Self>) -> Result<()> {
        let open = self.reader.read(pipe, |event| match event {
            ReadEvent::Chunk(chunk) => self
                .completions
                .push(chunk.into())
                .map_err(|_| Error::violation("too many chunks at once")),
            ReadEvent::Eager { .. } => Err(Error::violation("an eager message on a bulk stream")),
        })?;
        match open {
            true => stream.registration.arm(pipe.interest(READABLE)),
            false => Err(super::ended()),
        }
    }
}

impl<F> Stream<F> {
    fn health(&self) -> Result<()> {
        self.error.get().cloned().map_or(Ok(()), Err)
    }

    /// A worker may be waiting for a GPU, and the background must not wait with it.
    fn try_with(&self, call: impl FnOnce(&mut F)) {
        if let Some(Some((_, work))) = self.work.try_lock().as_deref_mut() {
            call(work);
        }
    }
}

impl<F: Work> Job for Stream<F> {
    fn serve(&self) {
        if let Some((pipe, work)) = &mut *self.work.lock()
            && let Err(error) = work.run(pipe, self)
        {
            self.fail(error);
        }
    }

    fn fail(&self, error: Error) {
        let _ = self.error.set(error);
    }
}

impl<F: Work> FenceOnDrop<F> {
    fn new(pipe: Arc<Pipe>, work: F, pool: &Pool, interest: u32) -> Result<Self> {
        let this = Self(Arc::new(Stream {
            registration: pool.registration(pipe.as_raw_fd())?,
            work: Mutex::new(Some((pipe, work))),
            armed_flag: ArmedFlag::default(),
            error: OnceLock::new(),
        }));
        let job = Arc::downgrade(&this.0);
        this.0
            .registration
            .take(job, interest)
            .map_err(|cause| Error::os("hand a stream to the workers", cause))?;
        Ok(this)
    }
}

impl<F> Drop for FenceOnDrop<F> {
    fn drop(&mut self) {
        let mut work = self.0.work.lock();
        self.0.registration.leave();
        *work = None;
    }
}
