//! `braid metrics`: the reports of a host's ranks, as Prometheus reads them.

mod http;
mod series;
mod server;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::ranks::{Selection, survey};
use crate::style;

/// This is Prometheus's default scrape timeout.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

const NOTES: &str = "\
Examples:
  braid metrics                                       this user's ranks, on loopback
  sudo braid metrics --all-users --listen [::]:27243  all ranks, to anyone who can reach this host
  braid metrics --once >braid.tmp && mv braid.tmp braid.prom

Jobs need no setting or restart. There is no TLS and no password.";

#[derive(clap::Args)]
#[command(after_help = NOTES)]
pub struct Options {
    /// Where to serve /metrics; a port alone is on loopback, and port 0 is any free one
    #[arg(long, value_name = "[ADDR:]PORT", value_parser = parse_address)]
    #[arg(default_value = "127.0.0.1:27243")]
    listen: SocketAddr,

    /// Print the metrics and exit, as for a textfile collector
    #[arg(long, conflicts_with = "listen")]
    once: bool,

    #[command(flatten)]
    selection: Selection,
}

pub fn run(options: &Options) -> Result<()> {
    let measure = || series::describe(&survey(&options.selection)?).encode();
    // A server that could answer only with errors should not start.
    let page = measure()?;
    if options.once {
        return style::print(page);
    }
    let listener = TcpListener::bind(options.listen).with_context(|| {
        format!(
            "cannot listen on {} (give --listen a free port and an address of this host)",
            options.listen
        )
    })?;
    let line = format!("braid: serving http://{}/metrics\n", listener.local_addr()?);
    let _ = std::io::stderr().write_all(line.as_bytes());
    server::serve(&listener, CONNECTION_TIMEOUT, measure).context("cannot serve any longer")
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let on_loopback = text.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback.or_else(|_| text.parse()).map_err(
        |_| "expected a port, or an IP address and a port, such as 0.0.0.0:27243 or [::1]:27243",
    )
}
