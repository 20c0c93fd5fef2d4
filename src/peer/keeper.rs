//! The sender's upkeep of a relation: its atlas follows the cards, failed routes are tried again,
//! and standbys have lifelines.

use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use futures_lite::{FutureExt, future};

use super::Peer;
use crate::error::{Error, Result};
use crate::protocol::atlas::Atlas;
use crate::protocol::card::Card;
use crate::protocol::message::Message;
use crate::protocol::route::{self, Candidate, Route};

/// Without netlink, how often the kernel's routes are looked up again while some route is missed.
const SURVEY_INTERVAL: Duration = Duration::from_secs(2);
/// After this much work on surveys, the process makes none for as long again. One event starts a
/// survey of every peer, on the thread that also has to fail their links over.
const SURVEY_SLICE: Duration = Duration::from_millis(2);
/// Bounds the work of a relation whose routes change all the time.
const MIN_PAUSE: Duration = Duration::from_millis(10);

impl Peer {
    /// Returns when the relation is over.
    pub(super) async fn keep(self: Arc<Self>) {
        let mail = async {
            while let Some(message) = self.relation.next_message().await {
                let (Message::Probing { number } | Message::Probed { number, .. }) = message else {
                    self.relation
                        .break_off(Error::violation("a sender's message"));
                    continue;
                };
                if let Some(probe) = self.chart.lock().probes.get(&number) {
                    let _ = probe.unbounded_send(message);
                }
            }
        };
        let upkeep = self
            .follow_cards()
            .or(self.clone().keep_in_touch())
            .or(self.keep_sentinel())
            .or(self.tend_routes());
        mail.or(upkeep).await;
    }

    /// Also follows the kernel's routes, on which the candidates depend as much.
    async fn follow_cards(&self) {
        let base = &self.relation.base;
        let mut rerouted = base.network.rerouted.listen();
        let mut is_stale = false;
        loop {
            let changed = self.relation.changed.listen();
            let known = self.chart.lock().cards.as_ref().map(identity);
            is_stale |= self.relation.cards().as_ref().map(identity) != known;
            if is_stale && self.survey_in_turn().await.is_err() {
                base.runtime.sleep(SURVEY_INTERVAL / 10).await;
                continue;
            }
            let is_rerouted = async {
                (&mut rerouted).await;
                true
            };
            let is_not = async {
                changed.await;
                false
            };
            is_stale = is_rerouted.or(is_not).await;
            if is_stale {
                rerouted = base.network.rerouted.listen();
            }
        }
    }

    async fn survey_in_turn(&self) -> Result<()> {
        let base = &self.relation.base;
        let turn = base.network.lookup_turn.lock();
        let mut spent = turn.or(self.follow_cards_without_lookups()).await;
        let began = Instant::now();
        let outcome = self.survey();
        *spent += began.elapsed();
        if *spent >= SURVEY_SLICE {
            *spent = Duration::ZERO;
            base.runtime.sleep(SURVEY_SLICE).await;
        }
        outcome
    }

    /// Applies each new card with the sources that are known, so that links leave a failed NIC
    /// without waiting for their peer's turn. It never returns.
    async fn follow_cards_without_lookups<T>(&self) -> T {
        loop {
            let changed = self.relation.changed.listen();
            let known = self.chart.lock().cards.as_ref().map(identity);
            // The first survey is left to `introduce`, which waits for no turn.
            if let Some(cards) = self.relation.cards()
                && known.is_some_and(|known| known != identity(&cards))
            {
                let (ours, theirs) = &cards;
                let candidates = self.with_atlas(|atlas| {
                    route::candidates(ours, theirs, |ip| atlas.known_sources(ip, ours))
                });
                self.update_atlas(candidates, cards);
            }
            changed.await;
        }
    }

    /// Brings the atlas up to date. It fails if the kernel could not be asked.
    pub(super) fn survey(&self) -> Result<()> {
        let Some((ours, theirs)) = self.relation.cards() else {
            return Ok(());
        };
        let mut failure = None;
        let sources_for = |ip| match self.relation.base.network.sources(ip) {
            Ok(sources) => sources.iter().map(|(source, _)| *source).collect(),
            Err(cause) => {
                failure = Some(cause);
                Vec::new()
            }
        };
        let candidates = route::candidates(&ours, &theirs, sources_for);
        if let Some(cause) = failure {
            return Err(Error::os("look up a route", cause));
        }
        self.update_atlas(candidates, (ours, theirs));
        Ok(())
    }

