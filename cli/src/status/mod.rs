//! `braid status` and `braid top`.

mod findings;
mod interleaving;
mod job;
mod merge;
mod table;
mod top;
mod view;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use braid::tools::launcher_rank;
use serde_json::json;

use self::view::View;
use crate::line::Line;
use crate::ranks::{self, Selection};
use crate::style;

pub use top::{TopOptions, top};

pub const NO_RANK: &str = "No rank of yours runs Braid on this host. A rank appears once NCCL has \
    loaded the plugin; `braid run` sees to that. Root sees all with --all-users.";
const NO_REPORT: &str = "The input has no rank's report. Give --from the output of `braid status \
    --json` on hosts where the job runs, or a job's BRAID_REPORT_DIR.";
pub const NO_RANK_STATUS: u8 = 3;
/// The width for a file or a pipe, where nothing should be clipped.
const UNLIMITED: usize = usize::MAX;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  srun --overlap --jobid JOB --ntasks-per-node 1 braid status --json | braid status --from -
  braid status --from /shared/reports --job JOB    after a job that had BRAID_REPORT_DIR

Exit status:
  0  nothing waits, though traffic may be on a detour
  1  a connection is stalled or has failed, or a rank does not answer
  2  bad arguments
  3  no rank was found")]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// Seconds over which rates are measured; 0 leaves them out
    #[arg(long, value_name = "SECONDS", default_value = "0.5", value_parser = seconds)]
    interval: Duration,
    /// Merge the reports in these files and directories, or with - in stdin, into one view of a job
    #[arg(long, value_name = "PATH", num_args = 1.., conflicts_with_all = ["pid", "all_users", "interval"])]
    from: Vec<PathBuf>,
    /// With --from, only the ranks of this job [default: of stored reports, the latest job]
    #[arg(long, value_name = "ID", requires = "from")]
    job: Option<String>,
    /// With --from, show every rank and path, and not only what is wrong
    #[arg(long, requires = "from")]
    all: bool,
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let view = match &options.from[..] {
        [] => look(options)?,
        sources => merge::read(sources, options.job.as_deref().map(str::trim))?,
    };
    let findings = findings::of(&view);
    let culprits = view.is_merged.then(|| job::culprits(&view));
    if options.json {
        let mut json = view::json(&view)?;
        if let Some(culprits) = &culprits {
            json["summary"] = json!(job::headline(&view, culprits));
            json["culprits"] = json!(culprits);
        }
        let text = style::json(&json)?;
        // A shell in an allocation has a rank too. Its terminal has a size, and mpirun's has none.
        match launcher_rank().filter(|_| style::terminal_width().is_none()) {
            Some(rank) => style::print(interleaving::mark(&text, rank))?,
            None => style::print(text)?,
        }
    } else if view.ranks.is_empty() {
        eprintln!("{}", if view.is_merged { NO_REPORT } else { NO_RANK });
    } else {
        let width = style::terminal_width().unwrap_or(UNLIMITED);
        let blocks = match &culprits {
            Some(culprits) => job::blocks(&view, culprits, width, options.all),
            None => vec![
                findings
                    .iter()
                    .flat_map(|it| it.lines(width, true))
                    .collect(),
                table::of(&view, width, true).into_lines(),
                (findings::events(&view)
                    .iter()
                    .flat_map(|it| it.lines(width, true)))
                .collect(),
            ],
        };
        let blocks = blocks.iter().filter(|block| !block.is_empty());
        let text = |block: &Vec<Line>| block.iter().map(|it| it.render(width) + "\n").collect();
        style::print(blocks.map(text).collect::<Vec<String>>().join("\n"))?;
    }
    if view.ranks.is_empty() {
        return Ok(ExitCode::from(NO_RANK_STATUS));
    }
    let has_trouble = findings.iter().any(|finding| finding.is_trouble)
        || culprits
            .iter()
            .flatten()
            .any(job::Culprit::holds_up_the_job);
    Ok(ExitCode::from(u8::from(has_trouble)))
}

/// This host's ranks.
fn look(options: &Options) -> Result<View> {
    let view = View::new(ranks::survey(&options.selection)?, None);
    if options.interval.is_zero() || view.ranks.is_empty() {
        return Ok(view);
    }
    std::thread::sleep(options.interval);
    Ok(View::new(ranks::survey(&options.selection)?, Some(&view)))
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|it| (0.0..=3600.0).contains(it));
    (seconds.map(Duration::from_secs_f64)).ok_or("it takes a number of seconds from 0 to 3600")
}
