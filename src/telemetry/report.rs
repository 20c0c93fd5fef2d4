//! The status report of one process. `braid status --json` prints these fields under these names,
//! so none may be renamed or removed.

use std::fmt;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub process: Process,
    /// The program's name and its first arguments.
    pub command: String,
    pub uptime_seconds: f64,
    pub nics: Vec<Nic>,
    /// The traffic since the engine started, closed links included.
    pub totals: Vec<Total>,
    pub peers: Vec<Peer>,
    /// How many listeners wait for their sender to connect.
    pub listeners: u32,
    pub longest_listen_seconds: f64,
    /// The latest events, the oldest first.
    pub events: Vec<Event>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// A random id, the same in every report that mentions the process.
    pub id: String,
    pub host: String,
    /// The pid in the process's own namespace, or 0 for a peer that has not answered yet.
    pub pid: u32,
    /// The rank that the launcher gave the process.
    pub rank: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    pub transport: Transport,
    /// Why the NIC is unusable at present.
    pub problem: Option<String>,
    /// The driver's count of retransmissions on an RDMA port, for all processes that use it.
    pub port_retries: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Total {
    pub direction: Direction,
    pub transport: Transport,
    /// The local NIC.
    pub nic: String,
    pub counts: Counts,
}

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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub process: Process,
    pub state: PeerState,
    pub sending_links: u32,
    pub receiving_links: u32,
    /// The paths that are in use, were in use, or are standbys.
    pub paths: Vec<Path>,
    pub stalls: Vec<Stall>,
}

/// The worst state of any link to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerState {
    Ok,
    /// The peer has closed a link, or exited, with nothing in flight.
    Closed,
    Connecting,
    /// A link is on worse paths than it has had, or on TCP between two RDMA hosts.
    Degraded,
    /// Requests wait, and no path is at fault.
    Waiting,
    Down,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Path {
    pub direction: Direction,
    pub transport: Transport,
    pub local: End,
    pub remote: End,
    pub state: PathState,
    /// How many links use the path.
    pub links: u32,
    pub counts: Counts,
    /// Why the path is down.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct End {
    /// Empty where the kernel chose an interface that the settings leave out.
    pub nic: String,
    /// Empty within one machine.
    pub address: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PathState {
    Active,
    /// The path is in use, and what is sent on it is not acknowledged.
    Silent,
    Down,
    /// The path works, but has flapped and must stay good for a while.
    Held,
    Standby,
    /// The peer has exited.
    Closed,
}

/// A wait for the peer, by all the links that have the same cause.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    pub direction: Direction,
    pub cause: Cause,
    pub links: u32,
    /// The longest wait among those links.
    pub seconds: f64,
    /// The error of the link that has waited longest, or the history of its routes.
    pub detail: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// The network works, and the peer has not made the matching call.
    PeerHasNotPosted,
    /// Both have posted, and no fault is known: a path or a copy is very slow.
    InTransit,
    /// The peer's host answers, and the peer's process does not run.
    PeerStopped,
    Connecting,
    PathDown,
    /// The link has failed, and the host has not closed it.
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub seconds_ago: f64,
    pub kind: EventKind,
    pub direction: Direction,
    pub peer: Process,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Failover,
    Failback,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    Send,
    Receive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Transport {
    Verbs,
    Tcp,
    Shm,
    CudaIpc,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.bytes = self.bytes.saturating_add(more.bytes);
        self.messages = self.messages.saturating_add(more.messages);
        self.retries = self.retries.saturating_add(more.retries);
        self.failovers = self.failovers.saturating_add(more.failovers);
        self.failbacks = self.failbacks.saturating_add(more.failbacks);
    }
}

impl Transport {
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
    pub fn name(self) -> &'static str {
        match self {
            Self::Failover => "failover",
            Self::Failback => "failback",
        }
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
