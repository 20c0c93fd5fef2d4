//! Runs a check on the hosts that have joined, and holds its result. `--json` prints these fields
//! under these names, so none may be renamed or removed.

use std::time::Instant;

use braid::tools::checkup::{Device, Finding};
use braid::tools::report::Transport;
use serde::Serialize;

use super::agent::{Introduction, STEP_TIMEOUT};
use super::culprits::{self, Cluster, Culprit};
use super::hosts::Hosts;
use super::rails;
use super::survey::{Figures, Norm, Plan, Survey, Verdict};
use crate::blame::Nic;
use crate::style::counted;

#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    pub healthy: bool,
    pub culprits: Vec<Culprit>,
    pub warnings: Vec<String>,
    pub hosts: Vec<Host>,
    pub rails: Vec<Rail>,
    pub pairs: Vec<Pair>,
    pub all_pairs: bool,
    pub rounds: usize,
    pub seconds: f64,
}

#[derive(Serialize)]
pub struct Host {
    pub rank: u32,
    /// `None` if the host has not introduced itself.
    pub host: Option<String>,
    findings: Vec<Finding>,
}

#[derive(Serialize)]
pub struct Rail {
    pub name: String,
    pub transport: Transport,
    pub nics: usize,
    pub usual: Option<Norm>,
}

#[derive(Serialize)]
pub struct Pair {
    /// A position in `rails`.
    pub rail: usize,
    pub from: End,
    pub to: End,
    pub verdict: Verdict,
    #[serde(flatten)]
    pub figures: Option<Figures>,
    problem: Option<String>,
    pub repeated: bool,
}

#[derive(Clone, Serialize)]
pub struct End {
    /// The position in `hosts`.
    #[serde(skip)]
    pub position: usize,
    pub rank: u32,
    pub host: String,
    pub nic: String,
}

impl Report {
    /// `ranks` has the rank of each of the `hosts`.
    pub fn make(
        hosts: &mut Hosts,
        ranks: &[u32],
        absent: &[u32],
        plan: &Plan,
        progress: impl FnMut(usize, usize),
    ) -> Self {
        let began = Instant::now();
        let introductions = hosts.introduce(STEP_TIMEOUT);
        let transport = usual_transport(&introductions);
        let devices = introductions.iter().map(|it| {
            let devices = it.as_ref().map_or(&[][..], Introduction::devices);
            if is_on(transport, devices) {
                devices
            } else {
                &[]
            }
        });
        let devices: Vec<_> = devices.collect();
        let rails = rails::of(&devices);
        let survey = Survey::run(hosts, &devices, &rails, plan, progress);
        let cluster = Cluster {
            ranks,
            introductions: &introductions,
            devices: &devices,
            transport,
            rails: &rails,
        };
        let mut culprits = Vec::from_iter(culprits::of_absence(absent));
        culprits.extend(cluster.culprits(hosts, &survey));
        let end = |nic: Nic| cluster.end(nic);
        let host = |(&rank, it): (&u32, &Option<Introduction>)| Host {
            rank,
            host: it.as_ref().map(|it| it.host.clone()),
            findings: it.as_ref().map_or(Vec::new(), |it| it.findings.clone()),
        };
        Self {
            version: env!("CARGO_PKG_VERSION"),
            healthy: culprits.is_empty(),
            culprits,
            warnings: cluster.warnings(&survey),
            hosts: ranks.iter().zip(&introductions).map(host).collect(),
            rails: Vec::from_iter((0..rails.len()).map(|rail| Rail {
                name: cluster.rail_name(rail),
                transport,
                nics: rails[rail].len(),
                usual: survey.norms[rail],
            })),
            pairs: Vec::from_iter(survey.pairs.iter().map(|pair| Pair {
                rail: pair.rail,
                from: end(pair.from),
                to: end(pair.to),
                verdict: pair.verdict,
                figures: pair.outcome.as_ref().ok().copied(),
                problem: pair.outcome.as_ref().err().cloned(),
                repeated: pair.is_repeated,
            })),
            all_pairs: plan.all_pairs,
            rounds: survey.rounds,
            seconds: began.elapsed().as_secs_f64(),
        }
    }

    pub fn headline(&self) -> String {
        match (&self.culprits[..], self.hosts.len()) {
            ([], 1) => "No culprit. With one host, there was no path to measure.".into(),
            ([], _) => format!("No culprit among {}.", counted(self.pairs.len(), "path")),
            ([only], _) => format!("1 culprit: {}.", only.name),
            (all, _) => format!(
                "{} culprits, of which the first is {}.",
                all.len(),
                all[0].name
            ),
        }
    }
}

/// RDMA, unless most hosts have none.
fn usual_transport(hosts: &[Option<Introduction>]) -> Transport {
    let count = |transport| {
        hosts
            .iter()
            .flatten()
            .filter(|it| is_on(transport, it.devices()))
            .count()
    };
    match count(Transport::Tcp) > count(Transport::Verbs) || count(Transport::Verbs) == 0 {
        true => Transport::Tcp,
        false => Transport::Verbs,
    }
}

fn is_on(transport: Transport, devices: &[Device]) -> bool {
    devices
        .first()
        .is_some_and(|device| device.transport == transport)
}
