//! Follows who waits for whom, to the ranks that wait for nobody.

use std::collections::{BTreeSet, HashMap};

use braid::tools::report::{Cause, Direction, EventKind, Process, Stall};

use super::{Culprit, Kind};
use crate::figures::duration;
use crate::ranks::Rank;
use crate::status::findings::NOTABLE_LISTEN_SECONDS;
use crate::status::view::View;
use crate::style::{counted, listed};

/// The view's ranks in their order, and then the peers whose reports are not in it.
struct Graph<'a> {
    view: &'a View,
    processes: Vec<&'a Process>,
    /// For each process, the positions of the ranks that wait for it.
    waiters: Vec<Vec<(usize, &'a Stall)>>,
}

/// `is_cut` and `is_slow` say that an outage or a slow path is known, which explains such waits.
pub fn culprits(view: &View, is_cut: bool, is_slow: bool) -> Vec<Culprit> {
    let graph = Graph::of(view);
    let mut found = Vec::from_iter(graph.stopped());
    if found.is_empty() && !is_cut {
        found.extend(graph.exited());
        found.extend(graph.stuck(Cause::Connecting));
        found.extend(graph.stuck(Cause::InTransit).filter(|_| !is_slow));
        let is_in_transit = graph
            .waiters
            .iter()
            .flatten()
            .any(|it| it.1.cause == Cause::InTransit);
        // The ranks that give up on a late one give each other errors, so the late one comes first.
        let unless_in_transit = |culprit: Option<_>| culprit.filter(|_| !is_in_transit);
        if found.is_empty() {
            let end_of_waits = unless_in_transit(graph.late().or_else(|| graph.unknown()));
            let culprit = end_of_waits.or_else(|| graph.first_error());
            found.extend(culprit.or_else(|| unless_in_transit(graph.deadlock())));
        }
    }
    found
}

impl<'a> Graph<'a> {
    fn of(view: &'a View) -> Self {
        let mut processes: Vec<_> = view.ranks.iter().map(|rank| &rank.report.process).collect();
        let mut positions: HashMap<_, _> = processes.iter().map(|it| &it.id).zip(0..).collect();
        let mut waiters = vec![Vec::new(); processes.len()];
        for (at, rank) in view.ranks.iter().enumerate() {
            for peer in rank.peers().iter().filter(|peer| !peer.stalls.is_empty()) {
                let position = *positions.entry(&peer.process.id).or_insert_with(|| {
                    processes.push(&peer.process);
                    waiters.push(Vec::new());
                    processes.len() - 1
                });
                waiters[position].extend(peer.stalls.iter().map(|stall| (at, stall)));
            }
        }
        Self {
            view,
            processes,
            waiters,
        }
    }

    fn stopped(&self) -> Option<Culprit> {
        let problem = |at: usize| self.view.ranks.get(at)?.problem.as_ref();
        let all = self.those(|at| problem(at).is_some() || self.is_awaited(at, Cause::PeerStopped));
        let state = match problem(*all.first()?) {
            Some(problem) if !problem.contains("stopped") => {
                format!("cannot be read, since {problem}")
            }
            _ => self.view.tense("is stopped", "was stopped").into(),
        };
        let advice = "Look there for a debugger, a signal, a frozen container or swapping.";
        Some(self.culprit(Kind::Stopped, &all, &state, advice))
    }

    fn exited(&self) -> Option<Culprit> {
        let all = self.those(|at| {
            self.is_awaited(at, Cause::Failed) && !self.waits(at) && !self.has_failed(at)
        });
        let state = match self.view.ranks.get(*all.first()?) {
            Some(rank) if rank.report.is_stored && !rank.report.has_ended => {
                "crashed or was killed"
            }
            Some(rank) if !rank.report.is_stored => "has closed links that were still needed",
            _ => "exited early",
        };
        let advice =
            "The network is not at fault. See that rank's own output, and its host's kernel log.";
        Some(self.culprit(Kind::Exited, &all, state, advice))
    }

