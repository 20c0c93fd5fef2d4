//! The memory for the sender's copies of eager messages that travel on bulk streams.

use std::collections::VecDeque;
use std::ops::Range;

use super::{BLOCK_BYTES, PagedBytes, eager_cost};

/// A pool of equal blocks, which can grow and shrink while messages are in flight. Messages are
/// freed in the order in which they were taken, and none spans two blocks.
#[derive(Default)]
pub struct Blocks {
    used: VecDeque<Block>,
    /// The number of the oldest block in use.
    first: u64,
    /// The block that was freed last is taken first, so that few pages are ever touched.
    free: Vec<PagedBytes>,
    /// How many blocks may be in use.
    limit: usize,
}

struct Block {
    bytes: PagedBytes,
    messages: u32,
}

/// Where a message lies in the pool.
#[derive(Clone)]
pub struct Place {
    block: u64,
    range: Range<usize>,
}

impl Blocks {
    pub fn count(&self) -> usize {
        self.used.len() + self.free.len()
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Allocates or frees blocks. Those in use stay until a later call.
    pub fn resize(&mut self, count: usize) {
        self.limit = count;
        let spare = count.saturating_sub(self.used.len());
        self.free
            .resize_with(spare, || PagedBytes::with_capacity(BLOCK_BYTES));
        self.free.reserve(self.used.len());
        self.used.reserve(spare);
    }

    pub fn has_room(&self, len: usize) -> bool {
        let has_block = self.used.len() < self.limit;
        len <= BLOCK_BYTES && (has_block || self.used.len() == self.limit && self.fits_last(len))
    }

    /// Takes `len` bytes. The caller has checked [`Blocks::has_room`].
    pub fn take(&mut self, len: usize) -> Place {
        if !self.fits_last(len) {
            self.used.push_back(Block {
                bytes: self.free.pop().expect("the caller has found room"),
                messages: 0,
            });
        }
        let index = self.used.len() - 1;
        let block = &mut self.used[index];
        let range = block.bytes.len()..block.bytes.len() + len;
        block.bytes.append(eager_cost(len));
        block.messages += 1;
        Place {
            block: self.first + index as u64,
            range,
        }
    }

    pub fn free_oldest(&mut self) {
        self.used[0].messages -= 1;
        if self.used[0].messages == 0 {
            self.first += 1;
            self.used[0].bytes.clear();
            self.free.extend(self.used.pop_front().map(|it| it.bytes));
        }
    }

    pub fn get(&self, place: &Place) -> &[u8] {
        &self.used[(place.block - self.first) as usize].bytes[place.range.clone()]
    }

    pub fn get_mut(&mut self, place: &Place) -> &mut [u8] {
        &mut self.used[(place.block - self.first) as usize].bytes[place.range.clone()]
    }

    fn fits_last(&self, len: usize) -> bool {
        (self.used.back()).is_some_and(|block| block.bytes.len() + eager_cost(len) <= BLOCK_BYTES)
    }
}
