//! What the settings of two processes allow on a link between them.

use std::time::Duration;

use crate::RAILS;
use crate::config::Transports;
use crate::info::{Fabric, PeerInfo};
use crate::message::Proposal;
use crate::route::{Route, is_spread};

/// Parameters negotiated from both peers' [`PeerInfo`]. Each end computes the same result, so they
/// are never sent.
#[derive(Clone, Copy, Default)]
pub struct NegotiatedParams {
    /// The two hosts have RDMA ports on one kind of fabric.
    pub may_use_rdma: bool,
    /// Both ends allow TCP.
    pub may_use_tcp: bool,
    /// The processes are on one machine, and both allow shared memory.
    pub may_use_shm: bool,
    /// The processes are on one machine, and both allow CUDA IPC. The sender clears this unless
    /// both devices take GPU memory.
    pub may_use_cuda_ipc: bool,
    /// Both ends are in one process.
    pub is_one_process: bool,
    /// Both hosts have RDMA, so TCP is a fallback.
    pub tcp_is_fallback: bool,
    /// How long the link may stay on that fallback.
    pub fallback_limit: Option<Duration>,
    /// The queue pairs of each rail.
    pub queue_pairs: u8,
    /// The most bulk streams that both ends allow.
    pub bulk_streams: usize,
}

impl NegotiatedParams {
    /// The most bulk streams of one link, whatever the settings say.
    pub const MAX_BULK_STREAMS: usize = 64;

    /// Negotiates the parameters of a link from `sender` to `receiver`.
    pub fn of(sender: &PeerInfo, receiver: &PeerInfo) -> Self {
        let tcp_is_fallback = sender.has_rdma() && receiver.has_rdma();
        let limits = [sender.fallback_limit, receiver.fallback_limit];
        let fallback_limit = limits.into_iter().flatten().min();
        let fallback_limit = fallback_limit.filter(|_| tcp_is_fallback);
        let allowed = sender.allowed.and(receiver.allowed);
        let bulk_streams = usize::from(sender.bulk_streams.min(receiver.bulk_streams));
        Self {
            may_use_rdma: sender.shares_rdma_fabric_with(receiver),
            may_use_tcp: allowed.tcp && fallback_limit != Some(Duration::ZERO),
            may_use_shm: sender.is_beside(receiver) && allowed.shm,
            may_use_cuda_ipc: sender.is_beside(receiver) && allowed.cuda_ipc,
            is_one_process: sender.process == receiver.process,
            tcp_is_fallback,
            fallback_limit,
            queue_pairs: sender.queue_pairs.max(receiver.queue_pairs).clamp(1, 128),
            bulk_streams: bulk_streams.min(Self::MAX_BULK_STREAMS),
        }
    }

    /// Narrows the parameters for one link, whose sender asks for fewer transports.
    pub fn keep_to(&mut self, transports: Transports) {
        self.may_use_rdma &= transports.verbs;
        self.tcp_is_fallback &= transports.verbs;
        self.may_use_tcp &= transports.tcp;
        self.may_use_shm &= transports.shm;
        self.may_use_cuda_ipc &= transports.cuda_ipc;
    }

    /// Whether any transport is left.
    pub fn has_transport(&self) -> bool {
        self.may_use_rdma || self.may_use_tcp || self.may_stay_local()
    }

    /// Whether a transport within one machine is allowed.
    pub fn may_stay_local(&self) -> bool {
        self.may_use_shm || self.may_use_cuda_ipc
    }

    /// Whether a path set on that route copies from GPU to GPU.
    pub fn maps_over(&self, route: &Route) -> bool {
        self.may_use_cuda_ipc && route.fabric == Fabric::Local
    }

    /// The queue pairs of each of these rails. Those of a rail take turns, so a link that is spread has
    /// one on each, and the chunks can go to the ones that drain.
    pub fn queue_pairs_on(&self, rails: &[Route]) -> u8 {
        if is_spread(rails) {
            1
        } else {
            self.queue_pairs
        }
    }

    /// Whether a correct sender could have made that proposal.
    pub(super) fn allow(&self, proposal: &Proposal) -> bool {
        let routes = &proposal.routes;
        let rdma_rails = routes.iter().filter(|route| route.is_rdma()).count();
        let is_local = routes.iter().all(|route| route.fabric == Fabric::Local);
        let is_allowed = match rdma_rails {
            0 if is_local && proposal.maps => self.may_use_cuda_ipc,
            0 if is_local => self.may_use_shm,
            _ if proposal.maps => false,
            0 => self.may_use_tcp,
            _ => self.may_use_rdma && rdma_rails == routes.len(),
        };
        is_allowed && (1..=RAILS).contains(&routes.len()) && proposal.offers.len() == rdma_rails
    }
}
