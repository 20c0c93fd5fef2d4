//! One measurement: a process makes its connections, rests, carries traffic on each, and rests again.

use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use testkit::mock::{Call, Device, Fabric, Host};
use testkit::paths;

use crate::rank::{Order, Rank};
use crate::target::Target;
use crate::usage::Usage;
use crate::{Options, Shape};

const ADAPTERS: u8 = 8;
/// A connection counts as idle after this.
const REST: Duration = Duration::from_secs(11);
const WATCH: Duration = Duration::from_secs(3);

pub struct Figures {
    pub set_up: Duration,
    /// Of the whole process, whose own thread polls.
    pub set_up_cpu: Duration,
    /// Of the plugin's threads, to the end of the first rest.
    pub background_cpu: Duration,
    pub most_threads: usize,
    /// Before and after the traffic.
    pub idle: Option<[Idle; 2]>,
    pub mappings: usize,
    pub queue_pairs: usize,
    /// RDMA probes that it has made or answered, to the end of the trial.
    pub probes: usize,
    pub status: Option<Duration>,
    /// Until every link has left a port that went down: the time, and the background's CPU time.
    pub failover: Option<(Duration, Duration)>,
}

pub struct Idle {
    pub bytes: u64,
    /// Not among those: the send queues of the in-memory libibverbs.
    pub mock_bytes: u64,
    pub descriptors: usize,
    pub threads: usize,
    pub cores: f64,
}

struct Job {
    /// The one that is measured comes first.
    ranks: Vec<Rank>,
    shape: Shape,
    all_to_all: bool,
}

pub fn run(target: Target, plugin: &Path, shape: Shape, options: &Options) -> Result<Figures> {
    let fabric = target.is_on_mock().then(Fabric::new);
    let [ours, theirs] = [0, 1].map(|host| settings(target, fabric.as_ref(), host));
    let ranks =
        (0..=shape.peers).map(|it| Rank::start(plugin, if it == 0 { &ours } else { &theirs }));
    let ranks = ranks.collect::<Result<_>>()?;
    let job = Job {
        ranks,
        shape,
        all_to_all: options.all_to_all,
    };
    let usage = job.ranks[0].usage();
    let (bytes, descriptors, cpu) = (usage.memory()?, usage.descriptors()?, usage.cpu_time()?);
    let (mappings, background) = (usage.mappings()?, usage.background_time()?);
    let own = |mut calls: Vec<Call>| {
        calls.retain(|call| call.pid == usage.0);
        calls
    };
    let live = |fabric: &Fabric| own(fabric.live("create_qp", "destroy_qp"));
    let queue_pairs = || fabric.iter().flat_map(live);
    let rest = || -> Result<Idle> {
        thread::sleep(REST);
        let (before, began) = (usage.plugin_threads()?, Instant::now());
        thread::sleep(WATCH);
        let (after, watched) = (usage.plugin_threads()?, began.elapsed());
        let used = (after.iter().sum::<Duration>()).saturating_sub(before.iter().sum());
        let queue = |it: Call| it.number("queue")..it.number("queue") + it.number("queue_bytes");
        let mock_bytes = usage.resident(queue_pairs().map(queue))?;
        Ok(Idle {
            bytes: usage.memory()?.saturating_sub(bytes + mock_bytes),
            mock_bytes,
            descriptors: usage.descriptors()?.saturating_sub(descriptors),
            threads: after.len(),
            cores: used.div_duration_f64(watched),
        })
    };

    let (set_up, most_threads) = counting_threads(&usage, || job.set_up())?;
    let set_up_cpu = usage.cpu_time()? - cpu;
    let unused = (!options.brief).then(rest).transpose()?;
    // Standbys are probed after the set-up has ended.
    let background_cpu = usage.background_time()?.saturating_sub(background);
    let carry_and_rest = |unused| job.carry().and_then(|()| Ok([unused, rest()?]));
    let idle = unused.map(carry_and_rest).transpose()?;
    let mappings = usage.mappings()?.saturating_sub(mappings);
    let queue_pairs = queue_pairs().count();
    let status = target.is_braid().then(|| time_status(&usage, shape));
    let fabric_to_break = fabric
        .as_ref()
        .filter(|_| options.failover && target.is_braid());
    let failover = fabric_to_break.map(|it| job.fail_over(it)).transpose()?;
    let created = fabric.iter().flat_map(|it| own(it.calls("create_qp")));
    let probes = created.filter(|it| it.number("send_depth") == 1).count();
    job.close(target)?;
    Ok(Figures {
        set_up,
        set_up_cpu,
        background_cpu,
        mappings,
        most_threads: most_threads.max(idle.as_ref().map_or(0, |[_, used]| used.threads)),
        idle,
        queue_pairs,
        probes,
        status: status.transpose()?,
        failover,
    })
}

