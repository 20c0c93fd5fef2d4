//! Peers that exit, close or pause.

use std::thread;
use std::time::{Duration, Instant};

use nccl_plugin_host::abi;
use testkit::process::exit_at_once;
use testkit::{A_WHILE, KIB, Log, MIB, PATIENCE, try_until, within};

use super::data::send_ahead;
use super::misuse::{expect_code, send_until_error};
use crate::case::Case;
use crate::endpoint::slot;
use crate::process::{Stopped, fork_idle_child};
use crate::rank::{End, Rank};
use crate::target::Target;

/// The promised time from a peer's exit to the error.
const DETECTION_TIME: Duration = Duration::from_secs(2);

pub fn cases() -> Vec<Case> {
    const WAITS: &str = "NCCL's IB transport keeps waiting";
    const FORK: &str = "a child keeps NCCL's sockets open";
    const EAGER: &str = "on verbs no send is done before its receive is posted";
    const ON_GPU: &str = "a device that takes GPU pointers takes no message ahead of its receive";
    let ahead = |name, close| {
        Case::pair(move |rank| send_ahead_and_leave(rank, close))
            .named(name)
            .not_on(Target::is_verbs, EAGER)
            .not_on(Target::is_cuda_ipc, ON_GPU)
    };
    vec![
        Case::pair(|rank| lose_sender(rank, || ()))
            .named("a_receive_fails_when_the_sender_exits")
            .every_version()
            .not_on(Target::is_nccl_ib, WAITS),
        Case::pair(|rank| lose_receiver(rank, || ()))
            .named("a_send_fails_when_the_receiver_exits")
            .not_on(Target::is_nccl_ib, WAITS),
        Case::pair(|rank| lose_sender(rank, || _ = fork_idle_child()))
            .named("a_receive_fails_although_the_senders_child_lives")
            .not_on_nccl(FORK),
        Case::pair(|rank| lose_receiver(rank, || _ = fork_idle_child()))
            .named("a_send_fails_although_the_receivers_child_lives")
            .not_on_nccl(FORK),
        Case::pair(a_message_cut_short_by_an_exit_is_not_delivered)
            .not_on(Target::is_nccl_ib, WAITS),
        Case::pair(done_sends_arrive_after_the_sender_has_gone),
        Case::pair(a_send_is_done_although_the_receiver_exits_with_more_posted),
        ahead("sends_done_ahead_arrive_after_close_and_exit", true),
        ahead("sends_done_ahead_arrive_after_a_bare_exit", false),
        Case::pair(an_idle_peers_close_is_no_cause_for_warning)
            .not_on_nccl("NCCL's transports do not use the logger"),
        Case::pair(a_stopped_peer_is_not_dead).stops_its_peer(),
    ]
}

/// A real driver first tears down the peer's contexts, for as long as that takes on a busy GPU.
fn detection_time(rank: &Rank) -> Duration {
    match rank.target.on_real_gpu() {
        true => PATIENCE,
        false => DETECTION_TIME,
    }
}

fn lose_sender(rank: &Rank, before_exit: fn()) {
    match rank.connect(MIB) {
        End::Sender(sender) => {
            sender.send(MIB, 1);
            before_exit();
            rank.meet();
            exit_at_once(0);
        }
        End::Receiver(receiver) => {
            receiver.receive(MIB, 1);
            let mut request = receiver.post(&[receiver.region.all()]);
            rank.meet();
            let outcome = within(detection_time(rank), || {
                receiver.comm.test(&mut request).transpose()
            });
            expect_code(outcome.expect("still pending"), abi::REMOTE_ERROR);
            receiver.close();
        }
    }
}

fn lose_receiver(rank: &Rank, before_exit: fn()) {
    match rank.connect(MIB) {
        End::Receiver(receiver) => {
            receiver.receive(MIB, 1);
            receiver.post(&[receiver.region.all()]);
            before_exit();
            rank.meet();
            exit_at_once(0);
        }
        End::Sender(sender) => {
            sender.send(MIB, 1);
            rank.meet();
            let start = Instant::now();
            let outcome = send_until_error(&sender, sender.region.all());
            let time = start.elapsed();
            assert!(time < detection_time(rank), "took {time:?}");
            expect_code(outcome, abi::REMOTE_ERROR);
            sender.close();
        }
    }
}

fn a_message_cut_short_by_an_exit_is_not_delivered(rank: &Rank) {
    let len = rank.scaled(64 * MIB, 8 * MIB);
    match rank.connect(len) {
        End::Sender(sender) => {
            sender.send(MIB, 1);
            let mut request = sender.post(sender.message(0..len, 2));
            sender.comm.test(&mut request).unwrap();
            exit_at_once(0);
        }
        End::Receiver(receiver) => {
            receiver.receive(MIB, 1);
            let mut request = receiver.post(&[receiver.region.all()]);
            rank.peers.await_exit();
            let outcome = within(detection_time(rank), || {
                receiver.comm.test(&mut request).transpose()
            });
            match outcome.expect("still pending") {
                // An adapter or a worker may have been quicker than the exit.
                Ok(_) => receiver.expect(0..len, 2),
                failure => expect_code(failure, abi::REMOTE_ERROR),
            }
            receiver.close();
        }
    }
}

