//! Our own commands, from the callers' requests to the owner's answers.

use std::collections::VecDeque;
use std::sync::Arc;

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
    Write { from: LocalSlice, to: RemoteAddr },
    Read { from: RemoteAddr, to: LocalSlice },
    Plain(Command),
}

#[derive(Default)]
pub struct Requester {
    /// From the command numbered `done` on.
    unanswered: VecDeque<Awaited>,
    done: Sequence,
    taken: Vec<WorkRequest>,
}

enum Awaited {
    Answer,
    Data(LocalSlice),
    /// It was abandoned, for this reason.
    Abandoned(Error),
}

impl WorkRequest {
    /// A small write between hosts is copied at once.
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
    /// Returns whether there were requests.
    pub fn issue(&mut self, queue: &Mutex<SubmissionQueue>, tx: &mut Tx, rx: &mut Rx) -> bool {
        {
            let requests = &mut queue.lock().requests;
            let count = requests.len().min(MAX_OUTSTANDING - self.unanswered.len());
            self.taken.extend(requests.drain(..count));
        }
        let had_requests = !self.taken.is_empty();
        for order in self.taken.drain(..) {
            let awaited = send(order, tx, rx).unwrap_or_else(|error| {
                tx.push(Record::Command(Command::Abandoned));
                Awaited::Abandoned(error)
            });
            self.unanswered.push_back(awaited);
        }
        had_requests
    }

    pub fn awaits_answer(&self) -> bool {
        !self.unanswered.is_empty()
    }

    /// Where the payload of that read goes.
    pub fn place(&self, sequence: Sequence) -> Option<&LocalSlice> {
        match self
            .unanswered
            .get(sequence.wrapping_sub(self.done) as usize)?
        {
            Awaited::Data(place) => Some(place),
            _ => None,
        }
    }

    pub fn take_place(&mut self, sequence: Sequence) -> Result<LocalSlice> {
        match std::mem::replace(self.awaited(sequence)?, Awaited::Answer) {
            Awaited::Data(place) => Ok(place),
            _ => Err(Error::violation("data that nobody asked for")),
        }
    }

    /// The nak as the caller is to poll_pending it.
    pub fn on_denied(&mut self, sequence: Sequence, nak: Nak) -> Result<OpError> {
        let awaited = std::mem::replace(self.awaited(sequence)?, Awaited::Answer);
        Ok(match (awaited, nak) {
            (Awaited::Abandoned(own), _) => OpError::Failed(own),
            (_, Nak::Failed(refusal)) => OpError::Failed(refusal.into()),
            (_, nak) => OpError::Denied(nak),
        })
    }

    pub fn on_done(&mut self, count: Sequence) -> Result<()> {
        while self.done < count {
            let Some(Awaited::Answer) = self.unanswered.pop_front() else {
                return Err(Error::violation("an answer that does not fit its command"));
            };
            self.done += 1;
        }
        Ok(())
    }

    pub fn done(&self) -> Sequence {
        self.done
    }

    pub fn holds(&self, window: &Arc<Window>) -> bool {
        let holds = |it: &Awaited| matches!(it, Awaited::Data(slice) if slice.lies_in(window));
        self.unanswered.iter().any(holds)
    }

    fn awaited(&mut self, sequence: Sequence) -> Result<&mut Awaited> {
        let position = sequence.wrapping_sub(self.done) as usize;
        let awaited = self.unanswered.get_mut(position);
        awaited.ok_or_else(|| Error::violation("an answer to no command"))
    }
}

fn send(order: WorkRequest, tx: &mut Tx, rx: &mut Rx) -> Result<Awaited> {
    match order {
        WorkRequest::Write { from, to } => {
            tx.push_with_payload(Record::Command(Command::Write(to, from.size())), from)?;
        }
        WorkRequest::Read { from, to } => {
            rx.mrs.register(&to.window)?;
            tx.push(Record::Command(Command::Read(from, to.size())));
            return Ok(Awaited::Data(to));
        }
        WorkRequest::Plain(command) => tx.push(Record::Command(command)),
    }
    Ok(Awaited::Answer)
}
