//! Finds the hosts, NICs, rails and paths that explain a job's dead, lossy and slow paths.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use braid::tools::report::{
    Cause, Condition, Direction, EventKind, Path, PathState, Peer, PeerState, Transport,
};

use super::{Culprit, End, Kind};
use crate::blame::{self, Nic, Observation, Suspect};
use crate::figures;
use crate::ranks::Rank;
use crate::status::findings::name_of;
use crate::status::view::View;
use crate::style::counted;

/// A busy path is slow beside the job's others if both its NICs carry less than this share of what
/// is usual. A rank cannot tell that by itself of a port that was slow from the start.
const SLOW_SHARE: f64 = 0.5;
/// A rank may have left a path at a bad moment, and then stays away while the path is no better than
/// its new one. The path is no culprit if it has since carried this share of what its rail's others do.
const SOUND_SHARE: f64 = 0.8;
const FEWEST_TO_COMPARE: usize = 4;
/// A path that is idle for more of its time than this sets nobody's pace.
const LEAST_WIRE_SHARE: f64 = 0.5;

/// A path between two hosts, as one rank reports it.
#[derive(Clone, Copy)]
struct Sighting<'a> {
    witness: usize,
    peer: &'a Peer,
    path: &'a Path,
    from: Nic,
    to: Nic,
    rail: usize,
}

/// Numbers the hosts and their NICs.
#[derive(Default)]
struct Names<'a> {
    hosts: Vec<(&'a str, Vec<&'a str>)>,
    positions: HashMap<&'a str, usize>,
}

pub fn culprits(view: &View) -> Vec<Culprit> {
    let mut names = Names::default();
    let (mut found, cut) = outages(view, &mut names);
    let mut sightings = sightings(view, &mut names);
    sightings.retain(|it| !cut.contains(&(it.from.host, it.to.host)));

    let is_dead = |it: &Sighting| match it.path.state {
        PathState::Down | PathState::Silent => Some(true),
        PathState::Active | PathState::Standby | PathState::Avoided => Some(false),
        PathState::Held | PathState::Drained | PathState::Closed => None,
    };
    for (suspect, bad) in explain(&sightings, is_dead) {
        let suspect = narrowed(suspect, view, &names);
        let consequence = match bad.iter().all(|it| it.path.is_lost_standby) {
            true => "which leaves links without that standby",
            false if bad.iter().any(|it| it.path.links > 0) => "and links are about to leave it",
            false => view.tense(
                "and traffic takes other paths",
                "and traffic took other paths",
            ),
        };
        let state = format!("{} down, {consequence}", view.tense("is", "was"));
        found.push(names.culprit(Kind::Dead, suspect, &state, &bad));
    }

    let outliers = slow_outliers(&sightings);
    let usual = usual_rates(&sightings);
    let keeps_up = |it: &Sighting| {
        let rates = it
            .path
            .reading
            .zip(usual.get(&(it.path.transport, it.rail)));
        rates.is_some_and(|(own, usual)| own.bytes_per_second >= SOUND_SHARE * usual)
    };
    let is_impaired = |it: &Sighting| {
        Some(match it.path.condition? {
            Condition::Lossy => true,
            Condition::Slow if !keeps_up(it) => true,
            _ => outliers.contains(&(it.from, it.to)),
        })
    };
    for (suspect, bad) in explain(&sightings, is_impaired) {
        let worst = bad
            .iter()
            .max_by_key(|it| {
                (
                    it.path.condition,
                    it.path.reading.map(|it| it.delay_seconds.to_bits()),
                )
            })
            .expect("a suspect explains a path")
            .path;
        let (kind, word) = match worst.condition {
            Some(Condition::Lossy) => (Kind::Lossy, "lossy"),
            _ => (Kind::Slow, "slow"),
        };
        let mut state = format!("{} {word}", view.tense("is", "was"));
        state.extend(
            worst
                .reading
                .map(|it| format!(" ({})", figures::reading(&it))),
        );
        if bad.iter().all(|it| it.path.state == PathState::Avoided) {
            state += view.tense(", and traffic avoids it", ", and traffic avoided it");
        }
        found.push(names.culprit(kind, suspect, &state, &bad));
    }
    if found.is_empty() {
        found.extend(fallback(view));
    }
    found
}

