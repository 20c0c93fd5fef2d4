//! Measures pairs of NICs in rounds, and measures the bad ones again with little else going on.
//!
//! In a round, each NIC of one rail sends to one NIC and receives from another. A host uses one
//! rail at a time, so that neither its memory nor its processors limit the result.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use braid::tools::checkup::{Device, Throughput};
use serde::Serialize;

use super::agent::Order;
use super::hosts::Hosts;
use super::rails::Rail;
use crate::blame::{self, Nic, Observation, Suspect};
use crate::figures::{bit_rate, delay};

/// A path is slow below this share of what is usual.
pub const SLOW_SHARE: f64 = 0.6;
/// A full path loses a few packets at its narrowest point, but fewer than this share.
const LOSSY_SHARE: f64 = 0.005;
const FEWEST_LOST: u64 = 3;
/// A path is distant if its round trip is this many times the usual one, and [`DISTANT_MARGIN`] more.
const DISTANT_FACTOR: f64 = 4.0;
const DISTANT_MARGIN: f64 = 0.001;
/// The rounds in which each rail's bad pairs are measured again.
const MAX_REPEATS: usize = 12;
/// A NIC that has reached none of this many others is left out, since each attempt takes seconds.
const HOPELESS_ATTEMPTS: usize = 4;

pub struct Plan {
    pub all_pairs: bool,
    pub sample_time: Duration,
    /// In bytes a second.
    pub least_rate: f64,
}

pub struct Survey {
    pub pairs: Vec<Pair>,
    /// For each rail, unless none of its pairs has carried anything.
    pub norms: Vec<Option<Norm>>,
    pub rounds: usize,
    least_rate: f64,
}

pub struct Pair {
    pub rail: usize,
    pub from: Nic,
    pub to: Nic,
    pub outcome: Result<Figures, String>,
    pub verdict: Verdict,
    /// Whether the outcome is that of a second measurement.
    pub is_repeated: bool,
    /// Whether no other pair was measured at the same time.
    was_alone: bool,
}

#[derive(Clone, Copy, Serialize)]
pub struct Figures {
    pub bytes_per_second: f64,
    pub round_trip_seconds: f64,
    pub loss: Option<f64>,
    #[serde(skip)]
    lost_packets: u64,
}

/// What a sound pair of a rail shows.
#[derive(Clone, Copy, Serialize)]
pub struct Norm {
    pub bytes_per_second: f64,
    pub round_trip_seconds: f64,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Sound,
    Distant,
    Slow,
    Lossy,
    Dead,
}

impl Survey {
    /// `progress` is told the rounds that are done and those that are planned.
    pub fn run(
        hosts: &mut Hosts,
        devices: &[&[Device]],
        rails: &[Rail],
        plan: &Plan,
        mut progress: impl FnMut(usize, usize),
    ) -> Self {
        let mut survey = Self {
            pairs: Vec::new(),
            norms: Vec::new(),
            rounds: 0,
            least_rate: plan.least_rate,
        };
        let rounds = schedule(rails, plan.all_pairs);
        let mut planned = rounds.len();
        for mut round in rounds {
            progress(survey.rounds, planned);
            let hopeless = survey.hopeless_nics();
            round.retain(|(_, from, to)| !hopeless.contains(from) && !hopeless.contains(to));
            survey
                .pairs
                .extend(measure(hosts, devices, &round, plan.sample_time));
            survey.rounds += 1;
        }
        survey.set_norms(devices, rails);
        for rail in 0..rails.len() {
            for _ in 0..MAX_REPEATS {
                let mut doubts = survey.next_doubts(rail);
                if doubts.is_empty() {
                    doubts.extend(survey.unproven(rail).first());
                }
                if doubts.is_empty() {
                    break;
                }
                planned += 1;
                progress(survey.rounds, planned);
                survey.repeat(&doubts, |round| {
                    measure(hosts, devices, round, plan.sample_time)
                });
            }
            while let unproven @ [_, ..] = &survey.unproven(rail)[..] {
                unproven
                    .iter()
                    .for_each(|&at| survey.pairs[at].is_repeated = false);
            }
        }
        // A host that has dropped out has taken its peers' links with it.
        let is_there = |nic: Nic| hosts.loss(nic.host).is_none();
        (survey.pairs).retain(|pair| is_there(pair.from) && is_there(pair.to));
        survey
    }

