//! Kernels that wait on a semaphore.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use braid::{ErrorKind, Transport};
use testkit::mock::Memory::Mapped;
use testkit::{Case, PATIENCE, assert_same, case, pattern};

use crate::kernel::{self, FOREVER, Kernel, Status};
use crate::rank::{Rank, TRANSPORTS, assert_fails, over};

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        case("the_header_is_cpp_too", kernel::the_header_is_cpp_too),
        over(Transport::Shm, "each_signal_is_taken_once", taken_once),
        over(Transport::Tcp, "a_killed_peer_releases_a_kernel", killed),
    ];
    cases.extend(TRANSPORTS.map(|it| over(it, "a_kernel_sees_the_write", sees_the_write)));
    cases
}

fn sees_the_write(rank: &Rank) {
    const LEN: usize = 700 << 10;
    let (pair, kernel) = (rank.pair(), (rank.number == 0).then(Kernel::load));
    let memory = pair.on_gpu(Mapped, &vec![0; LEN]);
    let remote = pair.swap(&memory);
    let semaphore = pair.semaphore();
    for round in 0..4 {
        if let Some(kernel) = &kernel {
            let handle = semaphore.device_handle().unwrap() as usize;
            assert_eq!((kernel.wait_for)(handle, 1000), Status::Timeout);
            semaphore.signal().unwrap();
            assert_eq!((kernel.wait_for)(handle, FOREVER), Status::Ok);
            assert_same(&pair.contents(&memory), &pattern(round, LEN));
        } else {
            semaphore.wait(PATIENCE).unwrap();
            memory.store(0, &pattern(round, LEN)).unwrap();
            pair.connection.write(&remote, 0, &memory, 0, LEN).unwrap();
            semaphore.signal().unwrap();
            pair.connection.flush(PATIENCE).unwrap();
        }
    }
}

/// Host threads and kernel threads contend for the same signals.
fn taken_once(rank: &Rank) {
    const SIGNALS: usize = 200_000;
    let pair = rank.pair();
    let semaphore = pair.semaphore();
    if rank.number == 1 {
        (0..SIGNALS).for_each(|_| semaphore.signal().unwrap());
        pair.connection.flush(PATIENCE).unwrap();
        return rank.meet();
    }
    let without_context = thread::scope(|scope| {
        let asker = scope.spawn(|| semaphore.device_handle().map(drop));
        asker.join().unwrap()
    });
    assert_fails(without_context, ErrorKind::InvalidUsage, "no CUDA context");
    let (kernel, handle) = (Kernel::load(), semaphore.device_handle().unwrap() as usize);
    let take = |on_host| match on_host {
        true => semaphore.try_wait(),
        false => (kernel.wait_for)(handle, 0) == Status::Ok,
    };
    rank.meet();
    assert!(take(true) && take(false));
    let taken = AtomicUsize::new(2);
    thread::scope(|scope| {
        for on_host in [true, false, true, false] {
            let (take, taken) = (&take, &taken);
            scope.spawn(move || {
                while take(on_host) {
                    taken.fetch_add(1, SeqCst);
                }
            });
        }
    });
    assert_eq!(taken.into_inner(), SIGNALS);
}

fn killed(rank: &Rank) {
    let pair = rank.pair();
    let semaphore = pair.semaphore();
    let handle = semaphore.device_handle().unwrap() as usize;
    semaphore.signal().unwrap();
    pair.connection.flush(PATIENCE).unwrap();
    rank.kill_rank_1();
    let kernel = Kernel::load();
    assert_eq!((kernel.wait_for)(handle, FOREVER), Status::Ok);
    assert_eq!((kernel.wait_for)(handle, FOREVER), Status::Failed);
    assert_fails(pair.connection.check(), ErrorKind::Remote, "with rank 1");
}
