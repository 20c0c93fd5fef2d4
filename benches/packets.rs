//! Counts the packets that a message takes between two Soft-RoCE devices: both directions, with
//! acknowledgements, probes and whatever else the plugin sends meanwhile. `scripts/packet-table`
//! runs it in the guest.
//!
//!     packets PLUGIN OTHER_PLUGIN

use std::collections::VecDeque;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use nccl_plugin_host::{Buffer, Net, Plugin, RecvComm, Region, SendComm};
use testkit::{KIB, MIB};

const ROLE: &str = "--counted";
const ENDS: [&str; 2] = ["rxe_a0", "rxe_b0"];

const MTU: usize = 4096;
const ROOM: usize = 16 * MIB;
/// No packet for this long means that set-up, or a row's last acknowledgement, is over.
const QUIET: Duration = Duration::from_millis(700);
const PATIENCE: Duration = Duration::from_secs(120);

struct Row {
    name: &'static str,
    bytes: usize,
    in_flight: usize,
    /// Messages to a receive.
    group: usize,
    messages: usize,
}

const ROWS: [Row; 8] = [
    row("8 B", 8, 1, 1, 1024),
    row("8 B, 8 in flight", 8, 8, 1, 1024),
    row("32 KiB", 32 * KIB, 1, 1, 256),
    row("128 KiB, 8 in flight", 128 * KIB, 8, 1, 256),
    row("128 KiB, in groups of 8", 128 * KIB, 8, 8, 256),
    row("1 MiB", MIB, 1, 1, 64),
    row("1 MiB, 4 in flight", MIB, 4, 1, 64),
    row("16 MiB", ROOM, 1, 1, 4),
];

const fn row(
    name: &'static str,
    bytes: usize,
    in_flight: usize,
    group: usize,
    messages: usize,
) -> Row {
    Row {
        name,
        bytes,
        in_flight,
        group,
        messages,
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match &arguments[..] {
        [role, plugin] if role == ROLE => count(plugin),
        [own, other] => compare(own, other),
        _ => {
            eprintln!("skipped: this needs the Soft-RoCE guest; run scripts/packet-table");
            Ok(())
        }
    }
}

fn compare(own: &str, other: &str) -> Result<()> {
    for (title, adaptive) in [("packets per message", "0"), ("with adaptive routing", "1")] {
        let (own, other) = (run(own, adaptive)?, run(other, adaptive)?);
        println!("{title:26}     Braid      NCCL  ratio");
        for ((row, own), other) in ROWS.iter().zip(own).zip(other) {
            println!("{:26} {own:9.2} {other:9.2} {:6.3}", row.name, own / other);
        }
    }
    Ok(())
}

/// Each plugin has a process of its own, so that the other sends nothing meanwhile.
fn run(plugin: &str, adaptive: &str) -> Result<Vec<f64>> {
    let output = Command::new(env::current_exe()?)
        .args([ROLE, plugin])
        .env("NCCL_IB_ADAPTIVE_ROUTING", adaptive)
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("NCCL_SHM_DISABLE", "1")
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "{plugin} failed");
    let lines = String::from_utf8(output.stdout)?;
    lines.lines().map(|line| Ok(line.parse()?)).collect()
}

fn count(plugin: &str) -> Result<()> {
    let net = Plugin::load(plugin)?.init()?;
    let (sender, receiver) = net.connect_to_self(device(&net, ENDS[0])?, device(&net, ENDS[1])?)?;
    let (source, target) = (Buffer::new(ROOM), Buffer::new(ROOM));
    let link = Link {
        from: sender.register(&source)?,
        to: receiver.register(&target)?,
        sender,
        receiver,
    };
    link.carry(&ROWS[0])?;
    let mut before = Sent::once_quiet()?;
    for (row, seed) in ROWS.iter().zip(1..) {
        let used = 0..row.bytes * row.in_flight;
        source.fill_pattern(used.clone(), seed);
        link.carry(row)?;
        let after = Sent::once_quiet()?;
        let wrong = target.pattern_mismatch(used, seed);
        ensure!(wrong.is_none(), "{}: byte {wrong:?} is wrong", row.name);
        let (rdma, tcp) = (after.rdma - before.rdma, after.tcp - before.tcp);
        let least = row.messages * row.bytes.div_ceil(MTU);
        ensure!(rdma >= least, "{}: the data did not go by RDMA", row.name);
        println!("{}", (rdma + tcp) as f64 / row.messages as f64);
        before = after;
    }
    Ok(())
}

