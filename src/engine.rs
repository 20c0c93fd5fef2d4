//! The engine: the devices, background threads and shared state of one process.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Once, Weak};
use std::time::{Instant, UNIX_EPOCH};

use parking_lot::{Mutex, RwLock};

use crate::device::{self, Device, Topology};
use crate::error::{Error, Result};
use crate::link::{Endpoint, LinkContext, Reporter, Watchdog};
use crate::peer::{Context, PeerTable};
use crate::protocol::EagerBudget;
use crate::protocol::info::Fabric;
use crate::protocol::link::SteeringContext;
use crate::runtime::Runtime;
use crate::settings::{GpuDirect, Settings};
use crate::sys::fork::{Origin, PerProcess};
use crate::sys::{gpu, process, staging};
use crate::telemetry::{self, trace::Tracer};
use crate::transport::stream::{self, Pool};

const MAX_DEVICES: usize = 256;

/// The running engine. Its users own it, and the last of them stops its threads.
static RUNNING: PerProcess<Mutex<Weak<Engine>>> = PerProcess::new();

/// Dropping the engine joins every thread, so its links and listeners must be dropped first.
pub struct Engine {
    // The runtime is dropped first, so that its tasks release the fields below.
    _runtime: Runtime,
    reporter: Reporter,
    context: Arc<LinkContext>,
    /// The physical devices, and then those that the host has fused.
    devices: RwLock<Vec<Arc<Device>>>,
    /// How many of the devices are reported to the host.
    visible: AtomicUsize,
    topology: Topology,
    origin: Origin,
    // The tracer is dropped last, so that it records every event.
    tracer: Option<Tracer>,
}

impl Engine {
    /// Returns the running engine, or starts one. The settings take effect only in the latter case.
    pub fn shared(settings: Settings) -> Result<Arc<Self>> {
        let mut running = RUNNING.get().lock();
        if let Some(engine) = running.upgrade() {
            return Ok(engine);
        }
        let engine = Arc::new(Self::start(settings)?);
        *running = Arc::downgrade(&engine);
        static AT_EXIT: Once = Once::new();
        // SAFETY: the function stays mapped, since the library is linked with `nodelete`.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(linger_at_exit) });
        Ok(engine)
    }

    pub fn running() -> Option<Arc<Self>> {
        RUNNING.get().lock().upgrade()
    }

    fn start(settings: Settings) -> Result<Self> {
        let origin = Origin::here();
        let settings = Arc::new(settings);
        let (mut devices, network) = device::discover(&settings)?;
        let has_exclusive_gpu = !staging::exclusive_gpus().is_empty();
        if has_exclusive_gpu {
            refuse_gpu_pointers_without_rdma(&mut devices);
        }
        let (network, pool, runtime) = (Arc::new(network), Pool::new(&settings), Runtime::start()?);
        let ports = network.port_nics();
        let describe = |(index, Device { name, fabric, .. }): (usize, &Device)| match fabric {
            Fabric::Ip => format!("[{index}]{name}:{}", network.chosen[index].address()),
            _ => format!("[{index}]{}/{fabric:?}", ports[index].name),
        };
        let visible = devices.iter().enumerate().map(describe);
        log::info!(
            "version {} using {}; {} TCP workers",
            env!("CARGO_PKG_VERSION"),
            visible.collect::<Vec<_>>().join(" "),
            pool.size()
        );
        network.watch(runtime.handle());
        let bulk_streams = stream::bulk_streams(&settings, &pool);
        let mut allowed = settings.allowed_transports();
        let takes_gpu_memory =
            |device: &Device| device.takes_gpu_memory() || can_stage(device, &settings);
        allowed.cuda_ipc &=
            devices.iter().any(takes_gpu_memory) && !gpu::is_hip() && !has_exclusive_gpu;
        let id = process::random()?;
        let tracer = Tracer::start(&settings, &telemetry::identify(id))?;
        let base = Arc::new(Context::new(
            settings,
            allowed,
            runtime.handle().clone(),
            network,
            id,
            tracer.as_ref().map(Tracer::recorder).unwrap_or_default(),
        ));
        let context = Arc::new(LinkContext {
            peer_table: PeerTable::start(base.clone(), bulk_streams)?,
            watchdog: Watchdog::start(&base)?,
            steering: Arc::new(SteeringContext::new(
                Instant::now(),
                UNIX_EPOCH.elapsed().unwrap_or_default(),
                base.settings.steering,
            )),
            eager_budget: Arc::new(EagerBudget::new(base.settings.eager_memory)),
            nic_counters: Default::default(),
            base,
            pool,
            copier: Default::default(),
            cache: Arc::default(),
            stagers: Arc::default(),
            has_exclusive_gpu,
            proofs: Default::default(),
        });
        Ok(Self {
            _runtime: runtime,
            reporter: Reporter::start(&context),
            context,
            visible: devices.len().into(),
            topology: Topology::new(&devices),
            devices: RwLock::new(devices.into_iter().map(Arc::new).collect()),
            origin,
            tracer,
        })
    }

    pub fn context(&self) -> &Arc<LinkContext> {
        &self.context
    }

    pub fn settings(&self) -> &Settings {
        &self.context.base.settings
    }

