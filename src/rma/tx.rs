//! A session's sending link, which carries batches of records and the payloads that they name.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::domain::DomainContext;
use super::mr_table::{Link, MrTable};
use super::window::{LocalSlice, Window};
use crate::error::Result;
use crate::link::SendLink;
use crate::protocol::rma::{self, BATCH_BYTES, BATCH_TAG, PAYLOAD_TAG, Record, Rights, Sequence};
use crate::protocol::{RequestId, SLOTS};

/// The number of batches that may be in flight.
const SEND_SLOTS: usize = 4;
/// One of the link's requests is kept for each batch, which must never wait for a payload.
const MAX_SEGMENTS: usize = SLOTS - SEND_SLOTS;
/// The receive that is posted for an expected batch keeps the receiver from retiring later
/// requests. So a batch, empty if need be, is sent after this many segments.
const SEGMENTS_PER_BATCH: usize = SLOTS / 4;
/// With this many payloads in flight, throughput matters more than latency, so the link may defer
/// each send.
const DEFER_THRESHOLD: usize = 8;
/// How long the receiver is kept polling for more. A wake-up by control message takes about a tenth
/// of this.
const LINGER: Duration = Duration::from_millis(2);

pub struct Tx {
    // The table is dropped first, so that the link is closed before any window is freed.
    pub mrs: MrTable,
    pub link: Arc<SendLink>,
    records: VecDeque<Record>,
    /// Says for each of `records` whether it is a command, because packing consumes the records.
    is_command: VecDeque<bool>,
    /// The parts of payloads that have not been sent yet.
    payloads: VecDeque<LocalSlice>,
    segments: VecDeque<(RequestId, LocalSlice)>,
    /// The buffers of the batches, which are used in rotation.
    send_slots: Arc<Window>,
    scratch: Box<[u8; BATCH_BYTES]>,
    /// The next batch, which the link has yet to take.
    packed: Option<LocalSlice>,
    /// The batches in flight, each with the number of commands up to its end.
    batches: VecDeque<(RequestId, Sequence)>,
    batches_packed: u64,
    commands_packed: Sequence,
    commands_sent: Sequence,
    /// The receiver has not been told that the last batch was the last.
    is_expected: bool,
    segments_since_batch: usize,
    /// When anything was last in flight.
    active_at: Instant,
}

impl Tx {
    pub fn new(link: SendLink, context: &Arc<DomainContext>) -> Result<Self> {
        let link = Arc::new(link);
        let send_slots = Window::allocate(SEND_SLOTS * BATCH_BYTES, Rights::default())?;
        Ok(Self {
            mrs: MrTable::new(Link::Send(link.clone()), context.clone()),
            link,
            records: VecDeque::new(),
            is_command: VecDeque::new(),
            payloads: VecDeque::new(),
            segments: VecDeque::new(),
            send_slots: Arc::new(send_slots),
            scratch: Box::new([0; BATCH_BYTES]),
            packed: None,
            batches: VecDeque::new(),
            batches_packed: 0,
            commands_packed: 0,
            commands_sent: 0,
            is_expected: true,
            segments_since_batch: 0,
            active_at: Instant::now(),
        })
    }

    pub fn push(&mut self, record: Record) {
        self.is_command
            .push_back(matches!(record, Record::Command(_)));
        self.records.push_back(record);
    }

    /// Queues the payload of a record. The caller has registered its window with the link.
    pub fn push_payload(&mut self, payload: LocalSlice) {
        if payload.size() > 0 {
            self.payloads.push_back(payload);
        }
    }

    /// Returns whether there was progress.
    pub fn poll(&mut self, awaits_answer: bool) -> Result<bool> {
        if awaits_answer || self.backlog() > 0 || !self.segments.is_empty() {
            self.active_at = Instant::now();
        }
        let posted = (self.send_batch()).and_then(|posted| Ok(posted | self.send_segments()?));
        let has_reaped = self.reap()?;
        match posted {
            // A link whose peer has left takes nothing new, but has yet to report whether the
            // earlier batches arrived. The link repeats the error after that.
            Err(_) if self.has_batches_in_flight() => Ok(has_reaped),
            posted => Ok(posted? | has_reaped),
        }
    }

