//! What a process that leaves still owes its peer, and what must not be taken for an exit.

use std::thread::sleep;
use std::time::Duration;

use testkit::rank::{Exit, Mix, Order, WINDOW};
use testkit::{KIB, eventually, seconds, until, within};

use crate::case::{Case, EACH_TRANSPORT, TCP, TCP_AND_SOCKET, VERBS};
use crate::job::{Job, LIGHT};
use crate::network::{Fault, Loss, Network, Plan};
use crate::stream::Stream;
use crate::target::Target;

const PLAIN_AND_SOCKET: &[Target] = &[Target::Tcp, Target::NcclSocket];
const LAST_GROUP: u64 = 4 * WINDOW;

pub fn cases() -> Vec<Case> {
    let one_rail = |case: Case| case.cabled(Plan::rails(1));
    let mut cases = vec![
        one_rail(Case::new(an_abandoned_dial_is_no_exit)).on(PLAIN_AND_SOCKET),
        one_rail(Case::new(a_refusal_during_set_up_is_no_exit)).on(PLAIN_AND_SOCKET),
        Case::plain(a_close_is_noticed_through_the_second_rail),
        Case::plain(connect_fails_soon_after_a_known_peer_has_exited),
        Case::new(they_also_wait_for_a_late_receiver).on(TCP),
        one_rail(Case::new(they_also_outlive_a_reset)).on(TCP),
        Case::plain(an_abort_shortens_the_wait_at_exit),
        Case::plain(the_receiver_may_exit_at_any_step_of_a_failover),
    ];
    let for_exit = |name: &str, body: fn(&Network, Exit), exit: Exit| {
        let name = format!("endings::{name}::{exit:?}");
        Case::named(&name, move |network| body(network, exit))
    };
    for exit in [Exit::Finalize, Exit::Plain] {
        let case = for_exit("a_write_that_arrived_is_done", lose_last_acks, exit);
        cases.push(one_rail(case).on(VERBS));
    }
    for exit in Exit::ALL {
        let arrived = for_exit("a_send_that_arrived_is_done", lose_last_acks, exit);
        cases.extend([
            for_exit("a_done_send_outlasts_an_outage", outlast_outage, exit).on(PLAIN_AND_SOCKET),
            one_rail(arrived).on(TCP_AND_SOCKET),
        ]);
        // With its links open, `_exit` leaves the only copy in the socket of the dead rail.
        let has_second_copy = exit != Exit::Abrupt;
        let case = for_exit("a_done_send_takes_the_second_rail", take_second_rail, exit);
        let targets = match exit {
            Exit::Finalize => EACH_TRANSPORT,
            _ => &[Target::Tcp],
        };
        cases.extend(has_second_copy.then(|| case.on(targets)));
    }
    cases
}

/// While the receiver is stopped, its kernel takes calls that the sender then gives up. The
/// receiver finds those reset when it resumes, and hears nothing more for a while.
fn an_abandoned_dial_is_no_exit(network: &Network) {
    let (job, stream) = Job::running_with(network, LIGHT);
    let silence = Fault::Silent("b0");
    network.inject(silence);
    sleep(seconds(4));
    job.b.signal(libc::SIGSTOP);
    network.repair(silence);
    sleep(seconds(6));
    network.inject(silence);
    job.b.signal(libc::SIGCONT);
    stream.stays_healthy_for(seconds(3));
    network.repair(silence);
    stream.expect_progress();
    stream.finish();
}

fn a_refusal_during_set_up_is_no_exit(network: &Network) {
    let job = Job::start(network);
    network.inject(Fault::Refusing("b0"));
    let stream = job.dial(&["a0"], &["b0"], LIGHT);
    sleep(seconds(3));
    network.repair(Fault::Refusing("b0"));
    stream.connected();
    stream.carry_up_to(WINDOW);
}

/// Refusals alone would be retried for a minute, which is longer than this case waits.
fn connect_fails_soon_after_a_known_peer_has_exited(network: &Network) {
    let (job, _stream, _) = last_words(network);
    let (_, handle) = job.b.listen(network.end(&["b0"], LIGHT));
    job.b.signal(libc::SIGKILL);
    job.b.wait_for_exit();
    let sender = job.a.connect(network.end(&["a0"], LIGHT), handle);
    until("connect to fail", || sender.status().error);
}

/// The end of the inline stream never comes, and is not needed.
fn a_close_is_noticed_through_the_second_rail(network: &Network) {
    let (job, stream, last) = last_words(network);
    job.await_proof("tcp", "a1", "b1");
    stream.receiver.allow(last);
    sleep(Duration::from_millis(300));
    network.inject(Fault::Silent("b0"));
    stream.sender.close();
    until("the receive to fail", || stream.receiver.status().error);
}

fn take_second_rail(network: &Network, exit: Exit) {
    let (job, stream, last) = last_words(network);
    job.await_proof("tcp", "a1", "b1");
    stream.receiver.allow(last);
    network.inject(Fault::Silent("b0"));
    job.a.leave_after(last, exit);
    expect_delivery(&stream, last);
}

