//! How long a process that is leaving waits for a peer, and for which control messages.
//!
//! The kernel goes on retransmitting after an exit, but only on the path in use, and only until a
//! reset. While the process stays, it can also fail over and replay.

use std::time::{Duration, Instant};

use crate::Countdown;
use crate::control_channel::ControlChannel;
use crate::liveness::Liveness;
use crate::message::{LinkMessage, Message};

/// The longest wait, counted from when the peer fell silent.
const LIMIT: Duration = Duration::from_secs(20);
/// The limit after an abort, when the peer's host may well be dead and the job wants to restart.
const LIMIT_AFTER_ABORT: Duration = Duration::from_secs(3);
/// The wait begins anew whenever the peer has taken this much more, as of a commit that holds a
/// whole eager window. Other control messages never amount to that.
const PROGRESS_BYTES: u64 = 1 << 20;

/// The time limit on an exit's wait for one peer.
pub struct Linger {
    limit: Duration,
    /// How long the peer had been silent when the wait began.
    silence: Duration,
    waited: Countdown,
    /// How much of the control channel the peer had acknowledged when the wait began.
    acknowledged: Option<u64>,
}

/// The control messages of one peer session that an exit must not cut off.
#[derive(Default)]
pub struct OwedMessages {
    /// The position in the control channel at which the last of them ends.
    end: u64,
}

impl Linger {
    /// Starts the wait. `last_abort` is when NCCL last closed a link that hung.
    pub fn new(now: Instant, last_abort: Option<Instant>, liveness: &Liveness) -> Self {
        let is_aborting = last_abort.is_some_and(|time| now - time < LIMIT);
        let limit = if is_aborting {
            LIMIT_AFTER_ABORT
        } else {
            LIMIT
        };
        Self {
            limit: limit.min(liveness.config().peer_timeout),
            silence: now - liveness.silent_since().unwrap_or(now),
            waited: Countdown::default(),
            acknowledged: None,
        }
    }

    /// Whether the process may leave, whatever it owes. `acknowledged` is that of the control
    /// channel. Poll it at least every 200 ms.
    pub fn has_expired(&mut self, now: Instant, acknowledged: u64) -> bool {
        if acknowledged >= *self.acknowledged.get_or_insert(acknowledged) + PROGRESS_BYTES {
            (self.acknowledged, self.silence) = (Some(acknowledged), Duration::ZERO);
            self.waited.restart();
        }
        self.silence + self.waited.poll(now) >= self.limit
    }
}

impl OwedMessages {
    /// Takes note of the message that has just been posted to `channel`. `by_rdma` says whether
    /// control messages depend on RDMA at present.
    pub fn note_posted(&mut self, message: &Message, channel: &ControlChannel, by_rdma: bool) {
        let Message::Link(_, message) = message else {
            return;
        };
        let is_owed = match message {
            // These carry sends that have been reported done.
            LinkMessage::Commit(_, commit)
            | LinkMessage::SenderClosed {
                commit: Some(commit),
                ..
            } => !commit.eager.is_empty(),
            // These complete sends whose acknowledgements did not reach the sender.
            LinkMessage::Resume(..) | LinkMessage::Exiting(_) => true,
            // This may stand for a lost acknowledgement, and only TCP delivers after our exit.
            LinkMessage::ReceiverClosed { .. } => by_rdma,
            _ => false,
        };
        if is_owed {
            self.include_all(channel);
        }
    }

    /// Makes an exit wait for every message that has been posted so far.
    pub fn include_all(&mut self, channel: &ControlChannel) {
        self.end = channel.posted();
    }

    /// Whether an exit has to wait. `kernel_has_all` tells whether the peer's kernel has
    /// acknowledged every control message on some stream.
    pub fn holds_up_exit(
        &self,
        now: Instant,
        channel: &ControlChannel,
        liveness: &Liveness,
        kernel_has_all: impl FnOnce() -> bool,
    ) -> bool {
        // A stopped peer acknowledges nothing, but will read what its kernel has taken.
        channel.acknowledged() < self.end && !(liveness.is_stopped(now) && kernel_has_all())
    }
}
