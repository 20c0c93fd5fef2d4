//! Follows the RDMA adapters: their ports' events, their removal and return, and new ones.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Network, Numbered};
use crate::device::{Adapter, Interface, MAX_PORTS, Port, rdma};
use crate::error::{Error, Result};
use crate::protocol::info::{Address, Fabric, Nic};
use crate::runtime::{Handle, log_panic};
use crate::settings::Settings;
use crate::sys::epoll::READABLE;
use crate::sys::sysfs;
use crate::sys::verbs::Verbs;

/// How often a port that has gone down, or an adapter that is gone, is looked at without an event.
const RECOVERY_INTERVAL: Duration = Duration::from_secs(1);
/// How often sysfs is read for new adapters, which raise no event that a container would get.
const SCAN_INTERVAL: Duration = Duration::from_secs(2);
/// A container may list the host's adapters for ever and never get to open them.
const MAX_OPEN_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct PortState {
    name: String,
    fabric: Fabric,
    adapter_name: String,
    adapter_slot: usize,
    number: u8,
    /// `None` while its adapter is gone.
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
            addresses: port.addresses(settings),
            port: Some(port),
        }
    }

    pub fn port(&self) -> Result<Arc<Port>> {
        let removed = || Error::path(format!("{} failed or was removed", self.name));
        self.port.clone().ok_or_else(removed)
    }

    /// A RoCE port resolves its neighbours through the interface in `running` that has its address.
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
            addresses,
        }
    }
}

