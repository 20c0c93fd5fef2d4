//! What a channel delivers.

use std::thread;

use braid::{Staging, Transport};
use testkit::{Case, PATIENCE, assert_same, pattern};

use crate::end::{CHUNK, End, STAGINGS, synchronize};
use crate::rank::{Rank, TRANSPORTS, over};

const SIZES: [usize; 10] = [
    0,
    1,
    CHUNK - 1,
    CHUNK,
    CHUNK + 1,
    0,
    2 * CHUNK,
    2 * CHUNK + 1,
    5 * CHUNK - 3,
    1000,
];

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        over(Transport::Tcp, "ends_stage_differently", ends_differ),
        over(Transport::CudaIpc, "ends_stage_differently", ends_differ),
        over(Transport::Shm, "two_threads", two_threads),
        over(Transport::Shm, "two_streams", two_streams),
    ];
    for staging in STAGINGS {
        for transport in TRANSPORTS {
            let name = format!("delivers::{staging:?}");
            cases.push(over(transport, &name, move |rank| delivers(rank, staging)));
        }
        let name = format!("a_send_outlives_its_sender::{staging:?}");
        let run = move |rank: &Rank| a_send_outlives_its_sender(rank, staging);
        cases.push(over(Transport::Tcp, &name, run));
    }
    cases
}

fn delivers(rank: &Rank, staging: Staging) {
    let end = End::join(rank, staging);
    for (seed, size) in SIZES.into_iter().enumerate() {
        if rank.number == 0 {
            end.exchange(&[pattern(seed, size)], &[]).unwrap();
        } else {
            let received = end.exchange(&[], &[size]).unwrap();
            assert_same(&received[0], &pattern(seed, size));
        }
    }
    batches(rank, &end);
    if staging == Staging::Gpu {
        rank.note_gpu_to_gpu();
    }
    rank.meet();
}

/// Both send before they receive: far more than is staged, or than a stream's queue holds.
fn batches(rank: &Rank, end: &End) {
    let messages = |rank: u32| {
        let sizes = SIZES.into_iter().chain([(9 + 20 * rank as usize) * CHUNK]);
        let seeded = sizes.zip(100 * rank as usize..);
        Vec::from_iter(seeded.map(|(size, seed)| pattern(seed, size)))
    };
    let expected = messages(rank.peer());
    let sizes: Vec<_> = expected.iter().map(Vec::len).collect();
    let received = end.exchange(&messages(rank.number), &sizes).unwrap();
    for (found, expected) in received.iter().zip(&expected) {
        assert_same(found, expected);
    }
    end.exchange(&[], &[]).unwrap();
}

fn ends_differ(rank: &Rank) {
    let staging = [Staging::Host, Staging::Gpu][rank.number as usize];
    batches(rank, &End::join(rank, staging));
}

fn a_send_outlives_its_sender(rank: &Rank, staging: Staging) {
    let (end, message) = (End::join(rank, staging), pattern(1, 2 * CHUNK));
    if rank.number == 1 {
        end.exchange(std::slice::from_ref(&message), &[]).unwrap();
    }
    rank.kill_rank_1();
    assert_same(&end.exchange(&[], &[message.len()]).unwrap()[0], &message);
    end.channel.check().unwrap();
}

fn two_threads(rank: &Rank) {
    let (channel, size) = (End::join(rank, Staging::Host).channel, 20 * CHUNK);
    let (sent, mut received) = (pattern(rank.number as usize, size), vec![0; size]);
    thread::scope(|scope| {
        scope.spawn(|| channel.recv(&mut received, PATIENCE).unwrap());
        channel.send(&sent, PATIENCE).unwrap();
    });
    assert_same(&received, &pattern(rank.peer() as usize, size));
}

/// Transfers keep the order of their calls, and a send carries what its buffer holds when its stream
/// comes to it.
fn two_streams(rank: &Rank) {
    let (end, size) = (End::join(rank, Staging::Pinned), CHUNK + 5);
    let (slow, fast) = (end.stream, rank.gpu.create_stream());
    let first = end.upload(&vec![0; size]);
    let second = end.upload(&pattern(2 + rank.number as usize, size));
    slow.hold(true);
    for (stream, buffer) in [(slow, first), (fast, second)] {
        match rank.number {
            // SAFETY: the streams and buffers last as long as the process.
            0 => unsafe { end.channel.send_on(stream.handle(), buffer) }.unwrap(),
            // SAFETY: as above.
            _ => unsafe { end.channel.recv_on(stream.handle(), buffer) }.unwrap(),
        }
    }
    rank.meet();
    assert!(!fast.is_idle());
    if rank.number == 0 {
        rank.gpu.write(first.address.cast(), &pattern(1, size));
    }
    slow.hold(false);
    [slow, fast].into_iter().for_each(synchronize);
    end.channel.check().unwrap();
    assert_same(&end.download(&first), &pattern(1, size));
    assert_same(&end.download(&second), &pattern(2, size));
}
