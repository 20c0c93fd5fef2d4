//! Acts on the peer's records. Each is *begun* in poll, which checks it and posts its payload, and
//! *finished* in poll, once that payload and all before it have landed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::requester::Requester;
use super::rx::Rx;
use super::submission::SubmissionQueue;
use super::tx::Tx;
use super::window::{LocalSlice, Window, WindowTable};
use crate::error::{Error, Result};
use crate::protocol::SLOTS;
use crate::protocol::rma::{
    AccessKind, Checked, Command, Nak, Record, RemoteAddr, Sequence, Topic,
};
use crate::runtime::Countdown;

pub struct Target {
    windows: Arc<WindowTable>,
    /// How long a command may wait for memory that this rank has yet to register.
    window_wait: Countdown,
    /// Each with the rx's mark.
    begun: VecDeque<(Step, u64)>,
    served: Sequence,
    /// The last command that was denied, until the peer has learnt of that. No add counts meanwhile.
    uncleared_nak: Option<Sequence>,
}

enum Step {
    Serve(Checked<CheckedOp>),
    /// The payload of a read of ours.
    Data(LocalSlice),
    Nak(Sequence, Nak),
    Ack(Sequence),
}

enum CheckedOp {
    Write(LocalSlice),
    WriteInline(LocalSlice, Vec<u8>),
    Read(LocalSlice),
    Add(LocalSlice, u64),
    Oob(Topic, Vec<u8>, bool),
    ClearError(Sequence),
}

impl Target {
    pub fn new(windows: Arc<WindowTable>, window_wait: Duration) -> Self {
        Self {
            windows,
            window_wait: Countdown::new(window_wait),
            begun: VecDeque::new(),
            served: 0,
            uncleared_nak: None,
        }
    }

    /// Returns whether any record was begun.
    pub fn begin(&mut self, rx: &mut Rx, requester: &mut Requester) -> Result<bool> {
        let before = self.begun.len();
        while self.begun.len() < SLOTS
            && let Some(record) = rx.records.front()
            && !self.must_wait(record, requester)
            && let Some(record) = rx.records.pop_front()
        {
            let step = match record {
                Record::SessionHello(_) => return Err(Error::violation("a second greeting")),
                Record::Command(command) => Step::Serve(self.admit(command, rx)),
                Record::Data(sequence) => {
                    let place = requester.take_place(sequence)?;
                    rx.expect(place.clone())?;
                    Step::Data(place)
                }
                Record::Nak(sequence, nak) => Step::Nak(sequence, nak),
                Record::Ack(count) => Step::Ack(count),
            };
            self.begun.push_back((step, rx.mark()));
        }
        Ok(self.begun.len() > before)
    }

    /// Returns whether any record was finished. With no tx, the peer gets no answers.
    pub fn finish(
        &mut self,
        rx: &Rx,
        mut tx: Option<&mut Tx>,
        requester: &mut Requester,
        queue: &Mutex<SubmissionQueue>,
    ) -> Result<bool> {
        let (before, served) = (self.begun.len(), self.served);
        let mut has_added = false;
        while self
            .begun
            .front()
            .is_some_and(|(_, mark)| rx.has_landed(*mark))
            && let Some((step, _)) = self.begun.pop_front()
        {
            match step {
                Step::Serve(Ok(CheckedOp::Oob(topic, piece, is_last))) => {
                    let mut queue = queue.lock();
                    queue.oob.add(topic, &piece, is_last)?;
                    queue.should_notify |= is_last;
                    queue.is_peer_up = true;
                    self.served += 1;
                }
                Step::Serve(op) => {
                    has_added |= matches!(op, Ok(CheckedOp::Add(..)));
                    self.serve(op, tx.as_deref_mut());
                }
                Step::Data(_) => {}
                Step::Nak(sequence, nak) => {
                    let nak = requester.on_denied(sequence, nak)?;
                    queue.lock().deny(sequence, nak);
                }
                Step::Ack(count) => {
                    requester.on_done(count)?;
                    let mut queue = queue.lock();
                    queue.done = requester.done();
                    queue.is_peer_up = true;
                }
            }
        }
        if has_added {
            queue.lock().should_notify = true;
        }
        if let Some(tx) = tx.filter(|_| self.served > served) {
            tx.push(Record::Ack(self.served));
        }
        Ok(self.begun.len() < before)
    }