    fn first_error(&self) -> Option<Culprit> {
        let errors = self.view.ranks.iter().enumerate().flat_map(|(at, rank)| {
            let errors = rank
                .report
                .events
                .iter()
                .filter(|it| it.kind == EventKind::Error);
            let errors = errors.map(|it| (it.seconds_ago, Some(&it.detail)));
            let stalls = rank.peers().iter().flat_map(|peer| &peer.stalls);
            let failures = stalls
                .filter(|it| it.cause == Cause::Failed)
                .map(|it| (0.0, it.detail.as_ref()));
            // A running job may have outlived an error, so only a link that is still failed counts there.
            let counts = rank.report.is_stored || failures.clone().next().is_some();
            let all = errors.chain(failures).filter(move |_| counts);
            all.map(move |(age, detail)| (rank.report.unix_time - age, at, detail))
        });
        let (_, at, detail) = errors.min_by(|a, b| a.0.total_cmp(&b.0))?;
        let text = format!(
            "{} failed first: {}.",
            self.name(at),
            detail.map_or("", String::as_str)
        );
        Some(Culprit {
            processes: vec![self.processes[at].clone()],
            witnesses: vec![at],
            ..Culprit::new(
                Kind::Failed,
                text,
                "The other ranks' errors may only follow from this one.",
            )
        })
    }

    /// The longest wait of that cause, which lies between two ranks.
    fn stuck(&self, cause: Cause) -> Option<Culprit> {
        let waits = self
            .waiters
            .iter()
            .enumerate()
            .flat_map(|(to, all)| all.iter().map(move |it| (it.0, to, it.1)));
        let waits = waits.filter(|(.., stall)| stall.cause == cause);
        let (own, peer, stall) = waits.max_by(|a, b| a.2.seconds.total_cmp(&b.2.seconds))?;
        let ends = if stall.direction == Direction::Send {
            [own, peer]
        } else {
            [peer, own]
        };
        let ([from, to], time) = (ends.map(|at| self.name(at)), duration(stall.seconds));
        let culprit = match cause {
            Cause::Connecting => Culprit::new(
                Kind::Connecting,
                format!("{from} has not connected to {to} in {time}."),
                "Check the firewall, and run braid check on both hosts.",
            ),
            _ => Culprit::new(
                Kind::Slow,
                format!("A message from {from} to {to} has been on its way for {time}."),
                "Look for retries on the path, and for a GPU or CPU that is overloaded.",
            ),
        };
        Some(Culprit {
            processes: ends.map(|at| self.processes[at].clone()).into(),
            witnesses: vec![own],
            ..culprit
        })
    }

    /// A rank that has reached the operation posts its receives at once. So one that has receiving
    /// links and waits on none is late, while one without may be waiting over NVLink.
    fn late(&self) -> Option<Culprit> {
        let is_idle =
            |at: usize| self.current(at).is_some() && !self.waits(at) && !self.has_failed(at);
        let receives = |at: usize| {
            self.view.ranks[at]
                .peers()
                .iter()
                .any(|it| it.receiving_links > 0)
        };
        let mut all = self.those(|at| is_idle(at) && self.is_awaited(at, Cause::PeerHasNotPosted));
        if all.iter().any(|&at| receives(at)) {
            all.retain(|&at| receives(at));
        }
        let listens = |rank: &Rank| rank.report.longest_listen_seconds >= NOTABLE_LISTEN_SECONDS;
        // A listener does not know its sender, so the late rank is whichever does not wait.
        if all.is_empty() && self.view.ranks.iter().any(listens) {
            all = self.those(is_idle);
        }
        let state = self.view.tense("has not posted", "had not posted");
        let advice = "The network works. Look at that rank's stack, or at the ranks on its host that it may wait for.";
        (!all.is_empty()).then(|| self.culprit(Kind::Late, &all, state, advice))
    }

