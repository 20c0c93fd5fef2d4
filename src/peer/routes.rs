//! The sending side of a peer session, which keeps the route table that its links choose from.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use async_lock::{Semaphore, SemaphoreGuardArc};
use event_listener::Event;
use futures_channel::mpsc;
use parking_lot::Mutex;

use super::PeerSession;
use crate::error::Error;
use crate::protocol::handshake::ProcessId;
use crate::protocol::info::PeerInfo;
use crate::protocol::link::{Permit, Routes};
use crate::protocol::message::Message;
use crate::protocol::probe_budget::Priority;
use crate::protocol::route::Route;
use crate::protocol::route_table::{RouteConstraints, RouteCost, RouteTable};

/// Concurrent migrations overlap their round trips. More would overrun the peer's listen backlog.
const MIGRATIONS_AT_ONCE: usize = 32;

pub struct Peer {
    pub session: Arc<PeerSession>,
    pub(super) process: ProcessId,
    pub(super) routing: Mutex<Routing>,
    /// Notified whenever the route table or the links' constraints change.
    pub changed: Event,
    /// Notified only for the changes that may move a link at rest: an eviction, or a new best route.
    pub reranked: Event,
    /// Notified when the route table may have got its first standby.
    pub(super) standbys_marked: Event,
    set_ups: Arc<Semaphore>,
    /// Without this permit, no standby route keeps a control path.
    pub(super) standbys: Option<SemaphoreGuardArc>,
    /// One link at a time presents its listener's token, until the peer has accepted one.
    pub(super) handshake_lock: async_lock::Mutex<()>,
    pub(super) connecting_links: AtomicUsize,
    next_number: AtomicU64,
    pub(super) since: Instant,
}

#[derive(Default)]
pub(super) struct Routing {
    pub route_table: RouteTable,
    /// The sender's and the receiver's peer info, which the route table was made from.
    pub infos: Option<(Arc<PeerInfo>, Arc<PeerInfo>)>,
    pub constraint_sets: HashMap<RouteConstraints, Demand>,
    /// The sum of all routes' evictions when the links were last woken. `None` wakes them in any case.
    pub evictions: Option<u64>,
    /// The RDMA probes that wait for a control message.
    pub probes: HashMap<u64, mpsc::UnboundedSender<Message>>,
}

/// What the links with the same constraints share. Each such group has migration permits of its own,
/// so that links that have no route cannot starve links that have one.
pub(super) struct Demand {
    links: usize,
    urgent: Arc<Semaphore>,
    idle: Arc<Semaphore>,
    /// The cost of the best routes when the links were last woken.
    best: Option<RouteCost>,
}

/// While this lives, routes that would serve its constraints better are probed.
pub struct RouteInterest {
    peer: Arc<Peer>,
    constraints: RouteConstraints,
}

impl Peer {
    pub(super) fn new(session: Arc<PeerSession>, process: ProcessId) -> Arc<Self> {
        Arc::new(Self {
            standbys: session.context.permit_for_standbys(),
            session,
            process,
            routing: Mutex::default(),
            changed: Event::new(),
            reranked: Event::new(),
            standbys_marked: Event::new(),
            set_ups: permits(),
            handshake_lock: async_lock::Mutex::new(()),
            connecting_links: AtomicUsize::new(0),
            next_number: AtomicU64::new(0),
            since: Instant::now(),
        })
    }

    /// Numbers a new link or probe.
    pub fn next_number(&self) -> u64 {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }

    pub fn notify_links(&self) {
        self.changed.notify(usize::MAX);
        self.notify_if_reranked();
    }

    /// Thousands of links may listen, so a probe that changes nothing for them must not wake them.
    pub(super) fn notify_if_reranked(&self) {
        let (routing, now) = (&mut *self.routing.lock(), Instant::now());
        let entries = routing.route_table.entries().iter();
        let evictions = entries.map(|entry| entry.record.evictions).sum();
        let mut is_reranked = routing.evictions.replace(evictions) != Some(evictions);
        for (constraints, demand) in &mut routing.constraint_sets {
            let best = routing.route_table.best_cost(constraints, now);
            is_reranked |= demand.best.replace(best) != Some(best);
        }
        if is_reranked {
            self.reranked.notify(usize::MAX);
        }
    }

    pub fn register_interest(self: &Arc<Self>, constraints: RouteConstraints) -> RouteInterest {
        self.session.context.activity.note_set_up();
        let routing = &mut *self.routing.lock();
        routing.route_table.add_class(constraints.class);
        let demand = routing
            .constraint_sets
            .entry(constraints)
            .or_insert_with(|| {
                self.changed.notify(usize::MAX);
                Demand {
                    links: 0,
                    urgent: permits(),
                    idle: permits(),
                    best: None,
                }
            });
        demand.links += 1;
        let peer = self.clone();
        RouteInterest { peer, constraints }
    }

    /// Starts a probe that a link's search asks for, unless the process has too many under way. The
    /// search then asks again.
    pub fn probe_for_link(self: &Arc<Self>, route: Route, is_speculative: bool) {
        if !is_speculative {
            self.start_probe(route, Some(Priority::Needed), None);
        } else if route.is_rdma() {
            self.start_probe(route, Some(Priority::Useful), None);
        } else if let Some(permit) = self.session.context.speculative_probes.try_acquire_arc() {
            self.start_probe(route, None, Some(permit));
        }
    }

    pub fn with_route_table<T>(&self, look: impl FnOnce(&RouteTable) -> T) -> T {
        look(&self.routing.lock().route_table)
    }

    /// Lends the route table to a link, which may hold its own lock meanwhile.
    pub fn with_routes<T>(&self, call: impl FnOnce(&mut Routes) -> T) -> T {
        let silent_nics = self.session.context.rdma_probes.budget.lock().silent_nics();
        let routing = &mut *self.routing.lock();
        routing.route_table.silent_nics = silent_nics;
        let state = self.session.state.lock();
        if routing.route_table.round_trips != state.round_trips {
            routing.route_table.round_trips = state.round_trips.clone();
        }
        drop(state);
        call(&mut Routes {
            table: &mut routing.route_table,
            infos: (routing.infos.as_ref()).map(|(ours, theirs)| (&**ours, &**theirs)),
        })
    }

    /// Keeps links from choosing that route until a probe has crossed it again.
    pub(super) fn distrust(&self, route: &Route, cause: Error) {
        if let Some(entry) = self.routing.lock().route_table.entry_mut(route) {
            entry.record.fail(cause, Instant::now());
        }
        self.notify_links();
    }
}

impl RouteInterest {
    /// The queue in which a link with these constraints waits for that permit.
    pub fn permits(&self, permit: Permit) -> Arc<Semaphore> {
        let demand = &self.peer.routing.lock().constraint_sets[&self.constraints];
        match permit {
            Permit::SetUp => self.peer.set_ups.clone(),
            Permit::Urgent => demand.urgent.clone(),
            Permit::Idle => demand.idle.clone(),
        }
    }
}

impl Drop for RouteInterest {
    fn drop(&mut self) {
        let constraint_sets = &mut self.peer.routing.lock().constraint_sets;
        let demand = constraint_sets.entry(self.constraints);
        demand.and_modify(|it| it.links -= 1);
        constraint_sets.retain(|_, demand| demand.links > 0);
    }
}

fn permits() -> Arc<Semaphore> {
    Arc::new(Semaphore::new(MIGRATIONS_AT_ONCE))
}
