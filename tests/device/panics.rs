//! A panic on the progress thread releases the kernels and streams that wait for it.

use braid::ErrorKind::{Remote, System};
use braid::Transport::Shm;
use braid::{DeviceQueue, QueueTables, Staging};
use testkit::process::FailPoints;
use testkit::{Case, PATIENCE};

use crate::end::End;
use crate::kernel::{FOREVER, Kernel, Status};
use crate::rank::{Rank, assert_fails, over};

/// Only a debug build has the fail points.
pub fn cases() -> Vec<Case> {
    if !cfg!(debug_assertions) {
        return Vec::new();
    }
    vec![
        over(Shm, "in_a_queue", in_a_queue),
        over(Shm, "in_a_semaphore", in_a_semaphore),
        over(Shm, "in_a_channel", in_a_channel),
    ]
}

fn in_a_queue(rank: &Rank) {
    let doing = "serving a device queue";
    let fail_points = FailPoints::enable();
    let pair = rank.pair();
    let semaphore = pair.semaphore();
    if rank.number == 0 {
        let tables = QueueTables {
            semaphores: std::slice::from_ref(&semaphore),
            ..QueueTables::default()
        };
        let kernel = Kernel::load();
        fail_points.panic_once_while(doing);
        let queue = DeviceQueue::new(&pair.connection, tables, 1).unwrap();
        let handle = queue.device_handle() as usize;
        // The second signal finds the queue full.
        (kernel.signal)(handle, 0);
        assert_eq!((kernel.signal)(handle, 0), Status::Failed);
        assert_fails(queue.flush(PATIENCE), System, doing);
        semaphore.signal().unwrap();
    } else {
        semaphore.wait(PATIENCE).unwrap();
        assert!(!semaphore.try_wait());
    }
    rank.meet();
}

fn in_a_semaphore(rank: &Rank) {
    let doing = "watching a semaphore";
    let fail_points = FailPoints::enable();
    let pair = rank.pair();
    let semaphore = pair.semaphore();
    rank.meet();
    if rank.number == 0 {
        fail_points.panic_once_while(doing);
        let handle = semaphore.device_handle().unwrap() as usize;
        assert_eq!((Kernel::load().wait_for)(handle, FOREVER), Status::Failed);
        assert_fails(semaphore.wait(PATIENCE), System, doing);
    }
    rank.meet();
}

fn in_a_channel(rank: &Rank) {
    let doing = "serving a channel";
    let fail_points = FailPoints::enable();
    let end = End::join(rank, Staging::Pinned);
    rank.meet();
    if rank.number == 0 {
        fail_points.panic_once_while(doing);
    }
    // Neither end sends, so only the failure can release the two streams.
    let kind = [System, Remote][rank.number as usize];
    assert_fails(end.exchange(&[], &[1]), kind, doing);
    rank.meet();
}
