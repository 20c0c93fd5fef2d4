//! Whether a route is slow or lossy, and whether more flows might do better on it.
//!
//! A link's own rate says little, since it falls whenever other links use the same NIC. So a route is
//! judged by its *load*: all that its NIC carried, over the time in which the route was busy.

use super::check::HostTraffic;
use super::meters::RouteMeter;
use crate::info::PeerInfo;
use crate::route::{Route, RouteEnd};

/// A route is slow at this share of what is expected of it. A NIC that two ranks share stays above.
const SLOW: f64 = 0.42;
/// A route is not slow if its NICs carry this share for all processes. Their counts include headers.
const EXPLAINED: f64 = 0.5;
/// Striping makes good use of a slow rail of a fused device, down to this share.
const USELESS: f64 = 0.0625;
/// A NIC has no room from this share of its speed on.
const FULL: f64 = 0.7;
/// A route that carries this share of what is expected of it has nothing more to give.
const SATURATED: f64 = 0.9;
/// Others have a part in a load that is this many times our own.
const SHARED: f64 = 1.3;
/// No host is too slow to send this many bytes a second over TCP, if its NIC can.
const TCP_WITHIN_REACH: f64 = 1.25e9;
/// A virtual interface does not tell its true speed, and is expected to reach 100 Mbit/s.
const TCP_UNKNOWN_SPEED: f64 = 12.5e6;

/// What a link has found its route to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    /// Nothing is known against the route.
    #[default]
    Sound,
    /// The route delivers far less than it has before, than its siblings, or than its NICs can.
    Slow,
    /// The route loses packets, or keeps falling silent.
    Lossy,
}

/// What a route should deliver. Rates are in bytes a second.
#[derive(Clone, Copy)]
pub(super) struct Expectation {
    pub rate: f64,
    /// A NIC of this process has delivered about that rate.
    pub is_measured: bool,
    /// The speed of the slower NIC, if either tells a true one.
    speed: Option<f64>,
    may_have_many_paths: bool,
}

/// What one window has shown of one route.
#[derive(Clone, Copy)]
pub(super) struct Assessment {
    pub route: Route,
    pub condition: Condition,
    /// See [`RouteMeter::is_wire_bound`].
    pub is_wire_bound: bool,
    /// The wire holds the link back, the NICs have room, and other flows might take other cables.
    pub may_gain_by_spreading: bool,
    pub expected: Expectation,
    pub load: f64,
    /// What both NICs carried for other processes, as a load, if that was a notable part.
    pub foreign_load: f64,
    /// The standard error of `load`, as a share of it.
    pub error: f64,
    pub loss: f64,
    /// The shortest round trip, in seconds.
    pub round_trip: f64,
    /// The share of the window in which the route was busy. It errs low, since the hosts' counters
    /// cover only this one window.
    busy_share: f64,
    /// The load's bytes, over the whole window.
    throughput: f64,
}

impl Expectation {
    /// `best_rate` is the most that a NIC of the process has delivered, and `ceiling` the most that
    /// is still expected after trials which found nothing better.
    pub fn of(route: &Route, infos: (&PeerInfo, &PeerInfo), best_rate: f64, ceiling: f64) -> Self {
        let megabits = |info: &PeerInfo, end: RouteEnd| info.nic(end.nic?)?.megabits;
        let speeds = [megabits(infos.0, route.from), megabits(infos.1, route.to)];
        let speed = speeds
            .into_iter()
            .flatten()
            .min()
            .map(|it| f64::from(it) * 125e3);
        let nominal = match route.is_rdma() {
            true => speed.unwrap_or(0.0),
            false => speed.map_or(TCP_UNKNOWN_SPEED, |it| it.min(TCP_WITHIN_REACH)),
        };
        let rate = nominal
            .max(best_rate)
            .min(speed.unwrap_or(f64::INFINITY))
            .min(ceiling);
        let is_in_our_subnet = infos.0.route_ends(route.fabric).any(|(end, address)| {
            end == route.from && (address.prefix == 0 || address.subnet().contains(route.to.ip))
        });
        let is_hashed = !route.is_rdma() || route.has_flow_labels();
        Self {
            rate,
            is_measured: best_rate >= FULL * rate,
            speed,
            // Real NICs in one subnet may be joined by aggregated cables, or by tunnels over a routed
            // fabric.
            may_have_many_paths: is_hashed && (speed.is_some() || !is_in_our_subnet),
        }
    }

    fn has_room(&self, load: f64) -> bool {
        self.speed.is_none_or(|speed| load < FULL * speed)
    }
}

impl Assessment {
    pub fn of(meter: &RouteMeter, expected: Expectation) -> Self {
        let (window, load) = (&meter.last, meter.load());
        let is_wire_bound = meter.is_wire_bound();
        // Links that fill a NIC together overflow its queues, and no other route would give them more.
        let is_congested = load >= SATURATED * expected.rate && load > SHARED * window.rate();
        let condition = if is_wire_bound && meter.losses.is_high() && !is_congested {
            Condition::Lossy
        } else if is_wire_bound && load <= SLOW * expected.rate {
            Condition::Slow
        } else {
            Condition::Sound
        };
        Self {
            route: meter.route,
            condition,
            is_wire_bound,
            may_gain_by_spreading: is_wire_bound
                && expected.may_have_many_paths
                && expected.has_room(load),
            expected,
            load,
            foreign_load: 0.0,
            error: window.relative_error(),
            loss: meter.losses.share().unwrap_or(0.0),
            round_trip: meter.round_trip(),
            busy_share: (window.busy - window.error()).max(0.0) / window.elapsed,
            throughput: meter.throughput(),
        }
    }

    /// Clears the route of what other traffic on its NICs explains. `earlier` is the window before, since
    /// one whose samples all happened to be busy shows no error.
    pub fn allow_for(&mut self, traffic: &HostTraffic, earlier: &Self) {
        let busy_share = self.busy_share.min(earlier.busy_share);
        let load = |rate: f64| {
            if rate > 0.0 { rate / busy_share } else { 0.0 }
        };
        let (sent, received) = (load(traffic.sent).max(self.load), load(traffic.received));
        let is_full = |load: f64| load >= FULL * self.expected.rate;
        let is_explained = match self.condition {
            Condition::Sound => false,
            // Acknowledgements wait in the queues of what flows the other way.
            Condition::Slow if is_full(load(traffic.reverse)) || traffic.is_return_congested => {
                true
            }
            Condition::Slow => sent.max(received) > EXPLAINED * self.expected.rate,
            Condition::Lossy => received > SHARED * self.load && is_full(received),
        };
        if is_explained {
            self.condition = Condition::Sound;
        }
        // The sender's count alone would include what is filling a queue in the fabric.
        let total = traffic.sent.min(traffic.received) / self.throughput;
        if total > SHARED {
            self.foreign_load = (total - 1.0) * self.load;
        }
        self.may_gain_by_spreading &= self.expected.has_room(sent.max(received));
    }

    /// Whether a link that stripes over this route and others would do better without it.
    pub fn is_useless(&self) -> bool {
        self.condition == Condition::Lossy || self.load <= USELESS * self.expected.rate
    }

    /// The route's fault, as the log words it after "since".
    pub fn describe(&self) -> String {
        let megabits = |rate: f64| rate / 125e3;
        match self.condition {
            Condition::Lossy => format!("it lost {:.1}% of its packets", 100.0 * self.loss),
            _ => format!(
                "it was slow, at {:.0} Mbit/s of {:.0}",
                megabits(self.load),
                megabits(self.expected.rate)
            ),
        }
    }
}
