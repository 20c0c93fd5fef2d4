//! The ranks at one moment, with their rates since the moment before.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use braid::tools::report::{Direction, End, Path, Peer, Report, Times, Transport};
use braid::tools::stored::{Document, FORMAT};
use serde_json::{Value, json};

use super::findings;
use crate::ranks::Rank;

/// A time in a report is clamped to the year 9000, which any clock and format can hold.
const LATEST_UNIX_TIME: f64 = 2.2e11;

pub struct View {
    pub ranks: Vec<Rank>,
    pub time: SystemTime,
    /// Whether the reports were read from files, and so may be old.
    pub is_merged: bool,
    /// By process id.
    rates: HashMap<String, Rates>,
}

/// For each path of a rank, its bytes a second and how its time has passed in the last interval.
#[derive(Default)]
pub struct Rates(HashMap<PathKey, (f64, Option<Times>)>);

type PathKey = (String, Direction, Transport, End, End);

impl View {
    pub fn new(ranks: Vec<Rank>, before: Option<&Self>) -> Self {
        let answering = |rank: &&Rank| rank.problem.is_none();
        let rates = ranks.iter().filter(answering).filter_map(|rank| {
            let id = &rank.report.process.id;
            let mut olds = before?.ranks.iter().filter(answering).map(|it| &it.report);
            let old = olds.find(|old| old.process.id == *id)?;
            Some((id.clone(), Rates::between(old, &rank.report)))
        });
        Self {
            rates: rates.collect(),
            ranks,
            time: SystemTime::now(),
            is_merged: false,
        }
    }

    pub fn merged(all: Vec<(Rank, Rates)>) -> Self {
        let (ranks, rates): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        let latest = ranks
            .iter()
            .map(|rank| rank.report.unix_time)
            .fold(0.0, f64::max);
        Self {
            rates: ranks
                .iter()
                .map(|it| it.report.process.id.clone())
                .zip(rates)
                .collect(),
            ranks,
            time: UNIX_EPOCH + Duration::from_secs_f64(latest.min(LATEST_UNIX_TIME)),
            is_merged: true,
        }
    }

    /// Whether the ranks have stored all these reports themselves.
    pub fn is_past(&self) -> bool {
        self.ranks.iter().all(|it| it.report.is_stored)
    }

    /// The path's rate in bytes per second.
    pub fn rate(&self, rank: &Rank, peer: &Peer, path: &Path) -> Option<f64> {
        Some(
            self.rates
                .get(&rank.report.process.id)?
                .0
                .get(&key(peer, path))?
                .0,
        )
    }

    /// How the path's time has passed since the moment before.
    pub fn times(&self, rank: &Rank, peer: &Peer, path: &Path) -> Option<Times> {
        self.rates
            .get(&rank.report.process.id)?
            .0
            .get(&key(peer, path))?
            .1
    }
}

impl Rates {
    /// `rates` has an entry for each of the report's paths, in their order.
    pub fn given(report: &Report, rates: impl Iterator<Item = Option<f64>>) -> Self {
        let rate = |((peer, path), rate): (_, Option<f64>)| Some((key(peer, path), (rate?, None)));
        Self(paths_of(report).zip(rates).filter_map(rate).collect())
    }

    fn between(old: &Report, new: &Report) -> Self {
        let seconds = new.uptime_seconds - old.uptime_seconds;
        let earlier: HashMap<_, _> = paths_of(old)
            .map(|(peer, path)| (key(peer, path), path))
            .collect();
        // A peer with no link was not listed, so its earlier bytes are unknown.
        let listed: HashSet<_> = old.peers.iter().map(|it| &it.process.id).collect();
        let rate = |(peer, path): (&Peer, &Path)| {
            let (key, _) = (
                key(peer, path),
                listed.get(&peer.process.id).filter(|_| seconds > 0.0)?,
            );
            let old = earlier.get(&key);
            let bytes = path
                .counts
                .bytes
                .saturating_sub(old.map_or(0, |it| it.counts.bytes));
            let times = old
                .and_then(|it| it.times)
                .zip(path.times)
                .map(|(old, new)| Times {
                    wire_seconds: new.wire_seconds - old.wire_seconds,
                    peer_seconds: new.peer_seconds - old.peer_seconds,
                    application_seconds: new.application_seconds - old.application_seconds,
                });
            Some((key, (bytes as f64 / seconds, times)))
        };
        Self(paths_of(new).filter_map(rate).collect())
    }
}

fn paths_of(report: &Report) -> impl Iterator<Item = (&Peer, &Path)> {
    (report.peers.iter()).flat_map(|peer| peer.paths.iter().map(move |path| (peer, path)))
}

fn key(peer: &Peer, path: &Path) -> PathKey {
    let (local, remote) = (path.local.clone(), path.remote.clone());
    let id = peer.process.id.clone();
    (id, path.direction, path.transport, local, remote)
}

/// `braid status --json`: each rank's report, with what the command adds to it.
pub fn json(view: &View) -> Result<Value> {
    let mut ranks = Vec::new();
    for rank in &view.ranks {
        let mut value = serde_json::to_value(&rank.report)?;
        value["pid"] = json!(rank.pid);
        value["command"] = json!(rank.command);
        value["problem"] = json!(rank.problem);
        if rank.problem.is_some() {
            value["peers"] = json!([]);
        }
        for (index, peer) in rank.peers().iter().enumerate() {
            let value = &mut value["peers"][index];
            for (index, path) in peer.paths.iter().enumerate() {
                value["paths"][index]["bytes_per_second"] = json!(view.rate(rank, peer, path));
            }
            for (index, stall) in peer.stalls.iter().enumerate() {
                let text = findings::sentence(rank, peer, stall);
                value["stalls"][index]["text"] = json!(text);
            }
        }
        ranks.push(value);
    }
    let mut document = serde_json::to_value(Document::<()> {
        format: FORMAT,
        unix_time: view
            .time
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs_f64(),
        ranks: Vec::new(),
    })?;
    document["ranks"] = ranks.into();
    Ok(document)
}
