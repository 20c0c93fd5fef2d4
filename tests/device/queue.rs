//! Kernels that start operations.

use std::time::Duration;
use std::{slice, thread};

use braid::ErrorKind::{InvalidArgument, OutOfBounds, Remote, StaleDescriptor, Timeout};
use braid::{DeviceQueue, Memory, QueueTables, RemoteMemory, Semaphore, Transport};
use testkit::mock::Memory::Mapped;
use testkit::{Case, PATIENCE, assert_same, eventually, pattern};

use crate::kernel::{FOREVER, Kernel, Status};
use crate::rank::{Pair, Rank, TRANSPORTS, assert_fails, over};

const CAPACITY: usize = 4;
const PIECE: usize = 3000;
const THREADS: usize = 3;
const PIECES_EACH: usize = 20;
const LEN: usize = THREADS * PIECES_EACH * PIECE;

/// Rank 0's kernels write their `memory` to rank 1's, which starts as zeros.
struct Rig<'a> {
    pair: Pair<'a>,
    memory: Memory,
    remote: RemoteMemory,
    semaphores: Vec<Semaphore>,
}

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        over(Transport::Tcp, "a_flush_waits", a_flush_waits),
        over(Transport::Tcp, "a_bad_entry_ends_it", a_bad_entry_ends_it),
        over(Transport::Shm, "a_refusal_ends_it", a_refusal_ends_it),
        over(Transport::Tcp, "a_killed_peer_ends_it", a_killed_peer),
        over(Transport::Shm, "bad_tables", bad_tables),
    ];
    cases.extend(TRANSPORTS.map(|it| over(it, "many_threads_write", many_threads_write)));
    cases
}

impl<'a> Rig<'a> {
    fn new(rank: &'a Rank) -> Self {
        let pair = rank.pair();
        let memory = match rank.number {
            0 => pair.on_gpu(Mapped, &pattern(0, LEN)),
            _ => pair.on_gpu(Mapped, &[0; LEN + 8]),
        };
        let semaphore = |_| pair.semaphore();
        Self {
            semaphores: (0..THREADS).map(semaphore).collect(),
            remote: pair.swap(&memory),
            memory,
            pair,
        }
    }

    fn queue(&self, remote: &[RemoteMemory]) -> (DeviceQueue, usize) {
        let tables = QueueTables {
            local: slice::from_ref(&self.memory),
            remote,
            semaphores: &self.semaphores,
        };
        let queue = DeviceQueue::new(&self.pair.connection, tables, CAPACITY).unwrap();
        let handle = queue.device_handle() as usize;
        (queue, handle)
    }

    /// Rank 1 counts the signals on the first semaphore, once all that rank 0 started is through.
    fn assert_signals(&self, count: usize) {
        if self.pair.rank.number == 0 {
            // Any refusal has been seen through the queue.
            let _ = self.pair.connection.flush(PATIENCE);
        }
        self.pair.rank.meet();
        let found = (0..).take_while(|_| self.semaphores[0].try_wait()).count();
        assert_eq!(found, count * self.pair.rank.number as usize);
    }
}

fn many_threads_write(rank: &Rank) {
    let (rig, expected) = (Rig::new(rank), pattern(0, LEN));
    let offset = |thread, piece| (thread * PIECES_EACH + piece) * PIECE;
    if rank.number == 1 {
        for (piece, thread) in (0..PIECES_EACH).flat_map(|it| (0..THREADS).map(move |t| (it, t))) {
            rig.semaphores[thread].wait(PATIENCE).unwrap();
            let start = offset(thread, piece);
            let found = rank
                .gpu
                .read(rig.memory.as_ptr().cast::<u8>().wrapping_add(start), PIECE);
            assert_same(&found, &expected[start..][..PIECE]);
        }
        rank.meet();
        assert_eq!(rig.pair.contents(&rig.memory)[LEN..], 15u64.to_le_bytes());
        rank.note_gpu_to_gpu();
        assert!(!rig.semaphores.iter().any(Semaphore::try_wait));
        return rank.meet();
    }
    let (kernel, (queue, handle)) = (Kernel::load(), rig.queue(&[rig.remote]));
    assert_eq!((kernel.flush_for)(handle, 0), Status::Ok);
    thread::scope(|scope| {
        for thread in 0..THREADS {
            let kernel = &kernel;
            scope.spawn(move || {
                for start in (0..PIECES_EACH).map(|piece| offset(thread, piece)) {
                    assert_eq!(
                        (kernel.write)(handle, 0, start, 0, start, PIECE),
                        Status::Ok
                    );
                    assert_eq!((kernel.signal)(handle, thread as u32), Status::Ok);
                }
                assert_eq!((kernel.add)(handle, 0, LEN, 5), Status::Ok);
                assert_eq!((kernel.flush_for)(handle, FOREVER), Status::Ok);
            });
        }
    });
    rank.meet();
    queue.flush(PATIENCE).unwrap();
    rank.meet();
}

