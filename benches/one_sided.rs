//! One-sided bandwidth between two processes, beside send/receive in the same run.
//!
//!     BRAID_TRANSPORTS=tcp cargo bench --bench one_sided
//!
//! `ROUNDS` (7) is the number of samples. The figures take turns. Each is the median, and a ratio the
//! median of the rounds' own. With `BRAID_GPU_DIRECT=on`, `ON_GPU=local` puts the measuring rank's
//! memory and that of send/receive on the GPU, and `ON_GPU=both` also its peer's.

use std::env;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use braid::{
    Bootstrap, Communicator, Connection, Location, Memory, Permissions, Piece, RemoteMemory,
    Rendezvous, UniqueId,
};
use nccl_plugin_host::{Buffer, Memory as Kind};
use serde_json::Value;
use testkit::job::{self, Peers};
use testkit::{MIB, PATIENCE, assert_same, paths, pattern, process};

/// As many buffers of 1 MiB as `braid bench` takes turns with.
const SLOTS: usize = 8;
const PIECES: usize = 4096;
const PIECE: usize = 32 << 10;
const TOTAL: usize = PIECES * PIECE;
const SAMPLE_TIME: Duration = Duration::from_millis(200);

type Figures = [f64; 6];

struct Rig {
    connection: Connection,
    local: Memory,
    /// One for each piece of the scatter.
    buffers: Vec<Memory>,
    remote: RemoteMemory,
    /// What the remote memory holds.
    contents: Vec<u8>,
}

/// Where a rank's memory comes from. It must outlive all that it has given out.
struct Heap {
    /// Its GPU allocations, if it is on a GPU.
    on_gpu: Option<Vec<Buffer>>,
}

impl Heap {
    /// `TOTAL` bytes, in registrations of that size.
    fn allocate(&mut self, communicator: &Communicator, size: usize) -> Result<Vec<Memory>> {
        let offsets = (0..TOTAL).step_by(size);
        let Some(allocations) = &mut self.on_gpu else {
            let allocate = |_| Ok(communicator.allocate(size, Permissions::ALL)?);
            return offsets.map(allocate).collect();
        };
        let allocation = Buffer::allocate(Kind::GpuVmm, TOTAL)?;
        let start = allocation.as_ptr();
        allocations.push(allocation);
        let register = |offset| {
            let address = start.wrapping_add(offset).cast();
            // SAFETY: the heap keeps the allocation for longer, and lends no reference to it.
            Ok(unsafe { communicator.register(address, size, Location::Gpu, Permissions::ALL) }?)
        };
        offsets.map(register).collect()
    }
}

fn main() {
    let interface = env::var_os("NCCL_SOCKET_IFNAME").unwrap_or("lo".into());
    let prepare = |_, command: &mut Command| _ = command.env("NCCL_SOCKET_IFNAME", &interface);
    job::run_for(Duration::MAX, 2, prepare, |peers| play(&peers).unwrap());
}

fn play(peers: &Peers) -> Result<()> {
    let ranks_on_gpu = match &*env::var("ON_GPU").unwrap_or_default() {
        "" => 0,
        "local" => 1,
        "both" => 2,
        other => bail!("ON_GPU={other:?} should be local or both"),
    };
    let on_gpu = (peers.rank < ranks_on_gpu).then(Vec::new);
    let mut heap = Heap { on_gpu };
    if peers.rank == 1 {
        let id = peers.recv::<String>().parse()?;
        return serve(&Rendezvous::join(&id, 1, 2, PATIENCE)?, &mut heap);
    }
    let id = UniqueId::new()?;
    peers.send(&id.to_string());
    measure(&Rendezvous::join(&id, 0, 2, PATIENCE)?, &mut heap)
}

fn check(memory: &Memory, expected: &[u8]) -> Result<()> {
    let mut found = vec![0; expected.len()];
    memory.load(0, &mut found)?;
    assert_same(&found, expected);
    Ok(())
}

fn serve(bootstrap: &Rendezvous, heap: &mut Heap) -> Result<()> {
    let communicator = Communicator::new(bootstrap)?;
    let memory = heap.allocate(&communicator, TOTAL)?.remove(0);
    memory.store(0, &pattern(0, TOTAL))?;
    communicator.send_memory(&memory, 0, 0)?;
    while bootstrap.recv(0, 0)? == b"more" {}
    Ok(())
}

fn measure(bootstrap: &Rendezvous, heap: &mut Heap) -> Result<()> {
    let communicator = Communicator::new(bootstrap)?;
    let mut rig = Rig {
        connection: communicator.connect(1, 0).wait(PATIENCE)?,
        local: heap.allocate(&communicator, TOTAL)?.remove(0),
        buffers: heap.allocate(&communicator, PIECE)?,
        remote: communicator.recv_memory(1, 0).wait(PATIENCE)?,
        contents: pattern(0, TOTAL),
    };
    let transport = rig.connection.transport().to_string();
    let count = env::var("ROUNDS").map_or(Ok(7), |it| it.parse::<usize>())?;
    let mut rounds = Vec::new();
    // The first round registers memory and opens streams, and does not count.
    for round in 0..=count.max(1) {
        let figures = [
            send_and_receive(&transport, rig.local.location())?,
            rig.writes(round)?,
            rig.reads()?,
            rig.whole_read()?,
            rig.scatter()?,
            rig.small_write()?,
        ];
        rounds.extend((round > 0).then_some(figures));
        bootstrap.send(1, 0, b"more")?;
    }
    bootstrap.send(1, 0, b"done")?;
    report(&transport, &rounds);
    Ok(())
}

