//! One scrape's samples, and which series a rank has.
//!
//! No label names a peer, a connection or an error's text. Nothing is kept between scrapes, so a
//! rank's series end when it does.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use braid::tools::report::{Cause, Condition, Direction, Path, PathState, PeerState, Report};
use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, MetricFamily, MetricType};
use serde::Serialize;

use crate::ranks::Rank;
use crate::style;

macro_rules! metrics {
    ($($constant:ident = $name:literal, $help:literal;)*) => {
        $(const $constant: Metric = Metric { name: $name, help: $help };)*
    };
}

metrics! {
    RANKS = "braid_ranks", "Processes on this host that run Braid.";
    RANK_UP = "braid_rank_up", "1 if the rank answered, and 0 if it is stopped or of another release.";
    RANK_INFO = "braid_rank_info", "The rank's host name and program.";
    UPTIME = "braid_rank_uptime_seconds", "Time since Braid started in the rank.";
    BYTES = "braid_bytes_total", "Bytes carried, with those sent again after a failover.";
    MESSAGES = "braid_messages_total", "Messages carried; a striped one counts on its first path.";
    RETRIES = "braid_retries_total", "TCP segments sent again, and chunks left to another path.";
    FAILOVERS = "braid_failovers_total", "Links that left a path because of a fault.";
    FAILBACKS = "braid_failbacks_total", "Links that came back to a path.";
    RECONNECTIONS = "braid_reconnections_total", "Links that reconnected on the same path after a fault.";
    FAILED_TRIALS = "braid_failed_trials_total", "Links that tried another path or more flows, and gained nothing.";
    WIRE_TIME = "braid_wire_seconds_total", "Time in which paths had bytes on the wire, summed over the paths.";
    PEER_TIME = "braid_peer_wait_seconds_total", "Time in which paths waited for the receiver, summed over the paths.";
    APPLICATION_TIME = "braid_application_wait_seconds_total", "Time in which paths had nothing to send, summed over the paths.";
    IMPAIRED = "braid_impaired_paths", "Sending paths that are slow or lossy, whether used or avoided.";
    PATH_RATE = "braid_lowest_path_rate_bytes_per_second", "The lowest rate while busy among the paths in use.";
    FLOW_RATE = "braid_lowest_flow_rate_bytes_per_second", "The lowest rate while busy among their flows.";
    DELAY = "braid_longest_path_delay_seconds", "The longest mean time to an acknowledgement among the paths in use.";
    LOSS = "braid_highest_path_loss_ratio", "The highest share of lost packets among the TCP paths in use.";
    LINKS = "braid_links", "Open connections.";
    PEERS = "braid_peers", "Peers, by the worst state of any link to them.";
    PATHS = "braid_paths", "Paths to all peers, by state.";
    STALLED = "braid_stalled_links", "Links on which the rank waits, by cause.";
    LONGEST_STALL = "braid_longest_stall_seconds", "The longest wait that is going on, by cause.";
    LONGEST_LISTEN = "braid_longest_listen_seconds", "The longest wait for a sender to connect.";
    NIC_UP = "braid_nic_up", "1 if the rank can use the NIC.";
    NIC_DRAINED = "braid_nic_drained", "1 if braid drain keeps the rank off the NIC.";
    LOST_STANDBYS = "braid_lost_standbys", "Standby paths that have died and have not come back.";
    FALLBACK_LINKS = "braid_fallback_links", "Links that use TCP between two RDMA hosts.";
    PORT_RETRIES = "braid_port_retries_total", "Retries that an RDMA port counted, for all its users.";
}

/// Bounds the series of one rank, since with `--all-users` any user can write a report.
const MAX_ENTRIES: usize = 256;

// Each state has a series even at 0, so that a graph has no gaps and an alert has a value.
const PEER_STATES: [PeerState; 7] = {
    use PeerState::*;
    [Ok, Closed, Connecting, Degraded, Waiting, Down, Failed]
};
const PATH_STATES: [PathState; 8] = {
    use PathState::*;
    [
        Active, Silent, Down, Held, Avoided, Standby, Drained, Closed,
    ]
};
const CAUSES: [Cause; 6] = {
    use Cause::*;
    [
        PeerHasNotPosted,
        InTransit,
        PeerStopped,
        Connecting,
        PathDown,
        Failed,
    ]
};

