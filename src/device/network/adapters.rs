//! Follows the RDMA adapters: their ports' events, their removal and return, and new ones.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_channel::mpsc;
use futures_lite::{StreamExt, future};

use super::{Network, NicEntry};
use crate::device::{Adapter, Interface, MAX_PORTS, Port, rdma};
use crate::error::{Error, Result};
use crate::protocol::info::{Address, Fabric, Nic};
use crate::runtime::{Handle, log_panic};
use crate::settings::Settings;
use crate::sys::epoll::READABLE;
use crate::sys::sysfs;
use crate::sys::verbs::Verbs;

/// How often a port that went down, or an adapter that is gone, is polled for its return.
const RECOVERY_INTERVAL: Duration = Duration::from_secs(1);
/// How often sysfs is read for new adapters, which raise no event that a container would get.
const SCAN_INTERVAL: Duration = Duration::from_secs(2);
/// The longest back-off between attempts to open an adapter. A container may list the host's
/// adapters and never be allowed to open them.
const MAX_OPEN_PAUSE: Duration = Duration::from_secs(60);
/// If a query of an adapter's ports takes longer than this, their events are believed without it.
const QUERY_LIMIT: Duration = Duration::from_millis(100);

pub(super) struct PortState {
    name: String,
    fabric: Fabric,
    adapter_name: String,
    adapter_slot: usize,
    number: u8,
    out_of_order: bool,
    megabits: Option<u32>,
    /// `None` while the adapter is gone.
    port: Option<Arc<Port>>,
    addresses: Result<Vec<Address>>,
}

impl PortState {
    pub fn new(port: Arc<Port>, settings: &Settings) -> Self {
        Self {
            name: port.label(),
            fabric: port.fabric,
            adapter_name: port.adapter.name().to_owned(),
            adapter_slot: port.adapter.slot,
            number: port.number,
            out_of_order: port.places_out_of_order(settings),
            addresses: port.addresses(settings),
            megabits: port.true_megabits(),
            port: Some(port),
        }
    }

    pub fn port(&self) -> Result<Arc<Port>> {
        self.port.clone().ok_or_else(|| self.removed_error())
    }

    fn removed_error(&self) -> Error {
        Error::path(format!("{} failed or was removed", self.name))
    }

    /// Describes the port for peers. A RoCE port resolves its neighbours through the interface in
    /// `running` that has its address, so it takes over that interface's subnet.
    pub fn nic(&self, running: &[Interface]) -> Nic {
        let mut addresses = self.addresses.clone().map_err(|error| (&error).into());
        for address in addresses.iter_mut().flatten() {
            if let Some(interface) = running.iter().find(|it| it.address() == address.ip) {
                address.prefix = interface.subnet.prefix as u8;
                address.shared = interface.shared;
            }
        }
        Nic {
            name: self.name.clone(),
            fabric: self.fabric,
            out_of_order: self.out_of_order,
            megabits: self.megabits,
            is_drained: false,
            addresses,
        }
    }
}

impl Network {
    /// Starts the tasks that follow the adapters. A process whose devices are IP interfaces adopts
    /// no adapter later, because its links have agreed with their peers to register no memory.
    pub(super) fn watch_adapters(self: &Arc<Self>, runtime: &Handle) {
        let mut adapters = Vec::<Arc<Adapter>>::new();
        for port in self.state.lock().ports.iter().flat_map(|state| &state.port) {
            if adapters.iter().all(|known| known.slot != port.adapter.slot) {
                adapters.push(port.adapter.clone());
            }
        }
        if let Some(adapter) = adapters.first() {
            let scan = self.clone().scan(adapter.context.verbs(), runtime.clone());
            (runtime.spawn_guarded("looking for adapters", scan, log_panic)).detach();
        }
        for adapter in adapters {
            let ports = self.new_ports(&adapter);
            self.adopt(adapter, ports, runtime);
        }
    }

