//! `braid doctor`, and its command line.

mod advice;
mod conf;
mod exchange;
mod gpus;
mod matrix;
mod sources;
mod text;

use std::cmp::Reverse;
use std::fmt;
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

pub fn run(options: &Options) -> Result<ExitCode> {
    let (sources, mut findings) = Sources::gather();
    let mut checkup = Checkup::of(|name| sources.value(name));
    findings.append(&mut checkup.findings);
    let run = |exchange: Exchange| exchange.run(&checkup, &findings);
    let peer = Exchange::connect(options).and_then(|exchange| exchange.map(run).transpose());
    let sides = peer.unwrap_or_else(|error| {
        // What is known of this host is still worth printing.
        findings.push(Topic::Peer.failure(format!("{error:#}")));
        None
    });
    let peer =
        (sides.as_ref()).and_then(|(ours, theirs)| Matrix::judge(ours, theirs, &mut findings));
    let profile = match (&sides, &peer) {
        (Some((ours, theirs)), Some(matrix)) => Advice::for_pair(ours, theirs, matrix),
        _ => Advice::for_host(&checkup),
    };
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

const DEFAULT_PORT: u16 = 18620;
const MORE_HELP: &str = "\
Run it where the job runs: in its container, as its user, with its environment.

Examples:
  braid doctor                 this host
  braid doctor --listen        on one host, and on another:
  braid doctor --peer node7    probe every pair of NICs between the two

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
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address, conflicts_with = "peer")]
    #[arg(num_args = 0..=1, default_missing_value = "")]
    pub listen: Option<Address>,

    /// Probe every pair of NICs with the `braid doctor --listen` at HOST or HOST:PORT
    #[arg(long, value_name = "HOST", value_parser = parse_peer)]
    pub peer: Option<Address>,

    /// How long to wait for the peer, and then how long to probe at most
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u16).range(1..))]
    timeout: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// Empty for every address of this host.
    pub host: String,
    pub port: u16,
}

impl Options {
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

fn parse_peer(text: &str) -> Result<Address, &'static str> {
    let address = Some(parse_address(text)?).filter(|address| !address.host.is_empty());
    address.ok_or("expected the peer's name or address")
}

fn parse_address(text: &str) -> Result<Address, &'static str> {
    let bracketed = text.strip_prefix('[').and_then(|it| it.split_once(']'));
    let (host, port) = match bracketed {
        Some((host, "")) => (host, None),
        Some((host, rest)) => (host, Some(rest.strip_prefix(':').unwrap_or_default())),
        // A bare IPv6 address.
        None if text.matches(':').count() > 1 => (text, None),
        None => (text.split_once(':')).map_or((text, None), |(host, port)| (host, Some(port))),
    };
    // The resolver would take a bare number for an IPv4 address.
    if host.parse::<u32>().is_ok() {
        return Err("a port needs a colon before it");
    }
    let port = port.map_or(Ok(DEFAULT_PORT), str::parse);
    Ok(Address {
        host: host.into(),
        port: port.map_err(|_| "expected a port from 0 to 65535 after the colon")?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_may_leave_out_their_port() {
        for (text, whole) in [
            ("node7", "node7:18620"),
            ("node7:9", "node7:9"),
            ("192.0.2.1", "192.0.2.1:18620"),
            ("2001:db8::1", "[2001:db8::1]:18620"),
            ("[2001:db8::1]", "[2001:db8::1]:18620"),
            ("[fe80::1%eth0]:9", "[fe80::1%eth0]:9"),
            (":9", ":9"),
        ] {
            assert_eq!(parse_address(text).unwrap().to_string(), whole);
        }
        for text in ["", ":9", "9", "node7:", "node7:65536", "[::1]9"] {
            assert!(parse_peer(text).is_err(), "{text}");
        }
    }
}
