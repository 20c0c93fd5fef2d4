//! Limits the streams that links could do without, so that they leave the descriptors and ports for
//! the streams that later links need, and for the job's own files.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::sys::limits;

/// Optional streams may take `1 / SHARE` of the descriptors, and of the ports towards one peer.
const SHARE: u64 = 8;

pub struct Quota {
    ports: Option<u64>,
    held: Arc<Mutex<Held>>,
}

/// The right to keep one optional stream open.
pub struct Permit {
    held: Arc<Mutex<Held>>,
    destination: Option<Destination>,
}

/// A number that stands for one peer. A local port can serve one connection to each peer.
type Destination = usize;

#[derive(Default)]
struct Held {
    descriptors: u64,
    ports: HashMap<Destination, u64>,
}

impl Quota {
    pub fn new() -> Self {
        Self {
            ports: limits::ephemeral_ports(),
            held: Arc::default(),
        }
    }

    /// Only an outgoing TCP stream takes a port, and has a destination.
    pub fn permit(&self, destination: Option<Destination>) -> Result<Permit> {
        let mut held = self.held.lock();
        if held.descriptors >= limits::descriptors() / SHARE {
            limits::raise_descriptors();
        }
        let limit = limits::descriptors();
        if held.descriptors >= limit / SHARE || limits::has_reached(limit - limit / 4) {
            return Err(Error::local(format!(
                "the rest of the {limit} descriptors are kept for new connections and the job's \
                 files; raise the limit on open files (ulimit -n)"
            )));
        }
        if let Some(destination) = destination {
            let taken = held.ports.get(&destination).copied().unwrap_or(0);
            if let Some(ports) = self.ports.filter(|ports| taken >= ports / SHARE) {
                return Err(Error::local(format!(
                    "the rest of the {ports} local ports are kept for new connections; widen the \
                     sysctl net.ipv4.ip_local_port_range"
                )));
            }
            held.ports.insert(destination, taken + 1);
        }
        held.descriptors += 1;
        Ok(Permit {
            held: self.held.clone(),
            destination,
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut held = self.held.lock();
        held.descriptors -= 1;
        if let Some(destination) = self.destination
            && let Some(taken @ 2..) = held.ports.remove(&destination)
        {
            held.ports.insert(destination, taken - 1);
        }
    }
}
