//! Reads one link's stream of addresses, turns its frames into transfers, and reports them as done.

use std::sync::Arc;

use rtrb::Producer;

use super::{Import, Imports};
use crate::error::{Error, Result};
use crate::memory::{self, Region};
use crate::protocol::frame::{FRAME_BYTES, Frame};
use crate::protocol::{Buffer, Chunk};
use crate::sys::socket::Received;
use crate::sys::staging::{MAX_TRANSFERS, Transfer};
use crate::transport::stream::{Pipe, Targets, WriteGuard, broken, ended};

/// The size of the bounce buffer for a chunk that must pass through host memory.
const RELAY_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Batch {
    pub transfers: Vec<Transfer>,
    /// The import of every chunk that was read, so that no transfer is the last to hold a mapping.
    pub mappings: Vec<Arc<Import>>,
}

pub struct ChunkReader {
    pub pipe: Pipe,
    targets: Arc<Targets>,
    imports: Arc<Imports>,
    completions: Producer<Chunk>,
    inbox: [[u8; FRAME_BYTES]; MAX_TRANSFERS],
    buffered: usize,
    guards: Vec<WriteGuard>,
    relay: Vec<u8>,
}

impl ChunkReader {
    pub fn new(
        pipe: Pipe,
        targets: Arc<Targets>,
        imports: Arc<Imports>,
        completions: Producer<Chunk>,
    ) -> Self {
        Self {
            pipe,
            targets,
            imports,
            completions,
            inbox: [[0; FRAME_BYTES]; MAX_TRANSFERS],
            buffered: 0,
            guards: Vec::with_capacity(MAX_TRANSFERS),
            relay: Vec::new(),
        }
    }

    /// Adds the chunks that have come to a batch that is not full, each under `tag`. If any bytes
    /// came, returns true, and [`ChunkReader::deliver`] must then follow the batch.
    pub fn collect(&mut self, batch: &mut Batch, tag: usize) -> Result<bool> {
        let room = self.inbox[..MAX_TRANSFERS - batch.transfers.len()].as_flattened_mut();
        let received = self.pipe.receive(&mut room[self.buffered..]);
        let end = match received.map_err(broken)? {
            Received::Bytes(count) => self.buffered + count,
            Received::Nothing => return Ok(false),
            Received::End => return Err(ended()),
        };
        for index in 0..end / FRAME_BYTES {
            let (chunk, share, address) = match Frame::decode(self.inbox[index])? {
                Frame::Mapped(chunk, share, address) => (chunk, share, address),
                other => return Err(other.misplaced()),
            };
            let (import, from) = self.imports.locate(share, address, chunk.len)?;
            let mapping = import.mapping.clone();
            batch.mappings.push(import);
            let guard = self.targets.begin_write(chunk)?;
            let transfer = Transfer {
                mapping,
                from,
                to: guard.place.address,
                len: chunk.len,
                polled: guard.place.polled,
                tag,
                is_revoked: false.into(),
            };
            // SAFETY: the write guard keeps the buffer's request in flight.
            let stager = unsafe { Region::of(&guard.place) }.and_then(Region::stager);
            if stager.is_some_and(|stager| transfer.can_copy_directly(stager)) {
                batch.transfers.push(transfer);
            } else {
                self.relay(&transfer, &guard.place)?;
            }
            self.guards.push(guard);
        }
        self.buffered = end % FRAME_BYTES;
        (self.inbox.as_flattened_mut()).copy_within(end - self.buffered..end, 0);
        Ok(true)
    }

    pub fn deliver(&mut self) -> Result<()> {
        for guard in self.guards.drain(..) {
            self.imports.count(guard.chunk.len);
            let pushed = self.completions.push(self.targets.end_write(guard));
            pushed.map_err(|_| Error::violation("too many chunks at once"))?;
        }
        Ok(())
    }

    fn relay(&mut self, transfer: &Transfer, place: &Buffer) -> Result<()> {
        if self.pipe.is_revoked() {
            return Err(Error::source_revoked());
        }
        let len = transfer.len as usize;
        self.relay.resize(RELAY_BYTES, 0);
        for offset in (0..len).step_by(RELAY_BYTES) {
            let bytes = &mut self.relay[..RELAY_BYTES.min(len - offset)];
            // SAFETY: `Imports::locate` has checked that the source lies within the mapping.
            unsafe { transfer.mapping.read(transfer.from + offset as u64, bytes) }?;
            if self.pipe.is_revoked() {
                return Err(Error::source_revoked());
            }
            // SAFETY: the caller holds the place's write guard, and this part is within the place.
            unsafe { memory::write_buffer(place, offset, bytes) }?;
        }
        Ok(())
    }
}
