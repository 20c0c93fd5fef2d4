//! What the `braid` command needs from the engine. This is not a stable API.

pub mod checkup;
pub mod profile;

pub use crate::telemetry::{report, report_file};
