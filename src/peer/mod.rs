//! What a process keeps for each peer, and shares among all its links to that peer: the peer infos,
//! the control channel and its paths, the route table, and the peer's liveness.
//!
//! A [`PeerSession`] goes one way. The sending process wraps it in a [`Peer`] and chooses the
//! routes. The receiving process answers probes, and follows.

mod acceptor;
mod connect;
mod control_path;
mod control_poll;
mod drain;
mod exchange;
mod exit_watch;
mod hello;
mod linger;
mod link_stream;
mod listeners;
mod liveness;
mod local;
mod maintenance;
mod open_handles;
mod peer_table;
mod probe;
mod probe_permits;
mod probe_rdma;
mod rehash;
mod round_trips;
mod routes;
mod session;
mod standbys;
mod target;
mod telemetry;

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use async_lock::{Semaphore, SemaphoreGuardArc};
use parking_lot::Mutex;

pub use open_handles::OpenHandle;
pub use peer_table::{Admit, PeerTable, Reservation};
pub use routes::{Peer, RouteInterest};
pub use session::{LinkHandler, LinkRegistration, PeerSession, Warning};

use crate::device::Network;
use crate::error::Result;
use crate::protocol::handshake::{ProcessId, Side};
use crate::protocol::liveness::{Config, Event};
use crate::protocol::route::{NicId, Route};
use crate::runtime::Handle;
use crate::settings::{Settings, Transports};
use crate::sys;
use crate::telemetry::report::Process;
use crate::telemetry::trace::Recorder;
use crate::telemetry::{History, identify};
use crate::transport::verbs::{Activity, LocalPort};

/// The process's limit on concurrent probes of routes that may be back or may serve as standbys.
const REPAIR_PROBES: usize = 64;
/// The limit on probes of routes that have only ever failed.
const UNLIKELY_PROBES: usize = 16;
/// The limit on probes of the TCP routes that a link tries besides its best.
const SPECULATIVE_PROBES: usize = 256;
/// The limit on probes that wait for as long as TCP needs.
const PATIENT_PROBES: usize = 64;
/// The limit on connections that are tried beside one that gets no answer.
const FURTHER_CONNECTIONS: usize = 64;
/// A standby for each of a large job's ranks would use up an adapter's queue pairs. The first
/// peers are the neighbours in rings and trees.
const PEERS_WITH_STANDBYS: usize = 1024;

/// What all peer sessions of a process share.
pub struct Context {
    pub settings: Arc<Settings>,
    /// `BRAID_PEER_TIMEOUT`, or its default for this process's kind of device.
    pub peer_timeout: Duration,
    /// What the settings allow and the devices can use.
    allowed: Transports,
    pub runtime: Handle,
    pub network: Arc<Network>,
    pub process: ProcessId,
    pub identity: Process,
    pub command: String,
    pub job: Option<String>,
    pub started: Instant,
    pub history: Arc<History>,
    pub recorder: Recorder,
    poll_schedules: control_poll::PollSchedules,
    activity: Arc<Activity>,
    rdma_probes: Arc<probe_permits::ProbePermits>,
    repair_probes: Arc<Semaphore>,
    unlikely_probes: Arc<Semaphore>,
    speculative_probes: Arc<Semaphore>,
    patient_probes: Arc<Semaphore>,
    further_connections: Semaphore,
    /// See [`Context::has_lost_a_flow`].
    has_lost_a_flow: AtomicBool,
    standbys: Arc<Semaphore>,
    out_of_standbys: Once,
    /// When a lost standby was last warned of, for each of our NICs.
    standby_warnings: Mutex<HashMap<Option<NicId>, Instant>>,
    last_abort: Mutex<Option<Instant>>,
    /// The peers that were last seen to exit. Their refusals are not blamed on a firewall, and our
    /// own exit does not wait for them.
    exited: Mutex<VecDeque<ProcessId>>,
    /// The latest session in each direction with each peer whose info has come.
    sessions_by_peer: Mutex<HashMap<(ProcessId, Side), Weak<PeerSession>>>,
}

