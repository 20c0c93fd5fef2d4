//! The ranks at one moment, with their rates since the moment before.

use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use anyhow::Result;
use braid::tools::report::{Direction, End, Path, Peer, Times, Transport};
use serde_json::{Value, json};

use super::findings;
use crate::ranks::Rank;

pub struct View {
    pub ranks: Vec<Rank>,
    pub time: SystemTime,
    /// The previous counters, by process id, of the ranks that answered both times.
    earlier: HashMap<String, Earlier>,
}

struct Earlier {
    seconds_before: f64,
    /// The peers that were listed. A peer with no link was not, so its earlier bytes are unknown.
    peers: HashSet<String>,
    paths: HashMap<PathKey, (u64, Option<Times>)>,
}

type PathKey = (String, Direction, Transport, End, End);

impl View {
    pub fn new(ranks: Vec<Rank>, before: Option<&Self>) -> Self {
        let answering = |rank: &&Rank| rank.problem.is_none();
        let earlier = ranks.iter().filter(answering).filter_map(|rank| {
            let id = &rank.report.process.id;
            let mut olds = before?.ranks.iter().filter(answering).map(|it| &it.report);
            let old = olds.find(|old| old.process.id == *id)?;
            let paths = old.peers.iter().flat_map(|peer| {
                let paths = peer.paths.iter();
                paths.map(move |path| (key(peer, path), (path.counts.bytes, path.times)))
            });
            let earlier = Earlier {
                seconds_before: rank.report.uptime_seconds - old.uptime_seconds,
                peers: old.peers.iter().map(|it| it.process.id.clone()).collect(),
                paths: paths.collect(),
            };
            (earlier.seconds_before > 0.0).then(|| (id.clone(), earlier))
        });
        Self {
            earlier: earlier.collect(),
            ranks,
            time: SystemTime::now(),
        }
    }

    /// The path's rate in bytes per second.
    pub fn rate(&self, rank: &Rank, peer: &Peer, path: &Path) -> Option<f64> {
        let earlier = self.earlier.get(&rank.report.process.id)?;
        earlier.peers.get(&peer.process.id)?;
        let old = earlier.paths.get(&key(peer, path)).map_or(0, |it| it.0);
        Some(path.counts.bytes.saturating_sub(old) as f64 / earlier.seconds_before)
    }

    /// How the path's time has passed since the moment before.
    pub fn times(&self, rank: &Rank, peer: &Peer, path: &Path) -> Option<Times> {
        let earlier = self.earlier.get(&rank.report.process.id)?;
        let (old, new) = (earlier.paths.get(&key(peer, path))?.1?, path.times?);
        Some(Times {
            wire_seconds: new.wire_seconds - old.wire_seconds,
            peer_seconds: new.peer_seconds - old.peer_seconds,
            application_seconds: new.application_seconds - old.application_seconds,
        })
    }
}

fn key(peer: &Peer, path: &Path) -> PathKey {
    let (local, remote) = (path.local.clone(), path.remote.clone());
    let id = peer.process.id.clone();
    (id, path.direction, path.transport, local, remote)
}

impl Rank {
    pub fn name(&self) -> String {
        match &self.report.process {
            process if process.id.is_empty() => format!("pid {}", self.pid),
            process => process.to_string(),
        }
    }

    /// Returns no peer for a rank that does not answer, whose stale report would mislead.
    pub fn peers(&self) -> &[Peer] {
        match self.problem {
            None => &self.report.peers,
            Some(_) => &[],
        }
    }
}

/// `braid status --json`: each rank's report, with what the command adds to it.
pub fn json(view: &View) -> Result<Value> {
    let mut ranks = Vec::new();
    for rank in &view.ranks {
        let mut value = serde_json::to_value(&rank.report)?;
        value["pid"] = json!(rank.pid);
        value["command"] = json!(rank.command);
        value["problem"] = json!(rank.problem);
        value["peers"] = json!(rank.peers());
        for (index, peer) in rank.peers().iter().enumerate() {
            let value = &mut value["peers"][index];
            for (index, path) in peer.paths.iter().enumerate() {
                value["paths"][index]["bytes_per_second"] = json!(view.rate(rank, peer, path));
            }
            for (index, stall) in peer.stalls.iter().enumerate() {
                let text = findings::sentence(view, rank, peer, stall);
                value["stalls"][index]["text"] = json!(text);
            }
        }
        ranks.push(value);
    }
    let time = view.time.duration_since(std::time::UNIX_EPOCH);
    Ok(json!({ "unix_time": time.unwrap_or_default().as_secs_f64(), "ranks": ranks }))
}
