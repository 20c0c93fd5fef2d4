//! Cuts messages into chunks, and gives each to the path that will deliver it soonest.

use std::ops::Range;

use super::{CHUNK_ALIGNMENT, PATH_CHUNKS, PathId, RAILS, RequestId, TrafficCounts};
use crate::error::{Error, Result};

/// The rails' relative speeds reflect at most about this many recent bytes.
const RATE_WINDOW: u64 = 16 << 20;
/// Each rail starts as if it had drained this many bytes, and the speeds never reflect fewer.
const MIN_RATE_WINDOW: u64 = 128 << 10;
/// This is added to each rail's speed, so that a slow rail still gets chunks and is measured.
const RATE_FLOOR: u64 = 8 << 10;
/// Copies between GPUs are batched and fast, so their chunks are large and have no window.
const MAPPED_CHUNK: u32 = 4 << 20;
/// Up to this size, writing a message costs the caller no more than handing it to a worker.
const MIN_BULK_BYTES: u32 = 16 << 10;
/// What a socket is sure to take at once, with Linux's default limit on its send buffer. A message
/// that has to wait for room holds up all later sends for a round trip.
const STREAM_BYTES: u64 = 2 << 20;
const MAPPED_PATH: PathId = 1;
/// A link's window holds at least this many chunks, and four for each rail, so that its paths can
/// hold unequal numbers.
const WINDOW_CHUNKS: usize = 16;

/// How a link uses its paths.
#[derive(Clone, Copy, Debug, Default)]
pub struct Striping {
    /// With `Some`, path 0 is the inline path. With `None`, all paths are alike.
    pub inline: Option<InlineLimits>,
    /// The smallest chunk that a longer message is cut into.
    pub min_chunk: u32,
    /// The largest chunk.
    pub max_chunk: u32,
    /// A message is cut into this many chunks for each path, within those limits.
    pub chunks_per_path: u32,
    /// A path with this many unconfirmed bytes is given no more chunks.
    pub window: u64,
    /// Whether path 1 is reserved for messages that CUDA IPC copies from GPU to GPU.
    pub maps: bool,
}

/// Which messages go eagerly on the inline path, since a copy costs them less than a grant and an
/// acknowledgement. That path takes the others too while no bulk path exists.
#[derive(Clone, Copy, Debug)]
pub struct InlineLimits {
    /// The longest message.
    pub message: u32,
    /// The most bytes of a run of messages. The inline path gives one message the lowest latency,
    /// but the caller does the copying, so a long run would keep the caller busy.
    pub run: u32,
}

/// What a path has in flight.
#[derive(Clone, Copy)]
pub enum Load {
    /// A chunk of that request.
    Chunk(RequestId),
    /// The eager message whose number has these low bits.
    Eager(u32),
}

/// The part of a message, from `offset` on, that no path has been given.
#[derive(Clone, Copy)]
pub struct Remainder {
    pub request: RequestId,
    pub offset: u32,
    pub len: u32,
    /// Whether either buffer is on a GPU. The inline path may not block, so it cannot stage.
    pub on_gpu: bool,
    /// Whether both buffers are on GPUs and the receiver has mapped the sender's.
    pub is_mapped: bool,
    /// Whether the message belongs on a bulk path, by [`Schedule::is_bulk`].
    pub is_bulk: bool,
}

#[derive(Default)]
pub struct Schedule {
    striping: Striping,
    paths: Vec<PathQueue>,
    rails: RailRates,
    next_path: PathId,
    /// A limit on the unconfirmed bytes of all paths together.
    pub link_window: Option<u64>,
}

/// The chunks in flight on one path. A path delivers in order, so one count says which arrived.
struct PathQueue {
    rail: usize,
    /// The chunks from `confirmed` up to `booked`, each at its number modulo the length.
    chunks: [SentChunk; PATH_CHUNKS],
    /// The sum of those chunks' lengths.
    bytes: u64,
    booked: u64,
    confirmed: u64,
    /// A chunk is confirmed once it is both delivered and read. The peer's acknowledgement alone
    /// must not free memory that the path has yet to read.
    delivered: u64,
    read: u64,
    /// The confirmed bytes that [`Schedule::collect_traffic`] has not taken yet.
    carried: u64,
}

#[derive(Clone, Copy, Default)]
struct SentChunk {
    request: RequestId,
    /// Whether this is a whole eager message, whose number's low bits then stand in `offset`.
    is_eager: bool,
    offset: u32,
    len: u32,
}

