//! The traffic totals and recent events of a process, which outlive its links.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use parking_lot::Mutex;

use super::report::{Counts, Direction, Event, Total, Transport};

const MAX_EVENTS: usize = 32;

#[derive(Default)]
pub struct History {
    totals: Mutex<BTreeMap<(Direction, Transport, String), Counts>>,
    events: Mutex<VecDeque<(Instant, Event)>>,
}

impl History {
    pub fn count(&self, direction: Direction, transport: Transport, nic: String, counts: Counts) {
        let mut totals = self.totals.lock();
        *totals.entry((direction, transport, nic)).or_default() += counts;
    }

    pub fn note(&self, event: Event) {
        let mut events = self.events.lock();
        if events.len() == MAX_EVENTS {
            events.pop_front();
        }
        events.push_back((Instant::now(), event));
    }

    pub fn totals(&self) -> Vec<Total> {
        let totals = self.totals.lock().clone().into_iter();
        let total = |((direction, transport, nic), counts)| Total {
            direction,
            transport,
            nic,
            counts,
        };
        totals.map(total).collect()
    }

    pub fn events(&self) -> Vec<Event> {
        let aged = |(time, event): &(Instant, Event)| Event {
            seconds_ago: time.elapsed().as_secs_f64(),
            ..event.clone()
        };
        self.events.lock().iter().map(aged).collect()
    }
}
