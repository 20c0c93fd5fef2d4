//! A link's meters: one for each flow, one for each route, and one for the whole.

use std::time::{Duration, Instant};

use super::{Condition, SteeringContext};
use crate::meter::{
    Activity, FlowCounters, FlowSample, Interval, Losses, Reading, Tally, TcpSample,
};
use crate::route::round_trips::RoundTrips;
use crate::route::{Route, distinct};
use crate::shared_meter::RouteActivity;

/// New flows need this long to fill the queues and to find their rate.
const WARM_UP: Duration = Duration::from_millis(100);
/// That time is longer at a distance, where slow start doubles a window once in each round trip.
const WARM_UP_ROUND_TRIPS: u32 = 16;
/// A window lasts for this many round trips, so that one overflow of a queue spoils only that one.
const WINDOW_ROUND_TRIPS: u32 = 4;
/// A stream whose round trips have grown by this factor has built a queue in the network.
const QUEUEING: f64 = 1.25;
/// A busy link's tick that is this many ticks late shows a lack of CPU, and says nothing of the wire.
const LATE_TICKS: f64 = 4.0;
/// An adapter does not tell its round trip. On a LAN, this time is enough to cross the cluster.
const RDMA_ROUND_TRIP: Duration = Duration::from_micros(25);
/// The share of a window's busy time in which a link may have too little in flight. Each message's
/// last bytes count as that.
const MAX_UNDERFILLED: f64 = 0.25;
/// A route is no longer called slow once it has certainly delivered this many times as much.
const RECOVERY: f64 = 2.0;

/// What a link has measured on one of its routes.
#[derive(Clone, Debug)]
pub struct RouteReading {
    /// The route.
    pub route: Route,
    /// Whether the route is slow or lossy.
    pub condition: Condition,
    /// When the route was last judged, if it has been.
    pub renewed: Option<Instant>,
    /// The latest precise measurement of each flow that has one, and when that ended.
    pub flows: Vec<(Instant, Reading)>,
}

/// A link's own rate, and its load: what the process sent through its NICs, over its busy time.
#[derive(Clone, Copy, Default)]
pub(super) struct Rates {
    pub own: f64,
    pub load: f64,
}

/// The sums behind [`Rates`], which differ only in their bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Tallies {
    pub own: Tally,
    pub load: Tally,
}

#[derive(Default)]
pub(super) struct Meters {
    /// The route of each rail, as an index into `routes`.
    rails: Vec<usize>,
    pub routes: Vec<RouteMeter>,
    flows: Vec<FlowMeter>,
    /// The window, which is the run of ticks that the next judgement is made from.
    window: Tally,
    /// All that the paths in use have done since they warmed up.
    pub since_activation: Tallies,
    /// When they were activated, and the bytes that they have delivered since.
    delivered: Option<(Instant, u64)>,
    last_tick: Option<Instant>,
    warm_from: Option<Instant>,
}

pub(super) struct RouteMeter {
    pub route: Route,
    pub condition: Condition,
    /// See [`RouteReading::renewed`].
    pub renewed: Option<Instant>,
    /// The route's part in the last window.
    pub last: Tally,
    /// What the process sent through the route's NIC in that window.
    last_nic_bytes: f64,
    /// The losses of the last few windows.
    pub losses: Losses,
    /// The shortest round trip of any stream.
    round_trip: Option<Duration>,
    /// The route's round trip by the peer session's measurement, or zero on a LAN.
    distance: Duration,
    /// A stream's round trips showed a queue at the last tick. `None` on RDMA, which does not tell.
    has_queue: Option<bool>,
    /// The busy time in which the link had too little in flight to fill the wire, in the last window
    /// and in this one.
    underfilled: (f64, f64),
    /// The same for the busy time in which distant streams had built no queue.
    unqueued: (f64, f64),
    window: Tally,
    /// The NIC's count of bytes at the start of the window, and now.
    nic_bytes: (u64, u64),
    pub uncollected: Option<RouteActivity>,
}

#[derive(Default)]
struct FlowMeter {
    route: usize,
    counters: FlowCounters,
    window: Tally,
    last: Option<(Instant, Reading)>,
}

impl Tallies {
    pub fn rates(&self, rate_of: impl Fn(&Tally) -> f64) -> Rates {
        Rates {
            own: rate_of(&self.own),
            load: rate_of(&self.load),
        }
    }
}

