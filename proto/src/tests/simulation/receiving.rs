//! The receiving host, and what `link::recv` does for it.

use std::cell::RefCell;
use std::rc::Rc;

use super::Rare;
use super::memory::{Approach, Memory};
use super::path_set::{Arrival, Notice};
use super::world::World;
use crate::error::Error;
use crate::frame::Frame;
use crate::handshake::Side;
use crate::message::{Acceptance, LinkMessage, Reject, Report};
use crate::migration::{Commit, Resume};
use crate::{Buffer, Chunk, Grant, PathId, Receiver, RecvMemory, RequestId, SLOTS};

pub struct Receiving {
    pub receiver: Receiver<Approach>,
    /// Messages whose receives are posted, and those that are done.
    pub posted: usize,
    pub done: usize,
    open: Vec<Receive>,
    pub path_set: Option<usize>,
    /// The epoch of a proposal that it has yet to answer.
    unanswered: Option<u64>,
    /// It cannot make the next path set.
    pub objects: bool,
    is_broken: bool,
    pub life: Life,
}

struct Receive {
    request: RequestId,
    first_message: usize,
    buffers: Vec<(i32, Buffer)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Life {
    Good,
    /// The sender has closed with no account, so what has reached this host is still read.
    Ending,
    /// The host may still post receives, for messages that arrived ahead.
    Failed,
    Closed,
}

impl Receiving {
    pub fn new(memory: Rc<RefCell<Memory>>) -> Self {
        let (epoch, targets) = (0, None);
        Self {
            receiver: Receiver::new(Approach {
                memory,
                epoch,
                targets,
            }),
            posted: 0,
            done: 0,
            open: Vec::new(),
            path_set: None,
            unanswered: None,
            objects: false,
            is_broken: false,
            life: Life::Good,
        }
    }

    pub fn is_filled(&self, message: usize) -> bool {
        message < self.posted && self.receiver.unfilled().all(|slot| slot != message as u64)
    }
}

impl World {
    /// Returns whether it posted one.
    pub fn post(&mut self) -> bool {
        let (rx, plan) = (&mut self.rx, &self.plan);
        let left = plan.messages.len() - rx.posted;
        if left == 0 || rx.open.len() == plan.max_receives || rx.life == Life::Closed {
            return false;
        }
        let count = self.random.within(1..=plan.max_group.min(left));
        let buffers = (rx.posted..rx.posted + count).map(|number| {
            let message = plan.messages[number];
            let buffer = Buffer {
                address: self.memory.borrow_mut().sinks.lend(number),
                len: message.capacity,
                on_gpu: message.to_gpu,
                ..Buffer::default()
            };
            (message.tag, buffer)
        });
        let buffers: Vec<_> = buffers.collect();
        let direct = self.post_directly(&buffers);
        let rx = &mut self.rx;
        let Some(request) = direct.or_else(|| rx.receiver.post(&buffers).unwrap()) else {
            let sinks = &mut self.memory.borrow_mut().sinks;
            buffers
                .iter()
                .for_each(|(_, buffer)| sinks.take_back(buffer.address));
            return false;
        };
        let first_message = rx.posted;
        rx.open.push(Receive {
            request,
            first_message,
            buffers,
        });
        rx.posted += count;
        self.reply();
        true
    }

    pub fn test_receives(&mut self) {
        let (rx, mut memory) = (&mut self.rx, self.memory.borrow_mut());
        rx.open.retain(|receive| {
            let Some(lens) = rx.receiver.take_completed(receive.request).unwrap() else {
                return true;
            };
            assert_eq!(lens.len(), receive.buffers.len());
            for ((message, (_, buffer)), &len) in
                (receive.first_message..).zip(&receive.buffers).zip(lens)
            {
                assert!(
                    len == self.plan.messages[message].len && memory.is_whole(message),
                    "the receive of message {message} completed without all of it"
                );
                assert!(
                    !memory.ahead.contains_key(&message),
                    "message {message} was received while it was on its way"
                );
                memory.sinks.take_back(buffer.address);
            }
            rx.done += lens.len();
            false
        });
    }

    pub fn advance_receiver(&mut self) {
        let Some(index) = self.rx.path_set else {
            return;
        };
        for id in 0..self.path_sets[index].paths.len() {
            let count = self.random.pick(&[0, 1, 100]);
            self.poll(index, id, count);
        }
        self.reply();
    }

    pub fn hear_grant_requests(&mut self) {
        let Some(index) = self.rx.path_set else {
            return;
        };
        while let Some(grant_request) = self.path_sets[index].grant_requests.arrived.pop_front() {
            self.rx.receiver.on_frame(grant_request).unwrap();
            self.reply();
        }
    }

