//! This rank's own commands, from the application's work requests to the target's answers.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;

use super::rx::Rx;
use super::submission::{OpError, SubmissionQueue};
use super::tx::Tx;
use super::window::{LocalSlice, Window};
use crate::error::{Error, Result};
use crate::protocol::rma::{
    Command, INLINE_BYTES, MAX_OUTSTANDING, Nak, Record, RemoteAddr, Sequence,
};

pub enum WorkRequest {
    Write {
        from: LocalSlice,
        to: RemoteAddr,
    },
    Read {
        from: RemoteAddr,
        to: LocalSlice,
    },
    /// A command that needs no local memory.
    Plain(Command),
}

#[derive(Default)]
pub struct Requester {
    /// Requests that have left the submission queue. The first may be waiting for a registration.
    unissued: VecDeque<WorkRequest>,
    /// What each issued command awaits, from the command numbered `done` on.
    unanswered: VecDeque<Awaited>,
    done: Sequence,
}

enum Awaited {
    Ack,
    Data(LocalSlice),
    /// The command could not be issued for this reason, and the target will send a NAK in its place.
    Abandoned(Error),
}

impl WorkRequest {
    /// A small write between hosts is copied into its command at once.
    pub fn write(from: LocalSlice, to: RemoteAddr, is_to_gpu: bool) -> Result<Self> {
        if from.size() > INLINE_BYTES || from.window.is_on_gpu() || is_to_gpu {
            return Ok(Self::Write { from, to });
        }
        let mut bytes = vec![0; from.size() as usize];
        from.load(&mut bytes)?;
        Ok(Self::Plain(Command::WriteInline(to, bytes)))
    }

    pub fn add(to: RemoteAddr, amount: u64) -> Self {
        Self::Plain(Command::Add(to, amount))
    }

    pub(super) fn holds(&self, window: &Arc<Window>) -> bool {
        match self {
            Self::Write { from: slice, .. } | Self::Read { to: slice, .. } => slice.lies_in(window),
            Self::Plain(_) => false,
        }
    }
}

impl Requester {
    /// Turns work requests into commands, in order. Returns whether any was issued.
    pub fn issue(&mut self, queue: &Mutex<SubmissionQueue>, tx: &mut Tx, rx: &mut Rx) -> bool {
        let before = self.unanswered.len();
        if self.unissued.is_empty() {
            let requests = &mut queue.lock().requests;
            let count = requests.len().min(MAX_OUTSTANDING - before);
            self.unissued.extend(requests.drain(..count));
        }
        while let Some(request) = self.unissued.front()
            && let Poll::Ready(registered) = poll_register(request, tx, rx)
            && let Some(request) = self.unissued.pop_front()
        {
            let (command, awaited) = match (registered, request) {
                (Err(error), _) => (Command::Abandoned, Awaited::Abandoned(error)),
                (_, WorkRequest::Write { from, to }) => {
                    let command = Command::Write(to, from.size());
                    tx.push_payload(from);
                    (command, Awaited::Ack)
                }
                (_, WorkRequest::Read { from, to }) => {
                    (Command::Read(from, to.size()), Awaited::Data(to))
                }
                (_, WorkRequest::Plain(command)) => (command, Awaited::Ack),
            };
            tx.push(Record::Command(command));
            self.unanswered.push_back(awaited);
        }
        self.unanswered.len() > before
    }

    pub fn awaits_answer(&self) -> bool {
        !self.unanswered.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.unissued.is_empty() && self.unanswered.is_empty()
    }

    /// Returns where the payload of that read goes.
    pub fn on_data(&mut self, sequence: Sequence) -> Result<LocalSlice> {
        match self.take_awaited(sequence)? {
            Awaited::Data(destination) => Ok(destination),
            _ => Err(Error::violation("data that nobody asked for")),
        }
    }

    /// Returns the error that the application is to get for the NAK.
    pub fn on_nak(&mut self, sequence: Sequence, nak: Nak) -> Result<OpError> {
        Ok(match (self.take_awaited(sequence)?, nak) {
            (Awaited::Abandoned(error), _) => OpError::Failed(error),
            (_, Nak::Failed(refusal)) => OpError::Failed(refusal.into()),
            (_, nak) => OpError::Denied(nak),
        })
    }

    /// Retires the first `count` commands, and returns how many are done in all.
    pub fn on_ack(&mut self, count: Sequence) -> Result<Sequence> {
        while self.done < count {
            let Some(Awaited::Ack) = self.unanswered.pop_front() else {
                return Err(Error::violation("an answer that does not fit its command"));
            };
            self.done += 1;
        }
        Ok(self.done)
    }

    pub fn holds(&self, window: &Arc<Window>) -> bool {
        let reads_into = |it: &Awaited| matches!(it, Awaited::Data(slice) if slice.lies_in(window));
        self.unanswered.iter().any(reads_into) || self.unissued.iter().any(|it| it.holds(window))
    }

    fn take_awaited(&mut self, sequence: Sequence) -> Result<Awaited> {
        let position = sequence.wrapping_sub(self.done) as usize;
        let awaited = self.unanswered.get_mut(position);
        let awaited = awaited.ok_or_else(|| Error::violation("an answer to no command"))?;
        Ok(mem::replace(awaited, Awaited::Ack))
    }
}

/// Registers the request's local memory with the link that will carry its payload.
fn poll_register(request: &WorkRequest, tx: &mut Tx, rx: &mut Rx) -> Poll<Result<()>> {
    match request {
        WorkRequest::Write { from, .. } if from.size() > 0 => tx.mrs.poll_register(&from.window),
        WorkRequest::Read { to, .. } if to.size() > 0 => rx.mrs.poll_register(&to.window),
        _ => Poll::Ready(Ok(())),
    }
}
