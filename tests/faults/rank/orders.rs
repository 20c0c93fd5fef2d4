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
    /// Lowers the hard limit on descriptors to 1,024, and uses a third of them.
    RunShortOfDescriptors,
    /// Lets every end begin so many groups in all. Once they are done, the rank waits for `pause`
    /// and leaves. An error at any end makes it exit with a failure.
    Leave {
        groups: u64,
        pause: Duration,
        exit: Exit,
    },
}

/// The ways in which a process leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    /// It closes its links, finalizes, and calls `_exit`.
    Finalize,
    /// It closes its links and calls `exit`.
    Close,
    /// It calls `exit` with its links open.
    Plain,
    /// It closes its links and calls `_exit`.
    CloseAndAbrupt,
    /// It calls `_exit` with its links open.
    Abrupt,
}

impl Exit {
    /// Those in which the plugin gets to run before the process ends.
    pub const ORDERLY: [Self; 3] = [Self::Finalize, Self::Close, Self::Plain];
    pub const ALL: [Self; 5] = [
        Self::Finalize,
        Self::Close,
        Self::Plain,
        Self::CloseAndAbrupt,
        Self::Abrupt,
    ];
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
