//! One epoch's paths, from the sender's queues through the network to the receiver's memory.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use super::memory::{BOUNCED, Bounces, Bytes, Memory, Targets, key};
use super::plan::Plan;
use super::world::ms;
use crate::frame::Frame;
use crate::info::Fabric;
use crate::link::AckProgress;
use crate::migration::RecvWatermark;
use crate::route::Route;
use crate::tests::pair::INLINE;
use crate::tests::random::Random;
use crate::{
    CHUNK_ALIGNMENT, Chunk, EAGER_LIMIT, EagerHeader, InlineLimits, PathId, Sender, StripePart,
    Striping, Transmit,
};

#[derive(Default)]
pub struct PathSet {
    pub epoch: u64,
    /// `None` on verbs.
    pub targets: Option<Targets>,
    /// Set on rails whose standby is far from the GPU.
    pub bounces: Option<Rc<RefCell<Bounces>>>,
    pub striping: Striping,
    /// The route of each rail.
    pub routes: Vec<Route>,
    /// How many bulk streams the sender may add.
    pub streams: usize,
    pub paths: Vec<Path>,
    /// The control stream, or the ring of grants.
    pub replies: Pipe<Frame>,
    pub grant_requests: Pipe<Frame>,
    /// The inline and control streams are connected.
    pub has_joined: bool,
    watermark: RecvWatermark,
    /// Some path has lost something for good.
    pub is_damaged: bool,
    /// Each side has registered its memory for these paths.
    pub has_memory: [bool; 2],
    /// The receiver finds no completion before then.
    pub completions_held_until: Option<Instant>,
    /// One end has failed to register its memory, so these paths must carry nothing.
    pub cannot_reach_memory: bool,
    sender_has_left: bool,
    pub is_fenced: bool,
}

#[derive(Default)]
pub struct Path {
    pub rail: usize,
    /// The transmits that are posted and not wholly read, each with its message.
    pub queue: VecDeque<(Transmit, usize)>,
    /// How many bytes of the first transmit have been read.
    started: u32,
    pub posted: u64,
    pub read: u64,
    pub data: Pipe<Packet>,
    /// The stream has been given an eager message, so that its close is orderly.
    has_had_eager: bool,
    /// A chunk has begun to land.
    pub is_in_mid_chunk: bool,
    pub landed: u64,
    /// What has landed, until the receiver polls.
    pub completions: VecDeque<Arrival>,
    pub polled: u64,
    /// The immediate data of each chunk that is posted and not polled.
    pub imms: VecDeque<ImmData>,

    /// The receiving adapter's acknowledgements, each a count of the chunks that have landed.
    pub acks: Pipe<u64>,
    /// The last acknowledgement that the sender has polled.
    pub confirmed: u64,
    /// The receiver's end is in error, and takes nothing more.
    pub is_dead: bool,
}

/// Delivers in order, until it is cut.
pub struct Pipe<T> {
    flying: VecDeque<T>,
    pub arrived: VecDeque<T>,
    is_cut: bool,
    has_lost: bool,
    /// The writer has closed it, and the end has reached the reader's host.
    is_closed: bool,
    end_has_arrived: bool,
    pub delivered: u64,
    pub held_until: Option<Instant>,
    /// This many of the next items come slowly, one by one.
    pub trickle: u32,
    /// The bytes that may have to cross before the next acknowledgement.
    pub stride: u64,
}

pub enum Packet {
    Eager(EagerHeader, Bytes),
    Part {
        chunk: Chunk,
        remote_address: u64,
        /// The offset from the start of the chunk.
        at: u32,
        bytes: Bytes,
    },
}

/// How the receiver learns that a chunk has landed.
#[derive(Clone, Copy)]
pub enum ImmData {
    Plain,
    StripePart(StripePart),
}

pub enum Arrival {
    Eager(EagerHeader, Bytes),
    EagerInPlace(EagerHeader),
    Chunk(Chunk),
}

