//! All peer sessions of a process, and the registrations by which new links come in.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::listeners::Listeners;
use super::{Context, Peer, PeerSession, acceptor, responder};
use crate::device::Device;
use crate::error::{Error, Kind, Result};
use crate::protocol::handshake::{ConnectHandle, ListenerToken, ProcessId, Secret, Side};
use crate::protocol::info::PeerInfo;
use crate::protocol::message::LinkId;
use crate::sys::process;

/// The host polls a listener in a busy loop.
const ABANDONED_AFTER: Duration = Duration::from_secs(2);
/// A listener that the host has never polled counts as abandoned after this.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30 * 60);

pub struct PeerTable {
    pub(super) context: Arc<Context>,
    bulk_streams: u8,
    listeners: Mutex<Listeners>,
    sessions: Mutex<HashMap<(Secret, Side), Arc<PeerSession>>>,
    peers: Mutex<HashMap<ProcessId, Arc<Peer>>>,
    registrations: Mutex<HashMap<u64, Registration>>,
    next_listener_id: AtomicU64,
}

/// Makes the receiving end of a link.
pub enum Admit {
    Once(Box<OneLink>),
    Always(Arc<ManyLinks>),
}

type Registration = (ListenerToken, Admit, Arc<ListenerState>);
type OneLink = dyn FnOnce(&Arc<PeerSession>, LinkId) -> Result<()> + Send;
type ManyLinks = dyn Fn(&Arc<PeerSession>, LinkId) -> Result<()> + Send + Sync;

/// A ticket is good until it is used up, or this is dropped.
pub struct Reservation {
    peer_table: Weak<PeerTable>,
    pub connect_handle: ConnectHandle,
    interest: Arc<ListenerState>,
}

/// After an abort the host leaves its listeners open, and only ceases to ask for their links.
struct ListenerState {
    since: Instant,
    last_poll: Mutex<Option<Instant>>,
    /// Why its sender was turned away, or will not come.
    failure: OnceLock<Error>,
    /// The peer session that was started with its ticket.
    caller: OnceLock<Weak<PeerSession>>,
}

impl PeerTable {
    pub fn start(context: Arc<Context>, bulk_streams: u8) -> Result<Arc<Self>> {
        let this = Arc::new(Self {
            context: context.clone(),
            bulk_streams,
            listeners: Mutex::default(),
            sessions: Mutex::default(),
            peers: Mutex::default(),
            registrations: Mutex::default(),
            next_listener_id: AtomicU64::new(0),
        });
        let peer_table = this.clone();
        let follow_network = async move {
            loop {
                let changed = peer_table.context.network.changed.listen();
                if peer_table.listeners.lock().info.is_some() {
                    peer_table.refresh_info();
                }
                changed.await;
            }
        };
        context.runtime.spawn(follow_network).detach();
        Ok(this)
    }

    pub fn reserve(self: &Arc<Self>, device: &Device, admit: Admit) -> Result<Reservation> {
        if !self.listeners.lock().is_complete() {
            self.refresh_info();
        }
        let token = ListenerToken {
            id: self.next_listener_id.fetch_add(1, Ordering::Relaxed),
            token: process::random()?,
        };
        let connect_handle = ConnectHandle {
            process: self.context.process,
            token,
            nics: device.nics(),
            takes_gpu_memory: device.takes_gpu_memory(),
            addresses: self.listeners.lock().listen_addrs(device.nics())?,
        };
        let interest = Arc::new(ListenerState {
            since: Instant::now(),
            last_poll: Mutex::default(),
            failure: OnceLock::new(),
            caller: OnceLock::new(),
        });
        let entry = (token, admit, interest.clone());
        self.registrations.lock().insert(token.id, entry);
        Ok(Reservation {
            peer_table: Arc::downgrade(self),
            connect_handle,
            interest,
        })
    }

    /// The peer session with that process, which may have yet to be introduced.
    pub fn peer(self: &Arc<Self>, process: ProcessId) -> Result<Arc<Peer>> {
        let mut peers = self.peers.lock();
        if let Some(peer) = peers
            .get(&process)
            .filter(|peer| peer.session.gone().is_none())
        {
            return Ok(peer.clone());
        }
        let peer = Peer::new(self.new_session(process::random()?, Side::Sending), process);
        peers.insert(process, peer.clone());
        let (this, kept) = (self.clone(), peer.clone());
        let keep = async move {
            kept.clone().keep().await;
            this.forget(&kept.session);
            remove_unless_replaced(&mut this.peers.lock(), &process, &kept);
        };
        self.context.runtime.spawn(keep).detach();
        Ok(peer)
    }

    pub fn peers(&self) -> Vec<Arc<Peer>> {
        self.peers.lock().values().cloned().collect()
    }

    /// Since when each has waited for its one sender.
    pub fn waiting_listeners(&self) -> Vec<Instant> {
        let registrations = self.registrations.lock();
        let listeners = registrations
            .values()
            .filter(|it| matches!(it.1, Admit::Once(_)));
        let patience = FORGOTTEN_AFTER.min(self.context.settings.listen_timeout());
        let is_wanted = |interest: &&ListenerState| match *interest.last_poll.lock() {
            Some(time) => time.elapsed() < ABANDONED_AFTER,
            None => interest.since.elapsed() < patience,
        };
        let wanted = listeners.map(|it| &*it.2).filter(is_wanted);
        wanted.map(|interest| interest.since).collect()
    }

