//! Measures the round trips to a peer on its control streams. The kernel times the packets, so a
//! busy process at either end does not lengthen them.

use std::time::Duration;

use super::PeerSession;
use super::control_path::ControlPathId;
use crate::protocol::liveness::Event;
use crate::protocol::route::Route;

impl PeerSession {
    /// The shortest round trip to the peer over TCP, or zero before the first control stream.
    pub fn round_trip(&self) -> Duration {
        self.state.lock().round_trips.shortest()
    }

    /// The longest round trip among these routes, or zero on a LAN.
    pub fn distance(&self, routes: &[Route]) -> Duration {
        self.state.lock().round_trips.distance_of_all(routes)
    }

    /// Records the kernel's figure for that stream. Returns whether a later one could matter.
    pub(super) fn measure_round_trip(&self, id: ControlPathId) -> bool {
        let state = &mut *self.state.lock();
        let path = state.paths.iter().find(|path| path.id == id);
        let Some((route, time)) = path.and_then(|it| Some((it.route, it.shortest_round_trip()?)))
        else {
            return true;
        };
        let is_distant = state.round_trips.record(route.as_ref(), time);
        state.liveness.report(Event::Distances {
            nearest: state.round_trips.nearest(),
            farthest: state.round_trips.farthest(),
        });
        is_distant
    }
}
