//! Reads frames from a stream, and chunks straight into their buffers where that is safe.

use std::sync::Arc;

use super::Pipe;
use super::gather::Gather;
use super::targets::{Targets, WriteGuard};
use crate::error::{Error, Result};
use crate::memory;
use crate::protocol::frame::{FRAME_BYTES, Frame};
use crate::protocol::migration::EagerMessage;
use crate::protocol::{Buffer, Chunk, EAGER_LIMIT, EagerHeader};
use crate::sys::pages::PagedBytes;
use crate::sys::resident;
use crate::sys::socket::{Received, part};

const BUFFER_BYTES: usize = 2 * (FRAME_BYTES + EAGER_LIMIT);
/// From this size on, the copy of an eager message costs more than a separate read of its header.
const IN_PLACE_BYTES: u32 = 16 << 10;
/// After an eager message up to this size, the next read may be a peek. A read that empties a TCP
/// socket sends an acknowledgement before it returns, which adds half to such a message's latency.
const PEEKED_BYTES: u32 = 4 << 10;
const PULLED_BYTES: usize = 128 << 10;
/// Bounds the time of one call, so that other links get their turn.
const TURN_BYTES: usize = 1 << 20;

pub enum ReadEvent<'a> {
    Eager(EagerHeader, &'a [u8]),
    BulkEager(Box<EagerMessage>),
    /// The message's bytes are in its posted buffer.
    EagerInPlace(EagerHeader),
    /// The chunk's bytes are in place.
    Chunk(Chunk),
}

/// Takes what a reader has read.
pub trait Sink {
    fn take(&mut self, event: ReadEvent<'_>) -> Result<()>;

    /// The posted buffer of an eager message, if this thread may write it until the next event.
    fn place_of(&self, _header: &EagerHeader) -> Option<Buffer> {
        None
    }

    /// Whether a message could be of use before the read that brought it has been acknowledged.
    fn gains_from_peek(&self) -> bool {
        false
    }

    /// Whether the host waits for another message, and so will soon read again.
    fn awaits_more(&self) -> bool {
        false
    }
}

/// Where the bytes that follow a header go.
enum Body {
    /// A granted buffer takes a chunk, or a whole eager message.
    Granted(WriteGuard, Option<EagerHeader>),
    /// The buffer that the sink has named takes an eager message.
    Posted(EagerHeader, Buffer),
    Spare(Box<EagerMessage>),
}

pub struct Reader {
    targets: Arc<Targets>,
    buffer: PagedBytes,
    /// A bounce buffer for pulled bytes that cannot go straight to their place.
    pulled: Box<[u8]>,
    start: usize,
    end: usize,
    /// The body that is arriving, and how much of it is in place.
    body: Option<(Body, usize)>,
    /// The batch is empty between calls of [`Reader::read`].
    gather: Gather,
    /// After a body that went straight to its place another is likely, and reading past its header
    /// would cost a copy.
    expects_body: bool,
    /// The last frame was a short eager message on TCP.
    may_peek: bool,
    /// The bytes that have been read, and are still in the socket.
    peeked: usize,
    /// The reading thread may wait for a GPU.
    stages: bool,
}

impl Reader {
    pub fn new(pipe: &Pipe, targets: Arc<Targets>, stages: bool) -> Result<Self> {
        let buffer = PagedBytes::zeroed(BUFFER_BYTES);
        Ok(Self {
            targets,
            buffer: buffer.map_err(|cause| Error::os("map a stream's buffer", cause))?,
            pulled: vec![0; pipe.source().map_or(0, |_| PULLED_BYTES)].into(),
            start: 0,
            end: 0,
            body: None,
            gather: Gather::default(),
            expects_body: true,
            may_peek: false,
            peeked: 0,
            stages,
        })
    }

    /// Reads until the socket is empty or the turn is over. The stream's end is an error.
    pub fn read(&mut self, pipe: &Pipe, sink: &mut impl Sink) -> Result<()> {
        // A peer that breaks the protocol may have filled the buffer through another stream.
        if let Some((Body::Posted(header, place), _)) = &self.body
            && sink
                .place_of(header)
                .is_none_or(|it| it.address != place.address)
        {
            return Err(Error::violation("two messages for one buffer"));
        }
        let outcome = self.take_turn(pipe, sink);
        self.flush_gathered(sink).and(outcome)
    }

    fn take_turn(&mut self, pipe: &Pipe, sink: &mut impl Sink) -> Result<()> {
        let mut turn = 0;
        while turn < TURN_BYTES {
            self.skip_peeked(pipe)?;
            let peeks = self.may_peek && sink.gains_from_peek();
            let (received, asked) = self.receive(pipe, peeks).map_err(super::broken)?;
            let count = match received {
                Received::Bytes(count) => count,
                Received::Nothing => break,
                Received::End => return Err(super::ended()),
            };
            turn += count + self.parse(pipe, sink)?;
            // A short read means an empty socket, and saves the call that would say so.
            if count < asked {
                break;
            }
        }
        // An acknowledgement that waited for TCP's timer would look like a long round trip.
        if self.peeked > 0 && !sink.awaits_more() {
            self.skip_peeked(pipe)?;
        }
        Ok(())
    }

