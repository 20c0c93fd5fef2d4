//! Probes every route to one peer, with the engine's own probes.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::future;
use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::error::Result;
use crate::peer::Reservation;
use crate::protocol::handshake::{self, ConnectHandle};
use crate::protocol::route_table::Entry;
use crate::settings::Settings;
use crate::telemetry::report::Transport;

/// The peer is known to be listening, so a job's long timeout would gain nothing.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Prober {
    // The listener must be dropped before the engine.
    listener: Reservation,
    engine: Arc<Engine>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    pub transport: Transport,
}

/// One route, from the host that probed it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Probe {
    pub transport: Transport,
    /// The NICs' positions in each host's list. The kernel may send from an unlisted interface.
    pub from_nic: Option<usize>,
    pub to_nic: Option<usize>,
    pub from: IpAddr,
    pub to: IpAddr,
    pub roce_v1: bool,
    /// A job prefers the route with the lowest penalty.
    pub penalty: u8,
    pub outcome: ProbeOutcome,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProbeOutcome {
    Works,
    Fails(String),
    /// The time limit passed before the probe ended.
    Unknown,
}

impl Prober {
    pub(super) fn start(settings: Settings) -> Result<Self> {
        let engine = Engine::shared(settings)?;
        let listener = engine.endpoint(0)?.listen_for_many(drop)?;
        Ok(Self { listener, engine })
    }

    /// The connect handle that a peer needs to probe this process.
    pub fn handle(&self) -> Vec<u8> {
        handshake::encode(&self.listener.connect_handle)
    }

    /// This process's NICs, in the order of its `PeerInfo`.
    pub fn nics(&self) -> Vec<Nic> {
        let network = &self.engine.context().base.network;
        let ports = (network.port_nics().into_iter()).map(|it| (it.name, Transport::Verbs));
        let interfaces = (network.chosen.iter()).map(|it| (it.name.clone(), Transport::Tcp));
        let nic = |(name, transport)| Nic { name, transport };
        ports.chain(interfaces).map(nic).collect()
    }

    /// Returns the probes, and the shortest round trip that a TCP connection to the peer took. An
    /// error means that set-up fails before any probe, as it would in a job.
    pub fn probe(
        &self,
        handle: &[u8],
        limit: Duration,
    ) -> std::result::Result<(Vec<Probe>, Option<Duration>), String> {
        let (context, handle) = (self.engine.context().clone(), handle.to_owned());
        let began = Instant::now();
        let handshake_timeout = HANDSHAKE_TIMEOUT.min(context.base.peer_timeout);
        let probes = async move {
            let connect_handle: ConnectHandle = handshake::decode(&handle)?;
            let peer = context.peer_table.peer(connect_handle.process)?;
            let runtime = &context.base.runtime;
            let timeout = runtime.sleep_until(began + handshake_timeout.min(limit));
            peer.handshake(&connect_handle, timeout).await?;
            runtime.before(began + limit, peer.probe_all()).await;
            let probes = peer.with_route_table(|it| it.entries().iter().map(Probe::of).collect());
            let round_trip = Some(peer.session.round_trip()).filter(|time| !time.is_zero());
            Ok((probes, round_trip))
        };
        let runtime = &self.engine.context().base.runtime;
        let probes: Result<_> = future::block_on(runtime.spawn_guarded("probing", probes, Err));
        probes.map_err(|error| error.to_string())
    }
}

impl Probe {
    fn of(entry: &Entry) -> Self {
        let route = entry.route();
        Self {
            transport: route.fabric.into(),
            from_nic: route.from.nic.map(usize::from),
            to_nic: route.to.nic.map(usize::from),
            from: route.from.ip,
            to: route.to.ip,
            roce_v1: route.roce_v1,
            penalty: entry.candidate.penalty,
            outcome: match entry.record.last_error() {
                _ if entry.record.works() => ProbeOutcome::Works,
                Some(error) => ProbeOutcome::Fails(error.to_string()),
                None => ProbeOutcome::Unknown,
            },
        }
    }
}