impl<T> Default for Pipe<T> {
    fn default() -> Self {
        Self {
            flying: VecDeque::new(),
            arrived: VecDeque::new(),
            is_cut: false,
            has_lost: false,
            is_closed: false,
            end_has_arrived: false,
            delivered: 0,
            held_until: None,
            trickle: 0,
            stride: 0,
        }
    }
}

impl<T> Pipe<T> {
    pub fn push(&mut self, item: T) {
        self.has_lost |= self.is_cut;
        if !self.is_cut {
            self.flying.push_back(item);
        }
    }

    /// Returns how many items have arrived.
    pub fn carry(&mut self, count: usize, now: Instant) -> u64 {
        if Some(now) < self.held_until {
            return 0;
        }
        let mut count = count.min(self.flying.len());
        if count > 0 && self.trickle > 0 {
            count = 1;
            self.trickle -= 1;
            self.held_until = Some(now + ms(150));
        }
        self.arrived.extend(self.flying.drain(..count));
        self.end_has_arrived |= self.is_closed && !self.is_cut && self.flying.is_empty();
        self.delivered += count as u64;
        count as u64
    }

    /// What is past the cut still arrives, however late.
    pub fn cut(&mut self, random: &mut Random) {
        self.lose_tail(random);
        self.is_cut = true;
    }

    fn lose_tail(&mut self, random: &mut Random) {
        let kept = random.within(0..=self.flying.len());
        self.has_lost |= kept < self.flying.len();
        self.flying.truncate(kept);
    }

    pub fn ack_progress(&self) -> AckProgress {
        if !self.has_lost && self.flying.is_empty() {
            return AckProgress::Idle;
        }
        AckProgress::Busy {
            acknowledged: self.delivered,
            stride: self.stride,
        }
    }

    /// Whether the reader has read it to its end.
    pub fn has_ended(&self) -> bool {
        self.end_has_arrived && self.arrived.is_empty()
    }

    pub fn pending(&self) -> usize {
        self.flying.len() + self.arrived.len()
    }
}

impl PathSet {
    pub fn new(epoch: u64, routes: Vec<Route>, plan: &Plan, random: &mut Random) -> Self {
        let is_stream = !routes[0].is_rdma();
        let (rails, per_rail) = (routes.len(), random.within(1..=2));
        let needs_bulk = rails > 1 || plan.receiver_stages || plan.sender_has_gpu;
        let max_chunk = random.pick(&[8 << 10, 100_000, 100_000, 256 << 10, 2 << 20]);
        let striping = Striping {
            inline: is_stream.then(|| InlineLimits {
                message: random.pick(&[INLINE.message, EAGER_LIMIT as u32]),
                run: random.pick(&[INLINE.run, 1 << 20]),
            }),
            min_chunk: random.pick(&[0, max_chunk / 2, max_chunk]),
            max_chunk,
            chunks_per_path: 1,
            window: random.pick(&[100 << 10, 8 << 20]),
            maps: false,
        };
        let is_on_standby = routes.iter().any(|it| it.to.nic >= Some(plan.rails));
        let mut path_set = Self {
            epoch,
            bounces: (is_on_standby && !is_stream).then(Rc::default),
            targets: is_stream.then(Targets::default),
            striping: striping.for_rails(rails),
            routes,
            streams: usize::from(is_stream && (needs_bulk || !random.one_in(3))) * rails * per_rail,
            ..Self::default()
        };
        let count = if is_stream { 1 } else { rails * per_rail };
        (0..count).for_each(|id| path_set.add_path(id / per_rail));
        path_set
    }

    pub fn add_path(&mut self, rail: usize) {
        self.paths.push(Path {
            rail,
            ..Path::default()
        });
    }

    pub fn is_stream(&self) -> bool {
        self.targets.is_some()
    }

    /// Whether the host's calls may skip the backlog on these paths.
    pub fn has_fast_path(&self) -> bool {
        !self.is_stream() && self.paths.len() == self.routes.len()
    }

