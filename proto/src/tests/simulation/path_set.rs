//! One epoch's paths, from the sender's queues through the network to the receiver's memory.

use std::collections::VecDeque;

use super::memory::{Bytes, Memory, Targets, key};
use super::plan::Plan;
use crate::frame::Frame;
use crate::tests::random::Random;
use crate::{CHUNK_ALIGNMENT, Chunk, EAGER_LIMIT, PathId, Sender, StripePart, Striping, Transmit};

pub struct PathSet {
    pub epoch: u64,
    /// `None` on verbs.
    pub targets: Option<Targets>,
    pub striping: Striping,
    pub rails: usize,
    /// The bulk streams that it may grow.
    pub streams: usize,
    pub paths: Vec<Path>,
    /// The control stream, or the ring of grants.
    pub replies: Pipe<Frame>,
    pub grant_requests: Pipe<Frame>,
    /// It has lost something, which its sender notices sooner or later.
    pub is_damaged: bool,
    pub sender_has_left: bool,
    pub is_fenced: bool,
}

#[derive(Default)]
pub struct Path {
    pub rail: usize,
    /// Pieces that are posted and not wholly read, each chunk with its message.
    pub queue: VecDeque<(Transmit, Option<usize>)>,
    /// How much of the first has been read.
    started: u32,
    pub posted: u64,
    pub read: u64,
    pub data: Pipe<Packet>,
    /// A chunk has begun to land.
    pub is_in_mid_chunk: bool,
    pub landed: u64,
    /// What has landed, until the receiver polls.
    pub completions: VecDeque<Arrival>,
    pub polled: u64,
    /// For each chunk that is posted and not polled.
    pub notices: VecDeque<Notice>,
    /// Whole messages that have landed, and that the next notice tells of.
    pub withheld: Vec<Chunk>,
    /// The receiving adapter's.
    pub acks: Pipe<u64>,
    /// The receiver's end is in error, and takes nothing more.
    pub is_dead: bool,
}

/// Delivers in order, until it is cut.
pub struct Pipe<T> {
    flying: VecDeque<T>,
    pub arrived: VecDeque<T>,
    is_cut: bool,
    pub held_until: u64,
}

pub enum Packet {
    Eager(Frame, Vec<u8>),
    Part {
        chunk: Chunk,
        remote_address: u64,
        /// From the start of the chunk.
        at: u32,
        bytes: Bytes,
    },
}

/// How the receiver hears of a chunk.
#[derive(Clone, Copy)]
pub enum Notice {
    Plain,
    Counted(StripePart),
    Withheld,
}

pub enum Arrival {
    Eager(Frame, Vec<u8>),
    Chunk(Chunk),
}

impl<T> Default for Pipe<T> {
    fn default() -> Self {
        Self {
            flying: VecDeque::new(),
            arrived: VecDeque::new(),
            is_cut: false,
            held_until: 0,
        }
    }
}

impl<T> Pipe<T> {
    pub fn push(&mut self, item: T) {
        if !self.is_cut {
            self.flying.push_back(item);
        }
    }

    pub fn carry(&mut self, count: usize, now: u64) {
        if now >= self.held_until {
            let count = count.min(self.flying.len());
            self.arrived.extend(self.flying.drain(..count));
        }
    }

    /// What is past the cut still arrives, however late.
    pub fn cut(&mut self, random: &mut Random) {
        self.flying.truncate(random.within(0..=self.flying.len()));
        self.is_cut = true;
    }

    /// All that was pushed has arrived.
    pub fn is_idle(&self) -> bool {
        !self.is_cut && self.flying.is_empty()
    }

    pub fn pending(&self) -> usize {
        self.flying.len() + self.arrived.len()
    }
}

