//! Streams that the workers read and write. The host's thread only uses their queues.

use std::num::{NonZeroU32, NonZeroUsize};
use std::os::fd::AsRawFd;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rtrb::{Consumer, Producer, RingBuffer};

use super::armed_flag::ArmedFlag;
use super::pool::{Job, Pool};
use super::reader::{ReadEvent, Reader, Sink};
use super::writer::Writer;
use super::zero_copy::{LentPages, ZeroCopy};
use super::{Pipe, misplaced_eager};
use crate::error::{Error, Result};
use crate::protocol::frame::Frame;
use crate::protocol::migration::EagerMessage;
use crate::protocol::{Buffer, Chunk, EagerHeader, PATH_CHUNKS, PathId, Sender, Transmit};
use crate::sys::epoll::{READABLE, WRITABLE};
use crate::transport::poller::Registration;
use crate::transport::{Receiver, RecvPath, SendPath, StreamSample};

pub struct BulkSend {
    stream: FenceOnDrop<SendWork>,
    pipe: Arc<Pipe>,
    transmits: Producer<Queued>,
    posted: bool,
}

pub struct BulkRecv {
    stream: FenceOnDrop<RecvWork>,
    completions: Consumer<Completion>,
}

/// What a worker does with a ready stream.
trait Work: Send + Sized + 'static {
    fn run(&mut self, pipe: &Pipe, stream: &Stream<Self>) -> Result<()>;

    /// Called once no worker can run the stream again.
    fn end(self, _pipe: &Pipe) {}
}

struct Stream<W> {
    /// A worker holds the lock for as long as it touches the host's memory.
    work: Mutex<Option<(Arc<Pipe>, W)>>,
    registration: Registration<dyn Job>,
    /// Only a sending stream uses this flag.
    armed_flag: ArmedFlag,
    error: OnceLock<Error>,
}

/// Dropping this handle is the fence: it waits for the worker that is serving the stream.
struct FenceOnDrop<W: Work>(Arc<Stream<W>>);

struct SendWork {
    transmits: Consumer<Queued>,
    writer: Writer,
    lent: LentPages,
}

struct RecvWork {
    reader: Reader,
    completions: Producer<Completion>,
}

/// A compact [`Transmit`], because the queues are most of an idle stream's memory.
enum Queued {
    Chunk {
        chunk: Chunk,
        address: u64,
        /// The source's region, if the source is on a GPU.
        region: Option<NonZeroUsize>,
    },
    /// An eager message, and its address.
    Eager(EagerHeader, u64),
}

/// A compact report of what a worker has read.
enum Completion {
    /// The chunk's bytes are in place.
    Chunk {
        slot: u64,
        len: u32,
        /// The message's length plus one, if the chunk ends the message.
        past_total: Option<NonZeroU32>,
    },
    Eager(Box<EagerMessage>),
    EagerInPlace(EagerHeader),
}