fn device(net: &Net, name: &str) -> Result<i32> {
    for index in 0..net.devices()? {
        if net.properties(index)?.name == name {
            return Ok(index);
        }
    }
    bail!("the plugin has no device {name}; run this through scripts/packet-table")
}

struct Link {
    sender: SendComm,
    receiver: RecvComm,
    from: Region,
    to: Region,
}

impl Link {
    /// Like NCCL, it posts what it can, and tests the oldest request of each end.
    fn carry(&self, row: &Row) -> Result<()> {
        let place = |number: usize| {
            let start = number % row.in_flight * row.bytes;
            start..start + row.bytes
        };
        let tag = |number: usize| (number % row.group) as i32;
        let (mut sends, mut receives) = (VecDeque::new(), VecDeque::new());
        let (mut sent, mut posted, start) = (0, 0, Instant::now());
        while sent < row.messages || !sends.is_empty() || !receives.is_empty() {
            if posted < row.messages && receives.len() * row.group < row.in_flight {
                let slice = |number| self.to.slice(place(number)).tagged(tag(number));
                let group: Vec<_> = (posted..posted + row.group).map(slice).collect();
                if let Some(request) = self.receiver.irecv(&group)? {
                    receives.push_back(request);
                    posted += row.group;
                }
            }
            if sent < row.messages && sends.len() < row.in_flight {
                let message = self.from.slice(place(sent)).tagged(tag(sent));
                if let Some(request) = self.sender.isend(message)? {
                    sends.push_back(request);
                    sent += 1;
                }
            }
            for (comm, open) in [(&*self.sender, &mut sends), (&self.receiver, &mut receives)] {
                if let Some(oldest) = open.front_mut()
                    && let Some(sizes) = comm.test(oldest)?
                {
                    let are_right = sizes.iter().all(|&size| size == row.bytes);
                    ensure!(are_right, "{}: messages came as {sizes:?}", row.name);
                    open.pop_front();
                }
            }
            ensure!(start.elapsed() < PATIENCE, "{} did not finish", row.name);
            thread::yield_now();
        }
        Ok(())
    }
}

/// By every RDMA device of the guest, and by its TCP.
#[derive(Clone, Copy, PartialEq)]
struct Sent {
    rdma: usize,
    tcp: usize,
}

impl Sent {
    fn once_quiet() -> Result<Self> {
        let (mut last, start) = (Self::now()?, Instant::now());
        loop {
            thread::sleep(QUIET);
            if std::mem::replace(&mut last, Self::now()?) == last {
                return Ok(last);
            }
            ensure!(start.elapsed() < PATIENCE, "an idle link keeps sending");
        }
    }

    fn now() -> Result<Self> {
        let mut rdma = 0;
        for device in fs::read_dir("/sys/class/infiniband")? {
            let counter = device?.path().join("ports/1/hw_counters/sent_pkts");
            rdma += fs::read_to_string(counter)?.trim().parse::<usize>()?;
        }
        let counters = fs::read_to_string("/proc/net/snmp")?;
        let mut lines = counters.lines().filter(|line| line.starts_with("Tcp:"));
        let mut words = || lines.next().unwrap_or_default().split(' ');
        let found = words().zip(words()).find(|(name, _)| *name == "OutSegs");
        let tcp = found.context("the kernel counts no TCP segments")?.1;
        let tcp = tcp.parse()?;
        Ok(Self { rdma, tcp })
    }
}
