//! An all-gather by hand: every rank writes its slice to all the others, and then signals them.

mod job;

use std::process::ExitCode;

use braid::{Bootstrap, Communicator, Permissions, Rendezvous, Semaphore};
use job::{TIMEOUT, check, pattern};

const SLICE: usize = 512 << 10;
const TAG: u32 = 0;

fn main() -> ExitCode {
    job::run(4, mesh_write)
}

fn mesh_write(bootstrap: &Rendezvous) -> job::Result<()> {
    let communicator = Communicator::new(bootstrap)?;
    let (rank, size) = (communicator.rank(), communicator.size());
    let memory = communicator.allocate(size as usize * SLICE, Permissions::WRITE)?;

    // Everything is asked for first and awaited after, so the order cannot deadlock.
    let mut asked = Vec::new();
    for peer in (0..size).filter(|&peer| peer != rank) {
        communicator.send_memory(&memory, peer, TAG)?;
        let connection = communicator.connect(peer, TAG);
        asked.push((connection, communicator.recv_memory(peer, TAG)));
    }
    let mut connected = Vec::new();
    for (mut connection, mut remote) in asked {
        let semaphore = Semaphore::new(&connection.wait(TIMEOUT)?);
        connected.push((semaphore, remote.wait(TIMEOUT)?));
    }
    let mut peers = Vec::new();
    for (mut semaphore, remote) in connected {
        peers.push((semaphore.wait(TIMEOUT)?, remote));
    }
    let semaphores = || peers.iter().map(|(semaphore, _)| semaphore);
    let signal_and_wait = || {
        semaphores().try_for_each(Semaphore::signal)?;
        semaphores().try_for_each(|semaphore| semaphore.wait(TIMEOUT))
    };

    let rounds = job::number("ROUNDS", 8)?;
    for round in 0..rounds {
        let slice_of = |rank: u32| pattern((round * size + rank).into(), SLICE);
        let offset = rank as usize * SLICE;
        memory.store(offset, &slice_of(rank))?;
        for (semaphore, remote) in &peers {
            let connection = semaphore.connection();
            connection.write(remote, offset, &memory, offset, SLICE)?;
        }
        signal_and_wait()?;
        for owner in 0..size {
            check(&memory, owner as usize * SLICE, &slice_of(owner))?;
        }
        // Nobody may write the next round until all have read this one.
        signal_and_wait()?;
    }

    for semaphore in semaphores() {
        let connection = semaphore.connection();
        connection.flush(TIMEOUT)?;
        if semaphore.try_wait() {
            return Err("a signal counted twice".into());
        }
        let (peer, transport) = (connection.remote_rank(), connection.transport());
        println!("rank {rank}: {rounds} rounds with rank {peer} were right, over {transport}");
    }
    Ok(bootstrap.barrier()?)
}
