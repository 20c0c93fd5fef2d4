//! An engine that other hosts can probe and send test traffic to, and that does the same to them.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::future;
use serde::{Deserialize, Serialize};

use super::traffic::{Sender, Sink};
use crate::device::NicState;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::link::ConnectParams;
use crate::peer::{Peer, Reservation};
use crate::protocol::handshake::{self, ConnectHandle};
use crate::protocol::record::RouteState;
use crate::protocol::route::NicSet;
use crate::protocol::route_table::Entry;
use crate::settings::{Settings, Transports};
use crate::telemetry::report::Transport;

/// The peer is known to be listening, so a job's long timeout would gain nothing.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Once the best route between two NICs has failed, their other addresses get this long in all.
const OTHER_ROUTES_TIME: Duration = Duration::from_secs(3);
/// Several flows even out how a switch hashes the pairs of one round onto its spines.
const QUEUE_PAIRS: u8 = 4;
const CONNECT_POLL: Duration = Duration::from_millis(2);

pub struct Prober {
    // The fields are dropped in this order, since each needs the next.
    /// A listener for each device.
    listeners: Vec<Reservation>,
    _sink: Sink,
    engine: Arc<Engine>,
}

/// A NIC that NCCL would be offered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    pub transport: Transport,
    /// The negotiated speed, unless the NIC is virtual.
    pub megabits: Option<u32>,
    /// The NIC's preferred address, and the length of its subnet's prefix or else 0.
    pub address: Option<(IpAddr, u8)>,
    /// What a peer needs to send to the NIC.
    pub handle: Vec<u8>,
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
    pub(super) fn start(mut settings: Settings) -> Result<Self> {
        // A site's settings for jobs must not move the test links, or file them among the jobs.
        (settings.steering, settings.report_dir, settings.trace_dir) = (false, None, None);
        settings.ib_queue_pairs = settings.ib_queue_pairs.max(QUEUE_PAIRS);
        let (engine, sink) = (Engine::shared(settings)?, Sink::start()?);
        let listen = |device| engine.endpoint(device)?.listen_for_many(sink.intake());
        let listeners = (0..engine.device_count() as i32).map(listen);
        Ok(Self {
            listeners: listeners.collect::<Result<_>>()?,
            _sink: sink,
            engine,
        })
    }

    /// The devices in NCCL's order. There are none if the settings allow no network.
    pub fn devices(&self) -> Vec<Device> {
        let describe = |(nic, listener): (NicState, &Reservation)| {
            let (name, transport, megabits, address) = match nic {
                NicState::Port(port) => {
                    let address = port.addresses().first().map(|it| (it.ip, it.prefix));
                    (port.name, Transport::Verbs, port.megabits, address)
                }
                NicState::Interface(name, all)
                    if self.engine.settings().allowed_transports().tcp =>
                {
                    let address = all.first().map(|it| (it.address(), it.subnet.prefix as u8));
                    (
                        name,
                        Transport::Tcp,
                        all.first().and_then(|it| it.true_megabits),
                        address,
                    )
                }
                _ => return None,
            };
            Some(Device {
                name,
                transport,
                megabits,
                address,
                handle: handshake::encode(&listener.connect_handle),
            })
        };
        let nics = self.engine.context().base.network.nics().into_iter();
        nics.zip(&self.listeners).filter_map(describe).collect()
    }

    /// Opens a link from that device to the one that made the handle, on no other NICs.
    pub fn connect(&self, device: usize, handle: &[u8]) -> std::result::Result<Sender, String> {
        let open = || {
            let connect_handle: ConnectHandle = handshake::decode(handle)?;
            let endpoint = self.engine.endpoint(device as i32)?;
            let nics = [endpoint.device().nics(), connect_handle.nics];
            let is_rdma = endpoint.device().fabric.is_rdma();
            let peer = self.handshake(connect_handle.clone(), HANDSHAKE_TIMEOUT)?;
            let began = Instant::now();
            let connecting = endpoint.dial(ConnectParams {
                connect_handle,
                traffic_class: None,
                transports: Transports {
                    verbs: is_rdma,
                    tcp: !is_rdma,
                    ..Transports::default()
                },
                carries_collectives: false,
                is_pinned: true,
            });
            while !connecting.is_finished() {
                give_up_if_hopeless(&peer, nics, began)?;
                std::thread::sleep(CONNECT_POLL);
            }
            let port = is_rdma.then(|| self.nics().swap_remove(device).name);
            Sender::new(connecting.finish()?, port)
        };
        open().map_err(|error: Error| error.to_string())
    }

    /// The connect handle that a peer needs to probe this process.
    pub fn handle(&self) -> Vec<u8> {
        handshake::encode(&self.listeners[0].connect_handle)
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
        let deadline = Instant::now() + limit;
        let probe = || {
            let peer = self.handshake(handshake::decode(handle)?, HANDSHAKE_TIMEOUT.min(limit))?;
            self.run(async move {
                let runtime = &peer.session.context.runtime;
                runtime.before(deadline, peer.probe_all()).await;
                let all = peer.with_route_table(|it| it.entries().iter().map(Probe::of).collect());
                let round_trip = Some(peer.session.round_trip()).filter(|time| !time.is_zero());
                Ok((all, round_trip))
            })
        };
        probe().map_err(|error: Error| error.to_string())
    }

    fn handshake(&self, handle: ConnectHandle, limit: Duration) -> Result<Arc<Peer>> {
        let context = self.engine.context().clone();
        self.run(async move {
            let peer = context.peer_table.peer(handle.process)?;
            let timeout = (context.base.runtime).sleep(limit.min(context.base.peer_timeout));
            peer.handshake(&handle, timeout).await?;
            Ok(peer)
        })
    }

    fn run<T: Send + 'static>(
        &self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let runtime = &self.engine.context().base.runtime;
        future::block_on(runtime.spawn_guarded("probing", task, Err))
    }
}

/// A link would go on trying for as long as a job may wait.
fn give_up_if_hopeless(peer: &Peer, [from, to]: [NicSet; 2], began: Instant) -> Result<()> {
    peer.with_route_table(|table| {
        let is_own =
            |it: &&Entry| from.contains(it.route().from.nic) && to.contains(it.route().to.nic);
        let own = table.entries().iter().filter(is_own);
        let own: Vec<_> = own.filter(|entry| entry.is_present()).collect();
        let has_failed =
            |it: &&&Entry| matches!(it.record.state, RouteState::Failed { at } if at >= began);
        let failed: Vec<_> = own.iter().filter(has_failed).collect();
        let is_over = failed.len() == own.len() || began.elapsed() > OTHER_ROUTES_TIME;
        // The lesser addresses often fail at once, for reasons that hold on sound NICs too.
        let best = own.iter().map(|entry| entry.candidate.penalty).min();
        let best = failed.iter().find(|it| Some(it.candidate.penalty) == best);
        match best.and_then(|entry| entry.record.last_error()) {
            _ if own.is_empty() => Err(Error::path("no subnet or route joins the two NICs")),
            Some(error) if is_over => Err(error.clone()),
            _ if began.elapsed() > HANDSHAKE_TIMEOUT => Err(Error::path("nothing answers")),
            _ => Ok(()),
        }
    })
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
