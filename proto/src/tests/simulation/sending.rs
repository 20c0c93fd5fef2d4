//! The sending host, and what `link::send` does for it.

use std::collections::VecDeque;

use super::Rare;
use super::path_set::{Notice, PathSet};
use super::plan::Plan;
use super::world::World;
use crate::frame::Frame;
use crate::handshake::Side;
use crate::message::{LinkMessage, Proposal, Report};
use crate::migration::{Confirmed, RecvWatermark};
use crate::{Buffer, EAGER_BYTES, EAGER_MESSAGES, PATH_CHUNKS, RequestId, Sender, Striping};

#[derive(Default)]
pub struct Sending {
    sender: Sender,
    /// For each tag.
    unsent: Vec<VecDeque<usize>>,
    pub taken: usize,
    open: Vec<Send>,
    pub done: Vec<usize>,
    /// The last that was committed.
    epoch: u64,
    /// Its path set's place in the world, and how many of the paths it knows.
    pub path_set: Option<usize>,
    paths: usize,
    pub stage: Stage,
    answer: Option<LinkMessage>,
    pub is_broken: bool,
    /// It has a reason to leave a path set that works.
    pub is_restless: bool,
    /// The messages that the last commit left unfinished.
    replayed: Vec<usize>,
    settled_eager: u64,
    pub was_refused: bool,
    pub is_over: bool,
}

struct Send {
    request: RequestId,
    message: usize,
    address: u64,
    is_eager: bool,
}

/// Of a migration to the world's newest path set.
#[derive(Clone, Copy, Default)]
pub enum Stage {
    #[default]
    Settled,
    Proposed,
    Prepared(RecvWatermark),
    Committed,
}

impl Sending {
    pub fn new(plan: &Plan) -> Self {
        let mut unsent = vec![VecDeque::new(); plan.tags];
        for (number, message) in plan.messages.iter().enumerate() {
            unsent[message.tag as usize].push_back(number);
        }
        Self {
            unsent,
            ..Self::default()
        }
    }

    pub fn is_replaying(&self) -> bool {
        let is_replayed = |send: &Send| self.replayed.contains(&send.message);
        self.path_set.is_some() && self.open.iter().any(is_replayed)
    }

    fn usable_path_set(&self) -> Option<usize> {
        self.path_set.filter(|_| !self.is_broken)
    }
}

impl World {
    pub fn send(&mut self) {
        let tag = self.random.below(self.plan.tags);
        let (Some(index), Some(&number)) = (self.tx.usable_path_set(), self.tx.unsent[tag].front())
        else {
            return;
        };
        let message = self.plan.messages[number];
        let buffer = Buffer {
            address: self.memory.borrow_mut().sources.lend(number),
            len: message.len,
            on_gpu: message.from_gpu,
            ..Buffer::default()
        };
        let (path_set, parts) = (&self.path_sets[index], self.random.pick(&[1, 1, 1, 3]));
        let is_direct = path_set.is_direct()
            && self.tx.sender.takes_directly(path_set.rails, parts)
            && self.random.one_in(2);
        if !is_direct && self.tx.sender.lacks_grant(message.tag, &buffer) {
            self.hear_replies(index);
        }
        let (mut memory, mut is_eager) = (self.memory.borrow_mut(), false);
        let taken = if is_direct {
            let (path_set, sender) = (&mut self.path_sets[index], &mut self.tx.sender);
            let send = (message.tag, buffer);
            Ok(path_set.send_directly(sender, send, parts, &memory, &mut self.reached))
        } else {
            self.tx.sender.send(message.tag, buffer, |copy| {
                assert!(!buffer.on_gpu, "the CPU copied message {number} from a GPU");
                copy.copy_from_slice(memory.content(number));
                is_eager = true;
            })
        };
        if is_eager {
            memory.ahead.insert(number, message.len as usize);
            let (count, bytes) = (memory.ahead.len(), memory.ahead.values().sum::<usize>());
            assert!(
                count <= EAGER_MESSAGES && bytes <= EAGER_BYTES,
                "{count} messages of {bytes} bytes are ahead of their receives"
            );
            let is_last = count == EAGER_MESSAGES || bytes > EAGER_BYTES / 16 * 15;
            self.reached.note(Rare::OutOfCredit, is_last);
        }
        let (address, message) = (buffer.address, number);
        if let Some(request) = taken.unwrap() {
            self.tx.unsent[tag].pop_front();
            self.tx.open.push(Send {
                request,
                message,
                address,
                is_eager,
            });
            self.tx.taken += 1;
            drop(memory);
            self.pump(index);
        } else {
            memory.sources.take_back(address);
            self.tx.was_refused = true;
        }
        if let Some(grant_request) = self.tx.sender.grant_request() {
            self.reached.note(Rare::GrantRequest, true);
            self.path_sets[index].grant_requests.push(grant_request);
        }
    }

