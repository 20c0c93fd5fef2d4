//! What the `braid` command needs of the engine. It is no API, and changes with any release.

pub mod checkup;

pub use crate::telemetry::{report, report_file};
