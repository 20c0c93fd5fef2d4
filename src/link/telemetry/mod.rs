//! Makes the reports that commands such as `braid status` read. After the first report, it does
//! nothing until a command asks.

pub mod snapshot;
pub mod stats;
mod verdicts;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::future;

use self::snapshot::LinkSnapshot;
use super::LinkContext;
use crate::device::{Interface, NicState};
use crate::peer::{Peer, PeerSession};
use crate::protocol::handshake::Side;
use crate::protocol::link::NOTABLE_WAIT;
use crate::protocol::route::Route;
use crate::protocol::shared_meter::READING_LIFETIME;
use crate::sys::{process, sysfs};
use crate::telemetry::report::{
    self, Cause, Nic, Path, PathState, PeerState, Report, Stall, Transport,
};
use crate::telemetry::report_file::ReportFile;

/// The reporter pauses after each report, for a multiple of the time that the report took.
const MIN_REST: Duration = Duration::from_millis(20);
const REST_FACTOR: u32 = 4;
const MAX_REST: Duration = Duration::from_millis(500);
/// The limit for reading the ports' counters, which calls firmware that may hang.
const COUNTER_PATIENCE: Duration = Duration::from_millis(300);
const MAX_DETAIL_CHARS: usize = 600;

/// The links of one peer session.
struct SessionLinks {
    session: Arc<PeerSession>,
    peer: Option<Arc<Peer>>,
    links: Vec<LinkSnapshot>,
}

pub fn start_reporter(context: &Arc<LinkContext>) {
    let runtime = &context.base.runtime;
    match ReportFile::new(runtime) {
        Ok(report_file) => {
            let serve = serve(context.clone(), report_file);
            (runtime.spawn_guarded("reporting its status", serve, crate::runtime::log_panic))
                .detach();
        }
        Err(cause) => log::info!("braid status will not see this process: {cause}"),
    }
}

async fn serve(context: Arc<LinkContext>, mut report_file: ReportFile) {
    let (started, runtime) = (Instant::now(), &context.base.runtime);
    // The first report names the process even if it stops before anybody asks.
    let (mut is_asked_for, mut counting) = (false, None);
    let command = process::command_line();
    loop {
        let began = Instant::now();
        let mut report = context.report().await;
        report.command.clone_from(&command);
        report.uptime_seconds = started.elapsed().as_secs_f64();
        let rest = (began.elapsed() * REST_FACTOR).clamp(MIN_REST, MAX_REST);
        if is_asked_for && report.nics.iter().any(is_port) {
            // Only one read runs, since a hung one keeps its thread and failover needs the others.
            let task = counting.get_or_insert_with(|| {
                let nics = report.nics.clone();
                Box::pin(runtime.offload(move || port_retries(&nics)))
            });
            if let Some(counts) = runtime.within(COUNTER_PATIENCE, task).await {
                counting = None;
                for (nic, count) in report.nics.iter_mut().zip(counts.unwrap_or_default()) {
                    nic.port_retries = count;
                }
            }
        }
        if let Err(cause) = report_file.post(&report) {
            log::info!("cannot post a report for braid status: {cause}");
        }
        if std::mem::replace(&mut is_asked_for, true) {
            runtime.sleep(rest).await;
        }
        report_file.next_request().await;
    }
}

impl LinkContext {
    async fn report(&self) -> Report {
        let mut peers = BTreeMap::<String, report::Peer>::new();
        for group in self.links_by_session().await {
            let unanswered = group.peer.as_ref().and_then(|peer| peer.unanswered());
            let (process, stall) = unanswered.unzip();
            if let Some(process) = process.or_else(|| group.session.process()) {
                let known = peers.entry(process.id.clone());
                group.add_to(known.or_insert_with(|| unused(process)), stall);
            }
            future::yield_now().await;
        }
        let mut peers: Vec<_> = peers.into_values().collect();
        peers.retain(|peer| peer.sending_links + peer.receiving_links > 0);
        peers.sort_by_cached_key(|it| (it.process.rank, it.process.host.clone(), it.process.pid));
        let listeners = self.peer_table.waiting_listeners();
        let longest = listeners.iter().map(Instant::elapsed).max();
        Report {
            process: self.base.identity.clone(),
            nics: self.nics(),
            totals: self.base.history.totals(),
            peers,
            listeners: listeners.len() as u32,
            longest_listen_seconds: longest.unwrap_or_default().as_secs_f64(),
            events: self.base.history.events(),
            ..Report::default()
        }
    }

    /// Groups the links by peer session, with the sending sessions first.
    async fn links_by_session(&self) -> Vec<SessionLinks> {
        let key = |session: &Arc<PeerSession>| Arc::as_ptr(session).addr();
        let group = |session: &Arc<PeerSession>, peer| SessionLinks {
            session: session.clone(),
            peer,
            links: Vec::new(),
        };
        let mut links_by_session = HashMap::new();
        for peer in self.peer_table.peers() {
            let session = peer.session.clone();
            links_by_session.insert(key(&session), group(&session, Some(peer)));
        }
        // A link outlives the peer session with a peer that has exited.
        for link in self.watchdog.links() {
            if let Some(snapshot) = link.upgrade().and_then(|link| link.snapshot()) {
                let known = links_by_session.entry(key(&snapshot.session));
                let known = known.or_insert_with(|| group(&snapshot.session, None));
                known.links.push(snapshot);
            }
            future::yield_now().await;
        }
        let mut links_by_session: Vec<_> = links_by_session.into_values().collect();
        links_by_session.sort_by_key(|group| group.session.side == Side::Receiving);
        links_by_session
    }

