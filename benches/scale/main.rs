//! What thousands of connections cost one process: time to set up, threads, memory, descriptors,
//! and CPU time while they are idle.
//!
//!     NCCL_BUILTIN_DIR=DIR cargo bench --bench scale -- [--target NAME]... [SHAPE]...

mod connections;
mod rank;
mod table;
mod target;
mod trial;
mod usage;

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use testkit::process::raise_descriptor_limit;

use crate::target::Target;

#[derive(Parser)]
struct Options {
    /// CONNECTIONS each way to the process itself, or CONNECTIONS/PEERS to PEERS other processes.
    #[arg(default_values = ["1000", "10000", "200/200"])]
    shapes: Vec<Shape>,
    /// All, unless any is given.
    #[arg(long)]
    target: Vec<Target>,
    /// On verbs, also take the links' port down.
    #[arg(long)]
    failover: bool,
    /// The peers connect to each other too.
    #[arg(long)]
    all_to_all: bool,
    /// Only set up: no traffic, and no rests in which to measure idle connections.
    #[arg(long)]
    brief: bool,
    /// Another build of Braid.
    #[arg(long)]
    plugin: Option<PathBuf>,
    #[arg(long, hide = true)]
    serve: Option<PathBuf>,
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy)]
struct Shape {
    /// Each way.
    connections: usize,
    peers: usize,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(plugin) = options.serve {
        return rank::serve(&plugin);
    }
    let descriptors = raise_descriptor_limit();
    let is_chosen = |target: &&Target| options.target.is_empty() || options.target.contains(target);
    table::print_head();
    for &target in Target::value_variants().iter().filter(is_chosen) {
        let Some(plugin) = target.plugin(options.plugin.as_deref()) else {
            eprintln!("{target} needs NCCL_BUILTIN_DIR, the output of scripts/nccl-builtin");
            continue;
        };
        for &shape in &options.shapes {
            let shape = shape.at_most(target.connections_within(descriptors));
            let shape = shape.within_peers(target.most_peers());
            match trial::run(target, &plugin, shape, &options) {
                Ok(figures) => table::print_row(target, shape, &figures),
                Err(error) if target.is_braid() => return Err(error.context(target)),
                Err(error) => eprintln!("{target} fails at {}: {error}", shape.connections),
            }
        }
    }
    Ok(())
}

impl Shape {
    /// Limits the peers, each of which keeps its share of the connections.
    fn within_peers(self, peers: usize) -> Self {
        if self.peers <= peers {
            return self;
        }
        let connections = self.connections / self.peers * peers;
        Self { connections, peers }
    }

    fn at_most(self, connections: usize) -> Self {
        let peers = self.peers.min(connections);
        let connections = self.connections.min(connections);
        Self {
            connections: connections - connections % peers.max(1),
            peers,
        }
    }
}

impl FromStr for Shape {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (connections, peers) = text.split_once('/').unwrap_or((text, "0"));
        let (connections, peers): (_, usize) = (connections.parse()?, peers.parse()?);
        ensure!(connections >= peers.max(1), "each peer needs a connection");
        Ok(Self { connections, peers })
    }
}
