//! `braid run` and `braid env`: the environment in which NCCL and RCCL use Braid.

mod environment;
mod launchers;
pub mod library;
mod links;
mod print;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::style;
use environment::{Choices, SEARCH_PATH};
use library::Library;
pub use print::{EnvOptions, env};

const RUN_NOTES: &str = "\
Examples:
  braid run -- torchrun --nproc-per-node 8 train.py
  srun braid run -- python train.py
  mpirun -np 16 --hostfile hosts braid run -- ./all_reduce_perf

`braid env` shows what is set. COMMAND takes this program's place, so the exit status is its own:
otherwise 127 if it is not found, 126 if it cannot be started, and 1 if the plugin is missing.";

#[derive(clap::Args)]
#[command(after_help = RUN_NOTES)]
pub struct RunOptions {
    #[command(flatten)]
    choices: Choices,

    /// The program to start, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only if the command did not start.
pub fn run(options: RunOptions) -> Result<ExitCode> {
    let directory = links::provide(&Library::find()?)?;
    options.choices.report_conflicts();
    let settings = options.choices.settings().into_iter();
    let mut variables: Vec<_> = settings.map(|(name, value)| (name, value.into())).collect();
    variables.push((SEARCH_PATH, environment::search_path(&directory)));

    let mut arguments = options.command;
    let program = arguments.remove(0);
    launchers::reach_other_hosts(&program, &mut arguments, &mut variables);
    let cause = Command::new(&program)
        .args(arguments)
        .envs(variables)
        .exec();
    let (status, fix) = match cause.kind() {
        ErrorKind::NotFound => (127, "check its name and PATH, and a script's first line"),
        _ => (126, "check that it is a program, and executable"),
    };
    notice(&format!("cannot run {}: {cause}; {fix}", program.display()));
    Ok(ExitCode::from(status))
}

/// Prints in one write, since many ranks share a terminal. A closed stderr must not stop the job.
fn notice(text: &str) {
    let line = format!("braid: {}\n", style::sanitize(text));
    let _ = std::io::stderr().write_all(line.as_bytes());
}
