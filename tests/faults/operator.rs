//! What an operator sees of a rank: `braid status`, and the trace.

use std::fs;
use std::process::Command;

use serde_json::Value;
use testkit::rank::Rank;
use testkit::{PATIENCE, paths, within};

use crate::network::{Nic, host_name};

/// Each run has its own `/run`.
pub const TRACE_DIR: &str = "/run/traces";

/// One rank's part of `braid status --json`.
pub struct Seen {
    pub rank: Value,
    pub exit_status: i32,
}

impl Seen {
    /// Runs the command from outside the rank's network namespace.
    pub fn of(rank: &Rank, interval: &str) -> Self {
        let output = Command::new(paths::command())
            .args(["status", "--json", "--interval", interval, "--pid"])
            .arg(rank.pid().to_string())
            .output()
            .unwrap();
        let all: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(list(&all["ranks"]).len(), 1, "{all}");
        Self {
            rank: all["ranks"][0].clone(),
            exit_status: output.status.code().unwrap(),
        }
    }

    #[track_caller]
    pub fn when(rank: &Rank, what: &str, fits: impl Fn(&Self) -> bool) -> Self {
        let mut last = Value::Null;
        let look = || {
            let seen = Self::of(rank, "0");
            last.clone_from(&seen.rank);
            fits(&seen).then_some(seen)
        };
        match within(PATIENCE, look) {
            Some(seen) => seen,
            None => panic!("{} did not show {what}: {last}", rank.host),
        }
    }

    /// Waits until that is the rank's only stall.
    #[track_caller]
    pub fn stall(rank: &Rank, direction: &str, cause: &str) -> Value {
        let seen = Self::when(rank, cause, |seen| match list(&seen.peer()["stalls"]) {
            [stall] => stall["direction"] == direction && stall["cause"] == cause,
            _ => false,
        });
        assert_eq!(seen.exit_status, 1);
        seen.peer()["stalls"][0].clone()
    }

    pub fn peer(&self) -> &Value {
        &self.rank["peers"][0]
    }

    /// Returns the path from the address `local` that has carried data.
    pub fn path(&self, transport: &str, local: &str) -> &Value {
        let is_it =
            |path: &&Value| path["transport"] == transport && path["local"]["address"] == local;
        let mut paths = list(&self.peer()["paths"]).iter().filter(is_it);
        let path = paths.find(|path| path["counts"]["bytes"] != 0);
        path.unwrap_or(&Value::Null)
    }

    /// Sums a counter over all NICs, or over one.
    pub fn total(&self, count: &str, nic: Option<Nic>) -> u64 {
        let is_it = |name: &str| nic.is_none_or(|nic| name.contains(nic));
        let totals = list(&self.rank["totals"]).iter();
        let totals = totals.filter(|total| is_it(total["nic"].as_str().unwrap()));
        totals
            .map(|total| total["counts"][count].as_u64().unwrap())
            .sum()
    }
}

/// What a subcommand prints of these ranks.
pub fn output_of(arguments: &[&str], ranks: &[&Rank]) -> String {
    let pids = ranks.iter().map(|rank| format!("--pid={}", rank.pid()));
    let output = Command::new(paths::command())
        .args(arguments)
        .args(pids)
        .output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

/// The sum of the rank's samples of a metric whose labels include `label`.
#[track_caller]
pub fn metric(rank: &Rank, name: &str, label: &str) -> f64 {
    let page = output_of(&["metrics", "--once"], &[rank]);
    let is_it = |line: &&str| line.starts_with(&format!("braid_{name}{{")) && line.contains(label);
    let value = |line: &str| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap();
    let sum = page.lines().filter(is_it).map(value).reduce(|a, b| a + b);
    sum.unwrap_or_else(|| panic!("no {name} with {label} in {page}"))
}

/// The events of the rank's trace, and the size of its file.
pub fn trace_of(rank: &Rank) -> (Vec<Value>, usize) {
    let prefix = format!("braid-{}-{}-", host_name(rank.host), rank.pid());
    let mut files = fs::read_dir(TRACE_DIR).unwrap().map(Result::unwrap);
    let file = files.find(|it| it.file_name().to_string_lossy().starts_with(&prefix));
    let bytes = fs::read(file.unwrap().path()).unwrap();
    (serde_json::from_slice(&bytes).unwrap(), bytes.len())
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
