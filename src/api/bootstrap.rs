//! How ranks exchange messages before they have a communicator.

use std::ops::RangeFrom;

use super::{Error, Result, allocation, check_job, check_rank};

/// The tags that are kept for [`Bootstrap`]'s own collective calls.
pub const RESERVED_TAGS: RangeFrom<u32> = 0xffff_ff00..;
const ALL_GATHER: u32 = u32::MAX - 1;
const BARRIER: u32 = u32::MAX;

/// Carries small blocking messages among the ranks of a job. [`Rendezvous`](super::Rendezvous) is
/// Braid's own implementation, and an application can use MPI or a key-value store instead. A
/// [`Communicator`](super::Communicator) needs only `rank`, `size` and one `all_gather`.
pub trait Bootstrap {
    /// Returns this process's rank, which is below [`size`](Self::size).
    fn rank(&self) -> u32;

    /// Returns the number of ranks in the job.
    fn size(&self) -> u32;

    /// Sends a message, and must not wait for the peer to receive it. Messages of one tag arrive in
    /// order. A rank may exit right after a collective call only if every message whose `send` has
    /// returned is sure to arrive.
    fn send(&self, peer: u32, tag: u32, bytes: &[u8]) -> Result<()>;

    /// Blocks until the next message with that tag has come from `peer`, and returns it.
    fn recv(&self, peer: u32, tag: u32) -> Result<Vec<u8>>;

    /// Returns the bytes of every rank, in the order of the ranks. Their lengths may differ.
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        all_gather_by_messages(self, bytes)
    }

    /// Returns once all ranks have called it.
    fn barrier(&self) -> Result<()> {
        check_job(self.rank(), self.size())?;
        self.barrier_among(&(0..self.size()).collect::<Vec<_>>())
    }

    /// Returns once all the listed ranks have called it. Each of them lists the same ranks, in any
    /// order, and ranks that share several barriers enter those in the same order.
    fn barrier_among(&self, ranks: &[u32]) -> Result<()> {
        let mut ranks = allocation::copy_of(ranks)?;
        ranks.sort_unstable();
        ranks.dedup();
        for &rank in &ranks {
            check_rank(rank, self.size() as usize)?;
        }
        let position = ranks.binary_search(&self.rank()).map_err(|_| {
            Error::argument(format!(
                "rank {} entered a barrier that does not list it",
                self.rank()
            ))
        })?;
        let (size, mut step) = (ranks.len(), 1);
        while step < size {
            self.send(ranks[(position + step) % size], BARRIER, &[])?;
            self.recv(ranks[(position + size - step) % size], BARRIER)?;
            step *= 2;
        }
        Ok(())
    }
}

pub(super) fn all_gather_by_messages(
    bootstrap: &(impl Bootstrap + ?Sized),
    bytes: &[u8],
) -> Result<Vec<Vec<u8>>> {
    check_job(bootstrap.rank(), bootstrap.size())?;
    let (rank, size) = (bootstrap.rank() as usize, bootstrap.size() as usize);
    // This holds the parts of the ranks from ours upwards, and each round doubles their number.
    let mut known = vec![allocation::copy_of(bytes)?];
    while known.len() < size {
        let (step, count) = (known.len(), known.len().min(size - known.len()));
        let (to, from) = ((rank + size - step) % size, (rank + step) % size);
        bootstrap.send(to as u32, ALL_GATHER, &encode(&known[..count])?)?;
        let message = bootstrap.recv(from as u32, ALL_GATHER)?;
        let parts = postcard::from_bytes::<Vec<&[u8]>>(&message).ok();
        let parts = parts.filter(|parts| parts.len() == count);
        for part in parts.ok_or_else(|| out_of_step(from))? {
            known.push(allocation::copy_of(part)?);
        }
    }
    known.rotate_right(rank);
    Ok(known)
}

fn encode(parts: &[Vec<u8>]) -> Result<Vec<u8>> {
    const LONGEST_VARINT: usize = 10;
    let parts_bytes: usize = parts.iter().map(|part| LONGEST_VARINT + part.len()).sum();
    let message = allocation::with_capacity(LONGEST_VARINT + parts_bytes)?;
    Ok(postcard::to_extend(parts, message).expect("bytes are plain data"))
}

fn out_of_step(rank: usize) -> Error {
    Error::usage(format!(
        "rank {rank} sent something else than its part of an all-gather; give all ranks the same \
         size, and keep off the reserved tags"
    ))
}
