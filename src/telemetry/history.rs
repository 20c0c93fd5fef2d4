//! The traffic totals and the events of an engine, which outlive its links.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;

use super::Usage;
use super::report::{Direction, Event, EventKind, Peer, PeerState, Process, Total, Transport};
use super::trace::{Recorder, Track};
use crate::error::Error;
use crate::sys::fork::PerProcess;

/// The log target of the summary, which the limit on warnings must not drop.
pub const SUMMARY: &str = "braid::summary";
const MAX_EVENTS: usize = 32;
const MAX_DETAIL_CHARS: usize = 600;
const MAX_CLOSED_PEERS: usize = 256;

/// The running engine's history, for errors that are reported where no engine is at hand.
static CURRENT: PerProcess<Mutex<Weak<History>>> = PerProcess::new();

pub struct History {
    totals: Mutex<BTreeMap<(Direction, Transport, String), Usage>>,
    events: Mutex<Events>,
    /// The peers whose links were in trouble when they closed, by id and direction.
    closed_peers: Mutex<BTreeMap<(String, Direction), Peer>>,
    /// Notified when the stored report would change for more than its counts.
    pub changed: event_listener::Event,
    track: Track,
    /// What the summary says of the stored report.
    whereabouts: String,
}

#[derive(Default)]
struct Events {
    recent: VecDeque<(Instant, Event)>,
    counts: BTreeMap<EventKind, u64>,
    first_fault: Option<(SystemTime, Event)>,
    /// Whether the last summary has covered every fault.
    is_summarised: bool,
}

/// Records an error that the host or the application is given. The first one also brings the
/// summary, since many programs abort at once.
pub fn note_error(error: &Error) {
    let Some(history) = CURRENT.get().lock().upgrade() else {
        return;
    };
    let (kind, detail) = (EventKind::Error, clipped(&error.to_string()));
    // A failed link gives its error to every later call.
    let is_same = |(_, it): &(_, Event)| it.kind == kind && it.detail == detail;
    if history.events.lock().recent.iter().any(is_same) {
        return;
    }
    history.track.mark(kind.name(), Instant::now(), &detail);
    history.note(kind, Direction::Send, Process::default(), &detail);
    if history.errors() == 1 {
        history.summarise();
    }
}

impl History {
    pub fn start(recorder: &Recorder, stored_report: Option<&std::path::Path>) -> Arc<Self> {
        let history = Arc::new(Self {
            totals: Mutex::default(),
            events: Mutex::default(),
            closed_peers: Mutex::default(),
            changed: event_listener::Event::new(),
            track: recorder.track(|| "process".into()),
            whereabouts: match stored_report {
                Some(directory) => format!("braid status --from {directory:?} tells more"),
                None => "BRAID_REPORT_DIR keeps a full report".into(),
            },
        });
        *CURRENT.get().lock() = Arc::downgrade(&history);
        history
    }

    pub fn count(&self, direction: Direction, transport: Transport, nic: String, usage: Usage) {
        let mut totals = self.totals.lock();
        *totals.entry((direction, transport, nic)).or_default() += usage;
    }

    pub fn note(&self, kind: EventKind, direction: Direction, peer: Process, detail: &str) {
        let event = Event {
            seconds_ago: 0.0,
            kind,
            direction,
            peer,
            detail: clipped(detail),
        };
        let mut events = self.events.lock();
        *events.counts.entry(kind).or_default() += 1;
        if kind.is_fault() {
            (events.first_fault).get_or_insert_with(|| (SystemTime::now(), event.clone()));
            events.is_summarised = false;
        }
        if events.recent.len() == MAX_EVENTS {
            events.recent.pop_front();
        }
        events.recent.push_back((Instant::now(), event));
        drop(events);
        self.changed.notify(usize::MAX);
    }

    /// Keeps the state of a link that closes, unless another link has stood for that peer already.
    pub fn keep_closed(&self, id: String, direction: Direction, describe: impl FnOnce() -> Peer) {
        let key = (id, direction);
        let is_wanted = |peers: &BTreeMap<_, Peer>| {
            let known = peers.get(&key);
            known.map_or(peers.len() < MAX_CLOSED_PEERS, |it| it.stalls.is_empty())
        };
        if is_wanted(&self.closed_peers.lock()) {
            let peer = describe();
            self.closed_peers.lock().insert(key, peer);
            self.changed.notify(usize::MAX);
        }
    }

    pub fn has_closed_a_waiting_link(&self) -> bool {
        (self.closed_peers.lock().values())
            .any(|peer| peer.state > PeerState::Degraded && peer.state != PeerState::Failed)
    }

    pub fn closed_peers(&self) -> Vec<Peer> {
        self.closed_peers.lock().values().cloned().collect()
    }

    pub fn totals(&self) -> Vec<Total> {
        let totals = self.totals.lock().clone().into_iter();
        let total = |((direction, transport, nic), Usage { counts, times })| Total {
            direction,
            transport,
            nic,
            counts,
            times,
        };
        totals.map(total).collect()
    }

    pub fn events(&self) -> Vec<Event> {
        let aged = |(time, event): &(Instant, Event)| Event {
            seconds_ago: time.elapsed().as_secs_f64(),
            ..event.clone()
        };
        self.events.lock().recent.iter().map(aged).collect()
    }

    pub fn counts(&self) -> BTreeMap<EventKind, u64> {
        self.events.lock().counts.clone()
    }

    pub fn errors(&self) -> u64 {
        let counts = &self.events.lock().counts;
        counts.get(&EventKind::Error).copied().unwrap_or(0)
    }

    /// Logs what has gone wrong, if anything has since the last summary.
    pub fn summarise(&self) {
        let mut events = self.events.lock();
        let Some((time, first)) = events.first_fault.clone() else {
            return;
        };
        if std::mem::replace(&mut events.is_summarised, true) {
            return;
        }
        let counts = EventKind::list(&events.counts);
        drop(events);
        let mut text = format!(
            "summary: this rank has met {counts}. The first fault came at {}",
            humantime::format_rfc3339_seconds(time)
        );
        if !first.peer.id.is_empty() {
            text += &format!(", on a link with {}", first.peer);
        }
        let mut left = self.totals();
        left.retain(|total| total.counts.failovers > 0);
        let mut left: Vec<_> = left.into_iter().map(|total| total.nic).collect();
        left.sort();
        left.dedup();
        if !left.is_empty() {
            text += &format!(". Links have left {}", left.join(", "));
        }
        log::warn!(target: SUMMARY, "{text}. {}", self.whereabouts);
    }
}

fn clipped(detail: &str) -> String {
    detail.chars().take(MAX_DETAIL_CHARS).collect()
}
