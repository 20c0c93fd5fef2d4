//! What two related processes say to each other by [mail](super::control_channel).

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ExportId;
use super::handshake::{ListenerToken, Refusal};
use super::info::PeerInfo;
use super::migration::{Commit, RecvWatermark, Resume};
use super::route::Route;

/// The sender numbers its links to a peer.
pub type LinkId = u64;
/// Numbers the sets of paths that a link proposes, from 1.
pub type Epoch = u64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    PeerInfo(PeerInfo),
    /// Says nothing, but only a running process acknowledges it.
    Heartbeat,
    /// Asks the receiver for a queue pair on that route, to become its control path.
    Probe {
        number: u64,
        route: Route,
        offer: RdmaOffer,
    },
    /// The receiver has made the queue pair, and waits for the network from now on.
    Probing {
        number: u64,
    },
    Probed {
        number: u64,
        answer: Result<RdmaOffer, Refusal>,
    },
    /// The sender has let go of that route's control path.
    Retire(Route),
    /// The first word of a link.
    Open {
        link: LinkId,
        token: ListenerToken,
    },
    Link(LinkId, LinkMessage),
}

/// About one link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LinkMessage {
    /// From the sender, which goes on using its old paths until it commits.
    Propose(Proposal),
    Withdraw,
    /// Its writes do not complete. It asks whether their packets arrive.
    QueryPsn(Epoch),
    Commit(Epoch, Commit),
    /// It has deregistered memory that it offered.
    Unshare(ExportId),
    /// The message of that number is coming, for a receiver that posts only on demand.
    Announce(u64),
    /// What has kept its messages for a while, or that nothing does any more.
    BlockedReason(Option<BlockedReason>),
    /// Nothing follows it.
    SenderClosed {
        error: Option<Refusal>,
        /// Set if a send that was reported done may not have arrived.
        account: Option<Commit>,
    },

    /// From the receiver.
    Answer(Epoch, Result<Acceptance, Reject>),
    Resume(Epoch, Resume),
    /// How the receiver's end of the paths fares.
    Report(Epoch, Report),
    /// For each path, a number that changes with every packet.
    Psns(Epoch, Vec<u32>),
    /// An error says that the memory is not mapped: mapping it failed, or it has been unmapped.
    Mapped(ExportId, Result<(), Refusal>),
    /// Its process is exiting with the link open, and the adapter's acknowledgements of these
    /// messages may be lost with it.
    Exiting(RecvWatermark),
    ReceiverClosed {
        error: Option<Refusal>,
        unfilled: Vec<u64>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Proposal {
    pub epoch: Epoch,
    /// The rails, all on RDMA or all on TCP.
    pub routes: Vec<Route>,
    /// On RDMA, one for each rail.
    pub offers: Vec<RdmaOffer>,
    /// See [`Striping::maps`](super::Striping::maps).
    pub maps: bool,
    pub how: MigrationInfo,
}

/// It changes nothing in a migration, and lets both ends tell the same story.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct MigrationInfo {
    pub reason: Reason,
    /// The new paths are worse than some that the link has had, or are TCP in place of RDMA.
    pub is_detour: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    #[default]
    SetUp,
    Failover,
    Failback,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BlockedReason {
    PathDown,
    InTransit,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Acceptance {
    pub seen: RecvWatermark,
    /// Its buffers may be on a GPU, so over TCP it needs a bulk stream and takes no eager message.
    pub stages: bool,
    /// It is short of descriptors, and asks for control and express streams on one socket.
    pub wants_single_socket: bool,
    pub endpoints: Vec<RdmaEndpoint>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reject {
    /// It holds GPU memory that it cannot stage.
    NeedsRdma(Refusal),
    Failed(Refusal),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Flowing,
    /// What it sent has gone unacknowledged for so long.
    Stalled(Duration),
    Broken(Refusal),
}

/// One end of a rail's queue pairs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RdmaEndpoint {
    pub lid: u16,
    pub mtu: u32,
    pub queue_pairs: Vec<QueuePairId>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct QueuePairId {
    pub number: u32,
    pub first_packet: u32,
    /// Vendor and options of enhanced connection establishment.
    pub ece: Option<(u32, u32)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RdmaOffer {
    pub endpoint: RdmaEndpoint,
    pub service_level: u8,
    pub traffic_class: u8,
    /// Where the peer may write: the ring of grants on a link's first rail, or a control path's mailbox.
    pub window: Window,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Window {
    pub address: u64,
    pub key: u32,
}