/// Also returns the pairs of hosts between which no path works, in both orders.
fn outages<'a>(view: &'a View, names: &mut Names<'a>) -> (Vec<Culprit>, BTreeSet<(usize, usize)>) {
    let (mut observations, mut witnesses, mut cut) = (Vec::new(), Vec::new(), BTreeSet::new());
    for (at, rank) in view.ranks.iter().enumerate() {
        for peer in rank.peers() {
            let hosts = [&rank.report.process.host, &peer.process.host];
            let [from, to] = hosts.map(|host| Nic {
                host: names.host(host),
                index: 0,
            });
            let is_bad = is_cut_off(rank, peer);
            if is_bad {
                cut.extend([(from.host, to.host), (to.host, from.host)]);
            }
            observations.push(Observation {
                from,
                to,
                rail: 0,
                is_bad,
            });
            witnesses.push(at);
        }
    }
    // One end may notice an outage later than the other, or have nothing to wait for.
    for path in &mut observations {
        path.is_bad = cut.contains(&(path.from.host, path.to.host));
    }
    let describe = |(suspect, bad): (Suspect, Vec<usize>)| {
        let (name, verb) = (
            |nic: Nic| names.hosts[nic.host].0,
            view.tense("works", "worked"),
        );
        let (text, ends) = match suspect {
            Suspect::Nic(host) => (format!("No path to {} {verb}", name(host)), vec![host]),
            Suspect::Path(a, b) => (
                format!("No path between {} and {} {verb}", name(a), name(b)),
                vec![a, b],
            ),
            Suspect::Rail(_) | Suspect::Host(_) => {
                (format!("No path between any two hosts {verb}"), vec![])
            }
        };
        let advice = "Traffic resumes once any path works, within BRAID_PEER_TIMEOUT. Check the power, \
                      cables and switch ports there, and whether a NIC is drained.";
        Culprit {
            ends: ends
                .iter()
                .map(|&it| End {
                    host: name(it).into(),
                    nic: String::new(),
                })
                .collect(),
            witnesses: bad.iter().map(|&at| witnesses[at]).collect(),
            ..Culprit::new(Kind::Outage, text + ".", advice)
        }
    };
    (
        blame::explain(&observations, |_| ())
            .into_iter()
            .map(describe)
            .collect(),
        cut,
    )
}

/// Whether requests wait for a path to the peer, or have failed at the end of such a wait.
fn is_cut_off(rank: &Rank, peer: &Peer) -> bool {
    let mut events = rank
        .report
        .events
        .iter()
        .filter(|it| it.peer.id == peer.process.id);
    let ended_in_outage = peer.state == PeerState::Failed
        && events
            .rfind(|it| it.kind != EventKind::LostStandby)
            .is_some_and(|it| it.kind == EventKind::Outage)
        && peer.stalls.iter().any(|it| {
            it.detail
                .as_ref()
                .is_some_and(|it| it.contains("BRAID_PEER_TIMEOUT"))
        });
    ended_in_outage
        || peer
            .stalls
            .iter()
            .any(|stall| stall.cause == Cause::PathDown)
}

fn sightings<'a>(view: &'a View, names: &mut Names<'a>) -> Vec<Sighting<'a>> {
    let mut sightings = Vec::new();
    for (witness, rank) in view.ranks.iter().enumerate() {
        for peer in rank.peers() {
            let networked = |it: &&Path| matches!(it.transport, Transport::Verbs | Transport::Tcp);
            for path in peer.paths.iter().filter(networked) {
                let local = names.nic(&rank.report.process.host, name_of(&path.local));
                let remote = names.nic(&peer.process.host, name_of(&path.remote));
                let (from, to) = if path.direction == Direction::Send {
                    (local, remote)
                } else {
                    (remote, local)
                };
                let rail = rank
                    .report
                    .nics
                    .iter()
                    .position(|it| it.name == path.local.nic);
                sightings.push(Sighting {
                    witness,
                    peer,
                    path,
                    from,
                    to,
                    rail: rail.unwrap_or(usize::MAX),
                });
            }
        }
    }
    sightings.retain(|it| it.from != it.to && it.peer.process.pid != 0);
    sightings
}

