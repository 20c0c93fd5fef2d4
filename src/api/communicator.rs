//! A group of ranks that may reach each other's memory.

use std::ffi::c_void;
use std::sync::Arc;

use super::{
    Bootstrap, Connection, Error, Location, Memory, OobTopic, Pending, Permissions, RemoteMemory,
    Result, Transport, UniqueId, check_job, check_rank, engine,
};
use crate::memory::MemorySpec;
use crate::protocol::handshake::ConnectHandle;
use crate::protocol::rma::{Purpose, Rank};
use crate::rma::{Domain, KeyScheme, MAX_OOB_BYTES, Session, SessionId, Watermark};

/// One rank's end of a group. The group stays open while the communicator, or anything made from
/// it, lives. Dropping the last of those waits up to 3 s for operations that are in flight.
#[derive(Clone)]
pub struct Communicator {
    group: Arc<Group>,
}

/// A domain, with the connect handles of all ranks.
pub(super) struct Group {
    domain: Arc<Domain>,
    pub rank: Rank,
    connect_handles: Vec<ConnectHandle>,
}

/// Returns the names of the NICs that a communicator can be made on, by index.
pub fn devices() -> Result<Vec<String>> {
    let engine = engine()?;
    let name = |index| Ok(engine.device(index as i32)?.name.clone());
    (0..engine.device_count()).map(name).collect()
}

impl Communicator {
    /// Makes a communicator on the first of the [`devices`]. All ranks must call this. The call
    /// connects to no peer yet, and the bootstrap is not needed afterwards.
    pub fn new(bootstrap: &dyn Bootstrap) -> Result<Self> {
        Self::on_device(bootstrap, 0)
    }

    /// Like [`new`](Self::new), on one of the [`devices`]. Data takes that NIC while it works, and
    /// the other NICs are standbys.
    pub fn on_device(bootstrap: &dyn Bootstrap, device: usize) -> Result<Self> {
        let (rank, size) = (bootstrap.rank(), bootstrap.size());
        check_job(rank, size)?;
        let device = device.try_into().unwrap_or(i32::MAX);
        let domain = Domain::new(engine()?, device, KeyScheme::Random)?;
        let ids = bootstrap.all_gather(&UniqueId::of(&domain).to_bytes())?;
        let ids = ids.iter().map(Vec::as_slice);
        let group = Arc::new(Group::new(domain, rank, size, ids)?);
        Ok(Self { group })
    }

    /// Returns this process's rank.
    pub fn rank(&self) -> u32 {
        self.group.rank
    }

    /// Returns the number of ranks.
    pub fn size(&self) -> u32 {
        self.group.size()
    }

    /// Opens the connection with that tag to `peer`, which may be this rank. Asking twice gives the
    /// same connection. The peer has to ask for the connection only if it wants to use it too.
    pub fn connect(&self, peer: u32, tag: u32) -> Pending<Connection> {
        self.open(peer, tag, None)
    }

    /// Like [`connect`](Self::connect), but no other transport carries the connection's data, even
    /// in a failover. If the peer asks for the connection too, it must name the same transport.
    pub fn connect_over(&self, peer: u32, tag: u32, transport: Transport) -> Pending<Connection> {
        self.open(peer, tag, Some(transport))
    }

    /// Allocates and registers zeroed host memory.
    pub fn allocate(&self, len: usize, permissions: Permissions) -> Result<Memory> {
        let registration = self.group.domain.allocate(len, permissions.0)?;
        Ok(Memory::new(registration, self.rank()))
    }

    /// Registers the application's own memory. For GPU memory the thread needs a current CUDA
    /// context. Under CUDA, what the driver reports for the address overrides `location`.
    ///
    /// # Safety
    /// Until the result and its clones are dropped, the `len` bytes at `address` stay allocated and
    /// may be read and written at any time. No Rust reference to those bytes may be held meanwhile,
    /// and the application's own accesses must not race with an operation, a store or a load.
    pub unsafe fn register(
        &self,
        address: *mut c_void,
        len: usize,
        location: Location,
        permissions: Permissions,
    ) -> Result<Memory> {
        let range = MemorySpec::range_of(address as u64, len as u64)?;
        let (domain, on_gpu) = (&self.group.domain, location == Location::Gpu);
        // SAFETY: the memory stays valid until the last clone of the result drops the registration.
        let registration = unsafe { domain.register_range(range, on_gpu, permissions.0) }?;
        Ok(Memory::new(registration, self.rank()))
    }

