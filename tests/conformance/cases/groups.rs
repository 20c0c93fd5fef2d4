//! Grouped receives, tags, and how many requests a comm holds.

use std::ops::Range;

use nccl_plugin_host::{Request, abi};
use testkit::{A_WHILE, KIB, within};

use crate::case::Case;
use crate::endpoint::{Receiver, Sender, slot};
use crate::rank::Rank;
use crate::target::Target;

const SLOT: usize = 160 * KIB;

pub fn cases() -> Vec<Case> {
    let grouped = [
        Case::pair(sends_find_their_tags_in_any_order).every_version_in_guest_too(),
        Case::pair(equal_tags_fill_in_posting_order),
        Case::pair(a_group_waits_for_its_last_message),
        Case::pair(a_send_without_a_match_holds_up_no_other),
    ];
    let grouped = grouped.map(|case| case.not_on(Target::is_nccl_socket, "it has no groups"));
    let mut cases = Vec::from(grouped);
    cases.push(Case::pair(a_comm_holds_every_request_it_must).every_version());
    cases
}

/// Message `index` lies in slot `index` at both ends, and its length depends on it.
fn len(index: usize) -> usize {
    [100, SLOT, 0, 4 * KIB + 1, 70 * KIB, 1, 64 * KIB, 129][index % 8]
}

/// Sends messages, each given as its index and tag, and waits for all of them.
fn send_all(sender: &Sender, messages: impl IntoIterator<Item = (usize, i32)>) {
    let post = |(index, tag)| {
        let message = sender.message(slot(index, SLOT, len(index)), index);
        (index, sender.post(message.tagged(tag)))
    };
    let requests: Vec<_> = messages.into_iter().map(post).collect();
    for (index, request) in requests {
        assert_eq!(sender.wait(request), [len(index)]);
    }
}

struct Group {
    request: Request,
    indices: Range<usize>,
}

impl Group {
    fn post(receiver: &Receiver, first: usize, tags: &[i32]) -> Self {
        let indices = first..first + tags.len();
        let target = |(index, &tag)| receiver.region.slice(slot(index, SLOT, SLOT)).tagged(tag);
        let targets: Vec<_> = indices.clone().zip(tags).map(target).collect();
        let request = receiver.post(&targets);
        Self { request, indices }
    }

    #[track_caller]
    fn check(self, receiver: &Receiver) {
        let expected: Vec<_> = self.indices.clone().map(len).collect();
        assert_eq!(receiver.wait(self.request), expected);
        for index in self.indices {
            receiver.expect(slot(index, SLOT, len(index)), index);
            receiver.buffer.fill(slot(index, SLOT, len(index)), 0);
        }
    }
}

fn sends_find_their_tags_in_any_order(rank: &Rank) {
    let tags = [5, 0, i32::MAX, 3, 65_541, 1, 261, 2];
    rank.link(
        8 * SLOT,
        |sender| {
            for size in 1..=8 {
                let order = (0..size).rev().map(|index| (index + size / 3) % size);
                send_all(sender, order.map(|index| (index, tags[index])));
            }
        },
        |receiver| {
            for size in 1..=8 {
                Group::post(receiver, 0, &tags[..size]).check(receiver);
            }
        },
    );
}

fn equal_tags_fill_in_posting_order(rank: &Rank) {
    rank.link(
        8 * SLOT,
        |sender| {
            let first = [(1, 9), (0, 4), (2, 4), (4, 9), (3, 4)];
            send_all(sender, first.into_iter().chain([(6, 4), (5, 9), (7, 4)]));
        },
        |receiver| {
            let first = Group::post(receiver, 0, &[4, 9, 4, 4, 9]);
            let second = Group::post(receiver, 5, &[9, 4, 4]);
            first.check(receiver);
            second.check(receiver);
        },
    );
}

fn a_group_waits_for_its_last_message(rank: &Rank) {
    rank.link(
        2 * SLOT,
        |sender| {
            let first = sender.post(sender.message(0..len(0), 0).tagged(1));
            rank.meet();
            rank.meet();
            send_all(sender, [(1, 2)]);
            sender.wait(first);
        },
        |receiver| {
            let mut group = Group::post(receiver, 0, &[1, 2]);
            rank.meet();
            let early = within(A_WHILE, || receiver.comm.test(&mut group.request).unwrap());
            assert_eq!(early, None);
            rank.meet();
            group.check(receiver);
        },
    );
}

fn a_send_without_a_match_holds_up_no_other(rank: &Rank) {
    for waiting in [3, 4] {
        rank.link(
            5 * SLOT,
            |sender| {
                let message = sender.message(slot(waiting, SLOT, len(waiting)), waiting);
                let message = message.tagged(7);
                // It may be refused, or taken for the later group.
                let early = within(A_WHILE, || sender.comm.isend(message).unwrap());
                send_all(sender, [(1, 2), (0, 1)]);
                sender.wait(early.unwrap_or_else(|| sender.post(message)));
            },
            |receiver| {
                Group::post(receiver, 0, &[1, 2]).check(receiver);
                Group::post(receiver, waiting, &[7]).check(receiver);
            },
        );
    }
}

fn a_comm_holds_every_request_it_must(rank: &Rank) {
    let groups = match rank.version {
        6 => abi::MAX_REQUESTS_V6,
        _ => abi::MAX_REQUESTS,
    };
    let width = rank.max_group();
    let tags: Vec<_> = (0..width as i32).collect();
    // The second round finds any request that the first did not give back.
    let rounds = rank.scaled(3, 2);
    rank.link(
        groups * width * SLOT,
        |sender| {
            for _ in 0..rounds {
                rank.meet();
                let indices = 0..groups * width;
                send_all(sender, indices.map(|index| (index, tags[index % width])));
            }
        },
        |receiver| {
            for _ in 0..rounds {
                let post = |group| Group::post(receiver, group * width, &tags);
                let posted: Vec<_> = (0..groups).map(post).collect();
                rank.meet();
                posted.into_iter().for_each(|group| group.check(receiver));
            }
        },
    );
}