impl PathSet {
    pub fn new(epoch: u64, plan: &Plan, random: &mut Random) -> Self {
        let is_stream = random.below(4) >= plan.verbs_share;
        let (rails, per_rail) = (random.pick(&[1, 1, 2, 3]), random.within(1..=2));
        let needs_bulk = rails > 1 || plan.receiver_stages || plan.sender_has_gpu;
        let max_chunk = random.pick(&[8 << 10, 100_000, 100_000, 256 << 10, 2 << 20]);
        let striping = Striping {
            express_limit: is_stream.then_some(EAGER_LIMIT as u32),
            min_chunk: random.pick(&[0, max_chunk / 2, max_chunk]),
            max_chunk,
            chunks_per_path: 1,
            window: random.pick(&[100 << 10, 8 << 20]),
            maps: false,
        };
        let mut path_set = Self {
            epoch,
            targets: is_stream.then(Targets::default),
            striping: striping.for_rails(rails),
            rails,
            streams: usize::from(is_stream && (needs_bulk || !random.one_in(3))) * rails * per_rail,
            paths: Vec::new(),
            replies: Pipe::default(),
            grant_requests: Pipe::default(),
            is_damaged: false,
            sender_has_left: false,
            is_fenced: false,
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

    /// Whether the host's calls may skip the backlog on it.
    pub fn is_direct(&self) -> bool {
        !self.is_stream() && self.paths.len() == self.rails
    }

    pub fn is_express(&self, id: PathId) -> bool {
        self.is_stream() && id == 0
    }

    pub fn express_is_idle(&self) -> bool {
        self.is_stream() && self.paths[0].queue.is_empty() && self.paths[0].data.is_idle()
    }

    /// Nothing on it can have any effect, and nothing is left to meet the fence.
    pub fn is_spent(&self) -> bool {
        self.sender_has_left && self.is_fenced && self.paths.iter().all(|it| it.data.pending() == 0)
    }

    pub fn post(&mut self, id: PathId, piece: Transmit, notice: Notice, memory: &Memory) {
        let message = match piece.header {
            Frame::Chunk(chunk) => {
                assert!(
                    chunk.offset.is_multiple_of(CHUNK_ALIGNMENT),
                    "{chunk:?} splits a line"
                );
                let holder = memory.sources.holder(piece.source.address);
                Some(holder.expect("a chunk of a send that has completed"))
            }
            _ => None,
        };
        match self.is_express(id) {
            true => assert!(!piece.source.on_gpu, "GPU data on the express stream"),
            false => assert!(message.is_some(), "an eager message off the express stream"),
        }
        if !self.is_stream() {
            let key = key(self.epoch, self.paths[id].rail);
            assert_eq!(piece.remote_key, key, "the key of another weave or lane");
        }
        self.paths[id].posted += u64::from(message.is_some());
        self.paths[id].notices.extend(message.map(|_| notice));
        self.paths[id].queue.push_back((piece, message));
    }

    /// Puts the next packet that has reached the receiver's host in its place. False if none has.
    pub fn land(&mut self, id: PathId, memory: &mut Memory) -> bool {
        let path = &mut self.paths[id];
        let (chunk, remote_address, at, bytes) = match path.data.arrived.pop_front() {
            None => return false,
            Some(_) if self.is_fenced || path.is_dead => return true,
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
            assert!(
                id > 0 || !buffer.on_gpu,
                "the express stream wrote to a GPU"
            );
            *writers = *writers + u32::from(at == 0) - u32::from(ends);
            buffer.address + u64::from(chunk.offset)
        });
        memory.write(address + u64::from(at), bytes);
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
    /// Reads some of the first piece and sends it. False if there is none.
    pub fn transmit(&mut self, sender: &mut Sender, memory: &Memory, random: &mut Random) -> bool {
        let Some((piece, message)) = self.queue.front() else {
            return false;
        };
        let (Frame::Chunk(chunk), &Some(message)) = (piece.header, message) else {
            let bytes = sender.eager.bytes_of(piece).to_vec();
            self.data.push(Packet::Eager(piece.header, bytes));
            sender.on_eager_written();
            self.queue.pop_front();
            return true;
        };
        let (at, left) = (self.started, chunk.len - self.started);
        let len = match left > 1 && random.one_in(3) {
            true => random.within(1..=left as usize) as u32,
            false => left,
        };
        self.data.push(Packet::Part {
            chunk,
            remote_address: piece.remote_address,
            at,
            bytes: memory.read(message, piece.source.address + u64::from(at), len),
        });
        self.started += len;
        if len == left {
            self.queue.pop_front();
            (self.started, self.read) = (0, self.read + 1);
        }
        true
    }
}
