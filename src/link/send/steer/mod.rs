//! Decides when a link leaves its path set, and for which routes.

mod attempt;
mod notices;

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_lock::SemaphoreGuardArc;
use futures_lite::{FutureExt, future};
use parking_lot::Mutex;

use super::{Core, State};
use crate::error::{Error, Result, Scope};
use crate::link::stall::Stall;
use crate::link::watchdog::Watched;
use crate::peer::{Claim, Lease};
use crate::protocol::info::Fabric;
use crate::protocol::message::{Epoch, Reason};
use crate::protocol::route::Route;
use crate::protocol::route_table::{Preference, RouteConstraints, RouteCost};
use crate::runtime::{Countdown, until};

/// A stream that has lost one packet is back by then, and on a route that works it is given that.
const MIN_STREAM_SILENCE: Duration = Duration::from_millis(300);
/// The pause before a better route that was slow to answer is asked again.
const FAILBACK_PAUSE: Duration = Duration::from_millis(20);

pub struct Steering {
    core: Arc<Core>,
    claim: Claim,
    lease: Option<Lease>,
    /// The last that was proposed.
    epoch: Epoch,
    /// Attempts in a row that made no path set, or one that carried nothing that was waiting.
    vain_attempts: u32,
    /// Routes that answer probes and yet gave this link no path set, with the last such error.
    excluded: Option<(Vec<Route>, Error)>,
    /// When the path set was taken up, and the sender's progress then.
    woven: (Instant, u64),
    /// While TCP stands in for RDMA, the time that it has done so.
    fallback: Option<Mutex<Countdown>>,
    /// Of the path sets that it has had.
    best: Option<RouteCost>,
}

#[derive(Default)]
struct Trouble {
    broken: Option<(Instant, Error)>,
    stall: Option<Stall>,
}

enum Motive {
    /// With the time to think again.
    None(Option<Instant>),
    Failed(Instant, Error),
    Stalled(Stall),
    Better,
}

impl Steering {
    pub fn new(core: Arc<Core>, constraints: RouteConstraints) -> Self {
        Self {
            claim: core.role.peer.claim(constraints),
            core,
            lease: None,
            epoch: 0,
            vain_attempts: 0,
            excluded: None,
            woven: (Instant::now(), 0),
            fallback: None,
            best: None,
        }
    }

    /// Makes the first path set. It waits for the network, but not for what the network cannot cure.
    pub async fn set_up(&mut self) -> Result<()> {
        let (core, began) = (self.core.clone(), Instant::now());
        let mut turn = Some(core.role.peer.turn_to_set_up().await);
        loop {
            let when_stranded = || {
                // Others may wish for routes that work.
                turn = None;
                let lasting = core
                    .role
                    .peer
                    .lasting_failure(&self.claim.constraints, began);
                lasting.map_or_else(|| self.warn_of_outage(began), Err)
            };
            let query = self.query(false);
            let Some(rails) = core.role.peer.search(&query, when_stranded).await? else {
                turn = None;
                match self.forgive().await {
                    Some(error) if error.is_permanent() => return Err(self.no_path_set(&error)),
                    _ => continue,
                }
            };
            if let Some((detail, _)) =
                Box::pin(self.hand_over(&rails, Reason::SetUp, || true)).await?
            {
                drop(turn);
                self.announce_set_up(&detail);
                self.warn_of_detour();
                return self.mind_fallback().map(drop);
            }
        }
    }

    pub async fn run(mut self) {
        let core = self.core.clone();
        let steering = async {
            loop {
                if let Err(error) = self.step().await {
                    break error;
                }
            }
        };
        let error = core.end().or(steering).await;
        core.with(|state| state.life.is_good().then(|| state.fail(error)));
    }

    async fn step(&mut self) -> Result<()> {
        let (core, runtime) = (self.core.clone(), self.core.services.base.runtime.clone());
        let changed = core.changed.listen().or(core.role.peer.shifted.listen());
        if core.with(|state| state.role.sender.progress()) != Some(self.woven.1) {
            self.vain_attempts = 0;
        }
        self.mind_obstacle();
        let motive = self.motive()?;
        let is_leaving = match motive {
            Motive::Failed(..) => true,
            Motive::Stalled(_) => self.vain_attempts > 0,
            Motive::None(_) | Motive::Better => false,
        };
        core.with(|state| state.role.outage.is_leaving = is_leaving);
        match motive {
            Motive::None(Some(time)) => _ = runtime.before(time, changed).await,
            Motive::None(None) => changed.await,
            // Boxed, so that a link at rest does not hold the room for them.
            Motive::Failed(since, cause) => {
                Box::pin(self.fail_over(since, &cause, || true)).await?
            }
            Motive::Stalled(stall) => Box::pin(self.judge(stall)).await?,
            Motive::Better => Box::pin(self.fail_back()).await?,
        }
        Ok(())
    }

