//! What an operator can see of a running process.

pub mod report;
pub mod report_file;
pub mod trace;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use parking_lot::Mutex;

use self::report::{Counts, Direction, Event, Process, Total, Transport};
use crate::protocol::handshake::{ProcessId, Side};
use crate::protocol::info::Fabric;
use crate::sys::process;

/// Describes this process for reports and traces.
pub fn identify(id: ProcessId) -> Process {
    Process {
        id: name_of(id),
        host: process::host_name(),
        pid: std::process::id(),
        rank: process::launcher_rank(),
    }
}

pub fn name_of(process: ProcessId) -> String {
    format!("{:016x}", u64::from_le_bytes(process))
}

impl From<Fabric> for Transport {
    fn from(fabric: Fabric) -> Self {
        match fabric {
            Fabric::InfiniBand | Fabric::RoCE => Self::Verbs,
            Fabric::Ip => Self::Tcp,
            Fabric::Local => Self::Shm,
        }
    }
}

impl From<Side> for Direction {
    fn from(side: Side) -> Self {
        match side {
            Side::Sending => Self::Send,
            Side::Receiving => Self::Receive,
        }
    }
}

const MAX_EVENTS: usize = 32;

/// The traffic totals and recent events of a process, which outlive its links.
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
