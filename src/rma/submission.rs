//! What a session's callers and the agent tell each other. Its lock is only ever held briefly.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use super::oob::OobQueues;
use super::requester::WorkRequest;
use crate::error::Error;
use crate::protocol::rma::{Command, Nak, Sequence, Transport};

/// Later ones are counted with the last of these.
const MAX_NAKS: usize = 64;

/// Stands for all commands that had been submitted at some moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Watermark(pub Sequence);

#[derive(Clone, Debug)]
pub enum OpError {
    /// One command changed nothing. The session goes on.
    Denied(Nak),
    /// One end could not register or copy one command's memory. The session goes on.
    Failed(Error),
    /// The session is over.
    Broken(Error),
}

#[derive(Default)]
pub struct SubmissionQueue {
    pub requests: VecDeque<WorkRequest>,
    pub submitted: Sequence,
    /// How many commands the link has reported sent.
    pub sent: Sequence,
    pub done: Sequence,
    /// A note or an answer has come, so the peer has finished its set-up.
    pub is_peer_up: bool,
    /// A caller sleeps on [`SubmissionQueue::send_outcome`], and is to be woken when anything moves.
    pub is_send_awaited: bool,
    /// Those that nobody has been told of, oldest first.
    naks: VecDeque<(RangeInclusive<Sequence>, OpError)>,
    /// Other than an add that was left out. No clear_error takes it away.
    pub latest_nak: Option<(Sequence, OpError)>,
    /// Callers that wait for the peer, whether or not a command is under way.
    pub waiters: usize,
    /// The earliest that a caller sleeps for. Waking it sooner would take a core from the transfer.
    awaited: Option<Watermark>,
    /// A note or an add has come.
    pub should_notify: bool,
    pub oob: OobQueues,
    /// Set once the session is established.
    pub transport: Option<Transport>,
    pub failure: Option<Error>,
}

impl SubmissionQueue {
    pub fn submit(&mut self, requests: impl IntoIterator<Item = WorkRequest>) -> Watermark {
        let before = self.requests.len();
        self.requests.extend(requests);
        self.submitted += (self.requests.len() - before) as u64;
        Watermark(self.submitted)
    }

    pub fn deny(&mut self, sequence: Sequence, nak: OpError) {
        let is_full = self.naks.len() == MAX_NAKS;
        let is_skipped = matches!(nak, OpError::Denied(Nak::Skipped));
        if !is_skipped {
            self.latest_nak = Some((sequence, nak.clone()));
        }
        match self.naks.back_mut() {
            // An add that is left out says no more than the nak that it follows.
            Some((run, _)) if is_full || is_skipped => {
                *run = *run.start()..=sequence;
            }
            _ => self.naks.push_back((sequence..=sequence, nak)),
        }
    }

    /// `None` while some of the watermark's commands are under way.
    pub fn outcome(&self, watermark: Watermark) -> Option<Result<(), OpError>> {
        let is_done = self.done >= watermark.0;
        match (self.naks.front(), &self.failure) {
            (_, Some(error)) if !is_done => Some(Err(OpError::Broken(error.clone()))),
            _ if !is_done => None,
            (Some((run, nak)), _) if *run.start() < watermark.0 => Some(Err(nak.clone())),
            _ => Some(Ok(())),
        }
    }

    /// `None` while the watermark's commands could still be lost by an exit of this process.
    pub fn send_outcome(&self, watermark: Watermark) -> Option<Result<(), Error>> {
        // A peer whose own set-up is unfinished would drop the session when we exit. A peer that
        // has left may have read the commands without answering.
        let is_peer_ready = self.is_peer_up || self.failure.is_some();
        if self.done >= watermark.0 || self.sent >= watermark.0 && is_peer_ready {
            return Some(Ok(()));
        }
        self.failure.clone().map(Err)
    }

    pub fn wake_at(&mut self, watermark: Watermark) {
        self.awaited = Some(self.awaited.map_or(watermark, |other| other.min(watermark)));
    }

    /// Whether to wake the callers. Those that wait on must ask again.
    pub fn take_notify(&mut self) -> bool {
        let is_due = self
            .awaited
            .take_if(|watermark| self.done >= watermark.0)
            .is_some();
        is_due | std::mem::take(&mut self.should_notify) | std::mem::take(&mut self.is_send_awaited)
    }

    /// Forgets the naks of the watermark's commands, and has the owner take adds again.
    pub fn clear_error(&mut self, watermark: Watermark) {
        self.naks.retain(|(run, _)| *run.end() >= watermark.0);
        if let Some((run, _)) = self.naks.front_mut() {
            *run = watermark.0.max(*run.start())..=*run.end();
        }
        if self.failure.is_none() {
            self.submit([WorkRequest::Plain(Command::ClearError(watermark.0))]);
        }
    }

    /// What has gone wrong, without waiting for anything.
    pub fn first_error(&self) -> Option<OpError> {
        let nak = self.naks.front().map(|(_, first)| first.clone());
        nak.or_else(|| self.failure.clone().map(OpError::Broken))
    }
}

impl From<OpError> for Error {
    fn from(failure: OpError) -> Self {
        match failure {
            OpError::Denied(nak) => Self::argument(nak.to_string()),
            OpError::Failed(error) | OpError::Broken(error) => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As threads that share a connection may flush.
    #[test]
    fn a_pardon_covers_only_its_own_ticket() {
        let mut queue = SubmissionQueue::default();
        (queue.submitted, queue.done) = (12, 12);
        for (sequence, nak) in [(0, Nak::Stale), (5, Nak::Misaligned), (9, Nak::Skipped)] {
            queue.deny(sequence, OpError::Denied(nak));
        }
        let nak_of = |queue: &SubmissionQueue, count| match queue.outcome(Watermark(count)).unwrap()
        {
            Err(OpError::Denied(nak)) => Some(nak),
            other => other.map(|()| None).unwrap(),
        };
        assert_eq!(
            [0, 3].map(|it| nak_of(&queue, it)),
            [None, Some(Nak::Stale)]
        );
        queue.clear_error(Watermark(3));
        assert!(matches!(
            queue.requests[0],
            WorkRequest::Plain(Command::ClearError(3))
        ));
        assert_eq!(
            [5, 7].map(|it| nak_of(&queue, it)),
            [None, Some(Nak::Misaligned)]
        );
        queue.clear_error(Watermark(7));
        assert_eq!(
            [7, 10].map(|it| nak_of(&queue, it).is_some()),
            [false, true]
        );
        queue.clear_error(Watermark(10));
        assert_eq!(nak_of(&queue, 12), None);
    }
}
