//! Connects one rail of a link.

use std::io;
use std::sync::Once;
use std::time::Duration;

use super::flow_test;
use super::grants::{GrantRing, RING_BYTES};
use super::local_end::{DeferredDrop, LocalEnd, LocalPort, QueueConfig};
use super::recv::{GRANT_DEPTH, GrantWriter, RECEIVE_DEPTH, VerbsRecv};
use super::send::{SEND_DEPTH, VerbsSend};
use crate::device::OUT_OF_ORDER_RECEIVES;
use crate::error::{Error, Result};
use crate::protocol::info::Nic;
use crate::protocol::message::{RdmaEndpoint, RdmaOffer};
use crate::protocol::rehash::Flow;
use crate::sys::verbs::bindings::*;

const _: () = assert!(RECEIVE_DEPTH <= OUT_OF_ORDER_RECEIVES);

/// The sender's queue pairs, waiting for the receiver's answer.
pub struct UnconnectedRail {
    end: DeferredDrop<LocalEnd>,
    pub offer: RdmaOffer,
}

impl UnconnectedRail {
    /// The first rail carries the grants. `peer` is the port at the other end.
    pub async fn new(
        local_port: LocalPort,
        queue_pairs: u8,
        is_first: bool,
        peer: Option<&Nic>,
    ) -> Result<Self> {
        let out_of_order = agree_on_order(&local_port, peer);
        let config = QueueConfig {
            queue_pairs,
            sends: SEND_DEPTH,
            receives: 1,
            out_of_order,
            pages: is_first
                .then_some((RING_BYTES, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)),
        };
        let end = LocalEnd::new(local_port, config).await?;
        let mut offer = end.offer(end.local_port.settings.ib_ece);
        offer.out_of_order = out_of_order;
        Ok(Self { end, offer })
    }

    /// Gives the queue pairs these flow labels. If there are too few, the rest keep their own.
    pub fn relabel(&mut self, labels: impl Iterator<Item = u32>) {
        let pairs = (self.end.queues.iter_mut()).zip(&mut self.offer.endpoint.queue_pairs);
        for (((_, own), offered), label) in pairs.zip(labels) {
            (own.flow_label, offered.flow_label) = (label, label);
        }
    }

    pub async fn connect(&self, answer: &RdmaEndpoint) -> Result<()> {
        let (end, port) = (&self.end, &self.end.local_port.port);
        // The receiver is bound to these options already. An mlx5 without ECE answers the query
        // with no options and refuses only now, when none can have been agreed.
        let is_refusal = |cause: &io::Error| cause.raw_os_error() != Some(libc::EOPNOTSUPP);
        let mut adopted = end.adopt_ece(answer).into_iter();
        if let Some(cause) = adopted.find_map(|adopted| adopted?.err().filter(is_refusal)) {
            return Err(Error::local(format!(
                "{} refuses the ECE options that the peer agreed to ({cause}); set NCCL_IB_ECE_ENABLE=0",
                port.label()
            )));
        }
        end.connect(answer, &self.offer).await
    }

    /// Tests rails that are connected; see [`flow_test::run`].
    pub async fn test_flows(rails: &[Self], limit: Duration) -> Result<Option<Vec<Flow>>> {
        flow_test::run(&Vec::from_iter(rails.iter().map(|it| &*it.end)), limit).await
    }

    /// Returns the rail, which must be connected, and its description for the log.
    pub fn finish(self, answer: &RdmaEndpoint) -> (DeferredDrop<VerbsSend>, String) {
        let Self { mut end, offer } = self;
        let LocalPort { settings, port, .. } = &end.local_port;
        // Only out-of-order placement lets a write with an immediate be routed adaptively.
        let adaptive = port.routes_adaptively(settings) && !offer.out_of_order;
        let threshold = settings.ib_adaptive_threshold.unwrap_or(8192);
        let threshold = threshold.try_into().unwrap_or(u32::MAX);
        let adaptive_above = if adaptive { threshold } else { u32::MAX };
        let (detail, longest) = (end.describe(answer), end.address.max_message_bytes);
        let splits = settings.ib_split_data;
        let ring = end.pages.take().map(GrantRing::new);
        let rail = VerbsSend::new(end.take_queues(), ring, adaptive_above, longest, splits);
        (DeferredDrop::new(rail, &end.local_port), detail)
    }
}

/// Whether a rail's writes are placed out of order. Both ends must create their queue pairs for it.
fn agree_on_order(local_port: &LocalPort, peer: Option<&Nic>) -> bool {
    let LocalPort { settings, port, .. } = local_port;
    let fix = match port.places_out_of_order(settings) {
        _ if !settings.ib_out_of_order => return false,
        true if peer.is_some_and(|nic| nic.out_of_order) => return true,
        true => "it needs the same settings and an adapter that can at both ends",
        false if port.routes_adaptively(settings) => {
            "it needs an NVIDIA adapter that can, and the libmlx5 of rdma-core 55 or later"
        }
        false => "it needs NCCL_IB_ADAPTIVE_ROUTING=1",
    };
    static WARNING: Once = Once::new();
    let label = port.label();
    WARNING.call_once(|| log::warn!("a link through {label} goes without NCCL_IB_OOO_RQ; {fix}"));
    false
}

/// Returns the receiver's rail, its description for the log, and the answer to the sender.
pub async fn accept_rail(
    local_port: LocalPort,
    queue_pairs: u8,
    is_first: bool,
    offer: &RdmaOffer,
) -> Result<(DeferredDrop<VerbsRecv>, String, RdmaEndpoint)> {
    let config = QueueConfig {
        queue_pairs,
        sends: GRANT_DEPTH,
        receives: RECEIVE_DEPTH,
        out_of_order: offer.out_of_order,
        // Before Linux 6.2, a pin without write access can keep the shared zero page.
        pages: is_first.then_some((RING_BYTES, IBV_ACCESS_LOCAL_WRITE)),
    };
    let mut end = LocalEnd::new(local_port, config).await?;
    let adopted = end.adopt_ece(&offer.endpoint);
    end.connect(&offer.endpoint, offer).await?;
    let LocalPort { port, route, .. } = &end.local_port;
    port.note_connected(end.address.gid, route.roce_v1);
    let answer = end.endpoint(|index| matches!(adopted[index], Some(Ok(()))));
    let detail = end.describe(&offer.endpoint);
    let ring = end.pages.take().map(GrantRing::new);
    let grant_writer = ring.map(|ring| GrantWriter::new(ring, offer.window));
    let rail = VerbsRecv::new(end.take_queues(), grant_writer);
    let mut rail = DeferredDrop::new(rail, &end.local_port);
    rail.refill()?;
    Ok((rail, detail, answer))
}
