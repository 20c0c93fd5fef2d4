//! What a case and a rank say to each other. A rank numbers its ends from 0 as they are made, and
//! each end numbers its regions and its requests in the same way.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Mix;
use crate::memory::{Kind, Span};
use crate::mock::Census;
use crate::pattern;

/// The exit code of a rank that was to leave, and got an error from the plugin. Wrong data makes a
/// rank panic instead.
pub const FAILED: i32 = 3;
pub(super) const POISON: u8 = 0xFF;

/// The length that a request reported, or the plugin's error code.
pub type Outcome = Result<usize, i32>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Initialises the plugin now. Otherwise the first order that needs the plugin does.
    Init,
    /// Says whether the rank calls the plugin between orders, as it does at first.
    Poll(bool),
    /// Answered with the end and its handle.
    Listen(EndOptions),
    /// Takes a listener's handle. Answered with the end.
    Connect(EndOptions, Vec<u8>),
    End(usize, EndOrder),
    /// Gives [`EndOrder::Allow`] to every end.
    AllowEach(u64),
    /// Takes a receiving end, a sending end, and how many groups the second may begin beyond those
    /// that the first has finished.
    Forward(usize, usize, u64),
    /// Answered with the [`Status`] of every end.
    Statuses,
    /// Takes each end's total of groups, and a pause. The rank leaves after both.
    Leave(u64, Duration, Exit),
    /// Closes every end, and finalizes the plugin.
    Finalize,

    /// Takes the GPU and the length. Answered with a [`Span`].
    Allocate(Kind, i32, usize),
    Free(Span),
    /// Frees the memory, and puts new memory at its address.
    Reallocate(Span),
    Write(Span, Content),
    /// Answered with the offset of the first byte that differs, if any.
    Compare(Span, Content),
    HasPoison(Span),

    /// Stops each wait for a stream of the mock libcuda before its copies land.
    HoldCopies,
    IsCopying,
    /// Releases the copies from another thread, after the given milliseconds.
    ReleaseCopies(u64),
    /// Makes the named call of the mock libcuda return that code.
    Fail(String, i32),
    Census,

    /// Answered with a [`Footprint`](crate::procfs::Footprint).
    Footprint,
    /// Frees all memory of a rank whose plugin is not initialised. Answered with its [`Leftovers`].
    Leftovers,
    /// Lowers the hard limit on descriptors to 1,024, and uses a third of them.
    RunShortOfDescriptors,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum EndOrder {
    /// Answered with a [`Status`].
    Status,
    /// Sets the total of groups that the end may begin. Answered with how many it has begun.
    Allow(u64),
    /// Answered with the longest time between two finished groups since this was last asked.
    LongestPause,
    /// Answered with the region.
    Register(Span),
    /// Deregisters a region. With `true`, poisons its memory as soon as `deregMr` returns.
    Deregister(usize, bool),
    /// Sends or receives part of a region, as the end does. With `true`, a receive is marked as
    /// those of LL and LL128 are. Answered with the request.
    Post(usize, Span, bool),
    IsPosted(usize),
    /// Answered with the request's [`Outcome`], if it has one.
    Outcome(usize),
    /// Deregisters what is left on the end, and closes it.
    Close,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EndOptions {
    /// Several devices are fused. None means the first device.
    pub devices: Vec<String>,
    /// The checked messages that the end carries by itself, as far as it is allowed to.
    pub mix: Option<Mix>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Content {
    Zeros,
    Poison,
    Pattern(usize),
}

/// The ways in which a process leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    /// The rank closes its links, finalizes, and calls `_exit`.
    Finalize,
    /// The rank closes its links and calls `exit`.
    Close,
    /// The rank calls `exit` with its links open.
    Plain,
    /// The rank closes its links and calls `_exit`.
    CloseAndAbrupt,
    /// The rank calls `_exit` with its links open.
    Abrupt,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    /// How long the connection took, once there is one.
    pub set_up: Option<Duration>,
    /// The groups that are done, and at a receiver checked.
    pub groups: u64,
    pub bytes: u64,
    pub error: Option<String>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Leftovers {
    pub descriptors: Vec<String>,
    pub memory_files: Vec<String>,
    pub census: Census,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// A line of the plugin's log, and whether it is a warning.
    Logged(String, bool),
    Answer(serde_json::Value),
}

impl Content {
    pub(super) fn bytes(self, len: usize) -> Vec<u8> {
        match self {
            Self::Zeros => vec![0; len],
            Self::Poison => vec![POISON; len],
            Self::Pattern(seed) => pattern(seed, len),
        }
    }
}

impl Exit {
    /// The ways in which the plugin gets to run before the process ends.
    pub const ORDERLY: [Self; 3] = [Self::Finalize, Self::Close, Self::Plain];
    pub const ALL: [Self; 5] = [
        Self::Finalize,
        Self::Close,
        Self::Plain,
        Self::CloseAndAbrupt,
        Self::Abrupt,
    ];
}
