//! A snapshot of one link's state, with the cause of its stall if it has one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::stats::LinkStats;
use crate::peer::PeerSession;
use crate::protocol::info::Fabric;
use crate::protocol::link::{Link, NOTABLE_WAIT, RouteReading};
use crate::protocol::message::BlockedReason;
use crate::protocol::route::Route;
use crate::telemetry::report::Cause;

/// An outage is reported after this time, which exceeds a migration between working paths.
const NOTABLE_OUTAGE: Duration = Duration::from_millis(200);

pub struct LinkSnapshot {
    pub session: Arc<PeerSession>,
    /// The routes in use, or none unless the link is set up and open.
    pub routes: Vec<Route>,
    /// See [`LinkStats::avoided`].
    pub avoided: Vec<Route>,
    pub verdicts: Vec<RouteReading>,
    pub is_connecting: bool,
    /// The peer has left with nothing under way, which is normal at the end of a job.
    pub is_closed: bool,
    pub is_detour: bool,
    pub is_fallback: bool,
    pub is_silent: bool,
    pub stall: Option<(Cause, Instant)>,
    /// The detail of the stall, which is worth making for only one link of many.
    pub explain: Box<dyn FnOnce() -> String + Send>,
}

impl LinkSnapshot {
    /// `blocked_reason` is what holds up a message that both ends have posted.
    pub fn new<A>(
        stats: &LinkStats,
        link: &Link<A>,
        has_requests: bool,
        blocked_reason: Option<BlockedReason>,
        explain: impl FnOnce() -> String + Send + 'static,
    ) -> Self {
        let (session, is_connecting) = (&stats.session, stats.routes.is_empty());
        let is_silent = stats.is_silent(blocked_reason);
        let is_closed = !has_requests && link.has_peer_left();
        let since = is_connecting
            .then_some(stats.opened)
            .or(link.waiting_since());
        let (cause, began) = match link.ended() {
            Some(ended) => (Cause::Failed, since.or(Some(ended)).filter(|_| !is_closed)),
            None if session.is_stopped() => (Cause::PeerStopped, since),
            None if is_connecting => (Cause::Connecting, since),
            None if is_silent => (Cause::PathDown, since),
            None if blocked_reason.is_some() => (Cause::InTransit, since),
            None => (Cause::PeerHasNotPosted, since),
        };
        let notable = match cause {
            Cause::PathDown => NOTABLE_OUTAGE,
            Cause::Failed => Duration::ZERO,
            _ => NOTABLE_WAIT,
        };
        let began = began.filter(|began| began.elapsed() >= notable);
        let is_alive = link.is_open();
        Self {
            session: session.clone(),
            routes: stats.routes.iter().copied().filter(|_| is_alive).collect(),
            avoided: stats.avoided.iter().copied().filter(|_| is_alive).collect(),
            verdicts: stats.verdicts.clone(),
            is_connecting: is_connecting && is_alive,
            is_closed,
            is_detour: stats.is_detour && is_alive,
            // Between hosts that no RDMA network joins, TCP is no detour.
            is_fallback: is_alive
                && stats.is_detour
                && link.config().params.tcp_is_fallback
                && stats.routes.iter().any(|it| it.fabric == Fabric::Ip),
            is_silent: cause == Cause::PathDown,
            stall: began.map(|began| (cause, began)),
            explain: match (link.cause().cloned(), cause) {
                (Some(error), _) => Box::new(move || error.to_string()),
                (_, Cause::Connecting | Cause::PathDown) => Box::new(explain),
                _ => Box::new(String::new),
            },
        }
    }
}