/// Estimates the rails' relative speeds without a clock: while all rails are busy, the bytes that
/// each drains are proportional to its speed.
#[derive(Default)]
struct RailRates {
    count: usize,
    unconfirmed: [u64; RAILS],
    drained: [u64; RAILS],
    /// The bytes that each rail has drained since the last [`Schedule::end_round`].
    round: [u64; RAILS],
}

impl Striping {
    /// Adapts the limits to a number of rails. Rails of unequal speed can share a message only if
    /// it is cut finely.
    pub fn for_rails(self, rails: usize) -> Self {
        match rails {
            1 => self,
            _ => Self {
                min_chunk: self.min_chunk.min(64 << 10),
                max_chunk: self.max_chunk.min(512 << 10),
                chunks_per_path: self.chunks_per_path.max(8),
                ..self
            },
        }
    }
}

impl Schedule {
    pub fn new(striping: Striping) -> Self {
        Self {
            striping,
            ..Self::default()
        }
    }

    pub fn add_path(&mut self, rail: usize) {
        let total: u64 = self.rails.drained.iter().sum();
        let mean = total.checked_div(self.rails.count as u64);
        for new in self.rails.count..=rail {
            self.rails.drained[new] = mean.unwrap_or(MIN_RATE_WINDOW);
        }
        self.rails.count = self.rails.count.max(rail + 1);
        self.paths.reserve_exact(1);
        self.paths.push(PathQueue {
            rail,
            chunks: [SentChunk::default(); PATH_CHUNKS],
            bytes: 0,
            booked: 0,
            confirmed: 0,
            delivered: 0,
            read: 0,
            carried: 0,
        });
    }

    pub fn rail_of(&self, path: PathId) -> usize {
        self.paths[path].rail
    }

    /// Whether a host message belongs on a bulk path, when `open` earlier sends are still open.
    pub fn is_bulk(&self, len: u32, open: usize) -> bool {
        self.striping.inline.is_some_and(|limits| {
            let is_long_run = (open as u64 + 1) * u64::from(len) > limits.run.into();
            len > limits.message || len > MIN_BULK_BYTES && is_long_run
        })
    }

    pub fn has_bulk_paths(&self) -> bool {
        self.striping.inline.is_some() && !self.bulk_paths().is_empty()
    }

    fn bulk_paths(&self) -> Range<PathId> {
        1 + usize::from(self.striping.maps)..self.paths.len()
    }

    pub fn maps(&self) -> bool {
        self.striping.maps
    }

    /// Books the next chunk of a message, if a path has room. Returns the path and the length.
    #[inline(always)]
    pub fn book(&mut self, rest: Remainder) -> Option<(PathId, u32)> {
        let (mut striping, paths) = (self.striping, self.paths.len());
        let bulk = self.bulk_paths();
        let usable = match striping.inline {
            None => 0..paths,
            Some(_) if rest.is_mapped => {
                (striping.min_chunk, striping.max_chunk) = (MAPPED_CHUNK, MAPPED_CHUNK);
                striping.window = u64::MAX;
                MAPPED_PATH..paths.min(bulk.start)
            }
            Some(_) if rest.on_gpu || rest.is_bulk && !bulk.is_empty() => bulk,
            Some(_) => 0..paths.min(1),
        };
        if usable.is_empty() {
            return None;
        }
        if let Some(window) = self.link_window {
            let chunks = WINDOW_CHUNKS.max(4 * self.rails.count) as u64;
            let longest = u32::try_from(window / chunks).unwrap_or(u32::MAX);
            striping.max_chunk = striping.max_chunk.min(longest);
        }
        let chunks = usable.len() as u32 * striping.chunks_per_path;
        let chunk = (rest.len.div_ceil(chunks))
            .max(striping.min_chunk)
            .min(striping.max_chunk)
            .max(1)
            .next_multiple_of(CHUNK_ALIGNMENT)
            .min(rest.len - rest.offset);

        let path = self.choose(usable, chunk, striping.window)?;
        self.paths[path].book(&mut self.rails, rest.request, rest.offset, chunk);
        Some((path, chunk))
    }

