//! Our own commands, from the callers' orders to the owner's answers.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::area::{Area, Span};
use super::inlet::Inlet;
use super::ledger::{Failure, Ledger};
use super::outlet::Outlet;
use crate::error::{Error, Result};
use crate::protocol::rma::{Command, Denial, INLINE_BYTES, Place, Record, Sequence, WINDOW};

pub enum Order {
    Write { from: Span, to: Place },
    Read { from: Place, to: Span },
    Plain(Command),
}

#[derive(Default)]
pub struct Issuer {
    /// From the command numbered `done` on.
    unanswered: VecDeque<Awaited>,
    done: Sequence,
    taken: Vec<Order>,
}

enum Awaited {
    Answer,
    Data(Span),
    /// It was abandoned, for this reason.
    Denial(Error),
}

impl Order {
    /// A small write between hosts is copied at once.
    pub fn write(from: Span, to: Place, is_to_gpu: bool) -> Result<Self> {
        if from.size() > INLINE_BYTES || from.area.is_on_gpu() || is_to_gpu {
            return Ok(Self::Write { from, to });
        }
        let mut bytes = vec![0; from.size() as usize];
        from.load(&mut bytes)?;
        Ok(Self::Plain(Command::Put(to, bytes)))
    }

    pub fn add(to: Place, amount: u64) -> Self {
        Self::Plain(Command::Add(to, amount))
    }

    pub(super) fn holds(&self, area: &Arc<Area>) -> bool {
        match self {
            Self::Write { from: span, .. } | Self::Read { to: span, .. } => span.lies_in(area),
            Self::Plain(_) => false,
        }
    }
}

impl Issuer {
    /// Returns whether there were orders.
    pub fn issue(
        &mut self,
        ledger: &Mutex<Ledger>,
        outlet: &mut Outlet,
        inlet: &mut Inlet,
    ) -> bool {
        {
            let orders = &mut ledger.lock().orders;
            let count = orders.len().min(WINDOW - self.unanswered.len());
            self.taken.extend(orders.drain(..count));
        }
        let had_orders = !self.taken.is_empty();
        for order in self.taken.drain(..) {
            let awaited = send(order, outlet, inlet).unwrap_or_else(|error| {
                outlet.say(Record::Command(Command::Abandoned));
                Awaited::Denial(error)
            });
            self.unanswered.push_back(awaited);
        }
        had_orders
    }

    pub fn awaits_answer(&self) -> bool {
        !self.unanswered.is_empty()
    }

    /// Where the payload of that read goes.
    pub fn place(&self, sequence: Sequence) -> Option<&Span> {
        match self
            .unanswered
            .get(sequence.wrapping_sub(self.done) as usize)?
        {
            Awaited::Data(place) => Some(place),
            _ => None,
        }
    }

    pub fn take_place(&mut self, sequence: Sequence) -> Result<Span> {
        match std::mem::replace(self.awaited(sequence)?, Awaited::Answer) {
            Awaited::Data(place) => Ok(place),
            _ => Err(Error::violation("data that nobody asked for")),
        }
    }

    /// The denial as the caller is to hear it.
    pub fn on_denied(&mut self, sequence: Sequence, denial: Denial) -> Result<Failure> {
        let awaited = std::mem::replace(self.awaited(sequence)?, Awaited::Answer);
        Ok(match (awaited, denial) {
            (Awaited::Denial(own), _) => Failure::Failed(own),
            (_, Denial::Failed(refusal)) => Failure::Failed(refusal.into()),
            (_, denial) => Failure::Denied(denial),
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

    pub fn holds(&self, area: &Arc<Area>) -> bool {
        let holds = |it: &Awaited| matches!(it, Awaited::Data(span) if span.lies_in(area));
        self.unanswered.iter().any(holds)
    }

    fn awaited(&mut self, sequence: Sequence) -> Result<&mut Awaited> {
        let position = sequence.wrapping_sub(self.done) as usize;
        let awaited = self.unanswered.get_mut(position);
        awaited.ok_or_else(|| Error::violation("an answer to no command"))
    }
}

fn send(order: Order, outlet: &mut Outlet, inlet: &mut Inlet) -> Result<Awaited> {
    match order {
        Order::Write { from, to } => {
            outlet.say_with(Record::Command(Command::Write(to, from.size())), from)?;
        }
        Order::Read { from, to } => {
            inlet.berth.moor(&to.area)?;
            outlet.say(Record::Command(Command::Read(from, to.size())));
            return Ok(Awaited::Data(to));
        }
        Order::Plain(command) => outlet.say(Record::Command(command)),
    }
    Ok(Awaited::Answer)
}
