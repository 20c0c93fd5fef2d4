//! Descriptors, ports or threads are too few for every bulk stream and worker, and the job goes on.

use std::fs::File;
use std::thread;

use nccl_plugin_host::{RecvComm, SendComm, log};
use testkit::procfs::threads_named;
use testkit::{A_WHILE, KIB, Log, MIB, eventually, namespace, until};

use crate::case::Case;
use crate::endpoint::Loopback;
use crate::process::{limit_address_space, limit_descriptors};
use crate::rank::{End, Rank, logged};
use crate::seccomp;
use crate::target::Target;

/// Stacks of this size let a limit on address space decide how many threads start. The limit on
/// processes would not bind root.
const STACK: (&str, usize) = ("1073741824", 1 << 30);

pub fn cases() -> Vec<Case> {
    let descriptors = || {
        [
            Case::pair(three_hundred_links_each_way_outgrow_a_soft_limit),
            Case::pair(|rank| fit_hard_limit(rank, 1024, 300))
                .named("three_hundred_links_each_way_fit_a_hard_limit"),
            Case::pair(|rank| fit_hard_limit(rank, 256, 38))
                .named("a_hard_limit_leaves_room_for_later_links_and_files"),
            Case::pair(a_receiver_alone_may_be_short_of_descriptors),
        ]
    };
    let ports = Case::alone(few_ports_go_to_new_links_and_their_end_is_named).isolated();
    let threads = || {
        [
            Case::pair(some_of_the_workers_will_do)
                .with("RUST_MIN_STACK", STACK.0)
                .needs(|| cfg!(sanitized).then_some("the sanitizer maps memory of its own")),
            Case::pair(|rank| do_without_threads(rank, !rank.receives))
                .named("a_sender_can_do_without_threads"),
            Case::pair(|rank| do_without_threads(rank, rank.receives))
                .named("a_receiver_can_do_without_threads"),
        ]
        .map(|case| {
            case.needs(|| (!seccomp::is_available()).then_some("an emulator enforces no limit"))
        })
    };
    let [_, sender, receiver] = threads();
    let with_workers = (descriptors().into_iter().chain([ports]).chain(threads()))
        .map(|case| case.with("NCCL_SOCKET_NTHREADS", "6").on([Target::Tcp]));
    let on_socket = descriptors().map(|case| case.on([Target::NcclSocket]));
    let on_verbs = [sender, receiver].map(|case| case.on([Target::VerbsMock]));
    with_workers.chain(on_socket).chain(on_verbs).collect()
}

/// Links that have each carried a large message, and stay open without their memory.
#[derive(Default)]
struct UsedLinks(Vec<SendComm>, Vec<RecvComm>);

impl UsedLinks {
    fn add(&mut self, rank: &Rank, receives: bool) {
        match rank.connect_as(receives, MIB) {
            End::Sender(sender) => {
                sender.send(MIB, 1);
                self.0.push(sender.release());
            }
            End::Receiver(receiver) => {
                receiver.receive(MIB, 1);
                self.1.push(receiver.release());
            }
        }
    }

    fn each_way(rank: &Rank, count: usize) -> Self {
        let mut links = Self::default();
        for _ in 0..count {
            links.add(rank, rank.receives);
            links.add(rank, !rank.receives);
        }
        links
    }

    /// Before it closes, the job must still be able to open files.
    fn close(self, rank: &Rank) {
        let files: Result<Vec<_>, _> = (0..32).map(|_| File::open("/dev/null")).collect();
        drop(files.unwrap());
        rank.meet();
        assert_eq!(logged("; paused "), []);
        self.0.into_iter().for_each(|comm| comm.close().unwrap());
        self.1.into_iter().for_each(|comm| comm.close().unwrap());
    }
}

/// Waits for Braid's warning, which must be its only one.
#[track_caller]
fn expect_warning(rank: &Rank, advice: &str) {
    if rank.target.is_braid() {
        until(advice, || logged(advice).pop());
        let warnings = Log::of_this_process().warnings();
        assert_eq!(warnings.len(), 1, "{warnings:?}");
    }
}

fn three_hundred_links_each_way_outgrow_a_soft_limit(rank: &Rank) {
    limit_descriptors(1024, None);
    UsedLinks::each_way(rank, 300).close(rank);
}

fn fit_hard_limit(rank: &Rank, limit: u64, count: usize) {
    limit_descriptors(limit, Some(limit));
    let links = UsedLinks::each_way(rank, count);
    expect_warning(rank, "ulimit -n");
    links.close(rank);
}

fn a_receiver_alone_may_be_short_of_descriptors(rank: &Rank) {
    if rank.receives {
        limit_descriptors(256, Some(256));
    }
    let mut links = UsedLinks::default();
    (0..76).for_each(|_| links.add(rank, rank.receives));
    if !rank.receives {
        expect_warning(rank, "ulimit -n");
    }
    links.close(rank);
}

fn few_ports_go_to_new_links_and_their_end_is_named(rank: &Rank) {
    const PORTS: usize = 64;
    let range = format!("40000 {}", 40000 + PORTS - 1);
    namespace::set_sysctl("ipv4/ip_local_port_range", range).unwrap();
    let mut links = Vec::new();
    while let Ok(ends) = rank.net().connect_to_self(0, 0) {
        let link = Loopback::of(ends, MIB);
        link.carry(MIB, 1);
        links.push(link);
        assert!(links.len() <= PORTS / 2);
    }
    assert!(links.len() >= PORTS / 3, "{} links", links.len());
    assert!(!logged("no port is free").is_empty(), "{:?}", log::lines());
    assert_eq!(logged("NCCL_SOCKET_IFNAME"), []);
    for link in links {
        link.finish(MIB, 2);
    }
    assert_eq!(logged("; paused "), []);
}

fn some_of_the_workers_will_do(rank: &Rank) {
    rank.net();
    limit_address_space(4 * STACK.1 + STACK.1 * 9 / 10);
    stream(rank);
    expect_warning(rank, "ulimit -u");
    let has_left_room = || (1..=3).contains(&threads_named("braid-tcp-").len());
    eventually("the spare workers to end", has_left_room);
}

fn do_without_threads(rank: &Rank, is_short: bool) {
    // The in-memory libibverbs starts its own threads with the first link.
    Loopback::new(rank.net(), KIB).close();
    if is_short {
        let have_ended = || threads_named("braid-setup").is_empty();
        eventually("the set-up threads to end", have_ended);
        seccomp::refuse_threads();
    }
    stream(rank);
    if is_short {
        expect_warning(rank, "ulimit -u");
    }
}

/// Large messages go on for long enough that the link opens its bulk streams and uses them.
fn stream(rank: &Rank) {
    let end = rank.connect(4 * MIB);
    for seed in 0..24 {
        end.carry(4 * MIB, seed);
        if seed == 0 {
            thread::sleep(A_WHILE);
        }
    }
    rank.finish(end);
    assert_eq!(logged("; paused "), []);
}