    fn motive(&self) -> Result<Motive> {
        let (core, settings) = (&self.core, &self.core.services.base.settings);
        let trouble = core.trouble();
        if let Some(cause) = self.lease.as_ref().and_then(Lease::eviction) {
            let began = trouble.broken.as_ref().map(|broken| broken.0);
            let began = began
                .into_iter()
                .chain(trouble.stall.map(|stall| stall.since));
            return Ok(Motive::Failed(
                began.min().unwrap_or_else(Instant::now),
                cause,
            ));
        }
        if let Some((since, cause)) = trouble.broken {
            // An adapter that is being removed loses its memory first. Its peer info will tell.
            let verdict = since + settings.probe_timeout();
            return match cause.scope() {
                Scope::PathIfGone if Instant::now() < verdict => Ok(Motive::None(Some(verdict))),
                Scope::PathIfGone => Err(cause),
                _ => Ok(Motive::Failed(since, cause)),
            };
        }
        if let Some(cause) = self
            .obstacle()
            .filter(|_| self.routes()[0].fabric == Fabric::Local)
        {
            return Ok(Motive::Failed(Instant::now(), cause));
        }
        if let Some(stall) = trouble.stall.filter(|_| settings.path_timeout.is_some()) {
            return Ok(Motive::Stalled(stall));
        }
        let (constraints, now, reminder) = (
            &self.claim.constraints,
            Instant::now(),
            self.mind_fallback()?,
        );
        match core
            .role
            .peer
            .with_route_table(|route_table| route_table.has_better(constraints, self.routes(), now))
        {
            true => Ok(Motive::Better),
            false => Ok(Motive::None(reminder)),
        }
    }

    async fn fail_over(
        &mut self,
        since: Instant,
        cause: &Error,
        is_still_due: impl Fn() -> bool,
    ) -> Result<()> {
        let (core, left) = (self.core.clone(), self.describe());
        if self.was_in_vain() {
            let routes = self.routes().to_vec();
            self.suffer_setback(&routes, cause, false).await;
        }
        while is_still_due() {
            let mut query = self.query(true);
            let Some(turn) = core.unless(self.turn_to_leave(), || !is_still_due()).await else {
                break;
            };
            // What the links ahead of it have proved will do, unless it has waited long.
            query.fresh_after = query.fresh_after.max(self.query(false).fresh_after);
            let search = core.role.peer.search(&query, || self.warn_of_outage(since));
            let Some(found) = core.unless(search, || !is_still_due()).await else {
                break;
            };
            let Some(rails) = found? else {
                drop(turn);
                self.forgive().await;
                continue;
            };
            if self
                .hand_over(&rails, Reason::Failover, &is_still_due)
                .await?
                .is_some()
            {
                self.announce(Reason::Failover, &left, cause, since);
                break;
            }
        }
        Ok(())
    }

    /// A link with traffic does not wait for the idle ones.
    async fn turn_to_leave(&self) -> SemaphoreGuardArc {
        let is_in_use = |state: &mut State| {
            let is_unsettled = state.role.settled_eager < state.role.sender.eager_count();
            // Each of the watchdog's looks clears `was_refused` before it is read here.
            let has_work = state.role.refused_tag.is_some() || state.has_work();
            has_work || is_unsettled || state.role.stall.is_some()
        };
        let urgent = async {
            until(&self.core.changed, || {
                self.core.with(is_in_use)?.then_some(())
            })
            .await;
            self.claim.urgent_turn().await
        };
        urgent.or(self.claim.leisurely_turn()).await
    }

