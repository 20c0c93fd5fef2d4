//! The sending side of a relation, which knows the routes and chooses among them for its links.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use async_lock::{Semaphore, SemaphoreGuard, SemaphoreGuardArc};
use event_listener::Event;
use futures_channel::mpsc;
use parking_lot::Mutex;

use super::Relation;
use super::claim::Demand;
use crate::error::{Error, Fault, Result};
use crate::protocol::atlas::{Atlas, Plan, Preference, Quest, Wish};
use crate::protocol::card::Card;
use crate::protocol::handshake::ProcessId;
use crate::protocol::message::Message;
use crate::protocol::route::{Candidate, Route};

/// How often a search looks at the time while checks are under way.
const SEARCH_STEP: Duration = Duration::from_millis(10);
/// Enough to hide the round trips. More would only wake each other, and overrun the peer's backlog.
pub(super) const HANDOVERS_AT_ONCE: usize = 32;

pub struct Peer {
    pub relation: Arc<Relation>,
    pub(super) process: ProcessId,
    pub(super) chart: Mutex<Chart>,
    /// What is known of a route, or what links wish for.
    pub changed: Event,
    /// Of those changes, the few that may move a link: an eviction, or another best route.
    pub shifted: Event,
    set_ups: Semaphore,
    /// Without it, no standby has a lifeline.
    pub(super) standbys: Option<SemaphoreGuardArc>,
    /// One link at a time presents its ticket, until one is let in.
    pub(super) introduction: async_lock::Mutex<()>,
    pub(super) introducers: AtomicUsize,
    next_number: AtomicU64,
    pub(super) since: Instant,
}

#[derive(Default)]
pub(super) struct Chart {
    pub atlas: Atlas,
    /// Those that the atlas was made from.
    pub cards: Option<(Arc<Card>, Arc<Card>)>,
    pub wishes: HashMap<Wish, Demand>,
    /// Of all routes, when the links were last told. `None` once the cards have changed.
    pub evictions: Option<u64>,
    /// The RDMA probes that wait for mail.
    pub probes: HashMap<u64, mpsc::UnboundedSender<Message>>,
}

/// The routes that a link's paths lie on.
pub struct Lease {
    peer: Arc<Peer>,
    pub routes: Vec<Route>,
    evictions: Vec<u64>,
}

impl Peer {
    pub(super) fn new(relation: Arc<Relation>, process: ProcessId) -> Arc<Self> {
        Arc::new(Self {
            standbys: relation.base.permit_for_standbys(),
            relation,
            process,
            chart: Mutex::default(),
            changed: Event::new(),
            shifted: Event::new(),
            set_ups: Semaphore::new(HANDOVERS_AT_ONCE),
            introduction: async_lock::Mutex::new(()),
            introducers: AtomicUsize::new(0),
            next_number: AtomicU64::new(0),
            since: Instant::now(),
        })
    }

    /// For a link or a probe.
    pub fn next_number(&self) -> u64 {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }

