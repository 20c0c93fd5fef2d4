//! The two processes' mail, and the control paths that carry it.

use super::{Rare, Reached};
use crate::control_channel::{ControlChannel, Cursor, HEADER_BYTES, MAX_PACKET_BYTES};
use crate::handshake::Side;
use crate::message::{LinkMessage, Message};
use crate::tests::random::Random;

const MAX_LINES: usize = 3;

#[derive(Default)]
pub struct ControlPaths {
    control_channel: [ControlChannel; 2],
    /// Words travel under their number in place of a link's, so that a gap or a repeat shows.
    said: [u64; 2],
    heard: [u64; 2],
    lines: Vec<Line>,
}

struct Line {
    is_control_qp: bool,
    packet_limit: usize,
    /// From each side.
    ways: [Way; 2],
}

#[derive(Default)]
struct Way {
    cursor: Cursor,
    flying: Vec<u8>,
    /// A stream's unread bytes, or the last packet.
    inbox: Vec<u8>,
}

impl ControlPaths {
    pub fn say(&mut self, side: Side, word: LinkMessage) {
        let side = side as usize;
        self.control_channel[side].post(&Message::Link(self.said[side], word));
        self.said[side] += 1;
    }

    pub fn send_heartbeat(&mut self, side: Side) {
        self.control_channel[side as usize].post(&Message::Heartbeat);
    }

    pub fn hear(&mut self, side: Side) -> Option<LinkMessage> {
        let (side, peer) = (side as usize, 1 - side as usize);
        loop {
            if let Message::Link(number, word) =
                self.control_channel[side].next_message().unwrap()?
            {
                assert_eq!(number, self.heard[peer], "mail out of order");
                self.heard[peer] += 1;
                return Some(word);
            }
        }
    }

    pub fn bytes_received(&self) -> u64 {
        self.control_channel
            .iter()
            .map(ControlChannel::received)
            .sum()
    }

    pub fn is_settled(&self) -> bool {
        self.control_channel
            .iter()
            .all(|control_channel| control_channel.acknowledged() == control_channel.posted())
    }

    pub fn has_line(&self) -> bool {
        !self.lines.is_empty()
    }

    pub fn add_line(&mut self, random: &mut Random) {
        if self.lines.len() < MAX_LINES {
            self.lines.push(Line {
                is_control_qp: random.one_in(2),
                packet_limit: random.pick(&[1000, 4072, MAX_PACKET_BYTES]),
                ways: Default::default(),
            });
        }
    }

    pub fn lose_line(&mut self, random: &mut Random, reached: &mut Reached) {
        if self.has_line() {
            let line = self.lines.swap_remove(random.below(self.lines.len()));
            let is_torn = |way: &Way| !way.inbox.is_empty() && !way.flying.is_empty();
            let is_torn = !line.is_control_qp && line.ways.iter().any(is_torn);
            reached.note(Rare::ControlPathLostInMidPacket, is_torn);
        }
    }

    /// Writes, carries and reads in one direction of one line, or does only some of that.
    pub fn stir(&mut self, random: &mut Random, reached: &mut Reached) {
        let (index, from) = (random.below(self.lines.len()), random.below(2));
        let Some(line) = self.lines.get_mut(index) else {
            return;
        };
        let (way, control_channel) = (&mut line.ways[from], &self.control_channel[from]);
        if !random.one_in(4) && control_channel.is_ahead_of(way.cursor) {
            if !line.is_control_qp {
                way.flying
                    .extend(control_channel.packet(&mut way.cursor, line.packet_limit));
            } else if way.flying.is_empty() {
                let mut cursor = way.cursor.rewound();
                let packet = control_channel.packet(&mut cursor, line.packet_limit);
                if std::mem::replace(&mut way.cursor, cursor) != cursor {
                    way.flying = packet;
                }
            }
        }
        if !random.one_in(4) && !way.flying.is_empty() {
            if line.is_control_qp {
                reached.note(Rare::PacketOverwritten, way.inbox.len() > HEADER_BYTES);
                way.inbox = std::mem::take(&mut way.flying);
            } else {
                let count = random.below(3 * way.flying.len()).min(way.flying.len());
                way.inbox.extend_from_slice(&way.flying[..count]);
                way.flying.drain(..count);
            }
        }
        if !random.one_in(4) {
            let (control_channel, before) = (&mut self.control_channel[1 - from], way.inbox.len());
            let (received, mut headers) = (control_channel.received(), 0);
            while let Some(len) = control_channel.absorb(&way.inbox).unwrap() {
                way.inbox.drain(..len);
                headers += HEADER_BYTES;
            }
            let body = (before - way.inbox.len() - headers) as u64;
            reached.note(
                Rare::ControlChannelRepeated,
                control_channel.received() - received < body,
            );
        }
    }
}
