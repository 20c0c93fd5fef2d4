//! A group of ranks that may reach each other's memory.

use std::ffi::c_void;
use std::sync::Arc;

use super::{
    Bootstrap, Connection, Error, ErrorKind, Location, Memory, OobTopic, Pending, Permissions,
    RemoteMemory, Result, Transport, UniqueId, check_job, check_rank, engine,
};
use crate::memory::MemorySpec;
use crate::protocol::handshake::ConnectHandle;
use crate::protocol::rma::{Purpose, Rank};
use crate::rma::{Domain, KeyScheme, MAX_OOB_BYTES, Session, SessionId, Watermark};
use crate::sys::verbs::Source;

/// One rank's end of a group. It is open for as long as it, or anything made from it, lives; the
/// last of those to be dropped waits up to 3 s for operations that are under way.
#[derive(Clone)]
pub struct Communicator {
    group: Arc<Group>,
}

/// A domain, and where its peers are.
pub(super) struct Group {
    domain: Arc<Domain>,
    pub rank: Rank,
    connect_handles: Vec<ConnectHandle>,
}

/// The names of the NICs that a communicator can be made on, by index.
pub fn devices() -> Result<Vec<String>> {
    let engine = engine()?;
    let name = |index| Ok(engine.device(index as i32)?.name.clone());
    (0..engine.device_count()).map(name).collect()
}

impl Communicator {
    /// On the first of the [`devices`]. All ranks call it. It connects to nobody yet, and does not
    /// need the bootstrap afterwards.
    pub fn new(bootstrap: &dyn Bootstrap) -> Result<Self> {
        Self::on_device(bootstrap, 0)
    }

    /// Data takes that NIC while it works; the others stand by.
    pub fn on_device(bootstrap: &dyn Bootstrap, device: usize) -> Result<Self> {
        let (rank, size) = (bootstrap.rank(), bootstrap.size());
        check_job(rank, size)?;
        let domain = Domain::new(
            engine()?,
            device.try_into().unwrap_or(i32::MAX),
            KeyScheme::Random,
        )?;
        let ids = bootstrap.all_gather(&UniqueId::of(&domain).to_bytes())?;
        let group = Arc::new(Group::new(
            domain,
            rank,
            size,
            ids.iter().map(Vec::as_slice),
        )?);
        Ok(Self { group })
    }

    pub fn rank(&self) -> u32 {
        self.group.rank
    }

    pub fn size(&self) -> u32 {
        self.group.size()
    }

    /// The connection of that tag with a rank, which may be this one. Asking twice gives the same
    /// connection. The peer need not ask at all, unless it wants to use it too.
    pub fn connect(&self, peer: u32, tag: u32) -> Pending<Connection> {
        self.open(peer, tag, None)
    }

    /// As [`connect`](Self::connect), but no other transport carries its data, even in a failover.
    /// If the peer asks for the connection too, it must insist on the same.
    pub fn connect_over(&self, peer: u32, tag: u32, transport: Transport) -> Pending<Connection> {
        self.open(peer, tag, Some(transport))
    }

    /// Allocates and registers zeroed host memory.
    pub fn allocate(&self, len: usize, permissions: Permissions) -> Result<Memory> {
        let registration = self.group.domain.allocate(len, permissions.0)?;
        Ok(Memory::new(registration, self.rank()))
    }

    /// Registers the application's own memory. For GPU memory the thread needs a current CUDA
    /// context. Under CUDA the driver's word on the address outranks `location`.
    ///
    /// # Safety
    /// Until the result and its clones are dropped, the `len` bytes at `address` stay allocated and
    /// may be read and written at any time, so no Rust reference to them may be held meanwhile,
    /// and the application's own accesses must not race with an operation, a store or a load.
    pub unsafe fn register(
        &self,
        address: *mut c_void,
        len: usize,
        location: Location,
        permissions: Permissions,
    ) -> Result<Memory> {
        let offer = MemorySpec {
            range: MemorySpec::range_of(address as u64, len as u64)?,
            declared_on_gpu: location == Location::Gpu,
            source: Source::Address,
            identity: None,
        };
        // SAFETY: the caller's promise.
        let registration = unsafe { self.group.domain.register(&offer, permissions.0) }?;
        Ok(Memory::new(registration, self.rank()))
    }

    /// Sends the memory's descriptor, and does not wait.
    pub fn send_memory(&self, memory: &Memory, peer: u32, tag: u32) -> Result<()> {
        memory.check_domain(&self.group.domain)?;
        self.group
            .send(peer, tag, &memory.descriptor().to_bytes())
            .map(drop)
    }

    /// The nth call for a peer and a tag gets the nth descriptor that was sent with them.
    pub fn recv_memory(&self, peer: u32, tag: u32) -> Pending<RemoteMemory> {
        let note = self.group.recv(peer, tag);
        let what = format!("memory from rank {peer} with tag {tag}");
        Pending::new(what, async { RemoteMemory::from_bytes(&note.await?) })
    }

    fn open(&self, peer: Rank, tag: u32, only: Option<Transport>) -> Pending<Connection> {
        let session = self.group.session(peer, Purpose::Tagged(tag), only);
        let (domain, rank) = (self.group.domain.clone(), self.rank());
        let what = format!("the connection to rank {peer} with tag {tag}");
        Pending::new(what, async move {
            let session = session?;
            let transport = session.established().await?;
            Ok(Connection::new(domain, session, rank, tag, transport))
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
            return Err(Error::new(ErrorKind::InvalidUsage, message));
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

    /// Only queues the message. The watermark tells when it has been sent.
    pub fn send(&self, peer: Rank, tag: u32, bytes: &[u8]) -> Result<(Arc<Session>, Watermark)> {
        check_message(bytes)?;
        let session = self.session(peer, Purpose::Oob, None)?;
        let watermark = session.send_oob(OobTopic::Tagged(tag).into(), bytes)?;
        Ok((session, watermark))
    }

    pub fn recv(&self, peer: Rank, tag: u32) -> impl Future<Output = Result<Vec<u8>>> + use<> {
        let (domain, session) = (self.domain.clone(), self.session(peer, Purpose::Oob, None));
        let note = session.map(|session| session.recv_oob(OobTopic::Tagged(tag).into()));
        async move {
            let _keeps_it_open = domain;
            Ok(note?.read().await?)
        }
    }

    fn session(
        &self,
        peer: Rank,
        purpose: Purpose,
        only: Option<Transport>,
    ) -> Result<Arc<Session>> {
        let connect_handle = &self.connect_handles[check_rank(peer, self.connect_handles.len())?];
        Ok((self.domain).session(self.rank, SessionId { peer, purpose }, connect_handle, only)?)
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
