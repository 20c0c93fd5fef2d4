//! init and finalize, loading and unloading.

use std::sync::{Barrier, Mutex};
use std::thread;

use nccl_plugin_host::{Net, Options, abi};
use testkit::{A_WHILE, KIB};

use super::misuse::expect_code;
use crate::case::Case;
use crate::endpoint::Loopback;
use crate::process::set_variable;
use crate::rank::Rank;
use crate::target::Target;

/// Large enough to start whatever large messages start.
const LEN: usize = 512 * KIB;

pub fn cases() -> Vec<Case> {
    vec![
        Case::alone(the_library_works_again_after_unloading).every_version(),
        Case::alone(finalize_may_follow_a_failed_init)
            .every_version_from(11)
            .only_on(Target::is_braid)
            .not_on_gpu(),
        Case::alone(a_communicator_outlives_the_others).every_version_from(11),
        Case::alone(communicators_come_and_go_in_parallel).every_version_from(11),
    ]
}

pub fn use_once(net: &Net, seed: usize) {
    Loopback::new(net, LEN).finish(LEN, seed);
}

fn the_library_works_again_after_unloading(rank: &Rank) {
    for round in 0..3 {
        let plugin = rank.load();
        let net = plugin.init().unwrap();
        use_once(&net, round);
        net.finalize().unwrap();
        // SAFETY: everything that came from it is gone.
        unsafe { plugin.unload() };
        // Time for a thread that still runs to step into unmapped code.
        thread::sleep(A_WHILE / 5);
    }
}

fn finalize_may_follow_a_failed_init(rank: &Rank) {
    let plugin = rank.load();
    set_variable("BRAID_PORTS", Some("none"));
    let (failed, outcome) = plugin.init_keeping_context(Options::default());
    expect_code(outcome, abi::INVALID_USAGE);
    set_variable("BRAID_PORTS", None);

    // That finalize must not count against a communicator that is alive.
    let net = plugin.init().unwrap();
    let link = Loopback::new(&net, LEN);
    failed.finalize().unwrap();
    link.finish(LEN, 1);
    use_once(&net, 2);
    net.finalize().unwrap();
}

fn a_communicator_outlives_the_others(rank: &Rank) {
    let plugin = rank.load();
    // Ranks of one communicator share its id.
    let [first, survivor, last] = [(); 3].map(|()| plugin.init().unwrap());
    use_once(&first, 0);
    let link = Loopback::new(&survivor, LEN);
    let (listener, handle) = survivor.listen(0).unwrap();
    let mut connecting = survivor.connect(0, &handle);
    first.finalize().unwrap();
    last.finalize().unwrap();

    let late = Loopback::join(&mut connecting, listener, LEN);
    for link in [link, late] {
        link.finish(LEN, 1);
    }
    survivor.finalize().unwrap();
}

fn communicators_come_and_go_in_parallel(rank: &Rank) {
    let plugin = rank.load();
    let threads = rank.scaled(8, 3);
    let start = Barrier::new(threads);
    // NCCL holds one lock around every init and finalize.
    let lock = Mutex::new(());
    let live = |seed| {
        start.wait();
        for _ in 0..rank.scaled(6, 2) {
            let net = lock.lock().map(|_held| plugin.init().unwrap()).unwrap();
            let device = net.properties(0).unwrap();
            use_once(&net, seed);
            assert_eq!(net.properties(0).unwrap(), device);
            let _held = lock.lock();
            net.finalize().unwrap();
        }
    };
    thread::scope(|scope| {
        for seed in 0..threads {
            scope.spawn(move || live(seed));
        }
    });
}
