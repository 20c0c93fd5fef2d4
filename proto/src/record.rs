//! What is known of one route: whether it works, how it failed, and how long to distrust it.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use crate::error::Error;

const MAX_HOLD: Duration = Duration::from_secs(60);
/// A route that stays good for this long after its hold is forgiven its falls.
const PROBATION: Duration = Duration::from_secs(30);
const REMEMBERED_EVENTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteState {
    Unknown,
    Works {
        since: Instant,
        checked: Instant,
    },
    Failed {
        at: Instant,
    },
    /// One of its addresses is no longer offered.
    Absent,
}

pub struct Record {
    pub state: RouteState,
    pub has_worked: bool,
    /// Counts the times that every link was to leave it.
    pub evictions: u64,
    /// Failures since it last worked.
    pub misses: u32,
    /// Recent falls from working to failed.
    falls: u32,
    last_error: Option<Error>,
    history: VecDeque<(Instant, String)>,
}

/// A record that takes no room until it is changed, as most of a peer's hundreds never are.
#[derive(Default)]
pub struct LazyRecord(Option<Box<Record>>);

impl Deref for LazyRecord {
    type Target = Record;

    fn deref(&self) -> &Record {
        static BLANK: Record = Record::new();
        self.0.as_deref().unwrap_or(&BLANK)
    }
}

impl DerefMut for LazyRecord {
    fn deref_mut(&mut self) -> &mut Record {
        self.0.get_or_insert_with(|| Box::new(Record::new()))
    }
}

impl Record {
    pub const fn new() -> Self {
        Self {
            state: RouteState::Unknown,
            has_worked: false,
            evictions: 0,
            misses: 0,
            falls: 0,
            last_error: None,
            history: VecDeque::new(),
        }
    }

    pub fn succeed(&mut self, now: Instant) {
        let since = match self.state {
            RouteState::Works { since, .. } => since,
            _ => {
                self.note("worked".into(), now);
                now
            }
        };
        let checked = now;
        self.state = RouteState::Works { since, checked };
        (self.has_worked, self.misses) = (true, 0);
    }

    pub fn fail(&mut self, error: Error, now: Instant) {
        if let Some(trusted_from) = self.trusted_from() {
            if now >= trusted_from + PROBATION {
                self.falls = 0;
            }
            self.falls = self.falls.saturating_add(1);
        }
        if self.state != RouteState::Absent {
            self.state = RouteState::Failed { at: now };
        }
        self.note(error.to_string(), now);
        self.last_error = Some(error);
        self.misses = self.misses.saturating_add(1);
    }

    /// Fails it, and tells the links that use it to leave.
    pub fn evict(&mut self, error: Error, now: Instant) {
        self.fail(error, now);
        self.evictions += 1;
    }

    pub fn works(&self) -> bool {
        matches!(self.state, RouteState::Works { .. })
    }

    pub fn was_checked_after(&self, time: Instant) -> bool {
        matches!(self.state, RouteState::Works { checked, .. } if checked >= time)
    }

    /// Whether it has flapped, and has yet to stay good for long enough.
    pub fn is_held(&self, now: Instant) -> bool {
        match self.trusted_from() {
            Some(time) => now < time,
            None => !self.hold().is_zero(),
        }
    }

    /// When its hold ends, or ended, if it works.
    pub fn trusted_from(&self) -> Option<Instant> {
        match self.state {
            RouteState::Works { since, .. } => Some(since + self.hold()),
            _ => None,
        }
    }

    pub fn is_trusted(&self, now: Instant) -> bool {
        self.works() && !self.is_held(now)
    }

    pub fn last_error(&self) -> Option<&Error> {
        self.last_error.as_ref()
    }

    pub fn history(&self, now: Instant) -> String {
        let age = |time| now.saturating_duration_since(time).as_secs();
        let events = self.history.iter();
        let events = events.map(|(time, what)| format!("{what} ({} s ago)", age(*time)));
        events.collect::<Vec<_>>().join(", then ")
    }

    pub fn was_tried(&self) -> bool {
        !self.history.is_empty()
    }

    /// Nothing after one fall, then 1 s, 2 s, 4 s and so on.
    fn hold(&self) -> Duration {
        match self.falls {
            0 | 1 => Duration::ZERO,
            falls => MAX_HOLD.min(Duration::from_secs(1 << (falls - 2).min(6))),
        }
    }

    /// Repeats are left out, so that retries do not push out the first cause.
    fn note(&mut self, what: String, now: Instant) {
        let since_it_worked = self.history.iter().rev();
        let mut since_it_worked = since_it_worked.take_while(|(_, event)| event != "worked");
        if since_it_worked.any(|(_, event)| *event == what) {
            return;
        }
        if self.history.len() == REMEMBERED_EVENTS {
            self.history.pop_front();
        }
        self.history.push_back((now, what));
    }
}
