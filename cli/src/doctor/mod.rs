//! `braid doctor`.

mod conf;
mod exchange;
mod matrix;
mod options;
mod sources;
mod text;

use std::cmp::Reverse;
use std::process::ExitCode;

use anyhow::Result;
use braid::tools::checkup::{Checkup, Finding, Host, Severity, Topic};
use serde::Serialize;

pub use options::Options;

use self::exchange::Exchange;
use self::matrix::Matrix;
use self::sources::{Setting, Sources};
use crate::style;

/// `--json` prints these fields under these names, so none may be renamed or removed.
#[derive(Serialize)]
struct Diagnosis {
    version: &'static str,
    healthy: bool,
    #[serde(flatten)]
    host: Host,
    settings: Vec<Setting>,
    peer: Option<Matrix>,
    /// The findings, with the failures first.
    findings: Vec<Finding>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let (sources, mut findings) = Sources::gather();
    let mut checkup = Checkup::of(|name| sources.value(name));
    findings.append(&mut checkup.findings);
    let run = |exchange: Exchange| exchange.run(&checkup, &findings);
    let peer = Exchange::connect(options).and_then(|exchange| exchange.map(run).transpose());
    let peer = match peer {
        Ok(sides) => sides.and_then(|(ours, theirs)| Matrix::judge(&ours, &theirs, &mut findings)),
        // What is known of this host is still worth printing.
        Err(error) => {
            findings.push(Topic::Peer.failure(format!("{error:#}")));
            None
        }
    };
    findings.sort_by_key(|finding| Reverse(finding.severity));
    let diagnosis = Diagnosis {
        version: env!("CARGO_PKG_VERSION"),
        healthy: findings.iter().all(|it| it.severity != Severity::Failure),
        host: checkup.host,
        settings: sources.settings(),
        peer,
        findings,
    };
    if options.json {
        style::print_json(&diagnosis)?;
    } else {
        style::print(text::render(&diagnosis, options.all))?;
    }
    Ok(ExitCode::from(u8::from(!diagnosis.healthy)))
}
