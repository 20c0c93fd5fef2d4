//! A process that holds connections, and the orders that it takes. The connections share their
//! buffers, unlike those of a `testkit` rank, so that only the plugin's memory grows with their number.

use std::env;
use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use nccl_plugin_host::Plugin;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use testkit::Channel;
use testkit::process::{Process, clear_settings};

use crate::connections::Connections;
use crate::usage::Usage;

pub struct Rank {
    process: Process,
    channel: Channel,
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
        let mut command = Command::new(env::current_exe()?);
        clear_settings(command.arg("--serve").arg(plugin));
        command.envs(settings.iter().cloned());
        let channel = Channel::to_child(command.env("NCCL_SOCKET_IFNAME", "lo"));
        let process = Process::spawn(&mut command);
        drop(command);
        let this = Self { process, channel };
        this.answer::<()>()?;
        Ok(this)
    }

    pub fn usage(&self) -> Usage {
        Usage(self.process.pid())
    }

    pub fn tell(&self, order: Order) {
        self.channel.send(&order);
    }

    pub fn answer<T: DeserializeOwned>(&self) -> Result<T> {
        self.channel.recv().context("a rank has failed")
    }
}

pub fn serve(plugin: &Path) -> Result<()> {
    let channel = Channel::from_stdin();
    let mut connections = Connections::new(&Plugin::load(plugin)?)?;
    channel.send(&());
    while let Some(order) = channel.recv() {
        match order {
            Order::Listen(count) => channel.send(&connections.listen(count)?),
            Order::Connect(handles, pause) => channel.send(&connections.connect(handles, pause)?),
            Order::Carry(range) => channel.send(&connections.carry(range)?),
            Order::AwaitFailovers => channel.send(&connections.await_failovers()?),
            Order::Close(transport) => channel.send(&connections.close(&transport)?),
        }
    }
    Ok(())
}
