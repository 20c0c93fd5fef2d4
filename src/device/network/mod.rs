//! The NICs that may carry traffic, kept current as links, addresses and adapters come and go.

mod adapters;
mod drain;

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use event_listener::Event;
use parking_lot::Mutex;

use self::adapters::PortState;
use super::Port;
use super::gateways::Gateways;
use super::interface::{self, Interface, MAX_INTERFACES, Selection};
use super::sources::SourceCache;
use crate::error::{Error, Result};
use crate::protocol::info::{Fabric, Nic, is_link_local};
use crate::protocol::route::NicId;
use crate::runtime::{Handle, log_panic};
use crate::settings::Settings;
use crate::sys::epoll::READABLE;
use crate::sys::netlink::{InterfaceEvents, Topic};

/// The pause before the interfaces are listed again, after that has failed.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Bounds the work that a storm of events causes.
const EVENT_PAUSE: Duration = Duration::from_millis(5);
/// Bounds the work for changes of routes, each of which makes every peer look its routes up again.
const ROUTING_PAUSE: Duration = Duration::from_millis(500);

pub struct Network {
    settings: Arc<Settings>,
    /// The interfaces that were chosen at `init`, with the address that each had then.
    pub chosen: Vec<Interface>,
    selection: Selection,
    state: Mutex<State>,
    /// Held while the interfaces are listed, so that an older list cannot replace a newer one.
    listing_lock: async_lock::Mutex<()>,
    /// Notified when a NIC or one of its addresses may have changed.
    pub changed: Event,
    /// Notified when the kernel's routes or rules may have changed.
    pub rerouted: Event,
    has_netlink_events: AtomicBool,
    pub(super) source_cache: Mutex<SourceCache>,
    pub(super) gateways: Mutex<Gateways>,
    /// Peers look their routes up one at a time. The value is the time spent on lookups since the
    /// last pause.
    pub lookup_lock: async_lock::Mutex<Duration>,
}

struct State {
    /// The NICs by number: the RDMA ports and IP interfaces of `init`, shared memory, and then the
    /// NICs that appeared later. Only a later interface can lose its number.
    numbered: Vec<NicEntry>,
    /// The devices' ports come first. Any other port gets a number with its first address.
    ports: Vec<PortState>,
    /// Every address of the host, whether or not its interface is selected.
    running: Vec<Interface>,
    has_warned_of_limit: bool,
}

#[derive(PartialEq)]
enum NicEntry {
    /// The port's index in [`State::ports`].
    Port(usize),
    Interface(String),
    SharedMemory,
}

/// The current state of a NIC.
pub enum NicState {
    Port(Nic),
    /// The interface's name, and its addresses if it is up.
    Interface(String, Vec<Interface>),
    SharedMemory,
}

impl Network {
    pub fn new(
        settings: Arc<Settings>,
        ports: Vec<Arc<Port>>,
        chosen: Vec<Interface>,
        selection: Selection,
    ) -> Result<Self> {
        let names = chosen.iter().map(|it| NicEntry::Interface(it.name.clone()));
        let numbered = (0..ports.len()).map(NicEntry::Port).chain(names);
        let state = State {
            numbered: numbered.chain([NicEntry::SharedMemory]).collect(),
            ports: Vec::from_iter(ports.into_iter().map(|it| PortState::new(it, &settings))),
            running: interface::running()?,
            has_warned_of_limit: false,
        };
        Ok(Self {
            state: Mutex::new(state),
            listing_lock: async_lock::Mutex::default(),
            chosen,
            selection,
            changed: Event::new(),
            rerouted: Event::new(),
            has_netlink_events: AtomicBool::new(false),
            source_cache: Mutex::default(),
            gateways: Mutex::default(),
            lookup_lock: async_lock::Mutex::default(),
            settings,
        })
    }

    /// Follows the kernel's and the adapters' events for as long as the runtime lives.
    pub fn watch(self: &Arc<Self>, runtime: &Handle) {
        self.watch_adapters(runtime);
        let mut is_subscribed = true;
        for topic in [Topic::Interfaces, Topic::Routing] {
            if let Err(cause) = self.follow(topic, runtime) {
                log::info!("changes of interfaces and routes will be noticed late: {cause}");
                is_subscribed = false;
            }
        }
        self.has_netlink_events
            .store(is_subscribed, Ordering::Relaxed);
    }

    /// Whether netlink reports changes of interfaces and routes, so that no caller has to poll.
    pub fn has_netlink_events(&self) -> bool {
        self.has_netlink_events.load(Ordering::Relaxed)
    }

    /// Every NIC, in the order of their numbers.
    pub fn nics(&self) -> Vec<NicState> {
        let state = self.state.lock();
        let describe = |nic: &NicEntry| match nic {
            NicEntry::Port(index) => NicState::Port(state.ports[*index].nic(&state.running)),
            NicEntry::Interface(name) => NicState::Interface(
                name.clone(),
                interface::addresses_of(name, &state.running, &self.settings),
            ),
            NicEntry::SharedMemory => NicState::SharedMemory,
        };
        state.numbered.iter().map(describe).collect()
    }

    /// The RDMA ports that are devices, as `PeerInfo` lists them.
    pub fn port_nics(&self) -> Vec<Nic> {
        let port = |nic| match nic {
            NicState::Port(nic) => Some(nic),
            _ => None,
        };
        self.nics().into_iter().map_while(port).collect()
    }

