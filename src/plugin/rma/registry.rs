//! Owns everything that the host has open. After an abort, or with a device communicator that was
//! never destroyed, the host leaves objects open, and `finalize` reclaims those.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::group::Group;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::plugin::session::Owned;
use crate::rma::Domain;
use crate::sys::fork::PerProcess;

static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();

/// An entry that is removed must be dropped after the lock is released, because the drop may wait
/// for peers.
#[derive(Default)]
pub struct Registry {
    /// The groups by their address, which is the host's handle.
    pub groups: BTreeMap<usize, Owned<Arc<Group>>>,
    pub listeners: BTreeMap<usize, Owned<Arc<Domain>>>,
    pub contexts: BTreeMap<usize, Arc<Engine>>,
}

pub fn lock() -> MutexGuard<'static, Registry> {
    REGISTRY.get().lock()
}

pub fn group(handle: *mut c_void) -> Result<Arc<Group>> {
    let group = lock().groups.get(&handle.addr()).map(|it| it.value.clone());
    group.ok_or_else(|| Error::argument("the host passed a collective comm that is not open"))
}

impl Registry {
    /// Removes a context and everything that was made through it.
    pub fn split_off(&mut self, context: usize) -> Self {
        Self {
            groups: take_owned(&mut self.groups, context),
            listeners: take_owned(&mut self.listeners, context),
            contexts: self.contexts.remove_entry(&context).into_iter().collect(),
        }
    }
}

fn take_owned<T>(all: &mut BTreeMap<usize, Owned<T>>, context: usize) -> BTreeMap<usize, Owned<T>> {
    let entries = std::mem::take(all).into_iter();
    let taken;
    (taken, *all) = entries.partition(|(_, it)| it.context == context);
    taken
}