    fn update_atlas(&self, candidates: Vec<Candidate>, (ours, theirs): (Arc<Card>, Arc<Card>)) {
        warn_of_shared_subnet(&ours, &theirs, false);
        let absence = |route: &Route| {
            let absence = route.absence(&ours, &theirs);
            Error::path(absence.unwrap_or("the kernel no longer has that route".into()))
        };
        let mut chart = self.chart.lock();
        chart.atlas.update(candidates, absence, Instant::now());
        let cards = (ours, theirs);
        if chart.cards.as_ref().map(identity) != Some(identity(&cards)) {
            (chart.cards, chart.evictions) = (Some(cards), None);
        }
        drop(chart);
        self.tell_links();
    }

    async fn tend_routes(self: &Arc<Self>) {
        let (relation, runtime) = (&self.relation, &self.relation.base.runtime);
        let mut surveyed = Instant::now();
        loop {
            let changed = self.changed.listen().or(relation.changed.listen());
            let now = Instant::now();
            // A route whose hold is over gets no further check that would tell of it.
            self.mind_shift();
            let mut checks = self.prune(now);
            checks.sort_by_key(|(due, _)| *due);
            let must_poll = !checks.is_empty() && !relation.base.network.hears_of_changes();
            if must_poll && now >= surveyed + SURVEY_INTERVAL {
                surveyed = now;
                let _ = self.survey();
            }
            if self.with_atlas(Atlas::link_local_fails)
                && let Some((ours, theirs)) = relation.cards()
            {
                warn_of_shared_subnet(&ours, &theirs, true);
            }
            let waiting = checks.split_off(checks.partition_point(|(due, _)| *due <= now));
            let (next, mut crowded_out) = (waiting.first().map(|(due, _)| *due), None);
            for (_, route) in checks {
                let is_long_shot = self.with_atlas(|atlas| {
                    let record = atlas.entry(&route).map(|entry| &entry.record);
                    record.is_some_and(|record| record.was_tried() && !record.has_worked)
                });
                let permit = match is_long_shot {
                    true => relation.base.long_shots.try_acquire_arc(),
                    false => Some(relation.base.repairs.acquire_arc().await),
                };
                match permit {
                    Some(permit) => self.start_check(route, Some(permit)),
                    None => crowded_out = crowded_out.or(Some(route)),
                }
            }
            runtime.sleep(MIN_PAUSE).await;
            let changed = changed.or(async {
                let Some(route) = crowded_out else {
                    return future::pending().await;
                };
                self.start_check(route, Some(relation.base.long_shots.acquire_arc().await));
            });
            match next {
                Some(due) => _ = runtime.before(due, changed).await,
                None => changed.await,
            }
        }
    }

    /// Ends the lifelines that are not worth keeping. Returns the checks to make, and when.
    fn prune(&self, now: Instant) -> Vec<(Instant, Route)> {
        let (chart, relation) = (self.chart.lock(), &self.relation);
        if chart.wishes.is_empty() {
            return Vec::new();
        }
        let has_lifeline = |route: &Route| relation.line_of(route).is_some();
        let upkeep = chart.atlas.upkeep(
            chart.wishes.keys(),
            self.standbys.is_some(),
            has_lifeline,
            now,
        );
        let entry = |route: &Route| chart.atlas.entry(route);
        let is_sound = |route: &Route| {
            !route.is_rdma()
                && has_lifeline(route)
                && entry(route).is_some_and(|it| it.record.works())
        };
        let (newest_stream, has_sound_tcp) =
            (relation.newest_stream(), upkeep.kept.iter().any(is_sound));
        let discarded = relation.discard_lines(|line| match line.route {
            // The newest may be there because the others are silent.
            _ if Some(line.id) == newest_stream && (line.route.is_none() || !has_sound_tcp) => {
                false
            }
            None => true,
            Some(route) => {
                !upkeep.kept.contains(&route) && entry(&route).is_none_or(|it| it.check.is_none())
            }
        });
        for route in discarded.into_iter().filter(Route::is_rdma) {
            relation.send(&Message::Retire(route));
        }
        upkeep.checks
    }
}

/// Warns once in the life of the process, since the hosts of a cluster are configured alike.
fn warn_of_shared_subnet(ours: &Card, theirs: &Card, link_local_fails: bool) {
    static WARNED: Once = Once::new();
    // Traffic within a host passes no NIC.
    if WARNED.is_completed() || (&ours.host, &ours.machine) == (&theirs.host, &theirs.machine) {
        return;
    }
    for (card, peer) in [(ours, theirs), (theirs, ours)] {
        if let Some(trouble) = card.subnet_trouble(peer, link_local_fails) {
            WARNED.call_once(|| log::warn!("on {}, {trouble}", card.host));
        }
    }
}

fn identity((ours, theirs): &(Arc<Card>, Arc<Card>)) -> [usize; 2] {
    [ours, theirs].map(|card| Arc::as_ptr(card).addr())
}
