//! A check's result for a terminal: the rails' figures, a heat map, and last the culprits.

use std::collections::BTreeMap;

use anstyle::Style;

use super::report::{Pair, Report};
use super::survey::{SLOW_SHARE, Verdict};
use crate::figures::{bit_rate, delay, duration};
use crate::line::{Line, pad, wrap};
use crate::style::{BAD, FAINT, GOOD, HEADING, PLAIN, WARNING, counted};

const LABEL_WIDTH: usize = 12;
const SHOWN_CULPRITS: usize = 10;
/// The widest cell of a host: one mark for sending, one for receiving, and a gap.
const HOST_WIDTH: usize = 3;

/// From best to worst. The marks differ without colour too.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Heat {
    Full,
    Lower,
    Low,
    Distant,
    Slow,
    Lossy,
    Dead,
}

const LEGEND: [(Heat, &str); 7] = [
    (Heat::Full, "90%"),
    (Heat::Lower, "75%"),
    (Heat::Low, "60% of usual"),
    (Heat::Slow, "slow"),
    (Heat::Distant, "delay"),
    (Heat::Lossy, "lossy"),
    (Heat::Dead, "dead"),
];

pub fn render(report: &Report, width: usize) -> String {
    let title = format!(
        "{}, {}, {} in {}",
        counted(report.hosts.len(), "host"),
        counted(report.rails.len(), "rail"),
        counted(report.rounds, "round"),
        duration(report.seconds)
    );
    let mut blocks = vec![vec![Line::of(HEADING, "braid check: ").and(PLAIN, &title)]];
    if !report.pairs.is_empty() {
        blocks[0].extend(rail_table(report));
        blocks.extend(report.all_pairs.then(|| pair_map(report, width)));
        blocks.push(nic_map(report, width));
    }
    blocks.push(verdict(report, width));
    let text = |block: &Vec<Line>| block.iter().map(|it| it.render(width) + "\n").collect();
    blocks.iter().map(text).collect::<Vec<String>>().join("\n")
}

fn rail_table(report: &Report) -> Vec<Line> {
    let row = |style, name: &str, [transport, nics, usual, lowest, time, loss]: [&str; 6]| {
        let figures = format!("{transport:>5}{nics:>6}{usual:>13}{lowest:>13}{time:>12}{loss:>13}");
        Line::of(style, &pad(name, LABEL_WIDTH)).and(style, &figures)
    };
    let titles = ["OVER", "NICS", "USUAL", "LOWEST", "ROUND TRIP", "MOST LOSS"];
    let mut lines = vec![row(Style::new().invert(), "RAIL", titles)];
    for (at, rail) in report.rails.iter().enumerate() {
        let own = report.pairs.iter().filter(|pair| pair.rail == at);
        let rates = own
            .clone()
            .map(|it| it.figures.map_or(0.0, |it| it.bytes_per_second));
        let loss = own.filter_map(|pair| pair.figures?.loss).reduce(f64::max);
        let figures = [
            Some(rail.transport.name().into()),
            Some(rail.nics.to_string()),
            rail.usual.map(|it| bit_rate(it.bytes_per_second)),
            rates.reduce(f64::min).map(bit_rate),
            rail.usual.map(|it| delay(it.round_trip_seconds)),
            loss.map(|it| format!("{:.2}%", 100.0 * it)),
        ];
        lines.push(row(
            PLAIN,
            &rail.name,
            figures.each_ref().map(|it| it.as_deref().unwrap_or("-")),
        ));
    }
    lines
}

/// A NIC shows its best pair, so that the partners of a bad NIC do not look bad themselves.
fn nic_map(report: &Report, width: usize) -> Vec<Line> {
    let mut best = BTreeMap::new();
    for pair in &report.pairs {
        for (side, end) in [&pair.from, &pair.to].into_iter().enumerate() {
            let heat = heat_of(report, pair);
            let known = best.entry((pair.rail, end.position, side)).or_insert(heat);
            *known = heat.min(*known);
        }
    }
    let (hosts, room) = (report.hosts.len(), width.saturating_sub(LABEL_WIDTH).max(1));
    let (group, has_sides) = (hosts.div_ceil(room), hosts * HOST_WIDTH <= room);
    let title = match (has_sides, group) {
        (true, _) => "Each NIC as it sends and as it receives, by rank".into(),
        (_, 1) => "Each NIC in its worse direction, by rank".into(),
        _ => format!("The worst NIC of every {group} hosts, by rank"),
    };
    let cell_width = if has_sides { HOST_WIDTH } else { 1 };
    let mut lines = vec![Line::of(HEADING, &title), ruler(report, group, cell_width)];
    for (at, rail) in report.rails.iter().enumerate() {
        let mut line = Line::of(PLAIN, &pad(&rail.name, LABEL_WIDTH));
        for first in (0..hosts).step_by(group) {
            let side = |side| {
                (first..first + group)
                    .filter_map(|it| best.get(&(at, it, side)))
                    .max()
                    .copied()
            };
            line = match has_sides {
                true => mark(mark(line, side(0)), side(1)).and(PLAIN, " "),
                false => mark(line, side(0).max(side(1))),
            };
        }
        lines.push(line);
    }
    let entry = |line, (heat, text)| mark(line, Some(heat)).and(FAINT, &format!(" {text}  "));
    lines.push(LEGEND.into_iter().fold(Line::default(), entry));
    lines
}

