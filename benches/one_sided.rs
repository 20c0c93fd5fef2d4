//! One-sided bandwidth between two processes, beside send/receive in the same run.
//!
//!     BRAID_TRANSPORTS=tcp cargo bench --bench one_sided
//!
//! `ROUNDS` (7) is the number of samples. The figures take turns. Each is the median, and a ratio the
//! median of the rounds' own. With `BRAID_GPU_DIRECT=on`, `ON_GPU=local` puts the measuring rank's
//! memory and that of send/receive on the GPU, and `ON_GPU=both` also its peer's.

#[path = "../examples/job/mod.rs"]
mod job;

use std::env;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use braid::{
    Bootstrap, Communicator, Connection, Location, Memory, Permissions, Piece, RemoteMemory,
    Rendezvous,
};
use job::{PATIENCE, check, pattern};
use nccl_plugin_host::{Buffer, Memory as Kind};
use serde_json::Value;

const MIB: usize = 1 << 20;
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
    fn allocate(&mut self, communicator: &Communicator, size: usize) -> job::Result<Vec<Memory>> {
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

fn main() -> ExitCode {
    job::run(2, |bootstrap| {
        let ranks_on_gpu = match &*env::var("ON_GPU").unwrap_or_default() {
            "" => 0,
            "local" => 1,
            "both" => 2,
            other => return Err(format!("ON_GPU={other:?} should be local or both").into()),
        };
        let on_gpu = (bootstrap.rank() < ranks_on_gpu).then(Vec::new);
        let mut heap = Heap { on_gpu };
        match bootstrap.rank() {
            0 => measure(bootstrap, &mut heap),
            _ => serve(bootstrap, &mut heap),
        }
    })
}

fn serve(bootstrap: &Rendezvous, heap: &mut Heap) -> job::Result<()> {
    let communicator = Communicator::new(bootstrap)?;
    let memory = heap.allocate(&communicator, TOTAL)?.remove(0);
    memory.store(0, &pattern(0, TOTAL))?;
    communicator.send_memory(&memory, 0, 0)?;
    while bootstrap.recv(0, 0)? == b"more" {}
    Ok(())
}

fn measure(bootstrap: &Rendezvous, heap: &mut Heap) -> job::Result<()> {
    let communicator = Communicator::new(bootstrap)?;
    let mut rig = Rig {
        connection: communicator.connect(1, 0).wait(PATIENCE)?,
        local: heap.allocate(&communicator, TOTAL)?.remove(0),
        buffers: heap.allocate(&communicator, PIECE)?,
        remote: communicator.recv_memory(1, 0).wait(PATIENCE)?,
        contents: pattern(0, TOTAL),
    };
    let transport = rig.connection.transport().to_string();
    let mut rounds = Vec::new();
    // The first round registers memory and opens streams, and does not count.
    for round in 0..=job::number("ROUNDS", 7)?.max(1) {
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
            format!(
                "  {:.2}x {}",
                median(&|it| it[index] / it[base]),
                rows[base].0
            )
        };
        let (figure, ratio) = (median(&|it| it[index]), base.map(ratio).unwrap_or_default());
        println!("{name:24}{figure:8.3} {unit}{ratio}");
    }
}

/// By the plugin, in processes of its own.
fn send_and_receive(transport: &str, location: Location) -> job::Result<f64> {
    let [library, bundled] = ["libbraid.so", "braid"]
        .map(|name| env::current_exe().map(|program| program.with_file_name(name)));
    let command = Some(bundled?).filter(|it| it.is_file());
    let memory = match location {
        Location::Host => "host",
        Location::Gpu => "gpu",
    };
    let output = Command::new(command.unwrap_or(env!("CARGO_BIN_EXE_braid").into()))
        .args([
            "bench",
            "--sizes",
            "1M",
            "--rounds",
            "1",
            "--json",
            "--sample-ms",
        ])
        .arg(SAMPLE_TIME.as_millis().to_string())
        .args(["--memory", memory, "--plugin"])
        .arg(library?)
        .output()?;
    let complaint = || {
        format!(
            "braid bench failed: {}",
            String::from_utf8_lossy(&output.stderr)
        )
    };
    let report: Value = serde_json::from_slice(&output.stdout).map_err(|_| complaint())?;
    let plugin = &report["plugins"][0];
    if plugin["transport"] != transport {
        return Err(format!(
            "send/receive ran over {}, not {transport}",
            plugin["transport"]
        )
        .into());
    }
    Ok(plugin["results"][0]["bandwidth_gb_s"]["median"]
        .as_f64()
        .ok_or_else(complaint)?)
}

impl Rig {
    /// The reads that follow check what these wrote.
    fn writes(&mut self, round: u32) -> job::Result<f64> {
        let fresh = pattern(1 + u64::from(round), SLOTS * MIB);
        self.local.store(0, &fresh)?;
        self.contents[..fresh.len()].copy_from_slice(&fresh);
        self.in_turns(|at| {
            self.connection
                .write(&self.remote, at, &self.local, at, MIB)
        })
    }

    fn reads(&self) -> job::Result<f64> {
        self.local.store(0, &vec![0; SLOTS * MIB])?;
        let rate =
            self.in_turns(|at| self.connection.read(&self.local, at, &self.remote, at, MIB))?;
        check(&self.local, 0, &self.contents[..SLOTS * MIB])?;
        Ok(rate)
    }

    fn whole_read(&self) -> job::Result<f64> {
        self.local.store(0, &vec![0; TOTAL])?;
        let rate = self.rate(TOTAL, || {
            self.connection.read(&self.local, 0, &self.remote, 0, TOTAL)
        })?;
        check(&self.local, 0, &self.contents)?;
        Ok(rate)
    }

    /// No two pieces in a row are neighbours, at either end.
    fn scatter(&self) -> job::Result<f64> {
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
            check(piece.dst, 0, &self.contents[piece.src_offset..][..PIECE])?;
        }
        Ok(rate)
    }

    /// In microseconds.
    fn small_write(&self) -> job::Result<f64> {
        let rate = self.rate(1, || {
            self.connection.write(&self.remote, 0, &self.local, 0, 8)
        })?;
        Ok(1e-3 / rate)
    }

    fn in_turns(&self, operation: impl Fn(usize) -> braid::Result<()>) -> job::Result<f64> {
        let offsets = || (0..TOTAL / MIB).map(|turn| turn % SLOTS * MIB);
        self.rate(TOTAL, || offsets().try_for_each(&operation))
    }

    /// In 10^9 bytes a second, flushing after each batch.
    fn rate(&self, bytes: usize, batch: impl Fn() -> braid::Result<()>) -> job::Result<f64> {
        let (began, mut total) = (Instant::now(), 0);
        while began.elapsed() < SAMPLE_TIME {
            batch()?;
            self.connection.flush(Duration::MAX)?;
            total += bytes;
        }
        Ok(total as f64 / began.elapsed().as_secs_f64() / 1e9)
    }
}
