//! Decides which passes to run, and turns their times into figures.

use std::path::PathBuf;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::Options;
use super::options::format_size;
use super::pair::Pairs;
use super::protocol::{Pass, Pattern};
use super::report::{Figure, PluginReport, Report, Row};
use super::traffic::depth;

/// About how many bytes a thorough pass moves, within its limits on the message count.
const THOROUGH_BYTES: usize = 1 << 20;
const THOROUGH_COUNT_LIMIT: usize = 64;

struct Sampler<'a> {
    pairs: &'a Pairs,
    options: &'a Options,
    plugins: usize,
    progress: ProgressBar,
    passes: u64,
}

pub fn measure(libraries: &[PathBuf], options: &Options) -> Result<Report> {
    let pairs = Pairs::start(libraries, options)?;
    let plugins = libraries.len();
    let largest = options.sizes.iter().copied().max().context("no sizes")?;
    let identities = (0..plugins).map(|plugin| pairs.connect(plugin, largest, options.memory));
    let identities = identities
        .collect::<Result<Vec<_>>>()
        .context("set-up failed")?;

    let samples = options.sizes.len() as u64 * 2 * u64::from(options.rounds) * plugins as u64;
    let style = ProgressStyle::with_template("{msg:22} {wide_bar} {eta} left")?;
    // The bar draws on stderr, and only if that is a terminal.
    let progress = ProgressBar::new(samples)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let mut sampler = Sampler {
        pairs: &pairs,
        options,
        plugins,
        progress,
        passes: 0,
    };
    let mut rows = vec![Vec::new(); plugins];
    for &size in &options.sizes {
        let round_trips = sampler.sample(Pattern::PingPong, size)?;
        let messages = sampler.sample(Pattern::Stream, size)?;
        for (plugin, rows) in rows.iter_mut().enumerate() {
            let latencies = round_trips[plugin].iter().map(|time| time / 2.0 * 1e6);
            let bandwidths = messages[plugin].iter().map(|time| size as f64 / time / 1e9);
            rows.push(Row {
                size,
                latency_us: Figure::of(latencies),
                bandwidth_gb_s: Figure::of(bandwidths),
            });
        }
    }
    drop(sampler);

    let mut reports = Vec::new();
    for (plugin, ((identity, memory), results)) in identities.into_iter().zip(rows).enumerate() {
        let (transports, nics) = pairs.close(plugin).context("closing failed")?;
        // A plugin that names no transport is listed under its own name.
        let transport = match transports[..] {
            [] => identity.name.clone(),
            _ => transports.join("+"),
        };
        reports.push(PluginReport {
            library: libraries[plugin].display().to_string(),
            identity,
            transport,
            nics,
            memory,
            results,
        });
    }
    pairs.finish();
    Ok(Report::new(
        options.peer.as_ref().map(ToString::to_string),
        reports,
    ))
}

impl Sampler<'_> {
    /// For each plugin, the seconds per message or round trip in each round.
    fn sample(&mut self, pattern: Pattern, size: usize) -> Result<Vec<Vec<f64>>> {
        self.progress.set_message(describe(pattern, size));
        let passes = (0..self.plugins).map(|plugin| self.prepare(plugin, pattern, size));
        let passes = passes.collect::<Result<Vec<_>>>()?;
        let mut samples = vec![Vec::new(); self.plugins];
        // Taking turns spreads the machine's changing load over both plugins.
        for _ in 0..self.options.rounds {
            for (plugin, &pass) in passes.iter().enumerate() {
                samples[plugin].push(self.run(plugin, pass)? / pass.count as f64);
                self.progress.inc(1);
            }
        }
        Ok(samples)
    }

    /// Checks every byte once, warms up, and finds the pass that takes one sample's time.
    fn prepare(&mut self, plugin: usize, pattern: Pattern, size: usize) -> Result<Pass> {
        let fewest = depth(pattern, size);
        let count = (THOROUGH_BYTES / size).clamp(2 * fewest, THOROUGH_COUNT_LIMIT);
        let thorough = Pass {
            pattern,
            size,
            count,
            seed: 0,
            thorough: true,
        };
        self.run(plugin, thorough)?;

        let target = self.options.sample_time().as_secs_f64();
        let mut pass = Pass {
            count: fewest,
            thorough: false,
            ..thorough
        };
        loop {
            let seconds = self.run(plugin, pass)?;
            if seconds >= target / 4.0 {
                pass.count = fewest.max((pass.count as f64 * target / seconds) as usize);
                return Ok(pass);
            }
            pass.count *= 4;
        }
    }

    fn run(&mut self, plugin: usize, mut pass: Pass) -> Result<f64> {
        self.passes += 1;
        pass.seed = self.passes;
        let seconds = self.pairs.run(plugin, pass);
        seconds.with_context(|| format!("{} failed", describe(pass.pattern, pass.size)))
    }
}

fn describe(pattern: Pattern, size: usize) -> String {
    match pattern {
        Pattern::PingPong => format!("latency at {}", format_size(size)),
        Pattern::Stream => format!("bandwidth at {}", format_size(size)),
    }
}
