//! The sending host, and the driver of its [`SendMachine`].

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Rare;
use super::path_set::{ImmData, PathSet};
use super::plan::{EAGER_MEMORY, Plan};
use super::world::{Background, RX, TX, World, ms};
use crate::error::Error;
use crate::frame::Frame;
use crate::info::Fabric;
use crate::link::{
    Action, Event, Machine, PathStatus, Permit, RecvEvent, SendAction, SendEvent, SendMachine,
    SendPaths, SteeringContext,
};
use crate::message::{Epoch, RdmaEndpoint, RdmaOffer};
use crate::meter::{FlowSample, TcpSample};
use crate::route_table::RouteConstraints;
use crate::{
    BLOCK_BYTES, Buffer, Countdown, EAGER_BYTES, EAGER_MESSAGES, PATH_CHUNKS, RequestId,
    eager_messages,
};

/// What the system clock shows at first. A link may then try to return after 9 s.
const SYSTEM_TIME: Duration = ms(11_000);

pub struct Sending {
    pub machine: SendMachine,
    pub background: Background<Job>,
    /// The messages that have yet to be sent, for each tag.
    unsent: Vec<VecDeque<usize>>,
    pub taken: usize,
    open: Vec<Send>,
    pub done: Vec<usize>,
    pub was_refused: bool,
    /// The positions in the world of the path set in use, of the one that is being opened, and of the
    /// one that is being fenced.
    pub active: Option<usize>,
    pub next: Option<usize>,
    pub fencing: Option<usize>,
    /// How many paths of the active set the sender knows.
    paths: usize,
    /// The permit that the sender has asked for, and when it is due if it has yet to come.
    pub permit: Option<(Permit, Option<Instant>)>,
}

struct Send {
    request: RequestId,
    message: usize,
    address: u64,
    is_eager: bool,
}

pub enum Job {
    Open(usize),
    Connect(usize),
    Fence(PathStatus),
    CountNics(Epoch),
}

impl Sending {
    pub fn new(plan: &Plan, constraints: RouteConstraints, now: Instant) -> Self {
        let mut unsent = vec![VecDeque::new(); plan.tags];
        for (number, message) in plan.messages.iter().enumerate() {
            unsent[message.tag as usize].push_back(number);
        }
        let limit = Countdown::new(plan.config.peer_timeout);
        Self {
            machine: SendMachine::new(
                now,
                plan.config.clone(),
                constraints,
                limit,
                SteeringContext::new(now, SYSTEM_TIME, true).into(),
            ),
            background: Background::new(),
            unsent,
            taken: 0,
            open: Vec::new(),
            done: Vec::new(),
            was_refused: false,
            active: None,
            next: None,
            fencing: None,
            paths: 0,
            permit: None,
        }
    }

    pub fn has_permit(&self) -> bool {
        matches!(self.permit, Some((_, None)))
    }

    pub fn awaits_permit(&self, kind: Permit) -> bool {
        matches!(self.permit, Some((it, Some(_))) if it == kind)
    }

    fn usable_paths(&self) -> Option<usize> {
        self.active.filter(|_| self.machine.link().may_transmit())
    }
}

/// The host's calls.
impl World {
    pub fn send(&mut self) {
        if !self.works(TX) || self.oracle.routes.is_empty() || self.holds_messages_back() {
            return;
        }
        for tag in self.some_of(self.plan.tags) {
            let Some(&number) = self.tx.unsent[tag].front() else {
                continue;
            };
            let request = (self.tx.usable_paths()).and_then(|index| self.send_on(index, number));
            self.tx.machine.note_send(tag as i32, request);
            self.tx.background.ask_for_ticks(self.now);
            self.tx.was_refused |= request.is_none();
            // Most schedules are over before their first regular tick.
            if self.plan.is_long && !self.is_thorough && self.random.one_in(4) {
                self.tx.background.tick_at_once(self.now);
            }
        }
    }

