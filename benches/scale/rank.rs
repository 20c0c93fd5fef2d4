//! A process that holds connections, and the orders that it takes.

use std::io::{self, BufRead, BufReader, Write};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, ffi::OsString};

use anyhow::{Context, Result};
use nccl_plugin_host::Plugin;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::connections::Connections;
use crate::usage::Usage;

pub struct Rank {
    process: Child,
    channel: BufReader<UnixStream>,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Answered with the handles.
    Listen(usize),
    /// Connects to these, and accepts, with such a pause between two rounds of calls.
    Connect(Vec<Vec<u8>>, Duration),
    Carry(Range<usize>),
    AwaitFailovers,
    /// Answered with how many connections were on that transport alone.
    Close(String),
}

impl Rank {
    /// Returns once its plugin runs.
    pub fn start(plugin: &Path, settings: &[(String, String)]) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let is_setting = |name: &OsString| {
            let name = name.to_string_lossy();
            name != "NCCL_BUILTIN_DIR" && (name.starts_with("NCCL_") || name.starts_with("BRAID_"))
        };
        let process = Command::new(env::current_exe()?)
            .arg("--serve")
            .arg(plugin)
            .env_clear()
            .envs(env::vars_os().filter(|(name, _)| !is_setting(name)))
            .envs(settings.iter().cloned())
            .env("NCCL_SOCKET_IFNAME", "lo")
            .stdin(OwnedFd::from(theirs))
            .spawn()?;
        let channel = BufReader::new(ours);
        let mut this = Self { process, channel };
        this.answer::<()>()?;
        Ok(this)
    }

    pub fn usage(&self) -> Usage {
        Usage(self.process.id())
    }

    pub fn tell(&mut self, order: Order) -> Result<()> {
        say(self.channel.get_ref(), &order)
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        self.channel.read_line(&mut line)?;
        serde_json::from_str(&line).context("a rank has failed")
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub fn serve(plugin: &Path) -> Result<()> {
    let channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut connections = Connections::new(&Plugin::load(plugin)?)?;
    say(&channel, &())?;
    for line in io::stdin().lines() {
        match serde_json::from_str(&line?)? {
            Order::Listen(count) => say(&channel, &connections.listen(count)?),
            Order::Connect(handles, pause) => say(&channel, &connections.connect(handles, pause)?),
            Order::Carry(range) => say(&channel, &connections.carry(range)?),
            Order::AwaitFailovers => say(&channel, &connections.await_failovers()?),
            Order::Close(transport) => say(&channel, &connections.close(&transport)?),
        }?;
    }
    Ok(())
}

fn say(mut channel: &UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(channel.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}
