//! The sentences that say who waits for whom, since when and why, and what has happened lately.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anstyle::Style;
use braid::tools::report::{
    Cause, Condition, Direction, End, EventKind, Path, PathState, Peer, Stall,
};

use super::figures;
use super::line::{Line, wrap};
use super::view::View;
use crate::ranks::Rank;
use crate::style::{BAD, FAINT, GOOD, WARNING, counted};

/// This matches the time after which the plugin reports a wait.
const NOTABLE_LISTEN_SECONDS: f64 = 2.0;
const SHOWN_EVENTS: usize = 5;

pub struct Finding {
    /// Whether the job cannot make progress.
    pub is_trouble: bool,
    style: Style,
    text: String,
    details: Vec<String>,
}

impl Finding {
    pub fn lines(&self, width: usize, with_details: bool) -> Vec<Line> {
        const INDENT: &str = "  ";
        let wrapped = |text| wrap(text, width.saturating_sub(INDENT.len())).into_iter();
        let own = wrapped(&self.text).enumerate().map(|(index, text)| {
            Line::of(self.style, if index == 0 { "" } else { INDENT }).and(self.style, &text)
        });
        let details = if with_details { &self.details[..] } else { &[] };
        let details = details.iter().flat_map(|it| wrapped(it));
        let details = details.map(|text| Line::of(FAINT, INDENT).and(FAINT, &text));
        own.chain(details).collect()
    }
}

/// Sorts causes before their effects, since a rank that is stopped or cut off makes others wait.
pub fn of(view: &View) -> Vec<Finding> {
    let mut found = Vec::new();
    for rank in &view.ranks {
        let (name, report) = (rank.name(), &rank.report);
        let mut add = |cause, seconds: f64, is_trouble, text, details| {
            let style = match cause {
                Cause::PeerHasNotPosted | Cause::InTransit => WARNING,
                _ if is_trouble => BAD,
                _ => WARNING,
            };
            let finding = Finding {
                is_trouble,
                style,
                text,
                details,
            };
            found.push((Reverse((is_trouble, cause, seconds as u64)), finding));
        };
        if let Some(problem) = &rank.problem {
            let text = format!("{name} cannot be read: {problem}");
            add(Cause::Failed, f64::MAX, true, text, Vec::new());
            continue;
        }
        for problem in report.nics.iter().filter_map(|nic| nic.problem.as_ref()) {
            let text = format!("{name}: {problem}");
            add(Cause::PathDown, 0.0, false, text, Vec::new());
        }
        for peer in &report.peers {
            for stall in &peer.stalls {
                let advice = advice(stall.cause).to_owned();
                let details = stall.detail.iter().cloned().chain([advice]).collect();
                let text = sentence(view, rank, peer, stall);
                add(stall.cause, stall.seconds, true, text, details);
            }
        }
        for (text, advice) in impaired_paths(rank) {
            add(Cause::InTransit, 0.0, false, text, vec![advice.into()]);
        }
        if report.longest_listen_seconds >= NOTABLE_LISTEN_SECONDS {
            let text = format!(
                "{name} waits for {} to connect, {}",
                counted(report.listeners as usize, "sender"),
                since(view, report.longest_listen_seconds)
            );
            let advice = "A peer has not reached the operation yet, or cannot reach this host. \
                 Run braid status on the other hosts.";
            let details = vec![advice.into()];
            add(Cause::PeerHasNotPosted, 0.0, true, text, details);
        }
    }
    found.sort_by_key(|(order, _)| *order);
    found.into_iter().map(|(_, finding)| finding).collect()
}

/// A sentence and its advice for each NIC with slow or lossy paths. One bad cable of ours impairs the
/// paths to every peer, so only the slowest is named.
fn impaired_paths(rank: &Rank) -> Vec<(String, &'static str)> {
    let mut groups = BTreeMap::<_, Vec<(&Peer, &Path)>>::new();
    for peer in rank.peers() {
        for path in &peer.paths {
            if let Some(condition) = path.impairment() {
                let key = (
                    path.state == PathState::Avoided,
                    condition,
                    name_of(&path.local),
                );
                groups.entry(key).or_default().push((peer, path));
            }
        }
    }
    let rate = |path: &Path| path.reading.map_or(f64::INFINITY, |it| it.bytes_per_second);
    let mut found = Vec::new();
    for ((is_avoided, condition, nic), mut paths) in groups {
        paths.sort_by(|a, b| rate(a.1).total_cmp(&rate(b.1)));
        let (peer, path) = paths[0];
        let mut text = format!(
            "{} {} a {} path to {} ({} {nic} > {})",
            rank.name(),
            if is_avoided { "avoids" } else { "sends on" },
            condition.name(),
            peer.process,
            path.transport.name(),
            name_of(&path.remote)
        );
        if let Some(reading) = &path.reading {
            text += &format!(": {}", figures::reading(reading));
        }
        if paths.len() > 1 {
            text += &format!(
                ". It is the slowest of {} such paths from {nic}",
                paths.len()
            );
        }
        found.push((text, path_advice(condition, is_avoided)));
    }
    found
}