fn settings(target: Target, fabric: Option<&Fabric>, host: u8) -> Vec<(String, String)> {
    // NCCL looks for a RoCE port's GIDs in the real sysfs.
    let adapter = |it| match target.is_braid() {
        true => Device::roce(&format!("mlx5_{it}"), 1 + it),
        false => Device::infiniband(&format!("mlx5_{it}"), 1 + it),
    };
    let adapters = (host * ADAPTERS..(host + 1) * ADAPTERS).map(adapter);
    let mock = fabric.map(|it| it.environment(&Host::new(adapters)));
    let own = target.settings().iter();
    let own = own.map(|&(name, value)| (name.to_owned(), value.to_owned()));
    own.chain(mock.unwrap_or_default()).collect()
}

/// Returns how long the work took, and the most threads that were seen meanwhile.
fn counting_threads(
    usage: &Usage,
    work: impl FnOnce() -> Result<()> + Send,
) -> Result<(Duration, usize)> {
    thread::scope(|scope| {
        let began = Instant::now();
        let (worker, mut most) = (scope.spawn(move || work().map(|()| began.elapsed())), 0);
        while !worker.is_finished() {
            thread::sleep(Duration::from_millis(10));
            most = most.max(usage.plugin_threads()?.len());
        }
        Ok((worker.join().expect("the work does not panic")?, most))
    })
}

fn time_status(usage: &Usage, shape: Shape) -> Result<Duration> {
    let began = Instant::now();
    let output = Command::new(paths::command())
        .args(["status", "--json", "--interval", "0", "--pid"])
        .arg(usage.0.to_string())
        .output()?;
    let time = began.elapsed();
    let status: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let peers = status["ranks"][0]["peers"].as_array();
    let peers = peers.context("braid status shows no peers")?.iter();
    let links: u64 = peers.filter_map(|it| it["sending_links"].as_u64()).sum();
    ensure!(
        links == shape.connections as u64,
        "braid status shows {links} links"
    );
    Ok(time)
}

impl Job {
    fn set_up(&self) -> Result<()> {
        let (share, pause) = (self.share(), Duration::from_millis(1));
        // More peers pause longer, to leave the measured process its share of the cores.
        let peers_pause = pause * (1 + self.shape.peers as u32 / 4);
        let partners: Vec<_> = (0..self.ranks.len()).map(|it| self.partners(it)).collect();
        for (rank, partners) in self.ranks.iter().zip(&partners) {
            rank.tell(Order::Listen(share * partners.len()));
        }
        let handles = self.ranks.iter().map(Rank::answer::<Vec<Vec<u8>>>);
        let mut handles = handles.collect::<Result<Vec<_>>>()?;
        for (number, (rank, partners)) in self.ranks.iter().zip(&partners).enumerate() {
            let mut theirs = Vec::new();
            for &partner in partners {
                theirs.extend(handles[partner].drain(..share));
            }
            let pause = if number == 0 { pause } else { peers_pause };
            rank.tell(Order::Connect(theirs, pause));
        }
        self.ranks.iter().try_for_each(Rank::answer)
    }

    /// The ranks that it has connections with, in order.
    fn partners(&self, rank: usize) -> Vec<usize> {
        match self.shape.peers > 0 && (rank == 0 || self.all_to_all) {
            true => (0..self.ranks.len()).filter(|it| *it != rank).collect(),
            false => vec![0],
        }
    }

    /// Carries traffic with one peer at a time.
    fn carry(&self) -> Result<()> {
        let share = self.share();
        for turn in 0..self.shape.peers.max(1) {
            self.ranks[0].tell(Order::Carry(turn * share..(turn + 1) * share));
            if let Some(peer) = self.ranks.get(turn + 1) {
                peer.tell(Order::Carry(0..share));
                peer.answer::<()>()?;
            }
            self.ranks[0].answer::<()>()?;
        }
        Ok(())
    }

    fn fail_over(&self, fabric: &Fabric) -> Result<(Duration, Duration)> {
        let (rank, began) = (&self.ranks[0], Instant::now());
        let cpu = rank.usage().background_time()?;
        rank.tell(Order::AwaitFailovers);
        fabric.take_down("mlx5_0");
        rank.answer::<()>()?;
        let (time, cpu_now) = (began.elapsed(), rank.usage().background_time()?);
        Ok((time, cpu_now.saturating_sub(cpu)))
    }

    fn close(&self, target: Target) -> Result<()> {
        let (transport, ends) = (target.transport(), 2 * self.shape.connections);
        self.ranks[0].tell(Order::Close(transport.into()));
        let proven: usize = self.ranks[0].answer()?;
        ensure!(proven == ends, "{proven} of {ends} were on {transport}");
        Ok(())
    }

    fn share(&self) -> usize {
        self.shape.connections / self.shape.peers.max(1)
    }
}
