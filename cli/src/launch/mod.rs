//! `braid run` and `braid env`: the environment in which NCCL and RCCL use Braid.

mod environment;
mod launchers;
pub mod library;
mod links;
mod profile;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use serde_json::json;

use crate::style;
use environment::{Choices, SEARCH_PATH, Setting, current, search_path};
use library::{Library, PLUGIN_NAMES};

const RUN_NOTES: &str = "\
Examples:
  braid run -- torchrun --nproc-per-node 8 train.py
  braid run --profile tcp -- torchrun --nnodes 2 train.py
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
    let settings = options.choices.settings_here()?.into_iter();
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

/// This expands the same way in a shell and in a Dockerfile.
const OLD_PATH_SUFFIX: &str = "${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}";

#[derive(clap::Args)]
#[command(after_help = "In sh, bash or zsh:\n  eval \"$(braid env)\"")]
pub struct EnvOptions {
    #[command(flatten)]
    choices: Choices,

    /// Print lines for a Dockerfile whose image has Braid at the same path
    #[arg(long, conflicts_with = "json")]
    dockerfile: bool,

    /// Print the library's path and the variables as JSON
    #[arg(long)]
    json: bool,
}

pub fn env(options: &EnvOptions) -> Result<()> {
    let (library, choices) = (Library::find()?, &options.choices);
    if options.dockerfile {
        return style::print(for_dockerfile(&library, &choices.settings_for_image())?);
    }
    let directory = links::provide(&library)?;
    let settings = choices.settings_here()?;
    if !options.json {
        return style::print(for_shell(&directory, &settings)?);
    }
    let path = printable_search_path(&directory)?;
    let mut variables = BTreeMap::from_iter(settings);
    variables.insert(SEARCH_PATH, path);
    style::print_json(&json!({
        "library": library.path().to_string_lossy(),
        "directory": directory,
        "environment": variables,
    }))
}

fn for_shell(directory: &str, settings: &[Setting]) -> Result<String> {
    let old = current(SEARCH_PATH).map(|old| format!(":{old}"));
    let prepended = format!("{directory}{}", old.unwrap_or_default());
    // A reference stays right when the lines are saved to a file, but it cannot drop an entry.
    let path = if search_path(directory).to_string_lossy() == prepended {
        format!("{}\"{OLD_PATH_SUFFIX}\"", quote(directory))
    } else {
        quote(&printable_search_path(directory)?)
    };
    Ok(assignments("export", &path, settings))
}

/// Links in this user's cache would not be in the image, so the image makes its own.
fn for_dockerfile(library: &Library, settings: &[Setting]) -> Result<String> {
    let mut lines = String::new();
    let directory = match links::existing(library).filter(|_| library.is_installed) {
        Some(directory) => directory,
        None => {
            let directory = links::beside(library).context("move Braid to a plainer path")?;
            let target = links::target_from_beside(library);
            lines += &format!("RUN {}\n", json!(["mkdir", "-p", directory]));
            for link in PLUGIN_NAMES.map(|name| format!("{directory}/{name}")) {
                lines += &format!("RUN {}\n", json!(["ln", "-sf", target, link]));
            }
            directory
        }
    };
    let escape = |text: String, special| text.replace(special, &format!("\\{special}"));
    let escaped = ['\\', '"', '$'].into_iter().fold(directory, escape);
    let path = format!("\"{escaped}{OLD_PATH_SUFFIX}\"");
    Ok(lines + &assignments("ENV", &path, settings))
}

fn assignments(keyword: &str, quoted_path: &str, settings: &[Setting]) -> String {
    let mut lines = format!("{keyword} {SEARCH_PATH}={quoted_path}\n");
    for (name, value) in settings {
        // Only a value that the user has set can need quotes, and a Dockerfile has none of those.
        let is_plain = value.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        let value = if is_plain { value } else { &quote(value) };
        lines += &format!("{keyword} {name}={value}\n");
    }
    lines
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn printable_search_path(directory: &str) -> Result<String> {
    let path = search_path(directory).into_string().ok();
    path.filter(|path| style::sanitize(path) == *path).context(
        "LD_LIBRARY_PATH has characters that cannot be printed: remove them, or use `braid run`",
    )
}
