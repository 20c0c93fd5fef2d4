//! Acts on the peer's records, in order. A record is *begun* when it has been checked and its
//! payload has a place. It is *finished* once that payload and all earlier ones have arrived.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use parking_lot::Mutex;

use super::domain::DomainContext;
use super::requester::Requester;
use super::rx::Rx;
use super::submission::SubmissionQueue;
use super::tx::Tx;
use super::window::{LocalSlice, Window};
use crate::error::{Error, Result};
use crate::protocol::SLOTS;
use crate::protocol::rma::{AccessKind, Checked, Command, Nak, Record, Sequence, Topic};
use crate::runtime::Countdown;

pub struct Target {
    /// Limits how long a command waits for a window that this rank has yet to register.
    window_wait: Countdown,
    /// A record that has been checked, and whose payload cannot be received yet.
    blocked: Option<Step>,
    /// Each step has the [`Rx::segments_expected`] that must arrive before it finishes.
    begun: VecDeque<(Step, u64)>,
    executed: Sequence,
    /// The last command that got a NAK. Adds are skipped until the peer has cleared that error.
    uncleared_nak: Option<Sequence>,
    context: Arc<DomainContext>,
}

enum Step {
    Command(Checked<CheckedOp>),
    /// The payload of one of this rank's reads.
    Data(LocalSlice),
    Nak(Sequence, Nak),
    Ack(Sequence),
}

/// A command whose key, bounds and rights have been checked.
enum CheckedOp {
    Write(LocalSlice),
    WriteInline(LocalSlice, Vec<u8>),
    Read(LocalSlice),
    Add(LocalSlice, u64),
    Oob(Topic, Vec<u8>, bool),
    ClearError(Sequence),
}

impl Target {
    pub fn new(context: Arc<DomainContext>) -> Self {
        Self {
            window_wait: Countdown::new(context.endpoint.peer_timeout()),
            blocked: None,
            begun: VecDeque::new(),
            executed: 0,
            uncleared_nak: None,
            context,
        }
    }

    /// Returns whether any record was begun.
    pub fn begin(&mut self, rx: &mut Rx, requester: &mut Requester) -> Result<bool> {
        let before = self.begun.len();
        while self.begun.len() < SLOTS
            && let Some(mut step) = self.next_step(rx, requester)?
        {
            if !self.expect_payload(&mut step, rx) {
                self.blocked = Some(step);
                break;
            }
            self.begun.push_back((step, rx.segments_expected()));
        }
        Ok(self.begun.len() > before)
    }

    /// Returns whether any record was finished. Without a sending link, the peer gets no answers.
    pub fn finish(
        &mut self,
        rx: &Rx,
        mut tx: Option<&mut Tx>,
        requester: &mut Requester,
        queue: &Mutex<SubmissionQueue>,
    ) -> Result<bool> {
        let (before, executed_before) = (self.begun.len(), self.executed);
        let mut has_added = false;
        while let Some((step, segments)) = self.begun.front_mut()
            && rx.segments_arrived() >= *segments
            && step.register_source(tx.as_deref_mut())
            && let Some((step, _)) = self.begun.pop_front()
        {
            match step {
                Step::Command(Ok(CheckedOp::Oob(topic, fragment, is_last))) => {
                    let mut queue = queue.lock();
                    queue.oob.add(topic, &fragment, is_last)?;
                    queue.should_notify |= is_last;
                    queue.is_peer_up = true;
                    self.executed += 1;
                }
                Step::Command(op) => {
                    has_added |= matches!(op, Ok(CheckedOp::Add(..)));
                    self.execute(op, tx.as_deref_mut());
                }
                Step::Data(_) => {}
                Step::Nak(sequence, nak) => {
                    let error = requester.on_nak(sequence, nak)?;
                    queue.lock().on_nak(sequence, error);
                }
                Step::Ack(count) => {
                    let done = requester.on_ack(count)?;
                    let mut queue = queue.lock();
                    queue.done = done;
                    queue.is_peer_up = true;
                }
            }
        }
        if has_added {
            queue.lock().should_notify = true;
        }
        if let Some(tx) = tx.filter(|_| self.executed > executed_before) {
            tx.push(Record::Ack(self.executed));
        }
        Ok(self.begun.len() < before)
    }

    pub fn is_idle(&self) -> bool {
        self.begun.is_empty() && self.blocked.is_none()
    }

    pub fn holds(&self, window: &Arc<Window>) -> bool {
        let steps = self.begun.iter().map(|(step, _)| step).chain(&self.blocked);
        let mut slices = steps.filter_map(Step::slice);
        slices.any(|(slice, _)| slice.lies_in(window))
    }

    fn next_step(&mut self, rx: &mut Rx, requester: &mut Requester) -> Result<Option<Step>> {
        if self.blocked.is_some() || rx.records.front().is_some_and(|it| self.awaits_window(it)) {
            return Ok(self.blocked.take());
        }
        let Some(record) = rx.records.pop_front() else {
            return Ok(None);
        };
        Ok(Some(match record {
            Record::SessionHello(_) => return Err(Error::violation("a second hello")),
            Record::Command(command) => Step::Command(self.check(command, rx)),
            Record::Data(sequence) => Step::Data(requester.on_data(sequence)?),
            Record::Nak(sequence, nak) => Step::Nak(sequence, nak),
            Record::Ack(count) => Step::Ack(count),
        }))
    }

