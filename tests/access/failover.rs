//! Every operation takes effect once, and signals stay behind their writes, while paths fail.

use std::fs;
use std::mem::ManuallyDrop;
use std::net::Shutdown;
use std::os::fd::FromRawFd;

use braid::Transport;
use socket2::Socket;
use testkit::mock::Fabric;
use testkit::process::set_env;
use testkit::{Case, KIB, Log, PATIENCE, case, cases, eventually, pattern};

use crate::rig::*;

const BLOCK: usize = 600 * KIB;
const ADDS: u64 = 50;

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        adapters_fall_silent_until_tcp_is_left,
        an_insisting_connection_waits_for_its_transport
    ];
    for transport in [Transport::Tcp, Transport::Shm] {
        all.push(case(format!("streams_are_cut::{transport}"), move || {
            streams_are_cut(transport)
        }));
    }
    all
}

/// Counts the failovers and the reconnections.
fn failovers() -> usize {
    let migrations = Log::of_this_process().migrations();
    migrations.iter().filter(|it| !it.back).count()
}

/// `disturb` is called in each round, once its operations have been started.
fn carry(pair: &Pair, rounds: usize, disturb: impl Fn(usize)) {
    let ([ours, theirs], counter) = (pair.semaphores(), zeroed(&pair.b, 8));
    let [source, echo] = [(); 2].map(|()| zeroed(&pair.a, BLOCK));
    let target = zeroed(&pair.b, BLOCK);
    for round in 0..rounds {
        let bytes = pattern(round, BLOCK);
        source.store(0, &bytes).unwrap();
        for part in 0..ADDS as usize {
            let (at, size) = (part * BLOCK / ADDS as usize, BLOCK / ADDS as usize);
            pair.forth
                .write(&target.descriptor(), at, &source, at, size)
                .unwrap();
            pair.forth.atomic_add(&counter.descriptor(), 0, 1).unwrap();
        }
        ours.signal().unwrap();
        read(&pair.forth, &echo, &target, BLOCK);
        disturb(round);
        theirs.wait(PATIENCE).unwrap();
        assert_holds(&target, &bytes);
        pair.flush();
        assert_holds(&echo, &bytes);
        assert_eq!(word(&counter), ADDS * (round as u64 + 1));
        assert!(!theirs.try_wait());
    }
}

fn streams_are_cut(transport: Transport) {
    set_env([("BRAID_TRANSPORTS", &transport.to_string())]);
    Log::capture_library();
    let inherited = sockets();
    let pair = Pair::new();
    carry(&pair, 6, |round| {
        if round % 2 == 1 {
            sockets()
                .into_iter()
                .filter(|fd| !inherited.contains(fd))
                .for_each(cut);
        }
    });
    assert_eq!(pair.forth.transport(), transport);
    assert!(failovers() >= 2);
}

fn sockets() -> Vec<i32> {
    let socket = |entry: fs::DirEntry| {
        let target = fs::read_link(entry.path()).ok()?;
        let fd = entry.file_name().to_str()?.parse().ok()?;
        target.to_str()?.starts_with("socket:").then_some(fd)
    };
    let entries = fs::read_dir("/proc/self/fd").unwrap();
    entries.flatten().filter_map(socket).collect()
}

/// Ends one of this process's own connections, if that is one.
fn cut(fd: i32) {
    // SAFETY: it is not closed here, and the calls on a number that has been closed only fail.
    let socket = ManuallyDrop::new(unsafe { Socket::from_raw_fd(fd) });
    if let Ok(copy) = socket.try_clone()
        && copy.is_listener().is_ok_and(|listens| !listens)
    {
        let _ = copy.shutdown(Shutdown::Both);
    }
}

fn adapters_fall_silent_until_tcp_is_left() {
    let fabric = Fabric::enter(&infiniband());
    set_env([("BRAID_PATH_TIMEOUT", "200ms")]);
    Log::capture_library();
    let pair = Pair::new();
    eventually("verbs", || pair.forth.transport() == Transport::Verbs);
    fabric.cut_after(ADAPTERS[0], 3 * BLOCK as u32 / 2);
    fabric.cut_after(ADAPTERS[1], 5 * BLOCK as u32 / 2);
    carry(&pair, 5, drop);
    assert_eq!(pair.transports(), [Transport::Tcp; 2]);
    assert!(failovers() >= 2);
    ADAPTERS.iter().for_each(|adapter| fabric.mend(adapter));
    eventually("verbs again", || pair.forth.transport() == Transport::Verbs);
    carry(&pair, 2, drop);
}

fn an_insisting_connection_waits_for_its_transport() {
    let fabric = Fabric::enter(&infiniband());
    let pair = Pair::new();
    let insisting = connect_over(&pair.a, 1, 1, Transport::Verbs);
    let counter = zeroed(&pair.b, 8);
    ADAPTERS
        .iter()
        .for_each(|adapter| fabric.take_down(adapter));
    insisting.atomic_add(&counter.descriptor(), 0, 1).unwrap();
    carry(&pair, 2, drop);
    assert_eq!(pair.forth.transport(), Transport::Tcp);
    assert_eq!(word(&counter), 0);
    fabric.bring_up(ADAPTERS[1]);
    insisting.flush(PATIENCE).unwrap();
    assert_eq!(insisting.transport(), Transport::Verbs);
    assert_eq!(word(&counter), 1);
}
