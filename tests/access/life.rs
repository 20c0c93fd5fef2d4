//! Set-up, waiting, and endings.

use std::thread;
use std::time::Duration;

use braid::ErrorKind::*;
use braid::{Permissions, Semaphore, Transport};
use testkit::mock::{Call, Fabric};
use testkit::process::{exit_at_once, set_env};
use testkit::{Case, MIB, PATIENCE, cases, eventually, pattern, procfs};

use crate::everywhere;
use crate::rig::*;

pub fn cases() -> Vec<Case> {
    let mut all = everywhere![
        an_idle_progress_thread_sleeps,
        dropping_memory_waits_for_its_operations,
        a_peer_that_leaves_is_heard_out,
    ];
    all.extend(cases![
        a_mesh_is_asked_for_first_and_awaited_after,
        a_connection_may_insist_on_a_transport,
        both_ends_must_insist_alike,
        a_timeout_loses_nothing,
        what_is_given_up_keeps_the_pairs_right,
        abandoning_a_connection_releases_a_wait_for_room,
        memory_that_is_stuck_in_flight_ends_its_connection,
        memory_that_cannot_be_pinned_fails_one_operation,
        links_share_the_pins_of_host_memory,
        nothing_is_left_at_the_end,
        a_forked_child_is_refused_and_harms_nothing,
    ]);
    all
}

fn an_idle_progress_thread_sleeps(pair: &Pair) {
    let [ours, theirs] = pair.semaphores();
    ours.signal().unwrap();
    theirs.wait(PATIENCE).unwrap();
    // Its answer comes long before its payload has landed.
    let (local, store) = (zeroed(&pair.a, 32 * MIB), zeroed(&pair.b, 32 * MIB));
    read(&pair.forth, &local, &store, 32 * MIB);
    pair.flush();
    let status = || {
        let thread = procfs::threads_named("braid-agent").pop().unwrap();
        [
            "State",
            "voluntary_ctxt_switches",
            "nonvoluntary_ctxt_switches",
        ]
        .map(|key| thread.status(key))
        .concat()
    };
    eventually("the progress thread to sleep", || {
        let before = status();
        thread::sleep(Duration::from_millis(150));
        before.contains("sleeping") && status() == before
    });
}

fn dropping_memory_waits_for_its_operations(pair: &Pair) {
    let (bytes, target) = (pattern(1, 8 * MIB), zeroed(&pair.b, 8 * MIB));
    write(&pair.forth, &target, &holding(&pair.a, &bytes), 8 * MIB);
    pair.flush();
    assert_holds(&target, &bytes);
}

fn a_peer_that_leaves_is_heard_out(_: &Pair) {
    let pair = Pair::new();
    let ([ours, theirs], Pair { a, b, forth, back }) = (pair.semaphores(), pair);
    let (bytes, target) = (pattern(1, MIB), zeroed(&b, MIB));
    let source = holding(&a, &bytes);
    a.send_memory(&source, 1, 0).unwrap();
    write(&forth, &target, &source, MIB);
    ours.signal().unwrap();
    drop((a, forth, ours, source));

    eventually("the end", || back.check().is_err());
    theirs.wait(PATIENCE).unwrap();
    assert_holds(&target, &bytes);
    assert_eq!(b.recv_memory(0, 0).wait(PATIENCE).unwrap().size(), MIB);
    back.flush(PATIENCE).unwrap();
    assert_fails(theirs.wait(PATIENCE), Remote, "with rank 0");
    assert_fails(theirs.signal(), Remote, "closed the connection or exited");
    assert_fails(b.recv_memory(0, 0).wait(PATIENCE), Remote, "with rank 0");
    assert_fails(b.connect(0, 1).wait(PATIENCE), Remote, "no listener");
}

/// One thread does it for all ranks, so nothing may wait for a peer's call.
fn a_mesh_is_asked_for_first_and_awaited_after() {
    let ranks = communicators::<5>();
    let memories = ranks.each_ref().map(|rank| zeroed(rank, 8));
    let mut asked = Vec::new();
    for (rank, memory) in ranks.iter().zip(&memories) {
        for peer in (0..5).rev() {
            asked.push((
                rank.rank(),
                rank.connect(peer, 7),
                rank.recv_memory(peer, 7),
            ));
            rank.send_memory(memory, peer, 7).unwrap();
        }
    }
    for (rank, connection, remote) in asked {
        let (connection, remote) =
            futures_lite::future::block_on(async { (connection.await, remote.await) });
        let (connection, remote) = (connection.unwrap(), remote.unwrap());
        connection.atomic_add(&remote, 0, 1 << rank).unwrap();
        connection.flush(PATIENCE).unwrap();
    }
    assert_eq!(memories.each_ref().map(word), [31; 5]);
}

