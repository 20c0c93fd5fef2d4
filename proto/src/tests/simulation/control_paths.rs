//! The two processes' control channels, and the control paths that carry them.

use super::{Rare, Reached};
use crate::control_channel::{ControlChannel, Cursor, HEADER_BYTES, MAX_PACKET_BYTES};
use crate::message::{LinkMessage, Message};
use crate::tests::random::Random;

const MAX_PATHS: usize = 3;

#[derive(Default)]
pub struct ControlPaths {
    pub channels: [ControlChannel; 2],
    /// Messages travel under their number in place of a link's, so that a gap or a repeat shows.
    sent: [u64; 2],
    received: [u64; 2],
    paths: Vec<ControlPath>,
}

struct ControlPath {
    is_queue_pair: bool,
    packet_limit: usize,
    /// The traffic from each side.
    directions: [Direction; 2],
}

#[derive(Default)]
struct Direction {
    cursor: Cursor,
    flying: Vec<u8>,
    /// A stream's unread bytes, or a queue pair's last packet.
    inbox: Vec<u8>,
}

impl ControlPaths {
    pub fn number(&mut self, side: usize, message: LinkMessage) -> Message {
        self.sent[side] += 1;
        Message::Link(self.sent[side], message)
    }

    pub fn next_message(&mut self, side: usize) -> Option<LinkMessage> {
        loop {
            if let Message::Link(number, message) = self.channels[side].next_message().unwrap()? {
                self.received[side] += 1;
                assert_eq!(number, self.received[side], "a message is out of order");
                return Some(message);
            }
        }
    }

    pub fn has_delivered(&self, from: usize) -> bool {
        self.channels[1 - from].received() == self.channels[from].posted()
    }

    /// Whether that side has neither a message nor an acknowledgement to deliver.
    pub fn is_idle(&self, from: usize) -> bool {
        let is_acknowledged =
            self.channels[from].received() == self.channels[1 - from].acknowledged();
        self.has_delivered(from) && is_acknowledged
    }

    pub fn has_path(&self) -> bool {
        !self.paths.is_empty()
    }

    pub fn add_path(&mut self, random: &mut Random) {
        if self.paths.len() < MAX_PATHS {
            self.paths.push(ControlPath {
                is_queue_pair: random.one_in(2),
                packet_limit: random.pick(&[1000, 4072, MAX_PACKET_BYTES]),
                directions: Default::default(),
            });
        }
    }

    pub fn lose_path(&mut self, random: &mut Random, reached: &mut Reached) {
        if self.has_path() {
            let path = self.paths.swap_remove(random.below(self.paths.len()));
            let is_torn = |it: &Direction| !it.inbox.is_empty() && !it.flying.is_empty();
            let is_torn = !path.is_queue_pair && path.directions.iter().any(is_torn);
            reached.note(Rare::ControlPathLostInMidPacket, is_torn);
        }
    }

    /// Makes one path a stream, since only a kernel goes on sending for a dead process.
    pub fn ensure_stream(&mut self) {
        if let Some(path) = self.paths.first_mut().filter(|it| it.is_queue_pair) {
            path.is_queue_pair = false;
            path.directions = Default::default();
        }
    }

    /// Writes, carries and reads in one direction of one path, or does only some of that.
    pub fn carry(&mut self, from: usize, random: &mut Random, reached: &mut Reached) {
        let index = random.below(self.paths.len());
        let Some(path) = self.paths.get_mut(index) else {
            return;
        };
        let (way, channel) = (&mut path.directions[from], &self.channels[from]);
        if !random.one_in(4) && channel.is_ahead_of(way.cursor) {
            if !path.is_queue_pair {
                let packet = channel.packet(&mut way.cursor, path.packet_limit);
                way.flying.extend(packet);
            } else if way.flying.is_empty() {
                let mut cursor = way.cursor.rewound();
                let packet = channel.packet(&mut cursor, path.packet_limit);
                if std::mem::replace(&mut way.cursor, cursor) != cursor {
                    way.flying = packet;
                }
            }
        }
        if !random.one_in(4) && !way.flying.is_empty() {
            if path.is_queue_pair {
                reached.note(Rare::PacketOverwritten, way.inbox.len() > HEADER_BYTES);
                way.inbox = std::mem::take(&mut way.flying);
            } else {
                let count = random.below(3 * way.flying.len()).min(way.flying.len());
                way.inbox.extend_from_slice(&way.flying[..count]);
                way.flying.drain(..count);
            }
        }
        if !random.one_in(4) {
            let (channel, before) = (&mut self.channels[1 - from], way.inbox.len());
            let (received, mut headers) = (channel.received(), 0);
            while let Some(len) = channel.absorb(&way.inbox).unwrap() {
                way.inbox.drain(..len);
                headers += HEADER_BYTES;
            }
            let body = (before - way.inbox.len() - headers) as u64;
            let is_repeat = channel.received() - received < body;
            reached.note(Rare::ControlBytesRepeated, is_repeat);
        }
    }
}
