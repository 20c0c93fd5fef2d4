//! Made-up samples that drive a link into trials, and the rules that trials have to keep.
//!
//! The samples have nothing to do with the messages. For a while each path set gets a rate and a
//! loss by chance, and after that all are sound or idle.

use std::time::{Duration, Instant};

use super::Rare;
use super::plan::Plan;
use super::world::{RX, TICK, TX, World, ms};
use crate::info::{Fabric, Nic, PeerInfo};
use crate::link::TrialKind;
use crate::message::{NicCounts, NicTraffic, Reason};
use crate::meter::{FlowSample, TcpSample};
use crate::route::{Route, is_spread};
use crate::tests::hosts::{info, nic};
use crate::tests::random::Random;

const MEGABITS: u32 = 8000;
const FULL_RATE: f64 = MEGABITS as f64 * 125e3;

/// How the samples of a schedule go.
#[derive(Clone, Copy)]
pub struct Congestion {
    lasts: Duration,
    /// The NICs tell their speed, so the link may spread.
    has_speeds: bool,
    /// Afterwards the paths are never found busy.
    ends_idle: bool,
}

#[derive(Default)]
pub struct Steering {
    /// The share of the full rate that each rail in use has, and whether it is lossy.
    rails: Vec<(f64, bool)>,
    flows: Vec<FlowSample>,
    sampled: Option<Instant>,
    /// While the congestion lasts, each proposal lets the host send some more of its messages.
    released: usize,
    /// The link has moved on trial since it last told the outcome of one.
    has_moved: bool,
    /// The trials that were kept, and that the receiver has not heard of.
    unheard: Vec<Reason>,
}

impl Congestion {
    pub fn new(random: &mut Random) -> Self {
        Self {
            lasts: ms(random.pick(&[2000, 12_000, 12_000, 30_000])),
            has_speeds: !random.one_in(3),
            ends_idle: random.one_in(4),
        }
    }

    pub fn info(self, plan: &Plan, host: u8) -> PeerInfo {
        info((0..plan.rdma_nics + plan.tcp_nics).map(|at| {
            let fabric = [Fabric::Ip, Fabric::RoCE][usize::from(at < plan.rdma_nics)];
            Nic {
                megabits: self.has_speeds.then_some(MEGABITS),
                ..nic(fabric, &[&format!("10.0.{at}.{host}")])
            }
        }))
    }
}

/// The samples.
impl World {
    pub fn congested_until(&self) -> Option<Instant> {
        Some(self.began + self.plan.congestion?.lasts)
    }

    fn is_congested(&self) -> bool {
        Some(self.now) < self.congested_until()
    }

    /// Whether the link's paths seem busy, and so need ticks.
    pub fn seems_busy(&self) -> bool {
        self.is_congested() || self.plan.congestion.is_some_and(|it| !it.ends_idle)
    }

    /// Messages would otherwise all be done before the first trial.
    pub fn holds_messages_back(&self) -> bool {
        self.is_congested() && self.tx.taken >= self.steering.released
    }

    pub fn release_messages(&mut self) {
        if self.is_congested() {
            self.steering.released += self.random.within(0..=self.plan.messages.len() / 4 + 1);
        }
    }

    pub fn sample_flows(&mut self) -> Vec<FlowSample> {
        let Some(index) = self.tx.active.filter(|_| self.plan.congestion.is_some()) else {
            return Vec::new();
        };
        let (is_congested, is_busy) = (self.is_congested(), self.seems_busy());
        let (steering, routes) = (&mut self.steering, &self.path_sets[index].routes);
        if steering.rails.is_empty() || self.random.one_in(40) {
            // Standbys are mostly better, so that the link stays long enough to try returning.
            let rate = match routes[0] == self.network.best[0] {
                true => self.random.pick(&[1.0, 0.6, 0.3, 0.1, 0.01, 0.01]),
                false => self.random.pick(&[1.0, 1.0, 1.0, 1.0, 0.3, 0.01]),
            };
            steering.rails = vec![(rate, false); routes.len()];
            steering.rails[self.random.below(routes.len())] = (rate, self.random.one_in(4));
        }
        let last = steering.sampled.replace(self.now);
        let seconds = last.map_or(TICK, |last| self.now - last).as_secs_f64();
        steering.flows.resize(routes.len(), FlowSample::default());
        for (rail, flow) in steering.flows.iter_mut().enumerate() {
            let (share, is_lossy) = match is_congested {
                true => steering.rails[rail],
                false => (f64::from(u8::from(is_busy)), false),
            };
            let flows = routes.iter().filter(|it| **it == routes[rail]).count();
            flow.acknowledged += (share * FULL_RATE * seconds) as u64 / flows as u64;
            (flow.rail, flow.queued) = (rail, u64::from(is_busy) << 20);
            let tcp = flow.tcp.unwrap_or_default();
            flow.tcp = (!routes[0].is_rdma()).then_some(TcpSample {
                window: u64::MAX,
                packets: tcp.packets + 100,
                lost: tcp.lost + 30 * u32::from(is_lossy),
                round_trip: Duration::from_micros(50),
                smoothed_round_trip: Duration::from_micros(50),
            });
        }
        steering.flows.clone()
    }

