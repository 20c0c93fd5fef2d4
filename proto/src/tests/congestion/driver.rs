//! Carries out the actions of each [`SendMachine`]. The receiver agrees to everything, and every
//! probe is answered.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cluster::{Cluster, Layout, Link};
use super::fabric::Transport;
use crate::Countdown;
use crate::error::Error;
use crate::info::{Fabric, Nic, PeerInfo};
use crate::link::{
    Action, Config, Event, Machine, NegotiatedParams, Notice, PathStatus, PeerStatus, Routes,
    SendAction, SendEvent, SendMachine, SendPaths, SteeringContext, TrialKind,
};
use crate::message::{Acceptance, LinkMessage, NicCounts};
use crate::route::{Binding, NicSet, Route, Source, are_on_same_routes, candidates};
use crate::route_table::{PendingProbe, Preference, RouteConstraints, RouteTable};
use crate::tests::hosts::{info, nic};
use crate::tests::random::is_replaying;

/// The seconds that each step of a migration takes, and each probe.
const LATENCY: f64 = 0.001;

/// The routes from one process to another.
pub struct Peer {
    table: RouteTable,
    infos: [PeerInfo; 2],
    next_maintenance: f64,
}

pub enum Job {
    /// An event for that link.
    Tell(usize, Event<SendEvent>),
    /// The answer to a probe of that peer.
    Answer(usize, Route),
}

impl Layout {
    pub fn new_machine(
        &self,
        home: u8,
        context: Arc<SteeringContext>,
        now: Instant,
    ) -> SendMachine {
        let (device, peer_timeout) = (NicSet::from_iter([home]), Duration::from_secs(60));
        let config = Config {
            eager_budget: Default::default(),
            host: "the peer".into(),
            peer_timeout,
            path_timeout: Duration::from_millis(500),
            leaves_silent_paths: true,
            params: NegotiatedParams::of(&self.info(0), &self.info(1)),
        };
        let constraints = RouteConstraints {
            from: device,
            to: device,
            standbys: Default::default(),
            avoided: Default::default(),
            is_pinned: false,
            takes_rdma: true,
            takes_tcp: true,
            class: 0,
            shared_memory: Preference::Never,
        };
        let limit = Countdown::new(peer_timeout);
        SendMachine::new(now, config, constraints, limit, context)
    }

    fn info(&self, host: usize) -> PeerInfo {
        let fabric = match self.transport {
            Transport::Tcp => Fabric::Ip,
            Transport::Rdma => Fabric::RoCE,
        };
        let nics = (0..self.nics).map(|rail| Nic {
            megabits: Some(self.transport.megabits()),
            ..nic(fabric, &[&format!("10.{rail}.{host}.1")])
        });
        PeerInfo {
            machine: host.to_string(),
            ..info(nics)
        }
    }
}

impl Peer {
    pub fn new(layout: &Layout, hosts: (usize, usize), now: Instant) -> Self {
        let infos = [layout.info(hosts.0), layout.info(hosts.1)];
        let sources = |_| {
            let ips = infos[0].route_ends(Fabric::Ip).map(|(end, _)| end.ip);
            let binding = Binding::Address;
            ips.map(|ip| Source { ip, binding }).collect()
        };
        let (mut table, offered) = (
            RouteTable::default(),
            candidates(&infos[0], &infos[1], sources),
        );
        table.update(offered, |_| Error::path("it is gone"), now);
        Self {
            table,
            infos,
            next_maintenance: f64::INFINITY,
        }
    }

    fn routes(&mut self) -> Routes<'_> {
        Routes {
            table: &mut self.table,
            infos: Some((&self.infos[0], &self.infos[1])),
        }
    }
}

impl Cluster {
    /// Moves the hosts apart. Each link then keeps only `in_flight` bytes on the wire.
    pub fn set_distance(&mut self, distance: Duration, in_flight: f64) {
        self.distance = distance;
        for peer in &mut self.peers {
            peer.table.round_trips.record(None, distance);
        }
        for link in 0..self.links.len() {
            let wire = self.fabric.wire_mut(self.layout.own_wire(link));
            wire.rate = in_flight / distance.as_secs_f64();
        }
    }

    pub fn tick(&mut self, process: usize) {
        for index in 0..self.links.len() {
            if self.links[index].process == process && self.links[index].needs_tick {
                self.tick_link(index);
                self.drive(index);
            }
        }
    }

    pub fn next_job(&self) -> f64 {
        let queues = &self.jobs[..2 - usize::from(self.is_paused)];
        let firsts = queues.iter().filter_map(|jobs| jobs.front());
        firsts.map(|job| job.0).fold(f64::INFINITY, f64::min)
    }

