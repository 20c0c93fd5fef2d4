//! `braid check`. Rank 0 is the root: it gathers the other ranks, gives every host its orders, and
//! prints the result. `braid doctor --listen` leads its one peer in the same way.

pub mod agent;
mod culprits;
pub mod hosts;
mod place;
pub mod rails;
mod report;
pub mod survey;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::{Deserialize, Serialize};

use self::agent::{Agent, Order};
use self::hosts::Hosts;
use self::place::Place;
use self::report::Report;
use self::survey::Plan;
use crate::meeting::{self, Address, Channel, Listener};
use crate::{doctor, style};

const COMMAND: &str = "check";
/// A rank says who it is right after its greeting.
const JOINING_TIME: Duration = Duration::from_secs(5);
/// Where no terminal shows a bar, a line of progress comes this often.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

const MORE_HELP: &str = "\
Run it where the job runs: in its container, as its user, with its environment.

Examples:
  srun --ntasks-per-node 1 braid check
  mpirun --hostfile hosts --map-by ppr:1:node braid check
  torchrun --nnodes 4 --node-rank $NODE --master-addr $HEAD --no-python braid check
  braid check --root node0 --rank $R --hosts 4

Rank 0 prints the result. Exit status: 0 if there is no culprit, 1 if there is one
or the check could not run, 2 for a wrong command line.";

#[derive(clap::Args)]
#[command(after_help = MORE_HELP)]
pub struct Options {
    /// The host of rank 0, as HOST or HOST:PORT [default: from the launcher, port 18620]
    #[arg(long, value_name = "HOST", value_parser = Address::parse_peer)]
    root: Option<Address>,

    /// This host's number, from 0 [default: from the launcher]
    #[arg(long, value_name = "R", requires_all = ["hosts", "root"])]
    rank: Option<u32>,

    /// The number of hosts [default: from the launcher]
    #[arg(long, value_name = "N", requires = "rank", value_parser = value_parser!(u32).range(1..))]
    hosts: Option<u32>,

    /// Measure every pair of hosts on each rail, and not only four for each NIC
    #[arg(long)]
    all_pairs: bool,

    /// Also call a path slow below this many Gbit/s, even if all are alike
    #[arg(long, value_name = "GBIT/S", default_value = "0", value_parser = parse_rate)]
    min_gbps: f64,

    /// How long each pair's traffic runs
    #[arg(long, value_name = "MS", default_value_t = 400, value_parser = value_parser!(u32).range(50..=60_000))]
    sample_ms: u32,

    /// Print JSON, with every pair in it, instead of a heat map
    #[arg(long)]
    json: bool,

    /// How long to wait for all hosts to join
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u16).range(1..))]
    timeout: u16,
}

/// A rank's first message to the root.
#[derive(Serialize, Deserialize)]
struct Joining {
    rank: u32,
    size: u32,
    /// Ranks with the same value have the same NICs. `None` for a rank that the user calls a host.
    network_stack: Option<String>,
}

/// What every rank learns at the end.
#[derive(Serialize, Deserialize)]
struct Outcome {
    is_healthy: bool,
    headline: String,
}

/// The ranks that the root has gathered.
struct Gathering {
    /// The lowest rank of each host but the root's, in order.
    measuring: BTreeMap<u32, Channel>,
    absent: Vec<u32>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let place = Place::of(options)?;
    let (_, checkup, findings) = doctor::examine();
    let timeout = Duration::from_secs(options.timeout.into());
    let agent = Agent {
        checkup: &checkup,
        findings: &findings,
        timeout,
    };
    let joining = Joining {
        rank: place.rank,
        size: place.size,
        network_stack: (place.is_launched).then(|| network_stack(&checkup.host.host)),
    };
    let outcome = if place.rank == 0 {
        lead(options, agent, gather(&place, joining, timeout)?)?
    } else {
        let mut root = meeting::join(&place.root, COMMAND, "braid check --rank 0", timeout)?;
        root.send(&joining);
        let outcome: Outcome = agent.serve(&mut root)?;
        if !place.is_launched {
            eprintln!("{}", style::sanitize(&outcome.headline));
        }
        outcome
    };
    Ok(ExitCode::from(u8::from(!outcome.is_healthy)))
}

