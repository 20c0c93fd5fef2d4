//! How ranks talk before they have a communicator.

use std::ops::RangeFrom;

use super::{Error, ErrorKind, Result, allocation, check_job, check_rank};

/// The tags that are kept for [`Bootstrap`]'s own collective calls.
pub const RESERVED_TAGS: RangeFrom<u32> = 0xffff_ff00..;
const ALL_GATHER: u32 = u32::MAX - 1;
const BARRIER: u32 = u32::MAX;

/// Small blocking messages among the ranks of a job. [`Rendezvous`](super::Rendezvous) is Braid's
/// own; an application can put MPI or a key-value store behind it instead. A
/// [`Communicator`](super::Communicator) needs only `rank`, `size` and one `all_gather`.
pub trait Bootstrap {
    fn rank(&self) -> u32;

    fn size(&self) -> u32;

    /// Must not wait for the peer to receive. Messages of one tag arrive in order. A rank may exit
    /// right after a collective call only if what `send` has returned from is sure to arrive.
    fn send(&self, peer: u32, tag: u32, bytes: &[u8]) -> Result<()>;

    fn recv(&self, peer: u32, tag: u32) -> Result<Vec<u8>>;

    /// Every rank's bytes, by rank. They may differ in length.
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        all_gather_by_messages(self, bytes)
    }

    fn barrier(&self) -> Result<()> {
        check_job(self.rank(), self.size())?;
        self.barrier_among(&(0..self.size()).collect::<Vec<_>>())
    }

    /// Returns once all those ranks have called it. Each lists the same ones, in any order, and
    /// ranks that share several barriers enter them in the same order.
    fn barrier_among(&self, ranks: &[u32]) -> Result<()> {
        let mut ranks = allocation::copy_of(ranks)?;
        ranks.sort_unstable();
        ranks.dedup();
        for &rank in &ranks {
            check_rank(rank, self.size() as usize)?;
        }
        let place = ranks.binary_search(&self.rank()).map_err(|_| {
            Error::argument(format!(
                "rank {} entered a barrier that does not list it",
                self.rank()
            ))
        })?;
        let (size, mut step) = (ranks.len(), 1);
        while step < size {
            self.send(ranks[(place + step) % size], BARRIER, &[])?;
            self.recv(ranks[(place + size - step) % size], BARRIER)?;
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
    // Those of the ranks from ours on. Each round doubles them.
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
    let message = format!(
        "rank {rank} sent something else than its part of an all-gather; give all ranks the same \
         size, and keep off the reserved tags"
    );
    Error::new(ErrorKind::InvalidUsage, message)
}
