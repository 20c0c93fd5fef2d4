//! Moves a cache's blocks: rank 0 writes many of them to scattered places at rank 1, flushes once,
//! and reads them back. Rank 1 only registers its memory, and checks it at the end.

mod job;

use std::process::ExitCode;

use braid::{Bootstrap, Communicator, Permissions, Rendezvous};
use job::{TIMEOUT, check, pattern};

const BLOCKS: usize = 64;
const BLOCK: usize = 16 << 10;
const TAG: u32 = 0;

fn main() -> ExitCode {
    job::run(2, batch_transfer)
}

/// Returns the offset of a block at rank 1.
fn offset_of(block: usize) -> usize {
    block * 37 % BLOCKS * BLOCK
}

fn batch_transfer(bootstrap: &Rendezvous) -> job::Result<()> {
    let communicator = Communicator::new(bootstrap)?;
    let rounds = job::number("ROUNDS", 8)?.max(1);
    let blocks_of = |round: u32| pattern(round.into(), BLOCKS * BLOCK);
    match communicator.rank() {
        0 => {
            // The descriptor is plain bytes, and may be sent by any means.
            let remote = braid::RemoteMemory::from_bytes(&bootstrap.recv(1, TAG)?)?;
            let connection = communicator.connect(1, TAG).wait(TIMEOUT)?;
            let source = communicator.allocate(BLOCKS * BLOCK, Permissions::NONE)?;
            let echo = communicator.allocate(BLOCKS * BLOCK, Permissions::NONE)?;
            for round in 0..rounds {
                source.store(0, &blocks_of(round))?;
                for block in 0..BLOCKS {
                    connection.write(&remote, offset_of(block), &source, block * BLOCK, BLOCK)?;
                }
                // Reads come after the writes before them, so one flush serves both.
                for block in 0..BLOCKS {
                    connection.read(&echo, block * BLOCK, &remote, offset_of(block), BLOCK)?;
                }
                connection.flush(TIMEOUT)?;
                check(&echo, 0, &blocks_of(round))?;
            }
            let transport = connection.transport();
            println!("rank 0: {rounds} rounds were right, over {transport}");
            bootstrap.barrier()?;
        }
        1 => {
            let cache =
                communicator.allocate(BLOCKS * BLOCK, Permissions::READ | Permissions::WRITE)?;
            bootstrap.send(0, TAG, &cache.descriptor().to_bytes())?;
            bootstrap.barrier()?;
            for (block, bytes) in blocks_of(rounds - 1).chunks(BLOCK).enumerate() {
                check(&cache, offset_of(block), bytes)?;
            }
        }
        _ => bootstrap.barrier()?,
    }
    Ok(())
}
