//! Small chunks on their way to a GPU. Waiting for a copy costs more than making it, so they wait
//! for theirs together.

use super::targets::Claim;
use crate::error::Result;
use crate::memory::{self, MAX_SCATTER_BYTES};
use crate::protocol::EAGER_LIMIT;

#[derive(Default)]
pub struct Gather {
    claims: Vec<Claim>,
    /// Those of each chunk in turn.
    bytes: Vec<u8>,
}

impl Gather {
    /// Such a chunk fits a reader's buffer whole, and its bytes may land in any order.
    pub fn takes(claim: &Claim) -> bool {
        let Claim { place, chunk, .. } = claim;
        place.on_gpu && !place.polled && (1..=EAGER_LIMIT).contains(&(chunk.len as usize))
    }

    pub fn is_empty(&self) -> bool {
        self.claims.is_empty()
    }

    pub fn has_room(&self, claim: &Claim) -> bool {
        self.bytes.len() + claim.chunk.len as usize <= MAX_SCATTER_BYTES
    }

    /// Keeps the chunk if `read` can supply its bytes.
    pub fn add(&mut self, claim: Claim, read: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let start = self.bytes.len();
        self.bytes.resize(start + claim.chunk.len as usize, 0);
        read(&mut self.bytes[start..]).inspect_err(|_| self.bytes.truncate(start))?;
        self.claims.push(claim);
        Ok(())
    }

    /// Puts the chunks in place, and gives back their claims in order.
    pub fn land(&mut self) -> Result<impl Iterator<Item = Claim>> {
        let places = self.claims.iter().map(|claim| &claim.place);
        // SAFETY: each claim covers its place.
        let filled = unsafe { memory::scatter_to_gpu(places, &self.bytes) };
        self.bytes.clear();
        let claims = self.claims.drain(..);
        filled.map(|()| claims)
    }
}