    /// With symmetric keys, a peer that is ahead of this rank may name a window that is yet to come.
    fn awaits_window(&mut self, record: &Record) -> bool {
        let is_awaited = matches!(
            record,
            Record::Command(
                Command::Write(address, _)
                    | Command::WriteInline(address, _)
                    | Command::Read(address, _)
                    | Command::Add(address, _)
            ) if self.context.windows.is_awaited(address.key)
        );
        if !is_awaited {
            self.window_wait.restart();
        }
        is_awaited && !self.window_wait.has_expired(Instant::now())
    }

    fn check(&self, command: Command, rx: &mut Rx) -> Checked<CheckedOp> {
        let windows = &self.context.windows;
        Ok(match command {
            Command::Write(address, len) => {
                let slice = windows.resolve(AccessKind::Write, address, len);
                CheckedOp::Write(slice.inspect_err(|_| rx.discard(len))?)
            }
            Command::WriteInline(address, bytes) => {
                let slice = windows.resolve(AccessKind::Write, address, bytes.len() as u64)?;
                CheckedOp::WriteInline(slice, bytes)
            }
            Command::Read(address, len) => {
                CheckedOp::Read(windows.resolve(AccessKind::Read, address, len)?)
            }
            Command::Add(address, amount) => {
                CheckedOp::Add(windows.resolve(AccessKind::Add, address, 8)?, amount)
            }
            Command::Oob {
                topic,
                fragment,
                is_last,
            } => CheckedOp::Oob(topic, fragment, is_last),
            Command::Abandoned => return Err(Nak::Skipped),
            Command::ClearError(count) => CheckedOp::ClearError(count),
        })
    }

    /// Gives the step's payload its place. Returns false if the payload has to wait, either for an
    /// earlier change to the same bytes or for its window to be registered with the link.
    fn expect_payload(&self, step: &mut Step, rx: &mut Rx) -> bool {
        let (Step::Command(Ok(CheckedOp::Write(slice))) | Step::Data(slice)) = &*step else {
            return true;
        };
        let mut earlier = self.begun.iter().filter_map(|(step, _)| step.slice());
        if earlier.any(|(other, is_changed)| is_changed && other.overlaps(slice)) {
            return false;
        }
        // The destination of a read was registered before the read was issued.
        if matches!(step, Step::Command(_)) && slice.size() > 0 {
            match rx.mrs.poll_register(&slice.window) {
                Poll::Pending => return false,
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(error)) => {
                    rx.discard(slice.size());
                    *step = Step::Command(Err(error.into()));
                    return true;
                }
            }
        }
        rx.expect(slice.clone());
        true
    }

    fn execute(&mut self, op: Checked<CheckedOp>, mut tx: Option<&mut Tx>) {
        let outcome = op.and_then(|op| match (op, &mut tx) {
            (CheckedOp::WriteInline(slice, bytes), _) => Ok(slice.store(&bytes)?),
            (CheckedOp::Read(slice), Some(tx)) => {
                tx.push(Record::Data(self.executed));
                tx.push_payload(slice);
                Ok(())
            }
            (CheckedOp::Add(..), _) if self.uncleared_nak.is_some() => Err(Nak::Skipped),
            (CheckedOp::Add(slice, amount), _) => slice.add(amount),
            (CheckedOp::ClearError(count), _) => {
                self.uncleared_nak = self.uncleared_nak.filter(|&sequence| sequence >= count);
                Ok(())
            }
            (CheckedOp::Write(_) | CheckedOp::Read(_) | CheckedOp::Oob(..), _) => Ok(()),
        });
        if let Err(nak) = outcome {
            self.uncleared_nak = Some(self.executed);
            if let Some(tx) = tx {
                tx.push(Record::Nak(self.executed, nak));
            }
        }
        self.executed += 1;
    }
}

impl Step {
    /// Returns the memory that the step holds, and whether the step changes that memory.
    fn slice(&self) -> Option<(&LocalSlice, bool)> {
        match self {
            Self::Command(Ok(CheckedOp::Read(slice))) => Some((slice, false)),
            Self::Command(Ok(
                CheckedOp::Write(slice)
                | CheckedOp::WriteInline(slice, _)
                | CheckedOp::Add(slice, _),
            ))
            | Self::Data(slice) => Some((slice, true)),
            _ => None,
        }
    }

    /// Registers the source of a read with the sending link. Returns false while that is pending.
    fn register_source(&mut self, tx: Option<&mut Tx>) -> bool {
        if let (Self::Command(Ok(CheckedOp::Read(slice))), Some(tx)) = (&*self, tx)
            && slice.size() > 0
        {
            match tx.mrs.poll_register(&slice.window) {
                Poll::Pending => return false,
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(error)) => *self = Self::Command(Err(error.into())),
            }
        }
        true
    }
}
