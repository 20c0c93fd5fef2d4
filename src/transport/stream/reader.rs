//! Reads frames from a stream, and chunks straight into their buffers where that is safe.

use std::sync::Arc;

use super::Pipe;
use super::targets::{Targets, WriteGuard};
use crate::error::{Error, Result};
use crate::memory::{self, MAX_SCATTER_BYTES};
use crate::protocol::frame::{FRAME_BYTES, Frame};
use crate::protocol::{Chunk, EAGER_LIMIT};
use crate::sys::pages::PagedBytes;
use crate::sys::resident;
use crate::sys::socket::{Received, part};

const BUFFER_BYTES: usize = 2 * (FRAME_BYTES + EAGER_LIMIT);
const PULLED_BYTES: usize = 128 << 10;
/// Bounds the time of one call, so that other links get their turn.
const TURN_BYTES: usize = 1 << 20;

pub enum ReadEvent<'a> {
    Eager {
        tag: i32,
        first_slot: u64,
        bytes: &'a [u8],
    },
    /// The chunk's bytes are in place.
    Chunk(Chunk),
}

pub struct Reader {
    targets: Arc<Targets>,
    buffer: PagedBytes,
    /// A bounce buffer for pulled bytes that cannot go straight to their place.
    pulled: Box<[u8]>,
    start: usize,
    end: usize,
    /// The chunk that is arriving, and how much of it is in place.
    body: Option<(WriteGuard, usize)>,
    /// The batch is empty between calls of [`Reader::read`].
    gather: Gather,
    /// After a chunk another is likely, and reading past its header would cost a copy.
    expects_chunk: bool,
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
            expects_chunk: true,
            stages,
        })
    }

    /// Reads until the socket is empty or the turn is over. The stream's end is an error.
    pub fn read(
        &mut self,
        pipe: &Pipe,
        mut arrived: impl FnMut(ReadEvent<'_>) -> Result<()>,
    ) -> Result<()> {
        let outcome = self.take_turn(pipe, &mut arrived);
        self.flush_gathered(&mut arrived).and(outcome)
    }

    fn take_turn(
        &mut self,
        pipe: &Pipe,
        arrived: &mut impl FnMut(ReadEvent<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut turn = 0;
        while turn < TURN_BYTES {
            let (received, asked) = self.receive(pipe).map_err(super::broken)?;
            let count = match received {
                Received::Bytes(count) => count,
                Received::Nothing => break,
                Received::End => return Err(super::ended()),
            };
            turn += count + self.parse(pipe, arrived)?;
            // A short read means an empty socket, and saves the call that would say so.
            if count < asked {
                break;
            }
        }
        Ok(())
    }

    pub fn trim(&mut self) {
        if self.start == self.end {
            resident::release(&mut self.buffer);
        }
        resident::release(&mut self.pulled);
        self.gather = Gather::default();
    }

    /// Makes one call of the pipe. Also returns the number of bytes that the call asked for.
    fn receive(&mut self, pipe: &Pipe) -> std::io::Result<(Received, usize)> {
        // The leftover is part of one frame, whose rest fits once the leftover is at the front.
        if self.start == self.end || self.start > BUFFER_BYTES / 2 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        let buffered = self.end - self.start;
        let wanted = match &mut self.body {
            Some((guard, done)) if !guard.place.polled && !guard.place.on_gpu => {
                let left = guard.chunk.len as usize - *done;
                let parts = [
                    part(guard.place.address + *done as u64, left),
                    part(self.buffer.as_mut_ptr() as u64, FRAME_BYTES),
                ];
                // SAFETY: the write guard covers the first part, and the second is `buffer`.
                let received = unsafe { pipe.receive_parts(&parts) }?;
                if let Received::Bytes(count) = received {
                    *done += count.min(left);
                    self.end = count.saturating_sub(left);
                }
                return Ok((received, left + FRAME_BYTES));
            }
            // The kernel copies in no set order, so a polled buffer is filled from `buffer`. A
            // buffer on a GPU is too.
            Some((guard, done)) => guard.chunk.len as usize - *done - buffered + FRAME_BYTES,
            None if self.expects_chunk => FRAME_BYTES - buffered,
            None => BUFFER_BYTES,
        };
        let asked = wanted.min(BUFFER_BYTES - self.end);
        let received = pipe.receive(&mut self.buffer[self.end..][..asked])?;
        if let Received::Bytes(count) = received {
            self.end += count;
        }
        Ok((received, asked))
    }

    /// Handles the buffered frames. Returns the number of bytes pulled from the sender's memory.
    fn parse(
        &mut self,
        pipe: &Pipe,
        arrived: &mut impl FnMut(ReadEvent<'_>) -> Result<()>,
    ) -> Result<usize> {
        let mut pulled = 0;
        loop {
            let bytes = &self.buffer[self.start..self.end];
            if let Some((guard, done)) = self.body.take() {
                let left = guard.chunk.len as usize - done;
                if Gather::takes(&guard) {
                    let Some(bytes) = bytes.get(..left) else {
                        self.body = Some((guard, 0));
                        return Ok(pulled);
                    };
                    self.start += left;
                    self.gather.add(guard, |to| {
                        to.copy_from_slice(bytes);
                        Ok(())
                    })?;
                    continue;
                }
                let count = match bytes.len() {
                    available if available >= left => left,
                    // A line's flag must follow its data within one copy.
                    available if guard.place.on_gpu => available & !127,
                    // Half a word would show a GPU half a flag.
                    available if guard.place.polled => available & !7,
                    available => available,
                };
                // SAFETY: the write guard covers the chunk, and `done + count` is within it.
                unsafe { memory::write_buffer(&guard.place, done, &bytes[..count]) }?;
                self.start += count;
                if count < left {
                    self.body = Some((guard, done + count));
                    return Ok(pulled);
                }
                arrived(ReadEvent::Chunk(self.targets.end_write(guard)))?;
                continue;
            }
            let Some((header, rest)) = bytes.split_first_chunk() else {
                return Ok(pulled);
            };
            match Frame::decode(*header)? {
                Frame::Chunk(chunk) => {
                    self.body = Some((self.begin_write(chunk, arrived)?, 0));
                    self.start += FRAME_BYTES;
                }
                Frame::Pull(chunk, address) => {
                    let guard = self.begin_write(chunk, arrived)?;
                    if let Some(guard) = self.pull(pipe, guard, address)? {
                        arrived(ReadEvent::Chunk(self.targets.end_write(guard)))?;
                    }
                    self.start += FRAME_BYTES;
                    pulled += chunk.len as usize;
                }
                Frame::Eager {
                    tag,
                    len,
                    first_slot,
                } => {
                    self.expects_chunk = false;
                    let Some(bytes) = rest.get(..len as usize) else {
                        return Ok(pulled);
                    };
                    arrived(ReadEvent::Eager {
                        tag,
                        first_slot,
                        bytes,
                    })?;
                    self.start += FRAME_BYTES + bytes.len();
                }
                other => return Err(other.misplaced()),
            }
        }
    }

    fn begin_write(
        &mut self,
        chunk: Chunk,
        arrived: &mut impl FnMut(ReadEvent<'_>) -> Result<()>,
    ) -> Result<WriteGuard> {
        self.expects_chunk = true;
        let guard = self.targets.begin_write(chunk)?;
        if guard.place.on_gpu && !self.stages {
            return Err(Error::violation("GPU data on the inline stream"));
        }
        // A path reports its chunks in order.
        if !(Gather::takes(&guard) && self.gather.has_room(&guard)) {
            self.flush_gathered(arrived)?;
        }
        Ok(guard)
    }

    fn flush_gathered(
        &mut self,
        arrived: &mut impl FnMut(ReadEvent<'_>) -> Result<()>,
    ) -> Result<()> {
        if self.gather.is_empty() {
            return Ok(());
        }
        let mut copied = self.gather.copy_to_gpu()?;
        copied.try_for_each(|guard| arrived(ReadEvent::Chunk(self.targets.end_write(guard))))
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

/// Batches small chunks that are bound for a GPU. Waiting for a copy costs more than making it, so
/// the chunks of a batch share one wait.
#[derive(Default)]
struct Gather {
    guards: Vec<WriteGuard>,
    /// The bytes of all chunks, in the order of `guards`.
    bytes: Vec<u8>,
}

impl Gather {
    /// Whether the chunk can be batched: it fits a reader's buffer, and the GPU does not poll it.
    fn takes(guard: &WriteGuard) -> bool {
        let WriteGuard { place, chunk, .. } = guard;
        place.on_gpu && !place.polled && (1..=EAGER_LIMIT).contains(&(chunk.len as usize))
    }

    fn is_empty(&self) -> bool {
        self.guards.is_empty()
    }

    fn has_room(&self, guard: &WriteGuard) -> bool {
        self.bytes.len() + guard.chunk.len as usize <= MAX_SCATTER_BYTES
    }

    /// Adds the chunk, unless `read` fails to supply its bytes.
    fn add(&mut self, guard: WriteGuard, read: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let start = self.bytes.len();
        self.bytes.resize(start + guard.chunk.len as usize, 0);
        read(&mut self.bytes[start..]).inspect_err(|_| self.bytes.truncate(start))?;
        self.guards.push(guard);
        Ok(())
    }

    /// Puts the chunks in place, and gives back their guards in order.
    fn copy_to_gpu(&mut self) -> Result<impl Iterator<Item = WriteGuard>> {
        let places = self.guards.iter().map(|guard| &guard.place);
        // SAFETY: each write guard keeps its place writable, and its request in flight.
        let filled = unsafe { memory::scatter_to_gpu(places, &self.bytes) };
        self.bytes.clear();
        let guards = self.guards.drain(..);
        filled.map(|()| guards)
    }
}
