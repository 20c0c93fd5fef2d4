//! The ranks of a case, with their adapters and settings. Each calls the plugin in NCCL's order.

use std::cell::LazyCell;
use std::process::Command;
use std::sync::atomic::AtomicU32;

use nccl_plugin_host::abi::{INVALID_ARGUMENT, LOG_INFO, NcclResult, TRAFFIC_CLASS_UNDEF};
use nccl_plugin_host::rma::{Context, Group, Request, Rma, Signal, Table};
use nccl_plugin_host::{Handle, Net, Plugin, Result, log};
use testkit::job::{self, Peers};
use testkit::memory::Heap;
use testkit::mock::{Census, Device, Fabric, Gpu, Host, PeerMemory};
use testkit::{Case, Log, PATIENCE, Settings, case, holds_within, paths, procfs, try_until};

use crate::memory::NOWHERE;

pub struct Rank {
    pub job: Job,
    pub number: u32,
    pub gpu: Gpu,
    pub table: Table,
    pub plugin: Plugin,
    /// What it holds is freed once the case is over.
    pub heap: Heap,
    peers: Peers,
}

/// A communicator that has connected its one-sided group.
pub struct Comm<'a> {
    pub rank: &'a Rank,
    pub net: Net,
    pub rma: Rma,
    pub group: Group,
    pub context: Context,
}

#[derive(Debug)]
pub struct Footprint {
    pub descriptors: usize,
    pub threads: usize,
    pub census: Census,
}

impl Rank {
    pub fn run(job: Job, peers: Peers, body: impl FnOnce(&Self)) {
        log::echo_up_to(LOG_INFO);
        let rank = Self {
            job,
            number: peers.rank,
            gpu: Gpu::cuda(),
            table: Table::load(paths::plugin(), job.version).unwrap(),
            plugin: Plugin::load(paths::plugin()).unwrap(),
            heap: Heap::default(),
            peers,
        };
        rank.gpu.enter();
        let at_start = rank.footprint();
        body(&rank);
        assert!(rank.gpu.thread_is_undisturbed());
        rank.heap.free_all();
        rank.assert_no_more_than(&at_start);
    }

    pub fn next(&self) -> u32 {
        (self.number + 1) % self.job.ranks
    }

    pub fn previous(&self) -> u32 {
        (self.number + self.job.ranks - 1) % self.job.ranks
    }

    /// Waits until every other rank has called this too, or has ended.
    pub fn barrier(&self) {
        self.peers.all_gather(());
    }

    pub fn gather_handles(&self, own: &Handle) -> Vec<Handle> {
        let all = self.peers.all_gather(own.to_vec()).into_iter();
        all.map(|handle| handle.try_into().unwrap()).collect()
    }

    pub fn open(&self) -> Comm<'_> {
        let (net, rma) = (self.plugin.init().unwrap(), self.table.init().unwrap());
        let group = self.connect(&rma);
        let context = group.create_context(2, TRAFFIC_CLASS_UNDEF).unwrap();
        Comm {
            rank: self,
            net,
            rma,
            group,
            context,
        }
    }

    pub fn connect(&self, rma: &Rma) -> Group {
        let (listener, handle) = rma.listen(0).unwrap();
        let handles = self.gather_handles(&handle);
        let group = listener.connect(&handles, self.number as i32, &AtomicU32::new(0));
        listener.close().unwrap();
        group.unwrap()
    }

    pub fn footprint(&self) -> Footprint {
        Footprint {
            descriptors: procfs::descriptors("self").len(),
            threads: procfs::threads().len(),
            census: self.gpu.census(),
        }
    }

    /// A joined thread is listed for a moment, and the background opens files in passing.
    #[track_caller]
    pub fn assert_no_more_than(&self, most: &Footprint) {
        let fits = |found: &Footprint| {
            found.descriptors <= most.descriptors
                && found.threads <= most.threads
                && found.census == most.census
        };
        let settled = holds_within(PATIENCE, || fits(&self.footprint()));
        assert!(settled, "{:?} exceeds {most:?}", self.footprint());
    }
}