    pub fn is_inline(&self, id: PathId) -> bool {
        self.is_stream() && id == 0
    }

    /// A kernel counts bytes, and an adapter only whole writes.
    pub fn ack_progress(&self, id: PathId) -> AckProgress {
        let path = &self.paths[id];
        let acknowledged = match self.is_stream() {
            true if id > 0 || path.queue.is_empty() => return path.data.ack_progress(),
            true => path.data.delivered,
            false if path.confirmed == path.posted => return AckProgress::Idle,
            false => path.confirmed,
        };
        let stride = path.data.stride;
        AckProgress::Busy {
            acknowledged,
            stride,
        }
    }

    pub fn send_watermark(&mut self, watermark: RecvWatermark) {
        if self.has_joined && std::mem::replace(&mut self.watermark, watermark) != watermark {
            self.replies.push(Frame::RecvWatermark(watermark));
        }
    }

    pub fn cut(&mut self, random: &mut Random) {
        for path in &mut self.paths {
            path.data.cut(random);
            path.acks.cut(random);
        }
        self.replies.cut(random);
        self.grant_requests.cut(random);
    }

    /// What has been sent may still arrive. The streams with eager messages are sure to finish only
    /// if their process `has_died`. Those of a closed link may end in a reset.
    pub fn end_sending(&mut self, has_died: bool, random: &mut Random) {
        if std::mem::replace(&mut self.sender_has_left, true) {
            return;
        }
        let is_stream = self.is_stream();
        for (id, path) in self.paths.iter_mut().enumerate() {
            path.queue.clear();
            path.data.is_closed = is_stream;
            if id > 0 && !path.has_had_eager || !is_stream {
                // A reset ends the stream, and discards what it holds.
                path.data.lose_tail(random);
                path.data.is_cut |= !is_stream;
            } else if !has_died {
                path.data.lose_tail(random);
            }
        }
    }

    /// The kernel still delivers the control stream, but an adapter's last acknowledgements may be lost.
    pub fn end_receiving(&mut self, random: &mut Random) {
        self.stop_receiving();
        self.paths.iter_mut().for_each(|path| path.acks.cut(random));
    }

    pub fn stop_receiving(&mut self) {
        self.is_fenced = true;
        self.replies.is_closed = self.is_stream();
    }

    /// Completions are slow to show, and a kernel has to retransmit for longer than a short drain.
    pub fn delay_last_packets(&mut self, now: Instant) {
        self.completions_held_until = Some(now + ms(100));
        for path in &mut self.paths {
            path.acks.held_until = self.completions_held_until;
        }
        if self.routes[0].fabric == Fabric::Ip {
            let paths = self.paths.iter_mut().enumerate();
            for (_, path) in paths.filter(|(id, path)| *id == 0 || path.has_had_eager) {
                path.data.held_until = Some(now + ms(1000));
            }
            self.replies.held_until = Some(now + ms(1000));
        }
    }

    /// Whether both ends have left these paths, and no late packet can reach the fence.
    pub fn is_spent(&self) -> bool {
        self.sender_has_left && self.is_fenced && self.paths.iter().all(|it| it.data.pending() == 0)
    }

    pub fn post(&mut self, id: PathId, transmit: Transmit, imm: ImmData, memory: &Memory) {
        assert!(
            !self.cannot_reach_memory,
            "paths were used that cannot reach the memory"
        );
        let holder = memory.sources.holder(transmit.source.address);
        let message = holder.expect("a transmit of a send that has completed");
        if let Frame::Chunk(chunk) = transmit.header {
            assert!(
                chunk.offset.is_multiple_of(CHUNK_ALIGNMENT),
                "{chunk:?} splits a line"
            );
            self.paths[id].imms.push_back(imm);
        }
        assert!(
            !(self.is_inline(id) && transmit.source.on_gpu),
            "GPU data on the inline stream"
        );
        if let Frame::Eager(header) = transmit.header {
            assert!(self.is_stream() && header.is_bulk == (id > 0));
            self.paths[id].has_had_eager = true;
        }
        if !self.is_stream() {
            let key = key(self.epoch, self.paths[id].rail);
            assert_eq!(
                transmit.remote_key, key,
                "the key of another path set or rail"
            );
        }
        let is_chunk = matches!(transmit.header, Frame::Chunk(_));
        self.paths[id].posted += u64::from(is_chunk || id > 0);
        self.paths[id].queue.push_back((transmit, message));
    }

