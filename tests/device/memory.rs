//! A connection's operations on GPU memory.

use braid::{Location, Memory, Permissions, Piece, Transport};
use testkit::mock::Memory::{self as Kind, Device, Mapped};
use testkit::{Case, PATIENCE, assert_same, pattern};

use crate::rank::{Pair, Rank, TRANSPORTS, over};

/// More than one message of a link.
const LEN: usize = (4 << 20) + 4104;
/// Offsets and sizes: inline, odd, and long.
const PARTS: [(usize, usize); 5] = [(0, 0), (0, 8), (9, 1), (11, 3001), (4099, LEN - 4099)];

type Run = fn(&Rank, Kind);

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (kind, label) in [(Mapped, "vmm"), (Device, "cuda_malloc")] {
        for (name, run) in [("copies", copies as Run), ("scatters_and_adds", scatters)] {
            let name = format!("{name}::{label}");
            cases.extend(TRANSPORTS.map(|it| over(it, &name, move |rank| run(rank, kind))));
        }
    }
    cases.push(over(
        Transport::CudaIpc,
        "a_peer_closes_cuda_malloc_memory_first",
        a_peer_closes_cuda_malloc_memory_first,
    ));
    cases
}

/// The application may free the memory once it is dropped, even if its connection ended before.
fn a_peer_closes_cuda_malloc_memory_first(rank: &Rank) {
    let pair = rank.pair();
    let kind = if rank.number == 0 { Device } else { Mapped };
    let memory = pair.on_gpu(kind, &pattern(0, LEN));
    let theirs = pair.swap(&memory);
    if rank.number == 0 {
        pair.connection.write(&theirs, 0, &memory, 0, LEN).unwrap();
        pair.connection.flush(PATIENCE).unwrap();
        (0..2).for_each(|_| rank.meet());
        pair.connection.abandon();
        drop(memory);
        rank.meet();
    } else {
        rank.meet();
        assert_eq!(rank.gpu.census().imports, 1);
        (0..2).for_each(|_| rank.meet());
        assert_eq!(rank.gpu.census().imports, 0);
    }
    rank.meet();
}

/// Writes and reads by both ranks at once, in each pairing of GPU and host memory that has a GPU.
fn copies(rank: &Rank, kind: Kind) {
    let pair = rank.pair();
    let [own, theirs] = [rank.number, rank.peer()].map(|it| pattern(it as usize, LEN));
    let (zeros, mut expected) = (vec![0; LEN], vec![0; LEN]);
    for (offset, size) in PARTS {
        expected[offset..][..size].copy_from_slice(&theirs[offset..][..size]);
    }
    for (from, to) in [
        (Some(kind), Some(kind)),
        (Some(kind), None),
        (None, Some(kind)),
    ] {
        let source = place(&pair, from, &own);
        let [written, read] = [(); 2].map(|()| place(&pair, to, &zeros));
        let (its_source, its_written) = (pair.swap(&source), pair.swap(&written));
        assert_eq!(its_source.location() == Location::Gpu, from.is_some());
        let connection = &pair.connection;
        for (at, size) in PARTS {
            connection
                .write(&its_written, at, &source, at, size)
                .unwrap();
            connection.read(&read, at, &its_source, at, size).unwrap();
        }
        connection.flush(PATIENCE).unwrap();
        assert_same(&contents(&pair, &read), &expected);
        rank.meet();
        assert_same(&contents(&pair, &written), &expected);
        if from.and(to).is_some() {
            rank.note_gpu_to_gpu();
        }
        assert_eq!(connection.transport(), rank.transport);
        rank.meet();
    }
}

fn scatters(rank: &Rank, kind: Kind) {
    const BUFFERS: usize = 48;
    const PIECE: usize = 5000;
    let (pair, len) = (rank.pair(), 2 * BUFFERS * PIECE);
    let source = place(&pair, None, &pattern(rank.number as usize, len));
    let (remote, expected) = (pair.swap(&source), pattern(rank.peer() as usize, len));
    let buffers = [(); BUFFERS].map(|()| pair.on_gpu(kind, &[0; 2 * PIECE + 1]));
    // Each buffer gets two neighbouring pieces, swapped and a byte apart.
    let piece = |index: usize| Piece {
        dst: &buffers[index / 2],
        dst_offset: (1 - index % 2) * (PIECE + 1),
        src_offset: index * PIECE,
        size: PIECE,
    };
    let pieces: Vec<_> = (0..2 * BUFFERS).map(piece).collect();
    pair.connection.read_scattered(&remote, &pieces).unwrap();
    pair.connection.flush(PATIENCE).unwrap();
    for (buffer, both) in buffers.iter().zip(expected.chunks(2 * PIECE)) {
        let expected = [&both[PIECE..], &[0], &both[..PIECE]].concat();
        assert_same(&pair.contents(buffer), &expected);
    }
    adds(&pair, kind);
}

/// An add comes after the write before it, and `store` and `load` reach the same bytes.
fn adds(pair: &Pair, kind: Kind) {
    let words = |words: [u64; 3]| words.map(u64::to_le_bytes).concat();
    let (source, target) = (pair.on_gpu(kind, &[0; 24]), pair.on_gpu(kind, &[0; 24]));
    source.store(0, &words([1, u64::MAX, 3])).unwrap();
    let (remote, connection) = (pair.swap(&target), &pair.connection);
    connection.write(&remote, 0, &source, 0, 24).unwrap();
    (0..50).for_each(|_| connection.atomic_add(&remote, 8, 2).unwrap());
    connection.flush(PATIENCE).unwrap();
    pair.rank.meet();
    assert_eq!(pair.contents(&target), words([1, 99, 3]));
    let mut loaded = [0; 9];
    target.load(8, &mut loaded).unwrap();
    assert_eq!(loaded, [99, 0, 0, 0, 0, 0, 0, 0, 3]);
}

/// On the host, unless a kind of GPU memory is given.
fn place(pair: &Pair, kind: Option<Kind>, bytes: &[u8]) -> Memory {
    if let Some(kind) = kind {
        return pair.on_gpu(kind, bytes);
    }
    let memory = pair.communicator.allocate(bytes.len(), Permissions::ALL);
    memory.inspect(|it| it.store(0, bytes).unwrap()).unwrap()
}

fn contents(pair: &Pair, memory: &Memory) -> Vec<u8> {
    if memory.location() == Location::Gpu {
        return pair.contents(memory);
    }
    let mut bytes = vec![0; memory.size()];
    memory.load(0, &mut bytes).unwrap();
    bytes
}
