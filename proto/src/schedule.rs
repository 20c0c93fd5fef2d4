//! Cuts messages into chunks, and gives each to the path that will deliver it soonest.

use std::ops::Range;

use super::{CHUNK_ALIGNMENT, PATH_CHUNKS, PathId, RAILS, RequestId, TrafficCounts};
use crate::error::{Error, Result};

/// The rails' shares reflect about this many recent bytes.
const SHARE_MEMORY: u64 = 16 << 20;
/// What each rail is taken to have drained besides, so that a slow one is still measured.
const SHARE_FLOOR: u64 = 256 << 10;
/// Copies between GPUs are batched, and so fast that only the count of chunks is limited.
const MAPPED_CHUNK: u32 = 4 << 20;
const MAPPED_PATH: PathId = 1;

/// How a link uses its paths.
#[derive(Clone, Copy, Debug, Default)]
pub struct Striping {
    /// Path 0 is the express path: it alone carries eager messages and those up to this size, or up
    /// to half of it while it holds a chunk. It carries larger ones only while there is no other.
    /// With `None`, all paths are alike.
    pub express_limit: Option<u32>,
    pub min_chunk: u32,
    pub max_chunk: u32,
    /// A message is cut into this many chunks for each path, within those limits.
    pub chunks_per_path: u32,
    /// Unconfirmed bytes at which a path is given no more.
    pub window: u64,
    /// The path after the express path carries the messages that are mapped, and no others.
    pub maps: bool,
}

/// What is left of a message.
#[derive(Clone, Copy)]
pub struct Rest {
    pub request: RequestId,
    pub offset: u32,
    pub len: u32,
    /// One of its buffers is on a GPU. The express path, which may not block, cannot copy that.
    pub on_gpu: bool,
    /// Both are, and the receiver has mapped the sender's.
    pub is_mapped: bool,
    pub is_batched: bool,
}

#[derive(Default)]
pub struct Schedule {
    striping: Striping,
    paths: Vec<Ledger>,
    rails: Rails,
    turn: PathId,
}

/// A path delivers in order, so one count tells which of its chunks have arrived.
struct Ledger {
    rail: usize,
    /// Those from `confirmed` up to `booked`, each at its number.
    chunks: [Booking; PATH_CHUNKS],
    /// Of those.
    bytes: u64,
    booked: u64,
    confirmed: u64,
    /// A chunk is confirmed once it is both. The peer's word alone must not free memory that the
    /// path has yet to read.
    delivered: u64,
    read: u64,
    /// The confirmed bytes that nobody has asked for yet.
    carried: u64,
}

#[derive(Clone, Copy, Default)]
struct Booking {
    request: RequestId,
    offset: u32,
    len: u32,
}

/// What rails drain while all of them are busy is in proportion to their speeds, with no clock.
#[derive(Default)]
struct Rails {
    count: usize,
    unconfirmed: [u64; RAILS],
    drained: [u64; RAILS],
    /// What each has drained since all were last looked at.
    round: [u64; RAILS],
}