    /// Returns how many were done.
    pub fn test_sends(&mut self) -> usize {
        let (tx, mut memory) = (&mut self.tx, self.memory.borrow_mut());
        let before = tx.done.len();
        tx.open.retain(
            |&Send {
                 request,
                 message,
                 address,
                 is_eager,
             }| {
                let Some(len) = tx.sender.take_completed(request).unwrap() else {
                    return true;
                };
                assert_eq!(len, self.plan.messages[message].len);
                assert!(
                    is_eager || memory.is_whole(message),
                    "the send of message {message} completed while it could be lost"
                );
                memory.sources.take_back(address);
                tx.done.push(message);
                false
            },
        );
        tx.done.len() - before
    }

    pub fn advance_sender(&mut self) {
        let Some(index) = self.tx.usable_path_set() else {
            return;
        };
        if self.path_sets[index].is_stream() {
            self.hear_replies(index);
        }
        let (path_set, sender) = (&mut self.path_sets[index], &mut self.tx.sender);
        let is_stream = path_set.is_stream();
        for (id, path) in path_set.paths[..self.tx.paths].iter_mut().enumerate() {
            if is_stream {
                sender.on_read(id, path.read);
            }
            for chunks in path.acks.arrived.drain(..) {
                sender.on_confirmed(id, chunks);
            }
        }
        if self.random.one_in(4) && path_set.express_is_idle() {
            self.tx.settled_eager = sender.eager_count();
        }
        self.pump(index);
    }

    /// A worker or an adapter, which goes on after the link has found its path set broken.
    pub fn transmit(&mut self) {
        let Some(index) = self.tx.path_set else {
            return;
        };
        let (id, count) = (self.random.below(self.tx.paths), self.burst());
        if !self.path_sets[index].is_express(id) {
            self.transmit_on(index, id, count);
        }
    }

    /// The receiver takes a bulk stream before the sender learns that it has.
    pub fn grow(&mut self) {
        let Some(index) = self.tx.path_set.filter(|_| self.tx.sender.wants_bulk()) else {
            return;
        };
        let path_set = &mut self.path_sets[index];
        if let Some(path) = path_set.paths.get(self.tx.paths) {
            self.tx.sender.add_path(path.rail);
            self.tx.paths += 1;
        } else if self.tx.paths <= path_set.streams && self.rx.path_set == Some(index) {
            path_set.add_path((self.tx.paths - 1) % path_set.rails);
            self.rx.receiver.add_path();
        }
    }

    /// Takes a migration one stage further.
    pub fn steer(&mut self) {
        if self.tx.is_over {
            return;
        }
        let epoch = self.path_sets.len() as u64;
        match (self.tx.stage, self.tx.answer.take()) {
            (Stage::Settled, _) => {
                let is_sound = |index: usize| !self.path_sets[index].is_damaged;
                if std::mem::take(&mut self.tx.is_restless)
                    || !self.tx.path_set.is_some_and(is_sound)
                {
                    self.propose(epoch + 1);
                }
            }
            (Stage::Proposed, Some(LinkMessage::Answer(answered, answer))) => match answer {
                _ if answered != epoch => self.reached.note(Rare::StaleAnswer, true),
                Ok(acceptance) => self.enter(Stage::Prepared(acceptance.seen)),
                Err(_) => self.withdraw(),
            },
            (Stage::Prepared(seen), _) => self.commit(epoch, seen),
            (Stage::Committed, Some(LinkMessage::Resume(_, resume))) => {
                self.test_sends();
                let (path_set, tx) = (&self.path_sets[epoch as usize - 1], &mut self.tx);
                let takes_eager = path_set.is_stream() && !self.plan.receiver_stages;
                tx.sender
                    .on_resume(&resume, path_set.striping, takes_eager)
                    .unwrap();
                path_set
                    .paths
                    .iter()
                    .for_each(|path| tx.sender.add_path(path.rail));
                (tx.path_set, tx.paths) = (Some(epoch as usize - 1), path_set.paths.len());
                tx.settled_eager = tx.sender.eager_count();
                if self.random.one_in(2) {
                    let completed = self.test_sends();
                    self.reached.note(Rare::ResumeCompletedASend, completed > 0);
                }
                self.enter(Stage::Settled);
                self.advance_sender();
            }
            _ => {}
        }
    }

    pub fn withdraw(&mut self) {
        let path_set = self.path_sets.last_mut().unwrap();
        (path_set.sender_has_left, path_set.is_fenced) = (true, true);
        self.control_paths.say(Side::Sending, LinkMessage::Withdraw);
        self.enter(Stage::Settled);
    }

    pub fn hear_receiver(&mut self) {
        while let Some(word) = self.control_paths.hear(Side::Sending) {
            match word {
                _ if self.tx.is_over => {}
                LinkMessage::Answer(..) | LinkMessage::Resume(..) => self.tx.answer = Some(word),
                LinkMessage::Report(epoch, Report::Broken(_)) => {
                    self.advance_sender();
                    self.tx.is_broken |= epoch == self.tx.epoch;
                }
                LinkMessage::ReceiverClosed { unfilled, .. } => self.part(&unfilled),
                other => panic!("the sender heard {other:?}"),
            }
        }
    }