fn report(transport: &str, rounds: &[Figures]) {
    // Each with its unit, and the figure that it is held against.
    let rows = [
        ("send/receive of 1 MiB", "GB/s", None),
        ("writes of 1 MiB", "GB/s", Some(0)),
        ("reads of 1 MiB", "GB/s", Some(0)),
        ("one read of 128 MiB", "GB/s", None),
        ("4,096 pieces of 32 KiB", "GB/s", Some(3)),
        ("write of 8 B and flush", "us", None),
    ];
    let median = |of: &dyn Fn(&Figures) -> f64| {
        let mut all: Vec<_> = rounds.iter().map(of).collect();
        all.sort_by(f64::total_cmp);
        all[all.len() / 2]
    };
    println!("over {transport}");
    for (index, (name, unit, base)) in rows.into_iter().enumerate() {
        let ratio = |base: usize| {
            let ratio = median(&|it| it[index] / it[base]);
            format!("  {ratio:.2}x {}", rows[base].0)
        };
        let (figure, ratio) = (median(&|it| it[index]), base.map(ratio).unwrap_or_default());
        println!("{name:24}{figure:8.3} {unit}{ratio}");
    }
}

/// Measures the plugin with `braid bench`, in processes of its own.
fn send_and_receive(transport: &str, location: Location) -> Result<f64> {
    let memory = match location {
        Location::Host => "host",
        Location::Gpu => "gpu",
    };
    let mut bench = Command::new(paths::command());
    bench.args(["bench", "--sizes", "1M", "--rounds", "1", "--json"]);
    bench.arg(format!("--sample-ms={}", SAMPLE_TIME.as_millis()));
    bench
        .args(["--memory", memory, "--plugin"])
        .arg(paths::plugin());
    let report: Value = serde_json::from_str(&process::run(&mut bench))?;
    let (plugin, used) = (&report["plugins"][0], &report["plugins"][0]["transport"]);
    ensure!(
        used == transport,
        "send/receive ran over {used}, not {transport}"
    );
    let rate = plugin["results"][0]["bandwidth_gb_s"]["median"].as_f64();
    rate.context("braid bench gave no bandwidth")
}

impl Rig {
    /// The reads that follow check what these wrote.
    fn writes(&mut self, round: usize) -> Result<f64> {
        let fresh = pattern(1 + round, SLOTS * MIB);
        self.local.store(0, &fresh)?;
        self.contents[..fresh.len()].copy_from_slice(&fresh);
        self.in_turns(|at| {
            self.connection
                .write(&self.remote, at, &self.local, at, MIB)
        })
    }

    fn reads(&self) -> Result<f64> {
        self.local.store(0, &vec![0; SLOTS * MIB])?;
        let rate =
            self.in_turns(|at| self.connection.read(&self.local, at, &self.remote, at, MIB))?;
        check(&self.local, &self.contents[..SLOTS * MIB])?;
        Ok(rate)
    }

    fn whole_read(&self) -> Result<f64> {
        self.local.store(0, &vec![0; TOTAL])?;
        let rate = self.rate(TOTAL, || {
            self.connection.read(&self.local, 0, &self.remote, 0, TOTAL)
        })?;
        check(&self.local, &self.contents)?;
        Ok(rate)
    }

    /// No two pieces in a row are neighbours, at either end.
    fn scatter(&self) -> Result<f64> {
        let piece = |(index, dst)| Piece {
            dst,
            dst_offset: 0,
            src_offset: index * 1031 % PIECES * PIECE,
            size: PIECE,
        };
        let pieces: Vec<_> = self.buffers.iter().enumerate().map(piece).collect();
        self.buffers
            .iter()
            .try_for_each(|it| it.store(0, &[0; PIECE]))?;
        let rate = self.rate(TOTAL, || {
            self.connection.read_scattered(&self.remote, &pieces)
        })?;
        for piece in &pieces {
            check(piece.dst, &self.contents[piece.src_offset..][..PIECE])?;
        }
        Ok(rate)
    }

    /// In microseconds.
    fn small_write(&self) -> Result<f64> {
        let rate = self.rate(1, || {
            self.connection.write(&self.remote, 0, &self.local, 0, 8)
        })?;
        Ok(1e-3 / rate)
    }

    fn in_turns(&self, operation: impl Fn(usize) -> braid::Result<()>) -> Result<f64> {
        let offsets = || (0..TOTAL / MIB).map(|turn| turn % SLOTS * MIB);
        self.rate(TOTAL, || offsets().try_for_each(&operation))
    }

    /// In 10^9 bytes a second, flushing after each batch.
    fn rate(&self, bytes: usize, batch: impl Fn() -> braid::Result<()>) -> Result<f64> {
        let (began, mut total) = (Instant::now(), 0);
        while began.elapsed() < SAMPLE_TIME {
            batch()?;
            self.connection.flush(Duration::MAX)?;
            total += bytes;
        }
        Ok(total as f64 / began.elapsed().as_secs_f64() / 1e9)
    }
}
