//! Small two-sided messages, for set-up. They wait here until they are asked for.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::requester::WorkRequest;
use crate::error::{Error, Result};
use crate::protocol::rma::{Command, OOB_FRAGMENT_BYTES, Topic};

pub const MAX_OOB_BYTES: usize = 64 << 20;
const MAX_UNREAD_BYTES: usize = 4 * MAX_OOB_BYTES;
/// What a note costs besides its bytes.
const OVERHEAD: usize = 256;

#[derive(Default)]
pub struct OobQueues {
    topics: HashMap<Topic, Queue>,
    partial: Vec<u8>,
    unread_bytes: usize,
}

/// The nth claim is for the nth note.
#[derive(Default)]
struct Queue {
    arrived: u64,
    claimed: u64,
    open_claims: usize,
    /// Claims that were given up, for the next callers to take over.
    returned: BTreeSet<u64>,
    unread: BTreeMap<u64, Vec<u8>>,
}

pub fn requests_for(topic: Topic, bytes: &[u8]) -> impl Iterator<Item = WorkRequest> {
    let count = bytes.len().div_ceil(OOB_FRAGMENT_BYTES).max(1);
    let mut pieces = bytes.chunks(OOB_FRAGMENT_BYTES);
    (1..=count).map(move |number| {
        WorkRequest::Plain(Command::Oob {
            topic,
            piece: pieces.next().unwrap_or_default().to_vec(),
            is_last: number == count,
        })
    })
}

impl OobQueues {
    pub fn add(&mut self, topic: Topic, piece: &[u8], is_last: bool) -> Result<()> {
        self.unread_bytes += piece.len() + usize::from(is_last) * OVERHEAD;
        if self.unread_bytes > MAX_UNREAD_BYTES {
            return Err(Error::usage(format!(
                "more than {} MiB of messages from one rank are unread; receive them sooner",
                MAX_UNREAD_BYTES >> 20
            )));
        }
        self.partial.extend(piece);
        if is_last {
            let queue = self.topics.entry(topic).or_default();
            (queue.unread).insert(queue.arrived, std::mem::take(&mut self.partial));
            queue.arrived += 1;
        }
        Ok(())
    }

    pub fn claim(&mut self, topic: Topic) -> u64 {
        let queue = self.topics.entry(topic).or_default();
        queue.open_claims += 1;
        queue.returned.pop_first().unwrap_or_else(|| {
            queue.claimed += 1;
            queue.claimed - 1
        })
    }

    pub fn take(&mut self, topic: Topic, claim: u64) -> Option<Vec<u8>> {
        let note = self.topics.get_mut(&topic)?.unread.remove(&claim)?;
        self.unread_bytes -= note.len() + OVERHEAD;
        Some(note)
    }

    pub fn end_claim(&mut self, topic: Topic, claim: u64, is_spent: bool) {
        let Some(queue) = self.topics.get_mut(&topic) else {
            return;
        };
        queue.open_claims -= 1;
        queue.returned.extend((!is_spent).then_some(claim));
        if queue.open_claims == 0 && queue.claimed == queue.arrived && queue.unread.is_empty() {
            self.topics.remove(&topic);
        }
    }
}
