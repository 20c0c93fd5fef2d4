//! LL and LL128: a thread stands in for the GPU, and reads lines as soon as their flags show.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use nccl_plugin_host::Buffer;
use testkit::memory::read_as_flags_show;
use testkit::{KIB, eventually, until};

use crate::case::Case;
use crate::rank::Rank;
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    let watched = [
        Case::pair(ll_flags_follow_their_data),
        Case::pair(ll128_flags_follow_their_lines)
            .not_on(Target::is_verbs, "the order within a line is the NIC's"),
    ];
    let watched = watched.map(|case| {
        case.every_version()
            .not_on(
                Target::is_nccl_socket,
                "the kernel copies in no fixed order",
            )
            .not_on(Target::is_cuda_ipc, "only a kernel can watch GPU memory")
    });
    let check = Case::alone(the_reader_sees_an_early_flag).on([Target::Tcp]);
    watched.into_iter().chain([check]).collect()
}

/// LL's messages are small enough to be sent ahead of their receives, which is a data path of its
/// own. Even `memcpy` keeps LL's 8 bytes together, so where Braid copies, whole lines are checked:
/// Braid cannot tell LL from LL128.
fn ll_flags_follow_their_data(rank: &Rank) {
    let line = if rank.target.is_verbs() { 8 } else { 128 };
    for len in [4 * KIB + 128, 16 * KIB, 64 * KIB] {
        poll_while_receiving(rank, line, len);
    }
}

fn ll128_flags_follow_their_lines(rank: &Rank) {
    poll_while_receiving(rank, 128, 614_400);
}

fn the_reader_sees_an_early_flag(_: &Rank) {
    for line in [8, 64, 128] {
        let buffer = Buffer::new(2 * line);
        buffer.write(0, &1u32.to_ne_bytes().repeat(line / 2));
        assert_eq!(read_as_flags_show(&buffer, line, 1, &|| ()), None);
        buffer.write(2 * line - 8, &[0; 4]);
        assert_eq!(read_as_flags_show(&buffer, line, 1, &|| ()), Some(1));
    }
}

/// Every word of message `step` is `step`, and the last of each line counts as its flag.
pub fn poll_while_receiving(rank: &Rank, line: usize, len: usize) {
    let steps = 1..=rank.scaled(60, 10) as u32;
    rank.link(
        len,
        |sender| {
            for step in steps.clone() {
                sender.buffer.write(0, &step.to_ne_bytes().repeat(len / 4));
                sender.wait(sender.post(sender.region.all()));
            }
        },
        |receiver| {
            let (buffer, target) = (&receiver.buffer, receiver.region.all());
            for step in steps.clone() {
                let is_reading = AtomicBool::new(false);
                thread::scope(|scope| {
                    scope.spawn(|| {
                        let start = || is_reading.store(true, Relaxed);
                        let early = read_as_flags_show(buffer, line, step, &start);
                        assert_eq!(early, None, "this line's flag came before its data");
                    });
                    // A small copy is over before a new thread has started.
                    eventually("the reader", || is_reading.load(Relaxed));
                    let post = || receiver.comm.irecv_optional(target).unwrap();
                    receiver.wait(until("irecv", post));
                });
            }
        },
    );
}
