//! Peers that leave or die, and aborts.

use nccl_plugin_host::abi::{INVALID_USAGE, REMOTE_ERROR};
use nccl_plugin_host::rma::Request;
use testkit::memory::Kind;
use testkit::process::exit_at_once;
use testkit::{Case, eventually, logged, pattern};

use crate::memory::Memory;
use crate::rank::{Comm, Job, Rank, assert_invalid, assert_refused};

const LEN: usize = 1 << 20;

type Body = fn(&Rank);

pub fn cases() -> Vec<Case> {
    let bodies: [(&str, Body); 5] = testkit::named![
        a_killed_peer_fails_what_is_in_flight,
        a_peer_killed_before_first_use_fails_it,
        a_peer_may_close_once_it_sees_its_signal,
        an_abort_takes_a_window_from_a_put,
        finalize_reclaims_what_is_left_open
    ];
    let job = Job::PAIR.with(&[("NCCL_SOCKET_RETRY_CNT", "1")]);
    let mut all = Vec::new();
    for (name, body) in bodies {
        for transport in ["tcp", "shm"] {
            let name = format!("{name}_over_{transport}");
            all.push(job.over(transport).case(name, body));
        }
    }
    all
}

fn a_killed_peer_fails_what_is_in_flight(rank: &Rank) {
    let comm = rank.open();
    let data = exchange_signals(&comm);
    if rank.number == 1 {
        rank.barrier();
        exit_at_once(0);
    }
    let (request, _) = stuck_put(&comm, &data);
    assert_eq!(comm.context.has_error(), Ok(false));
    rank.barrier();
    eventually("the error", || comm.context.has_error().unwrap());
    assert_refused(comm.outcome(&request), REMOTE_ERROR, "with rank 1");
    let later = comm.context.put(data.at(0), data.at(0), 8, 1);
    assert_refused(later, REMOTE_ERROR, "with rank 1");
    comm.close();
}

fn a_peer_killed_before_first_use_fails_it(rank: &Rank) {
    let comm = rank.open();
    let data = comm.register(Kind::Host, 8);
    if rank.number == 1 {
        exit_at_once(0);
    }
    rank.barrier();
    let request = comm.context.put(data.at(0), data.at(0), 8, 1).unwrap();
    assert_refused(comm.outcome(&request), REMOTE_ERROR, "with rank 1");
    assert_eq!(comm.context.has_error(), Ok(true));
    comm.close();
}

fn a_peer_may_close_once_it_sees_its_signal(rank: &Rank) {
    let comm = rank.open();
    let (data, signals) = (comm.register(Kind::Vmm, LEN), comm.register(Kind::Host, 8));
    if rank.number == 1 {
        signals.await_word(0, 1);
        comm.close_alone();
        return data.assert_holds(0, &pattern(0, LEN));
    }
    data.write(0, &pattern(0, LEN));
    comm.finish(
        comm.context
            .put_signal(data.at(0), data.at(0), LEN, 1, signals.increment(0)),
    );
    rank.barrier();
    eventually("the peer's leaving", || logged(&["closed the link from"]));
    assert_eq!(comm.context.has_error(), Ok(false));
    comm.close();
    assert!(logged(&[&format!(
        "{LEN} bytes put, 0 bytes got, 1 signals"
    )]));
}

/// NCCL deregisters its windows before it stops the threads that make data calls.
fn an_abort_takes_a_window_from_a_put(rank: &Rank) {
    let comm = rank.open();
    let data = exchange_signals(&comm);
    if rank.number == 0 {
        let (request, target) = stuck_put(&comm, &data);
        comm.group.deregister(data.window).unwrap();
        assert_refused(
            comm.group.test(&request),
            INVALID_USAGE,
            "deregistered with a request in flight",
        );
        assert_invalid(
            comm.context.put(data.at(0), target.at(0), 8, 1),
            "deregistered",
        );
    }
    comm.close();
}

fn finalize_reclaims_what_is_left_open(rank: &Rank) {
    let comm = rank.open();
    exchange_signals(&comm);
    comm.rma.listen(0).unwrap();
    comm.net.finalize().unwrap();
    comm.rma.finalize().unwrap();
}

/// Returns a window, with the ranks connected.
fn exchange_signals<'a>(comm: &Comm<'a>) -> Memory<'a> {
    let data = comm.register(Kind::Vmm, LEN);
    comm.signal(comm.rank.next(), data.increment(0));
    comm.rank.barrier();
    data
}

/// A put into a window that the peer never registers, and that window.
fn stuck_put<'a>(comm: &Comm<'a>, data: &Memory) -> (Request, Memory<'a>) {
    let target = comm.register(Kind::Host, LEN);
    let request = comm.context.put(data.at(0), target.at(0), LEN, 1);
    (request.unwrap(), target)
}
