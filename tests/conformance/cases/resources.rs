//! The plugin as a guest in the process: threads, descriptors, memory, signals and forks.

use std::ops::Range;
use std::thread;
use std::time::Duration;

use nccl_plugin_host::{Net, log};
use testkit::procfs::{
    Footprint, NO_THREAD_CACHES, descriptors, heap_bytes, resident_bytes, threads, threads_named,
};
use testkit::{A_WHILE, KIB, MIB, PATIENCE, allocations, eventually, holds_within};

use super::data::Stream;
use super::life_cycle::use_once;
use crate::case::Case;
use crate::endpoint::Loopback;
use crate::process::fork_idle_child;
use crate::rank::{End, Rank};
use crate::target::Target;

/// How long the background may take to give things back.
const CLEAN_UP: Duration = Duration::from_secs(5);

pub fn cases() -> Vec<Case> {
    const QUARANTINE: &str = "the sanitizer keeps what is freed";
    const CROWDED: &str = "the driver has threads, descriptors and a heap of its own";
    let cases = [
        Case::alone(the_last_finalize_leaves_nothing_behind)
            .every_version_from(11)
            .not_on(Target::is_nccl_ib, "its threads and devices stay for good"),
        Case::alone(finalize_reclaims_unfinished_connections)
            .every_version_from(11)
            .not_on_nccl("NCCL's transports leak them")
            .not_on_gpu(),
        Case::alone(closed_connections_leave_nothing_behind)
            .with("GLIBC_TUNABLES", NO_THREAD_CACHES),
        Case::pair(traffic_does_not_grow_the_heap).with("GLIBC_TUNABLES", NO_THREAD_CACHES),
        Case::pair(data_calls_do_not_allocate)
            .only_on(Target::is_braid)
            .not_on_gpu(),
        Case::pair(a_long_rest_gives_pages_back_and_loses_no_message)
            .on([Target::Tcp, Target::Shm])
            .needs(|| cfg!(sanitized).then_some(QUARANTINE)),
        Case::alone(idle_connections_hold_little_memory)
            .on([Target::Tcp, Target::TcpWorkers])
            .needs(|| cfg!(sanitized).then_some(QUARANTINE)),
        Case::alone(many_connections_share_the_threads),
        Case::alone(threads_block_signals_keep_affinity_and_rest).only_on(Target::is_braid),
        Case::alone(a_forked_child_holds_no_socket_and_harms_nothing)
            .not_on_nccl("a child keeps NCCL's sockets open"),
    ];
    cases
        .map(|case| case.not_on(Target::on_real_gpu, CROWDED))
        .into()
}

/// The in-memory libibverbs keeps what it needs from its first use.
fn footprint_before_init(rank: &Rank) -> Footprint {
    if rank.target == Target::VerbsMock {
        let net = rank.load().init().unwrap();
        use_once(&net, 0);
        net.finalize().unwrap();
        thread::sleep(A_WHILE);
    }
    Footprint::of_this_process()
}

#[track_caller]
fn expect_no_more_than(before: Footprint) {
    let is_back = holds_within(CLEAN_UP, || {
        let now = Footprint::of_this_process();
        now.threads <= before.threads && now.descriptors <= before.descriptors
    });
    let names: Vec<_> = threads().into_iter().map(|thread| thread.name).collect();
    let open = descriptors("self");
    assert!(is_back, "had {before:?}, has {names:?} and {open:?}");
}

fn the_last_finalize_leaves_nothing_behind(rank: &Rank) {
    let before = footprint_before_init(rank);
    let plugin = rank.load();
    for net in [(); 2].map(|()| plugin.init().unwrap()) {
        use_once(&net, 1);
        net.finalize().unwrap();
    }
    expect_no_more_than(before);
    assert!(threads_named("braid-").is_empty());
}

fn finalize_reclaims_unfinished_connections(rank: &Rank) {
    let before = footprint_before_init(rank);
    let net = rank.load().init().unwrap();
    abandon_connections(&net);
    net.finalize().unwrap();
    expect_no_more_than(before);
}

