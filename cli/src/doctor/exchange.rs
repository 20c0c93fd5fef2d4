//! Two doctors, as a check of two hosts. The one that listens is the root. Both probe every route to
//! the other, and then send test traffic on the rails that work.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use braid::tools::checkup::{Device, Finding, Nic, Probe, Severity, Topic, Unplugged};
use braid::tools::profile::{Profile, Tuning};
use serde::{Deserialize, Serialize};

use super::Options;
use super::matrix::{Matrix, State};
use crate::blame;
use crate::check::agent::{Agent, Introduction, Order, Probed};
use crate::check::hosts::Hosts;
use crate::check::rails;
use crate::check::survey::{Pair, Plan, Survey, Verdict};
use crate::meeting::{self, Listener};

const COMMAND: &str = "doctor";
/// This is time for some thousands of packets, even on a slow port.
const SAMPLE_TIME: Duration = Duration::from_millis(300);

/// What both doctors learn.
#[derive(Serialize, Deserialize)]
pub struct Exchange {
    /// This host's report, and the peer's.
    pub sides: [HostReport; 2],
    /// What the test traffic has shown.
    pub findings: Vec<Finding>,
}

/// One host's results.
#[derive(Serialize, Deserialize)]
pub struct HostReport {
    pub host: String,
    /// The failures that the host found by itself.
    pub failures: Vec<Finding>,
    pub unplugged: Vec<Unplugged>,
    /// The host's NICs, or why its engine did not start.
    pub nics: Result<Vec<Nic>, String>,
    /// The host's probes, or why it could not reach the other engine. Empty if either did not
    /// start.
    pub probes: Result<Vec<Probe>, String>,
    /// The shortest round trip to the other host.
    pub round_trip: Option<Duration>,
    pub tuning: Tuning,
    /// The profile that suits the host by itself.
    pub fitting_profile: Profile,
}

impl Exchange {
    /// Returns `None` if the options name no peer.
    pub fn run(options: &Options, agent: Agent) -> Result<Option<Self>> {
        let timeout = agent.timeout;
        if let Some(address) = &options.peer {
            let mut root = meeting::join(address, COMMAND, "braid doctor --listen", timeout)?;
            let mut exchange: Self = agent.serve(&mut root)?;
            exchange.sides.reverse();
            return Ok(Some(exchange));
        }
        let Some(address) = &options.listen else {
            return Ok(None);
        };
        let deadline = Some(Instant::now() + timeout);
        let caller = Listener::open(address, COMMAND, "--listen")?.accept(deadline)?;
        let caller = caller.ok_or_else(|| {
            anyhow!(
                "nobody called within {timeout:?}; run `braid doctor --peer` on the other host \
                 meanwhile, or raise --timeout"
            )
        })?;
        let failed = format!("the meeting with {} failed", caller.peer);
        let exchange = Hosts::lead(agent, COMMAND, vec![caller], |hosts| {
            Self::lead(hosts, timeout)
        });
        exchange.map(Some).context(failed)
    }

    fn lead(hosts: &mut Hosts, timeout: Duration) -> Result<Self> {
        let [Some(ours), Some(theirs)] = &hosts.introduce(timeout)[..] else {
            bail!(
                "{}",
                hosts.loss(1).or(hosts.loss(0)).cloned().unwrap_or_default()
            );
        };
        let probe = |own: &Introduction, other: &Introduction| {
            let handle = own
                .engine
                .as_ref()
                .and(other.engine.as_ref())
                .ok()?
                .handle
                .clone();
            Some(Order::Probe {
                handle,
                limit: timeout,
            })
        };
        let mut probed = hosts
            .ask(vec![probe(ours, theirs), probe(theirs, ours)])
            .into_iter();
        let sides = [ours, theirs].map(|it| HostReport::new(it, probed.next().flatten()));
        let matrix = Matrix::judge(&sides[0], &sides[1], &mut Vec::new());
        let findings = matrix.map_or(Vec::new(), |it| find_losses(hosts, [ours, theirs], &it));
        match hosts.loss(1) {
            Some(cause) => bail!("{cause}"),
            None => Ok(Self { sides, findings }),
        }
    }
}

/// A probe passes a cable that loses one packet in ten, so only traffic shows that.
fn find_losses(hosts: &mut Hosts, both: [&Introduction; 2], matrix: &Matrix) -> Vec<Finding> {
    let devices = both.map(Introduction::devices);
    let device = |nic: blame::Nic| -> &Device { &devices[nic.host][nic.index] };
    let mut rails = rails::of(&devices);
    rails.retain(|rail| {
        let &[a, b] = &rail[..] else { return false };
        let mut pairs = matrix
            .pairs
            .iter()
            .filter(|pair| pair.state == State::Works);
        device(a).address.is_none_or(|(ip, _)| !ip.is_loopback())
            && pairs.any(|pair| pair.local == device(a).name && pair.remote == device(b).name)
    });
    let plan = Plan {
        all_pairs: false,
        sample_time: SAMPLE_TIME,
        least_rate: 0.0,
    };
    let survey = Survey::run(hosts, &devices, &rails, &plan, |_, _| {});
    let is_bad = |pair: &&Pair| pair.is_repeated && pair.verdict >= Verdict::Lossy;
    let finding = |pair: &Pair| {
        let name = |nic: blame::Nic| format!("{} on {}", device(nic).name, both[nic.host].host);
        let (state, figures) = survey.describe(pair);
        Topic::Peer.failure(format!(
            "the path from {} to {} {state}: {figures}; check both NICs' cables and switch ports, \
             or run braid check on three hosts or more to tell which end is at fault",
            name(pair.from),
            name(pair.to)
        ))
    };
    survey.pairs.iter().filter(is_bad).map(finding).collect()
}

impl HostReport {
    fn new(introduction: &Introduction, probed: Option<Probed>) -> Self {
        let Introduction {
            host,
            mut findings,
            unplugged,
            engine,
            tuning,
            fitting_profile,
        } = introduction.clone();
        findings.retain(|finding| finding.severity == Severity::Failure);
        let probed = probed.unwrap_or(Ok(Default::default()));
        Self {
            host,
            failures: findings,
            unplugged,
            nics: engine.map(|engine| engine.nics),
            round_trip: probed.as_ref().ok().and_then(|(_, round_trip)| *round_trip),
            probes: probed.map(|(probes, _)| probes),
            tuning,
            fitting_profile,
        }
    }
}
