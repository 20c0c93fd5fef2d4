//! Hosts, their ranks and links, the job that they run, and the clock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::driver::{Job, Peer};
use super::fabric::{Fabric, Flow, Transport, Wire};
use crate::link::{SendMachine, SteeringContext, tick_length};
use crate::message::{Epoch, NicTraffic};
use crate::route::Route;
use crate::tests::random::Random;

const TICK: Duration = Duration::from_millis(50);
/// What NCCL keeps in flight on a link for large messages.
pub const FULL_WINDOW: f64 = 4e6;

/// The hosts are alike, and any NIC reaches any other.
#[derive(Clone, Debug)]
pub struct Layout {
    pub transport: Transport,
    pub hosts: usize,
    pub nics: u8,
    /// The NIC of each rank of a host.
    pub ranks: Vec<u8>,
    /// For each link of a rank, its host and that of the same rank that it sends to.
    pub links: Vec<(usize, usize)>,
    /// The rate of each spine, as a multiple of a NIC's. Every flow crosses one, by chance.
    pub spines: Vec<f64>,
}

/// What the links that take part have to send.
#[derive(Clone, Copy, Debug)]
pub enum Traffic {
    /// Each link sends as fast as it can.
    Saturated,
    /// Each link sends `bytes`, and waits for all the others. After `steps` of those, the ranks compute
    /// for about `compute` seconds.
    Lockstep {
        bytes: f64,
        steps: u32,
        compute: f64,
    },
}

/// What happened in some time.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The mean rate of the slowest link that took part.
    pub slowest: f64,
    /// The migrations of the link that made most.
    pub most_migrations: u32,
    /// The trials that were made of a standby, of a link's own rail, and of more flows.
    pub leaves: u32,
    pub returns: u32,
    pub spreads: u32,
    /// The migrations to other routes that the user was warned of.
    pub moves: u32,
    /// Those of the link that made most.
    pub most_moves: u32,
}

pub struct Link {
    pub machine: SendMachine,
    pub process: usize,
    pub peer: usize,
    pub hosts: (usize, usize),
    /// The NIC that NCCL gave the link, and whether the link has ever been on another.
    pub home: u8,
    pub has_left_home: bool,
    /// The rails in use, and those that are being opened.
    pub routes: Vec<Route>,
    pub next: (Epoch, Vec<Route>),
    /// The flow of each rail. There are none in the middle of a migration.
    pub flows: Vec<Flow>,
    pub takes_part: bool,
    pub unsent: f64,
    pub needs_tick: bool,
    /// When the sender last read its own counters, which it does at the end of a window.
    pub counted: f64,
    pub migrations: u32,
    pub moves: u32,
    rate: f64,
    delivered: f64,
}

pub struct Cluster {
    pub layout: Layout,
    pub random: Random,
    pub origin: Instant,
    /// The seconds since `origin`, as all times here are.
    pub time: f64,
    pub links: Vec<Link>,
    pub peers: Vec<Peer>,
    pub fabric: Fabric,
    pub report: Report,
    /// The bytes that a link has in flight.
    pub window: f64,
    /// The rate at which each receiver reads, if that is the limit.
    pub reading_rate: Option<f64>,
    /// The seconds that a receiver's messages wait in a queue on the way back.
    pub return_delay: f64,
    /// That queue is empty whenever a window ends, which can happen if it fills in bursts.
    pub return_queue_runs_empty: bool,
    /// The seconds that a receiver needs to read its NICs' counters.
    pub counting_time: f64,
    /// The time that distance adds to each round trip, and that queues in the network add to it.
    pub distance: Duration,
    pub queueing: Duration,
    pub is_paused: bool,
    /// What is under way within a host, and across the fabric.
    pub jobs: [VecDeque<(f64, Job)>; 2],
    /// No machine and no route table has a timer before this time.
    pub next_timeout: f64,
    /// The links' flows or their work have changed, and so do their rates.
    pub has_changed: bool,
    /// When the watchdog of each process ticks next, and the number of that tick.
    ticks: Vec<(f64, u32)>,
    /// The bytes that each wire has carried for flows that are gone.
    carried: Vec<f64>,
    traffic: Traffic,
    steps_done: u32,
    /// When the next step begins. It is infinite during a step.
    next_step: f64,
}

impl Link {
    fn is_away(&self) -> bool {
        [self.routes[0].from.nic, self.routes[0].to.nic] != [Some(self.home); 2]
    }
}