    /// The suspects, each with the pairs that were bad twice and that it explains.
    pub fn suspects(&self) -> Vec<(Suspect, Vec<&Pair>)> {
        let is_known = |pair: &&Pair| pair.is_repeated || pair.verdict == Verdict::Sound;
        let known: Vec<_> = self.pairs.iter().filter(is_known).collect();
        let observations: Vec<_> = known.iter().map(|pair| pair.observation()).collect();
        let with_pairs = |(suspect, all): (_, Vec<usize>)| {
            (suspect, all.into_iter().map(|at| known[at]).collect())
        };
        blame::explain(&observations, |at| known[at].verdict)
            .into_iter()
            .map(with_pairs)
            .collect()
    }

    /// The positions of the pairs that were bad once, and that no suspect explains.
    pub fn doubts(&self) -> Vec<usize> {
        let suspects = self.suspects();
        let is_open = |pair: &Pair| {
            let is_explained = || suspects.iter().any(|it| it.0.explains(&pair.observation()));
            pair.verdict != Verdict::Sound && !pair.is_repeated && !is_explained()
        };
        (0..self.pairs.len())
            .filter(|&at| is_open(&self.pairs[at]))
            .collect()
    }

    /// What is wrong with a pair, and the figures that show it.
    pub fn describe(&self, pair: &Pair) -> (&'static str, String) {
        let figures = match &pair.outcome {
            Ok(figures) => figures,
            Err(cause) => return ("is dead", cause.clone()),
        };
        let (rate, norm) = (bit_rate(figures.bytes_per_second), self.norms[pair.rail]);
        match (pair.verdict, norm) {
            (Verdict::Lossy, _) => {
                let percent = 100.0 * figures.loss.unwrap_or_default();
                (
                    "is lossy",
                    format!("{percent:.1}% of the packets are lost, at {rate}"),
                )
            }
            (Verdict::Distant, Some(norm)) => {
                let [own, usual] = [figures.round_trip_seconds, norm.round_trip_seconds].map(delay);
                (
                    "has a long delay",
                    format!("a round trip takes {own}, where {usual} is usual"),
                )
            }
            (_, Some(norm)) if figures.bytes_per_second < SLOW_SHARE * norm.bytes_per_second => (
                "is slow",
                format!("{rate}, where {} is usual", bit_rate(norm.bytes_per_second)),
            ),
            _ => ("is slow", format!("{rate}, which is below --min-gbps")),
        }
    }

    /// The pairs of a rail's suspects that have been bad only beside other traffic, which a switch may
    /// have hashed onto the same spine. Those of the likeliest suspect come first.
    fn unproven(&self, rail: usize) -> Vec<usize> {
        let is_proof = |pair: &&Pair| pair.was_alone || pair.verdict == Verdict::Dead;
        let mut suspects = self.suspects();
        suspects.retain(|(_, pairs)| !pairs.iter().any(is_proof));
        let pairs = suspects.into_iter().flat_map(|(_, pairs)| pairs);
        let position = |pair: &Pair| self.pairs.iter().position(|it| std::ptr::eq(it, pair));
        pairs
            .filter(|pair| pair.rail == rail)
            .filter_map(position)
            .collect()
    }

    /// The worst of a rail's doubts that share no host.
    fn next_doubts(&self, rail: usize) -> Vec<usize> {
        let mut doubts = self.doubts();
        let rate = |at: usize| {
            self.pairs[at]
                .outcome
                .as_ref()
                .map_or(0.0, |it| it.bytes_per_second)
        };
        doubts.sort_by(|&a, &b| rate(a).total_cmp(&rate(b)));
        let mut busy = BTreeSet::new();
        doubts.retain(|&at| {
            let Pair { from, to, .. } = self.pairs[at];
            let is_free = !busy.contains(&from.host) && !busy.contains(&to.host);
            let is_taken = self.pairs[at].rail == rail && is_free;
            if is_taken {
                busy.extend([from.host, to.host]);
            }
            is_taken
        });
        doubts
    }