    /// While the stall runs up to the timeout, finds out which routes still work.
    async fn judge(&mut self, stall: Stall) -> Result<()> {
        self.excluded = None;
        let (core, query) = (self.core.clone(), self.query(true));
        let (base, routes) = (&core.services.base, self.routes().to_vec());
        let is_stalled = || {
            let trouble = core.trouble();
            trouble.broken.is_none() && trouble.stall == Some(stall)
        };
        let is_over = || !is_stalled() || self.lease.as_ref().and_then(Lease::eviction).is_some();
        let timeout = base.settings.probe_timeout();
        routes
            .iter()
            .for_each(|route| core.role.peer.start_probe(*route, None));
        let verdict = async {
            let search = async {
                let _turn = self.claim.urgent_turn().await;
                let when_stranded = || self.warn_of_outage(stall.since);
                core.role.peer.search(&query, when_stranded).await
            };
            let sounded = base
                .runtime
                .within(2 * timeout, core.sound(stall.since, timeout / 5));
            future::zip(search, sounded).await.0?;
            base.runtime.sleep_until(stall.since + timeout).await;
            let is_dead = |route: &Route| {
                core.role
                    .peer
                    .is_silent(route, query.fresh_after, timeout / 4)
            };
            let dead: Vec<_> = routes.iter().copied().filter(is_dead).collect();
            if dead.is_empty() {
                // The route answers, so the path is either slow or lost by itself.
                let silence = timeout.max(MIN_STREAM_SILENCE).max(stall.allowance);
                let silence = silence * (1 << self.vain_attempts.min(6));
                base.runtime.sleep_until(stall.since + silence).await;
            }
            Result::Ok(dead)
        };
        let Some(dead) = core.unless(verdict, is_over).await.transpose()? else {
            return Ok(());
        };
        // This thread may have been kept from looking, and its last look is then no evidence.
        core.clone().inspect();
        if is_over() {
            return Ok(());
        }
        let cause = Error::path(format!(
            "it was silent for {} ms",
            stall.since.elapsed().as_millis()
        ));
        if dead.is_empty() {
            return self.fail_over(stall.since, &cause, is_stalled).await;
        }
        for route in &dead {
            core.role.peer.evict(route, cause.clone());
        }
        Ok(())
    }

    async fn fail_back(&mut self) -> Result<()> {
        self.excluded = None;
        let core = self.core.clone();
        let is_urgent = || !matches!(self.motive(), Ok(Motive::Better));
        let Some(_turn) = core.unless(self.claim.leisurely_turn(), is_urgent).await else {
            return Ok(());
        };
        let (query, left) = (self.query(false), self.describe());
        let search = core.unless(core.role.peer.search(&query, || Ok(())), is_urgent);
        let Some(rails) = search.await.transpose()?.flatten() else {
            return Ok(());
        };
        let routes: Vec<_> = rails.iter().map(|rail| rail.route).collect();
        let (constraints, now) = (&self.claim.constraints, Instant::now());
        if !core.role.peer.with_route_table(|route_table| {
            route_table.is_better(constraints, &routes, self.routes(), now)
        }) {
            core.services.base.runtime.sleep(FAILBACK_PAUSE).await;
        } else if let Some((_, paused)) = self.hand_over(&rails, Reason::Failback, || true).await? {
            self.announce(Reason::Failback, &left, &"a better path works", paused);
        }
        Ok(())
    }

    fn obstacle(&self) -> Option<Error> {
        self.core
            .with(|state| state.role.exports.obstacle.clone())?
    }

    fn mind_obstacle(&mut self) {
        if self.claim.constraints.shared_memory != Preference::Never && self.obstacle().is_some() {
            self.narrow(RouteConstraints {
                shared_memory: Preference::Never,
                ..self.claim.constraints
            });
        }
    }

    fn narrow(&mut self, constraints: RouteConstraints) {
        self.claim = self.core.role.peer.claim(constraints);
        self.core
            .with(|state| state.role.outage.constraints = constraints);
    }

    fn routes(&self) -> &[Route] {
        self.lease.as_ref().map_or(&[], |lease| &lease.routes)
    }

    fn describe(&self) -> String {
        let session = &self.core.session;
        session.describe_with_transport(self.routes())
    }
}

impl State {
    fn has_work(&self) -> bool {
        self.role.was_refused || self.role.sender.has_incomplete_sends()
    }
}

impl Core {
    fn trouble(&self) -> Trouble {
        self.with(|state| Trouble {
            broken: state.broken.clone(),
            stall: state.role.stall,
        })
        .unwrap_or_default()
    }

    /// On verbs, waits for two soundings since then, which lie `apart` at least.
    async fn sound(&self, since: Instant, apart: Duration) {
        let asked_after = |time| {
            until(&self.changed, move || {
                let is_due = |state: &mut State| {
                    let path_set = state.path_set.as_ref();
                    path_set
                        .is_some_and(|it| it.streams().is_none() && state.role.sounded < Some(time))
                };
                (self.with(is_due) != Some(true)).then_some(())
            })
        };
        asked_after(since).await;
        asked_after(Instant::now() + apart).await;
    }

    /// Waits until the link is ending.
    pub(super) async fn end(&self) -> Error {
        let cause = || self.with(|state| state.life.cause().cloned());
        until(&self.changed, || {
            cause().unwrap_or_else(|| Some(Error::peer_gone()))
        })
        .await
    }

    /// Gives up the work once the link or its routes have changed so that `is_moot`.
    async fn unless<T>(
        &self,
        work: impl Future<Output = T>,
        is_moot: impl Fn() -> bool,
    ) -> Option<T> {
        let moot = async {
            loop {
                let changed = self.changed.listen().or(self.role.peer.shifted.listen());
                if is_moot() {
                    return None;
                }
                changed.await;
            }
        };
        moot.or(async { Some(work.await) }).await
    }
}
