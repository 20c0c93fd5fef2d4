//! The control messages that two processes exchange over their [control channel](super::control_channel).

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ExportId;
use super::handshake::{ListenerToken, Refusal};
use super::info::PeerInfo;
use super::migration::{Commit, RecvWatermark, Resume};
use super::route::{NicSet, Route};
use crate::error::{Error, Fault, Scope};

/// The sender numbers its links to a peer.
pub type LinkId = u64;
/// Numbers the path sets that a link proposes, from 1.
pub type Epoch = u64;

/// A control message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// A process's NICs and addresses, sent first and again whenever they change.
    PeerInfo(PeerInfo),
    /// Carries nothing, but only a running process acknowledges it.
    Heartbeat,
    /// Asks the receiver for a queue pair on a route, to become that route's control path.
    Probe {
        /// Pairs the probe with its answers.
        number: u64,
        /// The route to probe.
        route: Route,
        /// The sender's queue pair.
        offer: RdmaOffer,
        /// The probe's first queue pair is silent, and this one is tried beside it.
        is_further: bool,
    },
    /// The receiver has begun or ceased to wait for the network, or for firmware that hangs.
    Probing {
        /// The probe's number.
        number: u64,
        /// Whether the time from now on counts as the route's silence.
        is_silent: bool,
    },
    /// The answer to a probe.
    Probed {
        /// The probe's number.
        number: u64,
        /// The receiver's queue pair, or why it has none.
        answer: Result<RdmaOffer, Refusal>,
    },
    /// The sender has closed that route's control path.
    Retire(Route),
    /// The sender has found a standby dead, or no longer misses it.
    Standby {
        /// The standby's route.
        route: Route,
        /// Whether the standby is dead.
        is_lost: bool,
    },
    /// The receiver asks whether every link would have a path if it drained these NICs.
    DrainQuery {
        /// Pairs the query with its answer.
        number: u64,
        /// The receiver's NICs.
        nics: NicSet,
    },
    /// The sender's answer.
    DrainAnswer {
        /// The query's number.
        number: u64,
        /// Whether every link has a route that avoids the NICs and has just passed a probe.
        has_path: bool,
    },
    /// The first message of a link.
    Open {
        /// The new link's number.
        link: LinkId,
        /// The token from the listener's handle.
        token: ListenerToken,
    },
    /// A message about one link.
    Link(LinkId, LinkMessage),
}

/// A control message about one link. Those up to `SenderClosed` come from the sender, and the rest
/// from the receiver.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LinkMessage {
    /// Proposes new paths. The sender goes on using its old ones until it commits.
    Propose(Proposal),
    /// Takes the last proposal back.
    Withdraw,
    /// The sender's writes do not complete, so it asks whether their packets arrive.
    QueryPsn(Epoch),
    /// The sender finds its paths slow or lossy, so it asks what else the receiver's NICs carry.
    /// The answer repeats the number of the sender's check.
    CountNics(Epoch, u32),
    /// The link stays where its trials have taken it, which counts as a migration for that reason.
    TrialKept(Reason),
    /// The sender has fenced its old paths, and moves to those of that epoch.
    Commit(Epoch, Commit),
    /// The sender has deregistered GPU memory that it had exported.
    Unshare(ExportId),
    /// The message of that number is coming, for a receiver that posts only on demand.
    Announce(u64),
    /// What has held up the sender's messages for a while, or that nothing does any more.
    BlockedReason(Option<BlockedReason>),
    /// Asks for an eager window, or gives a part of it back.
    AskWindow {
        /// The most blocks that the sender uses until the answer. It is no more than it was granted.
        keeps: u32,
        /// The blocks that it would like.
        wants: u32,
    },
    /// The sender's last message.
    SenderClosed {
        /// Why the link failed, if it did.
        error: Option<Refusal>,
        /// Set if a send that was reported done may not have arrived.
        commit: Option<Commit>,
        /// How many eager messages the receiver's kernel has taken, if there is no commit.
        eager: u64,
    },

    /// The answer to the proposal of that epoch.
    Answer(Epoch, Result<Acceptance, Reject>),
    /// The receiver has fenced its old paths, and the sender may use those of that epoch.
    Resume(Epoch, Resume),
    /// The state of the receiver's end of the paths.
    Report(Epoch, Report),
    /// The packet sequence number that each of the receiver's queue pairs expects next.
    Psns(Epoch, Vec<u32>),
    /// The answer to [`LinkMessage::CountNics`].
    NicCounts(Epoch, u32, NicCounts),
    /// The answer to [`LinkMessage::AskWindow`]: the blocks that the sender may use.
    Window(u32),
    /// How many eager messages the receiver has released, for a sender that may read no stream.
    Credit(u64),
    /// Whether exported memory is mapped. An error says that mapping it failed, or that it has been
    /// unmapped.
    Mapped(ExportId, Result<(), Refusal>),
    /// The receiver's process is exiting with the link open, and its acknowledgements of these
    /// messages may be lost with it.
    Exiting(RecvWatermark),
    /// The receiver's last message.
    ReceiverClosed {
        /// Why the link failed, if it did.
        error: Option<Refusal>,
        /// The slots whose messages had not arrived. All other granted ones had.
        unfilled: Vec<u64>,
        /// How many eager messages had arrived. A worker may have written one during a fence.
        eager: u64,
    },
}

