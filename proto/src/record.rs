//! What is known of one route: whether it works, how it failed, and how long to distrust it.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use crate::error::Error;

/// The longest time that a route must stay good before it is used again.
const MAX_HOLD: Duration = Duration::from_secs(60);
/// A route that stays good for this long after its hold has its count of flaps reset.
const PROBATION: Duration = Duration::from_secs(30);
const REMEMBERED_EVENTS: usize = 3;
const WORKED: &str = "worked";

/// What the last probe of a route, or the last link on it, has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteState {
    /// The route has not been tried since it was offered.
    Unknown,
    /// The last probe has crossed the route.
    Works {
        /// When the route began to work.
        since: Instant,
        /// When a probe last crossed the route.
        checked: Instant,
    },
    /// The route has failed since it last worked.
    Failed {
        /// When the route last failed.
        at: Instant,
    },
    /// One of the route's addresses is no longer offered.
    Absent,
}

/// The state and the recent history of one route.
pub struct Record {
    /// The route's state at present.
    pub state: RouteState,
    /// A probe has crossed the route at some time.
    pub has_worked: bool,
    /// When a probe last crossed the route.
    pub answered: Option<Instant>,
    /// The route last ceased to work because it gave a link no paths, though it answered probes.
    pub has_failed_a_link: bool,
    /// How often every link has been told to leave the route.
    pub evictions: u64,
    /// How often the route has failed since it last worked.
    pub misses: u32,
    /// How often the route has recently gone from working to failed.
    flaps: u32,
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
    pub(crate) const fn new() -> Self {
        Self {
            state: RouteState::Unknown,
            has_worked: false,
            answered: None,
            has_failed_a_link: false,
            evictions: 0,
            misses: 0,
            flaps: 0,
            last_error: None,
            history: VecDeque::new(),
        }
    }

    /// Notes that a probe has crossed the route.
    pub fn succeed(&mut self, now: Instant) {
        let since = match self.state {
            RouteState::Works { since, .. } => since,
            _ => {
                self.note(WORKED.into(), now);
                now
            }
        };
        let checked = now;
        self.state = RouteState::Works { since, checked };
        self.has_worked = true;
        self.answered = Some(now);
        self.misses = 0;
    }

    /// Keeps links from choosing the route. Links that are on it stay.
    pub fn fail(&mut self, error: Error, now: Instant) {
        if let Some(trusted_from) = self.trusted_from() {
            if now >= trusted_from + PROBATION {
                self.flaps = 0;
            }
            self.flaps = self.flaps.saturating_add(1);
            self.has_failed_a_link = false;
        }
        if self.state != RouteState::Absent {
            self.state = RouteState::Failed { at: now };
        }
        self.note(error.to_string(), now);
        self.last_error = Some(error);
        self.misses = self.misses.saturating_add(1);
    }

    /// Fails the route, and tells the links that use it to leave.
    pub fn evict(&mut self, error: Error, now: Instant) {
        self.fail(error, now);
        self.evictions += 1;
    }

    /// Whether the route worked when it was last tried.
    pub fn works(&self) -> bool {
        matches!(self.state, RouteState::Works { .. })
    }

    /// Whether the route works, and a probe has crossed it at or after `time`.
    pub fn was_probed_after(&self, time: Instant) -> bool {
        matches!(self.state, RouteState::Works { checked, .. } if checked >= time)
    }

    /// Whether the route has flapped, and has yet to stay good for long enough.
    pub fn is_held(&self, now: Instant) -> bool {
        match self.trusted_from() {
            Some(time) => now < time,
            None => !self.hold().is_zero(),
        }
    }

    /// When the route's hold ends, or ended, if the route works.
    pub fn trusted_from(&self) -> Option<Instant> {
        match self.state {
            RouteState::Works { since, .. } => Some(since + self.hold()),
            _ => None,
        }
    }

    /// Whether the route works and is not held.
    pub fn is_trusted(&self, now: Instant) -> bool {
        self.works() && !self.is_held(now)
    }

    /// Why the route last failed.
    pub fn last_error(&self) -> Option<&Error> {
        self.last_error.as_ref()
    }

    /// The last few events, for an error message.
    pub fn history(&self, now: Instant) -> String {
        let age = |time| now.saturating_duration_since(time).as_secs();
        let events = self.history.iter();
        // A route has worked until the next event, so the time at which it began to would mislead.
        let events = events.map(|(time, what)| match what.as_str() {
            WORKED => WORKED.to_owned(),
            _ => format!("{what} ({} s ago)", age(*time)),
        });
        events.collect::<Vec<_>>().join(", then ")
    }

    /// Whether the route has ever worked or failed.
    pub fn was_tried(&self) -> bool {
        !self.history.is_empty()
    }

    /// The hold is nothing after one flap, then 1 s, 2 s, 4 s and so on.
    fn hold(&self) -> Duration {
        match self.flaps {
            0 | 1 => Duration::ZERO,
            flaps => MAX_HOLD.min(Duration::from_secs(1 << (flaps - 2).min(6))),
        }
    }

    /// Repeats are left out, so that retries do not push out the first cause.
    fn note(&mut self, what: String, now: Instant) {
        let since_it_worked = self.history.iter().rev();
        let mut since_it_worked = since_it_worked.take_while(|(_, event)| event != WORKED);
        if since_it_worked.any(|(_, event)| *event == what) {
            return;
        }
        if self.history.len() == REMEMBERED_EVENTS {
            self.history.pop_front();
        }
        self.history.push_back((now, what));
    }
}
