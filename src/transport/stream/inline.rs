//! Inline streams, which the host's thread reads and writes itself. A link's first stream is one.
//! Where there are no workers, each rail of a fused device has one too.

use super::Pipe;
use super::reader::{ReadEvent, Reader};
use super::writer::Writer;
use crate::error::{Error, Result};
use crate::protocol::{EAGER_MESSAGES, PATH_CHUNKS, PathId, Sender, Transmit};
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
        self.writer.push(transmit);
        Ok(())
    }

    fn poll(&mut self, path: PathId, sender: &mut Sender) -> Result<()> {
        sender.on_read(path, self.writer.chunks_written());
        Ok(())
    }

    fn flush(&mut self, sender: &mut Sender) -> Result<()> {
        self.writer.write(&self.pipe, || sender.on_eager_written())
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
        self.reader.read(&self.pipe, |event| match event {
            ReadEvent::Eager {
                tag,
                first_slot,
                bytes,
            } if path == 0 => receiver.on_eager(tag, first_slot, bytes),
            ReadEvent::Eager { .. } => Err(Error::violation("an eager message on a bulk stream")),
            ReadEvent::Chunk(chunk) => {
                receiver.on_chunk(path, chunk.slot, chunk.len, chunk.total())
            }
        })
    }

    fn trim(&mut self) {
        self.reader.trim();
    }
}