    /// Sends the memory's descriptor to `peer`, and does not wait.
    pub fn send_memory(&self, memory: &Memory, peer: u32, tag: u32) -> Result<()> {
        memory.check_domain(&self.group.domain)?;
        let descriptor = memory.descriptor().to_bytes();
        self.group.send(peer, tag, &descriptor).map(drop)
    }

    /// Receives a descriptor. The nth call for a peer and a tag gets the nth descriptor that the
    /// peer sent with that tag.
    pub fn recv_memory(&self, peer: u32, tag: u32) -> Pending<RemoteMemory> {
        let message = self.group.recv(peer, tag);
        let what = format!("memory from rank {peer} with tag {tag}");
        Pending::new(what, async { RemoteMemory::from_bytes(&message.await?) })
    }

    pub(super) fn open(
        &self,
        peer: Rank,
        tag: u32,
        only: Option<Transport>,
    ) -> Pending<Connection> {
        let session = self.group.session(peer, Purpose::Tagged(tag), only);
        let (domain, own_rank) = (self.group.domain.clone(), self.rank());
        let what = format!("the connection to rank {peer} with tag {tag}");
        Pending::new(what, async move {
            let session = session?;
            let transport = session.established().await?;
            Ok(Connection {
                session,
                domain,
                own_rank,
                tag,
                last_transport: Arc::new(transport.into()),
            })
        })
    }
}

impl Group {
    pub fn new<'a>(
        domain: Arc<Domain>,
        rank: Rank,
        size: u32,
        ids: impl Iterator<Item = &'a [u8]>,
    ) -> Result<Self> {
        let connect_handles = ids.map(|id| UniqueId::from_bytes(id)?.connect_handle());
        let connect_handles = connect_handles.collect::<Result<Vec<_>>>();
        let connect_handles =
            connect_handles.map_err(|error| error.context("the all-gather went wrong"))?;
        let name = |it: &ConnectHandle| (it.process, it.token.id);
        let own = connect_handles.get(rank as usize).map(name);
        if connect_handles.len() != size as usize || own != Some(name(domain.connect_handle())) {
            let message = "the all-gather did not give each rank's bytes in the place of its rank";
            return Err(Error::usage(message));
        }
        Ok(Self {
            domain,
            rank,
            connect_handles,
        })
    }

    pub fn size(&self) -> u32 {
        self.connect_handles.len() as u32
    }

    /// Only queues the message. The watermark tells when the message has been sent.
    pub fn send(&self, peer: Rank, tag: u32, bytes: &[u8]) -> Result<(Arc<Session>, Watermark)> {
        check_message(bytes)?;
        let session = self.session(peer, Purpose::Oob, None)?;
        let watermark = session.send_oob(OobTopic::Tagged(tag).into(), bytes)?;
        Ok((session, watermark))
    }

    pub fn recv(&self, peer: Rank, tag: u32) -> impl Future<Output = Result<Vec<u8>>> + use<> {
        let (domain, session) = (self.domain.clone(), self.session(peer, Purpose::Oob, None));
        let message = session.map(|session| session.recv_oob(OobTopic::Tagged(tag).into()));
        async move {
            let _keeps_domain_open = domain;
            Ok(message?.read().await?)
        }
    }

    fn session(
        &self,
        peer: Rank,
        purpose: Purpose,
        only: Option<Transport>,
    ) -> Result<Arc<Session>> {
        let connect_handle = &self.connect_handles[check_rank(peer, self.connect_handles.len())?];
        let id = SessionId { peer, purpose };
        Ok((self.domain.sessions()).open(self.rank, id, connect_handle, only)?)
    }
}

pub(super) fn check_message(bytes: &[u8]) -> Result<()> {
    if bytes.len() > MAX_OOB_BYTES {
        return Err(Error::argument(format!(
            "a message of {} bytes is past the limit of {} MiB; write it on a connection",
            bytes.len(),
            MAX_OOB_BYTES >> 20
        )));
    }
    Ok(())
}