    /// Books a whole eager message on a bulk path, if one has room.
    pub fn book_eager(&mut self, number: u64, len: u32) -> Option<PathId> {
        let usable = Some(self.bulk_paths()).filter(|paths| !paths.is_empty())?;
        // A stream's congestion window grows only with its own traffic, so the messages of one rail
        // keep to as few streams as can carry them.
        let keeps_up = |&path: &PathId| self.rails.count == 1 && self.paths[path].keeps_up(len);
        let usable = (usable.clone().find(keeps_up)).map_or(usable, |path| path..path + 1);
        let path = self.choose(usable, len, self.striping.window)?;
        let queue = &mut self.paths[path];
        let entry = queue.booked as usize % PATH_CHUNKS;
        queue.book(&mut self.rails, 0, number as u32, len);
        queue.chunks[entry].is_eager = true;
        Some(path)
    }

    #[inline(always)]
    fn choose(&mut self, usable: Range<PathId>, len: u32, window: u64) -> Option<PathId> {
        let path = match usable.len() {
            1 => usable.start,
            _ => self.best_path(usable, len, window),
        };
        let is_full = |window| self.rails.unconfirmed.iter().sum::<u64>() >= window;
        if !self.paths[path].has_room(window) || self.link_window.is_some_and(is_full) {
            return None;
        }
        // A stream that pauses falls back into slow start, so one rail's streams do not take turns.
        if self.striping.inline.is_none() || self.rails.count > 1 {
            self.next_path = path + 1;
        }
        Some(path)
    }

    /// Whether there are exactly `paths` paths, each with room for `chunks` more. The window is
    /// ignored, because its only purpose is to let chunks wait for the best path.
    #[inline(always)]
    pub fn takes(&self, paths: usize, chunks: u32) -> bool {
        self.paths.len() == paths && self.paths.iter().all(|path| path.takes(chunks))
    }

    /// Books a message as one chunk, on a path that [takes](Schedule::takes) it.
    #[inline(always)]
    pub fn book_whole(&mut self, path: PathId, request: RequestId, len: u32) {
        self.paths[path].book(&mut self.rails, request, 0, len);
    }

    /// Returns the rail that would deliver a chunk first. Each rail must have one path.
    #[inline(always)]
    pub fn soonest(&self, rails: usize, len: u32) -> PathId {
        let wait = |&rail: &usize| self.rails.wait(rail, len);
        (0..rails).min_by_key(wait).unwrap_or(0)
    }

    /// Whether a message is long enough to be cut into `count` parts.
    #[inline(always)]
    pub fn cuts(&self, len: u32, count: u32) -> bool {
        len > self.striping.min_chunk && len >= count * CHUNK_ALIGNMENT
    }

    /// Stripes a message that passes [`Schedule::cuts`] over `rails` rails with one path each, so
    /// that all of them would finish together. Each rail gets `parts` non-empty parts, and `booked`
    /// gets each part's path, offset and length.
    #[inline(always)]
    pub fn book_parts(
        &mut self,
        request: RequestId,
        len: u32,
        (rails, parts): (usize, u32),
        mut booked: impl FnMut(PathId, u32, u32),
    ) {
        let aligned = |bytes: u32| bytes / CHUNK_ALIGNMENT * CHUNK_ALIGNMENT;
        let (paths, least) = (&mut self.paths[..rails], parts * CHUNK_ALIGNMENT);
        // These sums cover the rails that have no part yet.
        let mut speed: u64 = (0..rails).map(|rail| self.rails.speed(rail)).sum();
        let mut queued: u64 = paths.iter().map(|path| path.bytes).sum();
        let mut offset = 0;
        for_each_rail(
            rails,
            #[inline(always)]
            |rail| {
                let path = &mut paths[rail];
                let (rest, later) = (len - offset, (rails - 1 - rail) as u32);
                let share = if later == 0 {
                    rest
                } else {
                    let own_speed = self.rails.speed(rail);
                    let level = (queued + u64::from(rest)).saturating_mul(own_speed) / speed;
                    speed -= own_speed;
                    queued -= path.bytes;
                    let most = u64::from(rest - later * least);
                    aligned(level.saturating_sub(path.bytes).min(most) as u32).max(least)
                };
                let end = offset + share;
                for left in (1..parts + 1).rev() {
                    let part = match left {
                        1 => end - offset,
                        _ => aligned((end - offset) / left),
                    };
                    path.book(&mut self.rails, request, offset, part);
                    booked(rail, offset, part);
                    offset += part;
                }
            },
        );
    }

    /// Records that a path has delivered `chunks` in total, and reports each chunk that this
    /// confirms.
    pub fn delivered(
        &mut self,
        path: PathId,
        chunks: u64,
        confirmed: impl FnMut(RequestId),
    ) -> Result<()> {
        let queue = self
            .paths
            .get_mut(path)
            .filter(|queue| chunks <= queue.booked);
        let queue = queue
            .ok_or_else(|| Error::violation("an acknowledgement of chunks that were not sent"))?;
        queue.delivered = queue.delivered.max(chunks);
        queue.settle(&mut self.rails, confirmed);
        Ok(())
    }