    fn repeat(&mut self, doubts: &[usize], measure: impl FnOnce(&Round) -> Vec<Pair>) {
        let ends = |&at: &usize| (self.pairs[at].rail, self.pairs[at].from, self.pairs[at].to);
        let round = doubts.iter().map(ends).collect();
        for (&at, pair) in doubts.iter().zip(measure(&round)) {
            self.pairs[at] = Pair {
                verdict: self.judge(&pair),
                is_repeated: true,
                ..pair
            };
        }
        self.rounds += 1;
    }

    fn hopeless_nics(&self) -> BTreeSet<Nic> {
        let mut attempts = BTreeMap::<Nic, [usize; 2]>::new();
        for pair in &self.pairs {
            for nic in [pair.from, pair.to] {
                attempts.entry(nic).or_default()[usize::from(pair.outcome.is_ok())] += 1;
            }
        }
        attempts.retain(|_, [failed, passed]| *failed >= HOPELESS_ATTEMPTS && *passed == 0);
        attempts.into_keys().collect()
    }

    /// The norm is the better quartile, since one bad NIC spoils most pairs of a small cluster. It
    /// comes from the first measurements alone, which all had the same load beside them.
    fn set_norms(&mut self, devices: &[&[Device]], rails: &[Rail]) {
        let norm = |rail: usize| {
            let own = self.pairs.iter().filter(|pair| pair.rail == rail);
            let all: Vec<_> = own.filter_map(|pair| pair.outcome.as_ref().ok()).collect();
            let sorted = |figure: fn(&&Figures) -> f64| {
                let mut figures: Vec<_> = all.iter().map(figure).collect();
                figures.sort_by(f64::total_cmp);
                figures
            };
            Some(Norm {
                bytes_per_second: *sorted(|it| it.bytes_per_second).get(all.len() * 3 / 4)?,
                round_trip_seconds: sorted(|it| it.round_trip_seconds)[all.len() / 2],
            })
        };
        let own: Vec<_> = (0..rails.len()).map(norm).collect();
        // A whole rail can be slow only beside another whose NICs have negotiated the same speed.
        let speed = |rail: &Rail| {
            rail.iter()
                .filter_map(|it| devices[it.host][it.index].megabits)
                .max()
        };
        let raised = |(rail, norm): (&Rail, &Option<Norm>)| {
            let equals = (rails.iter().zip(&own))
                .filter(|it| speed(rail).is_some() && speed(it.0) == speed(rail));
            let best = equals
                .filter_map(|it| Some(it.1.as_ref()?.bytes_per_second))
                .fold(0.0, f64::max);
            norm.map(|norm| match norm.bytes_per_second < SLOW_SHARE * best {
                true => Norm {
                    bytes_per_second: best,
                    ..norm
                },
                false => norm,
            })
        };
        self.norms = rails.iter().zip(&own).map(raised).collect();
        for at in 0..self.pairs.len() {
            self.pairs[at].verdict = self.judge(&self.pairs[at]);
        }
    }

    fn judge(&self, pair: &Pair) -> Verdict {
        let Ok(figures) = pair.outcome else {
            return Verdict::Dead;
        };
        let norm = self.norms[pair.rail];
        let least = norm.map_or(0.0, |it| SLOW_SHARE * it.bytes_per_second);
        let longest = norm.map(|it| DISTANT_FACTOR * it.round_trip_seconds + DISTANT_MARGIN);
        if figures.lost_packets >= FEWEST_LOST && figures.loss >= Some(LOSSY_SHARE) {
            Verdict::Lossy
        } else if figures.bytes_per_second < least.max(self.least_rate) {
            Verdict::Slow
        } else if longest.is_some_and(|longest| figures.round_trip_seconds > longest) {
            Verdict::Distant
        } else {
            Verdict::Sound
        }
    }
}

impl Pair {
    pub fn observation(&self) -> Observation {
        Observation {
            from: self.from,
            to: self.to,
            rail: self.rail,
            is_bad: self.verdict != Verdict::Sound,
        }
    }
}

