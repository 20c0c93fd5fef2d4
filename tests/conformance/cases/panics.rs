//! A panic in the background fails the link that the code served, and nothing hangs.

use nccl_plugin_host::abi;
use testkit::process::FailPoints;
use testkit::{MIB, try_until, until};

use super::misuse::expect_code;
use crate::case::Case;
use crate::endpoint::{Receiver, Sender};
use crate::rank::{Rank, logged};
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    let has_workers = |target| matches!(target, Target::TcpWorkers | Target::ShmWorkers);
    let one_of_each = |target| matches!(target, Target::Tcp | Target::VerbsMock);
    let cases = [
        Case::pair(in_a_receivers_worker).only_on(has_workers),
        Case::pair(in_a_senders_worker).only_on(|target| target == Target::TcpWorkers),
        Case::pair(in_the_gpu_copier).only_on(Target::on_mock_gpu),
        Case::pair(in_a_receivers_inspection).only_on(one_of_each),
        Case::pair(in_a_senders_inspection).only_on(one_of_each),
        Case::alone(in_the_task_that_connects).only_on(one_of_each),
        Case::pair(in_a_receivers_peer_session).only_on(|target| target == Target::VerbsMock),
        Case::pair(in_a_senders_peer_session).only_on(|target| target == Target::VerbsMock),
        Case::alone(in_the_dispatch_of_control_messages).only_on(one_of_each),
        Case::alone(in_the_task_that_migrates).only_on(one_of_each),
        Case::alone(in_the_task_that_opens_paths).only_on(one_of_each),
        Case::alone(in_a_probe).only_on(one_of_each),
        Case::alone(in_the_task_that_reads_a_hello).only_on(one_of_each),
    ];
    // A release build has no fail points.
    let cases = cases.into_iter().filter(|_| cfg!(debug_assertions));
    cases.collect()
}

fn in_a_receivers_worker(rank: &Rank) {
    panic_in_traffic(rank, rank.receives, "serving a stream");
}

fn in_a_senders_worker(rank: &Rank) {
    panic_in_traffic(rank, !rank.receives, "serving a stream");
}

fn in_the_gpu_copier(rank: &Rank) {
    panic_in_traffic(rank, rank.receives, "copying GPU memory");
}

fn in_a_receivers_inspection(rank: &Rank) {
    panic_in_traffic(rank, rank.receives, "inspecting a link");
}

fn in_a_senders_inspection(rank: &Rank) {
    panic_in_traffic(rank, !rank.receives, "inspecting a link");
}

fn in_a_receivers_peer_session(rank: &Rank) {
    panic_in_traffic(rank, rank.receives, "watching a peer");
}

fn in_a_senders_peer_session(rank: &Rank) {
    panic_in_traffic(rank, !rank.receives, "watching a peer");
}

fn in_the_task_that_connects(rank: &Rank) {
    panic_in_set_up(rank, "connecting");
}

fn in_the_dispatch_of_control_messages(rank: &Rank) {
    panic_in_set_up(rank, "handling control messages");
}

fn in_the_task_that_migrates(rank: &Rank) {
    panic_in_set_up(rank, "migrating a link");
}

fn in_the_task_that_opens_paths(rank: &Rank) {
    panic_in_set_up(rank, "opening paths");
}

fn in_a_probe(rank: &Rank) {
    panic_in_set_up(rank, "probing a route");
}

fn in_the_task_that_reads_a_hello(rank: &Rank) {
    panic_in_set_up(rank, "reading a hello");
}

fn panic_in_set_up(rank: &Rank, doing: &str) {
    let fail_points = FailPoints::enable();
    fail_points.panic_once_while(doing);
    assert!(rank.net().connect_to_self(0, 0).is_err());
    expect_report(doing);
    super::life_cycle::use_once(rank.net(), 1);
}

/// Both ends get an error and can close. The second round shows that the thread has lived on.
fn panic_in_traffic(rank: &Rank, panics_here: bool, doing: &str) {
    let fail_points = FailPoints::enable();
    for _ in 0..2 {
        let run = |carry_one: &dyn Fn() -> nccl_plugin_host::Result<()>| {
            (0..4).for_each(|_| carry_one().unwrap());
            rank.meet();
            if panics_here {
                fail_points.panic_once_while(doing);
            }
            let outcome = until("an error", || Some(carry_one()).filter(Result::is_err));
            if panics_here {
                expect_code(outcome, abi::SYSTEM_ERROR);
                expect_report(doing);
            }
        };
        rank.link(MIB, |it| run(&|| send(it)), |it| run(&|| receive(it)));
    }
    rank.carry(MIB);
}

fn send(Sender { comm, region, .. }: &Sender) -> nccl_plugin_host::Result<()> {
    let mut request = try_until("isend", || comm.isend(region.all()))?;
    try_until("a send", || comm.test(&mut request)).map(drop)
}

fn receive(Receiver { comm, region, .. }: &Receiver) -> nccl_plugin_host::Result<()> {
    let mut request = try_until("irecv", || comm.irecv(&[region.all()]))?;
    try_until("a receive", || comm.test(&mut request)).map(drop)
}

fn expect_report(doing: &str) {
    let words = format!("an internal error stopped Braid while it was {doing}");
    until(&words, || logged(&words).pop());
}