/// `is_bad` is `None` for a path that says nothing. Two NICs count as bad if any rank finds them so.
fn explain<'a>(
    sightings: &[Sighting<'a>],
    is_bad: impl Fn(&Sighting) -> Option<bool>,
) -> Vec<(Suspect, Vec<Sighting<'a>>)> {
    let mut pairs = BTreeMap::<_, (usize, Vec<Sighting>)>::new();
    for sighting in sightings {
        if let Some(is_bad) = is_bad(sighting) {
            let (_, bad) = pairs
                .entry((sighting.from, sighting.to))
                .or_insert((sighting.rail, Vec::new()));
            bad.extend(is_bad.then_some(*sighting));
        }
    }
    let observe = |(&(from, to), (rail, bad)): (&(Nic, Nic), &(usize, Vec<_>))| Observation {
        from,
        to,
        rail: *rail,
        is_bad: !bad.is_empty(),
    };
    let observations: Vec<_> = pairs.iter().map(observe).collect();
    let bad: Vec<_> = pairs.into_values().map(|(_, bad)| bad).collect();
    let with_sightings = |(suspect, all): (_, Vec<usize>)| {
        (
            suspect,
            all.iter().flat_map(|&at| bad[at].clone()).collect(),
        )
    };
    let is_lossy = |it: &Sighting| {
        it.path.condition == Some(Condition::Lossy)
            && !matches!(it.path.state, PathState::Down | PathState::Silent)
    };
    blame::explain(&observations, |at| bad[at].iter().any(is_lossy))
        .into_iter()
        .map(with_sightings)
        .collect()
}

/// Of a path's two NICs, one may know that it is down.
fn narrowed(suspect: Suspect, view: &View, names: &Names) -> Suspect {
    let Suspect::Path(a, b) = suspect else {
        return suspect;
    };
    let is_down = |nic: &Nic| {
        let End { host, nic } = names.end(*nic);
        let ranks = view
            .ranks
            .iter()
            .filter(|rank| rank.report.process.host == host);
        ranks
            .flat_map(|rank| &rank.report.nics)
            .any(|it| it.name == nic && it.problem.is_some())
    };
    [a, b]
        .into_iter()
        .find(is_down)
        .map_or(suspect, Suspect::Nic)
}

/// A NIC's paths share its speed, so their rates are summed for each NIC before they are compared.
fn slow_outliers(sightings: &[Sighting]) -> BTreeSet<(Nic, Nic)> {
    let measured = sightings.iter().filter(|it| it.path.links > 0);
    let measured: Vec<_> = measured
        .filter_map(|it| Some((it, it.path.reading?.bytes_per_second)))
        .collect();
    let mut sums = BTreeMap::<_, f64>::new();
    for (it, rate) in &measured {
        *sums
            .entry((it.path.transport, Direction::Send, it.from))
            .or_default() += rate;
        *sums
            .entry((it.path.transport, Direction::Receive, it.to))
            .or_default() += rate;
    }
    let usual = BTreeMap::from([Transport::Verbs, Transport::Tcp].map(|transport| {
        let own = sums
            .iter()
            .filter(|it| (it.0.0, it.0.1) == (transport, Direction::Send));
        (
            transport,
            median(own.map(|it| *it.1).collect()).unwrap_or(0.0),
        )
    }));
    let is_outlier = |it: &&Sighting| {
        let (transport, times) = (it.path.transport, it.path.times.unwrap_or_default());
        let ends = [
            (transport, Direction::Send, it.from),
            (transport, Direction::Receive, it.to),
        ];
        let all_time = times.wire_seconds + times.peer_seconds + times.application_seconds;
        ends.iter()
            .all(|end| sums[end] < SLOW_SHARE * usual[&transport])
            && times.wire_seconds > LEAST_WIRE_SHARE * all_time
    };
    measured
        .iter()
        .map(|it| it.0)
        .filter(is_outlier)
        .map(|it| (it.from, it.to))
        .collect()
}

