//! One rank's end of a group, and the memory that it registers.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use super::agent::{Agent, Chore, Errand};
use super::area::{Area, Areas, Numbering};
use super::desk::Desk;
use super::session::{Address, Session};
use super::timeout::Timeout;
use crate::engine::Engine;
use crate::error::Result;
use crate::memory::Offer;
use crate::peer::OpenHandle;
use crate::protocol::handshake::ConnectHandle;
use crate::protocol::rma::{Key, Rank, Rights, Transport};

/// How long a deregistration or a close waits for the commands that are under way.
const LINGER: Duration = Duration::from_secs(3);
const LINGER_PAUSE: Duration = Duration::from_micros(50);

/// Dropping it closes its sessions, and may join threads.
pub struct Node {
    /// In a forked child they are the parent's, and are not dropped.
    parts: ManuallyDrop<Parts>,
}

struct Parts {
    desk: Arc<Desk>,
    agent: Arc<Agent>,
    engine: Arc<Engine>,
}

/// Peers reach the memory until this is dropped, and nothing touches it after.
pub struct Registration {
    area: ManuallyDrop<Arc<Area>>,
    key: Key,
    node: Arc<Node>,
}

impl Node {
    pub fn new(engine: Arc<Engine>, device: i32, numbering: Numbering) -> Result<Arc<Self>> {
        let (endpoint, agent) = (engine.staging_endpoint(device)?, Agent::shared()?);
        let desk = Desk::open(endpoint, Areas::new(numbering), agent.board().clone())?;
        let parts = ManuallyDrop::new(Parts {
            desk,
            agent,
            engine,
        });
        Ok(Arc::new(Self { parts }))
    }

    /// Good for any number of peers.
    pub fn connect_handle(&self) -> &ConnectHandle {
        &self.parts.desk.connect_handle
    }

    /// The session at that address. If neither end has started it yet, this does, and does not wait.
    pub fn session(
        &self,
        own_rank: Rank,
        address: Address,
        connect_handle: &ConnectHandle,
        only: Option<Transport>,
    ) -> Result<Arc<Session>> {
        self.parts.engine.refuse_inherited()?;
        (self.parts.desk).session(own_rank, address, connect_handle, only)
    }

    /// Those that peers have started too.
    pub fn sessions(&self) -> Vec<Arc<Session>> {
        self.parts.desk.sessions()
    }

    /// From now on a rank that calls to join is told that the unique id has been used.
    pub fn end_joining(&self) {
        self.parts.desk.end_joining();
    }

    /// For the sessions that start from now on.
    pub fn set_traffic_class(&self, class: Option<u8>) {
        self.parts.desk.set_traffic_class(class);
    }

    /// A way to have the agent run that chore.
    pub fn errand(&self, chore: Weak<dyn Chore>) -> Arc<Errand> {
        self.parts.agent.board().errand(chore)
    }

    /// Zeroed host memory.
    pub fn allocate(self: &Arc<Self>, len: usize, rights: Rights) -> Result<Registration> {
        self.publish(Area::allocate(len, rights)?)
    }

    /// # Safety
    /// The memory may be read and written until the registration is dropped. A descriptor in the
    /// offer is open.
    pub unsafe fn register(
        self: &Arc<Self>,
        offer: &Offer,
        rights: Rights,
    ) -> Result<Registration> {
        // SAFETY: the caller's promise; the registration waits for all who hold the area.
        self.publish(unsafe { Area::borrow(offer, rights, &self.parts.desk.endpoint) }?)
    }

    fn publish(self: &Arc<Self>, area: Area) -> Result<Registration> {
        self.parts.engine.refuse_inherited()?;
        let area = Arc::new(area);
        Ok(Registration {
            key: self.parts.desk.areas.insert(area.clone())?,
            area: ManuallyDrop::new(area),
            node: self.clone(),
        })
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if self.parts.engine.is_inherited() {
            return;
        }
        let (desk, linger) = (&self.parts.desk, &mut Timeout::new(LINGER));
        // The door stays open meanwhile: a session of ours may be waiting to be called back.
        desk.sessions().iter().for_each(|it| it.close(linger));
        desk.close();
        desk.sessions().iter().for_each(|it| it.close(linger));
        // SAFETY: this is their last use.
        unsafe { ManuallyDrop::drop(&mut self.parts) };
    }
}

impl Registration {
    /// A span of it must not be kept longer than this, other than by a session.
    pub fn area(&self) -> &Arc<Area> {
        &self.area
    }

    pub fn key(&self) -> Key {
        self.key
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.node
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let Parts { desk, engine, .. } = &*self.node.parts;
        if engine.is_inherited() {
            return;
        }
        desk.areas.remove(self.key);
        let is_held = || Arc::strong_count(&self.area) > 1;
        let mut linger = Timeout::new(LINGER);
        while is_held() && linger.next_sleep().is_some() {
            thread::sleep(LINGER_PAUSE);
        }
        for session in desk.sessions() {
            session.release(&self.area, is_held());
        }
        let handles = std::mem::take(&mut *self.area.open_handles.lock());
        OpenHandle::await_closing(handles);
        // SAFETY: this is its last use.
        unsafe { ManuallyDrop::drop(&mut self.area) };
    }
}
