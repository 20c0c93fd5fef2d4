//! Sorts both hosts' probes by pair of NICs, and judges whether a job could use every NIC.

use std::net::IpAddr;

use braid::tools::checkup::{Finding, Nic, Probe, ProbeOutcome, Severity, Topic, Unplugged};
use braid::tools::profile::Tuning;
use braid::tools::report::Transport;
use serde::Serialize;

use super::exchange::HostReport;
use crate::style::listed;

#[derive(Serialize)]
pub struct Matrix {
    pub host: String,
    /// Row by row, with this host's NICs as the rows.
    pub pairs: Vec<Pair>,
}

#[derive(Serialize)]
pub struct Pair {
    pub transport: Transport,
    pub local: String,
    pub remote: String,
    pub state: State,
    /// Why the pair does not work.
    pub cause: Option<String>,
    /// The routes, with the preferred one first in each direction.
    pub routes: Vec<Route>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Works,
    OneWay,
    Fails,
    /// A job would not even try.
    NoRoute,
    /// The time limit passed before the probes ended.
    Unknown,
}

#[derive(Serialize)]
pub struct Route {
    /// Whether this host probed the route.
    pub outbound: bool,
    pub from: IpAddr,
    pub to: IpAddr,
    pub roce_v1: bool,
    pub works: bool,
    pub problem: Option<String>,
    #[serde(skip)]
    penalty: u8,
}

/// A host whose engine has started.
#[derive(Clone, Copy)]
struct End<'a> {
    host: &'a str,
    nics: &'a [Nic],
    probes: &'a [Probe],
    unplugged: &'a [Unplugged],
}

impl Matrix {
    /// `None` if either engine did not start. Both hosts come to the same verdict.
    pub fn judge(
        ours: &HostReport,
        theirs: &HostReport,
        findings: &mut Vec<Finding>,
    ) -> Option<Self> {
        for failure in &theirs.failures {
            let message = format!("on {}: {}", theirs.host, failure.message);
            findings.push(failure.topic.failure(message));
        }
        for (side, other) in [(ours, theirs), (theirs, ours)] {
            let (host, other) = (&side.host, &other.host);
            let message = match (&side.nics, &side.probes) {
                (Err(cause), _) => format!("nothing was probed, since on {host} {cause}"),
                (_, Err(cause)) => format!("{host} cannot connect to {other}: {cause}"),
                _ => continue,
            };
            findings.push(Topic::Peer.failure(message));
        }
        let agreement =
            Tuning::check_agreement((&ours.host, ours.tuning), (&theirs.host, theirs.tuning));
        findings.extend(agreement.err().map(|error| Topic::Peer.failure(error)));
        let (ours, theirs) = (End::of(ours)?, End::of(theirs)?);
        let transports = [Transport::Verbs, Transport::Tcp, Transport::Shm].into_iter();
        let matrix = Self {
            host: theirs.host.into(),
            pairs: (transports.flat_map(|transport| pairs(transport, ours, theirs))).collect(),
        };
        findings.extend(matrix.unusable_nics(ours, theirs, |pair| &pair.local));
        findings.extend(matrix.unusable_nics(theirs, ours, |pair| &pair.remote));
        findings.extend(matrix.warnings());
        if matrix.pairs.iter().any(|pair| pair.state == State::Unknown) {
            let message = "time ran out before every pair was probed; raise --timeout";
            findings.push(Topic::Peer.failure(message));
        }
        Some(matrix)
    }

    /// The faults that a job would work around at a cost. One cause often affects many pairs.
    fn warnings(&self) -> impl Iterator<Item = Finding> {
        let kinds = [Pair::second_choice, Pair::one_way, Pair::unshared_memory];
        kinds.into_iter().filter_map(|kind| {
            let mut messages = self.pairs.iter().filter_map(kind);
            let first = messages.next()?;
            Some(Topic::Peer.warning(match messages.count() {
                0 => first,
                more => format!("{first} (and {more} more like it)"),
            }))
        })
    }

