//! The end of a link, and the waiting that may lead to it.

use std::time::{Duration, Instant};

use crate::error::Error;
use crate::peer::Relation;
use crate::protocol::handshake::Refusal;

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
        since: Instant,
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
#[derive(Default)]
pub struct Wait(Halt);

impl Life {
    /// The peer has left. The first cause stands.
    pub fn end(&mut self, cause: Error) {
        self.is_told = true;
        if self.is_good() {
            let since = *self.ended.insert(Instant::now());
            self.health = Health::Ending { cause, since };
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
        if let Health::Ending { cause, since } = &self.health
            && since.elapsed() >= grace
        {
            self.health = Health::Failed(cause.clone());
        }
    }

    /// Restarts the grace of a link that is ending, since data still arrives.
    pub fn reprieve(&mut self) {
        if let Health::Ending { since, .. } = &mut self.health {
            *since = Instant::now();
        }
    }

    pub fn is_good(&self) -> bool {
        matches!(self.health, Health::Good)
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
    pub fn observe(&mut self, is_pending: bool, progress: u64) -> Option<Instant> {
        let has_moved = std::mem::replace(&mut self.progress, progress) != progress;
        self.since = (is_pending && !has_moved).then(|| self.since.unwrap_or_else(Instant::now));
        self.since
    }
}

impl Wait {
    /// Returns since when requests have waited, if they do. Meanwhile the peer is asked for signs
    /// of life, since it may have vanished with nothing of ours unacknowledged.
    pub fn observe(
        &mut self,
        is_pending: bool,
        progress: u64,
        relation: &Relation,
    ) -> Option<Instant> {
        relation.note_work();
        let since = self.0.observe(is_pending, progress);
        let interval = heartbeat_interval(relation);
        if since.is_some_and(|since| since.elapsed() >= interval) {
            relation.heartbeat(interval);
        }
        since
    }
}

pub fn heartbeat_interval(relation: &Relation) -> Duration {
    Duration::from_secs(1).min(relation.base.peer_timeout / 4)
}

/// Whether requests that have waited `since` then have had no sign of the peer for the timeout.
pub fn has_vanished(relation: &Relation, since: Instant) -> bool {
    let silent_since = relation.silent_since().map(|silent| silent.max(since));
    silent_since.is_some_and(|time| time.elapsed() >= relation.base.peer_timeout)
}

pub fn no_path(relation: &Relation, history: &str) -> Error {
    Error::remote(format!(
        "no path to {} within BRAID_PEER_TIMEOUT ({:?}): {history}",
        relation.host(),
        relation.base.peer_timeout
    ))
}

pub fn closed_by_peer(error: Option<Refusal>) -> Error {
    error.map_or_else(Error::peer_gone, Error::from)
}
