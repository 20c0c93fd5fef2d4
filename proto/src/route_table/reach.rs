//! Routes between NICs that no network, or only a host of the job, is expected to join.

use std::net::IpAddr;

use super::{Entry, RouteTable};
use crate::route::reach::Reach;

impl RouteTable {
    /// The reach that the last update had between two addresses of RoCE ports.
    pub fn known_reach(&self, from: IpAddr, to: IpAddr) -> Reach {
        let mut rdma = self.entries.iter().filter(|it| it.route().is_rdma());
        let entry = rdma.find(|it| (it.route().from.ip, it.route().to.ip) == (from, to));
        entry.map_or(Reach::Expected, |it| it.candidate.reach)
    }
}

impl Entry {
    /// Whether the route ought to work, so that its silence is a fault or a pause.
    pub fn is_expected(&self) -> bool {
        !self.is_doubtful() && !self.is_forwarded()
    }

    pub(super) fn is_doubtful(&self) -> bool {
        self.candidate.reach == Reach::Doubtful && !self.record.has_worked
    }

    pub(crate) fn is_forwarded(&self) -> bool {
        self.candidate.reach == Reach::Forwarded
    }
}
