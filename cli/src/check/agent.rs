//! Each host's part in a check: it carries out the root's orders, and decides nothing.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use braid::tools::checkup::{
    Checkup, Device, Finding, Nic, Probe, Prober, Sender, Throughput, Unplugged,
};
use braid::tools::profile::{Profile, Tuning};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::meeting::Channel;

/// The root waits this long for a step, on top of any time that the step's order names.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(30);

/// The comment on each order gives the type of its reply.
#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    /// [`Introduction`].
    Introduce,
    /// [`Probed`].
    Probe { handle: Vec<u8>, limit: Duration },
    /// `Result<(), String>`. The link serves the next two orders.
    Connect { device: usize, handle: Vec<u8> },
    /// `Result<Duration, String>`.
    Ping,
    /// `Result<Throughput, String>`. This closes the link.
    Stream(Duration),
    /// The host has no part in a step that may take this long, and does not reply.
    Wait(Duration),
    /// The run's outcome, or why it was given up. There is no reply.
    Finish(Result<serde_json::Value, String>),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Introduction {
    pub host: String,
    /// What the host has found by itself.
    pub findings: Vec<Finding>,
    pub unplugged: Vec<Unplugged>,
    /// The error says why the engine did not start.
    pub engine: Result<Engine, String>,
    pub tuning: Tuning,
    /// The profile that suits the host by itself.
    pub fitting_profile: Profile,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Engine {
    pub handle: Vec<u8>,
    pub nics: Vec<Nic>,
    pub devices: Vec<Device>,
}

/// The probes and the shortest round trip, or why the other engine could not be reached.
pub type Probed = Result<(Vec<Probe>, Option<Duration>), String>;

/// This host, as the doctor finds it.
#[derive(Clone, Copy)]
pub struct Agent<'a> {
    pub checkup: &'a Checkup,
    pub findings: &'a [Finding],
    /// How long the root may wait for the other hosts to join.
    pub timeout: Duration,
}

impl Agent<'_> {
    /// Returns the run's outcome.
    pub fn serve<T: DeserializeOwned>(self, root: &mut Channel) -> Result<T> {
        // The link is declared last, so that it is dropped before its engine.
        let (mut prober, mut step) = (Err(String::new()), self.timeout);
        let mut link: Result<Sender, String> = Err(String::new());
        loop {
            let order = root.receive(step + 2 * STEP_TIMEOUT);
            let order: Order =
                order.with_context(|| format!("the meeting with {} failed", root.peer))?;
            step = order.time();
            match order {
                Order::Introduce => {
                    prober = self.checkup.prober();
                    root.send(&self.introduce(&prober));
                }
                Order::Probe { handle, limit } => {
                    let prober = prober.as_ref().map_err(String::clone);
                    root.send(&prober.and_then(|prober| prober.probe(&handle, limit)));
                }
                Order::Connect { device, handle } => {
                    let prober = prober.as_ref().map_err(String::clone);
                    link = prober.and_then(|prober| prober.connect(device, &handle));
                    root.send(&link.as_ref().map(drop));
                }
                Order::Ping => {
                    let time = link
                        .as_mut()
                        .map_err(|it| it.clone())
                        .and_then(Sender::round_trip);
                    if let Err(cause) = &time {
                        link = Err(cause.clone());
                    }
                    root.send(&time);
                }
                Order::Stream(time) => {
                    let link = std::mem::replace(&mut link, Err(String::new()));
                    root.send::<Result<Throughput, _>>(&link.and_then(|link| link.stream(time)));
                }
                Order::Wait(_) => {}
                Order::Finish(Ok(outcome)) => return Ok(serde_json::from_value(outcome)?),
                Order::Finish(Err(cause)) => bail!("{} has given up: {cause}", root.peer),
            }
        }
    }

    fn introduce(self, prober: &Result<Prober, String>) -> Introduction {
        let engine = |prober: &Prober| Engine {
            handle: prober.handle(),
            nics: prober.nics(),
            devices: prober.devices(),
        };
        Introduction {
            host: self.checkup.host.host.clone(),
            findings: self.findings.to_vec(),
            unplugged: self.checkup.host.unplugged.clone(),
            engine: prober.as_ref().map(engine).map_err(String::clone),
            tuning: self.checkup.tuning,
            fitting_profile: self.checkup.fitting_profile,
        }
    }
}

impl Order {
    /// The time that the order names.
    pub fn time(&self) -> Duration {
        match self {
            Self::Probe { limit: time, .. } | Self::Stream(time) | Self::Wait(time) => *time,
            _ => Duration::ZERO,
        }
    }
}

impl Introduction {
    pub fn devices(&self) -> &[Device] {
        self.engine.as_ref().map_or(&[], |engine| &engine.devices)
    }
}
