//! Opens and accepts the links of one device.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future;

use super::{Incoming, LinkContext, Listener, SendLink, send};
use crate::device::{Device, Port};
use crate::error::Result;
use crate::memory::{Access, DmaBuf, MemorySpec, Registrar, RegistrarConfig, RegistrationTargets};
use crate::peer::{Admit, PeerSession, Reservation};
use crate::protocol::handshake::ConnectHandle;
use crate::protocol::route::NicId;
use crate::runtime::Task;
use crate::settings::{Settings, Transports};
use crate::sys::staging::Stager;
use crate::transport::verbs::PortCopier;

/// An endpoint does not keep the engine running, and must not be used once the engine is gone.
#[derive(Clone)]
pub struct Endpoint {
    context: Arc<LinkContext>,
    device: Arc<Device>,
}

pub struct ConnectParams {
    pub connect_handle: ConnectHandle,
    /// The communicator's traffic class.
    pub traffic_class: Option<u8>,
    /// The transports that this link may use, among those that the settings allow.
    pub transports: Transports,
    /// Whether the link carries NCCL's collectives, which both ends must plan alike.
    pub carries_collectives: bool,
    /// See [`RouteConstraints::is_pinned`](crate::protocol::route_table::RouteConstraints::is_pinned).
    pub is_pinned: bool,
}

/// A link that is being opened in the background. Dropping it cancels the set-up.
pub struct Connecting(Task<Result<SendLink>>);

impl Endpoint {
    pub fn new(context: Arc<LinkContext>, device: Arc<Device>) -> Self {
        Self { context, device }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn settings(&self) -> &Settings {
        &self.context.base.settings
    }

    pub fn peer_timeout(&self) -> Duration {
        self.context.base.peer_timeout
    }

    pub fn listen(&self) -> Result<Listener> {
        Listener::new(&self.context, &self.device)
    }

    /// Takes any number of links by one connect handle. `deliver` runs in the background.
    pub fn listen_for_many(
        &self,
        deliver: impl Fn(Incoming) + Send + Sync + 'static,
    ) -> Result<Reservation> {
        let Self { context, device } = self.clone();
        let admit = move |session: &Arc<PeerSession>, id| {
            Incoming::new(context.clone(), device.clone(), session, id).map(&deliver)
        };
        let admit = Admit::Always(Arc::new(admit));
        self.context.peer_table.reserve(&self.device, admit)
    }

    pub fn dial(&self, call: ConnectParams) -> Connecting {
        let dial = send::dial(self.context.clone(), self.device.clone(), call);
        let runtime = &self.context.base.runtime;
        Connecting(runtime.spawn_guarded("connecting", dial, Err))
    }

    /// # Safety
    /// A descriptor in `spec` is open.
    pub unsafe fn keep_dma_buf(&self, spec: &MemorySpec) -> Option<Arc<DmaBuf>> {
        let exports = self.context.needs_dma_bufs(&self.device);
        let data_direct = self.device.uses_data_direct;
        // SAFETY: a descriptor in `spec` is open during this call.
        unsafe { DmaBuf::keep(spec, exports, data_direct, &self.context.cache) }
    }

    /// The RDMA ports that are in service, the device's own first.
    pub fn ports(&self) -> impl Iterator<Item = Arc<Port>> {
        let (network, own) = (&self.context.base.network, &self.device.members);
        let all = (0..=NicId::MAX).take(network.nics().len());
        let nics = own
            .iter()
            .copied()
            .chain(all.filter(|nic| !own.contains(nic)));
        nics.filter_map(|nic| network.port(Some(nic)).ok())
    }

    /// Registers GPU memory with the port, without relaxed ordering, and blocks meanwhile.
    ///
    /// # Safety
    /// The memory outlives the copier, and a descriptor in `spec` is open during the call.
    pub unsafe fn port_copier(&self, port: &Arc<Port>, spec: MemorySpec) -> Result<PortCopier> {
        let registrar = Registrar::new(RegistrarConfig {
            access: Access::Receive,
            relaxed_adapters: 0,
            orders_gpu_writes: true,
            exports: false,
            data_direct: self.device.uses_data_direct,
            starts_on_rdma: None,
            may_use_rdma: true,
            stagers: None,
            cache: self.context.cache.clone(),
        });
        registrar.propose(RegistrationTargets::Adapters(vec![port.adapter.clone()]))?;
        registrar.commit()?;
        // SAFETY: the memory outlives the copier, which owns the region.
        PortCopier::new(port, self.settings(), unsafe { registrar.register(spec) }?)
    }

    /// Creates the stager of that GPU memory in advance, because a kernel may be waiting for a link
    /// by the time that the link registers the memory.
    pub fn stager_for(&self, range: Range<u64>) -> Result<Arc<Stager>> {
        let stager = self.context.stagers.for_range(range)?;
        if self.settings().allowed_transports().cuda_ipc {
            // The error is returned again by each mapping.
            let _ = stager.prepare_copies();
        }
        Ok(stager)
    }
}

impl Connecting {
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    /// Blocks until the set-up has finished.
    pub fn finish(self) -> Result<SendLink> {
        future::block_on(self.0).map(SendLink::hand_over)
    }
}