/// The path set that a sender wants to move to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proposal {
    /// The path set's number.
    pub epoch: Epoch,
    /// The route of each rail. All are of one transport.
    pub routes: Vec<Route>,
    /// On RDMA, the sender's end of each rail.
    pub offers: Vec<RdmaOffer>,
    /// See [`Striping::maps`](super::Striping::maps).
    pub maps: bool,
    /// Why the link moves.
    pub how: MigrationInfo,
}

/// Lets both ends report a migration alike. It changes nothing in the migration itself.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct MigrationInfo {
    /// What started the migration.
    pub reason: Reason,
    /// The new paths are worse than some that the link has had, or are TCP in place of RDMA.
    pub is_detour: bool,
}

/// What started a migration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    /// The link has no paths yet.
    #[default]
    SetUp,
    /// The paths in use have failed, and the link takes other routes.
    Failover,
    /// The paths in use have failed, and the link gets new ones on the same routes.
    Reconnection,
    /// An operator has drained a NIC of the paths in use.
    Drain,
    /// Better routes work.
    Failback,
    /// The link tries other routes or flows, or undoes such a trial.
    Trial,
}

/// What the NICs at one end of a path set have carried, for all processes of their host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NicCounts {
    /// When the counters were read, by the system clock.
    pub time: Duration,
    /// How long it took to read the counters. The sender takes this off the round trip.
    pub counting_time: Duration,
    /// The counts of each rail's NIC, if it has any.
    pub rails: Vec<Option<NicTraffic>>,
}

/// The bytes that a NIC has carried.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NicTraffic {
    /// The bytes that have left the host.
    pub sent: u64,
    /// The bytes that have reached the host.
    pub received: u64,
}

/// What holds up a message that both ends have posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BlockedReason {
    /// The link has no working paths.
    PathDown,
    /// The paths work, and are carrying it or the messages before it.
    InTransit,
}

/// The receiver's consent to a proposal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Acceptance {
    /// What the receiver has, and so need not be told in the commit.
    pub seen: RecvWatermark,
    /// The receiver's buffers may be on a GPU, so over TCP it needs a bulk stream and takes no eager
    /// message.
    pub stages: bool,
    /// The receiver is short of descriptors, and asks for the control and inline streams on one socket.
    pub wants_single_socket: bool,
    /// On RDMA, the receiver's end of each rail.
    pub endpoints: Vec<RdmaEndpoint>,
}

/// Why a receiver turns a proposal down.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reject {
    /// The receiver holds GPU memory that cannot travel over streams.
    NeedsRdma(Refusal),
    /// The receiver could not open its end of the paths.
    Failed(Refusal),
    /// A standby adapter cannot reach the receiver's memory.
    Denied(Denial),
}

impl Reject {
    /// The answer of a receiver that met this error while it opened its end of the paths.
    pub fn of(error: &Error) -> Self {
        match error.scope() {
            Scope::Access => Self::Denied(error.into()),
            _ => Self::Failed(error.into()),
        }
    }
}

/// The state of the receiver's end of a path set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// Nothing is wrong.
    Flowing,
    /// What the receiver sent has gone unacknowledged for this long.
    Stalled(Duration),
    /// A path has failed.
    Broken(Refusal),
    /// An adapter that may be a standby cannot reach its host's memory.
    Denied(Denial),
}

/// An access error that the receiver has met.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Denial {
    cause: Refusal,
    /// The adapter at fault is the sender's, which has refused a grant.
    is_at_sender: bool,
    rail: Option<u8>,
}

impl From<&Error> for Denial {
    fn from(error: &Error) -> Self {
        Self {
            cause: error.into(),
            is_at_sender: error.fault() != Fault::Local,
            rail: error.rail(),
        }
    }
}

impl Denial {
    /// The error as the sender sees it.
    pub fn at_sender(&self) -> Error {
        let fault = if self.is_at_sender {
            Fault::Local
        } else {
            Fault::Remote
        };
        let error = Error::new(fault, format!("at the receiver {}", self.cause.reason()));
        error
            .scoped(Scope::Access)
            .on_rail(self.rail.map(usize::from))
    }
}

impl Report {
    /// The report of a path's fault.
    pub fn of(fault: &Error) -> Self {
        match fault.scope() {
            Scope::Access => Self::Denied(fault.into()),
            _ => Self::Broken(fault.into()),
        }
    }
}

/// One end of a rail's queue pairs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RdmaEndpoint {
    /// The port's local identifier, on InfiniBand.
    pub lid: u16,
    /// The port's active MTU, as an `ibv_mtu`.
    pub mtu: u32,
    /// The queue pairs, which the two ends pair up in order.
    pub queue_pairs: Vec<QueuePairId>,
}

/// What a peer needs to connect to a queue pair.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct QueuePairId {
    /// The queue pair number.
    pub number: u32,
    /// The first packet sequence number that it sends.
    pub first_packet: u32,
    /// On RoCE v2 this sets the UDP source port, which switches hash. Both ends use the sender's.
    pub flow_label: u32,
    /// The vendor and options of enhanced connection establishment.
    pub ece: Option<(u32, u32)>,
}

/// The end of a rail or of a control path that one process offers the other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RdmaOffer {
    /// The offering process's queue pairs.
    pub endpoint: RdmaEndpoint,
    /// The service level that both ends use.
    pub service_level: u8,
    /// The traffic class that both ends use.
    pub traffic_class: u8,
    /// Whether both ends let their adapters place all writes out of order.
    pub out_of_order: bool,
    /// Where the peer may write: the ring of grants on a link's first rail, or a control path's page.
    pub window: Window,
}

/// Registered memory that a peer may write.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Window {
    /// Its first byte.
    pub address: u64,
    /// Its remote key.
    pub key: u32,
}