impl Context {
    pub fn new(
        settings: Arc<Settings>,
        allowed: Transports,
        runtime: Handle,
        network: Arc<Network>,
        process: ProcessId,
        recorder: Recorder,
    ) -> Self {
        Self {
            peer_timeout: settings.peer_timeout(!network.port_nics().is_empty()),
            process,
            identity: identify(process),
            command: sys::process::command_line(),
            job: sys::process::launcher_job(),
            started: Instant::now(),
            history: History::start(&recorder, settings.report_dir.as_deref()),
            recorder,
            settings,
            allowed,
            runtime,
            network,
            poll_schedules: Default::default(),
            activity: Arc::default(),
            rdma_probes: Arc::default(),
            repair_probes: Arc::new(Semaphore::new(REPAIR_PROBES)),
            unlikely_probes: Arc::new(Semaphore::new(UNLIKELY_PROBES)),
            speculative_probes: Arc::new(Semaphore::new(SPECULATIVE_PROBES)),
            patient_probes: Arc::new(Semaphore::new(PATIENT_PROBES)),
            further_connections: Semaphore::new(FURTHER_CONNECTIONS),
            has_lost_a_flow: AtomicBool::new(false),
            standbys: Arc::new(Semaphore::new(PEERS_WITH_STANDBYS)),
            out_of_standbys: Once::new(),
            standby_warnings: Mutex::default(),
            last_abort: Mutex::default(),
            exited: Mutex::default(),
            sessions_by_peer: Mutex::default(),
        }
    }

    fn liveness_config(&self) -> Config {
        Config {
            probe_timeout: self.settings.probe_timeout(),
            peer_timeout: self.peer_timeout,
        }
    }

    fn index_session(&self, process: ProcessId, session: &Arc<PeerSession>) {
        let mut sessions = self.sessions_by_peer.lock();
        // Dead entries go before the map grows, so a server with many short-lived peers stays
        // small.
        if sessions.len() == sessions.capacity() {
            sessions.retain(|_, session| session.strong_count() > 0);
        }
        sessions.insert((process, session.side), Arc::downgrade(session));
    }

    /// Records the exit that `witness` has seen, and tells the session for the other direction.
    fn note_exit(&self, witness: &PeerSession) {
        const REMEMBERED: usize = 4096;
        let Some(info) = witness.state.lock().theirs.clone() else {
            return;
        };
        let mut exited = self.exited.lock();
        exited.truncate(REMEMBERED - 1);
        exited.push_front(info.process);
        drop(exited);
        let key = (info.process, witness.side.opposite());
        let other = self.sessions_by_peer.lock().remove(&key);
        if let Some(other) = other.as_ref().and_then(Weak::upgrade) {
            other.report(Event::ExitSeenElsewhere);
        }
    }

    fn has_exited(&self, process: ProcessId) -> bool {
        self.exited.lock().contains(&process)
    }

    fn permit_for_standbys(&self) -> Option<SemaphoreGuardArc> {
        let permit = self.standbys.try_acquire_arc();
        if permit.is_none() {
            self.out_of_standbys.call_once(|| {
                log::info!(
                    "sending to more than {PEERS_WITH_STANDBYS} processes; for the later ones, \
                     standby routes are probed only when a path fails"
                )
            });
        }
        permit
    }

    /// The limit is the process's, since one dead NIC of ours takes the standbys to every peer.
    fn should_warn_of_standby(&self, nic: Option<NicId>) -> bool {
        let mut warnings = self.standby_warnings.lock();
        warnings.retain(|_, time| time.elapsed() < session::WARNING_INTERVAL);
        let is_due = !warnings.contains_key(&nic);
        warnings.entry(nic).or_insert_with(Instant::now);
        is_due
    }

    /// Our end of an RDMA route.
    pub fn local_port(&self, route: Route, side: Side) -> Result<LocalPort> {
        let end = match side {
            Side::Sending => route.from,
            Side::Receiving => route.to,
        };
        Ok(LocalPort {
            runtime: self.runtime.clone(),
            settings: self.settings.clone(),
            port: self.network.port(end.nic)?,
            route,
            side,
            activity: self.activity.clone(),
            probe: None,
        })
    }
}
