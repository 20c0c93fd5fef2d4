//! Each fault is its own error, at the caller and at the owner, and changes no memory.

use braid::ErrorKind::*;
use braid::{Connection, Location, Memory, Permissions, Piece, RemoteMemory, Result};
use testkit::{Case, KIB, MIB, PATIENCE, cases, eventually, pattern};

use crate::everywhere;
use crate::rig::*;

const SIZE: usize = 5 * MIB;

pub fn cases() -> Vec<Case> {
    let mut all = everywhere![
        bounds_are_checked_at_both_ends,
        permissions_are_checked_at_both_ends,
        a_stale_descriptor_reaches_nothing,
        a_signal_does_not_vouch_for_a_refused_write,
    ];
    all.extend(cases![
        memory_must_be_the_right_ranks,
        one_bad_piece_stops_a_scatter,
        an_add_needs_an_aligned_word,
        bytes_that_are_no_descriptor,
        arguments_that_name_nothing,
    ]);
    all
}

/// It claims every permission and no end, so that only the owner can refuse it.
fn forged(memory: &Memory) -> RemoteMemory {
    let mut bytes = memory.descriptor().to_bytes();
    bytes[6] |= 7;
    bytes[24..].fill(0xff);
    RemoteMemory::from_bytes(&bytes).unwrap()
}

/// A write in its command, one of two segments, a read and an add, each ending at `end`.
fn each_access(
    remote: RemoteMemory,
    local: &Memory,
    end: usize,
) -> [impl Fn(&Connection) -> Result<()>; 4] {
    [0, 1, 2, 3].map(|kind| {
        move |connection: &Connection| match kind {
            0 => connection.write(&remote, end - 16, local, 0, 16),
            1 => connection.write(&remote, end - SIZE, local, 0, SIZE),
            2 => connection.read(local, 0, &remote, end - SIZE, SIZE),
            _ => connection.atomic_add(&remote, end - 8, 1),
        }
    })
}

fn assert_goes_on(pair: &Pair) {
    let bytes = pattern(9, 100 * KIB);
    let (source, target) = (holding(&pair.a, &bytes), zeroed(&pair.b, bytes.len()));
    let counter = zeroed(&pair.b, 8);
    write(&pair.forth, &target, &source, bytes.len());
    pair.forth.atomic_add(&counter.descriptor(), 0, 1).unwrap();
    pair.flush();
    pair.forth.check().unwrap();
    assert_holds(&target, &bytes);
    assert_eq!(word(&counter), 1);
}

fn bounds_are_checked_at_both_ends(pair: &Pair) {
    let bytes = pattern(1, SIZE);
    let (local, target) = (holding(&pair.a, &bytes), zeroed(&pair.b, SIZE));
    for end in [SIZE + 8, usize::MAX - 7] {
        for access in each_access(target.descriptor(), &local, end) {
            assert_fails(access(&pair.forth), OutOfBounds, "at rank 1");
        }
        for access in each_access(forged(&target), &local, end) {
            access(&pair.forth).unwrap();
            assert_fails(pair.forth.flush(PATIENCE), OutOfBounds, "the owner refused");
        }
    }
    let remote = target.descriptor();
    let outside = |outcome, part| assert_fails(outcome, OutOfBounds, part);
    let forth = &pair.forth;
    outside(forth.write(&remote, usize::MAX, &local, 0, 2), "at rank 1");
    outside(forth.write(&remote, 0, &local, 1, SIZE), "local");
    outside(forth.read(&local, SIZE, &remote, 0, 1), "local");
    outside(local.store(SIZE, &[0]), "local");
    assert_goes_on(pair);
    assert_holds(&target, &vec![0; SIZE]);
    assert_holds(&local, &bytes);
}

fn permissions_are_checked_at_both_ends(pair: &Pair) {
    let (read, write, atomic) = (Permissions::READ, Permissions::WRITE, Permissions::ATOMIC);
    let lacking = [
        ("write", read | atomic),
        ("write", read | atomic),
        ("read", write | atomic),
        ("atomic", read | write),
    ];
    let bytes = pattern(1, SIZE);
    let local = holding(&pair.a, &bytes);
    for (kind, (name, permissions)) in lacking.into_iter().enumerate() {
        let target = pair.b.allocate(SIZE, permissions).unwrap();
        let part = format!("the {name} permission");
        let access = |remote| each_access(remote, &local, SIZE)[kind](&pair.forth);
        assert_fails(access(target.descriptor()), PermissionDenied, &part);
        access(forged(&target)).unwrap();
        assert_fails(pair.forth.flush(PATIENCE), PermissionDenied, &part);
        assert_holds(&target, &vec![0; SIZE]);
    }
    assert_goes_on(pair);
    assert_holds(&local, &bytes);
}

/// The same bytes are registered again, and the old descriptor must not reach them.
fn a_stale_descriptor_reaches_nothing(pair: &Pair) {
    let (local, home) = (holding(&pair.a, &pattern(1, SIZE)), zeroed(&pair.b, SIZE));
    // SAFETY: `home` outlives both.
    let register = || unsafe {
        pair.b
            .register(home.as_ptr(), SIZE, Location::Host, Permissions::ALL)
    };
    let first = register().unwrap();
    let stale = first.descriptor();
    write(&pair.forth, &first, &zeroed(&pair.a, MIB), MIB);
    pair.flush();
    drop(first);
    let _second = register().unwrap();
    for access in each_access(stale, &local, SIZE) {
        access(&pair.forth).unwrap();
        eventually("the refusal", || pair.forth.check().is_err());
        assert_fails(pair.forth.flush(PATIENCE), StaleDescriptor, "deregistered");
    }
    assert_goes_on(pair);
    assert_holds(&home, &vec![0; SIZE]);
    assert_holds(&local, &pattern(1, SIZE));
}

