//! Links: one-way connections that carry out the protocol over their paths.
//!
//! The paths of one epoch are a *path set*. The state machines of [`crate::protocol::link`] decide
//! when a link migrates to a new one, and [`driver`] does what they ask.
//!
//! A link's state is behind one lock. Data calls only try it, and answer "not yet" if the
//! background has it; the lock is fair, so a spinning caller cannot keep the background out.

mod driver;
mod endpoint;
mod nic_counts;
mod path_set;
mod recv;
mod send;
mod shell;
mod standby;
mod telemetry;
mod trimmer;
mod watchdog;

use std::sync::Arc;

pub use endpoint::{ConnectParams, Connecting, Endpoint};
pub use recv::{Incoming, Listener, RecvLink};
pub use send::SendLink;
pub use telemetry::reporter::Reporter;
pub use watchdog::Watchdog;

use crate::device::Device;
use crate::error::Result;
use crate::memory::{Access, Cache, EXCLUSIVE_MODE_NEEDS_RDMA, Registrar, RegistrarConfig};
use crate::peer::{Context, PeerSession, PeerTable};
use crate::protocol::link::{Config, NegotiatedParams, SteeringContext};
use crate::protocol::{EagerBudget, RAILS};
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
    /// Whether a GPU was in exclusive-process compute mode, without MPS, when the engine started.
    pub has_exclusive_gpu: bool,
    pub proofs: standby::Proofs,
    pub steering: Arc<SteeringContext>,
    pub eager_budget: Arc<EagerBudget>,
    pub nic_counters: nic_counts::NicCounters,
}

/// Set in the number of a joining stream if its link can do without it. Only the sender knows that.
const OPTIONAL_STREAM: u8 = 0x80;
/// The number of a joining TCP socket that carries the inline stream one way and the control
/// stream the other. An exit may reset such a socket, so it takes no eager messages.
const SINGLE_SOCKET: u8 = 0x7f;
const _: () = assert!(MAX_BULK_STREAMS + RAILS < SINGLE_SOCKET as usize);

impl LinkContext {
    fn config(&self, session: &PeerSession, params: NegotiatedParams) -> Config {
        let settings = &self.base.settings;
        Config {
            host: session.host(),
            peer_timeout: self.base.peer_timeout,
            path_timeout: settings.probe_timeout(),
            leaves_silent_paths: settings.path_timeout.is_some(),
            params,
            eager_budget: self.eager_budget.clone(),
        }
    }

    pub fn registrar(
        &self,
        access: Access,
        params: &NegotiatedParams,
        device: &Device,
    ) -> Registrar {
        let stages = (params.may_use_tcp || params.may_stay_local()) && device.takes_gpu_memory();
        let ports = device.members.iter().filter(|_| params.may_use_rdma);
        let ports = ports.filter_map(|&nic| self.base.network.port(Some(nic)).ok());
        // The host chose its protocols for its own NIC's place on the bus. A standby's may reorder.
        let own = ports.fold(0, |slots, port| slots | 1 << port.adapter.slot);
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
            data_direct: device.uses_data_direct,
            starts_on_rdma: (self.obstacle_to_staging(access))
                .filter(|_| params.may_use_rdma && device.takes_gpu_memory()),
            may_use_rdma: params.may_use_rdma,
            stagers: stages.then(|| self.stagers.clone()),
            cache: self.cache.clone(),
        })
    }

    fn obstacle_to_staging(&self, access: Access) -> Option<&'static str> {
        if gpu::is_hip() {
            return Some(
                "under RCCL, GPU memory cannot travel over TCP; BRAID_GPU_DIRECT=off allows TCP",
            );
        }
        // Only the sender knows whether the caller insists on another transport. A link that starts
        // on one stages in the application's context.
        (self.has_exclusive_gpu && access == Access::Send).then_some(EXCLUSIVE_MODE_NEEDS_RDMA)
    }

    /// Whether an adapter of the device can reach GPU memory only through a dma-buf.
    fn needs_dma_bufs(&self, device: &Device) -> bool {
        let ports = device.members.iter();
        let mut ports = ports.filter_map(|&nic| self.base.network.port(Some(nic)).ok());
        ports.any(|port| port.adapter.registers_dma_bufs && !port.adapter.registers_peer_memory)
    }

    /// Whether this end's bulk streams go to the workers, which this starts. Without workers the
    /// caller's thread drives the streams, unless they may carry GPU memory, whose copies block.
    fn uses_workers(&self, device: &Device) -> Result<bool> {
        if device.takes_gpu_memory() {
            return self.pool.start().map(|()| true);
        }
        Ok(self.pool.size() > 0 && self.pool.start().is_ok())
    }
}
