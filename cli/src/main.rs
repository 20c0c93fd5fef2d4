//! The `braid` command.

mod bench;
mod blame;
mod check;
mod doctor;
mod drain;
mod figures;
mod launch;
mod line;
mod meeting;
mod metrics;
mod ranks;
mod status;
mod style;

use std::process::ExitCode;

use clap::Parser;

/// Tools for Braid, a network plugin for NCCL and RCCL
#[derive(Parser)]
#[command(name = "braid", version)]
enum Command {
    /// Start a job that uses Braid, and fails rather than fall back to another network
    Run(launch::RunOptions),
    /// Print the settings of `run`, for a shell or a Dockerfile
    Env(launch::EnvOptions),
    /// Show this host's ranks once, or a whole job with --from: rates, paths, and who waits for whom
    Status(status::Options),
    /// Watch this host's ranks: rates, paths, and who waits for whom
    Top(status::TopOptions),
    /// Serve Prometheus metrics for the ranks on this host
    Metrics(metrics::Options),
    /// Move this host's ranks off a NIC, and keep them off it
    Drain(drain::Options),
    /// Let this host's ranks use a drained NIC again
    Undrain(drain::Options),
    /// Measure every NIC of many hosts, and name the host, NIC or cable that is at fault
    Check(check::Options),
    /// Measure a net plugin's latency and bandwidth between two processes, and check the data
    Bench(bench::Options),
    /// Show what the plugin would use on this host, what is wrong, and which NICs reach a peer
    Doctor(doctor::Options),
    /// One of the processes that `bench` starts
    #[command(name = bench::RANK_COMMAND, hide = true)]
    BenchRank(bench::RankOptions),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(options) => launch::run(options),
        Command::Env(options) => launch::env(&options).map(succeed),
        Command::Status(options) => status::run(&options),
        Command::Top(options) => status::top(&options).map(succeed),
        Command::Metrics(options) => metrics::run(&options).map(succeed),
        Command::Drain(options) => drain::drain(&options),
        Command::Undrain(options) => drain::undrain(&options),
        Command::Check(options) => check::run(&options),
        Command::Bench(options) => bench::run(&options).map(succeed),
        Command::Doctor(options) => doctor::run(&options),
        Command::BenchRank(options) => bench::run_rank(&options).map(succeed),
    };
    outcome.unwrap_or_else(|error| {
        let lines: Vec<_> = format!("{error:#}").lines().map(style::sanitize).collect();
        eprintln!("braid: {}", lines.join("\n"));
        ExitCode::FAILURE
    })
}

fn succeed((): ()) -> ExitCode {
    ExitCode::SUCCESS
}