/// A write cannot take effect while the copy out of its source is held.
fn a_flush_waits(rank: &Rank) {
    let rig = Rig::new(rank);
    if rank.number == 0 {
        let (kernel, (queue, handle)) = (Kernel::load(), rig.queue(&[rig.remote]));
        rank.gpu.hold_copies(true);
        assert_eq!((kernel.write)(handle, 0, 0, 0, 0, LEN), Status::Ok);
        eventually("the copy", || rank.gpu.held_waits() > 0);
        assert_eq!((kernel.flush_for)(handle, 1_000_000), Status::Timeout);
        assert_fails(queue.flush(Duration::ZERO), Timeout, "a queue's operations");
        rank.gpu.hold_copies(false);
        queue.flush(PATIENCE).unwrap();
    }
    rig.assert_signals(0);
    assert_same(&rig.pair.contents(&rig.memory)[..LEN], &pattern(0, LEN));
}

fn a_bad_entry_ends_it(rank: &Rank) {
    let rig = Rig::new(rank);
    let faults = [
        ([0, LEN, 0, 0], OutOfBounds, "entry 2: at rank 1"),
        ([0, 8, 0, LEN], OutOfBounds, "entry 2: in the local memory"),
        (
            [1, 8, 0, 0],
            InvalidArgument,
            "no remote memory 1 among the 1",
        ),
        (
            [0, 8, 7, 0],
            InvalidArgument,
            "no local memory 7 among the 1",
        ),
    ];
    if rank.number == 0 {
        let kernel = Kernel::load();
        for ([dst, dst_offset, src, src_offset], kind, text) in faults {
            let (queue, handle) = rig.queue(&[rig.remote]);
            assert_eq!((kernel.write)(handle, 0, 0, 0, 0, 8), Status::Ok);
            assert_eq!((kernel.signal)(handle, 0), Status::Ok);
            (kernel.write)(handle, dst as u32, dst_offset, src as u32, src_offset, 16);
            // One of these finds the queue full, and must be released.
            let signals = [(); CAPACITY + 1].map(|()| (kernel.signal)(handle, 0));
            assert_eq!(signals[CAPACITY], Status::Failed);
            assert_eq!((kernel.flush_for)(handle, FOREVER), Status::Failed);
            assert_fails(queue.check(), kind, text);
            assert_fails(queue.flush(PATIENCE), kind, text);
        }
        rig.pair.connection.check().unwrap();
    }
    rig.assert_signals(faults.len());
    if rank.number == 1 {
        let expected = [&pattern(0, 8)[..], &[0; LEN]].concat();
        assert_same(&rig.pair.contents(&rig.memory), &expected);
    }
}

/// Even if a flush on the host has had the owner take signals again.
fn a_refusal_ends_it(rank: &Rank) {
    let rig = Rig::new(rank);
    let stale = rig.pair.swap(&rig.pair.on_gpu(Mapped, &[0; 8]));
    rank.meet();
    if rank.number == 0 {
        let (kernel, (queue, handle)) = (Kernel::load(), rig.queue(&[stale]));
        assert_eq!((kernel.write)(handle, 0, 0, 0, 0, 8), Status::Ok);
        (kernel.signal)(handle, 0);
        eventually("the refusal", || {
            rig.pair.connection.flush(PATIENCE).is_err()
        });
        (kernel.signal)(handle, 0);
        assert_eq!((kernel.flush_for)(handle, FOREVER), Status::Failed);
        assert_fails(queue.check(), StaleDescriptor, "the owner refused");
    }
    rig.assert_signals(0);
}

fn a_killed_peer(rank: &Rank) {
    let rig = Rig::new(rank);
    let (queue, handle) = rig.queue(&[rig.remote]);
    rank.kill_rank_1();
    let kernel = Kernel::load();
    assert_eq!((kernel.write)(handle, 0, 0, 0, 0, LEN), Status::Ok);
    assert_eq!((kernel.flush_for)(handle, FOREVER), Status::Failed);
    assert_fails(queue.check(), Remote, "with rank 1");
}

fn bad_tables(rank: &Rank) {
    let (rig, other) = (Rig::new(rank), Rig::new(rank));
    let make = |tables, capacity| DeviceQueue::new(&rig.pair.connection, tables, capacity);
    let none = QueueTables::default();
    for capacity in [0, 3, 1 << 21] {
        assert_fails(make(none, capacity), InvalidArgument, "power of two");
    }
    let (local, semaphores) = (slice::from_ref(&other.memory), &other.semaphores);
    let outcome = make(QueueTables { local, ..none }, 1);
    assert_fails(outcome, InvalidArgument, "local memory 0");
    let outcome = make(QueueTables { semaphores, ..none }, 1);
    assert_fails(
        outcome,
        InvalidArgument,
        "semaphore 0 is another connection's",
    );
    rank.meet();
}
