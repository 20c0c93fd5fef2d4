//! The view of a whole job: what is at fault, in a sentence, and the rest in a few lines.

mod paths;
mod text;
mod waits;

use std::collections::BTreeMap;

use braid::tools::report::{EventKind, Process};
use serde::Serialize;
pub use text::blocks;

use super::view::View;
use crate::ranks::Rank;
use crate::style::counted;

/// `--json` prints these fields under these names, so none may be renamed or removed.
#[derive(Serialize)]
pub struct Culprit {
    kind: Kind,
    /// The ranks that are at fault, if it is ranks.
    processes: Vec<Process>,
    /// The host or NIC that is at fault, or both ends of a path. A host has an empty `nic`.
    ends: Vec<End>,
    /// One sentence.
    pub text: String,
    advice: &'static str,
    /// The positions of the ranks whose rows show the fault.
    #[serde(skip)]
    witnesses: Vec<usize>,
}

/// What holds up a job comes first, and each cause comes before its effects.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Stopped,
    Outage,
    Exited,
    Failed,
    Connecting,
    Late,
    Unknown,
    Deadlock,
    Dead,
    Lossy,
    Slow,
    Fallback,
}

#[derive(Clone, PartialEq, Eq, Serialize)]
struct End {
    host: String,
    nic: String,
}

pub fn culprits(view: &View) -> Vec<Culprit> {
    let mut culprits = paths::culprits(view);
    let is_cut = culprits.iter().any(|it| it.kind == Kind::Outage);
    let is_slow = culprits
        .iter()
        .any(|it| matches!(it.kind, Kind::Slow | Kind::Lossy));
    culprits.extend(waits::culprits(view, is_cut, is_slow));
    culprits.sort_by_key(|culprit| culprit.kind);
    culprits
}

/// The sentence with which the view opens.
pub fn headline(view: &View, culprits: &[Culprit]) -> String {
    let has_met_faults = |rank: &&Rank| rank.report.event_counts.keys().any(|it| it.is_fault());
    let ranks = counted(view.ranks.len(), "rank");
    match (
        culprits.first(),
        view.ranks.iter().filter(has_met_faults).count(),
    ) {
        (Some(first), _) => first.text.clone(),
        (None, 0) if view.is_past() => format!("No fault is on record for {ranks}."),
        (None, 0) => format!("Nothing is wrong in {ranks}."),
        (None, count) => format!(
            "No fault has lasted, though {count} of {ranks} met {}.",
            fault_counts(view)
        ),
    }
}

/// Both ends record a link's event, so these are the ranks' own counts and not the links'.
fn fault_counts(view: &View) -> String {
    let mut counts = BTreeMap::new();
    for (kind, count) in view.ranks.iter().flat_map(|rank| &rank.report.event_counts) {
        if kind.is_fault() {
            let sum: &mut u64 = counts.entry(*kind).or_default();
            *sum = sum.saturating_add(*count);
        }
    }
    EventKind::list(&counts)
}

impl Culprit {
    pub fn holds_up_the_job(&self) -> bool {
        self.kind < Kind::Dead
    }

    fn new(kind: Kind, text: String, advice: &'static str) -> Self {
        Self {
            kind,
            processes: Vec::new(),
            ends: Vec::new(),
            text,
            advice,
            witnesses: Vec::new(),
        }
    }
}

impl View {
    /// Chooses a verb's form: a stored report tells of the past.
    fn tense(&self, present: &'static str, past: &'static str) -> &'static str {
        if self.is_past() { past } else { present }
    }
}
