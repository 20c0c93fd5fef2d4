//! What an operator can see of a running process.

mod history;
pub mod report;
pub mod report_file;
pub mod stored;
pub mod trace;

use std::ops::AddAssign;
use std::time::Instant;

pub use history::{History, SUMMARY, note_error};

use self::report::{Condition, Counts, Direction, Process, Reading, Times, Transport};
use crate::protocol::handshake::{ProcessId, Side};
use crate::protocol::info::Fabric;
use crate::protocol::shared_meter::RouteTimes;
use crate::protocol::{link, meter};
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

/// Tells the files of processes apart, on a file system that many hosts share.
fn file_stem(Process { id, host, pid, .. }: &Process) -> String {
    let is_plain = |c: &char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.');
    let host: String = host.chars().take(64).filter(is_plain).collect();
    format!("{host}-{pid}-{}", &id[..8])
}

/// Describes a measurement that ended at `time`.
pub fn reading_of((time, reading): (Instant, meter::Reading)) -> Reading {
    Reading {
        bytes_per_second: reading.rate,
        delay_seconds: reading.delay.as_secs_f64(),
        loss: reading.loss,
        seconds_ago: time.elapsed().as_secs_f64(),
    }
}

impl From<RouteTimes> for Times {
    fn from(times: RouteTimes) -> Self {
        Self {
            wire_seconds: times.busy.as_secs_f64(),
            peer_seconds: times.waiting_for_peer.as_secs_f64(),
            application_seconds: times.idle.as_secs_f64(),
        }
    }
}

impl From<link::Condition> for Condition {
    fn from(condition: link::Condition) -> Self {
        match condition {
            link::Condition::Sound => Self::Sound,
            link::Condition::Slow => Self::Slow,
            link::Condition::Lossy => Self::Lossy,
        }
    }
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

/// What a route or a NIC has carried, and how its time has passed.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub counts: Counts,
    pub times: Option<Times>,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.counts += more.counts;
        if let Some(times) = more.times {
            *self.times.get_or_insert_default() += times;
        }
    }
}

impl From<Counts> for Usage {
    fn from(counts: Counts) -> Self {
        Self {
            counts,
            times: None,
        }
    }
}