fn lead(options: &Options, own: Agent, gathering: Gathering) -> Result<Outcome> {
    let ranks: Vec<_> = [0]
        .into_iter()
        .chain(gathering.measuring.keys().copied())
        .collect();
    let plan = Plan {
        all_pairs: options.all_pairs,
        sample_time: Duration::from_millis(options.sample_ms.into()),
        least_rate: options.min_gbps * 1e9 / 8.0,
    };
    Hosts::lead(
        own,
        COMMAND,
        gathering.measuring.into_values().collect(),
        |hosts| {
            let report = Report::make(hosts, &ranks, &gathering.absent, &plan, progress()?);
            // A launcher may end all ranks as soon as one has failed, so the result is printed first.
            match options.json {
                true => style::print_json(&report)?,
                false => {
                    style::print(text::render(&report, style::terminal_width().unwrap_or(80)))?
                }
            }
            Ok(Outcome {
                is_healthy: report.healthy,
                headline: report.headline(),
            })
        },
    )
}

fn gather(place: &Place, own: Joining, timeout: Duration) -> Result<Gathering> {
    let mut joined = BTreeMap::<u32, (Channel, Option<String>)>::new();
    if let Err(error) = take_ranks(place, timeout, &mut joined) {
        let give_up = Order::Finish(Err(format!("{error:#}")));
        joined
            .values()
            .for_each(|(channel, _)| channel.send(&give_up));
        return Err(error);
    }
    let absent = (1..place.size)
        .filter(|it| !joined.contains_key(it))
        .collect();
    let (mut stacks, mut measuring) = (BTreeSet::from_iter(own.network_stack), BTreeMap::new());
    for (rank, (channel, stack)) in joined {
        if stack.is_none_or(|stack| stacks.insert(stack)) {
            measuring.insert(rank, channel);
        } else {
            channel.send(&Order::Finish(Ok(serde_json::to_value(Outcome {
                is_healthy: true,
                headline: "another rank measures this host".into(),
            })?)));
        }
    }
    Ok(Gathering { measuring, absent })
}

/// Returns when all ranks have joined, or the time is up.
fn take_ranks(
    place: &Place,
    timeout: Duration,
    joined: &mut BTreeMap<u32, (Channel, Option<String>)>,
) -> Result<()> {
    if place.size == 1 {
        return Ok(());
    }
    // The root holds a socket for each rank.
    rlimit::increase_nofile_limit(u64::MAX)?;
    let mut listener = Listener::open(&place.listening_address(), COMMAND, "--root")?;
    let deadline = Some(Instant::now() + timeout);
    while joined.len() + 1 < place.size as usize
        && let Some(mut channel) = listener.accept(deadline)?
    {
        // A rank that has ended meanwhile is named as absent.
        let Ok(Joining {
            rank,
            size,
            network_stack,
        }) = channel.receive(JOINING_TIME)
        else {
            continue;
        };
        let (peer, is_taken) = (
            channel.peer.clone(),
            rank == 0 || joined.contains_key(&rank),
        );
        // The rank is listed even if it is wrong, so that it hears why the check ends.
        joined.insert(if is_taken { 0 } else { rank }, (channel, network_stack));
        ensure!(
            !is_taken,
            "{peer} is the second to say that it is rank {rank}; give each its own"
        );
        ensure!(
            size == place.size && rank < size,
            "rank {rank} at {peer} counts {size} ranks and rank 0 counts {}; give all the same number",
            place.size
        );
    }
    Ok(())
}

fn network_stack(host: &str) -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{host} {} {}", boot.trim(), namespace.display())
}

/// Shows a bar on a terminal. A launcher gives its ranks pipes, which get a line now and then.
fn progress() -> Result<impl FnMut(usize, usize)> {
    let style = ProgressStyle::with_template("round {pos} of {len} {wide_bar} {eta} left")?;
    let bar = ProgressBar::no_length()
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let mut last_line = None::<Instant>;
    Ok(move |done: usize, planned: usize| {
        bar.set_length(planned as u64);
        bar.set_position(done as u64 + 1);
        let is_due = last_line.is_none_or(|time| time.elapsed() >= PROGRESS_INTERVAL);
        if is_due && !std::io::stderr().is_terminal() {
            eprintln!("round {} of {planned}", done + 1);
            last_line = Some(Instant::now());
        }
    })
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let rate = text
        .trim()
        .parse()
        .ok()
        .filter(|it| (0.0..=1e6).contains(it));
    rate.ok_or("expected a number of Gbit/s, such as 350 or 9.5")
}