impl BulkSend {
    pub fn new(pipe: Pipe, pool: &Pool, lent: LentPages) -> Result<Self> {
        let pipe = Arc::new(pipe);
        let (producer, transmits) = RingBuffer::new(PATH_CHUNKS);
        // A worker may allocate, and most streams never have more than a few transmits.
        let mut writer = Writer::new(0, pipe.can_pull());
        writer.zero_copy = ZeroCopy::new(&pipe.socket);
        let work = SendWork {
            transmits,
            writer,
            lent,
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
    fn has_worker(&self) -> bool {
        true
    }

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

    fn sample(&mut self) -> Result<StreamSample> {
        self.pipe.sample()
    }

    fn trim(&mut self) {
        self.stream.0.try_with(|work| work.writer.trim());
    }

    fn retransmitted(&self) -> u32 {
        self.pipe.socket.retransmitted()
    }
}

impl From<Transmit> for Queued {
    fn from(Transmit { header, source, .. }: Transmit) -> Self {
        match header {
            Frame::Chunk(chunk) => Self::Chunk {
                chunk,
                address: source.address,
                region: NonZeroUsize::new(source.region).filter(|_| source.on_gpu),
            },
            Frame::Eager(header) => Self::Eager(header, source.address),
            _ => unreachable!("mapped messages have a path of their own"),
        }
    }
}

impl From<Queued> for Transmit {
    fn from(posted: Queued) -> Self {
        let (header, address, len, region) = match posted {
            Queued::Chunk {
                chunk,
                address,
                region,
            } => (Frame::Chunk(chunk), address, chunk.len, region),
            Queued::Eager(header, address) => (Frame::Eager(header), address, header.len, None),
        };
        Self {
            header,
            source: Buffer {
                address,
                len,
                region: region.map_or(0, NonZeroUsize::get),
                on_gpu: region.is_some(),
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
            self.writer.push(pipe, posted.into());
        }
        self.writer.write(pipe, |_| {})?;
        let (armed_flag, is_drained) = (&stream.armed_flag, || self.transmits.is_empty());
        armed_flag.set_chunks_written(self.writer.chunks_written());
        if self.writer.is_empty() && is_drained() && armed_flag.clear(is_drained) {
            return Ok(());
        }
        stream.registration.arm(pipe.interest(WRITABLE))
    }

    fn end(self, pipe: &Pipe) {
        self.writer.zero_copy.fence(&pipe.socket, &self.lent);
    }
}

impl BulkRecv {
    /// `reader` must have been made for `pipe`, with `stages` set.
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
    fn has_worker(&self) -> bool {
        true
    }

    fn poll(&mut self, path: PathId, receiver: &mut Receiver) -> Result<()> {
        // The error is read first, so that every chunk from before a failure is reported.
        let health = self.stream.0.health();
        while let Ok(completion) = self.completions.pop() {
            match completion {
                Completion::Chunk {
                    slot,
                    len,
                    past_total,
                } => receiver.on_chunk(path, slot, len, past_total.map(|past| past.get() - 1)),
                Completion::Eager(message) => receiver.on_bulk_eager(path, message),
                Completion::EagerInPlace(header) => receiver.on_eager_in_place(path, header),
            }?;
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
        Self::Chunk {
            slot: chunk.slot,
            len: chunk.len,
            past_total: chunk.total().map(past),
        }
    }
}

impl Sink for Producer<Completion> {
    fn take(&mut self, event: ReadEvent<'_>) -> Result<()> {
        let completion = match event {
            ReadEvent::Chunk(chunk) => chunk.into(),
            ReadEvent::BulkEager(message) => Completion::Eager(message),
            ReadEvent::EagerInPlace(header) => Completion::EagerInPlace(header),
            ReadEvent::Eager(..) => return Err(misplaced_eager()),
        };
        (self.push(completion)).map_err(|_| Error::violation("too many chunks at once"))
    }
}

impl Work for RecvWork {
    fn run(&mut self, pipe: &Pipe, stream: &Stream<Self>) -> Result<()> {
        self.reader.read(pipe, &mut self.completions)?;
        stream.registration.arm(pipe.interest(READABLE))
    }
}

impl<W> Stream<W> {
    fn health(&self) -> Result<()> {
        self.error.get().cloned().map_or(Ok(()), Err)
    }

    /// Does nothing while a worker has the stream, since that worker may be waiting for a GPU.
    fn try_with(&self, call: impl FnOnce(&mut W)) {
        if let Some(Some((_, work))) = self.work.try_lock().as_deref_mut() {
            call(work);
        }
    }
}

impl<W: Work> Job for Stream<W> {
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

impl<W: Work> FenceOnDrop<W> {
    fn new(pipe: Arc<Pipe>, work: W, pool: &Pool, interest: u32) -> Result<Self> {
        let this = Self(Arc::new(Stream {
            registration: pool.poller()?.registration(pipe.as_raw_fd()),
            work: Mutex::new(Some((pipe, work))),
            armed_flag: ArmedFlag::default(),
            error: OnceLock::new(),
        }));
        let job = Arc::downgrade(&this.0);
        this.0.registration.add(job, interest)?;
        Ok(this)
    }
}

impl<W: Work> Drop for FenceOnDrop<W> {
    fn drop(&mut self) {
        let mut work = self.0.work.lock();
        self.0.registration.remove();
        if let Some((pipe, work)) = work.take() {
            work.end(&pipe);
        }
    }
}