pub fn describe(ranks: &[Rank]) -> Page {
    let mut page = Page::default();
    // A process that has loaded two copies of Braid gives two reports.
    let all: BTreeSet<_> = ranks.iter().map(|rank| rank.pid).collect();
    let unanswered = ranks.iter().filter(|rank| rank.problem.is_some());
    let silent: BTreeSet<_> = unanswered.map(|rank| rank.pid).collect();
    page.add(RANKS, &Labels::default(), all.len() as f64);
    for rank in ranks {
        let (report, answers) = (&rank.report, !silent.contains(&rank.pid));
        // Two jobs may each have a rank 0, and a process need have no rank at all.
        let number = report.process.rank.map(|it| it.to_string());
        let own = Labels::default().and("pid", &rank.pid.to_string());
        let own = own.and("rank", &number.unwrap_or_default());
        // Prometheus has a label `job` of its own.
        let own = (report.job.iter()).fold(own, |labels, job| labels.and("job_id", job));
        let names = own.and("host", &report.process.host);
        // Arguments may hold secrets.
        let program = rank.command.split(' ').next().unwrap_or_default();
        page.raise_to(RANK_INFO, &names.and("program", program), 1.0);
        page.raise_to(RANK_UP, &own, answers.into());
        // A stale counter is still valid, but a stale state would be taken for the present one.
        add_traffic(&mut page, &own, report);
        if answers {
            page.raise_to(UPTIME, &own, report.uptime_seconds);
            page.raise_to(LONGEST_LISTEN, &own, report.longest_listen_seconds);
            add_nics(&mut page, &own, report);
            add_peers(&mut page, &own, report);
            add_readings(&mut page, &own, report);
            add_stalls(&mut page, &own, report);
        }
    }
    page
}

fn add_traffic(page: &mut Page, own: &Labels, report: &Report) {
    for total in report.totals.iter().take(MAX_ENTRIES) {
        let labels = own.and("direction", &label_of(total.direction));
        let labels = labels.and("transport", &label_of(total.transport));
        let (labels, counts) = (labels.and("nic", &total.nic), total.counts);
        for (metric, count) in [
            (BYTES, counts.bytes),
            (MESSAGES, counts.messages),
            (RETRIES, counts.retries),
            (FAILOVERS, counts.failovers),
            (FAILBACKS, counts.failbacks),
            (RECONNECTIONS, counts.reconnections),
            (FAILED_TRIALS, counts.failed_trials),
        ] {
            page.add(metric, &labels, count as f64);
        }
        if let Some(times) = total.times {
            page.add(WIRE_TIME, &labels, times.wire_seconds);
            page.add(PEER_TIME, &labels, times.peer_seconds);
            page.add(APPLICATION_TIME, &labels, times.application_seconds);
        }
    }
}

/// Each NIC that has sent gets the worst readings of its paths, however many peers those lead to.
fn add_readings(page: &mut Page, own: &Labels, report: &Report) {
    let mut by_nic = BTreeMap::<_, Vec<&Path>>::new();
    for path in report.peers.iter().flat_map(|peer| &peer.paths) {
        let nic = (path.direction, path.transport, &path.local.nic);
        by_nic.entry(nic).or_default().push(path);
    }
    let totals = report.totals.iter().take(MAX_ENTRIES);
    for total in totals.filter(|it| it.direction == Direction::Send) {
        let labels = own.and("transport", &label_of(total.transport));
        let labels = labels.and("nic", &total.nic);
        let paths = by_nic
            .remove(&(total.direction, total.transport, &total.nic))
            .unwrap_or_default();
        let impairments = paths.iter().filter_map(|path| path.impairment());
        for (condition, count) in count_by_value([Condition::Slow, Condition::Lossy], impairments) {
            page.add(IMPAIRED, &labels.and("condition", condition.name()), count);
        }
        for path in paths.iter().filter(|path| path.links > 0) {
            if let Some(reading) = path.reading {
                page.lower_to(PATH_RATE, &labels, reading.bytes_per_second);
                page.raise_to(DELAY, &labels, reading.delay_seconds);
                if let Some(loss) = reading.loss {
                    page.raise_to(LOSS, &labels, loss);
                }
            }
            if let Some(flow) = path.slowest_flows.first() {
                page.lower_to(FLOW_RATE, &labels, flow.bytes_per_second);
            }
        }
    }
}

fn add_nics(page: &mut Page, own: &Labels, report: &Report) {
    let paths = report.peers.iter().flat_map(|peer| &peer.paths);
    let lost = paths.filter(|path| path.is_lost_standby);
    let lost = count_by_value([], lost.map(|path| (path.transport, &path.local.nic)));
    for nic in report.nics.iter().take(MAX_ENTRIES) {
        let labels = own.and("transport", &label_of(nic.transport));
        let works = nic.problem.is_none();
        let labels = labels.and("nic", &nic.name);
        page.raise_to(NIC_UP, &labels, works.into());
        page.raise_to(NIC_DRAINED, &labels, nic.is_drained.into());
        page.add(
            LOST_STANDBYS,
            &labels,
            *lost.get(&(nic.transport, &nic.name)).unwrap_or(&0.0),
        );
        // Every rank reads the same counter, so a sum over ranks would multiply it.
        if let Some(retries) = nic.port_retries {
            let port = Labels::default().and("nic", &nic.name);
            page.raise_to(PORT_RETRIES, &port, retries as f64);
        }
    }
}