    fn skip_peeked(&mut self, pipe: &Pipe) -> Result<()> {
        match std::mem::take(&mut self.peeked) {
            0 => Ok(()),
            len => pipe.socket.skip(len).map_err(super::broken),
        }
    }

    pub fn trim(&mut self) {
        if self.start == self.end {
            resident::release(&mut self.buffer);
        }
        resident::release(&mut self.pulled);
        self.gather = Gather::default();
    }

    /// Makes one call of the pipe. Also returns the number of bytes that the call asked for.
    fn receive(&mut self, pipe: &Pipe, peeks: bool) -> std::io::Result<(Received, usize)> {
        // The leftover is part of one frame, whose rest fits once the leftover is at the front.
        if self.start == self.end || self.start > BUFFER_BYTES / 2 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        let buffered = self.end - self.start;
        if let Some((body, done)) = &mut self.body
            && let Some(address) = body.direct_address()
        {
            let len = body.len();
            let left = len - *done;
            let parts = [
                part(address + *done as u64, left),
                part(self.buffer.as_mut_ptr() as u64, FRAME_BYTES),
            ];
            // SAFETY: the first part is the rest of a body that this thread may write, and the
            // second is `buffer`.
            let received = unsafe { pipe.receive_parts(&parts) }?;
            if let Received::Bytes(count) = received {
                *done += count.min(left);
                self.end = count.saturating_sub(left);
            }
            return Ok((received, left + FRAME_BYTES));
        }
        let wanted = match &self.body {
            // The kernel copies in no set order, so a polled buffer is filled from `buffer`. A
            // buffer on a GPU is too.
            Some((body, done)) => body.len() - *done - buffered + FRAME_BYTES,
            None if self.expects_body => FRAME_BYTES - buffered,
            None => BUFFER_BYTES,
        };
        let asked = wanted.min(BUFFER_BYTES - self.end);
        let room = &mut self.buffer[self.end..][..asked];
        let received = if peeks {
            pipe.socket.peek(room)
        } else {
            pipe.receive(room)
        }?;
        if let Received::Bytes(count) = received {
            self.end += count;
            self.peeked = if peeks { count } else { 0 };
        }
        Ok((received, asked))
    }

    /// Handles the buffered frames. Returns the number of bytes pulled from the sender's memory.
    fn parse(&mut self, pipe: &Pipe, sink: &mut impl Sink) -> Result<usize> {
        let mut pulled = 0;
        loop {
            if let Some((body, done)) = self.body.take() {
                self.fill(body, done, sink)?;
                if self.body.is_some() {
                    return Ok(pulled);
                }
                continue;
            }
            let Some((header, rest)) = self.buffer[self.start..self.end].split_first_chunk() else {
                return Ok(pulled);
            };
            let frame = Frame::decode(*header)?;
            let is_short = matches!(frame, Frame::Eager(it) if it.len <= PEEKED_BYTES);
            self.may_peek = is_short && !pipe.socket.is_local();
            let body = match frame {
                Frame::Chunk(chunk) => Some(Body::Granted(self.begin_write(chunk, sink)?, None)),
                Frame::Pull(chunk, address) => {
                    let guard = self.begin_write(chunk, sink)?;
                    if let Some(guard) = self.pull(pipe, guard, address)? {
                        sink.take(ReadEvent::Chunk(self.targets.end_write(guard)))?;
                    }
                    pulled += chunk.len as usize;
                    None
                }
                Frame::Eager(header) if header.is_bulk => {
                    Some(self.begin_bulk_eager(header, sink)?)
                }
                Frame::Eager(header) => {
                    let is_long = header.len >= IN_PLACE_BYTES;
                    let place = is_long.then(|| sink.place_of(&header)).flatten();
                    let place = place.filter(|it| !it.polled);
                    self.expects_body = place.is_some();
                    if place.is_none() {
                        let Some(bytes) = rest.get(..header.len as usize) else {
                            return Ok(pulled);
                        };
                        sink.take(ReadEvent::Eager(header, bytes))?;
                        self.start += bytes.len();
                    }
                    place.map(|place| Body::Posted(header, place))
                }
                other => return Err(other.misplaced()),
            };
            self.body = body.map(|body| (body, 0));
            self.start += FRAME_BYTES;
        }
    }

