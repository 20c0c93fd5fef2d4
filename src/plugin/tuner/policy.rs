//! What the tuner answers for one communicator.

use std::ffi::c_int;

use nccl_plugin_abi::tuner::{self as abi, Latencies};

use crate::settings::{Parameters, Tuning};

/// This cost loses to every estimate. NCCL passes over `f32::MAX` itself, as if it were ignored.
const LOSING_COST: f32 = f32::MAX / 2.0;

pub struct Policy {
    tuning: Tuning,
    parameters: Parameters,
    ranks: usize,
    nodes: usize,
}

impl Policy {
    /// Returns `None` if the communicator is to be left as it is.
    pub fn new(tuning: Tuning, ranks: usize, nodes: usize) -> Option<Self> {
        let parameters = Parameters::of(tuning.profile)?;
        (nodes > 1).then_some(Self {
            tuning,
            parameters,
            ranks,
            nodes,
        })
    }

    pub fn add_latency(&self, latencies: &mut Latencies) {
        let microseconds = self.parameters.latency.as_micros() as f64;
        for latency in latencies.hardware[abi::NET].as_flattened_mut() {
            *latency += microseconds;
        }
    }

    /// Makes every other protocol lose, so that NCCL's costs still choose the algorithm. `costs`
    /// has rows of `protocols` entries.
    pub fn adjust_costs(
        &self,
        collective: c_int,
        bytes: usize,
        costs: &mut [f32],
        protocols: usize,
    ) {
        let Some(chosen) = self
            .protocol(collective, bytes)
            .filter(|&it| it < protocols)
        else {
            return;
        };
        let is_usable = |cost: f32| cost >= 0.0;
        if !costs
            .chunks_exact(protocols)
            .any(|row| is_usable(row[chosen]))
        {
            return;
        }
        for (index, cost) in costs.iter_mut().enumerate() {
            if index % protocols != chosen && is_usable(*cost) {
                *cost = LOSING_COST;
            }
        }
    }

    /// The protocol for a host that takes one only together with an algorithm. Returns `None` where
    /// a tree might beat the ring, since only NCCL's costs can tell that.
    pub fn ring_protocol(&self, collective: c_int, bytes: usize) -> Option<usize> {
        let is_ring_best = self.nodes == 2 || collective != abi::ALL_REDUCE;
        self.protocol(collective, bytes).filter(|_| is_ring_best)
    }

    /// Returns `None` for NCCL's own count, which may be higher than the profile's.
    pub fn channels(&self, collective: c_int, bytes: usize) -> Option<usize> {
        let count = (self.share(collective, bytes)? / self.parameters.bytes_per_channel).max(1);
        (self.tuning.chooses_channels && count < self.parameters.channels).then_some(count)
    }

    /// A small collective is left to NCCL, which knows where an algorithm that lacks LL beats it.
    fn protocol(&self, collective: c_int, bytes: usize) -> Option<usize> {
        let is_large = self.share(collective, bytes)? > self.parameters.ll_limit;
        (self.tuning.chooses_protocol && is_large).then_some(abi::SIMPLE)
    }

    /// Returns `None` for a collective that this tuner does not know.
    fn share(&self, collective: c_int, bytes: usize) -> Option<usize> {
        match collective {
            abi::BROADCAST | abi::REDUCE => Some(bytes),
            abi::ALL_GATHER | abi::REDUCE_SCATTER | abi::ALL_REDUCE => {
                bytes.checked_div(self.ranks)
            }
            _ => None,
        }
    }
}