/// Leaves set-up at each of its stages, and closes only the comms that NCCL would have got.
fn abandon_connections(net: &Net) {
    for (connects, accepts) in [(0, 0), (0, 1), (1, 0), (1, 1), (20, 0), (1, 20)] {
        let (mut listener, handle) = net.listen(0).unwrap();
        let mut connecting = net.connect(0, &handle);
        let pause = || thread::sleep(Duration::from_millis(1));
        let sender = (0..connects).find_map(|_| (pause(), connecting.poll().unwrap()).1);
        let receiver = (0..accepts).find_map(|_| (pause(), listener.accept().unwrap()).1);
        if let Some(sender) = sender {
            sender.close().unwrap();
        }
        if let Some(receiver) = receiver {
            receiver.close().unwrap();
        }
    }
}

fn closed_connections_leave_nothing_behind(rank: &Rank) {
    let net = rank.net();
    let cycle = |rounds| {
        for round in 0..rounds {
            use_once(net, round);
            // With shared comms NCCL closes listeners that were never used.
            net.listen(0).unwrap().0.close().unwrap();
            log::take();
        }
        thread::sleep(A_WHILE);
    };
    cycle(rank.scaled(20, 2));
    let before = Footprint::of_this_process();
    cycle(rank.scaled(200, 6));
    expect_no_more_than(before);
    // The in-memory libibverbs keeps destroyed objects, to catch their use.
    if !rank.target.on_mock() {
        expect_no_growth(before.heap);
    }
}

fn traffic_does_not_grow_the_heap(rank: &Rank) {
    let stream = Stream {
        count: rank.scaled(10_000, 150),
        largest: rank.scaled(80 * KIB, 4 * KIB),
    };
    let twice = |run: &dyn Fn()| {
        run();
        let heap = heap_bytes();
        run();
        expect_no_growth(heap);
    };
    rank.link(
        stream.bytes(),
        |sender| twice(&|| stream.send(sender)),
        |receiver| twice(&|| stream.receive(receiver)),
    );
}

fn data_calls_do_not_allocate(rank: &Rank) {
    let net = rank.net();
    let seen = allocations::during(|| net.listen(0).unwrap().0.close().unwrap());
    assert!(seen > 0, "the plugin's allocations are not being counted");
    let stream = Stream {
        count: rank.scaled(1000, 60),
        largest: rank.scaled(MIB, 128 * KIB),
    };
    let after_warming_up = |run: &dyn Fn()| {
        run();
        assert_eq!(allocations::during(run), 0);
    };
    rank.link(
        stream.bytes(),
        |sender| after_warming_up(&|| stream.send(sender)),
        |receiver| after_warming_up(&|| stream.receive(receiver)),
    );
}

fn a_long_rest_gives_pages_back_and_loses_no_message(rank: &Rank) {
    const LEN: usize = 8 * KIB;
    // All are sent ahead of their receives, and so fill the room for that at both ends.
    let send_ahead = |end: &End, seeds: Range<usize>| {
        if let End::Sender(sender) = end {
            seeds.for_each(|seed| sender.send(LEN, seed));
        }
        rank.meet();
    };
    let receive = |end: &End, seeds: Range<usize>| {
        if let End::Receiver(receiver) = end {
            seeds.for_each(|seed| receiver.receive(LEN, seed));
        }
        rank.meet();
    };
    let [waiting, drained] = [(); 2].map(|()| rank.connect(LEN));
    send_ahead(&waiting, 0..16);
    receive(&waiting, 0..1);
    send_ahead(&waiting, 16..32);
    send_ahead(&drained, 0..48);
    receive(&drained, 0..48);

    // A standby's probe takes memory too.
    thread::sleep(A_WHILE);
    let busy = resident_bytes();
    eventually("the pages to go", || resident_bytes() + 24 * LEN < busy);
    rank.meet();
    receive(&waiting, 1..32);
    send_ahead(&drained, 48..96);
    receive(&drained, 48..96);
    [waiting, drained].into_iter().for_each(End::close);
}

fn idle_connections_hold_little_memory(rank: &Rank) {
    const LINKS: usize = 50;
    const FOR_AN_END: usize = 64 * KIB;
    let used_link = |seed| {
        let link = Loopback::new(rank.net(), MIB);
        for len in [8 * KIB, 64 * KIB, MIB].repeat(8) {
            link.carry(len, seed);
        }
        log::take();
        (link.sender.release(), link.receiver.release())
    };
    // The first brings the threads and the peer session.
    let mut links = vec![used_link(0)];
    let before = resident_bytes();
    links.extend((1..=LINKS).map(used_link));
    let each = || resident_bytes().saturating_sub(before) / (2 * LINKS);
    let fits = holds_within(PATIENCE, || each() < FOR_AN_END);
    assert!(fits, "an end holds {} bytes", each());
    for (sender, receiver) in links {
        sender.close().unwrap();
        receiver.close().unwrap();
    }
}

