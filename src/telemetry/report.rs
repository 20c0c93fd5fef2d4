//! The status report of one process. `braid status --json` prints these fields under these names,
//! so none may be renamed or removed. Stored reports have them too, so a new one needs a default.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// The state of one process at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The process that made the report.
    pub process: Process,
    /// The program's name and its first arguments.
    pub command: String,
    /// The id that the scheduler or the launcher gave the job.
    pub job: Option<String>,
    /// When the report was made.
    #[serde(default)]
    pub unix_time: f64,
    /// Whether the process has written the report to a file by itself.
    #[serde(default)]
    pub is_stored: bool,
    /// Whether this is the report that the process stored at its end.
    #[serde(default)]
    pub has_ended: bool,
    /// The time since the engine started.
    pub uptime_seconds: f64,
    /// The NICs that the process may use.
    pub nics: Vec<Nic>,
    /// The traffic since the engine started, closed links included.
    pub totals: Vec<Total>,
    /// The peers that the process has a link with.
    pub peers: Vec<Peer>,
    /// How many listeners wait for their sender to connect.
    pub listeners: u32,
    /// How long the oldest of those listeners has waited.
    pub longest_listen_seconds: f64,
    /// The latest events, the oldest first.
    pub events: Vec<Event>,
    /// How many events of each kind there have been since the engine started.
    #[serde(default)]
    pub event_counts: BTreeMap<EventKind, u64>,
}

/// The identity of a process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// A random id, the same in every report that mentions the process.
    pub id: String,
    /// The host name.
    pub host: String,
    /// The pid in the process's own namespace, or 0 for a peer that has not answered yet.
    pub pid: u32,
    /// The rank that the launcher gave the process.
    pub rank: Option<u32>,
}

/// An RDMA port or an IP interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Nic {
    /// `ADAPTER:PORT`, or the interface's name.
    pub name: String,
    /// Verbs for a port, and TCP for an interface.
    pub transport: Transport,
    /// Why the NIC is unusable at present.
    pub problem: Option<String>,
    /// Whether `braid drain` keeps the process off the NIC.
    #[serde(default)]
    pub is_drained: bool,
    /// The driver's count of retransmissions on an RDMA port, for all processes that use it.
    pub port_retries: Option<u64>,
}

/// The traffic of one NIC, in one direction and on one transport.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Total {
    /// Whether this process sends or receives.
    pub direction: Direction,
    /// What carried the traffic.
    pub transport: Transport,
    /// The local NIC.
    pub nic: String,
    /// The traffic since the engine started.
    pub counts: Counts,
    /// The sum over the NIC's paths that are measured.
    pub times: Option<Times>,
}

/// Traffic counters, which only grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// Bytes that are replayed after a failover count again.
    pub bytes: u64,
    /// A striped message counts on its first path.
    pub messages: u64,
    /// At the sender: retransmitted TCP segments, and chunks that were replayed on another path.
    pub retries: u64,
    /// How often a link left because of a fault.
    pub failovers: u64,
    /// How often a link came back.
    pub failbacks: u64,
    /// How often a link replaced its streams or queue pairs because of a fault, and stayed.
    #[serde(default)]
    pub reconnections: u64,
    /// At the sender: how often a link tried the path, or more flows on it, and gained nothing.
    #[serde(default)]
    pub failed_trials: u64,
}

/// How the time has passed while links used a sending path. The three only grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Times {
    /// Some link had bytes on the wire, or queued for it.
    pub wire_seconds: f64,
    /// No link had, and the peer had not posted a receive or had not read what had arrived.
    pub peer_seconds: f64,
    /// No link had anything to send.
    pub application_seconds: f64,
}

/// What was measured of a sending path, or of one of its flows, while it was busy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    /// The delivery rate.
    pub bytes_per_second: f64,
    /// The mean time from handing a byte to the kernel or the adapter until it was acknowledged.
    pub delay_seconds: f64,
    /// The share of the packets that were lost. Only TCP tells.
    pub loss: Option<f64>,
    /// The reading's age when the report was made.
    pub seconds_ago: f64,
}

/// What the sending links have found a path to be, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    /// Nothing speaks against the path.
    Sound,
    /// The path delivers far less than it has before, than its siblings, or than its NICs can.
    Slow,
    /// The path loses packets, or keeps falling silent.
    Lossy,
}