impl Cluster {
    pub fn new(layout: Layout, mut random: Random) -> Self {
        let (origin, ranks) = (crate::tests::origin(), layout.ranks.len());
        let system_time = Duration::from_millis(random.below(1 << 30) as u64);
        let context = |_| {
            // The hosts' clocks differ a little.
            let system_time = system_time + Duration::from_millis(random.below(10) as u64);
            Arc::new(SteeringContext::new(origin, system_time, true))
        };
        let contexts: Vec<_> = (0..layout.hosts * ranks).map(context).collect();
        let (mut links, mut peers) = (Vec::new(), Vec::<Peer>::new());
        for (rank, &home) in layout.ranks.iter().enumerate() {
            for (at, &hosts) in layout.links.iter().enumerate() {
                if at == 0 || layout.links[at - 1] != hosts {
                    peers.push(Peer::new(&layout, hosts, origin));
                }
                let process = hosts.0 * ranks + rank;
                links.push(Link {
                    machine: layout.new_machine(home, contexts[process].clone(), origin),
                    process,
                    peer: peers.len() - 1,
                    hosts,
                    home,
                    has_left_home: false,
                    routes: Vec::new(),
                    next: Default::default(),
                    flows: Vec::new(),
                    takes_part: true,
                    unsent: 0.0,
                    needs_tick: false,
                    counted: f64::NEG_INFINITY,
                    migrations: 0,
                    moves: 0,
                    rate: 0.0,
                    delivered: 0.0,
                });
            }
        }
        let wires = layout.own_wire(links.len());
        let mut cluster = Self {
            fabric: Fabric::new(wires, layout.transport),
            ticks: (contexts.iter().map(|_| (0.0, random.bits() as u32 / 2))).collect(),
            layout,
            random,
            origin,
            time: 0.0,
            links,
            peers,
            report: Report::default(),
            window: FULL_WINDOW,
            reading_rate: None,
            return_delay: 0.0,
            return_queue_runs_empty: false,
            counting_time: 0.0,
            distance: Duration::ZERO,
            queueing: Duration::ZERO,
            is_paused: false,
            jobs: Default::default(),
            next_timeout: 0.0,
            has_changed: false,
            carried: vec![0.0; wires],
            traffic: Traffic::Saturated,
            steps_done: 0,
            next_step: f64::INFINITY,
        };
        for (spine, share) in cluster.layout.spines.clone().into_iter().enumerate() {
            cluster.fabric.wire_mut(spine).rate *= share;
        }
        cluster.run(0.1);
        cluster
    }

    /// Starts a phase of the job, in which each link keeps `window` bytes in flight.
    pub fn start(&mut self, traffic: Traffic, window: f64) {
        (self.traffic, self.window, self.next_step) = (traffic, window, self.time);
        let round_trip = 1.5 * self.layout.transport.round_trip().as_secs_f64();
        for link in 0..self.links.len() {
            let limit = self.reading_rate.unwrap_or(window / round_trip);
            self.fabric.wire_mut(self.layout.own_wire(link)).rate = limit;
        }
    }

    /// Gives the switch port of that NIC on every host a share of its rate, and a loss.
    pub fn set_rail(&mut self, nic: u8, share: f64, loss: f64) {
        let rate = share * self.layout.transport.rate();
        for host in 0..self.layout.hosts {
            *self.fabric.wire_mut(self.layout.nic_wires(host, nic)[1]) = Wire { rate, loss };
        }
        self.has_changed = true;
    }

    /// Nothing crosses the fabric for that long, and nothing is lost.
    pub fn pause(&mut self, seconds: f64) {
        (self.is_paused, self.has_changed) = (true, true);
        assert_eq!(self.run(seconds).most_migrations, 0);
        (self.is_paused, self.has_changed) = (false, true);
    }

    pub fn run(&mut self, seconds: f64) -> Report {
        let end = self.time + seconds;
        for link in &mut self.links {
            (link.delivered, link.migrations, link.moves) = (0.0, 0, 0);
        }
        while self.time < end {
            self.follow_traffic();
            let timers = [end, self.next_step, self.next_timeout, self.next_job()];
            let done = (self.links.iter()).map(|it| self.time + it.unsent / it.rate);
            let times = done.chain(timers).chain(self.ticks.iter().map(|it| it.0));
            self.advance_to(times.fold(end, f64::min).max(self.time));
            for process in 0..self.ticks.len() {
                let (due, number) = self.ticks[process];
                if due <= self.time {
                    let length = tick_length(TICK, number).as_secs_f64();
                    self.ticks[process] = (self.time + length, number + 1);
                    self.tick(process);
                }
            }
            self.run_drivers();
        }
        let links = || self.links.iter().filter(|link| link.takes_part);
        let report = Report {
            slowest: links().map(|it| it.delivered).fold(f64::INFINITY, f64::min) / seconds,
            most_migrations: links().map(|it| it.migrations).max().unwrap(),
            moves: links().map(|it| it.moves).sum(),
            most_moves: links().map(|it| it.moves).max().unwrap(),
            ..std::mem::take(&mut self.report)
        };
        if seconds >= 1.0 {
            println!("until {end:.1} s: {report:.0?}");
        }
        report
    }

