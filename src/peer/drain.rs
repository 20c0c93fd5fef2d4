//! Finds out whether every link would have a path if some of this process's NICs were drained.
//!
//! Only a sender knows its links' routes, so a receiver asks its senders.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_lite::FutureExt;

use super::{Peer, PeerSession, PeerTable};
use crate::protocol::handshake::Side;
use crate::protocol::link::NegotiatedParams;
use crate::protocol::message::Message;
use crate::protocol::route::{NicSet, Route};
use crate::protocol::route_table::RouteTable;
use crate::runtime::until;

/// The time in which one of a link's other routes has to pass a probe.
const PROOF_TIME: Duration = Duration::from_secs(3);
/// A sender that has not answered by then is stopped or cut off.
const ANSWER_TIME: Duration = Duration::from_secs(5);
/// The pause before a probe is started again, if it has failed or the process had no room for it.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

impl PeerTable {
    /// Names each peer that would have no proven path without these NICs, with the reason.
    pub async fn peers_that_need(&self, nics: NicSet) -> Vec<String> {
        let runtime = &self.context.runtime;
        let receivers = self.peers().into_iter().map(|peer| {
            async move {
                let has_path = peer.has_path_without([nics, NicSet::default()]).await;
                peer.session.obstacle_to_drain(Some(has_path))
            }
            .boxed()
        });
        let sessions = self.sessions().into_iter();
        let senders = sessions
            .filter(|it| it.side == Side::Receiving)
            .map(|session| {
                async move { session.obstacle_to_drain(session.ask_sender(nics).await) }.boxed()
            });
        let mut outcomes = runtime.race(receivers.chain(senders));
        let mut obstacles = Vec::new();
        while let Some(outcome) = outcomes.next().await {
            obstacles.extend(outcome);
        }
        obstacles.sort();
        obstacles.dedup();
        obstacles
    }
}

impl Peer {
    pub(super) fn answer_drain_query(self: &Arc<Self>, number: u64, nics: NicSet) {
        let peer = self.clone();
        self.session.spawn("probing a route", async move {
            let has_path = peer.has_path_without([NicSet::default(), nics]).await;
            (peer.session).send(&Message::DrainAnswer { number, has_path });
        });
    }

    /// Whether each kind of link has a route that passes a probe now, and avoids the sender's and
    /// the receiver's NICs that are `drained`.
    async fn has_path_without(self: &Arc<Self>, drained: [NicSet; 2]) -> bool {
        let (began, runtime) = (Instant::now(), &self.session.context.runtime);
        let Some((ours, theirs)) = self.session.infos() else {
            return true;
        };
        let (ours, theirs) = (
            ours.with_drained(drained[0]),
            theirs.with_drained(drained[1]),
        );
        // A link that may stay on TCP only for a while would fail in the middle of the drain.
        let needs_rdma = NegotiatedParams::of(&ours, &theirs)
            .fallback_limit
            .is_some();
        let is_allowed = |route: &Route| {
            route.absence(&ours, &theirs).is_none() && !(needs_rdma && route.transport() == "tcp")
        };
        let choices: Vec<_> = {
            let routing = self.routing.lock();
            let of = |it| routing.route_table.alternatives(it, is_allowed, began);
            routing.constraint_sets.keys().map(of).collect()
        };
        let is_proven = |table: &RouteTable, routes: &[Route]| {
            let mut entries = routes.iter().filter_map(|route| table.entry(route));
            entries.any(|entry| entry.record.was_probed_after(began))
        };
        while began.elapsed() < PROOF_TIME && choices.iter().all(|routes| !routes.is_empty()) {
            let open = choices.iter();
            let mut open = open.filter(|it| !self.with_route_table(|table| is_proven(table, it)));
            let Some(routes) = open.next() else {
                return true;
            };
            // The likeliest route gets a head start, since it nearly always passes.
            let count = if began.elapsed() < RETRY_PAUSE {
                1
            } else {
                routes.len()
            };
            for &route in &routes[..count] {
                self.probe_for_link(route, false);
            }
            runtime.sleep(RETRY_PAUSE).await;
        }
        false
    }
}

impl PeerSession {
    /// `None` if the sender does not answer.
    async fn ask_sender(&self, nics: NicSet) -> Option<bool> {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        if self.state.lock().links.is_empty() {
            return Some(true);
        }
        let number = NEXT_NUMBER.fetch_add(1, Relaxed);
        self.state.lock().drain_answers.insert(number, None);
        scopeguard::defer! { self.state.lock().drain_answers.remove(&number); }
        self.send(&Message::DrainQuery { number, nics });
        let answer = until(&self.changed, || {
            let state = self.state.lock();
            state.drain_answers[&number].or(state.gone.as_ref().map(|_| true))
        });
        self.context.runtime.within(ANSWER_TIME, answer).await
    }

    pub(super) fn on_drain_answer(&self, number: u64, has_path: bool) {
        if let Some(answer) = self.state.lock().drain_answers.get_mut(&number) {
            *answer = Some(has_path);
        }
        self.changed.notify(usize::MAX);
    }

    fn obstacle_to_drain(&self, has_path: Option<bool>) -> Option<String> {
        let peer = self.process().filter(|_| self.gone().is_none())?;
        match has_path {
            Some(true) => None,
            Some(false) => Some(format!("no other path to {peer} works")),
            None => Some(format!("{peer} does not answer")),
        }
    }
}