    /// The addresses of all our IP interfaces that are up.
    pub fn addresses(&self) -> Vec<Interface> {
        let state = self.state.lock();
        let addresses = |name| interface::addresses_of(name, &state.running, &self.settings);
        state.interface_names().flat_map(addresses).collect()
    }

    /// The index of the interface that has the address, whether or not that is selected.
    pub(super) fn interface_with(&self, ip: IpAddr) -> Option<u32> {
        let running = &self.state.lock().running;
        Some(running.iter().find(|it| it.address() == ip)?.index)
    }

    pub fn port(&self, nic: Option<NicId>) -> Result<Arc<Port>> {
        let state = self.state.lock();
        match nic.and_then(|nic| state.numbered.get(usize::from(nic))) {
            Some(NicEntry::Port(index)) => state.ports[*index].port(),
            _ => Err(Error::violation("a route through no port")),
        }
    }

    fn follow(self: &Arc<Self>, topic: Topic, runtime: &Handle) -> std::io::Result<()> {
        let events = InterfaceEvents::subscribe(topic)?;
        // In this order the watch is dropped before its socket.
        let mut watched = (runtime.watch(events.as_raw_fd(), READABLE)?, events);
        // An interface may have changed before the subscription.
        let mut is_stale = topic == Topic::Interfaces;
        if is_stale && let Ok(running) = interface::running() {
            self.store_interfaces(running);
            is_stale = false;
        }
        let (network, handle) = (self.clone(), runtime.clone());
        let follow = async move {
            let (((_, edges), events), runtime) = (&mut watched, handle);
            if is_stale {
                network.read_interfaces(&runtime).await;
            }
            while edges.next().await {
                if !events.discard() {
                    continue;
                }
                match topic {
                    Topic::Interfaces => {
                        // A RoCE port takes its interface's MTU, and raises no event for a new one.
                        network.forget_attributes(|port| port.fabric == Fabric::RoCE);
                        network.read_interfaces(&runtime).await;
                        runtime.sleep(EVENT_PAUSE).await;
                    }
                    Topic::Routing => {
                        // The kernel removes an interface's routes just after it reports it down.
                        runtime.sleep(EVENT_PAUSE).await;
                        network.read_interfaces(&runtime).await;
                        network.rerouted.notify(usize::MAX);
                        runtime.sleep(ROUTING_PAUSE).await;
                    }
                }
            }
        };
        (runtime.spawn_guarded("watching interfaces", follow, log_panic)).detach();
        Ok(())
    }

    /// Listing the interfaces takes the kernel's RTNL lock, which the driver of a hung NIC may hold,
    /// so the list is read on another thread.
    async fn read_interfaces(&self, runtime: &Handle) {
        let _listing = self.listing_lock.lock().await;
        loop {
            if let Ok(Ok(running)) = runtime.offload(interface::running).await {
                return self.store_interfaces(running);
            }
            // A failure, such as a lack of descriptors, says nothing about the interfaces.
            runtime.sleep(RETRY_PAUSE).await;
        }
    }

    fn store_interfaces(&self, running: Vec<Interface>) {
        // Each container that starts brings an interface with only a link-local address.
        let takes_link_local = self.chosen.iter().all(|it| is_link_local(it.address()));
        let mut state = self.state.lock();
        let (mut added, mut left_out) = (Vec::new(), None);
        for entry in &running {
            let is_wanted = (takes_link_local || !is_link_local(entry.address()))
                && self.selection.admits(entry)
                && interface::is_usable(entry, &self.settings);
            if !is_wanted || state.interface_names().any(|name| name == entry.name) {
                continue;
            }
            if state.number_interface(&entry.name, &running) {
                added.push(entry.name.clone());
            } else if !state.has_warned_of_limit
                && state.running.iter().all(|it| it.subnet != entry.subnet)
            {
                state.has_warned_of_limit = true;
                left_out = Some(entry.name.clone());
            }
        }
        state.running = running;
        drop(state);
        self.source_cache.lock().clear();
        self.gateways.lock().cache.clear();
        if let Some(name) = left_out {
            log::warn!(
                "{name} has come up, but cannot be a standby, since {MAX_INTERFACES} interfaces \
                 are in use; leave out those that the job does not need with NCCL_SOCKET_IFNAME"
            );
        }
        self.announce(&added);
    }

    fn announce(&self, added: &[String]) {
        for name in added {
            log::info!("{name} has come up, and is a standby");
        }
        self.changed.notify(usize::MAX);
    }
}

impl State {
    /// At the limit, the interface takes the number of one that came after `init` and is no longer
    /// `running`, since bridges and tunnels come and go. Returns false if there is no such number.
    fn number_interface(&mut self, name: &str, running: &[Interface]) -> bool {
        let new = NicEntry::Interface(name.to_owned());
        if self.interface_names().count() < MAX_INTERFACES {
            self.numbered.push(new);
            return true;
        }
        let is_gone = |nic: &&mut NicEntry| match nic {
            NicEntry::Interface(name) => running.iter().all(|it| it.name != *name),
            _ => false,
        };
        let nics = self.numbered.iter_mut();
        let mut later = nics.skip_while(|nic| **nic != NicEntry::SharedMemory);
        let Some(vacant) = later.find(is_gone) else {
            return false;
        };
        *vacant = new;
        true
    }

    fn interface_names(&self) -> impl Iterator<Item = &str> {
        self.numbered.iter().filter_map(|nic| match nic {
            NicEntry::Interface(name) => Some(name.as_str()),
            _ => None,
        })
    }
}
