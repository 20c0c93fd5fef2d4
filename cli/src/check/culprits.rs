//! Says in words which hosts, NICs, rails and cables are at fault, and what to do about each.

use std::collections::BTreeMap;

use braid::tools::checkup::{Device, Severity, Unplugged};
use braid::tools::profile::Tuning;
use braid::tools::report::Transport;
use serde::Serialize;

use super::agent::Introduction;
use super::hosts::Hosts;
use super::rails::Rail;
use super::report::End;
use super::survey::{Pair, Survey, Verdict};
use crate::blame::{Nic, Suspect};
use crate::figures::bit_rate;
use crate::style::{counted, listed};

#[derive(Serialize)]
pub struct Culprit {
    kind: Kind,
    /// What the culprit is called in a sentence.
    pub name: String,
    /// The host of a `host`, the NIC of a `nic`, and both ends of a `path`. A host has an empty `nic`.
    ends: Vec<End>,
    /// The position of a `rail`.
    rail: Option<usize>,
    /// `None` unless test traffic has shown the fault.
    fault: Option<Verdict>,
    /// The fault, and then what to check.
    pub message: String,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Absent,
    Host,
    Nic,
    Rail,
    Path,
}

/// The hosts that have joined. The first three lists have an entry for each.
pub struct Cluster<'a> {
    pub ranks: &'a [u32],
    pub introductions: &'a [Option<Introduction>],
    /// A host on another transport than most has none here.
    pub devices: &'a [&'a [Device]],
    pub transport: Transport,
    pub rails: &'a [Rail],
}

pub fn of_absence(ranks: &[u32]) -> Option<Culprit> {
    let name = match ranks {
        [] => return None,
        [rank] => format!("rank {rank}"),
        _ => format!("ranks {}", listed(ranks)),
    };
    let end = |&rank| End {
        position: 0,
        rank,
        host: String::new(),
        nic: String::new(),
    };
    let message = format!(
        "{name} did not join within --timeout. See the output there, and check the way to rank 0"
    );
    Some(Culprit::new(
        Kind::Absent,
        name,
        ranks.iter().map(end).collect(),
        message,
    ))
}