impl Meters {
    /// Starts on new paths. What is known of routes that the link keeps stays.
    pub fn activate(&mut self, now: Instant, rails: &[Route]) {
        let (routes, mut old) = (distinct(rails), std::mem::take(&mut self.routes));
        let position = |rail| routes.iter().position(|route| route == rail);
        let meter = |&route: &Route| {
            let known = old.iter().position(|meter| meter.route == route);
            known.map_or_else(|| RouteMeter::new(route), |at| old.swap_remove(at))
        };
        *self = Self {
            rails: rails.iter().filter_map(position).collect(),
            routes: routes.iter().map(meter).collect(),
            delivered: Some((now, 0)),
            last_tick: Some(now),
            ..Self::default()
        };
    }

    /// What the paths in use have delivered in a second, busy or not.
    pub fn throughput(&self, now: Instant) -> f64 {
        let delivered = self.delivered.filter(|&(since, _)| since < now);
        delivered.map_or(0.0, |(since, bytes)| {
            bytes as f64 / (now - since).as_secs_f64()
        })
    }

    /// Starts the measurement anew, since the paths are not complete yet.
    pub fn warm_up_again(&mut self) {
        self.warm_from = None;
    }

    /// Takes one tick's samples. Returns the rates of the window, if it has ended with them.
    pub fn observe(
        &mut self,
        now: Instant,
        (samples, awaits_grant): (&[FlowSample], bool),
        (tick, round_trips): (Duration, &RoundTrips),
        context: &SteeringContext,
    ) -> Option<Rates> {
        let last_tick = self.last_tick.replace(now)?;
        let interval = Interval {
            elapsed: now.saturating_duration_since(last_tick).as_secs_f64(),
            tick: tick.as_secs_f64(),
        };
        self.flows.resize_with(samples.len(), FlowMeter::default);
        let idle = Activity {
            waits_for_peer: awaits_grant,
            ..Activity::default()
        };
        let mut distance = Duration::ZERO;
        for meter in &mut self.routes {
            (meter.distance, meter.has_queue) = (round_trips.distance(&meter.route), None);
            distance = distance.max(meter.distance);
        }
        let mut by_route = vec![idle; self.routes.len()];
        for (flow, &sample) in self.flows.iter_mut().zip(samples) {
            flow.route = self.rails[sample.rail];
            by_route[flow.route] = by_route[flow.route].and(flow.observe(now, sample, interval));
            if let Some(tcp) = &sample.tcp {
                self.routes[flow.route].note_round_trips(tcp, sample.queued > 0);
            }
        }
        let whole = by_route.iter().copied().fold(idle, Activity::and);
        if let Some((_, bytes)) = &mut self.delivered {
            *bytes += whole.bytes;
        }
        if whole.bytes > 0 || whole.is_busy {
            let warm_up = WARM_UP.max(WARM_UP_ROUND_TRIPS * distance);
            self.warm_from.get_or_insert(now + warm_up - tick);
        }
        let is_warm = self
            .warm_from
            .is_some_and(|time| last_tick + tick / 2 >= time);
        let is_late = self.window.was_busy() && interval.elapsed > LATE_TICKS * interval.tick;
        let mut load = Activity { bytes: 0, ..whole };
        for (meter, activity) in self.routes.iter_mut().zip(by_route) {
            let before = meter.nic_bytes.1;
            meter.nic_bytes.1 = context.count(now, &meter.route, activity, interval.tick);
            load.bytes += meter.nic_bytes.1 - before;
            meter.uncollected = Some(RouteActivity { activity, tick });
            if !is_warm {
                meter.start_window();
            } else if is_late {
                meter.nic_bytes.0 += meter.nic_bytes.1 - before;
            } else {
                meter.add(activity, interval);
            }
            // A route that has recovered is seldom busy, so its next window may be long in coming.
            if meter.condition == Condition::Slow
                && meter.window.least_rate() > RECOVERY * meter.load()
            {
                meter.condition = Condition::Sound;
            }
        }
        if !is_warm {
            (self.window, self.since_activation) = Default::default();
        }
        if !is_warm || is_late {
            return None;
        }
        self.since_activation.own.add(whole, interval);
        self.since_activation.load.add(load, interval);
        self.window.add(whole, interval);
        let is_long = self.window.busy >= (WINDOW_ROUND_TRIPS * distance).as_secs_f64();
        (is_long && self.window.is_complete()).then(|| {
            self.routes.iter_mut().for_each(|it| it.end_window(now));
            let window = self.window.take();
            let loads = self.routes.iter().map(|it| it.last_nic_bytes);
            Rates {
                own: window.rate(),
                load: loads.sum::<f64>() / window.busy,
            }
        })
    }

