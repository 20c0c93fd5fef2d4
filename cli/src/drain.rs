//! `braid drain` and `braid undrain`. The requests reach the ranks through `/proc`, so the kernel
//! lets only their user and root make them.

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use braid::tools::report::Transport;
use braid::tools::report_file::{Action, MAX_NIC_NAME_BYTES};

use crate::ranks::{self, Rank, Selection};
use crate::status::{NO_RANK, NO_RANK_STATUS};
use crate::style::{self, counted, listed};

/// Thousands of links migrate 32 at a time for each peer.
const LEAVING_TIME: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[command(after_help = "\
Exit status:
  0  done; after a drain, no link uses the NIC
  1  refused, or not finished
  2  bad arguments
  3  no rank was found")]
pub struct Options {
    /// An interface, an RDMA adapter or a port, such as eth1, mlx5_0 or mlx5_0:1
    #[arg(value_parser = parse_name)]
    nic: String,
    #[command(flatten)]
    selection: Selection,
}

pub fn drain(options: &Options) -> Result<ExitCode> {
    let nic = &options.nic;
    let trials = ranks::request(&options.selection, nic, Action::TryDrain)?;
    if trials.is_empty() {
        return no_rank();
    }
    let refusals = failures(&trials);
    ensure!(
        refusals.is_empty(),
        "{nic} is not drained, and nothing has changed:\n{refusals}\nRepair that first, or choose \
         other ranks with --pid"
    );
    let concerned = concerned(&trials, nic)?;
    let selection = Selection {
        pid: concerned.iter().map(|rank| rank.pid).collect(),
        ..options.selection
    };
    let drained = ranks::request(&selection, nic, Action::Drain)?;
    let failures = failures(&drained);
    ensure!(
        failures.is_empty(),
        "only some ranks are drained; `braid undrain {nic}` undoes that:\n{failures}"
    );
    await_leaving(&selection, nic)?;
    let names = names(&drained);
    let mut text = format!(
        "Drained {} in {}. `braid undrain {nic}` ends that.\n",
        listed(&names),
        counted(drained.len(), "rank")
    );
    let interface = |rank: &Rank| {
        rank.report
            .nics
            .iter()
            .find(|it| it.transport == Transport::Tcp)
            .cloned()
    };
    if let Some(first) = drained
        .iter()
        .filter_map(interface)
        .find(|it| names.contains(&it.name))
    {
        text += &format!(
            "NCCL's own sockets may still use {}. While it is down, a job stops when it needs a new \
             connection.\n",
            first.name
        );
    }
    finish(&text)
}

pub fn undrain(options: &Options) -> Result<ExitCode> {
    let nic = &options.nic;
    let ranks = ranks::request(&options.selection, nic, Action::Undrain)?;
    if ranks.is_empty() {
        return no_rank();
    }
    let failures = failures(&ranks);
    ensure!(
        failures.is_empty(),
        "some ranks may still keep off {nic}; try again:\n{failures}"
    );
    let count = counted(concerned(&ranks, nic)?.len(), "rank");
    finish(&format!(
        "{count} may use {} again. Links return once it has passed a probe.\n",
        listed(&names(&ranks))
    ))
}

/// Waits until no link of the ranks is on a drained NIC, in either direction.
fn await_leaving(selection: &Selection, nic: &str) -> Result<()> {
    let deadline = Instant::now() + LEAVING_TIME;
    loop {
        let mut laggards = BTreeSet::new();
        for rank in ranks::survey(selection)? {
            let is_drained = |name| {
                rank.report
                    .nics
                    .iter()
                    .any(|it| it.is_drained && it.name == name)
            };
            laggards.extend(rank.problem.as_ref().map(|_| rank.name()));
            for peer in rank.peers() {
                if peer
                    .paths
                    .iter()
                    .any(|it| it.links > 0 && is_drained(&*it.local.nic))
                {
                    laggards.insert(peer.process.to_string());
                }
            }
        }
        if laggards.is_empty() {
            return Ok(());
        }
        ensure!(
            Instant::now() < deadline,
            "after {LEAVING_TIME:?}, links with {} still use {nic}. They leave it as soon as they \
             can; see braid status, or end the drain with `braid undrain {nic}`",
            listed(&Vec::from_iter(laggards))
        );
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// A line for each rank that has refused or has not answered.
fn failures(ranks: &[Rank]) -> String {
    let line = |rank: &Rank| {
        let refusal = rank.answer.as_ref().and_then(|it| it.as_ref().err());
        let cause = rank.problem.as_ref().or(refusal)?;
        Some(style::sanitize(&format!("  {}: {cause}", rank.name())))
    };
    Vec::from_iter(ranks.iter().filter_map(line)).join("\n")
}

/// The ranks that have the NIC.
fn concerned<'a>(ranks: &'a [Rank], nic: &str) -> Result<Vec<&'a Rank>> {
    let has_it = |rank: &&Rank| matches!(&rank.answer, Some(Ok(names)) if !names.is_empty());
    let concerned: Vec<_> = ranks.iter().filter(has_it).collect();
    if concerned.is_empty() {
        let all = ranks
            .iter()
            .flat_map(|rank| &rank.report.nics)
            .map(|it| &*it.name);
        bail!(
            "no rank has {nic}; choose among: {}",
            Vec::from_iter(BTreeSet::from_iter(all)).join(", ")
        );
    }
    Ok(concerned)
}

fn names(ranks: &[Rank]) -> Vec<String> {
    let names = ranks.iter().filter_map(|rank| rank.answer.clone()?.ok());
    Vec::from_iter(BTreeSet::from_iter(names.flatten()))
}

fn finish(text: &str) -> Result<ExitCode> {
    style::print(String::from_iter(
        text.lines().map(|it| style::sanitize(it) + "\n"),
    ))?;
    Ok(ExitCode::SUCCESS)
}

fn no_rank() -> Result<ExitCode> {
    eprintln!("{NO_RANK}");
    Ok(ExitCode::from(NO_RANK_STATUS))
}

/// `rdma link` writes a port as `mlx5_0/1`.
fn parse_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().replace('/', ":");
    let is_name = (1..=MAX_NIC_NAME_BYTES).contains(&name.len());
    is_name
        .then_some(name)
        .ok_or("expected a NIC's name, such as eth1 or mlx5_0")
}