/// Another process, and the links to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    /// The peer's identity.
    pub process: Process,
    /// The worst state of any link to the peer.
    pub state: PeerState,
    /// How many links send to the peer.
    pub sending_links: u32,
    /// How many links receive from the peer.
    pub receiving_links: u32,
    /// How many of those links use TCP, though a network joins the two hosts' RDMA ports.
    #[serde(default)]
    pub fallback_links: u32,
    /// The paths that are in use, were in use, or are standbys.
    pub paths: Vec<Path>,
    /// What this process is waiting for, by cause.
    pub stalls: Vec<Stall>,
}

/// The state of the links to a peer, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerState {
    /// Every link works.
    Ok,
    /// The peer has closed a link, or exited, with nothing in flight.
    Closed,
    /// A link is being set up.
    Connecting,
    /// A link is on worse paths than it has had, on slow or lossy ones, or on TCP between two RDMA
    /// hosts.
    Degraded,
    /// Requests wait, and no path is at fault.
    Waiting,
    /// Requests wait because no path works.
    Down,
    /// A link has failed.
    Failed,
}

/// One route to a peer, in one direction.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Path {
    /// Whether this process sends or receives.
    pub direction: Direction,
    /// What the path runs on.
    pub transport: Transport,
    /// This process's end.
    pub local: End,
    /// The peer's end.
    pub remote: End,
    /// Whether the path works and is in use.
    pub state: PathState,
    /// Whether the path is down, and was a standby when it died.
    #[serde(default)]
    pub is_lost_standby: bool,
    /// How many links use the path.
    pub links: u32,
    /// What the path has carried.
    pub counts: Counts,
    /// Why the path is down.
    pub problem: Option<String>,
    /// `None` unless this process sends on the path and has measured it lately, or avoids it.
    pub condition: Option<Condition>,
    /// The latest reading of all links on the path together, under the same proviso.
    pub reading: Option<Reading>,
    /// How many of the path's flows have a current reading.
    #[serde(default)]
    pub measured_flows: u32,
    /// The readings of a few of those flows, the slowest first.
    #[serde(default)]
    pub slowest_flows: Vec<Reading>,
    /// `None` unless this process has sent on the path to another host.
    pub times: Option<Times>,
}

/// One end of a path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct End {
    /// Empty where the kernel chose an interface that the settings leave out.
    pub nic: String,
    /// Empty within one machine.
    pub address: String,
}

/// The state of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PathState {
    /// The path works, and a link uses it.
    Active,
    /// The path is in use, and what is sent on it is not acknowledged.
    Silent,
    /// The path has failed, or has failed its probe.
    Down,
    /// The path works, but has flapped and must stay good for a while.
    Held,
    /// The path works, but a link has left it because it was slow or lossy, and no link uses it.
    Avoided,
    /// No link uses the path, and it is available for failover.
    Standby,
    /// No link uses the path, since an operator has drained one of its NICs.
    Drained,
    /// The peer has exited.
    Closed,
}

/// A wait for the peer, by all the links that have the same cause.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    /// Whether this process sends or receives.
    pub direction: Direction,
    /// Why the links wait.
    pub cause: Cause,
    /// How many links wait.
    pub links: u32,
    /// The longest wait among those links.
    pub seconds: f64,
    /// The error of the link that has waited longest, or the history of its routes.
    pub detail: Option<String>,
}

/// Why a link waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// The network works, and the peer has not made the matching call.
    PeerHasNotPosted,
    /// Both have posted, and no fault is known: a path or a copy is very slow.
    InTransit,
    /// The peer's host answers, and the peer's process does not run.
    PeerStopped,
    /// The link's set-up has not finished.
    Connecting,
    /// The link's path is down, and no other works yet.
    PathDown,
    /// The link has failed, and the host has not closed it.
    Failed,
}

/// Something that has happened to a link, a standby or the process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// The event's age when the report was made.
    pub seconds_ago: f64,
    /// What has happened.
    pub kind: EventKind,
    /// Whether this process sends or receives.
    pub direction: Direction,
    /// The link's other end. It is empty for an error, whose detail names the peer.
    pub peer: Process,
    /// The paths, and the cause.
    pub detail: String,
}

