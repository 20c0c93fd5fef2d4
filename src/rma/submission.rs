//! The state that the application's threads share with the progress thread. Its lock is held only
//! briefly.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use super::oob::OobQueues;
use super::requester::WorkRequest;
use crate::error::Error;
use crate::protocol::rma::{Command, Nak, Sequence, Transport};

/// Further NAKs are merged into the last one that is kept.
const MAX_NAKS: usize = 64;

/// The number of commands that had been submitted at some moment. It stands for all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Watermark(pub Sequence);

/// Why an operation failed.
#[derive(Clone, Debug)]
pub enum OpError {
    /// The target refused one command, which changed nothing. The session goes on.
    Denied(Nak),
    /// One end could not register or copy one command's memory. The session goes on.
    Failed(Error),
    /// The session has ended.
    Broken(Error),
}

#[derive(Default)]
pub struct SubmissionQueue {
    pub requests: VecDeque<WorkRequest>,
    pub submitted: Sequence,
    /// How many commands the link has reported as sent.
    pub sent: Sequence,
    pub done: Sequence,
    /// An OOB message or an acknowledgement has arrived, so the peer has finished its set-up.
    pub is_peer_up: bool,
    /// The NAKs that have not been cleared, oldest first, each with the commands that it covers.
    naks: VecDeque<(RangeInclusive<Sequence>, OpError)>,
    /// The latest NAK, not counting adds that were skipped after an earlier one. `clear_error` does
    /// not reset this field.
    pub latest_nak: Option<(Sequence, OpError)>,
    /// The number of [`Waiter`](super::Waiter)s.
    pub waiters: usize,
    /// The lowest watermark that a thread sleeps on. Waking that thread sooner would take a core
    /// from the transfer.
    awaited: Option<Watermark>,
    /// The next progress wakes all sleeping threads, because an OOB message or an add has arrived,
    /// or because a thread awaits [`SubmissionQueue::send_outcome`].
    pub should_notify: bool,
    pub oob: OobQueues,
    /// The transport that the session was established on.
    pub transport: Option<Transport>,
    /// The error that ended the session.
    pub failure: Option<Error>,
}

impl SubmissionQueue {
    pub fn submit(&mut self, requests: impl IntoIterator<Item = WorkRequest>) -> Watermark {
        let before = self.requests.len();
        self.requests.extend(requests);
        self.submitted += (self.requests.len() - before) as u64;
        Watermark(self.submitted)
    }

    pub fn on_nak(&mut self, sequence: Sequence, nak: OpError) {
        let is_full = self.naks.len() == MAX_NAKS;
        let is_skipped = matches!(nak, OpError::Denied(Nak::Skipped));
        if !is_skipped {
            self.latest_nak = Some((sequence, nak.clone()));
        }
        match self.naks.back_mut() {
            // A skipped add says no more than the NAK that it follows.
            Some((run, _)) if is_full || is_skipped => *run = *run.start()..=sequence,
            _ => self.naks.push_back((sequence..=sequence, nak)),
        }
    }

    /// Returns `None` while commands below the watermark are in flight.
    pub fn outcome(&self, watermark: Watermark) -> Option<Result<(), OpError>> {
        let is_done = self.done >= watermark.0;
        match (self.naks.front(), &self.failure) {
            (_, Some(error)) if !is_done => Some(Err(OpError::Broken(error.clone()))),
            _ if !is_done => None,
            (Some((run, nak)), _) if *run.start() < watermark.0 => Some(Err(nak.clone())),
            _ => Some(Ok(())),
        }
    }

    /// Returns `None` while an exit of this process could still lose commands below the watermark.
    pub fn send_outcome(&self, watermark: Watermark) -> Option<Result<(), Error>> {
        // A peer whose own set-up is unfinished would drop the session when we exit. A peer that
        // has left may have read the commands without answering.
        let is_peer_ready = self.is_peer_up || self.failure.is_some();
        if self.done >= watermark.0 || self.sent >= watermark.0 && is_peer_ready {
            return Some(Ok(()));
        }
        self.failure.clone().map(Err)
    }

    pub fn notify_at(&mut self, watermark: Watermark) {
        self.awaited = Some(self.awaited.map_or(watermark, |other| other.min(watermark)));
    }

    /// Returns whether to wake the sleeping threads. A thread that sleeps on must ask to be woken
    /// again.
    pub fn take_notify(&mut self) -> bool {
        let reached = self.awaited.take_if(|watermark| self.done >= watermark.0);
        reached.is_some() | std::mem::take(&mut self.should_notify)
    }

    /// Forgets the NAKs below the watermark, and tells the target to execute adds again.
    pub fn clear_error(&mut self, watermark: Watermark) {
        self.naks.retain(|(run, _)| *run.end() >= watermark.0);
        if let Some((run, _)) = self.naks.front_mut() {
            *run = watermark.0.max(*run.start())..=*run.end();
        }
        if self.failure.is_none() {
            self.submit([WorkRequest::Plain(Command::ClearError(watermark.0))]);
        }
    }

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

    /// Threads that share a connection may flush at different watermarks.
    #[test]
    fn clearing_an_error_covers_only_its_own_watermark() {
        let mut queue = SubmissionQueue {
            submitted: 12,
            done: 12,
            ..SubmissionQueue::default()
        };
        for (sequence, nak) in [(0, Nak::Stale), (5, Nak::Misaligned), (9, Nak::Skipped)] {
            queue.on_nak(sequence, OpError::Denied(nak));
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
