//! Writes frames and their payloads to a stream, as many in one system call as fit.

use std::collections::VecDeque;

use super::Pipe;
use super::zero_copy::ZeroCopy;
use crate::error::Result;
use crate::memory;
use crate::protocol::frame::{FRAME_BYTES, Frame};
use crate::protocol::{Buffer, Transmit};
use crate::sys::resident;
use crate::sys::socket::part;

const BATCH_TRANSMITS: usize = 16;
/// Bounds the time of one call, so that other links get their turn.
const BATCH_BYTES: usize = 1 << 20;
/// A source on a GPU is copied to the host in parts of this size.
const STAGED_BYTES: usize = 256 << 10;

pub struct Writer {
    queue: VecDeque<Queued>,
    /// How many bytes of the first entry are written, header included.
    written: usize,
    chunks_written: u64,
    /// The receiver reads chunks from host memory itself.
    pulled: bool,
    /// If the first entry's source is on a GPU: an offset in it, and a copy of the bytes there.
    staged: (usize, Vec<u8>),
    /// The stream has been given an eager message, so its close must deliver what it holds.
    has_had_eager: bool,
    pub zero_copy: ZeroCopy,
}

struct Queued {
    header: [u8; FRAME_BYTES],
    source: Buffer,
    /// The number of an eager message on the inline stream. Anything else counts as a chunk.
    eager: Option<u64>,
}

impl Writer {
    pub fn new(capacity: usize, pulled: bool) -> Self {
        Self {
            queue: VecDeque::with_capacity(capacity),
            written: 0,
            chunks_written: 0,
            pulled,
            staged: (0, Vec::new()),
            has_had_eager: false,
            zero_copy: ZeroCopy::default(),
        }
    }

    pub fn push(&mut self, pipe: &Pipe, mut transmit: Transmit) {
        let eager = match transmit.header {
            Frame::Eager(header) => Some(header),
            _ => None,
        };
        if eager.is_some_and(|it| it.is_bulk) && !std::mem::replace(&mut self.has_had_eager, true) {
            // This send is done once it is written, and a fence resets a stream that lends pages.
            pipe.socket.reset_on_close(false);
            self.zero_copy.stop();
        }
        if let Frame::Chunk(chunk) = transmit.header
            && self.pulled
            && !transmit.source.on_gpu
        {
            transmit.header = Frame::Pull(chunk, transmit.source.address);
            transmit.source = Buffer::default();
        }
        self.queue.push_back(Queued {
            header: transmit.header.encode(),
            source: transmit.source,
            eager: eager.filter(|it| !it.is_bulk).map(|it| it.number),
        });
    }

    pub fn chunks_written(&self) -> u64 {
        self.chunks_written
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether the queue holds as many entries as one write can take.
    pub fn has_batch(&self) -> bool {
        self.queue.len() >= BATCH_TRANSMITS
    }

    pub fn trim(&mut self) {
        if self.is_empty() {
            self.staged.1 = Vec::new();
            let mut room = Vec::from(std::mem::take(&mut self.queue));
            resident::release_spare(&mut room);
            self.queue = room.into();
        }
    }

    /// Writes what the pipe takes at once, and reports each eager message that this finishes on the
    /// inline stream.
    pub fn write(&mut self, pipe: &Pipe, mut eager_written: impl FnMut(u64)) -> Result<()> {
        self.zero_copy.poll(&pipe.socket);
        self.written += match self.queue.front() {
            None => return Ok(()),
            Some(transmit) if transmit.source.on_gpu => self.send_staged(pipe)?,
            Some(transmit) if self.zero_copy.takes(transmit.source.len) => {
                self.send_zero_copy(pipe).map_err(super::broken)?
            }
            Some(_) => self.send_batch(pipe)?,
        };
        while let Some(transmit) = self.queue.front()
            && let Some(rest) = self
                .written
                .checked_sub(FRAME_BYTES + transmit.source.len as usize)
        {
            self.written = rest;
            match transmit.eager {
                Some(number) => eager_written(number),
                None => self.chunks_written += 1,
            }
            self.queue.pop_front();
            self.staged.0 = 0;
            self.staged.1.clear();
        }
        Ok(())
    }

    fn send_batch(&self, pipe: &Pipe) -> Result<usize> {
        let mut parts = [part(0, 0); 2 * BATCH_TRANSMITS];
        let (mut count, mut bytes, mut skip) = (0, 0, self.written);
        let on_host = self.queue.iter().take_while(|it| !it.source.on_gpu);
        for transmit in on_host.take(BATCH_TRANSMITS) {
            for (address, len) in [
                (transmit.header.as_ptr() as u64, FRAME_BYTES),
                (transmit.source.address, transmit.source.len as usize),
            ] {
                let skipped = skip.min(len);
                skip -= skipped;
                if skipped < len {
                    parts[count] = part(address + skipped as u64, len - skipped);
                    count += 1;
                    bytes += len - skipped;
                }
            }
            if bytes >= BATCH_BYTES {
                break;
            }
        }
        // SAFETY: the headers are in the queue, and a posted source stays readable until it is
        // delivered (see `SendPath::post`).
        unsafe { pipe.send_parts(&parts[..count]) }.map_err(super::broken)
    }

    /// Sends part of the first entry. Its header is copied, since the queue does not keep it.
    fn send_zero_copy(&mut self, pipe: &Pipe) -> std::io::Result<usize> {
        let (Queued { header, source, .. }, socket) = (&self.queue[0], &pipe.socket);
        let mut taken = 0;
        if self.written < FRAME_BYTES {
            taken = socket.queue(&header[self.written..])?;
        }
        if let Some(sent) = (self.written + taken).checked_sub(FRAME_BYTES) {
            let rest = part(source.address + sent as u64, source.len as usize - sent);
            taken += self.zero_copy.send(socket, rest)?;
        }
        Ok(taken)
    }

    /// Sends part of the first entry, whose source is on a GPU. This call waits for the GPU.
    fn send_staged(&mut self, pipe: &Pipe) -> Result<usize> {
        let (Queued { header, source, .. }, (start, copy)) = (&self.queue[0], &mut self.staged);
        let sent = self.written.saturating_sub(FRAME_BYTES);
        if sent == *start + copy.len() {
            *start = sent;
            copy.resize(STAGED_BYTES.min(source.len as usize - sent), 0);
            // SAFETY: a posted source stays readable, and its request in flight, until delivery.
            unsafe { memory::read_gpu_buffer(source, sent, copy) }?;
        }
        let unsent = [&header[self.written - sent..], &copy[sent - *start..]];
        let parts = unsent.map(|bytes| part(bytes.as_ptr() as u64, bytes.len()));
        // SAFETY: both parts are borrowed from the writer.
        unsafe { pipe.send_parts(&parts) }.map_err(super::broken)
    }
}
