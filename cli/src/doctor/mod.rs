//! `braid doctor`, and its command line.

mod advice;
mod conf;
mod exchange;
mod gpus;
mod matrix;
mod sources;
mod text;

use std::cmp::Reverse;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use braid::tools::checkup::{Checkup, Finding, FirmwareCall, Host, Severity, Topic};
use clap::value_parser;
use serde::Serialize;

use self::advice::Advice;
use self::exchange::Exchange;
use self::gpus::GpuPair;
use self::matrix::Matrix;
use self::sources::Setting;
pub use self::sources::Sources;
use crate::check::agent::Agent;
use crate::meeting::Address;
use crate::style;

/// `--json` prints these fields under these names, so none may be renamed or removed.
#[derive(Serialize)]
struct Diagnosis {
    version: &'static str,
    healthy: bool,
    #[serde(flatten)]
    host: Host,
    settings: Vec<Setting>,
    profile: Advice,
    peer: Option<Matrix>,
    firmware: Option<Vec<FirmwareCall>>,
    gpu_pairs: Option<Vec<GpuPair>>,
    /// The findings, with the failures first.
    findings: Vec<Finding>,
}

/// What this host can tell by itself, with the settings that a job would have.
pub fn examine() -> (Sources, Checkup, Vec<Finding>) {
    let (sources, mut findings) = Sources::gather();
    let mut checkup = Checkup::of(|name| sources.value(name));
    findings.append(&mut checkup.findings);
    (sources, checkup, findings)
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let (sources, checkup, mut findings) = examine();
    let agent = Agent {
        checkup: &checkup,
        findings: &findings,
        timeout: Duration::from_secs(options.timeout.into()),
    };
    let exchange = Exchange::run(options, agent).unwrap_or_else(|error| {
        // What is known of this host is still worth printing.
        findings.push(Topic::Peer.failure(format!("{error:#}")));
        None
    });
    let (mut peer, mut profile) = (None, Advice::for_host(&checkup));
    if let Some(Exchange {
        sides: [ours, theirs],
        findings: losses,
    }) = exchange
    {
        peer = Matrix::judge(&ours, &theirs, &mut findings);
        findings.extend(losses);
        if let Some(matrix) = &peer {
            profile = Advice::for_pair(&ours, &theirs, matrix);
        }
    }
    let firmware = (options.firmware).then(|| checkup.time_firmware(&mut findings));
    let gpu_pairs = (options.gpus).then(|| gpus::examine(&checkup, &mut findings));
    findings.sort_by_key(|finding| Reverse(finding.severity));
    let diagnosis = Diagnosis {
        version: env!("CARGO_PKG_VERSION"),
        healthy: findings.iter().all(|it| it.severity != Severity::Failure),
        host: checkup.host,
        settings: sources.settings(),
        profile,
        peer,
        firmware,
        gpu_pairs,
        findings,
    };
    if options.json {
        style::print_json(&diagnosis)?;
    } else {
        style::print(text::render(&diagnosis, options.all))?;
    }
    Ok(ExitCode::from(u8::from(!diagnosis.healthy)))
}

const MORE_HELP: &str = "\
Run it where the job runs: in its container, as its user, with its environment.

Examples:
  braid doctor                 this host
  braid doctor --listen        on one host, and on another:
  braid doctor --peer node7    probe every pair of NICs between the two

`braid check` measures the NICs of many hosts.

Exit status: 0 if there are at most warnings, 1 after a failure, 2 for a wrong command line.";

#[derive(clap::Args)]
#[command(after_help = MORE_HELP)]
pub struct Options {
    /// Also list every GID, and the settings that are at their defaults
    #[arg(long)]
    pub all: bool,

    /// Print JSON, with everything in it, instead of tables
    #[arg(long)]
    pub json: bool,

    /// Time each adapter's firmware, with one thread and with several
    #[arg(long)]
    firmware: bool,

    /// Try each RDMA port on the memory of each NVIDIA GPU, which takes a CUDA context on each
    #[arg(long)]
    gpus: bool,

    /// Wait for one `braid doctor --peer`, at ADDRESS, ADDRESS:PORT or :PORT [default: every
    /// address, port 18620]
    #[arg(long, value_name = "ADDRESS", value_parser = Address::parse, conflicts_with = "peer")]
    #[arg(num_args = 0..=1, default_missing_value = "")]
    pub listen: Option<Address>,

    /// Probe every pair of NICs with the `braid doctor --listen` at HOST or HOST:PORT
    #[arg(long, value_name = "HOST", value_parser = Address::parse_peer)]
    pub peer: Option<Address>,

    /// How long to wait for the peer, and then how long to probe at most
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u16).range(1..))]
    timeout: u16,
}
