//! A session's receiving link: batches, and the payloads that they call for.

use std::collections::VecDeque;
use std::sync::Arc;

use super::mr_table::MrTable;
use super::window::{LocalSlice, Window};
use crate::error::{Error, Result};
use crate::link::RecvLink;
use crate::protocol::rma::{
    self, BATCH_BYTES, BATCH_TAG, PAYLOAD_TAG, Record, Rights, SEGMENT_BYTES,
};
use crate::protocol::{Buffer, MAX_GROUP, MAX_RECEIVES, RequestId};

/// Leaves the link a request for the batch, which must never wait for a payload.
const MAX_GROUPS: usize = MAX_RECEIVES - 1;
/// Small segments share a request, up to this size: the first is done only when the last is.
const GROUP_BYTES: u64 = 256 << 10;

pub struct Rx {
    // First, so that it is closed before any memory is let go of.
    pub mrs: MrTable<RecvLink>,
    pub records: VecDeque<Record>,
    slot: LocalSlice,
    scratch: Vec<u8>,
    batch: Option<RequestId>,
    envelopes_opened: u64,
    /// The last batch said that another follows.
    is_promised: bool,
    /// What is left of each payload that has not been posted whole.
    payloads: VecDeque<Payload>,
    groups: VecDeque<Group>,
    /// Where the payloads of denied commands go.
    sink: Option<Arc<Window>>,
    segments_expected: u64,
    segments_landed: u64,
}

enum Payload {
    Into(LocalSlice),
    Unwanted(u64),
}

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
    pub fn new(link: RecvLink) -> Result<Self> {
        let slot = Arc::new(Window::allocate(BATCH_BYTES, Rights::default())?);
        Ok(Self {
            mrs: MrTable::new(link),
            records: VecDeque::new(),
            slot: slot.whole(),
            scratch: Vec::new(),
            batch: None,
            envelopes_opened: 0,
            is_promised: true,
            payloads: VecDeque::new(),
            groups: VecDeque::new(),
            sink: None,
            segments_expected: 0,
            segments_landed: 0,
        })
    }

    /// Adds to the records, and returns whether an batch came. With `is_expected` the next is
    /// posted without being announced.
    pub fn recv_batch(&mut self, is_expected: bool) -> Result<bool> {
        // An batch that stays unfilled would hold up the payloads that are posted after it.
        let is_clear = self.records.is_empty() && self.payloads.is_empty();
        if self.batch.is_none() && (self.is_envelope_due() || is_expected && is_clear) {
            let buffer = self.mrs.locate(&self.slot)?;
            // SAFETY: the slot outlives the link, and is not read until the request is done.
            self.batch = unsafe { self.mrs.link.receive(&[(BATCH_TAG, buffer)]) }?;
        }
        let Some(request) = self.batch else {
            return Ok(false);
        };
        let scratch = &mut self.scratch;
        let take_len = |lens: &[u32]| scratch.resize(lens[0] as usize, 0);
        if !self.mrs.link.test(request, take_len)? {
            return Ok(false);
        }
        self.slot.load(scratch)?;
        self.is_promised = !rma::unpack(scratch, &mut self.records)?;
        self.envelopes_opened += 1;
        self.batch = None;
        Ok(true)
    }

    /// Names the place of the next payload. Queues nothing if that cannot be registered.
    pub fn expect(&mut self, place: LocalSlice) -> Result<()> {
        if place.size() > 0 {
            self.mrs.register(&place.window)?;
            self.segments_expected += place.size().div_ceil(SEGMENT_BYTES);
            self.payloads.push_back(Payload::Into(place));
        }
        Ok(())
    }

    pub fn discard(&mut self, len: u64) {
        if len > 0 {
            self.segments_expected += len.div_ceil(SEGMENT_BYTES);
            self.payloads.push_back(Payload::Unwanted(len));
        }
    }

    /// The mark that [`Rx::has_landed`] reaches with the payloads that are expected now.
    pub fn mark(&self) -> u64 {
        self.segments_expected
    }

    /// Whether those payloads are in place, and visible to a GPU. Their windows must be held until then.
    pub fn has_landed(&self, mark: u64) -> bool {
        self.segments_landed >= mark
    }

    /// Returns whether any payload was posted.
    pub fn post(&mut self) -> Result<bool> {
        let before = self.groups.len();
        while self.groups.len() < MAX_GROUPS && self.post_group()? {}
        Ok(self.groups.len() > before)
    }

    /// Returns whether any payload landed.
    pub fn reap(&mut self) -> Result<bool> {
        let has_landed = self.reap_group()?;
        // A test of any other would move bytes, and the sender would run out of grants meanwhile.
        while has_landed && self.has_next_arrived() && self.reap_group()? {}
        Ok(has_landed)
    }

    pub fn is_idle(&self) -> bool {
        self.batch.is_none() && !self.is_envelope_due() && self.records.is_empty()
    }

    /// Whether a receive is posted, which the link will either complete or fail.
    pub fn is_receiving(&self) -> bool {
        self.batch.is_some() || !self.groups.is_empty()
    }

    pub fn abort(self, cause: Error) {
        self.mrs.abort(cause);
    }

    fn is_envelope_due(&self) -> bool {
        self.is_promised || self.mrs.link.announced() >= self.envelopes_opened
    }

    /// The first segments of the first payloads, as long as each is its payload's last.
    fn post_group(&mut self) -> Result<bool> {
        let (mut buffers, mut count) = ([(PAYLOAD_TAG, Buffer::default()); MAX_GROUP], 0);
        let (mut bytes, mut domain) = (0, None);
        while count < MAX_GROUP.min(self.payloads.len()) {
            let segment = self.first_segment(count)?;
            let own_domain = segment.window.flush_group();
            bytes += segment.size();
            if domain.is_some_and(|domain| domain != own_domain || bytes > GROUP_BYTES) {
                break;
            }
            (buffers[count].1, domain) = (self.mrs.locate(&segment)?, Some(own_domain));
            count += 1;
        }
        if count == 0 {
            return Ok(false);
        }
        // SAFETY: the windows are held until their payloads have landed, and the sink outlives the link.
        let Some(request) = unsafe { self.mrs.link.receive(&buffers[..count]) }? else {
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
        matches!(next, Some(&Stage::Receiving(request)) if self.mrs.link.has_arrived(request))
    }

    fn reap_group(&mut self) -> Result<bool> {
        let (link, Some(group)) = (&self.mrs.link, self.groups.front_mut()) else {
            return Ok(false);
        };
        if let Stage::Receiving(request) = group.stage {
            let mut is_whole = false;
            if !link.test(request, |lens| {
                is_whole = *lens == group.lens[..group.count]
            })? {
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
        self.segments_landed += group.count as u64;
        self.groups.pop_front();
        Ok(true)
    }
}

impl Payload {
    /// Returns what is left.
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