/// The kind of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    /// The link left its routes because of a fault.
    Failover,
    /// The link got new paths on the same routes because of a fault.
    Reconnection,
    /// The link returned to better paths.
    Failback,
    /// The link left a NIC that an operator has drained.
    Drain,
    /// Requests have waited because no path worked.
    Outage,
    /// The link has to use TCP between two RDMA hosts.
    Fallback,
    /// The link's path is slow or lossy, and it has no other.
    SlowPath,
    /// A standby has died.
    LostStandby,
    /// A call has failed.
    Error,
}

/// The direction of a link, as this process sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    /// To the peer.
    Send,
    /// From the peer.
    Receive,
}

/// What carries the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Transport {
    /// RDMA, on InfiniBand or RoCE.
    Verbs,
    /// TCP.
    Tcp,
    /// Shared memory within a machine.
    Shm,
    /// Copies from GPU to GPU within a machine.
    CudaIpc,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.bytes = self.bytes.saturating_add(more.bytes);
        self.messages = self.messages.saturating_add(more.messages);
        self.retries = self.retries.saturating_add(more.retries);
        self.failovers = self.failovers.saturating_add(more.failovers);
        self.failbacks = self.failbacks.saturating_add(more.failbacks);
        self.reconnections = self.reconnections.saturating_add(more.reconnections);
        self.failed_trials = self.failed_trials.saturating_add(more.failed_trials);
    }
}

impl AddAssign for Times {
    fn add_assign(&mut self, more: Self) {
        self.wire_seconds += more.wire_seconds;
        self.peer_seconds += more.peer_seconds;
        self.application_seconds += more.application_seconds;
    }
}

impl Peer {
    /// A peer with no link.
    pub fn new(process: Process) -> Self {
        Self {
            process,
            state: PeerState::Ok,
            sending_links: 0,
            receiving_links: 0,
            fallback_links: 0,
            paths: Vec::new(),
            stalls: Vec::new(),
        }
    }
}

impl Path {
    /// A standby that has carried nothing, between this process's end and the peer's.
    pub fn new(direction: Direction, transport: Transport, (local, remote): (End, End)) -> Self {
        Self {
            direction,
            transport,
            local,
            remote,
            state: PathState::Standby,
            is_lost_standby: false,
            links: 0,
            counts: Counts::default(),
            problem: None,
            condition: None,
            reading: None,
            measured_flows: 0,
            slowest_flows: Vec::new(),
            times: None,
        }
    }

    /// The path's condition, if that is slow or lossy.
    pub fn impairment(&self) -> Option<Condition> {
        self.condition.filter(|&it| it != Condition::Sound)
    }
}

impl Condition {
    /// The name that the JSON uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sound => "sound",
            Self::Slow => "slow",
            Self::Lossy => "lossy",
        }
    }
}

impl Transport {
    /// The name that the JSON uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
            Self::Shm => "shm",
            Self::CudaIpc => "cuda-ipc",
        }
    }
}

impl EventKind {
    /// The name that the JSON uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Failover => "failover",
            Self::Reconnection => "reconnection",
            Self::Failback => "failback",
            Self::Drain => "drain",
            Self::Outage => "outage",
            Self::Fallback => "fallback",
            Self::SlowPath => "slow_path",
            Self::LostStandby => "lost_standby",
            Self::Error => "error",
        }
    }

    /// Whether the event shows that something has gone wrong.
    pub fn is_fault(self) -> bool {
        !matches!(self, Self::Failback | Self::Drain)
    }

    /// The counts in words, as in "2 failovers, 1 lost standby".
    pub fn list(counts: &BTreeMap<Self, u64>) -> String {
        let counted = |(kind, &count): (&Self, &u64)| {
            let (name, ending) = (
                kind.name().replace('_', " "),
                if count == 1 { "" } else { "s" },
            );
            format!("{count} {name}{ending}")
        };
        Vec::from_iter(counts.iter().map(counted)).join(", ")
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.rank, self.pid) {
            (Some(rank), _) => write!(f, "rank {rank} on {}", self.host),
            (None, 0) => f.write_str(&self.host),
            (None, pid) => write!(f, "pid {pid} on {}", self.host),
        }
    }
}