    fn send_on(&mut self, index: usize, number: usize) -> Option<RequestId> {
        let message = self.plan.messages[number];
        let buffer = Buffer {
            address: self.memory.borrow_mut().sources.lend(number),
            len: message.len,
            on_gpu: message.from_gpu,
            ..Buffer::default()
        };
        let (path_set, parts) = (&self.path_sets[index], self.random.pick(&[1, 1, 1, 3]));
        let is_fast = path_set.has_fast_path()
            && (self.tx.machine.sender).has_room_for_fast_path(path_set.routes.len(), parts)
            && self.random.one_in(2);
        if !is_fast && self.tx.machine.sender.wants_replies(message.tag, &buffer) {
            self.read_replies(index);
        }
        let (mut memory, mut is_eager) = (self.memory.borrow_mut(), false);
        let (path_set, sender) = (&mut self.path_sets[index], &mut self.tx.machine.sender);
        let request = if is_fast {
            let send = (message.tag, buffer);
            path_set.send_on_fast_path(sender, send, parts, &memory, &mut self.reached)
        } else {
            let request = sender.send(message.tag, buffer).unwrap();
            sender.save_eager(|_, copy| {
                assert!(!buffer.on_gpu, "the CPU copied message {number} from a GPU");
                copy.copy_from_slice(memory.content(number));
                is_eager = true;
            });
            request
        };
        if let Some(grant_request) = sender.grant_request() {
            self.reached.note(Rare::GrantRequest, true);
            path_set.grant_requests.push(grant_request);
        }
        let Some(request) = request else {
            memory.sources.take_back(buffer.address);
            return None;
        };
        if is_eager {
            memory.ahead.insert(number, message.len as usize);
            let (count, bytes) = (memory.ahead.len(), memory.ahead.values().sum::<usize>());
            let window = if self.plan.is_long || self.plan.congestion.is_some() {
                EAGER_MEMORY
            } else {
                0
            };
            assert!(
                count <= eager_messages(window / BLOCK_BYTES) && bytes <= EAGER_BYTES + window,
                "{count} messages of {bytes} bytes are ahead of their receives"
            );
            let is_last = count == EAGER_MESSAGES || bytes > EAGER_BYTES / 16 * 15;
            self.reached.note(Rare::OutOfCredit, is_last);
        }
        drop(memory);
        self.tx.unsent[message.tag as usize].pop_front();
        self.tx.open.push(Send {
            request,
            message: number,
            address: buffer.address,
            is_eager,
        });
        self.tx.taken += 1;
        self.progress += 1;
        self.pump(false);
        Some(request)
    }

    pub fn test_sends(&mut self) {
        if !self.works(TX) || self.tx.open.is_empty() {
            return;
        }
        self.poll_senders_paths(self.is_thorough);
        let (tx, mut memory) = (&mut self.tx, self.memory.borrow_mut());
        tx.open.retain(|send| {
            let Some(len) = tx.machine.sender.take_completed(send.request).unwrap() else {
                return true;
            };
            let message = send.message;
            assert_eq!(len, self.plan.messages[message].len);
            let mut bounces = self.path_sets.iter().flat_map(|it| &it.bounces);
            let is_bounced = bounces.any(|it| it.borrow().holds(message, len));
            assert!(
                send.is_eager || memory.is_whole(message) || is_bounced,
                "the send of message {message} completed while it could be lost"
            );
            memory.sources.take_back(send.address);
            tx.done.push(message);
            self.progress += 1;
            false
        });
    }
}

/// The driver.
impl World {
    pub fn tell_sender(&mut self, event: SendEvent) {
        self.handle_at_sender(Event::Role(event));
    }

    pub fn handle_at_sender(&mut self, event: Event<SendEvent>) {
        if matches!(event, Event::Message(_) | Event::PeerLost(_)) {
            self.poll_senders_paths(false);
            self.tx.background.ask_for_ticks(self.now);
        }
        self.tx.machine.handle_event(self.now, event);
        self.drive_sender();
    }

    pub fn run_senders_background(&mut self) {
        if !self.runs(TX) {
            return;
        }
        if let Some((_, due)) = &mut self.tx.permit
            && due.take_if(|time| *time <= self.now).is_some()
        {
            self.progress += 1;
            self.invite_fault();
            self.tell_sender(SendEvent::PermitGranted);
        }
        if let Some(job) = self.tx.background.take_job(self.now) {
            self.finish_senders_job(job);
        }
        if self.tx.background.take_tick(self.now) {
            self.poll_senders_paths(true);
            let (now, mut paths, peer) = (self.now, self.senders_paths(), self.peer_status(TX));
            paths.flows = self.sample_flows();
            if self.plan.is_long && self.plan.congestion.is_none() {
                self.lengthen(&mut paths);
            }
            if (self.tx.machine).handle_tick(now, &paths, peer, &self.network.routes())
                || self.seems_busy() && self.is_open(TX)
            {
                self.tx.background.ask_for_ticks(now);
            }
        }
        self.drive_sender();
    }

