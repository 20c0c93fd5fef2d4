//! How a link's two ends agree on what has arrived when they leave one path set for the next.
//!
//! The sender fences its old paths and sends a [`Commit`]. The receiver fences its own, and only
//! then takes the sender's commit and answers with a [`Resume`]. The sender replays what that
//! leaves open. A new link starts in the same way, with no old paths.

use serde::{Deserialize, Serialize};

use super::{EagerHeader, PagedBytes, Target};

/// How much a receiver is known to have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecvWatermark {
    /// The number of eager messages that have arrived, up to the first that is missing.
    pub eager: u64,
    /// Every slot below this one is filled.
    pub first_slot: u64,
}

/// What the sender knows its old paths to have delivered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Commit {
    /// Grants from this slot on were lost with the old paths.
    pub next_slot: u64,
    /// How much of each slot's message has been acknowledged, and will not be sent again.
    pub confirmed: Vec<(u64, Confirmed)>,
    /// These sends may have been reported done, so they travel with the commit and wait for no path.
    pub eager: Vec<EagerMessage>,
}

/// How much of a message has been acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Confirmed {
    /// The receiver itself has acknowledged this many bytes from the start, and the rest will be
    /// sent again.
    Prefix(u32),
    /// The send has completed. An adapter may acknowledge a write and then fail to place it, so the
    /// receiver takes this for a claim to check, and not for evidence.
    Whole,
}

/// A copy of a message that was sent without waiting for an acknowledgement.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EagerMessage {
    /// Where the message goes.
    pub header: EagerHeader,
    /// The message.
    pub bytes: PagedBytes,
}

/// The receiver's answer to a commit.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Resume {
    /// The granted slots that are unfilled, in order, and how the new paths reach them.
    pub open: Vec<(u64, Target)>,
    /// How much credit for eager messages the receiver has given back in all.
    pub released: u64,
}