    /// The mean rate of a link of this job, if each link has `rate` while it sends.
    pub fn rate_at(&self, rate: f64) -> f64 {
        match self.traffic {
            Traffic::Saturated => rate,
            Traffic::Lockstep {
                bytes,
                steps,
                compute,
            } => bytes / (bytes / rate + compute / f64::from(steps)),
        }
    }

    pub fn links_away(&self) -> usize {
        self.links.iter().filter(|link| link.is_away()).count()
    }

    pub fn open_flows(&mut self, index: usize) {
        let (layout, link) = (&self.layout, &mut self.links[index]);
        let flow = |route: &Route| {
            Flow::new([
                layout.own_wire(index),
                layout.nic_wires(link.hosts.0, route.from.nic.unwrap())[0],
                self.random.below(layout.spines.len()),
                layout.nic_wires(link.hosts.1, route.to.nic.unwrap())[1],
            ])
        };
        link.flows = link.routes.iter().map(flow).collect();
        link.has_left_home |= link.is_away();
        self.fabric.forget();
        self.has_changed = true;
    }

    pub fn close_flows(&mut self, index: usize) {
        for flow in self.links[index].flows.drain(..) {
            (flow.wires.iter()).for_each(|&wire| self.carried[wire] += flow.delivered);
        }
        self.fabric.forget();
        self.has_changed = true;
    }

    /// What a NIC has carried for all processes of its host.
    pub fn nic_traffic(&self, host: usize, nic: u8) -> NicTraffic {
        let [sent, received] = self.layout.nic_wires(host, nic).map(|wire| {
            let flows = self.links.iter().flat_map(|link| &link.flows);
            let flows = flows.filter(|flow| flow.wires.contains(&wire));
            (self.carried[wire] + flows.map(|flow| flow.delivered).sum::<f64>()) as u64
        });
        NicTraffic { sent, received }
    }

    /// Begins the next step if it is due, and finds the rates that hold from now on.
    fn follow_traffic(&mut self) {
        if self.next_step <= self.time {
            let bytes = match self.traffic {
                Traffic::Saturated => 1e18,
                Traffic::Lockstep { bytes, .. } => bytes,
            };
            for link in &mut self.links {
                link.unsent = if link.takes_part { bytes } else { 0.0 };
                link.needs_tick |= link.takes_part;
            }
            (self.next_step, self.has_changed) = (f64::INFINITY, true);
        }
        if !std::mem::take(&mut self.has_changed) {
            return;
        }
        let is_busy = |link: &Link| link.unsent > 0.0 && !self.is_paused;
        let busy = (self.links.iter()).fold(0, |set, it| set << 1 | u128::from(is_busy(it)));
        let flows = self.links.iter().filter(|it| is_busy(it));
        let mut shares = (self.fabric.shares(busy, flows.flat_map(|it| &it.flows))).iter();
        for link in &mut self.links {
            let is_busy = is_busy(link);
            link.rate = 0.0;
            for flow in link.flows.iter_mut().filter(|_| is_busy) {
                flow.share = *shares.next().unwrap();
                link.rate += flow.share.rate;
            }
        }
    }

    fn advance_to(&mut self, time: f64) {
        let (seconds, mut has_finished) = (time - self.time, false);
        self.time = time;
        for link in self.links.iter_mut().filter(|link| link.rate > 0.0) {
            link.flows.iter_mut().for_each(|flow| flow.advance(seconds));
            link.delivered += link.rate * seconds;
            link.unsent -= link.rate * seconds;
            if link.unsent < link.rate * 1e-7 {
                (link.unsent, has_finished) = (0.0, true);
            }
        }
        self.has_changed |= has_finished;
        if let Traffic::Lockstep { steps, compute, .. } = self.traffic
            && has_finished
            && self.links.iter().all(|link| link.unsent == 0.0)
        {
            self.steps_done = (self.steps_done + 1) % steps;
            let pause = if self.steps_done == 0 { compute } else { 0.0 };
            self.next_step = time + pause * (0.99 + self.random.fraction() / 50.0);
        }
    }
}

/// The wires are numbered: the spines, each NIC's two directions, and each link's own limit.
impl Layout {
    /// The wire from that NIC, and the wire to it.
    fn nic_wires(&self, host: usize, nic: u8) -> [usize; 2] {
        let first = self.spines.len() + 2 * (host * usize::from(self.nics) + usize::from(nic));
        [first, first + 1]
    }

    pub fn own_wire(&self, link: usize) -> usize {
        self.nic_wires(self.hosts, 0)[0] + link
    }
}