    /// Puts the next packet that has reached the receiver's host in its place, and says if one had.
    pub fn land(&mut self, id: PathId, memory: &mut Memory) -> bool {
        let path = &mut self.paths[id];
        let (chunk, remote_address, at, bytes) = match path.data.arrived.pop_front() {
            None => return false,
            Some(_) if self.is_fenced || path.is_dead => return true,
            Some(Packet::Eager(header, bytes)) if header.is_bulk && header.is_granted => {
                let targets = self.targets.as_ref().unwrap().borrow();
                let target = targets.get(&header.first_slot);
                let (buffer, _) = target.expect("data for a buffer that is not granted");
                memory.write_eager(buffer.address, bytes);
                path.completions.push_back(Arrival::EagerInPlace(header));
                return true;
            }
            Some(Packet::Eager(header, bytes)) => {
                path.completions.push_back(Arrival::Eager(header, bytes));
                return true;
            }
            Some(Packet::Part {
                chunk,
                remote_address,
                at,
                bytes,
            }) => (chunk, remote_address, at, bytes),
        };
        let ends = at + bytes.len == chunk.len;
        let address = self.targets.as_ref().map_or(remote_address, |targets| {
            let mut targets = targets.borrow_mut();
            let target = targets.get_mut(&chunk.slot);
            let (buffer, writers) = target.expect("data for a buffer that is not granted");
            assert!(id > 0 || !buffer.on_gpu, "the inline stream wrote to a GPU");
            *writers = *writers + u32::from(at == 0) - u32::from(ends);
            buffer.address + u64::from(chunk.offset)
        });
        match self.bounces.as_ref().filter(|_| address & BOUNCED != 0) {
            Some(bounces) => bounces.borrow_mut().write(address + u64::from(at), bytes),
            None => memory.write(address + u64::from(at), bytes),
        }
        path.is_in_mid_chunk = !ends;
        if ends {
            path.landed += 1;
            path.completions.push_back(Arrival::Chunk(chunk));
            if self.targets.is_none() {
                path.acks.push(path.landed);
            }
        }
        true
    }
}

impl Path {
    /// Reads some of the first transmit and sends it. Returns false if the queue is empty.
    pub fn transmit(&mut self, sender: &mut Sender, memory: &Memory, random: &mut Random) -> bool {
        let Some((transmit, message)) = self.queue.front() else {
            return false;
        };
        if let Frame::Eager(header) = transmit.header {
            let bytes = memory.read(*message, transmit.source.address, header.len);
            self.data.push(Packet::Eager(header, bytes));
            match header.is_bulk {
                true => self.read += 1,
                false => sender.on_eager_written(header.number),
            }
            self.queue.pop_front();
            return true;
        }
        let (Frame::Chunk(chunk), &message) = (transmit.header, message) else {
            unreachable!("the simulation maps nothing");
        };
        let (at, left) = (self.started, chunk.len - self.started);
        let len = if self.data.trickle as usize > self.data.flying.len() {
            left.div_ceil(8)
        } else if left > 1 && random.one_in(3) {
            random.within(1..=left as usize) as u32
        } else {
            left
        };
        self.data.push(Packet::Part {
            chunk,
            remote_address: transmit.remote_address,
            at,
            bytes: memory.read(message, transmit.source.address + u64::from(at), len),
        });
        self.started += len;
        if len == left {
            self.queue.pop_front();
            (self.started, self.read) = (0, self.read + 1);
        }
        true
    }
}
