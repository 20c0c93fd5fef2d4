//! The end of a link, and the waiting that may lead to it.

use std::time::{Duration, Instant};

use super::telemetry::snapshot::NOTABLE_WAIT;
use crate::error::{Error, Kind};
use crate::peer::{PeerSession, Warning};
use crate::protocol::handshake::Refusal;
use crate::runtime::Countdown;

#[derive(Default)]
pub struct Life {
    health: Health,
    /// What the peer is to hear in place of our own cause.
    last_word: Option<Error>,
    /// The peer knows that the link is over.
    is_told: bool,
    ended: Option<Instant>,
}

#[derive(Default)]
enum Health {
    #[default]
    Good,
    /// Nothing new can be sent, but what is under way may still arrive.
    Ending {
        cause: Error,
        /// The time since the last arrival.
        quiet: Countdown,
    },
    Failed(Error),
}

/// How long requests have waited with nothing moving.
#[derive(Default)]
pub struct Halt {
    pub progress: u64,
    pub since: Option<Instant>,
}

/// A halt of the paths themselves.
pub struct Wait {
    halt: Halt,
    /// How long the peer has given no sign of life during the halt.
    silence: Countdown,
}

impl Life {
    /// The peer has left. The first cause stands.
    pub fn end(&mut self, cause: Error) {
        self.is_told = true;
        if self.is_good() {
            self.ended = Some(Instant::now());
            let quiet = Countdown::default();
            self.health = Health::Ending { cause, quiet };
        }
    }

    /// Pending requests will never complete.
    pub fn fail(&mut self, cause: Error) {
        if self.failure().is_none() {
            self.ended.get_or_insert_with(Instant::now);
            self.health = Health::Failed(cause);
        }
    }

    pub fn abort(&mut self) {
        self.expire(Duration::ZERO);
        if self.is_good() {
            self.last_word = Some(Error::remote("it aborted with requests in flight"));
            self.fail(Error::deregistered_in_flight());
        }
    }

    /// Fails a link that has been ending for `grace`.
    #[inline]
    pub fn expire(&mut self, grace: Duration) {
        if let Health::Ending { cause, quiet } = &mut self.health
            && quiet.poll(Instant::now()) >= grace
        {
            self.health = Health::Failed(cause.clone());
        }
    }

    /// Tells the user of requests that wait for the kernel of a peer that has left.
    pub fn warn_of_long_drain(&mut self, session: &PeerSession) {
        if let Health::Ending { quiet, .. } = &mut self.health
            && quiet.poll(Instant::now()) >= NOTABLE_WAIT
            && session.turn_to_warn(Warning::Outage).0
        {
            log::warn!(
                "{} has exited while the path to it is down; requests wait for its last data, \
                 within BRAID_PEER_TIMEOUT",
                session.host()
            );
        }
    }

    /// Restarts the grace of a link that is ending, since data still arrives.
    pub fn reprieve(&mut self) {
        if let Health::Ending { quiet, .. } = &mut self.health {
            quiet.restart();
        }
    }

    pub fn is_good(&self) -> bool {
        matches!(self.health, Health::Good)
    }

    /// Whether the peer has closed the link or exited, and has named no error.
    pub fn has_peer_left(&self) -> bool {
        self.cause()
            .is_some_and(|cause| cause.kind() == Kind::PeerGone)
    }

    /// When it ceased to be good.
    pub fn ended(&self) -> Option<Instant> {
        self.ended
    }

    /// Why the link is ending or has failed.
    pub fn cause(&self) -> Option<&Error> {
        match &self.health {
            Health::Good => None,
            Health::Ending { cause, .. } | Health::Failed(cause) => Some(cause),
        }
    }

    pub fn failure(&self) -> Option<&Error> {
        self.cause()
            .filter(|_| matches!(self.health, Health::Failed(_)))
    }

    /// The error, if any, for the link's last word. `None` if no such word is due.
    pub fn farewell(&mut self) -> Option<Option<Refusal>> {
        let is_due = !std::mem::replace(&mut self.is_told, true);
        is_due.then(|| self.last_word.as_ref().or(self.cause()).map(Refusal::from))
    }
}

impl Halt {
    /// Whether closing the link now would abort a job that hangs, and not merely withdraw a
    /// receive that was posted ahead.
    pub fn is_long(&self) -> bool {
        self.since
            .is_some_and(|since| since.elapsed() >= Duration::from_secs(1))
    }

    pub fn observe(&mut self, is_pending: bool, progress: u64) -> Option<Instant> {
        let has_moved = std::mem::replace(&mut self.progress, progress) != progress;
        self.since = (is_pending && !has_moved).then(|| self.since.unwrap_or_else(Instant::now));
        self.since
    }
}

impl Wait {
    pub fn new(session: &PeerSession) -> Self {
        Self {
            halt: Halt::default(),
            silence: Countdown::new(session.context.peer_timeout),
        }
    }

    /// Returns since when requests have waited, if they do. Meanwhile the peer is asked for signs
    /// of life, since it may have vanished with nothing of ours unacknowledged.
    pub fn observe(
        &mut self,
        is_pending: bool,
        progress: u64,
        session: &PeerSession,
    ) -> Option<Instant> {
        session.note_work();
        let since = self.halt.observe(is_pending, progress);
        let interval = session.heartbeat_interval();
        if since.is_some_and(|since| since.elapsed() >= interval) {
            session.heartbeat(interval);
        }
        since
    }

    /// Whether requests have waited for the peer timeout with no sign of the peer. It must be
    /// called after each [`Wait::observe`].
    pub fn has_peer_vanished(&mut self, session: &PeerSession) -> bool {
        let is_silent = self.halt.since.is_some() && session.silent_since().is_some();
        self.silence.has_expired_while(is_silent, Instant::now())
    }
}

pub fn no_path(session: &PeerSession, history: &str) -> Error {
    Error::remote(format!(
        "no path to {} within BRAID_PEER_TIMEOUT ({:?}): {history}",
        session.host(),
        session.context.peer_timeout
    ))
}

pub fn closed_by_peer(error: Option<Refusal>) -> Error {
    error.map_or_else(Error::peer_gone, Error::from)
}