    /// True in a forked child, which has none of the engine's threads or descriptors.
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    pub fn refuse_inherited(&self) -> Result<()> {
        self.origin.refuse_inherited()
    }

    pub fn device_count(&self) -> usize {
        self.visible.load(Relaxed)
    }

    pub fn device(&self, index: i32) -> Result<Arc<Device>> {
        let devices = self.devices.read();
        let device = usize::try_from(index).ok().and_then(|it| devices.get(it));
        device.cloned().ok_or_else(|| {
            Error::argument(format!(
                "there is no device {index}; they are numbered 0 to {}",
                devices.len() - 1
            ))
        })
    }

    /// Returns the index of the virtual device with these members, which is made if it is new.
    pub fn fuse(&self, members: &[i32]) -> Result<usize> {
        let index = self.find_or_fuse(members)?;
        self.visible.fetch_max(index + 1, Relaxed);
        Ok(index)
    }

    /// The members of each virtual device.
    pub fn groups(&self) -> Vec<Vec<i32>> {
        let members = |it: &Arc<Device>| it.members.iter().map(|&nic| nic as i32).collect();
        let devices = self.devices.read();
        let fused = devices.iter().filter(|it| it.is_virtual);
        fused.map(members).collect()
    }

    /// Fuses these groups again for a host that has reloaded the plugin, without reporting them.
    /// NCCL 2.24 to 2.27 may still use their numbers, and other hosts take every reported device
    /// for a physical one.
    pub fn restore_fused(&self, groups: &[Vec<i32>]) {
        // This stops at the first failure, since later groups would get the wrong numbers.
        let _ = (groups.iter()).try_for_each(|group| self.find_or_fuse(group).map(drop));
        let devices = self.devices.read();
        let physical = devices.iter().filter(|it| !it.is_virtual).count();
        self.visible.store(physical, Relaxed);
    }

    fn find_or_fuse(&self, members: &[i32]) -> Result<usize> {
        let members = members.iter().map(|&index| self.device(index));
        let members = members.collect::<Result<Vec<_>>>()?;
        let members: Vec<_> = members.iter().map(|member| &**member).collect();
        let mut devices = self.devices.write();
        let fused = device::fuse(&members, devices.len(), self.settings())?;
        let is_same = |other: &Arc<Device>| other.is_virtual && other.members == fused.members;
        if let Some(index) = devices.iter().position(is_same) {
            return Ok(index);
        }
        if devices.len() == MAX_DEVICES {
            return Err(Error::usage(format!(
                "there may be {MAX_DEVICES} devices at most; fuse fewer"
            )));
        }
        log::info!("fused [{}]{}", devices.len(), fused.name);
        devices.push(Arc::new(fused));
        Ok(devices.len() - 1)
    }

    /// Whether the devices are RDMA ports.
    pub fn has_rdma(&self) -> bool {
        self.device(0).is_ok_and(|it| it.fabric.is_rdma())
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// An endpoint for this thread's current GPU. NCCL calls from a thread of the rank that owns the
    /// buffers.
    pub fn endpoint(&self, device: i32) -> Result<Endpoint> {
        Ok(self.endpoint_on(self.device(device)?))
    }

    fn endpoint_on(&self, mut device: Arc<Device>) -> Endpoint {
        if device.fabric.is_rdma() {
            let affinity = self.topology.affinity(&device, gpu::current_pci_address());
            Arc::make_mut(&mut device).affinity = affinity;
        }
        Endpoint::new(self.context.clone(), device)
    }

    /// An endpoint for one-sided calls. It stages GPU memory, as no host does so for those calls.
    pub fn staging_endpoint(&self, device: i32) -> Result<Endpoint> {
        let mut device = Device::clone(&*self.device(device)?);
        device.takes_gpu_pointers |= can_stage(&device, self.settings());
        Ok(self.endpoint_on(Arc::new(device)))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.context.peer_table.linger();
        self.reporter.finish();
    }
}

/// The host's own staging cannot wait for its kernels, as a copy of ours in its context can.
fn refuse_gpu_pointers_without_rdma(devices: &mut [Device]) {
    let mut has_offered = false;
    for device in devices.iter_mut().filter(|it| it.fabric == Fabric::Ip) {
        has_offered |= std::mem::take(&mut device.takes_gpu_pointers);
    }
    if has_offered {
        log::warn!(
            "BRAID_GPU_DIRECT=on has no effect without RDMA, since a GPU is in exclusive-process \
             compute mode; run under MPS, or in the default mode"
        );
    }
}

fn can_stage(device: &Device, settings: &Settings) -> bool {
    device.fabric == Fabric::Ip && settings.gpu_direct != GpuDirect::Off && gpu::is_cuda()
}

/// Delivers what peers still need at exit. Older hosts never call `finalize`, and newer ones need
/// not.
extern "C" fn linger_at_exit() {
    let running = RUNNING.get().try_lock();
    if let Some(engine) = running.and_then(|running| running.upgrade()) {
        engine.context.peer_table.linger();
        engine.reporter.finish();
        if let Some(tracer) = &engine.tracer {
            tracer.flush();
        }
        // This may have become the last reference, and the engine must not be torn down during
        // exit.
        std::mem::forget(engine);
    }
}