    pub fn readings(&self) -> Vec<RouteReading> {
        let reading = |(index, meter): (usize, &RouteMeter)| {
            let flows = self.flows.iter().filter(|flow| flow.route == index);
            RouteReading {
                route: meter.route,
                condition: meter.condition,
                renewed: meter.renewed,
                flows: flows.filter_map(|it| it.last).collect(),
            }
        };
        self.routes.iter().enumerate().map(reading).collect()
    }
}

impl RouteMeter {
    fn new(route: Route) -> Self {
        Self {
            route,
            condition: Condition::Sound,
            renewed: None,
            last: Tally::default(),
            last_nic_bytes: 0.0,
            losses: Losses::default(),
            round_trip: None,
            distance: Duration::ZERO,
            has_queue: None,
            underfilled: (0.0, 0.0),
            unqueued: (0.0, 0.0),
            window: Tally::default(),
            nic_bytes: (0, 0),
            uncollected: None,
        }
    }

    /// The route's load in the last window. It is infinite if the route was never found busy.
    pub fn load(&self) -> f64 {
        self.last_nic_bytes.max(1.0) / self.last.busy
    }

    /// The same bytes, over the whole window.
    pub fn throughput(&self) -> f64 {
        self.last_nic_bytes.max(1.0) / self.last.elapsed
    }

    /// The shortest round trip, in seconds.
    pub fn round_trip(&self) -> f64 {
        let assumed = RDMA_ROUND_TRIP.max(self.distance);
        self.round_trip.unwrap_or(assumed).as_secs_f64()
    }

    /// Whether the last window has measured the wire. A link that sends little at a time is held back
    /// by the round trip instead. So are distant streams that neither build a queue nor lose packets,
    /// since TCP's windows limit those.
    pub fn is_wire_bound(&self) -> bool {
        let is_brief = |time: f64| time <= MAX_UNDERFILLED * self.last.busy;
        self.last.is_precise()
            && is_brief(self.underfilled.0)
            && (is_brief(self.unqueued.0) || self.losses.is_high())
    }

    fn note_round_trips(&mut self, tcp: &TcpSample, is_busy: bool) {
        let least = tcp
            .round_trip
            .min(self.round_trip.unwrap_or(tcp.round_trip));
        self.round_trip = Some(least);
        // An idle stream still reports the queue that it last met.
        let has_queue = is_busy && tcp.smoothed_round_trip >= self.distance.mul_f64(QUEUEING);
        self.has_queue = self.has_queue.max(Some(has_queue));
    }

    /// Judges each tick by itself, since a few large messages would decide a mean of the queue.
    fn add(&mut self, activity: Activity, interval: Interval) {
        let busy = self.window.busy;
        self.window.add(activity, interval);

        if (activity.queued as f64) < 2.0 * self.round_trip() * self.window.rate() {
            self.underfilled.1 += self.window.busy - busy;
        }
        if self.has_queue == Some(false) {
            self.unqueued.1 += self.window.busy - busy;
        }
    }

    fn start_window(&mut self) -> Tally {
        self.nic_bytes.0 = self.nic_bytes.1;
        self.underfilled = (self.underfilled.1, 0.0);
        self.unqueued = (self.unqueued.1, 0.0);
        self.window.take()
    }

    fn end_window(&mut self, now: Instant) {
        self.renewed = Some(now);
        self.last_nic_bytes = (self.nic_bytes.1 - self.nic_bytes.0) as f64;
        self.last = self.start_window();
        self.losses.follow(self.last.losses);
    }
}

impl FlowMeter {
    fn observe(&mut self, now: Instant, sample: FlowSample, interval: Interval) -> Activity {
        let activity = self.counters.advance(sample);
        self.window.add(activity, interval);
        if self.window.is_complete() {
            self.last = self.window.take().reading().map(|it| (now, it));
        }
        activity
    }
}
