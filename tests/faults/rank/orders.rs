//! What the director and a rank say to each other, as lines of JSON.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Mix;

/// A rank numbers its ends of links from 0, as they are made.
pub type EndId = usize;

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Several devices are fused. Answered with the end and its handle.
    Listen {
        devices: Vec<String>,
        mix: Mix,
    },
    /// Answered with the end.
    Connect {
        devices: Vec<String>,
        mix: Mix,
        handle: Vec<u8>,
    },
    /// Lets the end begin so many groups in all. Answered with how many it has begun.
    Allow(EndId, u64),
    /// Answered with a [`Status`].
    Status(EndId),
    AllowEach(u64),
    /// Answered with the [`Status`] of every end.
    Statuses,
    /// Answered with the longest time between two completions since this was last asked.
    LongestPause(EndId),
    /// Answered with a [`Footprint`].
    Footprint,
    Close(EndId),
    /// As soon as so many groups are done: close the end, finalize and exit.
    LeaveAfter(EndId, u64),
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Logged { warning: bool, text: String },
    Answer(serde_json::Value),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    /// How long the connection took, once there is one.
    pub set_up: Option<Duration>,
    /// Groups that are done, and at a receiver checked.
    pub groups: u64,
    pub bytes: u64,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Footprint {
    pub descriptors: usize,
    pub threads: usize,
    /// Bytes that `malloc` has handed out and not got back.
    pub heap: usize,
    pub resident: usize,
}

pub fn say(mut channel: &UnixStream, message: &impl Serialize) -> std::io::Result<()> {
    channel.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}
