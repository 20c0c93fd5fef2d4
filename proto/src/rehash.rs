//! When to try a further flow on a route, after one that does not answer.
//!
//! A switch picks among equal-cost paths by a hash of each flow's addresses and ports. So a flow can
//! be silent on a route that works, and one from another source port may answer. With one spine of
//! four dead, 7 flows in 16 are silent in one direction or the other.

use std::time::Duration;

use crate::info::Fabric;
use crate::liveness::Carrier;
use crate::route::Route;

/// For how long to wait on each flow before the next is tried. Most of the tries fit into the half
/// of `probe_timeout` after which a silent route counts as dead. `round_trip` is the shortest that
/// has been seen to the peer.
pub fn pauses(
    carrier: Carrier,
    probe_timeout: Duration,
    round_trip: Duration,
) -> impl Iterator<Item = Duration> {
    // A connection costs one packet, and a queue pair a dozen firmware commands at each end.
    let (first, count) = match carrier {
        Carrier::Stream => (probe_timeout / 100, 14),
        Carrier::QueuePair => (probe_timeout / 32, 10),
    };
    let first = first.max(2 * round_trip);
    std::iter::successors(Some(first), |pause| Some(*pause + *pause / 4)).take(count)
}

impl Route {
    /// Whether the route is on RoCE v2, where a queue pair's flow label sets its UDP source port.
    /// InfiniBand's switches forward by the destination alone.
    pub fn has_flow_labels(&self) -> bool {
        self.fabric == Fabric::RoCE && !self.roce_v1
    }
}

/// A queue pair's flow on RoCE v2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    /// The queue pair's route.
    pub route: Route,
    /// The flow label that both its ends use.
    pub label: u32,
}

/// A link's search for a path set on RoCE v2 whose flows all answer.
///
/// Each proposal is tested before the link commits to it. If a flow is silent, the next proposal
/// takes the labels of those that answered, so a link with many flows needs two proposals and not
/// hundreds.
#[derive(Clone, Debug, Default)]
pub struct FlowSearch {
    /// The proposals in a row that had a silent flow.
    misses: usize,
    /// The flows of the last one that answered.
    answered: Vec<Flow>,
}

impl FlowSearch {
    /// Notes a proposal of which only these flows have answered.
    pub(crate) fn on_silence(&mut self, answered: Vec<Flow>) {
        self.misses += 1;
        self.answered = answered;
    }

    /// Gives the route's flows their labels in turn. Where this ends, they keep random ones.
    pub fn labels(&self, route: Route) -> impl Iterator<Item = u32> {
        let flows = self.answered.iter().filter(move |it| it.route == route);
        flows.map(|it| it.label).cycle()
    }

    /// Whether the labels seem not to decide the paths, as where switches also hash the queue pair
    /// number. A proposal then has a chance only with few flows.
    pub(crate) fn wants_one_flow(&self) -> bool {
        self.misses >= 3
    }

    /// How long the flows of the next proposal are given to answer. After many misses they go
    /// untested, since a long queue looks the same.
    pub(crate) fn limit(&self, probe_timeout: Duration, round_trip: Duration) -> Option<Duration> {
        pauses(Carrier::QueuePair, probe_timeout, round_trip).nth(self.misses)
    }
}