    pub fn close_sender(&mut self) {
        let path_set = self.tx.path_set.map(|index| &self.path_sets[index]);
        let is_settled = path_set.is_some_and(PathSet::express_is_idle)
            || self.tx.settled_eager == self.tx.sender.eager_count();
        let is_needed =
            self.tx.epoch > 0 && !(path_set.is_some_and(PathSet::is_stream) && is_settled);
        self.test_sends();
        self.leave_path_set();
        let seen = RecvWatermark {
            eager: if is_settled { u64::MAX } else { 0 },
            first_slot: 0,
        };
        let (error, account) = (None, is_needed.then(|| self.tx.sender.commit(seen)));
        let is_in_migration = matches!(self.tx.stage, Stage::Committed) && self.tx.epoch > 1;
        self.reached.note(Rare::ClosedInMigration, is_in_migration);
        self.control_paths
            .say(Side::Sending, LinkMessage::SenderClosed { error, account });
        self.tx.open.clear();
        self.tx.is_over = true;
    }

    fn part(&mut self, unfilled: &[u64]) {
        self.advance_sender();
        self.leave_path_set();
        self.test_sends();
        // The receiver may have taken the commit, and with it eager messages that no path carried.
        if let Some(LinkMessage::Resume(_, resume)) = self.tx.answer.take() {
            self.reached.note(Rare::PartingOvertookResume, true);
            self.tx
                .sender
                .on_resume(&resume, Striping::default(), false)
                .unwrap();
            self.test_sends();
        }
        self.tx.sender.on_receiver_closed(unfilled);
        let completed = self.test_sends();
        self.reached
            .note(Rare::PartingCompletedASend, completed > 0);
        for Send { message, .. } in self.tx.open.drain(..) {
            assert!(
                !self.rx.is_filled(message),
                "message {message} arrived, yet its send failed"
            );
        }
        self.tx.is_over = true;
    }

    fn propose(&mut self, epoch: u64) {
        self.live.push(self.path_sets.len());
        self.path_sets
            .push(PathSet::new(epoch, &self.plan, &mut self.random));
        let (routes, offers) = (Vec::new(), Vec::new());
        self.control_paths.say(
            Side::Sending,
            LinkMessage::Propose(Proposal {
                maps: false,
                how: Default::default(),
                epoch,
                routes,
                offers,
            }),
        );
        self.enter(Stage::Proposed);
    }

    fn commit(&mut self, epoch: u64, seen: RecvWatermark) {
        self.advance_sender();
        self.leave_path_set();
        let tx = &mut self.tx;
        (tx.epoch, tx.is_broken) = (epoch, false);
        let commit = tx.sender.commit(seen);
        tx.replayed.clear();
        for &(slot, confirmed) in &commit.confirmed {
            if let Confirmed::Prefix(len) = confirmed {
                tx.replayed.push(slot as usize);
                self.reached.note(Rare::AccountOfAPrefix, len > 0);
            }
        }
        self.control_paths
            .say(Side::Sending, LinkMessage::Commit(epoch, commit));
        self.enter(Stage::Committed);
    }

    fn enter(&mut self, stage: Stage) {
        self.tx.stage = stage;
        self.tempt_fate();
    }

    /// What it has sent may still arrive, but a stream that is closed need not finish.
    fn leave_path_set(&mut self) {
        if let Some(index) = self.tx.path_set.take() {
            self.path_sets[index].sender_has_left = true;
            for path in &mut self.path_sets[index].paths {
                path.data.cut(&mut self.random);
            }
        }
    }

    fn hear_replies(&mut self, index: usize) {
        let path_set = &mut self.path_sets[index];
        while let Some(frame) = path_set.replies.arrived.pop_front() {
            let frame = match path_set.is_stream() {
                true => Frame::decode(frame.encode()).unwrap(),
                false => frame,
            };
            self.tx.sender.on_frame(frame).unwrap();
        }
    }

    fn pump(&mut self, index: usize) {
        let path_set = &mut self.path_sets[index];
        while let Some((id, piece)) = self.tx.sender.poll_transmit() {
            path_set.post(id, piece, Notice::Plain, &self.memory.borrow());
            let path = &path_set.paths[id];
            let seen = if path_set.is_stream() {
                path.polled
            } else {
                path.landed
            };
            let unseen = (path.posted - seen) as usize;
            assert!(unseen <= PATH_CHUNKS, "{unseen} chunks overran a path");
            self.reached.note(Rare::PathFull, unseen == PATH_CHUNKS);
            self.reached.note(Rare::ThirdRail, path.rail == 2);
            self.reached
                .note(Rare::Staged, path_set.is_stream() && piece.source.on_gpu);
        }
        if path_set.is_stream() {
            // The socket may be full.
            let count = self.random.pick(&[0, 1, 100, 100]);
            self.transmit_on(index, 0, count);
        }
    }

    fn transmit_on(&mut self, index: usize, id: usize, count: usize) {
        let (path, memory) = (&mut self.path_sets[index].paths[id], self.memory.borrow());
        for _ in 0..count {
            if !path.transmit(&mut self.tx.sender, &memory, &mut self.random) {
                break;
            }
        }
    }
}
