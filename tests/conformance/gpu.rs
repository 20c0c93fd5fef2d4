//! The targets whose buffers are on a GPU, and the proof that cuda-ipc carried them.

use std::sync::OnceLock;

use nccl_plugin_host::{Memory, gpu};
use testkit::byte_counts;

/// The one older table that GPU targets use. It has no protocol hint, so every copy is ordered.
pub const OLD_VERSION: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    Mock,
    Real,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    /// Memory like NCCL's own.
    Vmm,
    /// Memory like `cudaMalloc`'s.
    Legacy,
    /// As `Vmm`, with each rank in network, PID, IPC and UTS namespaces of its own.
    Apart,
}

impl Setting {
    pub fn memory(self) -> Memory {
        match self {
            Self::Vmm | Self::Apart => Memory::GpuVmm,
            Self::Legacy => Memory::GpuLegacy,
        }
    }

    /// How the log says that the receiver reaches the sender's memory.
    fn method(self, ranks: usize) -> &'static str {
        match self.memory() {
            _ if ranks == 1 => "direct pointer",
            Memory::GpuLegacy => "legacy IPC",
            _ => "VMM export",
        }
    }

    /// Why the ranks' logs do not prove that every byte went over cuda-ipc, in the expected way.
    /// A rank that exits at once counts nothing, so it takes the logs of all to tell.
    pub fn doubt(self, logs: &[String]) -> Option<String> {
        let lines = || logs.iter().flat_map(|log| log.lines());
        let announcement = format!(" over cuda-ipc ({})", self.method(logs.len()));
        let offends = |line: &&str| {
            let staged = bytes_over("shm", line) + bytes_over("tcp", line);
            staged > 0 || line.contains("sending GPU buffers") && !line.contains(&announcement)
        };
        if let Some(line) = lines().find(offends) {
            return Some(format!("not all went{announcement}: {line}"));
        }
        let is_announced = lines().any(|line| line.contains(&announcement));
        let is_counted = lines().any(|line| bytes_over("cuda-ipc", line) > 0);
        (!is_announced || !is_counted).then(|| format!("the log shows no bytes{announcement}"))
    }
}

/// What a "closed the link" line counts for `transport`. Other lines count nothing.
pub fn bytes_over(transport: &str, line: &str) -> usize {
    byte_counts(line).remove(transport).unwrap_or(0)
}

/// Why this machine has no real GPU to offer.
pub fn missing() -> Option<&'static str> {
    static ANSWER: OnceLock<Option<String>> = OnceLock::new();
    let probe = || match gpu::probe() {
        Err(error) => Some(error.to_string()),
        Ok(()) => is_mock().then(|| "libcuda.so.1 is the mock: see LD_LIBRARY_PATH".into()),
    };
    ANSWER.get_or_init(probe).as_deref()
}

fn is_mock() -> bool {
    // SAFETY: both names are C strings, and nothing new is loaded or called.
    unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        !library.is_null() && !libc::dlsym(library, c"mock_gpu_alloc".as_ptr()).is_null()
    }
}