    /// Like [`Schedule::delivered`], for the chunks that a path has read from their buffers. An
    /// eager message is reported as soon as it is read, since its sender has a copy.
    pub fn read(&mut self, path: PathId, chunks: u64, mut done: impl FnMut(Load)) {
        let queue = &mut self.paths[path];
        for number in std::mem::replace(&mut queue.read, chunks)..chunks {
            let chunk = queue.chunks[number as usize % PATH_CHUNKS];
            if chunk.is_eager {
                done(Load::Eager(chunk.offset));
            }
        }
        queue.settle(&mut self.rails, |request| done(Load::Chunk(request)));
    }

    /// Records chunks as both read and delivered, as an RDMA completion shows them to be.
    #[inline(always)]
    pub fn confirm(&mut self, path: PathId, chunks: u64, mut confirmed: impl FnMut(RequestId)) {
        self.paths[path].confirm(&mut self.rails, chunks, |chunk| confirmed(chunk.request));
    }

    /// Updates the rails' speeds, after every path has reported its completions.
    #[inline(always)]
    pub fn end_round(&mut self) {
        if self.rails.count > 1 {
            self.rails.end_round();
        }
    }

    /// Lets the rails' speeds forget a little, so that they follow a change even on slow rails.
    pub fn age_rates(&mut self) {
        let drained = &mut self.rails.drained[..self.rails.count];
        if drained.iter().sum::<u64>() > MIN_RATE_WINDOW * drained.len() as u64 {
            drained.iter_mut().for_each(|bytes| *bytes -= *bytes / 8);
        }
    }

    /// Whether one rail seems less than half as fast as another.
    pub fn has_unequal_rails(&self) -> bool {
        let speeds = || (0..self.rails.count).map(|rail| self.rails.speed(rail));
        speeds().min().map(|it| 2 * it) < speeds().max()
    }

    /// How many chunks the path has been given, and how many of them are confirmed.
    pub fn chunks(&self, path: PathId) -> (u64, u64) {
        let queue = &self.paths[path];
        (queue.booked, queue.confirmed)
    }

    /// The length of one of the path's last [`PATH_CHUNKS`] chunks, which count from 0.
    pub fn chunk_len(&self, path: PathId, chunk: u64) -> u32 {
        self.paths[path].chunks[chunk as usize % PATH_CHUNKS].len
    }

    /// Whether a chunk of a granted send is in flight.
    pub fn has_unconfirmed_chunks(&self) -> bool {
        (self.paths.iter().flat_map(PathQueue::unconfirmed)).any(|chunk| !chunk.is_eager)
    }

    /// Whether an eager message is in flight on a bulk path.
    pub fn has_unconfirmed_eager(&self) -> bool {
        (self.paths.iter().flat_map(PathQueue::unconfirmed)).any(|chunk| chunk.is_eager)
    }

    pub fn collect_traffic(&mut self, carried: &mut TrafficCounts) {
        for (id, path) in self.paths.iter_mut().enumerate() {
            let bytes = std::mem::take(&mut path.carried);
            if self.striping.maps && id == MAPPED_PATH {
                carried.mapped += bytes;
            } else {
                carried.bytes[path.rail] += bytes;
            }
        }
    }

    /// Counts what the paths have carried, and what they leave unconfirmed. Returns the request and
    /// the offset of each such chunk of a granted send.
    pub fn abandon(
        &mut self,
        carried: &mut TrafficCounts,
    ) -> impl Iterator<Item = (RequestId, u32)> + use<'_> {
        self.collect_traffic(carried);
        for path in &self.paths {
            carried.abandoned[path.rail] += path.booked - path.confirmed;
        }
        let chunks = self.paths.iter().flat_map(PathQueue::unconfirmed);
        (chunks.filter(|chunk| !chunk.is_eager)).map(|chunk| (chunk.request, chunk.offset))
    }

    /// Equally loaded paths take turns. A chunk waits for the rail that is best for it, since a
    /// slow rail would hold it for longer than a fast one stays full.
    fn best_path(&self, usable: Range<PathId>, chunk: u32, window: u64) -> PathId {
        let next_path = self.next_path.clamp(usable.start, usable.end);
        let load = |&path: &PathId| {
            let queue = &self.paths[path];
            let wait = self.rails.wait(queue.rail, chunk);
            (wait, !queue.has_room(window), queue.bytes)
        };
        let round_robin = (next_path..usable.end).chain(usable.start..next_path);
        round_robin.min_by_key(load).unwrap_or(usable.start)
    }
}

