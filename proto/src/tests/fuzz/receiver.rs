//! Fuzzes a receiver with data and commits from a sender that is nearly correct.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::{Verdicts, about, fuzz, over_the_wire};
use crate::error::Result;
use crate::frame::Frame;
use crate::migration::{Commit, Confirmed, EagerMessage};
use crate::tests::random::Random;
use crate::*;

static ZEROS: [u8; EAGER_LIMIT] = [0; EAGER_LIMIT];

/// A buffer's address is its slot.
#[derive(Default)]
struct Memory {
    /// The capacity of each buffer of an open request.
    posted: BTreeMap<u64, u32>,
    exposed: BTreeMap<u64, u32>,
    copied: usize,
}

struct Harness {
    receiver: Receiver<Rc<RefCell<Memory>>>,
    memory: Rc<RefCell<Memory>>,
    requests: Vec<(RequestId, Vec<u64>)>,
    next_slot: u64,
    next_grant: u64,
    next_eager: u64,
    eager_bytes: usize,
}

impl RecvMemory for Rc<RefCell<Memory>> {
    fn copy(&mut self, buffer: &Buffer, bytes: &[u8]) {
        let mut memory = self.borrow_mut();
        assert!(bytes.len() <= memory.posted[&buffer.address] as usize && !buffer.on_gpu);
        memory.copied += bytes.len();
    }

    fn target(&self, _: u64, buffer: &Buffer) -> Target {
        assert!(self.borrow().posted.contains_key(&buffer.address));
        Target::default()
    }

    fn is_direct(&self) -> bool {
        true
    }

    fn can_expose(&mut self, _: &Buffer) -> bool {
        true
    }

    fn expose(&mut self, slot: u64, buffer: &Buffer) {
        let mut memory = self.borrow_mut();
        assert_eq!((slot, buffer.len), (buffer.address, memory.posted[&slot]));
        memory.exposed.insert(slot, buffer.len);
    }

    fn seal(&mut self, slot: u64, _: u32) -> Result<Sealed> {
        assert!(self.borrow_mut().exposed.remove(&slot).is_some());
        Ok(Sealed::InPlace)
    }
}

#[test]
fn no_sender_makes_a_receiver_write_outside_a_posted_buffer() {
    fuzz(|random, verdicts| {
        let memory = Rc::<RefCell<Memory>>::default();
        let mut harness = Harness {
            receiver: Receiver::new(memory.clone()),
            memory,
            requests: Vec::new(),
            next_slot: 0,
            next_grant: 0,
            next_eager: 0,
            eager_bytes: 0,
        };
        _ = harness.run(random, verdicts);
        // The host goes on calling a link that has failed.
        for _ in 0..4 {
            _ = harness.post(random);
            harness.test();
        }
    });
}

impl Harness {
    fn run(&mut self, random: &mut Random, verdicts: &mut Verdicts) -> Option<()> {
        self.commit(Commit::default(), !random.one_in(8)).unwrap();
        self.receiver.resize_window(1);
        let floods = random.one_in(20);
        for _ in 0..400 {
            match random.below(8) {
                _ if floods => {
                    let len = random.pick(&[0, 1, 1, 9000, EAGER_LIMIT]);
                    verdicts.count(self.eager(0, 0, len, random))?;
                }
                0 | 1 => self.post(random).ok()?,
                2 => self.test(),
                3 => {
                    let (tag, first_slot) =
                        (random.below(2) as i32, about(self.next_grant, random));
                    let len = (about(8, random) as usize).min(EAGER_LIMIT);
                    verdicts.count(self.eager(tag, first_slot, len, random))?;
                }
                4 | 5 => {
                    if let Some((slot, capacity)) = self.some_grant(random) {
                        let len = about(random.pick(&[0, 256, capacity.into()]), random) as u32;
                        let total = random
                            .one_in(2)
                            .then(|| about(capacity.into(), random) as u32);
                        let slot = about(slot, random);
                        let others = about(1, random) as u8;
                        let stripe_part =
                            random.pick(&[StripePart::First { others }, StripePart::Other]);
                        verdicts.count(match random.below(8) {
                            0 => self.receiver.on_whole(0, slot, len),
                            1 | 2 => self.receiver.on_stripe_part(0, slot, len, stripe_part),
                            _ => self.receiver.on_chunk(0, slot, len, total),
                        })?;
                    }
                }
                6 => self.receiver.on_frame(Frame::GrantRequest).unwrap(),
                _ => {
                    let commit = over_the_wire(self.random_commit(random), random);
                    verdicts.count(self.commit(commit, random.one_in(2)))?;
                }
            }
            // A broken path set carries no replies.
            if random.one_in(4) {
                continue;
            }
            while let Some(grant) = self.receiver.next_grant() {
                self.next_grant = grant.slot + 1;
            }
            while self.receiver.next_reply().is_some() {}
        }
        Some(())
    }