#[track_caller]
fn expect_no_growth(before: usize) {
    // The mock GPU keeps its record of each freed allocation, and a queue may grow late.
    const SLACK: usize = 64 * KIB;
    let growth = || heap_bytes().saturating_sub(before);
    let settled = holds_within(CLEAN_UP, || growth() < SLACK);
    assert!(settled, "the heap grew by {} bytes", growth());
}

fn many_connections_share_the_threads(rank: &Rank) {
    let net = rank.net();
    let first = Loopback::new(net, MIB);
    first.carry(MIB, 0);
    // The message may have arrived before the workers that it asked for have started.
    thread::sleep(A_WHILE);
    let before = threads().len();
    let links: Vec<_> = (0..rank.scaled(200, 12))
        .map(|_| Loopback::new(net, KIB))
        .collect();
    for (index, link) in links.iter().enumerate() {
        link.carry(KIB, index);
    }
    // Threads for set-up come when the machine is slow, and go when they are idle.
    let settled = holds_within(2 * CLEAN_UP, || threads().len() <= before);
    assert!(settled, "{} threads, from {before}", threads().len());
    links.into_iter().chain([first]).for_each(Loopback::close);
}

fn threads_block_signals_keep_affinity_and_rest(rank: &Rank) {
    let cpu = pin_to_current_cpu();
    let link = Loopback::new(rank.net(), MIB);
    link.carry(MIB, 1);
    link.carry(MIB, 2);
    // The background polls for half a second after traffic, and emulation makes each wake-up dear.
    thread::sleep(rank.scaled(1, 20) as u32 * A_WHILE);
    let own = threads_named("braid-");
    assert!(!own.is_empty());
    let times: Vec<_> = own.iter().map(|thread| thread.cpu_time()).collect();
    let idle = 4 * A_WHILE;
    thread::sleep(idle);
    for (thread, before) in own.iter().zip(times) {
        let name = &thread.name;
        // An idle worker for blocking calls ends by itself.
        let Some(now) = thread.cpu_time() else {
            assert!(
                matches!(&**name, "braid-setup" | "braid-reserve"),
                "{name} has ended"
            );
            continue;
        };
        let used = now - before.unwrap();
        assert!(used < idle / 20, "{name} ran for {used:?} with no work");
        assert_eq!(thread.status("Cpus_allowed_list"), cpu.to_string());
        let blocked = u64::from_str_radix(&thread.status("SigBlk"), 16).unwrap();
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGCHLD] {
            assert_ne!(blocked & 1 << (signal - 1), 0, "{name} takes {signal}");
        }
    }
    let blocked = threads()[0].status("SigBlk");
    assert_eq!(blocked, "0".repeat(16), "the caller's mask has changed");
    link.close();
}

fn pin_to_current_cpu() -> usize {
    // SAFETY: an all-zero set is an empty one, and it outlives the call.
    unsafe {
        let cpu = libc::sched_getcpu() as usize;
        let mut set = std::mem::zeroed();
        libc::CPU_SET(cpu, &mut set);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&set), &set), 0);
        cpu
    }
}

fn a_forked_child_holds_no_socket_and_harms_nothing(rank: &Rank) {
    let ours = descriptors("self");
    let link = Loopback::new(rank.net(), MIB);
    let (listener, _) = rank.net().listen(0).unwrap();
    link.carry(MIB, 1);
    link.carry(MIB, 2);

    let child = fork_idle_child();
    let parents = descriptors("self");
    let mut kept = descriptors(child);
    assert!(!kept.is_empty(), "the child has ended");
    kept.retain(|open| open.starts_with("socket:") && parents.contains(open));
    kept.retain(|open| !ours.contains(open));
    assert!(kept.is_empty(), "the child holds {kept:?}");
    // Registered pages that a fork left copy-on-write would now part from the NIC's.
    link.receiver.buffer.fill(0..MIB, 0);
    link.carry(MIB, 3);
    listener.close().unwrap();
    link.close();
}