    /// Finishes the jobs and runs the timers that are due.
    pub fn run_drivers(&mut self) {
        for queue in 0..2 - usize::from(self.is_paused) {
            while self.jobs[queue].front().is_some_and(|it| it.0 <= self.time) {
                match self.jobs[queue].pop_front().unwrap().1 {
                    Job::Tell(index, event) => self.tell(index, event),
                    Job::Answer(peer, route) => {
                        let now = self.now();
                        (self.peers[peer].table).finish_probe(&route, now, Ok(()), now);
                        self.announce_routes(peer);
                    }
                }
            }
        }
        if self.next_timeout <= self.time {
            self.next_timeout = f64::INFINITY;
            (0..self.links.len()).for_each(|index| self.drive(index));
            (0..self.peers.len()).for_each(|peer| self.maintain_routes(peer));
        }
    }

    fn now(&self) -> Instant {
        self.origin + Duration::from_secs_f64(self.time)
    }

    /// The time at which `instant` has surely come, despite rounding.
    fn time_of(&self, instant: Instant) -> f64 {
        (instant - self.origin).as_secs_f64() + 1e-6
    }

    fn tick_link(&mut self, index: usize) {
        let (now, transport) = (self.now(), self.layout.transport);
        let (link, mut paths) = (&mut self.links[index], PathStatus::default());
        let mut queued = link.unsent.min(self.window) / link.flows.len() as f64;
        // A slow receiver grants late, so an adapter is busy only for its share of the time.
        if let Some(rate) = self.reading_rate.filter(|_| transport == Transport::Rdma)
            && self.random.fraction() > rate / transport.rate()
        {
            queued = 0.0;
        }
        for (rail, flow) in link.flows.iter_mut().enumerate() {
            let reads_slowly = self.reading_rate.is_some();
            let (progress, mut sample) =
                flow.sample(transport, queued as u64, reads_slowly, &mut self.random);
            sample.rail = rail;
            if let Some(tcp) = &mut sample.tcp {
                tcp.round_trip += self.distance;
                tcp.smoothed_round_trip += self.distance + self.queueing;
            }
            paths.data.push((rail, progress));
            paths.flows.push(sample);
        }
        let routes = self.peers[link.peer].routes();
        let is_waiting = (link.machine).handle_tick(now, &paths, PeerStatus::default(), &routes);
        link.needs_tick = is_waiting || link.unsent > 0.0;
        for flow in link.flows.iter_mut().filter(|flow| !flow.is_stuck) {
            if transport == Transport::Rdma && self.fabric.loss_of(flow) > 0.0 {
                (flow.is_stuck, self.has_changed) = (true, true);
                self.fabric.forget();
            }
        }
    }

    fn tell(&mut self, index: usize, event: Event<SendEvent>) {
        let now = self.now();
        self.links[index].machine.handle_event(now, event);
        self.drive(index);
    }

    fn drive(&mut self, index: usize) {
        let now = self.now();
        loop {
            let link = &mut self.links[index];
            if link.machine.poll_timeout().is_some_and(|time| time <= now) {
                let mut routes = self.peers[link.peer].routes();
                (link.machine).handle_timeout(now, PeerStatus::default(), &mut routes);
            }
            match link.machine.poll_action() {
                Some(action) => self.act(index, action),
                None => break,
            }
        }
        let machine = &self.links[index].machine;
        assert!(machine.link().is_open(), "{:?}", machine.link().cause());
        if let Some(time) = machine.poll_timeout() {
            self.next_timeout = self.next_timeout.min(self.time_of(time));
        }
    }

    fn act(&mut self, index: usize, action: Action<SendAction>) {
        let (epoch, peer) = (
            self.links[index].machine.link().epoch(),
            self.links[index].peer,
        );
        let event = match action {
            Action::Send(message) => return self.answer(index, message),
            Action::Fence => {
                self.close_flows(index);
                SendEvent::Fenced(PathStatus::default(), Ok(()))
            }
            Action::Role(SendAction::Probe { route, .. }) => return self.probe(peer, route),
            Action::Role(SendAction::AnnounceRoutes | SendAction::Constrain(_)) => {
                return self.announce_routes(peer);
            }
            Action::Role(SendAction::AcquirePermit(_)) => SendEvent::PermitGranted,
            Action::Role(SendAction::OpenPaths(epoch, rails)) => {
                self.links[index].next = (epoch, rails.iter().map(|rail| rail.route).collect());
                SendEvent::Offered(epoch, Vec::new())
            }
            Action::Role(SendAction::ConnectPaths(_)) => {
                let paths = SendPaths {
                    striping: Default::default(),
                    takes_eager: false,
                };
                SendEvent::PathsReady(self.links[index].next.0, paths)
            }
            Action::Role(SendAction::Activate(_)) => {
                let link = &mut self.links[index];
                link.routes = std::mem::take(&mut link.next.1);
                link.migrations += 1;
                link.needs_tick = true;
                return self.open_flows(index);
            }
            Action::Role(SendAction::CountNics(_)) => {
                self.links[index].counted = self.time;
                SendEvent::NicsCounted(epoch, self.count_nics(index, false))
            }
            Action::Role(SendAction::Tick) => return self.tick_link(index),
            Action::Role(SendAction::Notify(notice)) => return self.note(index, notice),
            _ => return,
        };
        self.jobs[0].push_back((self.time + LATENCY, Job::Tell(index, Event::Role(event))));
    }

