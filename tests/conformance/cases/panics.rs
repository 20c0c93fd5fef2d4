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
    use Target::{ShmWorkers, Tcp, TcpWorkers, VerbsMock};
    const EITHER: [Target; 2] = [Tcp, VerbsMock];
    let in_traffic = |receives: bool, doing: &'static str, name| {
        Case::pair(move |rank| panic_in_traffic(rank, rank.receives == receives, doing)).named(name)
    };
    let receiver = |name, doing| in_traffic(true, doing, name);
    let sender = |name, doing| in_traffic(false, doing, name);
    let set_up = |name, doing: &'static str| {
        let case = Case::alone(move |rank| panic_in_set_up(rank, doing));
        case.named(name).on(EITHER)
    };
    let cases = [
        receiver("in_a_receivers_worker", "serving a stream").on([TcpWorkers, ShmWorkers]),
        sender("in_a_senders_worker", "serving a stream").on([TcpWorkers]),
        receiver("in_the_gpu_copier", "copying GPU memory").only_on(Target::on_mock_gpu),
        receiver("in_a_receivers_inspection", "inspecting a link").on(EITHER),
        sender("in_a_senders_inspection", "inspecting a link").on(EITHER),
        receiver("in_a_receivers_peer_session", "watching a peer").on([VerbsMock]),
        sender("in_a_senders_peer_session", "watching a peer").on([VerbsMock]),
        set_up("in_the_task_that_connects", "connecting"),
        set_up(
            "in_the_dispatch_of_control_messages",
            "handling control messages",
        ),
        set_up("in_the_task_that_migrates", "migrating a link"),
        set_up("in_the_task_that_opens_paths", "opening paths"),
        set_up("before_a_fence", "polling paths before their fence"),
        set_up("in_a_probe", "probing a route"),
        set_up("in_the_task_that_reads_a_hello", "reading a hello"),
    ];
    // A release build has no fail points.
    let cases = cases.into_iter().filter(|_| cfg!(debug_assertions));
    cases.collect()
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