    /// Reports the NICs with no working pair. A single dead pair is normal between separate rails.
    fn unusable_nics(&self, end: End, peer: End, name_in: fn(&Pair) -> &String) -> Vec<Finding> {
        let has_ports = end.nics.iter().any(|nic| nic.transport == Transport::Verbs);
        let judge = |Nic { name, transport }: &Nic| {
            let pairs = self.pairs.iter().filter(|it| it.transport == *transport);
            let pairs: Vec<_> = pairs.filter(|pair| name_in(pair) == name).collect();
            if (pairs.iter()).any(|pair| matches!(pair.state, State::Works | State::Unknown)) {
                return None;
            }
            let (severity, filter) = match transport {
                Transport::Verbs => (Severity::Failure, "NCCL_IB_HCA"),
                // Beside RDMA ports, an interface is not a device and serves only as a fallback.
                _ if has_ports => (Severity::Warning, "NCCL_SOCKET_IFNAME"),
                _ => (Severity::Failure, "NCCL_SOCKET_IFNAME"),
            };
            let (host, other) = (end.host, peer.host);
            // A port that is down on both hosts was most likely never cabled.
            let unplugged = peer
                .unplugged
                .iter()
                .filter(|it| it.transport == *transport);
            let unplugged =
                unplugged.filter(|it| end.unplugged.iter().all(|own| own.name != it.name));
            let unplugged: Vec<_> = unplugged.map(|it| &it.name).collect();
            let message = if !unplugged.is_empty() {
                format!(
                    "{} on {other} has no link, which leaves {name} on {host} nothing to reach; \
                     check the cable and the switch port at {other}",
                    listed(&unplugged)
                )
            } else if pairs.is_empty() {
                format!(
                    "{name} on {host} is of no use, since {other} has no RDMA port; give it one, \
                     or set BRAID_TRANSPORTS=tcp on both"
                )
            } else {
                format!(
                    "{name} on {host} reaches no NIC of {other}; mend what its pairs show, or \
                     leave it out with {filter}"
                )
            };
            Some(Topic::Peer.finding(severity, message))
        };
        end.nics.iter().filter_map(judge).collect()
    }
}

impl<'a> End<'a> {
    fn of(side: &'a HostReport) -> Option<Self> {
        Some(Self {
            host: &side.host,
            nics: side.nics.as_ref().ok()?,
            probes: side.probes.as_ref().ok()?,
            unplugged: &side.unplugged,
        })
    }

    fn name(self, transport: Transport, nic: Option<usize>, address: IpAddr) -> String {
        match nic.and_then(|nic| self.nics.get(nic)) {
            _ if transport == Transport::Shm => self.host.into(),
            Some(nic) => nic.name.clone(),
            None => address.to_string(),
        }
    }
}

fn pairs(transport: Transport, ours: End, theirs: End) -> Vec<Pair> {
    let mut routes = Vec::new();
    for (sender, receiver, outbound) in [(ours, theirs, true), (theirs, ours, false)] {
        for probe in sender.probes.iter().filter(|it| it.transport == transport) {
            let from = sender.name(transport, probe.from_nic, probe.from);
            let to = receiver.name(transport, probe.to_nic, probe.to);
            let ends = if outbound { [from, to] } else { [to, from] };
            routes.push((ends, outbound, probe));
        }
    }
    routes.sort_by_key(|(_, outbound, probe)| (!outbound, probe.penalty));
    let [rows, columns] = [(0, ours), (1, theirs)].map(|(side, end)| {
        let nics = end.nics.iter().filter(|nic| nic.transport == transport);
        let mut names: Vec<_> = nics.map(|nic| &nic.name).collect();
        for (ends, ..) in &routes {
            if !names.contains(&&ends[side]) {
                names.push(&ends[side]);
            }
        }
        names
    });
    let pair = |local: &String, remote: &String| {
        let names = [local, remote];
        let own = routes.iter().filter(|(ends, ..)| ends.each_ref() == names);
        let own = own.map(|&(_, outbound, probe)| Route::new(outbound, probe));
        Pair::new(transport, local, remote, own.collect())
    };
    let row = |local| columns.iter().map(move |remote| pair(local, remote));
    rows.into_iter().flat_map(row).collect()
}

