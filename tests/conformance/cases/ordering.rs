//! LL and LL128: a thread stands in for the GPU, and reads lines as soon as their flags show.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Instant;

use nccl_plugin_host::Buffer;
use testkit::{KIB, PATIENCE, until};

use crate::case::Case;
use crate::rank::Rank;
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    const BLIND: &str = "only a kernel can watch GPU memory as it fills";
    let cases = [
        Case::pair(ll_flags_follow_their_data).every_version(),
        Case::pair(ll128_flags_follow_their_lines)
            .every_version()
            .not_on(
                Target::is_nccl_socket,
                "the kernel copies in no fixed order",
            )
            .not_on(Target::is_verbs, "the order within a line is the NIC's"),
    ];
    cases
        .map(|case| case.not_on(Target::is_cuda_ipc, BLIND))
        .into()
}

fn ll_flags_follow_their_data(rank: &Rank) {
    poll_while_receiving(rank, 8, 64 * KIB);
}

fn ll128_flags_follow_their_lines(rank: &Rank) {
    poll_while_receiving(rank, 128, 614_400);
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
            let target = receiver.region.all();
            for step in steps.clone() {
                thread::scope(|scope| {
                    scope.spawn(|| read_as_flags_show(&receiver.buffer, line, step));
                    let post = || receiver.comm.irecv_optional(target).unwrap();
                    receiver.wait(until("irecv", post));
                });
            }
        },
    );
}

fn read_as_flags_show(buffer: &Buffer, line: usize, step: u32) {
    let start = buffer.as_ptr().cast::<AtomicU32>();
    // SAFETY: the buffer is aligned and outlives the slice, and atomics allow for other writers.
    let words = unsafe { std::slice::from_raw_parts(start, buffer.len() / 4) };
    let mut lines: Vec<_> = words.chunks_exact(line / 4).enumerate().collect();
    // Only a reader that follows the copy sees lines as they fill, and either end may come first.
    if step.is_multiple_of(2) {
        lines.reverse();
    }
    let started = Instant::now();
    for (index, line) in lines {
        let (flag, data) = line.split_last().unwrap();
        for spins in 1u32.. {
            match flag.load(Ordering::Acquire) {
                seen if seen == step => break,
                seen => assert_eq!(seen, step - 1, "foreign bytes in line {index}"),
            }
            if spins % 1024 == 0 {
                assert!(started.elapsed() < PATIENCE, "line {index} never came");
                thread::yield_now();
            }
        }
        let whole = data.iter().all(|word| word.load(Ordering::Relaxed) == step);
        assert!(whole, "the flag of line {index} came before its data");
    }
}