fn add_peers(page: &mut Page, own: &Labels, report: &Report) {
    let peers = || report.peers.iter();
    let sending = peers().map(|peer| f64::from(peer.sending_links)).sum();
    let receiving = peers().map(|peer| f64::from(peer.receiving_links)).sum();
    for (direction, links) in [(Direction::Send, sending), (Direction::Receive, receiving)] {
        page.add(LINKS, &own.and("direction", &label_of(direction)), links);
    }
    page.add(
        FALLBACK_LINKS,
        own,
        peers().map(|peer| f64::from(peer.fallback_links)).sum(),
    );
    for (state, count) in count_by_value(PEER_STATES, peers().map(|peer| peer.state)) {
        page.add(PEERS, &own.and("state", &label_of(state)), count);
    }
    let states = peers().flat_map(|peer| &peer.paths).map(|path| path.state);
    for (state, count) in count_by_value(PATH_STATES, states) {
        page.add(PATHS, &own.and("state", &label_of(state)), count);
    }
}

fn add_stalls(page: &mut Page, own: &Labels, report: &Report) {
    let stalls = report.peers.iter().flat_map(|peer| &peer.stalls);
    let stalls = stalls.map(|stall| (stall.cause, stall.links, stall.seconds));
    let none = CAUSES.map(|cause| (cause, 0, 0.0));
    for (cause, links, seconds) in stalls.chain(none) {
        let labels = own.and("cause", &label_of(cause));
        page.add(STALLED, &labels, links.into());
        page.raise_to(LONGEST_STALL, &labels, seconds);
    }
}

fn count_by_value<T: Ord>(
    known: impl IntoIterator<Item = T>,
    seen: impl Iterator<Item = T>,
) -> BTreeMap<T, f64> {
    let mut counts = BTreeMap::from_iter(known.into_iter().map(|it| (it, 0.0)));
    for item in seen {
        *counts.entry(item).or_default() += 1.0;
    }
    counts
}

/// Spells an enum's variant as `braid status --json` does.
fn label_of(variant: impl Serialize) -> String {
    let json = serde_json::json!(variant);
    json.as_str().map_or_else(|| json.to_string(), String::from)
}

const MAX_LABEL_CHARS: usize = 128;

/// A metric is a counter if its name ends in `_total`, and otherwise a gauge.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Metric {
    pub name: &'static str,
    pub help: &'static str,
}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels(Vec<(&'static str, String)>);

/// The `prometheus` crate's own metric vectors will not do: they hash label values with nothing
/// between them, and so take pid 12 with rank 3 for pid 1 with rank 23.
#[derive(Default)]
pub struct Page(BTreeMap<Metric, BTreeMap<Labels, f64>>);

impl Labels {
    pub fn and(&self, name: &'static str, value: &str) -> Self {
        let value: String = value.chars().take(MAX_LABEL_CHARS).collect();
        let mut labels = self.clone();
        labels.0.push((name, style::sanitize(&value)));
        labels
    }
}

impl Page {
    pub fn add(&mut self, metric: Metric, labels: &Labels, amount: f64) {
        *self.sample(metric, labels) += amount;
    }

    pub fn raise_to(&mut self, metric: Metric, labels: &Labels, value: f64) {
        let sample = self.sample(metric, labels);
        *sample = sample.max(value);
    }

    pub fn lower_to(&mut self, metric: Metric, labels: &Labels, value: f64) {
        let samples = self.0.entry(metric).or_default();
        let sample = samples.entry(labels.clone()).or_insert(value);
        *sample = sample.min(value);
    }

    pub fn encode(self) -> Result<String> {
        let families: Vec<_> = self.0.into_iter().map(family).collect();
        Ok(TextEncoder::new().encode_to_string(&families)?)
    }

    fn sample(&mut self, metric: Metric, labels: &Labels) -> &mut f64 {
        let samples = self.0.entry(metric).or_default();
        samples.entry(labels.clone()).or_default()
    }
}

fn family((metric, samples): (Metric, BTreeMap<Labels, f64>)) -> MetricFamily {
    let mut family = MetricFamily::default();
    family.set_name(metric.name.into());
    family.set_help(metric.help.into());
    family.set_field_type(if metric.name.ends_with("_total") {
        MetricType::COUNTER
    } else {
        MetricType::GAUGE
    });
    family.set_metric(samples.into_iter().map(sample).collect());
    family
}

/// The encoder reads whichever value suits the family.
fn sample((labels, value): (Labels, f64)) -> proto::Metric {
    let pair = |(name, value): (&str, String)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value);
        pair
    };
    let mut sample = proto::Metric::from_label(labels.0.into_iter().map(pair).collect());
    let (mut counter, mut gauge) = (proto::Counter::default(), proto::Gauge::default());
    counter.set_value(value);
    gauge.set_value(value);
    sample.set_counter(counter);
    sample.set_gauge(gauge);
    sample
}
