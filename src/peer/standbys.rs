//! Proves a peer session's standbys again and again, so that one that has died is known before a
//! link needs it. A standby that works costs one packet on its control path in each period.

use std::sync::Arc;
use std::time::Duration;

use super::control_path::ControlPath;
use super::{Peer, PeerSession};
use crate::protocol::handshake::Side;
use crate::protocol::message::Message;
use crate::protocol::probe_budget::Priority;
use crate::protocol::route::Route;
use crate::protocol::route::round_trips::ANSWER;
use crate::protocol::route_table::{RouteTable, STANDBY_PERIOD};
use crate::runtime::until;
use crate::telemetry::report::EventKind;

/// A standby whose ping has had no answer within this time gets a full probe.
const PING_TIME: Duration = Duration::from_secs(1);

impl Peer {
    /// Never returns. Only the sessions that keep standbys do this, which bounds a process's cost.
    pub(super) async fn prove_standbys(self: &Arc<Self>) {
        let (session, runtime) = (&self.session, &self.session.context.runtime);
        if self.standbys.is_none() {
            return std::future::pending().await;
        }
        loop {
            // Nothing wakes for a peer with no link or no standby.
            let is_due = || {
                let routing = self.routing.lock();
                let has_links = !routing.constraint_sets.is_empty();
                routing
                    .route_table
                    .standbys()
                    .next()
                    .filter(|_| has_links)
                    .map(drop)
            };
            until(&self.standbys_marked, is_due).await;
            runtime.sleep(STANDBY_PERIOD - PING_TIME).await;
            let in_doubt = self.ping_standbys().await;
            if self.routing.lock().constraint_sets.is_empty() {
                continue;
            }
            runtime
                .within(STANDBY_PERIOD, self.probe_standbys(&in_doubt))
                .await;
            // The silence of a whole peer is an outage, which has a warning of its own.
            if session.silent_since().is_none() && session.gone().is_none() {
                let changes = self.routing.lock().route_table.review_standbys();
                for (route, is_lost) in changes {
                    self.announce_standby(route, is_lost);
                }
            }
        }
    }

    /// Returns the standbys that have not answered, or have no control path to ask on.
    async fn ping_standbys(&self) -> Vec<Route> {
        let session = &self.session;
        let standbys: Vec<_> = self.with_route_table(|table| {
            let standbys = table.standbys().filter(|it| it.is_present());
            standbys
                .map(|it| (*it.route(), it.record.works()))
                .collect()
        });
        let ping = |(route, works): (Route, bool)| {
            let path = session.path_on(&route).filter(|_| works);
            path.and_then(|id| session.with_path(id, |path| path.ping_is_due = true));
            (route, path)
        };
        let pinged: Vec<_> = standbys.into_iter().map(ping).collect();
        session.exchange(|_| false);
        let routes: Vec<_> = pinged.iter().map(|(route, _)| *route).collect();
        let time = PING_TIME + ANSWER * session.distance(&routes);
        session.context.runtime.sleep(time).await;
        let is_answered = |id| session.with_path(id, ControlPath::is_answered) == Some(true);
        let unanswered = (pinged.into_iter()).filter(|(_, path)| !path.is_some_and(is_answered));
        unanswered.map(|(route, _)| route).collect()
    }

    /// Returns when the probes have ended.
    async fn probe_standbys(self: &Arc<Self>, routes: &[Route]) {
        for &route in routes {
            let permit = self.session.context.repair_probes.acquire_arc().await;
            self.start_probe(route, Some(Priority::Useful), Some(permit));
        }
        let have_ended = |table: &RouteTable| {
            let mut entries = routes.iter().filter_map(|route| table.entry(route));
            entries.all(|entry| entry.probe.is_none()).then_some(())
        };
        until(&self.changed, || self.with_route_table(have_ended)).await;
    }

    fn announce_standby(&self, route: Route, is_lost: bool) {
        let cause =
            self.with_route_table(|table| table.entry(&route)?.record.last_error().cloned());
        let lost = is_lost.then(|| cause.map_or("it is gone".into(), |it| it.to_string()));
        self.session.send(&Message::Standby { route, is_lost });
        self.session.note_standby(route, lost);
    }
}

impl PeerSession {
    /// Records that a standby has died for the reason in `lost`, or is no longer lost.
    pub(super) fn note_standby(&self, route: Route, lost: Option<String>) {
        self.set_lost_standby(route, lost.is_some());
        let (host, name) = (self.host(), self.describe_with_transport(&[route]));
        let Some(cause) = lost else {
            return log::info!("the standby {name} with {host} is no longer down");
        };
        self.note(EventKind::LostStandby, format!("{name}: {cause}"));
        if self.side == Side::Sending && self.context.should_warn_of_standby(route.from.nic) {
            log::warn!(
                "a standby to {host} is down, so links cannot fail over to it: {name}: {cause}. \
                 Check both NICs' cables and switch ports"
            );
        }
    }
}
