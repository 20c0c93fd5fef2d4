//! The report that a rank keeps in `BRAID_REPORT_DIR`. It has the form of `braid status --json`.
//!
//! Users keep these files, so every later release must read them. A new field needs a default, and
//! any other change needs a new [`FORMAT`] and a migration. `tests/command/reports` holds a sample of
//! each format.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::report::{Process, Report};
use crate::sys::fork::CloseOnFork;

/// The version of the format.
pub const FORMAT: u32 = 1;

/// One file, or one output of `braid status --json`.
#[derive(Serialize, Deserialize)]
pub struct Document<R> {
    /// The output of `braid status --json` has not always had this key.
    #[serde(default)]
    pub format: u32,
    /// When the reports were made.
    pub unix_time: f64,
    /// The reports.
    pub ranks: Vec<R>,
}

pub fn path_of(directory: &Path, process: &Process) -> PathBuf {
    directory.join(format!("report-{}.json", super::file_stem(process)))
}

/// Replaces the file in one step, so that a reader or a kill never leaves half of one. It blocks.
pub fn write(path: &Path, report: &Report) -> io::Result<()> {
    let mut text = serde_json::to_vec(&Document {
        format: FORMAT,
        unix_time: report.unix_time,
        ranks: vec![report],
    })?;
    text.push(b'\n');
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let draft = path.with_extension("tmp");
    // Other users may write to the directory, so a link of that name must not be followed.
    let file = CloseOnFork::adopt(File::create_new(&draft)?);
    let written = (&*file).write_all(&text);
    drop(file);
    (written.and_then(|()| fs::rename(&draft, path))).inspect_err(|_| _ = fs::remove_file(&draft))
}