    pub fn hear_sender(&mut self) {
        while let Some(word) = self.control_paths.hear(Side::Receiving) {
            match word {
                _ if self.rx.life != Life::Good => {}
                LinkMessage::Propose(proposal) => self.rx.unanswered = Some(proposal.epoch),
                LinkMessage::Withdraw => self.rx.unanswered = None,
                LinkMessage::Commit(epoch, commit) => {
                    let resume = self.replace_path_set(Some(epoch as usize - 1), &commit);
                    self.control_paths
                        .say(Side::Receiving, LinkMessage::Resume(epoch, resume));
                    self.reply();
                }
                LinkMessage::SenderClosed { account: None, .. } => self.rx.life = Life::Ending,
                LinkMessage::SenderClosed {
                    account: Some(account),
                    ..
                } => {
                    let before = self.rx.receiver.bytes_received();
                    self.replace_path_set(None, &account);
                    let has_delivered = self.rx.receiver.bytes_received() > before;
                    self.reached.note(Rare::LastAccountDelivered, has_delivered);
                    self.rx.life = Life::Failed;
                }
                other => panic!("the receiver heard {other:?}"),
            }
        }
    }

    /// What the link does in the background.
    pub fn tend_receiver(&mut self) {
        if self.rx.life == Life::Ending {
            if let Some(index) = self.rx.path_set {
                let before = self.rx.receiver.arrivals();
                self.poll(index, 0, usize::MAX);
                let has_drained = self.rx.receiver.arrivals() > before;
                self.reached.note(Rare::ClosedWithoutAccount, has_drained);
            }
            self.fence();
            self.rx.life = Life::Failed;
        } else if let Some(epoch) = self
            .rx
            .unanswered
            .take()
            .filter(|_| self.rx.life == Life::Good)
        {
            let answer = match std::mem::take(&mut self.rx.objects) {
                true => Err(Reject::Failed((&Error::path("no queue pair")).into())),
                false => Ok(Acceptance {
                    seen: self.rx.receiver.watermark(),
                    stages: self.plan.receiver_stages,
                    wants_single_socket: false,
                    endpoints: Vec::new(),
                }),
            };
            self.reached.note(Rare::Reject, answer.is_err());
            self.control_paths
                .say(Side::Receiving, LinkMessage::Answer(epoch, answer));
        }
    }

    /// The receiver finds an error on its path set, and stops replying.
    pub fn break_receivers_path_set(&mut self) {
        let Some(index) = self.rx.path_set.filter(|_| self.rx.life == Life::Good) else {
            return;
        };
        (self.path_sets[index].is_damaged, self.rx.is_broken) = (true, true);
        let report = Report::Broken((&Error::path("a reset")).into());
        self.control_paths.say(
            Side::Receiving,
            LinkMessage::Report(self.path_sets[index].epoch, report),
        );
    }

    pub fn close_receiver(&mut self) {
        if self.rx.life == Life::Good {
            let (error, unfilled) = (None, self.rx.receiver.unfilled().collect());
            self.control_paths.say(
                Side::Receiving,
                LinkMessage::ReceiverClosed { error, unfilled },
            );
        }
        self.fence();
        self.test_receives();
        self.rx.open.clear();
        self.memory.borrow_mut().sinks.take_all_back();
        self.rx.life = Life::Closed;
    }

    fn post_directly(&mut self, buffers: &[(i32, Buffer)]) -> Option<RequestId> {
        let rx = &mut self.rx;
        let index = rx
            .path_set
            .filter(|_| rx.life == Life::Good && !rx.is_broken)?;
        let path_set = &mut self.path_sets[index];
        if !path_set.is_direct() || self.random.one_in(4) {
            return None;
        }
        let (request, first) = rx.receiver.post_granted(buffers)?;
        let approach = Approach {
            memory: self.memory.clone(),
            epoch: path_set.epoch,
            targets: None,
        };
        for (slot, &(tag, buffer)) in (first..).zip(buffers) {
            path_set.replies.push(Frame::Grant(Grant {
                slot,
                tag,
                capacity: buffer.len,
                eager_seen: u64::MAX,
                followers: (first + buffers.len() as u64 - 1 - slot) as u8,
                target: approach.target(&buffer),
            }));
        }
        self.reached.note(Rare::GrantedAtOnce, true);
        Some(request)
    }

