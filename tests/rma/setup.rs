//! What set-up costs, and how it pairs with the network's.

use std::sync::atomic::AtomicU32;
use std::thread;

use nccl_plugin_host::abi::INVALID_USAGE;
use nccl_plugin_host::rma::Window;
use testkit::memory::Kind;
use testkit::{Case, Log, cases, eventually, logged};

use crate::memory::NOWHERE;
use crate::rank::{Adapters, Comm, Job, Rank, assert_invalid, assert_refused};

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        a_job_without_one_sided_calls_pays_nothing,
        an_abort_ends_connect,
        connect_checks_its_arguments,
        two_groups_serve_two_threads_and_keep_their_windows_apart,
    ];
    let four = Job::PAIR.of(4);
    for (name, job) in [
        ("tcp", four),
        ("shm", four.over("shm")),
        ("verbs", four.on(Adapters::DmaBuf)),
    ] {
        let name = format!("only_a_call_connects_over_{name}");
        all.push(job.case(name, only_a_call_connects));
    }
    for version in [16, 17] {
        let name = format!("v{version}_promises_no_flush_of_other_puts");
        all.push(Job::ALONE.through(version).case(name, |rank| {
            let comm = rank.open();
            assert_eq!(comm.group.flushes_all_puts_on_any_signal(), Ok(false));
            comm.close();
        }));
    }
    all
}

fn a_job_without_one_sided_calls_pays_nothing() {
    Job::ALONE.run(|rank| {
        // The second communicator finds the plugin as the first left it.
        for _ in 0..2 {
            let (at_start, net) = (rank.footprint(), rank.plugin.init().unwrap());
            let with_network = rank.footprint();
            let roles = [(); 2].map(|()| rank.table.init().unwrap());
            assert_eq!(roles[1].properties(0).unwrap().name, "lo");
            rank.assert_no_more_than(&with_network);
            net.finalize().unwrap();
            roles
                .into_iter()
                .rev()
                .for_each(|it| it.finalize().unwrap());
            rank.assert_no_more_than(&at_start);
        }
        assert_eq!(Log::of_this_process().warnings(), [""; 0]);
    });
}

fn only_a_call_connects(rank: &Rank) {
    let net = rank.plugin.init().unwrap();
    // A first listener opens the process's ports.
    let (listener, _) = net.listen(0).unwrap();
    let before = rank.footprint().descriptors;
    let is_unconnected = || rank.footprint().descriptors <= before;
    let comm = rank.open();
    let memory = comm.register(Kind::Host, 64);
    for peer in 0..rank.job.ranks {
        assert!(comm.context.flush(Window::NULL, peer).unwrap().is_none());
    }
    // This is how NCCL flushes.
    comm.finish(comm.context.put(memory.at(8), memory.at(8), 8, rank.number));
    rank.barrier();
    eventually("no new descriptor", is_unconnected);
    rank.barrier();
    if rank.number == 0 {
        comm.signal(1, memory.increment(0));
    }
    rank.barrier();
    let has_part = rank.number < 2;
    eventually("only two ranks to connect", || {
        is_unconnected() != has_part && logged(&["sending to"]) == has_part
    });
    comm.close();
    listener.close().unwrap();
    net.finalize().unwrap();
}

/// NCCL leaves the listen comm open after that.
fn an_abort_ends_connect() {
    Job::ALONE.run(|rank| {
        let (net, rma) = (rank.plugin.init().unwrap(), rank.table.init().unwrap());
        let (listener, handle) = rma.listen(0).unwrap();
        assert_refused(
            listener.connect(&[handle], 0, &AtomicU32::new(1)),
            INVALID_USAGE,
            "was aborted",
        );
        net.finalize().unwrap();
        rma.finalize().unwrap();
    });
}

fn connect_checks_its_arguments() {
    Job::PAIR.run(|rank| {
        let (net, rma) = (rank.plugin.init().unwrap(), rank.table.init().unwrap());
        let (listener, handle) = rma.listen(0).unwrap();
        let (handles, own) = (rank.gather_handles(&handle), rank.number as i32);
        let connect = |handles: &[_], rank| listener.connect(handles, rank, &AtomicU32::new(0));
        assert_invalid(connect(&handles, 2), "no rank 2 among 2");
        assert_invalid(connect(&handles, -1), "no rank -1 among 2");
        assert_invalid(connect(&handles, 1 - own), "its own listen comm");
        assert!(connect(&[handle, [0; 128]], 0).is_err());
        assert!(logged(&["in the handle of rank 1"]));
        let group = connect(&handles, own).unwrap();
        assert_invalid(connect(&handles, own), "closed or used");
        assert_refused(
            group.create_context(1, 256),
            INVALID_USAGE,
            "traffic class is 256",
        );
        net.finalize().unwrap();
        rma.finalize().unwrap();
    });
}

/// As NCCL has one for its streams' calls, and one for its kernels'.
fn two_groups_serve_two_threads_and_keep_their_windows_apart() {
    const ROUNDS: u64 = 100;
    Job::PAIR.run(|rank| {
        let (comms, peer) = ([rank.open(), rank.open()], rank.next());
        let words = comms
            .each_ref()
            .map(|it| it.register(Kind::Unexportable, 8));
        thread::scope(|scope| {
            for (amount, (Comm { context, group, .. }, word)) in (1..).zip(comms.iter().zip(&words))
            {
                let signal = word.add(0, amount);
                scope.spawn(move || {
                    for _ in 0..ROUNDS {
                        let request = context
                            .put_signal(NOWHERE, NOWHERE, 0, peer, signal)
                            .unwrap();
                        eventually("a signal", || group.test(&request).unwrap());
                    }
                });
            }
        });
        rank.barrier();
        assert_eq!(words.each_ref().map(|it| it.word(0)), [ROUNDS, 2 * ROUNDS]);
        let mixed = comms[0]
            .context
            .put_signal(NOWHERE, NOWHERE, 0, peer, words[1].increment(0));
        assert_invalid(mixed, "another communicator's");
        comms.into_iter().for_each(Comm::close);
    });
}
