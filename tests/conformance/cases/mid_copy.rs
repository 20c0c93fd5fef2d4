//! Aborts and exits that strike while a copy between GPUs is under way. A real copy is over in
//! microseconds, so these run on the mock driver, which can hold one.

use std::thread;

use nccl_plugin_host::{Request, abi};
use testkit::mock::Gpu;
use testkit::process::exit_at_once;
use testkit::{A_WHILE, MIB, eventually, try_until, until};

use super::misuse::expect_code;
use crate::case::Case;
use crate::endpoint::{BLANK, Receiver, Sender, expect_blank};
use crate::rank::{End, Rank};
use crate::target::Target;

/// What a sender writes into a buffer that it has taken back.
const REUSED: u8 = 0x5A;

pub fn cases() -> Vec<Case> {
    let cases = [
        Case::pair(deregistration_outlasts_the_copy),
        Case::pair(|rank| take_back(rank, false, true))
            .named("a_buffer_taken_back_is_not_delivered"),
        Case::pair(|rank| take_back(rank, true, true))
            .named("a_buffer_taken_back_never_shows_in_a_polled_receive"),
        Case::pair(|rank| take_back(rank, false, false)).named("a_sender_may_free_its_buffer"),
        Case::pair(a_sender_may_exit),
        Case::pair(a_receiver_may_exit),
    ];
    cases.map(|case| case.only_on(Target::on_mock_gpu)).into()
}

/// Gives each end its request, once the copy of a second message has begun and is held.
fn mid_copy(
    rank: &Rank,
    polled: bool,
    send: impl FnOnce(Sender, Request),
    receive: impl FnOnce(Receiver, Request),
) {
    match rank.connect(MIB) {
        End::Sender(sender) => {
            sender.send(MIB, 1);
            rank.meet();
            let mut request = sender.post(sender.message(0..MIB, 2));
            assert_eq!(sender.comm.test(&mut request).unwrap(), None);
            rank.meet();
            send(sender, request);
        }
        End::Receiver(receiver) => {
            receiver.receive(MIB, 1);
            let (gpu, target) = (Gpu::cuda(), receiver.region.all());
            gpu.hold_copies(true);
            rank.meet();
            let mut request = match polled {
                true => until("irecv", || receiver.comm.irecv_optional(target).unwrap()),
                false => receiver.post(&[target]),
            };
            eventually("the copy to begin", || {
                assert_eq!(receiver.comm.test(&mut request).unwrap(), None);
                gpu.held_waits() > 0
            });
            rank.meet();
            receive(receiver, request);
        }
    }
}

fn let_the_copy_land() {
    Gpu::cuda().hold_copies(false);
}

fn expect_whole_or_error(receiver: &Receiver, mut request: Request) {
    match until("the receive", || {
        receiver.comm.test(&mut request).transpose()
    }) {
        Ok(_) => receiver.expect(0..MIB, 2),
        failure => expect_code(failure, abi::REMOTE_ERROR),
    }
}

fn deregistration_outlasts_the_copy(rank: &Rank) {
    mid_copy(
        rank,
        false,
        |sender, _| {
            rank.meet();
            sender.close();
        },
        |receiver, _| {
            let buffer = receiver.buffer.clone();
            let comm = thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(A_WHILE);
                    let_the_copy_land();
                });
                let comm = receiver.release();
                buffer.fill(0..MIB, BLANK);
                comm
            });
            thread::sleep(A_WHILE);
            expect_blank(&buffer, 0..MIB);
            rank.meet();
            comm.close().unwrap();
        },
    );
}

fn take_back(rank: &Rank, polled: bool, reuses: bool) {
    mid_copy(
        rank,
        polled,
        |sender, _| {
            let kept = reuses.then(|| sender.buffer.clone());
            let comm = sender.release();
            kept.iter().for_each(|buffer| buffer.fill(0..MIB, REUSED));
            rank.meet();
            rank.meet();
            comm.close().unwrap();
        },
        |receiver, request| {
            rank.meet();
            let_the_copy_land();
            expect_whole_or_error(&receiver, request);
            let buffer = receiver.buffer.clone();
            receiver.close();
            // A kernel takes these bytes as they land, whatever `test` says later.
            let shows = |word: &[u8]| word == [REUSED; 8];
            assert!(!polled || !buffer.to_vec(0..MIB).chunks(8).any(shows));
            rank.meet();
        },
    );
}

fn a_sender_may_exit(rank: &Rank) {
    mid_copy(
        rank,
        false,
        |_sender, _| exit_at_once(0),
        |receiver, request| {
            rank.peers.await_exit();
            let_the_copy_land();
            expect_whole_or_error(&receiver, request);
            receiver.close();
        },
    );
}

fn a_receiver_may_exit(rank: &Rank) {
    mid_copy(
        rank,
        false,
        |sender, mut request| {
            let outcome = try_until("the send", || sender.comm.test(&mut request));
            expect_code(outcome, abi::REMOTE_ERROR);
            sender.close();
        },
        |_receiver, _| exit_at_once(0),
    );
}