    pub fn is_idle(&self) -> bool {
        self.begun.is_empty()
    }

    pub fn holds(&self, window: &Arc<Window>) -> bool {
        let mut spans = self.begun.iter().filter_map(|(step, _)| step.slice());
        spans.any(|(slice, _)| slice.lies_in(window))
    }

    /// For its memory to be registered, or for an earlier change to the bytes that its payload is for.
    fn must_wait(&mut self, record: &Record, requester: &Requester) -> bool {
        let (place, landing) = match *record {
            Record::Command(Command::Write(place, len)) => (
                Some(place),
                self.windows.admit(AccessKind::Write, place, len).ok(),
            ),
            Record::Command(
                Command::WriteInline(place, _) | Command::Read(place, _) | Command::Add(place, _),
            ) => (Some(place), None),
            Record::Data(sequence) => (None, requester.place(sequence).cloned()),
            _ => (None, None),
        };
        if place.is_some_and(|place| self.windows.is_awaited(place.key)) {
            return !self.window_wait.has_expired(Instant::now());
        }
        self.window_wait.restart();
        let mut earlier = self.begun.iter().filter_map(|(step, _)| step.slice());
        landing.is_some_and(|new| earlier.any(|(old, changes)| changes && old.overlaps(&new)))
    }

    fn admit(&self, command: Command, rx: &mut Rx) -> Checked<CheckedOp> {
        let admit = |verb, place: RemoteAddr, len| self.windows.admit(verb, place, len);
        match command {
            Command::Write(place, len) => admit(AccessKind::Write, place, len)
                .and_then(|slice| Ok(rx.expect(slice.clone()).map(|()| CheckedOp::Write(slice))?))
                .inspect_err(|_| rx.discard(len)),
            Command::WriteInline(place, bytes) => {
                admit(AccessKind::Write, place, bytes.len() as u64)
                    .map(|slice| CheckedOp::WriteInline(slice, bytes))
            }
            Command::Read(place, len) => admit(AccessKind::Read, place, len).map(CheckedOp::Read),
            Command::Add(place, amount) => {
                admit(AccessKind::Add, place, 8).map(|slice| CheckedOp::Add(slice, amount))
            }
            Command::Oob {
                topic,
                piece,
                is_last,
            } => Ok(CheckedOp::Oob(topic, piece, is_last)),
            Command::Abandoned => Err(Nak::Skipped),
            Command::ClearError(count) => Ok(CheckedOp::ClearError(count)),
        }
    }

    fn serve(&mut self, op: Checked<CheckedOp>, mut tx: Option<&mut Tx>) {
        let outcome = op.and_then(|op| match (op, &mut tx) {
            (CheckedOp::WriteInline(slice, bytes), _) => Ok(slice.store(&bytes)?),
            (CheckedOp::Read(slice), Some(tx)) => {
                Ok(tx.push_with_payload(Record::Data(self.served), slice)?)
            }
            (CheckedOp::Add(..), _) if self.uncleared_nak.is_some() => Err(Nak::Skipped),
            (CheckedOp::Add(slice, amount), _) => slice.add(amount),
            (CheckedOp::ClearError(count), _) => {
                self.uncleared_nak.take_if(|denied| *denied < count);
                Ok(())
            }
            (CheckedOp::Write(_) | CheckedOp::Read(_) | CheckedOp::Oob(..), _) => Ok(()),
        });
        if outcome.is_err() {
            self.uncleared_nak = Some(self.served);
        }
        if let (Err(nak), Some(tx)) = (outcome, tx) {
            tx.push(Record::Nak(self.served, nak));
        }
        self.served += 1;
    }
}

impl Step {
    /// The memory that it holds, and whether it changes that.
    fn slice(&self) -> Option<(&LocalSlice, bool)> {
        match self {
            Self::Serve(Ok(CheckedOp::Read(slice))) => Some((slice, false)),
            Self::Serve(Ok(
                CheckedOp::Write(slice)
                | CheckedOp::WriteInline(slice, _)
                | CheckedOp::Add(slice, _),
            ))
            | Self::Data(slice) => Some((slice, true)),
            _ => None,
        }
    }
}
