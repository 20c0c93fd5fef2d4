//! Ranks agree on which window is which, whatever happens to one rank's registrations.

use std::fs::File;
use std::os::fd::AsRawFd;

use Call::{DmaBuf, Plain};
use nccl_plugin_host::Result;
use nccl_plugin_host::abi::PTR_HOST;
use nccl_plugin_host::rma::{At, Window};
use testkit::memory::Kind;
use testkit::{Case, cases};

use crate::memory::NOWHERE;
use crate::rank::{Comm, Job, Rank, assert_invalid};

/// A registration, and whether it is to succeed.
#[derive(Clone, Copy)]
enum Call {
    DmaBuf(bool),
    Plain(bool),
}

/// Rank 1's calls for each of some collective registrations, all of the same memory.
type History = &'static [&'static [Call]];

const FAILS: bool = false;
const WORKS: bool = true;

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        a_call_waits_for_a_window_that_its_owner_has_yet_to_register,
        a_window_that_failed_at_its_owner_is_denied
    ];
    let histories: [(&str, History); 8] = [
        ("a_retry", &[&[DmaBuf(FAILS), DmaBuf(WORKS)]]),
        ("a_fallback", &[&[DmaBuf(FAILS), Plain(WORKS)]]),
        (
            "a_retry_and_a_fallback",
            &[&[DmaBuf(FAILS), DmaBuf(FAILS), Plain(WORKS)]],
        ),
        ("a_failure", &[&[Plain(FAILS)]]),
        ("a_failed_retry", &[&[DmaBuf(FAILS), DmaBuf(FAILS)]]),
        ("a_failed_fallback", &[&[DmaBuf(FAILS), Plain(FAILS)]]),
        (
            "a_failure_and_a_new_start",
            &[&[Plain(FAILS)], &[Plain(WORKS)]],
        ),
        (
            "a_failed_retry_and_a_new_start",
            &[&[DmaBuf(FAILS), DmaBuf(FAILS)], &[DmaBuf(WORKS)]],
        ),
    ];
    for (name, history) in histories {
        let name = format!("they_agree_after_{name}");
        all.push(Job::PAIR.case(name, move |rank| they_agree_after(rank, history)));
    }
    all
}

fn they_agree_after(rank: &Rank, history: History) {
    let (comm, data) = (rank.open(), rank.heap.allocate(Kind::Host, 0, 8).pointer());
    for &calls in history {
        for &call in [&[Plain(WORKS)], calls][rank.number as usize] {
            let (DmaBuf(works) | Plain(works)) = call;
            assert_eq!(register(&comm, data, call).is_ok(), works);
        }
    }
    let [first, second, third] = [(); 3].map(|()| comm.register(Kind::Host, 8));
    comm.signal(rank.next(), second.increment(0));
    rank.barrier();
    assert_eq!([first, second, third].map(|it| it.word(0)), [0, 1, 0]);
    comm.close();
}

/// Registration waits for no peer, so a rank can be ahead.
fn a_call_waits_for_a_window_that_its_owner_has_yet_to_register() {
    Job::PAIR.run(|rank| {
        let comm = rank.open();
        let early = comm.register(Kind::Host, 8);
        let signal = |it| comm.context.put_signal(NOWHERE, NOWHERE, 0, 1, it);
        if rank.number == 0 {
            let late = comm.register(Kind::Host, 8);
            let first = signal(early.increment(0));
            let second = signal(late.increment(0)).unwrap();
            comm.finish(first);
            assert_eq!(comm.group.test(&second), Ok(false));
            rank.barrier();
            comm.outcome(&second).unwrap();
        } else {
            rank.barrier();
            comm.register(Kind::Host, 8).await_word(0, 1);
        }
        comm.close();
    });
}

fn a_window_that_failed_at_its_owner_is_denied() {
    Job::PAIR.run(|rank| {
        let comm = rank.open();
        let data = rank.heap.allocate(Kind::Host, 0, 8).pointer();
        if let Ok(window) = register(&comm, data, Plain(rank.number == 0)) {
            let start = At(window, 0);
            let request = comm.context.put(start, start, 8, 1).unwrap();
            assert_invalid(comm.outcome(&request), "never registered it");
        }
        comm.close();
    });
}

/// A pointer type that does not exist makes it fail. TCP has no use for the descriptor.
fn register(comm: &Comm, data: *mut u8, call: Call) -> Result<Window> {
    let (DmaBuf(works) | Plain(works), file) = (call, File::open("/dev/null").unwrap());
    let dma_buf = matches!(call, DmaBuf(_)).then(|| file.as_raw_fd());
    // SAFETY: the memory is never freed.
    unsafe {
        comm.group
            .register(data, 8, if works { PTR_HOST } else { 0 }, dma_buf)
    }
}