fn outlast_outage(network: &Network, exit: Exit) {
    let (job, stream, last) = last_words(network);
    stream.receiver.allow(last);
    // The receiver learns of the exit through the rail that heals first.
    let faults = ["b1", "b0"].map(Fault::Silent);
    faults.iter().for_each(|&fault| network.inject(fault));
    job.a.leave_after(last, exit);
    for fault in faults {
        within(seconds(4), || {
            stream.receiver.healthy();
            None::<()>
        });
        network.repair(fault);
    }
    expect_delivery(&stream, last);
}

fn they_also_wait_for_a_late_receiver(network: &Network) {
    let (job, stream, last) = last_words(network);
    network.inject(Fault::Silent("b0"));
    job.a.leave_after(last, Exit::Finalize);
    sleep(seconds(4));
    expect_delivery(&stream, last);
}

/// The reset takes the kernel's copy of what was sent.
fn they_also_outlive_a_reset(network: &Network) {
    let (job, stream, last) = last_words(network);
    network.inject(Fault::Deaf("b0"));
    stream.allow(last);
    eventually("the sends to be done", || {
        stream.sender.healthy().groups == last
    });
    assert!(network.reset_all("a0") > 0);
    job.a.leave_after(last, Exit::Finalize);
    network.repair(Fault::Deaf("b0"));
    expect_delivery(&stream, last);
}

/// One link has undelivered sends that were reported done, for which the exit would wait 20 s.
/// Another link is closed with a send that hangs, which Braid takes for an abort.
fn an_abort_shortens_the_wait_at_exit(network: &Network) {
    let (job, small, last) = last_words(network);
    let large = job.open(&["a0"], &["b0"], Mix::Only(256 * KIB));
    large.carry_up_to(last);
    large.receiver.allow(last + 1);
    // With its grant at the sender, the send is taken.
    sleep(Duration::from_millis(300));
    let faults = ["b1", "b0"].map(Fault::Silent);
    faults.iter().for_each(|&fault| network.inject(fault));
    small.sender.allow(last);
    large.sender.allow(last + 1);
    sleep(seconds(2));
    large.sender.close();
    job.a.leave_after(last, Exit::Finalize);
    let status = within(seconds(10), || job.a.exit_status());
    assert!(status.is_some_and(|it| it.success()), "{status:?}");
}

fn lose_last_acks(network: &Network, exit: Exit) {
    let (job, stream) = send_unacknowledged(network, exit, Duration::ZERO);
    expect_done_after_repair(&job, &stream, &[]);
}

/// The sender's packets are lost on the second rail too, after each number of them in turn. At
/// about 30 it has given up its old streams, and the receiver exits without knowing that.
fn the_receiver_may_exit_at_any_step_of_a_failover(network: &Network) {
    for after in 24..36 {
        let (job, stream) = send_unacknowledged(network, Exit::Abrupt, seconds(1));
        sleep(Duration::from_millis(100));
        let loss = Loss {
            percent: 100,
            after,
        };
        let faults = [Fault::Mute("a0"), Fault::LossFrom("a1", loss)];
        faults.iter().for_each(|&fault| network.inject(fault));
        expect_done_after_repair(&job, &stream, &faults);
    }
}

/// The last message arrives while nothing reaches the sender, and the receiver leaves `pause` later.
fn send_unacknowledged(network: &Network, exit: Exit, pause: Duration) -> (Job<'_>, Stream<'_>) {
    // The message has to cross with no acknowledgement, so the congestion window must stay open.
    network.set_sysctl("a", "ipv4/tcp_slow_start_after_idle", "0");
    let (job, stream) = Job::linked(network, Mix::Only(68 * KIB));
    stream.carry_up_to(LAST_GROUP - 1);
    let groups = LAST_GROUP;
    job.b.tell(Order::Leave(groups, pause, exit));
    // With its grant at the sender, the message waits for an acknowledgement.
    sleep(Duration::from_millis(100));
    network.inject(Fault::Deaf("a0"));
    stream.sender.allow(groups);
    (job, stream)
}

fn expect_done_after_repair(job: &Job, stream: &Stream, other_faults: &[Fault]) {
    within(seconds(2), || job.b.exit_status());
    for &fault in [Fault::Deaf("a0")].iter().chain(other_faults) {
        stream.network.repair(fault);
    }
    eventually("the last send to be done", || {
        stream.sender.healthy().groups == LAST_GROUP
    });
    assert!(job.b.wait_for_exit().success());
}

/// A link that has carried small messages, and the number of the last that it is to carry.
fn last_words(network: &Network) -> (Job<'_>, Stream<'_>, u64) {
    let (job, stream) = Job::linked(network, Mix::Only(KIB));
    stream.carry_up_to(WINDOW);
    (job, stream, 2 * WINDOW)
}

fn expect_delivery(stream: &Stream, last: u64) {
    stream.receiver.allow(last);
    assert!(stream.sender.rank.wait_for_exit().success());
    eventually("the last messages", || {
        stream.receiver.healthy().groups == last
    });
    stream.receiver.close();
}