impl Pair {
    fn new(transport: Transport, local: &str, remote: &str, routes: Vec<Route>) -> Self {
        let direction = |outbound| routes.iter().filter(move |it| it.outbound == outbound);
        let is_broken = |&outbound: &bool| direction(outbound).all(|it| it.problem.is_some());
        let is_undecided =
            |outbound| !is_broken(&outbound) && !direction(outbound).any(|it| it.works);
        let broken = [true, false].into_iter().filter(is_broken);
        let failure = broken.flat_map(direction).next().map(Route::failure);
        let (state, cause) = match (failure, routes.iter().any(|route| route.works)) {
            _ if routes.is_empty() => (State::NoRoute, Some(no_route(transport).into())),
            _ if is_undecided(true) || is_undecided(false) => (State::Unknown, None),
            (None, _) => (State::Works, None),
            (failure, true) => (State::OneWay, failure),
            (failure, false) => (State::Fails, failure),
        };
        Self {
            transport,
            local: local.into(),
            remote: remote.into(),
            state,
            cause,
            routes,
        }
    }

    fn second_choice(&self) -> Option<String> {
        let is_passed_over = |route: &&Route| {
            let others = self
                .routes
                .iter()
                .filter(|it| it.outbound == route.outbound);
            let best = others.filter(|it| it.works).map(|it| it.penalty).min();
            route.problem.is_some() && best.is_some_and(|best| best > route.penalty)
        };
        let (local, remote) = (&self.local, &self.remote);
        Some(format!(
            "{local} and {remote} reach each other only by a second choice of address, since the \
             first fails: {}",
            self.routes.iter().find(is_passed_over)?.failure()
        ))
    }

    fn one_way(&self) -> Option<String> {
        let is_one_way = self.state == State::OneWay;
        let cause = self.cause.as_ref().filter(|_| is_one_way)?;
        let (local, remote) = (&self.local, &self.remote);
        Some(format!(
            "{local} and {remote} connect in one direction only: {cause}"
        ))
    }

    fn unshared_memory(&self) -> Option<String> {
        let is_failed_shm = self.transport == Transport::Shm && self.state == State::Fails;
        let cause = self.cause.as_ref().filter(|_| is_failed_shm)?;
        Some(format!(
            "the peer is on this machine, but shared memory cannot be used: {cause}"
        ))
    }
}

impl Route {
    fn new(outbound: bool, probe: &Probe) -> Self {
        Self {
            outbound,
            from: probe.from,
            to: probe.to,
            roce_v1: probe.roce_v1,
            works: probe.outcome == ProbeOutcome::Works,
            problem: match &probe.outcome {
                ProbeOutcome::Fails(problem) => Some(problem.clone()),
                _ => None,
            },
            penalty: probe.penalty,
        }
    }

    fn failure(&self) -> String {
        let version = if self.roce_v1 { " by RoCE v1" } else { "" };
        let problem = self.problem.as_deref().unwrap_or_default();
        // Shared memory has no addresses.
        if self.to.is_unspecified() {
            return problem.into();
        }
        format!("{} to {}{version}: {problem}", self.from, self.to)
    }
}

fn no_route(transport: Transport) -> &'static str {
    match transport {
        Transport::Verbs => "they are on different fabrics, or have no GIDs of one kind",
        _ => {
            "they share no subnet, and the kernel routes nothing between them, or rp_filter forbids it"
        }
    }
}
