//! A session's sending link: envelopes, and the payloads that they call for.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::area::{Area, Span};
use super::berth::Berth;
use crate::error::{Error, Result};
use crate::link::SendLink;
use crate::protocol::rma::{
    self, ENVELOPE_BYTES, ENVELOPE_TAG, PAYLOAD_TAG, Record, Rights, Sequence,
};
use crate::protocol::{Buffer, RequestId, SLOTS};

const ENVELOPES: usize = 4;
/// Leaves the link a request for each envelope, which must never wait for a payload.
const MAX_SEGMENTS: usize = SLOTS - ENVELOPES;
/// An envelope that is expected holds a place in the receiver's window. So one is sent, empty if need
/// be, after so many segments.
const SEGMENTS_PER_ENVELOPE: usize = SLOTS / 4;
/// With so many payloads under way, their rate matters more than the delay of each.
const BATCH: usize = 8;
/// How long the receiver is kept polling for more. Waking it by mail takes about a tenth of that.
const LINGER: Duration = Duration::from_millis(2);

pub struct Outlet {
    // First, so that it is closed before any memory is let go of.
    pub berth: Berth<SendLink>,
    records: VecDeque<Record>,
    /// For each of `records`, since packing consumes those.
    is_command: VecDeque<bool>,
    /// What is left of each that has not been sent whole.
    payloads: VecDeque<Span>,
    segments: VecDeque<(RequestId, Span)>,
    /// Room for the envelopes, which use it in turn.
    rack: Arc<Area>,
    draft: Box<[u8; ENVELOPE_BYTES]>,
    /// The next envelope, which the link has yet to take.
    packed: Option<Span>,
    /// Each with the number of commands in it and in all before it.
    envelopes: VecDeque<(RequestId, Sequence)>,
    envelopes_packed: u64,
    commands_packed: Sequence,
    commands_sent: Sequence,
    /// The receiver has not been told that the last envelope was the last.
    is_expected: bool,
    segments_since_envelope: usize,
    /// When anything was last under way.
    active_at: Instant,
}

impl Outlet {
    pub fn new(link: SendLink) -> Result<Self> {
        let rack = Area::allocate(ENVELOPES * ENVELOPE_BYTES, Rights::default())?;
        Ok(Self {
            berth: Berth::new(link),
            records: VecDeque::new(),
            is_command: VecDeque::new(),
            payloads: VecDeque::new(),
            segments: VecDeque::new(),
            rack: Arc::new(rack),
            draft: Box::new([0; ENVELOPE_BYTES]),
            packed: None,
            envelopes: VecDeque::new(),
            envelopes_packed: 0,
            commands_packed: 0,
            commands_sent: 0,
            is_expected: true,
            segments_since_envelope: 0,
            active_at: Instant::now(),
        })
    }

    pub fn say(&mut self, record: Record) {
        self.is_command
            .push_back(matches!(record, Record::Command(_)));
        self.records.push_back(record);
    }

    /// Queues nothing if the payload cannot be registered.
    pub fn say_with(&mut self, record: Record, payload: Span) -> Result<()> {
        if payload.size() > 0 {
            self.berth.moor(&payload.area)?;
            self.payloads.push_back(payload);
        }
        self.say(record);
        Ok(())
    }

    /// Returns whether anything moved.
    pub fn pump(&mut self, awaits_answer: bool) -> Result<bool> {
        if awaits_answer || self.backlog() > 0 || !self.segments.is_empty() {
            self.active_at = Instant::now();
        }
        let posted = (self.send_envelope()).and_then(|posted| Ok(posted | self.send_segments()?));
        let has_reaped = self.reap()?;
        match posted {
            // A link whose peer has left takes nothing new, but has yet to tell whether the
            // earlier envelopes arrived. The error comes again after that.
            Err(_) if self.has_envelopes_in_flight() => Ok(has_reaped),
            posted => Ok(posted? | has_reaped),
        }
    }

    /// How many commands the link has reported sent.
    pub fn commands_sent(&self) -> Sequence {
        self.commands_sent
    }

    pub fn has_envelopes_in_flight(&self) -> bool {
        !self.envelopes.is_empty()
    }

    pub fn backlog(&self) -> usize {
        self.records.len() + self.payloads.len()
    }

    /// Whether all that was said can no longer be lost, and the receiver expects no more.
    pub fn is_idle(&self) -> bool {
        let is_sent = self.segments.is_empty() && self.envelopes.is_empty();
        self.backlog() == 0 && self.packed.is_none() && is_sent && !self.is_expected
    }

    pub fn holds(&self, area: &Arc<Area>) -> bool {
        let in_flight = self.segments.iter().map(|(_, span)| span);
        in_flight
            .chain(&self.payloads)
            .any(|span| span.lies_in(area))
    }

    pub fn abort(self, cause: Error) {
        self.berth.abort(cause);
    }

    fn send_envelope(&mut self) -> Result<bool> {
        if self.packed.is_none() && self.envelopes.len() < ENVELOPES {
            self.packed = self.pack()?;
        }
        let Some(envelope) = &self.packed else {
            return Ok(false);
        };
        let buffer = self.berth.locate(envelope)?;
        // SAFETY: the rack outlives the link, and this place is not packed again until it is done.
        let request = unsafe { self.berth.link.send(ENVELOPE_TAG, buffer) }?;
        self.envelopes
            .extend(request.map(|request| (request, self.commands_packed)));
        Ok(self.packed.take_if(|_| request.is_some()).is_some())
    }

    fn pack(&mut self) -> Result<Option<Span>> {
        let is_last = self.records.is_empty() && self.active_at.elapsed() >= LINGER;
        let is_due = is_last || self.segments_since_envelope >= SEGMENTS_PER_ENVELOPE;
        if self.records.is_empty() && !(self.is_expected && is_due) {
            return Ok(None);
        }
        if !self.is_expected {
            self.berth.link.announce(self.envelopes_packed);
        }
        (self.is_expected, self.segments_since_envelope) = (!is_last, 0);
        let len = rma::pack(&mut self.records, is_last, &mut self.draft);
        let packed = self.is_command.len() - self.records.len();
        self.commands_packed += self.is_command.drain(..packed).map(u64::from).sum::<u64>();
        let mut place = self.rack.whole();
        place.advance(self.envelopes_packed % ENVELOPES as u64 * ENVELOPE_BYTES as u64);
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
                ..self.berth.locate(&segment)?
            };
            // SAFETY: we hold the area until the request is done or the link is dropped.
            let Some(request) = unsafe { self.berth.link.send(PAYLOAD_TAG, buffer) }? else {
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
        let (link, before) = (&self.berth.link, self.envelopes.len() + self.segments.len());
        while let Some(&(request, commands)) = self.envelopes.front()
            && link.test(request)?.is_some()
        {
            self.envelopes.pop_front();
            self.commands_sent = commands;
        }
        while let Some(&(request, _)) = self.segments.front()
            && link.test(request)?.is_some()
        {
            self.segments.pop_front();
        }
        Ok(self.envelopes.len() + self.segments.len() < before)
    }
}
