//! The table, in Markdown.

use std::time::Duration;

use crate::Shape;
use crate::target::Target;
use crate::trial::{Figures, Idle};

const COLUMNS: [&str; 19] = [
    "Transport  ",
    "Each way",
    "Peers",
    "Set-up, s",
    "CPU, s",
    "Background, s",
    "Most threads",
    "Idle, % core",
    "KiB unused",
    "KiB used",
    "Mock's KiB",
    "Files unused",
    "Files used",
    "Mappings",
    "Queue pairs",
    "Probes",
    "Status, ms",
    "Failover, s",
    "Its CPU, s",
];

pub fn print_head() {
    println!("Memory, files, mappings and queue pairs are for each connection.\n");
    print(COLUMNS.map(String::from));
    print(COLUMNS.map(|column| "-".repeat(column.len())));
}

pub fn print_row(target: Target, shape: Shape, figures: &Figures) {
    let each = |total: f64| format!("{:.1}", total / (2 * shape.connections) as f64);
    let memory = |bytes: u64| each(bytes as f64 / 1024.0);
    let idle = |cell: &dyn Fn(&Idle, &Idle) -> String| {
        (figures.idle.as_ref()).map_or(String::new(), |[unused, used]| cell(unused, used))
    };
    print([
        format!("{target:11}"),
        shape.connections.to_string(),
        shape.peers.to_string(),
        seconds(figures.set_up),
        seconds(figures.set_up_cpu),
        seconds(figures.background_cpu),
        figures.most_threads.to_string(),
        idle(&|unused, used| format!("{:.2}", 100.0 * unused.cores.max(used.cores))),
        idle(&|unused, _| memory(unused.bytes)),
        idle(&|_, used| memory(used.bytes)),
        idle(&|_, used| memory(used.mock_bytes)),
        idle(&|unused, _| each(unused.descriptors as f64)),
        idle(&|_, used| each(used.descriptors as f64)),
        each(figures.mappings as f64),
        each(figures.queue_pairs as f64),
        figures.probes.to_string(),
        (figures.status).map_or(String::new(), |time| time.as_millis().to_string()),
        (figures.failover).map_or(String::new(), |(time, _)| seconds(time)),
        (figures.failover).map_or(String::new(), |(_, cpu)| seconds(cpu)),
    ]);
}

fn seconds(time: Duration) -> String {
    format!("{:.2}", time.as_secs_f64())
}

fn print(cells: [String; COLUMNS.len()]) {
    let padded = cells.iter().zip(COLUMNS);
    let padded = padded.map(|(cell, column)| format!("{cell:>0$}", column.len()));
    println!("| {} |", padded.collect::<Vec<_>>().join(" | "));
}
