//! What a schedule sets out to do: its messages, its hosts' habits and its share of bad luck.

use crate::tests::random::Random;
use crate::{ALWAYS_EAGER, EAGER_LIMIT, MAX_GROUP, MAX_RECEIVES, SLOTS};

pub struct Plan {
    /// In the order of their receives, so that a message's number is its slot.
    pub messages: Vec<Message>,
    pub tags: usize,
    pub max_group: usize,
    pub max_receives: usize,
    /// It posts nothing until the sender has to wait for it.
    pub receiver_is_late: bool,
    pub receiver_stages: bool,
    pub sender_has_gpu: bool,
    /// Of four path sets, so many are on verbs.
    pub verbs_share: usize,
    /// A fault is due when so many messages have been sent, the last first.
    pub faults: Vec<usize>,
    pub ending: Ending,
    /// False only to show what the fence is for.
    pub fences: bool,
}

#[derive(Clone, Copy)]
pub struct Message {
    pub tag: i32,
    pub len: u32,
    pub capacity: u32,
    pub from_gpu: bool,
    pub to_gpu: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    StaysOpen,
    SenderLeavesWhenDone,
    ReceiverLeavesWhenDone,
    /// At any moment, as one of the faults.
    SenderAborts,
    ReceiverAborts,
}

#[derive(Clone, Copy)]
enum Size {
    Empty,
    Tiny,
    Around(usize),
    Middling,
    Large,
}

impl Plan {
    pub fn new(random: &mut Random) -> Self {
        use Size::*;
        let all = [
            Empty,
            Tiny,
            Tiny,
            Tiny,
            Around(ALWAYS_EAGER),
            Around(EAGER_LIMIT),
            Large,
            Large,
        ];
        let mut mostly_tiny = [Tiny; 24];
        mostly_tiny[..2].copy_from_slice(&[Empty, Large]);
        let (sizes, count): (&[Size], _) = match random.below(40) {
            0 | 1 => (&mostly_tiny, SLOTS..=3 * SLOTS),
            2 => (&[Tiny], SLOTS..=2 * SLOTS),
            3 => (&[Middling, Middling, Tiny], 20..=60),
            4..12 => (&mostly_tiny, 20..=80),
            12..22 => (&[Large], 1..=12),
            _ => (&all, 1..=24),
        };
        let (count, tags) = (random.within(count), random.pick(&[1, 1, 2, 3, MAX_GROUP]));
        let (sender_has_gpu, receiver_stages) = (random.one_in(5), random.one_in(5));
        let messages = (0..count).map(|_| {
            let len = match random.pick(sizes) {
                Empty => 0,
                Tiny => random.within(1..=300),
                Around(limit) => random.within(limit - 1..=limit + 1),
                Middling => random.within(ALWAYS_EAGER..=EAGER_LIMIT),
                Large => random.within(EAGER_LIMIT + 1..=600_000),
            } as u32;
            Message {
                tag: random.below(tags) as i32,
                len,
                capacity: len + random.pick(&[0, 0, 1, 1 << 20]),
                from_gpu: sender_has_gpu && random.one_in(2),
                to_gpu: receiver_stages && random.one_in(2),
            }
        });
        let messages = messages.collect();
        let mut faults: Vec<_> = (0..random.below(7))
            .map(|_| random.within(0..=count))
            .collect();
        faults.sort_unstable_by(|a, b| b.cmp(a));
        Self {
            messages,
            tags,
            max_group: random.pick(&[1, 1, 3, MAX_GROUP]),
            max_receives: random.pick(&[1, 2, 8, MAX_RECEIVES, MAX_RECEIVES]),
            receiver_is_late: random.one_in(4),
            receiver_stages,
            sender_has_gpu,
            verbs_share: random.below(5),
            faults,
            ending: random.pick(&[
                Ending::StaysOpen,
                Ending::StaysOpen,
                Ending::SenderLeavesWhenDone,
                Ending::SenderLeavesWhenDone,
                Ending::ReceiverLeavesWhenDone,
                Ending::SenderAborts,
                Ending::ReceiverAborts,
            ]),
            fences: true,
        }
    }
}
