//! On a long link, large sends are done before their receives are posted, and none of them is lost.

use std::time::Duration;

use testkit::rank::{Exit, Mix, WINDOW};
use testkit::{KIB, MIB, PATIENCE, eventually, holds_within, seconds, within};

use crate::case::{Case, TCP};
use crate::job::Job;
use crate::network::{Fault, Network, Plan};
use crate::stream::Stream;

const MESSAGE: usize = 256 * KIB;
/// These are 4 MiB, which is twice what NCCL keeps in flight at this size.
const AHEAD: u64 = 2 * WINDOW;

pub fn cases() -> Vec<Case> {
    let far = |case: Case| case.cabled(Plan::rails(2).with_round_trip(Duration::from_millis(20)));
    let mut cases = vec![
        far(Case::plain(links_share_the_budget)).with("BRAID_EAGER_MEMORY", "8M"),
        far(Case::plain(an_idle_link_returns_its_pages)),
        far(Case::plain(no_large_send_runs_ahead)).with("BRAID_EAGER_MEMORY", "off"),
        far(Case::new(done_sends_are_replayed_on_the_second_rail)).on(TCP),
        far(Case::plain(done_sends_leave_with_the_close)),
    ];
    cases.extend(Exit::ALL.map(|exit| {
        let name = format!("eager_window::done_sends_outlive_their_process::{exit:?}");
        far(Case::named(&name, move |network| outlive(network, exit))).on(TCP)
    }));
    cases
}

fn links_share_the_budget(network: &Network) {
    const BUDGET: u64 = (8 * KIB * KIB / MESSAGE) as u64;
    let (job, first) = Job::linked(network, Mix::Only(MESSAGE));
    let streams = [first, job.open(&["a0"], &["b0"], Mix::Only(MESSAGE))];
    let ahead = || streams.each_ref().map(|it| it.sender.healthy().groups);
    streams.iter().for_each(|it| _ = it.sender.allow(u64::MAX));
    eventually("the budget to be used", || {
        ahead().iter().sum::<u64>() >= BUDGET
    });
    streams[0].stays_healthy_for(seconds(2));
    assert_eq!(ahead().iter().sum::<u64>(), BUDGET, "{:?}", ahead());
    // The link that asked first may hold everything, until its messages are taken.
    streams.iter().for_each(Stream::flow);
    streams[0].stays_healthy_for(seconds(2));
    for stream in &streams {
        // Each link has four blocks, and one may hold up to three messages whose credit is on its way.
        send_ahead(stream, stream.drain() + BUDGET / 2 - 3);
    }
    streams.iter().for_each(|it| _ = it.finish());
}

/// glibc keeps a freed buffer once it has freed one of that size, so the window is filled twice.
/// Each time a failover puts it into a commit.
fn an_idle_link_returns_its_pages(network: &Network) {
    let (job, stream) = Job::linked(network, Mix::UpTo(MIB));
    let resident = || [&job.a, &job.b].map(|rank| rank.footprint().resident);
    let exceeds = |limits: [usize; 2]| {
        let now = resident();
        [0, 1].map(|end| now[end] > limits[end])
    };
    let limits = resident().map(|bytes| bytes + 4 * MIB);
    for _ in 0..2 {
        stream.flow();
        stream.stays_healthy_for(seconds(1));
        network.reset_all("b0");
        stream.expect_progress();
        stream.drain();
        stream.sender.allow(u64::MAX);
        eventually("both ends to fill a window", || {
            exceeds(limits) == [true; 2]
        });
        stream.flow();
        stream.drain();
        let has_shrunk = holds_within(PATIENCE, || exceeds(limits) == [false; 2]);
        assert!(has_shrunk, "{:?} exceeds {limits:?}", resident());
    }
    stream.finish();
}

fn no_large_send_runs_ahead(network: &Network) {
    let (_job, stream) = Job::linked(network, Mix::Only(MESSAGE));
    stream.carry_up_to(AHEAD);
    stream.sender.allow(AHEAD + 1);
    let is_done = || (stream.sender.healthy().groups > AHEAD).then_some(());
    assert!(within(seconds(2), is_done).is_none());
    stream.finish();
}

fn outlive(network: &Network, exit: Exit) {
    let (job, stream) = Job::linked(network, Mix::Only(MESSAGE));
    job.a.leave_after(AHEAD, exit);
    assert!(job.a.wait_for_exit().success());
    expect_delivery(&stream, AHEAD);
}

fn done_sends_are_replayed_on_the_second_rail(network: &Network) {
    let (_job, stream, last) = send_into_a_dead_rail(network);
    stream.carry_up_to(last + AHEAD);
    stream.flow();
    stream.expect_on("b1");
    stream.finish();
}

fn done_sends_leave_with_the_close(network: &Network) {
    let (job, stream, last) = send_into_a_dead_rail(network);
    job.a.leave_after(last, Exit::Finalize);
    expect_delivery(&stream, last);
    assert!(job.a.wait_for_exit().success());
}

/// Most of the done sends wait at the receiver, and the last two never get there by the first rail.
fn send_into_a_dead_rail(network: &Network) -> (Job<'_>, Stream<'_>, u64) {
    let (job, stream) = Job::linked(network, Mix::Only(MESSAGE));
    job.await_proof("tcp", "a1", "b1");
    send_ahead(&stream, WINDOW);
    network.inject(Fault::Silent("b0"));
    let last = WINDOW + 2;
    send_ahead(&stream, last);
    (job, stream, last)
}

#[track_caller]
fn send_ahead(stream: &Stream, last: u64) {
    stream.sender.allow(last);
    let done = || stream.sender.healthy().groups;
    within(PATIENCE, || (done() == last).then_some(()));
    assert_eq!(done(), last, "with {} received", stream.arrived());
}

fn expect_delivery(stream: &Stream, last: u64) {
    stream.receiver.allow(last);
    eventually("the last messages", || {
        stream.receiver.healthy().groups == last
    });
    stream.receiver.close();
}
