//! The receiving host, and the driver of its [`RecvMachine`].

use super::Rare;
use super::memory::PathMemory;
use super::path_set::{Arrival, ImmData, Path, PathSet};
use super::plan::Plan;
use super::process::Host;
use super::world::{Background, RX, TX, World};
use crate::error::Error;
use crate::frame::Frame;
use crate::link::{
    AcceptedPaths, Action, Event, Machine, PathStatus, RecvAction, RecvEvent, RecvMachine,
};
use crate::message::{LinkMessage, Reject};
use crate::migration::EagerMessage;
use crate::{Buffer, Chunk, Grant, PathId, RecvMemory, RequestId, SLOTS};

pub struct Receiving {
    pub machine: RecvMachine<PathMemory>,
    pub background: Background<Job>,
    /// The numbers of messages whose receives are posted, and of those that are done.
    pub posted: usize,
    pub done: usize,
    open: Vec<Receive>,
    /// The positions in the world of the path set in use, of the proposed one, and of the one that is
    /// being fenced.
    pub active: Option<usize>,
    pub next: Option<usize>,
    pub fencing: Option<usize>,
    /// What fenced queue pairs have written may not be visible to the GPU yet.
    owes_flush: bool,
}

struct Receive {
    request: RequestId,
    first_message: usize,
    buffers: Vec<(i32, Buffer)>,
}

pub enum Job {
    Open(usize),
    Fence,
}

impl Receiving {
    pub fn new(plan: &Plan, memory: PathMemory) -> Self {
        Self {
            machine: RecvMachine::new(
                plan.config.clone(),
                (0..plan.rails).collect(),
                memory,
                !plan.receiver_stages,
            ),
            background: Background::new(),
            posted: 0,
            done: 0,
            open: Vec::new(),
            active: None,
            next: None,
            fencing: None,
            owes_flush: false,
        }
    }

    pub fn is_filled(&self, message: usize) -> bool {
        let mut unfilled = self.machine.receiver.unfilled();
        message < self.posted && unfilled.all(|slot| slot != message as u64)
    }

    /// The receives of all messages before this one are done.
    pub fn first_open(&self) -> usize {
        self.open.first().map_or(self.posted, |it| it.first_message)
    }

    fn usable_paths(&self) -> Option<usize> {
        self.active.filter(|_| self.machine.link().may_transmit())
    }
}

/// The host's calls.
impl World {
    pub fn post_unless_late(&mut self) {
        let sender = &self.processes[TX];
        let is_awaited = self.tx.was_refused
            || self.tx.taken == self.plan.messages.len()
            || sender.host != Host::Working
            || sender.is_gone();
        let is_connected = self.rx.machine.link().epoch() > 0;
        if self.works(RX) && is_connected && (is_awaited || !self.plan.receiver_is_late) {
            self.post();
        }
    }

