//! Keeps one end of a connection busy, and checks what arrives.

use std::collections::VecDeque;
use std::ops::Range;

use nccl_plugin_host::{Buffer, Comm, Region, Request, Result};

use serde::{Deserialize, Serialize};

use super::end::Stage;
use crate::{KIB, Random};

/// Groups in flight, as in NCCL.
pub const WINDOW: u64 = 8;
/// More than the window, so that memory lies unused for a while and a late write shows.
const SLOTS: u64 = WINDOW + 2;
/// What memory holds while the plugin has no business with it.
const BLANK: u8 = 0xEE;

/// The messages of a stream, which both ends work out from their numbers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Mix {
    /// From nothing up to this size, alone and in groups.
    UpTo(usize),
    Only(usize),
}

struct Message {
    /// Where it lies in its group's memory.
    offset: usize,
    len: usize,
    tag: i32,
    seed: u64,
}

/// Each receive is this much larger than its message.
const SLACK: usize = 64;

impl Mix {
    /// The most memory that a group takes.
    fn room(self) -> usize {
        let (Self::UpTo(largest) | Self::Only(largest)) = self;
        largest + 8 * SLACK
    }

    /// The messages that one receive takes, which are `max_group` at most.
    fn group(self, number: u64, max_group: usize) -> Vec<Message> {
        let mut random = Random(number);
        let count = match self {
            Self::UpTo(_) => random.pick(&[1, 1, 1, 1, 2, 3, 8]).min(max_group),
            Self::Only(_) => 1,
        };
        let mut end = 0;
        let message = |tag| {
            let len = match self {
                Self::UpTo(largest) => size(&mut random, largest / count),
                Self::Only(len) => len,
            };
            let (offset, seed) = (end, random.word());
            end += len + SLACK;
            Message {
                offset,
                len,
                tag,
                seed,
            }
        };
        (0..count as i32).map(message).collect()
    }
}

fn size(random: &mut Random, largest: usize) -> usize {
    let bound = match random.below(32) {
        0..2 => 0,
        2..8 => 64,
        8..16 => 8 * KIB,
        16..26 => 64 * KIB,
        26..31 => largest / 8,
        _ => largest,
    };
    random.below(bound.min(largest) + 1)
}

pub struct Traffic {
    mix: Mix,
    max_group: usize,
    buffer: Buffer,
    region: Region,
    open: VecDeque<Group>,
    pub begun: u64,
}

struct Group {
    number: u64,
    messages: Vec<Message>,
    requests: Vec<Request>,
}

impl Traffic {
    pub fn new(comm: &Comm, mix: Mix, max_group: usize) -> Result<Self> {
        let buffer = Buffer::new(SLOTS as usize * mix.room());
        buffer.fill(0..buffer.len(), BLANK);
        let region = comm.register(&buffer)?;
        let open = VecDeque::new();
        Ok(Self {
            mix,
            max_group,
            buffer,
            region,
            open,
            begun: 0,
        })
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    /// Posts what it may, and gives the bytes of the oldest group if that is done.
    pub fn advance(&mut self, stage: &Stage, allowed: u64) -> Result<Option<usize>> {
        let sends = matches!(stage, Stage::Sending(_));
        while self.post(stage)? && self.begun < allowed && (self.open.len() as u64) < WINDOW {
            self.begin(sends);
        }
        let done = if sends {
            self.test_sends(stage.comm())?
        } else {
            self.test_receive(stage.comm())?
        };
        let group = done.then(|| self.open.pop_front().unwrap());
        Ok(group.map(|group| group.messages.iter().map(|message| message.len).sum()))
    }

    pub fn close(self, comm: &Comm) {
        if self.is_idle() {
            self.expect_blank(0..self.buffer.len());
        }
        comm.dereg_mr(self.region).unwrap();
    }

    fn begin(&mut self, sends: bool) {
        let number = self.begun;
        let mut messages = self.mix.group(number, self.max_group);
        for message in &mut messages {
            message.offset += (number % SLOTS) as usize * self.mix.room();
            if sends {
                self.buffer.fill_pattern(place(message), message.seed);
            } else {
                self.expect_blank(place(message));
            }
        }
        if sends {
            // Tags match a group's sends, in whatever order they come.
            let turn = number as usize % messages.len();
            messages.rotate_left(turn);
        }
        let requests = Vec::new();
        self.open.push_back(Group {
            number,
            messages,
            requests,
        });
        self.begun += 1;
    }

    /// Says whether the plugin has taken all of the newest group.
    fn post(&mut self, stage: &Stage) -> Result<bool> {
        let Some(group) = self.open.back_mut() else {
            return Ok(true);
        };
        let (messages, requests) = (&group.messages, &mut group.requests);
        let slice = |message: &Message, slack| {
            let range = message.offset..message.offset + message.len + slack;
            self.region.slice(range).tagged(message.tag)
        };
        match stage {
            Stage::Sending(comm) => {
                for message in &messages[requests.len()..] {
                    match comm.isend(slice(message, 0))? {
                        Some(request) => requests.push(request),
                        None => return Ok(false),
                    }
                }
            }
            Stage::Receiving(comm) if requests.is_empty() => {
                let slices = Vec::from_iter(messages.iter().map(|it| slice(it, SLACK)));
                requests.extend(comm.irecv(&slices)?);
            }
            _ => {}
        }
        Ok(!requests.is_empty())
    }

    fn test_sends(&mut self, comm: &Comm) -> Result<bool> {
        let Some(group) = self.open.front_mut() else {
            return Ok(false);
        };
        for (request, message) in group.requests.iter_mut().zip(&group.messages) {
            if !request.is_done() {
                if comm.test(request)?.is_none() {
                    return Ok(false);
                }
                // A replay must not read it again.
                self.buffer.fill(place(message), BLANK);
            }
        }
        Ok(group.requests.len() == group.messages.len())
    }

    fn test_receive(&mut self, comm: &Comm) -> Result<bool> {
        let oldest = self.open.front_mut();
        let request = oldest.and_then(|group| group.requests.first_mut());
        let outcome = request.map(|request| comm.test(request));
        let Some(sizes) = outcome.transpose()?.flatten() else {
            return Ok(false);
        };
        let (number, messages) = (self.open[0].number, &self.open[0].messages);
        for (message, &size) in messages.iter().zip(&*sizes) {
            let Message { len, tag, seed, .. } = *message;
            assert_eq!(size, len, "the size of group {number}, tag {tag}");
            if let Some(at) = self.buffer.pattern_mismatch(place(message), seed) {
                panic!("a wrong byte at {at} of {len} in group {number}, tag {tag}");
            }
            let end = place(message).end;
            self.expect_blank(end..end + SLACK);
            self.buffer.fill(place(message), BLANK);
        }
        Ok(true)
    }

    fn expect_blank(&self, range: Range<usize>) {
        const BLOCK: usize = 4096;
        let mut found = [0; BLOCK];
        for start in range.clone().step_by(BLOCK) {
            let len = BLOCK.min(range.end - start);
            self.buffer.read(start, &mut found[..len]);
            let blank = found[..len] == [BLANK; BLOCK][..len];
            assert!(blank, "memory near {start} was written outside a receive");
        }
    }
}

fn place(message: &Message) -> Range<usize> {
    message.offset..message.offset + message.len
}
