//! A session's receiving link, which carries batches of records and the payloads that they name.

use std::collections::VecDeque;
use std::sync::Arc;

use super::domain::DomainContext;
use super::mr_table::{Link, MrTable};
use super::window::{LocalSlice, Window};
use crate::error::{Error, Result};
use crate::link::RecvLink;
use crate::protocol::rma::{
    self, BATCH_BYTES, BATCH_TAG, PAYLOAD_TAG, Record, Rights, SEGMENT_BYTES,
};
use crate::protocol::{Buffer, MAX_GROUP, MAX_RECEIVES, RequestId};

/// One of the link's requests is kept for the batch, which must never wait for a payload.
const MAX_GROUPS: usize = MAX_RECEIVES - 1;
/// Small segments share a request only up to this size, because all of them complete together.
const GROUP_BYTES: u64 = 256 << 10;

pub struct Rx {
    // The table is dropped first, so that the link is closed before any window is freed.
    pub mrs: MrTable,
    pub link: Arc<RecvLink>,
    pub records: VecDeque<Record>,
    /// The buffer that each batch is received into.
    slot: LocalSlice,
    scratch: Vec<u8>,
    batch: Option<RequestId>,
    batches_received: u64,
    /// The previous batch said that another follows.
    is_batch_promised: bool,
    /// The parts of expected payloads that have not been posted yet.
    payloads: VecDeque<Payload>,
    groups: VecDeque<Group>,
    /// The buffer that the payloads of refused commands are received into.
    sink: Option<Arc<Window>>,
    segments_expected: u64,
    segments_arrived: u64,
}

enum Payload {
    Into(LocalSlice),
    Unwanted(u64),
}

/// The segments that share one receive request.
struct Group {
    stage: Stage,
    lens: [u32; MAX_GROUP],
    count: usize,
    last: Buffer,
}

enum Stage {
    Receiving(RequestId),
    Flushing(usize),
}

impl Rx {
    pub fn new(link: RecvLink, context: &Arc<DomainContext>) -> Result<Self> {
        let link = Arc::new(link);
        let slot = Arc::new(Window::allocate(BATCH_BYTES, Rights::default())?);
        Ok(Self {
            mrs: MrTable::new(Link::Recv(link.clone()), context.clone()),
            link,
            records: VecDeque::new(),
            slot: slot.whole(),
            scratch: Vec::new(),
            batch: None,
            batches_received: 0,
            is_batch_promised: true,
            payloads: VecDeque::new(),
            groups: VecDeque::new(),
            sink: None,
            segments_expected: 0,
            segments_arrived: 0,
        })
    }

    /// Appends the records of the next batch, and returns whether a batch arrived. If `is_expected`
    /// is set, a receive is posted even though the sender has announced no batch.
    pub fn recv_batch(&mut self, is_expected: bool) -> Result<bool> {
        // A batch receive that stays unfilled would hold up the payloads that are posted after it.
        let is_clear = self.records.is_empty() && self.payloads.is_empty();
        if self.batch.is_none()
            && (self.is_batch_due() || is_expected && is_clear)
            && let Some(buffer) = self.mrs.locate(&self.slot)?
        {
            // SAFETY: the slot outlives the link, and is not read until the request is done.
            self.batch = unsafe { self.link.receive(&[(BATCH_TAG, buffer)]) }?;
        }
        let Some(request) = self.batch else {
            return Ok(false);
        };
        let scratch = &mut self.scratch;
        let take_len = |lens: &[u32]| scratch.resize(lens[0] as usize, 0);
        if !self.link.test(request, take_len)? {
            return Ok(false);
        }
        self.slot.load(scratch)?;
        self.is_batch_promised = !rma::unpack(scratch, &mut self.records)?;
        self.batches_received += 1;
        self.batch = None;
        Ok(true)
    }

    /// Names the destination of the next payload. The caller has registered its window with the
    /// link, and holds that window until the payload has arrived.
    pub fn expect(&mut self, destination: LocalSlice) {
        if destination.size() > 0 {
            self.segments_expected += destination.size().div_ceil(SEGMENT_BYTES);
            self.payloads.push_back(Payload::Into(destination));
        }
    }

    /// Has the next payload received and thrown away.
    pub fn discard(&mut self, len: u64) {
        if len > 0 {
            self.segments_expected += len.div_ceil(SEGMENT_BYTES);
            self.payloads.push_back(Payload::Unwanted(len));
        }
    }

    pub fn segments_expected(&self) -> u64 {
        self.segments_expected
    }