    /// Adopts the adapters that were absent at `init`, or had no active port.
    async fn scan(self: Arc<Self>, verbs: Verbs, runtime: Handle) {
        // Finding the directory reads the environment, which the host may be changing meanwhile.
        let directory = sysfs::path("class/infiniband");
        let (mut ignored, mut previous) = (Vec::new(), Vec::new());
        let (mut pause, mut due) = (SCAN_INTERVAL, Instant::now());
        loop {
            runtime.sleep(SCAN_INTERVAL).await;
            let mut unopened = sysfs::names_in(&directory);
            ignored.retain(|name| unopened.contains(name));
            unopened.retain(|name| !ignored.contains(name) && !self.has_adapter(name));
            let is_unwanted = |name: &mut String| !rdma::may_have_ports(name, &self.settings);
            ignored.extend(unopened.extract_if(.., is_unwanted));
            if unopened == previous && Instant::now() < due {
                continue;
            }
            pause = if unopened == previous {
                MAX_OPEN_PAUSE.min(2 * pause)
            } else {
                SCAN_INTERVAL
            };
            due = Instant::now() + pause;
            for name in &unopened {
                let Some(slot) = self.free_slot() else { return };
                let (network, wanted) = (self.clone(), name.clone());
                let open = move || {
                    let adapter = Arc::new(rdma::open(verbs, &wanted, slot, &network.settings)?);
                    let ports = network.new_ports(&adapter);
                    // Closing an adapter may block too, so one without ports is dropped here.
                    Some((!ports.is_empty()).then_some((adapter, ports)))
                };
                match runtime.offload_on(name, open).await {
                    Ok(Some(Some((adapter, ports)))) => self.adopt(adapter, ports, &runtime),
                    Ok(Some(None)) => ignored.push(name.clone()),
                    Ok(None) | Err(_) => {}
                }
            }
            previous = unopened;
        }
    }

    fn has_adapter(&self, name: &str) -> bool {
        (self.state.lock().ports.iter()).any(|port| port.adapter_name == name)
    }

    fn free_slot(&self) -> Option<usize> {
        let ports = &self.state.lock().ports;
        (0..MAX_PORTS).find(|&slot| ports.iter().all(|port| port.adapter_slot != slot))
    }

    /// Queries the adapter's ports that the settings admit and that are not known yet, active or
    /// not.
    fn new_ports(&self, adapter: &Arc<Adapter>) -> Vec<PortState> {
        let known = |state: &PortState| (state.adapter_slot, state.number, state.fabric);
        let known: Vec<_> = self.state.lock().ports.iter().map(known).collect();
        let slot = adapter.slot;
        let is_new = |number| known.iter().all(|it| (it.0, it.1) != (slot, number));
        let mut ports = rdma::ports_of(adapter, is_new, &self.settings);
        // Both ends of a link derive their shared fabrics from each other's `PeerInfo`, so a late
        // port must not add a fabric.
        ports.retain(|port| known.iter().any(|it| it.2 == port.fabric));
        let state = |port| PortState::new(Arc::new(port), &self.settings);
        ports.into_iter().map(state).collect()
    }

    fn adopt(self: &Arc<Self>, adapter: Arc<Adapter>, ports: Vec<PortState>, runtime: &Handle) {
        adapter.attach(runtime);
        self.state.lock().ports.extend(ports);
        self.update_ports(adapter.slot, |_| ());
        let task = self.clone().follow_adapter(adapter, runtime.clone());
        (runtime.spawn_guarded("watching an adapter", task, log_panic)).detach();
    }

    /// Handles the adapter's events, and opens the adapter again whenever it has failed.
    async fn follow_adapter(self: Arc<Self>, mut adapter: Arc<Adapter>, runtime: Handle) {
        let (mut port_events, mut changes) = mpsc::channel(0);
        loop {
            // Events are read while a query hangs, since one may say that the adapter has failed.
            let events = self.read_events(&adapter, &mut port_events, &runtime);
            let queries = async {
                loop {
                    if self.has_lost_a_port(adapter.slot) {
                        runtime.within(RECOVERY_INTERVAL, changes.next()).await;
                    } else {
                        changes.next().await;
                    }
                    self.query_ports(&adapter, &runtime).await;
                }
            };
            if let Err(error) = future::or(events, queries).await {
                return log::warn!("{error}");
            }
            let (reopen, name) = (adapter.reopener(), adapter.name().to_owned());
            self.update_ports(adapter.slot, |state| {
                state.port = None;
                state.addresses = Err(state.removed_error());
            });
            drop(adapter);
            adapter = loop {
                runtime.sleep(RECOVERY_INTERVAL).await;
                if let Ok(Some(adapter)) = runtime.offload_on(&name, reopen.clone()).await {
                    break Arc::new(adapter);
                }
            };
            log::info!("{name} is back");
            adapter.attach(&runtime);
            self.update_ports(adapter.slot, |state| {
                let port = Port::new(adapter.clone(), state.number, state.fabric);
                state.port = Some(Arc::new(port));
            });
            let _ = port_events.try_send(());
        }
    }