    /// `None` if the counters hang. They may also be missing, or run backwards.
    pub fn count_nics(&mut self) -> Option<NicCounts> {
        let bytes = self.random.pick(&[0, 0, 0, 0, 0, u64::MAX]);
        let traffic = NicTraffic {
            sent: bytes,
            received: bytes,
        };
        (!self.random.one_in(8)).then(|| NicCounts {
            time: self.now - self.began,
            counting_time: Duration::ZERO,
            rails: vec![Some(traffic); self.random.below(4)],
        })
    }
}

/// The rules.
impl World {
    /// Called for each migration, once the oracle has its routes.
    pub fn check_trial(&mut self, reason: Reason, left: &[Route]) {
        let (routes, steering) = (&self.oracle.routes, &mut self.steering);
        let (is_trial, reached) = (reason == Reason::Trial, &mut self.reached);
        assert!(
            !is_trial || self.plan.congestion.is_some() || self.faults.justify_failover,
            "a trial on a sound network"
        );
        assert!(
            !is_trial || routes[0].is_rdma() || !left[0].is_rdma(),
            "a trial traded RDMA for TCP"
        );
        (steering.rails, steering.flows) = Default::default();
        steering.has_moved |= is_trial;
        let has_requests = self.tx.machine.sender.has_incomplete_sends();
        reached.note(Rare::SendsCrossedATrial, is_trial && has_requests);
        reached.note(Rare::SendsWereSpread, is_spread(routes) && has_requests);
        let has_failed = matches!(reason, Reason::Failover | Reason::Reconnection);
        reached.note(Rare::SpreadPathsFailed, has_failed && is_spread(left));
    }

    pub fn check_trial_end(&mut self, kind: &TrialKind, has_paid: bool) {
        let has_moved = std::mem::take(&mut self.steering.has_moved);
        assert!(has_moved, "the user was told of a trial that was not made");
        let (case, reason) = match (kind, has_paid) {
            (TrialKind::Leave(_), true) => (Rare::StandbyKept, Some(Reason::Failover)),
            (TrialKind::Leave(_), false) => (Rare::StandbyGivenUp, None),
            (TrialKind::Return, true) => (Rare::ReturnKept, Some(Reason::Failback)),
            (TrialKind::Return, false) => (Rare::ReturnUndone, None),
            (TrialKind::Spread, true) => (Rare::FlowsKept, None),
            (TrialKind::Spread, false) => (Rare::FlowsGivenUp, None),
        };
        self.reached.note(case, true);
        self.steering.unheard.extend(reason);
    }

    pub fn check_kept_trial(&mut self, reason: Reason) {
        let unheard = &mut self.steering.unheard;
        assert_eq!(unheard.first(), Some(&reason), "a trial that was not kept");
        unheard.remove(0);
    }

    /// Whether the link has left all its trials behind. A link that has nothing to send gives no
    /// verdict on its own routes, and waits there.
    pub fn has_ended_trials(&self) -> bool {
        let machine = &self.tx.machine;
        let may_wait = !self.seems_busy() && machine.is_trying_to_return();
        !self.is_congested()
            && machine.constraints().avoided == <[_; 2]>::default()
            && (!machine.is_trying() || may_wait)
            && (self.steering.unheard.is_empty() || !self.is_open(TX) || !self.is_open(RX))
    }
}