    pub fn sessions(&self) -> Vec<Arc<PeerSession>> {
        self.sessions.lock().values().cloned().collect()
    }

    pub(super) fn session(&self, secret: Secret, side: Side) -> Option<Arc<PeerSession>> {
        let session = self.sessions.lock().get(&(secret, side)).cloned();
        session.filter(|session| session.gone().is_none())
    }

    /// Starts a peer session with the holder of a ticket.
    pub(super) fn accept_session(
        self: &Arc<Self>,
        secret: Secret,
        token: ListenerToken,
    ) -> Result<Arc<PeerSession>> {
        let interest = self.listener_state(token).ok_or_else(no_listener)?;
        let session = self.new_session(secret, Side::Receiving);
        let _ = interest.caller.set(Arc::downgrade(&session));
        let (this, served) = (self.clone(), session.clone());
        let serve = async move {
            responder::serve(served.clone(), Arc::downgrade(&this)).await;
            this.forget(&served);
            if let Some(cause) = served.gone().filter(|cause| cause.kind() == Kind::PeerGone) {
                let _ = interest.failure.set(cause);
            }
        };
        self.context.runtime.spawn(serve).detach();
        Ok(session)
    }

    /// False if the ticket is no good.
    pub(super) fn fail_listener(&self, token: ListenerToken, cause: &Error) -> bool {
        let interest = self.listener_state(token);
        (interest.map(|it| it.failure.set(cause.clone()))).is_some()
    }

    fn listener_state(&self, token: ListenerToken) -> Option<Arc<ListenerState>> {
        let registrations = self.registrations.lock();
        let (booked, _, interest) = registrations.get(&token.id)?;
        booked.admits(&token).then(|| interest.clone())
    }

    pub(super) fn admit(
        &self,
        token: ListenerToken,
        session: &Arc<PeerSession>,
        link: LinkId,
    ) -> Result<()> {
        let mut registrations = self.registrations.lock();
        let is_good = registrations
            .get(&token.id)
            .is_some_and(|it| it.0.admits(&token));
        let (_, admit, interest) = is_good
            .then(|| registrations.remove(&token.id))
            .flatten()
            .ok_or_else(no_listener)?;
        if let Admit::Always(admit) = &admit {
            registrations.insert(token.id, (token, Admit::Always(admit.clone()), interest));
        }
        drop(registrations);
        match admit {
            Admit::Once(admit) => admit(session, link),
            Admit::Always(admit) => admit(session, link),
        }
    }

    /// The peer info cannot change between its being read and the peer session's being listed.
    fn new_session(self: &Arc<Self>, secret: Secret, side: Side) -> Arc<PeerSession> {
        let mut listeners = self.listeners.lock();
        let info = listeners
            .info
            .clone()
            .or_else(|| self.refresh(&mut listeners));
        let info = info.expect("the first card is a change");
        let session = PeerSession::new(self.context.clone(), secret, side, info);
        self.sessions.lock().insert((secret, side), session.clone());
        session
    }

    fn forget(&self, session: &Arc<PeerSession>) {
        let key = (session.secret, session.side);
        remove_unless_replaced(&mut self.sessions.lock(), &key, session);
    }

    fn refresh_info(self: &Arc<Self>) {
        let mut listeners = self.listeners.lock();
        if let Some(info) = self.refresh(&mut listeners) {
            self.sessions()
                .iter()
                .for_each(|session| session.publish(info.clone()));
        }
    }

    fn refresh(self: &Arc<Self>, listeners: &mut Listeners) -> Option<Arc<PeerInfo>> {
        listeners.refresh(&self.context, self.bulk_streams, |listening| {
            self.context
                .runtime
                .spawn(acceptor::accept_connections(listening, self.clone()))
        })
    }
}

impl Reservation {
    /// The process that has presented the ticket, and has yet to open its link.
    pub fn sender_session(&self) -> Option<Arc<PeerSession>> {
        self.interest.caller.get()?.upgrade()
    }

    /// The error is that of a sender that was turned away, or has exited.
    pub fn note_poll(&self) -> Result<()> {
        *self.interest.last_poll.lock() = Some(Instant::now());
        self.interest.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(peer_table) = self.peer_table.upgrade() {
            let _unused = peer_table
                .registrations
                .lock()
                .remove(&self.connect_handle.token.id);
        }
    }
}

fn remove_unless_replaced<K: Eq + Hash, V>(map: &mut HashMap<K, Arc<V>>, key: &K, value: &Arc<V>) {
    if map.get(key).is_some_and(|it| Arc::ptr_eq(it, value)) {
        map.remove(key);
    }
}

fn no_listener() -> Error {
    Error::remote(
        "it has no listener for this handle; that was closed or used, or the handle is damaged",
    )
}