/// The rail, the sender and the receiver of each pair. No host sends twice or receives twice.
type Round = Vec<(usize, Nic, Nic)>;

/// By default each NIC sends to its neighbour and to a NIC about halfway round the rail, which
/// crosses the spines. Rails that share no host share their rounds.
fn schedule(rails: &[Rail], all_pairs: bool) -> Vec<Round> {
    let mut rounds = Vec::<(BTreeSet<usize>, Round)>::new();
    for (rail, nics) in rails.iter().enumerate() {
        let count = nics.len();
        let is_chosen =
            |&it: &usize| all_pairs || it == 1 || it == (count.saturating_sub(1) / 2).max(2);
        for distance in (1..count).filter(is_chosen) {
            let is_free =
                |(hosts, _): &(BTreeSet<_>, _)| nics.iter().all(|it| !hosts.contains(&it.host));
            let at = rounds.iter().position(is_free).unwrap_or_else(|| {
                rounds.push(Default::default());
                rounds.len() - 1
            });
            rounds[at].0.extend(nics.iter().map(|nic| nic.host));
            (rounds[at].1)
                .extend((0..count).map(|it| (rail, nics[it], nics[(it + distance) % count])));
        }
    }
    rounds.into_iter().map(|(_, round)| round).collect()
}

/// All hosts finish each step before any begins the next, so that no ping waits behind a stream.
fn measure(hosts: &mut Hosts, devices: &[&[Device]], round: &Round, time: Duration) -> Vec<Pair> {
    let orders = |order: &dyn Fn(Nic, Nic) -> Order| {
        let mut orders = vec![None; devices.len()];
        for &(_, from, to) in round {
            orders[from.host] = Some(order(from, to));
        }
        orders
    };
    // A sender that cannot connect repeats its error in the later steps.
    hosts.ask::<Result<(), String>>(orders(&|from, to| Order::Connect {
        device: from.index,
        handle: devices[to.host][to.index].handle.clone(),
    }));
    let times = hosts.ask::<Result<Duration, String>>(orders(&|_, _| Order::Ping));
    let streams = hosts.ask::<Result<Throughput, String>>(orders(&|_, _| Order::Stream(time)));
    let figures = |host: usize| {
        let (time, stream) = times[host]
            .clone()
            .zip(streams[host].clone())
            .ok_or("it has dropped out")?;
        let (time, stream) = (time?, stream?);
        let packets = stream.packets.filter(|&[sent, _]| sent > 0);
        Ok(Figures {
            bytes_per_second: stream.bytes_per_second,
            round_trip_seconds: time.as_secs_f64(),
            loss: packets.map(|[sent, lost]| lost as f64 / sent as f64),
            lost_packets: packets.map_or(0, |[_, lost]| lost),
        })
    };
    let pair = |&(rail, from, to): &(usize, Nic, Nic)| Pair {
        rail,
        from,
        to,
        outcome: figures(from.host),
        verdict: Verdict::Sound,
        is_repeated: false,
        was_alone: round.len() == 1,
    };
    round.iter().map(pair).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rails(hosts: usize) -> Vec<Rail> {
        (0..2)
            .map(|index| (0..hosts).map(|host| Nic { host, index }).collect())
            .collect()
    }

    #[test]
    fn the_rounds_do_not_grow_with_the_hosts() {
        assert_eq!(
            [1, 2, 3, 8, 4096].map(|it| schedule(&rails(it), false).len()),
            [0, 2, 4, 4, 4]
        );
    }

    #[test]
    fn all_pairs_are_each_measured_once_and_no_host_sends_twice_in_a_round() {
        let rounds = schedule(&rails(7), true);
        assert_eq!(
            BTreeSet::from_iter(rounds.iter().flatten()).len(),
            2 * 7 * 6
        );
        for round in &rounds {
            assert_eq!(
                BTreeSet::from_iter(round.iter().map(|it| it.1.host)).len(),
                round.len()
            );
        }
        assert_eq!(rounds.len(), 2 * 6);
    }
}
