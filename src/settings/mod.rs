//! Every setting, declared once. `docs/settings.md` holds a table made from these declarations.

mod braid;
mod filter;
mod form;
mod nccl;
mod profile;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub use braid_proto::config::{NEVER, Subnet, Transports};
pub use braid_proto::tuning::{Profile, Tuning};
pub use filter::{NameFilter, Placement};
use parking_lot::Mutex;

use self::braid::*;
pub use self::form::Diagnostics;
use self::form::optional;
use self::nccl::*;
pub use self::profile::{Parameters, parse_profile};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuDirect {
    Auto,
    On,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::V4
        } else {
            Self::V6
        }
    }
}

macro_rules! settings {
    ($($field:ident: $type:ty = $name:literal, $form:expr, $default:expr, $help:literal;)*) => {
        #[derive(Clone, Debug)]
        pub struct Settings {
            $(#[doc = $help] pub $field: $type,)*
        }

        impl Settings {
            /// The name and the default of each setting.
            pub const DECLARED: &[(&str, &str)] = &[$(($name, $default),)*];

            fn read(lookup: impl Fn(&str) -> Option<OsString>, diagnostics: &mut Diagnostics) -> Self {
                Self { $($field: $form.read($name, $default, lookup($name), diagnostics),)* }
            }

            /// Name, default, accepted forms and help of each setting.
            #[cfg(test)]
            fn reference() -> Vec<(&'static str, &'static str, String, &'static str)> {
                vec![$({
                    let form: form::Form<$type> = $form;
                    ($name, $default, form.accepted, $help)
                },)*]
            }
        }
    };
}

const UNSET: &str = "";

// The closure beside a range of integers maps a value outside the range to the one that is used.
// Where NCCL runs with such a value, the closure does what NCCL's narrower field or the adapter
// does.
settings! {
    transports: Option<Transports> = "BRAID_TRANSPORTS", optional(transports()), UNSET,
        "What may carry data; unset, everything. Set-up uses TCP, or within one machine a Unix socket.";
    gpu_direct: GpuDirect = "BRAID_GPU_DIRECT", gpu_direct(), "auto",
        "Whether to offer to take GPU pointers. `auto`: where the RDMA adapter can register them. Without RDMA, `cuda-ipc` needs `on`; one-sided calls take GPU memory there unless it is `off`.";
    profile: Profile = "BRAID_PROFILE", profile(), "none",
        "The kind of network that Braid's tuner plans collectives for. It must be the same on every rank. `braid run --profile` sets it, together with NCCL's variables for that network.";
    path_timeout: Option<Duration> = "BRAID_PATH_TIMEOUT", duration_or_off(), "500ms",
        "How long a path may be silent before it is left. A route whose round trip is 1 ms or more gets four round trips on top. With `off`, only a path that reports a failure is.";
    steering: bool = "BRAID_STEERING", on_or_off(), "on",
        "Whether links leave slow or lossy routes and spread over a fabric's spines. With `off`, or with `BRAID_PATH_TIMEOUT=off`, such routes are only reported.";
    fallback_limit: Option<Duration> = "BRAID_FALLBACK_LIMIT", optional(duration_or_zero()), UNSET,
        "How long a connection between two RDMA hosts may stay on TCP before that is an error; 0 forbids it. The smaller of the two ends' values holds.";
    chosen_peer_timeout: Option<Duration> = "BRAID_PEER_TIMEOUT", optional(duration_or_never()), UNSET,
        "How long set-up, or a request, waits while every path to its peer is down, before that is an error. Unset, as long as NCCL's own transport would: 930 s where the devices are IP interfaces, and on RDMA 120 s or what `NCCL_IB_TIMEOUT` and `NCCL_IB_RETRY_CNT` come to, whichever is longer. `accept` waits for a sender to begin without limit, unless this is set.";
    eager_memory: u64 = "BRAID_EAGER_MEMORY", size_or_off(), "256M",
        "The most memory that a process uses to keep long TCP paths full, for its sending and receiving connections together.";
    ports: Option<RangeInclusive<u16>> = "BRAID_PORTS", optional(ports()), UNSET,
        "TCP ports to listen on; unset, any. A process takes one port on each address of the interfaces that it uses.";
    local_dir: Option<PathBuf> = "BRAID_LOCAL_DIR", optional(socket_directory()), UNSET,
        "A directory that the containers on one machine share, so that they can use shared memory across network namespaces.";
    report_dir: Option<PathBuf> = "BRAID_REPORT_DIR", directory_or_off(), UNSET,
        "Where each process keeps its last status report, for `braid status --from`; unset, none is kept.";
    trace_dir: Option<PathBuf> = "BRAID_TRACE", directory_or_off(), UNSET,
        "Where each process writes a trace of its requests, chunks and failovers; unset, none is kept.";
    trace_limit: u64 = "BRAID_TRACE_LIMIT", size(), "64M",
        "The size of a trace, past which new events replace the oldest.";

    shm_disable: bool = "NCCL_SHM_DISABLE", strict_flag(), "0", "Do not use shared memory, unless `BRAID_TRANSPORTS` names it.";
    p2p_disable: bool = "NCCL_P2P_DISABLE", strict_flag(), "0", "Do not use CUDA IPC, unless `BRAID_TRANSPORTS` names it.";
    ib_disable: bool = "NCCL_IB_DISABLE", flag(), "0", "Do not use RDMA.";
    ib_hca: Option<NameFilter> = "NCCL_IB_HCA", optional(adapter_filter()), UNSET,
        "RDMA ports to use; unset, all that are active.";
    ib_library: Option<String> = "NCCL_IBVERBS_LIB", optional(text("a file name or path")), UNSET,
        "The verbs library; unset, or where it cannot be loaded, `libibverbs.so.1`.";
    ib_pci_order: bool = "NCCL_IB_DEVICE_PCI_ORDER", flag(), "1", "Sort devices by PCI address.";
    ib_merge_vfs: bool = "NCCL_IB_MERGE_VFS", flag(), "1",
        "Report a virtual function under its card's PCI address.";
    ib_merge_nics: bool = "NCCL_IB_MERGE_NICS", flag(), "1", "Let NCCL fuse RDMA ports into one device.";
    ib_query_port_speed: bool = "NCCL_IB_QUERY_PORT_SPEED", flag(), "1",
        "Ask for a port's effective speed where the verbs library can tell.";
    ib_gid_index: Option<u8> = "NCCL_IB_GID_INDEX", integer_or(-1, 0..=255, |_| -1), "-1",
        "The RoCE GID; -1 probes them all, the preferred first.";
    ib_family: Option<Family> = "NCCL_IB_ADDR_FAMILY", optional(family()), UNSET,
        "The preferred family of the RoCE GID; unset, IPv4.";
    ib_range: Option<Subnet> = "NCCL_IB_ADDR_RANGE", optional(subnet()), UNSET,
        "The range that the RoCE GID must lie in. It is ignored unless it is of the family in `NCCL_IB_ADDR_FAMILY`, which is IPv4 if unset.";
    ib_roce_version: u8 = "NCCL_IB_ROCE_VERSION_NUM", integer(1..=2, |_| 2), "2",
        "The preferred RoCE version.";
    ib_flid_gid_index: u8 = "NCCL_IB_ROUTABLE_FLID_GID_INDEX", integer(0..=255, |_| 0), "1",
        "The InfiniBand GID to use if it carries a router LID; otherwise GID 0 is used.";
    ib_timeout: u8 = "NCCL_IB_TIMEOUT", integer(0..=31, |_| 0), "20",
        "The adapter waits 4.096 us x 2^n for an acknowledgement; 0 is for ever, and so is 32 or more.";
    ib_retry_count: u8 = "NCCL_IB_RETRY_CNT", integer(0..=7, |_| 7), "7",
        "How often it then retries. Adapters count to 7, so more is 7.";
    ib_pkey_index: u16 = "NCCL_IB_PKEY", integer(0..=65535, |n| n & 0xffff), "0", "Index of the partition key.";
    ib_pkey_value: Option<u16> = "NCCL_IB_PKEY_VALUE", integer_or(-1, 0..=65535, |n| if n < 0 { -1 } else { n & 0xffff }), "-1",
        "The InfiniBand partition key, such as `0x8600`, to look up in each port's table; its membership bit does not matter. -1 takes `NCCL_IB_PKEY`.";
    ib_service_level: Option<u8> = "NCCL_IB_SL", integer_or(-1, 0..=15, |n| n & 0xf), "-1",
        "Service level; -1 takes the communicator's traffic class if that is 0 to 15, else 0. The sender's value holds.";
    ib_traffic_class: Option<u8> = "NCCL_IB_TC", integer_or(-1, 0..=255, |n| n & 0xff), "-1",
        "Traffic class; -1 takes the communicator's, else 0. The sender's value holds.";
    ib_grant_class: Option<u8> = "NCCL_IB_FIFO_TC", integer_or(-1, 0..=255, |n| n & 0xff), "-1",
        "Traffic class of the receiver's grants on RoCE; -1 takes that of the data.";
    ib_queue_pairs: u8 = "NCCL_IB_QPS_PER_CONNECTION", integer(1..=128, |n| n.clamp(1, 128)), "1",
        "Queue pairs per connection. The larger of the two ends' values holds.";
    ib_split_data: bool = "NCCL_IB_SPLIT_DATA_ON_QPS", flag(), "0",
        "Split each message over all queue pairs. Otherwise they take turns.";
    ib_adaptive_routing: Option<u8> = "NCCL_IB_ADAPTIVE_ROUTING", integer_or(-2, 0..=255, |_| 1), "-2",
        "Write large data and its completion separately; -2 is on for InfiniBand and off for RoCE.";
    ib_adaptive_threshold: Option<u64> = "NCCL_IB_AR_THRESHOLD", integer_or(-2, 0..=i64::MAX, |_| 0), "8192",
        "Bytes above which data is large for adaptive routing; -2 is the default.";
    ib_out_of_order: bool = "NCCL_IB_OOO_RQ", flag(), "0",
        "Let NVIDIA adapters place all writes out of order, so that adaptive routing needs no second write. Where either end cannot, Braid warns and keeps the order; NCCL fails.";
    ib_data_direct: u8 = "NCCL_IB_DATA_DIRECT", integer(0..=2, |n| (n > 0).into()), "1",
        "1: an adapter with a Data Direct function is offered as that function, under the name `NAME_dma`. 2: it is offered both ways. 0: the function is not used.";
    ib_inline: bool = "NCCL_IB_USE_INLINE", flag(), "1",
        "Put grants and host messages of up to 64 bytes in the work request. NCCL's own default is 0.";
    ib_ece: bool = "NCCL_IB_ECE_ENABLE", flag(), "1", "Negotiate vendor connection options (ECE).";
    ib_relaxed_ordering: u8 = "NCCL_IB_PCI_RELAXED_ORDERING", integer(0..=2, |_| 0), "2",
        "1 or 2: register memory with relaxed ordering where the library and adapter allow.";
    ib_fatal_events: bool = "NCCL_IB_RETURN_ASYNC_EVENTS", flag(), "1",
        "A fatal asynchronous event fails the paths that it concerns.";
    ib_modify_retries: u32 = "NCCL_IB_MQP_RETRY_CNT", integer(0..=COUNT, |n| c_int(n).max(0)), "34",
        "Retries of a queue pair's connection that timed out, within one attempt at a path.";
    ib_modify_sleep_ms: u32 = "NCCL_IB_MQP_RETRY_SLEEP_MSEC", integer(0..=COUNT, |n| c_int(n).max(0)), "100",
        "The pause before retry n is n times this.";
    ib_modify_retry_all: bool = "NCCL_IB_MQP_RETRY_ALL", flag(), "0", "Retry after any error.";
    flush_disable: bool = "NCCL_GDR_FLUSH_DISABLE", flag(), "0", "Do not flush GPU receives.";

    socket_interfaces: Option<NameFilter> = "NCCL_SOCKET_IFNAME", optional(interface_filter()), UNSET,
        "IP interfaces to use; unset, chosen as NCCL does.";
    socket_family: Option<Family> = "NCCL_SOCKET_FAMILY", optional(family()), UNSET,
        "The address family; unset, both.";
    comm_id: Option<String> = "NCCL_COMM_ID", optional(text("HOST:PORT")), UNSET,
        "With no filter and no `ib*` interface, the interfaces in this host's subnet are used.";
    socket_threads: Option<usize> = "NCCL_SOCKET_NTHREADS", integer_or(-2, 0..=COUNT, |n| c_int(n).max(0)), "-2",
        "Workers in the process's one pool, of which 8 are used at most; -2 is half the usable cores up to 6, and none on fewer than 4.";
    sockets_per_thread: Option<usize> = "NCCL_NSOCKS_PERTHREAD", integer_or(-2, 0..=COUNT, |n| c_int(n).max(0)), "-2",
        "A connection's bulk streams per worker, 64 in all at most; -2 is one. The smaller of the two ends' totals holds.";
    socket_min_task: u32 = "NCCL_SOCKET_MIN_TASKSIZE", integer(0..=COUNT, |n| c_int(n).max(0)), "262144",
        "The smallest piece that a message is cut into for the workers. NCCL's own default is 65536.";
    socket_retries: Option<u32> = "NCCL_SOCKET_RETRY_CNT", optional(integer(0..=COUNT, |_| COUNT)), UNSET,
        "Retries of the first TCP connection to a peer while all its addresses refuse it; unset, 34, or 5 where the peer is on this host or has been seen to exit. A peer that is silent gets `BRAID_PEER_TIMEOUT`.";
    socket_retry_sleep_ms: u32 = "NCCL_SOCKET_RETRY_SLEEP_MSEC", integer(0..=COUNT, |n| c_int(n).max(0)), "100",
        "The pause before retry n is n times this.";
    socket_send_buffer: Option<u32> = "NCCL_SOCKET_SNDBUF", integer_or(-1, 0..=COUNT, |n| c_int(n).max(-1)), "-1",
        "Send buffer of data streams, in bytes; -1 or 0 leaves it to the kernel.";
    socket_receive_buffer: Option<u32> = "NCCL_SOCKET_RCVBUF", integer_or(-1, 0..=COUNT, |n| c_int(n).max(-1)), "-1",
        "Receive buffer of data streams, likewise.";
    marks_polled_receives: bool = "NCCL_NET_OPTIONAL_RECV_COMPLETION", flag_off_in_doubt(), "1",
        "At 0 NCCL no longer marks LL and LL128 receives, so all TCP receives take an extra, ordered copy.";
    polled_groups: bool = "NCCL_ALLOC_P2P_NET_LL_BUFFERS", strict_flag(), "0",
        "At 1 grouped receives may be LL, so on TCP they take that copy.";
    ll_buffer: u32 = "NCCL_LL_BUFFSIZE", integer(0..=COUNT, |n| c_int(n).max(0)), "524288",
        "A receive that is longer than this, `NCCL_LL128_BUFFSIZE` and 8 MiB cannot be polled, so a far standby writes it directly.";
    ll128_buffer: u32 = "NCCL_LL128_BUFFSIZE", integer(0..=COUNT, |n| c_int(n).max(0)), "4915200",
        "As `NCCL_LL_BUFFSIZE`.";
    profiler_plugin: Option<String> = "NCCL_PROFILER_PLUGIN", optional(text("`none`, or a library that NCCL loads")), UNSET,
        "With a profiler, Braid gives it an event for each queue pair of a request; unset, only if NCCL has loaded `libnccl-profiler.so`.";
    rma_plugin: Option<String> = "NCCL_RMA_PLUGIN", optional(text("`none`, or libraries that NCCL tries first")), UNSET,
        "With `none`, Braid leaves NCCL's one-sided calls to NCCL's own transports.";

    network: Option<String> = "NCCL_NET", optional(text("the name of a network")), UNSET,
        "With another name than `braid`, the tuner changes nothing under NCCL before 2.28.";
    protocols: Option<String> = "NCCL_PROTO", optional(text("a list that NCCL reads")), UNSET,
        "If it is set, the tuner leaves the protocol to NCCL.";
    algorithms: Option<String> = "NCCL_ALGO", optional(text("a list that NCCL reads")), UNSET,
        "As `NCCL_PROTO`.";
    min_channels: Option<usize> = "NCCL_MIN_NCHANNELS", integer_or(-2, 0..=COUNT, |_| 0), "-2",
        "With another count than the profile's, the tuner leaves the channels to NCCL; -2 is unset.";
    min_ctas: Option<usize> = "NCCL_MIN_CTAS", integer_or(0, 1..=COUNT, |_| 0), "0",
        "As `NCCL_MIN_NCHANNELS`; 0 is unset.";
    max_channels: Option<usize> = "NCCL_MAX_NCHANNELS", integer_or(-2, 1..=COUNT, |_| 1), "-2",
        "With another count than the profile's, the tuner leaves the channels to NCCL, and `braid run` asks for no more than this; -2 is unset.";
    max_ctas: Option<usize> = "NCCL_MAX_CTAS", integer_or(0, 1..=COUNT, |_| 0), "0",
        "As `NCCL_MAX_NCHANNELS`; 0 is unset.";
    thread_thresholds: Option<String> = "NCCL_THREAD_THRESHOLDS", optional(text("numbers that NCCL reads")), UNSET,
        "If it is set, the tuner leaves the channels to NCCL.";

    hip_needs_ordered_writes: bool = "RCCL_GDR_FLUSH_GPU_MEM_NO_RELAXED_ORDERING", flag(), "1",
        "Register receive buffers on an AMD GPU without relaxed ordering, so that a flush covers them.";
    hip_assumes_peer_memory: Option<u8> = "RCCL_FORCE_ENABLE_GDRDMA", integer_or(-1, 0..=1, |_| -1), "-1",
        "1: with an AMD GPU, take it that a peer memory module is loaded.";
}

impl Settings {
    /// Reads the settings, and logs each warning only once in the life of the process.
    pub fn from_environment() -> Result<Self> {
        static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        let (settings, diagnostics) = Self::review(|name| std::env::var_os(name));
        // A thread that holds the lock is logging the same warnings, and a forked child may lack it.
        if let Some(mut logged) = LOGGED.try_lock() {
            for warning in diagnostics.warnings {
                if logged.insert(warning.clone()) {
                    log::warn!("{warning}");
                }
            }
        }
        let first_error = diagnostics.errors.into_iter().next();
        first_error.map_or(Ok(settings), Err)
    }

    /// Returns the settings, with the default for each invalid value, and all that `init` would
    /// report.
    pub fn review(lookup: impl Fn(&str) -> Option<OsString>) -> (Self, Diagnostics) {
        let mut diagnostics = Diagnostics::default();
        let mut settings = Self::read(lookup, &mut diagnostics);
        settings.reconcile(&mut diagnostics);
        (settings, diagnostics)
    }

    /// How long to wait for a peer with no working path. The default is no shorter than the time
    /// for which NCCL's own transport would keep trying.
    pub fn peer_timeout(&self, devices_are_rdma: bool) -> Duration {
        /// Linux retransmits for 924.6 s, with the default `tcp_retries2` of 15.
        const TCP: Duration = Duration::from_secs(930);
        const LEAST_ON_RDMA: Duration = Duration::from_secs(120);
        let tries = u32::from(self.ib_retry_count) + 1;
        let default = match self.ib_timeout {
            _ if !devices_are_rdma => TCP,
            0 => NEVER,
            exponent => LEAST_ON_RDMA.max(Duration::from_nanos(4096 << exponent) * tries),
        };
        self.chosen_peer_timeout.unwrap_or(default)
    }

    /// The base of the probes' timeouts. Probes need one even if the path timeout is off.
    pub fn probe_timeout(&self) -> Duration {
        self.path_timeout.unwrap_or(Duration::from_millis(500))
    }

    /// How long a listener waits for its sender. NCCL connects only once all of a rank's peers have
    /// reached the same operation, and one of those may be loading a checkpoint.
    pub fn listen_timeout(&self) -> Duration {
        self.chosen_peer_timeout.unwrap_or(NEVER)
    }

    pub fn allowed_transports(&self) -> Transports {
        let listed = self.transports.unwrap_or(Transports::ALL);
        Transports {
            verbs: listed.verbs && !self.ib_disable,
            shm: listed.shm && (self.transports.is_some() || !self.shm_disable),
            cuda_ipc: listed.cuda_ipc && (self.transports.is_some() || !self.p2p_disable),
            ..listed
        }
    }

    pub fn works_without_rdma(&self) -> bool {
        let allowed = self.allowed_transports();
        allowed.tcp || allowed.shm || allowed.cuda_ipc && self.gpu_direct == GpuDirect::On
    }

    fn reconcile(&mut self, diagnostics: &mut Diagnostics) {
        if !self.allowed_transports().verbs && !self.works_without_rdma() {
            diagnostics.errors.push(Error::usage(
                "BRAID_TRANSPORTS leaves nothing to carry data: list tcp or shm, list cuda-ipc and \
                 set BRAID_GPU_DIRECT=on, or list verbs and leave NCCL_IB_DISABLE at 0",
            ));
        }
        let family = self.ib_family.unwrap_or(Family::V4);
        if let Some(range) = self.ib_range.take_if(|it| Family::of(it.address) != family) {
            let wanted = if range.address.is_ipv4() {
                "AF_INET"
            } else {
                "AF_INET6"
            };
            diagnostics.warnings.push(format!(
                "NCCL_IB_ADDR_RANGE={range} is ignored, since it is not of the preferred family; \
                 set NCCL_IB_ADDR_FAMILY={wanted}"
            ));
        }
    }

    #[cfg(test)]
    pub fn from_pairs(pairs: &[(&str, &str)]) -> Result<Self> {
        let (settings, diagnostics) = tests::review(pairs);
        let first_error = diagnostics.errors.into_iter().next();
        first_error.map_or(Ok(settings), Err)
    }
}