    fn answer(&mut self, index: usize, message: LinkMessage) {
        let answer = match message {
            LinkMessage::Propose(proposal) => {
                let acceptance = Acceptance {
                    seen: Default::default(),
                    stages: false,
                    wants_single_socket: false,
                    endpoints: Vec::new(),
                };
                LinkMessage::Answer(proposal.epoch, Ok(acceptance))
            }
            LinkMessage::Commit(epoch, _) => LinkMessage::Resume(epoch, Default::default()),
            LinkMessage::CountNics(epoch, check) => {
                LinkMessage::NicCounts(epoch, check, self.count_nics(index, true))
            }
            LinkMessage::QueryPsn(epoch) => {
                let psns = self.links[index].flows.iter().map(|it| it.packets() + 1);
                LinkMessage::Psns(epoch, psns.collect())
            }
            _ => return,
        };
        let is_empty = self.return_queue_runs_empty && self.links[index].counted == self.time;
        let mut arrival = self.time + LATENCY + if is_empty { 0.0 } else { self.return_delay };
        if let LinkMessage::NicCounts(.., counts) = &answer {
            arrival += counts.counting_time.as_secs_f64();
        }
        let place = self.jobs[1].partition_point(|it| it.0 <= arrival);
        self.jobs[1].insert(place, (arrival, Job::Tell(index, Event::Message(answer))));
    }

    fn count_nics(&self, index: usize, is_at_receiver: bool) -> NicCounts {
        let link = &self.links[index];
        let count = |route: &Route| match is_at_receiver {
            false => Some(self.nic_traffic(link.hosts.0, route.from.nic?)),
            true => Some(self.nic_traffic(link.hosts.1, route.to.nic?)),
        };
        let counting_time = if is_at_receiver {
            self.counting_time
        } else {
            0.0
        };
        NicCounts {
            time: Duration::from_secs_f64(self.time + counting_time),
            counting_time: Duration::from_secs_f64(counting_time),
            rails: link.routes.iter().map(count).collect(),
        }
    }

    fn note(&mut self, index: usize, notice: Notice) {
        let (report, Link { routes, moves, .. }) = (&mut self.report, &mut self.links[index]);
        if is_replaying() {
            let (from, to, flows) = (routes[0].from.nic, routes[0].to.nic, routes.len());
            let what = match &notice {
                Notice::TrialEnded {
                    kind,
                    has_paid,
                    rates,
                    ..
                } => format!("{kind:?} has paid: {has_paid}, {rates:.0?}"),
                other => format!("{:.12}", format!("{other:?}")),
            };
            let time = self.time;
            println!("{time:8.3} link {index} on {from:?} to {to:?} with {flows} flows: {what}");
        }
        match notice {
            Notice::Migrated { left, .. } => {
                *moves += u32::from(!are_on_same_routes(&left, routes));
            }
            Notice::TrialEnded { kind, has_paid, .. } => {
                *moves += u32::from(has_paid && kind != TrialKind::Spread);
                match kind {
                    TrialKind::Leave(_) => report.leaves += 1,
                    TrialKind::Return => report.returns += 1,
                    TrialKind::Spread => report.spreads += 1,
                }
            }
            _ => {}
        }
    }

    fn probe(&mut self, peer: usize, route: Route) {
        let silent_since = self.is_paused.then(|| self.now());
        let entry = self.peers[peer].table.entry_mut(&route).unwrap();
        if entry.probe.is_none() {
            entry.probe = Some(PendingProbe {
                silent_since,
                ..PendingProbe::default()
            });
            self.jobs[1].push_back((self.time + LATENCY, Job::Answer(peer, route)));
        }
    }

    fn announce_routes(&mut self, peer: usize) {
        let time = self.time + LATENCY;
        for index in (0..self.links.len()).filter(|&it| self.links[it].peer == peer) {
            let event = Event::Role(SendEvent::RoutesChanged);
            self.jobs[0].push_back((time, Job::Tell(index, event)));
        }
        let next = &mut self.peers[peer].next_maintenance;
        (*next, self.next_timeout) = (next.min(time), self.next_timeout.min(time));
    }

    fn maintain_routes(&mut self, peer: usize) {
        if self.peers[peer].next_maintenance <= self.time {
            let (now, links) = (self.now(), self.links.iter().filter(|it| it.peer == peer));
            let constraints = links.map(|link| link.machine.constraints());
            let table = &self.peers[peer].table;
            let (due, next) = (table.maintenance(constraints, Some(now), |_| true, now)).due(now);
            due.into_iter().for_each(|route| self.probe(peer, route));
            self.peers[peer].next_maintenance = next.map_or(f64::INFINITY, |it| self.time_of(it));
        }
        self.next_timeout = self.next_timeout.min(self.peers[peer].next_maintenance);
    }
}
