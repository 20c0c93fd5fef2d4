//! How far away a peer is on each route, and how many round trips each kind of wait allows for.
//!
//! The protocol's fixed times and `BRAID_PATH_TIMEOUT` are meant for a LAN, where they cover queues,
//! retransmissions and busy hosts. All of those remain at a distance, so a wait there lasts for its
//! fixed time and then for some round trips more.

use std::net::IpAddr;
use std::time::Duration;

use super::Route;
use crate::info::Fabric;

/// The round trips that the answer to one packet is given. Neighbour discovery may take the first.
pub const ANSWER: u32 = 2;
/// The round trips that a probe or a proposal is given. Each is three exchanges over TCP.
pub const HANDSHAKE: u32 = ANSWER + 2;
/// The round trips of a whole migration: a probe, a proposal and the commit.
pub const MIGRATION: u32 = 2 * HANDSHAKE + 1;

/// A shorter round trip is a LAN's, which the fixed times allow for already.
const LAN: Duration = Duration::from_millis(1);
/// The limit on the pairs of addresses that are told apart. Further ones count as the nearest.
const MAX_PAIRS: usize = 64;

/// The shortest round trips that have been seen to one peer. A queue never lengthens them, so
/// congestion delays no failover.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RoundTrips {
    shortest: Option<Duration>,
    /// The two addresses of each route that has been measured, and its shortest round trip.
    pairs: Vec<([IpAddr; 2], Duration)>,
}

impl RoundTrips {
    /// Takes a measurement of a TCP connection, which may belong to no route. Returns whether the
    /// connection is distant, since only then can a later measurement change a wait.
    pub fn record(&mut self, route: Option<&Route>, round_trip: Duration) -> bool {
        self.shortest = Some(round_trip.min(self.shortest.unwrap_or(round_trip)));
        if let Some(ends) = route.map(ends) {
            match self.pairs.iter().position(|(it, _)| *it == ends) {
                Some(at) => self.pairs[at].1 = round_trip.min(self.pairs[at].1),
                None if self.pairs.len() < MAX_PAIRS => self.pairs.push((ends, round_trip)),
                None => {}
            }
        }
        round_trip >= LAN
    }

    /// The shortest round trip on any route, or zero before the first measurement.
    pub fn shortest(&self) -> Duration {
        self.shortest.unwrap_or_default()
    }

    /// The route's *distance*: its round trip, or zero on a LAN. Only TCP measures round trips, so a
    /// route whose addresses have had no connection counts as the nearest.
    pub fn distance(&self, route: &Route) -> Duration {
        match self.measured(route) {
            _ if route.fabric == Fabric::Local => Duration::ZERO,
            Some(round_trip) => beyond_a_lan(round_trip),
            None => self.nearest(),
        }
    }

    /// The shortest round trip between the route's addresses, if they have had a connection.
    pub fn measured(&self, route: &Route) -> Option<Duration> {
        let pair = self.pairs.iter().find(|(it, _)| *it == ends(route));
        pair.map(|it| it.1)
    }

    /// The greatest distance among the rails of a path set.
    pub fn distance_of_all(&self, routes: &[Route]) -> Duration {
        let distances = routes.iter().map(|route| self.distance(route));
        distances.max().unwrap_or_default()
    }

    /// The round trip to expect of a new connection to that address of the peer.
    pub fn to_address(&self, address: IpAddr) -> Duration {
        let pairs = self.pairs.iter().filter(|(it, _)| it.contains(&address));
        pairs
            .map(|it| beyond_a_lan(it.1))
            .fold(self.shortest(), Duration::max)
    }

    /// The distance of the nearest route.
    pub fn nearest(&self) -> Duration {
        beyond_a_lan(self.shortest())
    }

    /// The distance of the farthest route.
    pub fn farthest(&self) -> Duration {
        let distances = self.pairs.iter().map(|it| beyond_a_lan(it.1));
        distances.fold(self.nearest(), Duration::max)
    }
}

fn beyond_a_lan(round_trip: Duration) -> Duration {
    if round_trip < LAN {
        return Duration::ZERO;
    }
    round_trip
}

fn ends(route: &Route) -> [IpAddr; 2] {
    [route.from.ip, route.to.ip]
}
