//! One rank's end of a group, and the memory that it registers.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use super::progress::{Progress, ProgressThread, ProgressWaker};
use super::session::{Session, SessionId};
use super::session_table::SessionTable;
use super::timeout::Timeout;
use super::window::{KeyScheme, Window, WindowTable};
use crate::engine::Engine;
use crate::error::Result;
use crate::memory::MemorySpec;
use crate::peer::OpenHandle;
use crate::protocol::handshake::ConnectHandle;
use crate::protocol::rma::{Key, Rank, Rights, Transport};

/// How long a deregistration or a close waits for the commands that are under way.
const LINGER: Duration = Duration::from_secs(3);
const LINGER_PAUSE: Duration = Duration::from_micros(50);

/// Dropping it closes its sessions, and may join threads.
pub struct Domain {
    /// In a forked child they are the parent's, and are not dropped.
    parts: ManuallyDrop<Parts>,
}

struct Parts {
    table: Arc<SessionTable>,
    agent: Arc<ProgressThread>,
    engine: Arc<Engine>,
}

/// Peers reach the memory until this is dropped, and nothing touches it after.
pub struct Registration {
    window: ManuallyDrop<Arc<Window>>,
    key: Key,
    domain: Arc<Domain>,
}

impl Domain {
    pub fn new(engine: Arc<Engine>, device: i32, key_scheme: KeyScheme) -> Result<Arc<Self>> {
        let (endpoint, agent) = (engine.staging_endpoint(device)?, ProgressThread::shared()?);
        let table = SessionTable::open(
            endpoint,
            WindowTable::new(key_scheme),
            agent.run_queue().clone(),
        )?;
        let parts = ManuallyDrop::new(Parts {
            table,
            agent,
            engine,
        });
        Ok(Arc::new(Self { parts }))
    }

    /// Good for any number of peers.
    pub fn connect_handle(&self) -> &ConnectHandle {
        &self.parts.table.connect_handle
    }

    /// The session at that address. If neither end has started it yet, this does, and does not wait.
    pub fn session(
        &self,
        own_rank: Rank,
        address: SessionId,
        connect_handle: &ConnectHandle,
        only: Option<Transport>,
    ) -> Result<Arc<Session>> {
        self.parts.engine.refuse_inherited()?;
        (self.parts.table).session(own_rank, address, connect_handle, only)
    }

    /// Those that peers have started too.
    pub fn sessions(&self) -> Vec<Arc<Session>> {
        self.parts.table.sessions()
    }

    /// From now on a rank that calls to join is told that the unique id has been used.
    pub fn end_joining(&self) {
        self.parts.table.end_joining();
    }

    /// For the sessions that start from now on.
    pub fn set_traffic_class(&self, class: Option<u8>) {
        self.parts.table.set_traffic_class(class);
    }

    /// A way to have the agent run that chore.
    pub fn waker(&self, chore: Weak<dyn Progress>) -> Arc<ProgressWaker> {
        self.parts.agent.run_queue().waker(chore)
    }

    /// Zeroed host memory.
    pub fn allocate(self: &Arc<Self>, len: usize, rights: Rights) -> Result<Registration> {
        self.publish(Window::allocate(len, rights)?)
    }

    /// # Safety
    /// The memory may be read and written until the registration is dropped. A descriptor in the
    /// offer is open.
    pub unsafe fn register(
        self: &Arc<Self>,
        offer: &MemorySpec,
        rights: Rights,
    ) -> Result<Registration> {
        // SAFETY: the caller's promise; the registration waits for all who hold the window.
        self.publish(unsafe { Window::borrow(offer, rights, &self.parts.table.endpoint) }?)
    }

    fn publish(self: &Arc<Self>, window: Window) -> Result<Registration> {
        self.parts.engine.refuse_inherited()?;
        let window = Arc::new(window);
        Ok(Registration {
            key: self.parts.table.windows.insert(window.clone())?,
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
        let (table, linger) = (&self.parts.table, &mut Timeout::new(LINGER));
        // The listener stays open meanwhile: a session of ours may be waiting to be called back.
        table.sessions().iter().for_each(|it| it.close(linger));
        table.close();
        table.sessions().iter().for_each(|it| it.close(linger));
        // SAFETY: this is their last use.
        unsafe { ManuallyDrop::drop(&mut self.parts) };
    }
}

impl Registration {
    /// A slice of it must not be kept longer than this, other than by a session.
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
        let Parts { table, engine, .. } = &*self.domain.parts;
        if engine.is_inherited() {
            return;
        }
        table.windows.remove(self.key);
        let is_held = || Arc::strong_count(&self.window) > 1;
        let mut linger = Timeout::new(LINGER);
        while is_held() && linger.next_sleep().is_some() {
            thread::sleep(LINGER_PAUSE);
        }
        for session in table.sessions() {
            session.release(&self.window, is_held());
        }
        let handles = std::mem::take(&mut *self.window.open_handles.lock());
        OpenHandle::await_closing(handles);
        // SAFETY: this is its last use.
        unsafe { ManuallyDrop::drop(&mut self.window) };
    }
}
