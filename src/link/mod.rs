//! Links: one-way connections that drive the protocol over their paths.
//!
//! The paths of one epoch are a *path set*. Set-up, failover and failback are all one migration to a
//! new path set, which the sender leads and the receiver follows.
//!
//! A link's state is behind one lock. Data calls only try it, and answer "not yet" if the
//! background has it; the lock is fair, so a spinning caller cannot keep the background out.

mod endpoint;
mod life;
mod pager;
mod path_set;
mod recv;
mod send;
mod shell;
mod stall;
mod telemetry;
mod watchdog;

use std::sync::Arc;
use std::time::Duration;

pub use endpoint::{ConnectParams, Connecting, Endpoint};
pub use recv::{Incoming, Listener, RecvLink};
pub use send::SendLink;
pub use telemetry::start_reporter;
pub use watchdog::Watchdog;

use crate::device::Device;
use crate::error::Result;
use crate::memory::{Access, Cache, Registrar, RegistrarConfig};
use crate::peer::{Context, PeerTable};
use crate::protocol::RAILS;
use crate::protocol::info::PeerInfo;
use crate::settings::Transports;
use crate::sys::gpu;
use crate::sys::staging::Stagers;
use crate::transport::cuda_ipc::Copier;
use crate::transport::stream::{MAX_BULK_STREAMS, Pool};

/// What the links of a process share.
pub struct LinkContext {
    pub base: Arc<Context>,
    pub peer_table: Arc<PeerTable>,
    pub watchdog: Watchdog,
    pub pool: Pool,
    pub copier: Copier,
    pub cache: Arc<Cache>,
    pub stagers: Arc<Stagers>,
}

/// What two peer infos come to. Both ends work it out alike.
#[derive(Clone, Copy)]
pub struct NegotiatedParams {
    may_use_rdma: bool,
    may_use_tcp: bool,
    may_use_shm: bool,
    /// The sender also knows whether both devices take GPU memory, and counts that in.
    may_use_cuda_ipc: bool,
    is_one_process: bool,
    /// Both hosts have RDMA, so TCP is a fallback.
    tcp_is_fallback: bool,
    fallback_limit: Option<Duration>,
    queue_pairs: u8,
    bulk_streams: usize,
}

/// Set in the number of a joining stream if its link can do without it. Only the sender knows that.
const OPTIONAL_STREAM: u8 = 0x80;
/// The number of a joining TCP socket that carries the express stream one way and the control
/// stream the other. An exit may reset such a socket, so it takes no eager messages.
const SINGLE_SOCKET: u8 = 0x7f;
const _: () = assert!(MAX_BULK_STREAMS + RAILS < SINGLE_SOCKET as usize);

impl LinkContext {
    fn registrar(&self, access: Access, params: &NegotiatedParams, device: &Device) -> Registrar {
        let stages = (params.may_use_tcp || params.may_stay_local()) && device.takes_gpu_memory();
        let ports = device.members.iter().filter(|_| params.may_use_rdma);
        let ports: Vec<_> = ports
            .filter_map(|&nic| self.base.network.port(Some(nic)).ok())
            .collect();
        // The host chose its protocols for its own NIC's place on the bus. A standby's may reorder.
        let own = ports
            .iter()
            .fold(0, |slots, port| slots | 1 << port.adapter.slot);
        Registrar::new(RegistrarConfig {
            access,
            relaxed_adapters: match (self.base.settings.ib_relaxed_ordering, access) {
                (0, _) => 0,
                (_, Access::Send) => u32::MAX,
                (_, Access::Receive) => own,
            },
            // On AMD GPUs a read, which is our flush, does not fence relaxed writes.
            orders_gpu_writes: access == Access::Receive
                && gpu::is_hip()
                && self.base.settings.hip_needs_ordered_writes,
            exports: params.may_use_rdma && self.needs_dma_bufs(device),
            starts_on_rdma: params.may_use_rdma && device.takes_gpu_memory() && gpu::is_hip(),
            may_use_rdma: params.may_use_rdma,
            stagers: stages.then(|| self.stagers.clone()),
            cache: self.cache.clone(),
        })
    }

    /// Whether an adapter of the device reaches GPU memory in no other way.
    fn needs_dma_bufs(&self, device: &Device) -> bool {
        let ports = device.members.iter();
        let mut ports = ports.filter_map(|&nic| self.base.network.port(Some(nic)).ok());
        ports.any(|port| port.adapter.registers_dma_bufs && !port.adapter.registers_peer_memory)
    }

    /// Whether this end's bulk streams go to the workers, which this starts. Without workers the
    /// caller's thread drives the streams, unless they may carry GPU memory: it cannot wait for that.
    fn uses_workers(&self, device: &Device) -> Result<bool> {
        if device.takes_gpu_memory() {
            return self.pool.start().map(|()| true);
        }
        Ok(self.pool.size() > 0 && self.pool.start().is_ok())
    }
}

impl NegotiatedParams {
    fn of(sender: &PeerInfo, receiver: &PeerInfo) -> Self {
        let tcp_is_fallback = sender.has_rdma() && receiver.has_rdma();
        let limits = sender
            .fallback_limit
            .into_iter()
            .chain(receiver.fallback_limit);
        let fallback_limit = limits.min().filter(|_| tcp_is_fallback);
        let allowed = sender.allowed.and(receiver.allowed);
        let is_forbidden = fallback_limit == Some(Duration::ZERO);
        Self {
            may_use_rdma: sender.shares_rdma_fabric_with(receiver),
            may_use_tcp: allowed.tcp && !is_forbidden,
            may_use_shm: sender.is_beside(receiver) && allowed.shm,
            may_use_cuda_ipc: sender.is_beside(receiver) && allowed.cuda_ipc,
            is_one_process: sender.process == receiver.process,
            tcp_is_fallback,
            fallback_limit,
            queue_pairs: sender.queue_pairs.max(receiver.queue_pairs).clamp(1, 128),
            bulk_streams: MAX_BULK_STREAMS
                .min(sender.bulk_streams.min(receiver.bulk_streams).into()),
        }
    }

    /// For one link, whose sender asks for less than the peer infos allow.
    fn keep_to(&mut self, transports: Transports) {
        self.may_use_rdma &= transports.verbs;
        self.tcp_is_fallback &= transports.verbs;
        self.may_use_tcp &= transports.tcp;
        self.may_use_shm &= transports.shm;
        self.may_use_cuda_ipc &= transports.cuda_ipc;
    }

    fn has_transport(&self) -> bool {
        self.may_use_rdma || self.may_use_tcp || self.may_stay_local()
    }

    fn may_stay_local(&self) -> bool {
        self.may_use_shm || self.may_use_cuda_ipc
    }
}
