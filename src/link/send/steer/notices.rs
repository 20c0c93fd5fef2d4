//! What the user is told of a link's paths.

use std::collections::HashMap;
use std::fmt::Display;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Steering;
use crate::error::{Error, Result};
use crate::peer::Warning;
use crate::protocol::info::Fabric;
use crate::protocol::message::Reason;
use crate::protocol::route::NicSet;
use crate::settings::Transports;
use crate::sys::fork::PerProcess;

/// An outage shorter than this is told only by the failover that ends it.
const QUIET_OUTAGE: Duration = Duration::from_secs(1);
const BYPASS_INTERVAL: Duration = Duration::from_secs(30);

/// When a bypassed NIC was last warned of, for each pair of devices. The limit is the process's,
/// since one bad NIC of ours affects the links to thousands of peers.
static BYPASS_WARNINGS: PerProcess<Mutex<HashMap<(NicSet, NicSet), Instant>>> = PerProcess::new();

impl Steering {
    pub(super) fn announce_set_up(&self, detail: &str) {
        let (core, routes) = (&self.core, self.routes());
        let (transport, routes) = (routes[0].transport(), core.session.describe(routes));
        log::info!(
            "sending to {} over {transport} ({routes}; {detail})",
            core.host
        );
        core.with(|state| state.stats.note_set_up());
        self.warn_of_bypass();
    }

    fn warn_of_bypass(&self) {
        let (core, constraints) = (&self.core, &self.claim.constraints);
        let Some(bypassed) = core.role.peer.explain_bypass(constraints, self.routes()) else {
            return;
        };
        let mut warnings = BYPASS_WARNINGS.get().lock();
        warnings.retain(|_, time| time.elapsed() < BYPASS_INTERVAL);
        if warnings.contains_key(&(constraints.from, constraints.to)) {
            return;
        }
        warnings.insert((constraints.from, constraints.to), Instant::now());
        drop(warnings);
        let fix = match (
            self.routes()[0].is_rdma(),
            core.services.base.settings.ib_gid_index,
        ) {
            (true, Some(_)) => "unset NCCL_IB_GID_INDEX, or leave the NIC out with NCCL_IB_HCA",
            (true, None) => "or leave the NIC out with NCCL_IB_HCA",
            (false, _) => "or leave the NIC out with NCCL_SOCKET_IFNAME",
        };
        log::warn!(
            "a link to {} starts over {}, without {bypassed}. Repair what braid doctor --peer finds, {fix}",
            core.host,
            self.describe()
        );
    }

    /// TCP to a process on this very machine is a loss that the user can mend.
    pub(super) fn warn_of_detour(&self) {
        let (core, is_on_tcp) = (&self.core, self.routes()[0].fabric == Fabric::Ip);
        if let Some(cause) = core
            .role
            .peer
            .explain_local()
            .filter(|_| is_on_tcp && core.params.may_stay_local())
            && core.session.turn_to_warn(Warning::NoSharedMemory).0
        {
            log::warn!(
                "{} is on this machine, but shared memory cannot be used: {cause}. BRAID_TRANSPORTS={} silences this",
                core.host,
                Transports {
                    shm: false,
                    cuda_ipc: false,
                    ..core.services.base.settings.allowed_transports()
                }
            );
        }
    }

    pub(super) fn no_path_set(&self, cause: &Error) -> Error {
        let history = self.core.role.peer.explain(&self.claim.constraints);
        Error::cannot_link(cause.fault(), &self.core.host, &history)
    }

    /// Repeats the warning and keeps the limit. Returns when to call again.
    pub(super) fn mind_fallback(&self) -> Result<Option<Instant>> {
        let (core, Some(countdown)) = (&self.core, &self.fallback) else {
            return Ok(None);
        };
        let explain = || core.role.peer.explain_rdma(&self.claim.constraints);
        let (limit, countdown) = (core.params.fallback_limit, &mut countdown.lock());
        if let Some(limit) = limit.filter(|_| core.session.has_timed_out(countdown)) {
            return Err(Error::remote(format!(
                "no RDMA path to {} within BRAID_FALLBACK_LIMIT ({limit:?}): {}",
                core.host,
                explain()
            )));
        }
        let (is_due, next) = core.session.turn_to_warn(Warning::Fallback);
        if is_due {
            log::warn!(
                "using TCP with {}, which is far slower, since no RDMA path works: {}. BRAID_FALLBACK_LIMIT makes this an error",
                core.host,
                explain()
            );
        }
        let poll = limit.map(|_| Instant::now() + countdown.poll_interval());
        Ok(Some(poll.map_or(next, |poll| poll.min(next))))
    }

    pub(super) fn warn_of_outage(&self, since: Instant) -> Result<()> {
        let (core, session) = (&self.core, &self.core.session);
        if since.elapsed() >= QUIET_OUTAGE && session.turn_to_warn(Warning::Outage).0 {
            let history = core.role.peer.explain(&self.claim.constraints);
            log::warn!(
                "every path to {} is down, and requests wait for BRAID_PEER_TIMEOUT: {history}",
                core.host
            );
        }
        Ok(())
    }

    pub(super) fn announce(&self, why: Reason, left: &str, cause: &dyn Display, paused: Instant) {
        let what = match why {
            Reason::Failback => "failback",
            _ => "failover",
        };
        let detail = format!(
            "left {left} since {cause}; now over {}; paused {} ms",
            self.describe(),
            paused.elapsed().as_millis()
        );
        log::warn!("{what} with {}: {detail}", self.core.host);
        (self.core).with(|state| state.stats.note(why, paused, detail));
    }
}
