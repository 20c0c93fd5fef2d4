//! A session's sending link: batches, and the payloads that they call for.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::mr_table::MrTable;
use super::window::{LocalSlice, Window};
use crate::error::{Error, Result};
use crate::link::SendLink;
use crate::protocol::rma::{self, BATCH_BYTES, BATCH_TAG, PAYLOAD_TAG, Record, Rights, Sequence};
use crate::protocol::{Buffer, RequestId, SLOTS};

const ENVELOPES: usize = 4;
/// Leaves the link a request for each batch, which must never wait for a payload.
const MAX_SEGMENTS: usize = SLOTS - ENVELOPES;
/// An batch that is expected holds a place in the receiver's window. So one is sent, empty if need
/// be, after so many segments.
const SEGMENTS_PER_ENVELOPE: usize = SLOTS / 4;
/// With so many payloads under way, their rate matters more than the delay of each.
const BATCH: usize = 8;
/// How long the receiver is kept polling for more. Waking it by mail takes about a tenth of that.
const LINGER: Duration = Duration::from_millis(2);

pub struct Tx {
    // First, so that it is closed before any memory is let go of.
    pub mrs: MrTable<SendLink>,
    records: VecDeque<Record>,
    /// For each of `records`, since packing consumes those.
    is_command: VecDeque<bool>,
    /// What is left of each that has not been sent whole.
    payloads: VecDeque<LocalSlice>,
    segments: VecDeque<(RequestId, LocalSlice)>,
    /// Room for the batches, which use it in poll.
    send_slots: Arc<Window>,
    draft: Box<[u8; BATCH_BYTES]>,
    /// The next batch, which the link has yet to take.
    packed: Option<LocalSlice>,
    /// Each with the number of commands in it and in all before it.
    batches: VecDeque<(RequestId, Sequence)>,
    envelopes_packed: u64,
    commands_packed: Sequence,
    commands_sent: Sequence,
    /// The receiver has not been told that the last batch was the last.
    is_expected: bool,
    segments_since_envelope: usize,
    /// When anything was last under way.
    active_at: Instant,
}

impl Tx {
    pub fn new(link: SendLink) -> Result<Self> {
        let send_slots = Window::allocate(ENVELOPES * BATCH_BYTES, Rights::default())?;
        Ok(Self {
            mrs: MrTable::new(link),
            records: VecDeque::new(),
            is_command: VecDeque::new(),
            payloads: VecDeque::new(),
            segments: VecDeque::new(),
            send_slots: Arc::new(send_slots),
            draft: Box::new([0; BATCH_BYTES]),
            packed: None,
            batches: VecDeque::new(),
            envelopes_packed: 0,
            commands_packed: 0,
            commands_sent: 0,
            is_expected: true,
            segments_since_envelope: 0,
            active_at: Instant::now(),
        })
    }

    pub fn push(&mut self, record: Record) {
        self.is_command
            .push_back(matches!(record, Record::Command(_)));
        self.records.push_back(record);
    }

    /// Queues nothing if the payload cannot be registered.
    pub fn push_with_payload(&mut self, record: Record, payload: LocalSlice) -> Result<()> {
        if payload.size() > 0 {
            self.mrs.register(&payload.window)?;
            self.payloads.push_back(payload);
        }
        self.push(record);
        Ok(())
    }

    /// Returns whether anything moved.
    pub fn poll(&mut self, awaits_answer: bool) -> Result<bool> {
        if awaits_answer || self.backlog() > 0 || !self.segments.is_empty() {
            self.active_at = Instant::now();
        }
        let posted = (self.send_envelope()).and_then(|posted| Ok(posted | self.send_segments()?));
        let has_reaped = self.reap()?;
        match posted {
            // A link whose peer has left takes nothing new, but has yet to tell whether the
            // earlier batches arrived. The error comes again after that.
            Err(_) if self.has_envelopes_in_flight() => Ok(has_reaped),
            posted => Ok(posted? | has_reaped),
        }
    }

    /// How many commands the link has reported sent.
    pub fn commands_sent(&self) -> Sequence {
        self.commands_sent
    }

    pub fn has_envelopes_in_flight(&self) -> bool {
        !self.batches.is_empty()
    }

    pub fn backlog(&self) -> usize {
        self.records.len() + self.payloads.len()
    }

    /// Whether all that was said can no longer be lost, and the receiver expects no more.
    pub fn is_idle(&self) -> bool {
        let is_sent = self.segments.is_empty() && self.batches.is_empty();
        self.backlog() == 0 && self.packed.is_none() && is_sent && !self.is_expected
    }

    pub fn holds(&self, window: &Arc<Window>) -> bool {
        let in_flight = self.segments.iter().map(|(_, slice)| slice);
        in_flight
            .chain(&self.payloads)
            .any(|slice| slice.lies_in(window))
    }

    pub fn abort(self, cause: Error) {
        self.mrs.abort(cause);
    }

    fn send_envelope(&mut self) -> Result<bool> {
        if self.packed.is_none() && self.batches.len() < ENVELOPES {
            self.packed = self.pack()?;
        }
        let Some(batch) = &self.packed else {
            return Ok(false);
        };
        let buffer = self.mrs.locate(batch)?;
        // SAFETY: the send_slots outlives the link, and this place is not packed again until it is done.
        let request = unsafe { self.mrs.link.send(BATCH_TAG, buffer) }?;
        self.batches
            .extend(request.map(|request| (request, self.commands_packed)));
        Ok(self.packed.take_if(|_| request.is_some()).is_some())
    }

    fn pack(&mut self) -> Result<Option<LocalSlice>> {
        let is_last = self.records.is_empty() && self.active_at.elapsed() >= LINGER;
        let is_due = is_last || self.segments_since_envelope >= SEGMENTS_PER_ENVELOPE;
        if self.records.is_empty() && !(self.is_expected && is_due) {
            return Ok(None);
        }
        if !self.is_expected {
            self.mrs.link.announce(self.envelopes_packed);
        }
        (self.is_expected, self.segments_since_envelope) = (!is_last, 0);
        let len = rma::pack(&mut self.records, is_last, &mut self.draft);
        let packed = self.is_command.len() - self.records.len();
        self.commands_packed += self.is_command.drain(..packed).map(u64::from).sum::<u64>();
        let mut place = self.send_slots.whole();
        place.advance(self.envelopes_packed % ENVELOPES as u64 * BATCH_BYTES as u64);
        place.store(&self.draft[..len])?;
        self.envelopes_packed += 1;
        Ok(Some(place.prefix(len as u64)))
    }

    fn send_segments(&mut self) -> Result<bool> {
        let before = self.segments.len();
        while self.segments.len() < MAX_SEGMENTS
            && let is_batched = self.payloads.len() + self.segments.len() >= BATCH
            && let Some(payload) = self.payloads.front_mut()
        {
            let segment = payload.first_segment();
            let buffer = Buffer {
                is_batched,
                ..self.mrs.locate(&segment)?
            };
            // SAFETY: we hold the window until the request is done or the link is dropped.
            let Some(request) = unsafe { self.mrs.link.send(PAYLOAD_TAG, buffer) }? else {
                break;
            };
            payload.advance(segment.size());
            if payload.size() == 0 {
                self.payloads.pop_front();
            }
            self.segments.push_back((request, segment));
            self.segments_since_envelope += 1;
        }
        Ok(self.segments.len() > before)
    }

    fn reap(&mut self) -> Result<bool> {
        let (link, before) = (&self.mrs.link, self.batches.len() + self.segments.len());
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