fn a_connection_may_insist_on_a_transport() {
    let fabric = Fabric::enter(&testkit::rig::infiniband());
    set_env([("BRAID_TRANSPORTS", "verbs,tcp,shm")]);
    let pair = Pair::new();
    assert_eq!(pair.forth.transport(), Transport::Shm);
    let (source, target) = (holding(&pair.a, &pattern(1, MIB)), zeroed(&pair.b, MIB));
    for (tag, transport) in (1..).zip([Transport::Tcp, Transport::Shm, Transport::Verbs]) {
        let connection = connect_over(&pair.a, 1, tag, transport);
        write(&connection, &target, &source, MIB);
        connection.flush(PATIENCE).unwrap();
        let back = connect_over(&pair.b, 0, tag, transport);
        assert_eq!([connection.transport(), back.transport()], [transport; 2]);
        let is_pinned = fabric.calls("reg_mr").iter().any(is_of_a_window);
        assert_eq!(is_pinned, transport == Transport::Verbs);
    }
    let lacking = pair.a.connect_over(1, 9, Transport::CudaIpc).wait(PATIENCE);
    assert_fails(lacking, InvalidUsage, "insists on cuda-ipc");
}

fn is_of_a_window(registration: &Call) -> bool {
    registration.number("length") == MIB as u64
}

fn both_ends_must_insist_alike() {
    let [a, b] = communicators();
    a.connect_over(1, 0, Transport::Tcp).wait(PATIENCE).unwrap();
    assert_fails(b.connect(0, 0).wait(PATIENCE), InvalidUsage, "tcp and none");
    // Asked at once, neither may be left waiting for the other's link.
    let both = [a.connect_over(1, 1, Transport::Tcp), b.connect(0, 1)];
    let kinds = both.map(|mut it| it.wait(PATIENCE).err().map(|error| error.kind()));
    assert!(
        kinds.contains(&Some(InvalidUsage)) && !kinds.contains(&Some(Timeout)),
        "{kinds:?}"
    );
}

fn a_timeout_loses_nothing() {
    let (fabric, pair, moment) = held_pair();
    let [ours, theirs] = pair.semaphores();
    let (source, target) = (holding(&pair.a, &pattern(1, MIB)), zeroed(&pair.b, MIB));
    let (mut lonely, mut expected) = (Semaphore::new(&pair.forth), pair.a.recv_memory(1, 0));
    assert_fails(lonely.wait(moment), Timeout, "semaphore");
    assert_fails(expected.wait(Duration::ZERO), Timeout, "memory from rank 1");
    assert_fails(pair.a.recv_memory(1, 1).wait(moment), Timeout, "tag 1");
    pair.flush();
    fabric.hold(true);
    write(&pair.forth, &target, &source, MIB);
    ours.signal().unwrap();
    assert_fails(
        pair.forth.flush(moment),
        Timeout,
        "2 operations with rank 1",
    );
    assert_fails(theirs.wait(moment), Timeout, "a signal from rank 0");
    fabric.hold(false);

    theirs.wait(Duration::MAX).unwrap();
    assert_holds(&target, &pattern(1, MIB));
    for tag in [0, 1] {
        pair.b.send_memory(&target, 0, tag).unwrap();
    }
    assert_eq!(expected.wait(Duration::MAX).unwrap(), target.descriptor());
    assert_fails(expected.wait(moment), InvalidUsage, "taken already");
    assert_eq!(
        pair.a.recv_memory(1, 1).wait(PATIENCE).unwrap(),
        target.descriptor()
    );
}

fn what_is_given_up_keeps_the_pairs_right() {
    let pair = Pair::new();
    drop([0, 1].map(|_| pair.a.recv_memory(1, 0)));
    for size in [1, 2] {
        pair.b.send_memory(&zeroed(&pair.b, size), 0, 0).unwrap();
        assert_eq!(
            pair.a.recv_memory(1, 0).wait(PATIENCE).unwrap().size(),
            size
        );
    }
    drop(Semaphore::new(&pair.forth));
    let _widowed = Semaphore::new(&pair.back).wait(PATIENCE).unwrap();
    let [ours, theirs] = pair.semaphores();
    ours.signal().unwrap();
    theirs.wait(PATIENCE).unwrap();
}

fn held_pair() -> (Fabric, Pair, Duration) {
    let fabric = verbs_alone(&testkit::rig::infiniband());
    set_env([("BRAID_PATH_TIMEOUT", "off")]);
    (fabric, Pair::new(), Duration::from_millis(30))
}

