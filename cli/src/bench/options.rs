//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::value_parser;

use super::protocol::{LARGEST_MESSAGE, Memory};
use crate::launch::library::Library;
use crate::meeting::Address;

const UNITS: [(&str, usize); 4] = [
    ("GiB", 1 << 30),
    ("MiB", 1 << 20),
    ("KiB", 1 << 10),
    ("B", 1),
];

#[derive(clap::Args)]
pub struct Options {
    /// The plugin to measure [default: Braid, from beside this program or from ../lib]
    #[arg(long, value_name = "LIB")]
    plugin: Option<PathBuf>,

    /// Also measure this plugin, in alternating rounds, and print the ratios
    #[arg(long, value_name = "LIB")]
    against: Option<PathBuf>,

    /// Message sizes in bytes, with K, M or G for powers of 1024
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "8,256,4K,32K,128K,512K,4M,16M")]
    pub sizes: Vec<usize>,

    /// Where the buffers lie, on both hosts
    #[arg(long, value_name = "KIND", value_enum, default_value_t = Memory::Host)]
    pub memory: Memory,

    /// How many samples each figure is the median of
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    pub rounds: u32,

    /// About how long one sample takes
    #[arg(long, value_name = "MS", default_value_t = 50, value_parser = value_parser!(u32).range(1..))]
    sample_ms: u32,

    /// The plugin's device on this host, by number or name; the run fails if Braid's traffic takes
    /// another NIC [default: the first]
    #[arg(long, value_name = "NIC")]
    pub device: Option<String>,

    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,

    /// Be the server: wait for one run with --peer, at ADDRESS, ADDRESS:PORT or :PORT [default: every
    /// address, port 18620]
    #[arg(long, value_name = "ADDRESS", value_parser = Address::parse)]
    #[arg(num_args = 0..=1, default_missing_value = "")]
    #[arg(conflicts_with_all = ["peer", "sizes", "memory", "rounds", "sample_ms", "json"])]
    pub listen: Option<Address>,

    /// Measure between this host and the server at HOST or HOST:PORT
    #[arg(long, value_name = "HOST", value_parser = Address::parse_peer)]
    pub peer: Option<Address>,

    /// Give up on a step that is overdue by this long
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
}

impl Options {
    /// The plugin to measure, then the one to compare it with.
    pub fn libraries(&self) -> Result<Vec<PathBuf>> {
        let plugin = match &self.plugin {
            Some(plugin) => plugin.clone(),
            None => Library::find()
                .context("name a plugin with --plugin")?
                .path(),
        };
        // dlopen would not look for a bare name in the working directory.
        let anchor = |path: PathBuf| {
            if path.exists() {
                Ok(std::path::absolute(path)?)
            } else {
                Ok(path)
            }
        };
        let libraries = [plugin].into_iter().chain(self.against.clone());
        libraries.map(anchor).collect()
    }

    pub fn sample_time(&self) -> Duration {
        Duration::from_millis(self.sample_ms.into())
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    let suffix = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let number = text[..text.len() - suffix.len()].parse::<usize>().ok();
    let suffix = if suffix.is_empty() { "B" } else { suffix };
    let is_suffix = |name: &str| name.eq_ignore_ascii_case(suffix);
    let is_named = |(name, _): &(&str, usize)| is_suffix(name) || is_suffix(&name[..1]);
    number
        .zip(UNITS.into_iter().find(is_named))
        .and_then(|(number, (_, scale))| number.checked_mul(scale))
        .filter(|size| (1..=LARGEST_MESSAGE).contains(size))
        .ok_or("expected a size from 1 to 1G, such as 8, 64K or 4MiB")
}

/// Formats a size in the largest unit that divides it.
pub fn format_size(size: usize) -> String {
    let unit = UNITS.into_iter().find(|unit| size.is_multiple_of(unit.1));
    let (name, scale) = unit.unwrap_or(("B", 1));
    format!("{} {name}", size / scale)
}
