//! One link's stream of addresses: turns its frames into transfers, and reports those when done.

use std::sync::Arc;

use rtrb::Producer;

use super::{Import, Imports};
use crate::error::{Error, Result};
use crate::memory::{self, Region};
use crate::protocol::frame::{FRAME_BYTES, Frame};
use crate::protocol::{Buffer, Chunk};
use crate::sys::socket::Received;
use crate::sys::staging::{MAX_TRANSFERS, Transfer};
use crate::transport::stream::{Claim, Pipe, Targets, broken, ended};

/// For a chunk that must pass through the host.
const RELAY_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Batch {
    pub transfers: Vec<Transfer>,
    /// Of every chunk that was looked at, so that no transfer is the last to hold its mapping.
    pub mappings: Vec<Arc<Import>>,
}

pub struct Inflow {
    pub pipe: Pipe,
    targets: Arc<Targets>,
    imports: Arc<Imports>,
    arrivals: Producer<Chunk>,
    inbox: [[u8; FRAME_BYTES]; MAX_TRANSFERS],
    buffered: usize,
    claims: Vec<Claim>,
    relay: Vec<u8>,
}

impl Inflow {
    pub fn new(
        pipe: Pipe,
        targets: Arc<Targets>,
        imports: Arc<Imports>,
        arrivals: Producer<Chunk>,
    ) -> Self {
        Self {
            pipe,
            targets,
            imports,
            arrivals,
            inbox: [[0; FRAME_BYTES]; MAX_TRANSFERS],
            buffered: 0,
            claims: Vec::with_capacity(MAX_TRANSFERS),
            relay: Vec::new(),
        }
    }

    /// Adds what has come to a batch that is not full, each under `tag`. Returns whether anything
    /// had; if so, [`Inflow::deliver`] must follow the batch.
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
            let claim = self.targets.claim(chunk)?;
            let transfer = Transfer {
                mapping,
                from,
                to: claim.place.address,
                len: chunk.len,
                polled: claim.place.polled,
                tag,
                is_revoked: false.into(),
            };
            // SAFETY: the claim keeps the buffer's request in flight.
            let stager = unsafe { Region::of(&claim.place) }.and_then(Region::stager);
            match stager.is_some_and(|stager| transfer.can_copy_directly(stager)) {
                true => batch.transfers.push(transfer),
                false => self.relay(&transfer, &claim.place)?,
            }
            self.claims.push(claim);
        }
        self.buffered = end % FRAME_BYTES;
        (self.inbox.as_flattened_mut()).copy_within(end - self.buffered..end, 0);
        Ok(true)
    }

    pub fn deliver(&mut self) -> Result<()> {
        for claim in self.claims.drain(..) {
            self.imports.count(claim.chunk.len);
            let pushed = self.arrivals.push(self.targets.release(claim));
            pushed.map_err(|_| Error::violation("too many chunks at once"))?;
        }
        Ok(())
    }

    fn relay(&mut self, transfer: &Transfer, place: &Buffer) -> Result<()> {
        if self.pipe.is_withdrawn() {
            return Err(Error::source_revoked());
        }
        let len = transfer.len as usize;
        self.relay.resize(RELAY_BYTES, 0);
        for offset in (0..len).step_by(RELAY_BYTES) {
            let bytes = &mut self.relay[..RELAY_BYTES.min(len - offset)];
            // SAFETY: the source was located.
            unsafe { transfer.mapping.read(transfer.from + offset as u64, bytes) }?;
            if self.pipe.is_withdrawn() {
                return Err(Error::source_revoked());
            }
            // SAFETY: a claim covers the place.
            unsafe { memory::write_buffer(place, offset, bytes) }?;
        }
        Ok(())
    }
}