impl Striping {
    /// Rails of unequal speed can share a message only if it is cut finely.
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
        self.rails.count = self.rails.count.max(rail + 1);
        self.paths.reserve_exact(1);
        self.paths.push(Ledger {
            rail,
            chunks: [Booking::default(); PATH_CHUNKS],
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

    /// Whether that message would go on a path other than the express path, if there were one.
    pub fn is_bulk(&self, len: u32, is_heavy: bool) -> bool {
        let limit = self.striping.express_limit;
        // One message is best served at once, but a run of them would tie up the caller.
        let is_in_a_run = || self.paths.first().is_some_and(|express| express.bytes > 0);
        limit.is_some_and(|limit| is_heavy || len > limit || len > limit / 2 && is_in_a_run())
    }

    pub fn maps(&self) -> bool {
        self.striping.maps
    }

    /// Books the next chunk of a message, if a path has room. Returns the path and the length.
    #[inline(always)]
    pub fn book(&mut self, rest: Rest) -> Option<(PathId, u32)> {
        let (mut striping, paths) = (self.striping, self.paths.len());
        let first_bulk = 1 + usize::from(striping.maps);
        let usable = match striping.express_limit {
            None => 0..paths,
            Some(_) if rest.is_mapped => {
                (striping.min_chunk, striping.max_chunk) = (MAPPED_CHUNK, MAPPED_CHUNK);
                striping.window = u64::MAX;
                MAPPED_PATH..paths.min(first_bulk)
            }
            Some(_)
                if self.is_bulk(rest.len, rest.on_gpu || rest.is_batched)
                    && (paths > first_bulk || rest.on_gpu) =>
            {
                first_bulk..paths
            }
            Some(_) => 0..paths.min(1),
        };
        if usable.is_empty() {
            return None;
        }
        let pieces = usable.len() as u32 * striping.chunks_per_path;
        let chunk = (rest.len.div_ceil(pieces))
            .max(striping.min_chunk)
            .min(striping.max_chunk)
            .max(1)
            .next_multiple_of(CHUNK_ALIGNMENT)
            .min(rest.len - rest.offset);

        let path = match usable.len() {
            1 => usable.start,
            _ => self.best_path(usable, chunk, striping.window),
        };
        if !self.paths[path].has_room(striping.window) {
            return None;
        }
        self.turn = path + 1;
        self.paths[path].book(&mut self.rails, rest.request, rest.offset, chunk);
        Some((path, chunk))
    }

    /// Whether there are so many paths, each with room for so many more chunks. The window does not
    /// count: it is there so that chunks can wait for the best path.
    #[inline(always)]
    pub fn takes(&self, paths: usize, chunks: u32) -> bool {
        self.paths.len() == paths && self.paths.iter().all(|path| path.takes(chunks))
    }

    /// Books a message as one chunk, on a path that [takes](Schedule::takes) it.
    #[inline(always)]
    pub fn book_whole(&mut self, path: PathId, request: RequestId, len: u32) {
        self.paths[path].book(&mut self.rails, request, 0, len);
    }

    /// Of so many rails, each with one path, the one that would deliver a chunk first.
    #[inline(always)]
    pub fn soonest(&self, rails: usize, len: u32) -> PathId {
        let wait = |&rail: &usize| self.rails.wait(rail, len);
        (0..rails).min_by_key(wait).unwrap_or(0)
    }

    /// Whether a message is long enough to be cut into so many parts.
    #[inline(always)]
    pub fn cuts(&self, len: u32, count: u32) -> bool {
        len > self.striping.min_chunk && len >= count * CHUNK_ALIGNMENT
    }

    /// Shares a message that it [cuts](Schedule::cuts) among so many rails, each with one path, so
    /// that all would finish together. Each rail's share is so many `parts`, none of them empty.
    /// Reports each part's path, offset and length.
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
        // Of the rails that have no share yet.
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
                    (speed, queued) = (speed - own_speed, queued - path.bytes);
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

    /// Notes that a path has delivered `chunks` in all, and reports each that this confirms.
    pub fn delivered(
        &mut self,
        path: PathId,
        chunks: u64,
        confirmed: impl FnMut(RequestId),
    ) -> Result<()> {
        let ledger = self
            .paths
            .get_mut(path)
            .filter(|ledger| chunks <= ledger.booked);
        let ledger = ledger
            .ok_or_else(|| Error::violation("an acknowledgement of chunks that were not sent"))?;
        ledger.delivered = ledger.delivered.max(chunks);
        ledger.settle(&mut self.rails, confirmed);
        Ok(())
    }

    /// Likewise, for the chunks that a path has read from their buffers.
    pub fn read(&mut self, path: PathId, chunks: u64, confirmed: impl FnMut(RequestId)) {
        self.paths[path].read = chunks;
        self.paths[path].settle(&mut self.rails, confirmed);
    }

    /// Both at once, for a path whose own adapter tells of deliveries.
    #[inline(always)]
    pub fn confirm(&mut self, path: PathId, chunks: u64, confirmed: impl FnMut(RequestId)) {
        self.paths[path].confirm(&mut self.rails, chunks, confirmed);
    }

    /// Every path has reported what it has to.
    #[inline(always)]
    pub fn end_round(&mut self) {
        if self.rails.count > 1 {
            self.rails.end_round();
        }
    }

    /// The same where there are two rails.
    #[inline(always)]
    pub fn end_round_of_two(&mut self) {
        self.rails.end_round_of(2);
    }

    /// How many chunks that path has been given, and how many of them are confirmed.
    pub fn chunks(&self, path: PathId) -> (u64, u64) {
        let ledger = &self.paths[path];
        (ledger.booked, ledger.confirmed)
    }

    pub fn has_unconfirmed(&self) -> bool {
        self.paths.iter().any(|path| path.confirmed < path.booked)
    }

    pub fn hand_in(&mut self, carried: &mut TrafficCounts) {
        for (id, path) in self.paths.iter_mut().enumerate() {
            *match self.striping.maps && id == MAPPED_PATH {
                true => &mut carried.mapped,
                false => &mut carried.bytes[path.rail],
            } += std::mem::take(&mut path.carried);
        }
    }

    /// The request and the offset of each chunk that is not confirmed.
    pub fn into_unconfirmed(
        mut self,
        carried: &mut TrafficCounts,
    ) -> impl Iterator<Item = (RequestId, u32)> + use<> {
        self.hand_in(carried);
        for path in &self.paths {
            carried.abandoned[path.rail] += path.booked - path.confirmed;
        }
        self.paths.into_iter().flat_map(|path| {
            let chunk = move |number| path.chunks[number as usize % PATH_CHUNKS];
            let chunks = (path.confirmed..path.booked).map(chunk);
            chunks.map(|chunk| (chunk.request, chunk.offset))
        })
    }

    /// Equally loaded paths take turns. A chunk waits for the rail that is best for it, since a
    /// slow rail would hold it for longer than a fast one stays full.
    fn best_path(&self, usable: Range<PathId>, chunk: u32, window: u64) -> PathId {
        let turn = self.turn.clamp(usable.start, usable.end);
        let load = |&path: &PathId| {
            let ledger = &self.paths[path];
            let wait = self.rails.wait(ledger.rail, chunk);
            (wait, !ledger.has_room(window), ledger.bytes)
        };
        let in_turn = (turn..usable.end).chain(usable.start..turn);
        in_turn.min_by_key(load).unwrap_or(usable.start)
    }
}

/// The compiler would keep a loop over the usual two, and its variables in memory.
#[inline(always)]
fn for_each_rail(rails: usize, mut step: impl FnMut(usize)) {
    if rails == 2 {
        step(0);
        step(1);
    } else {
        (0..rails).for_each(step);
    }
}

impl Ledger {
    fn has_room(&self, window: u64) -> bool {
        self.takes(1) && self.bytes < window
    }

    #[inline(always)]
    fn takes(&self, chunks: u32) -> bool {
        self.booked - self.confirmed <= PATH_CHUNKS as u64 - u64::from(chunks)
    }

    #[inline(always)]
    fn book(&mut self, rails: &mut Rails, request: RequestId, offset: u32, len: u32) {
        self.chunks[self.booked as usize % PATH_CHUNKS] = Booking {
            request,
            offset,
            len,
        };
        self.booked += 1;
        self.bytes += u64::from(len);
        rails.unconfirmed[self.rail % RAILS] += u64::from(len);
    }

    #[inline(always)]
    fn settle(&mut self, rails: &mut Rails, confirmed: impl FnMut(RequestId)) {
        self.confirm(rails, self.delivered.min(self.read), confirmed);
    }

    #[inline(always)]
    fn confirm(&mut self, rails: &mut Rails, chunks: u64, mut confirmed: impl FnMut(RequestId)) {
        for number in self.confirmed..chunks.min(self.booked) {
            let chunk = self.chunks[number as usize % PATH_CHUNKS];
            self.confirmed = number + 1;
            self.bytes -= u64::from(chunk.len);
            self.carried += u64::from(chunk.len);
            rails.drain(self.rail % RAILS, chunk.len.into());
            confirmed(chunk.request);
        }
    }
}

impl Rails {
    /// In proportion to the time until the rail would have delivered `chunk` more bytes.
    fn wait(&self, rail: usize, chunk: u32) -> u64 {
        match self.count {
            1 => 0,
            _ => ((self.unconfirmed[rail] + u64::from(chunk)) << 16) / self.speed(rail),
        }
    }

    /// In no unit.
    fn speed(&self, rail: usize) -> u64 {
        self.drained[rail] + SHARE_FLOOR
    }

    fn drain(&mut self, rail: usize, bytes: u64) {
        self.round[rail] += bytes;
        self.unconfirmed[rail] -= bytes;
    }

    #[inline(never)]
    fn end_round(&mut self) {
        self.end_round_of(self.count);
    }

    #[inline(always)]
    fn end_round_of(&mut self, count: usize) {
        let (round, drained) = (&mut self.round[..count], &mut self.drained[..count]);
        let unconfirmed = &self.unconfirmed[..count];
        let is_telling = unconfirmed.iter().any(|&bytes| bytes > 0)
            && (0..count).all(|rail| unconfirmed[rail] + round[rail] > 0);
        // A round that tells nothing evens the shares a little, so that no rail is forgotten.
        let even_share = round.iter().sum::<u64>() / (16 * count as u64);
        for (drained, round) in drained.iter_mut().zip(round) {
            *drained += if is_telling { *round } else { even_share };
            *round = 0;
        }
        if drained.iter().any(|&bytes| bytes > SHARE_MEMORY) {
            drained.iter_mut().for_each(|bytes| *bytes /= 2);
        }
    }
}
