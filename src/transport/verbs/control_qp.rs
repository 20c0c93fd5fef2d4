//! A queue pair that proves a route, and carries mail when TCP cannot.
//!
//! Each end writes whole packets into one page of the other's. A packet replaces the one before,
//! read or not, so there is nothing to post for it and nothing can overflow.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Queue;
use super::local_end::{LocalEnd, LocalPort, QueueConfig};
use super::registered::{Registered, seal};
use crate::error::{Error, Result};
use crate::protocol::message::{RdmaOffer, Window};
use crate::sys::verbs::bindings::*;
use crate::sys::verbs::{Rdma, WorkRequest};

/// The largest MTU, so that a whole page makes a full-size packet.
const PAGE_BYTES: usize = 4096;
const PAGE_WORDS: usize = PAGE_BYTES / 8;
/// The packet's number, its length, and the seal.
const HEAD_WORDS: usize = 3;
pub const PACKET_BYTES: usize = PAGE_BYTES - 8 * HEAD_WORDS;

pub struct UnconnectedControlQp {
    end: LocalEnd,
    pub offer: RdmaOffer,
}

pub struct ControlQp {
    // Before the pages, so that the peer loses its way to them first.
    queue: Queue,
    /// The peer writes the first, and we send from the second.
    pages: Registered,
    remote: Window,
    sent: u64,
    acknowledged: u64,
    collected: u64,
}

impl UnconnectedControlQp {
    pub async fn new(local_port: LocalPort) -> Result<Self> {
        let config = QueueConfig {
            queue_pairs: 1,
            sends: 1,
            receives: 1,
            pages: Some((
                2 * PAGE_BYTES,
                IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
            )),
        };
        let end = LocalEnd::new(local_port, config).await?;
        let offer = end.offer(None, false);
        Ok(Self { end, offer })
    }

    /// `sender` is the offer of the end whose service level and traffic class hold.
    /// `on_network` is told when the kernel starts and stops looking for the peer's address.
    pub async fn connect(
        self,
        peer: &RdmaOffer,
        sender: &RdmaOffer,
        on_network: impl Fn(bool) + Send + Sync + 'static,
    ) -> Result<ControlQp> {
        let mut end = self.end;
        end.on_network = Some(Arc::new(on_network));
        end.connect(&peer.endpoint, sender.service_level, sender.traffic_class)
            .await?;
        Ok(ControlQp {
            queue: end.queues.remove(0).0,
            pages: end.pages.expect("its shape has pages"),
            remote: peer.window,
            sent: 0,
            acknowledged: 0,
            collected: 0,
        })
    }
}

impl ControlQp {
    /// Whether the peer's adapter has acknowledged the last packet, so that another may be sent.
    pub fn is_free(&mut self) -> Result<bool> {
        if self.acknowledged == self.sent {
            self.queue.check_fatal_events()?;
        } else {
            self.queue.poll(&mut [ibv_wc::default()], |completion| {
                self.acknowledged = completion.wr_id;
                Ok(())
            })?;
        }
        Ok(self.acknowledged == self.sent)
    }

    /// It must be free. Every packet fills the page, and so proves full-size packets.
    pub fn send(&mut self, packet: &[u8]) -> Result<()> {
        assert!(self.acknowledged == self.sent && packet.len() <= PACKET_BYTES);
        self.sent += 1;
        let head = [self.sent, packet.len() as u64];
        let body = packet.chunks(8).map(|bytes| {
            let mut word = [0; 8];
            word[..bytes.len()].copy_from_slice(bytes);
            u64::from_le_bytes(word)
        });
        let sealed = seal(head.into_iter().chain(body.clone()));
        let values = head.into_iter().chain([sealed]).chain(body);
        for (word, value) in self.pages.words()[PAGE_WORDS..].iter().zip(values) {
            word.store(value.to_le(), Ordering::Relaxed);
        }
        let request = WorkRequest::from(Rdma {
            id: self.sent,
            opcode: IBV_WR_RDMA_WRITE,
            flags: IBV_SEND_SIGNALED,
            immediate: 0,
            local: self.pages.entry(PAGE_BYTES, PAGE_BYTES),
            remote_address: self.remote.address,
            remote_key: self.remote.key,
        });
        // SAFETY: the pages outlive the queue pair.
        unsafe { self.queue.pair.post(&mut [request]) }
            .map_err(|cause| self.queue.refused("post a probe", cause))
    }

    /// The peer's newest packet, once it has arrived whole.
    pub fn collect(&mut self) -> Result<Option<Vec<u8>>> {
        let words = &self.pages.words()[..PAGE_WORDS];
        let word = |index: usize| u64::from_le(words[index].load(Ordering::Acquire));
        if word(0) == self.collected {
            return Ok(None);
        }
        let [number, len, sealed] = std::array::from_fn(word);
        let count = (len.min(PACKET_BYTES as u64) as usize).div_ceil(8);
        let body: Vec<_> = (HEAD_WORDS..HEAD_WORDS + count).map(word).collect();
        if sealed != seal([number, len].into_iter().chain(body.iter().copied())) {
            return Ok(None);
        }
        if len > PACKET_BYTES as u64 {
            return Err(Error::violation("a letter that is longer than its page"));
        }
        self.collected = number;
        let bytes = body.into_iter().flat_map(u64::to_le_bytes);
        Ok(Some(bytes.take(len as usize).collect()))
    }
}
