//! Checks every route to a peer, where a link checks only as many as it needs.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use super::Peer;
use crate::error::Error;
use crate::protocol::message::Message;
use crate::protocol::route::{Candidate, Route};
use crate::protocol::route_table::RouteTable;

/// The peer's checks of us block threads of ours too, and both must fit.
const CHECKS_AT_ONCE: usize = 48;

impl Peer {
    /// The outcomes are in the route table.
    pub async fn probe_all(self: &Arc<Self>) {
        let all = |route_table: &RouteTable| {
            route_table
                .entries()
                .iter()
                .map(|it| it.candidate)
                .collect()
        };
        self.check_each(self.with_route_table(all)).await;
        // A job would try again too, so one lost packet must not condemn a NIC.
        self.check_each(self.with_route_table(routes_of_idle_nics))
            .await;
    }

    /// The likeliest go first, in case time runs out.
    async fn check_each(self: &Arc<Self>, mut due: Vec<Candidate>) {
        if !self.with_route_table(RouteTable::may_intrude) {
            for candidate in due.extract_if(.., |candidate| candidate.is_intrusive) {
                let cause = "it is not probed, since a strict rp_filter drops what arrives on a \
                             second NIC in one subnet";
                self.distrust(&candidate.route, Error::path(cause));
            }
        }
        due.sort_by_key(|candidate| (candidate.penalty, Reverse(candidate.nearness)));
        let (mut due, mut under_way) = (due.into_iter(), Vec::<Route>::new());
        loop {
            let changed = self.changed.listen();
            for Candidate { route, .. } in due.by_ref().take(CHECKS_AT_ONCE - under_way.len()) {
                self.start_probe(route, None);
                under_way.push(route);
            }
            if under_way.is_empty() {
                return;
            }
            let is_over = |route: &mut Route| {
                self.with_route_table(|route_table| {
                    route_table.entry(route).is_none_or(|it| it.probe.is_none())
                })
            };
            let over: Vec<_> = under_way.extract_if(.., is_over).collect();
            if over.is_empty() {
                changed.await;
            }
            // A large fabric has more routes than a peer session may have control paths.
            for route in over.into_iter().filter(Route::is_rdma) {
                (self.session).discard_paths(|path| path.route == Some(route));
                self.session.send(&Message::Retire(route));
            }
        }
    }
}

fn routes_of_idle_nics(route_table: &RouteTable) -> Vec<Candidate> {
    let working = route_table
        .entries()
        .iter()
        .filter(|entry| entry.record.works());
    let (senders, receivers): (HashSet<_>, HashSet<_>) = working
        .map(|entry| (entry.route().from.nic, entry.route().to.nic))
        .unzip();
    let candidates = route_table.entries().iter().map(|entry| entry.candidate);
    candidates
        .filter(|it| !senders.contains(&it.route.from.nic) || !receivers.contains(&it.route.to.nic))
        .collect()
}
