//! The wires, and the flows that share them.
//!
//! Traffic is a fluid, and a link keeps all its flows busy. Queue pairs get equal shares of a full
//! wire, as an adapter's congestion control gives them. Streams get shares in proportion to their bytes
//! in its queue, and each link has one window for all its streams.

use std::collections::HashMap;
use std::time::Duration;

use crate::link::AckProgress;
use crate::meter::{FlowSample, TcpSample};
use crate::tests::random::Random;

/// The size of an RDMA write, which is acknowledged only as a whole.
const WRITE: u64 = 512 << 10;
const PACKET: f64 = 4096.0;
const RECEIVE_WINDOW: u64 = 6 << 20;
/// The share of its packets that TCP loses for each window that fills a switch's queue.
const OVERFLOW_LOSS: f64 = 0.0002;
const STRIPING_ROUNDS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Tcp,
    Rdma,
}

/// One direction of a cable, or anything else that limits a rate.
#[derive(Clone, Copy)]
pub struct Wire {
    /// In bytes a second, as all rates are.
    pub rate: f64,
    /// The share of the packets that the wire damages.
    pub loss: f64,
}

/// A stream or a queue pair.
#[derive(Clone, Default)]
pub struct Flow {
    /// The link's own limit, the sender's NIC, the spine and the receiver's NIC.
    pub wires: [usize; 4],
    pub share: Share,
    pub delivered: f64,
    /// A queue pair that has lost a retransmission waits for longer than any link does.
    pub is_stuck: bool,
    lost: f64,
}

/// What a flow gets while it is busy.
#[derive(Clone, Copy, Default)]
pub struct Share {
    pub rate: f64,
    loss: f64,
}

pub struct Fabric {
    transport: Transport,
    wires: Vec<Wire>,
    /// The shares for each set of busy links, since a job goes through the same sets again and again.
    known: HashMap<u128, Vec<Share>>,
}

impl Transport {
    /// The speed that a NIC tells.
    pub fn megabits(self) -> u32 {
        match self {
            Self::Tcp => 25_000,
            Self::Rdma => 100_000,
        }
    }

    /// What a NIC delivers, after headers.
    pub fn rate(self) -> f64 {
        f64::from(self.megabits()) * 125e3 * 0.94
    }

    /// The shortest round trip. The usual one is half as long again.
    pub fn round_trip(self) -> Duration {
        Duration::from_micros(match self {
            Self::Tcp => 50,
            Self::Rdma => 8,
        })
    }
}

impl Flow {
    pub fn new(wires: [usize; 4]) -> Self {
        Self {
            wires,
            ..Self::default()
        }
    }

    pub fn advance(&mut self, seconds: f64) {
        self.delivered += self.share.rate * seconds;
        self.lost += self.share.rate * seconds * self.share.loss;
    }

    pub fn packets(&self) -> u32 {
        (self.delivered / PACKET) as u64 as u32
    }

    /// What the kernel or the adapter tells of a flow that holds `queued` bytes.
    pub fn sample(
        &self,
        transport: Transport,
        queued: u64,
        reads_slowly: bool,
        random: &mut Random,
    ) -> (AckProgress, FlowSample) {
        let mut sample = FlowSample {
            acknowledged: self.delivered as u64,
            queued,
            ..FlowSample::default()
        };
        if transport == Transport::Tcp {
            sample.tcp = Some(TcpSample {
                window: match reads_slowly {
                    true => random.below(128 << 10) as u64,
                    false => RECEIVE_WINDOW,
                },
                packets: self.packets(),
                lost: (self.lost / PACKET) as u64 as u32,
                round_trip: transport.round_trip(),
                smoothed_round_trip: transport.round_trip() * 3 / 2,
            });
        } else if queued > 0 {
            sample.unreported = queued.min(WRITE);
            sample.acknowledged -= sample.acknowledged % WRITE;
        }
        let progress = match queued {
            0 => AckProgress::Idle,
            _ => AckProgress::Busy {
                acknowledged: sample.acknowledged,
                stride: sample.unreported,
            },
        };
        (progress, sample)
    }
}

impl Fabric {
    /// Each wire starts with the rate of a NIC.
    pub fn new(wires: usize, transport: Transport) -> Self {
        let rate = transport.rate();
        Self {
            transport,
            wires: vec![Wire { rate, loss: 0.0 }; wires],
            known: HashMap::new(),
        }
    }

    pub fn wire_mut(&mut self, wire: usize) -> &mut Wire {
        self.forget();
        &mut self.wires[wire]
    }

    pub fn loss_of(&self, flow: &Flow) -> f64 {
        flow.wires.iter().map(|&wire| self.wires[wire].loss).sum()
    }

    /// Called whenever a link's flows have changed.
    pub fn forget(&mut self) {
        self.known.clear();
    }

    /// The share of each of the `flows`, which are those of the `busy` links.
    pub fn shares<'a>(&mut self, busy: u128, flows: impl Iterator<Item = &'a Flow>) -> &[Share] {
        if !self.known.contains_key(&busy) {
            let shares = self.share(&Vec::from_iter(flows));
            self.known.insert(busy, shares);
        }
        &self.known[&busy]
    }

    fn share(&self, flows: &[&Flow]) -> Vec<Share> {
        let mut shares = self.share_by(flows, &vec![1.0; flows.len()]);
        let is_spread = flows.windows(2).any(|it| it[0].wires[0] == it[1].wires[0]);
        if self.transport == Transport::Rdma || !is_spread {
            return shares;
        }
        // A link's window goes to its streams in proportion to what they drain.
        for _ in 0..STRIPING_ROUNDS {
            let rates = || flows.iter().map(|it| it.wires[0]).zip(&shares);
            let mut sums = vec![0.0; self.wires.len()];
            rates().for_each(|(link, share)| sums[link] += share.rate);
            let weights = rates().map(|(link, share)| share.rate / sums[link]);
            shares = self.share_by(flows, &Vec::from_iter(weights));
        }
        shares
    }

    /// Weighted max-min fairness: the wire that offers least fixes the rates of its flows, and so on.
    fn share_by(&self, flows: &[&Flow], weights: &[f64]) -> Vec<Share> {
        let mut shares = vec![Share::default(); flows.len()];
        let mut room: Vec<_> = self.wires.iter().map(|wire| wire.rate).collect();
        let mut open: Vec<_> = (0..flows.len()).filter(|&it| !flows[it].is_stuck).collect();
        while !open.is_empty() {
            let mut users = vec![0.0; room.len()];
            for &index in &open {
                (flows[index].wires.iter()).for_each(|&wire| users[wire] += weights[index]);
            }
            let offers: Vec<_> = room.iter().zip(&users).map(|(a, b)| a / b).collect();
            let least = offers.iter().copied().fold(f64::INFINITY, f64::min);
            open.retain(|&index| {
                let (wires, rate) = (flows[index].wires, least * weights[index]);
                let Some(hop) = wires.iter().position(|&it| offers[it] <= least * 1.000_001) else {
                    return true;
                };
                // The sender's own queues hold it back without loss.
                let rivals = if hop < 2 { 0.0 } else { users[wires[hop]] };
                let loss = self.loss_of(flows[index]) + OVERFLOW_LOSS * rivals;
                shares[index] = Share { rate, loss };
                (wires.iter()).for_each(|&wire| room[wire] = (room[wire] - rate).max(1.0));
                false
            });
        }
        shares
    }
}