/// The receives are posted, but not tested until the sender is gone.
fn done_sends_arrive_after_the_sender_has_gone(rank: &Rank) {
    let range = |index| slot(index, 4 * KIB, (4 * KIB) >> index);
    match rank.connect(32 * KIB) {
        End::Sender(sender) => {
            rank.meet();
            for index in 0..7 {
                sender.wait(sender.post(sender.message(range(index), index)));
            }
            sender.close();
            exit_at_once(0);
        }
        End::Receiver(receiver) => {
            let post = |index| receiver.post(&[receiver.region.slice(range(index))]);
            // One more than is sent, so that the sender leaves some of what it was told unused.
            let requests: Vec<_> = (0..8).map(post).collect();
            rank.meet();
            rank.peers.await_exit();
            thread::sleep(A_WHILE);
            for (index, request) in requests.into_iter().enumerate().take(7) {
                assert_eq!(receiver.wait(request), [range(index).len()]);
                receiver.expect(range(index), index);
            }
            receiver.close();
        }
    }
}

/// While the sender has large buffers to fill, acknowledgements over TCP may be held back.
fn a_send_is_done_although_the_receiver_exits_with_more_posted(rank: &Rank) {
    const LEN: usize = 128 * KIB;
    const SENT: usize = 5;
    let range = |index| slot(index, LEN, LEN);
    match rank.connect(8 * LEN) {
        End::Sender(sender) => {
            // This opens the bulk streams.
            (0..4).for_each(|index| sender.send(8 * LEN, index));
            rank.meet();
            let post = |index| sender.post(sender.message(range(index), index));
            let requests: Vec<_> = (0..SENT).map(post).collect();
            requests.into_iter().for_each(|it| _ = sender.wait(it));
            sender.close();
        }
        End::Receiver(receiver) => {
            (0..4).for_each(|index| receiver.receive(8 * LEN, index));
            let post = |index| receiver.post(&[receiver.region.slice(range(index))]);
            let requests: Vec<_> = (0..8).map(post).collect();
            rank.meet();
            for request in requests.into_iter().take(SENT) {
                assert_eq!(receiver.wait(request), [LEN]);
            }
            exit_at_once(0);
        }
    }
}

/// As much as completes with no receive posted: more than the receiver's kernel takes unasked.
fn send_ahead_and_leave(rank: &Rank, close: bool) {
    const LEN: usize = 16 * KIB;
    match rank.connect(LEN) {
        End::Sender(sender) => {
            rank.tell(send_ahead(&sender, LEN).0);
            if close {
                sender.close();
            }
            exit_at_once(0);
        }
        End::Receiver(receiver) => {
            let done = rank.hear();
            assert!(done > 0, "no send completed ahead of its receive");
            rank.peers.await_exit();
            thread::sleep(A_WHILE);
            (0..done).for_each(|index| receiver.receive(LEN, index));
            let target = [receiver.region.all()];
            // The send that was not yet done may arrive too.
            let outcome = (0..2).try_for_each(|_| {
                let mut request = try_until("irecv", || receiver.comm.irecv(&target))?;
                try_until("an error", || receiver.comm.test(&mut request)).map(drop)
            });
            expect_code(outcome, abi::REMOTE_ERROR);
            receiver.close();
        }
    }
}

fn an_idle_peers_close_is_no_cause_for_warning(rank: &Rank) {
    for closes_first in [rank.receives, !rank.receives] {
        let end = rank.connect(KIB);
        end.carry(KIB, 1);
        rank.meet();
        if closes_first {
            end.close();
            rank.meet();
        } else {
            rank.meet();
            thread::sleep(A_WHILE);
            end.close();
        }
    }
    assert_eq!(Log::of_this_process().warnings(), [""; 0]);
}

fn a_stopped_peer_is_not_dead(rank: &Rank) {
    rank.link(
        KIB,
        |sender| {
            rank.tell(std::process::id() as usize);
            rank.hear();
            sender.send(KIB, 1);
        },
        |receiver| {
            let stopped = Stopped::new(rank.hear());
            let mut request = receiver.post(&[receiver.region.all()]);
            let pause = DETECTION_TIME + A_WHILE;
            let early = within(pause, || receiver.comm.test(&mut request).unwrap());
            assert_eq!(early, None);
            drop(stopped);
            rank.tell(0);
            assert_eq!(receiver.wait(request), [KIB]);
            receiver.expect(0..KIB, 1);
        },
    );
}