impl Network {
    /// A process whose devices are IP interfaces has no adapter, and takes up none: its links have
    /// agreed with their peers to register no memory for RDMA.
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
            let ports = self.further_ports(&adapter);
            self.adopt(adapter, ports, runtime);
        }
    }

    /// Takes up the adapters that had no active port at `init`, or were not there.
    async fn scan(self: Arc<Self>, verbs: Verbs, runtime: Handle) {
        // Finding the directory reads the environment, which the host may be changing meanwhile.
        let directory = sysfs::path("class/infiniband");
        let (mut useless, mut last_unopened) = (Vec::new(), Vec::new());
        let (mut pause, mut due) = (SCAN_INTERVAL, Instant::now());
        loop {
            runtime.sleep(SCAN_INTERVAL).await;
            let mut unopened = sysfs::names_in(&directory);
            useless.retain(|name| unopened.contains(name));
            unopened.retain(|name| !useless.contains(name) && !self.has_adapter(name));
            let is_unwanted = |name: &mut String| !rdma::may_have_ports(name, &self.settings);
            useless.extend(unopened.extract_if(.., is_unwanted));
            if unopened == last_unopened && Instant::now() < due {
                continue;
            }
            pause = match unopened == last_unopened {
                true => MAX_OPEN_PAUSE.min(2 * pause),
                false => SCAN_INTERVAL,
            };
            due = Instant::now() + pause;
            for name in &unopened {
                let Some(slot) = self.free_slot() else { return };
                let (network, wanted) = (self.clone(), name.clone());
                let open = move || {
                    let adapter = Arc::new(rdma::open(verbs, &wanted, slot, &network.settings)?);
                    let ports = network.further_ports(&adapter);
                    // Closing an adapter may block too, so a useless one is dropped here.
                    Some((!ports.is_empty()).then_some((adapter, ports)))
                };
                match runtime.offload_on(name, open).await {
                    Ok(Some(Some((adapter, ports)))) => self.adopt(adapter, ports, &runtime),
                    Ok(Some(None)) => useless.push(name.clone()),
                    Ok(None) | Err(_) => {}
                }
            }
            last_unopened = unopened;
        }
    }

    fn has_adapter(&self, name: &str) -> bool {
        (self.state.lock().ports.iter()).any(|port| port.adapter_name == name)
    }

    fn free_slot(&self) -> Option<usize> {
        let ports = &self.state.lock().ports;
        (0..MAX_PORTS).find(|&slot| ports.iter().all(|port| port.adapter_slot != slot))
    }

    /// The adapter's ports that the settings admit and that are not known yet, active or not.
    fn further_ports(&self, adapter: &Arc<Adapter>) -> Vec<PortState> {
        let known = |state: &PortState| (state.adapter_slot, state.number, state.fabric);
        let known: Vec<_> = self.state.lock().ports.iter().map(known).collect();
        let is_new = |number| {
            !known
                .iter()
                .any(|it| (it.0, it.1) == (adapter.slot, number))
        };
        let mut ports = rdma::ports_of(adapter, is_new, &self.settings);
        // Both ends of a link work out from the peer infos which fabrics they share, and must agree.
        ports.retain(|port| known.iter().any(|it| it.2 == port.fabric));
        let state = |port| PortState::new(Arc::new(port), &self.settings);
        ports.into_iter().map(state).collect()
    }

    fn adopt(self: &Arc<Self>, adapter: Arc<Adapter>, ports: Vec<PortState>, runtime: &Handle) {
        self.state.lock().ports.extend(ports);
        let task = self.clone().follow_adapter(adapter, runtime.clone());
        (runtime.spawn_guarded("watching an adapter", task, log_panic)).detach();
    }

    async fn follow_adapter(self: Arc<Self>, mut adapter: Arc<Adapter>, runtime: Handle) {
        loop {
            if let Err(error) = self.follow_events(&adapter, &runtime).await {
                return log::warn!("{error}");
            }
            let (reopen, name) = (adapter.reopener(), adapter.name().to_owned());
            self.replace_adapter(adapter.slot, None);
            drop(adapter);
            adapter = loop {
                runtime.sleep(RECOVERY_INTERVAL).await;
                if let Ok(Some(adapter)) = runtime.offload_on(&name, reopen.clone()).await {
                    break Arc::new(adapter);
                }
            };
            log::info!("{} is back", adapter.name());
            self.replace_adapter(adapter.slot, Some(&adapter));
        }
    }

    /// Returns once the adapter has failed.
    async fn follow_events(&self, adapter: &Adapter, runtime: &Handle) -> Result<()> {
        let watched = runtime.watch(adapter.context.event_descriptor(), READABLE);
        let (_watch, mut edges) = watched.map_err(|cause| {
            Error::os(
                format_args!("watch the events of {}", adapter.name()),
                cause,
            )
        })?;
        let mut ports_changed = true;
        loop {
            ports_changed |= adapter.read_events();
            if adapter.fatal_event.get().is_some() && self.settings.ib_fatal_events {
                return Ok(());
            }
            if std::mem::take(&mut ports_changed) {
                self.read_ports(adapter.slot);
            }
            if self.has_lost_a_port(adapter.slot) {
                ports_changed = runtime
                    .within(RECOVERY_INTERVAL, edges.next())
                    .await
                    .is_none();
            } else {
                edges.next().await;
            }
        }
    }

    /// A port that has never been up does not count, since most such have no cable.
    fn has_lost_a_port(&self, slot: usize) -> bool {
        let state = self.state.lock();
        state.ports.iter().enumerate().any(|(index, port)| {
            port.adapter_slot == slot
                && port.addresses.is_err()
                && state.numbered.contains(&Numbered::Port(index))
        })
    }

    fn replace_adapter(&self, slot: usize, adapter: Option<&Arc<Adapter>>) {
        let mut state = self.state.lock();
        for state in state.ports.iter_mut().filter(|it| it.adapter_slot == slot) {
            let port = adapter.map(|it| Port::new(it.clone(), state.number, state.fabric));
            state.port = port.map(Arc::new);
        }
        drop(state);
        self.read_ports(slot);
    }

    fn read_ports(&self, slot: usize) {
        let mut guard = self.state.lock();
        let (state, mut added) = (&mut *guard, Vec::new());
        for (index, port) in state.ports.iter_mut().enumerate() {
            if port.adapter_slot != slot {
                continue;
            }
            port.addresses = port.port().and_then(|it| it.addresses(&self.settings));
            let is_port = |nic: &&Numbered| matches!(nic, Numbered::Port(_));
            if port.addresses.is_ok()
                && !state.numbered.contains(&Numbered::Port(index))
                && state.numbered.iter().filter(is_port).count() < MAX_PORTS
            {
                state.numbered.push(Numbered::Port(index));
                added.push(port.name.clone());
            }
        }
        drop(guard);
        self.announce(&added);
    }
}