    fn nics(&self) -> Vec<Nic> {
        let mut nics = Vec::new();
        for nic in self.base.network.nics() {
            let (name, transport, problem) = match nic {
                NicState::Port(port) => {
                    let problem = port.addresses.err().map(|problem| problem.reason());
                    (port.name, Transport::Verbs, problem)
                }
                NicState::Interface(name, addresses) => {
                    let problem = || Interface::absence(&name).to_string();
                    let problem = addresses.is_empty().then(problem);
                    (name, Transport::Tcp, problem)
                }
                NicState::SharedMemory => continue,
            };
            nics.push(Nic {
                name,
                transport,
                problem,
                port_retries: None,
            });
        }
        nics.sort_by_key(|nic| nic.transport);
        nics
    }
}

impl SessionLinks {
    /// `unanswered` describes the links that still wait for the peer's handshake.
    fn add_to(self, peer: &mut report::Peer, unanswered: Option<Stall>) {
        let links = self.links.len() as u32 + unanswered.as_ref().map_or(0, |stall| stall.links);
        match self.session.side {
            Side::Sending => peer.sending_links += links,
            Side::Receiving => peer.receiving_links += links,
        }
        for (route, mut path) in self.session.paths(self.peer.as_deref()) {
            let users = self.links.iter().filter(|it| it.routes.contains(&route));
            path.links = users.clone().count() as u32;
            let is_silent = users.clone().any(|link| link.is_silent);
            (path.state, path.problem) = match (path.links, is_silent, path.state) {
                (0, ..) if self.session.gone().is_some() => (PathState::Closed, None),
                (0, ..) | (_, true, PathState::Down) => (path.state, path.problem),
                (_, true, _) => (PathState::Silent, None),
                (_, false, _) => (PathState::Active, None),
            };
            self.judge(route, &mut path);
            if path.impairment().is_some() || path.state == PathState::Avoided {
                peer.state = peer.state.max(PeerState::Degraded);
            }
            peer.paths.push(path);
        }
        if unanswered.is_some() || self.links.iter().any(|link| link.is_connecting) {
            peer.state = peer.state.max(PeerState::Connecting);
        }
        if self.links.iter().any(|link| link.is_closed) {
            peer.state = peer.state.max(PeerState::Closed);
        }
        if self.links.iter().any(|link| link.is_detour) {
            peer.state = peer.state.max(PeerState::Degraded);
        }
        let is_notable = |stall: &Stall| stall.seconds >= NOTABLE_WAIT.as_secs_f64();
        peer.stalls.extend(unanswered.filter(is_notable));
        for stall in self.stalls() {
            peer.state = peer.state.max(match stall.cause {
                Cause::PeerHasNotPosted | Cause::InTransit | Cause::PeerStopped => {
                    PeerState::Waiting
                }
                Cause::Connecting => PeerState::Connecting,
                Cause::PathDown => PeerState::Down,
                Cause::Failed => PeerState::Failed,
            });
            peer.stalls.push(stall);
        }
    }

    /// Adds what the links have found the path to be, and drops a reading that is out of date.
    fn judge(&self, route: Route, path: &mut Path) {
        let verdicts_of = |routes: fn(&LinkSnapshot) -> &[Route]| {
            let links = self
                .links
                .iter()
                .filter(move |it| routes(it).contains(&route));
            links.map(move |link| link.verdicts.iter().find(|it| it.route == route))
        };
        if path.links > 0 {
            let verdicts: Vec<_> = verdicts_of(|link| &link.routes).flatten().collect();
            verdicts::add_to(path, &verdicts, Instant::now());
            (path.reading).take_if(|it| it.seconds_ago >= READING_LIFETIME.as_secs_f64());
        } else if matches!(path.state, PathState::Standby | PathState::Held)
            && verdicts_of(|link| &link.avoided).next().is_some()
        {
            let verdicts = verdicts_of(|link| &link.avoided).flatten();
            path.state = PathState::Avoided;
            path.condition = verdicts.map(|it| it.condition.into()).max();
        } else {
            path.reading = None;
        }
    }

    /// Returns the longest stall of each cause, with the number of links that share the cause.
    fn stalls(mut self) -> Vec<Stall> {
        self.links.sort_by_key(|link| link.stall);
        let mut stalls = Vec::<Stall>::new();
        for link in self.links {
            match (link.stall, stalls.last_mut()) {
                (None, _) => {}
                (Some((cause, _)), Some(stall)) if stall.cause == cause => stall.links += 1,
                (Some((cause, since)), _) => {
                    let detail: String = (link.explain)().chars().take(MAX_DETAIL_CHARS).collect();
                    stalls.push(Stall {
                        direction: self.session.side.into(),
                        cause,
                        links: 1,
                        seconds: since.elapsed().as_secs_f64(),
                        detail: (!detail.is_empty()).then_some(detail),
                    });
                }
            }
        }
        stalls
    }
}

fn unused(process: report::Process) -> report::Peer {
    report::Peer {
        process,
        state: PeerState::Ok,
        sending_links: 0,
        receiving_links: 0,
        paths: Vec::new(),
        stalls: Vec::new(),
    }
}

fn is_port(nic: &Nic) -> bool {
    nic.transport == Transport::Verbs
}

fn port_retries(nics: &[Nic]) -> Vec<Option<u64>> {
    let count = |nic: &Nic| {
        let (adapter, port) = nic.name.rsplit_once(':').filter(|_| is_port(nic))?;
        sysfs::port_retries(adapter, port)
    };
    nics.iter().map(count).collect()
}