    fn post(&mut self, random: &mut Random) -> Result<()> {
        let slots: Vec<_> = (self.next_slot..).take(random.within(1..=3)).collect();
        let buffers = slots.iter().map(|&address| {
            let (len, on_gpu) = (random.pick(&[512, 1024, 1 << 30]), random.one_in(100));
            self.memory.borrow_mut().posted.insert(address, len);
            let buffer = Buffer {
                address,
                len,
                on_gpu,
                ..Buffer::default()
            };
            (random.below(2) as i32, buffer)
        });
        let posted = self.receiver.post(&buffers.collect::<Vec<_>>());
        if !matches!(posted, Ok(None)) {
            self.next_slot += slots.len() as u64;
        }
        self.requests
            .extend(posted?.map(|request| (request, slots)));
        Ok(())
    }

    fn test(&mut self) {
        let mut memory = self.memory.borrow_mut();
        self.requests.retain(|(request, slots)| {
            let Some(lens) = self.receiver.take_completed(*request).unwrap() else {
                return true;
            };
            for (slot, &len) in slots.iter().zip(lens) {
                assert!(len <= memory.posted.remove(slot).unwrap());
                assert!(
                    !memory.exposed.contains_key(slot),
                    "a path can still write it"
                );
            }
            false
        });
    }

    fn eager(&mut self, tag: i32, first_slot: u64, len: usize, random: &mut Random) -> Result<()> {
        let mut header = EagerHeader {
            number: self.next_eager,
            tag,
            len: len as u32,
            first_slot,
            is_bulk: random.one_in(3),
            is_granted: false,
        };
        if random.one_in(20) {
            header.number = about(header.number, random);
        }
        if let Some(place) = self.receiver.place_of(&header) {
            assert!(len <= self.memory.borrow().posted[&place.address] as usize && !place.on_gpu);
        }
        if random.one_in(8) {
            self.receiver.on_eager_in_place(0, header)?;
            self.memory.borrow_mut().copied += len;
        } else if header.is_bulk {
            let bytes = vec![0; len][..].into();
            (self.receiver).on_bulk_eager(0, Box::new(EagerMessage { header, bytes }))?;
        } else {
            self.receiver.on_eager(header, &ZEROS[..len])?;
        }
        self.next_eager += 1;
        self.eager_bytes += len;
        assert!(self.eager_bytes <= self.memory.borrow().copied + EAGER_BYTES + BLOCK_BYTES);
        Ok(())
    }

    fn some_grant(&self, random: &mut Random) -> Option<(u64, u32)> {
        let exposed = &self.memory.borrow().exposed;
        let grant = exposed.iter().nth(random.below(exposed.len()));
        grant.map(|(&slot, &capacity)| (slot, capacity))
    }

    fn random_commit(&self, random: &mut Random) -> Commit {
        let confirmed = (0..random.below(3)).filter_map(|_| {
            let (slot, len) = (self.some_grant(random)?.0, about(512, random) as u32);
            let confirmed = random.pick(&[Confirmed::Prefix(len), Confirmed::Whole]);
            Some((about(slot, random), confirmed))
        });
        let confirmed = confirmed.collect();
        let first = about(self.receiver.watermark().eager, random);
        let eager = (0..random.below(3) as u64).map(|index| {
            let len = about(8, random).min(600);
            let header = EagerHeader {
                number: first.wrapping_add(index),
                tag: random.below(2) as i32,
                len: len as u32,
                first_slot: about(0, random),
                is_bulk: random.one_in(3),
                is_granted: false,
            };
            let bytes = vec![0; len as usize][..].into();
            EagerMessage { header, bytes }
        });
        Commit {
            eager: eager.collect(),
            confirmed,
            next_slot: about(self.next_grant, random),
        }
    }

    fn commit(&mut self, commit: Commit, takes_eager: bool) -> Result<()> {
        let next_slot = commit.next_slot;
        let resume = self.receiver.on_commit(commit, takes_eager, || {
            self.memory.borrow_mut().exposed.clear();
            self.memory.clone()
        })?;
        let open = resume.open.iter().map(|open| &open.0);
        assert!(open.clone().all(|&slot| slot < self.next_grant));
        assert!(open.eq(self.memory.borrow().exposed.keys()));
        self.next_grant = next_slot;
        self.next_eager = self.receiver.watermark().eager;
        self.receiver.add_path();
        Ok(())
    }
}
