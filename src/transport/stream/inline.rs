//! Inline streams, which the host's thread reads and writes itself. A link's first stream is one.
//! Where there are no workers, each rail of a fused device has one too.

use super::reader::{ReadEvent, Reader, Sink};
use super::writer::Writer;
use super::{Pipe, misplaced_eager};
use crate::error::Result;
use crate::protocol::{Buffer, EAGER_MESSAGES, EagerHeader, PATH_CHUNKS, PathId, Sender, Transmit};
use crate::transport::{AckProgress, Receiver, RecvPath, SendPath, StreamSample};

pub struct InlineSend {
    pipe: Pipe,
    writer: Writer,
}

impl InlineSend {
    /// With `pulled`, the stream carries only addresses, and the receiver reads the chunks itself.
    pub fn new(pipe: Pipe, pulled: bool) -> Self {
        Self {
            pipe,
            writer: Writer::new(EAGER_MESSAGES + PATH_CHUNKS, pulled),
        }
    }
}

impl SendPath for InlineSend {
    unsafe fn post(&mut self, transmit: Transmit) -> Result<()> {
        // A data call may not wait for a GPU.
        assert!(!transmit.source.on_gpu);
        self.writer.push(&self.pipe, transmit);
        Ok(())
    }

    fn poll(&mut self, path: PathId, sender: &mut Sender) -> Result<()> {
        sender.on_read(path, self.writer.chunks_written());
        Ok(())
    }

    fn flush(&mut self, sender: &mut Sender) -> Result<()> {
        (self.writer).write(&self.pipe, |number| sender.on_eager_written(number))
    }

    fn sample(&mut self) -> Result<StreamSample> {
        match self.pipe.sample()? {
            (AckProgress::Idle, flow) if !self.writer.is_empty() => {
                Ok((AckProgress::Blocked, flow))
            }
            sample => Ok(sample),
        }
    }

    fn trim(&mut self) {
        self.pipe.trim();
        self.writer.trim();
    }

    fn retransmitted(&self) -> u32 {
        self.pipe.socket.retransmitted()
    }
}

pub struct InlineRecv {
    pipe: Pipe,
    reader: Reader,
}

impl InlineRecv {
    /// `reader` must have been made for `pipe`, without `stages`.
    pub fn new(pipe: Pipe, reader: Reader) -> Self {
        Self { pipe, reader }
    }
}

impl RecvPath for InlineRecv {
    fn poll(&mut self, path: PathId, receiver: &mut Receiver) -> Result<()> {
        self.reader
            .read(&self.pipe, &mut Arrivals { path, receiver })
    }

    fn trim(&mut self) {
        self.reader.trim();
    }
}

/// The caller holds the link's lock, so it tells the receiver itself.
struct Arrivals<'a> {
    path: PathId,
    receiver: &'a mut Receiver,
}

impl Sink for Arrivals<'_> {
    fn take(&mut self, event: ReadEvent<'_>) -> Result<()> {
        let (path, receiver) = (self.path, &mut *self.receiver);
        match event {
            ReadEvent::Chunk(chunk) => {
                receiver.on_chunk(path, chunk.slot, chunk.len, chunk.total())
            }
            ReadEvent::Eager(header, bytes) if path == 0 => receiver.on_eager(header, bytes),
            ReadEvent::BulkEager(message) if path > 0 => receiver.on_bulk_eager(path, message),
            ReadEvent::EagerInPlace(header) if header.is_bulk == (path > 0) => {
                receiver.on_eager_in_place(path, header)
            }
            _ => Err(misplaced_eager()),
        }
    }

    fn place_of(&self, header: &EagerHeader) -> Option<Buffer> {
        self.receiver.place_of(header)
    }

    fn gains_from_peek(&self) -> bool {
        let mut buffers = self.receiver.unfilled_buffers();
        buffers.next().is_some_and(|it| it.polled) || buffers.next().is_some()
    }

    fn awaits_more(&self) -> bool {
        self.receiver.has_unfilled()
    }
}