    fn unknown(&self) -> Option<Culprit> {
        let all = self.those(|at| {
            self.current(at).is_none()
                && !self.waiters[at].is_empty()
                && !self.waits(at)
                && !self.has_failed(at)
        });
        let advice = "It may be late, or wait for another rank. Add its host's report, or look at its output.";
        (!all.is_empty())
            .then(|| self.culprit(Kind::Unknown, &all, "has no current report here", advice))
    }

    fn deadlock(&self) -> Option<Culprit> {
        let all = self.those(|at| self.waits(at));
        let verb = self.view.tense("wait", "waited");
        let text = format!(
            "{} {verb} in a circle, and none is late.",
            counted(all.len(), "rank")
        );
        let advice = "The network works. The ranks may have called different collectives, or in a different order.";
        (!all.is_empty()).then(|| Culprit {
            witnesses: all,
            ..Culprit::new(Kind::Deadlock, text, advice)
        })
    }

    fn culprit(&self, kind: Kind, all: &[usize], state: &str, advice: &'static str) -> Culprit {
        let mut text = format!("{} {state}", self.name(all[0]));
        if all.len() > 1 {
            text += &format!(
                " (as with {})",
                listed(&Vec::from_iter(all[1..].iter().map(|&it| self.name(it))))
            );
        }
        let direct = all.iter().flat_map(|&at| &self.waiters[at]);
        if let Some(longest) = direct.clone().map(|it| it.1.seconds).reduce(f64::max) {
            let behind = counted(self.count_behind(all), "rank");
            text += &match kind {
                Kind::Exited => format!(", which left {behind} waiting or failed"),
                _ => format!(
                    ", and {} kept {behind} waiting for {}",
                    self.view.tense("has", "had"),
                    duration(longest)
                ),
            };
        }
        let witnesses = all.iter().copied().filter(|&at| at < self.view.ranks.len());
        Culprit {
            processes: all.iter().map(|&at| self.processes[at].clone()).collect(),
            witnesses: witnesses.chain(direct.map(|it| it.0)).collect(),
            ..Culprit::new(kind, text + ".", advice)
        }
    }

    /// How many ranks wait for these, directly or through others.
    fn count_behind(&self, ends: &[usize]) -> usize {
        let (mut seen, mut open) = (BTreeSet::from_iter(ends.iter().copied()), ends.to_vec());
        while let Some(at) = open.pop() {
            open.extend(
                self.waiters[at]
                    .iter()
                    .map(|it| it.0)
                    .filter(|&it| seen.insert(it)),
            );
        }
        seen.len() - ends.len()
    }

    /// The positions that fit, those with the most waiters first.
    fn those(&self, fits: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut all: Vec<_> = (0..self.processes.len()).filter(|&at| fits(at)).collect();
        all.sort_by_key(|&at| std::cmp::Reverse(self.waiters[at].len()));
        all
    }

    /// The rank's report, unless it is missing or was stored before the rank's end.
    fn current(&self, at: usize) -> Option<&Rank> {
        self.view
            .ranks
            .get(at)
            .filter(|rank| !rank.report.is_stored || rank.report.has_ended)
    }

    fn waits(&self, at: usize) -> bool {
        self.view.ranks.get(at).is_some_and(|rank| {
            rank.peers().iter().any(|peer| !peer.stalls.is_empty())
                || rank.report.longest_listen_seconds >= NOTABLE_LISTEN_SECONDS
        })
    }

    /// A running rank may have outlived its errors, so only a stored report counts.
    fn has_failed(&self, at: usize) -> bool {
        let report = self.view.ranks.get(at).map(|rank| &rank.report);
        report.is_some_and(|it| it.is_stored && it.event_counts.contains_key(&EventKind::Error))
    }

    fn is_awaited(&self, at: usize, cause: Cause) -> bool {
        self.waiters[at]
            .iter()
            .any(|(_, stall)| stall.cause == cause)
    }

    fn name(&self, at: usize) -> String {
        self.view
            .ranks
            .get(at)
            .map_or_else(|| self.processes[at].to_string(), Rank::name)
    }
}