    /// Gives a link on TCP a long round trip, and now and then takes its window as idleness would.
    fn lengthen(&mut self, paths: &mut PathStatus) {
        let routes = self.tx.active.map(|index| &self.path_sets[index].routes);
        if routes.is_some_and(|routes| routes[0].fabric == Fabric::Ip) {
            let tcp = Some(TcpSample {
                round_trip: ms(1),
                ..TcpSample::default()
            });
            paths.flows = vec![FlowSample {
                tcp,
                ..FlowSample::default()
            }];
        }
        if self.random.one_in(16) {
            self.tx.machine.release_eager_window(self.now);
        }
    }

    fn drive_sender(&mut self) {
        for _ in 0..1000 {
            if (self.tx.machine.poll_timeout()).is_some_and(|time| time <= self.now) {
                let peer = self.peer_status(TX);
                (self.tx.machine).handle_timeout(self.now, peer, &mut self.network.routes());
            }
            match self.tx.machine.poll_action() {
                Some(action) => self.act_for_sender(action),
                None => return self.check_sender_at_rest(),
            }
        }
        panic!("the sender's machine never comes to rest");
    }

    fn act_for_sender(&mut self, action: Action<SendAction>) {
        self.log(format_args!("sender: {action:?}"));
        let soon = self.soon();
        match action {
            Action::Send(message) => self.send_message(TX, message),
            Action::Heartbeat => self.request_heartbeat(TX),
            Action::CommitMemory => self.commit_memory(TX, self.tx.next.unwrap()),
            Action::DiscardPaths => {
                if let Some(index) = self.tx.next.take() {
                    self.path_sets[index].end_sending(false, &mut self.random);
                }
            }
            Action::Fence => {
                self.poll_senders_paths(false);
                let (paths, time) = (self.senders_paths(), self.fence_time(TX));
                self.tx.fencing = self.tx.active.take();
                self.tx.background.jobs.push((time, Job::Fence(paths)));
            }
            Action::WarnOfLongDrain => self.reached.note(Rare::LongDrain, true),
            Action::Role(SendAction::Probe { route, .. }) => self.network.start_probe(route, soon),
            Action::Role(SendAction::AnnounceRoutes) => self.network.announce_routes(self.now),
            Action::Role(SendAction::AcquirePermit(permit)) => {
                self.check_permit(permit);
                let is_slow = permit == Permit::Idle && self.plan.is_crowded;
                let due = if is_slow { self.now + ms(2500) } else { soon };
                self.tx.permit = Some((permit, Some(due)));
            }
            Action::Role(SendAction::ReleasePermit) => {
                self.tx.permit = None;
                self.oracle.holds_spent_permit = false;
            }
            Action::Role(SendAction::Constrain(it)) => self.network.constraints = it,
            Action::Role(SendAction::OpenPaths(epoch, rails)) => {
                let (index, routes) = (self.path_sets.len(), rails.iter().map(|it| it.route));
                self.check_proposal();
                self.release_messages();
                assert_eq!(epoch, index as u64 + 1);
                assert_eq!(self.tx.next.replace(index), None, "paths were leaked");
                let path_set = PathSet::new(epoch, routes.collect(), &self.plan, &mut self.random);
                self.path_sets.push(path_set);
                self.live.push(index);
                self.tx.background.jobs.push((soon, Job::Open(index)));
            }
            Action::Role(SendAction::ConnectPaths(_)) => {
                let job = Job::Connect(self.tx.next.unwrap());
                self.tx.background.jobs.push((soon, job));
            }
            Action::Role(SendAction::Activate(info)) => {
                let index = self.tx.next.take().unwrap();
                let paths = &self.path_sets[index].paths;
                (paths.iter()).for_each(|path| self.tx.machine.sender.add_path(path.rail));
                self.tx.paths = paths.len();
                self.tx.active = Some(index);
                self.tx.background.ask_for_ticks(self.now);
                self.check_migration(index, info);
            }
            Action::Role(SendAction::CountNics(epoch)) => {
                self.tx.background.jobs.push((soon, Job::CountNics(epoch)));
            }
            Action::Role(SendAction::Tick) => self.tx.background.tick_at_once(self.now),
            Action::Role(SendAction::Notify(notice)) => self.check_notice(notice),
        }
    }

