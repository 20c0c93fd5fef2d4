//! One rank's end of a group, and the memory that the rank registers.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::progress::{Progress, ProgressThread, ProgressWaker, RunQueue};
use super::session::Session;
use super::session_table::SessionTable;
use super::wait::Timeout;
use super::window::{KeyScheme, Window, WindowTable};
use crate::engine::Engine;
use crate::error::Result;
use crate::link::Endpoint;
use crate::memory::MemorySpec;
use crate::protocol::handshake::ConnectHandle;
use crate::protocol::rma::{Key, Rights};
use crate::runtime::Handle;
use crate::sys::verbs::Source;

/// How long a deregistration or a close waits for the commands that are in flight.
const LINGER: Duration = Duration::from_secs(3);

/// Dropping a domain closes its sessions, and may join threads.
pub struct Domain {
    /// A forked child does not drop the parts, because they belong to the parent.
    parts: ManuallyDrop<Parts>,
}

struct Parts {
    sessions: Arc<SessionTable>,
    context: Arc<DomainContext>,
    _progress_thread: Arc<ProgressThread>,
    engine: Arc<Engine>,
}

/// What the sessions of one domain share.
pub struct DomainContext {
    pub endpoint: Endpoint,
    pub runtime: Handle,
    pub windows: WindowTable,
    pub run_queue: Arc<RunQueue>,
}

/// Peers can reach the window until this is dropped, and nothing touches the window afterwards.
pub struct Registration {
    window: ManuallyDrop<Arc<Window>>,
    key: Key,
    domain: Arc<Domain>,
}

impl Domain {
    pub fn new(engine: Arc<Engine>, device: i32, key_scheme: KeyScheme) -> Result<Arc<Self>> {
        let endpoint = engine.staging_endpoint(device)?;
        let progress_thread = ProgressThread::shared()?;
        let context = Arc::new(DomainContext {
            endpoint,
            runtime: engine.context().base.runtime.clone(),
            windows: WindowTable::new(key_scheme),
            run_queue: progress_thread.run_queue.clone(),
        });
        let parts = ManuallyDrop::new(Parts {
            sessions: SessionTable::listen(context.clone())?,
            context,
            _progress_thread: progress_thread,
            engine,
        });
        Ok(Arc::new(Self { parts }))
    }

    /// Any number of peers may connect with this handle.
    pub fn connect_handle(&self) -> &ConnectHandle {
        &self.parts.sessions.connect_handle
    }

    /// Encodes the connect handle, and pads it with zeroes.
    pub fn encoded_handle<const N: usize>(&self) -> [u8; N] {
        let (encoded, mut bytes) = (self.connect_handle().encode_within(N), [0; N]);
        bytes[..encoded.len()].copy_from_slice(&encoded);
        bytes
    }

    pub fn sessions(&self) -> &SessionTable {
        &self.parts.sessions
    }

    pub fn waker(&self, task: Weak<dyn Progress>) -> Arc<ProgressWaker> {
        self.parts.context.run_queue.waker(task)
    }

    /// Allocates and registers zeroed host memory. Its pages hold nothing else, so CUDA can pin them.
    pub fn allocate(self: &Arc<Self>, len: usize, rights: Rights) -> Result<Registration> {
        self.publish(Window::allocate(len, rights)?)
    }

    /// # Safety
    /// The memory may be read and written until the registration is dropped. A dma-buf descriptor in
    /// the spec is open during the call.
    pub unsafe fn register(
        self: &Arc<Self>,
        spec: &MemorySpec,
        rights: Rights,
    ) -> Result<Registration> {
        // SAFETY: the memory is valid until the registration's drop, which ends all use of the window.
        self.publish(unsafe { Window::borrow(spec, rights, &self.parts.context.endpoint) }?)
    }

    /// Registers memory that comes without a dma-buf.
    ///
    /// # Safety
    /// The memory may be read and written until the registration is dropped.
    pub unsafe fn register_range(
        self: &Arc<Self>,
        range: Range<u64>,
        declared_on_gpu: bool,
        rights: Rights,
    ) -> Result<Registration> {
        let spec = MemorySpec {
            range,
            declared_on_gpu,
            source: Source::Address,
            identity: None,
        };
        // SAFETY: the memory outlives the registration, and the spec has no descriptor.
        unsafe { self.register(&spec, rights) }
    }

    fn publish(self: &Arc<Self>, window: Window) -> Result<Registration> {
        self.parts.engine.refuse_inherited()?;
        let window = Arc::new(window);
        Ok(Registration {
            key: self.parts.context.windows.insert(window.clone())?,
            window: ManuallyDrop::new(window),
            domain: self.clone(),
        })
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if self.parts.engine.is_inherited() {
            return;
        }
        let (sessions, linger) = (self.sessions(), &mut Timeout::new(LINGER));
        // The listener stays open at first, because a session may still await its peer's link.
        Session::close_all(&sessions.all(), linger);
        sessions.stop_listening();
        Session::close_all(&sessions.all(), linger);
        // SAFETY: the parts are dropped only here, and are not used afterwards.
        unsafe { ManuallyDrop::drop(&mut self.parts) };
    }
}

impl DomainContext {
    /// Drops a value that holds a link on a blocking thread, because closing a link may block.
    pub fn drop_in_background(&self, value: impl Send + 'static) {
        self.runtime.drop_on(&self.endpoint.device().name, value);
    }
}

impl Registration {
    /// Only a session may keep a slice of the window for longer than this registration lives.
    pub fn window(&self) -> &Arc<Window> {
        &self.window
    }

    pub fn key(&self) -> Key {
        self.key
    }

    pub fn domain(&self) -> &Arc<Domain> {
        &self.domain
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let parts = &self.domain.parts;
        if parts.engine.is_inherited() {
            return;
        }
        parts.context.windows.remove(self.key);
        let is_unused = || Arc::strong_count(&self.window) == 1;
        Timeout::new(LINGER).poll_until(is_unused);
        for session in parts.sessions.all() {
            session.release(&self.window, !is_unused());
        }
        self.window.release_mrs();
        // SAFETY: the window is dropped only here, and is not used afterwards.
        unsafe { ManuallyDrop::drop(&mut self.window) };
    }
}
