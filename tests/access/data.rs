//! What arrives, and in which order.

use std::thread;
use std::time::Duration;

use braid::{Location, Permissions, Piece, RemoteMemory};
use testkit::{Case, KIB, MIB, PATIENCE, pattern};

use crate::everywhere;
use crate::rig::*;

/// Around the limits of a write that travels in its command, an eager message, and a segment.
const SIZES: [usize; 11] = [
    0,
    1,
    8,
    KIB,
    KIB + 1,
    8 * KIB + 1,
    64 * KIB + 1,
    MIB,
    4 * MIB,
    4 * MIB + 1,
    9 * MIB,
];

pub fn cases() -> Vec<Case> {
    everywhere![
        writes_and_reads_touch_only_their_bytes,
        changes_to_the_same_bytes_keep_their_order,
        a_read_sees_the_writes_before_it,
        a_scatter_fills_many_buffers,
        more_than_a_window_goes_both_ways_at_once,
        adds_from_many_threads_all_count,
        a_signal_comes_after_its_writes,
        a_rank_reaches_itself,
        the_target_need_not_connect,
        an_idle_connection_wakes,
        the_applications_own_memory_serves,
    ]
}

fn writes_and_reads_touch_only_their_bytes(pair: &Pair) {
    for size in SIZES {
        let bytes = pattern(size, size + 5);
        let (source, target) = (holding(&pair.a, &bytes), zeroed(&pair.b, size + 9));
        let (remote, echo) = (target.descriptor(), zeroed(&pair.a, size + 3));
        pair.forth.write(&remote, 7, &source, 5, size).unwrap();
        pair.flush();
        assert_holds(&target, &[&[0; 7], &bytes[5..], &[0; 2]].concat());
        pair.forth.read(&echo, 1, &remote, 7, size).unwrap();
        pair.flush();
        assert_holds(&echo, &[&[0], &bytes[5..], &[0; 2]].concat());
    }
}

/// Each write is shorter than the one before, and so would be quicker.
fn changes_to_the_same_bytes_keep_their_order(pair: &Pair) {
    let sizes = [6 * MIB, 100, 300 * KIB, 16 * KIB, 2 * KIB, 8];
    let sources = sizes.map(|size| holding(&pair.a, &pattern(size, size)));
    let (target, mut expected) = (zeroed(&pair.b, 6 * MIB), vec![0; 6 * MIB]);
    for source in &sources {
        let (size, offset) = (source.size(), 6 * MIB - source.size());
        pair.forth
            .write(&target.descriptor(), offset, source, 0, size)
            .unwrap();
        expected[offset..].copy_from_slice(&contents(source));
    }
    pair.flush();
    assert_holds(&target, &expected);
}

fn a_read_sees_the_writes_before_it(pair: &Pair) {
    let bytes = pattern(1, 8 * MIB);
    let (source, target) = (holding(&pair.a, &bytes), zeroed(&pair.b, 8 * MIB));
    let echo = zeroed(&pair.a, 64);
    write(&pair.forth, &target, &source, 8 * MIB);
    pair.forth
        .read(&echo, 0, &target.descriptor(), 8 * MIB - 64, 64)
        .unwrap();
    pair.flush();
    assert_holds(&echo, &bytes[8 * MIB - 64..]);
}

fn a_scatter_fills_many_buffers(pair: &Pair) {
    let bytes = pattern(2, MIB);
    let store = holding(&pair.b, &bytes);
    let buffers: Vec<_> = (0..600).map(|index| zeroed(&pair.a, index * 97)).collect();
    let piece = |(index, dst)| Piece {
        dst,
        dst_offset: 0,
        src_offset: index * 1501,
        size: index * 97,
    };
    let pieces: Vec<_> = buffers.iter().enumerate().map(piece).collect();
    pair.forth
        .read_scattered(&store.descriptor(), &pieces)
        .unwrap();
    pair.flush();
    for piece in pieces {
        assert_holds(piece.dst, &bytes[piece.src_offset..][..piece.size]);
    }
}

