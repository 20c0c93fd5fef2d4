//! `braid status` and `braid top`.

mod figures;
mod findings;
mod line;
mod table;
mod top;
mod view;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use self::view::View;
use crate::ranks::{self, Selection};
use crate::style;

pub use top::{TopOptions, top};

const NO_RANK: &str = "No rank of yours runs Braid on this host. A rank appears once NCCL has \
    loaded the plugin; `braid run` sees to that. Root sees all with --all-users.";
const NO_RANK_STATUS: u8 = 3;
/// The width for a file or a pipe, where nothing should be clipped.
const UNLIMITED: usize = usize::MAX;

#[derive(clap::Args)]
#[command(after_help = "\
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
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let mut view = View::new(ranks::survey(&options.selection)?, None);
    if !options.interval.is_zero() && !view.ranks.is_empty() {
        std::thread::sleep(options.interval);
        view = View::new(ranks::survey(&options.selection)?, Some(&view));
    }
    let findings = findings::of(&view);
    if options.json {
        style::print_json(&view::json(&view)?)?;
    } else if view.ranks.is_empty() {
        eprintln!("{NO_RANK}");
    } else {
        let size = std::io::stdout()
            .is_terminal()
            .then(crossterm::terminal::size);
        let columns = size.and_then(Result::ok).map(|(columns, _)| columns.into());
        let width = columns.filter(|&it| it > 0).unwrap_or(UNLIMITED);
        let table = table::of(&view, width, true);
        let advised = findings.iter().flat_map(|it| it.lines(width, true));
        let events = findings::events(&view).into_iter();
        let blocks = [
            advised.collect(),
            [vec![table.heading], table.rows].concat(),
            events.flat_map(|it| it.lines(width, true)).collect(),
        ];
        let blocks = blocks.iter().filter(|block| !block.is_empty());
        let text =
            |block: &Vec<line::Line>| block.iter().map(|it| it.render(width) + "\n").collect();
        style::print(blocks.map(text).collect::<Vec<String>>().join("\n"))?;
    }
    if view.ranks.is_empty() {
        return Ok(ExitCode::from(NO_RANK_STATUS));
    }
    let has_trouble = findings.iter().any(|finding| finding.is_trouble);
    Ok(ExitCode::from(u8::from(has_trouble)))
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|it| (0.0..=3600.0).contains(it));
    (seconds.map(Duration::from_secs_f64)).ok_or("it takes a number of seconds from 0 to 3600")
}