impl Cluster<'_> {
    pub fn culprits(&self, hosts: &Hosts, survey: &Survey) -> Vec<Culprit> {
        let mut culprits = Vec::new();
        for host in 0..self.ranks.len() {
            match (hosts.loss(host), &self.introductions[host]) {
                (None, Some(introduction)) => culprits.extend(self.own_faults(host, introduction)),
                (cause, _) => {
                    let cause = cause.cloned().unwrap_or_default();
                    culprits
                        .push(self.of_host(host, &format!("dropped out of the check: {cause}")));
                }
            }
        }
        let suspects = survey.suspects();
        let measured = suspects
            .iter()
            .filter(|it| !is_merely_far(it, &suspects, self.rails.len()));
        let mut measured: Vec<_> = measured
            .map(|(it, pairs)| self.of_suspect(*it, pairs, survey))
            .collect();
        for (nic, fault) in self.rails.iter().flat_map(|rail| self.slower_ports(rail)) {
            let name = self.nic_name(nic);
            match measured.iter_mut().find(|it| it.name == name) {
                Some(known) => known.message += &format!(". It {fault}"),
                None => {
                    let message = format!("{name} {fault}. Check its cable and its switch port");
                    culprits.push(Culprit::new(Kind::Nic, name, vec![self.end(nic)], message));
                }
            }
        }
        culprits.extend(measured);
        culprits
    }

    pub fn warnings(&self, survey: &Survey) -> Vec<String> {
        let mut warnings = Vec::new();
        if let doubts @ 1.. = survey.doubts().len() {
            warnings.push(format!(
                "{} looked bad under full load, and could not be measured again. The fabric or the \
                 hosts may be overloaded",
                counted(doubts, "path")
            ));
        }
        let suspects = survey.suspects();
        if let Some((suspect, pairs)) = suspects
            .iter()
            .find(|it| is_merely_far(it, &suspects, self.rails.len()))
        {
            warnings.push(self.of_suspect(*suspect, pairs, survey).message);
        }
        let lonely = self
            .rails
            .iter()
            .filter(|rail| rail.len() == 1 && self.ranks.len() > 1);
        let lonely: Vec<_> = lonely.map(|rail| self.nic_name(rail[0])).collect();
        if !lonely.is_empty() {
            warnings.push(format!(
                "no other host has a NIC to measure {} with",
                listed(&lonely)
            ));
        }
        let mut by_message = BTreeMap::<_, Vec<_>>::new();
        for host in self.introductions.iter().flatten() {
            for finding in host
                .findings
                .iter()
                .filter(|it| it.severity == Severity::Warning)
            {
                by_message
                    .entry(&finding.message)
                    .or_default()
                    .push(&host.host);
            }
        }
        let own = by_message
            .iter()
            .map(|(message, hosts)| format!("on {}: {message}", listed(hosts)));
        warnings.extend(own);
        warnings
    }

    pub fn end(&self, nic: Nic) -> End {
        End {
            nic: self.devices[nic.host][nic.index].name.clone(),
            ..self.host_end(nic.host)
        }
    }

    /// The name that most of the rail's NICs have, or else its number.
    pub fn rail_name(&self, rail: usize) -> String {
        let nics = &self.rails[rail];
        let names = nics
            .iter()
            .map(|nic| &self.devices[nic.host][nic.index].name);
        let is_cable = nics.len() == 2 && self.ranks.len() > 2;
        match most_common(names) {
            Some((name, count)) if 2 * count > nics.len() && !is_cable => name.clone(),
            _ => rail.to_string(),
        }
    }

    /// The faults that need no traffic to be seen.
    fn own_faults(&self, host: usize, own: &Introduction) -> Vec<Culprit> {
        let failure = own
            .findings
            .iter()
            .find(|it| it.severity == Severity::Failure);
        if let Some(cause) = failure.map(|it| &it.message).or(own.engine.as_ref().err()) {
            return vec![self.of_host(host, &format!("fails its own checks: {cause}"))];
        }
        let others = || self.introductions.iter().flatten();
        let usual_tuning = most_common(others().map(|it| format!("{:?}", it.tuning)));
        let model = others()
            .find(|it| Some(format!("{:?}", it.tuning)) == usual_tuning.clone().map(|it| it.0));
        if let Some(model) = model
            && let Err(error) =
                Tuning::check_agreement((&own.host, own.tuning), (&model.host, model.tuning))
        {
            return vec![self.of_host(host, &format!("differs from the others: {error}"))];
        }
        // A port may be down because it was never cabled, but an interface with an address is missed.
        let meant = |(devices, it): (&&[Device], &Option<Introduction>)| {
            let unplugged = it.iter().flat_map(|it| &it.unplugged);
            let is_missed = |it: &&Unplugged| [it.transport, self.transport] == [Transport::Tcp; 2];
            devices.len() + unplugged.filter(is_missed).count()
        };
        let usual = most_common(self.devices.iter().zip(self.introductions).map(meant));
        let usual = usual.map_or(0, |(count, _)| count);
        let count = self.devices[host].len();
        let is_missed = count < usual || self.transport == Transport::Tcp;
        let is_down_everywhere =
            |name: &String| others().all(|other| other.unplugged.iter().any(|it| it.name == *name));
        let unplugged =
            (own.unplugged.iter()).filter(|it| is_missed && it.transport == self.transport);
        let unplugged =
            unplugged.filter(|it| it.transport == Transport::Tcp || !is_down_everywhere(&it.name));
        let mut found = Vec::from_iter(unplugged.map(|nic| {
            let name = format!("{} on {}", nic.name, own.host);
            let message = format!("{name} has no link. Check its cable and its switch port");
            let end = End {
                nic: nic.name.clone(),
                ..self.host_end(host)
            };
            Culprit::new(Kind::Nic, name, vec![end], message)
        }));
        if count + found.len() < usual {
            let kind = if self.transport == Transport::Verbs {
                "RDMA port"
            } else {
                "interface"
            };
            let fault = format!(
                "has {} where most hosts have {usual}. Run braid doctor there",
                counted(count, kind)
            );
            found.push(self.of_host(host, &fault));
        }
        found
    }

    /// The NICs that have negotiated a lower speed than most of their rail.
    fn slower_ports(&self, rail: &Rail) -> Vec<(Nic, String)> {
        let speed = |nic: &Nic| self.devices[nic.host][nic.index].megabits;
        let usual = most_common(rail.iter().filter_map(speed)).map_or(0, |it| it.0);
        let describe = |nic: &Nic| {
            let [own, usual] = [speed(nic).filter(|&it| it < usual)?, usual];
            let [own, usual] = [own, usual].map(|it| bit_rate(f64::from(it) * 125e3));
            Some((
                *nic,
                format!("has negotiated {own}, where its rail has {usual}"),
            ))
        };
        rail.iter().filter_map(describe).collect()
    }

    fn of_suspect(&self, suspect: Suspect, pairs: &[&Pair], survey: &Survey) -> Culprit {
        let worst = pairs
            .iter()
            .max_by_key(|pair| pair.verdict)
            .expect("a suspect explains a pair");
        // A NIC that loses what it sends also delays its answers to others' pings.
        let alike = || pairs.iter().filter(|pair| pair.verdict == worst.verdict);
        let direction = |is_own: &dyn Fn(Nic) -> bool| match worst.verdict {
            Verdict::Dead | Verdict::Distant => "",
            _ if alike().all(|pair| is_own(pair.to)) => " when it receives",
            _ if alike().all(|pair| is_own(pair.from)) => " when it sends",
            _ => "",
        };
        let (kind, name, ends, direction, advice) = match suspect {
            Suspect::Rail(rail) => {
                let advice = "Check its switches, or leave its NICs out of the job";
                (
                    Kind::Rail,
                    format!("rail {}", self.rail_name(rail)),
                    Vec::new(),
                    "",
                    advice,
                )
            }
            Suspect::Host(host) => {
                let advice =
                    "All its NICs are alike, so check the host's firewall, load and PCIe links";
                let end = self.host_end(host);
                (
                    Kind::Host,
                    end.host.clone(),
                    vec![end],
                    direction(&|it| it.host == host),
                    advice,
                )
            }
            Suspect::Nic(nic) => {
                let advice = "Check the NIC, its cable and its switch port";
                (
                    Kind::Nic,
                    self.nic_name(nic),
                    vec![self.end(nic)],
                    direction(&|it| it == nic),
                    advice,
                )
            }
            Suspect::Path(from, to) => {
                let name = format!(
                    "the path from {} to {}",
                    self.nic_name(from),
                    self.nic_name(to)
                );
                let advice = match self.rails[worst.rail].len() {
                    2 => {
                        "With only two hosts on it, the fault may be at either end or between them"
                    }
                    _ => "Both NICs do better with others, so check the switches between them",
                };
                (
                    Kind::Path,
                    name,
                    vec![self.end(from), self.end(to)],
                    "",
                    advice,
                )
            }
        };
        let (state, figures) = survey.describe(worst);
        let message = format!("{name} {state}{direction}: {figures}. {advice}");
        Culprit {
            rail: matches!(kind, Kind::Rail).then_some(worst.rail),
            fault: Some(worst.verdict),
            ..Culprit::new(kind, name, ends, message)
        }
    }

    fn of_host(&self, host: usize, fault: &str) -> Culprit {
        let end = self.host_end(host);
        let (name, message) = (end.host.clone(), format!("{} {fault}", end.host));
        Culprit::new(Kind::Host, name, vec![end], message)
    }

    fn host_end(&self, position: usize) -> End {
        let (rank, introduction) = (self.ranks[position], self.introductions[position].as_ref());
        End {
            position,
            rank,
            host: introduction.map_or(format!("rank {rank}"), |it| it.host.clone()),
            nic: String::new(),
        }
    }

    fn nic_name(&self, nic: Nic) -> String {
        let End { nic, host, .. } = self.end(nic);
        format!("{nic} on {host}")
    }
}

impl Culprit {
    fn new(kind: Kind, name: String, ends: Vec<End>, message: String) -> Self {
        Self {
            kind,
            name,
            ends,
            rail: None,
            fault: None,
            message,
        }
    }
}

/// Sound hosts can be far apart, as in a cluster at two sites. So a delay is a fault only where a
/// single NIC has it, on a host whose other NICs do not.
fn is_merely_far(
    suspect: &(Suspect, Vec<&Pair>),
    all: &[(Suspect, Vec<&Pair>)],
    rails: usize,
) -> bool {
    let is_far = |it: &&(Suspect, Vec<&Pair>)| it.1.iter().all(|it| it.verdict == Verdict::Distant);
    let is_one_nic = matches!(suspect.0, Suspect::Nic(_)) && rails > 1;
    is_far(&suspect) && !(is_one_nic && all.iter().filter(is_far).count() == 1)
}

/// The value and its count. Of values that are equally common, the greatest wins.
fn most_common<T: Ord>(values: impl Iterator<Item = T>) -> Option<(T, usize)> {
    let mut counts = BTreeMap::new();
    values.for_each(|value| *counts.entry(value).or_insert(0) += 1);
    counts.into_iter().max_by_key(|(_, count)| *count)
}