    /// Moves the buffered bytes into a body. A body that lacks more of them is put back.
    fn fill(&mut self, mut body: Body, done: usize, sink: &mut impl Sink) -> Result<()> {
        let (bytes, left) = (&self.buffer[self.start..self.end], body.len() - done);
        let count = match &body {
            _ if bytes.len() >= left => left,
            Body::Granted(guard, _) if Gather::takes(guard) => 0,
            // A line's flag must follow its data within one copy.
            Body::Granted(guard, _) if guard.place.on_gpu => bytes.len() & !127,
            // Half a word would show a GPU half a flag.
            Body::Granted(guard, _) if guard.place.polled => bytes.len() & !7,
            _ => bytes.len(),
        };
        let bytes = &bytes[..count];
        self.start += count;
        match body {
            Body::Granted(guard, _) if Gather::takes(&guard) && count == left => {
                return self.gather.add(guard, |to| {
                    to.copy_from_slice(bytes);
                    Ok(())
                });
            }
            Body::Granted(WriteGuard { ref place, .. }, _) | Body::Posted(_, ref place) => {
                // SAFETY: the write guard or the sink lets this thread write the body, and
                // `done + count` is within it.
                unsafe { memory::write_buffer(place, done, bytes) }?;
            }
            Body::Spare(ref mut message) => message.bytes[done..][..count].copy_from_slice(bytes),
        }
        if count < left {
            self.body = Some((body, done + count));
            return Ok(());
        }
        sink.take(match body {
            Body::Granted(guard, eager) => {
                let chunk = self.targets.end_write(guard);
                eager.map_or(ReadEvent::Chunk(chunk), ReadEvent::EagerInPlace)
            }
            Body::Posted(header, _) => ReadEvent::EagerInPlace(header),
            Body::Spare(message) => ReadEvent::BulkEager(message),
        })
    }

    fn begin_bulk_eager(&mut self, header: EagerHeader, sink: &mut impl Sink) -> Result<Body> {
        self.expects_body = true;
        self.flush_gathered(sink)?;
        if !header.is_granted {
            return Ok(Body::Spare(self.targets.spares.take(header)));
        }
        let guard = self.targets.begin_write(Chunk {
            slot: header.first_slot,
            offset: 0,
            len: header.len,
            last: true,
        })?;
        if guard.place.on_gpu {
            return Err(Error::violation("an eager message for a GPU"));
        }
        Ok(Body::Granted(guard, Some(header)))
    }

    fn begin_write(&mut self, chunk: Chunk, sink: &mut impl Sink) -> Result<WriteGuard> {
        self.expects_body = true;
        let guard = self.targets.begin_write(chunk)?;
        if guard.place.on_gpu && !self.stages {
            return Err(Error::violation("GPU data on the inline stream"));
        }
        // A path reports its chunks in order.
        if !(Gather::takes(&guard) && self.gather.has_room(&guard)) {
            self.flush_gathered(sink)?;
        }
        Ok(guard)
    }

    fn flush_gathered(&mut self, sink: &mut impl Sink) -> Result<()> {
        if self.gather.is_empty() {
            return Ok(());
        }
        let mut copied = self.gather.copy_to_gpu()?;
        copied.try_for_each(|guard| sink.take(ReadEvent::Chunk(self.targets.end_write(guard))))
    }

    /// Reads a chunk from the sender's memory. Returns the guard, unless the chunk was batched.
    fn pull(&mut self, pipe: &Pipe, guard: WriteGuard, from: u64) -> Result<Option<WriteGuard>> {
        let source = pipe
            .source()
            .ok_or_else(|| Error::violation("an offer of memory that cannot be read"))?;
        let (place, len) = (&guard.place, guard.place.len as usize);
        let failed = |cause: std::io::Error| {
            if !pipe.is_revoked() {
                self.targets.mark_source_unreadable();
            }
            Error::path(format!("the sender's memory cannot be read: {cause}"))
        };
        if !place.polled && !place.on_gpu {
            // SAFETY: the write guard covers `len` bytes at the place's address.
            unsafe { source.read(from, place.address, len) }.map_err(failed)?;
            return Ok(Some(guard));
        }
        let read = |from, bytes: &mut [u8]| {
            // SAFETY: the destination is the borrowed slice.
            unsafe { source.read(from, bytes.as_mut_ptr() as u64, bytes.len()) }.map_err(failed)
        };
        if Gather::takes(&guard) {
            return self.gather.add(guard, |to| read(from, to)).map(|()| None);
        }
        // A GPU may be polling, so bytes are copied in only once known to be valid, and in order.
        for offset in (0..len).step_by(PULLED_BYTES) {
            let bytes = &mut self.pulled[..PULLED_BYTES.min(len - offset)];
            read(from.wrapping_add(offset as u64), bytes)?;
            // SAFETY: the write guard covers the chunk, and this part is within it.
            unsafe { memory::write_buffer(place, offset, bytes) }?;
        }
        Ok(Some(guard))
    }
}

impl Body {
    fn len(&self) -> usize {
        match self {
            Self::Granted(guard, _) => guard.chunk.len as usize,
            Self::Posted(header, _) => header.len as usize,
            Self::Spare(message) => message.bytes.len(),
        }
    }

    /// The body's address, if the kernel may copy straight there.
    fn direct_address(&mut self) -> Option<u64> {
        match self {
            Self::Granted(WriteGuard { place, .. }, _) | Self::Posted(_, place) => {
                (!place.polled && !place.on_gpu).then_some(place.address)
            }
            Self::Spare(message) => Some(message.bytes.as_mut_ptr() as u64),
        }
    }
}
