//! The receiving host, and what `link::recv` does for it.

use std::cell::RefCell;
use std::rc::Rc;

use super::Rare;
use super::memory::{Approach, Memory};
use super::weave::{Arrival, Notice};
use super::world::World;
use crate::error::Error;
use crate::protocol::frame::Frame;
use crate::protocol::handover::{Commit, Resume};
use crate::protocol::handshake::Side;
use crate::protocol::message::{Acceptance, Objection, Report, Word};
use crate::protocol::{Buffer, Chunk, Grant, Landing, PathId, Receiver, RequestId, SLOTS};

pub struct Receiving {
    pub receiver: Receiver<Approach>,
    /// Messages whose receives are posted, and those that are done.
    pub posted: usize,
    pub done: usize,
    open: Vec<Receive>,
    pub weave: Option<usize>,
    /// The epoch of a proposal that it has yet to answer.
    unanswered: Option<u64>,
    /// It cannot make the next weave.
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
            weave: None,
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
        let Some(index) = self.rx.weave else { return };
        for id in 0..self.weaves[index].paths.len() {
            let count = self.random.pick(&[0, 1, 100]);
            self.poll(index, id, count);
        }
        self.reply();
    }

    pub fn hear_pleas(&mut self) {
        let Some(index) = self.rx.weave else { return };
        while let Some(plea) = self.weaves[index].pleas.arrived.pop_front() {
            self.rx.receiver.on_frame(plea).unwrap();
            self.reply();
        }
    }

    pub fn hear_sender(&mut self) {
        while let Some(word) = self.lifelines.hear(Side::Receiving) {
            match word {
                _ if self.rx.life != Life::Good => {}
                Word::Propose(proposal) => self.rx.unanswered = Some(proposal.epoch),
                Word::Withdraw => self.rx.unanswered = None,
                Word::Commit(epoch, commit) => {
                    let resume = self.replace_weave(Some(epoch as usize - 1), &commit);
                    self.lifelines
                        .say(Side::Receiving, Word::Resume(epoch, resume));
                    self.reply();
                }
                Word::SenderClosed { account: None, .. } => self.rx.life = Life::Ending,
                Word::SenderClosed {
                    account: Some(account),
                    ..
                } => {
                    let before = self.rx.receiver.bytes_received();
                    self.replace_weave(None, &account);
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
            if let Some(index) = self.rx.weave {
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
                true => Err(Objection::Failed((&Error::path("no queue pair")).into())),
                false => Ok(Acceptance {
                    seen: self.rx.receiver.seen(),
                    stages: self.plan.receiver_stages,
                    wants_single_socket: false,
                    endpoints: Vec::new(),
                }),
            };
            self.reached.note(Rare::Objection, answer.is_err());
            self.lifelines
                .say(Side::Receiving, Word::Answer(epoch, answer));
        }
    }

    /// The receiver finds an error on its weave, and stops replying.
    pub fn break_receivers_weave(&mut self) {
        let Some(index) = self.rx.weave.filter(|_| self.rx.life == Life::Good) else {
            return;
        };
        (self.weaves[index].is_damaged, self.rx.is_broken) = (true, true);
        let report = Report::Broken((&Error::path("a reset")).into());
        self.lifelines.say(
            Side::Receiving,
            Word::Report(self.weaves[index].epoch, report),
        );
    }

    pub fn close_receiver(&mut self) {
        if self.rx.life == Life::Good {
            let (error, unfilled) = (None, self.rx.receiver.unfilled().collect());
            self.lifelines
                .say(Side::Receiving, Word::ReceiverClosed { error, unfilled });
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
            .weave
            .filter(|_| rx.life == Life::Good && !rx.is_broken)?;
        let weave = &mut self.weaves[index];
        if !weave.is_direct() || self.random.one_in(4) {
            return None;
        }
        let (request, first) = rx.receiver.post_granted(buffers)?;
        let approach = Approach {
            memory: self.memory.clone(),
            epoch: weave.epoch,
            targets: None,
        };
        for (slot, &(tag, buffer)) in (first..).zip(buffers) {
            weave.replies.push(Frame::Grant(Grant {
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

    fn replace_weave(&mut self, next: Option<usize>, commit: &Commit) -> Resume {
        let (old, weave) = (self.rx.weave, next.map(|index| &self.weaves[index]));
        let approach = Approach {
            memory: self.memory.clone(),
            epoch: weave.map_or(0, |weave| weave.epoch),
            targets: weave.and_then(|weave| weave.targets.clone()),
        };
        let (is_stream, paths) = (
            approach.targets.is_some(),
            weave.map_or(0, |it| it.paths.len()),
        );
        if let Some(old) = old.map(|index| &self.weaves[index]) {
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
        let (eager, bytes) = (receiver.seen().eager, receiver.bytes_received());
        let resume = receiver.on_commit(commit, is_stream, || {
            if let Some(old) = old {
                self.weaves[old].is_fenced = self.plan.fences;
            }
            approach
        });
        (0..paths).for_each(|_| receiver.add_path());
        let has_eager = receiver.seen().eager > eager;
        self.reached.note(Rare::AccountBroughtEager, has_eager);
        self.reached.note(
            Rare::AccountFilledABuffer,
            !has_eager && receiver.bytes_received() > bytes,
        );
        (self.rx.weave, self.rx.is_broken) = (next, false);
        resume.unwrap()
    }

    fn fence(&mut self) {
        if let Some(index) = self.rx.weave.take() {
            self.weaves[index].is_fenced = true;
        }
    }

    fn poll(&mut self, index: usize, id: PathId, count: usize) {
        let (weave, receiver) = (&mut self.weaves[index], &mut self.rx.receiver);
        for _ in 0..count {
            // The express stream is read by the thread that polls it.
            let has_read = weave.is_express(id) && weave.land(id, &mut self.memory.borrow_mut());
            match weave.paths[id].completions.pop_front() {
                Some(Arrival::Eager(
                    Frame::Eager {
                        tag, first_slot, ..
                    },
                    bytes,
                )) => {
                    receiver.on_eager(tag, first_slot, &bytes).unwrap();
                }
                Some(Arrival::Chunk(chunk)) => {
                    let path = &mut weave.paths[id];
                    let notice = path.notices.pop_front().unwrap();
                    if let Notice::Withheld = notice {
                        path.withheld.push(chunk);
                        continue;
                    }
                    for Chunk { slot, len, .. } in path.withheld.drain(..) {
                        let slot = receiver.slot_ending_in(slot as u8);
                        receiver.on_whole(id, slot, len).unwrap();
                    }
                    let slot = match weave.is_stream() {
                        true => chunk.slot,
                        false => receiver.slot_ending_in(chunk.slot as u8),
                    };
                    match (notice, chunk.total()) {
                        (Notice::Counted(portion), _) => {
                            receiver.on_portion(id, slot, chunk.len, portion)
                        }
                        (_, Some(len)) if len == chunk.len && !weave.is_stream() => {
                            receiver.on_whole(id, slot, len)
                        }
                        (_, total) => receiver.on_chunk(id, slot, chunk.len, total),
                    }
                    .unwrap();
                    weave.paths[id].polled += 1;
                    self.reached
                        .note(Rare::SlotsWrapped, slot >= SLOTS as u64 && weave.epoch > 1);
                }
                _ if has_read => {}
                _ => break,
            }
        }
    }

    fn reply(&mut self) {
        let rx = &mut self.rx;
        let Some(index) = rx.weave.filter(|_| rx.life == Life::Good && !rx.is_broken) else {
            return;
        };
        let weave = &mut self.weaves[index];
        while let Some(grant) = rx.receiver.next_grant() {
            if weave.is_stream() {
                weave.replies.push(Frame::Grant(grant));
            } else {
                // The ring has no room for the count.
                let eager_seen = u64::MAX;
                weave.replies.push(Frame::Grant(Grant {
                    eager_seen,
                    ..grant
                }));
                assert!(
                    weave.replies.pending() <= SLOTS,
                    "the ring of grants overflowed"
                );
            }
        }
        while weave.is_stream()
            && let Some(frame) = rx.receiver.next_reply()
        {
            weave.replies.push(frame);
        }
    }
}