/// Senders are rows, and receivers are columns. A cell shows the worst of its rails and hosts.
fn pair_map(report: &Report, width: usize) -> Vec<Line> {
    let (hosts, room) = (report.hosts.len(), width.saturating_sub(LABEL_WIDTH).max(1));
    let (group, cell_width) = (hosts.div_ceil(room), if 2 * hosts <= room { 2 } else { 1 });
    let mut worst = BTreeMap::new();
    for pair in &report.pairs {
        let known = worst.entry((pair.from.position / group, pair.to.position / group));
        let known = known.or_insert(Heat::Full);
        *known = heat_of(report, pair).max(*known);
    }
    let title = "From each host (rows) to each rank (columns), on the worst rail";
    let mut lines = vec![Line::of(HEADING, title), ruler(report, group, cell_width)];
    for (row, host) in report.hosts.iter().step_by(group).enumerate() {
        let name = format!("{} {}", host.rank, host.host.as_deref().unwrap_or_default());
        let cells = (0..hosts.div_ceil(group)).map(|column| worst.get(&(row, column)).copied());
        let cells = cells.flat_map(|heat| vec![heat; cell_width]);
        lines.push(cells.fold(Line::of(PLAIN, &(pad(&name, LABEL_WIDTH - 1) + " ")), mark));
    }
    lines
}

/// The rank of each column's first host, for as many columns as have room.
fn ruler(report: &Report, group: usize, cell_width: usize) -> Line {
    let digits = report
        .hosts
        .last()
        .map_or(1, |host| host.rank.to_string().len());
    let step = (digits + 1).div_ceil(cell_width).next_power_of_two();
    let labels = report.hosts.iter().step_by(group * step);
    let labels: String = labels
        .map(|it| pad(&it.rank.to_string(), step * cell_width))
        .collect();
    Line::of(FAINT, &format!("{:LABEL_WIDTH$}{}", "", labels.trim_end()))
}

fn heat_of(report: &Report, pair: &Pair) -> Heat {
    let usual = report.rails[pair.rail].usual.zip(pair.figures);
    let share = usual.map_or(1.0, |(usual, own)| {
        own.bytes_per_second / usual.bytes_per_second
    });
    match pair.verdict {
        Verdict::Dead => Heat::Dead,
        Verdict::Lossy => Heat::Lossy,
        Verdict::Slow => Heat::Slow,
        Verdict::Distant => Heat::Distant,
        Verdict::Sound if share >= 0.9 => Heat::Full,
        Verdict::Sound if share >= SLOW_SHARE.midpoint(0.9) => Heat::Lower,
        Verdict::Sound => Heat::Low,
    }
}

fn mark(line: Line, heat: Option<Heat>) -> Line {
    let (style, mark) = match heat {
        None => (FAINT, "."),
        Some(Heat::Full) => (GOOD, "\u{2588}"),
        Some(Heat::Lower) => (GOOD, "\u{2593}"),
        Some(Heat::Low) => (WARNING, "\u{2592}"),
        Some(Heat::Slow) => (BAD, "S"),
        Some(Heat::Distant) => (BAD, "D"),
        Some(Heat::Lossy) => (BAD, "L"),
        Some(Heat::Dead) => (BAD, "X"),
    };
    line.and(style, mark)
}

fn verdict(report: &Report, width: usize) -> Vec<Line> {
    const INDENT: usize = 9;
    let mut lines = Vec::new();
    let mut add = |style, label: &str, text: &str| {
        for (at, text) in wrap(text, width.saturating_sub(INDENT)).iter().enumerate() {
            lines.push(
                Line::of(style, &pad(if at == 0 { label } else { "" }, INDENT)).and(PLAIN, text),
            );
        }
    };
    // The hosts of a cluster have much the same warnings, which must not push the map off the screen.
    let shown = if report.healthy { 2 } else { 1 };
    for warning in report.warnings.iter().take(shown) {
        add(WARNING, "warning", warning);
    }
    if let more @ 1.. = report.warnings.len().saturating_sub(shown) {
        add(WARNING, "", &format!("--json has {more} more."));
    }
    for culprit in report.culprits.iter().take(SHOWN_CULPRITS) {
        add(BAD, "CULPRIT", &format!("{}.", culprit.message));
    }
    if let more @ 1.. = report.culprits.len().saturating_sub(SHOWN_CULPRITS) {
        add(BAD, "", &format!("--json has {more} more."));
    }
    let style = if report.healthy { GOOD } else { BAD };
    lines.extend(
        wrap(&report.headline(), width)
            .iter()
            .map(|it| Line::of(style, it)),
    );
    lines
}