    fn finish_senders_job(&mut self, job: Job) {
        let event = match job {
            Job::Open(index) | Job::Connect(index) if self.tx.next != Some(index) => return,
            Job::Open(index) => self.open_senders_paths(index),
            Job::Connect(index) => match self.connect_paths(index) {
                Some(event) => event,
                None => return self.tx.background.jobs.push((self.now, job)),
            },
            Job::CountNics(epoch) => match self.count_nics() {
                Some(counts) => SendEvent::NicsCounted(epoch, counts),
                None => return,
            },
            Job::Fence(paths) => {
                let outcome = self.fence_outcome();
                if let Some(index) = self.tx.fencing.take() {
                    self.path_sets[index].end_sending(false, &mut self.random);
                }
                SendEvent::Fenced(paths, outcome)
            }
        };
        self.progress += 1;
        self.invite_fault();
        self.tell_sender(event);
    }

    fn open_senders_paths(&mut self, index: usize) -> SendEvent {
        let error = self.open_failure(TX, index);
        let PathSet { epoch, routes, .. } = &self.path_sets[index];
        let offer = RdmaOffer {
            out_of_order: false,
            endpoint: RdmaEndpoint {
                lid: 0,
                mtu: 0,
                queue_pairs: Vec::new(),
            },
            service_level: 0,
            traffic_class: 0,
            window: Default::default(),
        };
        let rdma_rails = routes.iter().filter(|route| route.is_rdma()).count();
        match error {
            Some(error) => SendEvent::OpenFailed(*epoch, error),
            None if rdma_rails == 0 && self.plan.needs_rdma == Some(TX) => {
                SendEvent::NeedsRdma(*epoch, Error::usage("its memory cannot be staged"))
            }
            None => SendEvent::Offered(*epoch, vec![offer; rdma_rails]),
        }
    }

    /// `None` while streams wait for the network, or for the receiver to take them.
    fn connect_paths(&mut self, index: usize) -> Option<SendEvent> {
        let path_set = &self.path_sets[index];
        let (epoch, is_stream) = (path_set.epoch, path_set.is_stream());
        let has_single_socket = self.plan.has_single_socket;
        let paths = SendPaths {
            striping: path_set.striping,
            takes_eager: is_stream && !self.plan.receiver_stages && !has_single_socket,
        };
        if is_stream {
            if !self.network.is_up(&path_set.routes[0], self.now) || !self.runs(RX) {
                return None;
            }
            if self.rx.next != Some(index) {
                return Some(SendEvent::OpenFailed(epoch, Error::path("a reset")));
            }
            self.path_sets[index].has_joined = true;
            self.handle_at_receiver(Event::Role(RecvEvent::StreamsJoined { has_single_socket }));
            self.reply();
        } else if (self.tx.machine.flow_test_limit(Duration::ZERO, true)).is_some()
            && !self.plan.faults.is_empty()
            && self.random.one_in(4)
        {
            self.reached.note(Rare::FlowsSilent, true);
            return Some(SendEvent::FlowsSilent(epoch, Vec::new()));
        }
        Some(SendEvent::PathsReady(epoch, paths))
    }

    pub fn senders_paths(&self) -> PathStatus {
        let mut status = PathStatus::default();
        if let Some(path_set) = self.tx.active.map(|index| &self.path_sets[index]) {
            let progress = |id: usize| (path_set.paths[id].rail, path_set.ack_progress(id));
            status.data = (0..self.tx.paths).map(progress).collect();
            status.control = (path_set.is_stream()).then(|| path_set.grant_requests.ack_progress());
            let is_down = |&rail: &usize| !self.network.is_up(&path_set.routes[rail], self.now);
            status.joining_rail = self.joining_rail(path_set).filter(is_down);
        }
        let read = self.tx.active.or(self.tx.next);
        let read = read.map(|index| &self.path_sets[index]);
        status.may_deliver_more = read.is_some_and(|it| it.has_joined && !it.replies.has_ended());
        status
    }

