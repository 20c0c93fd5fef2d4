//! Fuzzes a sender with frames from a receiver that is nearly correct.

use std::collections::{BTreeMap, VecDeque};

use super::{Verdicts, about, fuzz, over_the_wire};
use crate::error::Result;
use crate::frame::Frame;
use crate::migration::{EagerMessage, RecvWatermark, Resume};
use crate::tests::pair::{TCP, VERBS, buffer};
use crate::tests::random::Random;
use crate::*;

/// A buffer's address is its number times this.
const SPACING: u64 = 1 << 32;

#[derive(Default)]
struct Harness {
    sender: Sender,
    /// The request and the length of each open send, by number.
    sends: BTreeMap<u64, (RequestId, u32)>,
    next_send: u64,
    /// The capacity of each slot that was granted.
    grants: BTreeMap<u64, u32>,
    paths: [Path; 2],
    released: u64,
}

#[derive(Default)]
struct Path {
    unread: VecDeque<Transmit>,
    posted: u64,
    read: u64,
}

#[test]
fn no_receiver_makes_a_sender_read_outside_an_open_send() {
    fuzz(|random, verdicts| {
        let mut harness = Harness::default();
        if harness.run(random, verdicts).is_some() {
            let unfilled = harness.grants.keys().map(|&slot| about(slot, random));
            harness.paths = Default::default();
            harness
                .sender
                .on_receiver_closed(&unfilled.collect::<Vec<_>>(), 0);
        }
        harness.test();
        // A closing link commits in any state, so this must not panic.
        harness.sender.commit(RecvWatermark::default(), true);
    });
}

#[test]
fn grants_that_no_send_takes_cost_bounded_memory() {
    let mut sender = Sender::default();
    let grant = |slot| Grant {
        slot,
        ..Grant::default()
    };
    let refused = (0..2 * SLOTS as u64).find(|&slot| sender.on_grant(grant(slot)).is_err());
    assert_eq!(refused, Some(SLOTS as u64));
}

impl Harness {
    fn run(&mut self, random: &mut Random, verdicts: &mut Verdicts) -> Option<()> {
        verdicts.count(self.migrate(random))?;
        for _ in 0..random.below(200) {
            match random.below(16) {
                0..4 => self.send(random).ok()?,
                4..7 => self.read(random.below(2)),
                7 | 8 => self.test(),
                9 => verdicts.count(self.migrate(random))?,
                _ => {
                    let frame = Frame::decode(self.frame(random).encode()).unwrap();
                    verdicts.count(self.sender.on_frame(frame))?;
                }
            }
            if !random.one_in(4) {
                self.pump();
            }
        }
        Some(())
    }

    fn frame(&mut self, random: &mut Random) -> Frame {
        match random.below(8) {
            0..4 => {
                let last = self.grants.keys().next_back();
                let next = last.map_or(0, |slot| slot.wrapping_add(1));
                let grant = Grant {
                    slot: about(next, random),
                    tag: random.below(2) as i32,
                    capacity: about(1 << 20, random) as u32,
                    eager_seen: about(self.sender.eager_count(), random),
                    followers: 0,
                    target: Target {
                        staged: random.one_in(8),
                        ..Target::default()
                    },
                };
                self.grants.entry(grant.slot).or_insert(grant.capacity);
                Frame::Grant(grant)
            }
            // These may acknowledge chunks that have not been read.
            4 | 5 => {
                let path = random.below(2);
                let chunks = about(self.paths[path].posted, random);
                Frame::Ack {
                    path: about(path as u64, random) as u32,
                    chunks,
                }
            }
            6 => {
                self.released = about(self.sender.eager_count(), random);
                Frame::Credit {
                    released: self.released,
                }
            }
            _ => Frame::GrantsPaused,
        }
    }

    fn migrate(&mut self, random: &mut Random) -> Result<()> {
        self.paths = Default::default();
        let seen = RecvWatermark {
            eager: about(self.released, random),
            first_slot: about(0, random),
        };
        let commit = self.sender.commit(seen, random.one_in(2));
        let eager = commit.eager.iter().map(|message| message.bytes.len());
        assert!(eager.sum::<usize>() <= EAGER_BYTES + 2 * BLOCK_BYTES);
        assert!(commit.confirmed.len() <= SLOTS);
        for EagerMessage { header, bytes } in &commit.eager {
            let is_intact = bytes.iter().all(|&byte| byte == header.len as u8);
            assert!(is_intact, "a copy was overwritten");
        }
        let open = self.grants.keys().filter_map(|&slot| {
            let target = Target {
                address: about(0, random),
                staged: random.one_in(8),
                ..Target::default()
            };
            (!random.one_in(30)).then_some((slot, target))
        });
        let resume = Resume {
            open: open.collect(),
            released: about(self.sender.eager_count(), random),
        };
        let resume = over_the_wire(resume, random);
        self.released = resume.released;
        self.sender
            .on_resume(&resume, random.pick(&[TCP, VERBS]), true)?;
        (0..2).for_each(|rail| self.sender.add_path(rail));
        self.sender.eager.resize_window(random.pick(&[0, 0, 1, 2]));
        Ok(())
    }

    fn send(&mut self, random: &mut Random) -> Result<()> {
        let number = self.next_send;
        let len: u32 = random.pick(&[0, 8, 8, 9000, 70_000, 200_000]);
        let buffer = buffer(number * SPACING, len as usize);
        let request = self.sender.send(random.below(2) as i32, buffer)?;
        self.sender.save_eager(|_, copy| copy.fill(len as u8));
        self.sends
            .extend(request.map(|request| (number, (request, len))));
        self.next_send += 1;
        Ok(())
    }

    fn pump(&mut self) {
        while let Some((id, transmit)) = self.sender.poll_transmit() {
            if let Frame::Chunk(chunk) = transmit.header {
                let Buffer { address, len, .. } = transmit.source;
                let end = (address % SPACING) as u32 + len;
                assert!(end <= self.sends[&(address / SPACING)].1);
                assert!(chunk.offset + chunk.len <= self.grants[&chunk.slot]);
            }
            self.paths[id].posted += u64::from(!is_inline_eager(&transmit));
            self.paths[id].unread.push_back(transmit);
        }
    }

    fn read(&mut self, id: PathId) {
        let path = &mut self.paths[id];
        let Some(transmit) = path.unread.pop_front() else {
            return;
        };
        if let Frame::Eager(header) = transmit.header
            && !header.is_bulk
        {
            return self.sender.on_eager_written(header.number);
        }
        path.read += 1;
        self.sender.on_read(id, path.read);
    }

    fn test(&mut self) {
        self.sends
            .retain(|_, (request, _)| self.sender.take_completed(*request).unwrap().is_none());
        for transmit in self.paths.iter().flat_map(|path| &path.unread) {
            let is_open = self
                .sends
                .contains_key(&(transmit.source.address / SPACING));
            assert!(is_open, "{transmit:?} is still to be read");
        }
    }
}

fn is_inline_eager(transmit: &Transmit) -> bool {
    matches!(transmit.header, Frame::Eager(header) if !header.is_bulk)
}