impl Comm<'_> {
    /// Sends a signal without data, and waits until it is done.
    #[track_caller]
    pub fn signal(&self, peer: u32, signal: Signal) {
        self.finish(self.context.put_signal(NOWHERE, NOWHERE, 0, peer, signal));
    }

    #[track_caller]
    pub fn finish(&self, request: Result<Request>) {
        self.outcome(&request.unwrap()).unwrap();
    }

    #[track_caller]
    pub fn outcome(&self, request: &Request) -> Result<()> {
        try_until("a request", || Ok(self.group.test(request)?.then_some(())))
    }

    /// Closes once all ranks have come this far.
    pub fn close(self) {
        self.rank.barrier();
        self.close_alone();
    }

    /// The network is finalized first, as in NCCL.
    pub fn close_alone(self) {
        self.context.destroy().unwrap();
        self.group.close().unwrap();
        self.net.finalize().unwrap();
        self.rma.finalize().unwrap();
    }
}

#[track_caller]
pub fn assert_invalid<T>(outcome: Result<T>, words: &str) {
    assert_refused(outcome, INVALID_ARGUMENT, words);
}

/// Forgets the log, so that the next refusal needs words of its own.
#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, code: NcclResult, words: &str) {
    assert_eq!(outcome.err().and_then(|it| it.code()), Some(code));
    assert!(
        Log::of_this_process().warnings().concat().contains(words),
        "no warning says {words:?}"
    );
    log::take();
}

#[derive(Clone, Copy)]
pub struct Job {
    pub ranks: u32,
    pub version: u32,
    /// The value of `BRAID_TRANSPORTS`.
    pub transports: &'static str,
    pub adapters: Adapters,
    pub settings: Settings<'static>,
}

/// How a rank's two RDMA adapters reach GPU memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Adapters {
    Absent,
    HostOnly,
    PeerMemory,
    DmaBuf,
}

impl Job {
    pub const PAIR: Self = Self {
        ranks: 2,
        version: 17,
        transports: "tcp",
        adapters: Adapters::Absent,
        settings: &[],
    };
    pub const ALONE: Self = Self {
        ranks: 1,
        ..Self::PAIR
    };

    pub fn over(self, transports: &'static str) -> Self {
        Self { transports, ..self }
    }

    pub fn through(self, version: u32) -> Self {
        Self { version, ..self }
    }

    pub fn with(self, settings: Settings<'static>) -> Self {
        Self { settings, ..self }
    }

    pub fn of(self, ranks: u32) -> Self {
        Self { ranks, ..self }
    }

    pub fn case(self, name: String, body: impl FnOnce(&Rank) + 'static) -> Case {
        case(name, move || self.run(body))
    }

    pub fn on(self, adapters: Adapters) -> Self {
        Self {
            adapters,
            ..self.over("verbs,tcp")
        }
    }

    /// A case calls this once: its ranks start as the case did, and come here too.
    pub fn run(self, body: impl FnOnce(&Rank)) {
        let fabric = LazyCell::new(Fabric::new);
        let prepare = |rank: u32, command: &mut Command| {
            command.envs(fabric.environment(&self.host(rank as u8)));
            command.env("BRAID_TRANSPORTS", self.transports);
            // A stall of a busy machine is not a failed path.
            command.env("BRAID_PATH_TIMEOUT", "60s");
            command.envs(self.settings.iter().copied());
        };
        job::run(self.ranks, prepare, |peers| Rank::run(self, peers, body));
    }

    fn host(self, rank: u8) -> Host {
        let adapter = |index: u8| Device {
            dmabuf: self.adapters == Adapters::DmaBuf,
            ..Device::infiniband(&format!("mlx5_{index}"), 2 * rank + index + 1)
        };
        let count = 2 * u8::from(self.adapters != Adapters::Absent);
        Host {
            peer_memory: (self.adapters == Adapters::PeerMemory)
                .then_some(PeerMemory::NvidiaPeermem),
            ..Host::new((0..count).map(adapter))
        }
    }
}