    pub async fn turn_to_set_up(&self) -> SemaphoreGuard<'_> {
        self.set_ups.acquire().await
    }

    pub(super) fn tell_links(&self) {
        self.changed.notify(usize::MAX);
        self.mind_shift();
    }

    /// Thousands of links may listen, so a probe that changes nothing for them must not wake them.
    pub(super) fn mind_shift(&self) {
        let (chart, now) = (&mut *self.chart.lock(), Instant::now());
        let entries = chart.atlas.entries().iter();
        let evictions = entries.map(|entry| entry.record.evictions).sum();
        let mut has_shifted = chart.evictions.replace(evictions) != Some(evictions);
        for (wish, demand) in &mut chart.wishes {
            let best = chart.atlas.best_merit(wish, now);
            has_shifted |= demand.best.replace(best) != Some(best);
        }
        if has_shifted {
            self.shifted.notify(usize::MAX);
        }
    }

    pub fn lease(self: &Arc<Self>, lanes: &[Candidate]) -> Lease {
        let routes: Vec<_> = lanes.iter().map(|lane| lane.route).collect();
        let atlas = &mut self.chart.lock().atlas;
        let evictions = routes.iter().map(|route| {
            atlas.entry_mut(route).map_or(u64::MAX, |entry| {
                entry.users += 1;
                entry.record.evictions
            })
        });
        Lease {
            peer: self.clone(),
            evictions: evictions.collect(),
            routes,
        }
    }

    /// Finds lanes that have just been shown to work, however long that takes. Each time that all
    /// routes have failed it calls `when_stranded`, whose error ends the search. `None` if only
    /// shunned routes are left.
    pub async fn search(
        self: &Arc<Self>,
        quest: &Quest,
        mut when_stranded: impl FnMut() -> Result<()>,
    ) -> Result<Option<Vec<Candidate>>> {
        loop {
            let (changed, now) = (self.changed.listen(), Instant::now());
            let plan = self.chart.lock().atlas.plan(quest, now);
            match plan {
                Plan::Ready(lanes) => return Ok(Some(lanes)),
                Plan::Wait { hopeless: true, .. } if !quest.shunned.is_empty() => return Ok(None),
                Plan::Wait { hopeless: true, .. } => {
                    when_stranded()?;
                    changed.await;
                }
                Plan::Wait { check, needed, .. } => {
                    for (position, route) in check.into_iter().enumerate() {
                        if position < needed {
                            self.start_check(route, None);
                        } else if let Some(permit) =
                            self.relation.base.speculations.try_acquire_arc()
                        {
                            self.start_check(route, Some(permit));
                        }
                    }
                    // A stopped peer may keep us here for hours.
                    let step = SEARCH_STEP.max((now - quest.began) / 16);
                    let step = step.min(quest.patience / 4).max(SEARCH_STEP);
                    self.relation.base.runtime.within(step, changed).await;
                }
            }
        }
    }

    pub fn with_atlas<T>(&self, look: impl FnOnce(&Atlas) -> T) -> T {
        look(&self.chart.lock().atlas)
    }

    /// Tells every link on that route to leave it.
    pub fn evict(&self, route: &Route, cause: Error) {
        if let Some(entry) = self.chart.lock().atlas.entry_mut(route) {
            entry.record.evict(cause, Instant::now());
        }
        self.tell_links();
    }

    /// Keeps links from choosing that route until it has been checked again.
    pub fn distrust(&self, route: &Route, cause: Error) {
        if let Some(entry) = self.chart.lock().atlas.entry_mut(route) {
            entry.record.fail(cause, Instant::now());
        }
        self.tell_links();
    }

    /// Whether the route has not answered `since` then, and has failed or kept a check waiting for
    /// `time`.
    pub fn is_silent(&self, route: &Route, since: Instant, time: Duration) -> bool {
        self.chart.lock().atlas.entry(route).is_none_or(|entry| {
            let silent_since = entry.check.and_then(|check| check.silent_since);
            let is_late = silent_since.is_some_and(|since| since.elapsed() >= time);
            !entry.record.was_checked_after(since) && (is_late || !entry.record.works())
        })
    }

    /// The error of a link that has no route for a reason that waiting cannot cure.
    pub fn lasting_failure(&self, wish: &Wish, since: Instant) -> Option<Error> {
        let chart = self.chart.lock();
        let (ours, theirs) = chart.cards.as_ref()?;
        let fault = match chart.atlas.has_candidates(wish) {
            _ if ours.awaits_a_nic() || theirs.awaits_a_nic() => return None,
            true => chart.atlas.lasting_failure(wish, since)?.fault(),
            false if wish.takes_tcp => return None,
            false => Fault::Usage,
        };
        let host = theirs.host.clone();
        drop(chart);
        Some(Error::cannot_link(fault, &host, &self.explain(wish)))
    }

    /// Whether a link on `routes` would leave out a NIC that NCCL chose, at a loss.
    pub fn bypasses_a_nic(&self, wish: &Wish, routes: &[Route]) -> bool {
        let chart = self.chart.lock();
        let cards = chart.cards.as_ref();
        cards.is_some_and(|(ours, theirs)| {
            chart.atlas.bypassed(wish, routes, (ours, theirs)).is_some()
        })
    }

    /// Names that NIC, and says why it is left out.
    pub fn explain_bypass(&self, wish: &Wish, routes: &[Route]) -> Option<String> {
        let chart = self.chart.lock();
        let (ours, theirs) = chart.cards.as_ref()?;
        let bypassed = chart.atlas.bypassed(wish, routes, (ours, theirs))?;
        Some(format!(
            "{} on {}, which NCCL chose: {}",
            bypassed.card.nic(bypassed.nic)?.name,
            bypassed.card.host,
            bypassed.cause(|route| route.describe(ours, theirs), Instant::now())
        ))
    }

    /// Why shared memory is not to be had, if the peer is on this machine.
    pub fn explain_local(&self) -> Option<Error> {
        self.with_atlas(|atlas| atlas.local_failure().cloned())
    }

    pub fn explain_rdma(&self, wish: &Wish) -> String {
        self.history(&Wish {
            takes_tcp: false,
            shared_memory: Preference::Never,
            ..*wish
        })
    }

    /// Why a link with that wish has no path.
    pub fn explain(&self, wish: &Wish) -> String {
        let (history, cards) = (self.history(wish), self.relation.cards());
        let ban = match cards.filter(|_| !wish.takes_tcp) {
            None => return history,
            Some((a, b)) if !a.allowed.tcp || !b.allowed.tcp => "BRAID_TRANSPORTS",
            Some((a, b))
                if [a.fallback_limit, b.fallback_limit].contains(&Some(Duration::ZERO)) =>
            {
                "BRAID_FALLBACK_LIMIT=0"
            }
            Some(_) => "GPU memory that cannot be staged, or the caller's choice of transport,",
        };
        format!("{history}; {ban} rules out TCP")
    }

    /// Each route that was tried with its history, and each NIC that offers none.
    fn history(&self, wish: &Wish) -> String {
        let chart = self.chart.lock();
        let Some((ours, theirs)) = &chart.cards else {
            return "it has not told its addresses".into();
        };
        let name = |route: &Route| route.describe(ours, theirs);
        let mut lines = chart.atlas.explain(wish, name, Instant::now());
        for card in [ours, theirs] {
            let problems = card
                .nics
                .iter()
                .filter_map(|nic| nic.addresses.as_ref().err());
            for problem in problems.map(|it| format!("on {}, {}", card.host, it.reason())) {
                if !lines.iter().any(|line| line.contains(&problem)) {
                    lines.push(problem);
                }
            }
        }
        if ours.has_rdma() && theirs.has_rdma() && !ours.shares_rdma_fabric_with(theirs) {
            lines.push("one host is on InfiniBand and the other on RoCE; see NCCL_IB_HCA".into());
        }
        match lines.is_empty() {
            true => "the two hosts have no pair of addresses of one kind".into(),
            false => lines.join("; "),
        }
    }
}

impl Lease {
    /// Why one of its routes is to be left, if one is.
    pub fn eviction(&self) -> Option<Error> {
        let atlas = &self.peer.chart.lock().atlas;
        let mut leased = self.routes.iter().zip(&self.evictions);
        leased.find_map(|(route, &evictions)| {
            let entry = atlas.entry(route)?;
            let is_over = entry.record.evictions != evictions || !entry.is_present();
            entry.record.last_error().filter(|_| is_over).cloned()
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let atlas = &mut self.peer.chart.lock().atlas;
        for route in &self.routes {
            if let Some(entry) = atlas.entry_mut(route) {
                entry.users = entry.users.saturating_sub(1);
            }
        }
    }
}