    fn poll_senders_paths(&mut self, writes_all: bool) {
        if let Some(index) = self.tx.next.filter(|_| self.tx.machine.awaits_watermark()) {
            for frame in self.path_sets[index].replies.arrived.drain(..) {
                if let Frame::RecvWatermark(watermark) = frame {
                    self.reached.note(Rare::WatermarkAfterExit, true);
                    self.tx.machine.sender.on_receiver_exit(watermark);
                }
            }
        }
        let Some(index) = self.tx.active.filter(|_| self.tx.machine.may_poll()) else {
            return;
        };
        if self.path_sets[index].is_stream() {
            self.read_replies(index);
        }
        let (path_set, sender) = (&mut self.path_sets[index], &mut self.tx.machine.sender);
        let is_stream = path_set.is_stream();
        for (id, path) in path_set.paths[..self.tx.paths].iter_mut().enumerate() {
            if is_stream {
                sender.on_read(id, path.read);
            }
            for chunks in path.acks.arrived.drain(..) {
                sender.on_confirmed(id, chunks);
                path.confirmed = chunks;
            }
        }
        if is_stream && path_set.replies.has_ended() && self.tx.machine.link().fault().is_none() {
            self.fail_path(TX, Error::path("the control stream has ended"));
        }
        self.pump(writes_all);
    }

    pub fn read_replies(&mut self, index: usize) {
        let path_set = &mut self.path_sets[index];
        while let Some(mut frame) = path_set.replies.arrived.pop_front() {
            if path_set.is_stream() {
                frame = Frame::decode(frame.encode()).unwrap();
            }
            self.tx.machine.sender.on_frame(frame).unwrap();
        }
    }

    fn pump(&mut self, writes_all: bool) {
        let Some(index) = self.tx.usable_paths() else {
            return;
        };
        let path_set = &mut self.path_sets[index];
        let is_stream = path_set.is_stream();
        while let Some((id, transmit)) = self.tx.machine.sender.poll_transmit() {
            let is_staged = is_stream && transmit.source.on_gpu;
            path_set.post(id, transmit, ImmData::Plain, &self.memory.borrow());
            let path = &path_set.paths[id];
            let seen = if is_stream { path.polled } else { path.landed };
            let unseen = (path.posted - seen) as usize;
            assert!(unseen <= PATH_CHUNKS, "{unseen} chunks overran a path");
            self.reached.note(Rare::PathFull, unseen == PATH_CHUNKS);
            self.reached.note(Rare::ThirdRail, path.rail == 2);
            self.reached.note(Rare::Staged, is_staged);
            self.progress += 1;
        }
        if is_stream {
            // The socket may be full.
            let count = if writes_all { usize::MAX } else { self.burst() };
            self.transmit_on(index, 0, count);
        }
    }

    /// A worker or an adapter reads and sends. It goes on after a fault, until the fence is over.
    pub fn transmit(&mut self) {
        let Some(index) = self.tx.active.or(self.tx.fencing) else {
            return;
        };
        for id in self.some_of(self.tx.paths) {
            let (count, path_set) = (self.burst(), &self.path_sets[index]);
            if !path_set.is_stream() || id > 0 && self.runs(TX) {
                self.transmit_on(index, id, count);
            }
        }
    }

    fn transmit_on(&mut self, index: usize, id: usize, count: usize) {
        let (path, memory) = (&mut self.path_sets[index].paths[id], self.memory.borrow());
        for _ in 0..count {
            if !path.transmit(&mut self.tx.machine.sender, &memory, &mut self.random) {
                break;
            }
            self.progress += 1;
        }
    }

    fn joining_rail(&self, path_set: &PathSet) -> Option<usize> {
        let is_due = self.tx.machine.sender.wants_bulk() && self.tx.paths <= path_set.streams;
        is_due.then(|| (self.tx.paths - 1) % path_set.routes.len())
    }

    /// Opens the next bulk stream. The receiver takes it before the sender learns that it has.
    pub fn add_stream(&mut self) {
        let Some(index) = self.tx.active.filter(|_| self.runs(TX) && self.runs(RX)) else {
            return;
        };
        let rail = self.joining_rail(&self.path_sets[index]);
        let path_set = &mut self.path_sets[index];
        let Some(rail) = rail.filter(|&it| self.network.is_up(&path_set.routes[it], self.now))
        else {
            return;
        };
        if path_set.paths.len() > self.tx.paths {
            self.tx.machine.sender.add_path(rail);
            self.tx.paths += 1;
            self.progress += 1;
        } else if self.rx.active == Some(index) {
            path_set.add_path(rail);
            self.rx.machine.receiver.add_path();
            self.progress += 1;
        }
    }
}
