//! What the `braid` command needs from the engine. This is not a stable API.

pub mod checkup;
pub mod profile;

pub use crate::sys::process::launcher_rank;
pub use crate::telemetry::{report, report_file, stored};
