//! Registration.

use std::thread;
use std::time::Duration;

use nccl_plugin_host::{Buffer, Comm};
use testkit::{KIB, MIB};

use super::data::Stream;
use super::disturbances::while_disturbed;
use crate::case::Case;
use crate::endpoint::{Loopback, allocate, expect_pattern};
use crate::rank::Rank;

pub fn cases() -> Vec<Case> {
    vec![
        Case::alone(each_registration_of_a_range_stands_alone).every_version(),
        Case::alone(a_region_may_start_and_end_anywhere),
        Case::alone(new_pages_at_an_old_address_are_the_ones_used).not_on_gpu(),
        Case::pair(registering_does_not_disturb_traffic),
    ]
}

fn each_registration_of_a_range_stands_alone(rank: &Rank) {
    let link = Loopback::new(rank.net(), 128 * KIB);
    let Loopback { sender, receiver } = &link;
    let from = sender.comm.register(&sender.buffer).unwrap();
    let to = receiver.comm.register(&receiver.buffer).unwrap();
    sender.message(0..128 * KIB, 1);
    link.transfer(from.all(), to.all());
    receiver.expect(0..128 * KIB, 1);
    sender.comm.dereg_mr(from).unwrap();
    receiver.comm.dereg_mr(to).unwrap();
    link.finish(128 * KIB, 2);
}

fn a_region_may_start_and_end_anywhere(rank: &Rank) {
    let link = Loopback::new(rank.net(), KIB);
    let (source, target) = (allocate(MIB), allocate(MIB));
    for (start, len) in [(1, 1), (4095, 2), (4097, 100_001), (MIB - 3, 3)] {
        let register = |comm: &Comm, buffer: &Buffer| {
            let data = buffer.as_ptr().wrapping_add(start);
            // SAFETY: the range is inside the buffer, which outlives the registration.
            unsafe { comm.reg_mr(data, len, buffer.pointer_type()) }.unwrap()
        };
        let from = register(&link.sender.comm, &source);
        let to = register(&link.receiver.comm, &target);
        source.fill_pattern(start..start + len, start as u64);
        assert_eq!(link.transfer(from.all(), to.all()), len);
        expect_pattern(&target, start..start + len, start);
        link.sender.comm.dereg_mr(from).unwrap();
        link.receiver.comm.dereg_mr(to).unwrap();
    }
    link.close();
}

fn new_pages_at_an_old_address_are_the_ones_used(rank: &Rank) {
    const LEN: usize = 128 * KIB;
    let link = Loopback::new(rank.net(), KIB);
    let (source, target) = (Buffer::new(LEN), Buffer::new(LEN));
    for round in 0..3 {
        let from = link.sender.comm.register(&source).unwrap();
        let to = link.receiver.comm.register(&target).unwrap();
        source.fill_pattern(0..LEN, round as u64);
        link.transfer(from.all(), to.all());
        expect_pattern(&target, 0..LEN, round);
        link.sender.comm.dereg_mr(from).unwrap();
        link.receiver.comm.dereg_mr(to).unwrap();
        replace_pages(&source);
        replace_pages(&target);
    }
    link.close();
}

fn replace_pages(buffer: &Buffer) {
    let start = buffer.as_ptr().cast();
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: this replaces the buffer's own mapping, which nothing is using.
    let mapped = unsafe { libc::mmap(start, buffer.len(), access, flags, -1, 0) };
    assert_eq!(mapped, start);
}

fn registering_does_not_disturb_traffic(rank: &Rank) {
    let stream = Stream {
        count: rank.scaled(3000, 100),
        largest: 128 * KIB,
    };
    rank.link(
        stream.bytes(),
        |to| while_registering(&to.comm, &to.buffer, || stream.send(to)),
        |from| while_registering(&from.comm, &from.buffer, || stream.receive(from)),
    );
}

/// Another thread registers and deregisters fresh memory, and the very memory that is in use.
fn while_registering(comm: &Comm, busy: &Buffer, traffic: impl FnOnce()) {
    let register = || {
        let regions = [&allocate(16 * KIB), busy].map(|b| comm.register(b).unwrap());
        thread::sleep(Duration::from_micros(50));
        for region in regions {
            comm.dereg_mr(region).unwrap();
        }
    };
    while_disturbed(Duration::ZERO, register, traffic);
}
