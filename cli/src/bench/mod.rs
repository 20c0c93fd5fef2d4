//! `braid bench`.
//!
//! The process that the user starts is the coordinator, which loads no plugin. It starts two ranks
//! for each plugin, locally or through a server on another host, and sends them orders. So it
//! outlives a plugin that crashes or hangs.

mod local;
mod measure;
mod options;
mod pair;
mod protocol;
mod rank;
mod remote;
mod report;
mod traffic;

use std::io::Write;

use anyhow::{Context, Result};

pub use options::Options;
pub use rank::{RANK_COMMAND, RankOptions, run_rank};

pub fn run(options: &Options) -> Result<()> {
    let libraries = options.libraries()?;
    if let Some(address) = &options.listen {
        return remote::serve(address, &libraries, options);
    }
    let report = measure::measure(&libraries, options)?;
    let text = if options.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        report.to_string()
    };
    let written = std::io::stdout().write_all(text.as_bytes());
    written.context("cannot write the results")
}
