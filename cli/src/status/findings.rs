//! The sentences that say who waits for whom, since when and why, and what has happened lately.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use anstyle::Style;
use braid::tools::report::{
    Cause, Condition, Direction, End, EventKind, Path, PathState, Peer, Stall,
};

use super::view::View;
use crate::figures;
use crate::line::{Line, wrap};
use crate::ranks::Rank;
use crate::style::{BAD, FAINT, GOOD, WARNING, counted};

/// This matches the time after which the plugin reports a wait.
pub const NOTABLE_LISTEN_SECONDS: f64 = 2.0;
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
        for nic in report.nics.iter().filter(|nic| nic.is_drained) {
            let text = format!("{name}: {} is drained, until braid undrain", nic.name);
            add(Cause::InTransit, 0.0, false, text, Vec::new());
        }
        if let Some(text) = lost_standbys(rank) {
            let advice = "Links cannot fail over to it. Check both NICs' cables and switch ports.";
            add(Cause::InTransit, 0.0, false, text, vec![advice.into()]);
        }
        for peer in &report.peers {
            for stall in &peer.stalls {
                let advice = advice(stall.cause).to_owned();
                let details = stall.detail.iter().cloned().chain([advice]).collect();
                let text = sentence(rank, peer, stall);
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
                since(rank, report.longest_listen_seconds)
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

fn lost_standbys(rank: &Rank) -> Option<String> {
    let mut lost = rank.peers().iter().flat_map(|peer| {
        let paths = peer.paths.iter().filter(|path| path.is_lost_standby);
        paths.map(move |path| (peer, path))
    });
    let (peer, path) = lost.next()?;
    let (transport, local, remote) = (
        path.transport.name(),
        name_of(&path.local),
        name_of(&path.remote),
    );
    let text = format!(
        "{} has lost a standby to {} ({transport} {local} > {remote})",
        rank.name(),
        peer.process
    );
    Some(
        match lost
            .filter(|it| it.0.process != peer.process || it.1.local != path.local)
            .count()
        {
            0 => text,
            more => format!("{text}, and {more} more"),
        },
    )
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
    let events = ranks.flat_map(|rank| {
        let events = rank.report.events.iter();
        events.map(move |event| (rank.report.unix_time - event.seconds_ago, rank, event))
    });
    let mut events: Vec<_> = events.collect();
    // If both ends are in the view, keep the sender's event, which names the cause.
    let here: HashSet<_> = view.ranks.iter().map(|it| &it.report.process.id).collect();
    events.retain(|(.., it)| it.direction == Direction::Send || !here.contains(&it.peer.id));
    events.sort_by(|a, b| b.0.total_cmp(&a.0));
    events.dedup_by(|(time, rank, a), (later, other, b)| {
        (rank.pid, a.kind, a.direction, &a.peer) == (other.pid, b.kind, b.direction, &b.peer)
            && *later - *time < 0.2
    });
    let events = events.into_iter().take(SHOWN_EVENTS);
    let findings = events.map(|(time, rank, event)| {
        let place = match (event.kind, event.direction) {
            (EventKind::Error, _) => rank.name(),
            (_, Direction::Send) => format!("{} sending to {}", rank.name(), event.peer),
            (_, Direction::Receive) => format!("{} sending to {}", event.peer, rank.name()),
        };
        let when = match view.is_merged {
            true => clock(time),
            false => format!("{} ago", figures::duration(event.seconds_ago)),
        };
        Finding {
            is_trouble: false,
            style: if event.kind.is_fault() { WARNING } else { GOOD },
            text: format!("{when}: {}, {place}", event.kind.name().replace('_', " ")),
            details: vec![event.detail.clone()],
        }
    });
    findings.collect()
}

pub fn sentence(rank: &Rank, peer: &Peer, stall: &Stall) -> String {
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
        since(rank, stall.seconds),
        counted(stall.links as usize, "link")
    )
}

fn advice(cause: Cause) -> &'static str {
    match cause {
        Cause::PeerHasNotPosted => {
            "The network works. A rank that waits for nobody is the one that is late, and braid \
             status --from finds it in the reports of all hosts."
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

/// The time of day.
pub fn clock(unix_time: f64) -> String {
    let time = unix_time as u64;
    let (hour, minute, second) = (time / 3600 % 24, time / 60 % 60, time % 60);
    format!("{hour:02}:{minute:02}:{second:02} UTC")
}

fn since(rank: &Rank, seconds: f64) -> String {
    let time = clock(rank.report.unix_time - seconds);
    format!("since {time} ({})", figures::duration(seconds))
}