/// Each end's answers queue behind its own commands and payloads.
fn more_than_a_window_goes_both_ways_at_once(pair: &Pair) {
    const COUNT: usize = 5000;
    const SIZE: usize = KIB + 8;
    let bytes = [0, 1].map(|rank| pattern(rank, COUNT * SIZE));
    let ends = [(&pair.a, &pair.forth), (&pair.b, &pair.back)];
    let sources = [0, 1].map(|rank| holding(ends[rank].0, &bytes[rank]));
    let [written, read] = [(); 2].map(|()| ends.map(|(owner, _)| zeroed(owner, COUNT * SIZE)));
    on_threads(2, |rank| {
        let (own, peer, connection) = (rank as usize, 1 - rank as usize, ends[rank as usize].1);
        let [target, store] = [&written[peer], &sources[peer]].map(|it| it.descriptor());
        for at in (0..COUNT).map(|index| index * SIZE) {
            connection
                .write(&target, at, &sources[own], at, SIZE)
                .unwrap();
            connection.read(&read[own], at, &store, at, SIZE).unwrap();
        }
        connection.flush(PATIENCE).unwrap();
    });
    for rank in 0..2 {
        assert_holds(&written[rank], &bytes[1 - rank]);
        assert_holds(&read[rank], &bytes[1 - rank]);
    }
}

/// More than may be unfinished, so that callers wait for room.
fn adds_from_many_threads_all_count(pair: &Pair) {
    let counter = holding(&pair.b, &u64::MAX.to_le_bytes());
    let own = pair.b.connect(1, 0).wait(PATIENCE).unwrap();
    on_threads(4, |thread| {
        let connection = if thread == 0 { &own } else { &pair.forth };
        for _ in 0..30_000 {
            connection.atomic_add(&counter.descriptor(), 0, 3).unwrap();
        }
        connection.flush(PATIENCE).unwrap();
    });
    assert_eq!(word(&counter), 4 * 30_000 * 3 - 1);
}

fn a_signal_comes_after_its_writes(pair: &Pair) {
    let ([ours, theirs], [other, others_peer]) = (pair.semaphores(), pair.semaphores());
    for size in SIZES {
        let bytes = pattern(size, size);
        let (source, target) = (holding(&pair.a, &bytes), zeroed(&pair.b, size));
        write(&pair.forth, &target, &source, size);
        ours.signal().unwrap();
        theirs.wait(PATIENCE).unwrap();
        assert_holds(&target, &bytes);
    }
    others_peer.signal().unwrap();
    other.wait(PATIENCE).unwrap();
    assert_eq!(
        [ours, theirs, other, others_peer].map(|it| it.try_wait()),
        [false; 4]
    );
}

fn a_rank_reaches_itself(pair: &Pair) {
    let connection = pair.a.connect(0, 9).wait(PATIENCE).unwrap();
    assert_eq!((connection.remote_rank(), connection.tag()), (0, 9));
    let bytes = pattern(3, MIB);
    let source = holding(&pair.a, &bytes);
    let [target, echo] = [(); 2].map(|()| zeroed(&pair.a, MIB));
    write(&connection, &target, &source, MIB);
    read(&connection, &echo, &target, MIB);
    connection.flush(PATIENCE).unwrap();
    assert_holds(&echo, &bytes);
}

fn the_target_need_not_connect(pair: &Pair) {
    let (source, target) = (holding(&pair.a, b"unasked"), zeroed(&pair.b, 7));
    let remote = RemoteMemory::from_bytes(&target.descriptor().to_bytes()).unwrap();
    let connection = pair.a.connect(1, 5).wait(PATIENCE).unwrap();
    connection.write(&remote, 0, &source, 0, 7).unwrap();
    connection.flush(PATIENCE).unwrap();
    assert_holds(&target, b"unasked");
}

/// The pauses lie around the time after which a link is announced anew.
fn an_idle_connection_wakes(pair: &Pair) {
    let [ours, theirs] = pair.semaphores();
    for step in 0..60 {
        thread::sleep(Duration::from_micros(100 * step));
        let (from, to) = if step % 3 == 0 {
            (&theirs, &ours)
        } else {
            (&ours, &theirs)
        };
        from.signal().unwrap();
        to.wait(PATIENCE).unwrap();
    }
}

fn the_applications_own_memory_serves(pair: &Pair) {
    let (bytes, mut own) = (pattern(4, 100 * KIB), vec![0u8; 100 * KIB + 1]);
    let address = own[1..].as_mut_ptr().cast();
    // SAFETY: the vector is left alone until the registration is dropped.
    let target = unsafe {
        pair.b
            .register(address, 100 * KIB, Location::Host, Permissions::WRITE)
    };
    let target = target.unwrap();
    pair.b.send_memory(&target, 0, 3).unwrap();
    let remote = pair.a.recv_memory(1, 3).wait(PATIENCE).unwrap();
    assert_eq!(remote, target.descriptor());
    write(&pair.forth, &target, &holding(&pair.a, &bytes), 100 * KIB);
    pair.flush();
    drop(target);
    assert!(own[1..] == bytes && own[0] == 0);
}