    /// Returns how many commands the link has reported as sent.
    pub fn commands_sent(&self) -> Sequence {
        self.commands_sent
    }

    pub fn has_batches_in_flight(&self) -> bool {
        !self.batches.is_empty()
    }

    pub fn backlog(&self) -> usize {
        self.records.len() + self.payloads.len()
    }

    /// Whether no record or payload can be lost any more, and the receiver expects no further
    /// batch.
    pub fn is_idle(&self) -> bool {
        let is_sent = self.segments.is_empty() && self.batches.is_empty();
        self.backlog() == 0 && self.packed.is_none() && is_sent && !self.is_expected
    }

    pub fn holds(&self, window: &Arc<Window>) -> bool {
        let in_flight = self.segments.iter().map(|(_, slice)| slice);
        in_flight.chain(&self.payloads).any(|it| it.lies_in(window))
    }

    fn send_batch(&mut self) -> Result<bool> {
        if self.packed.is_none() && self.batches.len() < SEND_SLOTS {
            self.packed = self.pack()?;
        }
        let Some(batch) = &self.packed else {
            return Ok(false);
        };
        let Some(buffer) = self.mrs.locate(batch)? else {
            return Ok(false);
        };
        // SAFETY: the send slots outlive the link, and this slot is not reused until its request is
        // done.
        let Some(request) = unsafe { self.link.send(BATCH_TAG, buffer) }? else {
            return Ok(false);
        };
        self.batches.push_back((request, self.commands_packed));
        self.packed = None;
        Ok(true)
    }

    fn pack(&mut self) -> Result<Option<LocalSlice>> {
        let is_last = self.records.is_empty() && self.active_at.elapsed() >= LINGER;
        let is_due = is_last || self.segments_since_batch >= SEGMENTS_PER_BATCH;
        if self.records.is_empty() && !(self.is_expected && is_due) {
            return Ok(None);
        }
        if !self.is_expected {
            self.link.announce(self.batches_packed);
        }
        self.is_expected = !is_last;
        self.segments_since_batch = 0;
        let len = rma::pack(&mut self.records, is_last, &mut self.scratch);
        let packed = self.is_command.len() - self.records.len();
        self.commands_packed += self.is_command.drain(..packed).map(u64::from).sum::<u64>();
        let mut slot = self.send_slots.whole();
        slot.advance(self.batches_packed % SEND_SLOTS as u64 * BATCH_BYTES as u64);
        slot.store(&self.scratch[..len])?;
        self.batches_packed += 1;
        Ok(Some(slot.prefix(len as u64)))
    }

    fn send_segments(&mut self) -> Result<bool> {
        let before = self.segments.len();
        while self.segments.len() < MAX_SEGMENTS
            && let is_batched = self.payloads.len() + self.segments.len() >= DEFER_THRESHOLD
            && let Some(payload) = self.payloads.front_mut()
            && let segment = payload.first_segment()
            && let Some(mut buffer) = self.mrs.locate(&segment)?
        {
            buffer.is_batched = is_batched;
            // SAFETY: `segments` holds the window until the request is done or the link is closed.
            let Some(request) = unsafe { self.link.send(PAYLOAD_TAG, buffer) }? else {
                break;
            };
            payload.advance(segment.size());
            if payload.size() == 0 {
                self.payloads.pop_front();
            }
            self.segments.push_back((request, segment));
            self.segments_since_batch += 1;
        }
        Ok(self.segments.len() > before)
    }

    fn reap(&mut self) -> Result<bool> {
        let (link, before) = (&self.link, self.batches.len() + self.segments.len());
        while let Some(&(request, commands)) = self.batches.front()
            && link.test(request)?.is_some()
        {
            self.batches.pop_front();
            self.commands_sent = commands;
        }
        while let Some(&(request, _)) = self.segments.front()
            && link.test(request)?.is_some()
        {
            self.segments.pop_front();
        }
        Ok(self.batches.len() + self.segments.len() < before)
    }
}
