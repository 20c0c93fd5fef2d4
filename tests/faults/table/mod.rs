//! Measures what the cases only assert, on Braid and on NCCL's own transports, and prints medians.

mod rows;
mod speeds;

use std::time::Duration;
use std::{fmt, thread};

use serde::{Deserialize, Serialize};

use crate::case::{Case, Run};
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    rows::cases().into_iter().chain(speeds::cases()).collect()
}

/// Prints a table of the targets that can run. `filter` is part of the names of the runs.
pub fn print(rounds: &str, filter: &str) {
    let rounds = rounds.parse().expect("ROUNDS is a number");
    let mut runs: Vec<_> = Run::all(cases())
        .filter(|run| run.name().contains(filter))
        .collect();
    // Each machine has a table of its own.
    let in_guest = Target::Verbs.missing().is_none();
    runs.retain(|run| run.target.in_guest() == in_guest);
    if let Some(reason) = runs.iter().find_map(Run::obstacle) {
        eprintln!("{reason}");
        std::process::exit(1);
    }
    let has_runs = |target: &Target| runs.iter().any(|run| run.target == *target);
    let columns: Vec<_> = Target::ALL.into_iter().filter(has_runs).collect();
    let names: Vec<_> = columns.iter().map(|target| target.name()).collect();
    println!("| | {} |", names.join(" | "));
    println!("|{}", "---|".repeat(names.len() + 1));
    for row in runs.chunk_by(|a, b| std::ptr::eq::<Case>(a.case, b.case)) {
        let cell = |target: &Target| {
            let run = row.iter().find(|run| run.target == *target);
            run.map_or_else(String::new, |&run| median(run, rounds))
        };
        let cells: Vec<_> = columns.iter().map(cell).collect();
        println!("| {} | {} |", row[0].case.name, cells.join(" | "));
    }
}

fn median(run: Run, rounds: usize) -> String {
    let first = measure(run);
    let mut figures = vec![first];
    if first.took_long() {
        // Rounds that wait for a long timer hardly disturb each other.
        let threads: Vec<_> = (1..rounds)
            .map(|_| thread::spawn(move || measure(run)))
            .collect();
        figures.extend(threads.into_iter().map(|thread| thread.join().unwrap()));
    } else {
        figures.extend((1..rounds).map(|_| measure(run)));
    }
    figures.sort_by(|a, b| a.partial_cmp(b).unwrap());
    let failures = figures.iter().filter(|figure| figure.is_failure()).count();
    let middle = figures[figures.len() / 2];
    match (1..rounds).contains(&failures) {
        true => format!("{middle} ({failures} of {rounds} failed)"),
        false => middle.to_string(),
    }
}

fn measure(run: Run) -> Figure {
    let outcome = run.launch();
    let figure = outcome.as_deref().map_or(Figure::BrokeOff, Figure::find);
    if figure.is_failure() || std::env::var_os("FAULTS_LOG").is_some() {
        eprintln!("{}", outcome.unwrap_or_else(|report| report));
    }
    eprintln!("{}: {figure}", run.name());
    figure
}

/// How long a transport gets to recover. NCCL's own takes 30 s to notice a loss.
pub const WATCH: Duration = Duration::from_secs(45);

const MARK: &str = "figure: ";

/// The outcome of one measurement.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Figure {
    Time(Duration),
    Share(f64),
    /// The plugin returned an error after so long.
    Error(Duration),
    /// There was neither an error nor the awaited traffic.
    Nothing,
    /// A check failed, or a process died.
    BrokeOff,
}

impl Figure {
    /// Hands it from the director to the launcher.
    pub fn report(self) {
        println!("{MARK}{}", serde_json::to_string(&self).unwrap());
    }

    pub fn find(output: &str) -> Self {
        let text = output.lines().find_map(|line| line.strip_prefix(MARK));
        serde_json::from_str(text.expect("a row reports a figure")).unwrap()
    }

    pub fn is_failure(&self) -> bool {
        !matches!(self, Self::Time(_) | Self::Share(_))
    }

    pub fn took_long(&self) -> bool {
        match *self {
            Self::Time(time) | Self::Error(time) => time > WATCH / 4,
            Self::Share(_) | Self::BrokeOff => false,
            Self::Nothing => true,
        }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rounded = |time: Duration| match time.as_millis() {
            0..10 => format!("{:.1} ms", time.as_secs_f64() * 1e3),
            millis @ 10..1000 => format!("{millis} ms"),
            _ => format!("{:.1} s", time.as_secs_f64()),
        };
        match *self {
            Self::Time(time) => f.write_str(&rounded(time)),
            Self::Share(share) => write!(f, "{:.0}%", 100.0 * share),
            Self::Error(time) if time.as_secs() == 0 => f.write_str("error at once"),
            Self::Error(time) => write!(f, "error after {}", rounded(time)),
            Self::BrokeOff => f.write_str("broke off"),
            Self::Nothing => write!(f, "not in {} s", WATCH.as_secs()),
        }
    }
}