/// Unrolls the usual case of two rails, for which the compiler would keep a loop and spill its
/// variables.
#[inline(always)]
fn for_each_rail(rails: usize, mut step: impl FnMut(usize)) {
    if rails == 2 {
        step(0);
        step(1);
    } else {
        (0..rails).for_each(step);
    }
}

impl PathQueue {
    fn unconfirmed(&self) -> impl Iterator<Item = SentChunk> {
        (self.confirmed..self.booked).map(|number| self.chunks[number as usize % PATH_CHUNKS])
    }

    /// Whether a stream would send that many more bytes as soon as an idle one.
    fn keeps_up(&self, len: u32) -> bool {
        let has_room = self.takes(1) && self.bytes + u64::from(len) <= STREAM_BYTES;
        has_room && self.booked - self.read < 2
    }

    fn has_room(&self, window: u64) -> bool {
        self.takes(1) && self.bytes < window
    }

    #[inline(always)]
    fn takes(&self, chunks: u32) -> bool {
        self.booked - self.confirmed <= PATH_CHUNKS as u64 - u64::from(chunks)
    }

    #[inline(always)]
    fn book(&mut self, rails: &mut RailRates, request: RequestId, offset: u32, len: u32) {
        self.chunks[self.booked as usize % PATH_CHUNKS] = SentChunk {
            request,
            is_eager: false,
            offset,
            len,
        };
        self.booked += 1;
        self.bytes += u64::from(len);
        rails.unconfirmed[self.rail % RAILS] += u64::from(len);
    }

    #[inline(always)]
    fn settle(&mut self, rails: &mut RailRates, mut confirmed: impl FnMut(RequestId)) {
        self.confirm(rails, self.delivered.min(self.read), |chunk| {
            if !chunk.is_eager {
                confirmed(chunk.request);
            }
        });
    }

    #[inline(always)]
    fn confirm(
        &mut self,
        rails: &mut RailRates,
        chunks: u64,
        mut confirmed: impl FnMut(SentChunk),
    ) {
        for number in self.confirmed..chunks.min(self.booked) {
            let chunk = self.chunks[number as usize % PATH_CHUNKS];
            self.confirmed = number + 1;
            self.bytes -= u64::from(chunk.len);
            self.carried += u64::from(chunk.len);
            rails.drain(self.rail % RAILS, chunk.len.into());
            confirmed(chunk);
        }
    }
}

impl RailRates {
    /// A value proportional to the time until the rail would have delivered `chunk` more bytes.
    fn wait(&self, rail: usize, chunk: u32) -> u64 {
        match self.count {
            1 => 0,
            _ => ((self.unconfirmed[rail] + u64::from(chunk)) << 16) / self.speed(rail),
        }
    }

    /// The rail's speed relative to the others.
    fn speed(&self, rail: usize) -> u64 {
        self.drained[rail] + RATE_FLOOR
    }

    fn drain(&mut self, rail: usize, bytes: u64) {
        self.round[rail] += bytes;
        self.unconfirmed[rail] -= bytes;
    }

    #[inline(never)]
    fn end_round(&mut self) {
        // With the usual count as a constant, the compiler unrolls the loops.
        match self.count {
            2 => self.end_round_of(2),
            count => self.end_round_of(count),
        }
    }

    #[inline(always)]
    fn end_round_of(&mut self, count: usize) {
        let (round, drained) = (&mut self.round[..count], &mut self.drained[..count]);
        let unconfirmed = &self.unconfirmed[..count];
        let is_saturated = unconfirmed.iter().any(|&bytes| bytes > 0)
            && (0..count).all(|rail| unconfirmed[rail] + round[rail] > 0);
        // A round with an idle rail says nothing about speeds. Such a round evens out the estimates
        // a little, so that no rail starves.
        let even_share = round.iter().sum::<u64>() / (16 * count as u64);
        for (drained, round) in drained.iter_mut().zip(round) {
            *drained += if is_saturated { *round } else { even_share };
            *round = 0;
        }
        if drained.iter().any(|&bytes| bytes > RATE_WINDOW) {
            drained.iter_mut().for_each(|bytes| *bytes /= 2);
        }
    }
}
