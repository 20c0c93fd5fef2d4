//! What a session's callers and the agent tell each other. Its lock is only ever held briefly.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use super::issue::Order;
use super::notes::Notes;
use crate::error::Error;
use crate::protocol::rma::{Command, Denial, Sequence, Transport};

/// Later ones are counted with the last of these.
const MAX_DENIALS: usize = 64;

/// Stands for all commands that had been submitted at some moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub Sequence);

#[derive(Clone, Debug)]
pub enum Failure {
    /// One command changed nothing. The session goes on.
    Denied(Denial),
    /// One end could not register or copy one command's memory. The session goes on.
    Failed(Error),
    /// The session is over.
    Broken(Error),
}

#[derive(Default)]
pub struct Ledger {
    pub orders: VecDeque<Order>,
    pub submitted: Sequence,
    /// How many commands the link has reported sent.
    pub sent: Sequence,
    pub done: Sequence,
    /// A note or an answer has come, so the peer has finished its set-up.
    pub is_peer_up: bool,
    /// A caller sleeps on [`Ledger::send_outcome`], and is to be woken when anything moves.
    pub is_send_awaited: bool,
    /// Those that nobody has been told of, oldest first.
    denials: VecDeque<(RangeInclusive<Sequence>, Failure)>,
    /// Other than an add that was left out. No pardon takes it away.
    pub latest_denial: Option<(Sequence, Failure)>,
    /// Callers that wait for the peer, whether or not a command is under way.
    pub waiters: usize,
    /// The earliest that a caller sleeps for. Waking it sooner would take a core from the transfer.
    awaited: Option<Ticket>,
    /// A note or an add has come.
    pub has_news: bool,
    pub notes: Notes,
    /// Set once the session is established.
    pub transport: Option<Transport>,
    pub failure: Option<Error>,
}

impl Ledger {
    pub fn submit(&mut self, orders: impl IntoIterator<Item = Order>) -> Ticket {
        let before = self.orders.len();
        self.orders.extend(orders);
        self.submitted += (self.orders.len() - before) as u64;
        Ticket(self.submitted)
    }

    pub fn deny(&mut self, sequence: Sequence, denial: Failure) {
        let is_full = self.denials.len() == MAX_DENIALS;
        let is_withheld = matches!(denial, Failure::Denied(Denial::Withheld));
        if !is_withheld {
            self.latest_denial = Some((sequence, denial.clone()));
        }
        match self.denials.back_mut() {
            // An add that is left out says no more than the denial that it follows.
            Some((run, _)) if is_full || is_withheld => {
                *run = *run.start()..=sequence;
            }
            _ => self.denials.push_back((sequence..=sequence, denial)),
        }
    }

    /// `None` while some of the ticket's commands are under way.
    pub fn outcome(&self, ticket: Ticket) -> Option<Result<(), Failure>> {
        let is_done = self.done >= ticket.0;
        match (self.denials.front(), &self.failure) {
            (_, Some(error)) if !is_done => Some(Err(Failure::Broken(error.clone()))),
            _ if !is_done => None,
            (Some((run, denial)), _) if *run.start() < ticket.0 => Some(Err(denial.clone())),
            _ => Some(Ok(())),
        }
    }

    /// `None` while the ticket's commands could still be lost by an exit of this process.
    pub fn send_outcome(&self, ticket: Ticket) -> Option<Result<(), Error>> {
        // A peer whose own set-up is unfinished would drop the session when we exit. A peer that
        // has left may have read the commands without answering.
        let is_peer_ready = self.is_peer_up || self.failure.is_some();
        if self.done >= ticket.0 || self.sent >= ticket.0 && is_peer_ready {
            return Some(Ok(()));
        }
        self.failure.clone().map(Err)
    }

    pub fn wake_at(&mut self, ticket: Ticket) {
        self.awaited = Some(self.awaited.map_or(ticket, |other| other.min(ticket)));
    }

    /// Whether to wake the callers. Those that wait on must ask again.
    pub fn take_news(&mut self) -> bool {
        let is_due = self
            .awaited
            .take_if(|ticket| self.done >= ticket.0)
            .is_some();
        is_due | std::mem::take(&mut self.has_news) | std::mem::take(&mut self.is_send_awaited)
    }

    /// Forgets the denials of the ticket's commands, and has the owner take adds again.
    pub fn pardon(&mut self, ticket: Ticket) {
        self.denials.retain(|(run, _)| *run.end() >= ticket.0);
        if let Some((run, _)) = self.denials.front_mut() {
            *run = ticket.0.max(*run.start())..=*run.end();
        }
        if self.failure.is_none() {
            self.submit([Order::Plain(Command::Pardon(ticket.0))]);
        }
    }

    /// What has gone wrong, without waiting for anything.
    pub fn trouble(&self) -> Option<Failure> {
        let denial = self.denials.front().map(|(_, first)| first.clone());
        denial.or_else(|| self.failure.clone().map(Failure::Broken))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Denied(denial) => Self::argument(denial.to_string()),
            Failure::Failed(error) | Failure::Broken(error) => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As threads that share a connection may flush.
    #[test]
    fn a_pardon_covers_only_its_own_ticket() {
        let mut ledger = Ledger::default();
        (ledger.submitted, ledger.done) = (12, 12);
        for (sequence, denial) in [
            (0, Denial::Stale),
            (5, Denial::Misaligned),
            (9, Denial::Withheld),
        ] {
            ledger.deny(sequence, Failure::Denied(denial));
        }
        let denial_of = |ledger: &Ledger, count| match ledger.outcome(Ticket(count)).unwrap() {
            Err(Failure::Denied(denial)) => Some(denial),
            other => other.map(|()| None).unwrap(),
        };
        assert_eq!(
            [0, 3].map(|it| denial_of(&ledger, it)),
            [None, Some(Denial::Stale)]
        );
        ledger.pardon(Ticket(3));
        assert!(matches!(ledger.orders[0], Order::Plain(Command::Pardon(3))));
        assert_eq!(
            [5, 7].map(|it| denial_of(&ledger, it)),
            [None, Some(Denial::Misaligned)]
        );
        ledger.pardon(Ticket(7));
        assert_eq!(
            [7, 10].map(|it| denial_of(&ledger, it).is_some()),
            [false, true]
        );
        ledger.pardon(Ticket(10));
        assert_eq!(denial_of(&ledger, 12), None);
    }
}
