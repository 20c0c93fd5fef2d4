//! Acts on the peer's records. Each is *begun* in turn, which checks it and posts its payload, and
//! *finished* in turn, once that payload and all before it have landed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::area::{Area, Areas, Span};
use super::inlet::Inlet;
use super::issue::Issuer;
use super::ledger::Ledger;
use super::outlet::Outlet;
use crate::error::{Error, Result};
use crate::protocol::SLOTS;
use crate::protocol::rma::{Checked, Command, Denial, Place, Record, Sequence, Topic, Verb};
use crate::runtime::Countdown;

pub struct Server {
    areas: Arc<Areas>,
    /// How long a command may wait for memory that this rank has yet to register.
    patience: Countdown,
    /// Each with the inlet's mark.
    begun: VecDeque<(Step, u64)>,
    served: Sequence,
    /// The last command that was denied, until the peer has learnt of that. No add counts meanwhile.
    unpardoned: Option<Sequence>,
}

enum Step {
    Serve(Checked<Deed>),
    /// The payload of a read of ours.
    Data(Span),
    Denied(Sequence, Denial),
    Done(Sequence),
}

enum Deed {
    Write(Span),
    Put(Span, Vec<u8>),
    Read(Span),
    Add(Span, u64),
    Note(Topic, Vec<u8>, bool),
    Pardon(Sequence),
}

impl Server {
    pub fn new(areas: Arc<Areas>, patience: Duration) -> Self {
        Self {
            areas,
            patience: Countdown::new(patience),
            begun: VecDeque::new(),
            served: 0,
            unpardoned: None,
        }
    }

    /// Returns whether any record was begun.
    pub fn begin(&mut self, inlet: &mut Inlet, issuer: &mut Issuer) -> Result<bool> {
        let before = self.begun.len();
        while self.begun.len() < SLOTS
            && let Some(record) = inlet.records.front()
            && !self.must_wait(record, issuer)
            && let Some(record) = inlet.records.pop_front()
        {
            let step = match record {
                Record::Greeting(_) => return Err(Error::violation("a second greeting")),
                Record::Command(command) => Step::Serve(self.admit(command, inlet)),
                Record::Data(sequence) => {
                    let place = issuer.take_place(sequence)?;
                    inlet.expect(place.clone())?;
                    Step::Data(place)
                }
                Record::Denied(sequence, denial) => Step::Denied(sequence, denial),
                Record::Done(count) => Step::Done(count),
            };
            self.begun.push_back((step, inlet.mark()));
        }
        Ok(self.begun.len() > before)
    }

    /// Returns whether any record was finished. With no outlet, the peer gets no answers.
    pub fn finish(
        &mut self,
        inlet: &Inlet,
        mut outlet: Option<&mut Outlet>,
        issuer: &mut Issuer,
        ledger: &Mutex<Ledger>,
    ) -> Result<bool> {
        let (before, served) = (self.begun.len(), self.served);
        let mut has_added = false;
        while self
            .begun
            .front()
            .is_some_and(|(_, mark)| inlet.has_landed(*mark))
            && let Some((step, _)) = self.begun.pop_front()
        {
            match step {
                Step::Serve(Ok(Deed::Note(topic, piece, is_last))) => {
                    let mut ledger = ledger.lock();
                    ledger.notes.add(topic, &piece, is_last)?;
                    ledger.has_news |= is_last;
                    ledger.is_peer_up = true;
                    self.served += 1;
                }
                Step::Serve(deed) => {
                    has_added |= matches!(deed, Ok(Deed::Add(..)));
                    self.serve(deed, outlet.as_deref_mut());
                }
                Step::Data(_) => {}
                Step::Denied(sequence, denial) => {
                    let denial = issuer.on_denied(sequence, denial)?;
                    ledger.lock().deny(sequence, denial);
                }
                Step::Done(count) => {
                    issuer.on_done(count)?;
                    let mut ledger = ledger.lock();
                    ledger.done = issuer.done();
                    ledger.is_peer_up = true;
                }
            }
        }
        if has_added {
            ledger.lock().has_news = true;
        }
        if let Some(outlet) = outlet.filter(|_| self.served > served) {
            outlet.say(Record::Done(self.served));
        }
        Ok(self.begun.len() < before)
    }

