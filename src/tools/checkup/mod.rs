//! What `braid doctor` learns from the engine: the devices that `init` would find, the problems
//! that it would report, and the routes that work.

mod host;
mod ports;
mod prober;

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

pub use host::{Host, Interface, LockedMemory, PassedOver};
pub use ports::{Gid, GpuSupport, Port};
pub use prober::{Nic, Probe, ProbeOutcome, Prober};

use crate::settings::{Diagnostics, Settings};

/// The name and the default of each setting.
pub const SETTINGS: &[(&str, &str)] = Settings::DECLARED;

pub struct Checkup {
    pub host: Host,
    pub findings: Vec<Finding>,
    /// `None` if `init` would fail.
    settings: Option<Settings>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub severity: Severity,
    pub topic: Topic,
    /// The cause, and then the fix.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Warning,
    Failure,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    ConfFile,
    Settings,
    Interfaces,
    Rdma,
    Memlock,
    GpuDirect,
    Peer,
}

impl Checkup {
    /// Examines this host. `lookup` reads the environment of a job.
    pub fn of(lookup: impl Fn(&str) -> Option<OsString>) -> Self {
        let (settings, diagnostics) = Settings::review(lookup);
        let Diagnostics { errors, warnings } = diagnostics;
        let failures = errors.iter().map(|it| Topic::Settings.failure(it));
        let warnings = warnings.iter().map(|it| Topic::Settings.warning(it));
        let mut findings: Vec<_> = failures.chain(warnings).collect();
        let mut host = Host::examine(&settings, &mut findings);
        host.plugin_starts &= errors.is_empty();
        Self {
            settings: host.plugin_starts.then_some(settings),
            host,
            findings,
        }
    }

    /// Starts the engine, which listens as it would in a job.
    pub fn prober(&self) -> Result<Prober, String> {
        let settings = self.settings.clone();
        let settings = settings.ok_or("the plugin would not start")?;
        Prober::start(settings).map_err(|error| error.to_string())
    }
}

impl Topic {
    pub fn finding(self, severity: Severity, message: impl ToString) -> Finding {
        Finding {
            severity,
            topic: self,
            message: message.to_string(),
        }
    }

    pub fn warning(self, message: impl ToString) -> Finding {
        self.finding(Severity::Warning, message)
    }

    pub fn failure(self, message: impl ToString) -> Finding {
        self.finding(Severity::Failure, message)
    }
}