    /// Posts the next group of receives, and returns whether that was possible.
    pub fn post(&mut self) -> bool {
        let (rx, plan) = (&mut self.rx, &self.plan);
        let left = plan.messages.len() - rx.posted;
        if left == 0 || rx.open.len() == plan.max_receives {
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
        let fast = self.post_on_fast_path(&buffers);
        let rx = &mut self.rx;
        let Some(request) = fast.or_else(|| rx.machine.receiver.post(&buffers).unwrap()) else {
            let sinks = &mut self.memory.borrow_mut().sinks;
            for (_, buffer) in &buffers {
                sinks.take_back(buffer.address);
            }
            return false;
        };
        let first_message = rx.posted;
        rx.open.push(Receive {
            request,
            first_message,
            buffers,
        });
        rx.posted += count;
        rx.background.ask_for_ticks(self.now);
        self.progress += 1;
        self.reply();
        true
    }

    fn post_on_fast_path(&mut self, buffers: &[(i32, Buffer)]) -> Option<RequestId> {
        let rx = &mut self.rx;
        let index = rx.usable_paths()?;
        let path_set = &mut self.path_sets[index];
        if !path_set.has_fast_path() || self.random.one_in(4) {
            return None;
        }
        let (request, first) = rx.machine.receiver.post_granted(buffers)?;
        let memory = PathMemory::new(&self.memory, Some(path_set));
        for (slot, &(tag, buffer)) in (first..).zip(buffers) {
            path_set.replies.push(Frame::Grant(Grant {
                slot,
                tag,
                capacity: buffer.len,
                eager_seen: u64::MAX,
                followers: (first + buffers.len() as u64 - 1 - slot) as u8,
                target: memory.target(slot, &buffer),
            }));
        }
        self.reached.note(Rare::GrantedOnFastPath, true);
        Some(request)
    }

    pub fn test_receives(&mut self) {
        if !self.works(RX) || self.rx.open.is_empty() {
            return;
        }
        self.poll_receivers_paths(self.is_thorough);
        let (rx, mut memory) = (&mut self.rx, self.memory.borrow_mut());
        rx.open.retain(|receive| {
            let Some(lens) = rx.machine.receiver.take_completed(receive.request).unwrap() else {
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
            self.progress += 1;
            false
        });
    }
}

/// The driver.
impl World {
    pub fn handle_at_receiver(&mut self, event: Event<RecvEvent<PathMemory>>) {
        if matches!(event, Event::Message(_) | Event::PeerLost(_)) {
            self.poll_receivers_paths(false);
            self.rx.background.ask_for_ticks(self.now);
        }
        self.rx.machine.handle_event(self.now, event);
        self.drive_receiver();
    }

    pub fn run_receivers_background(&mut self) {
        if !self.runs(RX) {
            return;
        }
        if let Some(job) = self.rx.background.take_job(self.now) {
            self.progress += 1;
            self.invite_fault();
            match job {
                Job::Open(index) => self.open_receivers_paths(index),
                Job::Fence => self.finish_receivers_fence(),
            }
        }
        if self.rx.background.take_tick(self.now) {
            self.poll_receivers_paths(true);
            let (now, paths, peer) = (self.now, self.receivers_paths(), self.peer_status(RX));
            let mut routes = (self.rx.active.iter()).flat_map(|&it| &self.path_sets[it].routes);
            let has_lost = routes.any(|route| self.network.cable(route).is_reported_down(now));
            if (self.rx.machine).handle_tick(now, &paths, peer, has_lost, String::new) {
                self.rx.background.ask_for_ticks(now);
            }
        }
        self.drive_receiver();
    }

    pub fn drive_receiver(&mut self) {
        while let Some(action) = self.rx.machine.poll_action() {
            self.act_for_receiver(action);
        }
        self.check_failure(RX);
    }

    fn act_for_receiver(&mut self, action: Action<RecvAction>) {
        self.log(format_args!("receiver: {action:?}"));
        match action {
            Action::Send(message) => self.send_message(RX, message),
            Action::Heartbeat => self.request_heartbeat(RX),
            Action::CommitMemory => self.commit_memory(RX, self.rx.next.unwrap()),
            Action::DiscardPaths => self.replace_proposed_paths(None),
            Action::Fence => {
                let time = self.fence_time(RX);
                self.rx.fencing = self.rx.active.take();
                self.rx.background.jobs.push((time, Job::Fence));
            }
            Action::WarnOfLongDrain => self.reached.note(Rare::LongDrain, true),
            Action::Role(RecvAction::OpenPaths(proposal)) => {
                let (index, time) = (proposal.epoch as usize - 1, self.soon());
                self.replace_proposed_paths(Some(index));
                self.rx.background.jobs.push((time, Job::Open(index)));
            }
            Action::Role(RecvAction::FlushOldPaths) => self.rx.owes_flush = false,
            Action::Role(RecvAction::Activate(_)) => {
                assert!(!self.rx.owes_flush, "the old paths were not flushed");
                self.reply();
                self.rx.active = self.rx.next.take();
                for _ in &self.path_sets[self.rx.active.unwrap()].paths {
                    self.rx.machine.receiver.add_path();
                }
                self.rx.background.ask_for_ticks(self.now);
                self.reply();
            }
            Action::Role(RecvAction::QueryPsns(epoch)) => {
                let path_set = self.rx.active.map(|index| &self.path_sets[index]);
                let path_set = path_set.filter(|it| it.epoch == epoch);
                let paths = path_set.into_iter().flat_map(|it| &it.paths);
                // A long silent write stands for one whose adapter does not count packets.
                let psns = paths.map(|path| match path.data.stride {
                    0 => path.data.delivered as u32,
                    _ => 0,
                });
                let psns = psns.collect();
                self.send_message(RX, LinkMessage::Psns(epoch, psns));
            }
            Action::Role(RecvAction::CountNics(epoch, check)) => {
                if let Some(counts) = self.count_nics() {
                    self.send_message(RX, LinkMessage::NicCounts(epoch, check, counts));
                }
            }
            Action::Role(RecvAction::NoteKeptTrial(reason)) => self.check_kept_trial(reason),
            Action::Role(RecvAction::DeliverBeforeExit) => {
                let channel = &self.control.channels[RX];
                self.processes[RX].owed.include_all(channel);
            }
        }
    }

    fn replace_proposed_paths(&mut self, next: Option<usize>) {
        if let Some(index) = std::mem::replace(&mut self.rx.next, next) {
            self.path_sets[index].end_receiving(&mut self.random);
        }
    }

    fn open_receivers_paths(&mut self, index: usize) {
        let paths = match self.open_failure(RX, index) {
            Some(error) => Err(Reject::of(&error)),
            None if self.path_sets[index].is_stream() && self.plan.needs_rdma == Some(RX) => Err(
                Reject::NeedsRdma((&Error::usage("its memory cannot be staged")).into()),
            ),
            None => Ok(AcceptedPaths {
                stages: self.plan.receiver_stages,
                wants_single_socket: self.plan.has_single_socket,
                endpoints: Vec::new(),
            }),
        };
        self.reached.note(Rare::Reject, paths.is_err());
        let event = RecvEvent::PathsOpened(self.path_sets[index].epoch, paths);
        self.handle_at_receiver(Event::Role(event));
    }

    fn finish_receivers_fence(&mut self) {
        let next = self.rx.next.map(|index| &self.path_sets[index]);
        let memory = PathMemory::new(&self.memory, next);
        let to_streams = next.is_some_and(PathSet::is_stream);
        let to_verbs = next.is_some() && !to_streams;
        if let Some(old) = self.rx.fencing.take().map(|it| &mut self.path_sets[it]) {
            let (reached, from_verbs) = (&mut self.reached, !old.is_stream());
            let is_in_mid_chunk = old.paths.iter().any(|path| path.is_in_mid_chunk);
            reached.note(Rare::FenceInMidChunk, is_in_mid_chunk);
            reached.note(Rare::GrantsLost, from_verbs && old.replies.pending() > 0);
            reached.note(Rare::VerbsToTcp, from_verbs && to_streams);
            reached.note(Rare::TcpToVerbs, !from_verbs && to_verbs);
            self.rx.owes_flush = from_verbs;
            if self.plan.fences {
                old.end_receiving(&mut self.random);
            }
        }
        let receiver = &self.rx.machine.receiver;
        let (eager, bytes) = (receiver.watermark().eager, receiver.bytes_received());
        let event = RecvEvent::Fenced(self.fence_outcome().map(|()| memory));
        self.handle_at_receiver(Event::Role(event));

        let receiver = &self.rx.machine.receiver;
        let has_eager = receiver.watermark().eager > eager;
        let has_filled = receiver.bytes_received() > bytes;
        let (has_sender_left, reached) = (!self.is_open(RX), &mut self.reached);
        reached.note(Rare::CommitBroughtEager, has_eager);
        assert!(
            has_eager || !has_filled,
            "a buffer was filled on the sender's word"
        );
        reached.note(Rare::FinalCommitDelivered, has_filled && has_sender_left);
    }

    pub fn receivers_paths(&self) -> PathStatus {
        let Some(path_set) = self.rx.active.map(|index| &self.path_sets[index]) else {
            return PathStatus::default();
        };
        let has_window = self.rx.machine.receiver.has_window();
        let mut paths = (path_set.paths.iter()).take(if has_window { usize::MAX } else { 1 });
        let is_open = |path: &Path| !path.data.has_ended() || !path.completions.is_empty();
        PathStatus {
            control: Some(path_set.replies.ack_progress()),
            may_deliver_more: path_set.is_stream() && paths.any(is_open),
            ..PathStatus::default()
        }
    }

    pub fn read_grant_requests(&mut self) {
        let Some(index) = self.rx.active.filter(|_| self.runs(RX)) else {
            return;
        };
        while let Some(request) = self.path_sets[index].grant_requests.arrived.pop_front() {
            self.rx.machine.receiver.on_frame(request).unwrap();
            self.reply();
        }
    }

    fn poll_receivers_paths(&mut self, reads_all: bool) {
        let link = self.rx.machine.link();
        let Some(index) = self.rx.active.filter(|_| !link.is_closing()) else {
            return;
        };
        let is_sound = link.fault().is_none();
        for id in 0..self.path_sets[index].paths.len() {
            let count = if reads_all { usize::MAX } else { self.burst() };
            self.poll(index, id, count);
        }
        self.serve_bounces(index);
        if self.rx.machine.is_fence_due() {
            self.reached.note(Rare::FenceWaited, true);
            self.rx.background.tick_at_once(self.now);
        }
        if is_sound && self.path_sets[index].paths[0].data.has_ended() {
            self.fail_path(RX, Error::path("the inline stream has ended"));
        }
        self.reply();
    }

    /// Copies bounced messages to their places and adds bounce buffers, each after a while.
    fn serve_bounces(&mut self, index: usize) {
        let Some(bounces) = self.path_sets[index].bounces.clone() else {
            return;
        };
        if !self.is_thorough && self.random.one_in(2) {
            return;
        }
        let mut bounces = bounces.borrow_mut();
        if std::mem::take(&mut bounces.is_short) {
            bounces.spare += self.random.pick(&[1, 8, SLOTS]);
            self.progress += 1;
        }
        for (slot, address) in std::mem::take(&mut bounces.sealed) {
            for (address, bytes) in bounces.parts.remove(&address).unwrap_or_default() {
                self.memory.borrow_mut().write(address, bytes);
            }
            self.rx.machine.receiver.on_copied(slot);
            self.reached.note(Rare::Bounced, true);
            self.progress += 1;
        }
    }

    fn poll(&mut self, index: usize, id: PathId, count: usize) {
        let (path_set, receiver) = (&mut self.path_sets[index], &mut self.rx.machine.receiver);
        if Some(self.now) < path_set.completions_held_until {
            return;
        }
        let (is_stream, has_migrated) = (path_set.is_stream(), path_set.epoch > 1);
        for _ in 0..count {
            // The inline stream is read by the thread that polls it.
            let has_read =
                path_set.is_inline(id) && path_set.land(id, &mut self.memory.borrow_mut());
            let path = &mut path_set.paths[id];
            match path.completions.pop_front() {
                Some(Arrival::Eager(header, bytes)) => {
                    let is_early = header.number > receiver.watermark().eager;
                    self.reached.note(Rare::EagerOutOfOrder, is_early);
                    let content = self.memory.borrow().content(bytes.message);
                    let place = receiver.place_of(&header);
                    if header.is_bulk {
                        path.polled += 1;
                        let bytes = content[..].into();
                        receiver.on_bulk_eager(id, Box::new(EagerMessage { header, bytes }))
                    } else if let Some(place) = place.filter(|_| self.random.one_in(2)) {
                        self.memory.borrow_mut().write_eager(place.address, bytes);
                        receiver.on_eager_in_place(id, header)
                    } else {
                        receiver.on_eager(header, content)
                    }
                    .unwrap();
                }
                Some(Arrival::EagerInPlace(header)) => {
                    self.reached.note(Rare::BulkEagerInPlace, true);
                    path.polled += 1;
                    receiver.on_eager_in_place(id, header).unwrap();
                }
                Some(Arrival::Chunk(chunk)) => {
                    let imm = path.imms.pop_front().unwrap();

                    let Chunk { mut slot, len, .. } = chunk;
                    if !is_stream {
                        slot = receiver.expand_slot(slot as u8);
                    }
                    match imm {
                        ImmData::StripePart(part) => receiver.on_stripe_part(id, slot, len, part),
                        _ if !is_stream && chunk.total() == Some(len) => {
                            receiver.on_whole(id, slot, len)
                        }
                        _ => receiver.on_chunk(id, slot, len, chunk.total()),
                    }
                    .unwrap();
                    path.polled += 1;
                    let has_wrapped = slot >= SLOTS as u64 && has_migrated;
                    self.reached.note(Rare::SlotsWrapped, has_wrapped);
                }
                _ if has_read => {}
                _ => break,
            }
            self.progress += 1;
        }
    }

    /// Sends the grants and acknowledgements that are due.
    pub fn reply(&mut self) {
        let rx = &mut self.rx;
        if let Some(next) = rx.next.map(|index| &mut self.path_sets[index]) {
            next.send_watermark(rx.machine.receiver.watermark());
        }
        let Some(index) = rx.usable_paths() else {
            return;
        };
        let path_set = &mut self.path_sets[index];
        while let Some(mut grant) = rx.machine.receiver.next_grant() {
            if !path_set.is_stream() {
                // The ring has no room for the count.
                grant.eager_seen = u64::MAX;
            }
            path_set.replies.push(Frame::Grant(grant));
            assert!(
                path_set.is_stream() || path_set.replies.pending() <= SLOTS,
                "the ring of grants overflowed"
            );
        }
        while path_set.is_stream()
            && let Some(frame) = rx.machine.receiver.next_reply()
        {
            path_set.replies.push(frame);
        }
    }
}
