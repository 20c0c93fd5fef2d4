//! How a link's two ends agree on what has arrived when they leave one set of paths for the next.
//!
//! The sender ends its old paths and sends a [`Commit`]. The receiver ends its own, which is the
//! fence, and only then takes the sender's account and answers with a [`Resume`]. The sender
//! replays what that leaves open. A new link starts in the same way, with nothing to account for.

use serde::{Deserialize, Serialize};

use super::Target;

/// What the receiver had at some time before the commit, and so need not be told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecvWatermark {
    pub eager: u64,
    /// Every slot below this is filled.
    pub first_slot: u64,
}

/// The sender's account.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Commit {
    /// Grants from this slot on were lost with the old paths.
    pub next_slot: u64,
    /// An adapter may have acknowledged chunks that the receiver never got to count.
    pub confirmed: Vec<(u64, Confirmed)>,
    /// The number of the first of `eager`.
    pub first_eager: u64,
    /// These may have been reported done, so they travel with the account and wait for no path.
    pub eager: Vec<EagerMessage>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Confirmed {
    /// So many bytes from the start are in place, and the rest will be sent again.
    Prefix(u32),
    /// A whole message of this length is in place.
    Whole(u32),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EagerMessage {
    pub tag: i32,
    pub first_slot: u64,
    pub bytes: Vec<u8>,
}

/// The receiver's answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Resume {
    /// The granted slots that are unfilled, in order, and how the new paths reach them.
    pub open: Vec<(u64, Target)>,
    pub released: u64,
}
