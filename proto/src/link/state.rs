//! How a link ends.

use std::time::{Duration, Instant};

use super::{Action, Link, NOTABLE_WAIT};
use crate::Countdown;
use crate::error::{Error, Kind};
use crate::handshake::Refusal;

/// A link only ever moves down this list.
pub(super) enum State {
    Open,
    /// The peer has left. Nothing new can be sent, but what is under way may still arrive.
    Draining {
        cause: Error,
        /// The time since the last arrival.
        quiet: Countdown,
    },
    /// The paths are to be fenced. Requests do not fail before that, because a path may still
    /// touch their buffers.
    Closing(Error),
    /// Requests that are incomplete have failed.
    Closed(Error),
}

impl<A> Link<A> {
    /// Whether the link takes new requests.
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    /// Whether nothing more will arrive, so that the paths must be left alone.
    #[inline]
    pub fn is_closing(&self) -> bool {
        matches!(self.state, State::Closing(_) | State::Closed(_))
    }

    /// Why the link is no longer open.
    #[inline]
    pub fn cause(&self) -> Option<&Error> {
        match &self.state {
            State::Open => None,
            State::Draining { cause, .. } | State::Closing(cause) | State::Closed(cause) => {
                Some(cause)
            }
        }
    }

    /// The error of every request that is still incomplete.
    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        match &self.state {
            State::Closed(cause) => Some(cause),
            State::Closing(cause) if self.may_lose_fence => Some(cause),
            _ => None,
        }
    }

    /// When the link ceased to be open.
    pub fn ended(&self) -> Option<Instant> {
        self.ended
    }

    /// Whether the peer has closed the link or exited, and has named no error.
    pub fn has_peer_left(&self) -> bool {
        self.cause().is_some_and(|it| it.kind() == Kind::PeerGone)
    }

    pub(super) fn on_peer_left(&mut self, now: Instant, cause: Error) {
        self.close_reason = None;
        if self.is_open() {
            self.ended = Some(now);
            let quiet = Countdown::default();
            self.state = State::Draining { cause, quiet };
        }
    }

    pub(super) fn fail(&mut self, now: Instant, cause: Error) {
        if self.is_open() {
            self.ended = Some(now);
            self.close_reason = Some(Some(Refusal::from(&cause)));
        }
        if !self.is_closing() {
            self.state = State::Closing(cause);
        }
    }

    /// A panic of the driver in the middle of a fence may keep that fence from ever ending. Only
    /// then do requests fail before the fence, since they would otherwise hang.
    pub(super) fn on_driver_failure(&mut self, now: Instant, cause: Error) {
        let is_ending = self.is_fencing || self.is_closing();
        self.may_lose_fence |= is_ending && cause.kind() == Kind::Panic;
        self.fail(now, cause);
    }

    pub(super) fn abort(&mut self, now: Instant) {
        let reason = Error::remote("it aborted with requests in flight");
        let cause = Error::deregistered_in_flight();
        self.close_by_host(now, cause, Some(Refusal::from(&reason)));
    }

    pub(super) fn close(&mut self, now: Instant) {
        self.close_by_host(now, Error::usage("the connection is closed"), None);
    }

    fn close_by_host(&mut self, now: Instant, cause: Error, reason: Option<Refusal>) {
        if self.is_open() {
            self.fail(now, cause);
            self.close_reason = Some(reason);
        }
        self.end_drain();
    }

    pub(super) fn end_drain(&mut self) {
        if let State::Draining { cause, .. } = &self.state {
            self.state = State::Closing(cause.clone());
        }
    }

    /// Ends the drain once nothing has arrived for `limit`.
    pub(super) fn poll_drain(&mut self, now: Instant, limit: Duration, is_awaited: bool) {
        let State::Draining { quiet, .. } = &mut self.state else {
            return;
        };
        let quiet = quiet.poll(now);
        if quiet >= limit {
            self.end_drain();
        } else if quiet >= NOTABLE_WAIT && is_awaited {
            self.actions.push_back(Action::WarnOfLongDrain);
        }
    }

    /// Starts the drain's time limit anew, since data still arrives.
    pub(super) fn extend_drain(&mut self) {
        if let State::Draining { quiet, .. } = &mut self.state {
            quiet.restart();
        }
    }

    /// Has the paths of a closing link ended. A migration's fence that is under way serves as well.
    pub(super) fn fence_if_closing(&mut self) {
        if matches!(self.state, State::Closing(_)) && !self.is_fencing {
            self.fence();
        }
    }

    /// Records the end of a fence. Returns true if the link has closed with it.
    pub(super) fn on_fenced(&mut self, now: Instant, failure: Option<&Error>) -> bool {
        self.is_fencing = false;
        if let Some(cause) = failure {
            self.fail(now, cause.clone());
        }
        let State::Closing(cause) = &self.state else {
            return false;
        };
        self.state = State::Closed(cause.clone());
        self.actions.push_back(Action::DiscardPaths);
        true
    }
}

/// The cause that a close message stands for.
pub(super) fn closed_by_peer(reason: Option<Refusal>) -> Error {
    reason.map_or_else(Error::peer_gone, Error::from)
}
