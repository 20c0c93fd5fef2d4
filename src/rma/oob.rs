//! Out-of-band (OOB) messages: small two-sided messages for set-up, kept until they are received.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::requester::WorkRequest;
use super::session::{Session, Waiter};
use super::submission::Watermark;
use crate::error::{Error, Result};
use crate::protocol::rma::{Command, OOB_FRAGMENT_BYTES, Topic};
use crate::runtime::until;

pub const MAX_OOB_BYTES: usize = 64 << 20;
const MAX_UNREAD_BYTES: usize = 4 * MAX_OOB_BYTES;
/// Each message counts for this many bytes more, so that the limit also bounds empty messages.
const OVERHEAD: usize = 256;

#[derive(Default)]
pub struct OobQueues {
    topics: HashMap<Topic, Queue>,
    /// The fragments of the message that is arriving.
    partial: Vec<u8>,
    unread_bytes: usize,
}

/// The messages of one topic. The nth receive that is posted gets the nth message.
#[derive(Default)]
struct Queue {
    arrived: u64,
    posted: u64,
    open_receives: usize,
    /// The numbers of receives that were cancelled, which the next receives take over.
    cancelled: BTreeSet<u64>,
    unread: BTreeMap<u64, Vec<u8>>,
}

/// A posted receive for one message.
pub struct OobRecv {
    topic: Topic,
    number: u64,
    /// Unless this is set, dropping the receive leaves its message to the next receive.
    is_consumed: bool,
    waiter: Waiter<Arc<Session>>,
}

impl Session {
    /// Queues a message of at most [`MAX_OOB_BYTES`].
    pub fn send_oob(&self, topic: Topic, bytes: &[u8]) -> Result<Watermark> {
        // The fragments are copied before the queue's lock is taken.
        self.submit(fragments(topic, bytes).collect::<Vec<_>>())
    }

    pub fn recv_oob(self: &Arc<Self>, topic: Topic) -> OobRecv {
        let number = self.queue().oob.post(topic);
        OobRecv::new(self, topic, number, false)
    }

    /// Sends a message and receives the peer's of the same number, even if earlier exchanges were
    /// cancelled.
    pub fn exchange_oob(self: &Arc<Self>, topic: Topic, bytes: &[u8]) -> OobRecv {
        let mut queue = self.queue();
        if queue.failure.is_none() {
            queue.submit(fragments(topic, bytes));
        }
        let number = queue.oob.post(topic);
        drop(queue);
        OobRecv::new(self, topic, number, true)
    }
}

impl OobRecv {
    fn new(session: &Arc<Session>, topic: Topic, number: u64, is_consumed: bool) -> Self {
        Self {
            topic,
            number,
            is_consumed,
            waiter: Waiter::new(session.clone()),
        }
    }

    pub async fn read(mut self) -> Result<Vec<u8>> {
        let session = &self.waiter.0;
        let message = until(&session.changed, || {
            let mut queue = session.queue();
            let message = queue.oob.take(self.topic, self.number);
            message.map(Ok).or_else(|| queue.failure.clone().map(Err))
        });
        let message = message.await;
        self.is_consumed |= message.is_ok();
        message
    }
}

impl Drop for OobRecv {
    fn drop(&mut self) {
        let topics = &mut self.waiter.0.queue().oob.topics;
        let Some(queue) = topics.get_mut(&self.topic) else {
            return;
        };
        queue.open_receives -= 1;
        if !self.is_consumed {
            queue.cancelled.insert(self.number);
        }
        if queue.open_receives == 0 && queue.posted == queue.arrived && queue.unread.is_empty() {
            topics.remove(&self.topic);
        }
    }
}

impl OobQueues {
    pub fn add(&mut self, topic: Topic, fragment: &[u8], is_last: bool) -> Result<()> {
        self.unread_bytes += fragment.len() + usize::from(is_last) * OVERHEAD;
        if self.unread_bytes > MAX_UNREAD_BYTES {
            return Err(Error::usage(format!(
                "more than {} MiB of messages from one rank are unread; receive them sooner",
                MAX_UNREAD_BYTES >> 20
            )));
        }
        self.partial.extend(fragment);
        if is_last {
            let queue = self.topics.entry(topic).or_default();
            (queue.unread).insert(queue.arrived, std::mem::take(&mut self.partial));
            queue.arrived += 1;
        }
        Ok(())
    }

    /// Returns the number of the message that the new receive gets.
    fn post(&mut self, topic: Topic) -> u64 {
        let queue = self.topics.entry(topic).or_default();
        queue.open_receives += 1;
        queue.cancelled.pop_first().unwrap_or_else(|| {
            queue.posted += 1;
            queue.posted - 1
        })
    }

    fn take(&mut self, topic: Topic, number: u64) -> Option<Vec<u8>> {
        let message = self.topics.get_mut(&topic)?.unread.remove(&number)?;
        self.unread_bytes -= message.len() + OVERHEAD;
        Some(message)
    }
}

fn fragments(topic: Topic, bytes: &[u8]) -> impl Iterator<Item = WorkRequest> {
    let count = bytes.len().div_ceil(OOB_FRAGMENT_BYTES).max(1);
    let mut fragments = bytes.chunks(OOB_FRAGMENT_BYTES);
    (1..=count).map(move |number| {
        WorkRequest::Plain(Command::Oob {
            topic,
            fragment: fragments.next().unwrap_or_default().to_vec(),
            is_last: number == count,
        })
    })
}
