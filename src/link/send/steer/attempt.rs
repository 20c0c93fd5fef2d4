//! One attempt at a new path set, and what follows when it comes to nothing.

use std::time::{Duration, Instant};

use futures_lite::FutureExt;

use super::Steering;
use crate::error::{Error, Result};
use crate::link::send::State;
use crate::link::send::open::OpenError;
use crate::peer::Lease;
use crate::protocol::info::Fabric;
use crate::protocol::message::{MigrationInfo, Reason};
use crate::protocol::route::{Candidate, Route};
use crate::protocol::route_table::{Preference, RouteConstraints, RouteQuery};
use crate::runtime::Countdown;
use crate::settings::NEVER;

/// A route that answered this recently is trusted: when traffic has stopped, and otherwise.
const URGENT_FRESHNESS: Duration = Duration::from_millis(10);
const FRESHNESS: Duration = Duration::from_millis(250);
/// Attempts in a row that come to nothing before their routes are blamed.
const FREE_ATTEMPTS: u32 = 2;
const SETBACK_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_secs(1);

impl Steering {
    pub(super) fn query(&self, urgent: bool) -> RouteQuery {
        let (began, timeout) = (
            Instant::now(),
            self.core.services.base.settings.probe_timeout(),
        );
        let (freshness, patience) = match urgent {
            true => (URGENT_FRESHNESS, timeout / 2),
            false => (FRESHNESS, timeout * 7 / 5),
        };
        RouteQuery {
            constraints: self.claim.constraints,
            began,
            fresh_after: began.checked_sub(freshness).unwrap_or(began),
            patience,
            urgent,
            excluded: (self.excluded.iter().flat_map(|(routes, _)| routes).copied()).collect(),
        }
    }

    /// Returns the new path set's detail and when traffic was paused for it, or `None` if the attempt
    /// came to nothing. An error is the link's.
    pub(super) async fn hand_over(
        &mut self,
        rails: &[Candidate],
        reason: Reason,
        is_still_due: impl Fn() -> bool,
    ) -> Result<Option<(String, Instant)>> {
        let core = self.core.clone();
        self.epoch += 1;
        let lease = core.role.peer.lease(rails);
        let is_fallback = core.params.tcp_is_fallback && rails[0].route.fabric == Fabric::Ip;
        let cost = (core.role.peer).with_route_table(|route_table| {
            route_table.cost(&self.claim.constraints, &lease.routes)
        });
        let best = self.best.map_or(cost, |best| best.min(cost));
        let is_detour = is_fallback
            || cost > best
            || core
                .role
                .peer
                .bypasses_a_nic(&self.claim.constraints, &lease.routes);
        let how = MigrationInfo { reason, is_detour };
        let preparing = async { Some(core.prepare(self.epoch, rails, how).await) };
        let preparing = preparing.or(async {
            self.lose_faith(&lease).await;
            None
        });
        let outcome = core
            .unless(preparing, || lease.eviction().is_some())
            .await
            .flatten();
        let setback = match outcome {
            Some(Ok(prepared)) if is_still_due() => {
                let paused = Instant::now();
                let detail = core.commit(prepared).await?;
                let progress = core.with(|state| state.role.sender.progress());
                self.woven = (Instant::now(), progress.unwrap_or(0));
                self.best = Some(best);
                let countdown = || Countdown::new(core.params.fallback_limit.unwrap_or(NEVER));
                let fallback = self.fallback.take().unwrap_or_else(|| countdown().into());
                self.fallback = is_fallback.then_some(fallback);
                (self.lease, self.excluded) = (Some(lease), None);
                return Ok(Some((detail, paused)));
            }
            Some(Err(setback)) => Some(setback),
            _ => None,
        };
        core.withdraw();
        match setback {
            Some(OpenError::NeedsRdma(cause)) => self.keep_to_rdma(&cause),
            Some(OpenError::Failed(cause)) => {
                self.suffer_setback(&lease.routes, &cause, cause.is_permanent())
                    .await
            }
            None => {}
        }
        Ok(None)
    }

    /// Returns if those routes, which are slow to give a path set, fall silent while others work.
    async fn lose_faith(&self, lease: &Lease) {
        let (peer, base) = (&self.core.role.peer, &self.core.services.base);
        let (timeout, mut pause) = (
            base.settings.probe_timeout(),
            base.settings.probe_timeout() / 2,
        );
        loop {
            base.runtime.sleep(pause).await;
            let query = self.query(true);
            lease
                .routes
                .iter()
                .for_each(|route| peer.start_probe(*route, None));
            let _ = peer.search(&query, || Ok(())).await;
            if lease
                .routes
                .iter()
                .any(|route| peer.is_silent(route, query.fresh_after, timeout / 2))
            {
                return;
            }
            pause = (2 * pause).min(timeout.max(MAX_PAUSE) * 4);
        }
    }

    /// Whether the path set that is being left was given work, and did none of it.
    pub(super) fn was_in_vain(&mut self) -> bool {
        let (woven, progress) = self.woven;
        let is_stuck =
            |state: &mut State| state.role.sender.progress() == progress && state.has_work();
        let is_young = woven.elapsed() < MAX_PAUSE * (2 << self.vain_attempts.min(6));
        let was_in_vain = is_young && self.core.with(is_stuck) == Some(true);
        if !was_in_vain {
            self.vain_attempts = 0;
        }
        was_in_vain
    }

    pub(super) async fn suffer_setback(
        &mut self,
        routes: &[Route],
        cause: &Error,
        is_conclusive: bool,
    ) {
        self.vain_attempts = self.vain_attempts.saturating_add(1);
        if is_conclusive || self.vain_attempts > FREE_ATTEMPTS {
            for route in routes {
                self.core.role.peer.distrust(route, cause.clone());
            }
            let (mut excluded, _) = self.excluded.take().unzip();
            excluded.get_or_insert_default().extend(routes);
            self.excluded = excluded.map(|routes| (routes, cause.clone()));
        }
        self.core.services.base.runtime.sleep(SETBACK_PAUSE).await;
    }

    /// Every route has been shunned or has failed. After a pause, all may be tried again.
    pub(super) async fn forgive(&mut self) -> Option<Error> {
        let (_, error) = self.excluded.take()?;
        let pause = MAX_PAUSE.min(SETBACK_PAUSE * (1 << self.vain_attempts.min(10)));
        self.core.services.base.runtime.sleep(pause).await;
        Some(error)
    }

    fn keep_to_rdma(&mut self, cause: &Error) {
        log::warn!("the link to {} keeps to RDMA: {cause}", self.core.host);
        self.narrow(RouteConstraints {
            takes_tcp: false,
            shared_memory: Preference::Never,
            ..self.claim.constraints
        });
    }
}
