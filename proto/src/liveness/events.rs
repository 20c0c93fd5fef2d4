//! What the peer session tells [`Liveness`](super::Liveness), and what it is told to do.

use std::time::Duration;

/// What a control path runs over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    /// A TCP connection or a Unix socket.
    Stream,
    /// An RDMA queue pair.
    QueuePair,
}

/// Something that the peer session has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A control path was added. The first stream establishes the session.
    PathOpened(Carrier),
    /// A control path has broken, or has been discarded.
    PathClosed(Carrier),
    /// A control path or the exit watch has ended with a FIN.
    HangUp,
    /// The peer session for the other direction has found that the peer exited.
    ExitSeenElsewhere,
    /// A packet has come on a control path.
    PacketReceived,
    /// The control paths may all be hashed to a dead path: the receiver has lost contact, or a probe
    /// of a silent route waits for them. A new stream is cheaper than the wait for a check.
    StreamsInDoubt,
    /// The peer's info has come.
    InfoReceived,
    /// A control message has been posted.
    MessageSent,
    /// The peer's process has acknowledged control messages.
    MessagesAcknowledged {
        /// No message is left unacknowledged.
        all: bool,
    },
    /// The peer's kernel or adapter has acknowledged the latest [`Action::Ping`] on some path.
    PingAnswered(Carrier),
    /// A kernel has accepted a connection of the connect probe.
    ProbeAccepted,
    /// The connect probe is over, with the best outcome of all its connections.
    ProbeFinished(ProbeOutcome),
    /// The peer's kernel has acknowledged the hello on a session's first connection.
    HelloDelivered,
    /// A connection that had reported [`Event::HelloDelivered`] has been answered or has failed.
    HelloFinished,
    /// Whether the session now has any link.
    HasLinks(bool),
    /// The round trips to the peer have been measured. Each is zero on a LAN.
    Distances {
        /// That of the nearest route, on which a message arrives first.
        nearest: Duration,
        /// That of the farthest route, which may be the only one that works.
        farthest: Duration,
    },
}

/// What a connect probe found at one address. A greater outcome overrides a lesser one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProbeOutcome {
    /// Nothing answered.
    Silent,
    /// The connection was refused, or whoever listens there does not know the session.
    Refused,
    /// The connection could not be attempted, or was cut off, as it is while a process exits.
    Interrupted,
    /// The peer's process answered.
    Alive,
}

/// What the peer session has to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send a packet on each such control path, and report [`Event::PingAnswered`].
    Ping(Carrier),
    /// Post a heartbeat, which only a running process acknowledges.
    SendHeartbeat,
    /// Connect to the peer's listeners, and report [`Event::ProbeFinished`]. A connection that has
    /// been accepted waits for its answer without limit, since the peer may be stopped.
    ConnectProbe {
        /// Selects the pairs of addresses; see [`crate::route::rotation::choose`].
        attempt: usize,
        /// Try the pairs that `attempt` leaves out, and not those that it selects.
        left_out: bool,
        /// How long a kernel may take to accept a connection.
        connect_timeout: Duration,
    },
    /// End the session, since the peer has exited.
    DeclareExited,
    /// End the session, which has had no link and no contact for the peer timeout.
    DeclareLost,
}