/// What the sound paths of each rail carry.
fn usual_rates(sightings: &[Sighting]) -> BTreeMap<(Transport, usize), f64> {
    let mut rails = BTreeMap::<_, Vec<_>>::new();
    for it in sightings {
        if it.path.links > 0 && it.path.condition == Some(Condition::Sound) {
            let rates = rails.entry((it.path.transport, it.rail)).or_default();
            rates.extend(it.path.reading.map(|it| it.bytes_per_second));
        }
    }
    let usual = |(rail, rates)| Some((rail, median(rates)?));
    rails.into_iter().filter_map(usual).collect()
}

fn median(mut rates: Vec<f64>) -> Option<f64> {
    rates.sort_by(f64::total_cmp);
    (rates.len() >= FEWEST_TO_COMPARE).then(|| rates[rates.len() / 2])
}

/// Links that began on TCP have no dead RDMA path to show.
fn fallback(view: &View) -> Option<Culprit> {
    let on_tcp = view.ranks.iter().enumerate().flat_map(|(at, rank)| {
        rank.peers()
            .iter()
            .filter(|it| it.fallback_links > 0)
            .map(move |peer| (at, peer))
    });
    let (at, peer) = on_tcp.clone().next()?;
    let witnesses = BTreeSet::from_iter(on_tcp.map(|(at, _)| at));
    let text = format!(
        "{} {} TCP in place of RDMA, such as {} with {}.",
        counted(witnesses.len(), "rank"),
        view.tense("must use", "had to use"),
        view.ranks[at].name(),
        peer.process
    );
    Some(Culprit {
        witnesses: witnesses.into_iter().collect(),
        ..Culprit::new(
            Kind::Fallback,
            text,
            "Run braid check to see which ports do not reach each other.",
        )
    })
}

impl<'a> Names<'a> {
    fn host(&mut self, name: &'a str) -> usize {
        *self.positions.entry(name).or_insert_with(|| {
            self.hosts.push((name, Vec::new()));
            self.hosts.len() - 1
        })
    }

    fn nic(&mut self, host: &'a str, name: &'a str) -> Nic {
        let host = self.host(host);
        let nics = &mut self.hosts[host].1;
        let index = nics.iter().position(|&it| it == name).unwrap_or_else(|| {
            nics.push(name);
            nics.len() - 1
        });
        Nic { host, index }
    }

    fn end(&self, nic: Nic) -> End {
        let (host, nics) = &self.hosts[nic.host];
        End {
            host: (*host).into(),
            nic: nics[nic.index].into(),
        }
    }

    fn culprit(&self, kind: Kind, suspect: Suspect, state: &str, bad: &[Sighting]) -> Culprit {
        let name = |nic| {
            let End { host, nic } = self.end(nic);
            format!("{nic} on {host}")
        };
        let (subject, ends, advice) = match suspect {
            Suspect::Rail(_) => (
                format!("The rail of {}", name(bad[0].from)),
                Vec::new(),
                "Check that rail's switches.",
            ),
            Suspect::Host(host) => {
                let end = End {
                    host: self.hosts[host].0.into(),
                    nic: String::new(),
                };
                (
                    format!("Every NIC of {}", end.host),
                    vec![end],
                    "Check that host's firewall, load and PCIe links.",
                )
            }
            Suspect::Nic(nic) => (
                name(nic),
                vec![self.end(nic)],
                "Check the NIC, its cable and its switch port.",
            ),
            Suspect::Path(from, to) => (
                format!("The path from {} to {}", name(from), name(to)),
                vec![self.end(from), self.end(to)],
                "Check both NICs' cables and switch ports. braid check tells which end is at fault.",
            ),
        };
        // A sender's rows have the readings.
        let mut bad = bad.to_vec();
        bad.sort_by_key(|it| it.path.direction);
        Culprit {
            ends,
            witnesses: bad.iter().map(|it| it.witness).collect(),
            ..Culprit::new(kind, format!("{subject} {state}."), advice)
        }
    }
}
