//! Puts eager messages in order, and matches them with the posted buffers.

use super::{GrantState, Receiver, RecvMemory, SlotState};
use crate::error::{Error, Result};
use crate::migration::EagerMessage;
use crate::unexpected::Body;
use crate::{Buffer, EagerHeader, PathId, oversize};

impl<M: RecvMemory> Receiver<M> {
    /// Takes an eager message of the inline stream. It waits if its receive is not posted, or if an
    /// earlier message has yet to arrive on a bulk stream.
    pub fn on_eager(&mut self, header: EagerHeader, bytes: &[u8]) -> Result<()> {
        self.carried.bytes[0] += bytes.len() as u64;
        if self.unexpected.may_skip(&header)
            && let Some(slot) = self.slot_for(&header)
        {
            self.count_eager();
            let buffer = self.claim(slot, header.len)?;
            self.memory.copy(&buffer, bytes);
            self.unexpected.skip(bytes.len());
            self.fill(slot, header.len);
            return Ok(());
        }
        self.unexpected.push_inline(header, bytes)?;
        self.match_arrivals()
    }

    /// Like [`Receiver::on_eager`] for a bulk stream, where the message counts as a chunk.
    pub fn on_bulk_eager(&mut self, path: PathId, message: Box<EagerMessage>) -> Result<()> {
        self.count_chunk(path, message.header.len);
        self.acks_due = true;
        self.unexpected.push_bulk(message)?;
        self.match_arrivals()
    }

    /// The buffer that this message will fill, if the inline stream may write it there at once.
    /// The answer holds only until the receiver is told of anything else.
    pub fn place_of(&self, header: &EagerHeader) -> Option<Buffer> {
        let slot = self
            .slot_for(header)
            .filter(|_| header.number == self.unexpected.seen())?;
        let buffer = self.slots[slot].buffer;
        (header.len <= buffer.len && !buffer.on_gpu).then_some(buffer)
    }

    /// Takes an eager message that a stream has written to its buffer.
    pub fn on_eager_in_place(&mut self, path: PathId, header: EagerHeader) -> Result<()> {
        if header.is_bulk {
            self.count_chunk(path, header.len);
            self.acks_due = true;
        } else {
            self.carried.bytes[0] += u64::from(header.len);
        }
        self.unexpected.push_in_place(header)?;
        self.match_arrivals()
    }

    /// Sets how many blocks of eager messages the sender may have on its bulk streams.
    pub(crate) fn resize_window(&mut self, blocks: u32) {
        if blocks < self.unexpected.window_blocks() {
            self.memory.free_recycled();
        }
        self.unexpected.resize_window(blocks);
    }

    pub(crate) fn released_eager(&self) -> u64 {
        self.unexpected.released()
    }

    /// Whether bulk streams may carry eager messages.
    pub fn has_window(&self) -> bool {
        self.unexpected.window_blocks() > 0
    }

    /// Takes a message of a commit, unless a stream has brought it.
    pub(super) fn on_replayed(&mut self, message: EagerMessage) -> Result<()> {
        match message.header {
            header if header.len as usize != message.bytes.len() => {
                Err(Error::violation("an eager message of another length"))
            }
            header if self.unexpected.has_arrived(header.number) => Ok(()),
            header if !header.is_bulk => self.on_eager(header, &message.bytes),
            header => {
                self.carried.bytes[0] += u64::from(header.len);
                self.unexpected.push_bulk(Box::new(message))?;
                self.match_arrivals()
            }
        }
    }

    /// Moves a waiting message to the buffer of that slot.
    pub(super) fn deliver(&mut self, slot: u64, header: &EagerHeader) -> Result<()> {
        let buffer = self.claim(slot, header.len)?;
        let body = self.unexpected.take(header.number);
        if !matches!(body, Body::InPlace) {
            self.memory.copy(&buffer, self.unexpected.bytes(&body));
        }
        if let Body::Owned(message) = body {
            self.memory.recycle(message);
        }
        self.fill(slot, header.len);
        Ok(())
    }

    fn match_arrivals(&mut self) -> Result<()> {
        while let Some(header) = self.unexpected.advance() {
            self.count_eager();
            if let Some(slot) = self.slot_for(&header) {
                self.deliver(slot, &header)?;
            }
        }
        Ok(())
    }

    /// A link with a window is a long one, where a request for grants would cost far more than they.
    fn count_eager(&mut self) {
        self.eager_run = self.eager_run.saturating_add(1);
        let is_due = self.eager_run >= self.pause_after && !self.has_window();
        if is_due && self.granting == GrantState::On {
            self.granting = GrantState::Pausing;
        }
    }

    fn slot_for(&self, header: &EagerHeader) -> Option<u64> {
        let mut slots = self.slots.from(header.first_slot);
        let found = slots.find(|(_, slot)| {
            slot.tag == header.tag && matches!(slot.state, SlotState::Posted | SlotState::Granted)
        });
        found.map(|(number, _)| number)
    }

    /// Returns the slot's buffer, once no path may write it.
    fn claim(&mut self, slot: u64, len: u32) -> Result<Buffer> {
        let buffer = self.slots[slot].buffer;
        if len > buffer.len {
            return Err(oversize(len, buffer.len));
        }
        if buffer.on_gpu {
            return Err(Error::usage(
                "a GPU buffer was posted on a device that does not offer to take them; set \
                 BRAID_GPU_DIRECT=on",
            ));
        }
        if self.slots[slot].state == SlotState::Granted {
            self.memory.seal(slot, 0)?;
        }
        Ok(buffer)
    }
}
