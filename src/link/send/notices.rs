//! Logs the changes of a link's paths for the user.

use std::collections::HashMap;
use std::sync::Once;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Core, State};

use crate::peer::Warning;
use crate::protocol::info::Fabric;
use crate::protocol::link::{Notice, TrialKind};
use crate::protocol::message::Reason;
use crate::protocol::route::{NicSet, Route};
use crate::protocol::route_table::RouteConstraints;
use crate::settings::Transports;
use crate::sys::fork::PerProcess;
use crate::telemetry::report::EventKind;

const BYPASS_INTERVAL: Duration = Duration::from_secs(30);

/// When a bypassed NIC was last warned of, for each pair of devices. The limit is the process's,
/// since one bad NIC of ours affects the links to thousands of peers.
static BYPASS_WARNINGS: PerProcess<Mutex<HashMap<(NicSet, NicSet), Instant>>> = PerProcess::new();

impl Core {
    pub(super) fn notify_user(&self, state: &mut State, notice: Notice) {
        let (host, peer, now) = (&self.host, &self.role.peer, Instant::now());
        let constraints = &{ *state.machine.constraints() };
        match notice {
            Notice::SetUp => {
                state.stats.note_set_up();
                self.warn_of_bypass(constraints, &state.stats.routes);
                self.warn_of_local_tcp(&state.stats.routes);
            }
            Notice::Migrated {
                reason,
                left,
                cause,
                paused,
            } => self.log_migration(
                state,
                reason,
                &left,
                cause.map(|it| it.to_string()),
                paused.elapsed(),
            ),
            Notice::MovedOnTrial(left) => {
                let left = self.session.describe_with_transport(&left);
                let detail = format!("left {left}; now over {}", state.stats.describe());
                log::info!("trial with {host}: {detail}");
                state.stats.note(Reason::Trial, now, detail);
            }
            Notice::TrialEnded {
                kind,
                left,
                has_paid,
                rates,
                paused,
            } => {
                let outcome = if has_paid { "has paid" } else { "has not paid" };
                let megabits = |rate: f64| format!("{:.0} Mbit/s", rate / 125e3);
                log::info!(
                    "the trial of {} with {host} {outcome}: {} after {}",
                    state.stats.describe(),
                    rates.1.map_or("no queue".into(), megabits),
                    megabits(rates.0)
                );
                let (reason, cause) = match kind {
                    TrialKind::Leave(cause) if has_paid => (Reason::Failover, Some(cause)),
                    TrialKind::Return if has_paid => (Reason::Failback, None),
                    _ if has_paid => return,
                    _ => return state.stats.count_failed_trial(&left),
                };
                state.stats.keep_trial(reason);
                self.log_migration(state, reason, &left, cause, paused);
            }
            Notice::NoBetterRoute(cause) if self.session.should_warn(Warning::BadRoute) => {
                let paths = state.stats.describe();
                log::warn!(
                    "a link to {host} has no standby for {paths}, though {cause}; check that rail's cables and switch ports"
                );
                (self.session).note(EventKind::SlowPath, format!("{paths}: {cause}"));
            }
            Notice::Outage if self.session.should_warn(Warning::Outage) => log::warn!(
                "every path to {host} is down, and requests wait for BRAID_PEER_TIMEOUT: {}",
                peer.with_routes(|routes| routes.explain(constraints, now))
            ),
            Notice::Fallback if peer.with_routes(|it| it.lack_an_rdma_network()) => {
                self.warn_of_no_rdma_network(&state.stats.routes);
            }
            Notice::Fallback if self.session.should_warn(Warning::Fallback) => {
                let cause = peer.with_routes(|routes| routes.explain_rdma(constraints, now));
                log::warn!(
                    "using TCP with {host}, which is far slower, since no RDMA path works: {cause}. \
                     BRAID_FALLBACK_LIMIT makes this an error"
                );
                self.session.note(EventKind::Fallback, cause);
            }
            Notice::Outage | Notice::Fallback | Notice::NoBetterRoute(_) => {}
            Notice::KeepsToRdma(cause) => log::warn!("the link to {host} keeps to RDMA: {cause}"),
        }
    }