fn abandoning_a_connection_releases_a_wait_for_room() {
    let (fabric, pair, moment) = held_pair();
    let counter = zeroed(&pair.b, 8);
    let add = || pair.forth.atomic_add(&counter.descriptor(), 0, 1);
    fabric.hold(true);
    (0..1 << 16).for_each(|_| add().unwrap());
    thread::scope(|scope| {
        let waiting = scope.spawn(add);
        thread::sleep(moment);
        assert!(!waiting.is_finished());
        pair.forth.abandon();
        assert_fails(waiting.join().unwrap(), InvalidUsage, "abandoned");
    });
    fabric.hold(false);
    eventually("the peer to hear", || pair.back.check().is_err());
}

fn memory_that_is_stuck_in_flight_ends_its_connection() {
    let (fabric, pair, _) = held_pair();
    let bystander = pair.a.connect(1, 1).wait(PATIENCE).unwrap();
    let (local, target) = (zeroed(&pair.a, MIB), holding(&pair.b, &pattern(1, MIB)));
    read(&bystander, &local, &target, MIB);
    bystander.flush(PATIENCE).unwrap();
    fabric.hold(true);
    read(&pair.forth, &local, &target, MIB);
    drop(local);
    fabric.hold(false);
    assert_fails(
        pair.forth.flush(PATIENCE),
        InvalidUsage,
        "deregistered with a request in flight",
    );
    eventually("the peer to hear", || pair.back.check().is_err());
    bystander.atomic_add(&target.descriptor(), 0, 1).unwrap();
    bystander.flush(PATIENCE).unwrap();
}

fn memory_that_cannot_be_pinned_fails_one_operation() {
    let (fabric, pair, _) = held_pair();
    let [ours, theirs] = pair.semaphores();
    pair.flush();
    for (skip, kind) in [(0, System), (1, Remote)] {
        let (source, target) = (holding(&pair.a, &pattern(1, MIB)), zeroed(&pair.b, MIB));
        let write = || write(&pair.forth, &target, &source, MIB);
        fabric.fail("reg_mr", skip, 1, libc::ENOMEM);
        write();
        ours.signal().unwrap();
        assert_fails(pair.forth.flush(PATIENCE), kind, "ulimit -l");
        assert!(!theirs.try_wait());
        assert_holds(&target, &vec![0; MIB]);
        write();
        pair.flush();
        assert_holds(&target, &pattern(1, MIB));
    }
}

fn links_share_the_pins_of_host_memory() {
    let (fabric, pair, _) = held_pair();
    let (source, target) = (zeroed(&pair.a, MIB), zeroed(&pair.b, MIB));
    for tag in 0..4 {
        let connection = pair.a.connect(1, tag).wait(PATIENCE).unwrap();
        write(&connection, &target, &source, MIB);
        connection.flush(PATIENCE).unwrap();
    }
    let pins = || {
        let live = fabric.live("reg_mr", "dereg_mr");
        live.iter().filter(|call| is_of_a_window(call)).count()
    };
    assert_eq!(pins(), 2);
    drop((source, target));
    assert_eq!(pins(), 0);
}

fn nothing_is_left_at_the_end() {
    set_env([("BRAID_TRANSPORTS", "tcp,shm")]);
    let footprint = || (procfs::threads().len(), procfs::descriptors("self").len());
    let before = footprint();
    for _ in 0..3 {
        let pair = Pair::new();
        let [ours, theirs] = pair.semaphores();
        let (_unfinished, _unmet) = (pair.a.connect(1, 1), pair.a.recv_memory(1, 1));
        // What was made from a communicator keeps it open.
        drop(pair);
        ours.signal().unwrap();
        theirs.wait(PATIENCE).unwrap();
    }
    eventually("all to be gone", || footprint() == before);
}

fn a_forked_child_is_refused_and_harms_nothing() {
    let pair = Pair::new();
    let counter = zeroed(&pair.b, 8);
    let add = || pair.forth.atomic_add(&counter.descriptor(), 0, 1);
    // SAFETY: the child makes only the library's calls, and leaves by `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let outcomes = [
            add(),
            pair.forth.flush(PATIENCE),
            pair.a.allocate(8, Permissions::ALL).map(drop),
        ];
        let is_refused = outcomes
            .iter()
            .all(|it| it.as_ref().is_err_and(|it| it.kind() == InvalidUsage));
        drop((counter, pair));
        exit_at_once((!is_refused).into());
    }
    let mut status = -1;
    // SAFETY: `status` has room for the answer.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0);
    add().unwrap();
    pair.flush();
    assert_eq!(word(&counter), 1);
}