    /// Counts the segments that are in place and visible to the GPU.
    pub fn segments_arrived(&self) -> u64 {
        self.segments_arrived
    }

    /// Returns whether any payload was posted.
    pub fn post(&mut self) -> Result<bool> {
        let before = self.groups.len();
        while self.groups.len() < MAX_GROUPS && self.post_group()? {}
        Ok(self.groups.len() > before)
    }

    /// Returns whether any payload arrived.
    pub fn reap(&mut self) -> Result<bool> {
        let has_arrived = self.reap_group()?;
        // Testing a request that has not arrived would move bytes, and the sender would run out of
        // grants meanwhile.
        while has_arrived && self.has_next_arrived() && self.reap_group()? {}
        Ok(has_arrived)
    }

    pub fn is_idle(&self) -> bool {
        self.batch.is_none() && !self.is_batch_due() && self.records.is_empty()
    }

    /// Whether a receive is posted, which the link will either complete or fail.
    pub fn is_receiving(&self) -> bool {
        self.batch.is_some() || !self.groups.is_empty()
    }

    fn is_batch_due(&self) -> bool {
        self.is_batch_promised || self.link.announced() >= self.batches_received
    }

    /// Posts one request for the next segment of each of the first payloads. A segment that is not
    /// its payload's last is too large to share a request.
    fn post_group(&mut self) -> Result<bool> {
        let (mut buffers, mut count) = ([(PAYLOAD_TAG, Buffer::default()); MAX_GROUP], 0);
        let (mut bytes, mut flush_group) = (0, None);
        while count < MAX_GROUP.min(self.payloads.len()) {
            let segment = self.first_segment(count)?;
            let own_group = segment.window.flush_group();
            bytes += segment.size();
            if flush_group.is_some_and(|group| group != own_group || bytes > GROUP_BYTES) {
                break;
            }
            let Some(buffer) = self.mrs.locate(&segment)? else {
                break;
            };
            buffers[count].1 = buffer;
            flush_group = Some(own_group);
            count += 1;
        }
        if count == 0 {
            return Ok(false);
        }
        // SAFETY: the target holds each window until its payload has arrived, and the sink outlives
        // the link.
        let Some(request) = unsafe { self.link.receive(&buffers[..count]) }? else {
            return Ok(false);
        };
        let lens = buffers.map(|(_, buffer)| buffer.len);
        for &len in &lens[..count] {
            if self.payloads[0].advance(len.into()) == 0 {
                self.payloads.pop_front();
            }
        }
        self.groups.push_back(Group {
            stage: Stage::Receiving(request),
            lens,
            count,
            last: buffers[count - 1].1,
        });
        Ok(true)
    }

    fn first_segment(&mut self, payload: usize) -> Result<LocalSlice> {
        match &self.payloads[payload] {
            Payload::Into(slice) => Ok(slice.first_segment()),
            Payload::Unwanted(len) => {
                let new =
                    || Window::allocate(SEGMENT_BYTES as usize, Rights::default()).map(Arc::new);
                let sink = self.sink.take().map_or_else(new, Ok)?;
                Ok(self.sink.insert(sink).whole().prefix(*len))
            }
        }
    }

    fn has_next_arrived(&self) -> bool {
        let next = self.groups.front().map(|group| &group.stage);
        matches!(next, Some(&Stage::Receiving(request)) if self.link.has_arrived(request))
    }

    fn reap_group(&mut self) -> Result<bool> {
        let (link, Some(group)) = (&self.link, self.groups.front_mut()) else {
            return Ok(false);
        };
        if let Stage::Receiving(request) = group.stage {
            let mut is_whole = false;
            let compare = |lens: &[u32]| is_whole = *lens == group.lens[..group.count];
            if !link.test(request, compare)? {
                return Ok(false);
            }
            if !is_whole {
                return Err(Error::violation("a payload that is cut short"));
            }
            if let Some(flush) = link.flush(group.last)? {
                group.stage = Stage::Flushing(flush);
            }
        }
        if let Stage::Flushing(flush) = group.stage
            && !link.test_flush(flush)?
        {
            return Ok(false);
        }
        self.segments_arrived += group.count as u64;
        self.groups.pop_front();
        Ok(true)
    }
}

impl Payload {
    /// Returns how many bytes are left.
    fn advance(&mut self, bytes: u64) -> u64 {
        match self {
            Self::Into(slice) => {
                slice.advance(bytes);
                slice.size()
            }
            Self::Unwanted(len) => {
                *len -= bytes;
                *len
            }
        }
    }
}
