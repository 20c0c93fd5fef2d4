//! What `braid doctor` and `braid check` learn from the engine: the devices that `init` would find,
//! the problems that it would report, the routes that work, and what they carry.

mod firmware;
mod gpu_ports;
mod host;
mod interfaces;
mod ports;
mod prober;
mod traffic;

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

pub use firmware::{FIRMWARE_THREADS, FirmwareCall, Times};
pub use gpu_ports::{GpuPort, GpuPorts};
pub use host::{Host, Interface, LockedMemory, PassedOver, Unplugged};
pub use ports::{Gid, GpuSupport, Port};
pub use prober::{Device, Nic, Probe, ProbeOutcome, Prober};
pub use traffic::{Sender, Throughput};

use crate::error::Error;
use crate::settings::{Diagnostics, Profile, Settings, Tuning};

/// The name and the default of each setting.
pub const SETTINGS: &[(&str, &str)] = Settings::DECLARED;

pub struct Checkup {
    pub host: Host,
    pub findings: Vec<Finding>,
    pub tuning: Tuning,
    /// The profile for a job whose hosts are all like this one, and near it.
    pub fitting_profile: Profile,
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
    Firmware,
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
            tuning: settings.tuning(),
            fitting_profile: host.fitting_profile(&settings),
            settings: host.plugin_starts.then_some(settings),
            host,
            findings,
        }
    }

    /// Starts the engine, which listens as it would in a job.
    pub fn prober(&self) -> Result<Prober, String> {
        Prober::start(self.settings()?).map_err(|error| error.to_string())
    }

    /// Starts the engine, for this thread's current GPU.
    pub fn gpu_ports(&self) -> Result<GpuPorts, String> {
        GpuPorts::new(self.settings()?).map_err(|error| error.to_string())
    }

    /// Keeps each adapter's firmware busy for up to about two seconds.
    pub fn time_firmware(&self, findings: &mut Vec<Finding>) -> Vec<FirmwareCall> {
        let settings = self
            .settings
            .as_ref()
            .filter(|_| !self.host.ports.is_empty());
        let calls = settings
            .ok_or_else(|| Error::usage("there is no adapter to time"))
            .and_then(|settings| firmware::measure(settings, findings));
        calls.unwrap_or_else(|error| {
            findings.push(Topic::Firmware.failure(error));
            Vec::new()
        })
    }

    fn settings(&self) -> Result<Settings, &'static str> {
        self.settings.clone().ok_or("the plugin would not start")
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
