//! The NICs that an operator has told this process to keep off.

use std::net::IpAddr;

use parking_lot::Mutex;

use super::{Network, NicState};
use crate::protocol::route::NicSet;
use crate::sys::fork::PerProcess;
use crate::sys::sysfs;

/// Each entry holds the names that one drain covers. They outlive the engine, which ends with a
/// job's last communicator and starts again with its next.
static DRAINS: PerProcess<Mutex<Vec<Vec<String>>>> = PerProcess::new();

impl Network {
    /// The NICs on the cable of the port, adapter or interface of that name. A RoCE port and its
    /// interface are known by the address that they share, and an InfiniBand port's by sysfs.
    pub fn nics_on_cable(&self, name: &str) -> (NicSet, Vec<String>) {
        let nics = self.nics();
        let is_named = |nic: &NicState| nic.name().is_some_and(|it| is_called(it, name));
        let mut addresses: Vec<IpAddr> = {
            let running = &self.state.lock().running;
            let own = running.iter().filter(|it| it.device() == name);
            own.map(|it| it.address()).collect()
        };
        addresses.extend(
            nics.iter()
                .filter(|it| is_named(it))
                .flat_map(NicState::ips),
        );
        // Several interfaces may have the same link-local address.
        addresses.retain(|ip| !super::is_link_local(*ip));
        let named: Vec<_> = nics
            .iter()
            .filter(|it| is_named(it))
            .filter_map(NicState::name)
            .collect();
        let is_on_cable = |nic: &NicState| match nic {
            _ if is_named(nic) || nic.ips().iter().any(|ip| addresses.contains(ip)) => true,
            NicState::Port(port) => sysfs::ipoib_port(name).is_some_and(|it| it == port.name),
            NicState::Interface(own, _) => {
                sysfs::ipoib_port(own).is_some_and(|it| named.contains(&&*it))
            }
            NicState::SharedMemory => false,
        };
        let found = (0..).zip(&nics).filter(|(_, nic)| is_on_cable(nic));
        let names = found.clone().filter_map(|(_, nic)| nic.name());
        (
            found.map(|(id, _)| id).collect(),
            names.map(String::from).collect(),
        )
    }

    /// Drains the NICs on that cable, and returns their names.
    pub fn drain(&self, name: &str) -> Vec<String> {
        let (_, names) = self.nics_on_cable(name);
        if !names.iter().all(|it| self.is_drained(it)) {
            log::warn!("draining {}, until braid undrain", names.join(" and "));
            // The name that was given still ends the drain once the NIC has lost its address.
            DRAINS
                .get()
                .lock()
                .push([&names[..], &[name.to_owned()]].concat());
            self.changed.notify(usize::MAX);
        }
        names
    }

    /// Ends the drains of that cable, and returns the names of its NICs.
    pub fn undrain(&self, name: &str) -> Vec<String> {
        let (_, mut names) = self.nics_on_cable(name);
        let is_ended = |drain: &mut Vec<String>| {
            (drain.iter()).any(|it| is_called(it, name) || names.contains(it))
        };
        let ended: Vec<_> = DRAINS
            .get()
            .lock()
            .extract_if(.., is_ended)
            .flatten()
            .collect();
        if !ended.is_empty() {
            let nics = self.nics();
            let all = nics.iter().filter_map(NicState::name).map(String::from);
            names = all.filter(|it| ended.contains(it)).collect();
            log::warn!("no longer draining {}", names.join(" and "));
            self.changed.notify(usize::MAX);
        }
        names
    }

    pub fn is_drained(&self, name: &str) -> bool {
        DRAINS.get().lock().iter().flatten().any(|it| it == name)
    }
}

impl NicState {
    fn name(&self) -> Option<&str> {
        match self {
            Self::Port(port) => Some(&port.name),
            Self::Interface(name, _) => Some(name),
            Self::SharedMemory => None,
        }
    }

    fn ips(&self) -> Vec<IpAddr> {
        match self {
            Self::Port(port) => port.addresses().iter().map(|it| it.ip).collect(),
            Self::Interface(_, addresses) => addresses.iter().map(|it| it.address()).collect(),
            Self::SharedMemory => Vec::new(),
        }
    }
}

/// An adapter's name stands for its ports, and an interface's for its labels.
fn is_called(nic: &str, name: &str) -> bool {
    nic == name || nic.rsplit_once(':').is_some_and(|(whole, _)| whole == name)
}
