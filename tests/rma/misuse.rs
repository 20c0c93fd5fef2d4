//! Bad arguments are named, and change no memory.

use nccl_plugin_host::Result;
use nccl_plugin_host::abi::PTR_HOST;
use nccl_plugin_host::rma::{At, Context, Request, Signal, VERSIONS, Window};
use testkit::memory::Kind;
use testkit::{Case, eventually, logged, pattern};

use crate::memory::{Memory, NOWHERE};
use crate::rank::{Job, Rank, assert_invalid};

/// The sizes of one window at the caller and at its owner.
const LARGER: usize = 8192;
const SMALLER: usize = 4096;

/// A data call, which is given the window and the signals.
type Call = fn(&Context, &Memory, &Memory) -> Result<Request>;

pub fn cases() -> Vec<Case> {
    let mut all = Vec::new();
    for version in VERSIONS {
        let name = format!("v{version}_checks_its_arguments");
        all.push(Job::PAIR.through(version).case(name, the_caller_checks));
    }
    let calls: [(&str, Call); 4] = [
        ("small_put", |it, data, _| {
            it.put(data.at(0), data.at(SMALLER - 7), 8, 1)
        }),
        ("put_with_its_signal", |it, data, signals| {
            it.put_signal(data.at(0), data.at(0), SMALLER + 1, 1, signals.increment(0))
        }),
        ("get", |it, data, _| {
            it.get(data.at(1), data.at(0), SMALLER, 1)
        }),
        ("signal", |it, data, _| {
            it.put_signal(NOWHERE, NOWHERE, 0, 1, data.increment(SMALLER / 8))
        }),
    ];
    for (name, call) in calls {
        for (transport, kind) in [("tcp", Kind::Vmm), ("shm", Kind::Host)] {
            let name = format!("the_owner_denies_a_{name}_over_{transport}");
            let run = move |rank: &Rank| the_owner_checks(rank, kind, call);
            all.push(Job::PAIR.over(transport).case(name, run));
        }
    }
    all
}

fn the_caller_checks(rank: &Rank) {
    let (comm, peer) = (rank.open(), rank.next());
    let (context, group) = (&comm.context, &comm.group);
    let [data, gone] = [(); 2].map(|()| comm.register(Kind::Host, 64));
    let (start, signal) = (data.at(0), data.increment(0));
    group.deregister(gone.window).unwrap();
    group.deregister(Window::NULL).unwrap();

    assert_eq!(context.has_error(), Ok(false));
    assert_invalid(context.put(start, start, 8, 2), "no rank 2 among 2");
    assert_eq!(context.has_error(), Ok(true));
    assert_invalid(context.get(start, start, 8, u32::MAX), "no rank 4294967295");
    assert_invalid(context.flush(data.window, 2), "no rank 2");
    assert_invalid(context.put(NOWHERE, start, 8, peer), "NULL");
    assert_invalid(context.put(start, NOWHERE, 8, peer), "NULL");
    assert_invalid(context.put(start, gone.at(0), 8, peer), "deregistered");
    assert_invalid(
        context.put(data.at(60), start, 5, peer),
        "5 bytes at offset 60 lie outside the 64",
    );
    assert_invalid(
        context.get(start, At(data.window, u64::MAX), 2, peer),
        "lie outside",
    );
    let put_signal = |signal| context.put_signal(start, start, 8, peer, signal);
    assert_invalid(
        put_signal(Signal { op: 3, ..signal }),
        "3 is not a signal operation",
    );
    let signal_at = |at| put_signal(Signal { at, ..signal });
    assert_invalid(signal_at(NOWHERE), "NULL");
    assert_invalid(signal_at(data.at(4)), "aligned to 8 bytes");
    // SAFETY: the only memory among these is never freed.
    let register = |data, size, kind| unsafe { group.register(data, size, kind, None) };
    assert_invalid(
        register(rank.heap.allocate(Kind::Host, 0, 8).pointer(), 8, 8),
        "8 is not a pointer type",
    );
    assert_invalid(
        register(std::ptr::null_mut(), 8, PTR_HOST),
        "are not memory",
    );
    let empty = register(std::ptr::null_mut(), 0, PTR_HOST).unwrap();
    assert_invalid(
        context.put(At(empty, 0), start, 1, peer),
        "outside the 0 bytes",
    );

    // A call that was refused has queued nothing, not even a part of itself.
    assert!(context.flush(data.window, peer).unwrap().is_none());
    comm.close();
}

fn the_owner_checks(rank: &Rank, kind: Kind, call: Call) {
    let (comm, len) = (rank.open(), [LARGER, SMALLER][rank.number as usize]);
    let (data, signals) = (comm.register(kind, len), comm.register(kind, 8));
    data.write(0, &pattern(rank.number as usize, len));
    rank.barrier();
    if rank.number == 0 {
        let request = call(&comm.context, &data, &signals).unwrap();
        eventually("the error", || comm.context.has_error().unwrap());
        assert!(logged(&["a one-sided call to rank 1 failed"]));
        assert_invalid(comm.outcome(&request), "outside the 4096 bytes");
    }
    rank.barrier();
    data.assert_holds(0, &pattern(rank.number as usize, len));
    assert_eq!(signals.word(0), 0);
    comm.close();
}