    /// Signals `port_events` whenever a port has changed, and returns once the adapter has failed.
    async fn read_events(
        &self,
        adapter: &Adapter,
        port_events: &mut mpsc::Sender<()>,
        runtime: &Handle,
    ) -> Result<()> {
        let action = format!("watch the events of {}", adapter.name());
        let watched = runtime.watch(adapter.context.event_descriptor(), READABLE);
        let (_watch, mut edges) = watched.map_err(|cause| Error::os(action, cause))?;
        loop {
            if adapter.read_events() {
                self.forget_attributes(|port| port.adapter.slot == adapter.slot);
                // A full channel holds a signal already.
                let _ = port_events.try_send(());
            }
            if adapter.fatal_event.get().is_some() && self.settings.ib_fatal_events {
                return Ok(());
            }
            edges.next().await;
        }
    }

    pub(super) fn forget_attributes(&self, has_changed: impl Fn(&Port) -> bool) {
        let state = self.state.lock();
        let ports = state.ports.iter().flat_map(|state| &state.port);
        (ports.filter(|port| has_changed(port))).for_each(|port| port.forget_attributes());
    }

    /// Reads the state and the GIDs of the adapter's ports. The firmware answers those queries, so
    /// they run on the adapter's own threads and outside the lock.
    async fn query_ports(&self, adapter: &Adapter, runtime: &Handle) {
        let ports: Vec<_> = (self.state.lock().ports.iter())
            .filter(|state| state.adapter_slot == adapter.slot)
            .filter_map(|state| state.port.clone())
            .collect();
        let settings = self.settings.clone();
        let mut query = pin!(runtime.offload_on(adapter.name(), move || {
            let answer = |port: Arc<Port>| (port.number, port.addresses(&settings));
            BTreeMap::from_iter(ports.into_iter().map(answer))
        }));
        let mut answers = loop {
            if let Some(answers) = runtime.within(QUERY_LIMIT, &mut query).await {
                break answers.unwrap_or_default();
            }
            let is_outdated = |state: &PortState| {
                state.adapter_slot == adapter.slot
                    && state.addresses.is_ok()
                    && adapter.is_reported_down(state.number)
            };
            if self.state.lock().ports.iter().any(is_outdated) {
                self.update_ports(adapter.slot, |state| {
                    if is_outdated(state) {
                        state.addresses = state.port().and_then(|port| Err(port.down_error()));
                    }
                });
            }
        };
        self.update_ports(adapter.slot, |state| {
            if let Some(addresses) = answers.remove(&state.number) {
                state.addresses = addresses;
            }
        });
    }

    /// Whether a port of the adapter was up and is not now. A port that has never been up does not
    /// count, since it most likely has no cable.
    fn has_lost_a_port(&self, slot: usize) -> bool {
        let state = self.state.lock();
        state.ports.iter().enumerate().any(|(index, port)| {
            port.adapter_slot == slot
                && port.addresses.is_err()
                && state.numbered.contains(&NicEntry::Port(index))
        })
    }

    /// Applies `change` to each port of an adapter, and numbers the ports that have got their first
    /// address. `change` runs under the lock, so it must not call the adapter.
    fn update_ports(&self, slot: usize, mut change: impl FnMut(&mut PortState)) {
        let mut guard = self.state.lock();
        let (state, mut added) = (&mut *guard, Vec::new());
        for (index, port) in state.ports.iter_mut().enumerate() {
            if port.adapter_slot != slot {
                continue;
            }
            change(port);
            let is_port = |nic: &&NicEntry| matches!(nic, NicEntry::Port(_));
            if port.addresses.is_ok()
                && !state.numbered.contains(&NicEntry::Port(index))
                && state.numbered.iter().filter(is_port).count() < MAX_PORTS
            {
                state.numbered.push(NicEntry::Port(index));
                added.push(port.name.clone());
            }
        }
        drop(guard);
        self.announce(&added);
    }
}
