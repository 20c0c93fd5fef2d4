//! A job of any size on one screen: the culprits, the rows that show them, and a count of the rest.

use std::collections::{BTreeMap, BTreeSet};

use braid::tools::report::{Direction, Peer, PeerState};

use super::{Culprit, headline};
use crate::figures;
use crate::line::{Line, wrap};
use crate::status::view::View;
use crate::status::{findings, table};
use crate::style::{BAD, FAINT, GOOD, PLAIN, WARNING, counted, listed};

const SHOWN_CULPRITS: usize = 4;
const SHOWN_RANKS: usize = 3;
const SHOWN_ROWS: usize = 10;
const SHOWN_EVENTS: usize = 3;

/// With `shows_all`, the table has every rank.
pub fn blocks(view: &View, culprits: &[Culprit], width: usize, shows_all: bool) -> Vec<Vec<Line>> {
    let paragraph = |style, indent: &str, text: &str| {
        let lines = wrap(text, width.saturating_sub(indent.len()));
        Vec::from_iter(
            lines
                .iter()
                .map(|it| Line::of(style, indent).and(style, it)),
        )
    };
    let mut top = Vec::new();
    if culprits.is_empty() {
        top = paragraph(GOOD, "", &headline(view, culprits));
    }
    let shown = if shows_all {
        culprits.len()
    } else {
        SHOWN_CULPRITS
    };
    for (at, culprit) in culprits.iter().enumerate().take(shown) {
        top.extend(paragraph(
            if culprit.holds_up_the_job() {
                BAD
            } else {
                WARNING
            },
            "",
            &culprit.text,
        ));
        if at == 0 || shows_all {
            top.extend(paragraph(FAINT, "  ", culprit.advice));
        }
    }
    if let more @ 1.. = culprits.len().saturating_sub(shown) {
        top.push(Line::of(FAINT, &format!("{more} more; --all shows them")));
    }
    let rows = match shows_all {
        true => table::of(view, width, true).into_lines(),
        false => evidence(view, culprits, width),
    };
    let events =
        findings::events(view)
            .into_iter()
            .take(if shows_all { usize::MAX } else { SHOWN_EVENTS });
    let events = events
        .flat_map(|it| it.lines(width, shows_all || rows.is_empty()))
        .collect();
    vec![top, paragraph(PLAIN, "", &summary(view)), rows, events]
}

fn summary(view: &View) -> String {
    let hosts = BTreeSet::from_iter(view.ranks.iter().map(|it| &it.report.process.host));
    let jobs = Vec::from_iter(BTreeSet::from_iter(
        view.ranks.iter().filter_map(|it| it.report.job.as_ref()),
    ));
    let mut text = match jobs.len() {
        0 => String::new(),
        1 => format!("Job {}, ", jobs[0]),
        _ => format!("Jobs {}, ", listed(&jobs)),
    };
    let (mut states, mut sending) = (BTreeMap::new(), None);
    for rank in &view.ranks {
        *states.entry(table::rank_state(rank).1).or_insert(0) += 1;
        for peer in rank.peers() {
            let paths = peer
                .paths
                .iter()
                .filter(|path| path.direction == Direction::Send);
            for rate in paths.filter_map(|path| view.rate(rank, peer, path)) {
                *sending.get_or_insert(0.0) += rate;
            }
        }
    }
    let states = Vec::from_iter(
        states
            .iter()
            .map(|(state, count)| format!("{count} {state}")),
    );
    text += &format!(
        "{} on {}, at {}: {}",
        counted(view.ranks.len(), "rank"),
        counted(hosts.len(), "host"),
        humantime::format_rfc3339_seconds(view.time),
        states.join(", ")
    );
    text.extend(sending.map(|rate| format!("; sending {}", figures::rate(Some(rate)))));
    let drained = view.ranks.iter().flat_map(|rank| {
        let nics = rank.report.nics.iter().filter(|nic| nic.is_drained);
        nics.map(|nic| format!("{} on {}", nic.name, rank.report.process.host))
    });
    let drained = Vec::from_iter(BTreeSet::from_iter(drained));
    text.extend((!drained.is_empty()).then(|| format!("; drained: {}", listed(&drained))));
    text + "."
}

/// The rows of the first few witnesses, with only their peers that are not well.
fn evidence(view: &View, culprits: &[Culprit], width: usize) -> Vec<Line> {
    let mut seen = BTreeSet::new();
    let witnesses = culprits
        .iter()
        .flat_map(|it| &it.witnesses)
        .filter(|&&at| seen.insert(at));
    let mut ranks: Vec<_> = witnesses
        .take(SHOWN_RANKS)
        .map(|&at| view.ranks[at].clone())
        .collect();
    for peers in ranks.iter_mut().map(|rank| &mut rank.report.peers) {
        let is_unwell = |peer: &Peer| peer.state != PeerState::Ok;
        match peers.iter().any(is_unwell) {
            true => peers.retain(is_unwell),
            // A path that is slow only beside the job's others leaves its peer well.
            false => peers.retain(|peer| peer.paths.iter().any(|path| path.reading.is_some())),
        }
    }
    let tables = (1..=ranks.len()).map(|count| table::of_ranks(view, &ranks[..count], width, true));
    let fitting = tables.reduce(|fewer, more| {
        if more.rows.len() <= SHOWN_ROWS {
            more
        } else {
            fewer
        }
    });
    let Some(mut lines) = fitting.map(table::Table::into_lines) else {
        return Vec::new();
    };
    lines.truncate(1 + SHOWN_ROWS);
    lines.push(Line::of(FAINT, "--all shows every rank and path"));
    lines
}
