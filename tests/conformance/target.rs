//! The plugins and transport configurations under test.

use std::env;
use std::path::PathBuf;

use testkit::{namespace, paths};

use crate::gpu;
use crate::gpu::Driver::{self, Mock, Real};
use crate::gpu::Setting::{self, Apart, Legacy, Vmm};
use crate::remote;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Tcp,
    TcpWorkers,
    TcpIpv6,
    Shm,
    ShmWorkers,
    /// With workers, and each rank in network, PID, IPC and UTS namespaces of its own.
    ShmApart,
    /// Buffers on a GPU, which go over cuda-ipc on links that are set up over shared memory.
    CudaIpc(Driver, Setting),
    /// Verbs on the in-memory libibverbs.
    VerbsMock,
    /// Verbs on the real libibverbs, in the Soft-RoCE guest.
    VerbsRxe,
    /// Verbs on this host's adapters and another's, with the settings of whoever runs the suite.
    VerbsAdapter,
    NcclSocket,
    NcclIbMock,
    NcclIbRxe,
}

impl Target {
    const NAMES: [(Self, &str); 18] = [
        (Self::Tcp, "tcp-plain"),
        (Self::TcpWorkers, "tcp-workers"),
        (Self::TcpIpv6, "tcp-ipv6"),
        (Self::Shm, "shm-plain"),
        (Self::ShmWorkers, "shm-workers"),
        (Self::ShmApart, "shm-apart"),
        (Self::CudaIpc(Mock, Vmm), "ipc-mock-vmm"),
        (Self::CudaIpc(Mock, Legacy), "ipc-mock-legacy"),
        (Self::CudaIpc(Mock, Apart), "ipc-mock-apart"),
        (Self::CudaIpc(Real, Vmm), "ipc-gpu-vmm"),
        (Self::CudaIpc(Real, Legacy), "ipc-gpu-legacy"),
        (Self::CudaIpc(Real, Apart), "ipc-gpu-apart"),
        (Self::VerbsMock, "mock-braid"),
        (Self::VerbsRxe, "rxe-braid"),
        (Self::VerbsAdapter, "adapter-braid"),
        (Self::NcclSocket, "nccl-socket"),
        (Self::NcclIbMock, "mock-nccl-ib"),
        (Self::NcclIbRxe, "rxe-nccl-ib"),
    ];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::NAMES.into_iter().map(|row| row.0)
    }

    pub fn name(self) -> &'static str {
        Self::NAMES.iter().find(|row| row.0 == self).unwrap().1
    }

    pub fn is_braid(self) -> bool {
        self != Self::NcclSocket && !self.is_nccl_ib()
    }

    pub fn is_nccl_socket(self) -> bool {
        self == Self::NcclSocket
    }

    pub fn is_nccl_ib(self) -> bool {
        matches!(self, Self::NcclIbMock | Self::NcclIbRxe)
    }

    /// On the in-memory libibverbs.
    pub fn on_mock(self) -> bool {
        matches!(self, Self::VerbsMock | Self::NcclIbMock)
    }

    pub fn is_braid_tcp(self) -> bool {
        self.is_braid() && !self.is_verbs() && !self.is_shm() && !self.is_cuda_ipc()
    }

    pub fn is_shm(self) -> bool {
        matches!(self, Self::Shm | Self::ShmWorkers | Self::ShmApart)
    }

    pub fn gpu(self) -> Option<Setting> {
        match self {
            Self::CudaIpc(_, setting) => Some(setting),
            _ => None,
        }
    }

    pub fn is_cuda_ipc(self) -> bool {
        self.gpu().is_some()
    }

    pub fn on_mock_gpu(self) -> bool {
        matches!(self, Self::CudaIpc(Mock, _))
    }

    pub fn on_real_gpu(self) -> bool {
        matches!(self, Self::CudaIpc(Real, _))
    }

    pub fn is_apart(self) -> bool {
        matches!(self, Self::ShmApart | Self::CudaIpc(_, Apart))
    }

    pub fn is_verbs(self) -> bool {
        self.on_mock() || self.in_guest() || self.spans_hosts()
    }

    pub fn spans_hosts(self) -> bool {
        self == Self::VerbsAdapter
    }

    pub fn in_guest(self) -> bool {
        matches!(self, Self::VerbsRxe | Self::NcclIbRxe)
    }

    /// The two hosts with adapters may be the guest's too.
    pub fn is_emulated(self) -> bool {
        self.in_guest() || self.spans_hosts() && env::var_os("RXE_VM_TOPO").is_some()
    }

    /// The name in the plugin's table.
    pub fn plugin_name(self) -> &'static str {
        match self {
            Self::NcclSocket => "Socket",
            Self::NcclIbMock | Self::NcclIbRxe => "IB",
            _ => "braid",
        }
    }

    /// What this machine lacks to run the target.
    pub fn missing(self) -> Option<&'static str> {
        if self.in_guest() && !namespace::in_guest() {
            return Some(namespace::NO_GUEST);
        }
        if self.spans_hosts() {
            return remote::missing();
        }
        if self.on_real_gpu() {
            return gpu::missing();
        }
        let no_library = self.library().is_none();
        no_library.then_some(paths::NO_NCCL_TRANSPORTS)
    }

    pub fn library(self) -> Option<PathBuf> {
        match self {
            Self::NcclSocket => paths::nccl_transport("socket"),
            Self::NcclIbMock | Self::NcclIbRxe => paths::nccl_transport("ib"),
            _ => Some(paths::plugin()),
        }
    }

    /// The namespace of each rank in the guest.
    pub fn guest_host(self, rank: usize) -> Option<&'static str> {
        self.in_guest().then_some(["a", "b"][rank])
    }

    pub fn settings(self, rank: usize) -> Vec<(&'static str, String)> {
        let interface = self.guest_host(rank).map(|host| format!("={host}0"));
        let debug = if self.is_braid() { "INFO" } else { "WARN" };
        let mut settings = vec![
            ("NCCL_SOCKET_IFNAME", interface.unwrap_or("=lo".into())),
            ("NCCL_DEBUG", debug.into()),
        ];
        settings.retain(|(name, _)| !self.spans_hosts() || *name != "NCCL_SOCKET_IFNAME");
        let own: &[_] = match self {
            Self::Tcp | Self::TcpIpv6 => &[("BRAID_TRANSPORTS", "tcp")],
            Self::TcpWorkers => &[
                ("BRAID_TRANSPORTS", "tcp"),
                ("NCCL_SOCKET_NTHREADS", "2"),
                ("NCCL_NSOCKS_PERTHREAD", "2"),
            ],
            Self::Shm => &[("NCCL_IB_DISABLE", "1"), ("NCCL_SOCKET_NTHREADS", "0")],
            Self::ShmWorkers | Self::ShmApart => {
                &[("NCCL_IB_DISABLE", "1"), ("NCCL_SOCKET_NTHREADS", "2")]
            }
            Self::CudaIpc(..) => &[("NCCL_IB_DISABLE", "1"), ("BRAID_GPU_DIRECT", "on")],
            _ => &[("NCCL_SHM_DISABLE", "1")],
        };
        settings.extend(own.iter().map(|&(name, value)| (name, value.into())));
        settings
    }
}
