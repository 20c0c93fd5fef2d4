//! The routes that links could fail over to: which to prove again, which have died, and which
//! would be left if a NIC were drained.

use std::time::{Duration, Instant};

use super::{Entry, FAN_OUT, RouteConstraints, RouteTable};
use crate::error::Kind;
use crate::info::Fabric;
use crate::route::Route;

/// How often each standby is proven again, and each lost one is probed.
pub const STANDBY_PERIOD: Duration = Duration::from_secs(5);

/// Whether links rely on a route for their next failover.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum StandbyState {
    /// The route is in use, or is not kept ready.
    #[default]
    None,
    /// The route was kept ready when it last worked.
    Proven,
    /// The route has died while it was kept ready, and the user has been told.
    Lost,
}

impl RouteTable {
    /// Notes which routes are standbys, given those that are worth a control path. A standby that
    /// has failed stays one, so that it is reported and probed even if another takes its place.
    pub fn mark_standbys(&mut self, kept: &[Route]) {
        for entry in &mut self.entries {
            if entry.record.works() && entry.standby != StandbyState::Lost {
                let is_standby = entry.users == 0
                    && entry.route().fabric != Fabric::Local
                    && kept.contains(entry.route());
                entry.standby = match is_standby {
                    true => StandbyState::Proven,
                    false => StandbyState::None,
                };
            }
        }
    }

    /// The standbys, whether or not they work, and the other routes that have worked and then failed.
    /// No link may ever want one of those again, and it would be reported down after its repair.
    pub fn standbys(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|it| {
            let has_died = it.record.has_worked && it.has_failed() && it.users == 0;
            it.standby != StandbyState::None || has_died && it.route().fabric != Fabric::Local
        })
    }

    /// Returns each standby that has died or has ceased to be lost since the last call, and whether
    /// it is lost now.
    pub fn review_standbys(&mut self) -> Vec<(Route, bool)> {
        let working = self.entries.iter().filter(|entry| entry.record.works());
        let working: Vec<_> = working
            .map(|it| (it.route().origin(), it.route().to.nic))
            .collect();
        let mut changes = Vec::new();
        for entry in &mut self.entries {
            let route = *entry.route();
            // Another pair of addresses on the same NICs serves as well.
            let is_served = working.contains(&(route.origin(), route.to.nic));
            let is_drained = !entry.is_present()
                && (entry.record.last_error()).is_some_and(|it| it.kind() == Kind::Drained);
            match (entry.standby, is_served || is_drained) {
                (StandbyState::Proven, true) if !entry.record.works() => {
                    entry.standby = StandbyState::None;
                }
                (StandbyState::Proven, false) => {
                    entry.standby = StandbyState::Lost;
                    changes.push((route, true));
                }
                (StandbyState::Lost, true) => {
                    entry.standby = StandbyState::None;
                    changes.push((route, false));
                }
                _ => {}
            }
        }
        changes
    }

    /// The few routes that are likeliest to serve such a link, among those that `is_allowed`.
    pub fn alternatives(
        &self,
        constraints: &RouteConstraints,
        is_allowed: impl Fn(&Route) -> bool,
        now: Instant,
    ) -> Vec<Route> {
        let mut ranked = self.ranked(constraints, now);
        ranked.retain(|entry| is_allowed(entry.route()));
        ranked.sort_by_key(|it| (!it.record.works(), it.has_failed(), !it.is_likely()));
        ranked.iter().take(FAN_OUT).map(|it| *it.route()).collect()
    }
}

impl Entry {
    /// Notes that a link takes the route. Its death is then that link's failover.
    pub(crate) fn add_user(&mut self) {
        self.users += 1;
        if self.standby == StandbyState::Proven {
            self.standby = StandbyState::None;
        }
    }
}
