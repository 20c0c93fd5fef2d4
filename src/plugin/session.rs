//! What lives between `init` and `finalize`: the engine, and the connections that are being set up.
//!
//! The host's contexts, listen comms and connect attempts are numbers rather than pointers. After
//! an abort the host abandons them, and `finalize` reclaims them with no pointer left to dangle.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};

use nccl_plugin_abi::{Profiler, TRAFFIC_CLASS_UNDEF};
use parking_lot::{Mutex, MutexGuard};

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::link::{Connecting, Listener};
use crate::settings::Settings;
use crate::sys::fork::PerProcess;

/// The one context of tables v6 to v10, which have no `finalize`.
pub const LEGACY: usize = usize::MAX;

static SESSION: PerProcess<Mutex<Session>> = PerProcess::new();

#[derive(Default)]
pub struct Session {
    pub listeners: BTreeMap<usize, Owned<Listener>>,
    pub attempts: BTreeMap<usize, Owned<Connecting>>,
    contexts: BTreeMap<usize, Context>,
    /// A context's number is the address of its `CommConfig`. We never read that, but some hosts
    /// hand it to their own one-sided IB transport, which reads and writes it.
    configs: BTreeMap<usize, Arc<AtomicI32>>,
    /// The communicator of each context, from v11 on.
    comm_ids: BTreeMap<usize, u64>,
}

#[derive(Clone)]
pub struct Context {
    pub engine: Arc<Engine>,
    pub traffic_class: Option<u8>,
    pub profiler: Option<Profiler>,
}

/// A value that is dropped when its context is finalized.
pub struct Owned<T> {
    pub value: T,
    pub context: usize,
}

impl<T> Owned<T> {
    pub fn new(value: T, context: usize) -> Self {
        Self { value, context }
    }
}

pub fn lock() -> MutexGuard<'static, Session> {
    SESSION.get().lock()
}

/// Returns an id that is never 0 and never reused, since a forked child may present its parent's.
pub fn new_id() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Session {
    /// Opens a context. The settings are checked each time, but take effect only if no engine runs.
    pub fn open(
        &mut self,
        id: usize,
        traffic_class: Option<u8>,
        profiler: Option<Profiler>,
        settings: Settings,
    ) -> Result<()> {
        // An older host has reloaded us, or is another copy of NCCL in this process.
        let groups = self.contexts.get(&id).map(|old| old.engine.groups());
        if self.listeners.is_empty() && self.attempts.is_empty() {
            self.contexts.remove(&id);
        }
        let engine = Engine::shared(settings)?;
        if let Some(groups) = groups {
            engine.restore_fused(&groups);
        }
        let context = Context {
            engine,
            traffic_class,
            profiler,
        };
        self.contexts.insert(id, context);
        Ok(())
    }

    pub fn open_new(
        &mut self,
        comm_id: u64,
        traffic_class: Option<u8>,
        profiler: Option<Profiler>,
    ) -> Result<*mut c_void> {
        let class = traffic_class.map_or(TRAFFIC_CLASS_UNDEF, i32::from);
        let config = Arc::new(AtomicI32::new(class));
        let context = config.as_ptr();
        let settings = Settings::from_environment()?;
        self.open(context.addr(), traffic_class, profiler, settings)?;
        self.configs.insert(context.addr(), config);
        self.comm_ids.insert(context.addr(), comm_id);
        Ok(context.cast())
    }

    pub fn close(&mut self, id: usize) {
        self.configs.remove(&id);
        self.comm_ids.remove(&id);
        self.listeners.retain(|_, listener| listener.context != id);
        self.attempts.retain(|_, attempt| attempt.context != id);
        self.contexts.remove(&id);
    }

    pub fn engine(&self) -> Result<Arc<Engine>> {
        Engine::running().ok_or_else(not_initialized)
    }

    /// `None` unless some communicator has Braid for its network.
    pub fn engine_in_use(&self) -> Option<Arc<Engine>> {
        let mut contexts = self.contexts.values();
        contexts.next().map(|context| context.engine.clone())
    }

    /// `None` unless that communicator has Braid for its network.
    pub fn engine_of(&self, comm_id: u64) -> Option<Arc<Engine>> {
        let is_known = self.comm_ids.values().any(|&known| known == comm_id);
        self.engine_in_use().filter(|_| is_known)
    }

    pub fn context(&self, id: usize) -> Result<Context> {
        self.contexts.get(&id).cloned().ok_or_else(not_initialized)
    }
}

pub fn not_initialized() -> Error {
    Error::usage("the plugin was called before init, or after finalize")
}
