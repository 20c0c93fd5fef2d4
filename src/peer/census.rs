//! Checks every route to a peer, where a link checks only as many as it needs.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use super::Peer;
use crate::error::Error;
use crate::protocol::atlas::Atlas;
use crate::protocol::message::Message;
use crate::protocol::route::{Candidate, Route};

/// The peer's checks of us block threads of ours too, and both must fit.
const CHECKS_AT_ONCE: usize = 48;

impl Peer {
    /// The outcomes are in the atlas.
    pub async fn check_every_route(self: &Arc<Self>) {
        let all = |atlas: &Atlas| atlas.entries().iter().map(|it| it.candidate).collect();
        self.check_each(self.with_atlas(all)).await;
        // A job would try again too, so one lost packet must not condemn a NIC.
        self.check_each(self.with_atlas(routes_of_idle_nics)).await;
    }

    /// The likeliest go first, in case time runs out.
    async fn check_each(self: &Arc<Self>, mut due: Vec<Candidate>) {
        if !self.with_atlas(Atlas::may_intrude) {
            for candidate in due.extract_if(.., |candidate| candidate.is_intrusive) {
                let cause = "it is not probed, since a strict rp_filter drops what arrives on a \
                             second NIC in one subnet";
                self.distrust(&candidate.route, Error::path(cause));
            }
        }
        due.sort_by_key(|candidate| (candidate.demerit, Reverse(candidate.nearness)));
        let (mut due, mut under_way) = (due.into_iter(), Vec::<Route>::new());
        loop {
            let changed = self.changed.listen();
            for Candidate { route, .. } in due.by_ref().take(CHECKS_AT_ONCE - under_way.len()) {
                self.start_check(route, None);
                under_way.push(route);
            }
            if under_way.is_empty() {
                return;
            }
            let is_over = |route: &mut Route| {
                self.with_atlas(|atlas| atlas.entry(route).is_none_or(|it| it.check.is_none()))
            };
            let over: Vec<_> = under_way.extract_if(.., is_over).collect();
            if over.is_empty() {
                changed.await;
            }
            // A large fabric has more routes than a relation may have lifelines.
            for route in over.into_iter().filter(Route::is_rdma) {
                (self.relation).discard_lines(|line| line.route == Some(route));
                self.relation.send(&Message::Retire(route));
            }
        }
    }
}

fn routes_of_idle_nics(atlas: &Atlas) -> Vec<Candidate> {
    let working = atlas.entries().iter().filter(|entry| entry.record.works());
    let (senders, receivers): (HashSet<_>, HashSet<_>) = working
        .map(|entry| (entry.route().from.nic, entry.route().to.nic))
        .unzip();
    let candidates = atlas.entries().iter().map(|entry| entry.candidate);
    candidates
        .filter(|it| !senders.contains(&it.route.from.nic) || !receivers.contains(&it.route.to.nic))
        .collect()
}