fn a_signal_does_not_vouch_for_a_refused_write(pair: &Pair) {
    let ([ours, theirs], local) = (pair.semaphores(), zeroed(&pair.a, MIB));
    let stale = zeroed(&pair.b, MIB).descriptor();
    pair.forth.write(&stale, 0, &local, 0, MIB).unwrap();
    ours.signal().unwrap();
    assert_fails(pair.forth.flush(PATIENCE), StaleDescriptor, "");
    assert!(!theirs.try_wait());
    ours.signal().unwrap();
    pair.flush();
    assert_eq!([theirs.try_wait(), theirs.try_wait()], [true, false]);
}

fn memory_must_be_the_right_ranks() {
    let ([a, b, c], [stranger, strangers_peer]) = (communicators(), communicators());
    let (connection, local) = (a.connect(1, 0).wait(PATIENCE).unwrap(), zeroed(&a, SIZE));
    for (owner, kind, part) in [
        (&a, LocalAsRemote, "this rank's own"),
        (&c, WrongOwner, "rank 2's"),
    ] {
        for access in each_access(zeroed(owner, SIZE).descriptor(), &local, SIZE) {
            assert_fails(access(&connection), kind, part);
        }
    }
    let (target, foreign) = (zeroed(&b, 8), zeroed(&stranger, 8));
    assert_invalid(
        connection.write(&target.descriptor(), 0, &foreign, 0, 8),
        "another communicator",
    );
    assert_invalid(a.send_memory(&foreign, 1, 0), "another communicator");
    let twin = zeroed(&strangers_peer, 8);
    connection.atomic_add(&twin.descriptor(), 0, 1).unwrap();
    assert_fails(
        connection.flush(PATIENCE),
        StaleDescriptor,
        "another communicator",
    );
    assert_eq!([word(&target), word(&twin)], [0, 0]);
}

fn one_bad_piece_stops_a_scatter() {
    let pair = Pair::new();
    let (store, dst) = (holding(&pair.b, &[1; 64]), zeroed(&pair.a, 64));
    let pieces = [0, 57].map(|src_offset| Piece {
        dst: &dst,
        dst_offset: 0,
        src_offset,
        size: 8,
    });
    assert_fails(
        pair.forth.read_scattered(&store.descriptor(), &pieces),
        OutOfBounds,
        "piece 1",
    );
    pair.flush();
    assert_holds(&dst, &[0; 64]);
}

fn an_add_needs_an_aligned_word() {
    let pair = Pair::new();
    let home = zeroed(&pair.b, 32);
    assert_invalid(pair.forth.atomic_add(&home.descriptor(), 4, 1), "aligned");
    let address = home.as_ptr().wrapping_byte_add(4);
    // SAFETY: `home` outlives it.
    let askew = unsafe {
        pair.b
            .register(address, 16, Location::Host, Permissions::ALL)
    }
    .unwrap();
    pair.forth.atomic_add(&askew.descriptor(), 0, 1).unwrap();
    assert_invalid(pair.forth.flush(PATIENCE), "aligned");
    assert_holds(&home, &[0; 32]);
}

fn bytes_that_are_no_descriptor() {
    let [a] = communicators();
    let memory = a.allocate(77, Permissions::READ).unwrap();
    let good = memory.descriptor().to_bytes();
    assert_eq!(good[..16], *b"BRMD\x01\0\x01\0\0\0\0\0\0\0\0\0");
    assert_eq!(good[24..], 77u64.to_le_bytes());
    for bad in [
        &[][..],
        &good[..5],
        &good[..31],
        &good[1..],
        &[&good[..], &[0]].concat(),
    ] {
        assert_invalid(RemoteMemory::from_bytes(bad), "not a memory descriptor");
    }
    let newer = [&good[..4], &[2, 0], &[0; 60]].concat();
    assert_invalid(RemoteMemory::from_bytes(&newer), "version 2");
}

fn arguments_that_name_nothing() {
    let [a] = communicators();
    assert_invalid(a.connect(1, 0).wait(PATIENCE), "no rank 1");
    assert_invalid(a.recv_memory(u32::MAX, 0).wait(PATIENCE), "no rank");
    assert_fails(
        a.allocate(usize::MAX, Permissions::ALL),
        System,
        "cannot allocate",
    );
    let home = zeroed(&a, 8);
    // SAFETY: each is refused.
    let register =
        |address, len, location| unsafe { a.register(address, len, location, Permissions::ALL) };
    for (address, len) in [(std::ptr::null_mut(), 8), (home.as_ptr(), usize::MAX)] {
        assert_invalid(register(address, len, Location::Host), "not memory");
    }
    assert!(register(home.as_ptr(), 8, Location::Gpu).is_err());
    let on_no_device =
        |bootstrap: &LocalBootstrap| braid::Communicator::on_device(bootstrap, 99).map(drop);
    assert_invalid(with_bootstraps(1, on_no_device).remove(0), "no device 99");
}