    fn replace_path_set(&mut self, next: Option<usize>, commit: &Commit) -> Resume {
        let (old, path_set) = (self.rx.path_set, next.map(|index| &self.path_sets[index]));
        let approach = Approach {
            memory: self.memory.clone(),
            epoch: path_set.map_or(0, |path_set| path_set.epoch),
            targets: path_set.and_then(|path_set| path_set.targets.clone()),
        };
        let (is_stream, paths) = (
            approach.targets.is_some(),
            path_set.map_or(0, |it| it.paths.len()),
        );
        if let Some(old) = old.map(|index| &self.path_sets[index]) {
            let is_grant = old.replies.pending() > 0 && !old.is_stream();
            let is_in_mid_chunk = old.paths.iter().any(|path| path.is_in_mid_chunk);
            let is_untold = old.paths.iter().any(|path| !path.withheld.is_empty());
            self.reached.note(Rare::WithheldAtTheFence, is_untold);
            self.reached.note(Rare::GrantsLost, is_grant);
            self.reached.note(Rare::FenceInMidChunk, is_in_mid_chunk);
            self.reached
                .note(Rare::VerbsToTcp, !old.is_stream() && is_stream);
            self.reached
                .note(Rare::TcpToVerbs, old.is_stream() && !is_stream && paths > 0);
        }
        let receiver = &mut self.rx.receiver;
        let (eager, bytes) = (receiver.watermark().eager, receiver.bytes_received());
        let resume = receiver.on_commit(commit, is_stream, || {
            if let Some(old) = old {
                self.path_sets[old].is_fenced = self.plan.fences;
            }
            approach
        });
        (0..paths).for_each(|_| receiver.add_path());
        let has_eager = receiver.watermark().eager > eager;
        self.reached.note(Rare::AccountBroughtEager, has_eager);
        self.reached.note(
            Rare::AccountFilledABuffer,
            !has_eager && receiver.bytes_received() > bytes,
        );
        (self.rx.path_set, self.rx.is_broken) = (next, false);
        resume.unwrap()
    }

    fn fence(&mut self) {
        if let Some(index) = self.rx.path_set.take() {
            self.path_sets[index].is_fenced = true;
        }
    }

    fn poll(&mut self, index: usize, id: PathId, count: usize) {
        let (path_set, receiver) = (&mut self.path_sets[index], &mut self.rx.receiver);
        for _ in 0..count {
            // The express stream is read by the thread that polls it.
            let has_read =
                path_set.is_express(id) && path_set.land(id, &mut self.memory.borrow_mut());
            match path_set.paths[id].completions.pop_front() {
                Some(Arrival::Eager(
                    Frame::Eager {
                        tag, first_slot, ..
                    },
                    bytes,
                )) => {
                    receiver.on_eager(tag, first_slot, &bytes).unwrap();
                }
                Some(Arrival::Chunk(chunk)) => {
                    let path = &mut path_set.paths[id];
                    let notice = path.notices.pop_front().unwrap();
                    if let Notice::Withheld = notice {
                        path.withheld.push(chunk);
                        continue;
                    }
                    for Chunk { slot, len, .. } in path.withheld.drain(..) {
                        let slot = receiver.expand_slot(slot as u8);
                        receiver.on_whole(id, slot, len).unwrap();
                    }
                    let slot = match path_set.is_stream() {
                        true => chunk.slot,
                        false => receiver.expand_slot(chunk.slot as u8),
                    };
                    match (notice, chunk.total()) {
                        (Notice::Counted(stripe_part), _) => {
                            receiver.on_stripe_part(id, slot, chunk.len, stripe_part)
                        }
                        (_, Some(len)) if len == chunk.len && !path_set.is_stream() => {
                            receiver.on_whole(id, slot, len)
                        }
                        (_, total) => receiver.on_chunk(id, slot, chunk.len, total),
                    }
                    .unwrap();
                    path_set.paths[id].polled += 1;
                    self.reached.note(
                        Rare::SlotsWrapped,
                        slot >= SLOTS as u64 && path_set.epoch > 1,
                    );
                }
                _ if has_read => {}
                _ => break,
            }
        }
    }

    fn reply(&mut self) {
        let rx = &mut self.rx;
        let Some(index) = rx
            .path_set
            .filter(|_| rx.life == Life::Good && !rx.is_broken)
        else {
            return;
        };
        let path_set = &mut self.path_sets[index];
        while let Some(grant) = rx.receiver.next_grant() {
            if path_set.is_stream() {
                path_set.replies.push(Frame::Grant(grant));
            } else {
                // The ring has no room for the count.
                let eager_seen = u64::MAX;
                path_set.replies.push(Frame::Grant(Grant {
                    eager_seen,
                    ..grant
                }));
                assert!(
                    path_set.replies.pending() <= SLOTS,
                    "the ring of grants overflowed"
                );
            }
        }
        while path_set.is_stream()
            && let Some(frame) = rx.receiver.next_reply()
        {
            path_set.replies.push(frame);
        }
    }
}