    fn log_migration(
        &self,
        state: &State,
        reason: Reason,
        left: &[Route],
        cause: Option<String>,
        paused: Duration,
    ) {
        let what = match reason {
            Reason::Reconnection => "reconnection",
            Reason::Failback => "failback",
            Reason::Drain => "drain",
            _ => "failover",
        };
        let cause = cause.unwrap_or_else(|| "a better path works".into());
        let detail = format!(
            "left {} since {cause}; now over {}; paused {} ms",
            self.session.describe_with_transport(left),
            state.stats.describe(),
            paused.as_millis()
        );
        log::warn!("{what} with {}: {detail}", self.host);
        state.stats.note(reason, Instant::now() - paused, detail);
    }

    fn warn_of_bypass(&self, constraints: &RouteConstraints, routes: &[Route]) {
        let (now, devices) = (Instant::now(), (constraints.from, constraints.to));
        let bypassed =
            (self.role.peer).with_routes(|it| it.explain_bypass(constraints, routes, now));
        let Some(bypassed) = bypassed else {
            return self.warn_of_nic_that_leads_elsewhere(constraints, routes);
        };
        let mut warnings = BYPASS_WARNINGS.get().lock();
        warnings.retain(|_, time| now < *time + BYPASS_INTERVAL);
        if warnings.contains_key(&devices) {
            return;
        }
        warnings.insert(devices, now);
        drop(warnings);
        let fix = if !routes[0].is_rdma() {
            "or leave the NIC out with NCCL_SOCKET_IFNAME"
        } else if self.context.base.settings.ib_gid_index.is_some() {
            "unset NCCL_IB_GID_INDEX, or leave the NIC out with NCCL_IB_HCA"
        } else {
            "or leave the NIC out with NCCL_IB_HCA"
        };
        log::warn!(
            "a link to {} starts over {}, without {bypassed}. Repair what braid doctor --peer finds, {fix}",
            self.host,
            self.session.describe_with_transport(routes)
        );
    }

    /// Warns once in the life of the process, since hosts with no switch have nothing to repair.
    fn warn_of_no_rdma_network(&self, routes: &[Route]) {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| {
            log::warn!(
                "using {} with {}, since no subnet or router joins the RDMA ports of the two hosts. \
                 That is to be expected without a switch; otherwise correct their addresses or routes",
                self.session.describe_with_transport(routes),
                self.host
            );
        });
    }

    /// Warns once, for the same reason.
    fn warn_of_nic_that_leads_elsewhere(&self, constraints: &RouteConstraints, routes: &[Route]) {
        static WARNED: Once = Once::new();
        if !WARNED.is_completed()
            && let Some(nic) = (self.role.peer).with_routes(|it| {
                let bypassed = it.bypassed(constraints, routes)?;
                bypassed.leads_elsewhere.then(|| bypassed.to_string())
            })
        {
            WARNED.call_once(|| {
                log::warn!(
                    "a link to {} starts over {}, since {nic}, leads elsewhere. That is to be \
                     expected without a switch; otherwise correct that NIC's address or routes",
                    self.host,
                    self.session.describe_with_transport(routes)
                );
            });
        }
    }

    /// TCP within one machine is slower than shared memory, and the user can fix the cause.
    fn warn_of_local_tcp(&self, routes: &[Route]) {
        if routes[0].fabric == Fabric::Ip
            && self.params.may_stay_local()
            && let Some(cause) =
                (self.role.peer).with_routes(|it| it.table.local_failure().cloned())
            && self.session.should_warn(Warning::NoSharedMemory)
        {
            log::warn!(
                "{} is on this machine, but shared memory cannot be used: {cause}. BRAID_TRANSPORTS={} silences this",
                self.host,
                Transports {
                    shm: false,
                    cuda_ipc: false,
                    ..self.context.base.settings.allowed_transports()
                }
            );
        }
    }
}
