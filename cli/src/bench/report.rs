//! The results, as a table or as JSON.

use std::fmt;
use std::iter::zip;

use serde::Serialize;

use super::options::format_size;
use super::protocol::{Identity, Memory};
use crate::style::listed;

#[derive(Serialize)]
pub struct Report {
    peer: Option<String>,
    plugins: Vec<PluginReport>,
    /// The first plugin's medians over the second's; empty without a second.
    ratios: Vec<Ratios>,
}

#[derive(Serialize)]
pub struct PluginReport {
    pub library: String,
    #[serde(flatten)]
    pub identity: Identity,
    pub transport: String,
    /// This host's NICs that carried the data, if the plugin tells.
    pub nics: Vec<String>,
    pub memory: Memory,
    pub results: Vec<Row>,
}

#[derive(Clone, Serialize)]
pub struct Row {
    pub size: usize,
    pub latency_us: Figure,
    pub bandwidth_gb_s: Figure,
}

#[derive(Clone, Serialize)]
pub struct Figure {
    median: f64,
    samples: Vec<f64>,
}

#[derive(Serialize)]
struct Ratios {
    size: usize,
    latency: f64,
    bandwidth: f64,
}

impl Report {
    pub fn new(peer: Option<String>, plugins: Vec<PluginReport>) -> Self {
        let divide = |(ours, theirs): (&Row, &Row)| Ratios {
            size: ours.size,
            latency: ours.latency_us.median / theirs.latency_us.median,
            bandwidth: ours.bandwidth_gb_s.median / theirs.bandwidth_gb_s.median,
        };
        let ratios = match &plugins[..] {
            [ours, theirs] => zip(&ours.results, &theirs.results).map(divide).collect(),
            _ => Vec::new(),
        };
        Self {
            peer,
            plugins,
            ratios,
        }
    }

    /// One cell for each plugin, then the ratio's if there are two.
    fn cells(&self, each: impl Fn(&PluginReport) -> String, ratio: Option<String>) -> String {
        let plugins = || self.plugins.iter();
        let widths = plugins().map(|plugin| plugin.identity.name.len() + 2);
        let width = widths.fold(12, usize::max);
        let cells = plugins().map(|plugin| format!("{:>width$}", each(plugin)));
        let ratio = ratio.map(|ratio| format!("{ratio:>8}"));
        cells.chain(ratio).collect()
    }
}

impl Figure {
    /// Needs at least one sample.
    pub fn of(samples: impl Iterator<Item = f64>) -> Self {
        let samples: Vec<f64> = samples.collect();
        let mut sorted = samples.clone();
        sorted.sort_by(f64::total_cmp);
        let median = sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2]);
        Self { median, samples }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for plugin in &self.plugins {
            let Identity { name, abi, device } = &plugin.identity;
            let (library, transport) = (&plugin.library, &plugin.transport);
            write!(f, "{name}")?;
            if transport != name {
                write!(f, " over {transport}")?;
            }
            let buffers = match plugin.memory {
                Memory::Gpu => ", GPU buffers",
                Memory::GpuLegacy => ", GPU buffers from cuMemAlloc",
                Memory::Host if self.plugins[0].memory == Memory::Host => "",
                Memory::Host => ", host buffers: it takes no GPU pointers",
            };
            writeln!(f, ", device {device} ({library}, v{abi}){buffers}")?;
            if plugin.nics.iter().any(|nic| !plugin.identity.has_nic(nic)) {
                let nics = listed(&plugin.nics);
                writeln!(
                    f,
                    "The data went over {nics}, so these are not {device}'s figures."
                )?;
            }
        }
        let ends = match &self.peer {
            Some(peer) => &format!("this host and {peer}"),
            None => "two processes on this host",
        };
        writeln!(f, "Between {ends}; the data was correct.\n")?;
        let ratio_heading = self.ratios.first().map(|_| "ratio".into());
        let names = self.cells(|plugin| plugin.identity.name.clone(), ratio_heading);
        let width = names.len();
        let (latency, bandwidth) = ("latency, us", "GB/s");
        writeln!(f, "{:12}{latency:>width$}    {bandwidth:>width$}", "")?;
        writeln!(f, "{:>12}{names}    {names}", "size")?;
        for (index, row) in self.plugins[0].results.iter().enumerate() {
            let ratios = self.ratios.get(index);
            let latency = self.cells(
                |plugin| three_digits(plugin.results[index].latency_us.median),
                ratios.map(|ratios| format!("{:.2}x", ratios.latency)),
            );
            let bandwidth = self.cells(
                |plugin| three_digits(plugin.results[index].bandwidth_gb_s.median),
                ratios.map(|ratios| format!("{:.2}x", ratios.bandwidth)),
            );
            writeln!(f, "{:>12}{latency}    {bandwidth}", format_size(row.size))?;
        }
        Ok(())
    }
}

/// Formats three significant digits, or all the digits before the point.
fn three_digits(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 9.0) as usize;
    format!("{value:.decimals$}")
}