    pub fn is_idle(&self) -> bool {
        self.begun.is_empty()
    }

    pub fn holds(&self, area: &Arc<Area>) -> bool {
        let mut spans = self.begun.iter().filter_map(|(step, _)| step.span());
        spans.any(|(span, _)| span.lies_in(area))
    }

    /// For its memory to be registered, or for an earlier change to the bytes that its payload is for.
    fn must_wait(&mut self, record: &Record, issuer: &Issuer) -> bool {
        let (place, landing) = match *record {
            Record::Command(Command::Write(place, len)) => {
                (Some(place), self.areas.admit(Verb::Write, place, len).ok())
            }
            Record::Command(
                Command::Put(place, _) | Command::Read(place, _) | Command::Add(place, _),
            ) => (Some(place), None),
            Record::Data(sequence) => (None, issuer.place(sequence).cloned()),
            _ => (None, None),
        };
        if place.is_some_and(|place| self.areas.is_awaited(place.key)) {
            return !self.patience.has_expired(Instant::now());
        }
        self.patience.restart();
        let mut earlier = self.begun.iter().filter_map(|(step, _)| step.span());
        landing.is_some_and(|new| earlier.any(|(old, changes)| changes && old.overlaps(&new)))
    }

    fn admit(&self, command: Command, inlet: &mut Inlet) -> Checked<Deed> {
        let admit = |verb, place: Place, len| self.areas.admit(verb, place, len);
        match command {
            Command::Write(place, len) => admit(Verb::Write, place, len)
                .and_then(|span| Ok(inlet.expect(span.clone()).map(|()| Deed::Write(span))?))
                .inspect_err(|_| inlet.discard(len)),
            Command::Put(place, bytes) => {
                admit(Verb::Write, place, bytes.len() as u64).map(|span| Deed::Put(span, bytes))
            }
            Command::Read(place, len) => admit(Verb::Read, place, len).map(Deed::Read),
            Command::Add(place, amount) => {
                admit(Verb::Add, place, 8).map(|span| Deed::Add(span, amount))
            }
            Command::Note {
                topic,
                piece,
                is_last,
            } => Ok(Deed::Note(topic, piece, is_last)),
            Command::Abandoned => Err(Denial::Withheld),
            Command::Pardon(count) => Ok(Deed::Pardon(count)),
        }
    }

    fn serve(&mut self, deed: Checked<Deed>, mut outlet: Option<&mut Outlet>) {
        let outcome = deed.and_then(|deed| match (deed, &mut outlet) {
            (Deed::Put(span, bytes), _) => Ok(span.store(&bytes)?),
            (Deed::Read(span), Some(outlet)) => {
                Ok(outlet.say_with(Record::Data(self.served), span)?)
            }
            (Deed::Add(..), _) if self.unpardoned.is_some() => Err(Denial::Withheld),
            (Deed::Add(span, amount), _) => span.add(amount),
            (Deed::Pardon(count), _) => {
                self.unpardoned.take_if(|denied| *denied < count);
                Ok(())
            }
            (Deed::Write(_) | Deed::Read(_) | Deed::Note(..), _) => Ok(()),
        });
        if outcome.is_err() {
            self.unpardoned = Some(self.served);
        }
        if let (Err(denial), Some(outlet)) = (outcome, outlet) {
            outlet.say(Record::Denied(self.served, denial));
        }
        self.served += 1;
    }
}

impl Step {
    /// The memory that it holds, and whether it changes that.
    fn span(&self) -> Option<(&Span, bool)> {
        match self {
            Self::Serve(Ok(Deed::Read(span))) => Some((span, false)),
            Self::Serve(Ok(Deed::Write(span) | Deed::Put(span, _) | Deed::Add(span, _)))
            | Self::Data(span) => Some((span, true)),
            _ => None,
        }
    }
}
