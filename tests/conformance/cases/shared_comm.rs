//! Long mixed traffic on a comm that several peers' ranks share, with either end falling behind.

use std::collections::VecDeque;
use std::ops::Range;
use std::thread;
use std::time::Duration;

use nccl_plugin_host::Request;
use testkit::{KIB, Random, until};

use crate::case::Case;
use crate::endpoint::{Receiver, Sender, slot};
use crate::rank::Rank;

/// Groups in flight, and the most buffers in one.
const DEPTH: usize = 8;
const WIDTH: usize = 8;

pub fn cases() -> Vec<Case> {
    vec![Case::pair(changing_traffic_never_crosses_tags)]
}

struct Message {
    seed: usize,
    tag: i32,
    len: usize,
    /// Its buffer, the same at both ends.
    room: Range<usize>,
}

fn changing_traffic_never_crosses_tags(rank: &Rank) {
    let room = rank.scaled(600 * KIB, 80 * KIB);
    let groups = plan(rank.scaled(6000, 300), rank.max_group(), room);
    rank.link(
        DEPTH * WIDTH * room,
        |sender| send(sender, &groups),
        |receiver| receive(receiver, &groups),
    );
}

/// Runs of tiny, small and mixed sizes, so that a plugin that adapts keeps changing its ways.
fn plan(count: usize, width: usize, room: usize) -> Vec<Vec<Message>> {
    let mut random = Random(1);
    let (mut largest, mut widest) = (0, 1);
    let group = |index: usize| {
        if random.below(30) == 0 {
            largest = [64, 64, 8 * KIB, 64 * KIB, room][random.below(5)];
            widest = [1, width][random.below(2)];
        }
        let positions = 0..1 + random.below(widest);
        let message = |position| Message {
            seed: index * WIDTH + position,
            tag: random.below(3) as i32,
            len: random.below(largest + 1) >> (4 * random.below(2)),
            room: slot(index % DEPTH * WIDTH + position, room, room),
        };
        positions.map(message).collect()
    };
    (0..count).map(group).collect()
}

fn send(sender: &Sender, groups: &[Vec<Message>]) {
    let mut random = Random(2);
    let mut flight: VecDeque<Vec<(Request, usize)>> = VecDeque::new();
    let retire = |sends: Vec<(Request, usize)>| {
        for (request, len) in sends {
            assert_eq!(sender.wait(request), [len]);
        }
    };
    for group in groups {
        dawdle(&mut random);
        if flight.len() == DEPTH {
            retire(flight.pop_front().unwrap());
        }
        // Tags go in any order, and each tag's messages in theirs.
        let mut order: Vec<_> = group.iter().collect();
        let first = random.below(3) as i32;
        order.sort_by_key(|message| (message.tag + first) % 3);
        let post = |message: &Message| {
            let slice = sender.message(message.range(), message.seed);
            let request = until("isend", || {
                let taken = sender.comm.isend(slice.tagged(message.tag)).unwrap();
                if taken.is_none() {
                    test_oldest(sender, &mut flight);
                }
                taken
            });
            (request, message.len)
        };
        let sends = order.into_iter().map(post).collect();
        flight.push_back(sends);
    }
    flight.into_iter().for_each(retire);
}

fn test_oldest(sender: &Sender, flight: &mut VecDeque<Vec<(Request, usize)>>) {
    let Some(sends) = flight.iter_mut().find(|sends| !sends.is_empty()) else {
        return;
    };
    if let Some(sizes) = sender.comm.test(&mut sends[0].0).unwrap() {
        assert_eq!(*sizes, [sends.remove(0).1]);
    }
}

fn receive(receiver: &Receiver, groups: &[Vec<Message>]) {
    let mut random = Random(3);
    let mut flight = VecDeque::new();
    let retire = |(request, group): (Request, &[Message])| {
        let lens: Vec<_> = group.iter().map(|message| message.len).collect();
        assert_eq!(receiver.wait(request), lens);
        for message in group {
            receiver.expect(message.range(), message.seed);
        }
    };
    for group in groups {
        dawdle(&mut random);
        if flight.len() == DEPTH {
            retire(flight.pop_front().unwrap());
        }
        let target = |message: &Message| {
            let slice = receiver.region.slice(message.room.clone());
            slice.tagged(message.tag)
        };
        let targets: Vec<_> = group.iter().map(target).collect();
        flight.push_back((receiver.post(&targets), &group[..]));
        if random.below(10) == 0 {
            flight.drain(..).for_each(retire);
        }
    }
    flight.into_iter().for_each(retire);
}

impl Message {
    fn range(&self) -> Range<usize> {
        self.room.start..self.room.start + self.len
    }
}

fn dawdle(random: &mut Random) {
    if random.below(40) == 0 {
        thread::sleep(Duration::from_millis(1));
    }
}