pub fn name_of(end: &End) -> &str {
    match &*end.nic {
        "" => &end.address,
        nic => nic,
    }
}

fn path_advice(condition: Condition, is_avoided: bool) -> &'static str {
    match (condition, is_avoided) {
        (_, true) => {
            "Check the cables, optics and switch ports of both NICs. The links have moved to other \
             paths, try this one again from time to time, and return once it is repaired."
        }
        (Condition::Lossy, false) => {
            "Look for errors and drops on both NICs and their switch ports, and check the cables and \
             optics. On RoCE, check that NCCL_IB_TC selects the lossless class."
        }
        (_, false) => {
            "This path can set the pace of the whole job. Check the negotiated speed of both NICs \
             and their switch ports, and look for other traffic between the switches."
        }
    }
}

/// The recent events, the latest first. Links that migrated together are reported once.
pub fn events(view: &View) -> Vec<Finding> {
    let ranks = view.ranks.iter().filter(|rank| rank.problem.is_none());
    let events = ranks.flat_map(|rank| rank.report.events.iter().map(move |event| (rank, event)));
    let mut events: Vec<_> = events.collect();
    // If both ends are on this host, keep the sender's event, which names the cause.
    let is_here = |id: &str| view.ranks.iter().any(|it| it.report.process.id == id);
    events.retain(|(_, it)| it.direction == Direction::Send || !is_here(&it.peer.id));
    events.sort_by(|a, b| a.1.seconds_ago.total_cmp(&b.1.seconds_ago));
    events.dedup_by(|(rank, a), (other, b)| {
        (rank.pid, a.kind, a.direction, &a.peer) == (other.pid, b.kind, b.direction, &b.peer)
            && a.seconds_ago - b.seconds_ago < 0.2
    });
    let events = events.into_iter().take(SHOWN_EVENTS);
    let findings = events.map(|(rank, event)| {
        let (from, to) = match event.direction {
            Direction::Send => (rank.name(), event.peer.to_string()),
            Direction::Receive => (event.peer.to_string(), rank.name()),
        };
        let (ago, kind) = (figures::duration(event.seconds_ago), event.kind.name());
        Finding {
            is_trouble: false,
            style: match event.kind {
                EventKind::Failover | EventKind::Reconnection => WARNING,
                EventKind::Failback => GOOD,
            },
            text: format!("{ago} ago: {kind}, {from} sending to {to}"),
            details: vec![event.detail.clone()],
        }
    });
    findings.collect()
}

pub fn sentence(view: &View, rank: &Rank, peer: &Peer, stall: &Stall) -> String {
    let why = match (stall.cause, stall.direction) {
        (Cause::PeerHasNotPosted, Direction::Send) => "the peer has not posted a receive",
        (Cause::PeerHasNotPosted, Direction::Receive) => "the peer has not posted a send",
        (Cause::InTransit, _) => "both have posted, and the data is slow to arrive",
        (Cause::PeerStopped, _) => "the peer's host answers, but its process is stopped",
        (Cause::Connecting, _) => "set-up has not finished",
        (Cause::PathDown, _) => "the path is down",
        (Cause::Failed, _) => "the connection has ended",
    };
    let verb = match (stall.cause, stall.direction) {
        (Cause::Failed, Direction::Send) => "cannot send to",
        (Cause::Failed, Direction::Receive) => "cannot receive from",
        (_, Direction::Send) => "waits to send to",
        (_, Direction::Receive) => "waits to receive from",
    };
    format!(
        "{} {verb} {}, {}: {why} ({})",
        rank.name(),
        peer.process,
        since(view, stall.seconds),
        counted(stall.links as usize, "link")
    )
}

fn advice(cause: Cause) -> &'static str {
    match cause {
        Cause::PeerHasNotPosted => {
            "The network works. Run braid status on the peer's host: a rank that waits for nobody \
             is the one that is late."
        }
        Cause::InTransit => {
            "Look for retries on the path, and for a GPU or CPU that is overloaded."
        }
        Cause::PeerStopped => "Look there for a debugger, a frozen container, or swapping.",
        Cause::Connecting => "Check the firewall, and run braid doctor --peer between the hosts.",
        Cause::PathDown => {
            "Traffic resumes once any path works, within BRAID_PEER_TIMEOUT. braid doctor --peer \
             probes them all."
        }
        Cause::Failed => "The communicator must be aborted. The peer's log may say more.",
    }
}

/// The time of day `seconds` before the view was taken.
pub fn clock(view: &View, seconds: f64) -> String {
    let now = view.time.duration_since(SystemTime::UNIX_EPOCH);
    let before = Duration::try_from_secs_f64(seconds).unwrap_or_default();
    let time = now.unwrap_or_default().saturating_sub(before).as_secs();
    let (hour, minute, second) = (time / 3600 % 24, time / 60 % 60, time % 60);
    format!("{hour:02}:{minute:02}:{second:02} UTC")
}

fn since(view: &View, seconds: f64) -> String {
    let (time, duration) = (clock(view, seconds), figures::duration(seconds));
    format!("since {time} ({duration})")
}
