//! Loads shards from a server: every other rank reads pieces of rank 0's host memory into buffers
//! of its own, with one call. The buffers could as well be on a GPU.

mod job;

use std::process::ExitCode;

use braid::{Bootstrap, Communicator, Permissions, Piece, Rendezvous};
use job::{TIMEOUT, check, pattern};

const STORE: usize = 8 << 20;
const BUFFERS: usize = 64;
const PIECE: usize = 32 << 10;
const TAG: u32 = 0;

fn main() -> ExitCode {
    job::run(3, scatter_get)
}

fn scatter_get(bootstrap: &Rendezvous) -> job::Result<()> {
    let communicator = Communicator::new(bootstrap)?;
    let (rank, contents) = (communicator.rank(), pattern(0, STORE));
    if rank == 0 {
        let store = communicator.allocate(STORE, Permissions::READ)?;
        store.store(0, &contents)?;
        for peer in 1..communicator.size() {
            communicator.send_memory(&store, peer, TAG)?;
        }
        // The store must stay registered until all have read.
        return Ok(bootstrap.barrier()?);
    }

    let mut connection = communicator.connect(0, TAG);
    let mut store = communicator.recv_memory(0, TAG);
    let (connection, store) = (connection.wait(TIMEOUT)?, store.wait(TIMEOUT)?);
    let buffers = (0..BUFFERS).map(|_| communicator.allocate(PIECE, Permissions::NONE));
    let buffers = buffers.collect::<braid::Result<Vec<_>>>()?;
    let rounds = job::number("ROUNDS", 8)?;
    for round in 0..rounds as usize {
        let piece = |(index, dst)| Piece {
            dst,
            dst_offset: 0,
            src_offset: (round * BUFFERS + index + rank as usize) * 1_000_003 % (STORE - PIECE),
            size: PIECE,
        };
        let pieces: Vec<_> = buffers.iter().enumerate().map(piece).collect();
        connection.read_scattered(&store, &pieces)?;
        connection.flush(TIMEOUT)?;
        for piece in &pieces {
            check(piece.dst, 0, &contents[piece.src_offset..][..PIECE])?;
        }
    }
    let transport = connection.transport();
    println!("rank {rank}: {rounds} rounds were right, over {transport}");
    Ok(bootstrap.barrier()?)
}
